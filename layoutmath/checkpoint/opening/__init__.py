"""Open a checkpoint: choose its step, tell its format from its files, and have that read the table of contents.

`side_files` accounts for the files beside it that hold no tensors.
"""

import fnmatch
import os
import re
import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from layoutmath.checkpoint import sharding
from layoutmath.checkpoint.contents.chunks import File, Ranges, Reader
from layoutmath.checkpoint.contents.metadata import Checkpoint, Origin
from layoutmath.checkpoint.formats import FORMATS
from layoutmath.checkpoint.formats.base import Format, Source
from layoutmath.checkpoint.formats.common import folders
from layoutmath.checkpoint.parsing import listing
from layoutmath.checkpoint.sharding.assemble import Wanted
from layoutmath.checkpoint.storage import PathLike, locate
from layoutmath.checkpoint.storage.base import Location
from layoutmath.checkpoint.storage.local import LOCAL
from layoutmath.errors import LayoutError
from layoutmath.models.batches import distinct, starts_of

_BLOCK = 1024  # bytes of one sample of a file, which is to tell it from another step's
_SAMPLES, _SAMPLED_ARRAYS = 64, 256
_NEWEST_BY_NAME = ("*final*", "*last*", "*latest*")
_MODEL_MARKS = ("*config*.json", "tokenizer*")


class Skip:
    """The caller's globs of names to leave out. Called with a name, it says whether that is wanted."""

    def __init__(self, patterns: Collection[str], argument: str = "skip") -> None:
        self.flag = f"--{argument.replace('_', '-')}"
        patterns = [patterns] if isinstance(patterns, str) else list(patterns)
        if odd := [pattern for pattern in patterns if not isinstance(pattern, str)]:
            raise TypeError(f"{argument} must be glob patterns, not {type(odd[0]).__name__} {odd[0]!r:.40}")
        self.names = set(patterns)  # a name stands for itself, even if it has brackets
        self.globs = {glob: re.compile(fnmatch.translate(glob)) for glob in patterns if re.search(r"[*?\[]", glob)}
        self.unused = dict.fromkeys(patterns)
        self.skipped: set[str] = set()

    @property
    def has_matched(self) -> bool:
        return len(self.unused) < len(self.names)

    def __call__(self, name: str) -> bool:
        if not self.names:
            return True
        matching = [glob for glob, expression in self.globs.items() if expression.match(name)]
        for pattern in (name, *matching):
            self.unused.pop(pattern, None)
        if matching or name in self.names:
            self.skipped.add(name)
        return name not in self.skipped

    def warn_of_unused(self, *checkpoints: Checkpoint) -> None:
        if self.unused and not any(checkpoint._origin.missing_ranks for checkpoint in checkpoints):
            examples = listing((name for checkpoint in checkpoints for name in checkpoint.tensors), 2)
            warnings.warn(
                f"{self.flag} {listing(self.unused)} matches nothing; the names are like {examples}", stacklevel=3
            )


def open_checkpoint(
    path: PathLike,
    spec: sharding.Spec,
    model: PathLike | None,
    wanted: Wanted,
    *,
    partial: bool = False,
    outline: bool = False,
    option: str = "--from",
    needs_optimizer: bool = False,
) -> Checkpoint:
    """The arguments are those of a `Source`."""
    given = locate(path)
    if not (given.is_dir() or given.is_file()):
        raise LayoutError(given.store.explain_absence(given.path))
    origin = Origin()
    location = _choose_step(given, origin) if given.is_dir() and not holds_checkpoint(given) else given
    format = detect(location)
    if format is None:
        raise LayoutError(f"{location} has no weight files")
    source = Source(location, model_folder(location, model), wanted, spec, option, partial, outline, origin)
    source.needs_optimizer = needs_optimizer
    checkpoint = format.read(source)
    if location.store is not LOCAL:
        checkpoint.path = location.store.show(Path(checkpoint.path))
    check_unchanged(source.origin)
    checkpoint._origin = replace(
        source.origin,
        given=given if given.is_dir() else source.location,
        location=source.location,
        model=source.model,
        missing_ranks=checkpoint._origin.missing_ranks,
        missing_names=checkpoint._origin.missing_names,
    )
    if source.applied is not None:
        checkpoint = source.applied.restored(checkpoint)
        checkpoint.tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if wanted(name)}
    return checkpoint


def detect(location: Location) -> Format | None:
    """The format of a folder, or of a file. A file is first offered to those that know its name, and then to all."""
    if location.is_dir():
        homes = [location, *folders.rank_folders(location).values()]
        files = [file for home in homes for file in home.children()]
        candidates = [entry for entry in FORMATS if any(file.matches(*entry.marks) for file in files)]
    else:
        candidates = sorted(FORMATS, key=lambda entry: not location.matches(*entry.marks))
    return next((format for format in (entry.load() for entry in candidates) if format.detect(location)), None)


def holds_checkpoint(folder: Location) -> bool:
    return bool(folders.rank_folders(folder)) or detect(folder) is not None


def model_folder(checkpoint: Location, model: PathLike | None) -> Location:
    """Where `config.json` and the tokenizer are. Ranks that were written one at a time each have them."""
    if model is not None:
        if not (folder := locate(model)).is_dir():
            raise LayoutError(f"the model {os.fspath(model)} is no folder; give the one that has config.json")
        return folder
    if not checkpoint.is_dir():
        return checkpoint.parent
    homes = [checkpoint, *list(folders.rank_folders(checkpoint).values())[:1]]
    return next((home for home in homes if home.files(*_MODEL_MARKS)), checkpoint)


