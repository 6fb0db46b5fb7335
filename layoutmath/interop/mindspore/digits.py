"""An even layout as digits: a rank holds the elements whose flat index agrees with its position in certain digits.

Reshaping a tensor changes no flat index, and regrouping a mesh changes no position. So two layouts can be compared in
this form whatever their shapes and device matrices are.
"""

from collections.abc import Iterable, Iterator
from math import gcd, lcm, prod
from typing import NamedTuple

from layoutmath.core.cuts import Cut
from layoutmath.core.layout import Layout
from layoutmath.errors import LayoutError


class Digit(NamedTuple):
    """The rank at `position` holds only elements with `index // place % size == position // step % size`."""

    place: int
    step: int
    size: int

    def of(self, position: int) -> int:
        return position // self.step % self.size

    def part(self, low: int, high: int) -> "Digit":
        """What lies between two steps."""
        return Digit(self.place * low // self.step, low, high // low)

    def shared(self, other: "Digit") -> "Digit | None":
        """The largest digit that is a part of both."""
        low, high = lcm(self.step, other.step), gcd(self.step * self.size, other.step * other.size)
        if self.place * other.step != other.place * self.step or high == low or high % low:
            return None
        return self.part(low, high)

    def independent(self, other: "Digit") -> bool:
        """Whether one lies wholly above the other, in the tensor and in the mesh: then neither disturbs the other."""
        return all(
            theirs % (ours * self.size) == 0 or ours % (theirs * other.size) == 0
            for ours, theirs in ((self.place, other.place), (self.step, other.step))
        )


class EvenCut(NamedTuple):
    """`cut` gives runs of `run` indices of `dim` to its `pieces` round-robin. A rank's shape was `before`."""

    cut: Cut
    dim: int
    before: tuple[int, ...]
    pieces: int
    run: int


def without(digits: Iterable[Digit], parts: Iterable[Digit]) -> list[Digit]:
    """What is left of `digits` when `parts` of them are taken out, the highest in the tensor first."""
    left = set(digits)
    for part in parts:
        whole = next(digit for digit in left if digit.shared(part) == part)
        left.remove(whole)
        left.add(whole.part(whole.step, part.step))
        left.add(whole.part(part.step * part.size, whole.step * whole.size))
    return sorted((digit for digit in left if digit.size > 1), reverse=True)


def digits_of(layout: Layout, shape: tuple[int, ...], name: str) -> list[Digit]:
    """The digits of a layout, each as large as it can be. A tensor without elements has none."""
    cuts = list(_even_cuts(layout, shape, name))
    digits: list[Digit] = []
    for cut in cuts if prod(shape) else ():
        place = cut.run * prod(cut.before[cut.dim + 1 :])
        held = sorted(digits)
        for step, size in _mesh_digits(layout, cut, name):
            digits += _in_tensor(Digit(place, step, size), held, cut, name)
            place *= size
    joined: list[Digit] = []
    for digit in sorted(digits):
        if joined and digit[:2] == (joined[-1].place * joined[-1].size, joined[-1].step * joined[-1].size):
            joined[-1] = joined[-1]._replace(size=joined[-1].size * digit.size)
        else:
            joined.append(digit)
    return joined


def _even_cuts(layout: Layout, shape: tuple[int, ...], name: str) -> Iterator[EvenCut]:
    """The cuts that divide anything, in order. A flat cut is one of dim 0 of the flattened block."""
    if not isinstance(layout, Layout):
        raise TypeError(f"{name} must be a Layout, not {type(layout).__name__} {layout!r:.80}; see to_layout()")
    layout.local_shape(shape, layout.mesh.ranks[0])  # refuses a shape that does not fit
    if layout.shape is not None:
        raise LayoutError(f"{name} is a table of boxes, but MindSpore only has cuts along mesh axes; use a plan")
    if layout.partial or layout._halos:
        raise LayoutError(f"{name} has partial values or ghost cells, which MindSpore's layouts lack; use a plan")
    local = list(shape)
    steps = [(dim, step) for dim, steps in enumerate(layout.dims) for step in steps]
    for dim, step in [*steps, *([] if layout.flat is None else [(None, layout.flat)])]:
        if not isinstance(step, Cut) or step.zigzag:
            raise LayoutError(f"{name} has {step}, but MindSpore cannot reorder a dim; use a plan")
        if dim is None:
            dim, local = 0, [prod(local)]
        pieces = step.ways or prod(layout.mesh.axes[axis] for axis in step.axes)
        run = _run(step, local[dim], pieces)
        if run is None:
            raise LayoutError(
                f"{name} has {step}, which does not cut a length of {local[dim]} into {pieces} like pieces,"
                " and MindSpore has only even splits; use a plan"
            )
        if pieces > 1:
            yield EvenCut(step, dim, tuple(local), pieces, run)
        local[dim] //= pieces


def _run(cut: Cut, n: int, pieces: int) -> int | None:
    lengths = cut.sizes or cut.parts
    if pieces > 1 and isinstance(lengths, tuple) and len(set(lengths)) > 1:
        return None
    if pieces == 1 and cut.uneven != "pad":
        return n
    sections = len(cut.parts) if isinstance(cut.parts, tuple) else cut.parts or 1
    run = cut.cyclic or n // (sections * pieces)
    return None if n % (sections * pieces * (cut.cyclic or cut.unit or 1)) else run


def _mesh_digits(layout: Layout, cut: EvenCut, name: str) -> Iterator[tuple[int, int]]:
    """The (step, size) of the digits of a rank's position that choose its piece, the fastest first."""
    sizes = layout.mesh.axes
    steps = {axis: prod(list(sizes.values())[at + 1 :]) for at, axis in enumerate(sizes)}
    joined: list[tuple[int, int]] = []
    for axis in reversed(cut.cut.axes):
        if joined and steps[axis] == prod(joined[-1]):
            joined[-1] = (joined[-1][0], joined[-1][1] * sizes[axis])
        elif sizes[axis] > 1:
            joined.append((steps[axis], sizes[axis]))
    need = cut.pieces
    for step, size in joined:
        if need % size and size % need:
            raise LayoutError(f"{name} has {cut.cut}, but {cut.pieces} ways do not line up with the axes; use a plan")
        if need > 1:
            yield step, min(size, need)
        need //= min(size, need)


def _in_tensor(digit: Digit, held: list[Digit], cut: EvenCut, name: str) -> Iterator[Digit]:
    """A digit of a shard's flat index, as digits of the tensor's. The shard lacks the digits `held`, lowest first."""
    for gap in held:
        if gap.place % (digit.place * digit.size) == 0:
            break
        if digit.place % gap.place:
            below, rest = divmod(gap.place, digit.place)
            if rest or digit.size % below:
                raise LayoutError(f"{name} has {cut.cut}, whose pieces straddle those of an earlier cut; use a plan")
            yield digit._replace(size=below)
            digit = Digit(gap.place, digit.step * below, digit.size // below)
        digit = digit._replace(place=digit.place * gap.size)
    yield digit
