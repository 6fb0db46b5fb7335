"""A checkpoint's table of contents: names, dtypes, shapes, layouts and where the bytes are, but none of them.

A shard is a row of a `ShardTable`, and never an object. A `Tensor` is a name, the first of its rows, and a
`TensorKind`, which holds everything else and is shared by all the tensors that are stored alike.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from layoutmath.checkpoint.contents.chunks import Chunk, File
from layoutmath.checkpoint.contents.dtypes import Dtype
from layoutmath.checkpoint.storage.base import Location
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Batches, Ints, starts_of

Shape = tuple[int, ...]
Keys = tuple[str | int, ...]  # the way to a leaf of a saved tree. Joined by dots, they are its name.
ArraySpec = tuple[Dtype, Shape]
Address = tuple[Chunk, int]  # where the bytes of an array start. They follow each other in C order.

CONFIG = "config.json"  # a model's configuration, as transformers saves it


class Placement(NamedTuple):
    """How ranks keep a tensor: transposed by `axes`, and then laid out by `layout`.

    A tensor has several when pipeline stages share it. `assumed` marks a name that the sharding does not know, and
    that is therefore taken to be whole on every rank. `declared` is the transposed shape as far as the sharding states
    it, with -1 for a length that it leaves open.
    """

    layout: Layout
    axes: Shape | None = None
    assumed: bool = False
    declared: Shape | None = None

    def transposed(self, shape: Shape) -> Shape:
        return shape if self.axes is None else tuple(shape[axis] for axis in self.axes)

    def restored(self, shape: Shape) -> Shape:
        return shape if self.axes is None else tuple(shape[self.axes.index(axis)] for axis in range(len(shape)))


def check_storable(layout: Layout, *, in_memory: bool = False) -> None:
    """A checkpoint holds whole values and no ghost cells. Arrays that are loaded `in_memory` may have ghost cells."""
    if layout.partial:
        raise LayoutError(
            f"a checkpoint holds no partial values, but {layout!r:.200} has them; reshard to a layout without partial="
        )
    if layout._halos and not in_memory:
        raise LayoutError(
            f"a checkpoint holds no ghost cells, but {layout!r:.200} has them; store the shards without their halo="
        )


WHOLE = Placement(Layout(Mesh({"rank": 1})))


class ShardTable(NamedTuple):
    """A row for each stored shard: the number of its chunk, and its offset there."""

    chunks: Sequence[Chunk]
    chunk_of: Ints
    offsets: Ints

    @staticmethod
    def of(addresses: Sequence[Address]) -> "ShardTable":
        chunks = Batches(chunk for chunk, _ in addresses)
        return ShardTable(chunks.keys, chunks.batch_of, np.array([offset for _, offset in addresses], np.int64))

    @staticmethod
    def join(tables: Sequence["ShardTable"]) -> "ShardTable":
        """The rows of each table after those of the one before it."""
        if len(tables) < 2:
            return tables[0] if tables else ShardTable.of([])
        chunks = Batches(chunk for table in tables for chunk in table.chunks)
        firsts = starts_of([len(table.chunks) for table in tables])
        chunk_of = np.concatenate([table.chunk_of + first for table, first in zip(tables, firsts, strict=False)])
        return ShardTable(chunks.keys, chunks.batch_of[chunk_of], np.concatenate([table.offsets for table in tables]))

    def take(self, rows: Ints) -> "ShardTable":
        return ShardTable(self.chunks, self.chunk_of[rows], self.offsets[rows])

    def address(self, row: int) -> Address:
        return self.chunks[self.chunk_of[row]], int(self.offsets[row])


class ShardSet(NamedTuple):
    """A placement, and for each rank whose files have its shard the row of it, counted from the tensor's first."""

    placement: Placement
    rows: Mapping[int, int]


@dataclass(frozen=True, eq=False)
class TensorKind:
    """What tensors that are stored alike have in common. They share the object, and it is compared by identity."""

    dtype: Dtype
    shape: Shape
    shard_sets: tuple[ShardSet, ...]  # one for each pipeline stage that has the tensor


