"""Many tensors at once over `torch.distributed`."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, final

import torch
from torch.distributed.tensor import DTensor

from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError
from layoutmath.interop.torch.agreement import Group
from layoutmath.interop.torch.layouts import Strided, misfit, read_dtensor
from layoutmath.interop.torch.messages import Schedule, as_integers, same_bits
from layoutmath.interop.torch.shards import accept, is_elsewhere, local_shard, separate, torch_dtype
from layoutmath.models.plans import STAGING_BYTES, ModelPlan, RankPart, Shard, pick, plan_model, read_staging
from layoutmath.models.tables import Layouts, Shapes, naming, some


@final
class ModelReshard(RankPart):
    """The move of a model that `prepare_model` has checked and planned. All ranks call it together, again and again.

    `move(shards, out=None)` takes this rank's shards under `src` by name, as tensors or DTensors, and returns those
    under `dst`: new tensors, or the dict `out` with its tensors filled. `plan` is the `ModelPlan`.

    >>> import layoutmath as lm, torch, torch.distributed as dist
    >>> from layoutmath.interop.torch import prepare_model
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> whole = lm.Layout(lm.Mesh({}))
    >>> move = prepare_model({"bias": (2,)}, torch.float32, whole, whole)
    >>> move.dst_shapes, move({"bias": torch.ones(2)}, out={"bias": torch.empty(2)})
    ({'bias': (2,)}, {'bias': tensor([1., 1.])})
    >>> dist.destroy_process_group()
    """

    def __init__(self, plan: ModelPlan, group: Group, device: Any, staging: int, call: str, **options: Any) -> None:
        """This does not communicate. `options` are what else the ranks must agree on."""
        super().__init__(plan, group.rank)
        self._group, self._device, self._call = group, group.device(device), call
        table = plan._table
        for name, kind in zip(table.examples, table.kinds, strict=True):
            with naming(name):
                torch_dtype(kind.dtype)
                for side, layout in zip(("src", "dst"), kind.layouts, strict=True):
                    group.check_mesh(layout.mesh, side)
        self._schedule = Schedule(plan, group, read_staging(staging))
        self._padded = [s.tensor for s in self._outputs if self._schedule.received[s.tensor] < prod(s.shape)]
        options |= {"device": self._device.type, "staging_bytes": staging}
        self._options = {f"{name}=": str(value) for name, value in options.items()}
        self._digest = table.digest(self._options)

    def __call__(self, shards: Mapping[str, Any], *, out: Mapping[str, Any] | None = None) -> Any:
        with self._group.checking(self._call):
            sources = self._accept(shards, self._inputs, "shards")
            if out is None:
                targets = {
                    shard.tensor: torch.empty(shard.shape, dtype=torch_dtype(shard.dtype), device=self._device)
                    for shard in self._outputs
                }
                ties = []
            else:
                targets = self._accept(out, self._outputs, "out")
                names = {shard.tensor: f"out[{shard.name!r}]" for shard in self._outputs}
                ties = separate(sources, targets, names)
            staging = torch.empty(self._schedule.staging, dtype=torch.uint8, device=self._device)
        any_ties = self._agree(self._call, bool(ties))
        for tensor in self._padded:
            as_integers(targets[tensor]).zero_()
        self._schedule.run(sources, targets, staging)
        if any_ties:
            with self._group.checking(self._call):
                for tie in ties:
                    if not same_bits(targets[tie.first], targets[tie.second]):
                        raise tie.broken()
            self._agree(self._call)
        return {shard.name: targets[shard.tensor] for shard in self._outputs} if out is None else out

    def _agree(self, call: str, flag: bool = False) -> bool:
        return self._group.agree(call, self._digest, lambda: self.plan._table.describe() | self._options, flag)

    def _accept(self, values: Any, shards: list[Shard], argument: str) -> dict[int, Any]:
        if isinstance(values, Mapping) and len(values) > len(shards):
            values = {name: value for name, value in values.items() if not is_elsewhere(value)}
        writing, accepted = argument == "out", {}
        for shard, value in zip(shards, pick(values, shards, self.plan.names, argument), strict=True):
            plan, name = self.plan[shard.name], f"{argument}[{shard.name!r}]"
            layout, shape = (plan.dst, plan.dst_shape) if writing else (plan.src, plan.shape)
            local = local_shard(value, layout, shape, self._group.rank, name)
            accepted[shard.tensor] = accept(local, shard, self._device, name, writing=writing)
        return accepted


def prepare_model(
    shapes: Shapes,
    dtypes: Any,
    src: Layouts,
    dst: Layouts,
    *,
    axes: Mapping[str, Sequence[int]] | None = None,
    staging_bytes: int = STAGING_BYTES,
    group: Any = None,
    device: Any = None,
) -> ModelReshard:
    """Check and plan the move of a dict of tensors, on all ranks of `group` together. See `models.plan_model`.

    staging_bytes: the most memory that a call takes for messages, beside its inputs and outputs.
    group: a process group that has the ranks of all meshes; by default the whole job.
    device: where the shards are; by default the current accelerator if the group's backend serves it, else the CPU.

    >>> import layoutmath as lm, torch, torch.distributed as dist
    >>> from layoutmath.interop.torch import prepare_model
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> whole = lm.Layout(lm.Mesh({}))
    >>> prepare_model({"w": (2, 1)}, torch.int64, whole, whole, axes={"w": (1, 0)})({"w": torch.tensor([[1], [2]])})
    {'w': tensor([[1, 2]])}
    >>> dist.destroy_process_group()
    """
    ranks = Group(group)
    with ranks.checking("prepare_model"):
        plan = plan_model(shapes, dtypes, src, dst, axes=axes)
        move = ModelReshard(plan, ranks, device, staging_bytes, "a prepared move")
    move._agree("prepare_model")
    return move


def describe(
    tensors: Mapping[str, Any], *, strided: Strided = None, group: Any = None
) -> tuple[dict[str, tuple[int, ...]], dict[str, Any], dict[str, Layout]]:
    """The shapes, dtypes and layouts of all that the ranks of `group` pass, such as their state dicts, on every rank.

    A rank may pass any of the names, or none. A plain tensor counts as whole, with a copy on each rank that passes
    it. A name that means different tensors on two ranks is refused, as when pipeline stages each count their layers
    from 0. `strided` is as for `to_layout`.

    >>> import torch, torch.distributed as dist
    >>> from layoutmath.interop.torch import describe
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> describe({"bias": torch.ones(2)})
    ({'bias': (2,)}, {'bias': torch.float32}, {'bias': Layout(Mesh({'copies': 1}))})
    >>> dist.destroy_process_group()
    """
    ranks = Group(group)
    with ranks.checking("describe"):
        own = _listing(tensors, strided)
    ranks.agree("describe", 0, dict)
    found: dict[str, dict[Any, list[int]]] = {}  # for each name, the ranks by what they mean by it
    for rank, (layouts, entries) in zip(ranks.ranks, ranks.gather(own), strict=True):
        layouts = [layout and Layout.from_dict(layout) for layout in layouts]
        for name, (shape, dtype, layout) in entries.items():
            found.setdefault(name, {}).setdefault((tuple(shape), dtype, layouts[layout]), []).append(rank)
    if colliding := sorted(name for name, meanings in found.items() if len(meanings) > 1):
        first, second, *_ = (
            f"on rank {holders[0]} it is {meaning}" for meaning, holders in found[colliding[0]].items()
        )
        raise LayoutError(
            f"the names {some(colliding)} collide. For the first, {first}, but {second}. Number layers across the"
            " model, and where a tensor is repeated on several meshes, pass it on one of them"
        )
    shapes, dtypes, layouts = {}, {}, {}
    for name, meanings in found.items():
        (((shapes[name], dtype, layout), holders),) = meanings.items()
        dtypes[name] = getattr(torch, dtype)
        layouts[name] = layout or Layout(Mesh({"copies": len(holders)}, ranks=holders))
    return shapes, dtypes, layouts


def _listing(tensors: Mapping[str, Any], strided: Strided) -> tuple[list[Any], dict[str, Any]]:
    """In plain values: the distinct layouts, and for each name its shape, its dtype and which layout it has."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must map names to tensors, not {type(tensors).__name__}")
    layouts: dict[Layout | None, int] = {}
    entries = {}
    for name, x in tensors.items():
        if not isinstance(name, str) or not isinstance(x, torch.Tensor):
            raise TypeError(f"tensors must map names to tensors, but has {name!r:.80}: {type(x).__name__}")
        with naming(name):
            layout = _layout_of_copies(x, strided) if isinstance(x, DTensor) else None
        entries[name] = tuple(x.shape), str(x.dtype).removeprefix("torch."), layouts.setdefault(layout, len(layouts))
    return [layout and layout.to_dict() for layout in layouts], entries


def _layout_of_copies(x: Any, strided: Strided) -> Layout:
    layout, reduction = read_dtensor(x, strided)
    if reduction:
        raise LayoutError("it is Partial, and a model's move does not reduce; redistribute() it first")
    if fault := misfit(x, layout):
        raise LayoutError(fault)
    return layout
