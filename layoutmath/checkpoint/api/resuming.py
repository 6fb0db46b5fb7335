"""All that the output of a conversion depends on. A run resumes another only if none of it has changed."""

from collections.abc import Mapping
from functools import partial

import layoutmath
from layoutmath.checkpoint import casting
from layoutmath.checkpoint import sharding as shardings
from layoutmath.checkpoint.sharding import Spec
from layoutmath.checkpoint.sinks.files import Writer
from layoutmath.checkpoint.sinks.journal import Journal
from layoutmath.checkpoint.storage.base import Location


def journal_for(writer: Writer, src: Spec, dst: Spec, options: Mapping[str, object], *, resume: bool) -> Journal:
    """`options` are the others that bear on the output, by the names of their arguments."""
    source = writer.output.source
    location = source._origin.location
    assert location is not None
    folder = f"{location if location.is_dir() else location.parent}/".removeprefix("./")
    describe = partial(_describe, writer, folder, src, dst, options)
    return Journal(describe, folder, partial(casting.overflowed, source), resume=resume)


def _describe(writer: Writer, folder: str, src: Spec, dst: Spec, options: Mapping[str, object]) -> dict[str, object]:
    """Files go by their names in the source, which another host may have elsewhere."""
    origin = writer.output.source._origin
    files = {str(file).removeprefix(folder): file.location for file in origin.files} | dict(writer.output.side_files)
    if origin.model is not None:
        files.setdefault("config.json", origin.model / "config.json")
    return {
        "the version of layoutmath": layoutmath.__version__,
        **{f"--{name.replace('_', '-')}": value for name, value in options.items()},
        **{f"the source's {name}": _stamp(location) for name, location in files.items()},
        "--from": shardings.content_of(src, origin.model),
        "--to": shardings.content_of(dst, origin.config or origin.model),
        "what is to be written": writer.digest(),
    }


def _stamp(location: Location) -> object:
    entry = location.entry()
    return entry and (entry.size, entry.stamp)
