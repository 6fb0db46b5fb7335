"""Layout queries and plans beside PyTorch and JAX. Every call gets a shape that no earlier call had."""

import itertools
import os

import pytest

import layoutmath as lm

fresh = itertools.count(1)


def batches(count, rows, columns, rounds=15):
    """For each round, a list of shapes that nothing has seen, made before any timing. The dim given as ... varies."""
    sizes = [[3072 * next(fresh) for _ in range(count)] for _ in range(rounds)]
    return iter([[(n, columns) if rows is ... else (rows, n) for n in batch] for batch in sizes])


def test_slices(versus):
    torch = pytest.importorskip("torch")
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset as locate

    layout = lm.Layout(lm.Mesh({"dp": 8, "tp": 8}), ("tp", None), uneven="ceil")
    placements = (Replicate(), Shard(0))
    size, offset = locate(torch.Size((152064, 8192)), (8, 8), [4, 5], placements)
    assert layout.slices((152064, 8192), 37) == tuple(slice(o, o + n) for o, n in zip(offset, size, strict=True))
    our_inputs, their_inputs = batches(10_000, 152064, ...), batches(300, 152064, ...)

    def ours():
        for shape in next(our_inputs):
            layout.slices(shape, 37)

    def peer():
        for shape in next(their_inputs):
            locate(shape, (8, 8), [4, 5], placements)

    beside = "torch `_compute_local_shape_and_global_offset`"
    versus("`layout.slices`", ours, peer, calls=(10_000, 300), beside=beside, faster=30)


def test_boxes(versus):
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=1024"
    jax = pytest.importorskip("jax")
    mesh = jax.make_mesh((32, 32), ("dp", "tp"))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("dp", "tp"))
    layout = lm.Layout(lm.Mesh({"dp": 32, "tp": 32}), ("dp", "tp"))
    theirs = sharding.devices_indices_map((64, 8192))
    assert layout.boxes((64, 8192)).tolist() == [[[s.start, s.stop] for s in theirs[d]] for d in mesh.devices.flat]
    our_inputs, their_inputs = batches(1000, 152064, ...), batches(20, 152064, ...)

    def ours():
        for shape in next(our_inputs):
            layout.boxes(shape)

    def peer():
        for shape in next(their_inputs):
            sharding.devices_indices_map(shape)

    versus("`layout.boxes`, 1,024 ranks", ours, peer, calls=(1000, 20), beside="JAX `devices_indices_map`", faster=50)


@pytest.mark.parametrize(("target", "faster"), [("rows", 100), ("columns", 300)])
def test_receives(versus, target, faster):
    torch = pytest.importorskip("torch")
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    src = lm.Layout(lm.Mesh({"a": 1024}), ("a",))
    dst = lm.Layout(lm.Mesh({"a": 48}), ("a",) if target == "rows" else (None, "a"))

    def chunk(box):
        return ChunkStorageMetadata(torch.Size(box[:, 0].tolist()), torch.Size((box[:, 1] - box[:, 0]).tolist()))

    def described(shape):
        saved = [chunk(box) for box in src.boxes(shape)]
        return TensorStorageMetadata(TensorProperties(), torch.Size(shape), saved), [chunk(dst.boxes(shape)[7])]

    items = create_read_items_for_chunk_list("w", *described((3072, 6144)))
    sizes = [transfer.size for transfer in lm.plan((3072, 6144), src, dst).receives(7)]
    assert sorted(sizes) == sorted(item.lengths.numel() for item in items)
    our_inputs = batches(200, ..., 6144)
    their_inputs = iter([[described(shape) for shape in batch] for batch in batches(2, ..., 6144)])

    def ours():
        for shape in next(our_inputs):
            lm.plan(shape, src, dst).receives(7)

    def peer():
        for saved, wanted in next(their_inputs):
            create_read_items_for_chunk_list("w", saved, wanted)

    work = f"`plan(...).receives(rank)`, 1,024 to 48 ranks, rows to {target}"
    versus(work, ours, peer, calls=(200, 2), beside="torch `create_read_items_for_chunk_list`", faster=faster)


def rows_to_rows(ranks):
    return lm.Layout(lm.Mesh({"a": ranks}), ("a",)), lm.Layout(lm.Mesh({"a": ranks // 16}), ("a",))


def rows_to_columns(ranks):
    """Within groups of 16, so that a rank has as many transfers at any scale."""
    mesh = lm.Mesh({"dp": ranks // 16, "tp": 16})
    return lm.Layout(mesh, (("dp", "tp"),)), lm.Layout(mesh, ("dp", "tp"))


def copied_rows_to_columns(ranks):
    mesh = lm.Mesh({"dp": ranks // 16, "tp": 16})
    return lm.Layout(mesh, ("tp",)), lm.Layout(mesh, (None, "tp"))


@pytest.mark.parametrize("layouts", [rows_to_rows, rows_to_columns, copied_rows_to_columns])
def test_a_million_ranks(versus, layouts):
    def timed(ranks):
        src, dst = layouts(ranks)
        rank, inputs = dst.mesh.size * 5 // 7, batches(500, ranks, ...)
        assert len(lm.plan((ranks, 6144), src, dst).receives(rank)) == 16

        def run():
            for shape in next(inputs):
                lm.plan(shape, src, dst).receives(rank)

        return run

    work = f"the same at 1,048,576 ranks, {layouts.__name__.replace('_', ' ')}"
    versus(work, timed(1 << 20), timed(64), calls=(500, 500), beside="ours at 64 ranks, as many transfers", at_most=2)
