from libc.stdint cimport int64_t

from layoutmath.core.planner.tiles cimport Cell
from layoutmath.core.indexing.rank_sets cimport Group
from layoutmath.core.planner.bounding_ranges cimport Reach
from layoutmath.core.indexing.vectors cimport Ints


# What a plan fixes about the choice of senders.
cdef struct Dealer:
    int ndim
    const int64_t* src_dims  # for each dim of dst
    bint same_ranks  # both meshes list the same ranks in the same order
    int64_t rotate
    const int64_t* nodes  # by rank, or NULL


# Where some holders stand in a line, ascending. It outlasts a piece, since the next often has the same of both.
cdef struct Listing:
    Ints numbers
    Group holders, line  # start with a `holders.size` of 0


cdef int64_t find_sender(
    const Dealer* dealer, const Cell* src, const Cell* dst, int64_t term_position, int64_t receiver, Listing* listing
) except -1 nogil
cdef int find_receivers(
    const Dealer* dealer, const Cell* src, const Cell* dst, int64_t term_position, int64_t sender, Listing* listing,
    Ints* out,
) except -1 nogil
cdef bint find_served(
    const Dealer* dealer, const Cell* src, const Reach* dst, int64_t term_position, int64_t sender, Listing* listing,
    Ints* out,
) except -1 nogil
