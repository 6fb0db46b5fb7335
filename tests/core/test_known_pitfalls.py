"""Small cases of the kinds that sharding tools get wrong. The answers are worked out from the rules, not recorded."""

import numpy as np
import pytest

import layoutmath as lm

P = -1  # padding, in the answers below


def line(count, *dims, **options):
    return lm.Layout(lm.Mesh({"x": count}), dims or ("x",), **options)


def held(layout, n):
    """Each rank's indices of a vector of `n` elements."""
    return [(layout.shard(np.arange(1, n + 1), rank) - 1).tolist() for rank in layout.mesh.ranks]


def resharded(array, src, dst):
    """The shards for `dst`, from shards for `src` whose padding is NaN. `array` has no zeros."""
    shards = {rank: src.shard(array, rank) for rank in src.mesh.ranks}
    shards = {rank: np.where(shard == 0, np.nan, shard) for rank, shard in shards.items()}
    return list(lm.plan(array.shape, src, dst).apply(shards).values())


def test_ceil_and_balanced_are_different_conventions():
    ceil, balanced = line(3, uneven="ceil"), line(3, uneven="balanced")
    assert ceil.boxes((7,)).tolist() == [[[0, 3]], [[3, 6]], [[6, 7]]]
    assert balanced.boxes((7,)).tolist() == [[[0, 3]], [[3, 5]], [[5, 7]]]
    assert [len(shard) for shard in held(line(4, uneven="ceil"), 10)] == [3, 3, 3, 1]
    assert [len(shard) for shard in held(line(4, uneven="balanced"), 10)] == [3, 3, 2, 2]
    plan = lm.plan((7,), ceil, balanced)
    assert plan.moved == 1
    assert [(t.src, t.size, t.boxes[0].src_offset) for t in plan.receives(2)] == [(1, 1, 2), (2, 1, 0)]


def test_more_ranks_than_rows():
    assert held(line(4, uneven="ceil"), 5) == [[0, 1], [2, 3], [4], []]
    layout = lm.Layout(lm.Mesh({"a": 4, "b": 2}), (("a", "b"),), uneven="ceil")
    assert held(layout, 2) == [[0], [], [1], [], [], [], [], []]
    assert layout.merge(dict(enumerate(np.array(shard, int) for shard in held(layout, 2))), (2,)).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("cuts", "n", "shards"),
    [
        (("tp", "dp"), 6, [[0, 1], [3, 4], [2], [5]]),
        (("dp", "tp"), 6, [[0, 1], [2], [3, 4], [5]]),
        (lm.Cut(("dp", "tp")), 6, [[0, 1], [2, 3], [4, 5], []]),
        (("tp", "dp"), 5, [[0, 1], [3], [2], [4]]),
    ],
)
def test_the_order_of_uneven_cuts_matters(cuts, n, shards):
    assert held(lm.Layout(lm.Mesh({"dp": 2, "tp": 2}), (cuts,), uneven="ceil"), n) == shards


def test_only_ranks_that_overlap_are_paired():
    plan = lm.plan((3072, 1), line(1024), line(768))
    assert sum(len(plan.receives(rank)) for rank in range(768)) == 1536
    assert [(t.src, t.size, t.boxes[0].dst_offset) for t in plan.receives(0)] == [(0, 3, 0), (1, 1, 3)]


def test_fused_qkv_with_fewer_kv_heads_than_ranks():
    """The tensor is q (8 rows), k (4) and v (4). The source stores it by groups: q0 q1 k0 v0 q2 q3 k1 v1."""
    grouped = line(4, (lm.Interleave((8, 4, 4), 2), "x"))
    fused = line(4, lm.Cut("x", parts=(8, 4, 4), unit=2, uneven="repeat"))
    stored = np.arange(64).reshape(16, 4)
    shards = lm.plan((16, 4), grouped, fused).apply(dict(enumerate(np.split(stored, 4))))
    rows = [[0, 1, 4, 5, 6, 7], [2, 3, 4, 5, 6, 7], [8, 9, 12, 13, 14, 15], [10, 11, 12, 13, 14, 15]]
    assert [shards[rank].tolist() for rank in range(4)] == stored[rows].tolist()

    back = lm.plan((16, 4), fused, grouped)
    assert sum(transfer.size for rank in range(4) for transfer in back.sends(rank)) == stored.size
    assert np.concatenate(list(back.apply(shards).values())).tolist() == stored.tolist()


