import itertools
import json
import random

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given

import layoutmath as lm
from layoutmath import reference
from tests.core.oracle import check_layout, check_value, plain
from tests.strategies import RULES, Spec, generated, marked, random_placed, random_tensor_map

MESH = lm.Mesh({"dp": 2, "tp": 2})


@given(generated(random_placed, world=24, valid=False))
def test_layout_matches_the_reference(case):
    check_layout(*case)


def test_many_layouts_match_the_reference():
    """Plain seeds reach far more cases in a second than Hypothesis does."""
    accepted = [check_layout(*random_placed(random.Random(seed), world=18, valid=False)) for seed in range(400)]
    assert 0.7 < np.mean(accepted) < 0.95


@given(generated(random_placed, valid=False, extras=True))
def test_partial_values_halos_and_zigzags_match_the_reference(case):
    check_layout(*case)


def test_many_layouts_with_extras_match_the_reference():
    accepted = [check_layout(*random_placed(random.Random(seed), valid=False, extras=True)) for seed in range(300)]
    assert 0.7 < np.mean(accepted) < 0.98


@given(generated(random_placed) | generated(random_placed, extras=True))
def test_a_layout_is_a_value(case):
    layout = case.layout.build()
    check_value(layout, case.layout.build())
    restored = lm.Layout.from_dict(json.loads(json.dumps(layout.to_dict())))
    assert (restored, restored._digest) == (layout, layout._digest)


def test_layouts_that_differ_are_unequal_and_so_are_their_digests():
    layouts = [lm.Layout(MESH, dims) for dims in [(), ("dp",), ("tp",), (None, "dp"), (("dp", "tp"),), (("tp", "dp"),)]]
    layouts += [
        lm.Layout(MESH, (lm.Cut(("dp", "tp")),)),
        lm.Layout(MESH, ("dp",), uneven="ceil"),
        lm.Layout(MESH, flat="dp"),
        lm.Layout(lm.Mesh(MESH.axes, ranks=[0, 1, 3, 2]), ("dp",)),
        lm.Layout.from_boxes((2,), {0: [(0, 1)], 1: [(1, 2)]}),
        lm.Layout.from_boxes((2,), {0: [(1, 2)], 1: [(0, 1)]}),
    ]
    assert all(a != b and a._digest != b._digest for a, b in itertools.combinations(layouts, 2))


def test_spellings_of_one_layout_are_equal():
    layout = lm.Layout(MESH, ("tp", None), uneven="ceil")
    assert layout == lm.Layout(MESH, [[lm.Cut("tp", uneven="ceil")], []])
    assert layout.dims[0] == (lm.Cut("tp", uneven="ceil"),)
    assert (layout.mesh, layout.flat, layout.shape, layout.copy_axes) == (MESH, None, None, ("dp",))


def test_uncut_dims_may_be_left_out_or_left_over():
    assert lm.Layout(MESH, ("tp",)).local_shape((4, 3), 0) == (2, 3)
    assert lm.Layout(MESH, ("tp", None, None)).local_shape((4,), 0) == (2,)
    assert lm.Layout(MESH, (None,)).local_shape((), 0) == ()


@pytest.mark.parametrize("uneven", RULES)
def test_every_small_flat_cut_matches_the_reference(uneven):
    mesh = Spec("Mesh", {"a": 2, "b": 3})
    for shape in itertools.product((1, 2, 3), (1, 3, 4), (2, 3)):
        check_layout(shape, Spec("Layout", mesh, (None, Spec("Cut", "a", uneven="pad")), flat="b", uneven=uneven))


def test_every_small_table_of_boxes_matches_the_reference():
    spans = list(itertools.combinations_with_replacement(range(4), 2))
    for first, second in itertools.product(spans, repeat=2):
        boxes = {5: [first, (0, 2)], 0: [second, (0, 1)], 2: [(1, 3), (1, 2)]}
        check_layout((3, 2), Spec("Layout.from_boxes", (3, 2), boxes))


@given(generated(random_tensor_map, 2, world=24))
def test_from_tensor_map_agrees_with_the_kernels(arguments):
    layout = lm.Layout.from_tensor_map(*arguments, first_rank=8)
    shape = [2 * ways for ways in lm.tensor_strategy(*arguments)]
    for rank in layout.mesh.ranks:
        assert layout.slices(shape, rank) == lm.rank_slices(*arguments, shape, rank - 8)


