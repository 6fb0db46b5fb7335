"""Exporting a trainer's run, as whole processes with start-up. It takes 21 GB of disk under pytest's `--basetemp`."""

import json
import shutil
import sys

import numpy as np
import pytest

from bench.processes import LAYOUTMATH, best_of, measure, report_peak
from bench.test_checkpoint_torch import CONVERT
from layoutmath import checkpoint
from tests.peers import checkpoint_jobs

HIDDEN, INNER, VOCABULARY = 1024, 2816, 32000
EXPORT = [*LAYOUTMATH, "reshard", "distcp", "out", "--format", "huggingface", "--model", "model"]
CAST = [*LAYOUTMATH, "reshard", "model", "out", "--dtype", "bfloat16"]


def make_llama(folder, gigabytes):
    """In float32, as `model/`. A layer takes 51 MB."""
    values = np.random.default_rng(0).standard_normal(VOCABULARY * HIDDEN, np.float32)
    shapes = {"model.embed_tokens": (VOCABULARY, HIDDEN), "lm_head": (VOCABULARY, HIDDEN), "model.norm": (HIDDEN,)}
    layer = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (INNER, HIDDEN), "mlp.up_proj": (INNER, HIDDEN), "mlp.down_proj": (HIDDEN, INNER)}
    layer |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    layers = int(np.ceil((gigabytes - 0.26) / 0.051))
    shapes |= {f"model.layers.{number}.{name}": shape for number in range(layers) for name, shape in layer.items()}
    weights = {f"{name}.weight": values[: np.prod(shape)].reshape(shape) for name, shape in shapes.items()}
    checkpoint.save(folder / "saved", weights)
    (folder / "saved/rank_0").rename(folder / "model")
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": VOCABULARY, "num_attention_heads": 16}
    (folder / "model/config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": layers, **sizes}))


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def test_a_distributed_checkpoint_to_transformers(folder, report):
    make_llama(folder, 1)
    checkpoint_jobs.launch(checkpoint_jobs.save_model, 2, folder, "model/model.safetensors")
    copying = ["sh", "-c", "cp -r distcp out && sync"]
    theirs, copy, ours = best_of(folder, [sys.executable, "-c", CONVERT], copying, EXPORT)
    checkpoint.verify(folder / "out", folder / "model")
    work, peer = "1 GB, DCP to Hugging Face", "torch's dcp_to_torch_save"
    report(work, ours.seconds, theirs.seconds, beside=peer, faster=6)
    report(work, ours.seconds, copy.seconds, beside="cp -r and sync")  # torch's tool does not wait for the disk
    report(f"peak memory, {work}", ours.peak, theirs.peak, beside=peer, faster=10, unit="bytes")


def test_a_cast(folder, report):
    make_llama(folder, 1)
    copy, ours = best_of(folder, ["sh", "-c", "cp -r model out && sync"], CAST)
    assert not checkpoint.diff(folder / "out", folder / "model", rtol=2**-8)
    report("1 GB, float32 to bfloat16", ours.seconds, copy.seconds, beside="cp -r and sync", at_most=1)


@pytest.mark.parametrize("gigabytes", [1, 10])
def test_peak_memory(folder, report, gigabytes):
    """The source is our own Distributed Checkpoint, since torch would hold all of it in memory to write one."""
    make_llama(folder, gigabytes)
    report_peak(report, f"{gigabytes} GB, float32 to bfloat16", measure(folder, CAST).peak)
    shutil.rmtree(folder / "out")
    checkpoint.reshard(folder / "model", folder / "distcp", format="dcp")
    (folder / "model/model.safetensors").unlink()
    report_peak(report, f"{gigabytes} GB, DCP to Hugging Face", measure(folder, EXPORT).peak)
