"""Flat buffers against worked cases, and against building each framework's whole buffer and cutting it."""

from math import lcm

import numpy as np
import pytest
from hypothesis import given

import layoutmath as lm
from layoutmath.models import FlatBuffer
from tests.strategies import generated, marked


def on(ranks, buckets, rule, **options):
    return FlatBuffer(buckets, lm.Mesh({"dp": ranks}), "dp", rule=rule, **options)


def buffers_of(flat, tensors):
    ranks = next(iter(flat.layouts.values())).mesh.ranks
    return {
        rank: flat.pack({name: flat.layouts[name].shard(tensor, rank) for name, tensor in tensors.items()}, rank)
        for rank in ranks
    }


def move(old, buffers, new):
    """The buffers of `new` from those of `old`, by a plan for each parameter."""
    views = {rank: old.views(buffer, rank) for rank, buffer in buffers.items()}
    moved = {}
    for name, shape in old.shapes.items():
        shards = {rank: views[rank][name] for rank in views}
        for rank, shard in lm.plan(shape, old.layouts[name], new.layouts[name]).apply(shards).items():
            moved.setdefault(rank, {})[name] = shard
    return {rank: new.pack(shards, rank).tolist() for rank, shards in moved.items()}


def with_nan_padding(table):
    return {rank: np.array([value or np.nan for value in row], np.float32) for rank, row in enumerate(table)}


def test_offsets_count_the_padding_of_earlier_buckets():
    buckets = [{"a": (5,)}, {"b": (6,)}]
    four = [[10, 11, 20, 21], [12, 13, 22, 23], [14, 0, 24, 25], [0, 0, 0, 0]]
    dp4, dp3 = on(4, buckets, "fsdp1"), on(3, buckets, "fsdp1")
    assert move(dp4, with_nan_padding(four), dp3) == dict(enumerate(four[:3]))
    assert move(dp3, with_nan_padding(four[:3]), dp4) == dict(enumerate(four))


def test_padding_per_parameter_across_groups():
    groups = [{"a": (5,), "b": (3,)}, {"c": (2,)}]
    two = [[10, 11, 12, 20, 21, 30], [13, 14, 0, 22, 0, 31]]
    three = [[10, 11, 20, 30], [12, 13, 21, 31], [14, 0, 22, 0]]
    assert move(on(2, groups, "zero3"), with_nan_padding(two), on(3, groups, "zero3")) == dict(enumerate(three))


def test_a_range_of_a_parameter_is_not_a_box():
    # Rank 1 has [130, 260) of the bucket, which is [25, 155) of w.
    flat = on(3, {"first": (105,), "w": (2, 10, 12), "last": (45,)}, "fsdp1")
    boxes = [[(part.start, part.stop) for part in piece.slices] for piece in flat.layouts["w"].pieces((2, 10, 12), 1)]
    assert boxes == [
        [(0, 1), (2, 3), (1, 12)],
        [(0, 1), (3, 10), (0, 12)],
        [(1, 2), (0, 2), (0, 12)],
        [(1, 2), (2, 3), (0, 11)],
    ]


def test_adam_state_moves_from_two_ranks_to_three():
    two, three = on(2, {"w": (6,)}, "fsdp1"), on(3, {"w": (6,)}, "fsdp1")
    for base in (0, 10, 20):
        assert move(two, buffers_of(two, {"w": base + np.arange(6)}), three)[1] == [base + 2, base + 3]


def test_megatron_reverses_aligns_and_closes_buckets():
    flat = on(2, {"a": (10,), "b": (100,), "c": (70,)}, "megatron", bucket_size=200)
    # c is at 0 and b at 128 of a bucket of 256; a is in a bucket of 128.
    assert flat.slices(0) == {"c": slice(0, 70), "b": slice(128, 128), "a": slice(128, 138)}
    assert flat.slices(1) == {"c": slice(0, 0), "b": slice(0, 100), "a": slice(128, 128)}
    assert flat.size(1) == 128 + 64
    assert on(3, {"a": (10,)}, "megatron", pad_to=65536).size(0) == 65536


def padded(vector, multiple):
    return np.pad(vector, (0, -len(vector) % multiple))


def whole_buffer_and_cut(buckets, rule, ranks, turn, align):
    if rule == "zero3":
        buckets = [[block] for bucket in buckets for block in bucket]
    shares = []
    for bucket in buckets:
        joined = np.zeros(0)
        for block in bucket[::-1] if rule == "megatron" else bucket:
            joined = np.concatenate([padded(joined, align), block.ravel()])
        multiple = {"zero2": 2 * ranks, "megatron": lcm(ranks, 128)}.get(rule, ranks)
        shares.append(np.split(padded(joined, multiple), ranks)[turn])
    return np.concatenate(shares)


