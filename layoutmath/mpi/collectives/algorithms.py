"""Who sends what to whom. Each function gives one rank's steps, from arguments that all ranks share.

Within a node, ranks deal with each other directly. Between nodes, data travels in lanes: lane `i` belongs to the
`i`-th rank of every node, and those ranks exchange it along a tree. docs/collectives.md has the costs.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from layoutmath.mpi.engine.steps import (
    SCRATCH,
    Receive,
    Reducer,
    Region,
    Send,
    Step,
    Topology,
    Vector,
    count_bytes,
    direct,
)

Cutter = Callable[[int, int], list[Region]]  # the regions of the elements from a start to a stop

SMALL = 16 << 10  # bytes: sharing out less than this costs more in latency than it saves
CACHED_LANE = 256 << 10  # bytes that a rank reduces and passes on while they are still in its cache
NETWORK_LANE = 1 << 20  # bytes that a rank reduces across nodes at a time, which bounds its scratch memory


def among(ranks: Sequence[int], steps: Iterable[Step]) -> Iterator[Step]:
    """The steps of a collective whose rank `i` is really `ranks[i]`."""
    for step in steps:
        sends = [Send(ranks[send.peer], send.regions) for send in step.sends]
        receives = [
            Receive([ranks[peer] for peer in got.peers], got.regions, got.own, got.reducer, got.stays)
            for got in step.receives
        ]
        yield Step(sends, receives, step.fan_in, step.lockstep)


def all_to_all(topology: Topology, rank: int, width: int) -> Iterator[Step]:
    """Records of `width` bytes: record `r` of buffer 0 goes to rank `r`, into this rank's record of buffer 1.

    Where that would take messages, they are bundled as Bruck does: a record hops by each bit of its distance.
    """
    size = topology.size

    def record(buffer: int, index: int) -> Region:
        return Region(buffer, index % size * width, width, 1)

    def place(distance: int, hopped: int) -> Region:
        """Between hops, a record is in the output and in the scratch by turns, so that it is never overwritten."""
        if not distance % hopped:
            return record(0, rank + distance)
        return record(SCRATCH if (distance // hopped).bit_count() % 2 else 1, rank - distance)

    if len(topology.nodes) == 1:
        sends = {peer: [record(0, peer)] for peer in range(size)}
        yield direct(rank, sends, {peer: [record(1, peer)] for peer in range(size)})
        return
    yield direct(rank, {rank: [record(0, rank)]}, {rank: [record(1, rank)]})
    for hop, _ in _doubling(size):
        distances = [distance for distance in range(size) if distance & hop]
        sent, received = ([place(distance, hopped) for distance in distances] for hopped in (hop, 2 * hop))
        yield direct(rank, {(rank + hop) % size: sent}, {(rank - hop) % size: received})


def all_gather(
    topology: Topology, rank: int, own: Sequence[Region], blocks: Sequence[Sequence[Region]]
) -> Iterator[Step]:
    """Every rank's `own` lands in that rank's entry of `blocks` on all ranks. It may be that entry already."""
    nodes, lanes, node = topology.nodes, topology.lanes, topology.node_of[rank]
    members = nodes[node]
    place = members.index(rank)

    def regions(lane: int, first: int, count: int, without: int | None = None) -> list[Region]:
        """What a lane carries for `count` nodes."""
        ranks = (r for i in range(first, first + count) for r in nodes[i % len(nodes)][lane::lanes] if r != without)
        return [region for r in ranks for region in (own if r == rank else blocks[r])]

    if place >= lanes:
        yield Step([Send(members[place % lanes], own)], [])
    else:
        yield Step([], [Receive((peer,), blocks[peer]) for peer in members[place + lanes :: lanes]])
        for distance, count in _doubling(len(nodes)):
            before, after = (nodes[(node + shift) % len(nodes)][place] for shift in (-distance, distance))
            yield direct(rank, {before: regions(place, node, count)}, {after: regions(place, node + distance, count)})
    sends = {peer: regions(place, 0, len(nodes), peer) for peer in members if peer != rank} if place < lanes else {}
    receives = {members[lane]: regions(lane, 0, len(nodes), rank) for lane in range(lanes) if lane != place}
    if own is not blocks[rank]:
        sends[rank], receives[rank] = list(own), list(blocks[rank])
    yield direct(rank, sends, receives)


def broadcast(topology: Topology, rank: int, root: int, data: Vector) -> Iterator[Step]:
    """`data` goes from `root` to one rank of each node, and from there to the others. The root's is only read."""
    node, home = topology.node_of[rank], topology.node_of[root]
    heads = [members[0] for members in topology.nodes]
    heads[home] = root
    if rank == heads[node]:
        yield from _spread(heads, node, home, data)
    members = topology.nodes[node]
    yield from _spread(members, members.index(rank), members.index(heads[node]), data)


