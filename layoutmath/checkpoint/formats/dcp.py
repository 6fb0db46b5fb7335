"""torch's Distributed Checkpoint: a pickled `.metadata`, and files of items that are each a `torch.save` archive."""

from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from layoutmath.checkpoint.checksums import Checksums
from layoutmath.checkpoint.chunks import Chunk, File, Mapped, Ranges, Reader
from layoutmath.checkpoint.dtypes import Dtype
from layoutmath.checkpoint.formats.base import Format, Source
from layoutmath.checkpoint.formats.common import index
from layoutmath.checkpoint.formats.common.boxed import StoredBox, boxed_tensor
from layoutmath.checkpoint.formats.containers import pickles, torch_archive, torch_tensors
from layoutmath.checkpoint.metadata import Checkpoint, Opaque, Shape, Tensor
from layoutmath.checkpoint.parsing import as_name, as_shape, blame, expect, integer, is_plain
from layoutmath.checkpoint.storage.base import Bytes, Location
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Ints

METADATA = ".metadata"
MAX_METADATA = 1 << 30


class _Item(NamedTuple):
    file: File
    offset: int
    size: int

    def read(self) -> Any:
        return torch_archive.read(*self)


class _Shard(Chunk):
    """An item whose archive is opened when it is first read, so that a rank never visits those of the others."""

    def __init__(self, item: _Item, name: str, dtype: Dtype, shape: Shape) -> None:
        self.item, self.name, self.dtype, self.shape = item, name, dtype, shape

    def __str__(self) -> str:
        return str(self.item.file)

    @cached_property
    def _stored(self) -> Mapped:
        with blame(f"tensor {self.name!r}"):
            tensor = self.item.read()
            if isinstance(tensor, torch_tensors.UnreadableTensor):
                raise LayoutError(f"{self}: the tensor {tensor.reason}")
            if not isinstance(tensor, torch_tensors.ArchivedTensor):
                raise LayoutError(f"{self}: the item is not a dense tensor")
            if tensor.negated or tensor.conjugated:
                raise LayoutError("the tensor has a pending conjugation or negation; resolve it before saving")
            if (tensor.dtype, tensor.shape) != (self.dtype, self.shape):
                raise LayoutError(
                    f"the shard is {tensor.dtype.name} {tensor.shape}, but the metadata says"
                    f" {self.dtype.name} {self.shape}"
                )
        file, storage = self.item.file.another(), tensor.storage
        if storage.crc:
            stop = storage.offset + storage.size
            file.checksums = Checksums.single(str(file), storage.offset, stop, storage.crc, self.name)
        if tensor.is_contiguous:
            return Mapped.joined(file, [tensor.offset], [tensor.span])
        return Mapped.strided(file, tensor.offset, self.dtype.bits // 8, tensor.shape, tensor.strides)

    @property
    def transposed(self) -> bool:
        return self._stored.transposed

    def read(self, table: Ints, out: Bytes, reader: Reader) -> None:
        self._stored.read(table, out, reader)

    def read_ranges(self, ranges: Ranges, out: Bytes, reader: Reader) -> None:
        self._stored.read_ranges(ranges, out, reader)


class Distcp(Format):
    name, appears_whole = "distcp", True

    def detect(self, location: Location) -> bool:
        return (location / METADATA).is_file() if location.is_dir() else location.name == METADATA

    def read(self, source: Source) -> Checkpoint:
        source.refuse_layouts("a torch checkpoint")
        folder = source.location = source.folder
        metadata = source.open(folder / METADATA).location
        found = Checkpoint(folder.path, self.name, {})
        with blame(metadata):
            top = _fields(pickles.load(metadata.read_all(MAX_METADATA)), "Metadata")
            items = _items(source, metadata, top.get("storage_data"))
            for name, entry in expect(top.get("state_dict_metadata"), dict, "state_dict_metadata").items():
                if not source.wanted(as_name(name)):
                    continue
                with blame(f"tensor {name!r}"):
                    if isinstance(entry, pickles.Call) and entry.name.endswith(".BytesStorageMetadata"):
                        value = _item(items, name, ()).read()
                        found.values[name] = value if is_plain(value) else Opaque("a pickled object")
                    else:
                        found.tensors[name] = _tensor(name, _fields(entry, "TensorStorageMetadata"), items)
        return found


_Items = dict[tuple[str, Shape], _Item]  # by name and offsets


def _item(items: _Items, name: str, offsets: Shape) -> _Item:
    if (name, offsets) not in items:
        raise LayoutError(f"no file holds its shard at {offsets}")
    return items[name, offsets]


def _fields(record: object, kind: str) -> dict[str, Any]:
    if not isinstance(record, pickles.Call) or not record.name.endswith(f".{kind}"):
        raise LayoutError(f"where a {kind} belongs, there is something else")
    return expect(record.state, dict, f"the state of a {kind}")


def _dtype(properties: object) -> Dtype:
    match properties:
        case pickles.Call(state=(pickles.Global() as name, *_)) | pickles.Call(state={"dtype": name}):
            return torch_tensors.dtype_of(name)
    raise LayoutError("its properties have no dtype")


def _items(source: Source, metadata: Location, table: object) -> _Items:
    files: dict[str, File] = {}
    items = {}
    for key, value in expect(table, dict, "storage_data").items():
        which, where = _fields(key, "MetadataIndex"), _fields(value, "_StorageInfo")
        name, file = as_name(which.get("fqn")), as_name(where.get("relative_path"))
        if where.get("transform_descriptors"):
            raise LayoutError(f"{name!r} was saved through a stream transform; save it without compression")
        if file not in files:
            files[file] = source.open(index.named_file(metadata, file, name))
        offset, length = integer(where.get("offset"), "an offset"), integer(where.get("length"), "a length")
        if offset + length > (size := files[file].size):
            raise LayoutError(
                f"{file} is truncated: it ends at byte {size}, but {name!r} takes bytes [{offset}, {offset + length})"
            )
        items[name, as_shape(which.get("offset") or ())] = _Item(files[file], offset, length)
    return items


def _tensor(name: str, fields: dict[str, Any], items: _Items) -> Tensor:
    dtype, boxes = _dtype(fields.get("properties")), []
    for chunk in expect(fields.get("chunks"), list, "its chunks"):
        box = _fields(chunk, "ChunkStorageMetadata")
        offsets, sizes = as_shape(box.get("offsets")), as_shape(box.get("sizes"))
        if prod(sizes):
            boxes.append(StoredBox(offsets, sizes, (_Shard(_item(items, name, offsets), name, dtype, sizes), 0)))
    return boxed_tensor(name, dtype, as_shape(fields.get("size")), boxes)


FORMAT = Distcp()
