"""The *form* of an argument is all that its header says but the lengths: its tree, and each leaf's dtype and device."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from layoutmath.core.arrays import as_dtype
from layoutmath.core.libraries import find_device
from layoutmath.core.libraries.base import Device
from layoutmath.mpi.engine import trees
from layoutmath.mpi.engine.plain_values import PLAIN_VALUES

Label = tuple[str, str] | None  # of a leaf's device on the sender


class Form(NamedTuple):
    structure: Any
    ndims: tuple[int, ...]
    dtypes: tuple[np.dtype[Any], ...]
    labels: tuple[Label, ...]


def encode(structure: Any, operands: Sequence[Any], devices: Sequence[Device | None]) -> bytes:
    entries = [
        [len(operand.shape), _encode_dtype(operand.dtype), None if device is None else device.label]
        for operand, device in zip(operands, devices, strict=True)
    ]
    return json.dumps([trees.to_json(structure), entries], separators=(",", ":")).encode()


@lru_cache(maxsize=1024)
def decode(text: bytes) -> Form:
    structure, entries = json.loads(text)
    return Form(
        trees.from_json(structure),
        tuple(ndim for ndim, _, _ in entries),
        tuple(_decode_dtype(dtype) for _, dtype, _ in entries),
        tuple(None if label is None else tuple(label) for _, _, label in entries),
    )


def find_devices(labels: Sequence[Label], own: Sequence[Device | None]) -> list[Device | None]:
    """A device like the sender's for each leaf, and if possible one of `own`."""
    devices = {label: _find_device(label, own) for label in set(labels)}
    return [devices[label] for label in labels]


def _find_device(label: Label, own: Sequence[Device | None]) -> Device | None:
    if label is None:
        return None
    if label[0] == PLAIN_VALUES.name:
        return PLAIN_VALUES.find_device(label[1])
    return next((device for device in own if device is not None and device.label == label), None) or find_device(label)


def _encode_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype.fields is not None:
        fields: list[Any] = [(name, *dtype.fields[name]) for name in dtype.names or ()]
        return {
            "names": [field[0] for field in fields],
            "formats": [_encode_dtype(field[1]) for field in fields],
            "offsets": [field[2] for field in fields],
            "titles": [field[3] if len(field) > 3 else None for field in fields],
            "itemsize": dtype.itemsize,
        }
    if dtype.subdtype is not None:
        return [_encode_dtype(dtype.subdtype[0]), dtype.subdtype[1]]
    if dtype.type.__module__ == "numpy":
        return dtype.str
    return f"{dtype.byteorder} {dtype.name}"  # ml_dtypes' types all have a `str` like '<V2'


def _decode_dtype(code: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any]
    if isinstance(code, dict):
        fields: Any = {**code, "formats": [_decode_dtype(field) for field in code["formats"]]}
        dtype = np.dtype(fields)
    elif isinstance(code, list):
        dtype = np.dtype((_decode_dtype(code[0]), tuple(code[1])))
    elif " " in code:
        order, name = code.split()
        dtype = as_dtype(name, "the sender's dtype")
        dtype = dtype if order in "=|" else dtype.newbyteorder(order)
    else:
        dtype = np.dtype(code)
    return dtype
