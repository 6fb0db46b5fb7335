"""Between transformers' tensors and Megatron's. `sharding/shipped/megatron.toml` says how, for both directions."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from layoutmath.checkpoint.contents.metadata import Checkpoint, Naming, Tensor
from layoutmath.checkpoint.formats import huggingface
from layoutmath.checkpoint.formats.megatron import common_state, flat_state, names
from layoutmath.checkpoint.parsing import listing
from layoutmath.checkpoint.sharding import placing, rule_files
from layoutmath.checkpoint.sharding.language import documents
from layoutmath.checkpoint.sharding.rules.sharding import Rules
from layoutmath.checkpoint.training.checkpoints import state_of, with_parameters, with_state
from layoutmath.checkpoint.transforms.casting import is_quantised
from layoutmath.errors import LayoutError

# Under these options, tensors of the same names and shapes are another model.
_FOREIGN_OPTIONS = ("rotary_interleaved", "apply_layernorm_1p", "layernorm_zero_centered_gamma", "squared_relu")
# Settings that no weight shows, as the trainer and config.json name them. A user may mean to change one.
_SETTINGS = {"rotary_base": "rope_theta", "layernorm_epsilon": "rms_norm_eps", "norm_epsilon": "rms_norm_eps"}
_PARTS = ("embedding.", "decoder.", "output_layer.")


def _rules(config: Mapping[str, Any]) -> Rules:
    """For whole tensors. Megatron pads the vocabulary as it loads, to suit the sizes that it then runs at."""
    rules = rule_files.parse("megatron", {}, {**config, "make_vocab_size_divisible_by": 1})
    rules.place(names.EMBEDDING, 2)  # which refuses a type of model that they do not know
    return rules


def _check(weights: Checkpoint, rules: Rules) -> None:
    """Each has a name and a shape that the rules know, and none is missing."""
    rules.meet(weights.tensors)
    if foreign := [name for name in weights.tensors if not name.startswith(_PARTS) or rules.rule_of(name) is None]:
        raise LayoutError(f"the mapping to Megatron has no place for {listing(foreign, 3)}; leave it out with --skip")
    placing.place(weights, rules)
    if not weights._origin.skipped:
        rules.review(weights.tensors, ())
        names.check_layers(weights.tensors)


def from_transformers(weights: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    """The result has its layers and its experts apart."""
    tensors = huggingface.tied_once(weights.tensors, config)
    if computed := [name for name in tensors if name.endswith("rotary_emb.inv_freq")]:
        warnings.warn(f"Megatron computes {listing(computed, 1)}, which is left out", stacklevel=2)
        tensors = {name: tensor for name, tensor in tensors.items() if name not in computed}
    if quantised := [name for name, tensor in tensors.items() if is_quantised(tensor)]:
        raise LayoutError(f"Megatron takes no quantised weights, such as {listing(quantised, 1)}")
    rules = _rules(config)
    result = rules.transformed(with_parameters(weights, tensors, {}))
    _check(result, rules)
    return result


class MegatronNaming(Naming):
    """`arguments` are those of the trainer, if the checkpoint has them."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.arguments = arguments

    def with_named_state(self, checkpoint: Checkpoint) -> Checkpoint:
        return flat_state.with_names(checkpoint)

    def to_transformers(self, weights: Checkpoint, config: dict[str, Any]) -> Checkpoint:
        _check_arguments(self.arguments, config)
        _warn_of_settings(self.arguments, config)
        if documents.ties_head(config) and names.HEAD in weights.tensors:
            raise LayoutError(f"config.json ties the head to the embedding, but the checkpoint has {names.HEAD!r}")
        rules, apart = _rules(config), with_parameters(weights, names.apart(weights.tensors), {})
        _check(apart, rules)
        return rules.restored(apart)

    def for_other_trainers(self, checkpoint: Checkpoint) -> Checkpoint:
        """The optimizer's states are mapped as the weights are. Without a configuration, no name changes."""
        if not (config := documents.config_of(checkpoint._origin)):
            warnings.warn(
                f"{checkpoint.path}: the names stay Megatron's; for those of transformers, give --model", stacklevel=2
            )
            return checkpoint

        def mapped(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return huggingface.weights_for_transformers(with_parameters(checkpoint, tensors, {}), config).tensors

        state = state_of(checkpoint)
        weights, states = mapped(state.weights), {kind: mapped(table) for kind, table in state.states.items()}
        groups = common_state.with_members(state.groups, weights)
        return with_state(checkpoint, replace(state, weights=weights, ties={}, states=states, groups=groups))


def _check_arguments(arguments: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    """What shapes do not tell: 8 heads of 64 fill the rows that 4 of 128 do."""
    if options := [option for option in _FOREIGN_OPTIONS if arguments.get(option)]:
        raise LayoutError(f"the model was trained with {listing(options)}, which no model that we export to has")
    heads = arguments.get("num_attention_heads")
    groups = arguments.get("num_query_groups") if arguments.get("group_query_attention") else heads
    stated = config.get("num_attention_heads"), config.get("num_key_value_heads") or config.get("num_attention_heads")
    if heads is not None and (heads, groups) != stated:
        raise LayoutError(
            f"the model was trained with {heads} attention heads in {groups} groups, but config.json has {stated[0]} in"
            f" {stated[1]}; give its own configuration with --model"
        )


def _warn_of_settings(arguments: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    rope = config.get("rope_parameters")
    stated = {**config, **rope} if isinstance(rope, dict) else config
    routing = {"moe_router_topk": "num_experts_per_tok"} if arguments.get("num_experts") else {}
    for option, key in (_SETTINGS | routing).items():
        if option in arguments and key in stated and arguments[option] != stated[key]:
            message = f"the model was trained with {option} = {arguments[option]}, but config.json has {key} ="
            warnings.warn(f"{message} {stated[key]}", stacklevel=2)
