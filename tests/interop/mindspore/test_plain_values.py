"""Everything that takes plain values. The expected ones are MindSpore 2.10's, except where it is known to be wrong."""

import sys

import numpy as np
import pytest
from hypothesis import given

import layoutmath as lm
from layoutmath.interop import mindspore as ms
from tests.strategies import generated, marked, random_tensor_map


def rows(layout, n):
    return {rank: layout.runs((n, 2), rank)[0] for rank in layout.mesh.ranks}


def test_only_from_layout_needs_mindspore(monkeypatch):
    monkeypatch.setitem(sys.modules, "mindspore.parallel", None)
    layout = ms.to_layout(([2], [0]))
    with pytest.raises(ImportError, match="pip install mindspore"):
        ms.from_layout(layout)


@pytest.mark.parametrize(
    "x",
    [
        [[4, 2], [0, -1], [], 0, 2, 2],
        [[4, 2], [[0], [-1]], [], 0, 2, 2, [0]],
        (np.array([4, 2]), np.array([0, -1]), None, 0, np.int32(2), np.int64(2)),
        {"dev_matrix": [4, 2], "tensor_map": [0, -1], "opt_weight_shard_step": 2, "opt_weight_shard_size": 2},
        ([4, 2], [0, -1], [4, 2], 0, True, "2-123", [16, 2], [4, 2], False),
    ],
)
def test_every_form_of_a_partial_optimizer_shard(x):
    first = {0: 0, 4: 0, 2: 4, 6: 4, 1: 8, 5: 8, 3: 12, 7: 12}
    assert rows(ms.to_layout(x), 16) == {rank: [(row, row + 4)] for rank, row in first.items()}


def test_a_step_of_zero_turns_optimizer_shards_off():
    assert ms.to_layout([[4, 2], [0, -1], [], 0, 0, 4]) == ms.to_layout(([4, 2], [0, -1]))


def test_fields_and_hand_made_splits():
    assert rows(ms.to_layout([[2], [0, -1], [], 2, 0, 0]), 8) == {0: [(0, 2), (4, 6)], 1: [(2, 4), (6, 8)]}
    assert rows(ms.to_layout([[2], [0, -1], [1, 3], 0, 0, 0]), 4) == {0: [(0, 1)], 1: [(1, 4)]}


def test_stages():
    shared = [[2], [0, -1], [], 0, 0, 0, [2, 0]]
    assert rows(ms.to_layout(shared), 2) == {0: [(0, 1)], 1: [(1, 2)], 4: [(0, 1)], 5: [(1, 2)]}
    assert rows(ms.to_layout(shared, stage=1), 2) == {2: [(0, 1)], 3: [(1, 2)]}


NAMED = {"device_matrix": (2, 2), "tensor_map": ((0, 1), -1), "alias_name": ("dp", "mp"), "rank_list": [7, 6, 5, 4]}


def test_a_named_layout_keeps_its_names_and_ranks():
    assert ms.to_layout(NAMED) == lm.Layout(lm.Mesh({"dp": 2, "mp": 2}, ranks=[7, 6, 5, 4]), (("mp", "dp"),))


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (([2], [0, 0]), {}, "twice|more than once"),
        ([[2], [0], 0, 0], {}, "has 4 entries"),
        ({"dev_matrix": [2]}, {}, "needs 'dev_matrix' and 'tensor_map'"),
        ([[4], [-1], [], 0, 1, 3], {}, "divide"),
        (([2], [0], [], 0, False, "", []), {}, "uniform_split is off"),
        (([2], [-1], [], 0, True, "g", []), {}, "group 'g' is unknown .* pass opt_group_size="),
        (([4], [-1], [2], 0, True, "g", [8]), {"opt_group_size": 2}, "divided by 2"),
        (NAMED, {"stage": 1}, "use its rank_list"),
        ({**NAMED, "alias_name": ("dp", "interleaved_parallel")}, {}, "within a device"),
        ({**NAMED, "alias_name": ("dp", "dp")}, {}, "a name of its own"),
        ({"device_matrix": (2,)}, {}, r"lacks \['alias_name', 'tensor_map'\]"),
    ],
)
def test_to_layout_refuses(x, options, message):
    with pytest.raises(lm.LayoutError, match=message):
        ms.to_layout(x, **options)


@pytest.mark.parametrize("x", [None, "dp", lm.Layout(lm.Mesh({})), ([2.0], [0]), [[2], [0], [], 0.5, 0, 0]])
def test_to_layout_refuses_other_types(x):
    with pytest.raises(TypeError):
        ms.to_layout(x)


