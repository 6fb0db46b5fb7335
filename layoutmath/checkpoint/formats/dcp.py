"""torch's Distributed Checkpoint, in both its forms. It keeps boxes and no mesh, so each box gets its own rank."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from layoutmath.checkpoint import dtypes
from layoutmath.checkpoint.formats import index, pickles, safetensors, torch_item
from layoutmath.checkpoint.parsing import as_name, as_shape, blame, expect, integer, listing, parse_json, read_limited
from layoutmath.checkpoint.stored import WHOLE, Checkpoint, Extent, Holding, Placement, Shape, Stored, Tensor
from layoutmath.core.layout import Layout
from layoutmath.errors import LayoutError

MAX_METADATA = 1 << 30
SHARD_FILE = re.compile(r"shard-(\d{1,9})-model-\d+-of-\d+\.safetensors", re.IGNORECASE)
SHARDING_INFO = "DCP_SHARDING_INFO"

_MODULE = "torch.distributed.checkpoint.metadata."
_RECORDS = ("Metadata", "TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata", "TensorProperties")
_ALLOWED = {
    *(_MODULE + name for name in (*_RECORDS, "MetadataIndex", "StorageMeta", "_MEM_FORMAT_ENCODING")),
    *(f"{module}.{kind}Path" for module in ("pathlib", "pathlib._local") for kind in ("Posix", "Windows")),
    *("torch.distributed.checkpoint.filesystem._StorageInfo", "torch.serialization._get_layout", "torch.Size"),
    "collections.OrderedDict",
    *torch_item.TORCH_DTYPES,
}


class _Chunk(NamedTuple):
    offsets: Shape
    sizes: Shape
    stored: Stored | Callable[[], Stored]


class _Shards(Mapping[int, Stored]):
    """Chunks whose archives are opened when first needed, so that a rank never visits those of the others."""

    def __init__(self, chunks: Sequence[_Chunk]) -> None:
        self.shards = {rank: chunk.stored for rank, chunk in enumerate(chunks)}

    def __getitem__(self, rank: int) -> Stored:
        shard = self.shards[rank]
        if callable(shard):
            shard = self.shards[rank] = shard()
        return shard

    def __contains__(self, rank: object) -> bool:
        return rank in self.shards

    def __iter__(self) -> Iterator[int]:
        return iter(self.shards)

    def __len__(self) -> int:
        return len(self.shards)


@lru_cache(maxsize=256)
def _layout(shape: Shape, boxes: tuple[tuple[Shape, Shape], ...]) -> Layout:
    if not prod(shape) or boxes == (((0,) * len(shape), shape),):
        return WHOLE
    if not boxes:
        raise LayoutError(f"no shard holds any of its shape {shape}")
    table = [[(start, start + size) for start, size in zip(*box, strict=True)] for box in boxes]
    layout = Layout.from_boxes(shape, dict(enumerate(table)))
    if sum(prod(sizes) for _, sizes in set(boxes)) > prod(shape):
        raise LayoutError("its shards overlap, so the files come from more than one save")
    return layout


def _tensor(name: str, dtype: dtypes.Dtype, shape: Shape, chunks: list[_Chunk]) -> Tensor:
    if any(len(chunk.offsets) != len(shape) or len(chunk.sizes) != len(shape) for chunk in chunks):
        raise LayoutError(f"a shard's offsets or sizes do not have the {len(shape)} dims of the tensor")
    chunks = sorted((chunk for chunk in chunks if prod(chunk.sizes)), key=lambda chunk: chunk.offsets)
    layout = _layout(shape, tuple((chunk.offsets, chunk.sizes) for chunk in chunks))
    return Tensor(name, shape, dtype, (Holding(Placement(name, layout), _Shards(chunks)),))


def _fields(record: object, kind: str) -> dict[str, Any]:
    if not isinstance(record, pickles.Call) or not record.name.endswith(f".{kind}"):
        raise LayoutError(f"where a {kind} belongs, there is something else")
    return expect(record.state, dict, f"the state of a {kind}")


def _size(value: object) -> Shape:
    match value:
        case pickles.Call(name="torch.Size", arguments=(lengths,)):
            return as_shape(lengths)
    return as_shape(value)


def _dtype(properties: object) -> dtypes.Dtype:
    match properties:
        case pickles.Call(state=(pickles.Global(name), *_)) | pickles.Call(state={"dtype": pickles.Global(name)}):
            return dtypes.look_up(torch_item.TORCH_DTYPES, name)
    raise LayoutError("its properties have no dtype")


def _items(metadata: Path, table: object) -> dict[tuple[str, Shape], tuple[Path, Extent]]:
    """The file and the extent of each item, by name and offsets."""
    files: dict[str, tuple[Path, int]] = {}
    items = {}
    for key, value in expect(table, dict, "storage_data").items():
        which, where = _fields(key, "MetadataIndex"), _fields(value, "_StorageInfo")
        name, file = as_name(which.get("fqn")), as_name(where.get("relative_path"))
        if where.get("transform_descriptors"):
            raise LayoutError(f"{name!r} was saved through a stream transform; save it without compression")
        if file not in files:
            path = index.named_file(metadata, file, name)
            files[file] = path, path.stat().st_size
        path, size = files[file]
        offset, length = integer(where.get("offset"), "an offset"), integer(where.get("length"), "a length")
        if offset + length > size:
            raise LayoutError(
                f"{file} is truncated: it ends at byte {size}, but {name!r} takes bytes [{offset}, {offset + length})"
            )
        items[name, _size(which.get("offset") or ())] = path, (offset, length)
    return items


def read_distcp(metadata: Path, wanted: Callable[[str], bool]) -> Checkpoint:
    found = Checkpoint(metadata.parent, "distcp", {})
    with blame(metadata):
        top = _fields(pickles.load(read_limited(metadata, MAX_METADATA), _ALLOWED), "Metadata")
        items = _items(metadata, top.get("storage_data"))
        found._files = sorted({path for path, _ in items.values()})

        def item(name: str, offsets: Shape) -> tuple[Path, Extent, str]:
            if (name, offsets) not in items:
                raise LayoutError(f"no file holds its shard at {offsets}")
            return *items[name, offsets], name

        for name, entry in expect(top.get("state_dict_metadata"), dict, "state_dict_metadata").items():
            if not wanted(as_name(name)):
                continue
            with blame(f"tensor {name!r}"):
                if isinstance(entry, pickles.Call) and entry.name == _MODULE + "BytesStorageMetadata":
                    found.values[name] = torch_item.read_value(*item(name, ()))
                    continue
                fields = _fields(entry, "TensorStorageMetadata")
                dtype, chunks = _dtype(fields.get("properties")), []
                for chunk in expect(fields.get("chunks"), list, "its chunks"):
                    box = _fields(chunk, "ChunkStorageMetadata")
                    offsets, sizes = _size(box.get("offsets")), _size(box.get("sizes"))
                    if prod(sizes):
                        read = partial(torch_item.read_tensor, *item(name, offsets), dtype, sizes)
                        chunks.append(_Chunk(offsets, sizes, read))
                found.tensors[name] = _tensor(name, dtype, _size(fields.get("size")), chunks)
    return found


def read_safetensors(files: Sequence[Path], wanted: Callable[[str], bool]) -> Checkpoint:
    """The whole shape is not stored, so it is taken to end where the furthest shard does."""
    shards: dict[str, list[tuple[Shape, Stored]]] = {}
    for path in files:
        contents = safetensors.read(path)
        with blame(path):
            info = parse_json(contents.metadata.get(SHARDING_INFO, "{}").encode(errors="replace"))
            for name in filter(wanted, contents.tensors):
                entry = expect(info.get(name), dict, f"the {SHARDING_INFO} of {name!r}")
                offsets = as_shape(entry.get("saved_offsets"), f"saved_offsets of {name!r}")
                shards.setdefault(name, []).append((offsets, contents.tensors[name]))
    folder = files[0].parent
    found = Checkpoint(folder, "dcp-safetensors", {}, _files=list(files))
    for name, placed in shards.items():
        with blame(f"{folder}: tensor {name!r}"):
            first = placed[0][1]
            for offsets, stored in placed:
                if stored.dtype != first.dtype or not len(offsets) == len(stored.shape) == len(first.shape):
                    raise LayoutError(
                        f"it is {first.dtype.name} {first.shape} in {first.path.name},"
                        f" but {stored.dtype.name} {stored.shape} at {offsets} in {stored.path.name}"
                    )
            ends = [[start + size for start, size in zip(at, stored.shape, strict=True)] for at, stored in placed]
            shape = as_shape([max(column) for column in zip(*ends, strict=True)])
            chunks = [_Chunk(offsets, stored.shape, stored) for offsets, stored in placed]
            found.tensors[name] = _tensor(name, first.dtype, shape, chunks)
    numbers = {int(match[1]) for path in files if (match := SHARD_FILE.fullmatch(path.name))}
    if absent := [number for number in range(1, len(numbers) + 1) if number not in numbers]:
        message = f"{folder}: no file is numbered shard {listing(absent)}; any tensor that only it held is missing"
        warnings.warn(message, stacklevel=2)
    return found
