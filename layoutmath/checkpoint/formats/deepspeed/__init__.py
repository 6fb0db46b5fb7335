"""DeepSpeed: ZeRO's stages and Universal checkpoints are read, and Universal checkpoints are written.

- `files` finds a step's files, and refuses the kinds of parallelism that are not read.
- `model_states` reads what the engine saves beside the optimizer, and puts the training state together.
- `flat_buffers` says where each parameter lies in the ranks' flat buffers, as a layout.
- `zero` reads the optimizer from those buffers, and `universal` from a folder for each parameter.
- `steps` tells the files of one save from those of another.
- `engine_state` gives any trainer's state the form that the engine expects, and `writer` lays out its files.
"""

from dataclasses import replace

from layoutmath.checkpoint.contents.metadata import Checkpoint
from layoutmath.checkpoint.formats import safetensors
from layoutmath.checkpoint.formats.base import Source
from layoutmath.checkpoint.formats.deepspeed import files, universal, zero
from layoutmath.checkpoint.formats.deepspeed.model_states import ModelStates
from layoutmath.checkpoint.formats.deepspeed.writer import UniversalWriter
from layoutmath.checkpoint.storage.base import Location
from layoutmath.checkpoint.training.checkpoints import with_state


class DeepSpeed(UniversalWriter):
    def detect(self, location: Location) -> bool:
        """One of its files alone is just what `torch.save` wrote."""
        return files.is_step(location) or files.is_run(location)

    def read(self, source: Source) -> Checkpoint:
        # transformers' Trainer saves the weights once more, for those who need nothing else.
        if not source.needs_optimizer and source.location.files("*.safetensors"):
            return safetensors.FORMAT.read(source)
        source.refuse_layouts("a DeepSpeed checkpoint")
        files.enter_step(source)
        model = ModelStates(source)
        is_universal = (source.location / files.PARAMETERS).is_dir()
        state = (universal if is_universal else zero).read_state(source, model)

        found = with_state(Checkpoint(source.location.path, self.name, {}, _origin=source.origin), state)
        source.origin.keys, source.origin.ties = found._origin.keys, found._origin.ties
        source.origin.unnamed = state.unnamed
        return replace(
            found,
            tensors={name: tensor for name, tensor in found.tensors.items() if source.wanted(name)},
            values={name: value for name, value in found.values.items() if source.wanted(name)},
        )

    def side_files(self, folder: Location) -> list[str] | None:
        return files.written_by_us(folder)


FORMAT = DeepSpeed()
