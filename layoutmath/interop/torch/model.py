"""Many tensors at once over `torch.distributed`."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, final

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.distributed.background import Handle
from layoutmath.distributed.calls import Call
from layoutmath.distributed.dtensors import Strided, checked_layout
from layoutmath.distributed.group import TorchGroup
from layoutmath.distributed.model_moves import MODEL_CALL, STAGING_BYTES, ModelMove, ModelSpec, read_model
from layoutmath.errors import LayoutError
from layoutmath.interop.torch.executor import Executor, same_bits
from layoutmath.interop.torch.partial_values import check_reduction
from layoutmath.interop.torch.shards import accept, separate, torch_dtype
from layoutmath.models.plans import Shard
from layoutmath.models.tables import Layouts, Shapes, naming, some


def read_group(group: Any) -> TorchGroup:
    if not dist.is_initialized():
        raise LayoutError("torch.distributed has no default group; call init_process_group() first")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup that this rank is in, not {type(group).__name__} {group!r}")
    return TorchGroup(dist.group.WORLD if group is None else group)


@final
class ModelReshard(ModelMove):
    """The move of a model that `prepare_model` has checked and planned. All ranks call it together, again and again.

    `move(shards, out=None, names=None, async_op=False)` takes this rank's shards under `src` by name, as tensors or
    DTensors, and returns those under `dst`: new tensors, or the dict `out` with its tensors filled. With `names`, only
    those tensors move. With `async_op=True` it returns a handle, whose `wait()` gives that. `plan` is the `ModelPlan`.

    >>> import layoutmath as lm, torch, torch.distributed as dist
    >>> from layoutmath.interop.torch import prepare_model
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> whole = lm.Layout(lm.Mesh({}))
    >>> move = prepare_model({"bias": (2,)}, torch.float32, whole, whole)
    >>> move.dst_shapes, move({"bias": torch.ones(2)}, out={"bias": torch.empty(2)})
    ({'bias': (2,)}, {'bias': tensor([1., 1.])})
    >>> dist.destroy_process_group()
    """

    _group: TorchGroup

    def __init__(self, group: TorchGroup, spec: ModelSpec, device: Any, call: Call) -> None:
        """`call` has the name for errors, and what else the ranks must agree on."""
        self._device = group.device(device)
        super().__init__(group, spec, Call(call.name, (*call.fields, *spec.fields(), ("device", self._device.type))))
        for name, kind in zip(spec.table.examples, spec.table.kinds, strict=True):
            with naming(name):
                dtype = torch_dtype(kind.dtype)
                if op := self.plan[name].reduce:
                    check_reduction(op, dtype, self._device)
        self._executor = Executor(self.plan, group, spec.staging_bytes, spec.dst_dtypes)
        self._digest = self._call.digest()

    def _with_spec(self, spec: ModelSpec) -> "ModelReshard":
        return ModelReshard(self._group, spec, self._device, Call(MODEL_CALL))

    def _submit(self, *arguments: Any) -> Handle:
        """An accelerator queues the work by itself, and its backends take a group's calls from one thread only."""
        if self._device.type == "cpu":
            return super()._submit(*arguments)
        handle = Handle()
        try:
            handle._finish(self._run(*arguments))
        except Exception as error:
            handle._finish(None, error)
        return handle

    def _transfer(self, shards: list[Any], out: list[Any] | None) -> list[Any]:
        with self._group.checking(self._call.name):
            sources = self._accept(shards, self._inputs, "shards")
            if out is None:
                targets = {
                    shard.tensor: torch.empty(shard.shape, dtype=torch_dtype(shard.dtype), device=self._device)
                    for shard in self._outputs
                }
                aliases = []
            else:
                targets = self._accept(out, self._outputs, "out")
                in_place = self._executor.in_place(sources, targets)
                sources = {tensor: x for tensor, x in sources.items() if tensor not in in_place}
                aliases = separate(sources, targets, {shard.tensor: f"out[{shard.name!r}]" for shard in self._outputs})
                sources.update(in_place)
            staging = torch.empty(self._executor.staging, dtype=torch.uint8, device=self._device)
        any_aliases = self._group.check_any(self._call, self._digest, bool(aliases))
        self._executor.run(sources, targets, staging)
        if any_aliases:
            with self._group.together(self._call.name):
                for alias in aliases:
                    if not same_bits(targets[alias.first], targets[alias.second]):
                        raise alias.broken()
        return list(targets.values())

    def _accept(self, values: list[Any], shards: list[Shard], argument: str) -> dict[int, Any]:
        writing = argument == "out"
        return {
            shard.tensor: accept(value, shard, self._device, f"{argument}[{shard.name!r}]", writing=writing)
            for shard, value in zip(shards, values, strict=True)
        }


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
    dst_dtypes: Any = None,
) -> ModelReshard:
    """Check and plan the move of a dict of tensors, on all ranks of `group` together. See `models.plan_model`.

    staging_bytes: the most memory that a call takes for messages, beside its inputs and outputs.
    group: a process group that has the ranks of all meshes; by default the whole job.
    device: where the shards are; by default the current accelerator if the group's backend serves it, else the CPU.
    dst_dtypes: casts on the way: one dtype for all floats of 16 bits or more, or a dict for some names.

    >>> import layoutmath as lm, torch, torch.distributed as dist
    >>> from layoutmath.interop.torch import prepare_model
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> whole = lm.Layout(lm.Mesh({}))
    >>> prepare_model({"w": (2, 1)}, torch.int64, whole, whole, axes={"w": (1, 0)})({"w": torch.tensor([[1], [2]])})
    {'w': tensor([[1, 2]])}
    >>> dist.destroy_process_group()
    """
    ranks = read_group(group)
    with ranks.checking("prepare_model"):
        spec = read_model(ranks, shapes, dtypes, src, dst, axes, staging_bytes, dst_dtypes)
        move = ModelReshard(ranks, spec, device, Call(MODEL_CALL))
    ranks.check(move._call._replace(name="prepare_model"))
    return move


