"""Tiny decoders under transformers' names. No two of their elements are equal."""

import json
from pathlib import Path

import numpy as np

from tests.checkpoint.files import arange, put, write

HIDDEN, HEAD, HEADS, KV_HEADS, INNER, EXPERT_INNER, VOCABULARY = 8, 4, 4, 2, 12, 8, 11
_EXPERT_NAMES = {"mixtral": ("block_sparse_moe", "w1", "w3", "w2")}


def configuration(kind="llama", **more):
    sizes = {"hidden_size": HIDDEN, "head_dim": HEAD, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    sizes |= {"num_hidden_layers": 2, "intermediate_size": INNER, "vocab_size": VOCABULARY}
    if kind == "mixtral":
        sizes |= {"num_local_experts": 4, "intermediate_size": EXPERT_INNER}
    elif kind.endswith("_moe"):
        sizes |= {"num_experts": 4, "moe_intermediate_size": EXPERT_INNER}
    return {"model_type": kind, "tie_word_embeddings": False, **sizes, **more}


def expert_names(config):
    """Of the mixture's module, and of an expert's gate, up and down projections."""
    return _EXPERT_NAMES.get(config["model_type"], ("mlp", "gate_proj", "up_proj", "down_proj"))


def experts_of(config, layer):
    is_dense = layer in config.get("mlp_only_layers", ())
    return 0 if is_dense else config.get("num_experts") or config.get("num_local_experts", 0)


def _layer_shapes(config, layer):
    rows = {"q": HEADS * HEAD, "k": KV_HEADS * HEAD, "v": KV_HEADS * HEAD}
    shapes = {f"self_attn.{part}_proj.weight": (length, HIDDEN) for part, length in rows.items()}
    shapes |= {"self_attn.o_proj.weight": (HIDDEN, rows["q"])}
    shapes |= {f"{norm}_layernorm.weight": (HIDDEN,) for norm in ("input", "post_attention")}
    if config["model_type"] == "qwen2":
        shapes |= {f"self_attn.{part}_proj.bias": (length,) for part, length in rows.items()}
    if config["model_type"].startswith("qwen3"):
        shapes |= {f"self_attn.{part}_norm.weight": (HEAD,) for part in "qk"}
    mixture, gate, up, down = expert_names(config)
    mlps = {"mlp": INNER}
    if experts := experts_of(config, layer):
        shapes[f"{mixture}.gate.weight"] = experts, HIDDEN
        mlps = {f"{mixture}.experts.{expert}": EXPERT_INNER for expert in range(experts)}
    for mlp, inner in mlps.items():
        shapes |= {f"{mlp}.{gate}.weight": (inner, HIDDEN), f"{mlp}.{up}.weight": (inner, HIDDEN)}
        shapes |= {f"{mlp}.{down}.weight": (HIDDEN, inner)}
    return shapes


def weights_of(config, start=1):
    shapes = {"model.embed_tokens.weight": (VOCABULARY, HIDDEN), "model.norm.weight": (HIDDEN,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = VOCABULARY, HIDDEN
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in _layer_shapes(config, layer).items()}
    return {name: arange(*shape, start=start + 1000 * number) for number, (name, shape) in enumerate(shapes.items())}


def save(folder, config, weights=None):
    """Without weights, the folder has the configuration alone."""
    put(Path(folder, "config.json"), json.dumps(config))
    if weights is not None:
        write(Path(folder, "model.safetensors"), weights)
    return folder


def padded(table, rows):
    return np.pad(table, ((0, rows - len(table)), (0, 0)))
