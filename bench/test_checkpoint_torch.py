"""Merging a torch checkpoint, beside torch's own tools. Both are whole processes, and only ours syncs its output."""

import sys

import pytest

from bench.processes import LAYOUTMATH, best_of
from layoutmath import checkpoint
from tests.peers import checkpoint_jobs

pytest.importorskip("torch")
hub = pytest.importorskip("huggingface_hub")

CONSOLIDATE = """
import glob, os, safetensors
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files
names = safetensors.safe_open(glob.glob("sharded/*.safetensors")[0], "pt").keys()
os.mkdir("out")
consolidate_safetensors_files("sharded", "out", dict.fromkeys(names, 1), num_threads=os.cpu_count())
"""
CONVERT = """
import os
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
os.mkdir("out")
dcp_to_torch_save("distcp", "out/model.pt")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    checkpoint_jobs.launch(
        checkpoint_jobs.save_model, 2, folder, hub.hf_hub_download("openai-community/gpt2", "model.safetensors")
    )
    return folder


@pytest.mark.parametrize(
    ("source", "program", "peer", "target"),
    [("sharded", CONSOLIDATE, "consolidate_safetensors_files", 5), ("distcp", CONVERT, "dcp_to_torch_save", None)],
    ids=["sharded", "distcp"],
)
def test_merging_gpt2(folder, report, source, program, peer, target):
    theirs, ours = best_of(folder, [sys.executable, "-c", program], [*LAYOUTMATH, "reshard", source, "out"])
    checkpoint.verify(folder / "out", hub.hf_hub_download("openai-community/gpt2", "model.safetensors"))
    form = "sharded safetensors" if source == "sharded" else ".distcp files"
    report(f"merge GPT-2 from DCP's {form}", ours.seconds, theirs.seconds, beside=f"torch's {peer}", faster=target)
