"""Which holder of a piece sends it to which receiver. A piece is where a cell of src meets a cell of dst.

Picture the ranks of dst standing in one line, in which the receivers of any one piece are neighbours, and so are the
pieces that one cell of src falls into. Holders of that cell leave the line, and the others are dealt to the holders in
turn. A receiver finds its turn from its number in the line, less the holders before it; a sender inverts that. Both
are arithmetic, so neither lists the ranks that it has no dealings with. Only where the two meshes overlap in no
regular way are the holders listed.
"""

from libc.stdint cimport INT64_MAX, int64_t

from layoutmath.core.checks cimport MAX_DIMS, gcd
from layoutmath.core.indexing.geometry cimport MAX_SLOTS, Dim, Geometry, Slot, dim_of
from layoutmath.core.indexing.rank_sets cimport (
    Group, Lattice, add_digit, common_before, follows_axes, member, number_of, same_group, start_group, to_lattice,
)
from layoutmath.core.mesh cimport Ranks, position_of, rank_at
from layoutmath.core.indexing.vectors cimport MAX_ITEMS, count_below, push_int, refuse_size, sort_unique


cdef enum Overlap:
    DISJOINT, REGULAR, LISTED


cdef struct Deal:
    const Dealer* dealer
    Group holders
    Group line
    int64_t first  # the number of the piece's first receiver
    int64_t shift  # added to every turn
    Overlap overlap
    int64_t line_first, line_step  # REGULAR: how positions of dst map to the integers of `lattice`
    Lattice lattice  # REGULAR: the holders
    Listing* listing  # LISTED


cdef inline int64_t repeat_in(const Cell* cell, int slot) noexcept nogil:
    cdef const Geometry* geometry = cell.geometry
    return cell.repeat[slot] if geometry.repeats and geometry.slots[slot].cut != NULL else 1


