"""Files that name other files: Hugging Face's index and MindSpore's `param_name_map.json`."""

import json
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from layoutmath.checkpoint.parsing import as_name, blame, expect, parse_json, read_limited
from layoutmath.errors import LayoutError


def below(folder: Path, name: object) -> Path:
    """The file that `name` means, if the name stays inside `folder`."""
    relative = PurePosixPath(as_name(name))
    too_long = len(relative.parts) > 8 or any(len(part.encode()) > 255 for part in relative.parts)
    if relative.is_absolute() or ".." in relative.parts or "\0" in str(relative) or too_long:
        raise LayoutError(f"the file name {name!r:.200} does not stay inside the checkpoint")
    return folder / relative


def named_file(index: Path, name: object, tensor: str) -> Path:
    """A file that an index names. A link may lead to wherever the index itself is really kept, as in a hub cache."""
    path = below(index.parent, name)
    if not path.is_file():
        raise LayoutError(f"the file {name!r}, which holds {tensor!r}, is missing")
    homes = [index.parent.resolve(), index.resolve().parent]
    homes += [folder.parent / "blobs" for folder in homes[0].parents if folder.name == "snapshots"]
    if not any(path.resolve().is_relative_to(home) for home in homes):
        raise LayoutError(
            f"the file {name!r} is a link to {path.resolve()}, outside the checkpoint;"
            f" if you trust it, keep {index.name} there too and link to both"
        )
    return path


def read(path: Path) -> dict[str, Path]:
    """The file of each tensor."""
    with blame(path):
        table = parse_json(read_limited(path))
        files: dict[str, Path] = {}
        found = {}
        for tensor, name in expect(table.get("weight_map", table), dict, "weight_map").items():
            if expect(name, str, f"the file of {tensor!r}") not in files:
                files[name] = named_file(path, name, tensor)
            found[tensor] = files[name]
    return found


def encode(files: Mapping[str, str], total_size: int) -> bytes:
    return json.dumps({"metadata": {"total_size": total_size}, "weight_map": dict(files)}, indent=2).encode() + b"\n"