def describe(
    tensors: Mapping[str, Any], *, strided: Strided = None, group: Any = None, copies: bool = False
) -> tuple[dict[str, tuple[int, ...]], dict[str, Any], dict[str, Layout]]:
    """The shapes, dtypes and layouts of all that the ranks of `group` pass, such as their state dicts, on every rank.

    A rank may pass any of the names, or none. A plain tensor counts as whole, with a copy on each rank that passes
    it. A name that means different tensors on two ranks is refused, as when pipeline stages each count their layers
    from 0. `strided` is as for `to_layout`. With `copies=True`, a name that lies alike on several meshes is one tensor
    with a copy on each, as for a server whose weights are on `mesh["tp"]`.

    >>> import torch, torch.distributed as dist
    >>> from layoutmath.interop.torch import describe
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> describe({"bias": torch.ones(2)})
    ({'bias': (2,)}, {'bias': torch.float32}, {'bias': Layout(Mesh({'copies': 1}))})
    >>> dist.destroy_process_group()
    """
    ranks = read_group(group)
    with ranks.checking("describe"):
        own = _listing(tensors, strided)
    ranks.check(Call("describe", (("copies", bool(copies)),)))
    found: dict[str, dict[Any, list[int]]] = {}  # for each name, the ranks by what they mean by it
    for rank, (layouts, entries) in zip(ranks.ranks, ranks.share(own), strict=True):
        layouts = [layout and Layout.from_dict(layout) for layout in layouts]
        for name, (shape, dtype, layout) in entries.items():
            found.setdefault(name, {}).setdefault((tuple(shape), dtype, layouts[layout]), []).append(rank)
    if copies:
        found = {name: _as_copies(meanings) for name, meanings in found.items()}
    if colliding := sorted(name for name, meanings in found.items() if len(meanings) > 1):
        first, second, *_ = (f"on rank {owners[0]} it is {meaning}" for meaning, owners in found[colliding[0]].items())
        raise LayoutError(
            f"the names {some(colliding)} collide. For the first, {first}, but {second}. Number layers across the"
            " model; or if each of these meshes holds a copy of the same tensor, pass copies=True"
        )
    shapes, dtypes, layouts = {}, {}, {}
    for name, meanings in found.items():
        (((shapes[name], dtype, layout), owners),) = meanings.items()
        dtypes[name] = getattr(torch, dtype)
        layouts[name] = layout or Layout(Mesh({"copies": len(owners)}, ranks=owners))
    return shapes, dtypes, layouts


def _as_copies(meanings: dict[Any, list[int]]) -> dict[Any, list[int]]:
    """One meaning in place of several, if they differ only in their meshes' ranks."""
    (shape, dtype, _), *others = meanings
    layouts = tuple(layout for _, _, layout in meanings)
    if not others or None in layouts or any(other[:2] != (shape, dtype) for other in others):
        return meanings
    joined = _join_meshes(layouts)
    return meanings if joined is None else {(shape, dtype, joined): list(joined.mesh.ranks)}


@lru_cache(maxsize=256)
def _join_meshes(layouts: tuple[Layout, ...]) -> Layout | None:
    first, ranks = layouts[0], [rank for layout in layouts for rank in layout.mesh.ranks]
    kinds = {(tuple(layout.mesh.axes.items()), layout.dims, tuple(layout.partial.items())) for layout in layouts}
    if len(kinds) > 1 or len(set(ranks)) < len(ranks):
        return None
    axis = "copies"
    while axis in first.mesh.axes:
        axis += "_"
    return Layout(Mesh({axis: len(layouts), **first.mesh.axes}, ranks=ranks), first.dims, partial=first.partial)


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
            layout = checked_layout(x, strided) if isinstance(x, DTensor) else None
        entries[name] = tuple(x.shape), str(x.dtype).removeprefix("torch."), layouts.setdefault(layout, len(layouts))
    return [layout and layout.to_dict() for layout in layouts], entries
