"""Reshards that autograd sees, over an MPI `Communicator` or a torch process group.

A rank that leaves a reshard out of its backward would hang the others, or worse, meet them in another reshard of the
same layouts. So each forward settles whether all ranks record it, and gives it a number, which each backward compares.
"""

import itertools
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, final

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate

from layoutmath.core.layout import Layout
from layoutmath.distributed.calls import Call, name_ranks
from layoutmath.distributed.dtensors import Strided
from layoutmath.distributed.group import WORD_BITS, TorchGroup, as_group
from layoutmath.errors import LayoutError
from layoutmath.interop.torch import single
from layoutmath.interop.torch.adjoints import FORWARD, Adjoints, Direction, read_adjoints
from layoutmath.interop.torch.layouts import read_target

__all__ = ["Reshard", "prepare", "redistribute", "reshard"]

# A rank's word in the opening check: these flags, and above them the reshard's number.
_NEEDS_GRAD, _NO_GRAD_MODE, _NO_TENSOR, _FLAG_BITS = 1, 2, 4, 3
_NUMBERS = 1 << (WORD_BITS - _FLAG_BITS)
_calls = itertools.count()
_REDISTRIBUTE = "autograd.redistribute"


def reshard(
    x: Any, shape: Sequence[int], src: Layout, dst: Layout, *, grad: Layout | None = None, comm: Any = None
) -> Any:
    """This rank's shard under `dst`, from its shard `x` under `src`, with a gradient. All ranks of `comm` call it.

    Backward is a reshard too: from `grad` to `src`, with copies for its partial values.

    grad: the layout in which the gradient arrives; by default `dst`, likewise with copies. Where copies of the result
        go into different computations, their gradients are partial values: `grad=dst.replace(partial="tp")`.
    comm: a `layoutmath.mpi.Communicator`, or a torch process group; by default torch's default group.

    A rank outside the mesh of `src` passes None or an empty tensor. One outside the mesh of `dst` gets an empty tensor,
    on which it must run backward when the others do, as in `y.sum().backward()`.

    >>> import layoutmath as lm, torch
    >>> from layoutmath.interop.torch.autograd import reshard
    >>> from layoutmath.mpi import Communicator
    >>> copies, x = lm.Layout(lm.Mesh({"tp": 1})), torch.ones(2, requires_grad=True)
    >>> reshard(x, (2,), copies.replace(partial="tp"), copies, comm=Communicator()).square().sum().backward()
    >>> x.grad
    tensor([2., 2.])
    """
    ranks = _Ranks(comm)
    with ranks.group.checking(FORWARD):
        adjoints = read_adjoints(ranks.group, shape, src, dst, grad)
    return Reshard(ranks, adjoints)._apply(x, None, True)


def prepare(
    shape: Sequence[int], src: Layout, dst: Layout, *, grad: Layout | None = None, comm: Any = None
) -> "Reshard":
    """Check the arguments of `reshard` once, on all ranks together. The result keeps its plans, for any dtype.

    >>> import layoutmath as lm, torch
    >>> from layoutmath.interop.torch.autograd import prepare
    >>> from layoutmath.mpi import Communicator
    >>> mesh = lm.Mesh({"tp": 1})
    >>> gather = prepare((2,), lm.Layout(mesh, ("tp",)), lm.Layout(mesh), comm=Communicator())
    >>> gather(torch.ones(2, requires_grad=True)).requires_grad
    True
    """
    ranks = _Ranks(comm)
    with ranks.group.checking("autograd.prepare"):
        adjoints = read_adjoints(ranks.group, shape, src, dst, grad)
    ranks.group.check(adjoints.forward.call._replace(name="autograd.prepare"))
    return Reshard(ranks, adjoints)


