"""Which replica of a piece sends it to which receiver. A piece is where a tile of src meets a tile of dst.

The ranks of dst are put in one queue, in which the receivers of any one piece are neighbours, and so are the pieces
that one tile of src falls into. Ranks that hold that tile need nothing, and leave the queue. The others are assigned to
the replicas round-robin.

For example, ranks 0 and 1 hold a whole vector, and ranks 0 to 5 want a sixth each. The queue is 0, 1, 2, 3, 4, 5. Ranks
0 and 1 leave it, so ranks 2, 3, 4, 5 have the turns 0, 1, 2, 3, and turn t goes to replica t % 2: rank 0 sends to 2 and
4, and rank 1 to 3 and 5. Rank 4 works this out as its number in the queue, 4, less the 2 replicas before it. Rank 0
inverts that for the turns 0 and 2. Both are arithmetic, so neither lists the ranks that it has no dealings with. Only
where the two meshes overlap in no regular way are the replicas listed.

`models/replicas.py` relates this to the other choices of a replica.
"""

from libc.stdint cimport INT64_MAX, int64_t

from layoutmath.core.checks cimport MAX_DIMS, gcd
from layoutmath.core.indexing.geometry cimport MAX_AXIS_GROUPS, Dim, Geometry, dim_of
from layoutmath.core.indexing.rank_sets cimport (
    Lattice, RankSet, add_digit, common_before, follows_axes, member, number_of, same_set, start_set, to_lattice,
)
from layoutmath.core.indexing.vectors cimport MAX_ITEMS, count_below, push_int, refuse_size, sort_unique
from layoutmath.core.mesh cimport Ranks, position_of, rank_at
from layoutmath.core.planner.tiles cimport add_duplicate_digits, repeat_in, replicas_of


cdef enum Overlap:
    DISJOINT, REGULAR, LISTED


cdef struct Selection:
    const SenderPolicy* policy
    RankSet replicas
    RankSet queue
    int64_t first  # the number of the piece's first receiver
    int64_t shift  # added to every turn
    Overlap overlap
    int64_t queue_first, queue_step  # REGULAR: how positions of dst map to the integers of `lattice`
    Lattice lattice  # REGULAR: the replicas
    ListedReplicas* listing  # LISTED


