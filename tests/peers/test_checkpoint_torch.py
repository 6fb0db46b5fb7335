"""Checkpoints that torch and transformers write, and ours in their hands."""

import json

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from layoutmath import checkpoint
from layoutmath.cli import main
from tests.checkpoint.files import SAMPLES
from tests.peers import checkpoint_jobs as jobs

pytestmark = pytest.mark.timeout(900)  # each of several processes imports torch


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_hub_model_gives_the_same_logits_after_tp3_and_tp9():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    patterns = ["*.json", "model.safetensors", "merges.txt"]
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns, ignore_patterns="onnx/*")
    assert main(["reshard", model, "tp3", "--to", "tp=3"]) == 0
    assert main(["reshard", "tp3", "tp9", "--to", "tp=9", "--memory", "8M"]) == 0
    assert main(["reshard", "tp9", "whole", "--max-file-size", "100MB"]) == 0

    keys = "model.layers.7.self_attn.k_proj.weight"
    heads = load_file(f"{model}/model.safetensors")[keys].chunk(3)
    assert all(
        torch.equal(load_file(f"tp9/rank_{rank}/model.safetensors")[keys], heads[rank // 3]) for rank in range(9)
    )

    def logits(folder):
        tokens = AutoTokenizer.from_pretrained(folder)("A layout says which rank holds", return_tensors="pt")
        with torch.no_grad():
            return AutoModelForCausalLM.from_pretrained(folder)(**tokens).logits

    assert torch.equal(logits("whole"), logits(model))


@pytest.mark.parametrize("family", ["GPT2", "Llama", "Mistral", "Qwen2", "Qwen3", "Phi3"])
def test_each_familys_ranks_compute_terms_of_the_whole_layer(family):
    """A rank's tensors make a model with fewer heads, whose attention and MLP sum over the ranks to the whole's."""
    import transformers

    def build(ways):
        sizes = {"num_hidden_layers": 2, "hidden_size": 32, "vocab_size": 10, "pad_token_id": 0, "eos_token_id": 1}
        if family == "GPT2":
            sizes |= {"n_head": 4, "n_inner": 48 // ways}
        else:
            sizes |= {"num_attention_heads": 4 // ways, "num_key_value_heads": max(2 // ways, 1), "head_dim": 8}
            sizes |= {"intermediate_size": 48 // ways}
        return transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**sizes)).eval()

    torch.manual_seed(0)
    whole = build(1)
    whole.save_pretrained("model")
    checkpoint.reshard("model", "out", dst="pp=2,tp=4")
    checkpoint.verify("model", "out")
    inputs = torch.randn(1, 5, 32)
    shards = [load_file(f"out/rank_{rank}/model.safetensors") for rank in range(4, 8)]

    def terms(block, prefix, parts, **arguments):
        for shard in shards:
            own = {name.removeprefix(prefix): tensor for name, tensor in shard.items() if name.startswith(prefix)}
            for name, tensor in own.items():
                module, _, kind = name.rpartition(".")
                setattr(block.get_submodule(module), kind, torch.nn.Parameter(tensor))
                block.get_submodule(module).nf = tensor.shape[-1]
            block.split_size = 8
            yield parts(block(inputs, **arguments))

    if family == "GPT2":
        full, small, prefix = whole.transformer.h[1], build(4).transformer.h[1], "transformer.h.1."
        attention, arguments = "attn", {}
    else:
        full, small, prefix = whole.model.layers[1], build(4).model.layers[1], "model.layers.1."
        rotation = whole.model.rotary_emb(inputs, torch.arange(5)[None])
        attention, arguments = "self_attn", {"position_embeddings": rotation, "attention_mask": None}
    torch.testing.assert_close(sum(terms(small.mlp, prefix + "mlp.", lambda out: out)), full.mlp(inputs))
    found = sum(terms(getattr(small, attention), f"{prefix}{attention}.", lambda out: out[0], **arguments))
    torch.testing.assert_close(found, getattr(full, attention)(inputs, **arguments)[0])


def test_fsdp2_saved_on_two_ranks_resumes_on_three(tmp_path):
    (tmp_path / "fsdp.toml").write_text('uneven = "ceil"\n[mesh]\ndp = 3\n[[rule]]\nmatch = "model.*"\ndims = ["dp"]')
    jobs.launch(jobs.train_and_save, 2, tmp_path)
    with pytest.warns(UserWarning, match="safetensors cannot hold 'optim.param_groups.0.lr'"):
        checkpoint.reshard("saved", "converted", dst="fsdp.toml")
    jobs.launch(jobs.resume, 3, tmp_path)
    expected = json.loads((tmp_path / "before0.json").read_text())
    for losses in json.loads((tmp_path / "after2.json").read_text()):
        assert losses == pytest.approx(expected, rel=1e-12)


def test_both_formats_with_every_dtype_and_the_sample(tmp_path):
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905
    tensors = {name: torch.arange(21).reshape(7, 3).to(getattr(torch, name)) for name in names}
    save_file(tensors, "whole.safetensors")
    jobs.launch(jobs.save_model, 2, tmp_path, "whole.safetensors")
    for folder in ("distcp", "sharded"):
        checkpoint.verify(folder, "whole.safetensors")
    (tmp_path / "sample").mkdir()
    jobs.launch(jobs.save_sample, 2, tmp_path / "sample")
    checkpoint.verify("sample/distcp", SAMPLES / "distcp", skip=["object"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_rarer_dtypes_and_views_of_one_process():
    import torch.distributed.checkpoint as dcp

    names = [
        "uint16",
        "uint32",
        "uint64",
        "complex64",
        "complex128",
        "float8_e5m2",
        "float8_e4m3fnuz",
        "float8_e8m0fnu",
    ]
    tensors = {name: torch.arange(1, 7).reshape(2, 3).to(getattr(torch, name)).T for name in names}
    tensors |= {"sliced": torch.arange(24).reshape(4, 6)[1:, ::2], "broadcast": torch.arange(3).expand(2, 3)}
    dcp.save(tensors, checkpoint_id="saved", no_dist=True)
    loaded = checkpoint.load(
        "saved", out={name: torch.empty(tensor.shape, dtype=tensor.dtype) for name, tensor in tensors.items()}
    )
    for name, tensor in tensors.items():
        assert loaded[name].view(torch.uint8).tolist() == tensor.contiguous().view(torch.uint8).tolist(), name
    del tensors["complex128"]
    checkpoint.save("ours", tensors, {})
    checkpoint.verify("saved", "ours", skip=["complex128"])
