cimport numpy as cnp
from libc.stdint cimport int64_t

from layoutmath.core.planner.matching cimport LayoutPair


cdef cnp.ndarray assemble(const LayoutPair* pair, int64_t rank, dict sources, object dtype, str op)
cdef dict read_shards(const LayoutPair* pair, object shards)
