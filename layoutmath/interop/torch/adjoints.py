"""The backward of a reshard is a reshard, and the backward of that is the first again.

Each term of a sum has the whole gradient, so partial values become copies. Copies that go on into different
computations each have a part of the gradient, so theirs arrives as partial values. Only the caller knows that, and says
it in `grad`.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from layoutmath.core.checks import as_ints
from layoutmath.core.layout import Layout
from layoutmath.core.plan import plan
from layoutmath.distributed.calls import Call
from layoutmath.distributed.gaps import Slab
from layoutmath.distributed.group import Group
from layoutmath.errors import LayoutError

FORWARD, BACKWARD = "autograd.reshard", "the backward of autograd.reshard"
_LINEAR = {"sum", "mean"}


class Direction(NamedTuple):
    """A reshard, whose result is then multiplied by `scale`, and has its `unread` slabs set to zero."""

    call: Call
    src: Layout
    dst: Layout
    has_input: bool  # on this rank
    scale: float = 1
    unread: tuple[Slab, ...] = ()


class Adjoints(NamedTuple):
    """One rank's two directions. `obstacle` says why no gradient can flow, and `warning` why a part would be lost."""

    shape: tuple[int, ...]
    forward: Direction
    backward: Direction
    obstacle: str | None
    warning: str | None


def read_adjoints(group: Group, shape: Sequence[int], src: Layout, dst: Layout, grad: Layout | None) -> Adjoints:
    """Check the arguments of `autograd.reshard`. This does not communicate."""
    group.check_layout(src, "src")
    group.check_layout(dst, "dst")
    if grad is not None:
        group.check_layout(grad, "grad")
    return _adjoints(as_ints(shape, "shape"), src, dst, grad, group.ranks[group.rank])


@lru_cache(maxsize=1024)
def _adjoints(shape: tuple[int, ...], src: Layout, dst: Layout, given: Layout | None, rank: int) -> Adjoints:
    grad = dst.replace(partial=()) if given is None else given
    plan(shape, src, dst)
    if _shard_shape(grad, shape, rank) != _shard_shape(dst, shape, rank):
        raise LayoutError(
            f"grad gives this rank the shape {_shard_shape(grad, shape, rank)}, but dst gives it "
            f"{_shard_shape(dst, shape, rank)}; make grad from dst, as in dst.replace(partial='tp')"
        )
    fields = ("shape", shape), ("src", src), ("dst", dst), ("grad", grad)
    # One of the n terms of a mean has 1/n of the gradient. Where `grad` sums over the terms, it has all again.
    arriving = dst.replace(partial={axis: op for axis, op in dst.partial.items() if axis not in grad.partial})
    scale = _divisor(arriving, shape) / _divisor(src, shape)
    forward = Direction(Call(FORWARD, fields), src, dst, rank in src.mesh)
    copies, unread = src.replace(partial=()), _unread(src, shape, rank)
    backward = Direction(Call(BACKWARD, fields), grad, copies, rank in grad.mesh, scale, unread)
    warning = _ghost_warning(dst) if given is None else None
    return Adjoints(shape, forward, backward, _obstacle(src, dst, grad), warning)


def _shard_shape(layout: Layout, shape: tuple[int, ...], rank: int) -> tuple[int, ...] | None:
    return layout.local_shape(shape, rank) if rank in layout.mesh else None


def _divisor(layout: Layout, shape: tuple[int, ...]) -> int:
    if "mean" not in layout.partial.values():
        return 1
    return plan(shape, layout, layout.replace(partial=())).terms or 1


def _unread(src: Layout, shape: tuple[int, ...], rank: int) -> tuple[Slab, ...]:
    """The ghost cells that are no partial values. The result does not depend on them, so their gradient is zero."""
    if rank not in src.mesh:
        return ()
    slabs, lengths = [], src.local_shape(shape, rank)
    for dim, cut in _mirroring_cuts(src).items():
        before, after = cut.halo
        slabs += [Slab(dim, 0, before), Slab(dim, lengths[dim] - after, after)]
    return tuple(slabs)


def _mirroring_cuts(layout: Layout) -> dict[int, Any]:
    return {dim: cut for dim, cut in layout._halos.items() if cut.axes[0] not in layout.partial}


def _obstacle(src: Layout, dst: Layout, grad: Layout) -> str | None:
    for name, layout in (("src", src), ("dst", dst), ("grad", grad)):
        if not _LINEAR.issuperset(layout.partial.values()):
            return (
                f"{name} has the partial values {layout.partial}, but a gradient flows only through a sum or a mean; "
                "pass x.detach(), or gather the terms and reduce them in torch"
            )
    return None


def _ghost_warning(dst: Layout) -> str | None:
    axes = tuple(axis for cut in _mirroring_cuts(dst).values() for axis in cut.axes)
    if not axes:
        return None
    return (
        f"dst has ghost cells, whose gradient is dropped unless it arrives as partial values; pass "
        f"grad=dst.replace(partial={axes}) to add it to their owners', or grad=dst if they are only copies"
    )
