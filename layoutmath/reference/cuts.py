"""Meshes and cuts. A dim is a plain list of indices, with None for padding, and a cut deals out that list."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from math import prod

from layoutmath.reference.checks import integer, require

Indices = list[int | None]
RULES = ("error", "ceil", "balanced", "pad", "repeat")
OPTIONS = ("uneven", "unit", "sizes", "parts", "cyclic", "ways")


def as_names(axes: str | Sequence[str]) -> tuple[str, ...]:
    names = (axes,) if isinstance(axes, str) else tuple(axes)
    require(len(set(names)) == len(names), f"{names} names an axis twice")
    return names


class Mesh:
    """Named axes, filled with `ranks` in row-major order.

    >>> from layoutmath import reference
    >>> reference.Mesh({"dp": 2, "tp": 4}).coordinates(6)
    {'dp': 1, 'tp': 2}
    """

    def __init__(self, axes: Mapping[str, int], *, ranks: Sequence[int] | None = None) -> None:
        self.axes = {name: integer(size, f"the size of axis {name!r}", 1) for name, size in axes.items()}
        self.size = prod(self.axes.values())
        self.ranks = tuple(integer(rank, "a rank", 0) for rank in (range(self.size) if ranks is None else ranks))
        require(len(set(self.ranks)) == len(self.ranks) == self.size, f"ranks must be {self.size} distinct numbers")
        self._places = dict(zip(self.ranks, itertools.product(*map(range, self.axes.values())), strict=True))

    def coordinates(self, rank: int) -> dict[str, int]:
        require(integer(rank, "rank", 0) in self.ranks, f"rank {rank} is not in the mesh")
        return dict(zip(self.axes, self._places[rank], strict=True))

    def count(self, axes: Sequence[str]) -> int:
        """The size of `axes`, taken as one axis."""
        require(set(axes) <= set(self.axes), f"the mesh lacks one of the axes {axes}")
        return prod(self.axes[name] for name in axes)

    def position(self, axes: Sequence[str], rank: int) -> int:
        """The rank's coordinate on `axes`, taken as one axis whose first name is slowest."""
        place = self.coordinates(rank)
        return sum(place[name] * self.count(axes[i + 1 :]) for i, name in enumerate(axes))

    def along(self, axes: str | Sequence[str], rank: int) -> "Mesh":
        names = as_names(axes)
        self.count(names)
        others = [name for name in self.axes if name not in names]
        line = [other for other in self.ranks if self.position(others, other) == self.position(others, rank)]
        line.sort(key=lambda other: self.position(names, other))
        return Mesh({name: self.axes[name] for name in names}, ranks=line)


def _split(items: Indices, lengths: Sequence[int]) -> list[Indices]:
    require(sum(lengths) == len(items), f"the lengths {lengths} do not sum to {len(items)}")
    rest = iter(items)
    return [list(itertools.islice(rest, length)) for length in lengths]


