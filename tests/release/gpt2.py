"""A small GPT-2 on disk, and checks in plain NumPy of what the demo and the command make of it."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

DEMO = Path(__file__).resolve().parents[2] / "examples" / "reshard_gpt2.py"


def write_model(folder, width):
    shapes = {
        "wte.weight": (5 * width + 1, width),
        "h.0.attn.c_attn.weight": (width, 3 * width),
        "h.0.attn.c_attn.bias": (3 * width,),
        "h.0.attn.c_proj.weight": (width, width),
        "h.0.mlp.c_fc.weight": (width, 4 * width),
    }
    rng = np.random.default_rng(0)
    tensors = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    tensors["wte.weight"] = tensors["wte.weight"].astype(ml_dtypes.bfloat16)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_embd": width, "n_head": 4, "n_layer": 1}))
    return folder


def read(folder):
    return load_file(folder / "model.safetensors")


def check_demo(printed, model):
    elements = sum(tensor.size for tensor in read(model).values())
    for ranks in (4, 3):
        assert f"all {elements:,} elements on {ranks} ranks are right" in printed


def check_halves(folder, model):
    """`folder` holds the model for tp=2."""
    whole, halves = read(model), [read(folder / f"rank_{rank}") for rank in range(2)]
    assert halves[0].keys() == halves[1].keys() == whole.keys()
    for name, tensor in whole.items():
        axis = 0 if name in ("wte.weight", "h.0.attn.c_proj.weight") else -1
        sections = np.split(tensor, 3 if "c_attn" in name else 1, axis)
        for rank, half in enumerate(halves):
            expected = np.concatenate([np.array_split(section, 2, axis)[rank] for section in sections], axis)
            assert bits(half[name]) == bits(expected), name


def check_merged(folder, model):
    merged, whole = ({name: bits(tensor) for name, tensor in read(path).items()} for path in (folder, model))
    assert merged == whole


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.tobytes()
