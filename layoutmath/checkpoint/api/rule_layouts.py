"""Let a rule file describe one side of a live move."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, final

from layoutmath.checkpoint import sharding as shardings
from layoutmath.checkpoint.contents import dtypes as element_types
from layoutmath.checkpoint.contents.chunks import Absent
from layoutmath.checkpoint.contents.metadata import WHOLE, Checkpoint, Placement, Shape, stored_tensor
from layoutmath.checkpoint.parsing import blame, integer_option, listing
from layoutmath.checkpoint.planner import Placed
from layoutmath.checkpoint.sharding import placing
from layoutmath.checkpoint.sharding.transforms.operations import Run
from layoutmath.checkpoint.sharding.transforms.parts import Access
from layoutmath.checkpoint.sharding.transforms.tracing import Kept, trace
from layoutmath.checkpoint.storage import PathLike, locate
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError
from layoutmath.models.tables import Shapes, read_table


@final
class RuleLayouts:
    """How ranks keep a model in memory, by a rule file or by sizes such as `"tp=4"`: one side of a live move.

    `shapes` and `dtypes` describe the model's own tensors, as for `models.plan_model`. The rules may fuse, stack,
    reorder and rename them. `layouts` then has a `Layout` for each of the model's own tensors, to give `prepare_model`
    as `src` or `dst`, and `dtypes` the dtype in which the ranks keep it. `shards` and `filling` find those shards in a
    rank's arrays, which may be NumPy's or torch's.

    model: the model's configuration, as a dict or as the folder with `config.json`.
    ranks: the job's rank for each of the mesh's; by default they count from 0.

    >>> import numpy as np, pathlib, tempfile
    >>> from layoutmath.checkpoint import RuleLayouts
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "server.toml")
    ...     _ = path.write_text('''
    ...         version = 2
    ...         mesh.tp = 2
    ...         transform = [{ fuse = ["gate", "up"], into = "gate_up" }]
    ...         rule = [{ match = "gate_up", dims = [{ axis = "tp", parts = 2 }] }]''')
    ...     server = RuleLayouts(path, {"gate": (4,), "up": (4,)}, "float32")
    >>> server.layouts["up"], server.local_shapes(1)
    (Layout(Mesh({'tp': 2}), ('tp',)), {'gate_up': (4,)})
    >>> weights = {"gate_up": np.zeros(4)}
    >>> with server.filling(weights, 1) as out:
    ...     out["up"][:] = 7  # as push(shards, out=out) would
    >>> weights["gate_up"], server.shards(weights, 1)["gate"]
    (array([0., 0., 7., 7.]), array([0., 0.]))
    """

    layouts: dict[str, Layout]
    dtypes: dict[str, str]

    def __init__(
        self,
        rules: str | os.PathLike[str],
        shapes: Shapes,
        dtypes: Any,
        *,
        model: PathLike | Mapping[str, Any] | None = None,
        ranks: Sequence[int] | None = None,
    ) -> None:
        if not shardings.is_rules(rules):
            raise LayoutError(f"rules is {rules!r:.80}, but must name a .toml file, or be sizes such as 'tp=4'")
        config = dict(model) if isinstance(model, Mapping) else None if model is None else locate(model)
        sharding = shardings.of_rules(rules, config)
        self._mesh = _with_ranks(sharding.mesh, ranks)
        runs: list[Run] = []
        own = _described(shapes, dtypes)
        transformed = own if sharding.transforms is None else sharding.transforms.apply(own, runs)
        self._kept = _kept(placing.place(transformed, sharding), self._mesh.ranks)
        sharding.review(transformed.tensors, ())
        with blame(sharding.label):
            self._traced = trace(own.tensors, runs, self._kept, self._mesh)
        self._local_shapes: dict[int, dict[str, Shape]] = {}
        self.layouts = {name: traced.layout for name, traced in self._traced.items()}
        self.dtypes = {name: traced.dtype for name, traced in self._traced.items()}

    def __repr__(self) -> str:
        return f"<RuleLayouts for {len(self.layouts):,} tensors on {self._mesh!r}>"

    def local_shapes(self, rank: int) -> dict[str, Shape]:
        """The shapes of the arrays that `rank` keeps, under the names that the rules give them."""
        rank = integer_option(rank, "rank")
        if rank not in self._local_shapes:
            shapes = {}
            for tensor, name, placements in self._kept:
                for placement in (placement for placement in placements if rank in placement.layout.mesh):
                    if name in shapes:
                        raise LayoutError(f"the rules give two tensors the name {name!r} on rank {rank}")
                    shapes[name] = placement.layout.local_shape(placement.transposed(tensor.shape), rank)
            self._local_shapes[rank] = shapes
        return dict(self._local_shapes[rank])

    def shards(self, arrays: Mapping[str, Any], rank: int) -> dict[str, Any]:
        """The shards under `layouts` that are in a rank's `arrays`, to send. Each is a view, or else a copy."""
        return self._find(self._access(arrays, rank))

    @contextmanager
    def filling(self, arrays: Mapping[str, Any], rank: int) -> Iterator[dict[str, Any]]:
        """As `shards`, for a move's `out=`. Those that are copies are written to `arrays` when the block ends."""
        access = self._access(arrays, rank)
        yield self._find(access)
        for write_back in reversed(access.write_backs):
            write_back()

    def _access(self, arrays: Mapping[str, Any], rank: int) -> Access:
        expected = self.local_shapes(rank)
        if absent := [name for name in expected if name not in arrays]:
            raise LayoutError(f"arrays lacks {listing(absent)}, which the rules give to rank {rank}")
        if unknown := [name for name in arrays if name not in expected]:
            raise LayoutError(f"arrays has {listing(unknown)}, which the rules do not give to rank {rank}")
        for name, shape in expected.items():
            if (given := tuple(arrays[name].shape)) != shape:
                raise LayoutError(f"arrays[{name!r}] has the shape {given}, but the rules give rank {rank} {shape}")
        return Access(arrays, rank)

    def _find(self, access: Access) -> dict[str, Any]:
        return {
            name: access.get(part) for name, (layout, part, _) in self._traced.items() if access.rank in layout.mesh
        }


def _with_ranks(mesh: Mesh, ranks: Sequence[int] | None) -> Mesh:
    return mesh if ranks is None else Mesh(mesh.axes, ranks=ranks)


def _described(shapes: Shapes, dtypes: Any) -> Checkpoint:
    """A table of contents without bytes."""
    table, address = read_table(shapes, dtypes, {}), (Absent("the model"), 0)
    kinds = [(element_types.from_numpy(kind.dtype), kind.shape) for kind in table.kinds]
    tensors = {
        name: stored_tensor(name, *kinds[kind], WHOLE, {0: address})
        for name, kind in zip(table.names, table.kind_of, strict=True)
    }
    return Checkpoint(Path("the model"), "", tensors)


def _kept(placed: Sequence[Placed], ranks: Sequence[int]) -> list[Kept]:
    @cache
    def moved(placement: Placement) -> Placement:
        layout = placement.layout
        mesh = _with_ranks(layout.mesh, [ranks[rank] for rank in layout.mesh.ranks])
        return placement._replace(layout=layout.replace(mesh=mesh))

    by_name: dict[str, Kept] = {}
    for tensor, name, placement in placed:
        earlier = by_name[tensor.name].placements if tensor.name in by_name else ()
        by_name[tensor.name] = Kept(tensor, name, (*earlier, moved(placement)))
    return list(by_name.values())
