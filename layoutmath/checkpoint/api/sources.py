"""Which of a source's ranks one target rank needs."""

from collections.abc import Collection
from math import prod

from layoutmath.checkpoint import sharding as shardings
from layoutmath.checkpoint.contents import dtypes
from layoutmath.checkpoint.contents.metadata import WHOLE, Placement, Shape
from layoutmath.checkpoint.opening import Skip, open_checkpoint
from layoutmath.checkpoint.parsing import blame, integer, integer_option
from layoutmath.checkpoint.planner import CheckpointPlan
from layoutmath.checkpoint.routes import Replicas, Route
from layoutmath.checkpoint.sharding import Spec, placing, shapes
from layoutmath.checkpoint.sharding.strategy import StrategySharding
from layoutmath.checkpoint.storage import PathLike
from layoutmath.core.cuts import Cut
from layoutmath.core.layout import Layout
from layoutmath.errors import LayoutError
from layoutmath.models.replicas import fewest


def source_ranks(
    src: Spec,
    dst: Spec,
    rank: int,
    *,
    source: PathLike | None = None,
    model: PathLike | None = None,
    skip: Collection[str] = (),
) -> list[int]:
    """The least source ranks whose files the target `rank` needs. The arguments are as for `reshard`.

    Two MindSpore strategies tell that alone, with `None` for whole tensors. Other layouts, and a source that was saved
    without copies, need the `source`, for its names and shapes. Only its headers are read; of one that we wrote, only
    `layoutmath.json`, which may be there without the rank folders.

    >>> from layoutmath import checkpoint
    >>> tp8, tp4 = ({"w": {"dev_matrix": [tp], "tensor_map": [0, -1]}} for tp in (8, 4))
    >>> checkpoint.source_ranks(tp8, tp4, 1)
    [2, 3]
    """
    rank = integer_option(rank, "rank")
    if source is None:
        if model is not None or skip:
            raise LayoutError("--model and --skip (model=, skip=) go with a checkpoint; give SRC (source=) too")
        return _by_strategies(_strategy(src, "--from (src)"), _strategy(dst, "--to (dst)"), rank)
    wanted = Skip(skip)
    checkpoint = open_checkpoint(source, src, model, wanted, outline=True)
    if checkpoint.ranks is None:
        raise LayoutError(f"{checkpoint.path} has no folder for each rank, so there are none to choose; bring it all")
    sharding = shardings.resolve(dst, checkpoint._origin.model)
    checkpoint = sharding.transformed(checkpoint)
    placed = placing.place(checkpoint, sharding)
    wanted.warn_of_unused(checkpoint)
    integer(rank, "rank", 0, (sharding.ranks or 1) - 1)
    return CheckpointPlan(checkpoint, placed, rank).source_ranks() or [0]


def _by_strategies(before: StrategySharding | None, after: StrategySharding | None, rank: int) -> list[int]:
    integer(rank, "rank", 0, ((after and after.ranks) or 1) - 1)
    if before is None:
        return [0]
    needs: dict[tuple[Layout, Layout], list[Replicas]] = {}
    for name in before.staged if after is None else filter(before.staged.__contains__, after.staged):
        stage, item = next(iter(before.staged[name].items()))
        origin = before.strategy._layout(item, stage)
        for target in [WHOLE.layout] if after is None else after.strategy.layouts(name).values():
            if rank in target.mesh and (origin, target) not in needs:
                with blame(f"parameter {name!r}"):
                    shape = _stand_in(origin, target)
                    route = Route(dtypes.BY_NAME["uint8"], shape, Placement(origin), Placement(target), rank)
                needs[origin, target] = route.sources
    return sorted(fewest(replicas for sources in needs.values() for replicas in sources)) or [0]


def _strategy(spec: Spec, name: str) -> StrategySharding | None:
    if spec is None:
        return None
    if shardings.is_table(spec) or shardings.is_rules(spec):
        raise LayoutError(
            f"{name} is no MindSpore strategy, so the answer depends on the tensors' names and shapes;"
            " give the checkpoint, or just its layoutmath.json, as SRC (source=)"
        )
    return shardings.of_strategy(spec)


def _stand_in(*layouts: Layout) -> Shape:
    """A shape that all the layouts cut evenly. Which ranks deal with which is then the same for any such shape."""
    shape = []
    for dim in range(max(len(layout.dims) for layout in layouts)):
        sides = [(layout.mesh, layout.dims[dim]) for layout in layouts if dim < len(layout.dims)]
        stated = [length for _, steps in sides if (length := shapes.stated_length(steps)) is not None]
        cuts = [(mesh, cut) for mesh, steps in sides for cut in steps if isinstance(cut, Cut)]
        even = prod(shapes.ways(cut, mesh) * (cut.parts if isinstance(cut.parts, int) else 1) for mesh, cut in cuts)
        shape.append(stated[0] if stated else even)
    return tuple(shape)
