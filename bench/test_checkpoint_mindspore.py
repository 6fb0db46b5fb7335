"""Converting between strategies, beside MindSpore's own tools."""

import sys

import pytest

from bench.processes import LAYOUTMATH, best_of
from layoutmath import checkpoint
from layoutmath.checkpoint.formats.containers import strategy
from layoutmath.models import strategy_items
from tests.checkpoint.files import item

ms = pytest.importorskip("mindspore")

TRANSFORM = """
import mindspore, sys
mindspore.parallel.transform_checkpoints("tp2", "out", "net", "tp2.json", "tp4.json", output_format=sys.argv[1])
"""


def tensor_map(name, ndim):
    """Megatron's cuts, but for the vocabulary, whose length no count divides."""
    if "c_attn" in name or "c_fc" in name or name == "wte.weight":
        return [-1] * (ndim - 1) + [0]
    return [0, -1] if name.endswith("c_proj.weight") else [-1] * ndim


@pytest.mark.parametrize("form", ["ckpt", "safetensors"])
def test_gpt2_from_tp2_to_tp4(tmp_path, report, form):
    weights = pytest.importorskip("huggingface_hub").hf_hub_download("openai-community/gpt2", "model.safetensors")
    masks = ["*.attn.bias"]
    tensors = checkpoint.inspect(weights, skip=masks).tensors
    for ways in (2, 4):
        items = {name: item([ways], tensor_map(name, len(tensor.shape))) for name, tensor in tensors.items()}
        checkpoint.Strategy(items).write(tmp_path / f"tp{ways}.json")
    checkpoint.reshard(weights, tmp_path / "tp2", dst=tmp_path / "tp2.json", format=form, skip=masks)
    (tmp_path / "tp2/layoutmath.json").unlink()

    command = [*LAYOUTMATH, "reshard", "tp2", "out", "--from", "tp2.json", "--to", "tp4.json"]
    theirs, ours = best_of(tmp_path, [sys.executable, "-c", TRANSFORM, form], command, rounds=2)
    checkpoint.verify(tmp_path / "out", weights, skip=masks)
    work, peer = f"GPT-2 as {form}, tp2 to tp4", "MindSpore's transform_checkpoints"
    report(f"CPU time for {work}", ours.cpu_seconds, theirs.cpu_seconds, beside=peer, faster=10)
    report(f"peak memory for {work}", ours.peak, theirs.peak, beside=peer, unit="bytes")


def test_the_source_ranks_of_one_target(tmp_path, versus):
    files = [str(tmp_path / name) for name in ("src.ckpt", "dst.ckpt")]
    for file, (dp, tp) in zip(files, [(128, 8), (256, 4)], strict=True):
        entry = item([dp, tp], [0, -1], -1, opt_weight_shard_step=tp)
        checkpoint.Strategy({f"layers.{number}.weight": entry for number in range(300)}).write(file)

    def ours():
        for cached in (strategy_items.to_layout, strategy._decode_item):
            cached.cache_clear()
        # Rank 5 has piece 1 of 256 of the second quarter, which is piece 1 of 128 of the third eighth.
        assert checkpoint.source_ranks(*files, 5) == [10]

    versus(
        "one target's source ranks, 300 optimizer-sharded parameters, [128, 8] to [256, 4]",
        ours,
        lambda: ms.parallel.rank_list_for_transform(5, *files),
        rounds=3,
        beside="MindSpore's rank_list_for_transform",
        faster=30,
    )
