"""Sum partial values of which some elements have more than others, as ghost cells and overlapping boxes give."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.kernels.reduce import reduce_arrays

Array = NDArray[Any]


def add_boxes(out: Array, terms: Iterable[tuple[Array, NDArray[np.int64]]]) -> Array:
    """Fill `out` with the sum of some arrays' boxes, in the order given, and with zeros elsewhere.

    Each array comes with a table of boxes, as `transfers.pxd` describes. As in every reduction, 16-bit floats are added
    in float32 and rounded once.
    """
    reduce_arrays([np.zeros(0, out.dtype)])  # refuses the dtypes that cannot be summed
    is_half = out.dtype.name in ("float16", "bfloat16")
    total = np.zeros(out.size, np.float32 if is_half else out.dtype)
    with np.errstate(all="ignore"):
        for array, boxes in terms:
            source = array.ravel()
            for box in boxes:
                counts, src_strides, dst_strides = box[2:].reshape(3, -1)
                moving = counts > 1  # NumPy allows fewer dims than a box may have loops
                target = _strided(total, box[1], counts[moving], dst_strides[moving])
                target += _strided(source, box[0], counts[moving], src_strides[moving]).astype(total.dtype, copy=False)
        out[...] = total.reshape(out.shape)
    return out


def _strided(flat: Array, offset: int, counts: NDArray[np.int64], strides: NDArray[np.int64]) -> Array:
    byte_strides = tuple(strides * flat.itemsize)
    return np.ndarray(tuple(counts), flat.dtype, flat.view(np.uint8), offset * flat.itemsize, byte_strides)
