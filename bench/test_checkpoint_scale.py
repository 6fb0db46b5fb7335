"""Checkpoints with very many tensors, ranks or rules, and the real GPT-2 beside the plainest ways to move its bytes."""

import json
import shutil
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import save_file

import layoutmath as lm
from bench.processes import LAYOUTMATH, best_of, measure
from layoutmath import checkpoint

LAYERS, EXPERTS = 60, 512  # with three matrices each, DeepSeek-V3's count of tensors
RULES = """
mesh.tp = 8
[[rule]]
match = ["*.gate_proj.weight", "*.up_proj.weight"]
dims = ["tp"]
[[rule]]
match = "*.down_proj.weight"
dims = [[], "tp"]
"""
SCRIPT = """
import glob, os, numpy as np
from safetensors.numpy import load_file, save_file
for rank in range(8):
    os.makedirs(f"out/rank_{rank}")
for path in sorted(glob.glob("model/*.safetensors")):
    parts = {name: np.split(array, 8, int("down_proj" in name)) for name, array in load_file(path).items()}
    for rank in range(8):
        shards = {name: np.ascontiguousarray(own[rank]) for name, own in parts.items()}
        save_file(shards, f"out/rank_{rank}/{os.path.basename(path)}")
"""


def make_experts(folder, experts=EXPERTS):
    (folder / "model").mkdir(parents=True)
    (folder / "rules.toml").write_text(RULES)
    matrix, homes = np.arange(256, dtype=np.float16).reshape(16, 16), {}
    for layer in range(LAYERS):
        names = [
            f"model.layers.{layer}.mlp.experts.{expert}.{kind}_proj.weight"
            for expert in range(experts)
            for kind in ("gate", "up", "down")
        ]
        file = f"model-{layer + 1:05}-of-{LAYERS:05}.safetensors"
        save_file(dict.fromkeys(names, matrix), folder / "model" / file)
        homes |= dict.fromkeys(names, file)
    (folder / "model/model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    checkpoint.reshard(folder / "model", folder / "split", dst=folder / "rules.toml")


def test_many_small_tensors(tmp_path, report):
    commands = [*LAYOUTMATH, "reshard", "model", "out", "--to", "rules.toml"], [*LAYOUTMATH, "reshard", "split", "out"]
    make_experts(tmp_path)
    script, *costs = best_of(tmp_path, [sys.executable, "-c", SCRIPT], *commands)
    checkpoint.verify(tmp_path / "model", tmp_path / "out")
    make_experts(tmp_path / "quarter", EXPERTS // 4)
    for verb, command, cost, target in zip(("split", "merge"), commands, costs, (0.5, 0.75), strict=True):
        work = f"{verb} 92,160 tensors of 16x16, tp=8"
        report(work, cost.seconds, script.seconds, beside="a safetensors and NumPy script that splits", at_most=target)
        report(f"peak memory to {work}", cost.peak, 250e6, beside="250 MB", at_most=1, unit="bytes")
        quarter = measure(tmp_path / "quarter", command).peak
        report(f"peak memory to {work}", cost.peak, quarter, beside="a quarter of the tensors", at_most=4, unit="bytes")


def test_rows_to_columns_on_many_ranks(tmp_path, report):
    checkpoint.save(tmp_path / "whole", {"w": np.ones((640, 640), np.float32)})
    checkpoint.reshard(tmp_path / "whole", tmp_path / "rows", dst={"w": lm.Layout(lm.Mesh({"p": 640}), ("p",))})
    (tmp_path / "columns.toml").write_text('mesh.p = 640\ndefault.dims = [[], "p"]')
    ours, copy, idle = best_of(
        tmp_path,
        [*LAYOUTMATH, "reshard", "rows", "out", "--to", "columns.toml"],
        ["sh", "-c", "cp -r rows out && sync out/*/*"],
        [*LAYOUTMATH, "reshard", "whole", "out"],
    )
    work = "one tensor, rows to columns, 640 ranks to 640"
    report(f"CPU time for {work}", ours.cpu_seconds, copy.cpu_seconds, beside="cp -r and sync of each file")
    report(f"peak memory for {work}", ours.peak, idle.peak, beside="copying it on one rank", at_most=1.25, unit="bytes")


def test_a_rule_for_each_tensor(tmp_path, report):
    def seconds(count):
        folder = tmp_path / str(count)
        checkpoint.save(folder / "model", {f"block{number}.w": np.ones(2) for number in range(count)})
        rules = "".join(f'[[rule]]\nmatch = "block{number}.w"\ndims = ["p"]\n' for number in range(count))
        (folder / "rules.toml").write_text("mesh.p = 2\n" + rules)
        times = []
        for _ in range(3):
            start = time.process_time()
            checkpoint.reshard(folder / "model", folder / "out", dst=folder / "rules.toml", dry_run=True)
            times.append(time.process_time() - start)
        return min(times)

    report("5,000 rules for 5,000 tensors", seconds(5000), seconds(500), beside="500 for 500", at_most=12)


@pytest.fixture
def gpt2(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    (tmp_path / "gpt2").mkdir()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(hub.hf_hub_download("openai-community/gpt2", name), tmp_path / "gpt2")
    yield tmp_path / "gpt2"
    shutil.rmtree(tmp_path)


def test_splitting_gpt2(gpt2, report):
    ours, copy = best_of(
        gpt2.parent, [*LAYOUTMATH, "reshard", "gpt2", "out", "--to", "tp=4"], ["sh", "-c", "cp -r gpt2 out && sync"]
    )
    report("split GPT-2 for tp=4", ours.seconds, copy.seconds, beside="cp -r and sync", at_most=1.3)


def test_loading_gpt2(gpt2, versus):
    versus(
        "load GPT-2",
        lambda: checkpoint.load(gpt2),
        lambda: np.fromfile(gpt2 / "model.safetensors", np.uint8),
        rounds=7,
        beside="numpy.fromfile",
        at_most=1.3,
    )
