"""The base of formats whose files are named arrays: one file, several with an index, or some for each rank.

A subclass says how one file is read and laid out. Finding the files, the layouts across ranks, and the manifest that
goes with what we write are the same for all.
"""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from layoutmath.checkpoint.contents.chunks import File
from layoutmath.checkpoint.contents.metadata import Checkpoint, Contents, Opaque, Origin
from layoutmath.checkpoint.formats import DEFAULT, FORMATS
from layoutmath.checkpoint.formats.base import FileLayout, Format, Output, Source
from layoutmath.checkpoint.formats.common import folders, index, manifest
from layoutmath.checkpoint.parsing import listing
from layoutmath.checkpoint.planner import CheckpointPlan
from layoutmath.checkpoint.sharding.assemble import assemble
from layoutmath.checkpoint.storage.base import Location
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Batches, Ints, positions_by_value

STEM = "model"
# Names that loaders look for, beside `model`: PEFT's, diffusers', OpenCLIP's, Mistral's; and variants, as `model.fp16`.
_LOADERS_STEMS = (STEM, "adapter_model", "diffusion_pytorch_model", "open_clip_model", "consolidated")
_LOADERS_STEM = re.compile(rf"({'|'.join(_LOADERS_STEMS)})(\.[\w-]{{1,32}})?")


