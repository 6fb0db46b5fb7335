"""Which ranks have a layer, and which of them an expert: the `[pipeline]` and `[experts]` of a rule file."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from layoutmath.checkpoint.parsing import expect, integer
from layoutmath.checkpoint.sharding.language.expressions import Scope
from layoutmath.checkpoint.sharding.language.tables import table_of
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError

MAX_LAYERS = 1 << 16
MAX_EXPERTS = 1 << 16


class Seat(NamedTuple):
    """Where a layer is: its stage, its chunk there, and its number within each of the two."""

    stage: int
    chunk: int
    in_stage: int
    in_chunk: int


class Pipeline(NamedTuple):
    """`seats` has one for each of the model's `layers`, and then for the extra ones that a checkpoint may have."""

    axis: str | None = None
    seats: Sequence[Seat] = ()
    layers: int = 0
    local: bool = False  # whether stages number their layers from 0

    def seat(self, layer: int) -> Seat:
        if layer >= len(self.seats):
            raise LayoutError(f"it is in layer {layer}, but the pipeline has {len(self.seats)} layers")
        return self.seats[layer]


class Experts(NamedTuple):
    """`seats` has, for each expert, its coordinate along `axis` and its number there."""

    axis: str | None = None
    seats: Sequence[tuple[int, int]] = ()
    local: bool = False

    def seat(self, expert: int) -> tuple[int, int]:
        if expert >= len(self.seats):
            raise LayoutError(f"it is of expert {expert}, but the model has {len(self.seats)} experts")
        return self.seats[expert]


def divide(mesh: Mesh, axis: str | None) -> list[Mesh]:
    """The ranks at each coordinate of `axis`, as meshes in which that axis has size 1."""
    if axis is None:
        return [mesh]
    grid = np.array(mesh.ranks).reshape(tuple(mesh.axes.values()))
    slabs = np.moveaxis(grid, list(mesh.axes).index(axis), 0)
    return [Mesh({**mesh.axes, axis: 1}, ranks=slab.ravel().tolist()) for slab in slabs]


def _axis(value: object, mesh: Mesh, what: str) -> str:
    axis = expect(value, str, what)
    if axis not in mesh.axes:
        raise LayoutError(f"{what} {axis!r} is not in [mesh]")
    return axis


def _balanced(total: int, pieces: int) -> list[int]:
    each, spare = divmod(total, pieces)
    return [each + (piece < spare) for piece in range(pieces)]


def read_pipeline(value: object, mesh: Mesh, scope: Scope) -> Pipeline:
    table = table_of(value, "[pipeline]", "axis", "layers", "extra", "chunks", "local", "spare")
    axis = _axis(table.get("axis", "pp"), mesh, "the pipeline's axis")
    count = mesh.axes[axis]
    pieces = count * integer(scope.integer(table.get("chunks", 1), "chunks"), "chunks", 1, MAX_LAYERS // count)
    if isinstance(table.get("layers"), list):
        lengths = [integer(length, "each of layers") for length in scope.integers(table["layers"], "layers")]
        if len(lengths) != pieces:
            raise LayoutError(f"layers has {len(lengths)} counts, but the pipeline has {pieces} chunks in all")
    else:
        total = scope.integer(table.get("layers"), "layers")
        if 0 < total < pieces:
            raise LayoutError(f"{total} layers cannot fill {pieces} pipeline stages or chunks; make {axis} smaller")
        lengths = _balanced(total, pieces)
        if (spare := table.get("spare", "first")) == "before_last":
            lengths = [*reversed(lengths[:-1]), lengths[-1]]
        elif spare != "first":
            raise LayoutError(f'spare is {spare!r:.40}, but must be "first" or "before_last"')
    layers = integer(sum(lengths), "the number of layers", 1, MAX_LAYERS)
    lengths[-1] += integer(scope.integer(table.get("extra", 0), "extra"), "extra", 0, MAX_LAYERS)
    seats = []
    filled: Counter[int] = Counter()
    for piece, length in enumerate(lengths):
        chunk, stage = divmod(piece, count)
        seats += [Seat(stage, chunk, filled[stage] + index, index) for index in range(length)]
        filled[stage] += length
    return Pipeline(axis, seats, layers, expect(table.get("local", False), bool, "local"))


def read_experts(value: object, mesh: Mesh, scope: Scope) -> Experts:
    table = table_of(value, "[experts]", "axis", "count", "local")
    axis = _axis(table.get("axis", "ep"), mesh, "the experts' axis")
    count = integer(scope.integer(table.get("count"), "count"), "the number of experts", 0, MAX_EXPERTS)
    if mesh.axes[axis] > max(count, 1):
        raise LayoutError(f"{count} experts cannot fill {axis}={mesh.axes[axis]}; make {axis} smaller")
    lengths = _balanced(count, mesh.axes[axis])
    seats = [(coordinate, index) for coordinate, length in enumerate(lengths) for index in range(length)]
    return Experts(axis, seats, expect(table.get("local", False), bool, "local"))
