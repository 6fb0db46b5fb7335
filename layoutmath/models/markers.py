"""Learn a layout from what someone else's sharding code does to a tensor whose elements are their own numbers."""

from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from itertools import permutations
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from layoutmath.core.arrays import as_array, as_dtype
from layoutmath.core.checks import as_int, as_ints
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError
from layoutmath.models.cut_search import EFFORTS, Indices, Seen, guess_cuts, search_dims, with_unit_axis

Shape: TypeAlias = tuple[int, ...]
Shards: TypeAlias = dict[int, Indices]

_AXES = "abc"  # of a mesh that is not given


def markers(shape: Sequence[int], dtype: DTypeLike = np.int64) -> NDArray[Any]:
    """A tensor that counts from 1 in C order, for your sharding code to cut. Zeros that the code adds are padding.

    A dtype that cannot count that far exactly is refused.

    >>> from layoutmath.models import markers
    >>> markers((2, 3))
    array([[1, 2, 3],
           [4, 5, 6]])
    """
    shape, dtype = as_ints(shape, "shape"), as_dtype(dtype, "dtype")
    _check_counts(dtype, prod(shape), "dtype")
    return np.arange(1, prod(shape) + 1).reshape(shape).astype(dtype, copy=False)


def layout_from_markers(shards: Mapping[int, Any], shape: Sequence[int], *, mesh: Mesh | None = None) -> Layout:
    """The layout whose shards of `markers(shape)` are exactly `{rank: shard}`, or a refusal that says why not.

    It is made of the plainest cuts that fit. If none do, and every shard is one box, it is a table of boxes. One shape
    cannot show what the code does with another: an even split says nothing of its rule for uneven ones.

    mesh: the mesh, if you know it. By default it has as few axes as will do, up to three, named "a", "b" and "c".

    >>> import numpy as np
    >>> from layoutmath.models import layout_from_markers, markers
    >>> layout_from_markers(dict(enumerate(np.array_split(markers((10, 3)), 4))), (10, 3))
    Layout(Mesh({'a': 4}), (Cut('a', uneven='balanced'),))
    """
    shape = as_ints(shape, "shape")
    if not prod(shape):
        raise LayoutError(f"shape is {shape}, which has no elements to mark; use a shape that has some")
    found = _read_shards(shards, shape)
    if mesh is not None:
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a Mesh, not {type(mesh).__name__} {mesh!r:.80}")
        if mesh.size != len(found) or not all(rank in mesh for rank in found):
            raise LayoutError(f"mesh is {mesh!r:.120}, but shards has ranks {list(found)!r:.80}; they must be the same")
    is_flat = len(shape) != 1 and all(shard.ndim == 1 for shard in found.values())
    seen = {} if is_flat else {rank: _read_block(shard, shape, rank) for rank, shard in found.items()}

    whole = markers(shape)
    for effort in EFFORTS:
        for each in _meshes(found) if mesh is None else [mesh]:
            layouts = _flat_layouts(each, shape, found, effort) if is_flat else search_dims(each, shape, seen, effort)
            for layout in layouts:
                if _makes(layout, whole, found):
                    return layout
    if not is_flat and (table := _table_of_boxes(shape, seen)):
        return table
    kind = "flat" if is_flat else "blocks of the tensor, but not all boxes"
    where = "a mesh of up to three axes (pass mesh= if it has more)" if mesh is None else "this mesh"
    starts = "".join(f"; rank {rank} starts {shard.flat[:8].tolist()}" for rank, shard in list(found.items())[:2])
    raise LayoutError(f"the shards are {kind}, and no cuts were found on {where} that make them{starts}")


