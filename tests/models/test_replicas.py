from collections import Counter
from math import prod

import numpy as np
import pytest
from hypothesis import given, settings

import layoutmath as lm
from layoutmath.models import choose_keepers, copy_groups
from tests.models.cases import random_model
from tests.strategies import expected_shard, generated, marked, random_placed


@given(generated(random_placed))
def test_groups_divide_the_mesh_into_ranks_with_equal_shards(case):
    layout = case.layout.build()
    groups = copy_groups(case.shape, layout)
    assert sorted(rank for group in groups for rank in group) == sorted(layout.mesh.ranks)
    for group in groups:
        shards = [expected_shard(case.layout, marked(case.shape), rank) for rank in group]
        assert all(np.array_equal(shard, shards[0]) for shard in shards)


@settings(max_examples=settings.default.max_examples // 2)
@given(generated(random_model, world=8))
def test_each_group_has_one_keeper_whatever_the_order_of_names(model):
    keepers = choose_keepers(model.shapes, model.dtypes, model.src)
    assert keepers == choose_keepers(dict(reversed(model.shapes.items())), model.dtypes, model.src)
    for name, layout in model.src.items():
        groups = copy_groups(model.shapes[name], layout)
        assert [len(set(group) & set(keepers[name])) for group in groups] == [1] * len(keepers[name])


def kept_bytes(shapes, itemsize, layouts):
    load = Counter()
    for name, ranks in choose_keepers(shapes, f"u{itemsize}", layouts).items():
        for rank in ranks:
            load[rank] += prod(layouts[name].local_shape(shapes[name], rank)) * itemsize
    return load


def test_three_copies_read_eight_mebibytes_each():
    shapes = {f"t{i}": (size << 20,) for i, size in enumerate((2, 4, 2, 8, 2, 4, 2))}
    assert kept_bytes(shapes, 1, dict.fromkeys(shapes, lm.Layout(lm.Mesh({"dp": 3})))) == dict.fromkeys(
        range(3), 8 << 20
    )


def test_a_rank_with_much_of_its_own_keeps_less_of_what_is_shared():
    shapes = {"own": (4,), "a": (5,), "b": (1,)}
    layouts = dict.fromkeys(shapes, lm.Layout(lm.Mesh({"dp": 2}))) | {"own": lm.Layout(lm.Mesh({}))}
    assert kept_bytes(shapes, 4, layouts) == {0: 20, 1: 20}


def test_mixed_layouts_end_within_one_shard_of_each_other():
    mesh = lm.Mesh({"dp": 4, "tp": 2})
    shapes = {f"t{i}": (8, 1 + i * 7 % 23) for i in range(200)}
    layouts = {name: lm.Layout(mesh, [(), ("tp",), ("dp",)][i % 3]) for i, name in enumerate(shapes)}
    load = kept_bytes(shapes, 1, layouts)
    assert sum(load.values()) == sum(map(prod, shapes.values()))
    assert max(load.values()) - min(load.values()) <= 8 * 23


def test_no_tensors_and_refusals():
    rows = lm.Layout(lm.Mesh({"tp": 2}), ("tp",))
    assert choose_keepers({}, "float32", rows) == {}
    with pytest.raises(lm.LayoutError, match=r"tensor 'odd'.*does not divide"):
        choose_keepers({"even": (4,), "odd": (3,)}, "float32", rows)
    with pytest.raises(TypeError, match="layout must be a Layout"):
        copy_groups((4,), rows.mesh)
