"""Ranks, arranged on named axes."""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memcmp

from layoutmath.core.checks cimport MAX_AXES, MAX_SIZE, MAX_TABLE, as_sequence, checked_product, read_int, snapshot

import reprlib
from collections.abc import Mapping
from functools import partial

import numpy as np

from layoutmath.errors import LayoutError


cdef str axis_name(object name, str argument):
    if not isinstance(name, str):
        raise TypeError(f"{argument} must hold axis names, which are strings, not {type(name).__name__} {name!r:.80}")
    if not name:
        raise LayoutError(f"{argument} has an empty axis name; give the axis a name such as 'tp'")
    return name if type(name) is str else str.__str__(name)


cdef tuple axis_names(object axes, str argument):
    """One name or several, as a tuple without repeats."""
    if isinstance(axes, str):
        return (axis_name(axes, argument),)
    if not isinstance(axes, (tuple, list)):
        raise TypeError(f"{argument} must be an axis name or a tuple of names, not {type(axes).__name__} {axes!r:.80}")
    if len(axes) > MAX_AXES:
        raise LayoutError(f"{argument} names {len(axes)} axes, but the limit is {MAX_AXES}")
    names = tuple([axis_name(name, argument) for name in axes])
    if len(set(names)) < len(names):
        raise LayoutError(f"{argument} is {names}, which names an axis twice; name each axis once")
    return names


cdef object rank_table(object ranks):
    """A new int64 array of the listed ranks, each checked."""
    if isinstance(ranks, np.ndarray) and ranks.ndim == 1 and ranks.dtype.kind in "iu" and 0 < len(ranks) <= MAX_TABLE:
        table = np.array(ranks)
        read_int(table.min(), "a rank in ranks", 0)
        read_int(table.max(), "a rank in ranks", 0)
        return table.astype(np.int64, copy=False)
    return np.array([read_int(rank, "a rank in ranks", 0) for rank in snapshot(ranks, "ranks", MAX_TABLE)], np.int64)


