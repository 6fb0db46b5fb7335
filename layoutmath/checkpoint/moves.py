"""For each tensor, the shards to make and the stored ones that they come from; then the steps that fit in memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import NamedTuple

from layoutmath.checkpoint import boxes
from layoutmath.checkpoint.assemble import describe_gap
from layoutmath.checkpoint.copies import Group, every_group, groups
from layoutmath.checkpoint.parsing import blame, listing
from layoutmath.checkpoint.sharding.base import Sharding
from layoutmath.checkpoint.stored import Checkpoint, Holding, Placement, Shape, Stored, Tensor
from layoutmath.core.layout import Layout
from layoutmath.core.plan import plan
from layoutmath.core.values import Box
from layoutmath.errors import LayoutError
from layoutmath.models.replicas import fewest

BAND = 4 << 20  # bytes: long enough for any disk, and short enough to stay in the cache between a read and a write
LEAST_WRITE = 256 << 10  # what each of many shards that are made together should get of a band


class Target(NamedTuple):
    """One shard to make, for all the `ranks` that hold it. `parts` are by the first rank that has their source."""

    ranks: Group
    shape: Shape
    padded: bool
    rows: object  # equal for shards that have the same rows of the tensor
    parts: list[tuple[int, Sequence[Box]]]


class Route(NamedTuple):
    targets: list[Target]
    sources: list[Group]


@lru_cache(maxsize=1024)
def route(shape: Shape, src: Layout, dst: Layout, axes: Shape | None, rank: int | None) -> Route:
    """The plan for one rank, or for all. Tensors with the same shape and layouts share it."""
    moving = plan(shape, src, dst, axes=axes)
    holders, targets = groups(shape, src), []
    sources: dict[int, Group] = {}
    for ranks in every_group(moving.dst_shape, dst) if rank is None else [(rank,)] * (rank in dst.mesh):
        transfers = moving.receives(ranks[0])
        sources |= {holders[transfer.src][0]: holders[transfer.src] for transfer in transfers}
        local = dst.local_shape(moving.dst_shape, ranks[0])
        padded = sum(transfer.size for transfer in transfers) < prod(local)
        rows = ranks[0] if dst.flat or len(local) < 2 else (local[0], *dst.runs(moving.dst_shape, ranks[0])[0][:2])
        targets.append(Target(ranks, local, padded, rows, [(holders[part.src][0], part.boxes) for part in transfers]))
    return Route(targets, list(sources.values()))


@dataclass(eq=False)
class Move:
    """A tensor on its way from `holding` to `placement`."""

    tensor: Tensor
    holding: Holding
    placement: Placement
    route: Route
    turned: bool
    sources: dict[int, Stored] = field(default_factory=dict)  # the copy that is read, by its group's first rank

    def cells(self, shape: Iterable[int]) -> int:
        return self.tensor._dtype.nbytes(shape) // self.tensor._dtype.cell

    def holders(self) -> list[Group]:
        """For each source shard, the ranks whose files have it."""
        return [tuple(filter(self.holding.shards.__contains__, group)) for group in self.route.sources]


def move_to(checkpoint: Checkpoint, tensor: Tensor, placement: Placement, rank: int | None) -> Move:
    """From the first stage whose files have all that is needed."""
    moves = []
    for holding in tensor._holdings:
        source, dims = holding.placement, tuple(range(len(tensor.shape)))
        axes = placement.transposed(source.restored(dims))
        found = route(
            source.transposed(tensor.shape), source.layout, placement.layout, axes if axes != dims else None, rank
        )
        moves.append(Move(tensor, holding, placement, found, turned=axes != dims))
        if all(moves[-1].holders()):
            return moves[-1]
    absent = moves[0].route.sources[moves[0].holders().index(())]
    raise LayoutError(describe_gap(checkpoint, tensor, absent[0]))


def choose_sources(moves: Sequence[Move]) -> list[int]:
    """Give each move one copy of every shard that it needs, from as few ranks as may be, and return those ranks."""
    holders = [move.holders() for move in moves]
    chosen = fewest(group for own in holders for group in own)
    for move, own in zip(moves, holders, strict=True):
        for group, present in zip(move.route.sources, own, strict=True):
            stored = move.sources[group[0]] = move.holding.shards[next(filter(chosen.__contains__, present))]
            move.turned |= stored.strides is not None
        if move.tensor._dtype.bits < 8:
            with blame(f"tensor {move.tensor.name!r}"):
                for target in move.route.targets:
                    move.cells(target.shape)
                    for source, parts in target.parts:
                        boxes.as_stored(parts, move.sources[source])
    return sorted(chosen)


def _splits(placement: Placement, shape: Shape) -> bool:
    layout, shape = placement.layout, placement.transposed(shape)
    return prod(shape) > 0 and len(groups(shape, layout)[layout.mesh.ranks[0]]) < layout.mesh.size


def placements(checkpoint: Checkpoint, scheme: Sharding) -> dict[str, list[Placement]]:
    """Where `scheme` puts each tensor, provided that no side has to guess at a tensor that the other one splits."""
    scheme.meet(checkpoint.tensors)
    found = {}
    for name, tensor in checkpoint.tensors.items():
        source, targets = tensor._holdings[0].placement, scheme.fit(name, tensor.shape)
        if source.assumed and source.layout.mesh.size > 1 and any(_splits(target, tensor.shape) for target in targets):
            raise LayoutError(
                f"{scheme.label} splits tensor {name!r}, but the source's strategy does not know it, so"
                f" {tensor.shape} may or may not be its whole shape; add it there, or leave it out with --skip"
            )
        if targets and targets[0].assumed and _splits(source, tensor.shape):
            raise LayoutError(
                f"tensor {name!r} is split in {checkpoint.path}, but {scheme.label} does not know it;"
                " add it there, or leave it out with --skip"
            )
        if targets:
            found[name] = targets
    return found


def check_absent(checkpoint: Checkpoint, scheme: Sharding, rank: int) -> None:
    """Refuse to write `rank` without a tensor that it may need, and that a missing source rank may have."""
    if not checkpoint._missing_ranks:
        return
    for name in checkpoint._missing_names:
        if scheme.may_give(name, rank):
            raise LayoutError(
                f"{checkpoint.path}: no file holds tensor {name!r}, and rank {listing(checkpoint._missing_ranks)} is"
                " missing; bring the ranks that have it, or leave it out with --skip"
            )


class Window(NamedTuple):
    """The cells from `start` to `stop` of a move's target."""

    target: int
    start: int
    stop: int


