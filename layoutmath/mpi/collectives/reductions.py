"""`reduce`, `all_reduce` and `reduce_scatter` as exchanges. Their entry, which looks these up, is in `entries`."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import log2
from typing import Any

import numpy as np

from layoutmath.distributed.calls import Call
from layoutmath.errors import LayoutError
from layoutmath.mpi.collectives import algorithms, buckets
from layoutmath.mpi.engine.arguments import check_reduction
from layoutmath.mpi.engine.exchange import Engine, Exchange
from layoutmath.mpi.engine.plain_values import DEVICES
from layoutmath.mpi.engine.steps import Absent, Reducer, Region, Spec, Step, Vector, slab, whole
from layoutmath.mpi.engine.trees import describe, names

# The axis, counts and displs of `reduce_scatter`. Without an axis, all arrays are laid end to end.
Shares = tuple[int | None, tuple[int, ...] | None, tuple[int, ...] | None]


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
    for spec in inputs:
        check_reduction(spec.dtype, op, "op", spec.name)
    fields = (*call.fields, *array_fields(structure, inputs, labels[0]), ("op", repr(str(op))), ("root", root))
    call = Call(call.name, fields)
    if shares is not None and shares[0] is None:
        return _scatter_flat(engine, call, inputs, op, shares[1], shares[2])

    outputs: list[Spec | Absent] = []
    pieces: list[dict[int, Region]] = []  # of each array: the operands for each rank, or under 0 those for all
    divisions: list[tuple[str, Any]] = []
    for index, (spec, out) in enumerate(zip(inputs, names(structure, labels[1]), strict=True)):
        if shares is not None and shares[0] is not None:
            axis = buckets.find_axis(spec, shares[0])
            ranges = buckets.divide(spec, axis, engine.size, *shares[1:])
            divisions += [("axis", axis), *_range_fields(ranges)]
            pieces.append({rank: slab(index, spec, axis, *share) for rank, share in enumerate(ranges)})
            outputs.append(buckets.resized(spec, out, axis, ranges[engine.rank][1]))
        else:
            pieces.append({0 if root is None else root: whole(index, spec)})
            wanted = root in (None, engine.rank)
            outputs.append(spec.named(out) if wanted else Absent("only the root has an out"))
    filled = buckets.fill(rule, [spec.nbytes for spec in inputs])
    first_indices = "the first index of each bucket", [bucket.start for bucket in filled]

    def steps() -> Iterator[Step]:
        for bucket in filled:
            for dtype, indices in _by_dtype(inputs, bucket).items():
                by_rank = [[pieces[i][rank] for i in indices if rank in pieces[i]] for rank in range(engine.size)]
                wanted = [(len(inputs) + i, outputs[i]) for i in indices]
                result = [whole(buffer, spec) for buffer, spec in wanted if isinstance(spec, Spec)]
                yield from _steps(engine, by_rank, result, dtype, op, everywhere=root is None and shares is None)

    call = Call(call.name, (*call.fields, *divisions, first_indices))
    return Exchange(engine, call, inputs, outputs, steps(), in_place=shares is None)


def _scatter_flat(engine: Engine, call: Call, inputs: list[Spec], op: str, counts: Any, displs: Any) -> Exchange:
    joined, elements = flat_spec(inputs), Vector(whole(buffer, spec) for buffer, spec in enumerate(inputs))
    ranges = buckets.divide(joined, 0, engine.size, counts, displs)
    output = buckets.resized(joined, "out", 0, ranges[engine.rank][1])
    by_rank = [elements.cut(start, start + count) for start, count in ranges]
    steps = _steps(engine, by_rank, [whole(len(inputs), output)], joined.dtype, op, everywhere=False)
    call = Call(call.name, (*call.fields, ("axis", None), *_range_fields(ranges)))
    return Exchange(engine, call, inputs, [output], steps)


def flat_spec(specs: Sequence[Spec]) -> Spec:
    """The one array that these are when laid end to end."""
    if not specs:
        raise LayoutError("there are no arrays to lay end to end")
    for spec in specs:
        if spec.dtype != specs[0].dtype:
            raise LayoutError(
                f"{spec.name} is {spec.dtype} but {specs[0].name} is {specs[0].dtype}; "
                "to be laid end to end, all arrays need one dtype"
            )
    return Spec("the flat array", (sum(spec.size for spec in specs),), specs[0].dtype)


def _steps(
    engine: Engine,
    by_rank: list[list[Region]],
    result: list[Region],
    dtype: np.dtype[Any],
    op: str,
    *,
    everywhere: bool,
) -> Iterator[Step]:
    """`by_rank` has the operands of each rank's result or, if all ranks get it `everywhere`, those under rank 0."""
    operands = Vector(region for regions in by_rank for region in regions)
    bounds = None if everywhere else [0, *accumulate(sum(region.size for region in regions) for regions in by_rank)]
    reducer, shared = Reducer(dtype, op, engine.size), len(engine.routes.nodes) == 1
    return algorithms.reduction(engine.topology, engine.rank, operands, Vector(result), bounds, reducer, shared)


def _range_fields(ranges: Sequence[tuple[int, int]]) -> list[tuple[str, Any]]:
    return [("counts", [count for _, count in ranges]), ("displs", [start for start, _ in ranges])]


def read_numbers(structure: Any, leaves: list[Any], op: Any, ranks: int) -> list[Any]:
    """The leaves of `x`, if its Python values are numbers whose reduction will be what Python's would be."""
    numbers = []
    for leaf, name in zip(leaves, names(structure, "x"), strict=True):
        if leaf is None or type(leaf) in (str, bytes):
            raise TypeError(f"{name} must be a NumPy array, a tensor or a number, not {type(leaf).__name__}")
        if type(leaf) in (int, bool) and op == "mean":
            leaf = float(leaf)
        elif type(leaf) is bool and op == "sum":
            leaf = int(leaf)
        elif type(leaf) is int and _may_overflow(abs(leaf), op, ranks):
            raise LayoutError(f"{name} is {leaf}, so its {op} on {ranks} ranks may not fit 64 bits; pass a float")
        numbers.append(leaf)
    return numbers


def _may_overflow(magnitude: int, op: Any, ranks: int) -> bool:
    if op == "prod":
        return magnitude > 1 and ranks * log2(magnitude) >= 63
    return (magnitude * ranks if op == "sum" else magnitude) >= 2**63


def first_array(leaves: list[Any]) -> Any:
    """The leaf that a flat result takes after, or an ndarray if all are numbers."""
    return next((leaf for leaf in leaves if type(leaf) not in DEVICES), np.empty(0))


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
