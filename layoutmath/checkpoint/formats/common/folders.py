"""Rank folders and weight files among whatever else a folder has, and which of several training steps to take."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from layoutmath.checkpoint.formats import FORMATS
from layoutmath.checkpoint.parsing import listing
from layoutmath.checkpoint.storage.base import Location
from layoutmath.errors import LayoutError

RANK_FOLDER = re.compile(r"rank_([0-9]{1,9})", re.IGNORECASE)

_RANK_WORD = re.compile(r"rank[_-]?[0-9]+")
_ONE_RANK = re.compile(r"world_size[_-]?1(?![0-9])")
_PART = re.compile(r"(_part(?P<number>[0-9]{1,9})|-(?P<part>[0-9]{1,9})-of-(?P<count>[0-9]{1,9}))$", re.IGNORECASE)
_NAMES_A_STEP = re.compile(r"-[0-9]+_[0-9]+(?![0-9])|(step|iter|epoch)[a-z_=-]*[0-9]")
_MAY_BE_A_STEP = re.compile(r"(^|(checkpoint|ckpt|save|snapshot)[_=-]?)[0-9]")  # or else a rank's number

Saves = dict[str, list[Location]]  # the parts of each save, by its stem in lower case


class Choice(NamedTuple):
    """The files to read for each rank. If there were other steps: their files, the chosen one, and what to say."""

    files: dict[int, list[Location]]
    others: Sequence[Sequence[Location]] = ()  # the parts of each save, the first rank's first
    step: str = ""
    warning: str = ""


def weight_files(folder: Location) -> list[Location]:
    """MindSpore keeps its strategies beside the weights, with the same suffix."""
    found = folder.files(*(f"*{entry.suffix}" for entry in FORMATS if entry.suffix))
    return [file for file in found if not file.matches("*strategy*.ckpt")]


def rank_folders(folder: Location) -> dict[int, Location]:
    found: dict[int, Location] = {}
    for child in folder.children():
        if (match := RANK_FOLDER.fullmatch(child.name)) and child.is_dir():
            if int(match[1]) in found:
                raise LayoutError(f"{found[int(match[1])]} and {child} are both for rank {int(match[1])}")
            found[int(match[1])] = child
    return dict(sorted(found.items()))


def stem_of(file: Location) -> str:
    """Its name without the suffix and a part's number."""
    return _PART.sub("", file.path.stem)


def names_a_rank(name: str) -> bool:
    """Whether it has a rank's number, and does not say that there was no other."""
    return bool(_RANK_WORD.search(name.lower())) and not _ONE_RANK.search(name.lower())


def names_a_step(name: str) -> bool:
    return bool(_NAMES_A_STEP.search(name.lower()))


def step_numbers(name: str) -> tuple[int, ...]:
    """The epoch and the step, or the step, that end a name."""
    return tuple(map(int, re.findall(r"[0-9]+", _RANK_WORD.sub("", name.lower()))))[-2:]


def check_steps(folder: Location, names: Sequence[str], *, strict: bool) -> None:
    """Refuse numbered names that may not be the steps of one run: parts of a model, or the steps of several runs.

    In a rank's folder, which is a job's, names that differ only in their numbers will do. Elsewhere it is `strict`.
    """
    alike = len({re.sub(r"[0-9]+", "", name) for name in names}) == 1
    spelled = all(names_a_step(name) or _MAY_BE_A_STEP.search(name.lower()) for name in names)
    if not (spelled or (alike and not strict)):
        raise LayoutError(f"{folder} has {listing(names)}, which may not be steps of one model; name one, or keep one")
    runs = {_run_of(name): name for name in names}
    if len(runs) > 1:
        raise LayoutError(
            f"{folder} has {listing(runs.values())}, whose names differ in more than a step, as when a job is started"
            " again and counts from 1; name the one to read, or move the others away"
        )


def _run_of(name: str) -> str:
    """What comes before the numbers that tell the step."""
    name = _RANK_WORD.sub("", name.lower())
    return name[: [number.start() for number in re.finditer(r"[0-9]+", name)][-2:][0]] if step_numbers(name) else name


def choose_files(folder: Location, found: Mapping[int, Sequence[Location]]) -> Choice:
    """For each rank, its files of the newest step that all ranks have. One step may be several numbered parts."""
    by_format = {file.path.suffix.lower(): file for files in found.values() for file in files}
    if len(by_format) > 1:
        raise LayoutError(f"{folder} mixes formats, as in {' and '.join(map(str, by_format.values()))}; keep one")
    saves: dict[int, Saves] = {rank: {} for rank in found}
    for rank, files in found.items():
        for file in files:
            saves[rank].setdefault(stem_of(file).lower(), []).append(file)
    stems = [stem for own in saves.values() for stem in own]
    if len(stems) > len(saves) or any(map(names_a_step, stems)):
        choice = _newest(folder, saves)
    else:
        choice = Choice({rank: list(files) for rank, files in found.items()})
    for parts in choice.files.values():
        _check_parts(parts)
    return choice


def missing_parts(files: Sequence[Location]) -> str | None:
    """What is amiss, if the files are named K-of-M, and are not just those M."""
    parts = {file: part for file in files if (part := _PART.search(file.path.stem)) and part["count"]}
    found = len({int(part["part"]) for part in parts.values()})
    for file, part in parts.items():
        if not int(part["count"]) == found == len(parts):
            return f"{file} is one of {int(part['count'])} files, but there are {found}" + (
                f", in {len(parts)} files" if found < len(parts) else ""
            )
    return None


def _check_parts(files: Sequence[Location]) -> None:
    parts = [part for file in files if (part := _PART.search(file.path.stem))]
    if gap := missing_parts(files):
        raise LayoutError(gap)
    numbers = {int(part["number"]) for part in parts if part["number"]}
    if numbers and (absent := min(set(range(1, len(numbers) + 2)) - numbers)) < max(numbers):
        raise LayoutError(f"{files[0]} is one of parts up to {max(numbers)}, but part {absent} is missing")


def _spell(step: tuple[int, ...]) -> str:
    return "_".join(map(str, step)) or "(no number)"


def _newest(folder: Location, saves: Mapping[int, Saves]) -> Choice:
    steps = {rank: set(map(step_numbers, own)) for rank, own in saves.items()}
    every, common = set.union(*steps.values()), set.intersection(*steps.values())
    newest = max(every)
    late = [rank for rank, own in steps.items() if newest not in own]
    if not common:
        raise LayoutError(f"{folder}: no step is on all ranks; rank {listing(late)} lacks the newest, {_spell(newest)}")
    step = max(common)
    chosen, others = {}, []
    for rank, own in saves.items():
        first, *rivals = (files for stem, files in own.items() if step_numbers(stem) == step)
        if rivals:
            names = listing(str(files[0]) for files in (first, *rivals))
            raise LayoutError(f"no number tells which of {names} is the newest; keep one, or name the file")
        chosen[rank] = first
        others += [files for files in own.values() if files is not first]
        if len(own) > 1:
            home = first[0].parent
            check_steps(home, list(own), strict=home == folder and not RANK_FOLDER.fullmatch(home.name))
    because = f", since rank {listing(late)} lacks {_spell(newest)}" if late else ""
    warning = f"{folder} has {len(every)} steps; taking {_spell(step)}{because}" if len(every) > 1 else ""
    return Choice(chosen, others, _spell(step), warning)
