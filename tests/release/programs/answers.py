"""Hold the extension modules in the current folder, built on the Cython API, to the Python methods."""

import itertools
import sys

import pytest

import layoutmath as lm

sys.path.insert(0, ".")
import any_box
from row_counts import most_rows

mesh = lm.Mesh({"dp": 2, "tp": 2})
assert most_rows(lm.Layout(mesh, ("tp",)), 10, 3, 4) == (5, 5)
assert most_rows(lm.Layout(mesh, (lm.Cut(("dp", "tp")),), uneven="ceil"), 10, 3, 4) == (3, 3)
assert most_rows(lm.Layout(mesh, (lm.Cut("tp", unit=8, uneven="pad"),)), 3, 3, 4) == (3, 8)

for layout, rows, ranks, error, words in [
    ("tp", 4, 4, TypeError, "layout must be a Layout"),
    (lm.Layout(mesh, ("tp",)), 5, 4, lm.LayoutError, "uneven"),
    (lm.Layout(mesh, ("tp",)), -2, 4, lm.LayoutError, r"shape\[0\] is -2"),
    (lm.Layout(mesh, ("tp",)), 2**62 + 2, 4, lm.LayoutError, r"shape\[0\]"),
    (lm.Layout(mesh, ("tp",)), 4, 5, lm.LayoutError, "rank 4"),
    (lm.Layout(mesh, (None, None, "tp")), 4, 4, lm.LayoutError, "no such dim"),
    (lm.Layout(mesh, (lm.Cut("tp", cyclic=1),)), 4, 4, lm.LayoutError, "box"),
]:
    with pytest.raises(error, match=words):
        most_rows(layout, rows, 2, ranks)
with pytest.raises(lm.LayoutError, match="NULL"):
    any_box.slices(None, (4,), 0)
with pytest.raises(lm.LayoutError, match="ndim is 100"):
    any_box.slices(lm.Layout(mesh), (1,) * 100, 0)


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except lm.LayoutError:
        return "refused"


layouts = [
    lm.Layout(mesh),
    lm.Layout(lm.Mesh({"tp": 3}, ranks=[4, 0, 2]), (None, "tp"), uneven="balanced"),
    lm.Layout(mesh, (("tp", "dp"),), uneven="ceil"),
    lm.Layout(mesh, ("dp", "tp"), uneven="pad"),
    lm.Layout(mesh, (lm.Cut("tp", parts=2),)),
    lm.Layout(mesh, ("tp",), flat=lm.Cut("dp", uneven="pad")),
    lm.Layout.from_boxes((4, 6), {0: [(0, 1), (0, 6)], 3: [(1, 4), (0, 6)]}),
]
shapes = [(), (0,), (5,), (4, 6), (7, 1, 3), (2**40, 8), (2**40, 2**40)]
for layout, shape, rank in itertools.product(layouts, shapes, range(-1, 6)):
    for name in ("slices", "local_shape"):
        ours, expected = (outcome(getattr(owner, name), layout, shape, rank) for owner in (any_box, lm.Layout))
        assert ours == expected, (name, layout, shape, rank, ours, expected)
print("all as expected")
