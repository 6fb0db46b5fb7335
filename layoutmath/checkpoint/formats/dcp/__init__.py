"""torch's Distributed Checkpoint: a pickled `.metadata`, and files of items that are each a `torch.save` archive.

This module reads it, and `writer` writes it. `safetensors` reads the variant that torch writes as safetensors files.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from layoutmath.checkpoint.contents.chunks import Chunk, File, Ranges, Reader
from layoutmath.checkpoint.contents.dtypes import Dtype
from layoutmath.checkpoint.contents.metadata import Address, Checkpoint, Keys, Opaque, Shape, Tensor
from layoutmath.checkpoint.contents.values import same_value
from layoutmath.checkpoint.formats.base import Format, Source
from layoutmath.checkpoint.formats.common import index
from layoutmath.checkpoint.formats.common.boxed import StoredBox, boxed_tensor
from layoutmath.checkpoint.formats.common.torch_files import TorchFile, as_value
from layoutmath.checkpoint.formats.containers import pickles, torch_archive
from layoutmath.checkpoint.formats.containers.torch_tensors import dtype_of, in_values
from layoutmath.checkpoint.parsing import as_name, as_shape, blame, expect, integer, listing, parse_json_value
from layoutmath.checkpoint.storage.base import Bytes, Location
from layoutmath.checkpoint.training import trees
from layoutmath.core.kernels.boxes import SRC
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Ints

METADATA = ".metadata"
STRUCTURE = "layoutmath_structure_1"  # a field that we add to it and torch ignores, for keys that are not text
MAX_METADATA = 1 << 30
_OF_A_RANK = re.compile(r"__([0-9]{1,9})(\.metadata|_[0-9]+\.distcp)")


class _Item(NamedTuple):
    file: File
    offset: int
    size: int


class _Shard(Chunk):
    """An item whose archive is opened when it is first read, so that a rank never visits those of the others."""

    def __init__(self, item: _Item, name: str, dtype: Dtype, shape: Shape) -> None:
        self.item, self.name, self.dtype, self.shape = item, name, dtype, shape

    def __str__(self) -> str:
        return str(self.item.file)

    @cached_property
    def _stored(self) -> Address:
        with blame(f"tensor {self.name!r}"):
            archive = TorchFile(*self.item)
        tensor = archive.tensor(self.name, archive.tree)
        if (tensor.dtype, tensor.shape) != (self.dtype.name, self.shape):
            raise LayoutError(
                f"{self}: a shard of tensor {self.name!r} is {tensor.dtype} {tensor.shape}, but the metadata says"
                f" {self.dtype.name} {self.shape}"
            )
        if archive.file.checksums is not None:
            archive.file.checksums.names = [self.name]
        return tensor._address(0)

    @property
    def transposed(self) -> bool:
        return self._stored[0].transposed

    def read(self, table: Ints, out: Bytes, reader: Reader) -> None:
        chunk, offset = self._stored
        shifted = table.copy()
        shifted[:, SRC] += offset
        chunk.read(shifted, out, reader)

    def read_ranges(self, ranges: Ranges, out: Bytes, reader: Reader) -> None:
        self.read(ranges.as_boxes(), out, reader)


class Metadata:
    """One `.metadata`. `fields` are those of torch's class, and `entries` has the names of the tensors and values.

    An item's file is opened when the item is asked for, so a file that has only unwanted ones may be missing.
    """

    def __init__(self, source: Source, location: Location) -> None:
        self.source, self.location = source, source.open(location).location
        self._files: dict[str, File] = {}
        with blame(location):
            self.fields = _fields(pickles.load(location.read_all(MAX_METADATA)), "Metadata")
            self.entries = expect(self.fields.get("state_dict_metadata"), dict, "state_dict_metadata")
            self._places: dict[tuple[str, Shape], dict[str, Any]] = {}
            for key, value in expect(self.fields.get("storage_data"), dict, "storage_data").items():
                which = _fields(key, "MetadataIndex")
                self._places[as_name(which.get("fqn")), as_shape(which.get("offset") or ())] = _fields(
                    value, "_StorageInfo"
                )
            names = {as_name(place.get("relative_path")) for place in self._places.values()}
            source.explain(index.below(location.parent, name) for name in names)

    def is_value(self, name: str) -> bool:
        entry = self.entries[name]
        return isinstance(entry, pickles.Call) and entry.name.endswith(".BytesStorageMetadata")

    def tree(self, name: str) -> Any:
        """A value, as it is pickled."""
        return torch_archive.read(*self._item(name, ()))

    def keys(self, name: str) -> Keys:
        """The way to this entry in the state dict that was saved."""
        table = self.fields.get("planner_data")
        keys = table.get(name) if isinstance(table, dict) else None
        is_sound = isinstance(keys, tuple) and all(isinstance(key, str | int) for key in keys)
        return tuple(keys) if keys and is_sound and ".".join(map(str, keys)) == name else (name,)

    def describe(self, name: str) -> tuple[Dtype, Shape]:
        fields = _fields(self.entries[name], "TensorStorageMetadata")
        match fields.get("properties"):  # older releases pickle its fields by name
            case pickles.Call(state=(pickles.Global() as named, *_)) | pickles.Call(state={"dtype": named}):
                return (dtype := dtype_of(named)), in_values(dtype, as_shape(fields.get("size")))
        raise LayoutError("its properties have no dtype")

    def boxes(self, name: str) -> Iterator[StoredBox]:
        dtype, _ = self.describe(name)
        for chunk in expect(self.entries[name].state.get("chunks"), list, "its chunks"):
            box = _fields(chunk, "ChunkStorageMetadata")
            offsets, sizes = as_shape(box.get("offsets")), in_values(dtype, as_shape(box.get("sizes")))
            if prod(sizes):
                shard = _Shard(self._item(name, offsets), name, dtype, sizes)
                yield StoredBox(in_values(dtype, offsets) if offsets else (0,) * len(sizes), sizes, (shard, 0))

    def _item(self, name: str, offsets: Shape) -> _Item:
        if (name, offsets) not in self._places:
            raise LayoutError(f"no file holds its shard at {offsets}")
        place = self._places[name, offsets]
        if place.get("transform_descriptors"):
            raise LayoutError("it was saved through a stream transform; save it without compression")
        path = place["relative_path"]
        if path not in self._files:
            self._files[path] = self.source.open(index.named_file(self.location, path, name))
        offset, length = integer(place.get("offset"), "an offset"), integer(place.get("length"), "a length")
        if offset + length > (size := self._files[path].size):
            raise LayoutError(
                f"{path} is truncated: it ends at byte {size}, but {name!r} takes bytes [{offset}, {offset + length})"
            )
        return _Item(self._files[path], offset, length)


def _fields(record: object, kind: str) -> dict[str, Any]:
    """A subclass has a name that ends as its base's does, as in Megatron."""
    if not isinstance(record, pickles.Call) or not record.name.endswith(kind):
        raise LayoutError(f"where a {kind} belongs, there is something else")
    return expect(record.state, dict, f"the state of a {kind}")