def _choose_step(folder: Location, origin: Origin) -> Location:
    """Of the steps in a folder, such as `checkpoint-500`, the newest that has all the ranks."""
    numbered = [child for child in folder.children() if child.matches("*") and folders.step_numbers(child.name)]
    steps = [child for child in numbered if child.is_dir() and holds_checkpoint(child)]
    if not steps:
        raise LayoutError(f"{folder} has no checkpoint{_what_else(folder)}")
    if len({re.sub(r"[0-9]+", "", step.name) for step in steps}) > 1:
        raise LayoutError(f"{folder} has several checkpoints, {listing(step.name for step in steps)}; name one")
    folders.check_steps(folder, [step.name for step in steps], strict=True)
    _check_unnumbered(folder, steps)

    ranks = {step: sum(map(holds_checkpoint, folders.rank_folders(step).values())) for step in steps}
    # A job may go on with fewer ranks, so only steps that may be unfinished are judged by their rank folders.
    unsure = [step for step in steps if folders.rank_folders(step) and not _appears_whole(step)]
    short = [step for step in unsure if ranks[step] < max(ranks.values())]
    newest = max(steps, key=lambda step: folders.step_numbers(step.name))
    chosen = max(steps, key=lambda step: (step not in short, folders.step_numbers(step.name)))
    others = [step for step in steps if step != chosen]
    if others and chosen.name.isdecimal():
        _check_same_model(chosen, others[-1])
    count = f"{len(steps)} steps" if others else "1 step"
    because = f", since {newest.name} has only {ranks[newest]} of {max(ranks.values())} ranks"
    warnings.warn(f"{folder} has {count}; taking {chosen.name}{because if chosen != newest else ''}", stacklevel=4)
    origin.step = f"{chosen.name} "
    origin.explained.update(others)
    return chosen


def _check_unnumbered(folder: Location, steps: Sequence[Location]) -> None:
    """A trainer's last save may have no number. A link of such a name is just another name for a step."""
    for child in folder.children():
        is_named_newest = child.matches(*_NEWEST_BY_NAME) and child not in steps and not child.is_link()
        if is_named_newest and child.is_dir() and holds_checkpoint(child):
            raise LayoutError(
                f"{folder} has {child.name!r} beside {listing((step.name for step in steps), 2)}, and no number tells"
                " which is the newest; name one"
            )


def _appears_whole(folder: Location) -> bool:
    return any(folder.files(*entry.marks) and entry.load().appears_whole for entry in FORMATS)


def _check_same_model(chosen: Location, other: Location) -> None:
    """Folders that are only numbers may be the parts of a model. Steps have the same names."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            ours, theirs = (open_checkpoint(str(step), None, None, Skip(())).tensors for step in (chosen, other))
        except LayoutError:
            return
    if ours and theirs and ours.keys().isdisjoint(theirs):
        raise LayoutError(
            f"{other} and {chosen} have no tensor in common, so they are not steps of one model; name one"
        )


def _what_else(folder: Location) -> str:
    if (folder / "snapshots").is_dir():
        return f"; of a hub cache, name one of the folders in {folder / 'snapshots'}"
    for entry in FORMATS:
        if parts := folder.files(*entry.others):
            return f"; it has {listing((part.name for part in parts), 2)}, but no {entry.marks[0]}"
    names = [child.name for child in folder.children()]
    return f" in a format that layoutmath reads; it has {listing(names, 4)}" if names else "; it is empty"


def check_unchanged(origin: Origin) -> None:
    """A trainer replaces one file after another. If none has been since they were opened, they are of one save."""
    if origin.files:
        origin.files[0].location.store.refresh()
    for file in origin.files:
        file.check_unchanged()


def provenance(origin: Origin) -> dict[str, Any]:
    """What is the same wherever this source is copied to, whole or in part, and is another for another step."""
    assert origin.location is not None
    folder = origin.location if origin.location.is_dir() else origin.location.parent
    marks: dict[str, Any] = {"step": origin.step.strip()} if origin.step else {}
    for file in origin.files:
        name = "file" if file.location == origin.location else f"file {file.location.path.relative_to(folder.path)}"
        marks[name] = _sample(file)
    return marks


def _sample(file: File) -> int:
    """Blocks all over it; the last ones, where checksums are kept; and the first of its arrays, if few are trained."""
    count = -(-file.size // _BLOCK)
    arrays = np.array(file.array_starts[:: len(file.array_starts) // _SAMPLED_ARRAYS + 1], np.int64) // _BLOCK
    spread, last = np.arange(0, count, count // _SAMPLES + 1), np.arange(max(count - _SAMPLES, 0), count)
    blocks = distinct(np.concatenate([spread, last, arrays, arrays + 1]))
    starts = blocks[blocks < count] * _BLOCK
    sizes = np.minimum(file.size - starts, _BLOCK)
    data = np.empty(sizes.sum(), np.uint8)
    file.read_ranges(Ranges(starts, sizes, starts_of(sizes)[:-1]), data, Reader(0))
    return crc32(data.data)
