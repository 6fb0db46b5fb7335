cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t


@cython.final
cdef class Spec:
    cdef readonly str name
    cdef readonly tuple shape
    cdef readonly object dtype, wire_dtype, size


@cython.final
cdef class Absent:
    cdef readonly str error


@cython.final
cdef class Region:
    cdef readonly Py_ssize_t buffer
    cdef readonly int64_t start, size, itemsize
    cdef readonly cnp.ndarray boxes


@cython.final
cdef class Send:
    cdef readonly int peer
    cdef readonly object regions


@cython.final
cdef class Receive:
    cdef readonly object peers, regions, own, reducer
    cdef readonly bint stays


@cython.final
cdef class Step:
    cdef readonly object sends, receives
    cdef readonly int64_t fan_in
    cdef readonly bint lockstep


cpdef Region whole(Py_ssize_t buffer, Spec spec)
cpdef Step direct(int rank, dict sends, dict receives)
cpdef int64_t count_bytes(object regions) except -1