@lru_cache(maxsize=1024)
def shared_kind(dtype: Dtype, shape: Shape, placement: Placement, ranks: Sequence[int]) -> TensorKind:
    """Of tensors that have a row for each of `ranks`, which is a tuple or a range."""
    return TensorKind(dtype, shape, (ShardSet(placement, {rank: row for row, rank in enumerate(ranks)}),))


class Tensor:
    """One tensor of a checkpoint: its `name`, its whole `shape`, its `dtype` by name and its `layout` in the files.

    >>> import numpy as np, pathlib, tempfile
    >>> from layoutmath import checkpoint
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     checkpoint.save(pathlib.Path(folder, "saved"), {"w": np.zeros((4, 2), "float32")})
    ...     tensor = checkpoint.inspect(pathlib.Path(folder, "saved")).tensors["w"]
    >>> tensor.shape, tensor.dtype, tensor.nbytes
    ((4, 2), 'float32', 32)
    """

    __slots__ = ("_first_row", "_kind", "_stored_name", "_table", "name")

    def __init__(
        self, name: str, kind: TensorKind, table: ShardTable, first_row: int = 0, stored_name: str | None = None
    ) -> None:
        self.name, self._kind, self._table, self._first_row = name, kind, table, first_row
        self._stored_name = name if stored_name is None else stored_name  # as the files have it

    @property
    def shape(self) -> Shape:
        """Of the whole tensor, without any padding."""
        return self._kind.shape

    @property
    def dtype(self) -> str:
        """The name that NumPy, or ml_dtypes, has for it."""
        return self._kind.dtype.name

    @property
    def nbytes(self) -> int:
        """Of the whole tensor, counting each element once."""
        return self._kind.dtype.nbytes(self.shape)

    @property
    def layout(self) -> Layout:
        """Of a tensor that pipeline stages share, the first stage's. It applies after any transposition."""
        return self._kind.shard_sets[0].placement.layout

    def _address(self, row: int) -> Address:
        return self._table.address(self._first_row + row)

    def _description(self) -> object:
        return self.name, self.shape, self.dtype, self._kind.shard_sets

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor) and self._description() == other._description()

    def __repr__(self) -> str:
        return f"Tensor(name={self.name!r}, shape={self.shape})"


def stored_tensor(name: str, dtype: Dtype, shape: Shape, placement: Placement, shards: Mapping[int, Address]) -> Tensor:
    """A tensor from the address of each rank's shard. Replicas, and shards without elements, may be left out."""
    return Tensor(name, shared_kind(dtype, shape, placement, tuple(shards)), ShardTable.of(list(shards.values())))


class Opaque(NamedTuple):
    """A value that is neither a tensor nor plain data. If it is `state`, the model is incomplete without it."""

    what: str
    state: bool = False
    tree: Any = None  # as it was pickled, if it can go back to the trainer that saved it


@dataclass
class Contents:
    """The arrays in one file, or in all the files of one rank, as columns; and what else is there."""

    names: Sequence[str]
    specs: Sequence[ArraySpec]
    spec_of: Ints
    table: ShardTable
    values: dict[str, Any] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)  # why, by name; an error only for a name that is wanted
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # of the whole tensors, where they are known
    keys: Mapping[str, Keys] = field(default_factory=dict)  # these two are as in an `Origin`
    ties: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def of(arrays: Mapping[str, tuple[ArraySpec, Address]]) -> "Contents":
        specs = Batches(spec for spec, _ in arrays.values())
        return Contents(list(arrays), specs.keys, specs.batch_of, ShardTable.of([at for _, at in arrays.values()]))

    @staticmethod
    def join(parts: Sequence["Contents"]) -> "Contents":
        """All but their notes, each of which is about one file."""
        firsts = starts_of([len(part.specs) for part in parts])
        return Contents(
            parts[0].names if len(parts) == 1 else [name for part in parts for name in part.names],
            [spec for part in parts for spec in part.specs],
            np.concatenate([part.spec_of + first for part, first in zip(parts, firsts, strict=False)]),
            ShardTable.join([part.table for part in parts]),
            values={name: value for part in parts for name, value in part.values.items()},
            unreadable={name: why for part in parts for name, why in part.unreadable.items()},
        )

    def keep(self, rows: Sequence[int]) -> None:
        """Forget all the other arrays."""
        index = np.array(rows, np.int64)
        self.names = [self.names[row] for row in rows]
        self.spec_of, self.table = self.spec_of[index], self.table.take(index)

    def sizes(self) -> Ints:
        """The bytes of each array."""
        return np.array([dtype.nbytes(shape) for dtype, shape in self.specs], np.int64)[self.spec_of]


