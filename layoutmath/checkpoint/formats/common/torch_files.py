"""What the formats that are made of `torch.save` archives share: their tensors as ours, and their trees as names."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from layoutmath.checkpoint.contents import dtypes
from layoutmath.checkpoint.contents.checksums import Checksums
from layoutmath.checkpoint.contents.chunks import Array, Chunk, File, Mapped, Ranges, Reader, ReadItems
from layoutmath.checkpoint.contents.metadata import (
    WHOLE,
    Address,
    ArraySpec,
    Contents,
    Keys,
    Opaque,
    Tensor,
    stored_tensor,
)
from layoutmath.checkpoint.contents.values import is_plain
from layoutmath.checkpoint.formats.containers import pickles, torch_archive
from layoutmath.checkpoint.formats.containers.torch_archive import (
    ArchivedDTensor,
    ArchivedTensor,
    Storage,
    UnreadableTensor,
)
from layoutmath.checkpoint.parsing import as_name, blame
from layoutmath.checkpoint.storage.base import Bytes, Location
from layoutmath.errors import LayoutError

MAX_NAME = 4096  # characters
_BLOCK = 1 << 20

_TENSORS = (ArchivedTensor, ArchivedDTensor, UnreadableTensor, Storage)


class TorchFile:
    """The `tree` of one archive, which is a whole file or `size` bytes of it. Reading its tensors checks their CRCs."""

    def __init__(self, file: File, start: int = 0, size: int | None = None) -> None:
        self.tree = torch_archive.read(file, start, size)
        self.file = file.another()
        self.records = list(tensors_in(self.tree))
        found = {leaf.storage for leaf in self.records if isinstance(leaf, ArchivedTensor)}
        table = np.array(sorted({(own.offset, own.size, own.crc) for own in found if own.crc and own.size}), np.int64)
        if len(table):
            starts, sizes, crcs = table.T
            if (starts[1:] < (starts + sizes)[:-1]).any():
                raise LayoutError(f"{file}: its storages overlap, so the file is damaged")
            self.file.checksums = Checksums(str(file), starts, starts + sizes, crcs)

    def __str__(self) -> str:
        return str(self.file)

    def address(self, tensor: ArchivedTensor) -> Address:
        """Where its values can be read in C order."""
        chunk: Chunk = self.file
        offset = tensor.offset
        if not tensor.is_contiguous:
            shape, strides = tensor.shape, tensor.strides
            if tensor.dtype.bits < 8:  # as bytes, whose last dim is contiguous
                shape, strides = (*shape[:-1], shape[-1] // 2), (*(stride // 2 for stride in strides[:-1]), 1)
            chunk, offset = Mapped.strided(chunk, offset, max(tensor.dtype.bits // 8, 1), shape, strides), 0
        if tensor.negated or tensor.conjugated:
            chunk, offset = _Resolved((chunk, offset), tensor), 0
        return chunk, offset

    def tensor(self, name: str, leaf: object) -> Tensor:
        """A leaf of the tree that must be a tensor."""
        if isinstance(leaf, UnreadableTensor):
            raise LayoutError(f"{self}: tensor {name!r} {leaf.reason}")
        if not isinstance(leaf, ArchivedTensor):
            raise LayoutError(f"{self}: {name!r} is not a dense tensor")
        return stored_tensor(name, leaf.dtype, leaf.shape, WHOLE, {0: self.address(leaf)})

    def crc_of(self, tensor: ArchivedTensor) -> int:
        """Of its values in C order. That of its storage will often do, and then nothing is read."""
        storage, size = tensor.storage, tensor.dtype.nbytes(tensor.shape)
        if storage.crc and storage.size == size and self.address(tensor) == (self.file, storage.offset):
            return storage.crc
        (chunk, offset), crc = self.address(tensor), 0
        buffer, reader = np.empty(min(size, _BLOCK), np.uint8), Reader(_BLOCK)
        for start in range(0, size, _BLOCK):
            part = buffer[: size - start]
            chunk.read(Ranges.one(offset + start, len(part)).as_boxes(), part, reader)
            crc = crc32(part.data, crc)
        return crc

    def contents(self) -> Contents:
        """Every leaf of the tree. A file that is one bare tensor gives it its own name."""
        arrays: dict[str, tuple[ArraySpec, Address]] = {}
        values, keys, ties = {}, {}, {}
        owners: dict[ArchivedTensor, str] = {}
        for joined, (own_keys, leaf) in self.leaves(self.tree).items():
            name = joined if own_keys else self.file.location.path.stem
            keys[name] = own_keys or (name,)
            if isinstance(leaf, ArchivedTensor):
                arrays[name] = (leaf.dtype, leaf.shape), self.address(leaf)
                if leaf.span and owners.setdefault(leaf, name) != name:
                    ties[name] = owners[leaf]
            elif isinstance(leaf, np.ndarray):
                arrays[name] = (dtypes.from_numpy(leaf.dtype), leaf.shape), (Array(leaf, str(self)), 0)
            else:
                values[name] = as_state(leaf)
        return replace(Contents.of(arrays), values=values, keys=keys, ties=ties)

    def leaves(self, tree: Any, keys: Keys = ()) -> dict[str, tuple[Keys, Any]]:
        """Of a part of its tree, which stands under `keys`: each leaf's keys and value, by their joined name."""
        found: dict[str, tuple[Keys, Any]] = {}
        with blame(self):
            for own, leaf in _leaves(tree, keys):
                name = as_name(".".join(map(str, own)))
                if len(name) > MAX_NAME:
                    raise LayoutError(f"the name {name!r:.60} is past the limit of {MAX_NAME} characters")
                if name in found:
                    found[name] = own, UnreadableTensor(f"has one name for the keys {found[name][0]} and {own}")
                else:
                    found[name] = own, leaf
        return found


