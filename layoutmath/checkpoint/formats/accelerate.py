"""What accelerate and transformers' Trainer save: a model, and its optimizer in a file or a folder beside it.

    model.safetensors, optimizer.pt          without FSDP
    pytorch_model_fsdp.bin, optimizer.bin    FSDP's full state
    pytorch_model_fsdp_0/, optimizer_0/      FSDP's sharded state, as two Distributed Checkpoints

The model alone is the checkpoint, unless the optimizer's state is needed.
"""

import warnings
from dataclasses import replace

from layoutmath.checkpoint.contents.metadata import Checkpoint, Origin
from layoutmath.checkpoint.formats import dcp, safetensors, torch_save
from layoutmath.checkpoint.formats.base import Format, Source
from layoutmath.checkpoint.formats.common.torch_files import TorchFile
from layoutmath.checkpoint.formats.common.weight_files import finish_reading
from layoutmath.checkpoint.storage.base import Location
from layoutmath.checkpoint.training.checkpoints import state_of
from layoutmath.checkpoint.training.state import OPTIMIZER_KEY

_SHARDED_MODEL, _FULL_MODEL = "pytorch_model_fsdp_0", "pytorch_model_fsdp.bin"
_SHARDED_OPTIMIZER, _OPTIMIZER_FILES = "optimizer_0", ("optimizer.bin", "optimizer.pt")


class Accelerate(Format):
    name = "accelerate"

    def detect(self, location: Location) -> bool:
        return location.is_dir() and bool(_models(location))

    def read(self, source: Source) -> Checkpoint:
        folder, models = source.location, _models(source.location)
        joins = source.needs_optimizer and source.spec is None
        format, location = models[-1 if joins else 0]
        if location == folder:
            model = format.read(source)
        else:
            model = format.read(replace(source, location=location))
            source.origin.stem = ""
        optimizer = _optimizer(source) if joins else None
        if optimizer is None:
            return model
        return replace(model, tensors=model.tensors | optimizer.tensors, values=model.values | optimizer.values)


def _models(folder: Location) -> list[tuple[Format, Location]]:
    """Each copy of the model, and its format. FSDP's own come last: they have all that it resumes from."""
    found: list[tuple[Format, Location]] = []
    if format := next((own for own in (torch_save.FORMAT, safetensors.FORMAT) if own.detect(folder)), None):
        found.append((format, folder))
    if (folder / _FULL_MODEL).is_file():
        found.append((torch_save.FORMAT, folder / _FULL_MODEL))
    if _is_sharded(folder / _SHARDED_MODEL):
        found.append((dcp.FORMAT, folder / _SHARDED_MODEL))
    return found


def _is_sharded(folder: Location) -> bool:
    return folder.is_dir() and dcp.FORMAT.detect(folder)


def _optimizer(source: Source) -> Checkpoint | None:
    """Its state, if that can be given to the parameters."""
    folder, origin = source.location, Origin()
    if _is_sharded(location := folder / _SHARDED_OPTIMIZER):
        found = dcp.FORMAT.read(replace(source, location=location, origin=origin))
    elif files := folder.files(*_OPTIMIZER_FILES):
        own = replace(source, location=(location := files[0]), origin=origin)
        archive = TorchFile(own.open(location))
        archive.tree = {OPTIMIZER_KEY: archive.tree}
        found = finish_reading(own, torch_save.FORMAT.name, {0: [archive.contents()]})
    else:
        return None
    if reason := state_of(replace(found, _origin=origin)).unnamed:
        warnings.warn(f"{location} is left out: {reason}", stacklevel=2)
        source.explain([location])
        return None
    source.origin.files += origin.files
    source.origin.keys |= origin.keys
    source.explain(origin.explained)
    return found


FORMAT = Accelerate()
