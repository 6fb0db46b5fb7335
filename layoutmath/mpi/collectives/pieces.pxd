cimport cython
from libc.stdint cimport int64_t

from layoutmath.core.transfers cimport Transfers
from layoutmath.mpi.engine.steps cimport Region


@cython.final
cdef class PeerBoxes:
    cdef readonly int peer
    cdef readonly int64_t size
    cdef readonly object boxes

    cpdef Region region(self, Py_ssize_t buffer, int64_t itemsize)


cdef tuple pieces_of(object plan, int rank)
cpdef list by_peer(Transfers transfers, str end)