class _Resolved(Chunk):
    """A tensor whose negation or conjugation torch had left pending."""

    def __init__(self, stored: Address, tensor: ArchivedTensor) -> None:
        self.stored, self.tensor = stored, tensor

    def __str__(self) -> str:
        return str(self.stored[0])

    def read_ranges(self, ranges: Ranges, out: Bytes, reader: Reader) -> None:
        chunk, offset = self.stored
        table = ranges._replace(starts=ranges.starts + offset).as_boxes()
        ReadItems(table, np.zeros(len(table), np.int64), [chunk]).read(out, reader)
        if reader.dry:
            return
        for _, buffer in ranges.buffers(out):
            values = buffer.view(self.tensor.dtype.to_numpy())
            if self.tensor.negated:
                np.negative(values, out=values)
            if self.tensor.conjugated:
                np.conjugate(values, out=values)


def is_archive(location: Location) -> bool:
    """Whether a file begins as `torch.save` begins one."""
    return torch_archive.is_archive(File(location).read_bytes(0, torch_archive.MAGIC_BYTES))


def tensors_in(value: Any) -> Iterator[Any]:
    """The records of tensors at any depth, in objects too. A DTensor is followed by its local tensor."""
    unvisited = [value]
    while unvisited:
        value = unvisited.pop()
        if isinstance(value, _TENSORS):
            yield value
        if isinstance(value, dict):
            unvisited += value.values()
        elif isinstance(value, list | tuple):
            unvisited += value
        elif isinstance(value, pickles.Call):
            unvisited += value.arguments, value.state, value.items
        elif isinstance(value, ArchivedDTensor):
            unvisited.append(value.local)


def _leaves(tree: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    """As in torch's Distributed Checkpoint, a list is one leaf unless it holds tensors or dicts."""
    tree = _state_dict(tree) if _is_module(tree) else pickles.simplify(tree)
    if isinstance(tree, dict) and _has_named_entries(tree):
        for key, value in tree.items():
            yield from _leaves(value, (*keys, str(key)))
    elif isinstance(tree, list | tuple) and _is_branch(tree):
        for index, value in enumerate(tree):
            yield from _leaves(value, (*keys, index))
    else:
        yield keys, tree


def _has_named_entries(table: dict[Any, Any]) -> bool:
    """A plain one whose keys are numbers stays whole, since its names would make them text."""
    if all(isinstance(key, str) for key in table):
        return bool(table)
    return all(isinstance(key, str | int | float) for key in table) and not is_plain(_simplified(table))


def _is_branch(value: Any) -> bool:
    value = pickles.simplify(value)
    if isinstance(value, list | tuple):
        return any(map(_is_branch, value))
    return isinstance(value, (dict, np.ndarray, *_TENSORS))


def _is_module(value: Any) -> bool:
    fields = pickles.attributes(value)
    return all(isinstance(fields.get(key), dict) for key in ("_parameters", "_buffers", "_modules"))


def _state_dict(module: Any) -> dict[str, Any]:
    """Of a `torch.nn.Module` that was pickled whole."""
    fields = pickles.attributes(module)
    passing = fields.get("_non_persistent_buffers_set")
    own = {**fields["_parameters"], **fields["_buffers"]}
    found = {
        key: leaf for key, leaf in own.items() if leaf is not None and not (type(passing) is set and key in passing)
    }
    for name, child in fields["_modules"].items():
        found |= {f"{name}.{key}": leaf for key, leaf in _state_dict(child).items()} if _is_module(child) else {}
    return found


def as_value(leaf: Any) -> Any:
    """A leaf that is no tensor, as plain data if it is that."""
    if isinstance(leaf, UnreadableTensor):
        return Opaque(f"a tensor that {leaf.reason}", state=True)
    return value if is_plain(value := _simplified(leaf)) else Opaque("a pickled object")


def as_state(leaf: Any) -> Any:
    """As `as_value`, but an object that holds tensors is not left out without the caller's word."""
    if isinstance(leaf, UnreadableTensor) or next(tensors_in(leaf), None) is None:
        return as_value(leaf)
    kind = f"{leaf.name:.100}" if isinstance(leaf, pickles.Call) else "object"
    return Opaque(f"a pickled {kind} that holds tensors, which only its own code can make sense of", state=True)


def _simplified(value: Any) -> Any:
    value = pickles.simplify(value)
    if isinstance(value, dict):
        return type(value)({key: _simplified(inner) for key, inner in value.items()})
    return type(value)(map(_simplified, value)) if isinstance(value, list | tuple) else value


def array_tensor(name: str, array: np.ndarray[Any, Any]) -> Tensor:
    """A small tensor that is in memory."""
    address = Array(array, f"tensor {name!r}"), 0
    return stored_tensor(name, dtypes.from_numpy(array.dtype), array.shape, WHOLE, {0: address})