def test_a_vocabulary_whose_padding_depends_on_the_rank_count():
    tp2, tp4 = (line(count, lm.Cut("x", uneven="pad", unit=2)) for count in (2, 4))
    assert held(tp2, 10) == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, P, P]]
    assert held(tp4, 10) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, P, P], [P, P, P, P]]
    table = np.arange(1.0, 21.0).reshape(10, 2)
    assert np.concatenate(resharded(table, tp2, tp4)).tolist() == table.tolist() + [[0, 0]] * 6
    assert resharded(table, tp4, line(1))[0].tolist() == table.tolist()


@pytest.mark.parametrize(
    ("n", "before", "after"),
    [
        (5, [[0, 1], [2, 3], [4, P], [P, P]], [[0, 1], [2, 3], [4, P]]),
        (6, [[0, 1], [2, 3], [4, 5], [P, P]], [[0, 1], [2, 3], [4, 5]]),
        (5, [[0, 1, 2], [3, 4, P]], [[0, 1], [2, 3], [4, P]]),
        (3, [[0, 1], [2, P]], [[0], [1], [2]]),
        (2, [[0], [1]], [[0], [1], [P]]),
    ],
)
def test_flat_optimizer_state_is_padded_afresh_for_a_new_rank_count(n, before, after):
    src, dst = (line(len(shards), None, flat="x", uneven="pad") for shards in (before, after))
    assert held(src, n) == before
    assert [(shard - 1).tolist() for shard in resharded(np.arange(1.0, n + 1), src, dst)] == after


def test_a_flat_range_is_not_a_box():
    layout = line(3, None, flat=lm.Cut("x", sizes=(25, 130, 85)))
    boxes = [[(span.start, span.stop) for span in piece.slices] for piece in layout.pieces((2, 10, 12), 1)]
    assert boxes == [
        [(0, 1), (2, 3), (1, 12)],
        [(0, 1), (3, 10), (0, 12)],
        [(1, 2), (0, 2), (0, 12)],
        [(1, 2), (2, 3), (0, 11)],
    ]
    assert [piece.offset for piece in layout.pieces((2, 10, 12), 1)] == [0, 11, 95, 119]


def test_a_missing_source_is_an_error_not_a_stale_value():
    plan = lm.plan((6,), line(2), line(3))
    assert plan.apply({0: np.arange(3), 1: np.arange(3, 6)})[1].tolist() == [2, 3]
    with pytest.raises(lm.LayoutError, match="rank 1"):
        plan.apply({0: np.arange(3)})


def test_layers_dealt_to_virtual_pipeline_stages():
    assert held(line(2, lm.Cut("x", cyclic=2)), 8) == [[0, 1, 4, 5], [2, 3, 6, 7]]


@pytest.mark.parametrize("shape", [(4, 4), (4, 6)])
def test_a_transposition_that_shapes_cannot_show(shape):
    weight = np.arange(np.prod(shape)).reshape(shape)
    plan = lm.plan(shape, line(2, None, "x"), line(1), axes=(1, 0))
    assert plan.apply(dict(enumerate(np.split(weight, 2, axis=1))))[0].tolist() == weight.T.tolist()


def test_no_boundary_falls_inside_a_quantisation_block():
    scales = line(4, None, lm.Cut("x", uneven="repeat"))
    assert scales.boxes((1, 2))[:, 1, 0].tolist() == [0, 0, 1, 1]
    with pytest.raises(lm.LayoutError, match="128"):
        line(2, None, lm.Cut("x", unit=128)).boxes((128, 384))
    aligned = line(2, None, lm.Cut("x", unit=128, uneven="ceil"))
    assert aligned.boxes((128, 384))[:, 1].tolist() == [[0, 256], [256, 384]]


def test_a_layout_needs_no_live_devices():
    saved = lm.Layout(lm.Mesh({"dp": 1, "tp": 64}), ("tp",))
    assert [transfer.src for transfer in lm.plan((128,), saved, line(2)).receives(0)] == list(range(32))
