cimport numpy as cnp
from libc.stdint cimport int64_t

from layoutmath.core.planner.matching cimport Move


cdef cnp.ndarray assemble(const Move* move, int64_t rank, dict sources, object dtype)
cdef dict read_shards(const Move* move, object shards)