def _check_counts(dtype: np.dtype[Any], count: int, name: str) -> None:
    if dtype.kind not in "iu" and "float" not in dtype.name:
        raise TypeError(f"{name} must be of integers or floats, not {dtype}")
    if dtype.kind in "iu":
        most = int(np.iinfo(dtype).max)
    else:  # importing ml_dtypes takes up to a second, which whoever has one of its types has paid already
        library = np if issubclass(dtype.type, np.floating) else import_module("ml_dtypes")
        most = 2 ** (library.finfo(dtype).nmant + 1)
    if count > most:
        raise LayoutError(f"{name} is {dtype}, which counts exactly to {most}, not {count}; use int64 or float64")


def _place(marker: int, shape: Shape) -> Shape:
    return tuple(map(int, np.unravel_index(marker - 1, shape)))


def _read_shards(shards: Mapping[int, Any], shape: Shape) -> Shards:
    """The shards as int64, by ascending rank, once it is sure that they hold markers, and all of them."""
    if not isinstance(shards, Mapping):
        raise TypeError(f"shards must be a dict of arrays by rank, not {type(shards).__name__} {shards!r:.80}")
    count = prod(shape)
    last_place = np.full(count + 1, -1)  # of each marker, its place in the last shard that has it
    found = {}
    for rank in sorted(as_int(rank, "a rank in shards") for rank in shards):
        array = as_array(shards[rank], f"shards[{rank}]")
        _check_counts(array.dtype, count, f"the dtype of shards[{rank}]")
        values = array if array.dtype.kind in "iu" else array.astype(np.float64)
        if (wrong := values[~((values >= 0) & (values <= count) & (values == values.round()))]).size:
            raise LayoutError(
                f"rank {rank} holds {wrong[0]}, which is not one of the markers 1 to {count}, nor 0 for padding;"
                " the code must only move the values of markers(shape)"
            )
        found[rank] = values.astype(np.int64)
        real = found[rank][found[rank] > 0]
        last_place[real] = places = np.arange(len(real))
        if (twice := real[last_place[real] != places]).size:
            raise LayoutError(f"rank {rank} holds element {_place(twice[0], shape)} twice, but a shard has each once")
    if (lost := np.flatnonzero(last_place[1:] < 0) + 1).size:
        raise LayoutError(
            f"no rank holds element {_place(lost[0], shape)}, nor {lost.size - 1} others;"
            " the code drops them, or shards lacks a rank"
        )
    return found


def _as_block(shard: Indices, shape: Shape) -> list[Seen] | None:
    """What the shard holds of each dim, if it is every combination of those indices, with padding only after them."""
    if not shard.any():
        return [Seen(n, None if n else np.arange(0)) for n in shard.shape]
    indices = []
    for dim in range(len(shape)):
        line = shard[tuple(slice(None) if at == dim else 0 for at in range(len(shape)))]
        indices.append(np.unravel_index(line[line > 0] - 1, shape)[dim])
    expected = np.zeros_like(shard)
    strides = [prod(shape[dim + 1 :]) for dim in range(len(shape))]
    corner = tuple(slice(len(line)) for line in indices)
    expected[corner] = 1 + sum(line * stride for line, stride in zip(np.ix_(*indices), strides, strict=True))
    return list(map(Seen, shard.shape, indices)) if np.array_equal(shard, expected) else None


def _read_block(shard: Indices, shape: Shape, rank: int) -> list[Seen]:
    if shard.ndim != len(shape):
        raise LayoutError(
            f"rank {rank}'s shard has shape {shard.shape}, but shards must all have the {len(shape)} dims of the"
            " tensor, or all be flat; reshape them back"
        )
    if (block := _as_block(shard, shape)) is not None:
        return block
    for order in permutations(range(len(shape))) if len(shape) <= 5 else ():
        if _as_block(shard.transpose(order), shape):
            raise LayoutError(
                f"rank {rank}'s shard is transposed, and a layout keeps the order of dims; pass each"
                f" shard.transpose{order}, and transpose with plan(..., axes=)"
            )
    fault = "has padding before or between its elements" if not shard.all() else "mixes the dims of the tensor"
    raise LayoutError(
        f"rank {rank}'s shard {fault}, or is ragged: it is not the same indices of each dim in every combination,"
        f" followed by zeros. It starts {shard.ravel()[:8].tolist()}"
    )


