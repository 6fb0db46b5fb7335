"""The real megatron-core loads what we write, computes what transformers does, and saves what we read back."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from layoutmath import checkpoint
from layoutmath.cli import main

TOKENS = [3, 14, 15, 9, 26, 5, 35, 8]
SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 8}
SIZES |= {"vocab_size": 50, "intermediate_size": 48}
MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# What each family has beyond those sizes, and how Megatron runs it.
FAMILIES = {
    "Qwen2": ({"tie_word_embeddings": True}, {"ranks": 2, "tp": 2}),
    "Mixtral": ({"num_local_experts": 4}, {"ranks": 2, "ep": 2}),
    "Qwen2Moe": (MIXTURE | {"shared_expert_intermediate_size": 24}, {"ranks": 2, "ep": 2}),
    "Qwen3Moe": (MIXTURE | {"mlp_only_layers": [0], "norm_topk_prob": True}, {"ranks": 2, "ep": 2}),
}
TRAINED = {"Llama": ({}, {"ranks": 4, "tp": 2}), "Qwen3Moe": (MIXTURE, {"ranks": 2, "ep": 2})}
SHARDING_TYPES = ["fully_reshardable", "dp_reshardable"]


def small_model(family, settings):
    """Norms and biases differ from each other too, so that none can pass for another."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**SIZES, **settings))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, float(parameter.ndim == 1), 0.2)
    return model


def after_steps(family, steps):
    """A model and its optimizer, whose groups are as Megatron makes them."""
    model = small_model(family, TRAINED[family][0])
    groups = [
        {
            "params": [named for named in model.named_parameters() if (named[1].ndim > 1) == decays],
            "weight_decay": decay,
        }
        for decays, decay in ((True, 0.1), (False, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.9), eps=1e-4)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.tensor([TOKENS]), labels=torch.tensor([TOKENS])).loss.backward()
        optimizer.step()
    return model, optimizer


def save_run(path, family, steps):
    model, optimizer = after_steps(family, steps)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    model.config.save_pretrained(path.parent / "model")


def convert(source, output, *flags):
    assert main(["reshard", *map(str, (source, output, "--format", *flags))]) == 0


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has a folder for each job: its `model`, that as `megatron`, and what `megatron_job` made of it."""
    folder, jobs = tmp_path_factory.mktemp("megatron"), [{"name": "SmolLM2", "ranks": 3, "tp": 3}]
    patterns = ["*.json", "model.safetensors", "merges.txt"]
    hub = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns, ignore_patterns="onnx/*")
    (folder / "SmolLM2").mkdir()
    (folder / "SmolLM2/model").symlink_to(hub)
    for family, (settings, parallel) in FAMILIES.items():
        small_model(family, settings).save_pretrained(folder / family / "model")
        jobs.append({"name": family, **parallel})
    for job in jobs:
        convert(folder / job["name"] / "model", folder / job["name"] / "megatron", "megatron")
    for family, (_, parallel) in TRAINED.items():
        (own := folder / f"trained{family}").mkdir()
        save_run(own / "run.pt", family, 2)
        convert(own / "run.pt", own / "megatron", "megatron", "--model", own / "model")
        jobs.append({"name": own.name, "saves": SHARDING_TYPES, **parallel})

    (folder / "jobs.json").write_text(json.dumps([job | {"tokens": TOKENS} for job in jobs]))
    env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    env |= {"TORCHDYNAMO_DISABLE": "1", "PYTHONWARNINGS": "ignore"}
    command = [sys.executable, Path(__file__).with_name("megatron_job.py"), "jobs.json"]
    subprocess.run(command, cwd=folder, env=os.environ | env, check=True, timeout=220)
    return folder


@pytest.mark.parametrize("name", ["SmolLM2", *FAMILIES])
def test_megatron_computes_the_logits_of_transformers(folder, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / name / "model", dtype=torch.float32)
    expected = model(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(torch.load(folder / name / "logits.pt"), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", ["SmolLM2", *FAMILIES])
def test_what_megatron_saves_comes_back_bit_for_bit(folder, name):
    """Megatron ran in float32, which holds every bfloat16."""
    own, dtype = folder / name, "bfloat16" if name == "SmolLM2" else "float32"
    convert(own / "saved", own / "back", "huggingface", "--model", own / "model", "--dtype", dtype)
    checkpoint.verify(own / "back", own / "model")


@pytest.mark.parametrize("family", TRAINED)
@pytest.mark.parametrize("sharding_type", SHARDING_TYPES)
def test_megatron_takes_the_next_step_of_torchs_run(folder, family, sharding_type):
    own = folder / f"trained{family}"
    save_run(own / "next.pt", family, 3)
    checkpoint.reshard(own / "next.pt", own / "next", format="megatron", model=own / "model", overwrite=True)
    for kind in ("weights", "master", "exp_avg", "exp_avg_sq"):
        for source in ("next", sharding_type):
            options = {"format": "huggingface", "only": kind, "model": own / "model", "overwrite": True}
            checkpoint.reshard(own / source, own / f"{source} {kind}", **options)
        assert not checkpoint.diff(own / f"next {kind}", own / f"{sharding_type} {kind}", atol=2e-5, rtol=1e-4)
