"""Find a checkpoint's files among whatever else a folder has, and choose between training steps."""

import glob
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from layoutmath.checkpoint.parsing import listing
from layoutmath.errors import LayoutError

MANIFEST, RANK_MANIFEST = "layoutmath.json", "layoutmath.rank.json"
DCP_METADATA = ".metadata"
UNIFIED_INDEX, UNIFIED_EXTRAS = "param_name_map.json", "hyper_param.safetensors"
INDEX_ENDING = ".safetensors.index.json"
REPLACED = ".replaced-"  # in the name of an old output, between the two renames that replace it

_SMALL_FILES = (MANIFEST, RANK_MANIFEST, DCP_METADATA, UNIFIED_INDEX, ".DS_Store")
_RANK_FOLDER = re.compile(r"rank_([0-9]{1,9})", re.IGNORECASE)
_RANK_WORD = re.compile(r"rank[_-]?[0-9]+")
_PART = re.compile(r"(_part[0-9]+|-[0-9]+-of-([0-9]{1,9}))$")
_NAMES_A_STEP = re.compile(r"-[0-9]+_[0-9]+(?![0-9])|(step|iter|epoch)[a-z_=-]*[0-9]")
_MAY_BE_A_STEP = re.compile(r"(^|(checkpoint|ckpt|save|snapshot)[_=-]?)[0-9]")  # or else a rank's number
_MODEL_FILES = (
    *("*config*.json", "tokenizer*", "vocab*", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template*", "*.model", "*.spm", "*.tiktoken"),
)


def _entries(folder: Path) -> list[Path]:
    """All but hidden ones, such as macOS's `._*`."""
    return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")]


def files(folder: Path, *endings: str) -> list[Path]:
    return [path for path in _entries(folder) if path.name.lower().endswith(endings) and path.is_file()]


def weight_files(folder: Path) -> list[Path]:
    found = files(folder, ".safetensors", ".ckpt")
    return [path for path in found if not (path.suffix.lower() == ".ckpt" and "strategy" in path.name.lower())]


def model_files(folder: Path) -> list[Path]:
    """The configuration, the tokenizer and any custom code, which travel with a model."""
    patterns = (*_MODEL_FILES, "*.py") if (folder / "config.json").is_file() else _MODEL_FILES
    return [path for path in files(folder, "") if any(fnmatchcase(path.name.lower(), one) for one in patterns)]


def rank_folders(folder: Path) -> dict[int, Path]:
    found: dict[int, Path] = {}
    for path in _entries(folder):
        if (match := _RANK_FOLDER.fullmatch(path.name)) and path.is_dir():
            if int(match[1]) in found:
                raise LayoutError(f"{found[int(match[1])]} and {path} are both for rank {int(match[1])}")
            found[int(match[1])] = path
    return dict(sorted(found.items()))


def holds_checkpoint(folder: Path) -> bool:
    marks = (MANIFEST, RANK_MANIFEST, DCP_METADATA)
    return any((folder / mark).is_file() for mark in marks) or bool(weight_files(folder) or rank_folders(folder))


def strays(folder: Path) -> list[Path]:
    """What would be lost with `folder`, beside a checkpoint. That includes links, which others may be reached by."""
    own = {*weight_files(folder), *model_files(folder), *files(folder, INDEX_ENDING, ".distcp")}
    if not any((folder / mark).is_file() for mark in (MANIFEST, RANK_MANIFEST)):
        own -= set(files(folder, ".py"))  # ours has copies, but elsewhere they may be the only ones
    ranks = set(rank_folders(folder).values())
    found = []
    for path in sorted(folder.iterdir()):
        known = path in own or (path.is_file() and (path.name in _SMALL_FILES or path.name.startswith("._")))
        if path in ranks and not path.is_symlink():
            found += strays(path)
        elif path.is_symlink() or not known:
            found.append(path)
    return found


def replaced(path: Path) -> list[Path]:
    """What `path` was, if a run was killed while it replaced it."""
    return sorted(path.parent.glob(glob.escape(path.name) + REPLACED + "[0-9a-f]" * 8))


def _numbers(name: str) -> tuple[int, ...]:
    """The epoch and the step, or the step, that end a name."""
    return tuple(map(int, re.findall(r"[0-9]+", _RANK_WORD.sub("", name.lower()))))[-2:]


def _spell(step: tuple[int, ...]) -> str:
    return "_".join(map(str, step)) or "(no number)"


def newest_folder(folder: Path) -> Path:
    """`folder` itself, or of the steps in it, such as `checkpoint-500`, the newest that has all the ranks."""
    if holds_checkpoint(folder):
        return folder
    steps = [path for path in _entries(folder) if path.is_dir() and _numbers(path.name) and holds_checkpoint(path)]
    if not steps:
        stray = [path.name for path in files(folder, ".distcp", ".bin", ".pt", ".pth")]
        advice = f"; it has {listing(stray, 2)}, but no {DCP_METADATA}, and whole pickles are not read" if stray else ""
        if (folder / "snapshots").is_dir():
            advice = f"; of a hub cache, name one of the folders in {folder / 'snapshots'}"
        raise LayoutError(f"{folder} has no .safetensors or .ckpt files, rank_N folders or torch checkpoint{advice}")
    if len({re.sub(r"[0-9]+", "", path.name) for path in steps}) > 1:
        raise LayoutError(f"{folder} has several checkpoints, {listing(path.name for path in steps)}; name one")
    _check_steps(folder, [path.name for path in steps], strict=True)
    ranks = {path: sum(map(bool, map(weight_files, rank_folders(path).values()))) for path in steps}
    # A job may go on with fewer ranks. Ours appear whole, so only others' steps are judged by their rank folders.
    short = [path for path in steps if rank_folders(path) and not (path / MANIFEST).is_file()]
    short = [path for path in short if ranks[path] < max(ranks.values())]
    newest = max(steps, key=lambda path: _numbers(path.name))
    chosen = max(steps, key=lambda path: (path not in short, _numbers(path.name)))
    because = f", since {newest.name} has only {ranks[newest]} of {max(ranks.values())} ranks" * (chosen != newest)
    warnings.warn(
        f"{folder} has {len(steps)} step{'s' * (len(steps) > 1)}; taking {chosen.name}{because}", stacklevel=2
    )
    return chosen


def _check_steps(folder: Path, names: Sequence[str], *, strict: bool) -> None:
    """Refuse numbered names that may be parts of a model, such as `layer_1` and `layer_2`, and not steps of a job.

    In a rank's folder, which is a job's, names that differ only in their numbers will do. Elsewhere it is `strict`.
    """
    alike = len({re.sub(r"[0-9]+", "", name) for name in names}) == 1
    spelled = all(_NAMES_A_STEP.search(name.lower()) or _MAY_BE_A_STEP.search(name.lower()) for name in names)
    if not (spelled or (alike and not strict)):
        raise LayoutError(f"{folder} has {listing(names)}, which may not be steps of one model; name one, or keep one")


def newest_files(folder: Path, found: Mapping[int, Sequence[Path]]) -> dict[int, list[Path]]:
    """For each rank, its files of the newest step that all ranks have. One step may be several numbered parts."""
    by_format = {path.suffix.lower(): path for paths in found.values() for path in paths}
    if len(by_format) > 1:
        raise LayoutError(f"{folder} mixes formats, as in {' and '.join(map(str, by_format.values()))}; keep one")
    saves: dict[int, dict[str, list[Path]]] = {rank: {} for rank in found}
    for rank, paths in found.items():
        for path in paths:
            saves[rank].setdefault(_PART.sub("", path.stem.lower()), []).append(path)
    stems = [stem for own in saves.values() for stem in own]
    if len(stems) > len(saves) or any(map(_NAMES_A_STEP.search, stems)):
        saves = _newest(folder, saves)
    chosen = {rank: next(iter(own.values())) for rank, own in saves.items()}
    for paths in chosen.values():
        part = _PART.search(paths[0].stem.lower())
        if part and part[2] and int(part[2]) != len(paths):
            raise LayoutError(f"{paths[0]} is one of {int(part[2])} files, but there are {len(paths)}")
        numbers = {int(part[1]) for path in paths if (part := re.search(r"_part([0-9]{1,9})$", path.stem.lower()))}
        if numbers and (absent := min(set(range(1, len(numbers) + 2)) - numbers)) < max(numbers):
            raise LayoutError(f"{paths[0]} is one of parts up to {max(numbers)}, but part {absent} is missing")
    return chosen


def _newest(folder: Path, saves: dict[int, dict[str, list[Path]]]) -> dict[int, dict[str, list[Path]]]:
    steps = {rank: set(map(_numbers, own)) for rank, own in saves.items()}
    every, common = set.union(*steps.values()), set.intersection(*steps.values())
    newest = max(every)
    late = [rank for rank, own in steps.items() if newest not in own]
    if not common:
        raise LayoutError(f"{folder}: no step is on all ranks; rank {listing(late)} lacks the newest, {_spell(newest)}")
    step = max(common)
    kept = {rank: {stem: own[stem] for stem in own if _numbers(stem) == step} for rank, own in saves.items()}
    for own in kept.values():
        if len(own) > 1:
            names = listing(str(paths[0]) for paths in own.values())
            raise LayoutError(f"no number tells which of {names} is the newest; keep one, or name the file")
    if len(every) > 1:
        for own in saves.values():
            home = next(iter(own.values()))[0].parent
            if len(own) > 1:
                _check_steps(home, list(own), strict=home == folder and not _RANK_FOLDER.fullmatch(home.name))
        because = f", since rank {listing(late)} lacks {_spell(newest)}" if late else ""
        warnings.warn(f"{folder} has {len(every)} steps; taking {_spell(step)}{because}", stacklevel=2)
    return kept
