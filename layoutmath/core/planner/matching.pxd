from libc.stdint cimport int64_t

from layoutmath.core.checks cimport MAX_DIMS
from layoutmath.core.indexing.geometry cimport Geometry
from layoutmath.core.planner.sender_selection cimport SenderPolicy
from layoutmath.core.transfers cimport Transfers


# One side of a move. Boxes list their loops in the order of dst's dims.
cdef struct End:
    const Geometry* geometry
    bint is_written  # as in a Walk
    int64_t shape[MAX_DIMS]
    int64_t dims[MAX_DIMS]  # for each dim of dst, this side's


# A resharding, checked. It borrows both geometries, and must not be copied, since `policy` points into it.
cdef struct LayoutPair:
    End src, dst
    int ndim, loops
    bint strided[MAX_DIMS]  # by dim of dst: whether it has two loops, over blocks and within one
    bint empty
    bint uneven_terms  # the number of terms differs between elements
    SenderPolicy policy


cdef int pair_layouts(
    LayoutPair* pair, const Geometry* src, const Geometry* dst, const int64_t* shape, int ndim, const int64_t* axes
) except -1
cdef Transfers plan_part(const LayoutPair* pair, int64_t rank, bint receiving)
