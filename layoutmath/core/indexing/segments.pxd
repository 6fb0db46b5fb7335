from libc.stdint cimport int64_t

from layoutmath.core.indexing.geometry cimport Geometry
from layoutmath.core.indexing.runs cimport RunList, Runs
from layoutmath.core.indexing.vectors cimport Ints


# Equal neighbours, of which only the first is spelled out. Each lies `length` further on in the tensor than the one
# before it, and `position_step` further on in the mesh.
cdef struct Series:
    int64_t count, length, position_step


# Some indices of one dim that have the same replicas, as far as that dim's cuts decide.
cdef struct Segment:
    RunList runs  # x in the replicas' block, y in the tensor
    RunList wanted  # x in the replicas' block: the part that was asked for. Only filled for a flat layout.
    int64_t length  # of the replicas' block in this dim, with its padding
    int64_t position  # what the first replica's coordinates add to its position
    Py_ssize_t repeats  # where Scratch.repeats has a Section.repeat for each cut, if Geometry.repeats
    Series series  # has a count of 1, unless push_segments was asked for series


cdef struct Key:
    int64_t piece, repeat
    int64_t count  # of the pieces in its series


# Stacks that a search and the searches inside it share. Start with `new_scratch`, and end with `free_scratch`.
cdef struct Scratch:
    Runs runs
    Runs piece
    Ints repeats
    Segment* segments
    Py_ssize_t segment_count, segment_capacity
    Key* keys
    Py_ssize_t key_count, key_capacity


cdef Scratch new_scratch() noexcept nogil
cdef void free_scratch(Scratch* scratch) noexcept nogil
cdef int push_segments(
    Scratch* scratch, const Geometry* geometry, int dim, int64_t n, int64_t own, RunList wanted, bint ghosts,
    bint as_series,
) except -1 nogil
