"""Megatron's checkpoints: `torch_dist` and `mp_rank_*` folders are read, and `torch_dist` is written.

- `torch_dist` and `rank_folders` each read one step, and `writer` lays one out.
- `common_state` has the values beside the tensors, and `flat_state` names the distributed optimizer's flat buffers.
- `names` knows Megatron's spellings of one model, and `mapping` goes between that and the model of transformers.
"""

from layoutmath.checkpoint.contents.metadata import Checkpoint
from layoutmath.checkpoint.formats import dcp
from layoutmath.checkpoint.formats.base import Source
from layoutmath.checkpoint.formats.common.torch_files import TorchFile
from layoutmath.checkpoint.formats.megatron import mapping, rank_folders, torch_dist
from layoutmath.checkpoint.formats.megatron.common_state import ARGUMENTS, TRAIN_STATE, counters_of
from layoutmath.checkpoint.formats.megatron.writer import RELEASE, TRACKER, MegatronWriter, folder_of
from layoutmath.checkpoint.storage.base import Location
from layoutmath.errors import LayoutError
from layoutmath.text import decode_text

_OWN_FILES = (dcp.METADATA, "*.distcp", torch_dist.BACKEND_FILE, torch_dist.COMMON_FILE)


class Megatron(MegatronWriter):
    appears_whole = True

    def detect(self, location: Location) -> bool:
        return location.is_dir() and ((location / TRACKER).is_file() or _is_step(location))

    def read(self, source: Source) -> Checkpoint:
        source.refuse_layouts("a Megatron checkpoint")
        folder = source.location
        if (folder / TRACKER).is_file():
            source.explain([folder / TRACKER, *(step for step in folder.children() if step.matches("iter_*", RELEASE))])
            folder = _latest(folder)
            source.origin.explained.remove(folder)
            source.origin.step += f"{folder.name} "
        read_step = rank_folders.read if rank_folders.find(folder) else torch_dist.read
        checkpoint = read_step(source, folder)
        if checkpoint.values.get(ARGUMENTS) and (folder / TRAIN_STATE).is_file():
            checkpoint.values[ARGUMENTS] |= counters_of(TorchFile(source.open(folder / TRAIN_STATE)))
            source.explain(source.location.files(f"latest_{TRAIN_STATE}"))
        source.origin.naming = mapping.MegatronNaming(checkpoint.values.get(ARGUMENTS, {}))
        checkpoint.format = self.name
        return checkpoint

    def side_files(self, folder: Location) -> list[str] | None:
        """What an output may replace: one step, as it is written here. Python files may be the only copies."""
        if not (folder / TRACKER).is_file() or folder.files("*.py"):
            return None
        step = _latest(folder)
        return [TRACKER, *(f"{step.name}/{file.name}" for file in step.files(*_OWN_FILES))]


def _is_step(folder: Location) -> bool:
    has_backend = (folder / torch_dist.BACKEND_FILE).is_file() and torch_dist.backend_of(folder) is not None
    return has_backend or bool(rank_folders.find(folder))


def _latest(root: Location) -> Location:
    """The trainer notes a step only once all its ranks have saved it."""
    step = decode_text((root / TRACKER).read_all(1 << 10)).strip()
    if step != RELEASE and not (step.isascii() and step.isdigit()):
        raise LayoutError(f"{root / TRACKER} has {step!r:.40}, which is neither an iteration nor {RELEASE!r}")
    folder = root / folder_of(step if step == RELEASE else int(step))
    if not folder.is_dir():
        raise LayoutError(f"{root / TRACKER} names {folder.name}, which is not there; name the folder of another step")
    return folder


FORMAT = Megatron()
