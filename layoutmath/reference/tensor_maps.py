"""The tensor-map kernels. A map's value `k` names `dev_matrix[-1 - k]`, and -1 names no axis."""

import itertools
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.reference.checks import MAX_DIMS, MAX_SIZE, integer, integers, is_sequence, require, sequence

Ints = tuple[int, ...]


def read_tensor_map(dev_matrix: Any, tensor_map: Any) -> tuple[list[int], list[list[int]]]:
    """The matrix, and the map with a list for every dim."""
    entries = [entry if is_sequence(entry) else [entry] for entry in sequence(tensor_map, "tensor_map")]
    sizes = integers(dev_matrix, "dev_matrix", 1)
    require(prod(sizes) <= MAX_SIZE, f"dev_matrix {sizes} has more than 2**62 ranks")
    dims = [integers(entry, "tensor_map", -1) or [-1] for entry in entries]
    require(sum(map(len, dims)) <= 2 * MAX_DIMS, f"tensor_map has more than {2 * MAX_DIMS} entries in all")
    named = [value for dim in dims for value in dim if value != -1]
    require(all(value < len(sizes) for value in named), f"tensor_map {dims} names an axis that {sizes} lacks")
    require(len(set(named)) == len(named), f"tensor_map {dims} names an axis twice")
    return sizes, dims


def _size(sizes: list[int], value: int) -> int:
    return 1 if value == -1 else sizes[-1 - value]


