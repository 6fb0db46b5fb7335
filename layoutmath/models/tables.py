"""Read a model's description: for each name a shape, a dtype and layouts.

A model has thousands of tensors but few kinds of them, so everything but a dict look-up is done once for each kind.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from layoutmath.core.arrays import as_dtype
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError

Shapes: TypeAlias = Mapping[str, Sequence[int]]
Layouts: TypeAlias = Layout | Mapping[str, Layout] | Sequence[Mapping[str, Layout]]

_WHOLE = Layout(Mesh({}))


class Kind(NamedTuple):
    """What tensors that are treated alike have in common."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    layouts: tuple[Layout, ...]
    axes: tuple[int, ...] | None

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def digest(self) -> int:
        return _digest(self.shape, str(self.dtype), [layout._digest for layout in self.layouts], self.axes)

    def __str__(self) -> str:
        transposed = f" with axes={self.axes}" if self.axes else ""
        return f"{self.dtype} {self.shape} in {' to '.join(map(repr, self.layouts))}{transposed}"


class Table(NamedTuple):
    """The names in sorted order, and the kinds in the order of their first names. It is the same on every rank."""

    names: tuple[str, ...]
    kinds: list[Kind]
    kind_of: list[int]
    examples: list[str]  # the first name of each kind

    def digest(self) -> int:
        """62 bits that are equal in every process, for equal tables."""
        return _digest(self.names, [kind.digest() for kind in self.kinds], self.kind_of)


def _digest(*values: object) -> int:
    return int.from_bytes(blake2b(ascii(values).encode(), digest_size=8).digest(), "little") >> 2


def read_table(
    shapes: Shapes, dtypes: Any, layouts: Mapping[str, Layouts], axes: Mapping[str, Sequence[int]] | None = None
) -> Table:
    """Check that every name of `shapes` has one entry everywhere else. `layouts` is keyed by the arguments' names."""
    if not isinstance(shapes, Mapping):
        raise TypeError(f"shapes must map each tensor's name to its shape, not {type(shapes).__name__} {shapes!r:.80}")
    if wrong := [name for name in shapes if not isinstance(name, str)]:
        raise TypeError(f"the names in shapes must be strings, not {type(wrong[0]).__name__} {wrong[0]!r:.80}")
    names = tuple(sorted(shapes))
    columns = [
        [shapes[name] for name in names],
        _column([dtypes], names, "dtypes") if isinstance(dtypes, Mapping) else [dtypes] * len(names),
        _transposes(axes, shapes, names),
        *(_layout_column(value, names, argument) for argument, value in layouts.items()),
    ]
    spellings: dict[tuple[Any, ...], int] = {}
    kinds: dict[Kind, int] = {}
    kind_of: list[int] = []
    examples: list[str] = []
    for name, row in zip(names, zip(*columns, strict=True), strict=True):
        try:
            number = spellings.get(row)
        except TypeError:  # such as a list for a shape
            row = tuple(_hashable(value) for value in row)
            number = spellings.get(row)
        if number is None:
            with naming(name):
                number = spellings[row] = kinds.setdefault(_read_kind(row, layouts), len(kinds))
            if number == len(examples):
                examples.append(name)
        kind_of.append(number)
    return Table(names, list(kinds), kind_of, examples)


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Say in a refusal which tensor it is about."""
    try:
        yield
    except (LayoutError, TypeError) as error:
        raise type(error)(f"tensor {name!r}: {error}") from None


def some(names: Collection[Any]) -> str:
    """A few names for a message."""
    shown = ", ".join(sorted(map(repr, names))[:4])
    return shown + (f" and {len(names) - 4:,} more" if len(names) > 4 else "")


def _read_kind(row: tuple[Any, ...], arguments: Collection[str]) -> Kind:
    shape, dtype, axes, *layouts = row
    for argument, layout in zip(arguments, layouts, strict=True):
        if not isinstance(layout, Layout):
            raise TypeError(f"{argument} must be a Layout, not {type(layout).__name__} {layout!r:.80}")
    return Kind(_WHOLE.local_shape(shape, 0), as_dtype(dtype, "dtype"), tuple(layouts), _read_axes(axes))


def _read_axes(axes: Any) -> tuple[int, ...] | None:
    if axes is None:
        return None
    if not isinstance(axes, tuple) or not all(isinstance(axis, int | np.integer) for axis in axes):
        raise TypeError(f"axes must be a tuple of dims, not {type(axes).__name__} {axes!r:.80}")
    return tuple(map(int, axes))


def _hashable(value: Any) -> Any:
    if isinstance(value, list | np.ndarray):
        value = tuple(value)
    try:
        hash(value)
    except TypeError:
        raise TypeError(f"{type(value).__name__} {value!r:.80} is no shape, dtype or Layout") from None
    return value


def _transposes(axes: Mapping[str, Sequence[int]] | None, shapes: Shapes, names: Sequence[str]) -> list[Any]:
    if axes is None:
        return [None] * len(names)
    if not isinstance(axes, Mapping):
        raise TypeError(f"axes must map names to orders of dims, not {type(axes).__name__} {axes!r:.80}")
    if unknown := [name for name in axes if name not in shapes]:
        raise LayoutError(f"axes has {some(unknown)}, which shapes lacks; correct or remove them")
    return [axes.get(name) for name in names]


def _layout_column(layouts: Layouts, names: Sequence[str], argument: str) -> list[Any]:
    if isinstance(layouts, Layout):
        return [layouts] * len(names)
    parts = layouts if isinstance(layouts, list | tuple) else [layouts]
    if not all(isinstance(part, Mapping) for part in parts):
        raise TypeError(
            f"{argument} must be a Layout, a dict of them by name, or a list of such dicts,"
            f" not {type(layouts).__name__} {layouts!r:.80}"
        )
    return _column(parts, names, argument)


def _column(parts: Sequence[Any], names: Sequence[str], argument: str) -> list[Any]:
    """The value for each name, from dicts that together must have each name once."""
    merged = {name: value for part in parts for name, value in part.items()} if len(parts) != 1 else dict(parts[0])
    if sum(map(len, parts)) == len(merged) == len(names):
        try:
            return [merged[name] for name in names]
        except KeyError:
            pass
    faults = []
    if repeated := [name for name, count in Counter(name for part in parts for name in part).items() if count > 1]:
        faults.append(f"has colliding entries for {some(repeated)}")
    if missing := set(names) - set(merged):
        faults.append(f"does not cover {some(missing)}")
    if unknown := set(merged) - set(names):
        faults.append(f"has {some(unknown)}, which shapes lacks")
    raise LayoutError(
        f"{argument} {'; it '.join(faults)}. Give each name of shapes once, and number layers across the model"
    )
