"""Write and read checkpoint files with code that shares nothing with layoutmath's."""

import importlib
import json
import os
import re
import zlib
from pathlib import Path

import numpy as np
import pytest

import layoutmath as lm

SAMPLES = Path(__file__).parent / "samples"

CODES = {
    **{f"{name}{bits}": f"{name[0].upper()}{bits}" for name in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{"bool": "BOOL", "float16": "F16", "float32": "F32", "float64": "F64", "bfloat16": "BF16", "complex64": "C64"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0"},
    **{"float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ"},
}
BFLOAT16 = "bfloat16"


def known(dtype):
    """Importing ml_dtypes takes a second, which MPI ranks that use none of its types can spare."""
    if str(dtype).startswith(("bfloat", "float8", "float4")):
        importlib.import_module("ml_dtypes")
    return np.dtype(dtype)


def refused(*words):
    """A `LayoutError` of one line that has these words, in this order."""
    return pytest.raises(lm.LayoutError, match=r"\A.*" + ".*".join(re.escape(str(word)) for word in words) + r".*\Z")


def arange(*shape, dtype=np.float32, start=0):
    return (start + np.arange(np.prod(shape, dtype=int))).reshape(shape).astype(known(dtype))


def put(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data.encode() if isinstance(data, str) else data)
    return Path(path)


def with_header(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def safetensors_bytes(arrays, metadata=None):
    """Neither padded nor aligned."""
    header, data = {"__metadata__": metadata} if metadata else {}, b""
    for name, array in arrays.items():
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": CODES[array.dtype.name], "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    return with_header(header, data)


def mindspore_crc(arrays):
    return str(zlib.crc32(b"".join(name.encode() + arrays[name].tobytes() for name in sorted(arrays))))


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def ckpt_entry(name, kind, dims, content):
    tensor = b"".join(b"\x08" + varint(length) for length in dims) + field(2, kind.encode()) + field(3, content)
    return field(1, field(1, name.encode()) + field(2, tensor))


def ckpt_bytes(arrays, *, crc=False, entry_bytes=1 << 29):
    data = b""
    for name, array in arrays.items():
        if isinstance(array, str):
            data += ckpt_entry(name, "str", [0], array.encode("utf-32-le"))
            continue
        kind = array.dtype.name.capitalize().replace("Uint", "UInt").replace("Bfloat", "BFloat")
        for start in range(0, array.nbytes or 1, entry_bytes):
            data += ckpt_entry(name, kind, array.shape, array.tobytes()[start : start + entry_bytes])
    return data + (b"crc_num" + zlib.crc32(data).to_bytes(10, "big") if crc else b"")


def write(path, arrays, **options):
    return put(path, (ckpt_bytes if str(path).lower().endswith(".ckpt") else safetensors_bytes)(arrays, **options))


def write_ranks(folder, ranks, name="net-1_1.safetensors", **options):
    """`ranks` is a list, or a dict by rank, of arrays by name."""
    for rank, arrays in ranks.items() if isinstance(ranks, dict) else enumerate(ranks):
        write(Path(folder, f"rank_{rank}", name), arrays, **options)
    return Path(folder)


def write_split(folder, arrays, layouts, **options):
    """Every rank of each layout gets its shard."""
    ranks = {rank: {} for rank in range(1 + max(max(layout.mesh.ranks) for layout in layouts.values()))}
    for name, array in arrays.items():
        for rank in layouts[name].mesh.ranks:
            ranks[rank][name] = layouts[name].shard(array, rank)
    return write_ranks(folder, ranks, **options)


def header_of(path):
    data = Path(path).read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def _fields(data):
    at = 0

    def number():
        nonlocal at
        at += 1
        return data[at - 1] if data[at - 1] < 128 else data[at - 1] - 128 + (number() << 7)

    while at < len(data):
        key, value = number(), number()
        if key & 7 == 2:
            value, at = data[at : at + value], at + value
        yield key >> 3, value


def _read_ckpt(path):
    found = {}
    for _, entry in _fields(path.read_bytes()):
        (_, name), (_, tensor) = _fields(entry)
        *dims, kind, content = (value for _, value in _fields(tensor))
        found.setdefault(name.decode(), [kind.decode().lower(), dims, b""])[2] += content
    return {
        name: content.decode("utf-32-le") if kind == "str" else np.frombuffer(content, known(kind)).reshape(dims)
        for name, (kind, dims, content) in found.items()
    }


def read(folder):
    """The arrays in a folder's weight files."""
    arrays = {}
    for path in Path(folder).glob("*.ckpt"):
        arrays |= _read_ckpt(path)
    for path in Path(folder).glob("*.safetensors"):
        header, data = header_of(path)
        header.pop("__metadata__", None)
        for name, entry in header.items():
            dtype = next(dtype for dtype, code in CODES.items() if code == entry["dtype"])
            arrays[name] = np.frombuffer(data[slice(*entry["data_offsets"])], known(dtype)).reshape(entry["shape"])
    return arrays


def read_ranks(folder):
    return [read(Path(folder, f"rank_{rank}")) for rank in range(len(list(Path(folder).glob("rank_*"))))]


def lists(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


def assert_same(found, expected):
    """Names, dtypes, shapes and bits."""
    assert sorted(found) == sorted(expected)
    for name, array in expected.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        assert found[name].tobytes() == array.tobytes(), (name, found[name], array)


def item(dev_matrix, tensor_map, size=0, **more):
    """A strategy's entry."""
    entry = {"dev_matrix": dev_matrix, "tensor_map": tensor_map, "field": 0, **more}
    return {"opt_weight_shard_step": int(size != 0), "opt_weight_shard_size": size, **entry}


def tp(count, *dims, **options):
    return lm.Layout(lm.Mesh({"tp": count}), dims, **options)


def flip(path, offset):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 1
    Path(path).write_bytes(data)


def everything_in(folder="."):
    return sorted(os.path.relpath(path, folder) for path in Path(folder).rglob("*"))