def _meshes(shards: Shards) -> Iterator[Mesh]:
    """Meshes of few axes first, over the ranks in their own order and then in the order of what they hold."""

    def first_marker(rank: int) -> float:
        return float(shards[rank].flat[0]) if shards[rank].any() else np.inf

    for ranks in dict.fromkeys([tuple(shards), tuple(sorted(shards, key=first_marker))]):
        for count in range(1, len(_AXES) + 1):
            for sizes in _factorings(len(ranks), count):
                yield Mesh(dict(zip(_AXES, sizes, strict=False)), ranks=ranks)


def _factorings(n: int, count: int) -> list[Shape]:
    if count == 1:
        return [(n,)]
    return [(size, *rest) for size in range(2, n) if n % size == 0 for rest in _factorings(n // size, count - 1)]


def _flat_layouts(mesh: Mesh, shape: Shape, shards: Shards, effort: int) -> Iterator[Layout]:
    """For each choice of the axes of the flat cut, join the shards along them into blocks, and look for their cuts."""
    names = [name for name, size in mesh.axes.items() if size > 1]
    for axes in [*(axes for count in range(len(names), 0, -1) for axes in permutations(names, count)), ()]:
        wider, axes = (mesh, axes) if axes else with_unit_axis(mesh)
        seen: dict[int, list[Seen]] = {}
        largest: tuple[Indices, Sequence[int]] = (np.arange(0), ())
        for rank in wider.ranks:
            if rank not in seen:
                group: Sequence[int] = wider.along(axes, rank).ranks
                # Copies are told by their ends, and joined once.
                distinct = {(*shards[member][:1], *shards[member][-1:]): shards[member] for member in group}
                joined = np.concatenate(list(distinct.values()))
                joined = joined[joined > 0]
                if (block := _unflatten(joined, shape)) is None:
                    joined = np.flatnonzero(np.bincount(joined))  # sections and cyclic cuts do not join in order
                    block = _unflatten(joined, shape)
                if block is None:
                    break
                seen.update(dict.fromkeys(group, block))
                largest = max(largest, (joined, group), key=lambda entry: len(entry[0]))
        else:
            joined, group = largest
            owned = [(turn, shards[rank][shards[rank] > 0]) for turn, rank in enumerate(group)]
            for layout in search_dims(wider, shape, seen, effort, without=axes):
                for cut in guess_cuts(axes, len(group), joined, owned, len(shards[group[0]]), effort):
                    yield Layout(layout.mesh, layout.dims, flat=cut)


def _unflatten(joined: Indices, shape: Shape) -> list[Seen] | None:
    if not joined.size:
        return [Seen(None, None)] * len(shape)
    lengths = [np.count_nonzero(np.bincount(index)) for index in np.unravel_index(joined - 1, shape)] if shape else []
    return _as_block(joined.reshape(lengths), shape) if prod(lengths) == joined.size else None


def _makes(layout: Layout, whole: Indices, shards: Shards) -> bool:
    try:
        return all(np.array_equal(layout.shard(whole, rank), shard) for rank, shard in shards.items())
    except LayoutError:  # a guess that does not fit the shape
        return False


def _table_of_boxes(shape: Shape, seen: Mapping[int, list[Seen]]) -> Layout | None:
    boxes: dict[int, list[tuple[int, int]]] = {}
    for rank, block in seen.items():
        is_empty = any(length == 0 for length, _ in block)
        boxes[rank] = []
        for n, (length, indices) in zip(shape, block, strict=True):
            start = int(indices[0]) if indices is not None and indices.size else 0
            stop = start + (length or 0)
            if stop > n or not (is_empty or (indices is not None and np.array_equal(indices, np.arange(start, stop)))):
                return None
            boxes[rank].append((start, stop))
    return Layout.from_boxes(shape, boxes)
