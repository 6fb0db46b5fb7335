"""Write `torch_dist`, in a folder that Megatron's `--load` takes. It loads that at any parallel sizes.

Each layer and each expert is an item of its own, since a rank reads the whole of every item that it needs a part of.
"""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from layoutmath.checkpoint.contents import dtypes
from layoutmath.checkpoint.contents.metadata import Checkpoint, Opaque, Tensor
from layoutmath.checkpoint.formats import huggingface
from layoutmath.checkpoint.formats.base import FileLayout, Output
from layoutmath.checkpoint.formats.containers import pickler, torch_skeleton
from layoutmath.checkpoint.formats.dcp.writer import DcpWriter, StackPlace
from layoutmath.checkpoint.formats.megatron import common_state, mapping, names, torch_dist
from layoutmath.checkpoint.formats.megatron.common_state import ARGUMENTS
from layoutmath.checkpoint.parsing import blame, listing
from layoutmath.checkpoint.training.checkpoints import state_of, with_parameters
from layoutmath.checkpoint.training.state import MASTER, STEP, TrainingState
from layoutmath.checkpoint.transforms import casting
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Ints

TRACKER, RELEASE = "latest_checkpointed_iteration.txt", "release"

_STATES = {MASTER: "param", "exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}  # and what Megatron calls them
_BACKENDS = {
    "sharded_backend": torch_dist.BACKEND,
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_FLOAT32 = dtypes.BY_NAME["float32"]
_NO_EXTRA_STATE = [None]
# Without a version, Megatron takes the rows of the attention's weights for an older order. Its 3.1 differs only in the
# keys of flat optimizer buffers, which are never written here.
_VERSION = 3.0
_CONTENT, _LAYERS_APART = "content_metadata", "non_homogeneous_layers"


def folder_of(step: str | int) -> str:
    return f"iter_{step:07}" if isinstance(step, int) else step


class MegatronWriter(DcpWriter):
    """A prepared checkpoint has its layers and its experts apart, and the common state for its values."""

    name = "megatron"
    needs_config = True
    takes_layouts = False

    def prepare(self, checkpoint: Checkpoint) -> Checkpoint:
        state = state_of(checkpoint)
        is_own = names.are_megatrons(state.weights)
        weights = _as_megatrons(checkpoint, state.weights, state.ties)
        tensors, values = dict(weights), dict(state.values) if is_own else {}
        content = values.get(_CONTENT)
        were_apart = isinstance(content, dict) and content.get(_LAYERS_APART)
        values[_CONTENT] = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
        if were_apart or not names.layers_are_alike(weights):
            values[_CONTENT][_LAYERS_APART] = True
        values["checkpoint_version"] = _VERSION

        with blame(checkpoint.path):
            state.require_names()
            moments = _moments(state)
        for kind, table in moments.items():
            converted = _as_megatrons(checkpoint, table, {})
            tensors |= {f"optimizer.state.{kind}.{name}": tensor for name, tensor in converted.items()}
        if moments:
            has_experts = any(map(names.is_of_experts, weights))
            values = common_state.with_optimizer(values, state, is_own=is_own, has_experts=has_experts)
            values[_CONTENT]["distrib_optim_sharding_type"] = common_state.RESHARDABLE
        if lost := [*state.tensors, *(() if is_own else state.values)]:
            warnings.warn(f"Megatron has no use for {listing(lost, 1000)}, which is left out", stacklevel=2)
        return replace(with_parameters(checkpoint, tensors, {}), values=values)

    def members_of(self, source: Checkpoint) -> dict[str, StackPlace]:
        return names.stacked(source.tensors, by_layer=not source.values[_CONTENT].get(_LAYERS_APART))

    def values_of(self, source: Checkpoint) -> dict[str, Any]:
        """Megatron asks for the extra state of each linear layer, and with Transformer Engine for that of more."""
        items = {}
        for key, index, counts in self.members_of(source).values():
            module, _, last = key.rpartition(".")
            if last == "weight" and "layer" in module and key != names.HEAD and not names.is_of_optimizer(key):
                place = "_".join(".".join(map(str, numbers)) for numbers in (index or (0,), counts or (1,)))
                for own in (module, module.replace(".linear_proj", ".core_attention")):
                    items[f"{own}{names.EXTRA_STATE}/shard_{place}"] = _NO_EXTRA_STATE
        return items

    def lay_out(self, output: Output) -> list[FileLayout]:
        folder = folder_of(_step(output.source))
        return [replace(file, name=f"{folder}/{file.name}") for file in super().lay_out(output)]

    def finish(self, output: Output, files: Sequence[FileLayout], crcs: Ints) -> Iterator[tuple[str, bytes]]:
        step = _step(output.source)
        folder = folder_of(step)
        inside = [replace(file, name=file.name.removeprefix(f"{folder}/")) for file in files]
        for name, data in super().finish(output, inside, crcs):
            yield f"{folder}/{name}", data
        yield f"{folder}/{torch_dist.COMMON_FILE}", torch_skeleton.lay_out(_common_state(output.source)).data
        yield f"{folder}/{torch_dist.BACKEND_FILE}", json.dumps(_BACKENDS).encode()
        yield TRACKER, str(step).encode()


def _step(source: Checkpoint) -> str | int:
    """Megatron starts a new run from a release, and looks for no optimizer there."""
    iteration = source.values.get("iteration")
    return iteration if "optimizer" in source.values and isinstance(iteration, int) else RELEASE


def _common_state(source: Checkpoint) -> dict[str, Any]:
    state = {key: value for key, value in source.values.items() if not isinstance(value, Opaque)}
    if arguments := state.pop(ARGUMENTS, None):  # they count the samples that the run has seen
        state[ARGUMENTS] = pickler.instance("argparse.Namespace", **(arguments | {"no_save_rng": True}))
    return state


def _as_megatrons(checkpoint: Checkpoint, tensors: Mapping[str, Tensor], ties: Mapping[str, str]) -> dict[str, Tensor]:
    """One tensor for each parameter, from Megatron's names or from any that lead to those of transformers."""
    if names.are_megatrons(tensors):
        with blame(checkpoint.path):
            return names.with_both_norms(names.apart(tensors))
    config = huggingface.required_config(checkpoint)
    checked = huggingface.weights_for_transformers(with_parameters(checkpoint, dict(tensors), dict(ties)), config)
    with blame(checkpoint.path):
        return names.with_both_norms(mapping.from_transformers(checked, config).tensors)


def _moments(state: TrainingState[Tensor]) -> dict[str, dict[str, Tensor]]:
    """The three states of every parameter, in float32 and by Megatron's name for each; or none."""
    kinds = state.states.keys() - {STEP}
    if not kinds:
        return {}
    if kinds | {MASTER} != _STATES.keys():
        raise LayoutError(
            f"Megatron's Adam needs the states 'exp_avg' and 'exp_avg_sq', but these are {listing(sorted(kinds))};"
            " leave them out with --only weights"
        )
    trained = [name for name in state.weights if name not in state.ties and names.is_trained(name)]
    trained = [name for name in trained if not name.endswith("inv_freq")]
    tables = state.states | {MASTER: state.masters()}
    moments = {}
    for kind, own_name in _STATES.items():
        if frozen := [name for name in trained if name not in tables[kind]]:
            raise LayoutError(f"{listing(frozen, 3)} has no {kind}; leave the optimizer out with --only weights")
        table = {name: tables[kind][name] for name in trained}
        moments[own_name] = casting.cast_named(table, _FLOAT32, lambda tensor: tensor.dtype != _FLOAT32.name)
    return moments
