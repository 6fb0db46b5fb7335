from libc.stdint cimport int64_t

from layoutmath.core.indexing.rank_sets cimport RankSet
from layoutmath.core.indexing.vectors cimport Ints
from layoutmath.core.planner.bounding_ranges cimport Bounds
from layoutmath.core.planner.tiles cimport Tile


# What a plan fixes about the choice of senders.
cdef struct SenderPolicy:
    int ndim
    const int64_t* src_dims  # for each dim of dst
    bint same_ranks  # both meshes list the same ranks in the same order
    int64_t rotate
    const int64_t* nodes  # by rank, or NULL


# Where some replicas stand in a queue, ascending. It outlasts a piece, since the next often has the same of both.
cdef struct ListedReplicas:
    Ints numbers
    RankSet replicas, queue  # start with a `replicas.size` of 0


cdef int64_t find_sender(
    const SenderPolicy* policy, const Tile* src, const Tile* dst, int64_t first_replica, int64_t receiver,
    ListedReplicas* listing
) except -1 nogil
cdef int find_receivers(
    const SenderPolicy* policy, const Tile* src, const Tile* dst, int64_t first_replica, int64_t sender,
    ListedReplicas* listing, Ints* out,
) except -1 nogil
cdef bint find_served(
    const SenderPolicy* policy, const Tile* src, const Bounds* dst, int64_t first_replica, int64_t sender,
    ListedReplicas* listing, Ints* out,
) except -1 nogil