cdef void form_queue(Selection* selection, const Geometry* src, const Tile* dst) noexcept nogil:
    """Order dst's digits: those that one tile of src fixes, those that vary within it, then the replicas.

    Where the two layouts' edges do not queue up, a tile meets only some values of a dim's varying digits. Such dims go
    first, the fewer values the earlier: further in, they would space the tile's turns evenly, onto the same replicas.
    """
    cdef const Geometry* geometry = dst.geometry
    cdef int64_t within[MAX_AXIS_GROUPS]
    cdef int64_t met[MAX_DIMS]  # about how many values a tile meets; INT64_MAX for all
    cdef int order[MAX_DIMS]
    cdef int64_t unmatched, pieces, fixed, src_pieces
    cdef const Dim* cuts
    cdef int dim, i, place
    selection.first, selection.shift = 0, selection.policy.rotate
    if dst.listed != NULL:
        replicas_of(&selection.queue, dst, dst.position)
        selection.shift += dst.listed - geometry.tree.replicas.at
        return
    start_set(&selection.queue, geometry, dst.origin)
    for dim in range(geometry.ndim):
        cuts, src_pieces = &geometry.dims[dim], dim_of(src, <int>selection.policy.src_dims[dim]).pieces
        unmatched, met[dim] = src_pieces, INT64_MAX
        for i in range(cuts.first_group, cuts.stop_group):
            pieces = geometry.groups[i].rule.pieces // repeat_in(dst, i)
            fixed = gcd(pieces, unmatched)
            within[i] = pieces // fixed
            unmatched //= fixed
            if within[i] > 1 and unmatched > 1:
                unmatched, met[dim] = 1, cuts.pieces // src_pieces
            add_digit(&selection.queue, i, within[i] * repeat_in(dst, i), fixed)
        place = dim
        while place and met[order[place - 1]] > met[dim]:
            order[place] = order[place - 1]
            place -= 1
        order[place] = dim
    for place in range(geometry.ndim):
        cuts = &geometry.dims[order[place]]
        for i in range(cuts.first_group, cuts.stop_group):
            add_digit(&selection.queue, i, repeat_in(dst, i), within[i])
    if geometry.flat >= 0:
        i = geometry.flat
        add_digit(&selection.queue, i, repeat_in(dst, i), geometry.groups[i].rule.pieces // repeat_in(dst, i))
    add_duplicate_digits(&selection.queue, dst, False)
    selection.first = number_of(&selection.queue, dst.position)


cdef int find_overlap(Selection* selection) except -1 nogil:
    cdef const RankSet* replicas = &selection.replicas
    cdef const RankSet* queue = &selection.queue
    cdef ListedReplicas* listing = selection.listing
    cdef const Ranks* src = &replicas.geometry.ranks
    cdef const Ranks* dst = &queue.geometry.ranks
    cdef bint ascending = src.table == NULL and dst.table == NULL and src.step > 0 and dst.step > 0
    cdef bint are_lattices = follows_axes(replicas) and follows_axes(queue)
    if src.greatest < dst.least or dst.greatest < src.least:
        selection.overlap = DISJOINT
    elif are_lattices and ascending:  # compare ranks
        selection.overlap, selection.queue_first, selection.queue_step = REGULAR, dst.first, dst.step
        to_lattice(replicas, src.first, src.step, &selection.lattice)
    elif are_lattices and selection.policy.same_ranks:  # compare positions
        selection.overlap, selection.queue_first, selection.queue_step = REGULAR, 0, 1
        to_lattice(replicas, 0, 1, &selection.lattice)
    else:
        selection.overlap = LISTED
        if not (same_set(replicas, &listing.replicas) and same_set(queue, &listing.queue)):
            list_replicas(selection, &listing.numbers)
            listing.replicas, listing.queue = replicas[0], queue[0]
    return 0


cdef int list_replicas(const Selection* selection, Ints* numbers) except -1 nogil:
    cdef int64_t i, number
    numbers.size = 0
    if min(selection.replicas.size, selection.queue.size) > MAX_ITEMS:
        refuse_size()
    if selection.replicas.size <= selection.queue.size:
        for i in range(selection.replicas.size):
            number = number_of(&selection.queue, position_of(&selection.queue.geometry.ranks, replica(selection, i)))
            if number >= 0:
                push_int(numbers, number)
        sort_unique(numbers, 0)
    else:
        for number in range(selection.queue.size):
            if holds(selection, in_queue(selection, number)):
                push_int(numbers, number)
    return 0


cdef inline int64_t replica(const Selection* selection, int64_t number) noexcept nogil:
    return rank_at(&selection.replicas.geometry.ranks, member(&selection.replicas, number))


cdef inline int64_t in_queue(const Selection* selection, int64_t number) noexcept nogil:
    return rank_at(&selection.queue.geometry.ranks, member(&selection.queue, number))


cdef inline bint holds(const Selection* selection, int64_t rank) noexcept nogil:
    return number_of(&selection.replicas, position_of(&selection.replicas.geometry.ranks, rank)) >= 0


cdef int64_t lacking_before(const Selection* selection, int64_t number) noexcept nogil:
    """How many of the first ranks in the queue are not replicas."""
    if selection.overlap == DISJOINT:
        return number
    if selection.overlap == LISTED:
        return number - count_below(selection.listing.numbers.at, selection.listing.numbers.size, number)
    return number - common_before(
        &selection.queue, selection.queue_first, selection.queue_step, number, &selection.lattice
    )


cdef inline int64_t round_robin(const Selection* selection, int64_t turn, int64_t among) noexcept nogil:
    return (turn % among + selection.shift % among) % among


cdef int64_t choose(const Selection* selection, int64_t turn, int64_t receiver) noexcept nogil:
    """The sender for a turn: among the replicas on the receiver's node, if there are any."""
    cdef const int64_t* nodes = selection.policy.nodes
    cdef int64_t i, near = 0
    if nodes != NULL:
        for i in range(selection.replicas.size):
            near += nodes[replica(selection, i)] == nodes[receiver]
    if near:
        near = round_robin(selection, turn, near)
        for i in range(selection.replicas.size):
            near -= nodes[replica(selection, i)] == nodes[receiver]
            if near < 0:
                return replica(selection, i)
    return replica(selection, round_robin(selection, turn, selection.replicas.size))


cdef int64_t find_sender(
    const SenderPolicy* policy, const Tile* src, const Tile* dst, int64_t first_replica, int64_t receiver,
    ListedReplicas* listing
) except -1 nogil:
    """The rank from which `receiver`, a replica of `dst`, gets the piece."""
    cdef Selection selection
    selection.policy, selection.listing = policy, listing
    replicas_of(&selection.replicas, src, first_replica)
    if holds(&selection, receiver):
        return receiver
    form_queue(&selection, src.geometry, dst)
    find_overlap(&selection)
    cdef int64_t number = number_of(&selection.queue, position_of(&dst.geometry.ranks, receiver))
    return choose(&selection, lacking_before(&selection, number), receiver)


cdef int64_t number_with_turn(const Selection* selection, int64_t turn, int64_t low, int64_t high) noexcept nogil:
    """The inverse of `lacking_before`, known to lie in [low, high]."""
    cdef int64_t middle
    while low < high:
        middle = low + (high - low) // 2
        if lacking_before(selection, middle + 1) > turn:
            high = middle
        else:
            low = middle + 1
    return low


cdef inline void start_selection(
    Selection* selection, const SenderPolicy* policy, const Tile* src, const Tile* dst, int64_t first_replica,
    ListedReplicas* listing
) noexcept nogil:
    selection.policy, selection.listing = policy, listing
    replicas_of(&selection.replicas, src, first_replica)
    form_queue(selection, src.geometry, dst)


cdef int push_if_in_queue(const Selection* selection, int64_t count, int64_t rank, Ints* out) except -1 nogil:
    cdef int64_t number = number_of(&selection.queue, position_of(&selection.queue.geometry.ranks, rank))
    if selection.first <= number < selection.first + count:
        push_int(out, number)
    return 0


cdef int push_assigned(const Selection* selection, int64_t count, int64_t sender, Ints* out) except -1 nogil:
    """Push the numbers of the ranks that `sender` serves, among `count` ranks of the queue from `selection.first`."""
    cdef int64_t size = selection.replicas.size
    cdef int64_t own = number_of(&selection.replicas, position_of(&selection.replicas.geometry.ranks, sender))
    cdef int64_t first_turn = lacking_before(selection, selection.first)
    cdef int64_t lacking = lacking_before(selection, selection.first + count) - first_turn
    cdef int64_t number, turn = (own - round_robin(selection, first_turn, size) + size) % size
    if lacking // size > MAX_ITEMS:
        refuse_size()
    while turn < lacking:
        number = selection.first + turn
        push_int(out, number_with_turn(selection, first_turn + turn, number, number + count - lacking))
        turn += size
    return 0


cdef int push_assigned_by_node(const Selection* selection, int64_t count, int64_t sender, Ints* out) except -1 nogil:
    """`push_assigned` where nodes are known. They follow no pattern, so each rank is asked."""
    cdef const int64_t* nodes = selection.policy.nodes
    cdef int64_t own = number_of(&selection.replicas, position_of(&selection.replicas.geometry.ranks, sender))
    cdef int64_t number, rank, turn = lacking_before(selection, selection.first)
    for number in range(selection.first, selection.first + count):
        rank = in_queue(selection, number)
        if not holds(selection, rank):
            if nodes[rank] == nodes[sender] or round_robin(selection, turn, selection.replicas.size) == own:
                if choose(selection, turn, rank) == sender:
                    push_int(out, number)
            turn += 1
    return 0


cdef int find_receivers(
    const SenderPolicy* policy, const Tile* src, const Tile* dst, int64_t first_replica, int64_t sender,
    ListedReplicas* listing, Ints* out,
) except -1 nogil:
    """Fill `out` with the ranks to which `sender`, a replica of `src`, gives the piece."""
    cdef Selection selection
    cdef Py_ssize_t i
    start_selection(&selection, policy, src, dst, first_replica, listing)
    find_overlap(&selection)
    out.size = 0
    push_if_in_queue(&selection, dst.replica_count, sender, out)
    if policy.nodes == NULL:
        push_assigned(&selection, dst.replica_count, sender, out)
    else:
        push_assigned_by_node(&selection, dst.replica_count, sender, out)
    for i in range(out.size):
        out.at[i] = in_queue(&selection, out.at[i])
    return 0


cdef bint find_served(
    const SenderPolicy* policy, const Tile* src, const Bounds* dst, int64_t first_replica, int64_t sender,
    ListedReplicas* listing, Ints* out,
) except -1 nogil:
    """Fill `out` with the positions of some tiles of dst, among them all that `sender` gives a piece of `src`.

    The tiles within the bounds stand between the corners in the queue. Returns False if visiting them is less work.
    """
    cdef Selection selection
    cdef Tile corner
    cdef Py_ssize_t i
    corner.geometry, corner.origin, corner.position, corner.listed = dst.geometry, dst.origin, dst.first, NULL
    start_selection(&selection, policy, src, &corner, first_replica, listing)
    cdef int64_t replica_count = dst.geometry.replica_count
    cdef int64_t count = number_of(&selection.queue, dst.last) + replica_count - selection.first
    if policy.nodes != NULL or count // selection.replicas.size >= dst.tiles - 1:
        return False
    find_overlap(&selection)
    out.size = 0
    push_if_in_queue(&selection, count, sender, out)
    push_assigned(&selection, count, sender, out)
    for i in range(out.size):
        out.at[i] = member(&selection.queue, out.at[i] - out.at[i] % replica_count)
    sort_unique(out, 0)
    return True