class WeightFiles(Format):
    suffix: str
    keeps_notes = True
    standard_stems: Sequence[str] = _LOADERS_STEMS
    has_parts = False  # whether whole tensors may go into several files, with an index

    def read_file(self, file: File) -> Contents:
        raise NotImplementedError

    def lay_out_files(self, output: Output, files: Mapping[str, Ints]) -> list[FileLayout]:
        """`files` has the items of each file, by its name."""
        raise NotImplementedError

    def holds(self, value: object) -> bool:
        """Whether its files can hold a value that is no tensor."""
        return False

    def values_of(self, source: Checkpoint) -> dict[str, Any]:
        """The values that the output keeps, in its files or in the manifest."""
        return {name: value for name, value in source.values.items() if not isinstance(value, Opaque)}

    # Reading

    def detect(self, location: Location) -> bool:
        if not location.is_dir():
            return True
        homes = [location, *folders.rank_folders(location).values()]
        found = (file for home in homes for file in folders.weight_files(home))
        return bool(self._indexes(location)) or any(file.matches(f"*{self.suffix}") for file in found)

    def read(self, source: Source) -> Checkpoint:
        if (found := self._index(source)) is not None:
            return finish_reading(source, self.name, {0: self.read_indexed(source, found)})
        files = self._files_by_rank(source)
        first = next(iter(files.values()))[0]
        check_lone_rank(source, first)
        source.origin.stem = folders.stem_of(first)
        parts = iter(source.read_each(self.read_file, chain.from_iterable(files.values())))
        ranks = {rank: list(islice(parts, len(own))) for rank, own in files.items()}
        return finish_reading(source, self.name, ranks)

    def weight_files(self, folder: Location) -> list[Location]:
        return folders.weight_files(folder)

    def _standard(self, files: Sequence[Location], ending: str) -> list[Location]:
        """The one to read among others, if any has a name that a loader looks for."""
        return [file for stem in self.standard_stems for file in files if file.matches(stem + ending)][:1]

    def _indexes(self, folder: Location) -> list[Location]:
        """That of a variant, such as `fp16`, counts only if the folder does not have the model itself."""
        has_model = self._standard(self.weight_files(folder), self.suffix)
        return folder.files(f"*{self.suffix}.index.json") or (
            [] if has_model else folder.files(f"*{self.suffix}.index.*.json")
        )

    def _index(self, source: Source) -> Location | None:
        if not source.location.is_dir():
            return source.location if source.location.matches("*.json") else None
        found = self._indexes(source.location)
        chosen = self._standard(found, f"{self.suffix}.index.json") or found
        if len(chosen) > 1:
            raise LayoutError(
                f"{source.location} has several indexes, {listing(file.name for file in found)}; name one"
            )
        return chosen[0] if chosen else None

    def read_indexed(self, source: Source, location: Location) -> list[Contents]:
        source.open(location)
        listed = index.read(location, source.wanted)
        source.origin.stem = index.stem_of(location, self.suffix)
        for stem in (STEM, source.origin.stem):
            whole = location.parent / f"{stem}{self.suffix}"
            if source.location.is_dir() and whole.is_file() and whole not in listed:
                raise LayoutError(
                    f"{source.location} has both {whole.name} and {location.name}, so one may be stale; name one"
                )
        everything = set().union(*listed.values())
        parts = source.read_each(self.read_file, listed)
        for (file, names), contents in zip(listed.items(), parts, strict=True):
            own = set(names)
            for name in filter(source.wanted, own.difference(contents.names, contents.unreadable)):
                raise LayoutError(f"{file} lacks tensor {name!r}, which the index puts there")
            if elsewhere := everything.intersection(contents.names) - own:
                warnings.warn(
                    f"ignoring {listing(sorted(elsewhere))} in {file}, since the index names another file", stacklevel=2
                )
                contents.keep([row for row, name in enumerate(contents.names) if name not in elsewhere])
        if not parts:
            raise LayoutError(f"{source.location} has no weight files")
        return parts

    def _files_by_rank(self, source: Source) -> dict[int, list[Location]]:
        folder = source.location
        if not folder.is_dir():
            return {0: [folder]}
        found = {rank: own for rank, home in folders.rank_folders(folder).items() if (own := self.weight_files(home))}
        if not found:
            found = {0: self.weight_files(folder)}
            standard = self._standard(found[0], self.suffix)
            if standard and (others := [file for file in found[0] if file not in standard]):
                names = listing(file.name for file in others)
                warnings.warn(f"{folder}: taking {standard[0].name}, and not {names}", stacklevel=2)
                source.explain(others)
                found = {0: standard}
        choice = folders.choose_files(folder, found)
        if choice.others:
            chosen = next(own for own in choice.files.values() if own[0].parent == choice.others[0][0].parent)
            self._check_same_model(chosen, choice.others[0])
            source.explain(file for parts in choice.others for file in parts)
            warnings.warn(choice.warning, stacklevel=2)
        source.origin.step += choice.step
        return choice.files

    def _check_same_model(self, chosen: Sequence[Location], other: Sequence[Location]) -> None:
        """Steps have the same names. Numbered files that share none are the parts of one model."""
        try:
            ours, theirs = ({*self.read_file(File(parts[0])).names} for parts in (chosen, other))
        except LayoutError:  # such as a step that was never finished
            return
        if ours and theirs and ours.isdisjoint(theirs) and len(chosen) == len(other) == 1:
            raise LayoutError(
                f"{other[0]} and {chosen[0]} have no tensor in common, so they are parts of a model and not steps;"
                f" to join them, name them {STEM}_part0{self.suffix}, {STEM}_part1{self.suffix} and so on"
            )

    # Writing

    def keeps_shards(self, plan: CheckpointPlan) -> bool:
        return True

    def lay_out(self, output: Output) -> list[FileLayout]:
        values = self.values_of(output.source)
        _warn_of_losses(self, output, values)
        files = self._by_rank(output) if output.sharding.ranks else self._by_size(output)
        _check_names(output, values)
        return self.lay_out_files(output, files)

    def _by_rank(self, output: Output) -> dict[str, Ints]:
        name = f"{STEM}{self.suffix}"
        if output.only_rank is not None:
            return {name: output.items}
        if output.for_rank is not None:
            return {f"rank_{output.for_rank}/{name}": output.items[output.ranks == output.for_rank]}
        items = {rank: output.items[pairs] for rank, pairs in positions_by_value(output.ranks)}
        return {f"rank_{rank}/{name}": items.get(rank, output.items[:0]) for rank in range(output.sharding.ranks or 1)}

    def _by_size(self, output: Output) -> dict[str, Ints]:
        stem, starts, used = stem_for(output.source._origin), [], 0
        for position, size in enumerate(output.plan.sizes[output.items].tolist()):
            if used and used + size > output.max_file_size:
                starts.append(position)
                used = 0
            used += size
        if not (starts and self.has_parts):
            return {f"{stem}{self.suffix}": output.items}
        parts = np.split(output.items, starts)
        return {f"{stem}-{part:05}-of-{len(parts):05}{self.suffix}": items for part, items in enumerate(parts, 1)}

    def finish(self, output: Output, files: Sequence[FileLayout], crcs: Ints) -> Iterator[tuple[str, bytes]]:
        if not output.sharding.ranks and len(files) > 1:
            homes = {name: file.name for file in files for name in names_of(output, file.items)}
            total = sum(int(file.sizes.sum()) for file in files)
            yield index.name_for(stem_for(output.source._origin), self.suffix), index.encode(homes, total)
        name = manifest.NAME if output.only_rank is None else manifest.RANK_NAME
        yield name, manifest.encode(self._manifest(output, files, crcs))

    def _manifest(self, output: Output, files: Sequence[FileLayout], crcs: Ints) -> manifest.Manifest:
        plan, origin = output.plan, output.source._origin
        tensors = Batches(tensor.name for tensor, _, _ in plan.placed)
        records: dict[str, manifest.Record] = {}
        shared = [manifest.Record(kind.dtype, kind.shape, (placement,)) for kind, placement in plan.grouping.keys]
        for (tensor, _, placement), batch in zip(plan.placed, plan.grouping.batch_of.tolist(), strict=True):
            earlier = records.get(tensor.name)  # on another stage
            records[tensor.name] = (
                shared[batch] if earlier is None else earlier._replace(placements=(*earlier.placements, placement))
            )
        listed = {}
        for number, file in enumerate(files):
            if output.only_rank is None:
                rank, name = number if output.sharding.ranks else 0, file.name
            else:
                rank, name = output.only_rank, f"rank_{output.only_rank}/{file.name}"
            items = file.items[file.starts == 0]
            listed[name] = manifest.ListedFile(rank, tensors.batch_of[plan.placed_of[items]], crcs[items])
        return manifest.Manifest(
            output.sharding.ranks,
            records,
            {tensor.name: name for tensor, name, _ in plan.placed if name != tensor.name},
            listed,
            self.values_of(output.source),
            stem_for(origin),
            list(output.side_files),
            dict(output.provenance),
            origin.structure,
            {alias: owner for alias, owner in origin.ties.items() if alias in records and owner in records},
        )


