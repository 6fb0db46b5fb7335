"""`gather` and `scatter` as steps. They use one tree, in its two directions.

Small pieces travel in bundles: between a node's ranks and its leader, and along a binomial tree of the leaders. What is
too large for a bundle goes straight between the root and its rank, so that each of its bytes travels once.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from layoutmath.mpi.engine.steps import SCRATCH, Receive, Region, Send, Step, Topology

BUNDLE = 64 << 10  # bytes: passing on more than this costs more than the messages that it saves

Streams = dict[int, list[Region]]  # by peer


def gather(
    topology: Topology, rank: int, root: int, sizes: Sequence[int], own: list[Region], blocks: Sequence[list[Region]]
) -> list[Step]:
    """Each rank's `own`, of `sizes[rank]` bytes, lands in its entry of `blocks`, which only the root needs."""
    above, below = _Tree(topology, root, sizes).streams(rank, own, blocks)
    receives = [Receive((peer,), regions) for peer, regions in below.items()]
    if rank == root:
        receives.append(Receive((rank,), blocks[rank], own))
    return [Step([], receives), Step([Send(peer, regions) for peer, regions in above.items()], [])]


def scatter(
    topology: Topology, rank: int, root: int, sizes: Sequence[int], own: list[Region], blocks: Sequence[list[Region]]
) -> list[Step]:
    """The reverse: from the root's `blocks` to each rank's `own`."""
    above, below = _Tree(topology, root, sizes).streams(rank, own, blocks)
    to_itself = [Receive((rank,), own, blocks[rank])] if rank == root else []
    return [
        Step([], [Receive((peer,), regions) for peer, regions in above.items()]),
        Step([Send(peer, regions) for peer, regions in below.items()], to_itself),
    ]


class _Branch(NamedTuple):
    """The pieces of the places `start` to `stop` travel between the places `parent` and `start`."""

    parent: int
    start: int
    stop: int


class _Tree:
    """Ranks stand in a row, node by node, with the root in the first place. The first of each node is its leader."""

    def __init__(self, topology: Topology, root: int, sizes: Sequence[int]) -> None:
        home = topology.node_of[root]
        at_home = root, *(rank for rank in topology.nodes[home] if rank != root)
        nodes = [at_home, *topology.nodes[home + 1 :], *topology.nodes[:home]]
        self.ranks = [rank for members in nodes for rank in members]
        self.leaders = [0, *accumulate(map(len, nodes))]  # their places, and the end of the row
        self.offsets = [0, *accumulate(sizes[rank] for rank in self.ranks)]  # bytes before each place

    def streams(self, rank: int, own: list[Region], blocks: Sequence[list[Region]]) -> tuple[Streams, Streams]:
        """What passes between a rank and its parent, and its children. The scratch holds what it only hands on."""
        place = self.ranks.index(rank)

        def handed_on(start: int, stop: int) -> list[Region]:
            if not place:
                return [region for other in self.ranks[start:stop] for region in blocks[other]]
            return [Region(SCRATCH, self._bytes(place + 1, start), self._bytes(start, stop), 1)]

        above, below = {}, {}
        for parent, start, stop in self._branches(0, 0, len(self.leaders) - 1):
            if start == place:
                above[self.ranks[parent]] = own + handed_on(start + 1, stop)
            elif parent == place:
                below[self.ranks[start]] = handed_on(start, stop)
        return above, below

    def _branches(self, parent: int, first: int, last: int) -> Iterator[_Branch]:
        """Those by which the place `parent` reaches the nodes from `first` up to `last`."""
        if last - first == 1:
            places = range(self.leaders[first], self.leaders[last])
            yield from (_Branch(parent, place, place + 1) for place in places if place != parent)
            return
        middle = (first + last + 1) // 2
        yield from self._branches(parent, first, middle)
        yield from self._subtree(parent, middle, last)

    def _subtree(self, parent: int, first: int, last: int) -> Iterator[_Branch]:
        """The same for nodes without `parent`: as one bundle, or else as two halves."""
        start, stop = self.leaders[first], self.leaders[last]
        if self._bytes(start, stop) <= BUNDLE:
            yield _Branch(parent, start, stop)
            yield from self._branches(start, first, last)
        elif last - first == 1:
            yield from self._branches(parent, first, last)
        else:
            middle = (first + last + 1) // 2
            yield from self._subtree(parent, first, middle)
            yield from self._subtree(parent, middle, last)

    def _bytes(self, start: int, stop: int) -> int:
        return self.offsets[stop] - self.offsets[start]
