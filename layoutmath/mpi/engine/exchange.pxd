cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from layoutmath.core.arrays cimport ByteRange
from layoutmath.mpi.engine.program cimport Program
from layoutmath.mpi.engine.steps cimport Spec
from layoutmath.mpi.engine.transport cimport Transport


@cython.final
cdef class Engine:
    cdef readonly object comm, topology, routes, queue
    cdef readonly int rank, size
    cdef readonly int64_t message_bytes
    cdef readonly Transport transport
    cdef readonly dict bucket_mb, cache
    cdef set seen  # the hashes of keys that have been offered to the cache
    cdef object last_all_reduce, last_op  # the exchange of the latest all_reduce of one array, and its op
    cdef object connect, explain
    cdef cnp.ndarray workspace
    cdef readonly str unusable  # why, if it is
    cdef readonly bint busy
    cdef readonly uint64_t calls_begun  # it rises alike on all ranks, as each sets about a part of a collective
    cdef bint ever_async

    cpdef int begin(self, str name) except -1
    cpdef object checking(self, str name)
    cpdef object remember_if_repeated(self, object key, object value)
    cdef bint run(self, Program program, uint64_t digest, str name, list arrays) except -1


cdef struct Buffer:
    const int64_t* shape
    int ndim  # -1 if this rank has no such array
    size_t nbytes
    ByteRange extent  # of the array that was last found to overlap no other


@cython.final
cdef class Exchange:
    cdef readonly Engine engine
    cdef readonly object call
    cdef readonly tuple inputs, outputs
    cdef readonly Program program
    cdef public object epilogue
    cdef str name
    cdef uint64_t digest
    cdef bint in_place, apart
    cdef list dtypes
    cdef Buffer* buffers
    cdef ByteRange* sorted_extents

    cdef int describe_buffer(self, Py_ssize_t index, Spec spec) except -1
    cdef int set_casts(self, Py_ssize_t index, stored, wire) except -1
    cdef int execute(self, list arrays) except -1
    cdef bint guess(self, list arrays, uint64_t number) except -1
    cdef list bind(self, list arrays)
    cdef bint is_as_before(self, list arrays) noexcept
    cdef bint fits(self, cnp.ndarray array, Py_ssize_t index) noexcept
    cdef object accept(self, object value, Py_ssize_t index)
    cdef bint may_overlap(self, list arrays) except -1
    cdef list pull_apart(self, list arrays)
