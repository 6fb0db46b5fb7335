from libc.stdint cimport int64_t

from layoutmath.core.checks cimport MAX_DIMS
from layoutmath.core.indexing.geometry cimport AxisGroup
from layoutmath.core.indexing.runs cimport RunList, Runs


# A strided box of a block, all in one piece of the flat cut. The element at `runs`' xs in the block lies at the offset
# shift + sum(y * stride) in the shard.
cdef struct Window:
    RunList runs[MAX_DIMS]
    int64_t strides[MAX_DIMS]
    int64_t shift
    int64_t piece, repeat  # the first piece that holds it, and how many do


ctypedef int (*VisitWindow)(void* context, const Window* window) except -1 nogil


cdef int visit_windows(
    Runs* runs, const AxisGroup* cut, const int64_t* lengths, int ndim, int64_t own, const RunList* wanted,
    VisitWindow visit, void* context,
) except -1 nogil
