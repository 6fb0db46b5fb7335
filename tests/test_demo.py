import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.manual import ROOT
from tests.mpi.launch import run_python

DEMO = ROOT / "examples" / "reshard_gpt2.py"


@pytest.fixture
def model(tmp_path):
    """A tiny GPT-2 whose five heads and eleven words divide by neither 4 nor 3."""
    shapes = {
        "wte.weight": (11, 10),
        "h.0.attn.bias": (1, 1, 4, 4),
        "h.0.attn.c_attn.weight": (10, 30),
        "h.0.attn.c_attn.bias": (30,),
        "h.0.attn.c_proj.weight": (10, 10),
        "h.0.mlp.c_fc.weight": (10, 40),
    }
    rng = np.random.default_rng(0)
    save_file({name: rng.random(shape, np.float32) for name, shape in shapes.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_embd": 10, "n_head": 5}))
    return tmp_path


def test_a_model_from_a_folder(model):
    printed = run_python(4, DEMO, model).stdout
    assert f"all {940 + 4 * 16:,} elements on 4 ranks are right" in printed
    assert f"all {940 + 3 * 16:,} elements on 3 ranks are right" in printed


def test_a_folder_without_a_model_is_reported_once(tmp_path):
    done = run_python(4, DEMO, tmp_path, check=False)
    assert done.returncode != 0
    assert done.stderr.count("cannot read the model") == 1
    assert "Traceback" not in done.stderr
