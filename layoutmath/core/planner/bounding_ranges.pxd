from libc.stdint cimport int64_t

from layoutmath.core.indexing.geometry cimport Geometry
from layoutmath.core.indexing.runs cimport RunList
from layoutmath.core.planner.tiles cimport Walk


# The tiles of a layout that one box meets.
cdef struct Bounds:
    const Geometry* geometry
    int64_t origin  # as in the Walk
    int64_t first, last  # the positions of the tiles that hold the box's first and last elements
    int64_t tiles  # at most this many


cdef bint find_bounds(const Walk* walk, const RunList* wanted, Bounds* bounds) except -1 nogil
