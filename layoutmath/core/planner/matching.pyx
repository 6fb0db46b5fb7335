"""One rank's part of a resharding.

For each of the rank's own cells, the other layout is asked which of its cells touch it. Each such pair is a piece:
its runs are matched dim by dim into strided boxes, and `dealing` names the rank at the other end. Sender and receiver
meet the same pairs, so their parts agree without a message.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport free

from layoutmath.core.indexing.box_index cimport box_at
from layoutmath.core.planner.tiles cimport Cell, Walk, visit_own_cells, visit_touched_cells
from layoutmath.core.planner.sender_selection cimport Listing, find_receivers, find_sender, find_served
from layoutmath.core.indexing.geometry cimport Slot, coordinate_at, dim_of, position_for
from layoutmath.core.mesh cimport position_of, rank_at
from layoutmath.core.planner.bounding_ranges cimport Reach, find_reach
from layoutmath.core.indexing.runs cimport X, Y, Run, Runs, Span, clip, match
from layoutmath.core.indexing.shapes cimport check_addressable
from layoutmath.core.indexing.segments cimport Scratch, free_scratch, new_scratch
from layoutmath.core.transfers cimport Entry
from layoutmath.core.indexing.vectors cimport MAX_ITEMS, Ints, grow, refuse_size

# Below this many ranks on the other side, a part takes less time than winning the GIL back can.
cdef int64_t MANY_RANKS = 1 << 14


cdef struct Part:
    const Move* move
    void* transfers  # a Transfers, borrowed
    bint receiving
    int64_t rank
    int64_t first_term, stop_term
    Scratch scratch
    Listing listing
    Ints receivers, served
    const Cell* own
    int64_t visits  # of cells on either side


# Where an index of a cell's runs lies in one holder's shard, in elements.
cdef struct Address:
    int64_t offset
    int64_t strides[MAX_DIMS]


cdef int prepare_move(
    Move* move, const Geometry* src, const Geometry* dst, const int64_t* shape, int ndim, const int64_t* axes
) except -1:
    """`axes` is a permutation, or NULL for none."""
    cdef int dim, src_dim
    move.src.geometry, move.dst.geometry = src, dst
    move.ndim, move.loops, move.empty = ndim, ndim, False
    for dim in range(ndim):
        src_dim = dim if axes == NULL else <int>axes[dim]
        move.src.shape[dim], move.src.dims[dim] = shape[dim], src_dim
        move.dst.shape[dim], move.dst.dims[dim] = shape[src_dim], dim
        move.strided[dim] = dim_of(src, src_dim).strided or dim_of(dst, dim).strided
        move.loops += move.strided[dim]
        move.empty |= shape[dim] == 0
    move.dealer = Dealer(ndim, &move.src.dims[0], False, 0, NULL)
    check_addressable(src, move.src.shape, ndim)
    check_addressable(dst, move.dst.shape, ndim)
    return 0


cdef inline void locate(Address* address, const Cell* cell, int ndim, int64_t rank) noexcept nogil:
    cdef const int64_t* box
    cdef int64_t stride = 1
    cdef int dim
    address.offset = cell.shift if cell.geometry.flat >= 0 else 0
    if cell.holders == NULL:
        for dim in range(ndim - 1, -1, -1):
            address.strides[dim] = stride
            stride *= cell.lengths[dim]
        return
    box = box_at(cell.geometry.tree, position_of(&cell.geometry.ranks, rank))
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


cdef inline int add_entry(
    Part* part, Transfers transfers, const Entry* piece, const Cell* src, const Cell* dst, const Span* spans
) except -1 nogil:
    """Add a piece for one pair of ranks, with a box for each choice of one run per dim."""
    cdef const Move* move = part.move
    cdef int dim, ndim = move.ndim, loops = move.loops, width = 2 + 3 * loops
    cdef Py_ssize_t chosen[MAX_DIMS]
    cdef Address source, target
    cdef int64_t size, src_offset, dst_offset, src_stride
    cdef int64_t* box
    cdef int64_t* loop
    cdef const Run* run
    # Expect a transfer for each strand, so that the arrays seldom grow twice.
    cdef Py_ssize_t expected = part.scratch.strand_count, boxes = transfers.box_count + piece.box_count
    if transfers.count == transfers.entry_capacity:
        grow(&transfers.entries, &transfers.entry_capacity, max(transfers.count + 1, expected), sizeof(Entry))
    if boxes > transfers.box_capacity:
        grow(&transfers.boxes, &transfers.box_capacity, max(boxes, expected), width * sizeof(int64_t))
    cdef Entry* entry = &transfers.entries[transfers.count]
    entry.src, entry.dst, entry.term, entry.size = piece.src, piece.dst, piece.term, 0
    entry.first_box, entry.box_count = transfers.box_count, piece.box_count
    locate(&source, src, ndim, entry.src)
    locate(&target, dst, ndim, entry.dst)
    for dim in range(ndim):
        chosen[dim] = spans[dim].start
    box = transfers.boxes + entry.first_box * width
    while True:
        size, src_offset, dst_offset, loop = 1, source.offset, target.offset, box + 2
        for dim in range(ndim):
            run, src_stride = &part.scratch.runs.at[chosen[dim]], source.strides[move.src.dims[dim]]
            src_offset += run.x * src_stride
            dst_offset += run.y * target.strides[dim]
            size *= run.count * run.length
            if move.strided[dim]:
                loop = put_loop(loop, loops, run.count, run.x_stride, src_stride, run.y_stride, target.strides[dim])
            loop = put_loop(loop, loops, run.length, 1, src_stride, 1, target.strides[dim])
        box[0], box[1] = src_offset, dst_offset
        box += width
        entry.size += size
        dim = ndim - 1
        while dim >= 0 and chosen[dim] + 1 == spans[dim].stop:
            chosen[dim] = spans[dim].start
            dim -= 1
        if dim < 0:
            break
        chosen[dim] += 1
    transfers.count += 1
    transfers.box_count = boxes
    return 0


cdef inline Py_ssize_t intersect(
    const Move* move, Runs* runs, const Cell* src, const Cell* dst, Span* spans
) except -1 nogil:
    """Fill `spans` with x in src's block and y in dst's, and return how many boxes that makes."""
    cdef Py_ssize_t boxes = 1
    cdef int64_t src_dim
    cdef int dim
    for dim in range(move.ndim):
        src_dim = move.src.dims[dim]
        match(runs, &spans[dim], runs, src.runs[src_dim], dst.runs[dim], Y)
        if src.geometry.flat >= 0:
            clip(runs, &spans[dim], X, src.start[src_dim], src.stop[src_dim])
        if dst.geometry.flat >= 0:
            clip(runs, &spans[dim], Y, dst.start[dim], dst.stop[dim])
        boxes = min(boxes * (spans[dim].stop - spans[dim].start), MAX_ITEMS + 1)
    return boxes


cdef inline int64_t term_position(const Geometry* geometry, int64_t term) noexcept nogil:
    """What a term adds to the position of a cell's holders."""
    return position_for(&geometry.slots[geometry.terms], term) if term else 0


