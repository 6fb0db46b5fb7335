"""The folders of accelerate and of transformers' Trainer, which keep the model and the optimizer apart."""

import os
import warnings

import pytest

from layoutmath import checkpoint
from tests.checkpoint.containers.archives import torch_save
from tests.checkpoint.files import arange, assert_same, put, read, refused, write

WEIGHTS = {"model.w": arange(2, 3), "model.b": arange(3, start=10)}
MOMENTS = {name: weight / 2 for name, weight in WEIGHTS.items()}


def optimizer(keys):
    states = {key: {"exp_avg": moment} for key, moment in zip(keys, MOMENTS.values(), strict=True)}
    return {"state": states, "param_groups": [{"params": list(keys), "lr": 0.5}]}


def plain(folder):
    write(f"{folder}/model.safetensors", WEIGHTS)
    put(f"{folder}/optimizer.pt", torch_save(optimizer(WEIGHTS)))


def full(folder):
    write(f"{folder}/model.safetensors", WEIGHTS)
    put(f"{folder}/pytorch_model_fsdp.bin", torch_save(WEIGHTS))
    put(f"{folder}/optimizer.bin", torch_save(optimizer(WEIGHTS)))


def sharded(folder):
    put("tree.pt", torch_save({"model": WEIGHTS, "optimizer": optimizer(WEIGHTS)}))
    checkpoint.reshard("tree.pt", f"{folder}/pytorch_model_fsdp_0", format="dcp", skip=["optimizer.*"])
    checkpoint.reshard("tree.pt", f"{folder}/optimizer_0", format="dcp", skip=["model.*"])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("save", [plain, full, sharded])
def test_the_optimizer_joins_the_model_where_it_is_needed(save):
    save("run/checkpoint-5")
    put("run/checkpoint-5/scheduler.pt", torch_save({"last_epoch": 5}))
    with pytest.warns(UserWarning, match="not copied.*/optimizer.*/scheduler.pt"):
        checkpoint.reshard("run", "weights", only="weights")
    assert_same(read("weights"), WEIGHTS)
    checkpoint.reshard("run", "resumable", format="dcp")
    assert checkpoint.inspect("resumable").values["optimizer.param_groups.0.lr"] == 0.5
    for kind, expected in (("weights", WEIGHTS), ("exp_avg", MOMENTS)):
        checkpoint.reshard("resumable", f"only_{kind}", only=kind)
        assert_same(read(f"only_{kind}"), expected)


def test_an_optimizer_that_numbers_its_parameters_is_named_and_left_out():
    plain("run")
    put("run/optimizer.pt", torch_save(optimizer([0, 1])))
    with pytest.warns(UserWarning, match="optimizer.pt is left out: the optimizer numbers its parameters") as said:
        checkpoint.reshard("run", "out", format="dcp")
        with refused("has no 'exp_avg'"):
            checkpoint.reshard("run", "moments", only="exp_avg")
    assert len(said) == 2
    assert set(checkpoint.inspect("out").tensors) == {f"model.{name}" for name in WEIGHTS}


def test_a_damaged_optimizer_stops_only_those_who_need_it():
    plain("run")
    os.truncate("run/optimizer.pt", 100)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(checkpoint.load("run"), WEIGHTS)
    with refused("optimizer.pt", "truncated"):
        checkpoint.reshard("run", "out", format="dcp")