def format_of(file: Location) -> WeightFiles:
    """The one that reads a weight file."""
    entries = [entry for entry in FORMATS if entry.suffix and file.matches(f"*{entry.suffix}")]
    found = (entries or [entry for entry in FORMATS if entry.name == DEFAULT])[0].load()
    assert isinstance(found, WeightFiles)
    return found


def stem_for(origin: Origin) -> str:
    """What to call the files of the whole model."""
    return origin.stem if _LOADERS_STEM.fullmatch(origin.stem) else STEM


def names_of(output: Output, items: Ints) -> list[str]:
    """The name of each item in its file."""
    placed = output.plan.placed
    return [placed[number].name for number in output.plan.placed_of[items].tolist()]


def join_files(source: Source, ranks: Mapping[int, Sequence[Contents]]) -> dict[int, Contents]:
    """The files of each rank as one. Notes that all the files agree on go to the source's origin."""
    joined = {}
    for rank, parts in ranks.items():
        joined[rank] = contents = Contents.join(parts)
        if len(parts) > 1 and len(set(contents.names)) < len(contents.names):
            rows: dict[str, int] = {}
            for row, name in enumerate(contents.names):
                if rows.setdefault(name, row) != row and source.wanted(name):
                    first, second = (contents.table.address(at)[0] for at in (rows[name], row))
                    raise LayoutError(f"tensor {name!r} is in both {first} and {second}")

    files = [part for parts in ranks.values() for part in parts]
    for part in files:
        source.origin.keys |= part.keys
        source.origin.ties |= part.ties
    for key, note in {key: note for part in files for key, note in part.notes.items()}.items():
        others = [part.notes.get(key) for part in files]
        # safetensors notes a tied name under its own, in the one file that has the tensor.
        is_tie = set(others) <= {note, None} and any(note in part.names for part in files if key in part.notes)
        if set(others) == {note} or is_tie:
            source.origin.notes[key] = note
        else:
            source.origin.lost_notes.append(key)
    return joined


