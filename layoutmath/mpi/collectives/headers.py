"""Headers tell a receiver what is coming: short JSON texts of structures, shapes and dtypes. Nothing is pickled."""

import json
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.arrays import as_dtype
from layoutmath.core.libraries import find_device
from layoutmath.core.libraries.base import Device
from layoutmath.distributed.calls import Call
from layoutmath.mpi.collectives import algorithms
from layoutmath.mpi.engine import trees
from layoutmath.mpi.engine.arguments import as_operands, devices_of, signature
from layoutmath.mpi.engine.exchange import Engine, Exchange
from layoutmath.mpi.engine.plain_values import PLAIN_VALUES
from layoutmath.mpi.engine.steps import Region, Spec, Step, Vector

# A record is a header's length, the length of the longest header that its sender has, and as much as fits of it.
_LENGTHS = struct.Struct("<qq")
_USUAL_RECORD = 128  # bytes
_BYTE = np.dtype(np.uint8)
_encoded: dict[Any, bytes] = {}


class Header(NamedTuple):
    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype[Any], ...]
    labels: tuple[tuple[str, str] | None, ...]  # of each leaf's device on the sender

    def specs(self, name: str) -> list[Spec]:
        entries = zip(trees.names(self.structure, name), self.shapes, self.dtypes, strict=True)
        return [Spec(entry, shape, dtype) for entry, shape, dtype in entries]

    def outputs(self, out: Any, name: str, own: Sequence[Device | None] = ()) -> list[Any]:
        """The leaves of `out`. Without it, a device like the sender's for each, and if possible one of `own`."""
        if out is not None:
            return trees.match(self.structure, out, name)
        if not any(self.labels):
            return list(self.labels)
        devices = {label: _find_device(label, own) for label in set(self.labels)}
        return [devices[label] for label in self.labels]

    def assemble(self, leaves: list[Any]) -> Any:
        return trees.unflatten(self.structure, leaves)


def _find_device(label: tuple[str, str] | None, own: Sequence[Device | None]) -> Device | None:
    if label is None:
        return None
    if label[0] == PLAIN_VALUES.name:
        return PLAIN_VALUES.find_device(label[1])
    return next((device for device in own if device is not None and device.label == label), None) or find_device(label)


class Outgoing(NamedTuple):
    header: bytes
    operands: list[Any]
    devices: list[Device | None]


def read(x: Any, name: str) -> Outgoing:
    structure, leaves = trees.flatten(x, name)
    operands, devices = as_operands(structure, leaves, name), devices_of(leaves)
    key = (structure, signature(operands), *devices)
    header = _encoded.get(key)
    if header is None:
        entries = [
            [operand.shape, _encode_dtype(operand.dtype), None if device is None else device.label]
            for operand, device in zip(operands, devices, strict=True)
        ]
        if len(_encoded) >= 1024:
            _encoded.clear()
        header = _encoded[key] = json.dumps([trees.to_json(structure), entries], separators=(",", ":")).encode()
    return Outgoing(header, operands, devices)


@lru_cache(maxsize=1024)
def decode(header: bytes) -> Header:
    structure, entries = json.loads(header)
    return Header(
        trees.from_json(structure),
        tuple(tuple(shape) for shape, _, _ in entries),
        tuple(_decode_dtype(dtype) for _, dtype, _ in entries),
        tuple(None if label is None else tuple(label) for _, _, label in entries),
    )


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


def all_gather(engine: Engine, call: Call, header: bytes) -> tuple[bytes, ...]:
    """Every rank's header."""
    return _share(engine, call, _all_gather_steps, None, [header], engine.size)


def all_to_all(engine: Engine, call: Call, headers: Sequence[bytes]) -> tuple[bytes, ...]:
    """The header that each rank has for this one."""
    return _share(engine, call, _all_to_all_steps, None, headers, engine.size)


def broadcast(engine: Engine, call: Call, header: bytes, root: int) -> bytes:
    """The root's header."""
    return _share(engine, call, _broadcast_steps, root, [header], 1)[0]


def _share(
    engine: Engine, call: Call, steps: Callable[..., Iterable[Step]], root: Any, headers: Sequence[bytes], count: int
) -> tuple[bytes, ...]:
    """Send short records. If any header did not fit, which all ranks then know, do it again with longer ones."""
    width = _USUAL_RECORD
    while True:
        key = (call, steps, root, width)
        exchange = engine.cache.get(key)
        if exchange is None:
            specs = [Spec("a header", (len(headers) * width,), _BYTE)], [Spec("a header", (count * width,), _BYTE)]
            # A digest of its own, or a rank that is out of step could take headers for data.
            sharing = Call(call.name, (*call.fields, ("the bytes in a header", width)))
            exchange = engine.remember(key, Exchange(engine, sharing, *specs, steps(engine, width, root)))
        (table,) = exchange.run([_pack(tuple(headers), width)], [None])
        received, needed = _unpack(table.tobytes(), width)
        if needed <= width:
            return received
        width = 1 << needed.bit_length()


@lru_cache(maxsize=64)
def _pack(headers: tuple[bytes, ...], width: int) -> NDArray[np.uint8]:
    longest = max(map(len, headers))
    records = [(_LENGTHS.pack(len(header), longest) + header).ljust(width)[:width] for header in headers]
    return np.frombuffer(b"".join(records), _BYTE)


@lru_cache(maxsize=64)
def _unpack(table: bytes, width: int) -> tuple[tuple[bytes, ...], int]:
    """The headers, and the width of record that they all fit."""
    records = [(start + _LENGTHS.size, *_LENGTHS.unpack_from(table, start)) for start in range(0, len(table), width)]
    headers = tuple(table[start : start + length] for start, length, _ in records)
    return headers, _LENGTHS.size + max(longest for _, _, longest in records)


def _record(buffer: int, index: int, width: int) -> list[Region]:
    return [Region(buffer, index * width, width, 1)]


def _all_gather_steps(engine: Engine, width: int, root: None) -> Iterable[Step]:
    blocks = [_record(1, rank, width) for rank in range(engine.size)]
    return algorithms.all_gather(engine.routes, engine.rank, _record(0, 0, width), blocks)


def _all_to_all_steps(engine: Engine, width: int, root: None) -> Iterable[Step]:
    return algorithms.all_to_all(engine.routes, engine.rank, width)


def _broadcast_steps(engine: Engine, width: int, root: int) -> Iterable[Step]:
    rank, sent, received = engine.rank, _record(0, 0, width), _record(1, 0, width)
    yield from algorithms.broadcast(engine.routes, rank, root, Vector(sent if rank == root else received))
    if rank == root:
        yield algorithms.direct(rank, {rank: sent}, {rank: received})
