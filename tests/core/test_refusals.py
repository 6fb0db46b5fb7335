"""The rarer refusals, each with the words that tell a user what is wrong."""

import numpy as np
import pytest

import layoutmath as lm

MESH = lm.Mesh({"a": 2})
ROWS = lm.Layout(MESH, ("a",))
WRITTEN = ROWS.to_dict()


def cut_once(count, **options):
    return lm.Layout(lm.Mesh({"a": count}), (lm.Cut("a", **options),))


def copied(count, step=1):
    return lm.Layout(lm.Mesh({"a": count}, ranks=range(count)[::step]))


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: lm.Mesh({"": 2}), "empty axis name"),
        (lambda: lm.Mesh({"a": 2**20, "b": 2, "c": 2**20}).along(("a", "c"), 0), "unevenly spaced"),
        (lambda: lm.Cut("a", sizes=(2**62, 1)), "sum overflows"),
        (lambda: lm.Layout(MESH, (lm.Cut("a", sizes=(1, 2, 3)),)), "must have 2 entries"),
        (lambda: lm.Layout.from_dict(WRITTEN | {"ranks": [0, 1], "rank_range": [2, 4]}), "both"),
        (lambda: lm.Layout.from_dict(WRITTEN | {"axes": [["a", 2], ["a", 2]]}), "twice"),
        (
            lambda: lm.Layout.from_dict(WRITTEN | {"dims": [[{"axis": "a", "cycle": 1}]]}),
            "Cut in data has the key 'cycle'",
        ),
        (lambda: lm.plan((2,), ROWS, ROWS).receives(2), "rank 2 is in neither mesh"),
        (lambda: cut_once(1, uneven="pad", unit=2**62).shard(np.zeros(1), 0), "NumPy cannot make"),
        (lambda: ROWS.pieces((4, 2), 0)[0].view(np.zeros((2, 4))[:, ::2]), "not C-contiguous"),
        (lambda: ROWS.pieces((4, 2), 0)[0].view(np.zeros(3)), "has 3 elements, but this piece needs 4"),
        (lambda: lm.Layout(MESH, flat=lm.Cut("a", cyclic=1)).pieces((2**40,), 0), "limit"),
        (lambda: lm.plan((2,), copied(1), copied(2**40)).sends(0), "limit"),
        (lambda: lm.plan((2,), copied(2**40), copied(2**41, -1)).receives(2**40), "limit"),
    ],
)
def test_the_message_names_the_cause(ask, message):
    with pytest.raises(lm.LayoutError, match=message):
        ask()


def test_values_of_other_types_are_unequal():
    values = [MESH, ROWS, ROWS.dims[0][0], lm.Interleave((2,), 2), lm.plan((2,), ROWS, ROWS).sends(0)[0], None]
    assert [values.index(value) for value in values] == list(range(len(values)))
