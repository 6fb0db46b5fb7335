"""Give a checkpoint's floating tensors another dtype. The cast runs as their bytes are read."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.checkpoint.contents import dtypes
from layoutmath.checkpoint.contents.chunks import Chunk, Ranges, Reader
from layoutmath.checkpoint.contents.dtypes import Dtype
from layoutmath.checkpoint.contents.metadata import Checkpoint, ShardTable, Tensor, TensorKind
from layoutmath.checkpoint.planner import Rows
from layoutmath.checkpoint.storage.base import Bytes
from layoutmath.checkpoint.training.state import STEP
from layoutmath.core.kernels import boxes
from layoutmath.core.kernels.boxes import DST, SRC
from layoutmath.core.kernels.cast import BFLOAT16_BITS, TARGETS, cast
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Batches, distinct, starts_of

_WINDOW = 2 << 20  # bytes of the source at a time, which are still in the cache when they are cast
_PACKED_NAMES = ("qweight", "weight_packed")
_SCALE = re.compile(r"scales|\w*(_scales?|_scale_inv|_scale_2|_scale_ub|zero_point|zeros|absmax|quant_map)|SCB")


class Cast(Chunk):
    """Another chunk from its byte `first` on, taken as one array of `source`, and cast to `target`."""

    def __init__(self, chunk: Chunk, first: int, source: Dtype, target: Dtype) -> None:
        self.chunk, self.first, self.ranks = chunk, first, chunk.ranks
        self.source, self.target = source, target
        self.shards: list[tuple[int, str]] = []  # where each starts here, and its tensor

    def __str__(self) -> str:
        return str(self.chunk)

    @property
    def transposed(self) -> bool:
        return self.chunk.transposed

    def origin(self, position: int) -> str:
        return self.chunk.origin(self.first + position * 8 // self.target.bits * self.source.bits // 8)

    def read_ranges(self, ranges: Ranges, out: Bytes, reader: Reader) -> None:
        source_size, size = self.source.bits // 8, self.target.bits // 8
        starts, counts = ranges.starts // size, ranges.sizes // size
        packed = starts_of(counts)  # the elements of all the ranges, back to back
        table = Ranges(starts, counts, packed[:-1]).as_boxes()
        with reader.scratch() as scratch:
            window = min(len(scratch), _WINDOW) // source_size
            for low in range(0, packed[-1], window):
                parts, rows = boxes.clip(table, DST, low, low + window)
                firsts, lengths, places = parts[:, SRC], boxes.run_lengths(parts), parts[:, DST] - low
                wanted = Ranges(self.first + firsts * source_size, lengths * source_size, places * source_size)
                self.chunk.read(wanted.as_boxes(), scratch, reader)
                if reader.dry:
                    continue
                source_dtype, dtype = _for_kernel(self.source), _for_kernel(self.target)
                targets = ranges.places[rows] + (firsts - starts[rows]) * size
                for first, length, place, target in np.column_stack([firsts, lengths, places, targets]).tolist():
                    before = scratch[place * source_size : (place + length) * source_size].view(source_dtype)
                    after = out[target : target + length * size].view(dtype)
                    if cast(after, before):
                        reader.overflowed |= self._overflowed(first, before, after)

    def _overflowed(self, first: int, before: NDArray[Any], after: NDArray[Any]) -> set[str]:
        """The tensors with a value that became infinite. `before` and `after` are the elements from `first` on."""
        source, target = self.source.to_numpy(), self.target.to_numpy()
        overflows = np.isinf(after.view(target)) & np.isfinite(before.view(source))
        positions = (first + np.flatnonzero(overflows)) * target.itemsize
        starts, names = zip(*sorted(self.shards), strict=True)
        return {names[shard - 1] for shard in distinct(np.searchsorted(starts, positions, "right"))}


def _for_kernel(dtype: Dtype) -> np.dtype[Any]:
    return BFLOAT16_BITS if dtype.name == "bfloat16" else dtype.to_numpy()


def dtype_named(name: object) -> Dtype:
    """The target of a cast, from the caller's argument."""
    if not isinstance(name, str):
        raise TypeError(f"dtype must be a name such as 'bfloat16', not {type(name).__name__} {name!r:.40}")
    if name not in TARGETS:
        raise LayoutError(f"dtype is {name!r:.40}, but must be one of {', '.join(TARGETS)}")
    return dtypes.BY_NAME[name]


def cast_tensors(tensors: Sequence[Tensor], target: Dtype) -> list[Tensor]:
    """Each with the dtype `target`, in the layout that it has. Tensors that were stored alike still are."""
    result = list(tensors)
    casts: dict[tuple[Chunk, int, Dtype], Cast] = {}
    for members in Batches(tensor._kind for tensor in tensors).members():
        own = [tensors[number] for number in members]
        source = own[0]._kind.dtype
        if source is target:
            continue
        kind = TensorKind(target, own[0].shape, own[0]._kind.shard_sets)
        count = max((row + 1 for shard_set in kind.shard_sets for row in shard_set.rows.values()), default=0)
        stored, first_rows = Rows.of(own)
        table = stored.take((first_rows[:, None] + np.arange(count)).ravel())
        elements, firsts = np.divmod(table.offsets, source.bits // 8)
        views = Batches(zip(table.chunk_of.tolist(), firsts.tolist(), strict=True))
        keys = [(table.chunks[chunk], first, source) for chunk, first in views.keys]
        chunks = [casts.get(key) or casts.setdefault(key, Cast(*key, target)) for key in keys]
        table = ShardTable(chunks, views.batch_of, elements * (target.bits // 8))
        for chunk, rows in zip(chunks, views.members(), strict=True):
            chunk.shards += [(int(table.offsets[row]), own[row // count].name) for row in rows]
        for place, (number, tensor) in enumerate(zip(members, own, strict=True)):
            result[number] = Tensor(tensor.name, kind, table, place * count, tensor._stored_name)
    return result


def cast_named(tensors: Mapping[str, Tensor], target: Dtype, is_cast: Callable[[Tensor], bool]) -> dict[str, Tensor]:
    """The same table, with the chosen tensors cast."""
    chosen = {name: tensor for name, tensor in tensors.items() if is_cast(tensor)}
    return {**tensors, **dict(zip(chosen, cast_tensors(list(chosen.values()), target), strict=True))}


def cast_checkpoint(checkpoint: Checkpoint, target: Dtype, is_cast: Callable[[str], bool]) -> Checkpoint:
    """Only plain floats are cast, and of those only the names that `is_cast` accepts."""
    plain = plain_floats(checkpoint.tensors)
    tensors = cast_named(checkpoint.tensors, target, lambda tensor: is_cast(tensor.name) and tensor.name in plain)
    return replace(checkpoint, tensors=tensors)


def plain_floats(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """All but integers, quantised weights, their scales and counts of steps."""
    quantised = {name.rpartition(".")[0] for name, tensor in tensors.items() if is_quantised(tensor)}

    def is_plain(name: str, tensor: Tensor) -> bool:
        module, _, last = name.rpartition(".")
        is_scale = module in quantised if last == "scale" else bool(quantised) and _SCALE.fullmatch(last) is not None
        is_count = last == STEP and not tensor.shape
        return tensor.dtype in TARGETS and not is_scale and not is_count

    return {name: tensor for name, tensor in tensors.items() if is_plain(name, tensor)}


def is_quantised(tensor: Tensor) -> bool:
    dtype = tensor._kind.dtype
    is_narrow = dtype.bits <= 8 and dtype.name != "bool" and len(tensor.shape) > 1
    return is_narrow or tensor.name.endswith(_PACKED_NAMES)
