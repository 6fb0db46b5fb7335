"""torch.save files made with the standard library alone, and a source in memory."""

import io
import pickle
import struct
import sys
import types
import zipfile
from collections import OrderedDict
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np

KINDS = {"float32": "Float", "float64": "Double", "int64": "Long", "uint8": "Byte", "bfloat16": "BFloat16"}
KINDS |= {"float16": "Half", "bool": "Bool", "complex64": "ComplexFloat", "int32": "Int"}


class Bytes:
    def __init__(self, data):
        self.data, self.size, self.reads = bytes(data), len(data), 0

    def read_bytes(self, offset, size):
        assert 0 <= offset <= offset + size <= self.size
        self.reads += 1
        return self.data[offset : offset + size]

    def __str__(self):
        return "model.pt"


class View(NamedTuple):
    """A tensor on the elements of the array `storage`."""

    storage: np.ndarray
    first: int
    shape: tuple
    strides: tuple
    flags: dict | None = None


class Made:
    """Pickled as a call of the dotted `name`, and then given `state`."""

    def __init__(self, name, *arguments, state=None):
        self.name, self.arguments, self.state = name, arguments, state


class Named(NamedTuple):
    """Pickled as the class or function of this dotted name."""

    name: str


class Storage:
    def __init__(self, array):
        self.array = array


def named(dotted):
    """A class that pickle can find under this name, while `stand_ins` is open."""
    module, _, name = dotted.rpartition(".")
    parts = module.split(".")
    for depth in range(1, len(parts) + 1):
        path = ".".join(parts[:depth])
        if not getattr(sys.modules.get(path), "is_stand_in", False):
            sys.modules[path] = types.ModuleType(path)
            sys.modules[path].is_stand_in = True
    return vars(sys.modules[module]).setdefault(name, type(name, (), {"__module__": module}))


@contextmanager
def stand_ins():
    with mock.patch.dict(sys.modules):
        yield


class Pickler(pickle.Pickler):
    def __init__(self, file, legacy=False):
        super().__init__(file, 2)
        self.storages, self.legacy = {}, legacy

    def persistent_id(self, value):
        if not isinstance(value, Storage):
            return None
        key, array = self.storages.setdefault(id(value.array), (str(len(self.storages)), value.array))
        kind = named(f"torch.{KINDS[array.dtype.name]}Storage")
        return ("storage", kind, key, "cpu", array.size, *([None] if self.legacy else []))

    def reducer_override(self, value):
        if isinstance(value, Named):
            module, _, name = value.name.rpartition(".")
            return getattr, (named(module), name)
        if isinstance(value, Made):
            return named(value.name), value.arguments, value.state
        if isinstance(value, np.ndarray):
            value = View(value, 0, value.shape, tuple(int(np.prod(value.shape[d + 1 :])) for d in range(value.ndim)))
        if isinstance(value, View):
            view = (Storage(value.storage), value.first, value.shape, value.strides, False, OrderedDict())
            return named("torch._utils._rebuild_tensor_v2"), (*view, *([value.flags] if value.flags else []))
        return NotImplemented


def torch_save(tree, legacy=False, byteorder="little", compression=zipfile.ZIP_STORED):
    """Arrays and `View`s become tensors."""
    out, pickled = io.BytesIO(), io.BytesIO()
    with stand_ins():
        pickler = Pickler(pickled, legacy)
        pickler.dump(tree)
    storages = dict(sorted(pickler.storages.values(), key=lambda entry: entry[0], reverse=True))
    if legacy:
        for part in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": byteorder == "little"}):
            pickle.dump(part, out, 2)
        out.write(pickled.getvalue() + pickle.dumps(list(storages), 2))
        for array in storages.values():
            out.write(struct.pack("<q", array.size) + array.tobytes())
        return out.getvalue()
    with zipfile.ZipFile(out, "w", compression) as archive:
        archive.writestr("model/data.pkl", pickled.getvalue())
        archive.writestr("model/byteorder", byteorder)
        for key, array in storages.items():
            archive.writestr(f"model/data/{key}", array.tobytes())
        archive.writestr("model/version", "3\n")
    return out.getvalue()


def without_crcs(data):
    """As torch saves with `set_crc32_options(False)`. Damage then reaches the pickle."""
    for member in zipfile.ZipFile(io.BytesIO(data)).infolist():
        data = data.replace(member.CRC.to_bytes(4, "little"), bytes(4))
    return data
