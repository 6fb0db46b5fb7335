"""What torch, Orbax and transformers make of a run's state, and what they make of ours."""

import json
import os
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import layoutmath as lm
from layoutmath import checkpoint
from layoutmath.cli import main
from tests.peers import checkpoint_jobs as jobs

pytestmark = [
    pytest.mark.timeout(900),  # each of several processes imports torch
    pytest.mark.filterwarnings("ignore:torch.distributed is"),
]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_files_of_four_ranks_resume_as_a_distributed_checkpoint_on_three(tmp_path):
    jobs.launch(jobs.save_each_rank, 4, tmp_path)
    checkpoint.reshard("ranks", "converted", format="dcp")
    jobs.launch(jobs.resume_with_torch, 3, tmp_path, "converted")
    before, after = (json.loads(Path(name).read_text()) for name in ("before0.json", "after2.json"))
    assert after == pytest.approx(before, rel=1e-12)
    tensors = checkpoint.load("grid")
    assert len(tensors) == 6
    assert all(array.tolist() == np.arange(40).reshape(8, 5).tolist() for array in tensors.values())


def test_torch_reads_the_shards_dtypes_and_values_of_our_distributed_checkpoint():
    packed = torch.arange(24, dtype=torch.uint8).view(4, 6)
    tensors = {"half": packed.bfloat16(), "fp8": packed.view(torch.float8_e4m3fn).clone(), "empty": torch.ones(0, 2)}
    dcp.save({"app": {**tensors, "betas": (0.9, 0.99), "groups": [{"lr": None}]}}, checkpoint_id="saved")
    columns = lm.Layout(lm.Mesh({"tp": 4}), (None, lm.Cut("tp", uneven="ceil")))
    checkpoint.reshard("saved", "cut", format="dcp", dst={f"app.{name}": columns for name in tensors})
    dcp_to_torch_save("cut", "whole.pt")
    got = torch.load("whole.pt")["app"]
    assert (got["betas"], got["groups"], got["empty"].shape) == ((0.9, 0.99), [{"lr": None}], (0, 2))
    assert torch.equal(got["half"], tensors["half"]) and torch.equal(got["fp8"].view(torch.uint8), packed)


def test_float4_in_both_directions():
    packed = torch.arange(8, dtype=torch.uint8).view(2, 4)
    dcp.save({"q": packed.view(torch.float4_e2m1fn_x2)}, checkpoint_id="saved")
    checkpoint.reshard("saved", "plain")
    assert torch.equal(load_file("plain/model.safetensors")["q"].view(torch.uint8), packed)
    checkpoint.reshard("plain", "again", format="dcp")
    state = {"model": {"q": torch.zeros_like(packed).view(torch.float4_e2m1fn_x2)}}
    dcp.load(state, checkpoint_id="again")
    assert torch.equal(state["model"]["q"].view(torch.uint8), packed)


def test_a_save_without_collectives_and_with_plans_in_its_metadata():
    class KeepsPlans(dcp.DefaultSavePlanner):
        def create_global_plan(self, plans):
            plans, metadata = super().create_global_plan(plans)
            metadata.all_local_plans = plans
            return plans, metadata

    dcp.save({"w": torch.arange(4.0), "step": 3}, checkpoint_id="saved", planner=KeepsPlans(), use_collectives=False)
    assert ".metadata" not in os.listdir("saved")
    loaded = checkpoint.load("saved")
    assert (loaded["w"].tolist(), loaded["step"]) == ([0, 1, 2, 3], 3)


def test_an_optimizer_that_lists_its_parameters_names():
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 3))
    optimizer = torch.optim.AdamW(reversed(list(model.named_parameters())))
    model(torch.ones(2)).square().sum().backward()
    optimizer.step()
    torch.save({"model_state_dict": model.state_dict(), "optimizer_state_dict": optimizer.state_dict()}, "run.pt")
    checkpoint.reshard("run.pt", "moments", only="exp_avg")
    moments = load_file("moments/model.safetensors")
    assert all(torch.equal(moments[name], optimizer.state[own]["exp_avg"]) for name, own in model.named_parameters())


