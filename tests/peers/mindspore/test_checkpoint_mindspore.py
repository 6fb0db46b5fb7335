"""MindSpore reads what we write, and we read what it does."""

import os

import mindspore as ms
import numpy as np
import pytest

from layoutmath import checkpoint
from layoutmath.checkpoint.formats import ckpt
from tests.checkpoint.files import BFLOAT16, arange, assert_same, item, read, write

FORMATS = pytest.mark.parametrize("form", ["ckpt", "safetensors"])
ARRAYS = {
    "embed": arange(8, 4),
    "proj": arange(4, 8, dtype=np.float16),
    "norm": arange(4),
    "global_step": arange(1, dtype=np.int32),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def strategy(name, dp, tp):
    maps = {"embed": [0, -1], "proj": [-1, 0], "norm": [-1]}
    checkpoint.Strategy({key: item([dp, tp], tensor_map) for key, tensor_map in maps.items()}).write(name)
    return name


@FORMATS
def test_mindspore_loads_each_rank(form, monkeypatch):
    monkeypatch.setattr(ckpt, "ENTRY_BYTES", 24)
    kinds = ("bool", "int8", "uint8", "int16", "int64", "float64")
    arrays = {
        **ARRAYS,
        **{kind: arange(3, dtype=kind) for kind in kinds},
        "scalar": arange(start=3),
        "none": arange(0, 4),
    }
    arrays |= {"half": arange(5, dtype=BFLOAT16)}
    checkpoint.reshard(write("a.safetensors", arrays), "b", dst=strategy("s.json", 1, 2), format=form)
    loaded = ms.load_checkpoint(f"b/rank_1/model.{form}", format=form)
    assert loaded["half"].dtype == ms.bfloat16
    assert loaded.pop("half").float().asnumpy().tolist() == arrays.pop("half").tolist()
    expected = {**arrays, "embed": arrays["embed"][4:], "proj": arrays["proj"][:, 4:]}
    assert_same({name: parameter.asnumpy() for name, parameter in loaded.items()}, expected)


@FORMATS
def test_what_mindspore_saves_keeps_its_types_and_checksum(form):
    tensors = [{"name": "q", "data": ms.Tensor(arange(2, 3, dtype=np.int8), dtype=ms.qint4x2)}]
    notes = {"note": "héllo", "blank": ""} if form == "ckpt" else {}
    ms.save_checkpoint(tensors, f"a.{form}", format=form, crc_check=True, append_dict={"lr": 0.5, **notes})
    assert checkpoint.verify(f"a.{form}").tensors["q"].dtype == "qint4x2"
    checkpoint.reshard(f"a.{form}", "b")
    loaded = ms.load_checkpoint(f"b/model.{form}", format=form)
    assert (loaded["q"].dtype, loaded["q"].shape, float(loaded["lr"])) == (ms.qint4x2, (2, 3), 0.5)
    assert {name: loaded[name] for name in notes} == notes


@FORMATS
@pytest.mark.parametrize("ending", ["json", "ckpt"])
def test_mindspores_converter_takes_our_files_and_agrees(form, ending):
    src, dst = strategy(f"src.{ending}", 1, 2), strategy(f"dst.{ending}", 1, 4)
    checkpoint.reshard(write("a.safetensors", ARRAYS), "tp2", dst=src, format=form)
    ms.parallel.transform_checkpoints("tp2", "theirs", "net", src, dst, output_format=form)
    checkpoint.reshard("tp2", "ours", dst=dst)
    for rank in range(4):
        assert_same(read(f"ours/rank_{rank}"), read(f"theirs/rank_{rank}"))
    checkpoint.verify("theirs", "a.safetensors", src=dst)


def test_mindspore_unifies_our_output_without_copies_and_we_read_that():
    layouts = strategy("s.ckpt", 2, 2)
    checkpoint.reshard(write("a.safetensors", ARRAYS), "b", dst=layouts, copies=False)
    ms.parallel.unified_safetensors("b", layouts, "unified", merge_with_redundancy=False, max_process_num=1)
    assert_same(checkpoint.load("unified"), ARRAYS)


@pytest.mark.parametrize("ending", ["json", "ckpt"])
def test_pipeline_strategies_merge_alike(ending):
    os.mkdir("each")
    for rank in range(4):
        operators = {f"op{rank // 2}": {"stage": rank // 2, "parallel_strategy": [[1, 2]]}}
        items = {"embed": item([2], [0, -1]), f"layer{rank // 2}": item([2], [-1, -1], -1)}
        checkpoint.Strategy({"parallel_strategy_item": operators, "parallel_layout_item": items}).write(
            f"each/{rank}.{ending}"
        )
    ms.parallel.merge_pipeline_strategys("each", f"theirs.{ending}")
    ours, theirs = checkpoint.Strategy("each"), checkpoint.Strategy(f"theirs.{ending}")
    assert {name: ours.layouts(name) for name in ours.names} == {name: theirs.layouts(name) for name in theirs.names}
    ours.write("ours.ckpt")
    messages = ms.parallel.build_searched_strategy("ours.ckpt")
    assert (messages["1-layer1"].opt_weight_shard_size, list(messages["1-embed"].tensor_map[0].dim)) == (-1, [0, -1])
    assert checkpoint.Strategy(messages).layouts("layer1") == ours.layouts("layer1")
