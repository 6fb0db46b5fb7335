from layoutmath.core.planner.matching cimport LayoutPair


cdef object moved_elements(const LayoutPair* pair)
cdef bint moves_nothing(const LayoutPair* pair) except -1
cdef tuple busiest(const LayoutPair* pair)
