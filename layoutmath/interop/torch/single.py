"""One tensor over `torch.distributed`. It moves as a model of one name; a reduction, as a model of its terms."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from layoutmath.core.arrays import as_dtype
from layoutmath.core.layout import Layout
from layoutmath.core.plan import Plan, plan
from layoutmath.distributed.calls import Call
from layoutmath.distributed.dtensors import Strided, is_elsewhere, local_shard, misfit, read_dtensor
from layoutmath.distributed.group import TorchGroup
from layoutmath.distributed.model_moves import STAGING_BYTES, read_model
from layoutmath.errors import LayoutError
from layoutmath.interop.torch.executor import as_integers
from layoutmath.interop.torch.layouts import read_target
from layoutmath.interop.torch.model import ModelReshard, read_group
from layoutmath.interop.torch.shards import accept, torch_dtype
from layoutmath.models.plans import Shard

_COMBINE = {"sum": torch.add, "mean": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum}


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
        if reduce is None and over is not None:
            raise LayoutError(f"over is {over!r:.80}, but there is nothing to reduce; pass reduce= too")
        if dtype is None and not isinstance(local, torch.Tensor):
            raise LayoutError(
                "local is no tensor, so the dtype is unknown; pass dtype= on ranks outside the mesh of src"
            )
        dtype, device = torch_dtype(as_dtype(local.dtype if dtype is None else dtype, "dtype")), ranks.device(device)
        planned = plan(shape, src, dst, axes=axes, over=over or ())
        local = _accept(local, "local", src, planned.shape, dtype, ranks, device)
        if out is not None:
            target = _accept(out, "out", dst, planned.dst_shape, dtype, ranks, device)
        if reduce is not None:
            _check_reduction(reduce, dtype, device)
            over = src.copy_axes if over is None else (over,) if isinstance(over, str) else tuple(over)
        moves = list(_moves(planned, dtype, axes, reduce, over or (), ranks, device))

    result = None
    for move in moves:
        shards = dict.fromkeys(move.src_shapes, local)
        if reduce is None:
            result = move(shards, out=None if out is None else {"local": target}).get("local")
            return result if out is None else out
        for term in move(shards).values():
            term = term.to(_wide(dtype))
            result = term if result is None else _COMBINE[reduce](result, term, out=result)
    if result is None:
        return None
    if reduce == "mean":
        result /= sum(len(move.plan.names) for move in moves)
    if out is None:
        return result.to(dtype)
    as_integers(target).copy_(as_integers(result.to(dtype)))  # which torch also allows for an inference tensor
    return out


def redistribute(x: Any, mesh: Any, placements: Sequence[Any], *, strided: Strided = None, group: Any = None) -> Any:
    """A DTensor in other placements, on the same `DeviceMesh` or on any other. `Partial` terms are reduced.

    All ranks of `group` call it, also those outside both meshes. The result is not tracked by autograd.
    `strided` is as for `to_layout`, on both sides.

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
        if not isinstance(x, DTensor):
            raise TypeError(f"x must be a DTensor, not {type(x).__name__}")
        src, reduction = read_dtensor(x, strided)
        if fault := misfit(x, src):
            raise LayoutError(fault)
        dst, placements = read_target(mesh, placements, x.ndim, strided)
        local = x._local_tensor if torch.distributed.get_rank() in src.mesh else None
    local = reshard(local, x.shape, src, dst, dtype=x.dtype, group=group, device=x.device, **reduction)
    local = torch.empty(0, dtype=x.dtype, device=x.device) if local is None else local
    stride = torch.empty(x.shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=x.shape, stride=stride)


def _accept(
    value: Any, name: str, layout: Layout, shape: Sequence[int], dtype: Any, ranks: TorchGroup, device: Any
) -> Any:
    rank = ranks.ranks[ranks.rank]
    if rank not in layout.mesh:
        if value is not None and not is_elsewhere(value):
            raise LayoutError(f"{name} must be None on a rank that is outside the mesh of {layout}")
        return None
    shard = Shard(0, name, layout.local_shape(shape, rank), as_dtype(dtype, "dtype"))
    return accept(local_shard(value, layout, shape, rank, name), shard, device, name, writing=name == "out")


def _moves(
    planned: Plan, dtype: Any, axes: Any, reduce: str | None, over: Sequence[str], ranks: TorchGroup, device: Any
) -> Iterator[ModelReshard]:
    """Each move brings as many terms as fit the staging memory, and at least one."""
    src, dst, shape = planned.src, planned.dst, planned.shape
    terms = {"local": src}
    if over:
        others = [axis for axis in src.mesh.axes if axis not in over]
        corners = src.mesh.along(over, src.mesh.ranks[0]).ranks
        meshes = [src.mesh.along(others, corner) for corner in corners]
        terms = {f"term {i:07}": Layout(mesh, src.dims, flat=src.flat) for i, mesh in enumerate(meshes)}
    names = list(terms)
    nbytes = prod(dst.local_shape(planned.dst_shape, dst.mesh.ranks[0])) * dtype.itemsize
    at_once = max(1, STAGING_BYTES // max(nbytes, 1))
    for start in range(0, len(names), at_once):
        batch = {name: terms[name] for name in names[start : start + at_once]}
        transposes = None if axes is None else dict.fromkeys(batch, axes)
        spec = read_model(ranks, dict.fromkeys(batch, shape), dtype, batch, dst, transposes, STAGING_BYTES)
        yield ModelReshard(ranks, spec, device, Call("reshard", (("reduce", reduce), ("terms", len(names)))))


def _wide(dtype: Any) -> Any:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _check_reduction(reduce: Any, dtype: Any, device: Any) -> None:
    if reduce not in _COMBINE:
        raise LayoutError(f"reduce is {reduce!r:.80}, but must be one of {tuple(_COMBINE)}")
    if reduce == "mean" and not (dtype.is_floating_point or dtype.is_complex):
        raise LayoutError(f"a mean of {dtype} would be rounded; use reduce='sum', or convert to floats first")
    sample = torch.zeros(1, dtype=_wide(dtype), device=device)
    try:
        _COMBINE[reduce](sample, sample)
    except RuntimeError as error:
        raise LayoutError(f"torch has no {reduce} of {dtype} on '{device}' ({error})") from None