class Step(NamedTuple):
    """Windows that are made together, one after another in one buffer, so that what they share is read once."""

    move: Move
    windows: list[Window]

    @property
    def nbytes(self) -> int:
        return sum(window.stop - window.start for window in self.windows) * self.move.tensor._dtype.cell


def steps(move: Move, room: int) -> Iterator[Step]:
    """Steps of at most `room` bytes that make every target from its start to its end."""
    dtype, targets = move.tensor._dtype, move.route.targets
    sizes = {index: cells for index, target in enumerate(targets) if (cells := move.cells(target.shape))}

    def band(count: int) -> int:
        # A band of a transposed tensor touches all of its source, so there the longest is the cheapest.
        return (room if move.turned else min(room, max(BAND, count * LEAST_WRITE))) // dtype.cell

    if sum(sizes.values()) <= band(1):
        if sizes:
            yield Step(move, [Window(index, 0, cells) for index, cells in sizes.items()])
        return
    alike: dict[object, list[int]] = {}
    for index in sizes:
        alike.setdefault(targets[index].rows, []).append(index)
    for indexes in alike.values():
        rows = 1 if dtype.bits < 8 else targets[indexes[0]].shape[0]
        widths = {index: sizes[index] // rows for index in indexes}
        for batch in _batches(widths, band(len(indexes)), max(room // LEAST_WRITE, 8)):
            cells, width = band(len(indexes)), sum(widths[index] for index in batch)
            if width > cells:  # not even one row fits
                yield from in_windows(move, batch[0], cells)
                continue
            for row in range(0, rows, cells // width):
                end = min(row + cells // width, rows)
                yield Step(move, [Window(index, row * widths[index], end * widths[index]) for index in batch])


def in_windows(move: Move, target: int, cells: int) -> Iterator[Step]:
    """One target alone, in steps of at most `cells`."""
    size = move.cells(move.route.targets[target].shape)
    return (Step(move, [Window(target, start, min(start + cells, size))]) for start in range(0, size, cells))


def _batches(widths: dict[int, int], room: int, most: int) -> Iterator[list[int]]:
    batch: list[int] = []
    used = 0
    for index, width in widths.items():
        if batch and (used + width > room or len(batch) == most):
            yield batch
            batch, used = [], 0
        batch.append(index)
        used += width
    yield batch
