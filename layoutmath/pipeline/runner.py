"""Run one training step of a schedule on MPI ranks."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from layoutmath.core.arrays import as_dtype
from layoutmath.core.checks import as_ints
from layoutmath.core.layout import Layout
from layoutmath.core.libraries import TORCH
from layoutmath.distributed.calls import Call
from layoutmath.distributed.group import Group, as_group
from layoutmath.errors import LayoutError
from layoutmath.pipeline.links import MessageLink, Parcel, ReshardLink, Shape
from layoutmath.pipeline.schedules import Block, Schedule, require_schedule

if TYPE_CHECKING:
    from layoutmath.mpi import Communicator, Handle

Forward = Callable[[Block, Any], tuple[Any, Any]]
Backward = Callable[[Block, Any, Any], Any]
Links = dict[tuple[int, int], MessageLink | ReshardLink]  # by sending and receiving stage


def run(
    schedule: Schedule,
    comm: Communicator,
    *,
    forward: Forward,
    backward: Backward,
    weight: Backward | None = None,
    layouts: Sequence[Layout] | None = None,
    shape: Shape | None = None,
    dtype: Any = None,
    blocking: bool = False,
) -> list[Any]:
    """Run this rank's blocks, on all ranks together. Return the last piece's outputs, in order, where that piece is.

    - `forward(block, x)` returns `(y, saved)`. `x` is None for the first piece, which fetches its own micro-batch.
    - `backward(block, saved, dy)` returns `dx`. `dy` is None for the last piece, whose `y` is the loss.
    - `weight(block, saved, dy)`, if given, adds up the weights' gradients: in a W block, or right after `backward` in a
      B block. Without it, `backward` does that too. Either way the same functions serve every schedule.

    A `y` or `dx` is anything that `comm.send` takes, and must be left alone once returned: it travels while later
    blocks run, unless `blocking` asks for the order of `schedule.steps`.

    Stage `s` is rank `s`, unless `layouts[s]` gives it a mesh of ranks and the layout of its `x`, `y`, `dy` and `dx`.
    Those are then resharded between stages, which takes their `dtype` and whole `shape`. The shape may be a function of
    `(piece, micro, slice)`, for that piece's output.

    >>> from layoutmath import pipeline
    >>> from layoutmath.mpi import Communicator
    >>> s = pipeline.schedule("vpp", stages=1, micro_batches=3, chunks=2)
    >>> double = lambda block, x: (2 * (block.micro if x is None else x), None)
    >>> pipeline.run(s, Communicator(), forward=double, backward=lambda block, saved, dy: 2 * (dy or 1))
    [0, 4, 8]
    """
    if not hasattr(comm, "reshard"):
        raise TypeError(f"comm must be a layoutmath.mpi.Communicator, not {type(comm).__name__}")
    functions = {"forward": forward, "backward": backward} | ({} if weight is None else {"weight": weight})
    group = as_group(comm)
    with group.checking("run"):
        call = read_call(schedule, group, functions, layouts, shape, dtype, blocking)
    group.check(call)

    stage = comm.rank
    if layouts is not None:
        stage = next((s for s, layout in enumerate(layouts) if comm.rank in layout.mesh), -1)
        if stage < 0:
            return []
    # Every stage makes its links in the same order, so none waits in a circle.
    links: Links = {}
    for a, b in sorted({*pairwise(schedule.placement), *pairwise(reversed(schedule.placement))}):
        if a != b and stage in (a, b):
            if layouts is None or shape is None:
                links[a, b] = MessageLink(comm, a, b)
            else:
                links[a, b] = ReshardLink(comm, layouts[a], layouts[b], shape, dtype)

    runner = StageRunner(schedule, stage, forward, backward, weight)
    if blocking:
        runner.run_blocking(links)
    else:
        runner.run_overlapped(links)
    return [output for _, output in sorted(runner.outputs.items())]


def read_call(
    schedule: Schedule,
    group: Group,
    functions: dict[str, Any],
    layouts: Sequence[Layout] | None,
    shape: Shape | None,
    dtype: Any,
    blocking: bool,
) -> Call:
    """Check one rank's arguments, and return all that the ranks must have in common."""
    require_schedule(schedule)
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {type(function).__name__} {function!r:.80}")
    fields = [zlib.crc32(schedule._blocks[field].tobytes()) for field in schedule._blocks.dtype.names or ()]
    orders = zlib.crc32(repr((fields, schedule.placement)).encode())
    common = ("the schedule", f"{len(schedule)} blocks in the orders {orders:08x}"), ("blocking", bool(blocking))
    if layouts is None:
        if shape is not None or dtype is not None:
            raise LayoutError("shape and dtype only serve to reshard; pass layouts too, or neither")
        if schedule.stages != group.size:
            raise LayoutError(
                f"the schedule has {schedule.stages} stages, but the communicator has {group.size} ranks; run it on a"
                " group of that size, or give each stage its ranks with layouts="
            )
        return Call("run", (*common, ("layouts", None)))

    if not isinstance(layouts, list | tuple) or not all(isinstance(layout, Layout) for layout in layouts):
        raise TypeError(f"layouts must be a list with a Layout for each stage, not {layouts!r:.80}")
    if len(layouts) != schedule.stages:
        raise LayoutError(f"layouts has {len(layouts)} entries, but the schedule has {schedule.stages} stages")
    if shape is None or dtype is None:
        raise LayoutError("layouts needs the shape and the dtype of the activations as well")
    stage_of: dict[int, int] = {}
    for stage, layout in enumerate(layouts):
        group.check_members(layout.mesh.ranks, f"layouts[{stage}]")
        for rank in layout.mesh.ranks:
            if stage_of.setdefault(rank, stage) != stage:
                raise LayoutError(f"rank {rank} is in stages {stage_of[rank]} and {stage}; give each mesh its ranks=")
        if not callable(shape):
            layout.local_shape(shape, layout.mesh.ranks[0])
    stages = [(f"layouts[{stage}]", layout) for stage, layout in enumerate(layouts)]
    sizes = "a function" if callable(shape) else as_ints(shape, "shape")
    return Call("run", (*common, ("layouts", "given"), *stages, ("shape", sizes), ("dtype", as_dtype(dtype, "dtype"))))