@cython.final
cdef class Mesh:
    """Mesh(axes, *, ranks=None)

    Ranks arranged on named axes, the last axis fastest. It needs no process group.

    `axes` maps each name to its size. `ranks` lists the rank at each position, and is 0, 1, 2, ... by default.
    A `range` costs no memory, however long.

    >>> import layoutmath as lm
    >>> mesh = lm.Mesh({"dp": 2, "tp": 4}, ranks=range(8, 16))
    >>> mesh.coordinates(14)
    {'dp': 1, 'tp': 2}
    """

    def __cinit__(self, axes, *, ranks=None):
        cdef int64_t sizes[MAX_AXES]
        cdef int64_t stride
        cdef int i
        if type(axes) is not dict and not isinstance(axes, Mapping):
            raise TypeError(f"axes must map names to sizes, as in {{'tp': 4}}, not {type(axes).__name__} {axes!r:.80}")
        self.names = axis_names(list(axes), "axes")
        for i, name in enumerate(self.names):
            sizes[i] = read_int(axes[name], f"the size of axis {name!r}", 1)
        stride = self.order.size = checked_product(sizes, len(self.names), "the mesh's shape")
        self.sizes = tuple([sizes[i] for i in range(len(self.names))])
        self.strides = {}
        for i, name in enumerate(self.names):
            stride //= sizes[i]
            self.strides[name] = (sizes[i], stride)
        self.place(range(self.order.size) if ranks is None else as_sequence(ranks, "ranks"))

    cdef int place(self, object ranks) except -1:
        """Fill `order`. A list that is a progression becomes a range, so that equal meshes are stored alike."""
        cdef const int64_t[:, ::1] tables
        cdef int64_t size = self.order.size, last
        if isinstance(ranks, np.ndarray) and ranks.shape == self.sizes:
            ranks = ranks.reshape(-1)
        if not isinstance(ranks, range):
            ranks = table = rank_table(ranks)
        elif ranks[MAX_SIZE:]:
            raise LayoutError(f"ranks is {ranks}, but a mesh has at most 2**62 ranks")
        if len(ranks) != size:
            raise LayoutError(f"ranks lists {len(ranks)} ranks, but axes {self.axes} have {size} positions")
        if not isinstance(ranks, range):
            steps = np.diff(table)
            if size > 1 and (steps[0] == 0 or (steps != steps[0]).any()):
                positions = np.argsort(table)
                ascending = table[positions]
                repeated = ascending[1:][np.diff(ascending) == 0]
                if repeated.size:
                    raise LayoutError(f"ranks has rank {repeated[0]} twice; a rank stands at one position")
                tables = self.storage = np.stack([table, ascending, positions])
                self.order.table, self.order.ascending = &tables[0, 0], &tables[1, 0]
                self.order.positions = &tables[2, 0]
                self.order.least, self.order.greatest = tables[1, 0], tables[1, size - 1]
                self.listed = tuple(table.tolist())
                return 0
        self.order.first = read_int(ranks[0], "a rank in ranks", 0)
        last = read_int(ranks[size - 1], "a rank in ranks", 0)
        self.order.step = (last - self.order.first) // (size - 1) if size > 1 else 1
        self.order.least, self.order.greatest = min(self.order.first, last), max(self.order.first, last)
        self.listed = range(self.order.first, last + (1 if self.order.step > 0 else -1), self.order.step)
        return 0

    cdef int64_t position(self, object rank) except -1:
        cdef int64_t position = position_of(&self.order, read_int(rank, "rank", 0))
        if position < 0:
            raise LayoutError(f"rank {rank} is not in the mesh, whose ranks are {reprlib.repr(self.listed)}")
        return position

    cdef int64_t member(self, object rank) except -1:
        """`rank`, checked."""
        return rank_at(&self.order, self.position(rank))

    cdef tuple axis(self, object name):
        found = self.strides.get(name)
        if found is None:
            raise LayoutError(f"the mesh has no axis {name!r}; its axes are {self.names}")
        return <tuple>found

    cdef bint lists_same_ranks(self, Mesh other) noexcept:
        cdef const Ranks* a = &self.order
        cdef const Ranks* b = &other.order
        if a.size != b.size or a.first != b.first or a.step != b.step:
            return False
        return a.table == b.table or memcmp(a.table, b.table, a.size * sizeof(int64_t)) == 0

    @property
    def axes(self):
        """Each axis's size by its name, slowest first."""
        return dict(zip(self.names, self.sizes))

    @property
    def ranks(self):
        """The rank at each position: a range if they are evenly spaced, else a tuple."""
        return self.listed

    @property
    def size(self):
        """The number of ranks."""
        return self.order.size

    def coordinates(self, rank):
        """Where a rank stands on each axis.

        >>> import layoutmath as lm
        >>> lm.Mesh({"dp": 2, "tp": 4}).coordinates(6)
        {'dp': 1, 'tp': 2}
        """
        position = self.position(rank)
        return {name: position // stride % size for name, (size, stride) in self.strides.items()}

    def along(self, axes, rank):
        """The mesh of the ranks that differ from `rank` only on `axes`, with those axes in the order given.

        >>> import layoutmath as lm
        >>> list(lm.Mesh({"dp": 2, "tp": 4}).along("dp", 6).ranks)
        [2, 6]
        """
        cdef int64_t start = self.position(rank), count = 1, step = 1
        cdef bint evenly_spaced = self.order.table == NULL
        kept = {name: self.axis(name) for name in axis_names(axes, "axes")}
        for size, stride in reversed(kept.values()):
            start -= start // stride % size * stride
            if count == 1:
                step = stride
            evenly_spaced = evenly_spaced and (size == 1 or stride == step * count)
            count *= size
        sizes = {name: size for name, (size, _) in kept.items()}
        if evenly_spaced:
            return Mesh(sizes, ranks=self.listed[start::step][:count])
        if count > MAX_TABLE:
            raise LayoutError(f"axes {axes!r} span {count:,} unevenly spaced ranks, but the limit is {MAX_TABLE:,}")
        positions = np.array(start)
        for size, stride in kept.values():
            positions = np.add.outer(positions.reshape(-1), stride * np.arange(size))
        positions = positions.reshape(-1)
        if self.order.table != NULL:
            return Mesh(sizes, ranks=self.storage[0][positions])
        return Mesh(sizes, ranks=self.order.first + positions * self.order.step)

    def __contains__(self, rank):
        if isinstance(rank, bool) or not isinstance(rank, (int, np.integer)):
            return False
        return 0 <= rank <= MAX_SIZE and position_of(&self.order, rank) >= 0

    def __eq__(self, other):
        if not isinstance(other, Mesh):
            return NotImplemented
        cdef Mesh that = other
        return self.names == that.names and self.sizes == that.sizes and self.lists_same_ranks(that)

    def __hash__(self):
        if not self.cached_hash:
            self.cached_hash = hash((self.names, self.sizes, self.listed))
        return self.cached_hash

    def __reduce__(self):
        return partial(Mesh, self.axes, ranks=self.listed), ()

    def __repr__(self):
        if self.listed == range(self.order.size):
            return f"Mesh({self.axes})"
        return f"Mesh({self.axes}, ranks={self.listed})"
