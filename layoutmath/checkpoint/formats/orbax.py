"""Orbax, in which JAX programs save: a tree in `_METADATA`, and a zarr array for each leaf, read by tensorstore.

A manager's step is a folder of such items. Nothing is pickled, and JAX is not needed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from math import prod
from typing import Any

import numpy as np

from layoutmath.checkpoint.contents import dtypes
from layoutmath.checkpoint.contents.chunks import Chunk, Ranges, Reader, bytes_of
from layoutmath.checkpoint.contents.metadata import Checkpoint, Keys, Opaque, Shape, Tensor
from layoutmath.checkpoint.contents.values import is_plain
from layoutmath.checkpoint.formats.base import Format, Source
from layoutmath.checkpoint.formats.common import index
from layoutmath.checkpoint.formats.common.boxed import StoredBox, boxed_tensor
from layoutmath.checkpoint.parsing import MAX_HEADER, as_name, as_shape, blame, expect, parse_json
from layoutmath.checkpoint.storage.base import Bytes, Location
from layoutmath.core.kernels.copy import copy_table
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Ints

_TREE, _STEP, _STRINGS, _JSON_ITEM = "_METADATA", "_CHECKPOINT_METADATA", "_strings.json", "metadata"
_UNFINISHED = ".orbax-checkpoint-tmp"
_OWN_FILES = (_TREE, _STEP, _STRINGS, "_sharding", "commit_success.txt", "array_metadatas", "manifest.ocdbt", "d")
_EMPTY: dict[str, Any] = {"None": None, "Dict": {}, "List": [], "Tuple": [], "NamedTuple": []}
_SEQUENCE_KEY = 1
_MAX_BLOCKS = 1024  # of one array. Where it has more chunks, neighbours are read together.


class _Block(Chunk):
    """A box of an array that is made of whole zarr chunks. Those are compressed, so it is decoded whole."""

    def __init__(self, array: Any, box: tuple[slice, ...], label: str) -> None:
        self.array, self.box, self.label = array, box, label

    def __str__(self) -> str:
        return self.label

    @property
    def transposed(self) -> bool:
        return True

    def read(self, table: Ints, out: Bytes, reader: Reader) -> None:
        view = self.array[self.box]
        reader.bytes_read += view.size * view.dtype.numpy_dtype.itemsize
        if not reader.dry:
            with _refusing(self.label):
                values = view.read().result()
            copy_table(out, bytes_of(values), table, threads=1)

    def read_ranges(self, ranges: Ranges, out: Bytes, reader: Reader) -> None:
        self.read(ranges.as_boxes(), out, reader)


@contextmanager
def _refusing(what: object) -> Iterator[None]:
    """tensorstore raises ValueError, and puts its whole specification after the cause."""
    try:
        yield
    except ValueError as error:
        raise LayoutError(f"{what}: {str(error).partition(' [')[0]:.400}") from None


def _tensorstore() -> Any:
    try:
        import tensorstore
    except ImportError:
        raise LayoutError("reading Orbax takes tensorstore; install it, or layoutmath with the extra [orbax]") from None
    return tensorstore


def _json(source: Source, location: Location) -> dict[str, Any]:
    with blame(source.open(location)):
        return parse_json(location.read_all(MAX_HEADER))


class _Item:
    """One saved tree."""

    def __init__(self, source: Source, folder: Location) -> None:
        self.folder, self.metadata = folder, _json(source, folder / _TREE)
        self.strings = _json(source, folder / _STRINGS) if (folder / _STRINGS).is_file() else {}
        source.explain(child for child in folder.children() if child.name in _OWN_FILES or child.matches("ocdbt.*"))
        in_tree = self.metadata.get("use_ocdbt", (folder / "manifest.ocdbt").is_file())
        with blame(folder):
            tensorstore, base = _tensorstore(), folder.store.tensorstore_spec(folder.path)
        with _refusing(folder):
            self.store = tensorstore.KvStore.open({"driver": "ocdbt", "base": base} if in_tree else base).result()

    def leaves(self) -> dict[Keys, object]:
        """The type of each."""
        found: dict[Keys, object] = {}
        with blame(self.folder / _TREE):
            for entry in expect(self.metadata.get("tree_metadata"), dict, "tree_metadata").values():
                listed = expect(expect(entry, dict, "a leaf").get("key_metadata"), list, "key_metadata")
                keys = tuple(_key(expect(key, dict, "a key")) for key in listed)
                found[keys] = expect(entry.get("value_metadata"), dict, "value_metadata").get("value_type")
        return found

    def open(self, name: str) -> Any:
        """Orbax's older releases left out chunks of zeros. Otherwise, a chunk that is not there is lost."""
        specification = {
            "driver": "zarr3" if self.metadata.get("use_zarr3") else "zarr",
            "fill_missing_data_reads": not self.metadata.get("store_array_data_equal_to_fill_value"),
        }
        with _refusing(index.below(self.folder, name)):
            return _tensorstore().open(specification, kvstore=self.store / f"{name}/", read=True).result()

    def read(self, own_name: str, name: str, kind: object) -> Any:
        """A leaf, as a tensor that is called `name`, or as a value."""
        if isinstance(kind, str) and kind in _EMPTY:
            return _EMPTY[kind]
        if kind == "string":
            return expect(self.strings.get(own_name), str, f"{own_name!r} in {self.folder / _STRINGS}")
        if kind not in ("jax.Array", "np.ndarray", "scalar"):
            return Opaque(f"of the type {kind!r:.40}, which layoutmath does not read", state=True)
        array, label = self.open(own_name), str(self.folder / own_name)
        if kind == "scalar" and not array.shape:
            with _refusing(label):
                value = array.read().result().item()
            if is_plain(value):
                return value
        with blame(label):
            dtype, shape = dtypes.from_numpy(np.dtype(array.dtype.numpy_dtype)), as_shape(array.shape)
            blocks = _blocks(shape, tuple(array.chunk_layout.read_chunk.shape or shape))
            return boxed_tensor(name, dtype, shape, [_stored(array, box, label) for box in blocks])


