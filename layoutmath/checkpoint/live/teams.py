"""Where ranks take interleaved parts of a stored shard, such as its columns, they read it once between them.

Alone, each would read across the others' parts. So the ranks of such a tensor's mesh, its *team*, plan all its shards
as a conversion would. Each makes some portions of that plan, and sends every range to the ranks that hold it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from layoutmath.checkpoint.contents.checksums import SHORT
from layoutmath.checkpoint.contents.chunks import ALIGNMENT, bytes_in, bytes_of
from layoutmath.checkpoint.contents.metadata import Checkpoint
from layoutmath.checkpoint.executor import Executor, Sink
from layoutmath.checkpoint.live.shards import Array
from layoutmath.checkpoint.live.sharing import find_holders, key_of
from layoutmath.checkpoint.planner import CheckpointPlan, Portion
from layoutmath.checkpoint.routes import Replicas, Route
from layoutmath.checkpoint.storage.base import Bytes
from layoutmath.core.kernels import boxes
from layoutmath.distributed.group import Group
from layoutmath.models.batches import Ints, starts_of

LOCAL_EXCESS = 2  # From a file system, reading up to twice the bytes is faster than getting them from a peer.


class Teams:
    """For one rank's `plan`, which has an item for each tensor, and the `arrays` that they fill.

    `source` is equal on ranks that read the same tensors under the same names. A team forms only where every rank of
    a mesh asks for its own shard of a tensor, since ranks may ask for whatever they like.
    """

    def __init__(
        self, group: Group, checkpoint: Checkpoint, plan: CheckpointPlan, arrays: Sequence[Array], source: str
    ) -> None:
        self.group, self.checkpoint, self.plan, self.arrays, self.source = group, checkpoint, plan, arrays, source
        self.items: dict[Replicas, list[int]] = defaultdict(list)
        self.any_rank_has_one = False

    def form(self, items: Ints, rank: int) -> Ints:
        """Find the teams for these items of `rank`, and return the items that none reads."""
        if self.group.size == 1:
            return items
        offered = self._interleaved(items) if rank == self.group.rank else {}
        holders, most = find_holders(self.group, np.array(list(offered.values()), np.int64))
        self.any_rank_has_one = most > 1
        for item, ranks in zip(offered, holders, strict=True):
            if 1 < len(ranks) == self.plan.placed[item].placement.layout.mesh.size:
                self.items[ranks].append(item)
        return np.setdiff1d(items, [item for own in self.items.values() for item in own])

    def _interleaved(self, items: Ints) -> dict[int, int]:
        """The items that this rank would read in a team, each with a key that is equal on all ranks of its mesh."""
        place = self.checkpoint._origin.location
        is_remote = place is not None and place.store.concurrency > 0
        gap, excess = (place.store.gap, 1) if place is not None and is_remote else (SHORT, LOCAL_EXCESS)
        of_batch = {}
        for number, members in enumerate(self.plan.grouping.members()):
            tensor, _, (layout, axes, *_) = self.plan.placed[members[0]]
            if not layout._halos and _reads_across(self.plan.batches[number].route, gap, excess):
                stored = [(own.layout._digest, own.axes) for own, _ in tensor._kind.shard_sets]
                of_batch[number] = f"{self.source} {tensor.dtype} {tensor.shape} {stored} {layout._digest} {axes}"
        keys = {}
        for item in items.tolist():
            tensor, name, _ = self.plan.placed[item]
            if (what := of_batch.get(self.plan.grouping.batch_of[item])) and self.arrays[item].flags.c_contiguous:
                keys[item] = key_of(what, tensor.name, name)
        return keys

    def fill(self, executor: Executor) -> None:
        """In rounds that all ranks take together, each within half of the executor's memory."""
        if not self.any_rank_has_one:
            return
        with executor.half_lent() as memory:
            own = memory // max(len(self.items), 1), executor.budget, executor.length
            each_round, budget, length = map(min, zip(*self.group.share(own), strict=True))
            budget = max(min(budget, each_round) // ALIGNMENT, 1) * ALIGNMENT
            with self.group.together():
                teams = [self._team(ranks, budget, length, each_round) for ranks in sorted(self.items)]
            rounds = max(self.group.share(max((max(team.rounds, default=-1) + 1 for team in teams), default=0)))
            for number in range(rounds):
                self._run_round(number, teams, executor)

    def _team(self, ranks: Replicas, budget: int, length: int, each_round: int) -> "_Team":
        items = sorted(self.items[ranks], key=lambda item: self.plan.placed[item].name)
        plan = CheckpointPlan(self.checkpoint, [self.plan.placed[item] for item in items])
        rounds: dict[int, list[tuple[int, Portion]]] = defaultdict(list)
        for number, reader, portion in _dealt(list(plan.portions(budget, None, length)), ranks, each_round):
            rounds[number].append((reader, portion))
        return _Team(plan, [bytes_of(self.arrays[item]) for item in items], rounds)

    def _run_round(self, number: int, teams: Sequence["_Team"], executor: Executor) -> None:
        rank, made = self.group.rank, _Portions()
        with self.group.together():
            for team in teams:
                executor.make(team.plan, [portion for reader, portion in team.rounds[number] if reader == rank], made)
        outgoing: dict[int, list[Bytes]] = defaultdict(list)
        incoming: dict[int, list[Bytes]] = defaultdict(list)
        for team in teams:
            for reader, portion in team.rounds[number]:
                for holders, output, start, size, place in team.ranges(portion):
                    for holder in holders if reader == rank else ():
                        outgoing[holder].append(made.buffers[id(portion)][place : place + size])
                    if rank in holders:
                        incoming[reader].append(output[start : start + size])
        for target, data in zip(incoming.pop(rank, ()), outgoing.pop(rank, ()), strict=True):
            target[:] = data
        self.group.exchange(outgoing, incoming)


class _Team(NamedTuple):
    plan: CheckpointPlan  # of all ranks' shards
    outputs: list[Bytes]  # this rank's, for each tensor
    rounds: dict[int, list[tuple[int, Portion]]]  # the portions of each, with the ranks that make them

    def ranges(self, portion: Portion) -> Iterator[tuple[Replicas, Bytes, int, int, int]]:
        """For each range: who holds it, this rank's output for its tensor, its start, size and place in the portion."""
        for item, start, size, place in np.column_stack([*portion, portion.places]).tolist():
            holders = self.plan.targets[self.plan.target_of[item]].ranks
            yield holders, self.outputs[self.plan.placed_of[item]], start, size, place


class _Portions(Sink):
    """Keeps each portion in a buffer of its own."""

    def __init__(self) -> None:
        self.buffers: dict[int, Bytes] = {}

    def own_buffer(self, portion: Portion) -> Bytes:
        buffer = self.buffers[id(portion)] = np.empty(portion.nbytes, np.uint8)
        return buffer


def _reads_across(route: Route, gap: int, excess: int) -> bool:
    """Whether a rank reads over `excess` times what it takes of its first source. One that takes nothing joins in."""
    table = route.table[route.source_of == route.source_of[:1]]
    starts, stops = boxes.source_ranges(table, gap)
    return not len(table) or bool((stops - starts).sum() > excess * bytes_in(table))


def _dealt(portions: Sequence[Portion], ranks: Replicas, each_round: int) -> Iterator[tuple[int, int, Portion]]:
    """Each portion's round and reader. A rank makes a consecutive part of the bytes, `each_round` at a time."""
    sizes = np.array([portion.nbytes for portion in portions], np.int64)
    readers = (starts_of(sizes)[:-1] + sizes // 2) * len(ranks) // max(sizes.sum(), 1)
    for reader, own in groupby(range(len(portions)), readers.__getitem__):
        number = used = 0
        for at in own:
            if used and used + sizes[at] > each_round:
                number, used = number + 1, 0
            used += sizes[at]
            yield number, ranks[reader], portions[at]
