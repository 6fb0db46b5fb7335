"""One rank's part of a resharding.

For each of the rank's own tiles, the other layout is asked which of its tiles touch it. Each such pair is a piece: its
runs are matched dim by dim into strided boxes, and `sender_selection` names the rank at the other end. Sender and
receiver meet the same pairs, so their parts agree without a message. The package's `__init__.py` works an example.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport free

from layoutmath.core.indexing.box_index cimport box_at
from layoutmath.core.indexing.division cimport CYCLIC, EQUAL_PARTS
from layoutmath.core.indexing.geometry cimport coordinate_at, dim_of, position_for
from layoutmath.core.indexing.rank_sets cimport RankSet, digits_at, member
from layoutmath.core.indexing.runs cimport Y, Run, RunList, Runs, match
from layoutmath.core.indexing.segments cimport Scratch, free_scratch, new_scratch
from layoutmath.core.indexing.shapes cimport check_addressable
from layoutmath.core.indexing.vectors cimport MAX_ITEMS, Ints, grow, refuse_size
from layoutmath.core.mesh cimport position_of, rank_at
from layoutmath.core.planner.bounding_ranges cimport Bounds, find_bounds
from layoutmath.core.planner.sender_selection cimport ListedReplicas, find_receivers, find_sender, find_served
from layoutmath.core.planner.tiles cimport Tile, Walk, terms_of, visit_own_tiles, visit_touched_tiles
from layoutmath.core.transfers cimport Entry

# Below this many ranks on the other side, a part takes less time than winning the GIL back can.
cdef int64_t MANY_RANKS = 1 << 14


cdef struct RankPlan:
    const LayoutPair* pair
    void* transfers  # a Transfers, borrowed
    bint receiving
    int64_t rank, position
    int64_t other_origin  # for a Walk of the other side
    Scratch scratch
    ListedReplicas listing
    Ints receivers, served
    const Tile* own
    int64_t own_term, own_first_replica  # a sender's, of that tile
    int series_dim  # as the rank's own side numbers it
    int64_t visits  # of tiles on either side


# Where an index of a tile's runs lies in one replica's shard, in elements.
cdef struct Address:
    int64_t offset
    int64_t strides[MAX_DIMS]


cdef inline bint is_strided(const Geometry* geometry, int dim) noexcept nogil:
    if geometry.flat >= 0 and geometry.groups[geometry.flat].rule.kind in (CYCLIC, EQUAL_PARTS):
        return True
    return dim_of(geometry, dim).strided


cdef int pair_layouts(
    LayoutPair* pair, const Geometry* src, const Geometry* dst, const int64_t* shape, int ndim, const int64_t* axes
) except -1:
    """`axes` is a permutation, or NULL for none."""
    cdef int dim, src_dim
    pair.src.geometry, pair.dst.geometry = src, dst
    pair.src.is_written, pair.dst.is_written, pair.uneven_terms = False, True, False
    pair.ndim, pair.loops, pair.empty = ndim, ndim, False
    for dim in range(ndim):
        src_dim = dim if axes == NULL else <int>axes[dim]
        pair.src.shape[dim], pair.src.dims[dim] = shape[dim], src_dim
        pair.dst.shape[dim], pair.dst.dims[dim] = shape[src_dim], dim
        pair.strided[dim] = is_strided(src, src_dim) or is_strided(dst, dim)
        pair.loops += pair.strided[dim]
        pair.empty |= shape[dim] == 0
    pair.policy = SenderPolicy(ndim, &pair.src.dims[0], False, 0, NULL)
    check_addressable(src, pair.src.shape, ndim)
    check_addressable(dst, pair.dst.shape, ndim)
    return 0


cdef inline void locate(Address* address, const Tile* tile, int ndim, int64_t rank) noexcept nogil:
    cdef const int64_t* box
    cdef int64_t stride = 1
    cdef int dim
    if tile.listed == NULL:
        address.offset = tile.shift
        for dim in range(ndim):
            address.strides[dim] = tile.strides[dim]
        return
    address.offset = 0
    box = box_at(tile.geometry.tree, position_of(&tile.geometry.ranks, rank))
    for dim in range(ndim - 1, -1, -1):
        address.strides[dim] = stride
        address.offset -= box[2 * dim] * stride
        stride *= box[2 * dim + 1] - box[2 * dim]


cdef inline int64_t* put_loop(
    int64_t* loop, int loops, int64_t count, int64_t src_step, int64_t src_stride, int64_t dst_step, int64_t dst_stride
) noexcept nogil:
    loop[0] = count
    loop[loops] = src_step * src_stride if count > 1 else 0
    loop[2 * loops] = dst_step * dst_stride if count > 1 else 0
    return loop + 1


cdef inline int reserve(Transfers transfers, Py_ssize_t entries, Py_ssize_t boxes) except -1 nogil:
    if entries > transfers.entry_capacity:
        grow(&transfers.entries, &transfers.entry_capacity, entries, sizeof(Entry))
    if boxes > transfers.box_capacity:
        grow(&transfers.boxes, &transfers.box_capacity, boxes, (2 + 3 * transfers.loops) * sizeof(int64_t))
    return 0


cdef inline int add_entry(
    RankPlan* part, Transfers transfers, const Entry* piece, const Tile* src, const Tile* dst, const RunList* lists
) except -1 nogil:
    """Add a piece for one pair of ranks, with a box for each choice of one run per dim."""
    cdef const LayoutPair* pair = part.pair
    cdef int dim, ndim = pair.ndim, loops = pair.loops, width = 2 + 3 * loops
    cdef Py_ssize_t chosen[MAX_DIMS]
    cdef Address source, target
    cdef int64_t size, src_offset, dst_offset, src_stride
    cdef int64_t* box
    cdef int64_t* loop
    cdef const Run* run
    # Expect a transfer for each segment, so that the arrays seldom grow twice.
    cdef Py_ssize_t expected = part.scratch.segment_count, boxes = transfers.box_count + piece.box_count
    reserve(transfers, max(transfers.count + 1, expected), max(boxes, expected))
    cdef Entry* entry = &transfers.entries[transfers.count]
    entry.src, entry.dst, entry.term, entry.size = piece.src, piece.dst, piece.term, 0
    entry.first_box, entry.box_count = transfers.box_count, piece.box_count
    locate(&source, src, ndim, entry.src)
    locate(&target, dst, ndim, entry.dst)
    for dim in range(ndim):
        chosen[dim] = lists[dim].start
    box = transfers.boxes + entry.first_box * width
    while True:
        size, src_offset, dst_offset, loop = 1, source.offset, target.offset, box + 2
        for dim in range(ndim):
            run, src_stride = &part.scratch.runs.at[chosen[dim]], source.strides[pair.src.dims[dim]]
            src_offset += run.x * src_stride
            dst_offset += run.y * target.strides[dim]
            size *= run.count * run.length
            if pair.strided[dim]:
                loop = put_loop(loop, loops, run.count, run.x_stride, src_stride, run.y_stride, target.strides[dim])
            loop = put_loop(loop, loops, run.length, 1, src_stride, 1, target.strides[dim])
        box[0], box[1] = src_offset, dst_offset
        box += width
        entry.size += size
        dim = ndim - 1
        while dim >= 0 and chosen[dim] + 1 == lists[dim].stop:
            chosen[dim] = lists[dim].start
            dim -= 1
        if dim < 0:
            break
        chosen[dim] += 1
    transfers.count += 1
    transfers.box_count = boxes
    return 0


cdef int add_series(RankPlan* part, Transfers transfers, const Tile* other) except -1 nogil:
    """The last entry is for the first tile of a series. The others differ in a rank, and in an offset on this side."""
    cdef Entry first = transfers.entries[transfers.count - 1]
    cdef Py_ssize_t i, box, word, more = other.series.count - 1, words = first.box_count * (2 + 3 * part.pair.loops)
    cdef Address own
    locate(&own, part.own, part.pair.ndim, part.rank)
    reserve(transfers, transfers.count + more, transfers.box_count + more * first.box_count)
    cdef Entry* entries = &transfers.entries[transfers.count - 1]
    cdef int64_t* boxes = transfers.boxes + first.first_box * (2 + 3 * part.pair.loops)
    cdef int64_t peer, shift = other.series.length * own.strides[part.series_dim]
    for i in range(1, more + 1):
        peer = rank_at(&other.geometry.ranks, other.position + i * other.series.position_step)
        entries[i] = Entry(
            peer if part.receiving else first.src, first.dst if part.receiving else peer,
            first.term, first.size, first.first_box + i * first.box_count, first.box_count,
        )
        for word in range(words):
            boxes[i * words + word] = boxes[word]
        for box in range(first.box_count):
            boxes[i * words + box * (2 + 3 * part.pair.loops) + part.receiving] += i * shift  # src_offset or dst_offset
    transfers.count += more
    transfers.box_count += more * first.box_count
    return 0


cdef inline Py_ssize_t intersect(
    const LayoutPair* pair, Runs* runs, const Tile* src, const Tile* dst, RunList* lists
) except -1 nogil:
    """Fill `lists` with the xs of src as x and those of dst as y, and return how many boxes that makes."""
    cdef Py_ssize_t boxes = 1
    cdef int dim
    for dim in range(pair.ndim):
        match(runs, &lists[dim], runs, src.runs[pair.src.dims[dim]], dst.runs[dim], Y)
        boxes = min(boxes * (lists[dim].stop - lists[dim].start), MAX_ITEMS + 1)
    return boxes


cdef inline int count_visit(RankPlan* part) except -1 nogil:
    """A piece that another replica sends takes time and no memory, so the limit on memory would never end the walk."""
    part.visits += 1
    if part.visits > 2 * MAX_ITEMS:
        refuse_size()
    return 0


cdef inline int64_t term_label(const LayoutPair* pair, int64_t term, int64_t first_replica) noexcept nogil:
    """Where elements have different terms, these are told apart, and ordered, by their places in the mesh."""
    return first_replica if pair.uneven_terms else term


cdef int receive_piece(RankPlan* part, Entry* entry, const Tile* src, const RunList* lists) except -1 nogil:
    cdef RankSet terms
    cdef int64_t term, first
    terms_of(&terms, src)
    for term in range(terms.size):
        first = member(&terms, term) if term else src.position
        entry.term = term_label(part.pair, term, first)
        if src.replica_count == 1:
            entry.src = rank_at(&src.geometry.ranks, first)
        else:
            entry.src = find_sender(&part.pair.policy, src, part.own, first, part.rank, &part.listing)
        add_entry(part, <Transfers>part.transfers, entry, src, part.own, lists)
    return 0


cdef int send_piece(RankPlan* part, Entry* entry, const Tile* dst, const RunList* lists) except -1 nogil:
    cdef Py_ssize_t i
    entry.term = term_label(part.pair, part.own_term, part.own_first_replica)
    if part.own.replica_count == 1 and dst.replica_count == 1:
        entry.dst = rank_at(&dst.geometry.ranks, dst.position)
        return add_entry(part, <Transfers>part.transfers, entry, part.own, dst, lists)
    find_receivers(&part.pair.policy, part.own, dst, part.own_first_replica, part.rank, &part.listing, &part.receivers)
    for i in range(part.receivers.size):
        entry.dst = part.receivers.at[i]
        add_entry(part, <Transfers>part.transfers, entry, part.own, dst, lists)
    return 0


cdef int visit_piece(void* context, const Tile* other) except -1 nogil:
    cdef RankPlan* part = <RankPlan*>context
    cdef const Tile* src = other if part.receiving else part.own
    cdef const Tile* dst = part.own if part.receiving else other
    cdef Py_ssize_t top = part.scratch.runs.size
    cdef RunList lists[MAX_DIMS]
    cdef Entry entry = Entry(part.rank, part.rank, 0, 0, 0, intersect(part.pair, &part.scratch.runs, src, dst, lists))
    count_visit(part)
    if entry.box_count and part.receiving:
        receive_piece(part, &entry, other, lists)
    elif entry.box_count:
        send_piece(part, &entry, other, lists)
    if entry.box_count and other.series.count > 1:
        add_series(part, <Transfers>part.transfers, other)
    part.scratch.runs.size = top
    return 0


cdef bint visit_served(RankPlan* part, const Walk* walk, const RunList* wanted) except -1 nogil:
    """Visit only the tiles of dst that this replica serves, or return False if that would gain nothing."""
    cdef Bounds bounds
    cdef Py_ssize_t i
    if not find_bounds(walk, wanted, &bounds):
        return False
    if not find_served(
        &part.pair.policy, part.own, &bounds, part.own_first_replica, part.rank, &part.listing, &part.served
    ):
        return False
    for i in range(part.served.size):
        visit_own_tiles(walk, part.served.at[i])
    return True


cdef inline bint has_one_peer_per_piece(const RankPlan* part, const Geometry* other) noexcept nogil:
    """Whether no sender is selected and nothing is reduced, so that like pieces have like entries."""
    return other.replica_count == 1 and not other.partial and (part.receiving or part.own.replica_count == 1)


cdef int visit_own(void* context, const Tile* tile) except -1 nogil:
    cdef RankPlan* part = <RankPlan*>context
    cdef const LayoutPair* pair = part.pair
    cdef const End* own = &pair.dst if part.receiving else &pair.src
    cdef const End* other = &pair.src if part.receiving else &pair.dst
    cdef Walk walk = Walk(
        &part.scratch, other.geometry, &other.shape[0], pair.ndim, part.other_origin, other.is_written,
        -1, visit_piece, part,
    )
    cdef RunList wanted[MAX_DIMS]
    cdef RankSet terms
    cdef int dim
    count_visit(part)
    part.own, part.own_term, part.own_first_replica = tile, 0, tile.position
    if tile.geometry.partial:
        terms_of(&terms, tile)
        part.own_term = digits_at(&terms, part.position)
        part.own_first_replica = member(&terms, part.own_term)
    if part.receiving and part.own_term > 0:  # the first term of dst takes the whole value
        return 0
    for dim in range(pair.ndim):
        wanted[other.dims[dim]] = tile.runs[own.dims[dim]]
        if other.dims[dim] == other.geometry.ndim - 1 and has_one_peer_per_piece(part, other.geometry):
            walk.series_dim, part.series_dim = <int>other.dims[dim], <int>own.dims[dim]
    if part.receiving or tile.replica_count == 1 or not visit_served(part, &walk, wanted):
        visit_touched_tiles(&walk, wanted)
    return 0


cdef Transfers plan_part(const LayoutPair* pair, int64_t rank, bint receiving):
    """What a rank receives, or sends: nothing, if it is not in that side's mesh."""
    cdef Transfers transfers = Transfers.__new__(Transfers)
    cdef const End* own = &pair.dst if receiving else &pair.src
    cdef const End* other = &pair.src if receiving else &pair.dst
    cdef int64_t kept, position = position_of(&own.geometry.ranks, rank)
    cdef RankPlan part
    cdef Walk walk = Walk(
        &part.scratch, own.geometry, &own.shape[0], pair.ndim, 0, own.is_written, -1, visit_own, &part
    )
    transfers.loops = pair.loops
    if position < 0 or pair.empty:
        return transfers
    part.pair, part.transfers, part.receiving = pair, <void*>transfers, receiving
    part.rank, part.position, part.other_origin = rank, position, 0
    part.scratch, part.listing.replicas.size, part.visits = new_scratch(), 0, 0
    part.listing.numbers = part.receivers = part.served = Ints(NULL, 0, 0)
    if own.geometry.kept >= 0:  # a rank deals only with those at the same coordinates on the kept axes
        kept = coordinate_at(&own.geometry.groups[own.geometry.kept], position)
        walk.origin = position_for(&own.geometry.groups[own.geometry.kept], kept)
        part.other_origin = position_for(&other.geometry.groups[other.geometry.kept], kept)
    try:
        if other.geometry.ranks.size < MANY_RANKS:
            visit_own_tiles(&walk, position)
            transfers.merge()
        else:
            with nogil:
                visit_own_tiles(&walk, position)
                transfers.merge()
    finally:
        free_scratch(&part.scratch)
        free(part.listing.numbers.at)
        free(part.receivers.at)
        free(part.served.at)
    return transfers
