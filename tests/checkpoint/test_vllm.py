"""vLLM's sharded state. vLLM needs a GPU, so `worker` spells out by hand what its source gives each worker."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from layoutmath import checkpoint
from tests.checkpoint import small_models
from tests.checkpoint.files import assert_same, read, read_ranks, refused, write
from tests.checkpoint.small_models import KV_HEADS, configuration, weights_of

pytestmark = pytest.mark.filterwarnings("ignore:the (scales of vLLM|experts are taken)")

LLAMA = configuration()
WEIGHTS = weights_of(LLAMA)


def layer_of_worker(weights, config, prefix, rank, tp, deals_out_experts):
    def cut(name, dim=0, ways=tp):
        return np.split(weights[f"{prefix}{name}.weight"], ways, dim)[rank * ways // tp]

    held = {
        name.removeprefix(prefix): own for name, own in weights.items() if name.startswith(prefix) and own.ndim == 1
    }
    held |= {f"self_attn.attn._{kind}_scale": np.ones((), "float32") for kind in ("q", "k", "v", "prob")}
    keys_and_values = [cut(f"self_attn.{part}_proj", ways=min(tp, KV_HEADS)) for part in "kv"]
    held["self_attn.qkv_proj.weight"] = np.vstack([cut("self_attn.q_proj"), *keys_and_values])
    held["self_attn.o_proj.weight"] = cut("self_attn.o_proj", 1)
    mixture, gate, up, down = small_models.expert_names(config)
    if not (count := small_models.experts_of(config, None)):
        held["mlp.gate_up_proj.weight"] = np.vstack([cut("mlp.gate_proj"), cut("mlp.up_proj")])
        return held | {"mlp.down_proj.weight": cut("mlp.down_proj", 1)}
    numbers, ways = (np.array_split(range(count), tp)[rank], 1) if deals_out_experts else (range(count), tp)
    experts, stacks = [f"{mixture}.experts.{number}" for number in numbers], f"{mixture}.experts.routed_experts"
    held[f"{stacks}.w13_weight"] = np.array(
        [np.vstack([cut(f"{e}.{w}", 0, ways) for w in (gate, up)]) for e in experts]
    )
    held[f"{stacks}.w2_weight"] = np.array([cut(f"{expert}.{down}", 1, ways) for expert in experts])
    router = "block_sparse_moe.gate.weight" if config["model_type"] == "mixtral" else "mlp.experts.gate.weight"
    return held | {router: weights[f"{prefix}{mixture}.gate.weight"]}


def worker(weights, config, layers, rank, tp, deals_out_experts=False):
    def vocabulary(name):
        return np.split(small_models.padded(weights.get(name, weights["model.embed_tokens.weight"]), 64), tp)[rank]

    has_both_ends = config["model_type"] == "mixtral"
    held = {}
    if has_both_ends or config["num_hidden_layers"] - 1 in layers:
        held |= {"lm_head.weight": vocabulary("lm_head.weight"), "model.norm.weight": weights["model.norm.weight"]}
    if (has_both_ends or 0 in layers) and not (held and config["tie_word_embeddings"]):
        held["model.embed_tokens.weight"] = vocabulary("model.embed_tokens.weight")
    for prefix in (f"model.layers.{layer}." for layer in layers):
        own = layer_of_worker(weights, config, prefix, rank, tp, deals_out_experts)
        held |= {prefix + name: array for name, array in own.items()}
    return held


def save(config=LLAMA, weights=WEIGHTS, tp=2, change=lambda held: held):
    """Each worker's tensors in two parts."""
    for rank in range(tp):
        held = list(change(worker(weights, config, range(2), rank, tp)).items())
        for part in range(2):
            write(f"state/model-rank-{rank}-part-{part}.safetensors", dict(held[part::2]))
    return small_models.save("state", config)


