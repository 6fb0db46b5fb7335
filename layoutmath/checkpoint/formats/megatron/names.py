"""How Megatron spells the names of one model: in a rank's state dict, and as the keys of `torch_dist`.

A key stands for a parameter of all the layers, and of all their experts, which are stacked on leading dims. *Apart*,
each has a name of its own:

    decoder.layers.mlp.experts.experts.linear_fc1.weight              [layer, expert, ...]
    decoder.layers.3.mlp.experts.local_experts.5.linear_fc1.weight    [...]

Transformer Engine makes a norm a part of the linear layer that follows it. Keys, and the names here, do as it does.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from itertools import product
from math import prod

from layoutmath.checkpoint.contents.metadata import Shape, Tensor
from layoutmath.checkpoint.formats.common.boxed import StoredBox, boxed_tensor, boxes_of
from layoutmath.checkpoint.formats.common.samples import are_equal
from layoutmath.checkpoint.formats.dcp.writer import StackPlace
from layoutmath.checkpoint.transforms import rename
from layoutmath.errors import LayoutError

EMBEDDING, HEAD, EXTRA_STATE = "embedding.word_embeddings.weight", "output_layer.weight", "._extra_state"
LAYER = re.compile(r"decoder\.layers\.([0-9]{1,6})\.")
EXPERT = re.compile(r"\.experts\.local_experts\.([0-9]{1,6})\.")

_MAX_MEMBERS = 1 << 20  # of a stack
_ALL_LAYERS = re.compile(r"decoder\.layers\.(?![0-9])")
_ALL_EXPERTS = re.compile(r"\.experts\.experts\.(?![0-9])")
_FIRST_NORM = "input_layernorm.", "self_attention.linear_qkv.layer_norm_"  # alone, and as a part of its linear layer
_SECOND_NORM = "pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"


def are_megatrons(names: Collection[str]) -> bool:
    return any(name.startswith("decoder.layers.") and ".linear_" in name for name in names)


def is_of_optimizer(name: str) -> bool:
    return name.startswith(("optimizer.", "chained_"))


def is_of_experts(name: str) -> bool:
    return ".experts." in name


def is_trained(name: str) -> bool:
    """A router's bias is a buffer."""
    return not is_of_optimizer(name) and not name.endswith(".expert_bias")


def stacked_dims(name: str) -> int:
    return sum(stack.search(name) is not None for stack in (_ALL_LAYERS, _ALL_EXPERTS))


def apart(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors of each layer and each expert, from any of the spellings."""
    members = {member.name: member for name, tensor in tensors.items() for member in _unstacked(rename(tensor, name))}
    found: dict[str, Tensor] = {}
    for stored_name, tensor in members.items():
        name = stored_name.replace(*_SECOND_NORM)
        if f"{name.partition(_FIRST_NORM[0])[0]}self_attention.linear_qkv.weight" in members:
            name = name.replace(*_FIRST_NORM)
        if name in found and not are_equal(found[name], tensor):
            raise LayoutError(f"{stored_name!r} is there under both of its spellings, and they differ")
        found[name] = rename(tensor, name)
    return found


def _unstacked(tensor: Tensor) -> Iterator[Tensor]:
    """Megatron stores each member in boxes of its own, so this only deals out those."""
    dims, dtype = stacked_dims(tensor.name), tensor._kind.dtype
    if not dims:
        yield tensor
        return
    if len(tensor.shape) <= dims or not 0 < prod(tensor.shape[:dims]) <= _MAX_MEMBERS:
        raise LayoutError(f"tensor {tensor.name!r} of shape {tensor.shape} is no stack of layers or of experts")
    members: dict[Shape, list[StoredBox]] = {}
    for offsets, sizes, (chunk, start) in boxes_of(tensor):
        indices = product(*(range(offsets[dim], offsets[dim] + sizes[dim]) for dim in range(dims)))
        for number, index in enumerate(indices):
            address = chunk, start + number * dtype.nbytes(sizes[dims:])
            members.setdefault(index, []).append(StoredBox(offsets[dims:], sizes[dims:], address))
    for index in sorted(members):
        name = _ALL_LAYERS.sub(f"decoder.layers.{index[0]}.", tensor.name, count=1)
        name = _ALL_EXPERTS.sub(f".experts.local_experts.{index[-1]}.", name, count=1)
        yield boxed_tensor(name, dtype, tensor.shape[dims:], members[index])


def with_both_norms(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The key of the norm before experts depends on whether Transformer Engine is used. This serves either."""
    alone, in_linear = _SECOND_NORM
    twins = {
        name.replace(in_linear, alone): tensor
        for name, tensor in tensors.items()
        if f"{name.partition(in_linear)[0]}mlp.router.weight" in tensors
    }
    return {**tensors, **twins}


def _by_layer(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    layers: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if layer := LAYER.match(name):
            layers.setdefault(layer[1], {})[name[layer.end() :]] = tensor
    return layers


def layers_are_alike(tensors: Mapping[str, Tensor]) -> bool:
    layers = _by_layer(tensors).values()
    return len({frozenset((name, own.shape, own.dtype) for name, own in layer.items()) for layer in layers}) == 1


def check_layers(tensors: Mapping[str, Tensor]) -> None:
    """The dense layers must all have the same names, and so must those with experts."""
    layers = _by_layer(tensors)
    for has_experts in (False, True):
        alike = {number: own for number, own in layers.items() if any(map(is_of_experts, own)) == has_experts}
        expected = set().union(*alike.values())
        for number, own in alike.items():
            if absent := expected - own.keys():
                raise LayoutError(f"layer {number} lacks {min(absent)!r}, which other layers have")


def stacked(names: Collection[str], *, by_layer: bool) -> dict[str, StackPlace]:
    """Where each name that is apart belongs among the keys. The layers stay apart unless `by_layer`."""
    stacks: dict[str, dict[Shape, str]] = {}
    for name in names:
        key, index = name, []
        if by_layer and (layer := LAYER.search(key)):
            key, index = key.replace(layer[0], "decoder.layers.", 1), [int(layer[1])]
        if expert := EXPERT.search(key):
            key, index = key.replace(expert[0], ".experts.experts.", 1), [*index, int(expert[1])]
        stacks.setdefault(key, {})[tuple(index)] = name
    members: dict[str, StackPlace] = {}
    for key, stack in stacks.items():
        counts = tuple(max(numbers) + 1 for numbers in zip(*stack, strict=True))
        if prod(counts) != len(stack):
            raise LayoutError(f"{key!r} stacks {' by '.join(map(str, counts))} tensors, but has {len(stack)}")
        members |= {name: StackPlace(key, index, counts) for index, name in stack.items()}
    return members
