"""A forward pass computed from the rank files alone gives transformers' logits.

A round trip would hide a mistake that is made in both directions. Here each rank computes with what its file has, and
the ranks' results are joined only as tensor, expert and pipeline parallelism join them.
"""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import layoutmath as lm
from layoutmath import checkpoint

TOKENS = torch.tensor([3, 49, 17, 0, 26, 8])
SMALL = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 96, "vocab_size": 50}
SMALL |= {"initializer_range": 0.2, "rms_norm_eps": 1e-6, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2, "norm_topk_prob": True}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 8}
LATENT |= {"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
BLOCK = 16


class Rank:
    """One rank's file, seen from a prefix of its names."""

    def __init__(self, tensors, prefix=""):
        self.tensors, self.prefix = tensors, prefix

    def __getitem__(self, name):
        return self.tensors[self.prefix + name]

    def __contains__(self, name):
        return self.prefix + name in self.tensors

    def under(self, prefix):
        return Rank(self.tensors, self.prefix + prefix)

    def linear(self, name, x):
        weight = self[f"{name}.weight"].float()
        if f"{name}.weight_scale_inv" in self:  # a rank's blocks start at its own first row and column
            scales = torch.kron(self[f"{name}.weight_scale_inv"], torch.ones(BLOCK, BLOCK))
            weight = weight * scales[: weight.shape[0], : weight.shape[1]]
        return x @ weight.T + self.tensors.get(f"{self.prefix}{name}.bias", 0)

    def norm(self, name, x):
        return x * (x.square().mean(-1, keepdim=True) + SMALL["rms_norm_eps"]).rsqrt() * self[f"{name}.weight"]

    def mlp(self, x):
        return self.linear(
            "down_proj", torch.nn.functional.silu(self.linear("gate_proj", x)) * self.linear("up_proj", x)
        )


def rotated(x, config):
    size = x.shape[-1]
    angles = torch.arange(len(TOKENS))[:, None] * config.rope_parameters["rope_theta"] ** (
        -torch.arange(0, size, 2) / size
    )
    a, b = (x[..., 0::2], x[..., 1::2]) if getattr(config, "rope_interleave", False) else x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


def by_head(x, size):
    return x.unflatten(-1, (-1, size)).transpose(0, 1)


def attention(rank, x, config):
    """This rank's term of the output."""
    if "kv_b_proj.weight" in rank:
        plain, turning = config.qk_nope_head_dim, config.qk_rope_head_dim
        q = by_head(rank.linear("q_b_proj", rank.norm("q_a_layernorm", rank.linear("q_a_proj", x))), plain + turning)
        latent, k_turning = rank.linear("kv_a_proj_with_mqa", x).split([config.kv_lora_rank, turning], -1)
        kv = by_head(rank.linear("kv_b_proj", rank.norm("kv_a_layernorm", latent)), plain + config.v_head_dim)
        q = torch.cat([q[..., :plain], rotated(q[..., plain:], config)], -1)
        k, v = torch.cat([kv[..., :plain], rotated(k_turning, config).expand(len(q), -1, -1)], -1), kv[..., plain:]
    else:
        q, k, v = (by_head(rank.linear(f"{name}_proj", x), 16) for name in "qkv")
        if "q_norm.weight" in rank:
            q, k = rank.norm("q_norm", q), rank.norm("k_norm", k)
        q, k = rotated(q, config), rotated(k, config)
    heads = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return rank.linear("o_proj", heads.transpose(0, 1).flatten(1))


def routing(rank, x, config):
    """Each token's weight for each expert."""
    logits = rank.linear("gate", x)
    if "gate.e_score_correction_bias" in rank:
        scores = logits.sigmoid()
        ranking, factor = scores + rank["gate.e_score_correction_bias"], config.routed_scaling_factor
    else:
        scores, ranking, factor = logits.softmax(-1), logits, 1
    chosen = scores * torch.zeros_like(scores).scatter(1, ranking.topk(config.num_experts_per_tok).indices, 1)
    return factor * chosen / chosen.sum(-1, keepdim=True)


def routed_experts(rank, group, x, config):
    """This rank's term, from the experts that it has: stored apart, or stacked."""
    weights = routing(rank, x, config).T[..., None]
    if "experts.down_proj" not in rank:
        own = [number for number in range(len(weights)) if f"experts.{number}.up_proj.weight" in rank]
        return sum(weights[number] * rank.under(f"experts.{number}.").mlp(x) for number in own)
    gate, up = (x @ rank["experts.gate_up_proj"].mT).chunk(2, -1)
    outputs = torch.nn.functional.silu(gate) * up @ rank["experts.down_proj"].mT
    return (weights.split(len(outputs))[group] * outputs).sum(0)


def feed_forward(groups, x, config):
    first = groups[0]
    if "gate.weight" not in first[0]:
        return sum(rank.mlp(x) for rank in first)
    shared = sum(rank.under("shared_experts.").mlp(x) for rank in first if "shared_experts.up_proj.weight" in rank)
    return shared + sum(routed_experts(rank, group, x, config) for group, own in enumerate(groups) for rank in own)


def logits_from(folder, config, pp=1, ep=1, tp=1):
    numbers = np.arange(pp * ep * tp).reshape(pp, ep, tp)
    files = [Rank(load_file(folder / f"rank_{rank}/model.safetensors")) for rank in numbers.flat]
    stages = [[[files[rank] for rank in group] for group in stage] for stage in numbers]
    x = torch.cat([rank["model.embed_tokens.weight"] for rank in stages[0][-1]])[TOKENS]
    for layer in range(config.num_hidden_layers):
        stage = stages[layer * pp // config.num_hidden_layers]
        groups = [[rank.under(f"model.layers.{layer}.") for rank in group] for group in stage]
        x = x + sum(attention(rank.under("self_attn."), rank.norm("input_layernorm", x), config) for rank in groups[-1])
        mlps = [[rank.under("mlp.") for rank in group] for group in groups]
        x = x + feed_forward(mlps, groups[0][-1].norm("post_attention_layernorm", x), config)
    head = "model.embed_tokens" if config.tie_word_embeddings else "lm_head"
    return torch.cat([rank.linear(head, rank.norm("model.norm", x)) for rank in stages[-1][0]], -1)


def made(kind, **settings):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.CONFIG_MAPPING[kind](**SMALL, **settings))
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:  # norms and biases start alike in all their elements, which would hide a wrong cut
            tensor += 0.3 * torch.randn(tensor.shape)
    return model.eval()


def assert_same_logits(model, folder, **sizes):
    checkpoint.reshard(folder / "model", folder / "split", dst=",".join(f"{axis}={n}" for axis, n in sizes.items()))
    with torch.no_grad():
        expected = model(TOKENS[None]).logits[0]
    assert expected.std() > 0.5
    torch.testing.assert_close(logits_from(folder / "split", model.config, **sizes), expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_a_dense_model_with_repeated_heads(tmp_path, tied):
    model = made("qwen2", num_key_value_heads=2, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path / "model")
    assert_same_logits(model, tmp_path, pp=2, tp=4)


@pytest.mark.parametrize("apart", [True, False])
def test_a_mixture_of_experts(tmp_path, apart):
    model = made("qwen3_moe", num_key_value_heads=2, head_dim=16, num_experts=8, **EXPERTS)
    model.save_pretrained(tmp_path / "model", save_original_format=apart)
    assert_same_logits(model, tmp_path, pp=2, ep=4, tp=2)


def test_latent_attention(tmp_path):
    model = made("deepseek_v3", **LATENT, **EXPERTS)
    model.save_pretrained(tmp_path / "model")
    assert_same_logits(model, tmp_path, pp=2, ep=2, tp=4)


def quantise(folder):
    """As DeepSeek-V3 is published, with smaller blocks."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name]:
        weight = tensors[name]
        scales = torch.nn.functional.max_pool2d(weight.abs()[None], BLOCK, ceil_mode=True)[0] / 448
        full = torch.kron(scales, torch.ones(BLOCK, BLOCK))[: weight.shape[0], : weight.shape[1]]
        tensors |= {name: (weight / full).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    (folder / "config.json").write_text(json.dumps(config))


def test_fp8_against_transformers_own_dequantising(tmp_path):
    made("deepseek_v3", **LATENT | {"qk_rope_head_dim": 16}, **EXPERTS).save_pretrained(tmp_path / "model")
    quantise(tmp_path / "model")
    load = transformers.AutoModelForCausalLM.from_pretrained
    plain = transformers.FineGrainedFP8Config(weight_block_size=(BLOCK, BLOCK), dequantize=True)
    model = load(tmp_path / "model", quantization_config=plain, dtype=torch.float32)
    assert_same_logits(model, tmp_path, ep=2, tp=2)
    with pytest.raises(lm.LayoutError, match="whole blocks"):
        checkpoint.reshard(tmp_path / "model", tmp_path / "torn", dst="tp=4")

    checkpoint.reshard(tmp_path / "split", tmp_path / "plain", format="huggingface", dequantize=True, dtype="bfloat16")
    ours = load(tmp_path / "plain", dtype=torch.bfloat16).state_dict()
    for name, tensor in model.state_dict().items():
        assert torch.equal(ours[name].bfloat16(), tensor.bfloat16()), name


def test_a_rank_s_mxfp4_experts_decode_to_its_shard_of_the_decoded_ones(tmp_path):
    config = transformers.GptOssConfig(hidden_size=64, intermediate_size=128, num_local_experts=4, num_hidden_layers=1)
    packed, plain = {}, {}
    for name, shape in {"gate_up_proj": (4, 256, 2), "down_proj": (4, 64, 4)}.items():
        name = f"model.layers.0.mlp.experts.{name}"
        blocks, scales = torch.randint(256, (*shape, 16)).byte(), torch.randint(120, 130, shape).byte()
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales).contiguous()
    for folder, tensors in {"plain": plain, "packed": packed}.items():
        config.quantization_config = {"quant_method": "mxfp4"}
        config.save_pretrained(tmp_path / folder)
        save_file(tensors, tmp_path / folder / "model.safetensors")
        checkpoint.reshard(tmp_path / folder, tmp_path / f"{folder}-split", dst="ep=2,tp=2")
    packed, plain = (load_file(tmp_path / f"{kind}-split/rank_3/model.safetensors") for kind in ("packed", "plain"))
    for name, shard in plain.items():
        assert torch.equal(convert_moe_packed_tensors(packed[f"{name}_blocks"], packed[f"{name}_scales"]), shard)


@pytest.mark.parametrize("rules", ["vllm:pp=2,ep=2,tp=2", "megatron:tp=2"])
def test_a_live_move_fills_torch_tensors_as_the_files_are_written(tmp_path, rules):
    model = made("qwen3_moe", num_key_value_heads=2, head_dim=16, num_experts=4, **EXPERTS)
    model.save_pretrained(tmp_path / "model")
    whole = checkpoint.load(tmp_path / "model")
    side = checkpoint.RuleLayouts(rules, {n: a.shape for n, a in whole.items()}, "float32", model=tmp_path / "model")
    for rank in (0, side.layouts["lm_head.weight"].mesh.ranks[-1]):
        weights = {name: torch.zeros(shape) for name, shape in side.local_shapes(rank).items()}
        with side.filling(weights, rank) as out:
            for name, target in out.items():
                target.copy_(torch.from_numpy(side.layouts[name].shard(whole[name], rank)))
        expected = checkpoint.load(tmp_path / "model", rules, rank=rank)
        torch.testing.assert_close(weights, {name: torch.from_numpy(a) for name, a in expected.items()}, rtol=0, atol=0)
