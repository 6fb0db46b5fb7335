"""One tensor over `torch.distributed`. It moves as a model of one name."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.distributed.tensor import DTensor

from layoutmath.core.arrays import as_dtype
from layoutmath.core.checks import as_ints
from layoutmath.core.layout import Layout
from layoutmath.core.plan import plan
from layoutmath.distributed.calls import Call
from layoutmath.distributed.dtensors import Strided, checked_layout, is_elsewhere, local_shard
from layoutmath.distributed.group import TorchGroup
from layoutmath.distributed.model_moves import STAGING_BYTES, read_model
from layoutmath.distributed.partial_values import with_reduction
from layoutmath.errors import LayoutError
from layoutmath.interop.torch.layouts import read_target
from layoutmath.interop.torch.model import ModelReshard, read_group
from layoutmath.interop.torch.partial_values import check_reduction
from layoutmath.interop.torch.shards import accept, torch_dtype
from layoutmath.models.plans import Shard

CACHED_MOVES = 256  # for each process group
_moves: "WeakKeyDictionary[Any, dict[Any, Reshard]]" = WeakKeyDictionary()


def reshard(
    local: Any,
    shape: Sequence[int],
    src: Layout,
    dst: Layout,
    *,
    dtype: Any = None,
    reduce: str | None = None,
    over: str | Sequence[str] | None = None,
    axes: Sequence[int] | None = None,
    out: Any = None,
    group: Any = None,
    device: Any = None,
) -> Any:
    """This rank's shard under `dst`, from its shard `local` under `src`. All ranks of `group` call it together.

    The arguments are those of `layoutmath.mpi.Communicator.reshard`, and `group` and `device` those of
    `prepare_model`. Terms are reduced in a fixed order, narrow floats in float32, so copies get the same bits.

    >>> import layoutmath as lm, torch, torch.distributed as dist
    >>> from layoutmath.interop.torch import reshard
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> mesh = lm.Mesh({"tp": 1})
    >>> reshard(torch.ones(2, 1), (2, 1), lm.Layout(mesh, ("tp",)), lm.Layout(mesh), axes=(1, 0))
    tensor([[1., 1.]])
    >>> dist.destroy_process_group()
    """
    ranks = read_group(group)
    with ranks.checking("reshard"):
        if dtype is None and not isinstance(local, torch.Tensor):
            raise LayoutError(
                "local is no tensor, so the dtype is unknown; pass dtype= on ranks outside the mesh of src"
            )
        dtype = local.dtype if dtype is None else dtype
        shape, axes = as_ints(shape, "shape"), None if axes is None else as_ints(axes, "axes", -64)
        options = {"reduce": reduce, "over": over, "axes": axes, "device": ranks.device(device)}
        move = find_move(ranks, shape, as_dtype(dtype, "dtype"), src, dst, **options)
    return move(local, out=out)


def find_move(ranks: TorchGroup, *arguments: Any, **options: Any) -> "Reshard":
    """Planning takes longer than moving a megabyte, so a group keeps its latest moves."""
    moves, key = _moves.setdefault(ranks.handle, {}), (*arguments, *options.values(), STAGING_BYTES)
    try:
        hash(key)
    except TypeError:  # a list in `over`, or an argument that is about to be refused
        return Reshard(ranks, *arguments, **options)
    moves[key] = move = moves.pop(key, None) or Reshard(ranks, *arguments, **options)
    if len(moves) > CACHED_MOVES:
        del moves[next(iter(moves))]
    return move


class Reshard:
    """A `reshard` that is checked and planned, to run many times. Making one does not communicate, and may raise."""

    def __init__(
        self,
        ranks: TorchGroup,
        shape: Sequence[int],
        dtype: Any,
        src: Layout,
        dst: Layout,
        *,
        reduce: str | None = None,
        over: str | Sequence[str] | None = None,
        axes: Sequence[int] | None = None,
        device: Any = None,
    ) -> None:
        self._ranks, self._dtype, self._device = ranks, torch_dtype(as_dtype(dtype, "dtype")), ranks.device(device)
        if reduce is not None:
            check_reduction(reduce, self._dtype, self._device)
        self._src = src
        self.plan = plan(shape, with_reduction(src, reduce, over), dst, axes=axes)
        transposes = None if axes is None else {"local": axes}
        spec = read_model(ranks, {"local": self.plan.shape}, dtype, self.plan.src, dst, transposes, STAGING_BYTES)
        self._move = ModelReshard(ranks, spec, device, Call("reshard", (("reduce", reduce),)))

    def __call__(self, local: Any, *, out: Any = None) -> Any:
        with self._ranks.checking("reshard"):
            local = self._accept(local, "local", self._src, self.plan.shape)
            targets = None if out is None else {"local": self._accept(out, "out", self.plan.dst, self.plan.dst_shape)}
        results = self._move({"local": local}, out=targets)
        return results.get("local") if out is None else out

    def _accept(self, value: Any, name: str, layout: Layout, shape: Sequence[int]) -> Any:
        rank = self._ranks.ranks[self._ranks.rank]
        if rank not in layout.mesh:
            if value is not None and not is_elsewhere(value):
                raise LayoutError(f"{name} must be None on a rank that is outside the mesh of {layout}")
            return None
        shard = Shard(0, name, layout.local_shape(shape, rank), as_dtype(self._dtype, "dtype"))
        return accept(local_shard(value, layout, shape, rank, name), shard, self._device, name, writing=name == "out")


def redistribute(x: Any, mesh: Any, placements: Sequence[Any], *, strided: Strided = None, group: Any = None) -> Any:
    """A DTensor in other placements, on the same `DeviceMesh` or on any other. `Partial` values are reduced.

    All ranks of `group` call it, also those outside both meshes. `strided` is as for `to_layout`, on both sides.
    The result is not tracked by autograd; that of `layoutmath.interop.torch.autograd.redistribute` is.

    >>> import torch, torch.distributed as dist
    >>> from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
    >>> from layoutmath.interop.torch import redistribute
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> mesh = init_device_mesh("cpu", (1,))
    >>> redistribute(distribute_tensor(torch.eye(2), mesh, [Shard(0)]), mesh, [Shard(1)]).placements
    (Shard(dim=1),)
    >>> dist.destroy_process_group()
    """
    ranks = read_group(group)
    with ranks.checking("redistribute"):
        src, local = unwrap(x, strided)
        dst, placements = read_target(mesh, placements, x.ndim, strided)
    local = reshard(local, x.shape, src, dst, dtype=x.dtype, group=group, device=x.device)
    return wrap(local, x, mesh, placements)


def unwrap(x: Any, strided: Strided) -> tuple[Layout, Any]:
    """A DTensor's layout, and this rank's shard or None."""
    if not isinstance(x, DTensor):
        raise TypeError(f"x must be a DTensor, not {type(x).__name__}")
    layout = checked_layout(x, strided)
    return layout, x._local_tensor if torch.distributed.get_rank() in layout.mesh else None


def wrap(local: Any, like: Any, mesh: Any, placements: Sequence[Any]) -> Any:
    """A DTensor of the same shape as `like`, from this rank's shard or None."""
    local = torch.empty(0, dtype=like.dtype, device=like.device) if local is None else local
    stride = torch.empty(like.shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=like.shape, stride=stride)
