"""From a checkpoint to its training state, and back."""

import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

from layoutmath.checkpoint.contents import dtypes
from layoutmath.checkpoint.contents.chunks import Absent
from layoutmath.checkpoint.contents.metadata import WHOLE, Checkpoint, Opaque, Tensor, stored_tensor
from layoutmath.checkpoint.parsing import blame
from layoutmath.checkpoint.sharding.language import documents
from layoutmath.checkpoint.sharding.placing import check_state
from layoutmath.checkpoint.training import spellings
from layoutmath.checkpoint.training.state import EMBEDDING, HEAD, MASTER, MODEL_KEY, WEIGHTS, TrainingState
from layoutmath.checkpoint.training.trees import name_of
from layoutmath.checkpoint.transforms import rename, with_tensors
from layoutmath.errors import LayoutError


def state_of(checkpoint: Checkpoint, *, only_weights: bool = False) -> TrainingState[Tensor]:
    """A tensor that cannot be read has its place in the state, and is refused only when something reads it."""
    if checkpoint._origin.selected:
        return TrainingState(dict(checkpoint.tensors), dict(checkpoint._origin.ties))
    if not only_weights:
        checkpoint = checkpoint._origin.naming.with_named_state(checkpoint)
    tensors, values, origin = dict(checkpoint.tensors), {}, checkpoint._origin
    for name, value in checkpoint.values.items():
        if isinstance(value, Opaque) and value.state:
            nothing = Absent(str(checkpoint.path), f"{name!r} is {value.what}; leave it out with --skip")
            tensors[name] = stored_tensor(name, dtypes.BY_NAME["uint8"], (1, 1), WHOLE, {0: (nothing, 0)})
        else:
            values[name] = value
    with blame(checkpoint.path):
        state = spellings.find(tensors, values, origin.keys, origin.ties)
    state.unnamed = origin.unnamed or state.unnamed
    return state


def portable_state_of(checkpoint: Checkpoint) -> TrainingState[Tensor]:
    """For another trainer than the one that saved it, whose own model the other would not have."""
    check_state(checkpoint)
    state = state_of(checkpoint._origin.naming.for_other_trainers(checkpoint))
    with blame(checkpoint.path):
        state.require_names()
    # transformers saves a tied matrix once, but a trainer asks for every name in its model's state dict.
    lacks_head = EMBEDDING in state.weights and HEAD not in state.weights
    if lacks_head and documents.ties_head(documents.config_of(checkpoint._origin)):
        state.weights[HEAD], state.ties[HEAD] = state.weights[EMBEDDING], EMBEDDING
    return state


def with_state(checkpoint: Checkpoint, state: TrainingState[Tensor]) -> Checkpoint:
    """The checkpoint with this state for its contents, under the names that torch's `get_state_dict` leads to."""
    tensors, values = state.tree()
    names = {keys: name_of(keys) for keys in (*tensors, *values)}
    saved = checkpoint._origin.keys  # which still hold for the rest of the state
    keys = {name: saved.get(name, keys) if len(keys) == 1 else keys for keys, name in names.items()}
    ties = {f"{MODEL_KEY}.{alias}": f"{MODEL_KEY}.{owner}" for alias, owner in state.ties.items()}
    result = with_tensors(checkpoint, [rename(tensor, names[keys]) for keys, tensor in tensors.items()])
    origin = replace(checkpoint._origin, keys=keys, ties=ties, selected=False, unnamed=state.unnamed, structure=None)
    return replace(result, values={names[keys]: value for keys, value in values.items()}, _origin=origin)


def with_parameters(checkpoint: Checkpoint, tensors: dict[str, Tensor], ties: dict[str, str]) -> Checkpoint:
    """The checkpoint with just these tensors, under these names, which are final."""
    ties = {alias: owner for alias, owner in ties.items() if alias in tensors and owner in tensors}
    result = with_tensors(checkpoint, [rename(tensor, name) for name, tensor in tensors.items()])
    return replace(
        result, values={}, _origin=replace(checkpoint._origin, keys={}, structure=None, ties=ties, selected=True)
    )


def is_of_optimizer(kind: str | None) -> bool:
    """Whether `only` needs more than the weights for this kind."""
    return kind not in (None, WEIGHTS)


def only(checkpoint: Checkpoint, kind: str | None) -> Checkpoint:
    """One tensor of this kind for each parameter, under the model's own name; or, for `None`, everything as it is."""
    if kind is None:
        return checkpoint
    if not isinstance(kind, str):
        raise TypeError(
            f"only must be {WEIGHTS!r}, {MASTER!r} or a state's name, not {type(kind).__name__} {kind!r:.40}"
        )
    state = state_of(checkpoint, only_weights=kind == WEIGHTS)
    with blame(checkpoint.path):
        return with_parameters(checkpoint, state.select(kind), state.ties)


def as_transformers_has_them(parameters: Checkpoint, config: dict[str, Any]) -> Checkpoint:
    """What `only` gave, under the names and in the shapes of the model of transformers with this configuration."""
    mapped = parameters._origin.naming.to_transformers(parameters, config)
    names = spellings.without_owner(mapped.tensors)
    tensors = {names[name]: tensor for name, tensor in mapped.tensors.items()}
    ties = {names[alias]: names[owner] for alias, owner in mapped._origin.ties.items()}
    if documents.ties_head(config) and HEAD in ties:  # transformers ties it again
        del tensors[HEAD]
    return with_parameters(mapped, tensors, ties)


def warn_of_prefix(checkpoint: Checkpoint) -> None:
    """Beside a model's configuration, a trainer's tree looks like a model, but its loader would ignore every name."""
    with suppress(LayoutError):
        weights = state_of(checkpoint, only_weights=True).weights if checkpoint._origin.keys else {}
        if renamed := [(tensor.name, name) for name, tensor in weights.items() if tensor.name != name]:
            saved, own = renamed[0]
            warnings.warn(
                f"the names keep the trainer's keys, as in {saved!r} for {own!r}, so the model's own loader will not"
                " find them; give --format huggingface, or --only weights",
                stacklevel=4,
            )
