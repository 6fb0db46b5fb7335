cimport cython

from layoutmath.mpi.engine.exchange cimport Exchange


@cython.final
cdef class Reshard:
    cdef Exchange exchange
    cdef object device  # of the result, where there is no input to go by

    cdef object run(self, local, out)