def _spread(ranks: Sequence[int], place: int, first: int, data: Vector) -> Iterator[Step]:
    """A binomial tree from `ranks[first]`. Of large data it carries only each rank's share; all then swap shares."""
    count = len(ranks)
    me = (place - first) % count
    in_shares = count > 2 and count_bytes(data.regions) >= count * SMALL

    def peer(index: int) -> int:
        return ranks[(first + index) % count]

    def shares(start: int, stop: int) -> list[Region]:
        if not in_shares:
            return data.regions
        return data.cut(data.size * start // count, data.size * min(stop, count) // count)

    def around(start: int, length: int) -> list[Region]:
        return shares(start, start + length) + shares(0, max(start + length - count, 0))

    subtree = me & -me if me else 1 << count.bit_length()  # its size: the lowest set bit, or for the root all
    if me:
        yield Step([], [Receive((peer(me - subtree),), shares(me, me + subtree))])
    widths = [1 << bit for bit in reversed(range(subtree.bit_length() - 1)) if me + (1 << bit) < count]
    yield Step([Send(peer(me + width), shares(me + width, me + 2 * width)) for width in widths], [])
    for distance, length in _doubling(count) if in_shares else ():
        sends = [Send(peer(me - distance), around(me, length))] if me != distance else []
        receives = [Receive((peer(me + distance),), around((me + distance) % count, length))] if me else []
        yield Step(sends, receives)


def _doubling(count: int) -> Iterator[tuple[int, int]]:
    """Bruck's all-gather: in each round, take so many blocks from the rank that is so far ahead."""
    for bit in range((count - 1).bit_length()):
        yield 1 << bit, min(1 << bit, count - (1 << bit))


def reduction(
    topology: Topology,
    rank: int,
    operands: Vector,
    result: Vector,
    bounds: Sequence[int] | None,
    reducer: Reducer,
    shared: bool,
) -> Iterator[Step]:
    """Combine all ranks' `operands`. Rank `r` gets elements `bounds[r]` to `bounds[r + 1]`, or else all get all.

    The order is the same on every route: by rank within a node, then by a fixed tree over the nodes. So `shared`,
    which says that a node's ranks have a window and need not spare messages, changes no bit.
    """
    size, length, itemsize = topology.size, operands.size, reducer.dtype.itemsize
    one_node = len(topology.nodes) == 1
    if one_node and _direct_pays(size, length, itemsize, bounds, shared):
        pieces = [operands.regions] * size if bounds is None else [operands.cut(*edges) for edges in pairwise(bounds)]
        sends = [Send(peer, piece) for peer, piece in enumerate(pieces) if peer != rank]
        yield Step(sends, [Receive(range(size), result.regions, pieces[rank], reducer)], size, lockstep=bounds is None)
        return
    lanes = max(1, min(topology.lanes, length * itemsize // SMALL))
    block = lanes * (CACHED_LANE if one_node else NETWORK_LANE) // itemsize
    for start in range(0, length, block):
        edges = [start + min(block, length - start) * lane // lanes for lane in range(lanes + 1)]
        yield from _Block(topology, rank, edges, result, bounds, reducer).steps(operands)


def _direct_pays(size: int, length: int, itemsize: int, bounds: Sequence[int] | None, shared: bool) -> bool:
    """Whether each rank of one node had best fetch all the operands of its own result."""
    largest = length if bounds is None else max(stop - start for start, stop in pairwise(bounds))
    if size == 2 and bounds is None:  # each sends as many bytes either way, but has to reduce twice as many
        return length * itemsize <= CACHED_LANE
    if size * largest * itemsize <= 4 * SMALL:
        return shared or size <= 2
    return size == 1 or (bounds is not None and size * largest <= 2 * length)


class _Block:
    """One rank's part in reducing a stretch of elements, of which lane `i` has `edges[i]` to `edges[i + 1]`."""

    def __init__(
        self,
        topology: Topology,
        rank: int,
        edges: list[int],
        result: Vector,
        bounds: Sequence[int] | None,
        reducer: Reducer,
    ) -> None:
        self.nodes, self.node, self.rank = topology.nodes, topology.node_of[rank], rank
        self.members = self.nodes[self.node]
        self.lanes = list(pairwise(edges))
        self.lane = self.members.index(rank)
        self.start, self.stop = self.lanes[self.lane] if self.lane < len(self.lanes) else (0, 0)
        self.result, self.bounds, self.reducer = result, bounds, reducer
        self.wide = np.dtype(np.float32) if reducer.dtype.name in ("float16", "bfloat16") else reducer.dtype
        # The tree has a power of two of leaves. The first `pairs` leaves stand for two nodes each.
        self.leaves = 1 << (len(self.nodes).bit_length() - 1)
        self.pairs = len(self.nodes) - self.leaves

    def steps(self, operands: Vector) -> Iterator[Step]:
        start, stop = self.start, self.stop
        owners = [(peer, lane) for peer, lane in zip(self.members, self.lanes, strict=False) if peer != self.rank]
        sent, own = [Send(peer, operands.cut(*lane)) for peer, lane in owners], operands.cut(start, stop)
        of_node: Cutter = self._partial
        if len(self.nodes) == 1:
            yield Step(sent, [Receive(self.members, self._finished(start, stop), own, self.reducer)], len(self.members))
        elif len(self.members) == 1 and self.wide == self.reducer.dtype:
            of_node = operands.cut
        else:
            widen = self.reducer._replace(stage="widen")
            yield Step(sent, [Receive(self.members, self._partial(start, stop), own, widen)], len(self.members))
        if len(self.nodes) > 1 and start < stop:
            across, start, stop = self._across_nodes(of_node)
            yield from across
        if self.bounds is not None:
            yield self._deliver(self.bounds, start, stop)
        else:
            mine = self.result.cut(self.start, self.stop)
            sends = {peer: mine for peer in self.members if peer != self.rank}
            yield direct(self.rank, sends, {peer: self.result.cut(*lane) for peer, lane in owners})

    def _across_nodes(self, so_far: Cutter) -> tuple[list[Step], int, int]:
        """Recursive halving and, if all want all, doubling back. Also returns the elements that this rank finished.

        `so_far` cuts the result for this rank's node.
        """
        start, stop, everywhere = self.start, self.stop, self.bounds is None
        paired = self.node < 2 * self.pairs
        twin = self.nodes[self.node ^ 1][self.lane] if paired else self.rank
        if paired and self.node % 2:
            returned = [Step([], [Receive((twin,), self._finished(start, stop))])] if everywhere else []
            return [Step([Send(twin, so_far(start, stop))], [], fan_in=2), *returned], 0, 0

        down, up = [], []
        if paired:
            down.append(Step([], [self._combine(twin, so_far, start, stop)], fan_in=2))
            up.append(Step([Send(twin, self._finished(start, stop))], []))
            so_far = self._partial
        leaf = self.node // 2 if paired else self.node - self.pairs
        for level in range(self.leaves.bit_length() - 1):
            peer, middle = self._owner(leaf ^ (1 << level), self.lane), self._middle(start, stop)
            if leaf >> level & 1:
                theirs, start = (start, middle), middle
            else:
                theirs, stop = (middle, stop), middle
            finishes = 2 << level == self.leaves and self.wide == self.reducer.dtype
            receive = self._combine(peer, so_far, start, stop, finishes=finishes)
            down.append(Step([Send(peer, so_far(*theirs))], [receive], fan_in=2))
            up.append(direct(self.rank, {peer: self._finished(start, stop)}, {peer: self._finished(*theirs)}))
            so_far = self._partial
        if self.wide != self.reducer.dtype:
            narrow = self.reducer._replace(stage="narrow")
            down.append(Step([], [Receive((self.rank,), self._finished(start, stop), so_far(start, stop), narrow)]))
        if everywhere:
            down += reversed(up)
        return down, start, stop

    def _deliver(self, bounds: Sequence[int], start: int, stop: int) -> Step:
        """From the ranks that finished elements, as this one did `start` to `stop`, to the ranks that want them."""
        sends = {}
        while start < stop:
            peer = bisect_right(bounds, start) - 1
            sends[peer] = self._finished(start, min(stop, bounds[peer + 1]))
            start = bounds[peer + 1]
        low, high = bounds[self.rank], bounds[self.rank + 1]
        receives = {
            self._owner(leaf, lane): self.result.cut(first - low, last - low)
            for lane, edges in enumerate(self.lanes)
            for leaf, first, last in self._leaves_with(low, high, *edges)
        }
        return direct(self.rank, sends, receives)

    def _leaves_with(
        self, low: int, high: int, start: int, stop: int, leaf: int = 0, bit: int = 1
    ) -> Iterator[tuple[int, int, int]]:
        """Where halving `start` to `stop` leaves the elements `low` to `high`."""
        if max(low, start) >= min(high, stop):
            return
        if bit == self.leaves:
            yield leaf, max(low, start), min(high, stop)
            return
        middle = self._middle(start, stop)
        yield from self._leaves_with(low, high, start, middle, leaf, 2 * bit)
        yield from self._leaves_with(low, high, middle, stop, leaf | bit, 2 * bit)

    def _middle(self, start: int, stop: int) -> int:
        """A small stretch goes whole to the lower leaf, which makes the halving a binomial tree."""
        return (start + stop) // 2 if (stop - start) * self.wide.itemsize >= SMALL else stop

    def _owner(self, leaf: int, lane: int) -> int:
        return self.nodes[leaf + min(leaf, self.pairs)][lane]

    def _combine(self, peer: int, so_far: Cutter, start: int, stop: int, *, finishes: bool = False) -> Receive:
        peers, own = sorted((self.rank, peer)), so_far(start, stop)
        if finishes:
            return Receive(peers, self._finished(start, stop), own, self.reducer)
        op = "sum" if self.reducer.op == "mean" else self.reducer.op
        return Receive(peers, self._partial(start, stop), own, Reducer(self.wide, op, 1))

    def _partial(self, start: int, stop: int) -> list[Region]:
        return [Region(SCRATCH, start - self.start, stop - start, self.wide.itemsize)]

    def _finished(self, start: int, stop: int) -> list[Region]:
        if self.bounds is None:
            return self.result.cut(start, stop)
        itemsize = self.reducer.dtype.itemsize
        past_partials = (self.stop - self.start) * self.wide.itemsize // itemsize if len(self.nodes) > 1 else 0
        return [Region(SCRATCH, past_partials + start - self.start, stop - start, itemsize)]
