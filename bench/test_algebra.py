"""Reshapes and products beside DTensor's propagation. Every call gets a shape that no earlier call had."""

import itertools

import pytest

import layoutmath as lm

fresh = itertools.count(1)
ROUNDS = 15

# Shape and new shape, for a length n that divides by anything here; then the dims that dp and tp cut.
RESHAPES = {
    "splitting heads": (lambda n: ((n, 4096, 1 << 17), (n, 4096, 1024, 128)), (0, 2)),
    "merging the batch with a cut sequence": (lambda n: ((n, 4096, 8192), (n * 4096, 8192)), (0, 1)),
}
# The dims that dp and tp cut, in each operand.
PRODUCTS = {"operands that fit": [(0, 1), (None, 0)], "operands that must move": [(0, 1), (0, 1)]}


def cutting(mesh, dims):
    return lm.Layout(
        mesh, [[axis for axis, cut in zip(mesh.axes, dims, strict=True) if cut == dim] for dim in range(3)]
    )


def calling(function, make_arguments, count):
    """A function that makes `count` calls, on arguments that were made before any timing."""
    batches = iter([[make_arguments(1024 * next(fresh)) for _ in range(count)] for _ in range(ROUNDS)])

    def run():
        for arguments in next(batches):
            function(*arguments)

    return run


def our_reshapes(case, side):
    shapes, dims = RESHAPES[case]
    return calling(cutting(lm.Mesh({"dp": side, "tp": side}), dims).reshape, shapes, 2000)


def product_shapes(n):
    return (n, 8192), (8192, 4096)


def our_products(case, side):
    mesh = lm.Mesh({"dp": side, "tp": side})
    layouts = [cutting(mesh, dims) for dims in PRODUCTS[case]]
    return calling(lm.propagate, lambda n: ("ij,jk->ik", product_shapes(n), layouts), 2000)


@pytest.mark.parametrize("case", RESHAPES)
def test_reshape(versus, case):
    pytest.importorskip("torch")
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor._ops._view_ops import propagate_shape_and_sharding, view_groups

    shapes, dims = RESHAPES[case]
    placements = [Shard(dim) for dim in dims]

    def theirs(shape, new_shape):
        return propagate_shape_and_sharding(placements, shape, view_groups(shape, new_shape), (8, 8), strict_view=True)

    assert list(theirs(*shapes(1024))[0]) == placements
    beside = "torch `view_groups` and `propagate_shape_and_sharding`"
    ours, peer = our_reshapes(case, 8), calling(theirs, shapes, 100)
    versus(f"`layout.reshape`, {case}", ours, peer, calls=(2000, 100), beside=beside, faster=30)


@pytest.fixture
def device_mesh():
    torch = pytest.importorskip("torch")
    from torch.distributed.tensor import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=64)
    yield init_device_mesh("cpu", (8, 8))
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("case", PRODUCTS)
def test_propagate(versus, device_mesh, case):
    from torch.distributed.tensor import Replicate, Shard

    from tests.peers.torch_propagation import product_schema, propagate_uncached

    placements = [[Replicate() if dim is None else Shard(dim) for dim in dims] for dims in PRODUCTS[case]]
    peer = calling(propagate_uncached, lambda n: (product_schema(device_mesh, product_shapes(n), placements),), 5)
    work, beside = f"`propagate` of a matrix product, {case}", "torch's uncached `propagate_op_sharding`"
    versus(work, our_products(case, 8), peer, calls=(2000, 5), beside=beside, faster=500)


@pytest.mark.parametrize("case", [*RESHAPES, *PRODUCTS])
def test_a_million_ranks(versus, case):
    name, calls = ("`layout.reshape`", our_reshapes) if case in RESHAPES else ("`propagate`", our_products)
    work = f"{name} at 1,048,576 ranks, {case}"
    versus(work, calls(case, 1024), calls(case, 8), calls=(2000, 2000), beside="ours at 64 ranks", at_most=2)
