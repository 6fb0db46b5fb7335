from layoutmath.core.indexing.geometry cimport CompiledLayout
from layoutmath.core.planner.matching cimport LayoutPair


cdef object collective_of(const LayoutPair* pair, CompiledLayout src, CompiledLayout dst, tuple reduced, tuple new)
