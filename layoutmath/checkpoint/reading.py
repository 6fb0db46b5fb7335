"""Tell a checkpoint's format from its files, and read its table of contents."""

import os
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from layoutmath.checkpoint import consistency, folders
from layoutmath.checkpoint import sharding as schemes
from layoutmath.checkpoint.assemble import assemble
from layoutmath.checkpoint.formats import ckpt, index, safetensors
from layoutmath.checkpoint.manifest import Manifest
from layoutmath.checkpoint.parsing import listing
from layoutmath.checkpoint.stored import Checkpoint, Contents
from layoutmath.errors import LayoutError

PathLike = str | os.PathLike[str]
Wanted = Callable[[str], bool]

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_OWN_METADATA = ("format", "remove_redundancy")  # these describe a file, and not the model in it


def inspect(
    source: PathLike, *, src: schemes.Spec = None, model: PathLike | None = None, skip: Collection[str] = ()
) -> Checkpoint:
    """Read the names, shapes, dtypes and layouts of a checkpoint from its headers alone.

    `src`, `model` and `skip` are as for `reshard`. A missing rank, a gap or a truncated file is refused here already.

    >>> import numpy as np, pathlib, tempfile
    >>> from layoutmath import checkpoint
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     checkpoint.save(pathlib.Path(folder, "saved"), {"w": np.zeros((4, 2))})
    ...     print(checkpoint.inspect(pathlib.Path(folder, "saved")).tensors)
    {'w': Tensor(name='w', shape=(4, 2))}
    """
    return read(source, src, model, all_but(skip))


def all_but(skip: Collection[str]) -> Wanted:
    patterns = [skip] if isinstance(skip, str) else list(skip)
    return lambda name: not any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def model_folder(checkpoint_path: Path, model: PathLike | None) -> Path:
    """Where `config.json` and the tokenizer are."""
    if model is not None:
        if not os.path.isdir(model):
            raise LayoutError(f"the model {os.fspath(model)} is no folder; give the one that has config.json")
        return Path(model)
    if not checkpoint_path.is_dir():
        return checkpoint_path.parent
    alone = [path.parent for path in _rank_manifests(checkpoint_path)]
    return alone[0] if alone and not folders.model_files(checkpoint_path) else checkpoint_path


def _rank_manifests(folder: Path) -> list[Path]:
    return [path for own in folders.rank_folders(folder).values() if (path := own / folders.RANK_MANIFEST).is_file()]


def read(
    source: PathLike,
    src: schemes.Spec,
    model: PathLike | None,
    wanted: Wanted,
    *,
    partial: bool = False,
    outline: bool = False,
    option: str = "--from",
) -> Checkpoint:
    """With `partial`, a checkpoint with a folder for each rank may lack some. `option` is the one that gives `src`.

    An `outline` takes a manifest's word for what the files hold. It serves for planning, and has no byte ranges.
    """
    path = Path(source)
    if not (path.is_dir() or path.is_file()):
        if old := folders.replaced(path):
            raise LayoutError(f"{path} is missing, since a run was killed while it replaced it; rename {old[0]} back")
        hub = f"; if it is on the Hugging Face hub, fetch it first: hf download {path} --local-dir {path.name}"
        is_hub_name = _HUB_NAME.fullmatch(str(path)) and not path.parent.exists()
        raise LayoutError(f"{path}: there is no such checkpoint{hub if is_hub_name else ''}")
    if path.is_file() and path.name in (folders.MANIFEST, folders.DCP_METADATA):
        path = path.parent
    if path.is_dir():
        path = folders.newest_folder(path)
        if checkpoint := _read_torch(path, src, wanted, option):
            return checkpoint

    manifest = _manifest(path)
    listed = None
    if manifest is not None:
        files = _files_of_manifest(path, manifest, outline)
    elif (found := _index(path)) is not None:
        listed = index.read(found)
        whole = found.with_name("model.safetensors")
        if path.is_dir() and whole.is_file() and whole not in listed.values():
            raise LayoutError(f"{path} has both {whole.name} and {found.name}, so one may be stale; name one")
        extras = found.with_name(folders.UNIFIED_EXTRAS)
        files = {0: [*dict.fromkeys([*listed.values(), *[extras] * extras.is_file()])]}
    else:
        files = _files_by_rank(path)
    paths = [file for own in files.values() for file in own]
    if not paths:
        raise LayoutError(f"{path} has no weight files")
    if src is None and manifest is None and listed is None and path not in (paths[0], paths[0].parent):
        _check_lone_rank(path, paths[0].parent, option)

    ranks = {
        rank: manifest.outline(own) if manifest and outline else _join(own, manifest, listed)
        for rank, own in files.items()
    }
    scheme = manifest if manifest and src is None else schemes.resolve(src, model_folder(path, model))
    checkpoint = assemble(path, _format(paths[0]), ranks, scheme, wanted, partial)
    if manifest is not None:
        if scheme is not manifest:
            consistency.check_layouts(manifest, checkpoint, option)
            if checkpoint._missing_ranks:
                checkpoint._missing_names += manifest.absent({*checkpoint.tensors, *scheme.names}, wanted)
        else:  # a rank whose shard of a tensor is empty can be written without any file that has it
            checkpoint.tensors |= {name: manifest.without_shards(name) for name in checkpoint._missing_names}
            checkpoint._missing_names = []
        if manifest.in_parts:
            consistency.check_copies(checkpoint)
        checkpoint.values |= {name: value for name, value in manifest.values.items() if wanted(name)}
    elif not any(contents.tensors or contents.values for contents in ranks.values()):
        raise LayoutError(f"{paths[0]} holds nothing")
    if checkpoint._missing_names and not checkpoint._missing_ranks:
        warnings.warn(f"{scheme.label} lists {listing(checkpoint._missing_names)}, which no file has", stacklevel=3)
    checkpoint._files = paths
    checkpoint._metadata = next(iter(ranks.values())).metadata
    return checkpoint


