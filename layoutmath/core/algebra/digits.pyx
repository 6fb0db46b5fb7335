"""Count what two even layouts have in common, without looking at any rank.

An even cut says that one digit of an element's index equals one digit of a rank's position. So "this rank has that
element in both layouts" is a set of equations between digits. Once the digits are cut to match each other, each
equation either follows from the others, or holds for one in `size` of the cases that they allow.

Rows to columns on 4 ranks: row digit = rank, and column digit = rank. Both are independent, so of the pairs of an
element and a rank 1 in 16 holds: a quarter of the elements stay where they are.
"""

from libc.stdint cimport int64_t


cdef void split(Links* links, int index, int64_t upper_size) noexcept nogil:
    cdef Link* link = &links.at[index]
    cdef Link* lower = &links.at[links.count]
    links.count += 1
    lower[0] = link[0]
    lower.size = link.size // upper_size
    lower.ends[0].above *= upper_size
    lower.ends[1].above *= upper_size
    link.size = upper_size


cdef bint split_at(Links* links, int number, int64_t edge) noexcept nogil:
    """Split the digits of a number that lie across this edge between two others. False if one does not line up."""
    cdef int index, end
    cdef int64_t top, bottom
    for index in range(links.count):
        for end in range(2):
            if links.at[index].ends[end].number != number:
                continue
            top = links.at[index].ends[end].above
            bottom = top * links.at[index].size
            if max(edge, top) % min(edge, top) or max(edge, bottom) % min(edge, bottom):
                return False
            if top < edge < bottom:
                split(links, index, edge // top)
    return True


cdef bint align(Links* links) noexcept nogil:
    """Split links until any two digits are the same or apart. False where they cannot be, as with halves and thirds."""
    cdef int index, end, count = 0
    cdef int64_t size
    cdef Place place
    while count != links.count:
        count = links.count
        for index in range(count):
            for end in range(2):
                place, size = links.at[index].ends[end], links.at[index].size
                if place.above > 1 and not split_at(links, place.number, place.above):
                    return False
                if not split_at(links, place.number, place.above * size):
                    return False
    return True


cdef void mark_independent(const Links* links, bint* independent) noexcept nogil:
    """Mark the aligned links that do not follow from those before them."""
    cdef Place classes[2 * MAX_LINKS]  # for each end, a digit that stands for all that are known to equal it
    cdef Place kept, replaced
    cdef int index, other
    for index in range(2 * links.count):
        classes[index] = links.at[index // 2].ends[index % 2]
    for index in range(links.count):
        kept, replaced = classes[2 * index], classes[2 * index + 1]
        independent[index] = not same_place(kept, replaced)
        for other in range(2 * index + 2, 2 * links.count):
            if same_place(classes[other], replaced):
                classes[other] = kept