@pytest.mark.parametrize("module", [lm, reference], ids=["core", "reference"])
@pytest.mark.parametrize(
    ("dev_matrix", "tensor_map", "size", "starts"),
    [
        ([4, 2], [0], -1, [0, 8, 2, 10, 4, 12, 6, 14]),
        ([4, 2], [0], 2, [0, 8, 4, 12, 0, 8, 4, 12]),
        ([2, 2, 3], [1], 2, [0, 4, 0, 8, 12, 8, 4, 0, 4, 12, 8, 12]),  # 2 does not line up with the axes
    ],
)
def test_optimizer_shards_go_round_the_holders_of_a_block(module, dev_matrix, tensor_map, size, starts):
    layout = module.Layout.from_tensor_map(dev_matrix, tensor_map, opt_shard_size=size)
    assert layout.boxes((16,))[:, 0, 0].tolist() == starts


@pytest.mark.parametrize("dtype", [bool, np.int8, ">i4", np.complex128, ml_dtypes.bfloat16, "S3", "i1,f8"])
@pytest.mark.parametrize("view", [np.asfortranarray, np.flip, lambda array: np.repeat(array, 2, 1)[:, ::2]])
def test_shard_and_merge_take_any_array(dtype, view):
    spec = Spec("Layout", Spec("Mesh", MESH.axes), (None, "tp"), flat="dp", uneven="pad")
    layout, array = spec.build(), view(marked((3, 5), int).astype(dtype))
    array.flags.writeable = False
    shards = {rank: layout.shard(array, rank) for rank in range(4)}
    assert plain(shards) == plain({rank: spec.build(reference).shard(array, rank) for rank in range(4)})
    backwards = {rank: shard[::-1].copy()[::-1] for rank, shard in shards.items()}
    assert plain(layout.merge(backwards, array.shape)) == plain(array)


def test_a_shape_is_valid_for_all_ranks_or_for_none():
    """Rank 0's half, 4 rows, divides by 2. The other half, 3 rows, does not."""
    layout = lm.Layout(MESH, ((lm.Cut("dp", uneven="ceil"), "tp"),))
    for method, rank in itertools.product(("local_shape", "runs", "slices", "pieces", "copies"), range(4)):
        with pytest.raises(lm.LayoutError, match=r"ceil.*balanced.*pad"):
            getattr(layout, method)((7,), rank)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lm.Layout(MESH, ("tp", "tp")), "'tp'.*(twice|once)"),
        (lambda: lm.Layout(MESH, (("tp", lm.Cut(("dp", "tp"))),)), "'tp'.*(twice|once)"),
        (lambda: lm.Layout(MESH, ("tp",), flat="tp"), "'tp'.*(twice|once)"),
        (lambda: lm.Layout(MESH, ("pp",)), "'pp'"),
        (lambda: lm.Layout(MESH, uneven="floor"), "floor"),
        (lambda: lm.Layout(MESH, (lm.Cut("tp", sizes=(1, 2, 3)),)), "sizes"),
        (lambda: lm.Layout(MESH, (lm.Cut("tp", ways=3),)), "ways"),
        (lambda: lm.Layout(MESH, (lm.Cut("tp", parts=(2, 2)),), uneven="pad"), "pad"),
        (lambda: lm.Layout(MESH, (("tp", lm.Interleave((2, 2), 2)),)), "first"),
        (lambda: lm.Layout(MESH, (None,) * 64 + ("tp",)), "64"),
        (lambda: lm.Layout.from_tensor_map([2, 2], [0, 0]), "twice"),
        (lambda: lm.Layout.from_tensor_map([2, 2], [2]), "axis 2"),
        (lambda: lm.Layout.from_tensor_map([4, 2], [0], opt_shard_size=3), "4 copies"),
        (lambda: lm.Layout.from_tensor_map([4], [], opt_shard_size=2), "scalar"),
        (lambda: lm.Layout.from_tensor_map([2], [0], first_rank=-1), "first_rank is -1"),
        (lambda: lm.Layout.from_boxes((6,), {0: [(0, 3)], 1: [(4, 6)]}), "3"),
        (lambda: lm.Layout.from_boxes((6,), {0: [(0, 7)]}), "7"),
        (lambda: lm.Layout.from_boxes((6,), {0: [(0, 6)], 1: [(4, 2)]}), r"boxes\[1\]"),
        (lambda: lm.Layout.from_boxes((6, 2), {0: [(0, 6)]}), r"boxes\[0\]"),
        (lambda: lm.Layout.from_boxes((6,), {0: [(0, 3, 6)]}), r"boxes\[0\]"),
        (lambda: lm.Layout.from_boxes((6,), {-1: [(0, 6)]}), "-1"),
        (lambda: lm.Layout.from_boxes((6,), {}), "boxes"),
        (lambda: lm.Layout.from_boxes((6,), {0: [(0, 6)]}).local_shape((5,), 0), r"\(6,\)"),
        (lambda: lm.Layout(MESH).shard(np.array([None, None]), 0), "object"),
        (lambda: lm.Layout(MESH, ("tp",)).slices((4,), 4), "rank 4"),
        (lambda: lm.Layout(MESH, ("tp",)).slices((4,), -1), "-1"),
        (lambda: lm.Layout(MESH, ("tp",)).slices((-4,), 0), "-4"),
        (lambda: lm.Layout(MESH, ("tp",)).slices((2**63,), 0), "at most"),
        (lambda: lm.Layout(MESH, ("tp",)).pieces((2**32, 2**32), 0), "overflow"),
        (lambda: lm.Layout(MESH, ("tp",)).slices((2,) + (1,) * 64, 0), "64"),
        (lambda: lm.Layout(MESH, (None, "tp")).slices((4,), 0), "dim"),
        (lambda: lm.Layout(MESH, (lm.Cut("tp", sizes=(1, 2)),)).slices((4,), 0), "sum"),
        (lambda: lm.Layout(MESH, (lm.Cut("tp", cyclic=1),)).slices((4,), 0), "pieces|runs"),
        (lambda: lm.Layout(MESH, flat="tp").boxes((4,)), "pieces|runs"),
    ],
)
def test_bad_values_are_refused_with_their_cause(make, message):
    with pytest.raises(lm.LayoutError, match=message):
        make()