def _deal(items: Indices, count: int, rule: str, unit: int) -> list[Indices]:
    """Cut `items` into `count` pieces, at multiples of `unit`."""
    units = [items[start : start + unit] for start in range(0, len(items), unit)]
    if rule in ("error", "repeat"):
        require(len(items) % unit == 0, f"a length of {len(items)} is not a whole number of units of {unit}")
        if rule == "repeat" and units and count % len(units) == 0:
            return [piece for piece in units for _ in range(count // len(units))]
        require(len(units) % count == 0, f"{len(units)} units do not divide by {count}")
    fewest, extra = divmod(len(units), count)
    most = fewest + (extra > 0)
    rest = iter(units)
    shares = [fewest if rule == "balanced" and i >= extra else most for i in range(count)]
    pieces = [[item for taken in itertools.islice(rest, share) for item in taken] for share in shares]
    if rule == "pad":
        return [piece + [None] * (most * unit - len(piece)) for piece in pieces]
    return pieces


@dataclass(frozen=True)
class Cut:
    """One division of a dim among the coordinates of an axis.

    >>> from layoutmath import reference
    >>> reference.Cut("tp", uneven="pad").divide([0, 1, 2, 3, 4], 3)
    [[0, 1], [2, 3], [4, None]]
    """

    axis: str | Sequence[str]
    _: KW_ONLY
    uneven: str | None = None
    unit: int | None = None
    sizes: Sequence[int] | None = None
    parts: int | Sequence[int] | None = None
    cyclic: int | None = None
    ways: int | None = None
    zigzag: bool = False
    halo: int | Sequence[int] | None = None
    periodic: bool = False

    def __post_init__(self) -> None:
        require(self.axes, "a cut needs an axis")
        require(self.uneven is None or self.uneven in RULES, f"uneven must be one of {RULES}")
        options = {name: value for name, value in vars(self).items() if name in OPTIONS and value is not None}
        for name, value in options.items():
            if name == "sizes" or (name == "parts" and not isinstance(value, int)):
                require([integer(length, name, 0) for length in value], f"{name} is empty")
            elif name != "uneven":
                integer(value, name, 1)
        require(len(options) == 1 or not self.stands_alone, "sizes and cyclic take no other option")
        require(self.parts is None or self.uneven != "pad", "parts does not go with pad")
        if isinstance(self.parts, int):
            require(self.uneven in (None, "error", "ceil"), "a number of parts goes only with error or ceil")
        if self.zigzag:
            require(not self.stands_alone and self.uneven != "repeat", "zigzag does not go with these options")
            require(not isinstance(self.parts, int) or self.uneven != "ceil", "zigzag needs even parts, or a list")
        require(self.halo is not None or not self.periodic, "periodic needs a halo")
        if any(self.ghosts):
            require(not (self.parts or self.cyclic or self.ways or self.zigzag), "a halo frames one range per rank")

    @property
    def ghosts(self) -> tuple[int, int]:
        before, after = self.halo if isinstance(self.halo, Sequence) else (self.halo or 0, self.halo or 0)
        return integer(before, "halo", 0), integer(after, "halo", 0)

    @property
    def axes(self) -> tuple[str, ...]:
        return as_names(self.axis)

    @property
    def stands_alone(self) -> bool:
        return self.sizes is not None or self.cyclic is not None

    def divide(self, items: Indices, count: int) -> list[Indices]:
        """What each of `count` coordinates gets of `items`."""
        if self.sizes is not None:
            return _split(items, self.sizes)
        if self.cyclic is not None:
            return [[item for i, item in enumerate(items) if i // self.cyclic % count == c] for c in range(count)]
        rule, unit, ways = self.uneven or "error", self.unit or 1, self.ways or count
        if self.parts is None:
            sections = [items]
        elif isinstance(self.parts, int):
            sections = _deal(items, self.parts, rule, unit)
        else:
            sections = _split(items, self.parts)
        dealt = [_deal(section, 2 * ways if self.zigzag else ways, rule, unit) for section in sections]
        if self.zigzag:
            dealt = [[pieces[c] + pieces[2 * ways - 1 - c] for c in range(ways)] for pieces in dealt]
        return [[item for pieces in dealt for item in pieces[c % ways]] for c in range(count)]


@dataclass(frozen=True)
class Interleave:
    """The first of `groups` equal pieces of every section, then the second of every section, and so on.

    >>> from layoutmath import reference
    >>> reference.Interleave((4, 2), 2).reorder([0, 1, 2, 3, 4, 5])
    [0, 1, 4, 2, 3, 5]
    """

    parts: Sequence[int]
    groups: int
    _: KW_ONLY
    blocks: int = 1

    def __post_init__(self) -> None:
        groups = integer(self.groups, "groups", 1)
        integer(self.blocks, "blocks", 1)
        require(self.parts, "parts is empty")
        require(all(integer(part, "parts", 0) % groups == 0 for part in self.parts), "groups must divide every part")

    def reorder(self, items: Indices) -> Indices:
        result = []
        for block in _split(items, [sum(self.parts)] * self.blocks):
            dealt = [_deal(section, self.groups, "error", 1) for section in _split(block, self.parts)]
            result += [item for group in range(self.groups) for pieces in dealt for item in pieces[group]]
        return result