def redistribute(x: Any, mesh: Any, placements: Sequence[Any], *, strided: Strided = None, comm: Any = None) -> Any:
    """A DTensor in other placements, on the same `DeviceMesh` or on any other, with a gradient.

    The gradient may arrive in any placements. It goes back to those of `x`, with `Replicate` for `Partial`. `strided`
    is as for `to_layout`, and `comm` as for `reshard`; a `Communicator` must number its ranks as torch does.

    >>> import torch, torch.distributed as dist
    >>> from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    >>> from layoutmath.interop.torch.autograd import redistribute
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> mesh = init_device_mesh("cpu", (1,))
    >>> x = distribute_tensor(torch.ones(2), mesh, [Shard(0)]).requires_grad_()
    >>> redistribute(x, mesh, [Replicate()]).sum().backward()
    >>> x.grad.placements
    (Shard(dim=0),)
    >>> dist.destroy_process_group()
    """
    ranks = _Ranks(comm)
    with ranks.group.checking(_REDISTRIBUTE):
        single.unwrap(x, strided)
        dst, placements = read_target(mesh, placements, x.ndim, strided)
        if ranks.rank != dist.get_rank():
            raise LayoutError(f"rank {ranks.rank} of comm is torch's rank {dist.get_rank()}; number them alike")
    return _redistribute(ranks, x, _Target(mesh, placements, dst), strided, None)


class _Opening(NamedTuple):
    """What the ranks have settled before any data moves."""

    number: int
    is_recorded: bool
    is_any_absent: bool  # whether some rank has no tensor

    def anchor(self, x: Any) -> Any:
        """An input that makes autograd record the call on a rank whose own tensor needs no gradient."""
        is_needed = self.is_recorded and (x is None or not x.requires_grad)
        return torch.empty(0, requires_grad=True) if is_needed else None


class _Ranks:
    """The ranks of a `comm=`, whichever kind it is."""

    def __init__(self, comm: Any) -> None:
        if comm is None and not dist.is_initialized():
            raise LayoutError(
                "comm is None, but torch.distributed has no default group; pass a layoutmath.mpi.Communicator, or "
                "call init_process_group() first"
            )
        self._comm = dist.group.WORLD if comm is None else comm
        self.group = as_group(self._comm)
        self.rank = self.group.ranks[self.group.rank]

    def open(self, call: Call, x: Any, number: int | None) -> _Opening:
        """The consistency check. A backward passes the `number` of its forward."""
        flags = _NO_TENSOR if x is None else _NEEDS_GRAD if x.requires_grad else 0
        if not torch.is_grad_enabled():
            flags = flags & ~_NEEDS_GRAD | _NO_GRAD_MODE
        own = next(_calls) % _NUMBERS if number is None else number
        words = self.group.check_and_gather(call, own << _FLAG_BITS | flags)
        first, distinct, seen = words[0] >> _FLAG_BITS, set(words), 0
        for word in distinct:
            seen |= word
        if number is not None and len(distinct) > 1 and any(word >> _FLAG_BITS != first for word in distinct):
            raise LayoutError(
                f"{call.name}: the ranks have come to the gradients of different calls; all must run backward through "
                "the same results in the same order, also through empty ones"
            )
        if seen & _NEEDS_GRAD and seen & _NO_GRAD_MODE:
            idle = [rank for rank, word in zip(self.group.ranks, words, strict=True) if word & _NO_GRAD_MODE]
            raise LayoutError(
                f"{call.name}: a gradient is needed, but grad mode is off on {name_ranks(idle)}; turn it on or off on "
                "all ranks"
            )
        return _Opening(first, bool(seen & _NEEDS_GRAD), bool(seen & _NO_TENSOR))

    def fill_in(self, value: Any) -> Any:
        """A plain value, or in place of None the first that another rank has."""
        values = self.group.share(value)
        return value or next(filter(None, values))

    def move(self, shape: Sequence[int], dtype: Any, src: Layout, dst: Layout, device: Any) -> Callable[[Any], Any]:
        """A plain reshard, as a function of the shard."""
        if not isinstance(self.group, TorchGroup):
            return partial(self._comm.reshard, shape=shape, src=src, dst=dst, dtype=dtype)
        with self.group.checking("reshard"):
            return single.find_move(self.group, shape, dtype, src, dst, device=self.group.device(device))


