cimport cython
from libc.stdint cimport int64_t

# A box is a row of 2 + 3 * loops words, in elements of the two shards laid out in C order:
#
#     src_offset, dst_offset, counts[loops], src_strides[loops], dst_strides[loops]
#
# Loops run outermost first, every count is at least 1, and there are at most 2 * MAX_DIMS of them. A loop of count
# 1 has strides of 0. Any other walks along one axis of each shard and stays inside it, so unravelling an offset or
# a stride by the shard's shape gives its index on every axis: that is how a box applies to a strided array.
# Sender and receiver derive the same boxes in the same order, which is the order of the elements on the wire.


cdef class Transfer


cdef struct Entry:
    int64_t src, dst  # ranks
    int64_t term  # which term of a reduction this is; 0 in a plain plan
    int64_t size  # elements
    Py_ssize_t first_box, box_count


@cython.final
cdef class Transfers:
    cdef Entry* entries  # by term, then by the other rank
    cdef Py_ssize_t count
    cdef int64_t* boxes
    cdef int loops
    cdef Py_ssize_t entry_capacity, box_count, box_capacity

    cdef int merge(self) except -1 nogil
    cdef Transfer item(self, Py_ssize_t index)


@cython.final
cdef class Transfer:
    cdef Transfers owner
    cdef Entry entry
