"""Shipped rules on small models: experts, stages, what is missing, and what `--explain` tells."""

import json
import os

import numpy as np
import pytest

from layoutmath import checkpoint
from layoutmath.checkpoint.api.conversion import counting
from layoutmath.cli import main
from tests.checkpoint.files import SAMPLES, arange, assert_same, put, read_ranks, refused, write

CONFIG = {"model_type": "qwen3_moe", "hidden_size": 4, "num_attention_heads": 2, "num_hidden_layers": 2}
CONFIG |= {"num_experts": 12, "moe_intermediate_size": 6, "tie_word_embeddings": False}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def expert(layer, number):
    return f"model.layers.{layer}.mlp.experts.{number}.up_proj.weight"


def experts(layers=2):
    return {expert(layer, n): arange(6, 4, start=1000 * layer + 50 * n) for layer, n in np.ndindex(layers, 12)}


def model(arrays, **config):
    put("model/config.json", json.dumps(CONFIG | config))
    return write("model/model.safetensors", arrays).parent


def test_experts_that_are_stored_apart_are_dealt_out():
    arrays = experts()
    checkpoint.reshard(model(arrays), "out", dst="pp=2,ep=5,tp=2")
    groups = [range(0, 3), range(3, 6), range(6, 8), range(8, 10), range(10, 12)]
    for found, (stage, group, half) in zip(read_ranks("out"), np.ndindex(2, 5, 2), strict=True):
        names = [expert(stage, number) for number in groups[group]]
        assert_same(found, {name: np.split(arrays[name], 2)[half] for name in names})
    os.remove("out/layoutmath.json")
    assert_same(checkpoint.load("out", src="pp=2,ep=5,tp=2"), arrays)


def test_a_prediction_layer_follows_the_last():
    checkpoint.reshard(model(experts(3), model_type="deepseek_v3", num_nextn_predict_layers=1), "out", dst="pp=2")
    assert [len(rank) for rank in read_ranks("out")] == [12, 24]


@pytest.mark.parametrize("name", [EMBEDDING, HEAD])
def test_a_tied_matrix_reaches_both_ends_under_either_name(name):
    source = model(experts(3) | {name: arange(10, 4)}, tie_word_embeddings=True, num_hidden_layers=3)
    checkpoint.reshard(source, "out", dst="pp=3")
    assert [name in rank for rank in read_ranks("out")] == [True, False, True]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({expert(1, number): None for number in range(12)}, ["has 2 layers", "no tensor is of layer 1"]),
        ({expert(1, 10): None}, ["has 12 experts", "layer 1 lacks expert 10"]),
        ({expert(1, 12): arange(6, 4)}, [expert(1, 12), "has 12 experts"]),
        ({expert(2, 0): arange(6, 4)}, [expert(2, 0), "has 2 layers"]),
        ({expert(1, 11): arange(4, 6)}, [expert(1, 11), "should be (6, 4), not (4, 6)"]),
        ({"model.layers.0.self_attn.q_proj.weight": arange(8, 4)}, ["q_proj", "should be (4, 4)"]),
        ({"model.layers.0.mystery.weight": arange(4)}, ["mystery", "no rule matches it"]),
    ],
)
def test_what_does_not_fit_the_configuration_is_refused(change, words):
    arrays = {name: array for name, array in (experts() | change).items() if array is not None}
    with refused(*words):
        checkpoint.reshard(model(arrays), "out", dst="pp=2,ep=2")


def test_an_adapter_need_not_have_every_layer():
    prefix = "base_model.model.model.layers.1.self_attn.o_proj"
    arrays = {f"{prefix}.lora_A.weight": arange(3, 4), f"{prefix}.lora_B.weight": arange(4, 3)}
    put("adapter/adapter_config.json", '{"r": 3}')
    write("adapter/adapter_model.safetensors", arrays)
    checkpoint.reshard("adapter", "out", dst="pp=2,tp=2", model=model({}))
    assert_same(read_ranks("out")[3], arrays | {f"{prefix}.lora_A.weight": arange(3, 4)[:, 2:]})


def test_explain(capsys):
    source = model(experts() | {EMBEDDING: arange(5, 4)})
    assert main(["reshard", str(source), "out", "--to", "pp=2,ep=2,tp=2", "--dry-run", "--explain", "--quiet"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "model.embed_tokens.weight: 1 tensor, float32 (5, 4)",
        "  rule   '*embed_tokens*', rule 2 in llama.toml",
        "  cut    dim 0 by Cut('tp', uneven='ceil')",
        "  bytes  48 B (30.0%) on each of ranks 0, 2",
        "  bytes  32 B (20.0%) on each of ranks 1, 3",
        "model.layers.*.mlp.experts.*.up_proj.weight: 24 tensors, float32 (6, 4)",
        "  rule   '*layers.{layer}.mlp.experts.{expert}.up_proj*', rule 1 of block mlp in blocks.toml",
        "  cut    dim 0 by Cut('tp', uneven='ceil')",
        "  bytes  288 B (12.5%) on each of ranks 0-7",
        "in all",
        "  bytes  336 B (13.6%) on each of ranks 0, 2",
        "  bytes  320 B (13.0%) on each of ranks 1, 3",
        "  bytes  288 B (11.7%) on each of ranks 4-7",
    ]
    assert not os.path.exists("out")


@pytest.mark.parametrize("rank", [None, 3])
def test_a_dry_run_counts_equal_large_tensors_as_the_run_reads_them(monkeypatch, rank):
    arrays = {name.replace("up_", "down_"): arange(64, 64) for name in experts()} | {EMBEDDING: arange(8, 64)}
    source, options = model(arrays, hidden_size=64, moe_intermediate_size=64), {"memory": "16K", "rank": rank}
    monkeypatch.setattr(counting, "BUFFER", 16_000)
    counted = checkpoint.reshard(source, "out", dst="ep=2,tp=2", dry_run=True, **options)
    assert counted == checkpoint.reshard(source, "out", dst="ep=2,tp=2", **options)


def test_the_sample_of_version_2():
    arrays = {"embed": arange(5, 3), "layers.0.w": arange(3, 2)}
    for layer in (0, 1):
        arrays |= {f"layers.{layer}.gate": arange(4, 3, start=layer), f"layers.{layer}.up": arange(4, 3, start=50)}
        arrays |= {f"layers.{layer}.experts.{number}": arange(2, start=number) for number in (0, 1)}
    checkpoint.reshard(write("a.safetensors", arrays), "out", dst=SAMPLES / "rules-v2.toml")
    expected = {
        "embed": np.vstack([arrays["embed"][3:], np.zeros((1, 3), np.float32)]),
        "layers.0.mlp.fc1.weight": np.vstack([arrays["layers.1.gate"][2:], arrays["layers.1.up"][2:]]),
        "layers.0.experts": arange(1, 2, start=1),
    }
    assert_same(read_ranks("out")[3], expected)
    assert_same(checkpoint.load("out", src=SAMPLES / "rules-v2.toml"), arrays)
