import itertools
from math import prod

import numpy as np
import pytest
from hypothesis import given

import layoutmath as lm
from layoutmath import reference
from tests.core.oracle import check_same
from tests.strategies import chance, generated, random_tensor_map

both = pytest.mark.parametrize("module", [lm, reference], ids=["core", "reference"])


def random_call(rng):
    """Arguments for the kernels. One in four has a fault."""
    dev_matrix, tensor_map = random_tensor_map(rng, rng.randrange(5), world=200)
    strategy = list(reference.tensor_strategy(dev_matrix, tensor_map))
    shape = [ways * rng.choice((1, 2, 3, 0, 2**50)) for ways in strategy]
    rank = [rng.randrange(prod(dev_matrix))]
    if chance(rng, 4) and (values := rng.choice((dev_matrix, tensor_map, strategy, shape, rank))):
        values[rng.randrange(len(values))] = rng.choice((-2, -1, 0, 1, 5, 7, 200, 2**62, 2**63, 1.0, None, "1", True))
    return dev_matrix, tensor_map, strategy, shape, rank[0]


def check_kernels(dev_matrix, tensor_map, strategy, shape, rank):
    check_same(lm, reference, "tensor_strategy", dev_matrix, tensor_map)
    check_same(lm, reference, "slice_index", dev_matrix, tensor_map, rank)
    check_same(lm, reference, "rank_slices", dev_matrix, tensor_map, shape, rank)
    check_same(lm, reference, "rank_shape", dev_matrix, tensor_map, shape, rank)
    check_same(lm, reference, "chunk_boxes", shape, strategy)


@given(generated(random_call))
def test_kernels_match_the_reference(arguments):
    check_kernels(*arguments)


def test_every_small_flat_map_matches_the_reference():
    for dev_matrix in itertools.product((1, 2, 3), repeat=2):
        for tensor_map in itertools.product(range(-2, 3), repeat=2):
            for rank in range(-1, prod(dev_matrix) + 1):
                check_kernels(dev_matrix, tensor_map, dev_matrix, (6, 4), rank)


@given(generated(random_tensor_map, 3, world=48))
def test_slice_index_picks_the_ranks_box_from_the_table(layout):
    strategy = lm.tensor_strategy(*layout)
    shape = [3 * ways for ways in strategy]
    table = lm.chunk_boxes(shape, strategy)
    for rank in range(prod(layout[0])):
        box = table[lm.slice_index(*layout, rank)]
        assert lm.rank_slices(*layout, shape, rank) == tuple(slice(*span) for span in box)


@both
def test_worked_answers(module):
    assert module.tensor_strategy([2, 4], [1, -1]) == (2, 1)
    assert module.tensor_strategy([2, 3, 4], [[0, -1, 2], [], 1]) == (8, 1, 3)
    assert module.slice_index([2, 4], [0, 1], 6) == 5
    assert [module.slice_index([2, 3], [[0, 1]], rank) for rank in range(6)] == [0, 2, 4, 1, 3, 5]
    assert module.rank_slices([2, 4], [1, 0], [4, 8], 2) == (slice(0, 2), slice(4, 6))
    assert module.rank_shape([2, 4], [1, 0], [4, 8], 2) == (2, 2)
    assert module.chunk_boxes([4, 2], [2, 2])[:, :, 0].tolist() == [[0, 0], [0, 1], [2, 0], [2, 1]]


@both
def test_scalars_and_empty_dims(module):
    assert module.tensor_strategy([4], []) == module.rank_slices([4], [], [], 3) == ()
    assert module.slice_index([], [], 0) == 0
    assert module.chunk_boxes([], []).shape == (1, 0, 2)
    assert module.rank_slices([2, 2], [1, 0], [0, 4], 3) == (slice(0, 0), slice(2, 4))


