"""Translation and the small helpers, against MindSpore's own objects and functions."""

from math import prod

import mindspore
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mindspore.parallel import _parallel_serialization, _tensor
from mindspore.train import _utils

import layoutmath as lm
from layoutmath.interop import mindspore as ms
from tests.interop.mindspore.cases import random_item_pair, write_strategy
from tests.strategies import generated, marked

ITEMS = generated(random_item_pair).map(lambda case: case[:2])


def shards_by_mindspore(shape, dev_matrix, tensor_map, ranks):
    """MindSpore slices only by flat maps, so it first expands a nested one."""
    local = [n // ways for n, ways in zip(shape, _tensor._get_tensor_strategy(dev_matrix, tensor_map), strict=True)]
    dev_matrix, tensor_map, expanded = _tensor._expand_layout(dev_matrix, tensor_map, shape)
    tensor = marked(expanded)
    return {
        rank: tensor[_tensor._load_tensor_shape(dev_matrix, tensor_map, expanded, position)].reshape(local)
        for position, rank in enumerate(ranks)
    }


@given(ITEMS.filter(lambda case: case[0]), st.randoms(use_true_random=False))
def test_layouts_go_there_and_back(case, rng):
    shape, item = case
    ours = ms.to_layout(item)
    ranks = rng.sample(range(20), ours.mesh.size)
    ours = lm.Layout(lm.Mesh(ours.mesh.axes, ranks=ranks), ours.dims)
    theirs = ms.from_layout(ours, shape=shape)
    assert isinstance(theirs, mindspore.parallel.Layout)
    fields, back = theirs.to_dict(), ms.to_layout(theirs)
    expected = shards_by_mindspore(shape, fields["device_matrix"], fields["tensor_map"], fields["rank_list"])
    for rank in ranks:
        np.testing.assert_array_equal(ours.shard(marked(shape), rank), expected[rank], strict=True)
        np.testing.assert_array_equal(back.shard(marked(shape), rank), expected[rank], strict=True)


def test_a_layout_written_by_hand():
    grid = mindspore.parallel.Layout((2, 2, 2), ("dp", "sp", "mp"))
    with pytest.raises(lm.LayoutError, match="no tensor map yet"):
        ms.to_layout(grid)
    theirs = grid(("dp", "mp"), "None")
    assert ms.to_layout(theirs) == lm.Layout(lm.Mesh({"dp": 2, "sp": 2, "mp": 2}), (("dp", "mp"),))
    assert ms.from_layout(ms.to_layout(theirs), shape=(4, 4)).to_dict() == theirs.to_dict()


def test_partial_optimizer_sharding_splits_an_axis():
    fields = ms.from_layout(ms.to_layout([[4, 2], [0, -1], [], 0, 2, 2]), shape=(16, 4)).to_dict()
    assert (fields["device_matrix"], fields["tensor_map"]) == ((2, 2, 2), ((0, 1), -1))
    assert fields["alias_name"] == ("axis1_copies", "axis1", "axis0")


@given(case=ITEMS)
def test_items_as_mindspore_reads_them_from_a_file(tmp_path_factory, case):
    _, item = case
    path = write_strategy(tmp_path_factory.mktemp("strategy") / "strategy.ckpt", {"w": item})
    messages = mindspore.parallel.build_searched_strategy(path)
    assert ms.to_layout(messages["w"]) == ms.to_layout(item)
    assert ms.to_layout(_parallel_serialization._convert_to_list(messages)["w"]) == ms.to_layout(item)
    if item[1] and not isinstance(item[1][0], list):
        groups = ms.parameter_redundancy(messages, stage=1)
        assert groups == _utils.get_parameter_redundancy(path, prod(item[0]))
        groups["v"] = groups["u"] = groups["w"]
        for keep in (1, 2):
            assert ms.remove_redundancy(groups, keep=keep) == _utils.remove_param_redundancy(groups, keep)


@given(ITEMS, st.integers(0, 30))
def test_layout_tuples_and_helpers(case, rank):
    shape, (dev_matrix, tensor_map, *_) = case
    expanded = ms.expand_layout(dev_matrix, tensor_map, shape)
    assert tuple(map(list, expanded)) == _tensor._expand_layout(dev_matrix, tensor_map, shape)
    _, tensor_map, shape = expanded
    tensor = mindspore.Tensor(marked(shape))
    layout = (dev_matrix, list(tensor_map), [], 0, True, "", [])
    local = ms.parameter_shape(layout, shape, rank)
    assert local == tuple(_tensor._load_tensor_shape_by_layout(tensor, layout, rank))

    layout = (dev_matrix, list(tensor_map), list(local), 0, True, "", list(shape))
    stage, within = divmod(rank, prod(dev_matrix))
    ours = ms.to_layout(layout, stage=stage).shard(marked(shape), rank)
    np.testing.assert_array_equal(ours, _tensor._load_tensor_by_layout(tensor, layout, rank).asnumpy(), strict=True)
    for axis in range(len(dev_matrix)):
        theirs = _parallel_serialization._get_param_list_when_first_dim_sharded(dev_matrix, axis, within)
        assert list(ms.first_dim_ranks(dev_matrix, axis, within)) == theirs


@pytest.mark.parametrize(("dev_matrix", "field"), [([2], 3), ([2, 3], 2), ([4, 1], 1)])
def test_fields(dev_matrix, field):
    data = marked((24, 3))
    theirs = _tensor._reshape_param_data_with_weight(mindspore.Tensor(data), dev_matrix, field).asnumpy()
    np.testing.assert_array_equal(ms.merge_fields(data, dev_matrix, field), theirs, strict=True)


def test_the_size_of_a_group_is_asked_of_mindspore_only_while_it_runs(monkeypatch):
    layout = ([4], [-1], [], 0, True, "group", [])
    with pytest.raises(lm.LayoutError, match="not running; pass opt_group_size="):
        ms.parameter_shape(layout, (8,), 0)
    monkeypatch.setattr(mindspore.communication.GlobalComm, "INITED", True)
    monkeypatch.setattr(mindspore.communication, "get_group_size", {"group": 4}.get)
    assert ms.parameter_shape(layout, (8,), 0) == (2,)


@pytest.mark.parametrize(
    ("axes", "cut", "names"),
    [
        ({"dp": 2, "tp": 2}, lm.Cut(("dp", "tp"), ways=2), ("dp", "tp")),
        ({"tp_copies": 2, "tp": 4}, lm.Cut("tp", ways=2), ("tp_copies", "tp_copies_", "tp")),
    ],
)
def test_ways_become_the_fastest_axis(axes, cut, names):
    made = ms.from_layout(lm.Layout(lm.Mesh(axes), (cut,))).to_dict()
    assert (made["alias_name"], made["device_matrix"], made["tensor_map"]) == (names, (2,) * len(names), (0,))
