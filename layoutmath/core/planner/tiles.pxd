from libc.stdint cimport int64_t

from layoutmath.core.checks cimport MAX_DIMS
from layoutmath.core.indexing.geometry cimport MAX_SLOTS, Geometry
from layoutmath.core.indexing.runs cimport Span
from layoutmath.core.indexing.segments cimport Scratch


# Elements that have the same holders: a product of one strand per dim, within a window if the layout is flat.
cdef struct Cell:
    const Geometry* geometry
    int64_t position  # of the first holder, in the first term
    int64_t copies  # how many hold it
    const int64_t* holders  # explicit boxes only: their positions, ascending
    int64_t repeat[MAX_SLOTS]  # by slot, if Geometry.repeats
    Span runs[MAX_DIMS]  # x in the holders' block (explicit boxes: in the tensor), y in the tensor
    int64_t lengths[MAX_DIMS]  # of the holders' block
    # Flat layouts only: the window, as a box of the block, and an offset in the shard less that in the block.
    int64_t start[MAX_DIMS]
    int64_t stop[MAX_DIMS]
    int64_t shift


ctypedef int (*Visit)(void* context, const Cell* cell) except -1 nogil


cdef struct Walk:
    Scratch* scratch
    const Geometry* geometry
    const int64_t* shape
    int ndim
    Visit visit
    void* context


cdef int visit_own_cells(const Walk* walk, int64_t position) except -1 nogil
cdef int visit_touched_cells(const Walk* walk, const Span* wanted) except -1 nogil