@both
def test_arithmetic_is_exact_at_the_limits(module):
    assert module.rank_slices([2**20], [0], [2**62], 2**20 - 1) == (slice(2**62 - 2**42, 2**62),)
    assert module.slice_index([2**31, 2**31], [0, 1], 2**62 - 2) == 2**62 - 2**31 - 1
    assert module.rank_slices([3], [0], [3 * (2**60 + 1)], 2) == (slice(2**61 + 2, 3 * 2**60 + 3),)
    assert module.slice_index([1, 1] + [2] * 62, list(range(64)), 1) == 2**61


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_numpy_arguments_give_python_integers(dtype):
    dev_matrix, shape = np.array([2, 4], dtype), np.array([120, 6], dtype)
    assert lm.rank_slices(dev_matrix, np.array([0, 1], dtype), shape, dtype(6)) == (slice(60, 90), slice(3, 6))
    assert lm.tensor_strategy(dev_matrix, np.array([[1, 0], [-1, -1]], dtype)) == (8, 1)
    assert type(lm.slice_index(dev_matrix, [dtype(0), np.array(1, dtype)], dtype(6))) is int


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("tensor_strategy", ([2], [0, 0]), "axis 0 twice"),
        ("tensor_strategy", ([2, 2], [[1, 0], 1]), "axis 1 twice"),
        ("tensor_strategy", ([2, 3], [2]), "names axis 2"),
        ("tensor_strategy", ([2, 3], [[2]]), "names axis 2"),
        ("tensor_strategy", ([2, 3], [-2]), "tensor_map is -2"),
        ("tensor_strategy", ([2, 0], [0]), r"dev_matrix\[1\] is 0"),
        ("tensor_strategy", ([-2], [0]), r"dev_matrix\[0\] is -2"),
        ("tensor_strategy", ([2**32, 2**32], [0]), "overflows"),
        ("tensor_strategy", ([1] * 65, [0]), "more than 64"),
        ("tensor_strategy", ([2], range(10**12)), "more than 64"),
        ("tensor_strategy", ([2], [[-1] * 64] * 3), "more than 128"),
        ("slice_index", ([2, 4], [0], 8), "rank 8 is outside"),
        ("slice_index", ([2, 4], [0], -1), "rank is -1"),
        ("rank_shape", ([2, 4], [0], [8], 8), "rank 8 is outside"),
        ("rank_slices", ([4], [0], [10], 1), "use a Layout"),
        ("rank_slices", ([4], [0], [8, 8], 1), "has 2 dims"),
        ("rank_slices", ([4], [0], [-4], 1), r"shape\[0\] is -4"),
        ("rank_slices", ([4], [0], [2**64], 1), "at most 2"),
        ("chunk_boxes", ([50257], [8]), "use a Layout"),
        ("chunk_boxes", ([8], [0]), r"strategy\[0\] is 0"),
        ("chunk_boxes", ([2**40], [2**40]), "use rank_slices"),
    ],
)
def test_bad_values_are_refused_with_their_cause(name, arguments, message):
    with pytest.raises(lm.LayoutError, match=message):
        getattr(lm, name)(*arguments)
    with pytest.raises(lm.LayoutError):
        getattr(reference, name)(*arguments)


@both
@pytest.mark.parametrize(
    "arguments", [(4, [0]), ({4}, [0]), ([4.0], [0]), ([True], [0]), ([4], "0"), ([4], [None]), ([4], [[[0]]])]
)
def test_wrong_types_are_refused(module, arguments):
    with pytest.raises(TypeError):
        module.tensor_strategy(*arguments)


@pytest.mark.parametrize("changed", ["dev_matrix", "tensor_map"])
def test_a_list_that_changes_while_it_is_read_is_read_as_it_was(changed):
    class Clearing:
        def __index__(self):
            arguments[changed].clear()
            return 1

    arguments = {"dev_matrix": [1, 4, 3], "tensor_map": [1, 0]}
    arguments[changed][0] = Clearing()
    assert lm.tensor_strategy(**arguments) == (4, 3)
