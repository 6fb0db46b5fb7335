"""Megatron's checkpoints, both ways. `tests/peers/test_megatron.py` has the real megatron-core judge them."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from layoutmath import checkpoint
from tests.checkpoint import megatron_files, small_models
from tests.checkpoint.containers.archives import torch_save
from tests.checkpoint.files import assert_same, known, put, read, refused
from tests.checkpoint.megatron_files import STEP, layer_on_rank, stage_on_rank
from tests.checkpoint.small_models import configuration, weights_of

LLAMA = configuration()
WEIGHTS = weights_of(LLAMA)
STATES = {"param": WEIGHTS, "exp_avg": weights_of(LLAMA, 100_000), "exp_avg_sq": weights_of(LLAMA, 200_000)}
QKV = "self_attention.linear_qkv.weight"


def exported(source, config=LLAMA, **options):
    model = small_models.save("base", config)
    checkpoint.reshard(source, "exported", format="huggingface", model=model, overwrite=True, **options)
    return read("exported")


def imported(config=LLAMA, weights=WEIGHTS, **options):
    checkpoint.reshard(small_models.save("model", config, weights), "imported", format="megatron", **options)
    return checkpoint.load("imported")


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        (LLAMA, {"tp": 2, "pp": 2}),
        (configuration("qwen2", num_hidden_layers=4, tie_word_embeddings=True), {"pp": 2, "vpp": 2}),
        (configuration("mixtral"), {"ep": 2}),
        (configuration("qwen3_moe", mlp_only_layers=[0]), {"tp": 2, "ep": 2, "pp": 2}),
    ],
)
def test_rank_folders_go_to_transformers_also_by_way_of_torch_dist(config, sizes):
    weights = weights_of(config)
    megatron_files.save("run", weights, config, **sizes)
    assert_same(exported("run", config, memory=1024), weights)
    checkpoint.reshard("run", "dist", format="megatron")
    assert_same(exported("dist", config), weights)


def test_layers_and_experts_are_written_in_stacks():
    config = configuration("qwen3_moe")
    weights = weights_of(config)
    written, layers = imported(config, weights), [layer_on_rank(weights, config, layer) for layer in range(2)]
    experts = [[own[f"mlp.experts.local_experts.{at}.linear_fc1.weight"] for at in range(4)] for own in layers]
    assert np.array_equal(written["decoder.layers.mlp.experts.experts.linear_fc1.weight"], experts)
    assert np.array_equal(written[f"decoder.layers.{QKV}"], [own[QKV] for own in layers])
    for norm in ("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight"):  # with Transformer Engine, or not
        assert np.array_equal(written[f"decoder.layers.{norm}"], [own["pre_mlp_layernorm.weight"] for own in layers])
    assert Path("imported/latest_checkpointed_iteration.txt").read_text() == "release"
    checkpoint.reshard("imported", "back", format="huggingface")  # the configuration has come along
    assert_same(read("back"), weights)


def test_unlike_layers_are_written_apart():
    config = configuration("qwen3_moe", mlp_only_layers=[1])
    written = imported(config, weights_of(config))
    assert f"decoder.layers.1.{QKV}" in written and written["content_metadata"]["non_homogeneous_layers"]


def test_experts_that_transformers_has_stacked_in_memory():
    config = configuration("qwen3_moe", num_hidden_layers=1)
    weights = weights_of(config)
    stacked, experts = (
        {name: array for name, array in weights.items() if ".experts." not in name},
        "model.layers.0.mlp.experts",
    )
    gate, up, down = (
        [weights[f"{experts}.{at}.{part}_proj.weight"] for at in range(4)] for part in ("gate", "up", "down")
    )
    imported(
        config, stacked | {f"{experts}.gate_up_proj": np.hstack([gate, up]), f"{experts}.down_proj": np.array(down)}
    )
    assert_same(exported("imported", config), weights)


@pytest.mark.parametrize("order", [reversed, list, lambda arrays: arrays[3:] + arrays[:3]])
def test_flat_state_is_named_by_its_masters_in_whatever_order(order):
    megatron_files.save("run", WEIGHTS, LLAMA, tp=2, pp=2, states=STATES, order=order)
    assert_same(exported("run", only="exp_avg"), STATES["exp_avg"])
    checkpoint.reshard("run", "dist", format="megatron")
    assert Path("dist/latest_checkpointed_iteration.txt").read_text() == "7"
    assert_same(exported("dist", only="exp_avg_sq"), STATES["exp_avg_sq"])


@pytest.mark.parametrize("fault", ["have the same values", "has the values of no weight"])
def test_flat_state_that_cannot_be_proven_is_refused_and_the_weights_are_not(fault):
    weights, masters = dict(WEIGHTS), dict(WEIGHTS)
    masters["model.norm.weight"] = WEIGHTS["model.layers.0.input_layernorm.weight"]
    if fault == "have the same values":
        weights = masters
    else:
        masters["model.norm.weight"] = -masters["model.norm.weight"]
    megatron_files.save("run", weights, LLAMA, states=STATES | {"param": masters})
    for options in ({"only": "master"}, {"only": "exp_avg"}, {"format": "megatron"}):
        with refused("order cannot be proven", fault, "--only weights"):
            checkpoint.reshard("run", "out", **options)
    assert_same(exported("run"), weights)


@pytest.mark.filterwarnings("ignore:safetensors cannot hold")
def test_flat_state_in_other_files_is_no_weight_and_is_not_passed_over():
    megatron_files.save("run", WEIGHTS, LLAMA, states=STATES)
    checkpoint.reshard("run", "merged")
    for source in ("run", "merged"):
        checkpoint.reshard(source, f"weights of {source}", only="weights")
    checkpoint.verify("weights of run", "weights of merged")
    for options in ({"only": "master"}, {"format": "dcp"}):
        with refused("flat buffers", "convert those"):
            checkpoint.reshard("merged", "out", **options)


def test_the_run_keeps_its_place_in_the_data():
    megatron_files.save("run", WEIGHTS, LLAMA, states=STATES)
    put(f"run/{STEP}/train_state.pt", torch_save({"consumed_train_samples": np.array(56), "release": False}))
    checkpoint.reshard("run", "dist", format="megatron")
    assert checkpoint.inspect("dist").values["args"]["consumed_train_samples"] == 56


def test_masters_that_are_only_remainders_are_refused():
    megatron_files.save("run", WEIGHTS, LLAMA, states=STATES, use_precision_aware_optimizer=True, bf16=True)
    checkpoint.reshard("run", "dist", format="megatron")
    with refused("low bits of its masters"):
        checkpoint.reshard("dist", "out", only="master")


def test_another_trainer_gets_the_names_of_transformers_if_there_is_a_configuration():
    config = configuration(tie_word_embeddings=True)
    states = {kind: weights_of(config, start) for kind, start in (("param", 1), ("exp_avg", 10**5))}
    megatron_files.save("run", states["param"], config, tp=2, states=states)
    checkpoint.reshard("run", "out", format="dcp", model=small_models.save("base", config))
    written, embedding = checkpoint.load("out"), "model.embed_tokens.weight"
    assert np.array_equal(written["model.lm_head.weight"], states["param"][embedding])
    assert np.array_equal(written[f"optimizer.state.{embedding}.exp_avg"], states["exp_avg"][embedding])
    assert written[f"optimizer.state.{embedding}.step"] == 7
    assert set(written["optimizer.param_groups.1.params"]) == {name for name in states["param"] if "norm" in name}
    with pytest.warns(UserWarning, match="the names stay Megatron's"):
        checkpoint.reshard("run", "unmapped", format="dcp")


def adamw_run(*groups):
    state = {name: {kind: STATES[kind][name] for kind in ("exp_avg", "exp_avg_sq")} | {"step": 7} for name in WEIGHTS}
    settings = {"lr": 0.5, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.25}
    optimizer = {"state": state, "param_groups": [settings | group for group in groups]}
    small_models.save("base", LLAMA)
    return put("run.pt", torch_save({"model": WEIGHTS, "optimizer": optimizer}))


def test_another_trainers_optimizer_follows_its_parameters():
    matrices, vectors = ([name for name, array in WEIGHTS.items() if array.ndim == ndim] for ndim in (2, 1))
    run = adamw_run({"params": vectors, "weight_decay": 0.0}, {"params": matrices})
    with pytest.warns(UserWarning, match="resume with --lr 0.5 --min-lr 0.0"):
        checkpoint.reshard(run, "out", format="megatron", model="base")
    written = checkpoint.load("out")
    for kind, table in STATES.items():
        layers = [layer_on_rank(table, LLAMA, layer)[QKV] for layer in range(2)]
        assert np.array_equal(written[f"optimizer.state.{kind}.decoder.layers.{QKV}"], layers)
    groups = [(group["weight_decay"], group["lr"], group["step"]) for group in written["optimizer.param_groups"]]
    assert (groups, written["iteration"]) == ([(0.25, 0.5, 7), (0.0, 0.5, 7)], 7)


def test_groups_that_megatron_does_not_have_are_named():
    with pytest.warns(UserWarning, match="weight decay.*input_layernorm"):
        checkpoint.reshard(adamw_run({"params": list(WEIGHTS)}), "out", format="megatron", model="base")
    first, *others = WEIGHTS
    with refused("not one lr", "--only weights"):
        run = adamw_run({"params": [first], "lr": 0.1}, {"params": others})
        checkpoint.reshard(run, "other", format="megatron", model="base")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (configuration(num_attention_heads=8, num_key_value_heads=4, head_dim=2), "4 attention heads in 2 groups"),
        (configuration(num_hidden_layers=3), "3 layers"),
        (configuration(tie_word_embeddings=True), "ties the head"),
        (configuration("qwen2"), "has biases"),
        (configuration("qwen3"), "norms its queries"),
        (configuration("gemma"), "known for llama"),
        (configuration(intermediate_size=6), "should be"),
    ],
)
def test_another_models_configuration_is_refused(config, words):
    with refused(words):
        exported(megatron_files.save("run", WEIGHTS, LLAMA), config)
    assert not os.path.exists("exported")


def test_settings_that_no_weight_shows():
    megatron_files.save("run", WEIGHTS, LLAMA, rotary_base=500_000)
    with pytest.warns(UserWarning, match="rotary_base = 500000, but config.json has rope_theta = 10000"):
        exported("run", LLAMA | {"rope_parameters": {"rope_theta": 10_000}})
    with refused("rotary_interleaved"):
        exported(megatron_files.save("pairs", WEIGHTS, LLAMA, rotary_interleaved=True))


@pytest.mark.parametrize(
    ("config", "more", "words"),
    [
        (configuration("gemma"), {}, "known for llama"),
        (configuration(tie_word_embeddings=True), {}, "but they differ"),
        (LLAMA, {"score.weight": np.ones((2, 8), "float32")}, "no place for 'score.weight'"),
        (LLAMA, {"lm_head.weight": np.ones((11, 8), "int8")}, "no quantised weights"),
        (LLAMA, {"model.layers.1.mlp.down_proj.weight": None}, "layer 1 lacks 'mlp.linear_fc2.weight'"),
        (LLAMA, {"model.layers.1.self_attn.k_proj.weight": None}, "no 'model.layers.1.self_attn.k_proj.weight'"),
    ],
)
def test_what_megatron_would_not_run_is_not_written(config, more, words):
    with refused(words):
        imported(config, {name: array for name, array in (WEIGHTS | more).items() if array is not None})


def test_fp8_is_dequantised_on_the_way():
    name, quantization = "model.layers.0.mlp.down_proj.weight", {"quant_method": "fp8", "weight_block_size": [4, 4]}
    quantised = {
        name: np.full((8, 12), 3, known("float8_e4m3fn")),
        f"{name}_scale_inv": np.full((2, 3), 0.5, "float32"),
    }
    written = imported(
        LLAMA | {"quantization_config": quantization}, WEIGHTS | quantised, dequantize=True, dtype="float32"
    )
    assert (written["decoder.layers.mlp.linear_fc2.weight"][0] == 1.5).all()
    assert "quantization_config" not in json.loads(Path("imported/config.json").read_text())


def test_an_output_is_replaced_but_a_trainers_other_steps_never_are():
    imported()
    imported(overwrite=True)
    put(f"imported/{STEP}/common.pt", "another step")
    with refused("never replaced", STEP):
        imported(overwrite=True)


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "common.pt", "metadata.json"])
def test_a_truncated_file_of_torch_dist_is_named(name):
    imported()
    os.truncate(f"imported/release/{name}", os.path.getsize(f"imported/release/{name}") // 2)
    with refused(name):
        exported("imported")


def test_a_missing_rank_and_ranks_of_two_saves():
    megatron_files.save("run", WEIGHTS, LLAMA, tp=2, pp=2)
    megatron_files.save("other", STATES["exp_avg"], LLAMA, tp=2, pp=2)
    shutil.rmtree(f"run/{STEP}/mp_rank_01_001")
    with refused("rank 1 on stage 1 is missing"):
        checkpoint.inspect("run")
    shutil.copytree(f"other/{STEP}/mp_rank_01_001", f"run/{STEP}/mp_rank_01_001")
    with refused("mp_rank_00_001", "mp_rank_01_001", "different saves"):
        checkpoint.inspect("run")


def test_the_tracker_names_the_step_and_a_step_can_be_named():
    megatron_files.save("run", WEIGHTS, LLAMA)
    os.makedirs("run/iter_0000009/mp_rank_00")  # whose save has only begun
    checkpoint.reshard("run", "out", only="weights")
    assert_same(read("out"), stage_on_rank(WEIGHTS, LLAMA, (0, 1)))
    put("run/latest_checkpointed_iteration.txt", "8")
    with refused("names iter_0000008, which is not there"):
        checkpoint.inspect("run")
    assert_same(exported(f"run/{STEP}"), WEIGHTS)


def test_another_tools_metadata_json_is_not_taken_for_megatrons():
    put(Path(small_models.save("model", LLAMA, WEIGHTS), "metadata.json"), json.dumps([1]))
    assert checkpoint.inspect("model").format == "safetensors"


def test_the_advice_for_splitting_a_run_leads_to_its_export():
    imported()
    with refused("no rule matches it, or most of the others", "--format huggingface"):
        checkpoint.reshard("imported", "split", dst="tp=2", only="weights")
    with refused("leave out --rank"):
        checkpoint.reshard("imported", "split", format="megatron", rank=0)
