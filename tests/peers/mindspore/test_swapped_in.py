"""MindSpore can drop its own layout arithmetic: its transform runs on ours, and each side runs the other's lists."""

import random
from math import prod

import mindspore
import numpy as np
import pytest
from hypothesis import assume, given
from mindspore.parallel import _parallel_serialization, _tensor, transform_safetensors
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import layoutmath as lm
from layoutmath.interop import mindspore as ms
from tests.interop.mindspore.cases import random_item_pair, write_strategy
from tests.strategies import generated, marked


def operators_of(src, dst, ranks, rank, optimize=False):
    """In place of MindSpore's C++ planner, whose layouts are (dev_matrix, tensor_map, shape)."""
    layouts = ms.to_layout(src[:2]), ms.to_layout(dst[:2])
    return ms.OperatorLists(src[2], *layouts, dst_shape=dst[2])[rank]


def layout_item(item):
    return item[0], item[1], item[4], lm.opt_shard_size(item[0], item[1], item[5])


OURS = {
    "_get_tensor_strategy": lm.tensor_strategy,
    "_extract_layout_item": layout_item,
    "_construct_tensor_layout_for_opt_shard": lm.opt_shard_layout,
    "_transform_tensor_by_layout": operators_of,
}


def swap_in(monkeypatch, log):
    """Replace MindSpore's functions wherever it has imported them. It may fork, so calls are logged in a file."""

    def logged(name):
        def call(*args):
            with log.open("a") as file:
                print(name, file=file)
            return OURS[name](*args)

        return call

    for module in (_tensor, _parallel_serialization, transform_safetensors):
        for name in OURS.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, logged(name))


def is_scrambled_by_mindspore(item):
    """With optimizer shards, its rewrite may forget the order of the axes in a flat map."""
    axes = [axis for axis in item[1] if isinstance(axis, int) and axis != -1]
    return bool(item[5]) and axes != sorted(axes, reverse=True)


def transform(folder, cases, name, suffix):
    """Write shards of marked tensors, have MindSpore transform them, and read what it wrote."""
    strategies = [
        write_strategy(folder / f"{side}.ckpt", {key: case[side] for key, case in cases.items()}) for side in (1, 2)
    ]
    _, first_src, first_dst = next(iter(cases.values()))
    for rank in range(prod(first_src[0])):
        shards = {
            key: ms.to_layout(src).shard(marked(shape, np.float32), rank) for key, (shape, src, _) in cases.items()
        }
        path = folder / f"{name}_src" / f"rank_{rank}" / f"net-1_1.{suffix}"
        path.parent.mkdir(parents=True)
        entries = [{"name": key, "data": mindspore.Tensor(shard)} for key, shard in shards.items()]
        mindspore.save_checkpoint(entries, str(path), format=suffix)
    out = folder / name
    mindspore.parallel.transform_checkpoints(str(folder / f"{name}_src"), str(out), "net", *strategies, 1, suffix)
    paths = [str(out / f"rank_{rank}" / f"net{rank}.{suffix}") for rank in range(prod(first_dst[0]))]
    if suffix == "safetensors":
        return [load_file(path) for path in paths]
    return [{key: value.asnumpy() for key, value in mindspore.load_checkpoint(path).items()} for path in paths]


@pytest.mark.parametrize(
    ("counts", "suffix"), [((8, 8), "ckpt"), ((2, 6), "ckpt"), ((12, 4), "ckpt"), ((4, 8), "safetensors")]
)
def test_its_transform_writes_the_same_tensors_with_our_functions(tmp_path, monkeypatch, counts, suffix):
    rng = random.Random(sum(counts))
    drawn = [random_item_pair(rng, counts, rng.randint(1, 3)) for _ in range(20)]
    cases = {f"p{n}": case for n, case in enumerate(drawn) if not any(map(is_scrambled_by_mindspore, case[1:]))}
    theirs = transform(tmp_path, cases, "theirs", suffix)
    swap_in(monkeypatch, tmp_path / "calls")
    ours = transform(tmp_path, cases, "ours", suffix)
    assert set((tmp_path / "calls").read_text().split()) == OURS.keys()
    for rank, tensors in enumerate(ours):
        assert tensors.keys() == theirs[rank].keys() == cases.keys()
        for key, (shape, _, dst) in cases.items():
            np.testing.assert_array_equal(tensors[key], theirs[rank][key], strict=True)
            np.testing.assert_array_equal(tensors[key], ms.to_layout(dst).shard(marked(shape, np.float32), rank))


def test_our_functions_cure_its_scrambled_optimizer_shards(tmp_path, monkeypatch):
    cases = {"w": ((4, 2), [[2, 2, 2], [0, 1], [], 0, 4, -1], [[1], [-1, -1], [], 0, 0, 0])}
    assert transform(tmp_path, cases, "theirs", "ckpt")[0]["w"].ravel().tolist() == [1, 5, 3, 7, 2, 6, 4, 8]
    swap_in(monkeypatch, tmp_path / "calls")
    assert transform(tmp_path, cases, "ours", "ckpt")[0]["w"].ravel().tolist() == [1, 2, 3, 4, 5, 6, 7, 8]


@given(generated(random_item_pair))
def test_its_interpreter_runs_our_lists(case):
    shape, src, dst = case[0], ms.to_layout(case[1]), ms.to_layout(case[2])
    lists, tensor = dict(ms.OperatorLists(shape, src, dst)), marked(shape)
    for rank in dst.mesh.ranks:
        arrays = {source: src.shard(tensor, source) for source in src.mesh.ranks}
        stack = _tensor._generate_transform_operator_stack(lists, rank)
        _tensor._apply_tensor_transform_operators(stack, arrays, src.mesh.size)
        np.testing.assert_array_equal(arrays[rank % src.mesh.size], dst.shard(tensor, rank), strict=True)


@given(case=generated(random_item_pair))
def test_our_interpreter_runs_its_lists_on_lazy_slices_and_ours_gather_no_more(tmp_path_factory, case):
    shape, *items = case
    assume(shape)
    sides = [lm.opt_shard_layout(*item[:2], *item[4:], shape) for item in items]
    theirs = _tensor._construct_from_to_tensor_layout(*(part for side in sides for part in (side[2], *side[:2])))
    ranks = list(range(prod(theirs[0][0])))
    lists = {rank: _tensor._transform_tensor_by_layout(*theirs, ranks, rank) for rank in ranks}
    (src, tensor), (dst, target) = ((ms.to_layout(side[:2]), marked(side[2])) for side in theirs)
    path = tmp_path_factory.mktemp("shards") / "all.safetensors"
    save_file({str(rank): src.shard(tensor, rank) for rank in ranks}, path)
    with safe_open(path, "np") as file:
        shards = {rank: file.get_slice(str(rank)) for rank in ranks}
        for rank in ranks:
            np.testing.assert_array_equal(ms.apply_operators(lists, shards, rank), dst.shard(target, rank), strict=True)

    def reach(operators):
        return prod(len(numbers) - 1 for name, numbers in operators if name == "AllConcat")

    assert reach(operators_of(*theirs, ranks, 0)) <= reach(lists[0])
