"""A mixture of experts between transformers and Megatron, as whole processes with start-up. It takes 9 GB of disk."""

import json
import shutil

import numpy as np
import pytest
from ml_dtypes import bfloat16

from bench.processes import LAYOUTMATH, best_of, report_peak
from layoutmath import checkpoint

# Two layers of Qwen3-30B-A3B, with a smaller vocabulary.
HIDDEN, INNER, EXPERTS, HEAD, HEADS, KV_HEADS, VOCABULARY, LAYERS = 2048, 768, 128, 128, 32, 4, 32000, 2
WORK = "2.8 GB of experts"


def make_mixture(folder):
    layer = {f"self_attn.{part}_proj": (KV_HEADS * HEAD, HIDDEN) for part in "kv"}
    layer |= {"self_attn.q_proj": (HEADS * HEAD, HIDDEN), "self_attn.o_proj": (HIDDEN, HEADS * HEAD)}
    layer |= {"self_attn.q_norm": (HEAD,), "self_attn.k_norm": (HEAD,), "mlp.gate": (EXPERTS, HIDDEN)}
    layer |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    expert = {"gate_proj": (INNER, HIDDEN), "up_proj": (INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}
    layer |= {f"mlp.experts.{number}.{name}": shape for number in range(EXPERTS) for name, shape in expert.items()}
    shapes = {"model.embed_tokens": (VOCABULARY, HIDDEN), "lm_head": (VOCABULARY, HIDDEN), "model.norm": (HIDDEN,)}
    shapes |= {f"model.layers.{number}.{name}": shape for number in range(LAYERS) for name, shape in layer.items()}

    values = np.random.default_rng(0).standard_normal(VOCABULARY * HIDDEN + len(shapes), np.float32).astype(bfloat16)
    views = {name: values[at:][: np.prod(shape)].reshape(shape) for at, (name, shape) in enumerate(shapes.items())}
    checkpoint.save(folder / "saved", {f"{name}.weight": views[name] for name in sorted(views)})
    (folder / "saved/rank_0").rename(folder / "model")
    config = {"model_type": "qwen3_moe", "num_hidden_layers": LAYERS, "hidden_size": HIDDEN, "vocab_size": VOCABULARY}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD}
    config |= {"num_experts": EXPERTS, "moe_intermediate_size": INNER}
    (folder / "model/config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    make_mixture(folder)
    checkpoint.reshard(folder / "model", folder / "megatron", format="megatron")
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("source", "format", "way"),
    [("model", "megatron", "Hugging Face to Megatron"), ("megatron", "huggingface", "Megatron to Hugging Face")],
)
def test_beside_a_copy(folder, report, source, format, way):
    convert = [*LAYOUTMATH, "reshard", source, "out", "--format", format]
    copy, ours = best_of(folder, ["sh", "-c", f"cp -r {source} out && sync"], convert)
    if format == "huggingface":
        checkpoint.verify(folder / "out", folder / "model")
    report(f"{WORK}, {way}", ours.seconds, copy.seconds, beside="cp -r and sync", at_most=1.5)
    report_peak(report, f"{WORK}, {way}", ours.peak)
