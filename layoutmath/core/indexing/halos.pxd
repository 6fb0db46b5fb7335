from libc.stdint cimport int64_t

from layoutmath.core.indexing.geometry cimport Dim, Geometry
from layoutmath.core.indexing.runs cimport RunList, Runs


# One piece of a dim, with its ghost cells.
cdef struct Frame:
    RunList runs  # x in the shard, y in the tensor. Under periodic=True a y may occur more than once.
    int64_t length
    int64_t position  # what the piece's coordinates add to a position


ctypedef int (*VisitFrame)(void* context, const Frame* frame) except -1 nogil


cdef int visit_frames(
    Runs* runs, const Geometry* geometry, const Dim* cuts, int64_t n, int64_t own, RunList wanted, bint ghosts,
    VisitFrame visit, void* context,
) except -1 nogil