@pytest.mark.parametrize(
    ("layout", "shape", "message"),
    [
        (lm.Layout(lm.Mesh({"tp": 4}), ("tp",), uneven="ceil"), (10,), "cuts only evenly"),
        (lm.Layout(lm.Mesh({"tp": 2}), (lm.Cut("tp", parts=2),)), (8,), "cannot say"),
        (lm.Layout(lm.Mesh({"tp": 2}), flat="tp"), None, "no flat cut"),
        (lm.Layout.from_boxes((2,), {0: [(0, 2)]}), None, "no table of boxes"),
        (lm.Layout(lm.Mesh({"None": 2}), ("None",)), None, "rename the axis"),
        (lm.Layout.from_tensor_map([2, 2, 3], [-1, 1], opt_shard_size=2), None, "do not line up"),
    ],
)
def test_from_layout_refuses(layout, shape, message):
    with pytest.raises(lm.LayoutError, match=message):
        ms.from_layout(layout, shape=shape)


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (([4, 2], [0, -1], [5, 5], 0, False, "g", []), (5, 5)),
        (([4, 2], [], [], 0, True, "g", []), (16, 6)),
        (([4, 2], [1, 0], [], 0, True, "", []), (4, 3)),
        (([4, 2], [1, 0], [], 0, True, "", [8, 12]), (2, 6)),
        (([4, 2], [0, -1], [], 0, True, "g", []), (2, 6)),
    ],
)
@pytest.mark.parametrize("rank", [3, 19])
def test_parameter_shape(layout, expected, rank):
    assert ms.parameter_shape(layout, (16, 6), rank, opt_group_size=4) == expected


@pytest.mark.parametrize(("shape", "message"), [((6, 6), "does not divide"), ((16,), "has 1 dims")])
def test_parameter_shape_never_rounds(shape, message):
    with pytest.raises(lm.LayoutError, match=message):
        ms.parameter_shape(([4, 2], [0, -1], [], 0, True, "g", []), shape, 0, opt_group_size=4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ms.parameter_shape(NAMED, (4,), 0), TypeError, "must be a parameter's layout tuple, not dict"),
        (lambda: ms.parameter_shape(([2], [0]), (4,), 0), lm.LayoutError, "has 2 entries, but must begin with"),
        (lambda: ms.parameter_shape(([2], [0], [], 0, True, 2, []), (4,), 0), TypeError, "a group's name"),
        (lambda: ms.parameter_redundancy([([2], [0])]), TypeError, "a dict of layouts by name, not list"),
        (lambda: ms.parameter_redundancy({"w": ms.to_layout(NAMED)}), TypeError, "'w'.*use models.copy_groups"),
        (lambda: ms.remove_redundancy([[0, 1]]), TypeError, "groups must be a dict"),
        (lambda: ms.from_layout(NAMED), TypeError, "layout must be a Layout, not dict"),
    ],
)
def test_one_form_in_place_of_another(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_expand_layout():
    expanded = ms.expand_layout([2, 2, 6], [[-1], [1, 2, 0], [-1]], [16, 72, 5])
    assert expanded == ((2, 2, 6), (-1, 1, 2, 0, -1), (16, 2, 2, 18, 5))


@pytest.mark.parametrize(
    ("axis", "rank", "expected"),
    [(2, 15, range(9, 18)), (1, 15, range(45)), (-1, 0, range(45)), (0, 50, range(45, 90))],
)
def test_first_dim_ranks(axis, rank, expected):
    assert ms.first_dim_ranks([5, 3, 3], axis, rank) == expected


def test_merge_fields():
    merged = ms.merge_fields(np.arange(16)[:, None], [4], 2)
    assert merged.ravel().tolist() == [0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15]
    with pytest.raises(lm.LayoutError, match="4 ranks of 3 fields"):
        ms.merge_fields(np.arange(16)[:, None], [4], 3)


def test_redundancy_in_mindspores_order():
    layouts = {"b": ([2, 2], [0, 1]), "a": [[2, 2], [1], [], 0, 1, -1], "step": ([2, 2], [])}
    groups = ms.parameter_redundancy(layouts, stage=1)
    assert list(groups.items()) == [
        ("a", ((4,), (5,), (6,), (7,))),  # MindSpore finds no groups at all
        ("b", ((4,), (6,), (5,), (7,))),
        ("step", ((4, 5, 6, 7),)),
    ]
    assert len(ms.parameter_redundancy({"w": ([512], [0])})["w"]) == 512  # MindSpore's coordinates wrap at 256


@given(generated(random_tensor_map, 2))
def test_groups_are_the_ranks_with_equal_shards(case):
    dev_matrix, tensor_map = case
    layout = lm.Layout.from_tensor_map(dev_matrix, tensor_map)
    tensor, holders = marked(lm.tensor_strategy(dev_matrix, tensor_map)), {}
    for rank in layout.mesh.ranks:
        holders.setdefault(layout.shard(tensor, rank).item(), []).append(rank)
    assert sorted(ms.parameter_redundancy({"w": case})["w"]) == sorted(map(tuple, holders.values()))


def test_redundancy_of_a_layout_tuple():
    groups = ms.parameter_redundancy({"w": ([4], [-1], [], 0, True, "g", [])}, opt_group_size=2)
    assert groups == {"w": ((0, 2), (1, 3))}


def test_remove_redundancy():
    halves = [[0, 1, 2, 3], [4, 5, 6, 7]]
    saves = ms.remove_redundancy({"p0": [[0, 4], [1, 5], [2, 6], [3, 7]], "p1": halves, "p2": halves})
    assert saves == {0: {"p0", "p1"}, 1: {"p0", "p2"}, 2: {"p0"}, 3: {"p0"}, 4: {"p1"}, 5: {"p2"}}
    assert ms.remove_redundancy({"a": [[0, 1, 2]], "b": [[0, 1, 2]]}, keep=2) == {0: {"a"}, 1: {"a", "b"}, 2: {"b"}}
    with pytest.raises(lm.LayoutError, match="no rank would save it"):
        ms.remove_redundancy({"w": ()})
