"""How much a plan moves: in closed form for plain even cuts, and otherwise by visiting every rank's transfers."""

from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t

from layoutmath.core.algebra.digits cimport MAX_LINKS, Links, Place, add_link, align, mark_independent, same_place
from layoutmath.core.checks cimport MAX_DIMS, MAX_SIZE, ceil_div
from layoutmath.core.indexing.division cimport PLAIN
from layoutmath.core.indexing.geometry cimport AxisGroup, Dim, Geometry, dim_of
from layoutmath.core.mesh cimport Ranks, rank_at
from layoutmath.core.planner.matching cimport End, plan_part
from layoutmath.core.transfers cimport Transfers

# The numbers that have digits, beside the dims. A term counts as an element of its own, with its number as an index.
cdef enum:
    TERM = MAX_DIMS
    KEPT_TERM, POSITION, OTHER_POSITION

cdef enum:
    OF_RANK, OF_ELEMENT  # the ends of a link

cdef enum:
    HELD, WANTED  # the tags of src's links, and of dst's


cdef struct EvenMove:
    Links links
    bint shares_ranks  # all of them, in one order; or else none


cdef void link_group(Links* links, const Geometry* geometry, int index, Place place, int ranks, int tag) noexcept:
    cdef const AxisGroup* group = &geometry.groups[index]
    cdef int64_t size
    cdef int i
    for i in range(group.axis_count):
        size = group.axes[i].size
        add_link(links, size, Place(ranks, geometry.ranks.size // group.axes[i].stride // size), place, tag)
        place.above *= size


cdef bint link_layout(Links* links, const End* side, int ndim, int ranks, int tag) noexcept:
    """Add the links of one side. False unless its cuts are plain and even."""
    cdef const Geometry* geometry = side.geometry
    cdef const AxisGroup* group
    cdef const Dim* cuts
    cdef int64_t n, above
    cdef int dim, level
    if geometry.tree != NULL or geometry.flat >= 0 or geometry.halos:
        return False
    for dim in range(ndim):
        cuts, n, above = dim_of(geometry, <int>side.dims[dim]), side.shape[side.dims[dim]], 1
        if not cuts.plain:
            return False
        for level in range(cuts.first_group, cuts.stop_group):
            group = &geometry.groups[level]
            if group.rule.kind != PLAIN or group.rule.pieces != group.size:
                return False
            if n % group.size or n // group.size % group.rule.unit:
                return False
            link_group(links, geometry, level, Place(dim, above), ranks, tag)
            n, above = n // group.size, above * group.size
    for level in range(dim_of(geometry, ndim).stop_group, geometry.group_count):
        if level == geometry.kept:
            link_group(links, geometry, level, Place(KEPT_TERM, 1), ranks, tag)
        elif geometry.groups[level].partial:
            link_group(links, geometry, level, Place(TERM, 1), ranks, tag)
    return True


cdef bint as_even_move(const LayoutPair* pair, EvenMove* move) noexcept:
    cdef const Ranks* src = &pair.src.geometry.ranks
    cdef const Ranks* dst = &pair.dst.geometry.ranks
    move.links.count, move.shares_ranks = 0, pair.policy.same_ranks
    if pair.dst.geometry.partial or not (move.shares_ranks or src.greatest < dst.least or dst.greatest < src.least):
        return False
    return (
        link_layout(&move.links, &pair.src, pair.ndim, POSITION, HELD)
        and link_layout(&move.links, &pair.dst, pair.ndim, POSITION if move.shares_ranks else OTHER_POSITION, WANTED)
        and align(&move.links)
    )


cdef int link_at(const Links* links, int end, Place place, int tag) noexcept:
    """The link of one side that has this digit, or -1."""
    cdef int i
    for i in range(links.count):
        if links.at[i].tag == tag and same_place(links.at[i].ends[end], place):
            return i
    return -1


cdef object element_count(const LayoutPair* pair, const Links* links):
    """With every term counted."""
    cdef int i
    count = 1
    for i in range(pair.ndim):
        count *= pair.src.shape[i]
    for i in range(links.count):
        if links.at[i].tag == HELD and links.at[i].ends[OF_ELEMENT].number >= TERM:
            count *= links.at[i].size
    return count


cdef object moved_evenly(const LayoutPair* pair, const EvenMove* move):
    cdef bint independent[MAX_LINKS]
    cdef int i
    needed = at_hand = element_count(pair, &move.links) * pair.dst.geometry.ranks.size
    mark_independent(&move.links, independent)
    for i in range(move.links.count):
        if move.links.at[i].tag == WANTED:
            needed //= move.links.at[i].size
        if independent[i]:
            at_hand //= move.links.at[i].size
    return needed - at_hand if move.shares_ranks else needed


cdef tuple busiest_evenly(const LayoutPair* pair, const EvenMove* move):
    """All transfers have one size, and the replicas of a tile share its receivers round-robin."""
    cdef const Links* links = &move.links
    cdef int64_t senders = 1  # of one receiver
    cdef int64_t receivers = pair.dst.geometry.ranks.size  # of one tile
    cdef int64_t replicas = pair.src.geometry.ranks.size
    cdef int64_t one_in = 1  # of a tile's replicas is among its receivers, if any is
    cdef bint all_serve_themselves = move.shares_ranks, all_tiles_stay = move.shares_ranks
    cdef int i, other
    size = element_count(pair, links)
    for i in range(links.count):
        other = link_at(links, OF_ELEMENT, links.at[i].ends[OF_ELEMENT], WANTED if links.at[i].tag == HELD else HELD)
        if links.at[i].tag == HELD:
            replicas //= links.at[i].size
            senders *= links.at[i].size if other < 0 else 1
            size //= links.at[i].size
        elif other < 0:
            size //= links.at[i].size
        else:  # a digit of the elements that both sides cut
            receivers //= links.at[i].size
            if not same_place(links.at[i].ends[OF_RANK], links.at[other].ends[OF_RANK]):
                all_serve_themselves = False
                all_tiles_stay &= link_at(links, OF_RANK, links.at[i].ends[OF_RANK], HELD) < 0
                one_in *= links.at[i].size
    sent = ceil_div(receivers - (replicas // one_in if all_tiles_stay else 0), replicas)
    received = senders - all_serve_themselves
    return size * sent, size * received, sent, received


cdef tuple crossing(const LayoutPair* pair, int64_t position, bint receiving):
    """The elements and the transfers that the rank at a position exchanges with other ranks."""
    cdef const End* side = &pair.dst if receiving else &pair.src
    cdef Transfers transfers = plan_part(pair, rank_at(&side.geometry.ranks, position), receiving)
    cdef int64_t elements = 0, count = 0
    cdef Py_ssize_t i
    PyErr_CheckSignals()
    overflow = 0
    for i in range(transfers.count):
        if elements >= MAX_SIZE:
            overflow, elements = overflow + <object>elements, 0
        if transfers.entries[i].src != transfers.entries[i].dst:
            elements += transfers.entries[i].size
            count += 1
    return overflow + <object>elements, count


cdef object moved_elements(const LayoutPair* pair):
    cdef EvenMove move
    cdef int64_t position
    if pair.empty:
        return 0
    if as_even_move(pair, &move):
        return moved_evenly(pair, &move)
    total = 0
    for position in range(pair.dst.geometry.ranks.size):
        total += crossing(pair, position, True)[0]
    return total


cdef bint moves_nothing(const LayoutPair* pair) except -1:
    cdef EvenMove move
    cdef int64_t position
    if pair.empty or as_even_move(pair, &move):
        return moved_elements(pair) == 0
    for position in range(pair.dst.geometry.ranks.size):
        if crossing(pair, position, True)[0]:
            return False
    return True


cdef tuple most_crossing(const LayoutPair* pair, bint receiving):
    cdef const End* side = &pair.dst if receiving else &pair.src
    cdef int64_t position
    most_elements = most_transfers = 0
    for position in range(side.geometry.ranks.size):
        elements, transfers = crossing(pair, position, receiving)
        most_elements, most_transfers = max(most_elements, elements), max(most_transfers, transfers)
    return most_elements, most_transfers


cdef tuple busiest(const LayoutPair* pair):
    """The most elements that a rank sends, and receives; then the most transfers."""
    cdef EvenMove move
    if pair.empty:
        return 0, 0, 0, 0
    if pair.policy.nodes == NULL and as_even_move(pair, &move):
        return busiest_evenly(pair, &move)
    sent, sends = most_crossing(pair, False)
    received, receives = most_crossing(pair, True)
    return sent, received, sends, receives
