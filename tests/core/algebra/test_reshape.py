import random
import re

import numpy as np
import pytest
from hypothesis import given

import layoutmath as lm
from layoutmath import Cut, Layout, Mesh
from layoutmath.reference import algebra
from tests.core.algebra.cases import random_new_shape, random_plain_layout
from tests.core.oracle import check_value, outcome, plain, twin
from tests.strategies import Spec, chance, generated, random_placed, random_shape, random_terms

TP = Mesh({"tp": 4})


def random_reshape(rng):
    shape, layout = random_placed(rng, world=8, extras=chance(rng, 2))
    return shape, layout, random_new_shape(rng, shape)


def check_same_values(before, shape, after, new_shape, change):
    """Partial values, ghost cells and padding mean in `after` what they meant in `before`."""
    shards = random_terms(twin(before), shape)
    changed = {rank: change(shard, rank) for rank, shard in shards.items()}
    assert plain(after.merge(changed, new_shape)) == plain(change(before.merge(shards, shape), None))
    check_value(after, after)


def check_reshape(shape, spec, new_shape):
    """Returns whether the layout could be reshaped as it is."""
    layout = spec.build()
    try:
        reshaped = layout.reshape(shape, new_shape)
    except lm.LayoutError as error:
        named = eval(re.search("such as to (.*)", str(error))[1], vars(lm).copy())
        lm.plan(shape, layout, named)
        check_law(named, shape, named.reshape(shape, new_shape), new_shape)
        return False
    check_law(layout, shape, reshaped, new_shape)
    return True


def check_law(layout, shape, reshaped, new_shape):
    before, after = twin(layout), twin(reshaped)
    assert reshaped.mesh == layout.mesh
    for rank in layout.mesh.ranks:
        assert after.elements(new_shape, rank) == before.elements(shape, rank), reshaped

    def change(array, rank):
        return array.reshape(new_shape if rank is None else reshaped.local_shape(new_shape, rank))

    check_same_values(layout, shape, reshaped, new_shape, change)


@given(generated(random_reshape))
def test_a_shard_reshaped_is_the_shard_of_the_reshaped_tensor(case):
    check_reshape(*case)


def test_many_reshapes_obey_the_law():
    succeeded = [check_reshape(*random_reshape(random.Random(seed))) for seed in range(500)]
    assert 350 < sum(succeeded) < 480


def random_reshape_on_one_axis(rng):
    shape, mesh = random_shape(rng, most=100), Spec("Mesh", {"a": rng.choice((2, 3))})
    return shape, random_plain_layout(rng, mesh, shape), random_new_shape(rng, shape)


@given(generated(random_reshape_on_one_axis))
def test_one_even_cut_is_refused_only_where_a_shard_is_no_block(case):
    shape, layout, new_shape = case
    is_possible = outcome(algebra.reshape, twin(layout.build()), shape, new_shape) is not lm.LayoutError
    assert check_reshape(*case) == is_possible


@pytest.mark.parametrize(
    ("dims", "shape", "new_shape", "new_dims"),
    [
        ((None, "tp"), (3, 8, 5), (24, 5), (Cut("tp", parts=3),)),
        ((None, Cut("tp", uneven="ceil")), (3, 10, 5), (30, 5), (Cut("tp", uneven="ceil", parts=3),)),
        ((Cut("tp", uneven="ceil"),), (10, 6), (60,), (Cut("tp", uneven="ceil", unit=6),)),
        ((None, Cut("tp", zigzag=True)), (2, 8), (16,), (Cut("tp", parts=2, zigzag=True),)),
        ((None, Cut("tp", parts=3)), (5, 48), (5, 3, 8, 2), (None, None, "tp")),
        ((Cut("tp", parts=(32, 8, 8)),), (48,), (24, 2), (Cut("tp", parts=(16, 4, 4)),)),
        ((Cut("tp", unit=8, uneven="repeat"),), (16,), (2, 8), (Cut("tp", uneven="repeat"),)),
        ((Cut("tp", cyclic=1),), (12,), (3, 4), (None, Cut("tp", cyclic=1))),
        ((Cut("tp", halo=1),), (8, 3), (24,), (Cut("tp", halo=3),)),
    ],
)
def test_what_models_do_goes_there_and_back(dims, shape, new_shape, new_dims):
    layout = Layout(TP, dims)
    reshaped = layout.reshape(shape, new_shape)
    assert reshaped == Layout(TP, new_dims)
    check_law(layout, shape, reshaped.reshape(new_shape, shape), shape)


def test_the_refusal_names_a_layout_that_keeps_the_other_cuts():
    mesh = Mesh({"dp": 2, "tp": 4})
    with pytest.raises(lm.LayoutError, match=re.escape(f"such as to {Layout(mesh, ('dp',))}")):
        Layout(mesh, ("dp", "tp")).reshape((4, 12), (4, 3, 4))


def test_a_million_ranks_and_a_trillion_elements():
    layout = Layout(Mesh({"dp": 1024, "cp": 1024}), ("dp", "cp"))
    merged = layout.reshape((2**14, 2**20, 64), (-1, 64))
    assert merged == Layout(layout.mesh, (("dp", Cut("cp", parts=16)),))
    assert merged.reshape((2**34, 64), (2**14, 2**20, 64)) == layout


@pytest.mark.parametrize(
    ("shape", "new_shape", "message"),
    [
        ((8, 3), (25,), "24 elements"),
        ((8, 3), (-1, 5), "24 elements"),
        ((8, 3), (-1, -1), "only one"),
        ((8, 0), (-1, 0), "0 elements"),
        ((8, 3), (-2, 12), "at least -1"),
        ((6, 4), (24,), "does not divide"),
        ((2**40, 2**40), (-1,), "overflow"),
    ],
)
def test_bad_shapes_are_refused(shape, new_shape, message):
    with pytest.raises(lm.LayoutError, match=message):
        Layout(TP, ("tp",)).reshape(shape, new_shape)


def random_transposition(rng):
    shape, layout = random_placed(rng, world=8, extras=chance(rng, 2))
    return shape, layout, [dim - len(shape) * chance(rng, 4) for dim in rng.sample(range(len(shape)), len(shape))]


@given(generated(random_transposition))
def test_a_shard_transposed_is_the_shard_of_the_transposed_tensor(case):
    shape, spec, axes = case
    layout, new_shape = spec.build(), np.empty(shape).transpose(axes).shape
    if layout.flat is not None:
        keeps_order = [axis % len(shape) for axis in axes] == list(range(len(shape)))
        assert outcome(layout.transpose, axes) == (layout if keeps_order else lm.LayoutError)
        return
    transposed = layout.transpose(axes)
    found = {rank: twin(transposed).elements(new_shape, rank) for rank in layout.mesh.ranks}
    assert found == algebra.transpose(twin(layout), shape, axes)
    check_same_values(layout, shape, transposed, new_shape, lambda array, _: array.transpose(axes))


@pytest.mark.parametrize("axes", [(0,), (0, 0), (0, 2), (-3, 1)])
def test_bad_axes_are_refused(axes):
    for layout in (Layout(TP, (None, "tp")), Layout.from_boxes((2, 2), {0: [(0, 2), (0, 2)]})):
        with pytest.raises(lm.LayoutError, match="axes is"):
            layout.transpose(axes)