def input_of(block: Block) -> Parcel:
    return Parcel(block.piece, block.micro, block.slice, block.kind != "F")


def output_of(parcel: Parcel) -> Parcel:
    """What the pass that takes `parcel` hands on."""
    return parcel._replace(piece=parcel.piece + (-1 if parcel.gradient else 1))


class StageRunner:
    """One rank's state during a step. It drops every value as soon as the last block that needs it is done."""

    def __init__(
        self, schedule: Schedule, stage: int, forward: Forward, backward: Backward, weight: Backward | None
    ) -> None:
        self.schedule, self.stage = schedule, stage
        self.forward, self.backward, self.weight = forward, backward, weight
        self.parcels: dict[Parcel, Any] = {}  # that have arrived, or have yet to leave
        self.saved: dict[tuple[int, int, int], Any] = {}
        self.outputs: dict[tuple[int, int], Any] = {}

    def destination(self, block: Block) -> int | None:
        """The stage that takes the block's result, if any does."""
        piece, placement = output_of(input_of(block)).piece, self.schedule.placement
        return placement[piece] if block.kind != "W" and 0 <= piece < len(placement) else None

    def compute(self, block: Block) -> None:
        parcel, unit = input_of(block), (block.piece, block.micro, block.slice)
        given = self.parcels.get(parcel)
        if block.kind == "F":
            pair = self.forward(block, given)
            if not isinstance(pair, tuple) or len(pair) != 2:
                raise TypeError(f"forward must return a pair (y, saved), but for {block} it returned {pair!r:.80}")
            result, self.saved[unit] = pair
        else:
            result = None if block.kind == "W" else self.backward(block, self.saved[unit], given)
        if block.kind in "BW":
            saved = self.saved.pop(unit)
            if self.weight is not None:
                self.weight(block, saved, given)
        if block.kind != "I":
            self.parcels.pop(parcel, None)

        if self.destination(block) is not None:
            if result is None:
                raise TypeError(f"{'forward' if block.kind == 'F' else 'backward'} gave None to pass on, for {block}")
            self.parcels[output_of(parcel)] = result
        elif block.kind == "F":
            self.outputs[block.micro, block.slice] = result

    def send(self, link: MessageLink | ReshardLink, parcel: Parcel, *, async_op: bool) -> Any:
        with TORCH.without_autograd():  # the gradient comes back as a message of its own
            return link.send(parcel, self.parcels.pop(parcel), async_op)

    def run_blocking(self, links: Links) -> None:
        for step in self.schedule.steps(self.stage):
            if isinstance(step, Block):
                self.compute(step)
                continue
            parcel = Parcel(step.piece, step.micro, step.slice, step.gradient)
            if step.kind == "send":
                self.send(links[self.stage, step.peer], output_of(parcel), async_op=False)
            else:
                self.parcels[parcel] = links[step.peer, self.stage].recv(parcel, False)

    def run_overlapped(self, links: Links) -> None:
        """Send each result at once, and keep a receive open on every link."""
        inboxes = [
            Inbox(link, [output_of(input_of(b)) for b in self.schedule.order(peer) if self.destination(b) == receiver])
            for (peer, receiver), link in links.items()
            if receiver == self.stage
        ]
        inbox_of = {parcel: inbox for inbox in inboxes for parcel in inbox.expected}
        sending: deque[Handle] = deque()
        for block in self.schedule.order(self.stage):
            parcel = input_of(block)
            if parcel in inbox_of:
                self.parcels[parcel] = inbox_of.pop(parcel).take(parcel)
            for inbox in inboxes:
                inbox.listen()
            self.compute(block)
            if (peer := self.destination(block)) not in (None, self.stage):
                assert peer is not None
                sending.append(self.send(links[self.stage, peer], output_of(parcel), async_op=True))
            while sending and sending[0].test():
                sending.popleft().wait()
        for handle in sending:
            handle.wait()


class Inbox:
    """The receiving end of a link. It opens its receives in the order in which the other stage sends."""

    def __init__(self, link: MessageLink | ReshardLink, expected: list[Parcel]) -> None:
        self.link, self.expected = link, deque(expected)
        self.opened: dict[Parcel, Handle] = {}

    def open_next(self) -> None:
        parcel = self.expected.popleft()
        self.opened[parcel] = self.link.recv(parcel, True)

    def listen(self) -> None:
        if self.expected and (not self.opened or next(reversed(self.opened.values())).test()):
            self.open_next()

    def take(self, parcel: Parcel) -> Any:
        while parcel not in self.opened:
            self.open_next()
        return self.opened.pop(parcel).wait()