def _key(entry: dict[str, Any]) -> str | int:
    key = as_name(entry.get("key"))
    return int(key) if entry.get("key_type") == _SEQUENCE_KEY and key.isdecimal() and len(key) < 10 else key


def _blocks(shape: Shape, chunk: Shape) -> Iterator[tuple[slice, ...]]:
    if 0 in shape:
        return iter(())
    sizes = [max(size, 1) for size in chunk]
    while prod(counts := [-(-length // size) for length, size in zip(shape, sizes, strict=True)]) > _MAX_BLOCKS:
        sizes[max(dim for dim, count in enumerate(counts) if count > 1)] *= 2
    cuts = zip(shape, sizes, strict=True)
    return product(*([slice(at, min(at + size, length)) for at in range(0, length, size)] for length, size in cuts))


def _stored(array: Any, box: tuple[slice, ...], label: str) -> StoredBox:
    offsets, sizes = tuple(cut.start for cut in box), tuple(cut.stop - cut.start for cut in box)
    return StoredBox(offsets, sizes, (_Block(array, box, label), 0))


def _item_folders(folder: Location) -> list[Location]:
    homes = [folder] if (folder / _TREE).is_file() else folder.children() if (folder / _STEP).is_file() else []
    return [home for home in homes if (home / _TREE).is_file()]


class Orbax(Format):
    name, appears_whole = "orbax", True

    def detect(self, location: Location) -> bool:
        """Orbax renames a folder when all of it is written."""
        return location.is_dir() and _UNFINISHED not in location.name and bool(_item_folders(location))

    def read(self, source: Source) -> Checkpoint:
        """Where a step has several trees, each one's names begin with that of its folder. So do those of JSON items."""
        source.refuse_layouts("an Orbax checkpoint")
        step, homes = source.location, _item_folders(source.location)
        found = Checkpoint(step.path, self.name, {})
        for home in homes:
            item = _Item(source, home)
            for own_keys, kind in item.leaves().items():
                keys = (home.name, *own_keys) if len(homes) > 1 else own_keys
                own_name, name = ".".join(map(str, own_keys)), ".".join(map(str, keys))
                source.explain([home / own_name])
                if source.wanted(name):
                    if source.origin.keys.setdefault(name, keys) != keys:
                        raise LayoutError(f"{home}: the keys {source.origin.keys[name]} and {keys} give one name")
                    leaf = item.read(own_name, name, kind)
                    (found.tensors if isinstance(leaf, Tensor) else found.values)[name] = leaf
        source.explain(step / name for name in _OWN_FILES)
        if homes == [step]:
            return found
        for home in step.children():
            if home not in homes and (home / _JSON_ITEM).is_file():
                source.explain(home / name for name in _OWN_FILES)
                values = {f"{home.name}.{key}": value for key, value in _json(source, home / _JSON_ITEM).items()}
                found.values |= {name: value for name, value in values.items() if source.wanted(name)}
        return found


FORMAT = Orbax()