def _check_lone_rank(folder: Path, home: Path, option: str) -> None:
    """Without layouts, only the files of a job with one rank can be read. Nothing shows that it had no more."""
    if set(folders.rank_folders(folder)) != {0}:
        raise LayoutError(
            f"{folder} has a folder for each rank, but nothing tells their layouts;"
            f" give the job's strategy or a rule file with {option}"
        )
    warnings.warn(
        f"{folder} has only rank 0, and nothing tells its layouts, so its tensors are taken to be whole. If the job had"
        f" more ranks, bring them and give {option}; if not, name {home} itself",
        stacklevel=4,
    )


def _read_torch(folder: Path, src: schemes.Spec, wanted: Wanted, option: str) -> Checkpoint | None:
    has_metadata = (folder / folders.DCP_METADATA).is_file()
    shards = [path for path in folders.files(folder, ".safetensors") if path.name.lower().startswith("shard-")]
    if not (has_metadata or shards):
        return None

    from layoutmath.checkpoint.formats import dcp  # zip and pickle readers are start-up time that others can spare

    shards = [path for path in shards if dcp.SHARD_FILE.fullmatch(path.name)]
    if src is not None and (shards or has_metadata):
        raise LayoutError(f"{folder} is a torch checkpoint, which records its own layouts; leave out {option}")
    if shards:
        return dcp.read_safetensors(shards, wanted)
    return dcp.read_distcp(folder / folders.DCP_METADATA, wanted) if has_metadata else None


def _manifest(path: Path) -> Manifest | None:
    if not path.is_dir():
        return None
    paths = [path / folders.MANIFEST] if (path / folders.MANIFEST).is_file() else _rank_manifests(path)
    return Manifest(path, paths) if paths else None


def _files_of_manifest(folder: Path, manifest: Manifest, outline: bool) -> dict[int, list[Path]]:
    files: dict[int, list[Path]] = {}
    for path, file in manifest.files.items():
        if outline or path.is_file():
            files.setdefault(file.rank, []).append(path)
        elif manifest.ranks is None:
            raise LayoutError(f"{path} is missing, and with it {listing(file.checksums)}")
    homes = {path.parent for own in files.values() for path in own if not outline}
    if others := [
        str(path) for home in sorted(homes) for path in folders.weight_files(home) if path not in manifest.files
    ]:
        warnings.warn(f"{folder}: ignoring {listing(others, 2)}, which the manifest does not list", stacklevel=4)
    return dict(sorted(files.items()))


def _index(path: Path) -> Path | None:
    if path.is_file():
        return path if path.suffix.lower() == ".json" else None
    found = folders.files(path, folders.INDEX_ENDING, folders.UNIFIED_INDEX)
    standard = [file for file in found if file.name.lower() == "model" + folders.INDEX_ENDING]
    if len(standard or found) > 1:
        raise LayoutError(f"{path} has several indexes, {listing(file.name for file in found)}; name one")
    return next(iter(standard or found), None)


def _files_by_rank(path: Path) -> dict[int, list[Path]]:
    if path.is_file():
        return {0: [path]}
    by_rank = {rank: own for rank, home in folders.rank_folders(path).items() if (own := folders.weight_files(home))}
    if by_rank:
        return folders.newest_files(path, by_rank)
    found = folders.weight_files(path)
    standard = [file for file in found if file.name.lower() == "model.safetensors"]
    if standard and len(found) > 1:
        others = listing(file.name for file in found if file not in standard)
        warnings.warn(f"{path}: taking {standard[0].name}, and not {others}", stacklevel=4)
    return folders.newest_files(path, {0: standard or found}) if found else {}


def _format(path: Path) -> str:
    return "ckpt" if path.suffix.lower() == ".ckpt" else "safetensors"


def _join(paths: Sequence[Path], manifest: Manifest | None, listed: Mapping[str, Path] | None) -> Contents:
    """The files of one rank, as one."""
    joined = Contents()
    for path in paths:
        contents = (ckpt if _format(path) == "ckpt" else safetensors).read(path)
        if manifest is not None:
            manifest.add_checksums(path, contents)
        if listed is not None and "remove_redundancy" in contents.metadata:
            # A part of MindSpore's unified folder inherits the CRC of some file that it was made from.
            contents.tensors = {name: stored._replace(checksum=None) for name, stored in contents.tensors.items()}
        for name, stored in contents.tensors.items():
            if listed is not None and listed.get(name, path) != path:
                continue
            if name in joined.tensors:
                raise LayoutError(f"tensor {name!r} is in both {joined.tensors[name].path} and {path}")
            joined.tensors[name] = stored
        joined.values |= contents.values
        joined.metadata |= {key: note for key, note in contents.metadata.items() if key not in _OWN_METADATA}
    for name, path in (listed or {}).items():
        if name not in joined.tensors:
            raise LayoutError(f"{path} lacks tensor {name!r}, which the index puts there")
    return joined
