from libc.stdint cimport int64_t

from layoutmath.core.checks cimport MAX_DIMS
from layoutmath.core.planner.sender_selection cimport Dealer
from layoutmath.core.indexing.geometry cimport Geometry
from layoutmath.core.transfers cimport Transfers


# One side of a move. Boxes list their loops in the order of dst's dims.
cdef struct End:
    const Geometry* geometry
    int64_t shape[MAX_DIMS]
    int64_t dims[MAX_DIMS]  # for each dim of dst, this side's


# A resharding, checked. It borrows both geometries, and must not be copied, since `dealer` points into it.
cdef struct Move:
    End src, dst
    int ndim, loops
    bint strided[MAX_DIMS]  # by dim of dst: whether it has two loops, over blocks and within one
    bint empty
    Dealer dealer


cdef int prepare_move(
    Move* move, const Geometry* src, const Geometry* dst, const int64_t* shape, int ndim, const int64_t* axes
) except -1
cdef Transfers plan_part(const Move* move, int64_t rank, bint receiving)
