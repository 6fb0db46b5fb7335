from libc.stdint cimport int64_t

from layoutmath.core.mesh cimport Mesh


cdef tuple merge_steps(Mesh mesh, tuple of_rows, int64_t rows, tuple of_columns, int64_t columns)
cdef tuple split_steps(Mesh mesh, tuple steps, int64_t rows, int64_t columns)