def _block_shape(shape: Any, strategy: Ints) -> list[int]:
    lengths = integers(shape, "shape", 0)
    require(len(lengths) == len(strategy), f"shape {lengths} and strategy {strategy} differ in their number of dims")
    pairs = list(zip(lengths, strategy, strict=True))
    require(all(n % ways == 0 for n, ways in pairs), f"{strategy} does not divide shape {lengths}; use a Layout")
    return [n // ways for n, ways in pairs]


def _row_major(digits: list[int], bases: list[int] | Ints) -> int:
    return sum(digit * prod(bases[i + 1 :]) for i, digit in enumerate(digits))


def _blocks(dev_matrix: Any, tensor_map: Any, rank: Any) -> list[int]:
    """The number of the rank's block on each dim."""
    sizes, dims = read_tensor_map(dev_matrix, tensor_map)
    number = integer(rank, "rank", 0)
    require(number < prod(sizes), f"rank {number} is outside dev_matrix {sizes}")
    coordinate = {-1: 0} | {k: number // prod(sizes[len(sizes) - k :]) % sizes[-1 - k] for k in range(len(sizes))}
    return [_row_major([coordinate[k] for k in dim], [_size(sizes, k) for k in dim]) for dim in dims]


def tensor_strategy(dev_matrix: Any, tensor_map: Any) -> Ints:
    """The number of ways that each dim is split.

    >>> from layoutmath import reference
    >>> reference.tensor_strategy([2, 4], [1, -1])
    (2, 1)
    """
    sizes, dims = read_tensor_map(dev_matrix, tensor_map)
    return tuple(prod(_size(sizes, value) for value in dim) for dim in dims)


def slice_index(dev_matrix: Any, tensor_map: Any, rank: Any) -> int:
    """Which block `rank` holds.

    >>> from layoutmath import reference
    >>> reference.slice_index([2, 4], [0, 1], 6)
    5
    """
    return _row_major(_blocks(dev_matrix, tensor_map, rank), tensor_strategy(dev_matrix, tensor_map))


def rank_slices(dev_matrix: Any, tensor_map: Any, shape: Any, rank: Any) -> tuple[slice, ...]:
    """The block that `rank` holds.

    >>> from layoutmath import reference
    >>> reference.rank_slices([2], [0], [8], 1)
    (slice(4, 8, None),)
    """
    lengths = _block_shape(shape, tensor_strategy(dev_matrix, tensor_map))
    blocks = _blocks(dev_matrix, tensor_map, rank)
    return tuple(slice(block * n, (block + 1) * n) for block, n in zip(blocks, lengths, strict=True))


def rank_shape(dev_matrix: Any, tensor_map: Any, shape: Any, rank: Any) -> Ints:
    """The shape of the block that `rank` holds.

    >>> from layoutmath import reference
    >>> reference.rank_shape([2], [0], [8], 1)
    (4,)
    """
    return tuple(span.stop - span.start for span in rank_slices(dev_matrix, tensor_map, shape, rank))


def chunk_boxes(shape: Any, strategy: Any) -> NDArray[np.int64]:
    """Every block's `(start, stop)` on every dim.

    >>> from layoutmath import reference
    >>> reference.chunk_boxes([8], [2]).tolist()
    [[[0, 4]], [[4, 8]]]
    """
    ways = tuple(integers(strategy, "strategy", 1))
    lengths = _block_shape(shape, ways)
    require(prod(ways) * len(ways) <= 2**27, f"strategy {ways} makes a table of more than 2**27 pairs")
    spans = [[(block * n, (block + 1) * n) for block in range(count)] for n, count in zip(lengths, ways, strict=True)]
    return np.array(list(itertools.product(*spans)), np.int64).reshape(prod(ways), len(ways), 2)


def opt_shard_size(dev_matrix: Any, tensor_map: Any, size: Any) -> int:
    """The number of optimizer shards in a block, with -1 resolved.

    >>> from layoutmath import reference
    >>> reference.opt_shard_size([4, 2], [0, -1], -1)
    4
    """
    sizes, _ = read_tensor_map(dev_matrix, tensor_map)
    copies = prod(sizes) // prod(tensor_strategy(dev_matrix, tensor_map))
    pieces = integer(size, "size", -1)
    require(pieces <= 0 or copies % pieces == 0, f"size {pieces} does not divide the {copies} copies")
    return copies if pieces == -1 else pieces


def opt_shard_layout(dev_matrix: Any, tensor_map: Any, step: Any, size: Any, shape: Any) -> tuple[Ints, Ints, Ints]:
    """A layout with optimizer shards, as a plain layout of the reshaped tensor.

    >>> from layoutmath import reference
    >>> reference.opt_shard_layout([4, 2], [0, -1], 2, 4, (16, 4))
    ((4, 2, 1), (1, 2, -1), (2, 8, 4))
    """
    step, size = integer(step, "step", 0), integer(size, "size", -1)
    sizes, dims = read_tensor_map(dev_matrix, tensor_map)
    strategy = tensor_strategy(sizes, dims)
    block = _block_shape(shape, strategy)
    lengths = integers(shape, "shape", 0)
    if step == 0 or size == 0:
        return _expand(sizes, dims, lengths)

    nested = any(is_sequence(entry) for entry in tensor_map)
    named = [value for dim in dims for value in dim if _size(sizes, value) > 1]
    spare = [k for k in range(len(sizes)) if _size(sizes, k) > 1 and k not in named]  # they hold copies; fastest first
    require(spare, f"tensor_map {dims} leaves no copies on {sizes}")
    if len(spare) == 1 and not nested:
        require(step == prod(sizes[len(sizes) - spare[0] :]), f"step {step} is not the distance between the copies")
    size = opt_shard_size(sizes, dims, size)
    require(block and block[0] % size == 0, f"the rows of a block {block} do not divide by {size}; use a Layout")
    lengths = [strategy[0], block[0], *lengths[1:]]

    leading = spare == [len(sizes) - 1] or len(spare) == len(sizes)
    if leading and not nested and named == sorted(named, reverse=True):
        left_over = prod(sizes) // prod(strategy) // size
        values = [len(dims) - 1 - dim if ways > 1 else -1 for dim, ways in enumerate(strategy)]
        matrix = (left_over, size, *strategy) if left_over > 1 else (size, *strategy)
        return matrix, (values[0], len(dims), *values[1:]), tuple(lengths)

    taken: list[int] = []
    for k in spare:
        need, n = size // prod(_size(sizes, value) for value in taken), _size(sizes, k)
        require(need % n == 0 or n % need == 0, f"size {size} does not line up with the axes of {sizes}")
        taken.insert(0, k)
        if need < n:
            sizes[len(sizes) - 1 - k : len(sizes) - k] = [n // need, need]
            dims = [[value + (value > k) for value in dim] for dim in dims]
        if need <= n:
            break
    return _expand(sizes, [dims[0], taken, *dims[1:]], lengths)


def _expand(sizes: list[int], dims: list[list[int]], lengths: list[int]) -> tuple[Ints, Ints, Ints]:
    """Give every entry of the map a dim of its own."""
    shape: list[int] = []
    for dim, n in zip(dims, lengths, strict=True):
        outer = [_size(sizes, value) for value in dim[:-1]]
        shape += [*outer, n // prod(outer)]
    return tuple(sizes), tuple(value for dim in dims for value in dim), tuple(shape)
