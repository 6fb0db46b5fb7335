"""torch's Distributed Checkpoint as sharded safetensors: each file's header notes where its shards belong."""

import re
import warnings
from collections.abc import Collection

from layoutmath.checkpoint.contents.dtypes import Dtype
from layoutmath.checkpoint.contents.metadata import Checkpoint, Tensor
from layoutmath.checkpoint.formats.base import Format, Source
from layoutmath.checkpoint.formats.common.boxed import StoredBox, boxed_tensor
from layoutmath.checkpoint.formats.containers import safetensors
from layoutmath.checkpoint.formats.containers.torch_tensors import in_values
from layoutmath.checkpoint.parsing import as_shape, blame, expect, listing, parse_json
from layoutmath.checkpoint.storage.base import Location
from layoutmath.errors import LayoutError

SHARD_FILE = re.compile(r"shard-(\d{1,9})-model-(\d{1,9})-of-(\d{1,9})\.safetensors", re.IGNORECASE)
SHARDING_INFO = "DCP_SHARDING_INFO"


def _shard_files(folder: Location) -> dict[Location, re.Match[str]]:
    return {file: match for file in folder.files("shard-*") if (match := SHARD_FILE.fullmatch(file.name))}


class DcpSafetensors(Format):
    name = "dcp-safetensors"

    def detect(self, location: Location) -> bool:
        return location.is_dir() and bool(_shard_files(location))

    def read(self, source: Source) -> Checkpoint:
        source.refuse_layouts("a torch checkpoint")
        folder, files = source.location, _shard_files(source.location)
        source.explain(folder.files(".metadata", "*.index.json"))
        shards: dict[str, list[tuple[Dtype, StoredBox]]] = {}
        for location in files:
            contents = safetensors.read(source.open(location))
            for name in filter(source.wanted, contents.unreadable):
                raise LayoutError(contents.unreadable[name])
            with blame(location):
                info = parse_json(contents.notes.get(SHARDING_INFO, "{}").encode(errors="replace"))
                for row, name in enumerate(contents.names):
                    if source.wanted(name):
                        entry = expect(info.get(name), dict, f"the {SHARDING_INFO} of {name!r}")
                        offsets = as_shape(entry.get("saved_offsets"), f"saved_offsets of {name!r}")
                        dtype, shape = contents.specs[contents.spec_of[row]]
                        box = StoredBox(in_values(dtype, offsets), shape, contents.table.address(row))
                        shards.setdefault(name, []).append((dtype, box))
        found = Checkpoint(folder.path, self.name, {})
        for name, own in shards.items():
            with blame(f"{folder}: tensor {name!r}"):
                found.tensors[name] = _tensor(name, own)
        _warn_of_gaps(folder, files.values())
        return found


def _warn_of_gaps(folder: Location, names: Collection[re.Match[str]]) -> None:
    """A rank writes no file for a part of which it has nothing, so a gap in the numbers need not be a loss."""
    ranks, parts, counts = ({int(name[field]) for name in names} for field in (1, 2, 3))
    if len(counts) > 1:
        raise LayoutError(f"{folder} has parts of {listing(sorted(counts))} files, from different saves; keep one")
    for what, present, last in (("shard", ranks, len(ranks)), ("model", parts, min(*counts, len(parts) + 1000))):
        if absent := [number for number in range(1, last + 1) if number not in present]:
            message = f"{folder}: no file is numbered {what} {listing(absent)}; any tensor that only it held is missing"
            warnings.warn(message, stacklevel=3)


def _tensor(name: str, shards: list[tuple[Dtype, StoredBox]]) -> Tensor:
    """The whole shape is not stored, so it is taken to end where the furthest shard does."""
    first_dtype, first = shards[0]
    for dtype, box in shards:
        if dtype != first_dtype or not len(box.offsets) == len(box.sizes) == len(first.sizes):
            raise LayoutError(
                f"it is {first_dtype.name} {first.sizes} in {first.address[0]},"
                f" but {dtype.name} {box.sizes} at {box.offsets} in {box.address[0]}"
            )
    ends = [[start + size for start, size in zip(box.offsets, box.sizes, strict=True)] for _, box in shards]
    shape = as_shape([max(column) for column in zip(*ends, strict=True)])
    return boxed_tensor(name, first_dtype, shape, [box for _, box in shards])


FORMAT = DcpSafetensors()
