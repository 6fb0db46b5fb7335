"""Sharding code as users write it, and the layouts that must be read from what it does."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given

import layoutmath as lm
from layoutmath.models import layout_from_markers, markers
from tests.strategies import generated, random_placed

TP4 = lm.Mesh({"tp": 4})
GRID = lm.Mesh({"dp": 2, "tp": 2})


def chunk(x, count, index):
    size = -(-len(x) // count)
    return x[index * size : (index + 1) * size]


def pad(x, multiple):
    return np.pad(x, [(0, -len(x) % multiple)] + [(0, 0)] * (x.ndim - 1))


def fused_qkv(x, rank, heads):
    q, k, v = np.split(x, [24, 24 + 2 * heads])
    return np.concatenate([chunk(q, 4, rank), *(chunk(kv, heads, rank * heads // 4) for kv in (k, v))])


def grouped_qkv(x, rank, groups):
    parts = [part.reshape(groups, -1, x.shape[1]) for part in np.split(x, [16, 24])]
    return chunk(np.concatenate(parts, axis=1).reshape(x.shape), 4, rank)


def zigzag(pieces, rank):
    return np.concatenate([pieces[rank], pieces[-1 - rank]])


def cut(**options):
    return lm.Layout(TP4, (lm.Cut("tp", **options),))


CODES = [
    ((8, 3), lambda x, r: x, lm.Layout(TP4)),
    ((), lambda x, r: x, lm.Layout(TP4)),
    ((3, 8), lambda x, r: np.hsplit(x, 4)[r], lm.Layout(TP4, (None, "tp"))),
    ((5, 3), lambda x, r: chunk(x, 4, r), cut(uneven="ceil")),
    ((10, 3), lambda x, r: np.array_split(x, 4)[r], cut(uneven="balanced")),
    ((10, 2), lambda x, r: chunk(pad(x, 4), 4, r), cut(uneven="pad")),
    ((10, 2), lambda x, r: chunk(pad(x, 8), 4, r), cut(uneven="pad", unit=2)),
    ((10,), lambda x, r: np.split(x, [1, 1, 7])[r], cut(sizes=(1, 0, 6, 3))),
    ((23,), lambda x, r: x[r::4], cut(cyclic=1)),
    ((8,), lambda x, r: chunk(x, 2, r % 2), cut(ways=2)),
    ((16, 2), lambda x, r: np.concatenate([chunk(half, 4, r) for half in np.split(x, 2)]), cut(parts=2)),
    ((16, 2), lambda x, r: zigzag(np.split(x, 8), r), cut(zigzag=True)),
    ((19,), lambda x, r: zigzag(np.array_split(x, 8), r), cut(zigzag=True, uneven="balanced")),
    ((19,), lambda x, r: zigzag(np.split(pad(x, 8), 8), r), cut(zigzag=True, uneven="pad")),
    ((32,), lambda x, r: np.hstack([zigzag(np.split(s, 8), r) for s in np.split(x, 2)]), cut(zigzag=True, parts=2)),
    (
        (40,),
        lambda x, r: np.hstack([zigzag(np.split(packed, 8), r) for packed in np.split(x, [8, 32])]),
        cut(zigzag=True, parts=(8, 24, 8)),
    ),
    (
        (8, 2),
        lambda x, r: np.hsplit(zigzag(np.split(x, 4), r // 2), 2)[r % 2],
        lm.Layout(GRID, (lm.Cut("dp", zigzag=True), "tp")),
    ),
    ((32, 2), lambda x, r: fused_qkv(x, r, 2), cut(parts=(24, 4, 4), unit=2, uneven="repeat")),
    ((28, 2), lambda x, r: fused_qkv(x, r, 1), cut(parts=(24, 2, 2), unit=2, uneven="repeat")),
    ((32, 2), lambda x, r: grouped_qkv(x, r, 8), lm.Layout(TP4, ((lm.Interleave((16, 8, 8), 8), "tp"),))),
    (
        (32, 2),
        lambda x, r: np.split(x.reshape(8, 2, 2, 2).swapaxes(1, 2).reshape(32, 2), 4)[r],  # rotary pairs, by head
        lm.Layout(TP4, ((lm.Interleave((2, 2), 2, blocks=8), "tp"),)),
    ),
    ((32, 2), lambda x, r: grouped_qkv(x, r, 2), lm.Layout(TP4, ((lm.Interleave((16, 8, 8), 2), "tp"),))),
    ((3, 3), lambda x, r: chunk(pad(x.ravel(), 4), 4, r), lm.Layout(TP4, flat=lm.Cut("tp", uneven="pad"))),
    ((4, 6), lambda x, r: chunk(np.hsplit(x, 2)[r % 2].ravel(), 2, r // 2), lm.Layout(GRID, (None, "tp"), flat="dp")),
    (
        (7, 2),
        lambda x, r: chunk(chunk(x, 2, r % 2), 2, r // 2),
        lm.Layout(GRID, ((lm.Cut("tp", uneven="ceil"), lm.Cut("dp", uneven="ceil")),)),
    ),
]


def assert_makes(layout, shape, shards):
    assert set(layout.mesh.ranks) == set(shards)
    for rank, shard in shards.items():
        np.testing.assert_array_equal(layout.shard(markers(shape), rank), shard, strict=True)


@pytest.mark.parametrize(("shape", "code", "expected"), CODES)
def test_sharding_code_is_recognised(shape, code, expected):
    shards = {rank: code(markers(shape), rank) for rank in range(4)}
    assert layout_from_markers(shards, shape, mesh=expected.mesh) == expected
    found = layout_from_markers(shards, shape)
    assert found.shape is None
    assert_makes(found, shape, shards)


def test_the_mesh_and_the_order_of_ranks_are_found():
    layout = lm.Layout(lm.Mesh({"a": 2, "b": 3}, ranks=[9, 3, 4, 0, 7, 5]), (lm.Cut("a", parts=2), "b"))
    shards = {rank: layout.shard(markers((8, 6), np.float32), rank) for rank in layout.mesh.ranks}
    assert layout_from_markers(shards, (8, 6)) == layout


def test_dims_that_are_padded_but_not_cut_get_axes_of_size_one():
    shards = {rank: np.pad(part, [(0, 0), (0, 1), (0, 3)]) for rank, part in enumerate(np.split(markers((2, 3, 5)), 2))}
    found = layout_from_markers(shards, (2, 3, 5), mesh=lm.Mesh({"one": 2}))
    assert found.mesh.axes == {"one": 2, "one_": 1, "one__": 1}
    assert_makes(found, (2, 3, 5), shards)


def test_a_first_piece_without_elements_shows_nothing_of_the_next_cut():
    layout = lm.Layout(GRID, ((lm.Cut("dp", sizes=(0, 5)), lm.Cut("tp", uneven="pad")),))
    shards = {rank: layout.shard(markers((5,)), rank) for rank in range(4)}
    assert_makes(layout_from_markers(shards, (5,), mesh=GRID), (5,), shards)
    with pytest.raises(lm.LayoutError, match="no cuts were found on this mesh"):
        layout_from_markers({**shards, 2: np.array([5, 1]), 3: np.array([2, 4, 3])}, (5,), mesh=GRID)


def test_halos_become_a_table_of_boxes():
    x = markers((10, 2))
    found = layout_from_markers({0: x[:6], 1: x[4:], 2: x[:0]}, x.shape)
    assert found == lm.Layout.from_boxes(x.shape, {0: [(0, 6), (0, 2)], 1: [(4, 10), (0, 2)], 2: [(0, 0), (0, 2)]})


@given(generated(random_placed, world=6))
def test_the_answer_is_exact_or_a_refusal_and_boxes_always_have_one(case):
    shape, layout = case.shape, case.layout.build()
    if 0 in shape:
        return
    shards = {rank: layout.shard(markers(shape), rank) for rank in layout.mesh.ranks}
    try:
        found = layout_from_markers(shards, shape, mesh=layout.mesh)
    except lm.LayoutError as error:
        assert "no cuts were found" in str(error)
        is_box = all(len(layout.pieces(shape, rank)) <= 1 and shard.all() for rank, shard in shards.items())
        assert layout.flat is not None or not is_box
    else:
        assert_makes(found, shape, shards)


X = markers((4, 4))


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ({0: X[:2], 1: X[3:]}, r"no rank holds element \(2, 0\), nor 3 others"),
        ({}, r"no rank holds element \(0, 0\)"),
        ({0: X[:2], 1: X[2:] * 2}, "rank 1 holds 18, which is not one of the markers"),
        ({0: X / 2}, "rank 0 holds 0.5"),
        ({0: np.where(X > 1, X, np.nan)}, "rank 0 holds nan"),
        ({0: X[:3], 1: X[[3, 3]]}, r"rank 1 holds element \(3, 0\) twice"),
        ({0: X[:2].T, 1: X[2:].T}, r"transposed.*shard.transpose\(1, 0\)"),
        ({0: X.reshape(2, 2, 4)}, "reshape them back"),
        ({0: X.reshape(2, 8)}, "mixes the dims"),
        ({0: np.pad(X, (1, 0))}, "padding before or between"),
        ({0: X[::-1]}, "no cuts were found on a mesh of up to three axes"),
        ({0: X.astype(ml_dtypes.float8_e5m2)}, "counts exactly to 8, not 16"),
    ],
)
def test_it_says_why_there_is_no_layout(shards, message):
    with pytest.raises(lm.LayoutError, match=message):
        layout_from_markers(shards, X.shape)


def test_other_refusals():
    with pytest.raises(lm.LayoutError, match="bfloat16, which counts exactly to 256, not 257"):
        markers((257,), ml_dtypes.bfloat16)
    with pytest.raises(TypeError, match="integers or floats"):
        markers((2,), bool)
    with pytest.raises(lm.LayoutError, match="no elements"):
        layout_from_markers({0: np.zeros(0)}, (0,))
    with pytest.raises(lm.LayoutError, match="they must be the same"):
        layout_from_markers({0: X}, X.shape, mesh=TP4)
    with pytest.raises(TypeError, match="mesh must be a Mesh, not dict"):
        layout_from_markers({0: X}, X.shape, mesh={"tp": 1})
    with pytest.raises(TypeError, match="shards must be a dict of arrays by rank, not list"):
        layout_from_markers([X], X.shape)
