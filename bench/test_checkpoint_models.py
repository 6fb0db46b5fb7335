"""Today's models: planning DeepSeek-V3's split from its headers, and making FP8 weights plain."""

import json
import sys
from math import prod

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from bench.processes import LAYOUTMATH, best_of

HIDDEN, LAYERS, EXPERTS, FILES, BLOCK = 7168, 61, 256, 163, 128
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "hidden_size": HIDDEN,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": LAYERS,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 128,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size": 129280,
    "tie_word_embeddings": False,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]},
}
ITEM_BYTES = {"F8_E4M3": 1, "BF16": 2, "F32": 4}
READ_HEADERS = """
import glob, json, time
texts = [open("model/model.safetensors.index.json", "rb").read()]
for path in glob.glob("model/*.safetensors"):
    with open(path, "rb") as file:
        texts.append(file.read(int.from_bytes(file.read(8), "little")))
start = time.perf_counter()
for text in texts:
    json.loads(text)
open("seconds", "a").write(f"{time.perf_counter() - start} ")
"""


def quantised(name, rows, columns):
    yield f"{name}.weight", "F8_E4M3", (rows, columns)
    yield f"{name}.weight_scale_inv", "F32", (-(-rows // BLOCK), -(-columns // BLOCK))


def mlp(name, inner):
    yield from quantised(f"{name}.gate_proj", inner, HIDDEN)
    yield from quantised(f"{name}.up_proj", inner, HIDDEN)
    yield from quantised(f"{name}.down_proj", HIDDEN, inner)


def layer(number):
    """The first three are dense, and the one past the last predicts a further token."""
    plain = {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    plain |= {"self_attn.q_a_layernorm": (1536,), "self_attn.kv_a_layernorm": (512,)}
    yield from quantised("self_attn.q_a_proj", 1536, HIDDEN)
    yield from quantised("self_attn.q_b_proj", 24576, 1536)
    yield from quantised("self_attn.kv_a_proj_with_mqa", 576, HIDDEN)
    yield from quantised("self_attn.kv_b_proj", 32768, 512)
    yield from quantised("self_attn.o_proj", HIDDEN, 16384)
    if number < 3:
        yield from mlp("mlp", 18432)
    else:
        plain["mlp.gate"] = EXPERTS, HIDDEN
        yield "mlp.gate.e_score_correction_bias", "F32", (EXPERTS,)
        for name in ("shared_experts", *(f"experts.{expert}" for expert in range(EXPERTS))):
            yield from mlp(f"mlp.{name}", 2048)
    if number == LAYERS:
        plain |= dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (HIDDEN,))
        plain |= dict.fromkeys(("embed_tokens", "shared_head.head"), (129280, HIDDEN))
        plain["eh_proj"] = HIDDEN, 2 * HIDDEN
    yield from ((f"{name}.weight", "BF16", shape) for name, shape in plain.items())


def make_deepseek(folder):
    """Sparse files: 689 GB that take no room."""
    tensors = [(f"{name}.weight", "BF16", (129280, HIDDEN)) for name in ("model.embed_tokens", "lm_head")]
    tensors += [("model.norm.weight", "BF16", (HIDDEN,))]
    tensors += [(f"model.layers.{n}.{name}", *rest) for n in range(LAYERS + 1) for name, *rest in layer(n)]
    folder.mkdir(parents=True)
    homes, each = {}, -(-len(tensors) // FILES)
    for part in range(FILES):
        header, end = {}, 0
        for name, dtype, shape in sorted(tensors[part * each : (part + 1) * each], key=lambda t: -ITEM_BYTES[t[1]]):
            start, end = end, end + prod(shape) * ITEM_BYTES[dtype]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
        text, path = (
            json.dumps(header, separators=",:").encode(),
            folder / f"model-{part + 1:05}-of-{FILES:06}.safetensors",
        )
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)
        homes |= dict.fromkeys(header, path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}, indent=2))
    (folder / "config.json").write_text(json.dumps(DEEPSEEK))
    return len(tensors)


def test_a_dry_run_of_deepseek_v3(tmp_path, report):
    assert make_deepseek(tmp_path / "model") == 91_991
    (tmp_path / "tiny").mkdir()
    save_file({"w": np.ones(2)}, tmp_path / "tiny/model.safetensors")
    ours, start_up, _ = best_of(
        tmp_path,
        [*LAYOUTMATH, "reshard", "model", "out", "--to", "pp=4,ep=16,tp=2", "--dry-run"],
        [*LAYOUTMATH, "reshard", "tiny", "out", "--dry-run"],
        [sys.executable, "-c", READ_HEADERS],
        rounds=5,
    )
    parsing, work = (
        min(map(float, (tmp_path / "seconds").read_text().split())),
        "dry run of DeepSeek-V3, pp=4,ep=16,tp=2",
    )
    report(
        f"{work}, after start-up",
        ours.seconds - start_up.seconds,
        parsing,
        beside="json.loads of its headers and index",
        at_most=5,
    )
    report(f"peak memory for the {work}", ours.peak, 300e6, beside="300 MB", at_most=1, unit="bytes")


def test_dequantising(tmp_path, report):
    rng, tensors = np.random.default_rng(0), {}
    weight = rng.integers(0, 120, (2048, HIDDEN), np.uint8).view(ml_dtypes.float8_e4m3fn)
    for expert in range(36):
        tensors |= {f"{expert}.weight": weight, f"{expert}.weight_scale_inv": rng.random((16, 56), np.float32)}
    (tmp_path / "model").mkdir()
    save_file(tensors, tmp_path / "model/model.safetensors")
    ours, copy = best_of(
        tmp_path,
        [*LAYOUTMATH, "reshard", "model", "out", "--dequantize"],
        ["sh", "-c", "mkdir out && cp -r model out/a && cp -r model out/b && sync"],
    )
    report(
        "dequantise 0.5 GB of FP8", ours.seconds, copy.seconds, beside="cp -r and sync of as many bytes as it writes"
    )
