"""List a checkpoint's tensors, with their shapes, dtypes and layouts. Only headers are read."""

import argparse
import json
from typing import Any

import numpy as np

from layoutmath import checkpoint
from layoutmath.checkpoint.contents.metadata import WHOLE, Opaque, Placement
from layoutmath.cli.checkpoints import add_source, counted, in_units
from layoutmath.cli.text import printable, table
from layoutmath.core.layout import Layout

JSON_VERSION = 1
EXAMPLES = """
layoutmath inspect MODEL                          a Hugging Face folder, or one weight file
layoutmath inspect RANKS --from strategy.json     MindSpore's rank folders
layoutmath inspect RUN/step-1000 --json           for a script
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, with each layout as Layout.from_dict takes it")


def _describe(tensor: checkpoint.Tensor, placement: Placement, numbers: dict[Layout, int]) -> str:
    """Layouts are long and shared, so they are numbered here and spelled out below the table."""
    is_whole = placement.layout == WHOLE.layout
    words = ["whole" if is_whole else f"#{numbers.setdefault(placement.layout, len(numbers) + 1)}"]
    if placement.axes is not None:
        words.append("transposed")
    if tensor._stored_name != tensor.name:
        words.append(f"as {tensor._stored_name}")
    return " ".join(words)


def _as_text(found: checkpoint.Checkpoint) -> str:
    numbers: dict[Layout, int] = {}
    rows = [("name", "dtype", "shape", "size", "layout")]
    for name, tensor in found.tensors.items():
        places = [_describe(tensor, placement, numbers) for placement, _ in tensor._kind.shard_sets]
        rows.append((name, tensor.dtype, str(list(tensor.shape)), in_units(tensor.nbytes), ", ".join(places)))
    size = in_units(sum(tensor.nbytes for tensor in found.tensors.values()))
    ranks = f" on {counted(found.ranks, 'rank')}" if found.ranks else ""
    lines = [f"#{number}  {layout!r:.400}" for layout, number in numbers.items()]
    lines += [
        f"{name} = {value.what if isinstance(value, Opaque) else repr(value):.200}"
        for name, value in found.values.items()
    ]
    lines.append(f"{found.path}: {found.format}{ranks}, {counted(len(found.tensors), 'tensor')}, {size}")
    return "\n".join([table(rows, right=[3]), "", *map(printable, lines)])


def _in_json(value: Any) -> Any:
    """What JSON lacks, such as NaN or bytes, is spelled as text."""
    if isinstance(value, dict):
        return {str(key): _in_json(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_in_json, value))
    value = value.item() if isinstance(value, np.generic) else value
    return json.loads(json.dumps(value, default=repr), parse_constant=str)


def _as_json(found: checkpoint.Checkpoint) -> str:
    tensors = {
        name: {
            "dtype": tensor.dtype,
            "shape": tensor.shape,
            "bytes": tensor.nbytes,
            "placements": [
                {"name": tensor._stored_name, "transpose": placement.axes, "layout": placement.layout.to_dict()}
                for placement, _ in tensor._kind.shard_sets
            ],
        }
        for name, tensor in found.tensors.items()
    }
    opaque = [name for name, value in found.values.items() if isinstance(value, Opaque)]
    values = {name: _in_json(value) for name, value in found.values.items() if not isinstance(value, Opaque)}
    head = {"version": JSON_VERSION, "path": str(found.path), "format": found.format, "ranks": found.ranks}
    return json.dumps({**head, "tensors": tensors, "values": values, "opaque": opaque})


def run(arguments: argparse.Namespace) -> int:
    found = checkpoint.inspect(arguments.source, src=arguments.src, model=arguments.model, skip=arguments.skip)
    print(_as_json(found) if arguments.json else _as_text(found))
    return 0
