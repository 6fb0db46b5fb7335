"""Where several ranks load the same shard, one of them reads it, and the others get it from a peer."""

from collections.abc import Sequence
from hashlib import blake2b

import numpy as np

from layoutmath.checkpoint.contents.chunks import bytes_of
from layoutmath.checkpoint.contents.metadata import Checkpoint
from layoutmath.checkpoint.live.shards import Array
from layoutmath.checkpoint.planner import CheckpointPlan
from layoutmath.checkpoint.routes import Replicas
from layoutmath.checkpoint.sharding import Spec, is_table
from layoutmath.checkpoint.storage.local import LOCAL
from layoutmath.distributed.group import Group
from layoutmath.models.batches import Batches, Ints, starts_of


class Sharing:
    """For these items of a rank's plan. `source` is equal on ranks that read the same tensors under the same names.

    Ranks may ask for whatever they like, so they find their replicas by comparing a digest of each shard.
    """

    def __init__(self, group: Group, plan: CheckpointPlan, items: Ints, source: str) -> None:
        self.group = group
        self.reads: dict[Replicas, list[list[int]]] = {}  # for each set of replicas, the items that each of them reads
        self.own, self.most_replicas = items, 1
        if group.size == 1:
            return
        items = items[plan.sizes[items] > 0]
        replicas, self.most_replicas = find_holders(group, _digests(plan, items, source))
        holders = Batches(replicas)
        for ranks, members in zip(holders.keys, holders.members(), strict=True):
            self.reads[ranks] = _dealt(items[members], plan.sizes, len(ranks))
        own = [item for ranks, reads in self.reads.items() for item in reads[ranks.index(group.rank)]]
        self.own = np.sort(np.array(own, np.int64))

    def spread(self, arrays: Sequence[Array]) -> None:
        """Bruck's all-gather within each set of replicas: in each round, a rank doubles what it has."""
        distance = 1
        while distance < self.most_replicas:
            sent: dict[int, list[int]] = {}
            received: dict[int, list[int]] = {}
            for ranks, reads in sorted(self.reads.items()):
                count, place = len(ranks), ranks.index(self.group.rank)
                for step in range(min(distance, count - distance)):
                    sent.setdefault(ranks[place - distance], []).extend(reads[(place + step) % count])
                    ahead = (place + distance) % count
                    received.setdefault(ranks[ahead], []).extend(reads[(ahead + step) % count])
            self._exchange(arrays, sent, received)
            distance *= 2

    def _exchange(self, arrays: Sequence[Array], sent: dict[int, list[int]], received: dict[int, list[int]]) -> None:
        packed = {
            item: np.ascontiguousarray(arrays[item]) for own in (*sent.values(), *received.values()) for item in own
        }
        outgoing, incoming = (
            {peer: [bytes_of(packed[item]) for item in own] for peer, own in side.items()} for side in (sent, received)
        )
        self.group.exchange(outgoing, incoming)
        for item in (item for own in received.values() for item in own if not arrays[item].flags.c_contiguous):
            arrays[item][...] = packed[item]


def describe_source(checkpoint: Checkpoint, src: Spec, dst: Spec, *, checksums: bool) -> str:
    """Equal on ranks that read the same tensors under the same names, and that all check them or all do not.

    One path may mean other files in another working directory, or on another host's own disk.
    """
    origin = checkpoint._origin
    places = [
        str(place.path.absolute() if place and place.store is LOCAL else place)
        for place in (origin.location, origin.model)
    ]
    entry = origin.files[0].location.entry() if origin.files else None
    rules = [None if is_table(spec) else spec for spec in (src, dst)]  # a rank's table may have just its own names
    return ascii((places, entry and (entry.size, entry.stamp), rules, bool(checksums)))


def find_holders(group: Group, keys: Ints) -> tuple[list[Replicas], int]:
    """The ranks that pass each of these keys, and the most ranks that any key of any rank has."""
    gathered = [np.frombuffer(data, np.int64) for data in group.all_gather_bytes(keys.tobytes())]
    joined = np.concatenate(gathered)
    order = np.argsort(joined, kind="stable")
    ranks, joined = np.searchsorted(starts_of(list(map(len, gathered))), order, "right") - 1, joined[order]
    edges = np.flatnonzero(np.concatenate([[True], joined[1:] != joined[:-1], [True]]))
    starts, stops = np.searchsorted(joined, keys), np.searchsorted(joined, keys, "right")
    holders = [tuple(ranks[start:stop].tolist()) for start, stop in zip(starts, stops, strict=True)]
    return holders, int(np.diff(edges).max(initial=1))


def key_of(*texts: str) -> int:
    """64 bits that are the same in every process."""
    return int.from_bytes(blake2b(ascii(texts).encode(), digest_size=8).digest(), "little", signed=True)


def _digests(plan: CheckpointPlan, items: Ints, source: str) -> Ints:
    """Equal for items, of any rank, that are the same elements of the same tensor."""
    of_route = []
    for route, _, _ in plan.batches:
        what = source, route.sources, [target[1:] for target in route.targets]
        of_route.append(blake2b(ascii(what).encode() + route.table.tobytes() + route.source_of.tobytes()).hexdigest())
    digests = []
    for entry in plan.placed_of[items].tolist():
        tensor, name, _ = plan.placed[entry]
        digests.append(key_of(of_route[plan.grouping.batch_of[entry]], tensor.name, name))
    return np.array(digests, np.int64)


def _dealt(items: Ints, sizes: Ints, count: int) -> list[list[int]]:
    """Each replica reads about as many bytes, of items that follow each other, as they then do in the files."""
    middles = np.cumsum(sizes[items]) - sizes[items] / 2
    edges = np.searchsorted(middles, np.arange(1, count) * (sizes[items].sum() / count))
    return [part.tolist() for part in np.split(items, edges)]
