from libc.stdint cimport int64_t

from layoutmath.core.checks cimport MAX_AXES

cdef enum:
    MAX_LINKS = 2 * MAX_AXES  # sizes are at least 2, and those of one mesh multiply to at most 2**62


# A digit of a number in mixed radix. `number` says which: a dim's index, say, or a position in a mesh.
cdef struct Place:
    int number
    int64_t above  # the product of the sizes of the more significant digits


# Says that two digits of this size are equal.
cdef struct Link:
    int64_t size
    Place ends[2]
    int tag  # the caller's own, which the parts of a link inherit


cdef struct Links:
    int count
    Link at[MAX_LINKS]


cdef bint align(Links* links) noexcept nogil
cdef void mark_independent(const Links* links, bint* independent) noexcept nogil


cdef inline bint same_place(Place a, Place b) noexcept nogil:
    return a.number == b.number and a.above == b.above


cdef inline void add_link(Links* links, int64_t size, Place first, Place second, int tag) noexcept nogil:
    cdef Link* link = &links.at[links.count]
    if size > 1:
        link.size, link.tag = size, tag
        link.ends[0] = first
        link.ends[1] = second
        links.count += 1
