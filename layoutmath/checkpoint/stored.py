"""What a reader makes of a checkpoint: names, dtypes, shapes, layouts and byte ranges, but no tensor's data."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from layoutmath.checkpoint.dtypes import Dtype
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh

Shape = tuple[int, ...]
Extent = tuple[int, int]  # the offset and the length of some bytes in a file

WHOLE = Layout(Mesh({"rank": 1}))


@dataclass(frozen=True, eq=False, slots=True)
class Checksum:
    """The CRC-32 that `parts`, literal bytes and extents of the file `path`, must have when joined."""

    path: Path
    covers: str
    expected: int
    parts: tuple[bytes | Extent, ...]
    advice: str = "the file is damaged"


class Stored(NamedTuple):
    """One array in a file. Its bytes are its `extents` joined, in C order unless `strides` (in elements) differ."""

    path: Path
    dtype: Dtype
    shape: Shape
    extents: tuple[Extent, ...]
    strides: Shape | None = None
    checksum: Checksum | None = None


def locate(extents: Iterable[Extent], start: int, size: int) -> Iterator[Extent]:
    """Where in the file the bytes from `start` to `start + size` of the joined `extents` are."""
    for offset, length in extents:
        if size and start < length:
            taken = min(size, length - start)
            yield offset + start, taken
            size -= taken
        start = max(start - length, 0)


class Opaque(NamedTuple):
    """A value that is neither a tensor nor plain data. If it is `state`, the model is incomplete without it."""

    what: str
    state: bool = False


@dataclass
class Contents:
    """What one file, or all the files of one rank, hold. `shapes` are those of the whole tensors, where known."""

    tensors: dict[str, Stored] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)


class Placement(NamedTuple):
    """How ranks keep a tensor: under `name`, transposed by `axes`, and then laid out by `layout`.

    A tensor has several when pipeline stages share it. `assumed` marks a name that the strategy does not know, and
    that is therefore taken to be whole on every rank. `declared` is the transposed shape as far as the scheme states
    it, with -1 for a length that it leaves open.
    """

    name: str
    layout: Layout
    axes: Shape | None = None
    assumed: bool = False
    declared: Shape | None = None

    def transposed(self, shape: Shape) -> Shape:
        return shape if self.axes is None else tuple(shape[axis] for axis in self.axes)

    def restored(self, shape: Shape) -> Shape:
        return shape if self.axes is None else tuple(shape[self.axes.index(axis)] for axis in range(len(shape)))


class Holding(NamedTuple):
    """A placement, with the shards of those ranks whose files have one."""

    placement: Placement
    shards: Mapping[int, Stored]


@dataclass(frozen=True)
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

    name: str
    shape: Shape
    _dtype: Dtype = field(repr=False)
    _holdings: tuple[Holding, ...] = field(repr=False)

    @property
    def dtype(self) -> str:
        return self._dtype.name

    @property
    def nbytes(self) -> int:
        return self._dtype.nbytes(self.shape)

    @property
    def layout(self) -> Layout:
        """Of a tensor that pipeline stages share, the first stage's. It applies after any transposition."""
        return self._holdings[0].placement.layout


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

    path: Path
    format: str
    tensors: dict[str, Tensor]
    values: dict[str, Any] = field(default_factory=dict)
    ranks: int | None = None
    _metadata: dict[str, str] = field(default_factory=dict, repr=False)
    _files: list[Path] = field(default_factory=list, repr=False)
    # Of a checkpoint that was opened for one target rank: the ranks without files, and names that only they may have.
    _missing_ranks: list[int] = field(default_factory=list, repr=False)
    _missing_names: list[str] = field(default_factory=list, repr=False)
