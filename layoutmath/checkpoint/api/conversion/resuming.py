"""All that the output of a conversion depends on. A run resumes another only if none of it has changed."""

from collections.abc import Mapping
from functools import partial

import layoutmath
from layoutmath.checkpoint import sharding as shardings
from layoutmath.checkpoint.api.conversion.steps import Conversion
from layoutmath.checkpoint.contents.metadata import CONFIG
from layoutmath.checkpoint.sharding import Spec
from layoutmath.checkpoint.sinks.files import Writer
from layoutmath.checkpoint.sinks.journal import Journal
from layoutmath.checkpoint.storage.base import Location


def journal_for(conversion: Conversion, writer: Writer, *, mode: int, checksums: bool, resume: bool) -> Journal:
    flags = {
        "--format": writer.format.name,
        "--only": conversion.only,
        "--dtype": conversion.dtype,
        "--dequantize": conversion.dequantize,
        "--rank": conversion.rank,
        "--skip": sorted(conversion.skip.names),
        "--keep-dtype": sorted(conversion.keep_dtype.names),
        "--mode": mode,
        "--no-copies": conversion.copies,
        "--max-file-size": conversion.max_file_size,
        "--no-checksums": checksums,
    }
    location = writer.output.source._origin.location
    assert location is not None
    folder = f"{location if location.is_dir() else location.parent}/".removeprefix("./")
    describe = partial(_describe, writer, folder, conversion.src, conversion.dst, flags)
    return Journal(describe, folder, resume=resume)


def _describe(writer: Writer, folder: str, src: Spec, dst: Spec, flags: Mapping[str, object]) -> dict[str, object]:
    """Files go by their names in the source, which another host may have elsewhere."""
    origin = writer.output.source._origin
    files = {str(file).removeprefix(folder): file.location for file in origin.files} | dict(writer.output.side_files)
    if origin.model is not None:
        files.setdefault(CONFIG, origin.model / CONFIG)
    return {
        "the version of layoutmath": layoutmath.__version__,
        **flags,
        **{f"the source's {name}": _stamp(location) for name, location in files.items()},
        "--from": shardings.content_of(src, origin.model),
        "--to": shardings.content_of(dst, origin.config or origin.model),
        "what is to be written": writer.digest(),
    }


def _stamp(location: Location) -> object:
    entry = location.entry()
    return entry and (entry.size, entry.stamp)
