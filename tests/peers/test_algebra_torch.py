"""Reshapes and products, beside DTensor's own propagation. One process on a fake group is enough for that."""

import random
from collections import Counter
from math import prod

import pytest
from torch.distributed.tensor import Partial, Replicate, Shard, init_device_mesh
from torch.distributed.tensor._ops._view_ops import propagate_shape_and_sharding, view_groups
from torch.distributed.tensor.placement_types import _StridedShard

import layoutmath as lm
from layoutmath.interop.torch import to_layout
from tests.core.algebra.cases import random_new_shape
from tests.core.oracle import outcome
from tests.peers.test_torch_layouts import as_rank, distributed
from tests.peers.torch_propagation import product_schema, propagate_uncached
from tests.strategies import chance, marked, random_shape

MESHES = [(2,), (3,), (2, 2), (2, 3), (4, 2)]


def held(layout, shape):
    """What each rank stores, in order."""
    return [layout.shard(marked(shape), rank).ravel().tolist() for rank in layout.mesh.ranks]


def random_placements(rng, mesh, ndim):
    def one():
        if chance(rng, 8):
            return _StridedShard(rng.randrange(ndim), split_factor=rng.choice((2, 3)))
        return rng.choice((Replicate(), Partial())) if chance(rng, 3) else Shard(rng.randrange(ndim))

    return [one() for _ in mesh.shape]


def their_reshape(mesh, placements, shape, new_shape, is_view):
    """The layout that DTensor claims for the result, or None if it refuses or would move data first."""
    try:
        rule = view_groups(shape, new_shape)
        before, after = propagate_shape_and_sharding(placements, shape, rule, mesh.shape, strict_view=is_view)
    except (RuntimeError, AssertionError, LookupError):
        return None
    return to_layout(mesh, list(after), strided="literal") if list(before) == placements else None


def compare_reshape(mesh, placements, shape, new_shape, is_view):
    layout = to_layout(mesh, placements, strided="literal")
    ours = outcome(layout.reshape, shape, new_shape)
    theirs = their_reshape(mesh, placements, shape, new_shape, is_view)
    we_succeed = ours is not lm.LayoutError
    assert not we_succeed or held(ours, new_shape) == held(layout, shape)
    if theirs is None:
        return "only ours" if we_succeed else "neither"
    if outcome(held, theirs, new_shape) != held(layout, shape):
        return "theirs is wrong"
    assert we_succeed, (mesh.shape, placements, shape, new_shape, theirs)
    return "both"


@pytest.mark.parametrize("sizes", MESHES)
def test_a_reshape_succeeds_wherever_dtensors_is_right(sizes):
    verdicts = Counter()
    with as_rank(0, prod(sizes)):
        mesh = init_device_mesh("cpu", sizes)
        for rng in map(random.Random, range(4000)):
            shape = random_shape(rng, most=300)
            if shape and prod(shape):
                new_shape, placements = random_new_shape(rng, shape), random_placements(rng, mesh, len(shape))
                verdicts[compare_reshape(mesh, placements, shape, new_shape, is_view=not chance(rng, 3))] += 1
    assert verdicts["both"] > 1500 and verdicts["only ours"] > 200


def test_what_the_manual_says_of_dtensor():
    """Of 6 rows on 2 x 2 ranks, rank 1 has one. DTensor says that it has a quarter of the flattened tensor."""
    with as_rank(1, 4):
        mesh, whole = init_device_mesh("cpu", (2, 2)), marked((6, 4))
        x = distributed(whole, mesh, [Shard(0), Shard(0)])
        assert their_reshape(mesh, list(x.placements), (6, 4), (24,), True).local_shape((24,), 1) == (6,)
        with pytest.raises(RuntimeError, match=r"shape '\[6\]' is invalid for input of size 4"):
            x.view(24)
        assert to_layout(x).reshape((6, 4), (24,)).local_shape((24,), 1) == (4,)
    with as_rank(0, 3):
        mesh = init_device_mesh("cpu", (3,))
        merged = distributed(marked((2, 6, 4)), mesh, [Shard(1)]).view(12, 4)
        ours = to_layout(mesh, [Shard(1)]).reshape((2, 6, 4), (12, 4))
        assert ours == to_layout(merged, strided="literal")


@pytest.mark.parametrize("sizes", MESHES)
def test_a_product_moves_no_more_than_dtensors(sizes):
    verdicts = Counter()
    with as_rank(0, prod(sizes)):
        mesh = init_device_mesh("cpu", sizes)
        for rng in map(random.Random, range(60)):
            rows, inner, columns = (rng.choice((24, 48, 96, 25, 17)) for _ in range(3))
            shapes = (rows, inner), (inner, columns)
            placements = [[rng.choice((Shard(0), Shard(1), Replicate(), Partial())) for _ in sizes] for _ in shapes]
            verdicts[compare_product(mesh, shapes, placements)] += 1
    assert verdicts["kept"] and verdicts["fewer bytes"]


def compare_product(mesh, shapes, placements):
    layouts = tuple(to_layout(mesh, each) for each in placements)
    ours, theirs = (
        lm.propagate("ij,jk->ik", shapes, layouts),
        propagate_uncached(product_schema(mesh, shapes, placements)),
    )
    if not theirs.needs_redistribute:
        assert ours == (layouts, to_layout(mesh, theirs.output_spec.placements))
        return "kept"

    def moved(inputs):
        return sum(lm.plan(*move).moved for move in zip(shapes, layouts, inputs, strict=True))

    their_bytes = moved([to_layout(mesh, spec.placements) for spec in theirs.redistribute_schema.args_spec])
    assert moved(ours.inputs) <= their_bytes, (shapes, layouts, ours, theirs)
    return "fewer bytes" if moved(ours.inputs) < their_bytes else "as many"
