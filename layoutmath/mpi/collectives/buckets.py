"""Which arrays of a call travel together, and how one array divides among the ranks."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from math import isfinite
from numbers import Real
from typing import Any

from layoutmath.core.checks import as_ints
from layoutmath.errors import LayoutError
from layoutmath.mpi.engine.steps import Spec

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "reduce", "broadcast")

Rule = float | tuple[int, ...]  # a size in MB, or the indices at which buckets start


def read_sizes(bucket_mb: Any) -> dict[str, float]:
    """A size for each collective, from one for all or from a dict of some."""
    if not isinstance(bucket_mb, Mapping):
        return dict.fromkeys(COLLECTIVES, _read_size(bucket_mb, "bucket_mb"))
    for name in bucket_mb:
        if name not in COLLECTIVES:
            raise LayoutError(f"bucket_mb has the key {name!r:.80}, but the keys are {', '.join(COLLECTIVES)}")
    return {name: _read_size(bucket_mb.get(name, 64), f"bucket_mb[{name!r}]") for name in COLLECTIVES}


def read_rule(buckets: Any, sizes: Mapping[str, float], collective: str) -> Rule:
    if buckets is None:
        return sizes[collective]
    if buckets is False:
        return 0.0
    return _read_size(buckets, "buckets") if isinstance(buckets, Real) else as_ints(buckets, "buckets", 1)


def _read_size(size: Any, name: str) -> float:
    if not isinstance(size, Real) or isinstance(size, bool):
        raise TypeError(f"{name} must be a size in MB, not {type(size).__name__} {size!r:.80}")
    if not isfinite(size) or size < 0:
        raise LayoutError(f"{name} is {size}, but must be a size in MB, or 0 to fuse nothing")
    return float(size)


def fill(rule: Rule, sizes: Sequence[int]) -> list[range]:
    """The indices in each bucket, for arrays of so many bytes. An array above the size gets a bucket of its own."""
    if isinstance(rule, tuple):
        edges = [0, *rule, len(sizes)]
        if rule and any(start >= stop for start, stop in pairwise(edges)):
            raise LayoutError(f"buckets is {list(rule)}, but must be rising indices between 1 and {len(sizes) - 1}")
    else:
        edges, used = [], 0
        for index, size in enumerate(sizes):
            if not edges or not rule or used + size > rule * 2**20:
                edges.append(index)
                used = 0
            used += size
        edges.append(len(sizes))
    return [range(start, stop) for start, stop in pairwise(edges)]


def find_axis(spec: Spec, axis: int) -> int:
    if not -len(spec.shape) <= axis < len(spec.shape):
        raise LayoutError(f"axis is {axis}, but {spec.name} has shape {spec.shape}")
    return axis % len(spec.shape)


def resized(spec: Spec, name: str, axis: int, length: int) -> Spec:
    return Spec(name, (*spec.shape[:axis], length, *spec.shape[axis + 1 :]), spec.dtype)


def divide(
    spec: Spec, axis: int, ranks: int, counts: Sequence[int] | None, displs: Sequence[int] | None = None
) -> list[tuple[int, int]]:
    """The start and the length of each rank's share of `axis`."""
    length = spec.shape[axis]
    whole = f"{spec.name} has length {length} along axis {axis}"
    if counts is None:
        if displs is not None:
            raise LayoutError("displs is given without counts; give both")
        if length % ranks:
            raise LayoutError(f"{whole}, which {ranks} ranks do not divide; give each rank's share in counts=")
        counts = [length // ranks] * ranks
    for name, values in (("counts", counts), ("displs", displs)):
        if values is not None and len(values) != ranks:
            raise LayoutError(f"{name} has length {len(values)}, but must have an entry for each of {ranks} ranks")
    if displs is None:
        if sum(counts) != length:
            raise LayoutError(f"counts add up to {sum(counts)}, but {whole}")
        displs = [0, *accumulate(counts)][:-1]
    for rank, (start, count) in enumerate(zip(displs, counts, strict=True)):
        if start + count > length:
            raise LayoutError(f"displs[{rank}] + counts[{rank}] is {start + count}, but {whole}")
    return list(zip(displs, counts, strict=True))