@pytest.mark.parametrize(
    ("config", "to", "tp", "stages"),
    [
        (configuration(tie_word_embeddings=True), None, 1, [[0, 1]]),
        (LLAMA, "tp=4", 4, [[0, 1]]),  # more ranks than key/value heads
        (configuration("qwen3", num_hidden_layers=4, tie_word_embeddings=True), "pp=3", 1, [[0], [1, 2], [3]]),
        (configuration("mixtral"), "pp=2,tp=2", 2, [[0], [1]]),
        (configuration("qwen3_moe"), "tp=2", 2, [[0, 1]]),
        (configuration("qwen3_moe", num_experts=5), "vllm_ep:tp=2", 2, [[0, 1]]),
    ],
)
def test_each_worker_gets_its_state_dict_and_the_model_comes_back(config, to, tp, stages):
    weights = weights_of(config)
    checkpoint.reshard(small_models.save("model", config, weights), "state", dst=to, format="vllm")
    assert len(list(Path("state").glob("*.safetensors"))) == tp * len(stages)
    for stage, layers in enumerate(stages):
        for rank in range(tp):
            place = f"pp-{stage}-tp-{rank}" if stages[1:] else f"rank-{rank}"
            expected = worker(weights, config, layers, rank, tp, "ep" in str(to))
            assert_same(load_file(f"state/model-{place}-part-0.safetensors"), expected)
    checkpoint.reshard("state", "back", format="huggingface")
    assert_same(read("back"), weights)


def test_rank_folders_get_the_fused_weights_too():
    checkpoint.reshard(small_models.save("model", LLAMA, WEIGHTS), "ranks", dst="vllm:tp=2")
    for rank, held in enumerate(read_ranks("ranks")):
        expected = worker(WEIGHTS, LLAMA, range(2), rank, 2)
        assert_same(held, {name: array for name, array in expected.items() if array.ndim})


def test_the_models_own_rules_leave_them_fused():
    fused = checkpoint.inspect(save(), src="tp=2").tensors["model.layers.1.self_attn.qkv_proj.weight"]
    assert fused.shape == (32, 8)


def test_the_names_of_older_releases():
    def older(held):
        return {name.replace("routed_experts.", "").replace("experts.gate", "gate"): own for name, own in held.items()}

    config = configuration("qwen3_moe")
    with pytest.warns(UserWarning, match="FlashInfer"):
        assert_same(checkpoint.load(save(config, weights_of(config), change=older)), weights_of(config))


def test_a_scale_that_is_in_use_is_kept():
    scale = {"model.layers.0.self_attn.attn._k_scale": np.array(0.5, "float32")}
    assert_same(checkpoint.load(save(change=lambda held: held | scale)), WEIGHTS | scale)


@pytest.mark.parametrize(
    ("lost", "words"),
    [
        ("model-rank-1-*", "model-rank-1-part-0.safetensors is missing"),
        ("model-rank-2-part-0*", "model-rank-2-part-0.safetensors is missing"),
        ("model-rank-2-part-1*", "rank_2 lacks it"),
        ("model-rank-[23]-*", "rank 0 should hold"),
    ],
)
def test_a_missing_file(lost, words):
    for file in Path(save(tp=4)).glob(lost):
        file.unlink()
    with refused(words):
        checkpoint.reshard("state", "out")


def test_a_cast_reaches_the_configuration():
    checkpoint.reshard(small_models.save("model", LLAMA, WEIGHTS), "state", format="vllm", dtype="float16")
    assert json.loads(Path("state/config.json").read_text())["dtype"] == "float16"


@pytest.mark.parametrize(
    ("config", "more", "to", "words"),
    [
        (configuration("qwen2"), {}, "tp=2", "'qwen2' are not known"),
        (LLAMA, {"score.weight": np.ones((2, 8), "float32")}, "tp=2", "no place for 'score.weight'"),
        (LLAMA, {}, {"model.norm.weight": None}, "its own layouts"),
        (configuration("mixtral"), {}, "ep=2", "vllm_ep"),
    ],
)
def test_what_vllm_would_not_load_is_not_written(config, more, to, words):
    with refused(words):
        checkpoint.reshard(small_models.save("model", config, weights_of(config) | more), "out", dst=to, format="vllm")
    assert not os.path.exists("out")


def test_an_uneven_cut_is_refused():
    config = configuration(num_hidden_layers=1, intermediate_size=10)
    weights = {name: own[..., :10] if "down" in name else own for name, own in weights_of(config).items()}
    weights |= {name: own[:10] for name, own in weights.items() if "gate_proj" in name or "up_proj" in name}
    with refused("evenly, which tp=4 cannot"):
        checkpoint.reshard(small_models.save("model", config, weights), "out", dst="tp=4", format="vllm")


def test_a_tied_embedding_may_be_skipped():
    config = configuration(tie_word_embeddings=True)
    model = small_models.save("model", config, small_models.weights_of(config))
    with pytest.warns(UserWarning, match="no matrix is that long"):
        checkpoint.reshard(model, "served", format="vllm", skip=["*embed_tokens*"])
    names = read("served").keys()
    assert "model.norm.weight" in names
    assert names.isdisjoint(["lm_head.weight", "model.embed_tokens.weight"])