def random_model(rng):
    sizes = {"dp": rng.randint(1, 3), "tp": rng.randint(1, 2), "cp": rng.randint(1, 2)}
    mesh = lm.Mesh({name: sizes[name] for name in rng.sample(list(sizes), 3)})
    rule = rng.choice(("zero2", "zero3", "fsdp1", "megatron"))
    buckets, layouts = [{} for _ in range(rng.randint(1, 3))], {}
    for name in "abcde"[: rng.randint(1, 5)]:
        shape = tuple(rng.choice((1, 3, 4, 10, 0)) for _ in range(rng.randint(0, 3)))
        rng.choice(buckets)[name] = shape
        if shape and rng.random() < 0.6:
            dims = (*[None] * rng.randrange(len(shape)), "tp")
            layouts[name] = lm.Layout(mesh, dims, uneven="ceil" if rule == "zero3" else "pad")
    return buckets, mesh, rule, layouts, None if rule == "zero3" else rng.choice((None, 4))


@given(generated(random_model))
def test_buffers_are_ranges_of_the_whole_buffer(case):
    buckets, mesh, rule, layouts, align = case
    flat = FlatBuffer(buckets, mesh, ("cp", "dp"), rule=rule, layouts=layouts, align=align)
    tensors = {name: np.asarray(marked(shape) + 2000 * n) for n, (name, shape) in enumerate(flat.shapes.items())}
    for rank, buffer in buffers_of(flat, tensors).items():
        blocks = [[layouts.get(name, lm.Layout(mesh)).shard(tensors[name], rank) for name in b] for b in buckets]
        group = list(mesh.along(("cp", "dp"), rank).ranks)
        usual = 64 if rule == "megatron" else 1
        expected = whole_buffer_and_cut(blocks, rule, len(group), group.index(rank), align or usual)
        np.testing.assert_array_equal(buffer, expected, strict=True)


MESH = lm.Mesh({"dp": 2, "tp": 2})


@pytest.mark.parametrize(
    ("buckets", "options", "message"),
    [
        ({"w": (4,)}, {"rule": "zero4"}, "must be one of"),
        ({"w": (4,)}, {"rule": "zero3", "align": 4}, "align= has no meaning"),
        ({"w": (4,)}, {"align": 0}, "align is 0"),
        ({}, {}, "no parameters"),
        ([{"w": (4,)}, {"w": (4,)}], {}, "'w' is in two buckets"),
        ({"w": (-4,)}, {}, "shape of 'w'"),
        ({"w": (4,)}, {"layouts": {"v": lm.Layout(MESH)}}, "'v', which is in no bucket"),
        ({"w": (4,)}, {"layouts": {"w": lm.Layout(MESH, ("dp",))}}, r"leave \('dp',\) to the buffer"),
        ({"w": (4,)}, {"layouts": {"w": lm.Layout(lm.Mesh({"tp": 2}), ("tp",))}}, "must be on Mesh"),
        ({"w": (5,)}, {"layouts": {"w": lm.Layout(MESH, ("tp",))}}, "'w'.*does not divide"),
        ({"w": (5,)}, {"layouts": {"w": lm.Layout(MESH, ("tp",), uneven="ceil")}}, "'w'.*differ in size"),
    ],
)
def test_refusals(buckets, options, message):
    with pytest.raises(lm.LayoutError, match=message):
        FlatBuffer(buckets, MESH, "dp", **{"rule": "zero2", **options})


def test_buffers_and_shards_are_checked():
    flat = on(2, {"a": (3,), "b": (3,)}, "fsdp1")
    with pytest.raises(lm.LayoutError, match=r"shape \(4,\), but rank 0's has \(3,\)"):
        flat.views(np.zeros(4), 0)
    with pytest.raises(lm.LayoutError, match="differ in 'b'"):
        flat.pack({"a": np.zeros(3)}, 0)
    with pytest.raises(lm.LayoutError, match=r"must be float64 \(3,\)"):
        flat.pack({"a": np.zeros(1), "b": np.zeros(0)}, 0)
    with pytest.raises(lm.LayoutError, match="one dtype"):
        flat.pack({"a": np.zeros(3), "b": np.zeros(0, np.float32)}, 0)
    with pytest.raises(TypeError, match="shards must be a dict of arrays by name, not list"):
        flat.pack([np.zeros(3)], 0)
    assert repr(flat) == "<FlatBuffer of 2 parameters, cut 2 ways by rule 'fsdp1'>"


@pytest.mark.parametrize(
    ("buckets", "options", "message"),
    [
        ([(4,)], {}, "a bucket must be a dict of shapes by name, not tuple"),
        ({"w": (4,)}, {"rule": 2}, "rule must be one of .*, not int 2"),
        ({"w": (4,)}, {"layouts": lm.Layout(MESH)}, "layouts must be a dict of Layouts by name, not Layout"),
        ({"w": (4,)}, {"layouts": {"w": ("tp",)}}, "'w': its layout must be a Layout, not tuple"),
    ],
)
def test_wrong_types(buckets, options, message):
    with pytest.raises(TypeError, match=message):
        FlatBuffer(buckets, MESH, "dp", **{"rule": "zero2", **options})