cdef inline int count_visit(Part* part) except -1 nogil:
    """A piece that another holder sends takes time and no memory, so the limit on memory would never end the walk."""
    part.visits += 1
    if part.visits > 2 * MAX_ITEMS:
        refuse_size()
    return 0


cdef int visit_piece(void* context, const Cell* other) except -1 nogil:
    cdef Part* part = <Part*>context
    cdef const Cell* src = other if part.receiving else part.own
    cdef const Cell* dst = part.own if part.receiving else other
    cdef const Dealer* dealer = &part.move.dealer
    cdef Py_ssize_t i, top = part.scratch.runs.size
    cdef Span spans[MAX_DIMS]
    cdef Entry entry = Entry(part.rank, part.rank, 0, 0, 0, intersect(part.move, &part.scratch.runs, src, dst, spans))
    cdef int64_t term, shift
    count_visit(part)
    for term in range(part.first_term, part.stop_term if entry.box_count else 0):
        entry.term = term
        shift = term_position(src.geometry, term)
        if part.receiving and src.copies == 1:
            entry.src = rank_at(&src.geometry.ranks, src.position + shift)
        elif part.receiving:
            entry.src = find_sender(dealer, src, dst, shift, part.rank, &part.listing)
        elif src.copies == 1 and dst.copies == 1:
            entry.dst = rank_at(&dst.geometry.ranks, dst.position)
        else:
            find_receivers(dealer, src, dst, shift, part.rank, &part.listing, &part.receivers)
            for i in range(part.receivers.size):
                entry.dst = part.receivers.at[i]
                add_entry(part, <Transfers>part.transfers, &entry, src, dst, spans)
            continue
        add_entry(part, <Transfers>part.transfers, &entry, src, dst, spans)
    part.scratch.runs.size = top
    return 0


