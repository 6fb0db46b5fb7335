"""`only`, `dtype`, and the Distributed Checkpoint that is written from a trainer's state."""

import re
import warnings
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import layoutmath as lm
from layoutmath import LayoutError, checkpoint
from layoutmath.cli import main
from tests.checkpoint import deepspeed_files, small_models
from tests.checkpoint.files import put

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
MASTER = np.linspace(-1, 1, 24, dtype="float32").reshape(4, 6)
RUN = {
    "app.model._orig_mod.w": MASTER.astype(BFLOAT16),
    "app.model._orig_mod.buffer": np.arange(3),
    "app.optim.state.w.master": MASTER,
    "app.optim.state.w.exp_avg": MASTER * 2,
    "app.optim.state.w.exp_avg_sq": MASTER**2,
    "app.optim.state.w.step": 257,
    "app.optim.param_groups.0.params": ["w"],
    "app.optim.param_groups.0.lr": 0.5,
    "epoch": 3,
}
pytestmark = pytest.mark.filterwarnings("ignore:safetensors cannot hold")


def converted(state, **options):
    checkpoint.save("run", state, overwrite=True)
    checkpoint.reshard("run", "out", overwrite=True, **options)
    return checkpoint.load("out")


def described(state):
    return {name: (leaf.dtype, leaf.tolist()) if hasattr(leaf, "dtype") else leaf for name, leaf in state.items()}


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("weights", {"w": MASTER.astype(BFLOAT16), "buffer": np.arange(3)}),
        ("master", {"w": MASTER, "buffer": np.arange(3)}),
        ("exp_avg", {"w": MASTER * 2}),
    ],
)
@pytest.mark.parametrize("format", ["safetensors", "dcp"])
def test_only_gives_the_models_own_names(kind, expected, format):
    assert described(converted(RUN, only=kind, format=format)) == described(expected)


def test_a_distributed_checkpoint_has_the_keys_of_get_state_dict_and_the_masters_for_parameters():
    got = converted(RUN, format="dcp", max_file_size=100)
    settings = {name.rpartition(".")[2]: got.pop(name) for name in list(got) if ".param_groups.0." in name}
    assert (settings["params"], settings["lr"], settings["amsgrad"]) == (["w"], 0.5, False)
    assert described(got) == described(
        {
            "model.w": MASTER,
            "model.buffer": np.arange(3),
            "optimizer.state.w.exp_avg": MASTER * 2,
            "optimizer.state.w.exp_avg_sq": MASTER**2,
            "optimizer.state.w.step": np.float32(257),
            "epoch": 3,
        }
    )
    with pytest.warns(UserWarning, match="rounds the optimizer's state"):
        checkpoint.reshard("out", "again", format="dcp", dtype="bfloat16")
    assert checkpoint.load("again")["optimizer.state.w.step"] == 257


def test_a_distributed_checkpoint_keeps_the_boxes_of_a_layout_and_refuses_other_shards():
    mesh = lm.Mesh({"dp": 3, "tp": 2})
    layouts = {"w": lm.Layout(mesh, (lm.Cut("dp", uneven="ceil"), "tp")), "empty": lm.Layout(mesh, (None, "tp"))}
    state = {"w": MASTER, "empty": np.zeros((0, 2)), "scalar": np.float32(1)}
    assert described(converted(state, format="dcp", only="weights", dst=layouts)) == described(state)
    assert checkpoint.inspect("out").tensors["w"].layout.mesh.size == 4
    with pytest.raises(LayoutError, match="not one box"):
        converted(state, format="dcp", only="weights", dst={"w": lm.Layout(mesh, (None, lm.Cut("tp", cyclic=1)))})


@settings(max_examples=20)
@given(
    source=st.sampled_from(["float64", "float32", "float16", "bfloat16"]),
    target=st.sampled_from(["float64", "float32", "float16", "bfloat16"]),
    cuts=st.tuples(*[st.sampled_from([(), ("tp",), (None, "tp")])] * 2),
    memory=st.sampled_from([1000, "1M"]),
)
def test_a_cast_rides_on_any_reshard(source, target, cuts, memory):
    state = {name: (np.arange(96).reshape(12, 8) + at).astype(source) for at, name in enumerate("ab")}
    before, after = ({name: lm.Layout(lm.Mesh({"tp": 2}), dims) for name in state} for dims in cuts)
    converted(state, dst=before)
    checkpoint.reshard("out", "cast", dst=after, dtype=target, memory=memory, overwrite=True)
    assert described(checkpoint.load("cast")) == described({name: state[name].astype(target) for name in state})


