"""What `torch.save` wrote: one file, several with Hugging Face's index, or one for each rank."""

import re

from layoutmath.checkpoint.contents.chunks import File
from layoutmath.checkpoint.contents.metadata import Checkpoint, Contents
from layoutmath.checkpoint.formats.base import Source
from layoutmath.checkpoint.formats.common import folders, torch_ranks
from layoutmath.checkpoint.formats.common.torch_files import TorchFile, is_archive
from layoutmath.checkpoint.formats.common.weight_files import WeightFiles, check_lone_rank, finish_reading
from layoutmath.checkpoint.formats.containers.torch_archive import ArchivedDTensor
from layoutmath.checkpoint.parsing import listing
from layoutmath.checkpoint.storage.base import Location
from layoutmath.errors import LayoutError

_SUFFIXES = ("*.pt", "*.pth", "*.bin", "*.ckpt", "*.pth.tar")
# What transformers' Trainer and accelerate save beside a model, or beside its steps.
_BESIDE_A_MODEL = ("training_args.*", "optimizer*", "scheduler*", "scaler.*", "rng_state*")
_RANK = re.compile(r"rank[_-]?([0-9]{1,9})", re.IGNORECASE)
_WORLD_SIZE = re.compile(r"world_size[_-]?([0-9]{1,6})", re.IGNORECASE)


class TorchSave(WeightFiles):
    name, suffix = "torch", ".bin"
    standard_stems = ("pytorch_model", "adapter_model", "diffusion_pytorch_model")

    def detect(self, location: Location) -> bool:
        """Where a folder has the model in another format too, that is the one to read."""
        if not location.is_dir():
            return location.matches(f"*{self.suffix}.index*.json") or is_archive(location)
        homes = [location, *folders.rank_folders(location).values()]
        if not all(is_archive(file) for home in homes for file in folders.weight_files(home)):
            return False
        return bool(self._indexes(location)) or any(map(self.weight_files, homes))

    def weight_files(self, folder: Location) -> list[Location]:
        """A file with a standard name counts whatever is in it, so that reading it tells what is wrong."""
        files = [file for file in folder.files(*_SUFFIXES) if not file.matches(*_BESIDE_A_MODEL)]
        return [file for file in files if self._standard([file], self.suffix) or is_archive(file)]

    def read_file(self, file: File) -> Contents:
        return TorchFile(file).contents()

    def read(self, source: Source) -> Checkpoint:
        if (index := self._index(source)) is not None:
            checkpoint = finish_reading(source, self.name, {0: self.read_indexed(source, index)})
        else:
            files = self._files_by_rank(source)
            archives = {rank: [TorchFile(source.open(file)) for file in own] for rank, own in files.items()}
            checkpoint = self._read_ranks(source, archives)
            source.origin.stem = folders.stem_of(next(iter(files.values()))[0])
        if source.origin.stem.partition(".")[0] == "pytorch_model":  # transformers says `model` in every other format
            source.origin.stem = source.origin.stem.removeprefix("pytorch_")
        return checkpoint

    def _read_ranks(self, source: Source, archives: dict[int, list[TorchFile]]) -> Checkpoint:
        everything = [archive for own in archives.values() for archive in own]
        if any(isinstance(leaf, ArchivedDTensor) for archive in everything for leaf in archive.records):
            source.refuse_layouts("a checkpoint of DTensors")
            return torch_ranks.merge(source, self.name, everything)
        if source.spec is None and set(archives) != {0}:
            raise LayoutError(
                f"{source.location} has a file for each rank, but nothing tells their layouts;"
                f" give a rule file with {source.option}"
            )
        check_lone_rank(source, everything[0].file.location)
        return finish_reading(source, self.name, {rank: [a.contents() for a in own] for rank, own in archives.items()})

    def _files_by_rank(self, source: Source) -> dict[int, list[Location]]:
        files = self.weight_files(source.location) if source.location.is_dir() else []
        if files and all(_RANK.search(file.name) for file in files):
            return _numbered_by_rank(source.location, files)
        return super()._files_by_rank(source)


def _numbered_by_rank(folder: Location, files: list[Location]) -> dict[int, list[Location]]:
    """Files such as `model_world_size_4_rank_0.pt`. Those of the optimizer, which stand beside them, are not read."""
    sets: dict[str, dict[int, Location]] = {}
    for file in files:
        sets.setdefault(_RANK.sub("rank N", file.name), {})[int(_RANK.findall(file.name)[-1])] = file
    chosen = [name for name in sets if name.lower().startswith("model")] or list(sets)
    if len(chosen) > 1:
        raise LayoutError(f"{folder} has the files of several saves, {listing(chosen)}; keep one of them there")
    ranks = sets[chosen[0]]
    stated = _WORLD_SIZE.search(chosen[0])
    if absent := [rank for rank in range(int(stated[1]) if stated else len(ranks)) if rank not in ranks]:
        example = next(iter(ranks.values())).name
        name = _RANK.sub(lambda match: match[0].removesuffix(match[1]) + str(absent[0]), example)
        raise LayoutError(f"{folder / name} is missing")
    return {rank: [file] for rank, file in sorted(ranks.items())}


FORMAT = TorchSave()
