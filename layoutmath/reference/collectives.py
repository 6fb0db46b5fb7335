"""Each collective in one process: from the list of all ranks' arrays to the list of all ranks' results."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from layoutmath.errors import LayoutError
from layoutmath.reference.reduce import HALVES, Array, reduce_arrays


def broadcast(arrays: Sequence[Array], *, root: int = 0) -> list[Array]:
    return [arrays[root]] * len(arrays)


def all_gather(arrays: Sequence[Array], *, axis: int | None = None) -> list[Any]:
    if axis is None:
        return [list(arrays)] * len(arrays)
    if len({array.dtype for array in arrays}) > 1:
        raise LayoutError("arrays of different dtypes cannot be joined")
    try:
        return [np.concatenate(arrays, axis, dtype=arrays[0].dtype)] * len(arrays)
    except ValueError as error:
        raise LayoutError(str(error)) from None


def gather(arrays: Sequence[Array], *, root: int = 0, axis: int | None = None) -> list[Any]:
    return _only(root, all_gather(arrays, axis=axis))


def scatter(array: Array, ranks: int, *, axis: int = 0, counts: Sequence[int] | None = None) -> list[Array]:
    return _shares(array, ranks, axis, counts, None)


def all_to_all(pieces: Sequence[Sequence[Array]]) -> list[list[Array]]:
    return [[sent[rank] for sent in pieces] for rank in range(len(pieces))]


def all_reduce(arrays: Sequence[Array], *, op: str = "sum", nodes: Sequence[int] | None = None) -> list[Array]:
    """`nodes` is each rank's node. A node's terms combine in rank order, and the nodes' results in a binary tree."""
    on_one_node = reduce_arrays(arrays, op=op)  # which also refuses what has no meaning
    if nodes is None or len(set(nodes)) == 1:
        return [on_one_node] * len(arrays)

    dtype, partial_op = arrays[0].dtype, "sum" if op == "mean" else op
    wide = [array.astype(np.float32) if dtype.name in HALVES else array for array in arrays]
    by_node = [[term for term, its in zip(wide, nodes, strict=True) if its == node] for node in dict.fromkeys(nodes)]
    partials = [reduce_arrays(terms, op=partial_op) for terms in by_node]
    # Neighbours pair up, from the left, until a power of two is left; and then all pair up until one is left.
    while len(partials) > 1:
        pairs = len(partials) - 2 ** ((len(partials) - 1).bit_length() - 1)
        joined = [reduce_arrays(partials[2 * i : 2 * i + 2], op=partial_op) for i in range(pairs)]
        partials = joined + partials[2 * pairs :]
    total = partials[0].ravel()
    with np.errstate(all="ignore"):
        if op == "mean":
            parts = total.view(total.real.dtype)
            parts /= parts.dtype.type(len(arrays))
        return [total.astype(dtype).reshape(arrays[0].shape)] * len(arrays)


def reduce(arrays: Sequence[Array], *, op: str = "sum", root: int = 0, nodes: Sequence[int] | None = None) -> list[Any]:
    return _only(root, all_reduce(arrays, op=op, nodes=nodes))


def reduce_scatter(
    arrays: Sequence[Array],
    *,
    op: str = "sum",
    axis: int = 0,
    counts: Sequence[int] | None = None,
    displs: Sequence[int] | None = None,
    nodes: Sequence[int] | None = None,
) -> list[Array]:
    return _shares(all_reduce(arrays, op=op, nodes=nodes)[0], len(arrays), axis, counts, displs)


def _only(root: int, results: list[Any]) -> list[Any]:
    return [result if rank == root else None for rank, result in enumerate(results)]


def _shares(
    array: Array, ranks: int, axis: int, counts: Sequence[int] | None, displs: Sequence[int] | None
) -> list[Array]:
    if not -array.ndim <= axis < array.ndim or (counts is None and displs is not None):
        raise LayoutError("there is no such axis, or displs has no counts")
    length = array.shape[axis]
    counts = [length // ranks] * ranks if counts is None else counts
    if displs is None:
        if sum(counts) != length:
            raise LayoutError("the counts do not add up to the length")
        displs = [sum(counts[:rank]) for rank in range(ranks)]
    if len(counts) != ranks or len(displs) != ranks:
        raise LayoutError("counts and displs need an entry for each rank")
    shares = list(zip(displs, counts, strict=True))
    if any(start < 0 or count < 0 or start + count > length for start, count in shares):
        raise LayoutError("a share lies outside the array")
    return [np.take(array, np.arange(start, start + count), axis) for start, count in shares]
