"""Run one step of a schedule, over MPI or a torch process group."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from layoutmath.core.arrays import as_dtype
from layoutmath.core.checks import as_ints
from layoutmath.core.layout import Layout
from layoutmath.distributed.calls import Call
from layoutmath.distributed.group import Group, TorchGroup, as_group
from layoutmath.errors import LayoutError
from layoutmath.pipeline.running.links import Link, MpiLink, Shape, mpi_reshard_link
from layoutmath.pipeline.running.stage import Backward, Forward, StageRunner
from layoutmath.pipeline.schedules import Schedule, require_schedule


def run(
    schedule: Schedule,
    comm: Any,
    *,
    forward: Forward,
    backward: Backward | None = None,
    weight: Backward | None = None,
    layouts: Sequence[Layout] | None = None,
    shape: Shape | None = None,
    dtype: Any = None,
    blocking: bool = False,
) -> list[Any]:
    """Run this rank's blocks, on all ranks together. Return the last piece's outputs, in order, where that piece is.

    `comm` is a `layoutmath.mpi.Communicator` or a torch process group.

    - `forward(block, x)` returns `(y, saved)`. `x` is None for the first piece, which fetches its own micro-batch.
    - `backward(block, saved, dy)` returns `dx`. `dy` is None for the last piece, whose `y` is the loss. A `dx` of
      None ends that micro-batch's backward pass: the earlier pieces' functions are not called for it. Without
      `backward`, only the forwards run, and nothing is saved.
    - `weight(block, saved, dy)`, if given, adds up the weights' gradients: in a W block, or right after `backward` in a
      B block. Without it, `backward` does that too. Either way the same functions serve every schedule.

    A `y` or `dx` is an array, or tuples, lists and dicts of arrays and None. It must be left alone once returned: it
    travels while later blocks run, unless `blocking` asks for the order of `schedule.steps`.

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
    if comm is None:
        raise TypeError("comm must be a layoutmath.mpi.Communicator or a torch process group, not None")
    group = as_group(comm)
    with group.checking("run"):
        schedule = read_schedule(schedule, forward, backward, weight)
        call = read_call(schedule, group, layouts, shape, dtype, blocking)
    group.check(call)

    stage = group.rank
    if layouts is not None:
        stages = [s for s, layout in enumerate(layouts) if group.ranks[group.rank] in layout.mesh]
        if not stages:
            return []
        stage = stages[0]
    # Every stage makes its links in the same order, so none waits in a circle.
    pairs = sorted({*pairwise(schedule.placement), *pairwise(reversed(schedule.placement))})
    links = {
        (a, b): make_link(comm, group, a, b, layouts, shape, dtype) for a, b in pairs if a != b and stage in (a, b)
    }

    runner = StageRunner(schedule, stage, links, forward, backward, weight)
    if isinstance(group, TorchGroup):
        # An accelerator queues the work by itself, and its backends take a group's calls from one thread only.
        runner.run_steps(in_background=not blocking and group.device(None).type == "cpu")
    elif blocking:
        runner.run_steps(in_background=False)
    else:
        runner.run_overlapped()
    return [output for _, output in sorted(runner.outputs.items())]


def make_link(
    comm: Any,
    group: Group,
    sender: int,
    receiver: int,
    layouts: Sequence[Layout] | None,
    shape: Shape | None,
    dtype: Any,
) -> Link:
    if isinstance(group, TorchGroup):
        from layoutmath.pipeline.running.torch_links import TorchLink, torch_reshard_link

        if layouts is None or shape is None:
            return TorchLink(group, sender, receiver)
        return torch_reshard_link(group, layouts[sender], layouts[receiver], shape, dtype)
    if layouts is None or shape is None:
        return MpiLink(comm, sender, receiver)
    return mpi_reshard_link(comm, layouts[sender], layouts[receiver], shape, dtype)


def read_schedule(schedule: Schedule, forward: object, backward: object, weight: object) -> Schedule:
    """As much of the schedule as the functions serve."""
    require_schedule(schedule)
    for name, function in (("forward", forward), ("backward", backward), ("weight", weight)):
        if not callable(function) and (function is not None or name == "forward"):
            raise TypeError(f"{name} must be a function, not {type(function).__name__} {function!r:.80}")
    if backward is None:
        if weight is not None:
            raise TypeError("backward must be a function where weight is one; leave both out to run only the forwards")
        return schedule._without_backwards()
    if schedule.forward_only:
        raise LayoutError(
            "the schedule is forward only, so backward would never run; leave it out, or train by another"
        )
    return schedule


def read_call(
    schedule: Schedule,
    group: Group,
    layouts: Sequence[Layout] | None,
    shape: Shape | None,
    dtype: Any,
    blocking: bool,
) -> Call:
    """Check one rank's arguments, and return all that the ranks must have in common."""
    fields = [zlib.crc32(schedule._blocks[field].tobytes()) for field in schedule._blocks.dtype.names or ()]
    orders = zlib.crc32(repr((fields, schedule.placement)).encode())
    common = (
        ("backward", "left out" if schedule.forward_only else "given"),
        ("the schedule", f"{len(schedule)} blocks in the orders {orders:08x}"),
        ("blocking", bool(blocking)),
    )
    if layouts is None:
        if shape is not None or dtype is not None:
            raise LayoutError("shape and dtype only serve to reshard; pass layouts too, or neither")
        if schedule.stages != group.size:
            raise LayoutError(
                f"the schedule has {schedule.stages} stages, but the communicator has {group.size} ranks; run it on a"
                " group of that size, or give each stage its ranks with layouts="
            )
        return Call("run", (*common, ("layouts", None)))
    return Call("run", (*common, ("layouts", "given"), *read_layouts(schedule, group, layouts, shape, dtype)))


def read_layouts(
    schedule: Schedule, group: Group, layouts: Sequence[Layout], shape: Shape | None, dtype: Any
) -> list[tuple[str, object]]:
    if not isinstance(layouts, list | tuple) or not all(isinstance(layout, Layout) for layout in layouts):
        raise TypeError(f"layouts must be a list with a Layout for each stage, not {layouts!r:.80}")
    if len(layouts) != schedule.stages:
        raise LayoutError(f"layouts has {len(layouts)} entries, but the schedule has {schedule.stages} stages")
    if shape is None or dtype is None:
        raise LayoutError("layouts needs the shape and the dtype of the activations as well")
    stage_of: dict[int, int] = {}
    for stage, layout in enumerate(layouts):
        group.check_members(layout.mesh.ranks, f"layouts[{stage}]")
        if not schedule.forward_only and (layout.partial or layout._halos):
            raise LayoutError(
                f"layouts[{stage}] has partial values or ghost cells, so its gradients would need another layout; leave"
                " them out, and reduce or exchange inside your functions, as autograd.reshard does"
            )
        for rank in layout.mesh.ranks:
            if stage_of.setdefault(rank, stage) != stage:
                raise LayoutError(f"rank {rank} is in stages {stage_of[rank]} and {stage}; give each mesh its ranks=")
        if not callable(shape):
            layout.local_shape(shape, layout.mesh.ranks[0])
    stages = [(f"layouts[{stage}]", layout) for stage, layout in enumerate(layouts)]
    sizes = "a function" if callable(shape) else as_ints(shape, "shape")
    return [*stages, ("shape", sizes), ("dtype", as_dtype(dtype, "dtype"))]