cdef bint visit_served(Part* part, const Walk* walk, const Span* wanted) except -1 nogil:
    """Visit only the cells of dst that this holder serves, or return False if that would gain nothing."""
    cdef Reach reach
    cdef Py_ssize_t i
    cdef int64_t shift = term_position(part.own.geometry, part.first_term)
    if not find_reach(walk, wanted, &reach):
        return False
    if not find_served(&part.move.dealer, part.own, &reach, shift, part.rank, &part.listing, &part.served):
        return False
    for i in range(part.served.size):
        visit_own_cells(walk, part.served.at[i])
    return True


cdef int visit_own(void* context, const Cell* cell) except -1 nogil:
    cdef Part* part = <Part*>context
    cdef const Move* move = part.move
    cdef const End* own = &move.dst if part.receiving else &move.src
    cdef const End* other = &move.src if part.receiving else &move.dst
    cdef Walk walk = Walk(&part.scratch, other.geometry, &other.shape[0], move.ndim, visit_piece, part)
    cdef Py_ssize_t top = part.scratch.runs.size
    cdef Span wanted[MAX_DIMS]
    cdef Span span
    cdef int dim
    count_visit(part)
    for dim in range(move.ndim):
        span = cell.runs[own.dims[dim]]
        if cell.geometry.flat >= 0:
            clip(&part.scratch.runs, &span, X, cell.start[own.dims[dim]], cell.stop[own.dims[dim]])
        if span.start == span.stop:
            break
        wanted[other.dims[dim]] = span
    else:
        part.own = cell
        if part.receiving or cell.copies == 1 or not visit_served(part, &walk, wanted):
            visit_touched_cells(&walk, wanted)
    part.scratch.runs.size = top
    return 0


cdef Transfers plan_part(const Move* move, int64_t rank, bint receiving):
    """What a rank receives, or sends: nothing, if it is not in that side's mesh."""
    cdef Transfers transfers = Transfers.__new__(Transfers)
    cdef const End* own = &move.dst if receiving else &move.src
    cdef const End* other = &move.src if receiving else &move.dst
    cdef int64_t position = position_of(&own.geometry.ranks, rank)
    cdef Part part
    cdef Walk walk = Walk(&part.scratch, own.geometry, &own.shape[0], move.ndim, visit_own, &part)
    cdef const Slot* terms
    transfers.loops = move.loops
    if position < 0 or move.empty:
        return transfers
    part.move, part.transfers, part.receiving, part.rank = move, <void*>transfers, receiving, rank
    part.first_term, part.stop_term, part.scratch, part.listing.holders.size = 0, 1, new_scratch(), 0
    part.listing.numbers = part.receivers = part.served = Ints(NULL, 0, 0)
    part.visits = 0
    if move.src.geometry.terms >= 0:
        terms = &move.src.geometry.slots[move.src.geometry.terms]
        part.first_term = 0 if receiving else coordinate_at(terms, position)
        part.stop_term = terms.size if receiving else part.first_term + 1
    try:
        if other.geometry.ranks.size < MANY_RANKS:
            visit_own_cells(&walk, position)
            transfers.merge()
        else:
            with nogil:
                visit_own_cells(&walk, position)
                transfers.merge()
    finally:
        free_scratch(&part.scratch)
        free(part.listing.numbers.at)
        free(part.receivers.at)
        free(part.served.at)
    return transfers
