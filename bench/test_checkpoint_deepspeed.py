"""Converting DeepSpeed's checkpoints beside its own tools, as whole processes. Only ours syncs its output.

It takes 33 GB of disk under pytest's `--basetemp`.
"""

import os
import shutil
import sys
from math import prod

import pytest

from bench.processes import LAYOUTMATH, best_of, measure, report_peak
from bench.test_checkpoint_export import HIDDEN, INNER, VOCABULARY
from layoutmath import checkpoint
from layoutmath.checkpoint.contents.checksums import Literal
from layoutmath.checkpoint.contents.dtypes import BY_NAME
from layoutmath.checkpoint.formats.containers.torch_skeleton import TensorSlot, lay_out
from tests.peers import deepspeed_jobs as jobs

RANKS = 2
TO_WEIGHTS = [*LAYOUTMATH, "reshard", "run", "out", "--only", "master"]
TO_UNIVERSAL = [*LAYOUTMATH, "reshard", "run", "out", "--format", "deepspeed"]
ZERO_TO_FP32 = [sys.executable, "run/zero_to_fp32.py", "run", "out", "--safe_serialization"]
DS_TO_UNIVERSAL = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state"]
DS_TO_UNIVERSAL += ["--input_folder", "run/global_step1", "--output_folder", "out"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    yield tmp_path
    shutil.rmtree(tmp_path)


def count_layers(gigabytes):
    """For this size in float32, with an embedding and a head."""
    return -(-(gigabytes * 10**9 // 4 - 2 * VOCABULARY * HIDDEN) // (2 * INNER * HIDDEN))


def train_and_save(run, stage):
    from torch import nn

    layers = [
        part
        for _ in range(count_layers(1))
        for part in (nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, INNER), nn.Linear(INNER, HIDDEN))
    ]
    model = nn.Sequential(nn.Embedding(VOCABULARY, HIDDEN), *layers, nn.Linear(HIDDEN, VOCABULARY))
    buckets = {"reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7}
    engine = jobs.make_engine(model, {"zero_optimization": {"stage": stage, **buckets}, "bf16": {"enabled": True}})
    jobs.train(engine, [0])
    engine.save_checkpoint(run)


@pytest.mark.parametrize(
    ("stage", "work", "ours", "peer", "theirs"),
    [
        (3, "1 GB, ZeRO-3 to float32 weights", TO_WEIGHTS, "zero_to_fp32", ZERO_TO_FP32),
        (2, "1 GB, ZeRO-2 to Universal", TO_UNIVERSAL, "ds_to_universal", DS_TO_UNIVERSAL),
    ],
    ids=["weights", "universal"],
)
def test_beside_deepspeeds_own_tool(folder, report, stage, work, ours, peer, theirs):
    with jobs.launch(RANKS) as on_ranks:
        on_ranks(train_and_save, str(folder / "run"), stage)
    our, their = best_of(folder, ours, theirs)
    (folder / "out").rename(folder / "theirs")
    measure(folder, ours)
    for kind in ["master"] if stage == 3 else ["master", "exp_avg", "exp_avg_sq"]:
        assert not checkpoint.diff(folder / "out", folder / "theirs", only=kind)
    report(work, our.seconds, their.seconds, beside=peer, faster=5)
    report(f"peak memory, {work}", our.peak, their.peak, beside=peer, faster=10, unit="bytes")
    report_peak(report, work, our.peak)


def save_zeros(path, tree):
    """As `torch.save` would, but the tensors are holes in the file."""
    archive = lay_out(tree)
    data, done = archive.with_crcs({gap.key: Literal.zeros(gap.size).crc for gap in archive.gaps}), 0
    with path.open("wb") as file:
        for gap in archive.gaps:
            file.write(data[done : gap.position])
            file.seek(gap.size, os.SEEK_CUR)
            done = gap.position
        file.write(data[done:])


def make_run_of_zeros(step, stage, gigabytes):
    """The engine would need several times its size in memory to save it."""
    layer = [(HIDDEN,), (HIDDEN,), (INNER, HIDDEN), (INNER,), (HIDDEN, INNER), (HIDDEN,)]
    every = [(VOCABULARY, HIDDEN), *layer * count_layers(gigabytes), (VOCABULARY, HIDDEN)]
    shapes = {f"{number}.weight": shape for number, shape in enumerate(every)}
    module = {name: TensorSlot(name, BY_NAME["bfloat16"], (0,) if stage == 3 else own) for name, own in shapes.items()}
    model = {"module": module, "param_shapes": [shapes], "dp_world_size": RANKS, "global_steps": 1}
    part = (sum(map(prod, every)) // RANKS,)
    master, first, second = (TensorSlot(key, BY_NAME["float32"], part) for key in range(3))
    inner = {"state": {0: {"step": 1, "exp_avg": first, "exp_avg_sq": second}}, "param_groups": [{"params": [0]}]}
    if stage == 3:
        optimizer = {"fp32_flat_groups": [master], "optimizer_state_dict": inner}
    else:
        optimizer = {"single_partition_of_fp32_groups": [master], "base_optimizer_state": inner}
    step.mkdir()
    for rank in range(RANKS):
        prefix = f"zero_pp_rank_{rank}_"
        save_zeros(step / f"{prefix}mp_rank_00_optim_states.pt", {"optimizer_state_dict": optimizer})
        save_zeros(step / f"{prefix if stage == 3 else ''}mp_rank_00_model_states.pt", model)


@pytest.mark.parametrize(
    ("stage", "work", "command"),
    [(3, "10 GB, ZeRO-3 to float32 weights", TO_WEIGHTS), (2, "10 GB, ZeRO-2 to Universal", TO_UNIVERSAL)],
    ids=["weights", "universal"],
)
def test_peak_memory_at_ten_times_the_size(folder, report, stage, work, command):
    make_run_of_zeros(folder / "run", stage, 10)
    report_peak(report, work, measure(folder, command).peak)
