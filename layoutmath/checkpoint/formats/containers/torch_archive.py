"""Read what `torch.save` wrote, anywhere in a file: the pickled tree, with a record in place of each tensor.

Today's form is an uncompressed zip of the pickle `data.pkl` and a member `data/KEY` for each storage. The legacy form
is five pickles (a magic number, a version, facts about the machine, the tree and the storages' keys), and then each
storage as its number of elements and its bytes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from layoutmath.checkpoint.contents.dtypes import BY_NAME, Dtype
from layoutmath.checkpoint.formats.containers import pickles, torch_tensors
from layoutmath.checkpoint.formats.containers.torch_tensors import (
    STORAGE_CLASSES,
    ArchivedDTensor,
    ArchivedTensor,
    Storage,
    UnreadableTensor,
)
from layoutmath.checkpoint.formats.containers.zips import LOCAL_MARK, MAX_READ, Source, Window, Zip
from layoutmath.checkpoint.parsing import integer, refuse_lfs_pointer
from layoutmath.errors import LayoutError

__all__ = ["MAGIC_BYTES", "ArchivedDTensor", "ArchivedTensor", "Storage", "UnreadableTensor", "is_archive", "read"]

MAGIC_BYTES = 32  # of a file's start, which `is_archive` needs

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_COUNT_BYTES = 8  # before each legacy storage
_BIG_ENDIAN = UnreadableTensor("is big-endian; load it with torch and save it again on a little-endian machine")
# Any other storage counts bytes. The tensors in this one are refused, but its size tells where the next begins.
_OTHER_STORAGES = {"QInt32Storage": BY_NAME["int32"]}


class _StorageId(NamedTuple):
    key: str
    dtype: Dtype
    size: int


def is_archive(head: bytes) -> bool:
    """Whether a file that starts with `head` is a zip, or has the magic number of the legacy form."""
    magic = _LEGACY_MAGIC.to_bytes(10, "little")
    return head.startswith(LOCAL_MARK) or (head.startswith(b"\x80") and magic in head[:MAGIC_BYTES])


def read(source: Source, start: int = 0, size: int | None = None) -> Any:
    """The tree that is saved in `size` bytes at `start` of `source`, or in all the rest of it.

    A tensor is an `ArchivedTensor`, an `ArchivedDTensor` or an `UnreadableTensor`. All else is as in `pickles`.
    """
    try:
        window = Window(source, start, source.size - start if size is None else size)
        head = window.read(0, min(MAGIC_BYTES, window.size))
        if not is_archive(head):
            refuse_lfs_pointer(head)
            raise LayoutError("not what torch.save writes: it is neither a zip nor torch's legacy pickle")
        return _read_zip(Zip(window)) if head.startswith(LOCAL_MARK) else _read_legacy(window)
    except LayoutError as error:
        where = f" at bytes [{start}, {start + size})" if size is not None else ""
        raise LayoutError(f"{source}{where}: {error}") from None


def _builders(find_storage: Callable[[_StorageId], object]) -> pickles.Builders:
    def persistent(identity: object) -> object:
        match identity:
            case ("storage", pickles.Global(kind), str(key), _, count, *view) if not any(view):
                name = kind.rpartition(".")[2]
                dtype = STORAGE_CLASSES.get(name) or _OTHER_STORAGES.get(name, BY_NAME["uint8"])
                return find_storage(_StorageId(key, dtype, integer(count, "a storage's size") * dtype.bits // 8))
            case ("module", pickles.Global() as kind, *_):  # the legacy form keeps the source of a Module's class
                return kind
        raise LayoutError("the pickle refers to something outside it that is not a whole storage")

    return {**torch_tensors.BUILDERS, pickles.PERSISTENT_ID: persistent}


def _read_zip(archive: Zip) -> Any:
    if "data.pkl" not in archive:
        raise LayoutError("it is a zip, but not one of torch.save: it has no data.pkl")
    little_endian = "byteorder" not in archive or archive.read("byteorder") == b"little"
    storages: dict[_StorageId, Storage | UnreadableTensor] = {}

    def find_storage(wanted: _StorageId) -> Storage | UnreadableTensor:
        if not little_endian:
            return _BIG_ENDIAN
        if wanted not in storages:
            try:
                storages[wanted] = Storage(wanted.dtype, *archive.locate(f"data/{wanted.key}"))
            except LayoutError as error:
                storages[wanted] = UnreadableTensor(f"cannot be read: {error}")
        return storages[wanted]

    return pickles.load(archive.read("data.pkl"), _builders(find_storage))


def _read_legacy(window: Window) -> Any:
    """Nothing says where the pickles end, and the storages are found only after them. So the tree is read twice."""
    sizes: dict[str, int] = {}

    def note_size(wanted: _StorageId) -> Storage:
        return Storage(wanted.dtype, 0, sizes.setdefault(wanted.key, wanted.size), 0)

    length = min(1 << 16, window.size)
    while True:
        data = window.read(0, length)
        try:
            _, at = pickles.load_from(data, 0)
            _, at = pickles.load_from(data, at)
            machine, tree_start = pickles.load_from(data, at)
            _, at = pickles.load_from(data, tree_start, _builders(note_size))
            keys, at = pickles.load_from(data, at)
            break
        except pickles.TruncatedPickle:
            if length == window.size:
                raise
            if length == MAX_READ:
                raise LayoutError(f"its pickle is larger than the limit of {MAX_READ:,} bytes") from None
            length = min(8 * length, window.size, MAX_READ)

    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys) or sorted(keys) != sorted(sizes):
        raise LayoutError("its list of storages is damaged")
    offsets = {}
    for key in keys:
        offsets[key] = window.start + at + _COUNT_BYTES
        at += _COUNT_BYTES + sizes[key]
    if at > window.size:
        raise LayoutError(f"the file is truncated: it has {window.size} bytes, but its storages end at byte {at}")
    little_endian = isinstance(machine, dict) and machine.get("little_endian", True)

    def find_storage(wanted: _StorageId) -> Storage | UnreadableTensor:
        return Storage(wanted.dtype, offsets[wanted.key], sizes[wanted.key], 0) if little_endian else _BIG_ENDIAN

    return pickles.load_from(data, tree_start, _builders(find_storage))[0]
