"""The optimizer's counts of steps. They are all that tells the files of one save from those of the next."""

import warnings
from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from layoutmath.checkpoint.contents.metadata import Tensor
from layoutmath.checkpoint.formats.common.samples import sample
from layoutmath.checkpoint.formats.common.torch_files import TorchFile
from layoutmath.checkpoint.formats.deepspeed.model_states import OF_TWO_SAVES, ModelStates
from layoutmath.checkpoint.training.state import STEP, TrainingState
from layoutmath.errors import LayoutError


class Count(NamedTuple):
    """torch's optimizers count in a `tensor`, and DeepSpeed's own in a plain number."""

    file: TorchFile
    steps: float
    tensor: Tensor | None

    def give_to(self, state: TrainingState[Tensor], parameters: Iterable[str]) -> None:
        if self.tensor is None:
            state.scalars.setdefault(STEP, {}).update(dict.fromkeys(parameters, self.steps))
        else:
            state.states.setdefault(STEP, {}).update(dict.fromkeys(parameters, self.tensor))


def count_of(file: TorchFile, leaf: object) -> Count:
    if leaf is None:
        raise LayoutError(f"{file} has no count of steps where others have one, {OF_TWO_SAVES}")
    if isinstance(leaf, int | float) and abs(leaf) < 1 << 62:
        return Count(file, leaf, None)
    tensor = file.tensor(STEP, leaf)
    if prod(tensor.shape) != 1 or "complex" in tensor.dtype:
        raise LayoutError(f"{file}: its count of steps is {tensor.dtype} {tensor.shape}, and not one number")
    return Count(file, float(sample(tensor)[0]), tensor)


def same_count(counts: Sequence[Count]) -> Count:
    """That of files which must agree."""
    first = counts[0]
    for other in counts[1:]:
        if other.steps != first.steps:
            raise LayoutError(
                f"{first.file} is of step {first.steps:.0f} and {other.file} of step {other.steps:.0f}, {OF_TWO_SAVES}"
            )
    return first


def check_against_model(model: ModelStates, state: TrainingState[Tensor], counts: Sequence[Count]) -> None:
    """An optimizer may have been started afresh, and then counts fewer steps than the engine. So the weights decide."""
    latest = max(counts, key=lambda count: count.steps, default=None)
    if latest is not None and latest.steps == model.updates:
        return
    if (name := model.stale_master(state)) is not None:
        raise LayoutError(f"{model.file}: its {name!r} is not the master in the optimizer's files, {OF_TWO_SAVES}")
    if latest is not None and model.updates is not None and model.is_partitioned:
        problem = f"{model.file} is of step {model.updates} and {latest.file} of step {latest.steps:.0f}"
        if latest.steps > model.updates:
            raise LayoutError(f"{problem}, {OF_TWO_SAVES}")
        warnings.warn(f"{problem}; that is right only if the optimizer was started afresh on the way", stacklevel=2)