def read_entries(source: Source, parts: Sequence[Metadata]) -> Checkpoint:
    """The wanted tensors and values that one `.metadata` lists, or those of several ranks together."""
    found = Checkpoint(parts[0].location.parent.path, Distcp.name, {})
    holders: dict[str, list[Metadata]] = {}
    for part in parts:
        for name in part.entries:
            holders.setdefault(name, []).append(part)
    for name, own in holders.items():
        with blame(own[0].location):
            if not source.wanted(as_name(name)):
                continue
            with blame(f"tensor {name!r}"):
                if own[0].is_value(name):
                    found.values[name] = _value(name, own)
                else:
                    found.tensors[name] = _tensor(name, own)
        source.origin.keys[name] = own[0].keys(name)
    if STRUCTURE in parts[0].fields:
        with blame(parts[0].location):
            text = expect(parts[0].fields[STRUCTURE], str, STRUCTURE)
            source.origin.structure = trees.decode(parse_json_value(text.encode()))
    return found


def _value(name: str, parts: Sequence[Metadata]) -> Any:
    first, *others = (as_value(part.tree(name)) for part in parts)
    if all(same_value(first, other) for other in others):
        return first
    return Opaque("different on each rank, and so cannot be resharded", state=True)


def _tensor(name: str, parts: Sequence[Metadata]) -> Tensor:
    dtype, shape = parts[0].describe(name)
    for part in parts[1:]:
        if part.describe(name) != (dtype, shape):
            raise LayoutError(f"{part.location.name} gives it another dtype or shape")
    return boxed_tensor(name, dtype, shape, [box for part in parts for box in part.boxes(name)])


def _metadata_files(folder: Location) -> list[Location]:
    """A save without collectives has one for each rank."""
    if (folder / METADATA).is_file():
        return [folder / METADATA]
    return [file for file in folder.files(f"__*{METADATA}") if _OF_A_RANK.fullmatch(file.name)]


class Distcp(Format):
    name, appears_whole = "distcp", True

    def detect(self, location: Location) -> bool:
        return bool(_metadata_files(location)) if location.is_dir() else location.name == METADATA

    def read(self, source: Source) -> Checkpoint:
        source.refuse_layouts("a torch checkpoint")
        folder = source.location = source.folder
        files = _metadata_files(folder)
        if files[0].name != METADATA:
            ranks = {int(match[1]) for file in folder.files("__*") if (match := _OF_A_RANK.fullmatch(file.name))}
            expected = (folder / f"__{rank}{METADATA}" for rank in range(len(ranks)))
            if absent := [file.name for file in expected if file not in files]:
                raise LayoutError(f"{folder}: {listing(absent)} is missing, so the save or the copy is not finished")
        return read_entries(source, [Metadata(source, file) for file in files])


FORMAT = Distcp()
