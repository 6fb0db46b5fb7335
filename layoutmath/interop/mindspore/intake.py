"""Read the forms in which MindSpore keeps a layout: a `Layout`, a strategy item and a parameter's layout tuple."""

import sys
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from layoutmath.core.checks import as_int, as_ints
from layoutmath.core.cuts import Cut
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.core.tensor_maps import rank_shape, tensor_strategy
from layoutmath.errors import LayoutError
from layoutmath.models import strategy_items
from layoutmath.models.strategy_items import Ints, Item

VIRTUAL_AXIS = "interleaved_parallel"


class Parameter(NamedTuple):
    """The first seven entries of a value of `Cell.parameter_layout_dict`."""

    dev_matrix: Ints
    tensor_map: tuple[int | Ints, ...]
    slice_shape: Ints
    field: int
    uniform_split: bool
    opt_group: str
    full_shape: Ints


def to_layout(x: Any, *, stage: int | None = None, opt_group_size: int | None = None) -> Layout:
    """The layout that MindSpore means by `x`, over MindSpore's own rank numbers.

    x: a `mindspore.parallel.Layout` that has been called, or its `to_dict()`; a strategy item, as a list, a JSON
        object or a protobuf message; a parameter's layout tuple; or just `(dev_matrix, tensor_map)`.
    stage: the pipeline stage. By default, the stages that an item lists, which then hold copies; else stage 0.
    opt_group_size: the size of the optimizer group that a layout tuple names. By default it follows from the tuple's
        two shapes, or MindSpore's running communicator is asked.

    >>> from layoutmath.interop.mindspore import to_layout
    >>> item = {"dev_matrix": [4, 2], "tensor_map": [0, -1], "opt_weight_shard_step": 2, "opt_weight_shard_size": -1}
    >>> to_layout(item, stage=1).slices((16, 3), 10)
    (slice(2, 4, None), slice(0, 3, None))
    """
    if hasattr(x, "to_dict") or (isinstance(x, Mapping) and "device_matrix" in x):
        if stage is not None:
            raise LayoutError(f"stage is {stage}, but a mindspore.parallel.Layout names its ranks; use its rank_list")
        return _from_named(x)
    item = read_item(x, opt_group_size)
    stages = read_stages(x, stage)
    ranks = prod(item.dev_matrix)
    layout = strategy_items.to_layout(item, first_rank=stages[0] * ranks)
    if len(stages) == 1:
        return layout
    everyone = [rank for stage in stages for rank in range(stage * ranks, (stage + 1) * ranks)]
    return Layout(Mesh({"stage": len(stages), **layout.mesh.axes}, ranks=everyone), layout.dims)


def parameter_shape(
    layout: Sequence[Any], shape: Sequence[int], rank: int, *, opt_group_size: int | None = None
) -> tuple[int, ...]:
    """The shape that a global `rank`, of any pipeline stage, stores of a tensor of `shape`, by its layout tuple.

    That is the tuple's `slice_shape` if it has one, and `shape` itself if the map is empty. Otherwise it is the rank's
    block of `full_shape` (or of `shape`), with dim 0 divided by the size of the optimizer group.

    >>> from layoutmath.interop.mindspore import parameter_shape
    >>> parameter_shape(([4, 2], [0, -1], [], 0, True, "dp", []), (16, 3), 13, opt_group_size=4)
    (2, 3)
    """
    parameter = _read_parameter(layout)
    shape, rank = as_ints(shape, "shape"), as_int(rank, "rank")
    if parameter.slice_shape or not parameter.tensor_map:
        return parameter.slice_shape or shape
    item = _parameter_item(parameter, opt_group_size)
    shape = parameter.full_shape or shape
    if len(shape) != len(item.tensor_map):
        raise LayoutError(f"the shape {shape} has {len(shape)} dims, but the tensor map is {list(item.tensor_map)}")
    return strategy_items.to_layout(item).local_shape(shape, rank % prod(item.dev_matrix))


def read_item(x: Any, opt_group_size: int | None = None) -> Item:
    """Any form but a `mindspore.parallel.Layout`, as a strategy item."""
    if isinstance(x, list | tuple):
        if len(x) > 5 and (x[5] is None or isinstance(x[5], str)):
            return _parameter_item(_read_parameter(x), opt_group_size)
        if len(x) != 2 and len(x) < 6:
            raise LayoutError(
                f"the layout {x!r:.80} has {len(x)} entries, but a strategy item has 6 or 7, a parameter's layout"
                " tuple 7 or more, and (dev_matrix, tensor_map) 2"
            )
        fields = dict(zip(Item._fields[:6], x, strict=False))
    elif isinstance(x, Mapping):
        fields = dict(x)
    elif hasattr(x, "opt_weight_shard_step"):
        fields = _message_fields(x)
    elif hasattr(x, "to_dict"):
        raise TypeError("this takes strategy items and layout tuples; for a Layout, use models.copy_groups")
    else:
        raise TypeError(
            "a MindSpore layout is a mindspore.parallel.Layout, a strategy item or a parameter's layout tuple,"
            f" not {type(x).__name__} {x!r:.80}"
        )
    if "dev_matrix" not in fields or "tensor_map" not in fields:
        raise LayoutError(f"a strategy item needs 'dev_matrix' and 'tensor_map', but this has {list(fields)!r:.120}")
    return Item(
        *_read_map(fields["dev_matrix"], fields["tensor_map"]),
        _optional_ints(fields.get("param_split_shape"), "param_split_shape"),
        as_int(fields.get("field", 0), "field"),
        as_int(fields.get("opt_weight_shard_step", 0), "opt_weight_shard_step"),
        as_int(fields.get("opt_weight_shard_size", 0), "opt_weight_shard_size", -1),
    )


