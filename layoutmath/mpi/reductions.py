"""`reduce`, `all_reduce` and `reduce_scatter` as exchanges. Their entry, which looks these up, is in `entries`."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from layoutmath.mpi import algorithms, buckets
from layoutmath.mpi.arguments import names
from layoutmath.mpi.calls import Call, array_fields
from layoutmath.mpi.exchange import Engine, Exchange
from layoutmath.mpi.steps import Fold, Span, Spec, Step, Vector, slab, whole


def build(
    engine: Engine,
    call: Call,
    form: Any,
    arrays: Sequence[Any],
    op: str,
    rule: buckets.Rule,
    target: Any = None,
    labels: tuple[str, str] = ("x", "out"),
) -> Exchange:
    """The exchange for arrays of these shapes and dtypes, which are added to `call`.

    `target` is None for `all_reduce`, the root for `reduce`, and `(axis, counts, displs)` for `reduce_scatter`.
    """
    scattering = isinstance(target, tuple)
    inputs = [Spec(name, array.shape, array.dtype) for name, array in zip(names(form, labels[0]), arrays, strict=True)]
    outputs: list[Spec | str] = []
    pieces: list[dict[int, Span]] = []  # of each array: the terms for each rank, or under 0 those for all
    fields = [*call.fields, *array_fields(form, arrays, labels[0]), ("op", repr(str(op)))]
    if isinstance(target, int):
        fields.append(("root", target))
    for index, (spec, out) in enumerate(zip(inputs, names(form, labels[1]), strict=True)):
        if scattering:
            axis = buckets.find_axis(spec, target[0])
            shares = buckets.divide(spec, axis, engine.size, *target[1:])
            starts, counts = map(list, zip(*shares, strict=True))
            fields += [("axis", axis), ("counts", counts), ("displs", starts)]
            pieces.append({rank: slab(index, spec, axis, *share) for rank, share in enumerate(shares)})
            outputs.append(buckets.resized(spec, out, axis, shares[engine.rank][1]))
        else:
            pieces.append({target or 0: whole(index, spec)})
            outputs.append(spec._replace(name=out) if target in (None, engine.rank) else "only the root has an out")
    filled = buckets.fill(rule, list(map(buckets.nbytes, inputs)))
    call = Call(call.name, (*fields, ("the first index of each bucket", [bucket.start for bucket in filled])))

    def steps() -> Iterator[Step]:
        shared = len(engine.routes.nodes) == 1
        for bucket in filled:
            for dtype, indices in _by_dtype(inputs, bucket).items():
                by_rank = [[pieces[i][rank] for i in indices if rank in pieces[i]] for rank in range(engine.size)]
                terms = Vector(span for spans in by_rank for span in spans)
                bounds = [0, *accumulate(sum(span.size for span in spans) for spans in by_rank)]
                wanted = [(len(inputs) + i, outputs[i]) for i in indices]
                result = Vector(whole(buffer, spec) for buffer, spec in wanted if isinstance(spec, Spec))
                fold = Fold(dtype, op, engine.size)
                yield from algorithms.reduction(
                    engine.topology, engine.rank, terms, result, None if target is None else bounds, fold, shared
                )

    return Exchange(engine, call, inputs, outputs, steps(), in_place=not scattering)


def _by_dtype(specs: Sequence[Spec], bucket: range) -> dict[np.dtype[Any], list[int]]:
    groups: dict[np.dtype[Any], list[int]] = {}
    for index in bucket:
        groups.setdefault(specs[index].dtype, []).append(index)
    return groups