@pytest.mark.parametrize(
    "make",
    [
        lambda: lm.Layout({"tp": 2}, ("tp",)),
        lambda: lm.Layout(None),
        lambda: lm.Layout(MESH, "tp"),
        lambda: lm.Layout(MESH, (0,)),
        lambda: lm.Layout(MESH, ((("tp", "dp"),),)),
        lambda: lm.Layout(MESH, flat=lm.Interleave((2,), 2)),
        lambda: lm.Layout.from_boxes((2,), [[(0, 2)]]),
        lambda: lm.Layout.from_boxes((2,), {0: [(0.0, 2.0)]}),
        lambda: lm.Layout(MESH).slices(4, 0),
        lambda: lm.Layout(MESH).slices((4.0,), 0),
        lambda: lm.Layout(MESH).slices((4,), None),
        lambda: lm.Layout(MESH).merge([np.zeros(2)] * 4, (2,)),
    ],
)
def test_wrong_types_are_refused(make):
    with pytest.raises(TypeError):
        make()


@pytest.mark.parametrize("operation", ["merge", "apply"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({3: None}, "rank 3"),
        ({7: np.zeros(2)}, "rank 7"),
        ({3: np.zeros(3)}, r"shards\[3\].*\(3,\)"),
        ({3: np.zeros((1, 2))}, r"shards\[3\].*\(1, 2\)"),
        ({3: np.zeros(2, np.float32)}, "float32"),
    ],
)
def test_a_missing_or_wrong_shard_is_refused_even_if_it_is_only_a_copy(operation, changes, message):
    layout = lm.Layout(MESH, ("tp",))
    shards = {rank: np.zeros(2) for rank in range(4)} | changes
    shards = {rank: shard for rank, shard in shards.items() if shard is not None}
    with pytest.raises(lm.LayoutError, match=message):
        layout.merge(shards, (4,)) if operation == "merge" else lm.plan((4,), layout, layout).apply(shards)


@pytest.mark.parametrize(
    "first", [{"uneven": "ceil"}, {"uneven": "balanced"}, {"uneven": "ceil", "parts": 2}, {"cyclic": 2}]
)
def test_a_second_cut_is_checked_against_every_piece_even_the_empty_ones(first):
    mesh = Spec("Mesh", {"a": 4, "b": 1})
    for n, length in itertools.product(range(10), range(4)):
        check_layout((n,), Spec("Layout", mesh, ((Spec("Cut", "a", **first), Spec("Cut", "b", sizes=(length,))),)))