cdef void add_copy_digits(Group* group, const Cell* cell) noexcept nogil:
    cdef const Slot* slot
    cdef int i
    for i in range(cell.geometry.slot_count):
        slot = &cell.geometry.slots[i]
        if slot.size > slot.rule.pieces:
            add_digit(group, i, slot.rule.pieces, slot.size // slot.rule.pieces)
        add_digit(group, i, 1, repeat_in(cell, i))


cdef void holders_of(Group* group, const Cell* cell, int64_t term_position) noexcept nogil:
    start_group(group, cell.geometry, cell.position + term_position)
    if cell.holders != NULL:
        group.listed, group.size = cell.holders, cell.copies
    else:
        add_copy_digits(group, cell)


cdef void form_line(Deal* deal, const Geometry* src, const Cell* dst) noexcept nogil:
    """Order dst's digits: those that one cell of src fixes, those that vary within it, then the copies.

    Where the two layouts' edges do not line up, a cell meets only some values of a dim's varying digits. Such dims go
    first, the fewer values the earlier: further in, they would space the cell's turns evenly, onto the same holders.
    """
    cdef const Geometry* geometry = dst.geometry
    cdef int64_t within[MAX_SLOTS]
    cdef int64_t reach[MAX_DIMS]  # about how many values a cell meets; INT64_MAX for all
    cdef int order[MAX_DIMS]
    cdef int64_t unmatched, pieces, fixed, src_pieces
    cdef const Dim* cuts
    cdef int dim, i, place
    deal.first, deal.shift = 0, deal.dealer.rotate
    if dst.holders != NULL:
        holders_of(&deal.line, dst, 0)
        deal.shift += dst.holders - geometry.tree.holders.at
        return
    start_group(&deal.line, geometry, 0)
    for dim in range(geometry.ndim):
        cuts, src_pieces = &geometry.dims[dim], dim_of(src, <int>deal.dealer.src_dims[dim]).pieces
        unmatched, reach[dim] = src_pieces, INT64_MAX
        for i in range(cuts.first_slot, cuts.stop_slot):
            pieces = geometry.slots[i].rule.pieces // repeat_in(dst, i)
            fixed = gcd(pieces, unmatched)
            within[i] = pieces // fixed
            unmatched //= fixed
            if within[i] > 1 and unmatched > 1:
                unmatched, reach[dim] = 1, cuts.pieces // src_pieces
            add_digit(&deal.line, i, within[i] * repeat_in(dst, i), fixed)
        place = dim
        while place and reach[order[place - 1]] > reach[dim]:
            order[place] = order[place - 1]
            place -= 1
        order[place] = dim
    for place in range(geometry.ndim):
        cuts = &geometry.dims[order[place]]
        for i in range(cuts.first_slot, cuts.stop_slot):
            add_digit(&deal.line, i, repeat_in(dst, i), within[i])
    if geometry.flat >= 0:
        i = geometry.flat
        add_digit(&deal.line, i, repeat_in(dst, i), geometry.slots[i].rule.pieces // repeat_in(dst, i))
    add_copy_digits(&deal.line, dst)
    deal.first = number_of(&deal.line, dst.position)


cdef int find_overlap(Deal* deal) except -1 nogil:
    cdef const Ranks* src = &deal.holders.geometry.ranks
    cdef const Ranks* dst = &deal.line.geometry.ranks
    cdef bint ascending = src.table == NULL and dst.table == NULL and src.step > 0 and dst.step > 0
    if src.greatest < dst.least or dst.greatest < src.least:
        deal.overlap = DISJOINT
    elif (ascending or deal.dealer.same_ranks) and follows_axes(&deal.holders) and follows_axes(&deal.line):
        deal.overlap = REGULAR
        deal.line_first, deal.line_step = dst.first if ascending else 0, dst.step if ascending else 1
        to_lattice(&deal.holders, src.first if ascending else 0, src.step if ascending else 1, &deal.lattice)
    else:
        deal.overlap = LISTED
        if not (same_group(&deal.holders, &deal.listing.holders) and same_group(&deal.line, &deal.listing.line)):
            list_holders(deal, &deal.listing.numbers)
            deal.listing.holders, deal.listing.line = deal.holders, deal.line
    return 0


cdef int list_holders(const Deal* deal, Ints* numbers) except -1 nogil:
    cdef int64_t i, number
    numbers.size = 0
    if min(deal.holders.size, deal.line.size) > MAX_ITEMS:
        refuse_size()
    if deal.holders.size <= deal.line.size:
        for i in range(deal.holders.size):
            number = number_of(&deal.line, position_of(&deal.line.geometry.ranks, holder(deal, i)))
            if number >= 0:
                push_int(numbers, number)
        sort_unique(numbers, 0)
    else:
        for number in range(deal.line.size):
            if holds(deal, in_line(deal, number)):
                push_int(numbers, number)
    return 0


cdef inline int64_t holder(const Deal* deal, int64_t number) noexcept nogil:
    return rank_at(&deal.holders.geometry.ranks, member(&deal.holders, number))


cdef inline int64_t in_line(const Deal* deal, int64_t number) noexcept nogil:
    return rank_at(&deal.line.geometry.ranks, member(&deal.line, number))


cdef inline bint holds(const Deal* deal, int64_t rank) noexcept nogil:
    return number_of(&deal.holders, position_of(&deal.holders.geometry.ranks, rank)) >= 0


cdef int64_t lacking_before(const Deal* deal, int64_t number) noexcept nogil:
    """How many of the first ranks in the line are not holders."""
    if deal.overlap == DISJOINT:
        return number
    if deal.overlap == LISTED:
        return number - count_below(deal.listing.numbers.at, deal.listing.numbers.size, number)
    return number - common_before(&deal.line, deal.line_first, deal.line_step, number, &deal.lattice)


cdef inline int64_t dealt(const Deal* deal, int64_t turn, int64_t among) noexcept nogil:
    return (turn % among + deal.shift % among) % among


cdef int64_t choose(const Deal* deal, int64_t turn, int64_t receiver) noexcept nogil:
    """The sender for a turn: among the holders on the receiver's node, if there are any."""
    cdef const int64_t* nodes = deal.dealer.nodes
    cdef int64_t i, near = 0
    if nodes != NULL:
        for i in range(deal.holders.size):
            near += nodes[holder(deal, i)] == nodes[receiver]
    if near:
        near = dealt(deal, turn, near)
        for i in range(deal.holders.size):
            near -= nodes[holder(deal, i)] == nodes[receiver]
            if near < 0:
                return holder(deal, i)
    return holder(deal, dealt(deal, turn, deal.holders.size))


cdef int64_t find_sender(
    const Dealer* dealer, const Cell* src, const Cell* dst, int64_t term_position, int64_t receiver, Listing* listing
) except -1 nogil:
    """The rank from which `receiver`, a holder of `dst`, gets the piece."""
    cdef Deal deal
    deal.dealer, deal.listing = dealer, listing
    holders_of(&deal.holders, src, term_position)
    if holds(&deal, receiver):
        return receiver
    form_line(&deal, src.geometry, dst)
    find_overlap(&deal)
    cdef int64_t number = number_of(&deal.line, position_of(&dst.geometry.ranks, receiver))
    return choose(&deal, lacking_before(&deal, number), receiver)


cdef int64_t number_with_turn(const Deal* deal, int64_t turn, int64_t low, int64_t high) noexcept nogil:
    """The inverse of `lacking_before`, known to lie in [low, high]."""
    cdef int64_t middle
    while low < high:
        middle = low + (high - low) // 2
        if lacking_before(deal, middle + 1) > turn:
            high = middle
        else:
            low = middle + 1
    return low


cdef inline void start_deal(
    Deal* deal, const Dealer* dealer, const Cell* src, const Cell* dst, int64_t term_position, Listing* listing
) noexcept nogil:
    deal.dealer, deal.listing = dealer, listing
    holders_of(&deal.holders, src, term_position)
    form_line(deal, src.geometry, dst)


cdef int push_if_in_line(const Deal* deal, int64_t count, int64_t rank, Ints* out) except -1 nogil:
    cdef int64_t number = number_of(&deal.line, position_of(&deal.line.geometry.ranks, rank))
    if deal.first <= number < deal.first + count:
        push_int(out, number)
    return 0


cdef int push_dealt(const Deal* deal, int64_t count, int64_t sender, Ints* out) except -1 nogil:
    """Push the numbers of the ranks that are dealt to `sender`, among `count` ranks of the line from `deal.first`."""
    cdef int64_t size = deal.holders.size
    cdef int64_t own = number_of(&deal.holders, position_of(&deal.holders.geometry.ranks, sender))
    cdef int64_t first_turn = lacking_before(deal, deal.first)
    cdef int64_t lacking = lacking_before(deal, deal.first + count) - first_turn
    cdef int64_t number, turn = (own - dealt(deal, first_turn, size) + size) % size
    if lacking // size > MAX_ITEMS:
        refuse_size()
    while turn < lacking:
        number = deal.first + turn
        push_int(out, number_with_turn(deal, first_turn + turn, number, number + count - lacking))
        turn += size
    return 0


cdef int push_dealt_by_node(const Deal* deal, int64_t count, int64_t sender, Ints* out) except -1 nogil:
    """`push_dealt` where nodes are known. They follow no pattern, so each rank is asked."""
    cdef const int64_t* nodes = deal.dealer.nodes
    cdef int64_t own = number_of(&deal.holders, position_of(&deal.holders.geometry.ranks, sender))
    cdef int64_t number, rank, turn = lacking_before(deal, deal.first)
    for number in range(deal.first, deal.first + count):
        rank = in_line(deal, number)
        if not holds(deal, rank):
            if nodes[rank] == nodes[sender] or dealt(deal, turn, deal.holders.size) == own:
                if choose(deal, turn, rank) == sender:
                    push_int(out, number)
            turn += 1
    return 0


cdef int find_receivers(
    const Dealer* dealer, const Cell* src, const Cell* dst, int64_t term_position, int64_t sender, Listing* listing,
    Ints* out,
) except -1 nogil:
    """Fill `out` with the ranks to which `sender`, a holder of `src`, gives the piece."""
    cdef Deal deal
    cdef Py_ssize_t i
    start_deal(&deal, dealer, src, dst, term_position, listing)
    find_overlap(&deal)
    out.size = 0
    push_if_in_line(&deal, dst.copies, sender, out)
    if dealer.nodes == NULL:
        push_dealt(&deal, dst.copies, sender, out)
    else:
        push_dealt_by_node(&deal, dst.copies, sender, out)
    for i in range(out.size):
        out.at[i] = in_line(&deal, out.at[i])
    return 0


cdef bint find_served(
    const Dealer* dealer, const Cell* src, const Reach* dst, int64_t term_position, int64_t sender, Listing* listing,
    Ints* out,
) except -1 nogil:
    """Fill `out` with the positions of some cells of dst, among them all that `sender` gives a piece of `src`.

    The cells within reach stand between its two corners in the line. Returns False where it is less work to visit them.
    """
    cdef Deal deal
    cdef Cell corner
    cdef Py_ssize_t i
    corner.geometry, corner.position, corner.holders = dst.geometry, dst.first, NULL
    start_deal(&deal, dealer, src, &corner, term_position, listing)
    cdef int64_t copies = dst.geometry.copies
    cdef int64_t count = number_of(&deal.line, dst.last) + copies - deal.first
    if dealer.nodes != NULL or count // deal.holders.size >= dst.cells - 1:
        return False
    find_overlap(&deal)
    out.size = 0
    push_if_in_line(&deal, count, sender, out)
    push_dealt(&deal, count, sender, out)
    for i in range(out.size):
        out.at[i] = member(&deal.line, out.at[i] - out.at[i] % copies)
    sort_unique(out, 0)
    return True
