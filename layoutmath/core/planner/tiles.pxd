from libc.stdint cimport int64_t

from layoutmath.core.checks cimport MAX_DIMS
from layoutmath.core.indexing.geometry cimport MAX_AXIS_GROUPS, Geometry
from layoutmath.core.indexing.rank_sets cimport RankSet
from layoutmath.core.indexing.runs cimport RunList
from layoutmath.core.indexing.segments cimport Scratch, Series


# Elements that the same ranks store: a product of one segment per dim, within one window if the layout is flat.
# The element at `runs`' ys in the tensor lies at the offset shift + sum(x * stride) in those ranks' shards.
# Explicit boxes differ from rank to rank, so their xs are in the tensor too, and they have no shift and no strides.
cdef struct Tile:
    const Geometry* geometry
    RunList runs[MAX_DIMS]
    int64_t strides[MAX_DIMS]
    int64_t shift
    int64_t origin  # as in its Walk
    int64_t position  # of the first replica of the first term
    int64_t replica_count  # of each term
    int64_t repeat[MAX_AXIS_GROUPS]  # by axis group, if Geometry.repeats
    const int64_t* listed  # explicit boxes only: the positions of the ranks that store it, ascending
    int64_t listed_count
    Series series  # of the tiles that it stands for, along its Walk's series_dim


ctypedef int (*Visit)(void* context, const Tile* tile) except -1 nogil


cdef struct Walk:
    Scratch* scratch
    const Geometry* geometry
    const int64_t* shape
    int ndim
    int64_t origin  # what the coordinates on the kept axes add to every position
    bint is_written  # whether the layout is a plan's dst
    int series_dim  # the dim along which one visit may stand for a series of tiles, or -1
    Visit visit
    void* context


cdef int visit_own_tiles(const Walk* walk, int64_t position) except -1 nogil
cdef int visit_touched_tiles(const Walk* walk, const RunList* wanted) except -1 nogil
cdef void add_duplicate_digits(RankSet* ranks, const Tile* tile, bint partial) noexcept nogil
cdef void terms_of(RankSet* ranks, const Tile* tile) noexcept nogil
cdef void replicas_of(RankSet* ranks, const Tile* tile, int64_t first) noexcept nogil


cdef inline int64_t repeat_in(const Tile* tile, int group) noexcept nogil:
    cdef const Geometry* geometry = tile.geometry
    return tile.repeat[group] if geometry.repeats and geometry.groups[group].cut != NULL else 1