def test_integers_quantised_weights_and_their_scales_keep_their_bits():
    kept = {
        "ids": np.arange(3),
        "proj.weight": MASTER.astype(ml_dtypes.float8_e4m3fn),
        "proj.weight_scale_inv": MASTER,
        "proj.scale": MASTER,
        "gate.weight": MASTER,
    }
    got = converted({**kept, "norm.scale": MASTER, "proj.bias": MASTER}, dtype="bfloat16", keep_dtype=["gate.*"])
    cast = dict.fromkeys(["norm.scale", "proj.bias"], MASTER.astype(BFLOAT16))
    assert described(got) == described(kept | cast)


def test_an_overflow_names_its_tensor(capsys):
    values = {"a": [1, np.inf], "b": [1, 7e4], "c": [np.nan, 65504]}
    save_file({name: np.array(own, "float32") for name, own in values.items()}, "model.safetensors")
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        assert main(["reshard", "model.safetensors", "out", "--dtype", "float16", "--keep-dtype", "d"]) == 0
    said = capsys.readouterr().err
    assert "finite values of 'b' became infinite in the cast to float16" in said
    assert "--keep-dtype 'd' matches nothing" in said


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype is 'int8', but must be one of bfloat16"),
        ({"keep_dtype": ["w"]}, "give --dtype too"),
        ({"only": "momentum"}, "run: the checkpoint has no 'momentum'; it has 'weights', 'master'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(LayoutError, match=message):
        converted(RUN, **options)


def test_an_overflow_is_named_though_the_tensor_is_then_fused():
    checkpoint.save("run", {"a": np.ones((2, 2), "float32"), "b": np.full((2, 2), 1e6, "float32")})
    steps = '{ fuse = ["a", "b"], into = "ab", dim = 1 }, { reshape = "ab", from = [2, 4], to = [8] }'
    rules = put("rules.toml", f"version = 2\ntransform = [{steps}]")
    with pytest.warns(UserWarning, match="of 'b' became infinite"):
        checkpoint.reshard("run", "out", dtype="float16", dst=rules)


@pytest.mark.parametrize("format", ["dcp", "deepspeed"])
def test_a_cast_of_the_state_that_a_trainer_resumes_from_is_named(format):
    checkpoint.save("run", RUN)
    with pytest.warns(UserWarning, match=r"rounds the optimizer's state.*--keep-dtype 'optimizer\.\*'"):
        checkpoint.reshard("run", "out", format=format, dtype="float16")
    checkpoint.reshard("run", "kept", format=format, dtype="float16", keep_dtype=["optimizer.*"])
    checkpoint.reshard("kept", "moments", only="exp_avg_sq")
    assert described(checkpoint.load("moments")) == described({"w": MASTER**2})


@pytest.mark.filterwarnings("ignore")
def test_a_tied_weight_keeps_its_master_through_a_merge():
    deepspeed_files.save("run", stage=2, ranks=2)
    checkpoint.reshard("run", "merged")
    checkpoint.reshard("merged", "masters", only="master")
    masters = described(checkpoint.load("masters"))
    assert masters["head.weight"] == masters["embed.weight"]
    assert masters["head.weight"][0] == np.float32

    rules = put("rules.toml", 'version = 2\ntransform = [{ transpose = "model.head.weight" }]')
    checkpoint.reshard("run", "untied", dst=rules)
    checkpoint.reshard("untied", "theirs", only="master")
    assert checkpoint.load("theirs")["head.weight"].shape == (3, 7)


def test_a_head_that_the_type_ties_by_default_gets_its_name_for_a_trainer():
    config = small_models.configuration("gemma", tie_word_embeddings=True)
    weights = small_models.weights_of(config)
    del config["tie_word_embeddings"]
    checkpoint.reshard(small_models.save("gemma", config, weights), "run", format="dcp")
    assert np.array_equal(checkpoint.load("run")["model.lm_head.weight"], weights["model.embed_tokens.weight"])


def test_an_export_names_a_head_that_was_trained_apart_from_its_tie():
    config = small_models.configuration()
    weights = small_models.weights_of(config)
    config["tie_word_embeddings"] = True
    with pytest.warns(UserWarning, match="but they differ"):
        checkpoint.reshard(small_models.save("apart", config, weights), "a", format="huggingface")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    checkpoint.reshard(small_models.save("tied", config, weights), "b", format="huggingface")


def test_the_advice_to_skip_a_stray_weight_matches_its_name_in_the_trainers_tree():
    config = small_models.configuration()
    weights = small_models.weights_of(config)
    checkpoint.save("run", {"model": weights | {"model.stray": np.ones(3, "float32")}, "step": 1})
    export = partial(checkpoint.reshard, "run", "out", format="huggingface", model=small_models.save("base", config))
    with pytest.raises(lm.LayoutError, match="--skip '") as refusal:
        export()
    export(skip=re.findall(r"--skip '(.*?)'", str(refusal.value)))
    assert checkpoint.inspect("out").tensors.keys() == weights.keys()
