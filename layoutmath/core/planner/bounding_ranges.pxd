from libc.stdint cimport int64_t

from layoutmath.core.planner.tiles cimport Walk
from layoutmath.core.indexing.geometry cimport Geometry
from layoutmath.core.indexing.runs cimport Span


# The cells of a layout that one box meets.
cdef struct Reach:
    const Geometry* geometry
    int64_t first, last  # the positions of the cells that hold the box's first and last elements
    int64_t cells  # at most this many


cdef bint find_reach(const Walk* walk, const Span* wanted, Reach* reach) except -1 nogil
