"""Read `torch_dist`: a Distributed Checkpoint of tensors and of objects, beside the state that all ranks share."""

import re
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

from layoutmath.checkpoint.contents.metadata import Checkpoint, Opaque, Shape, Tensor
from layoutmath.checkpoint.formats import dcp
from layoutmath.checkpoint.formats.base import Source
from layoutmath.checkpoint.formats.common.boxed import StoredBox, boxed_tensor
from layoutmath.checkpoint.formats.common.torch_files import TorchFile, as_value
from layoutmath.checkpoint.formats.containers.torch_archive import ArchivedTensor
from layoutmath.checkpoint.formats.megatron import common_state, flat_state, names
from layoutmath.checkpoint.parsing import MAX_HEADER, as_name, blame, expect, parse_json
from layoutmath.checkpoint.storage.base import Location
from layoutmath.checkpoint.training.spellings import is_flat_buffer
from layoutmath.checkpoint.transforms import address_of
from layoutmath.errors import LayoutError

BACKEND_FILE, COMMON_FILE, BACKEND = "metadata.json", "common.pt", "torch_dist"

_COMMON_OBJECT = "common_state"  # where newer releases keep what was in that file
_STATE = re.compile(r"(?:chained_[0-9]+\.)?optimizer\.state\.\w+\.(.+)")


def backend_of(folder: Location) -> object:
    """What saved the tensors, if this is a distributed checkpoint of Megatron's."""
    try:
        return parse_json((folder / BACKEND_FILE).read_all(MAX_HEADER)).get("sharded_backend")
    except (LayoutError, OSError):  # many tools have a file of this name
        return None


def read(source: Source, folder: Location) -> Checkpoint:
    if (backend := backend_of(folder)) is None:
        raise LayoutError(f"{folder / BACKEND_FILE} is missing or damaged, so the save or the copy is not finished")
    if backend != BACKEND:
        raise LayoutError(f"{folder} was saved as {backend!r:.40}; have Megatron save it with --ckpt-format {BACKEND}")
    source.open(folder / BACKEND_FILE)
    metadata = dcp.Metadata(source, folder / dcp.METADATA)
    objects: dict[str, list[str]] = {}  # the items of each, which are named KEY/shard_PLACE
    for name in filter(metadata.is_value, metadata.entries):
        objects.setdefault(as_name(name).partition("/")[0], []).append(name)

    of_tensors = replace(source, wanted=lambda name: not metadata.is_value(name) and source.wanted(name))
    checkpoint = dcp.read_entries(of_tensors, [metadata])
    weights = {name: tensor for name, tensor in checkpoint.tensors.items() if not names.is_of_optimizer(name)}
    with blame(metadata.location):
        for name, tensor in checkpoint.tensors.items():
            if (state := _STATE.fullmatch(name)) and state[1] in metadata.entries:
                checkpoint.tensors[name] = _in_shape(tensor, metadata.describe(state[1])[1])
        values = _values(metadata, objects, weights)
    common = _common_state(source, metadata, objects)
    values = common_state.values_of(common, weights) | values
    checkpoint.values = {name: value for name, value in values.items() if source.wanted(name)}
    has_optimizer = len(weights) < len(checkpoint.tensors)
    if has_optimizer and common_state.has_remainders(common_state.arguments_of(common)):
        source.origin.unnamed = common_state.REMAINDERS
    flat_state.declare(source, checkpoint.tensors)
    return checkpoint


def _common_state(source: Source, metadata: dcp.Metadata, objects: dict[str, list[str]]) -> dict[Any, Any]:
    folder = metadata.location.parent
    if _COMMON_OBJECT in objects:
        with blame(metadata.location):
            state = _object(metadata, objects[_COMMON_OBJECT][0])
    else:
        state = TorchFile(source.open(folder / COMMON_FILE)).tree
    return expect(state, dict, f"{folder}: the common state")


def _object(metadata: dcp.Metadata, item: str) -> Any:
    """Each is saved in a list."""
    match metadata.tree(item):
        case [saved]:
            return saved
        case other:
            return other


def _values(metadata: dcp.Metadata, objects: dict[str, list[str]], weights: dict[str, Tensor]) -> dict[str, Any]:
    """What the objects have to tell. Most are the empty extra state of a module, and tell nothing."""
    values: dict[str, Any] = {}
    optimizers = []
    for key, items in objects.items():
        if key.endswith(names.EXTRA_STATE):
            if metadata.source.wanted(key) and not is_empty(_object(metadata, items[0])):
                values[key] = Opaque("the extra state of a module")
        elif is_flat_buffer(key):  # the others are the sizes of buckets
            optimizers += [_object(metadata, items[0])] if key.endswith(".optimizer") else []
        elif key != _COMMON_OBJECT:
            values[key] = as_value(_object(metadata, items[0])) if len(items) == 1 else common_state.OF_EACH_RANK
    return values | common_state.optimizer_settings(optimizers, weights)


def is_empty(extra_state: Any) -> bool:
    """Transformer Engine keeps the scales of FP8 there, and else `None` or no bytes."""
    return extra_state is None or (isinstance(extra_state, ArchivedTensor) and not extra_state.span)


def _in_shape(state: Tensor, shape: Shape) -> Tensor:
    """A state of the optimizer, in its weight's shape.

    Older releases cut it into a grid of pieces, and store it with the shape of the grid and one flat dim for a piece.
    """
    if state.shape == shape or len(state.shape) != len(shape) + 1 or not prod(shape):
        return state
    grid, dtype = state.shape[:-1], state._kind.dtype
    pieces_fit = prod(state.shape) == prod(shape) and prod(grid) <= len(state._kind.shard_sets[0].rows)
    if not pieces_fit or any(length % count for length, count in zip(shape, grid, strict=True)):
        raise LayoutError(f"tensor {state.name!r} of shape {state.shape} is not pieces of its weight's {shape}")
    sizes = tuple(length // count for length, count in zip(shape, grid, strict=True))
    chunk, start = address_of(state)
    corners = product(*(range(0, length, size) for length, size in zip(shape, sizes, strict=True)))
    pieces = [
        StoredBox(corner, sizes, (chunk, start + number * dtype.nbytes(sizes))) for number, corner in enumerate(corners)
    ]
    return boxed_tensor(state.name, dtype, shape, pieces)
