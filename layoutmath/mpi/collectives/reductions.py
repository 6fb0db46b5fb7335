"""`reduce`, `all_reduce` and `reduce_scatter` as exchanges. Their entry, which looks these up, is in `entries`."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from layoutmath.distributed.calls import Call
from layoutmath.mpi.collectives import algorithms, buckets
from layoutmath.mpi.engine.arguments import check_reduction, describe, names
from layoutmath.mpi.engine.exchange import Engine, Exchange
from layoutmath.mpi.engine.steps import Absent, Reducer, Region, Spec, Step, Vector, slab, whole

Shares = tuple[int, tuple[int, ...] | None, tuple[int, ...] | None]  # the axis, counts and displs of `reduce_scatter`


def build(
    engine: Engine,
    call: Call,
    structure: Any,
    arrays: Sequence[Any],
    op: str,
    rule: buckets.Rule,
    *,
    root: int | None = None,
    shares: Shares | None = None,
    labels: tuple[str, str] = ("x", "out"),
) -> Exchange:
    """The exchange for arrays of these shapes and dtypes, which are added to `call`.

    It is a `reduce` if there is a `root`, a `reduce_scatter` if there are `shares`, and otherwise an `all_reduce`.
    """
    inputs = specs_of(structure, arrays, labels[0])
    outputs: list[Spec | Absent] = []
    pieces: list[dict[int, Region]] = []  # of each array: the operands for each rank, or under 0 those for all
    fields = [*call.fields, *array_fields(structure, inputs, labels[0]), ("op", repr(str(op))), ("root", root)]
    for index, (spec, out) in enumerate(zip(inputs, names(structure, labels[1]), strict=True)):
        check_reduction(spec.dtype, op, "op", spec.name)
        if shares is not None:
            axis = buckets.find_axis(spec, shares[0])
            ranges = buckets.divide(spec, axis, engine.size, *shares[1:])
            starts, counts = map(list, zip(*ranges, strict=True))
            fields += [("axis", axis), ("counts", counts), ("displs", starts)]
            pieces.append({rank: slab(index, spec, axis, *share) for rank, share in enumerate(ranges)})
            outputs.append(buckets.resized(spec, out, axis, ranges[engine.rank][1]))
        else:
            pieces.append({0 if root is None else root: whole(index, spec)})
            wanted = root in (None, engine.rank)
            outputs.append(spec._replace(name=out) if wanted else Absent("only the root has an out"))
    everywhere = root is None and shares is None
    filled = buckets.fill(rule, [spec.nbytes for spec in inputs])
    call = Call(call.name, (*fields, ("the first index of each bucket", [bucket.start for bucket in filled])))

    def steps() -> Iterator[Step]:
        shared = len(engine.routes.nodes) == 1
        for bucket in filled:
            for dtype, indices in _by_dtype(inputs, bucket).items():
                by_rank = [[pieces[i][rank] for i in indices if rank in pieces[i]] for rank in range(engine.size)]
                operands = Vector(region for regions in by_rank for region in regions)
                bounds = [0, *accumulate(sum(region.size for region in regions) for regions in by_rank)]
                wanted = [(len(inputs) + i, outputs[i]) for i in indices]
                result = Vector(whole(buffer, spec) for buffer, spec in wanted if isinstance(spec, Spec))
                reducer = Reducer(dtype, op, engine.size)
                yield from algorithms.reduction(
                    engine.topology, engine.rank, operands, result, None if everywhere else bounds, reducer, shared
                )

    return Exchange(engine, call, inputs, outputs, steps(), in_place=shares is None)


def specs_of(structure: Any, arrays: Sequence[Any], name: str) -> list[Spec]:
    return [Spec(entry, array.shape, array.dtype) for entry, array in zip(names(structure, name), arrays, strict=True)]


def array_fields(structure: Any, specs: Sequence[Spec], name: str) -> tuple[tuple[str, Any], ...]:
    """What ranks must agree on about an argument: its structure, and the shape and dtype of each of its arrays."""
    fields: list[tuple[str, Any]] = [(name, describe(structure))]
    for spec in specs:
        fields += [(f"the shape of {spec.name}", spec.shape), (f"the dtype of {spec.name}", spec.dtype)]
    return tuple(fields)


def _by_dtype(specs: Sequence[Spec], bucket: range) -> dict[np.dtype[Any], list[int]]:
    groups: dict[np.dtype[Any], list[int]] = {}
    for index in bucket:
        groups.setdefault(specs[index].dtype, []).append(index)
    return groups