@final
class Reshard:
    """A `reshard` that `prepare` has checked. All ranks call it together, as `move(x)`, any number of times.

    >>> import layoutmath as lm, torch
    >>> from layoutmath.interop.torch.autograd import prepare
    >>> from layoutmath.mpi import Communicator
    >>> whole = lm.Layout(lm.Mesh({}))
    >>> prepare((2,), whole, whole, comm=Communicator())(torch.ones(2))
    tensor([1., 1.])
    """

    def __init__(self, ranks: _Ranks, adjoints: Adjoints) -> None:
        self._ranks, self._adjoints = ranks, adjoints
        self._moves: dict[tuple[str, Any, Any], Callable[[Any], Any]] = {}

    def __call__(self, x: Any) -> Any:
        return self._apply(x, None, True)

    def __deepcopy__(self, memo: Any) -> "Reshard":
        """The copies of a module share its moves, since a group cannot be copied."""
        return self

    def _apply(self, x: Any, number: int | None, is_forward: bool) -> Any:
        direction = self._adjoints.forward if is_forward else self._adjoints.backward
        if type(x) is not torch.Tensor or not direction.has_input:
            with self._ranks.group.checking(direction.call.name):
                _check_shard(x, direction.has_input)
        opening = self._ranks.open(direction.call, x, number)
        dtype = None if x is None else x.dtype
        if opening.is_any_absent:
            dtype = getattr(torch, self._ranks.fill_in(dtype and str(dtype).removeprefix("torch.")))
        forward = partial(self._move, x, dtype, direction)
        if not opening.is_recorded:
            return forward()
        if self._adjoints.obstacle:
            raise LayoutError(f"{direction.call.name}: {self._adjoints.obstacle}")
        if self._adjoints.warning and number is None:
            warnings.warn(self._adjoints.warning, stacklevel=3)
        backward = partial(self._apply, number=opening.number, is_forward=not is_forward)
        return _Function.apply(x, opening.anchor(x), forward, backward)

    def _move(self, x: Any, dtype: Any, direction: Direction) -> Any:
        shape, device = self._adjoints.shape, None if x is None else x.device
        key = direction.call.name, dtype, device
        move = self._moves.get(key)
        if move is None:
            move = self._moves[key] = self._ranks.move(shape, dtype, direction.src, direction.dst, device)
        result = move(x if direction.has_input else None)
        if result is None:
            return torch.empty(0, dtype=dtype, device=device)
        if direction.scale != 1:
            result *= direction.scale
        for slab in direction.unread:
            result.narrow(*slab).zero_()
        return result if direction.has_input else result.to(device)


def _check_shard(x: Any, is_in_mesh: bool) -> None:
    if isinstance(x, DTensor):
        raise TypeError("x is a DTensor; pass x.to_local(), or use redistribute")
    if not isinstance(x, torch.Tensor) and (is_in_mesh or x is not None):
        raise TypeError(f"x must be a torch tensor, not {type(x).__name__}")
    if not is_in_mesh and x is not None and x.numel():
        raise LayoutError(f"x has shape {tuple(x.shape)}, but must be None or empty on a rank outside the mesh of src")


class _Target(NamedTuple):
    """Where a DTensor goes."""

    mesh: Any
    placements: Sequence[Any]
    layout: Layout


def _redistribute(ranks: _Ranks, x: Any, target: _Target, strided: Strided, number: int | None) -> Any:
    """Outside a DTensor's mesh torch does not keep its placements up to date, so those ranks ask the others."""
    name = _REDISTRIBUTE if number is None else f"the backward of {_REDISTRIBUTE}"
    with ranks.group.checking(name):
        src, local = single.unwrap(x, strided)
    opening = ranks.open(Call(name), None if local is None else x, number)
    if opening.is_any_absent:
        src = Layout.from_dict(ranks.fill_in(None if local is None else src.to_dict()))
    copies = [Replicate() if placement.is_partial() else placement for placement in x.placements]
    back = _Target(x.device_mesh, copies, src.replace(partial=()))
    move = ranks.move(x.shape, x.dtype, src, target.layout, x.device)
    return _Function.apply(
        x,
        opening.anchor(x),
        lambda: single.wrap(move(local), x, target.mesh, target.placements),
        partial(_redistribute, ranks, target=back, strided=strided, number=opening.number),
    )


class _Function(torch.autograd.Function):  # type: ignore[misc]
    """The result of `forward()`, which depends on `x`. `backward` is recorded in turn, for second derivatives."""

    @staticmethod
    def forward(ctx: Any, x: Any, anchor: Any, forward: Callable[[], Any], backward: Callable[[Any], Any]) -> Any:
        ctx.backward_move, ctx.shape = backward, None if x is None else x.shape
        return forward()

    @staticmethod
    def backward(ctx: Any, arriving: Any) -> tuple[Any, ...]:
        gradient = ctx.backward_move(arriving)
        if not ctx.needs_input_grad[0]:
            gradient = None
        elif gradient.shape != ctx.shape:  # both are empty
            gradient = gradient.reshape(ctx.shape)
        return gradient, None, None, None
