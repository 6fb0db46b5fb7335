"""Multiply FP8 weights by their scales as they are read, so that a checkpoint is no longer quantised."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.checkpoint.contents.chunks import Chunk, Ranges, Reader
from layoutmath.checkpoint.contents.dtypes import Dtype
from layoutmath.checkpoint.contents.metadata import WHOLE, Address, Checkpoint, Shape, Tensor, stored_tensor
from layoutmath.checkpoint.parsing import blame, listing
from layoutmath.checkpoint.sharding.language import documents
from layoutmath.checkpoint.sharding.rules import members
from layoutmath.checkpoint.sharding.rules.scales import block_of, is_quantised_part, scales_of
from layoutmath.checkpoint.storage.base import Bytes
from layoutmath.checkpoint.transforms import address_of, with_tensors
from layoutmath.core.kernels import boxes
from layoutmath.core.kernels.boxes import SRC
from layoutmath.core.kernels.cast import cast
from layoutmath.core.kernels.copy import copy_table
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Ints

_WINDOW = 1 << 19  # elements at a time
_BYTES_AT_WORK = 16  # for each of them: as FP8, as float32 and in the result
_END = 1 << 62
_EXPONENT = "float8_e8m0fnu"  # a scale that is a power of two. Some files call it uint8.


def dequantised(checkpoint: Checkpoint, target: Dtype) -> Checkpoint:
    """Each FP8 weight times its scales, in float32, rounded once to `target`. The configuration says so too."""
    config, tensors = documents.config_of(checkpoint._origin), dict(checkpoint.tensors)
    with blame(checkpoint.path):
        block = members.block_size(documents.quantization_of(config) or {})
        weights = [tensor for tensor in tensors.values() if _is_fp8(tensor)]
        if not weights:
            raise LayoutError("--dequantize is for FP8 weights, and it has none")
        for weight in weights:
            with blame(f"tensor {weight.name!r}"):
                chunk = _Dequantised(weight, tensors.pop(_only_scales(weight.name, tensors)), block, target)
            tensors[weight.name] = stored_tensor(weight.name, target, weight.shape, WHOLE, {0: (chunk, 0)})
        unused = {name for name in tensors if name.endswith(members.ACTIVATION_SCALES)}
        if others := [name for name in tensors if name not in unused and is_quantised_part(name)]:
            raise LayoutError(f"--dequantize undoes only FP8 with scales, and {listing(others, 3)} is of another kind")
    if unused:
        warnings.warn(f"the scales of activations are left out: {listing(sorted(unused))}", stacklevel=4)
    result = with_tensors(checkpoint, [tensor for name, tensor in tensors.items() if name not in unused])
    return replace(result, _origin=replace(checkpoint._origin, config=_unquantised(config)))


def _is_fp8(tensor: Tensor) -> bool:
    return tensor.dtype.startswith("float8") and tensor.dtype != _EXPONENT


def _only_scales(weight: str, tensors: Mapping[str, Tensor]) -> str:
    found = scales_of(weight, tensors)
    if len(found) != 1:
        raise LayoutError(f"it needs one tensor of scales, but has {listing(found) or 'none'}")
    return found[0]


def _unquantised(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _unquantised(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in config.items()
        if key != "quantization_config"
    }


class _Dequantised(Chunk):
    """A matrix, or a stack of them, that is made a few whole rows at a time."""

    def __init__(self, weight: Tensor, scales: Tensor, block: Shape | None, target: Dtype) -> None:
        self.block = block_of(weight.shape, scales.shape, block)
        if "float" not in scales.dtype and scales.dtype != "uint8":
            raise LayoutError(f"its scales are {scales.dtype}, and not floats")
        self.name, (self.rows, self.columns) = weight.name, weight.shape[-2:]
        self.weight, self.scales = address_of(weight), address_of(scales)
        self.weight_dtype, self.target = weight._kind.dtype.to_numpy(), target.to_numpy()
        self.scales_dtype = np.dtype(_EXPONENT) if scales.dtype == "uint8" else scales._kind.dtype.to_numpy()
        self.ranks = {*self.weight[0].ranks, *self.scales[0].ranks}

    def __str__(self) -> str:
        return str(self.weight[0])

    def read_ranges(self, ranges: Ranges, out: Bytes, reader: Reader) -> None:
        self.read(ranges.as_boxes(), out, reader)

    def read(self, table: Ints, out: Bytes, reader: Reader) -> None:
        row_bytes = self.columns * self.target.itemsize
        window = max(min(_WINDOW, reader.memory // _BYTES_AT_WORK) // self.columns, 1)
        while len(table):
            first = int(table[:, SRC].min()) // row_bytes
            start, stop = first * row_bytes, (first + window) * row_bytes
            inside, table = boxes.clip(table, SRC, start, stop)[0], boxes.clip(table, SRC, stop, _END)[0]
            last = (int(boxes.spans(inside, SRC)[1].max()) - 1) // row_bytes
            values = self._rows(first, last + 1, reader)
            if not reader.dry:
                inside[:, SRC] -= start
                copy_table(out, values.reshape(-1).view(np.uint8), inside, threads=1)

    def _rows(self, first: int, stop: int, reader: Reader) -> NDArray[Any]:
        height, width = self.block
        matrix, row = np.divmod(np.arange(first, stop), self.rows)
        blocks_down, blocks_across = -(-self.rows // height), -(-self.columns // width)
        scale_rows = matrix * blocks_down + row // height
        stored = _read_rows(self.weight, self.weight_dtype, self.columns, first, stop, reader)
        scales = _read_rows(self.scales, self.scales_dtype, blocks_across, scale_rows[0], scale_rows[-1] + 1, reader)
        if reader.dry:
            return stored
        values, result = np.empty(stored.shape, np.float32), np.empty(stored.shape, self.target)
        cast(values, stored)
        scales = scales.astype(np.float32)[scale_rows - scale_rows[0]]
        whole = self.columns // width
        blocks = values[:, : whole * width].reshape(len(values), whole, width)
        blocks *= scales[:, :whole, None]
        values[:, whole * width :] *= scales[:, -1:]
        if cast(result, values):
            raise LayoutError(f"values of {self.name!r} are too large for {self.target}; choose another --dtype")
        return result


def _read_rows(at: Address, dtype: np.dtype[Any], width: int, first: int, stop: int, reader: Reader) -> NDArray[Any]:
    (chunk, offset), rows = at, np.empty((stop - first, width), dtype)
    wanted = Ranges.one(offset + first * width * dtype.itemsize, rows.nbytes)
    chunk.read(wanted.as_boxes(), rows.reshape(-1).view(np.uint8), reader)
    return rows