def read_stages(x: Any, stage: int | None) -> Ints:
    """The given stage; else those in the seventh entry of a strategy item, ascending; else stage 0."""
    if stage is not None:
        return (as_int(stage, "stage"),)
    if isinstance(x, list | tuple) and len(x) > 6 and not (x[5] is None or isinstance(x[5], str)):
        return tuple(sorted(set(as_ints(x[6], "stages")))) or (0,)
    return (0,)


def _optional_ints(values: Any, name: str) -> Ints:
    return () if values is None else as_ints(values, name)


def _read_map(dev_matrix: Any, tensor_map: Any) -> tuple[Ints, tuple[int | Ints, ...]]:
    tensor_strategy(dev_matrix, tensor_map)  # refuses whatever is not a tensor map
    entries = (as_ints(entry, "tensor_map", -1) if np.ndim(entry) else int(entry) for entry in tensor_map)
    return as_ints(dev_matrix, "dev_matrix"), tuple(entries)


def _message_fields(message: Any) -> dict[str, Any]:
    """From a `ParallelLayouts` message. One TensorMap in it is a flat map, and several are a nested one."""
    fields = {name: getattr(message, name) for name in ("field", "opt_weight_shard_step", "opt_weight_shard_size")}
    for name in ("dev_matrix", "param_split_shape"):
        if len(getattr(message, name)):
            fields[name] = list(getattr(message, name)[0].dim)
    maps = [list(entry.dim) for entry in message.tensor_map]
    return {**fields, "tensor_map": maps[0] if len(maps) == 1 else [entry for entry in maps if entry]}


def _read_parameter(layout: Any) -> Parameter:
    if not isinstance(layout, list | tuple):
        raise TypeError(f"layout must be a parameter's layout tuple, not {type(layout).__name__} {layout!r:.80}")
    if len(layout) < len(Parameter._fields):
        raise LayoutError(f"the layout tuple has {len(layout)} entries, but must begin with {Parameter._fields}")
    dev_matrix, tensor_map, slice_shape, field, uniform_split, opt_group, full_shape = layout[:7]
    if not (opt_group is None or isinstance(opt_group, str)):
        raise TypeError(f"opt_group must be a group's name, or '', not {type(opt_group).__name__} {opt_group!r:.80}")
    return Parameter(
        *_read_map(dev_matrix, tensor_map),
        _optional_ints(slice_shape, "slice_shape"),
        as_int(field, "field"),
        bool(uniform_split),
        opt_group or "",
        _optional_ints(full_shape, "full_shape"),
    )


def _parameter_item(parameter: Parameter, opt_group_size: int | None) -> Item:
    if not parameter.uniform_split and parameter.tensor_map:
        raise LayoutError(
            "uniform_split is off, and a layout tuple does not say how many rows each rank has;"
            " pass the parameter's strategy item, which has param_split_shape"
        )
    size = _group_size(parameter, opt_group_size) if parameter.opt_group else 0
    return Item(parameter.dev_matrix, parameter.tensor_map, (), parameter.field, min(size, 1), size)


def _group_size(parameter: Parameter, given: int | None) -> int:
    size = None if given is None else as_int(given, "opt_group_size", 1)
    if parameter.full_shape and parameter.slice_shape and 0 not in parameter.slice_shape:
        block = rank_shape(parameter.dev_matrix, parameter.tensor_map, parameter.full_shape, 0)
        implied, rest = divmod(prod(block), prod(parameter.slice_shape))
        if rest or not implied or size not in (None, implied):
            raise LayoutError(
                f"slice_shape is {parameter.slice_shape}, which is not the block {block} of full_shape divided by"
                f" {size or 'the size of a group'}; check the layout tuple and opt_group_size"
            )
        return implied
    if size is not None:
        return size
    # Before `init()`, MindSpore answers for any group with RANK_SIZE or 1.
    communication = sys.modules.get("mindspore.communication")
    if communication is None or not communication.GlobalComm.INITED:
        raise LayoutError(
            f"the size of optimizer group {parameter.opt_group!r} is unknown while MindSpore's communication is not"
            " running; pass opt_group_size="
        )
    return int(communication.get_group_size(parameter.opt_group))


def _from_named(x: Any) -> Layout:
    if isinstance(x, Layout):
        raise TypeError("x is already a layoutmath.Layout; from_layout() goes the other way")
    try:
        fields = x if isinstance(x, Mapping) else x.to_dict()
    except ValueError:
        raise LayoutError("the Layout has no tensor map yet; call it with an axis for each dim first") from None
    if absent := {"device_matrix", "tensor_map", "alias_name"} - set(fields):
        raise LayoutError(f"the layout lacks {sorted(absent)}, which mindspore.parallel.Layout.to_dict() gives")
    dev_matrix, tensor_map = _read_map(fields["device_matrix"], fields["tensor_map"])
    names = tuple(fields["alias_name"])
    if len(names) != len(dev_matrix) or len(set(names)) != len(names):
        raise LayoutError(f"alias_name is {names}, but must give each axis of {dev_matrix} a name of its own")
    if VIRTUAL_AXIS in names:
        raise LayoutError(
            f"the axis {VIRTUAL_AXIS!r} splits work within a device, so rank_list does not say which device holds"
            " what; leave that axis out"
        )
    entries = [entry if isinstance(entry, tuple) else (entry,) for entry in tensor_map]
    dims = [[Cut(names[-1 - axis]) for axis in entry if axis != -1] for entry in entries]
    return Layout(Mesh(dict(zip(names, dev_matrix, strict=True)), ranks=fields.get("rank_list")), dims)
