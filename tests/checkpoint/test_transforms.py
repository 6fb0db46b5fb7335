"""Tensors that are made from others have the elements that NumPy gives them, and batches share reads and writes."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layoutmath as lm
from layoutmath import checkpoint
from layoutmath.checkpoint import planner, transforms
from layoutmath.checkpoint.contents.metadata import WHOLE, Placement
from layoutmath.checkpoint.executor import Executor
from layoutmath.checkpoint.planner import CheckpointPlan, Placed
from layoutmath.checkpoint.sinks.arrays import Arrays
from tests.checkpoint.files import arange, assert_same, flip, read, read_ranks, refused, tp, write, write_split
from tests.strategies import expected_shard, generated, marked, random_reshard


def contents(source, tensor, memory="1M"):
    array = np.empty(tensor.shape, tensor.dtype)
    Executor(memory, 1).run(CheckpointPlan(source, [Placed(tensor, tensor.name, WHOLE)]), Arrays([array]))
    return array


@given(generated(random_reshard, world=4), st.sampled_from([256, "1M"]))
def test_joining_undoes_extracting(case, memory):
    whole, placement = marked(case.shape, np.int32), Placement(case.dst.build(), case.axes)
    turned = whole if case.axes is None else whole.transpose(case.axes)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.reshard(write(f"{folder}/w.safetensors", {"w": whole}), f"{folder}/a", dst={"w": case.src.build()})
        source = checkpoint.inspect(f"{folder}/a")
        ranks = placement.layout.mesh.ranks
        parts = {rank: transforms.extract(source.tensors["w"], "part", placement, rank) for rank in ranks}
        for rank, part in parts.items():
            assert_same({"w": contents(source, part, memory)}, {"w": expected_shard(case.dst, turned, rank)})
        flat = transforms.reshape(transforms.join("w", case.shape, placement, parts), (whole.size,))
        assert contents(source, flat, memory).tolist() == whole.ravel().tolist()


def test_transforms_that_do_not_fit_are_refused():
    source = checkpoint.inspect(write("a.ckpt", {"a": arange(2), "b": arange(3), "c": arange(2, dtype="int32")}))
    a, b, c = source.tensors.values()
    with refused("'a' has the shape (2,), which cannot become (3,)"):
        transforms.reshape(a, (3,))
    for other in (b, c):
        with refused(f"'both' needs float32 (1, 2) from {other.name!r}"):
            transforms.join("both", (2, 2), Placement(tp(2, "tp")), {0: a, 1: other})
    with refused("two tensors would get the name 'a'"):
        transforms.with_tensors(source, [a, transforms.rename(b, "a")])


@pytest.mark.parametrize("format", ["safetensors", "ckpt"])
def test_small_neighbours_share_a_read_and_a_write(format, monkeypatch):
    arrays = {f"w{number}": arange(4, 4, start=number) for number in range(500)}
    layouts = {name: (tp(2, "tp"), tp(2, None, "tp"), tp(2))[number % 3] for number, name in enumerate(arrays)}
    checkpoint.save("whole", arrays)
    calls = []
    for name in ("preadv", "pwritev"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *given, name=name, real=real: calls.append(name) or real(*given))
    checkpoint.reshard("whole", "split", dst=layouts, format=format)
    assert calls.count("preadv") == 3  # two for the header
    assert calls.count("pwritev") == 3  # each rank's file, and the manifest
    assert_same(read("split/rank_1"), {name: layouts[name].shard(array, 1) for name, array in arrays.items()})
    assert_same(checkpoint.load("split"), arrays)


def test_a_damaged_neighbour_matters_only_if_it_is_wanted():
    checkpoint.save("a", {"first": arange(4), "middle": arange(4, start=100), "last": arange(4)})
    path = Path("a/rank_0/model.safetensors")
    flip(path, path.read_bytes().index(arange(4, start=100).tobytes()))
    assert list(checkpoint.load("a", skip=["middle"])) == ["first", "last"]
    with refused("checksum of tensor 'middle'"):
        checkpoint.load("a")


@pytest.mark.parametrize("memory", [1024, "1M"])
def test_many_ranks_to_many_take_a_box_for_each_shard_and_not_for_each_pair(monkeypatch, memory):
    monkeypatch.setattr(planner, "MAX_BOXES", 64)
    whole, mesh = arange(20, 24), lm.Mesh({"dp": 2, "tp": 10})
    rows, columns = {"w": lm.Layout(mesh, ("tp",))}, {"w": tp(12, None, "tp")}
    source = checkpoint.inspect(write_split("a", {"w": whole}, rows), src=rows)
    plan = CheckpointPlan(source, [Placed(source.tensors["w"], "w", Placement(columns["w"]))])
    assert len(plan.batches[0].route.table) == 12
    report = checkpoint.reshard("a", "b", src=rows, dst=columns, memory=memory)
    assert report.source_ranks == tuple(range(10))
    assert np.concatenate([rank["w"] for rank in read_ranks("b")], axis=1).tolist() == whole.tolist()
    checkpoint.verify("a", "b", src=rows, memory=memory)
