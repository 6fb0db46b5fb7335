import itertools
from collections import Counter
from math import prod

import numpy as np
import pytest
from hypothesis import given

import layoutmath as lm
from layoutmath import reference
from tests.core.oracle import check_same
from tests.strategies import chance, divisors, generated, marked, random_tensor_map


def shards_by_definition(dev_matrix, tensor_map, size, array):
    """The p-th holder of a block, in rank order, keeps piece `p mod size` of its rows."""
    holders, shards = Counter(), []
    for rank in range(prod(dev_matrix)):
        block = array[lm.rank_slices(dev_matrix, tensor_map, array.shape, rank)]
        index = lm.slice_index(dev_matrix, tensor_map, rank)
        shards.append(np.split(block, size)[holders[index] % size].ravel().tolist())
        holders[index] += 1
    return shards


def check_rewrite(dev_matrix, tensor_map, step, size, shape):
    """The twins agree, and the rewrite leaves every element on its rank. Returns whether there was a rewrite."""
    check_same(lm, reference, "opt_shard_size", dev_matrix, tensor_map, size)
    result = check_same(lm, reference, "opt_shard_layout", dev_matrix, tensor_map, step, size, shape)
    if result is lm.LayoutError:
        return False
    pieces = lm.opt_shard_size(dev_matrix, tensor_map, size) if step and size else 1
    after = shards_by_definition(*result[:2], 1, marked(result[2]))
    assert after == shards_by_definition(dev_matrix, tensor_map, pieces, marked(shape))
    return True


def random_rewrite(rng):
    dev_matrix, tensor_map = random_tensor_map(rng, rng.randint(1, 3), world=48)
    copies = reference.opt_shard_size(dev_matrix, tensor_map, -1)
    shape = list(reference.tensor_strategy(dev_matrix, tensor_map))
    shape[0] *= 3 if chance(rng, 8) else 2 * copies
    step = rng.choice([0, *(prod(dev_matrix[axis + 1 :]) for axis in range(len(dev_matrix)))][::-1])
    return dev_matrix, tensor_map, step, rng.choice((-1, *divisors(copies), 0, 5)), shape


@given(generated(random_rewrite))
def test_rewrite_keeps_each_ranks_elements(arguments):
    check_rewrite(*arguments)


@pytest.mark.parametrize("dev_matrix", [(4,), (4, 2), (2, 1, 3), (2, 2, 2), (4, 2, 3)])
def test_every_small_rewrite_keeps_each_ranks_elements(dev_matrix):
    values = range(-1, len(dev_matrix))
    maps = [*itertools.product(values, repeat=2), *((pair, -1) for pair in itertools.product(values, repeat=2))]
    steps = {prod(dev_matrix[axis:]) for axis in range(1, len(dev_matrix) + 1)}
    cases = itertools.product(maps, steps, (-1, 1, 2, 3))
    assert any([check_rewrite(dev_matrix, *case, (prod(dev_matrix),) * 2) for case in cases])  # noqa: C419


@pytest.mark.parametrize("module", [lm, reference], ids=["core", "reference"])
@pytest.mark.parametrize(
    ("arguments", "rewritten"),
    [
        pytest.param(([4, 2], [0, -1], 2, 4, [16, 4]), ((4, 2, 1), (1, 2, -1), (2, 8, 4)), id="compact"),
        pytest.param(([4, 2], [0, -1], 2, -1, [16, 4]), ((4, 2, 1), (1, 2, -1), (2, 8, 4)), id="compact, size -1"),
        pytest.param(([4, 2], [0, -1], 2, 2, [16, 4]), ((2, 2, 2, 1), (1, 2, -1), (2, 8, 4)), id="compact, partial"),
        pytest.param(([2, 3], [-1], 5, 2, [6]), ((3, 2, 1), (-1, 1), (1, 6)), id="compact, whatever the step"),
        pytest.param(([2, 4], [1, -1], 1, 2, [16, 2]), ((2, 2, 2), (2, 0, -1), (2, 8, 2)), id="general, partial"),
        pytest.param(([2, 2, 2], [-1, 1], 1, 4, [8, 4]), ((2, 2, 2), (-1, 2, 0, 1), (1, 2, 4, 4)), id="general"),
        pytest.param(([2, 2, 2], [0, 1], 4, -1, [4, 2]), ((2, 2, 2), (0, 2, 1), (2, 2, 2)), id="ascending map"),
        pytest.param(([2, 2, 2], [[1, 0], [-1]], 4, 2, [16, 2]), ((2, 2, 2), (1, 0, 2, -1), (2, 2, 4, 2)), id="nested"),
        pytest.param(([2, 2, 2], [[2, 0], 1], 0, 0, [8, 4]), ((2, 2, 2), (2, 0, 1), (2, 4, 4)), id="nested, off"),
        pytest.param(([2], [[-1, 0]], 0, 0, [4]), ((2,), (-1, 0), (1, 4)), id="nested, -1 first"),
        pytest.param(([4], [], 0, 0, []), ((4,), (), ()), id="scalar, off"),
        pytest.param(
            ([2**20, 2**20], [1], 1, 2**10, [2**62]), ((2**20, 2**10, 2**10), (2, 0), (2**20, 2**42)), id="huge"
        ),
    ],
)
def test_worked_rewrites(module, arguments, rewritten):
    assert module.opt_shard_layout(*arguments) == rewritten


def test_the_largest_inputs_fit():
    sizes = [4] + [2] * 60 + [1] * 3
    for arguments in [
        ([4], [-1] * 64, 1, 2, [2] * 64),
        (sizes, [-1] * 64, 1, 2**61, [2**62] + [1] * 63),
        (sizes, [[-1, -1]] * 64, 1, 2**61, [2**62] + [1] * 63),
    ]:
        assert lm.opt_shard_layout(*arguments) == reference.opt_shard_layout(*arguments)


def test_size_is_resolved():
    assert [lm.opt_shard_size([4, 2, 3], [1, -1], size) for size in (-1, 0, 1, 6)] == [12, 0, 1, 6]
    assert lm.opt_shard_size([4, 2], [[0, 1]], -1) == 1
    with pytest.raises(lm.LayoutError, match="is 5, but must divide the 12 copies"):
        lm.opt_shard_size([4, 2, 3], [1, -1], 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([4], [0], 1, 2, [8]), "no copies"),
        (([4, 2], [0], 1, 2, [8]), "step is 1, but must be 2"),
        (([4], [-1], 1, 3, [12]), "must divide the 4 copies"),
        (([4], [-1], 1, -2, [12]), "size is -2"),
        (([4], [-1], -1, 2, [12]), "step is -1"),
        (([2, 2, 3], [-1, 1], 1, 2, [6, 4]), "Layout.from_tensor_map takes it"),
        (([4, 2], [0], 2, 4, [12]), "6 rows .* 4 equal optimizer shards"),
        (([4, 2], [0], 0, 0, [7]), "use a Layout"),
        (([4], [], 1, 2, []), "scalar"),
    ],
)
def test_inconsistent_input_is_refused_with_its_cause(arguments, message):
    with pytest.raises(lm.LayoutError, match=message):
        lm.opt_shard_layout(*arguments)
    with pytest.raises(lm.LayoutError):
        reference.opt_shard_layout(*arguments)