@dataclass
class Checkpoint:
    """A checkpoint's table of contents: its `format`, its `tensors` by name, and its other `values`.

    `ranks` counts the ranks of a checkpoint that has a folder for each, and is otherwise `None`.

    >>> import numpy as np, pathlib, tempfile
    >>> from layoutmath import checkpoint
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     checkpoint.save(pathlib.Path(folder, "saved"), {"w": np.zeros(4), "epoch": 3})
    ...     found = checkpoint.inspect(pathlib.Path(folder, "saved"))
    >>> found.format, found.ranks, list(found.tensors), found.values
    ('safetensors', 1, ['w'], {'epoch': 3})
    """

    path: Path | str
    """Where it was read from: a `Path`, or the text of a URL."""
    format: str
    tensors: dict[str, Tensor]
    values: dict[str, Any] = field(default_factory=dict)
    ranks: int | None = None
    _origin: "Origin" = field(default_factory=lambda: Origin(), repr=False, compare=False)


class Naming:
    """How a trainer's own tensors lead to everyone else's. In this base class they are the same."""

    def with_named_state(self, checkpoint: Checkpoint) -> Checkpoint:
        """With the optimizer's state by parameter, where that takes more than headers; or else with `unnamed` set."""
        return checkpoint

    def to_transformers(self, weights: Checkpoint, config: dict[str, Any]) -> Checkpoint:
        """One tensor for each parameter, as the model of transformers with this configuration has them."""
        return weights

    def for_other_trainers(self, checkpoint: Checkpoint) -> Checkpoint:
        """The whole checkpoint, optimizer and all, for a model that other trainers have too."""
        return checkpoint


@dataclass
class Origin:
    """What a checkpoint's files tell beside its tensors and values."""

    # These three are None for the arrays of a running job.
    given: Location | None = None  # what the caller named, which may have several steps
    location: Location | None = None  # the step's folder, or the one file
    model: Location | None = None  # the folder with `config.json`
    config: dict[str, Any] | None = None  # what stands for that file, once it no longer describes the tensors
    files: list[File] = field(default_factory=list)  # those that are read
    explained: set[Location] = field(default_factory=set)  # others that are a part of it, or that a warning has named
    step: str = ""  # its name, if it was chosen among several
    stem: str = ""  # the name of the weight files, without a suffix or a part's number
    notes: dict[str, str] = field(default_factory=dict)  # from their headers
    lost_notes: list[str] = field(default_factory=list)  # the keys of those that are only about some of the files
    keys: dict[str, Keys] = field(default_factory=dict)  # by name, if the files keep a tree
    structure: Any = None  # of the nested state that `save` was given; see `training.trees`
    ties: dict[str, str] = field(default_factory=dict)  # for each further name of a tensor, its first
    skipped: bool = False  # whether the caller left any name out
    selected: bool = False  # whether the tensors are by now one for each parameter, under the model's own names
    unnamed: str | None = None  # why the optimizer's state cannot be given to the parameters
    naming: Naming = field(default_factory=Naming)
    # Of a checkpoint that was opened for one target rank: the ranks without files, and names that only they may have.
    missing_ranks: list[int] = field(default_factory=list)
    missing_names: list[str] = field(default_factory=list)
