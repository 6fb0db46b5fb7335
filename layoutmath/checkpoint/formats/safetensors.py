"""safetensors files, as Hugging Face's libraries and MindSpore write them, with what each notes in their headers."""

import re
from collections.abc import Mapping

import numpy as np

from layoutmath.checkpoint.contents import dtypes
from layoutmath.checkpoint.contents.checksums import Checksums, Literal, Span
from layoutmath.checkpoint.contents.chunks import File
from layoutmath.checkpoint.contents.metadata import Contents
from layoutmath.checkpoint.formats.base import FileLayout, Output
from layoutmath.checkpoint.formats.common import folders
from layoutmath.checkpoint.formats.common.weight_files import WeightFiles, names_of
from layoutmath.checkpoint.formats.containers import safetensors as container
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Batches, Ints

_INT8 = dtypes.BY_NAME["int8"]
_INT4 = "Int4"  # noted under a tensor's name, it makes int8 MindSpore's pairs of 4-bit integers
# These describe the file that they are in, and would be false of any other.
_OF_ONE_FILE = ("remove_redundancy", "DCP_SHARDING_INFO", "DCP_VERSION")


class Safetensors(WeightFiles):
    name, suffix, has_parts = "safetensors", ".safetensors", True

    def read_file(self, file: File) -> Contents:
        contents = container.read(file)
        file.array_starts = contents.table.offsets
        if (crc := contents.notes.pop("crc_num", None)) is not None:
            file.checksums = _mindspore_checksum(file, contents, crc)
        for key in _OF_ONE_FILE:
            contents.notes.pop(key, None)
        if _INT4 in contents.notes.values():
            _mark_int4(contents)
        return contents

    def lay_out_files(self, output: Output, files: Mapping[str, Ints]) -> list[FileLayout]:
        plan, notes = output.plan, _notes(output)
        specs = Batches((target.dtype, target.shape) for target in plan.targets)
        stored = [(_INT8 if dtype is dtypes.QINT4X2 else dtype, shape) for dtype, shape in specs.keys]
        is_int4 = np.array([dtype is dtypes.QINT4X2 for dtype, _ in specs.keys], bool)
        headers: dict[tuple[bytes, bytes], bytes] = {}  # the ranks of a stage have the same one, as a rule
        layouts = []
        for name, items in files.items():
            spec_of = specs.batch_of[plan.target_of[items]]
            key = plan.placed_of[items].tobytes(), spec_of.tobytes()
            if key not in headers:
                own_notes = notes | dict.fromkeys(names_of(output, items[is_int4[spec_of]]), _INT4)
                headers[key] = container.header(names_of(output, items), stored, spec_of, own_notes)
            layouts.append(FileLayout.of(name, headers[key], items, len(headers[key]), plan.sizes[items]))
        return layouts


def _notes(output: Output) -> dict[str, str]:
    """`format` says whose conventions the weights follow. torch's and MindSpore's are the same, so the target picks."""
    notes = dict(output.source._origin.notes)
    if notes.get("format", "pt") in ("pt", "ms"):
        notes["format"] = output.sharding.framework or "pt"
    # With this note, MindSpore makes its ranks fetch from each other what their files lack.
    if output.lacks_replicas:
        notes["remove_redundancy"] = "True"
    return notes


def _mark_int4(contents: Contents) -> None:
    specs = [contents.specs[spec] for spec in contents.spec_of]
    for row, name in enumerate(contents.names):
        if contents.notes.get(name) == _INT4 and specs[row][0] is _INT8:
            del contents.notes[name]
            specs[row] = dtypes.QINT4X2, specs[row][1]
    marked = Batches(specs)
    contents.specs, contents.spec_of = marked.keys, marked.batch_of


def _mindspore_checksum(file: File, contents: Contents, crc: str) -> Checksums | None:
    """One CRC over every name, in sorted order, and Python's `bytes` of its array."""
    if not (crc.isascii() and crc.isdigit() and len(crc) <= 10):
        raise LayoutError(f"{file}: crc_num is {crc!r:.40}, which is no CRC-32")
    if contents.unreadable:
        return None
    starts, stops = contents.table.offsets, contents.table.offsets + contents.sizes()
    parts: list[Span | Literal] = []
    for row in sorted(range(len(starts)), key=contents.names.__getitem__):
        span = int(starts[row]), int(stops[row])
        dtype, shape = contents.specs[contents.spec_of[row]]
        parts.append(Literal.of(contents.names[row].encode()))
        if shape == () and dtype.name.startswith(("int", "uint")):  # `bytes(n)` is n zeros
            parts.append(Literal.zeros(int.from_bytes(file.read_bytes(span[0], span[1] - span[0]), "little") % 2**62))
        else:
            parts.append(span)
    sums = Checksums(str(file), starts, stops, np.array([int(crc)]), joined=parts)
    if _may_be_transformed(file):
        sums.may_be_stale = True
        sums.advice = "the file is damaged, unless MindSpore's transform_checkpoints wrote it, which copies the old one"
    return sums


def _may_be_transformed(file: File) -> bool:
    """MindSpore names what it transforms `rank_N/PREFIXN`, and keeps the notes of some file that went into it."""
    stem, rank = file.location.path.stem, folders.RANK_FOLDER.fullmatch(file.location.parent.name)
    is_part = re.fullmatch("part[0-9]+", stem) is not None
    return is_part or (rank is not None and stem.endswith(rank[1]) and not folders.names_a_step(stem))


FORMAT = Safetensors()