def finish_reading(source: Source, format: str, ranks: Mapping[int, Sequence[Contents]]) -> Checkpoint:
    """The checkpoint in these files, by the layouts that the caller gave."""
    joined, sharding = join_files(source, ranks), source.sharding()
    checkpoint = assemble(source.location.path, format, joined, sharding, source.wanted, source.partial)
    if not any(contents.names or contents.values or contents.unreadable for contents in joined.values()):
        raise LayoutError(f"{source.origin.files[-1]} holds nothing")
    sharding.check_shards(checkpoint)
    warn_of_missing_names(checkpoint, sharding.label)
    return checkpoint


def warn_of_missing_names(checkpoint: Checkpoint, label: str) -> None:
    if checkpoint._origin.missing_names and not checkpoint._origin.missing_ranks:
        warnings.warn(f"{label} lists {listing(checkpoint._origin.missing_names)}, which no file has", stacklevel=2)


def check_lone_rank(source: Source, first: Location) -> None:
    """Without layouts, only the files of a job with one rank can be read. Nothing shows that it had no more."""
    folder = source.location
    if source.spec is not None or folder == first:
        return
    home = first if first.parent == folder else first.parent
    if home == first and (folders.RANK_FOLDER.fullmatch(folder.name) or not folders.names_a_rank(first.name)):
        return
    if home != first and set(folders.rank_folders(folder)) != {0}:
        raise LayoutError(
            f"{folder} has a folder for each rank, but nothing tells their layouts;"
            f" give the job's strategy or a rule file with {source.option}"
        )
    warnings.warn(
        f"{folder} has only {'one rank' if home == first else 'rank 0'}, and nothing tells its layouts, so its tensors"
        f" are taken to be whole. If the job had more ranks, bring them and give {source.option}; if not, name"
        f" {home} itself",
        stacklevel=2,
    )


def _warn_of_losses(format: WeightFiles, output: Output, values: Mapping[str, Any]) -> None:
    origin = output.source._origin
    if lost := [name for name in output.source.values if name not in values]:
        warnings.warn(f"no output can hold pickled objects, so these are left out: {listing(lost, 1000)}", stacklevel=2)
    aside = [name for name, value in values.items() if not format.holds(value)]
    if aside and origin.location is not None:  # a job that saves its own values gets them back from `load`
        warnings.warn(
            f"{format.name} cannot hold {listing(aside, 1000)}; only {manifest.NAME} keeps them", stacklevel=2
        )
    if origin.lost_notes:
        warnings.warn(
            f"the source's files do not all have the same note {listing(origin.lost_notes)} in their headers,"
            " so it is left out",
            stacklevel=2,
        )
    if output.side_files and origin.stem and stem_for(origin) != origin.stem and not origin.step:
        warnings.warn(
            f"the weights of {origin.stem!r} are written as {STEM!r}; rename them if a loader looks for that name",
            stacklevel=2,
        )


def _check_names(output: Output, values: Mapping[str, Any]) -> None:
    """No rank may get two things under one name."""
    placed = output.plan.placed
    names = Batches([*(name for _, name, _ in placed), *values])
    if len(names.keys) == len(placed) + len(values):
        return
    is_value = np.array([name in values for name in names.keys])
    entries = output.plan.placed_of[output.items]
    keys = output.ranks * len(names.keys) + names.batch_of[entries]
    order = np.argsort(keys, kind="stable")
    twice = np.flatnonzero(np.diff(keys[order]) == 0)
    with_value = np.flatnonzero(is_value[names.batch_of[entries]])
    if len(twice) or len(with_value):
        pair = order[twice[0] : twice[0] + 2] if len(twice) else with_value[:1]
        clashing = [repr(placed[entries[one]].tensor.name) for one in pair]
        both = " and ".join(clashing) if len(twice) else f"{clashing[0]} and a value"
        raise LayoutError(
            f"{output.sharding.label} would give {both} one name on rank {output.ranks[pair[0]]},"
            f" {placed[entries[pair[0]]].name!r}"
        )
