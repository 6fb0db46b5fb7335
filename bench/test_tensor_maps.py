"""The tensor-map kernels beside their MindSpore twins. Neither side caches, and every call has its own arguments."""

import random

import pytest

import layoutmath as lm

ms = pytest.importorskip("mindspore.parallel._tensor")

CALLS = 2000
MATRICES = [(8, 8), (4, 16), (16, 4), (2, 32), (2, 4, 8), (4, 4, 4)]  # of 64 ranks each


@pytest.fixture
def layouts():
    """Device matrix, tensor map and rank, in lists as a strategy file gives them."""
    rng = random.Random(0)
    matrices = [list(rng.choice(MATRICES)) for _ in range(CALLS)]
    return [(matrix, rng.sample(range(-1, len(matrix)), 2), rng.randrange(64)) for matrix in matrices]


def calling(function, cases):
    def run():
        for arguments in cases:
            function(*arguments)

    return run


def test_rank_slices(versus, layouts):
    cases = [(matrix, tensor_map, [152064, 8192], rank) for matrix, tensor_map, rank in layouts]
    few = cases[:6]
    assert [lm.rank_slices(*case) for case in few] == [ms._load_tensor_shape(*case) for case in few]
    versus(
        "rank_slices, (152064, 8192), 64 ranks",
        calling(lm.rank_slices, cases),
        calling(ms._load_tensor_shape, few),
        calls=(len(cases), len(few)),
        beside="MindSpore _load_tensor_shape",
        faster=20_000,
    )


def test_tensor_strategy(versus, layouts):
    cases = [(matrix, tensor_map) for matrix, tensor_map, _ in layouts]
    assert [list(lm.tensor_strategy(*case)) for case in cases] == [ms._get_tensor_strategy(*case) for case in cases]
    versus(
        "tensor_strategy",
        calling(lm.tensor_strategy, cases),
        calling(ms._get_tensor_strategy, cases),
        calls=(CALLS, CALLS),
        beside="MindSpore _get_tensor_strategy",
        faster=5,
    )


def test_slice_index(versus, layouts):
    # MindSpore is handed the strategy, which `slice_index` works out for itself.
    theirs = [(matrix, ms._get_tensor_strategy(matrix, dims), dims, rank) for matrix, dims, rank in layouts]
    assert [lm.slice_index(*case) for case in layouts] == [ms._get_tensor_slice_index(*case) for case in theirs]
    versus(
        "slice_index",
        calling(lm.slice_index, layouts),
        calling(ms._get_tensor_slice_index, theirs),
        calls=(CALLS, CALLS),
        beside="MindSpore _get_tensor_slice_index",
        faster=30,
    )


@pytest.mark.parametrize(("form", "axis"), [("compact", 0), ("general", 1)])
def test_opt_shard_layout(versus, form, axis):
    rng = random.Random(0)
    matrices = [list(rng.choice(MATRICES[:4])) for _ in range(CALLS)]
    cases = [(matrix, [axis, -1], 1 if axis else matrix[1], 2, [152064, 8192]) for matrix in matrices]
    peer = ms._construct_tensor_layout_for_opt_shard
    assert [lm.opt_shard_layout(*case) for case in cases] == [tuple(map(tuple, peer(*case))) for case in cases]
    versus(
        f"opt_shard_layout, {form} form",
        calling(lm.opt_shard_layout, cases),
        calling(peer, cases),
        calls=(CALLS, CALLS),
        beside="MindSpore _construct_tensor_layout_for_opt_shard",
        faster=20,
    )
