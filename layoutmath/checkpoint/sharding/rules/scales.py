"""Find the scales of a quantised matrix, and the block of it that each is for."""

import re
from collections.abc import Container

import numpy as np

from layoutmath.checkpoint.contents.metadata import Placement, Shape
from layoutmath.errors import LayoutError

_QUANTISED_PART = re.compile(
    r"(_scale_inv|[._]scales|weight_scale(_2)?|zero_point|\.(qweight|qzeros|g_idx|weight_packed|SCB|absmax))$"
)


def is_quantised_part(name: str) -> bool:
    return _QUANTISED_PART.search(name) is not None


def scales_of(weight: str, names: Container[str]) -> list[str]:
    spellings = weight + "_scale_inv", weight + "_scale", weight.removesuffix(".weight") + ".scale"
    return [name for name in spellings if name in names]


def block_of(weight: Shape, scales: Shape, stated: Shape | None) -> Shape:
    """The rows and columns that share a scale. Any dims before those stack experts."""
    if len(weight) >= 2 and min(weight) > 0 and min(scales, default=1) > 0:
        stack, matrix = weight[:-2], weight[-2:]
        if scales in (stack, (*stack, 1), (*stack, 1, 1)):
            return matrix
        if len(scales) == len(weight) and scales[:-2] == stack:
            # Only the configuration can tell where the blocks of a length that they do not divide end.
            block = stated or tuple(max(length // count, 1) for length, count in zip(matrix, scales[-2:], strict=True))
            counts = tuple(-(-length // size) for length, size in zip(matrix, block, strict=True))
            if counts == scales[-2:] and (stated or not np.mod(matrix, block).any()):
                return block
    blocks = f"blocks of {stated}" if stated else "equal blocks; give its config.json with --model"
    raise LayoutError(f"its shape is {weight}, and scales of the shape {scales} are not those of {blocks}")


def cut_alike(shape: Shape, block: Shape, weight: Placement, scales: Placement) -> bool:
    """Whether each rank has whole blocks of a weight, and their scales in the same order. A lone block may be cut."""
    if weight.layout.mesh != scales.layout.mesh or weight.axes != scales.axes or weight.layout.flat:
        return False
    grain = weight.transposed((*[1] * (len(shape) - 2), *block))
    shape = weight.transposed(shape)
    counts = tuple(-(-length // size) for length, size in zip(shape, grain, strict=True))
    for rank in weight.layout.mesh.ranks:
        dims = zip(shape, grain, weight.layout.runs(shape, rank), scales.layout.runs(counts, rank), strict=True)
        for length, size, runs, scale_runs in dims:
            if size < length and runs != [(start * size, min(stop * size, length)) for start, stop in scale_runs]:
                return False
    return True
