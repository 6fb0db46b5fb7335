"""The box splitter, against lists of the elements that boxes copy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layoutmath as lm
from layoutmath.core.kernels import boxes
from layoutmath.reference import boxes as reference

SIDES = st.sampled_from([boxes.SRC, boxes.DST])


@st.composite
def tables(draw):
    """Loops may nest, interleave, overlap or stand still."""
    loops = draw(st.integers(0, 3))
    row = st.tuples(
        *[st.integers(0, 5)] * 2, *[st.integers(1, 4)] * loops, *[st.sampled_from([0, 1, 2, 3, 4, 8, 13])] * 2 * loops
    )
    return np.array(draw(st.lists(row, max_size=3)), np.int64).reshape(-1, 2 + 3 * loops)


@given(tables(), SIDES, st.integers(-2, 40), st.integers(-2, 60))
def test_clipping_keeps_exactly_the_elements_inside(table, side, start, stop):
    starts = start + np.arange(len(table))
    parts, origins = boxes.clip(table, side, starts, stop)
    for row in range(len(table)):
        expected = reference.clip(table[row : row + 1], side, starts[row], stop)
        assert sorted(reference.pairs(parts[origins == row])) == sorted(expected)


def test_a_nested_box_falls_into_a_head_whole_rows_and_a_tail():
    parts, _ = boxes.clip(np.array([[100, 0, 5, 4, 10, 1, 4, 1]]), boxes.DST, 3, 14)
    assert parts[:, :4].tolist() == [[103, 3, 1, 1], [110, 4, 2, 4], [130, 12, 1, 2]]


@given(tables(), SIDES)
def test_simplified_boxes_their_spans_and_their_runs(table, side):
    simple = boxes.simplify(table)
    for row, (start, stop, length) in enumerate(
        zip(*boxes.spans(simple, side), boxes.run_lengths(simple), strict=True)
    ):
        pairs = sorted(reference.pairs(table[row : row + 1]))
        assert sorted(reference.pairs(simple[row : row + 1])) == pairs
        assert (start, stop - 1) == (min(pair[side] for pair in pairs), max(pair[side] for pair in pairs))
        is_run = pairs == [(pairs[0][0] + step, pairs[0][1] + step) for step in range(len(pairs))]
        assert length == (len(pairs) if is_run else 0)


@given(tables(), st.integers(0, 4))
def test_ranges_cover_the_source_and_only_short_gaps(table, gap):
    assert list(zip(*boxes.source_ranges(table, gap), strict=True)) == reference.source_ranges(table, gap)


@given(st.lists(st.integers(0, 9), min_size=2, max_size=2), st.integers(0, 1))
def test_a_plans_boxes_reach_a_strided_array(strides, rank):
    mesh = lm.Mesh({"p": 2})
    table = lm.plan((3, 8), lm.Layout(mesh), lm.Layout(mesh, (None, lm.Cut("p", cyclic=2)))).receives(rank)[0]._table
    for side, shape in [(boxes.SRC, (3, 8)), (boxes.DST, (3, 4))]:
        moved = boxes.restride(table, side, shape, strides)
        assert reference.pairs(moved) == reference.restride(table, side, shape, strides)


@pytest.mark.parametrize(
    "row", [[0, 0, 0, 1, 1], [-1, 0, 1, 1, 1], [0, 0, 2, -1, 1], [0, 0, 1 << 40, 1, 1 << 40], [0, 0, 1, 1], [0.5] * 5]
)
def test_a_table_is_checked_at_the_entry(row):
    with pytest.raises(lm.LayoutError, match="table"):
        boxes.clip(np.array([row]), boxes.SRC, 0, 1)


def test_the_parts_have_a_limit():
    with pytest.raises(lm.LayoutError, match="which is the limit"):
        boxes.source_ranges(np.array([[0, 0, 1 << 40, 2, 1]]), 0)
