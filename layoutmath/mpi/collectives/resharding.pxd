cimport cython
from libc.stdint cimport uint64_t

from layoutmath.mpi.collectives.prepared cimport Reshard
from layoutmath.mpi.engine.exchange cimport Engine


@cython.final
cdef class Resharder:
    cdef object dtype, src, dst, axes, nodes, device
    cdef tuple fields
    cdef uint64_t digest

    cdef Reshard plan(self, Engine engine, tuple shape)
