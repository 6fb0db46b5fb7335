"""Files that name other files, such as Hugging Face's index."""

import json
import re
import warnings
from collections.abc import Mapping
from pathlib import PurePosixPath

from layoutmath.checkpoint.formats.common import folders
from layoutmath.checkpoint.parsing import MAX_HEADER, as_name, blame, expect, parse_json
from layoutmath.checkpoint.sharding.assemble import Wanted
from layoutmath.checkpoint.storage.base import Location
from layoutmath.errors import LayoutError


def name_for(stem: str, suffix: str) -> str:
    """As Hugging Face's loaders look for it. The variant `model.fp16` has `model.safetensors.index.fp16.json`."""
    base, dot, variant = stem.partition(".")
    return f"{base}{suffix}.index{dot}{variant}.json"


def stem_of(index: Location, suffix: str) -> str:
    """The inverse of `name_for`."""
    return re.sub(rf"{re.escape(suffix)}\.index(?=\.)|\.json$", "", index.name, flags=re.IGNORECASE)


def below(folder: Location, name: object) -> Location:
    """The file that `name` means, if the name stays inside `folder`."""
    relative = PurePosixPath(as_name(name))
    too_long = len(relative.parts) > 8 or any(len(part.encode()) > 255 for part in relative.parts)
    if relative.is_absolute() or ".." in relative.parts or "\0" in str(relative) or too_long:
        raise LayoutError(f"the file name {name!r:.200} does not stay inside the checkpoint")
    return folder / str(relative)


def named_file(index: Location, name: object, tensor: str) -> Location:
    """A file that an index names, for `tensor` among others."""
    file = below(index.parent, name)
    if not file.is_file():
        raise LayoutError(f"the file {name!r}, which holds {tensor!r}, is missing")
    file.store.check_named(file.path, index.path)
    return file


def read(index: Location, wanted: Wanted) -> dict[Location, list[str]]:
    """The names in each file. A file may be missing if none of its names is wanted, and is then left out."""
    with blame(index):
        table = parse_json(index.read_all(MAX_HEADER))
        by_name: dict[str, list[str]] = {}
        for tensor, name in expect(table.get("weight_map", table), dict, "weight_map").items():
            if not isinstance(name, str):
                expect(name, str, f"the file of {tensor!r}")
            by_name.setdefault(name, []).append(tensor)
        if gap := folders.missing_parts([below(index.parent, name) for name in by_name]):
            warnings.warn(f"{index} does not list all parts, so tensors may be missing: {gap}", stacklevel=2)
        files: dict[Location, list[str]] = {}
        for name, tensors in by_name.items():
            example = next(filter(wanted, tensors), None)
            if example is not None or below(index.parent, name).is_file():
                files.setdefault(named_file(index, name, example or tensors[0]), []).extend(tensors)
    return files


def encode(files: Mapping[str, str], total_size: int) -> bytes:
    return json.dumps({"metadata": {"total_size": total_size}, "weight_map": dict(files)}, indent=2).encode() + b"\n"
