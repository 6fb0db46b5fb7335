"""A folder that transformers loads: the weights alone, whole, under its names, with a configuration that fits them."""

import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from layoutmath.checkpoint.contents.metadata import CONFIG, Checkpoint, Tensor
from layoutmath.checkpoint.formats.base import FileLayout, Output
from layoutmath.checkpoint.formats.common.samples import are_equal, sample
from layoutmath.checkpoint.formats.common.weight_files import STEM
from layoutmath.checkpoint.formats.safetensors import Safetensors
from layoutmath.checkpoint.parsing import blame, listing
from layoutmath.checkpoint.planner import CheckpointPlan
from layoutmath.checkpoint.sharding import rule_files
from layoutmath.checkpoint.sharding.base import check_shape
from layoutmath.checkpoint.sharding.language import documents
from layoutmath.checkpoint.training.checkpoints import as_transformers_has_them, only
from layoutmath.checkpoint.training.state import EMBEDDING, HEAD, WEIGHTS
from layoutmath.checkpoint.transforms.casting import plain_floats
from layoutmath.core.kernels.cast import TARGETS
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Ints

_DTYPE_KEYS = ("dtype", "torch_dtype")
_LAYER = re.compile(r"(.*?(?:^|\.)(?:layers|layer|h|blocks|block))\.([0-9]{1,6})\.")
_SAMPLED = 1024  # elements
_UNCHECKED = "give its own configuration with --model, or write the weights unchecked with --only weights"


def weights_for_transformers(checkpoint: Checkpoint, config: dict[str, Any]) -> Checkpoint:
    """The weights under the names that transformers has for them, checked against the model's configuration."""
    weights = only(checkpoint, WEIGHTS)
    with blame(checkpoint.path):
        weights = as_transformers_has_them(weights, config)
        _check(weights, config)
    return weights


def required_config(checkpoint: Checkpoint) -> dict[str, Any]:
    if not (config := documents.config_of(checkpoint._origin)):
        raise LayoutError(f"this format needs a {CONFIG}, and {checkpoint._origin.model} has none; give --model")
    return config


def tied_once(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """A decoder's tensors, with a matrix that is tied under the embedding's name alone."""
    kept = dict(tensors)
    head = kept.pop(HEAD, None) if documents.ties_head(config) else None
    if head is not None and not are_equal(head, kept.setdefault(EMBEDDING, head)):
        raise LayoutError(f"{CONFIG} ties {HEAD!r} to the embedding, but they differ")
    return kept


def corrected_config(written: Checkpoint) -> Iterator[tuple[str, bytes]]:
    """For `Format.finish`: the configuration, if it does not yet state the dtype that most plain floats have."""
    config = documents.config_of(written._origin)
    sizes: Counter[str] = Counter()
    for tensor in plain_floats(written.tensors).values():
        sizes[tensor.dtype] += prod(tensor.shape)
    if config and sizes.total():
        [(dtype, _)] = sizes.most_common(1)
        stated = {} if any(key in config for key in _DTYPE_KEYS) else {_DTYPE_KEYS[0]: dtype}
        if (corrected := _with_dtype(config | stated, dtype)) != config:
            yield CONFIG, json.dumps(corrected, indent=2).encode() + b"\n"


class HuggingFace(Safetensors):
    needs_config = True

    def keeps_shards(self, plan: CheckpointPlan) -> bool:
        return False

    def prepare(self, checkpoint: Checkpoint) -> Checkpoint:
        config = required_config(checkpoint)
        weights = weights_for_transformers(checkpoint, config)
        if documents.ties_head(config):
            _warn_of_untied_head(weights.tensors)
        notes = {**weights._origin.notes, "format": "pt"}
        return replace(weights, _origin=replace(weights._origin, stem=STEM, notes=notes))

    def lay_out(self, output: Output) -> list[FileLayout]:
        if output.sharding.ranks:
            raise LayoutError("transformers loads whole tensors; leave out --to, or split the result in a second run")
        return super().lay_out(output)

    def finish(self, output: Output, files: Sequence[FileLayout], crcs: Ints) -> Iterator[tuple[str, bytes]]:
        yield from super().finish(output, files, crcs)
        yield from corrected_config(output.source)


def _warn_of_untied_head(tensors: Mapping[str, Tensor]) -> None:
    """A trainer that loses the tie trains two matrices, which then differ from their first values on."""
    both = [tensors[name] for name in (HEAD, EMBEDDING) if name in tensors and tensors[name].dtype in TARGETS]
    if len({sample(tensor, _SAMPLED).tobytes() for tensor in both}) > 1:
        warnings.warn(
            f"{CONFIG} ties {HEAD!r} to the embedding, but they differ, and a loader may drop the head; set"
            " tie_word_embeddings to false there",
            stacklevel=2,
        )


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """A model that is made of several has a configuration for each."""
    parts = {
        key: _with_dtype(part, dtype)
        for key, part in config.items()
        if key.endswith("_config") and key != "quantization_config" and isinstance(part, dict)
    }
    return config | parts | {key: dtype for key in _DTYPE_KEYS if key in config}


def _check(weights: Checkpoint, config: Mapping[str, Any]) -> None:
    """transformers only warns of a name that it does not know, and makes up the weights that it misses."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    for gap in _gaps(weights.tensors, text):
        message = f"{CONFIG} {gap}; the names are like {listing(weights.tensors, 2)}"
        if not weights._origin.skipped:
            raise LayoutError(f"{message}; {_UNCHECKED}")
        warnings.warn(f"{weights.path}: {message}", stacklevel=2)
    try:
        rules = rule_files.read(documents.AUTO, {}, dict(config))
    except LayoutError:  # no rules are shipped that know this type's names and shapes
        return
    rules.meet(weights.tensors)
    for name, tensor in weights.tensors.items():
        try:
            for placement in rules.place(name, len(tensor.shape))[1]:
                check_shape(placement, placement.transposed(tensor.shape))
        except LayoutError as error:
            raise LayoutError(
                f"tensor {name!r} of shape {tensor.shape} does not fit the {config.get('model_type')!r:.60} in"
                f" {CONFIG} ({str(error).partition(';')[0]}); leave it out with --skip '*{name}*', {_UNCHECKED}"
            ) from None


def _gaps(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> Iterator[str]:
    """What the configuration of a model of any type promises, and the weights lack."""
    layers = config.get("num_hidden_layers", config.get("n_layer"))
    stacks: dict[str, set[int]] = {}
    for match in filter(None, map(_LAYER.match, tensors)):
        stacks.setdefault(match[1], set()).add(int(match[2]))
    # A model may have several stacks of layers, such as a vision tower's, and some count two sublayers as one.
    if type(layers) is int and stacks and sum(map(len, stacks.values())) < layers:
        yield f"has {layers} layers, but the checkpoint has {max(map(len, stacks.values()))}"

    if type(vocabulary := config.get("vocab_size")) is int:
        tables = [tensor for tensor in tensors.values() if len(tensor.shape) == 2 and vocabulary in tensor.shape]
        is_causal = str(config.get("architectures")).endswith("ForCausalLM']")
        if not tables:
            yield f"has a vocabulary of {vocabulary}, but no matrix is that long"
        elif is_causal and config.get("tie_word_embeddings") is False and HEAD not in tensors and len(tables) < 2:
            yield "does not tie the head to the embedding, but the checkpoint has only one of them"


FORMAT = HuggingFace()