@pytest.mark.parametrize("family", ["GPT2", "Llama", "Qwen3Moe", "Gemma2", "OPT"])
@pytest.mark.parametrize("saver", ["dcp", "lightning"])
def test_transformers_loads_an_exported_run_and_computes_the_same(family, saver):
    import transformers

    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"vocab_size": 50, "intermediate_size": 48, "num_experts": 4, "num_experts_per_tok": 2}
    config = getattr(transformers, f"{family}Config")(**sizes, moe_intermediate_size=8, word_embed_proj_dim=32)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.config.save_pretrained("base")
    if saver == "dcp":
        dcp.save({"app": {"model": torch.compile(model).state_dict(), "step": 3}}, checkpoint_id="run")
    else:
        torch.save({"state_dict": torch.nn.ModuleDict({"model": model}).state_dict(), "epoch": 1}, "run")
    assert main(["reshard", "run", "out", "--format", "huggingface", "--dtype", "bfloat16", "--model", "base"]) == 0
    loaded, told = transformers.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(told.values())
    assert loaded.dtype == torch.bfloat16
    for (name, ours), theirs in zip(loaded.state_dict().items(), model.state_dict().values(), strict=True):
        assert torch.equal(ours, theirs.bfloat16()), name
    checkpoint.reshard("out", "again", format="huggingface")
    assert not checkpoint.diff("out", "again")


def test_a_tied_model_that_transformers_saved_fills_a_trainers_state_dict():
    import transformers

    sizes = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=5, tie_word_embeddings=True)
    saved, fresh = transformers.LlamaForCausalLM(config), transformers.LlamaForCausalLM(config)
    saved.save_pretrained("base")
    assert "lm_head.weight" not in checkpoint.inspect("base").tensors
    checkpoint.reshard("base", "out", format="dcp")
    dcp.load({"model": fresh.state_dict()}, checkpoint_id="out")
    assert all(map(torch.equal, fresh.state_dict().values(), saved.state_dict().values()))


def test_metas_rows_are_those_that_rotate_as_transformers_does():
    """Attention scores from Meta's complex rotation of neighbouring rows, and from transformers' on ours."""
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

    config = LlamaConfig(hidden_size=16, num_attention_heads=2, num_hidden_layers=1, vocab_size=3)
    config.save_pretrained("llama")
    wq, wk, x = torch.randn(16, 16), torch.randn(16, 16), torch.randn(5, 16)
    for rank in range(2):
        shards = {f"layers.0.attention.{name}.weight": w.chunk(2)[rank] for name, w in (("wq", wq), ("wk", wk))}
        torch.save({**shards, "tok_embeddings.weight": torch.ones(3, 8)}, f"llama/consolidated.0{rank}.pth")
    checkpoint.reshard("llama", "out", format="huggingface")
    ours = load_file("out/model.safetensors")

    def heads(weight):
        return (x @ weight.T).view(5, 2, 8).transpose(0, 1)

    rotary = LlamaRotaryEmbedding(config)
    turns = torch.polar(torch.ones(5, 4), torch.arange(5)[:, None] * rotary.inv_freq)
    q, k = (torch.view_as_complex(heads(w).unflatten(-1, (4, 2))) * turns for w in (wq, wk))
    projected = (heads(ours[f"model.layers.0.self_attn.{name}_proj.weight"])[None] for name in "qk")
    our_q, our_k = apply_rotary_pos_emb(*projected, *rotary(x, torch.arange(5)[None]))
    torch.testing.assert_close((our_q @ our_k.mT)[0], (q @ k.mH).real, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("ocdbt", [True, False])
@pytest.mark.parametrize("zarr3", [False, True])
def test_a_run_of_optax_under_orbaxs_manager(tmp_path, ocdbt, zarr3):
    import jax
    import optax
    import orbax.checkpoint as ocp

    params = {"dense": {"kernel": jax.numpy.arange(24.0).reshape(4, 6), "bias": jax.numpy.ones(6, "bfloat16")}}
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
    _, moments = optimizer.update(params, optimizer.init(params), params)
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3)
    with ocp.CheckpointManager(tmp_path / "run", item_handlers=handler) as manager:
        manager.save(5, args=ocp.args.PyTreeSave({"params": params, "opt_state": moments, "note": "first"}))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        checkpoint.reshard("run", "torch", format="dcp")
    assert [str(warning.message) for warning in said] == ["run has 1 step; taking 5"]
    state, adam = checkpoint.load("torch"), moments[1][0]
    assert state["note"] == "first"
    for name, weight in params["dense"].items():
        assert state[f"model.dense.{name}"].tobytes() == np.asarray(weight).tobytes()
        assert (
            state[f"optimizer.state.dense.{name}.exp_avg_sq"].tobytes() == np.asarray(adam.nu["dense"][name]).tobytes()
        )
        assert state[f"optimizer.state.dense.{name}.step"] == 1


def test_a_cast_checkpoint_has_torchs_bits():
    weights = {"w": torch.randn(1000, 1500), "turned": torch.randn(300, 200, dtype=torch.float64).T}
    torch.save(weights, "model.pt")
    checkpoint.reshard("model.pt", "out", dtype="bfloat16")
    save_file({name: tensor.bfloat16().contiguous() for name, tensor in weights.items()}, "torch.safetensors")
    checkpoint.verify("out", "torch.safetensors")
