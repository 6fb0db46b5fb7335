"""Push a trainer's weights, live, to inference ranks that shard them differently.

    mpiexec -n 5 python examples/trainer_to_inference.py [MODEL] [--prompt TEXT]

Ranks 0 and 1 hold a Llama-style model as FSDP does: every weight cut by rows. Ranks 2 to 4 serve it tensor-parallel,
with the fused matrices of `fused_server.toml`. The weights are pushed, changed and pushed again. Each time the servers
compute the next token in NumPy, and rank 0 holds their logits to those of `transformers`, which needs torch.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

import layoutmath as lm
from layoutmath import checkpoint
from layoutmath.mpi import Communicator

TRAINER = lm.Mesh({"dp": 2})
SERVER = lm.Mesh({"tp": 3}, ranks=range(2, 5))
RULES = Path(__file__).with_name("fused_server.toml")
DECAY = 0.99  # stands for a training step


def next_logits(tp, weights, config, tokens):
    """The forward pass on the ranks of `tp`, with two all-reduces for each layer."""
    head_size = config["hidden_size"] // config["num_attention_heads"]
    heads, kv_heads = (config[key] // tp.size for key in ("num_attention_heads", "num_key_value_heads"))
    angles = np.outer(np.arange(len(tokens)), config["rope_theta"] ** (-np.arange(0, head_size, 2) / head_size))
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def rotate(x):
        first, second = np.split(x, 2, axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def attend(qkv):
        by_head = qkv.reshape(len(tokens), -1, head_size).swapaxes(0, 1)
        q, k, v = np.split(by_head, [heads, heads + kv_heads])
        k, v = (x.repeat(heads // kv_heads, axis=0) for x in (rotate(k), v))
        scores = np.where(np.tri(len(tokens), dtype=bool), rotate(q) @ k.swapaxes(1, 2) / head_size**0.5, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        return (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(len(tokens), -1)

    embedding = weights["model.embed_tokens.weight"]
    (words,) = lm.Layout(lm.Mesh({"tp": tp.size}), ("tp",), uneven="ceil").slices((config["vocab_size"],), tp.rank)
    mine = (words.start <= tokens) & (tokens < words.stop)
    x = tp.all_reduce(embedding[np.where(mine, tokens - words.start, 0)] * mine[:, None])
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        qkv = linear(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn.qkv_proj")
        x += tp.all_reduce(linear(attend(qkv), f"{layer}.self_attn.o_proj"))
        gate, up = np.split(linear(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp.gate_up_proj"), 2, -1)
        x += tp.all_reduce(linear(gate * (1 + np.tanh(gate / 2)) / 2 * up, f"{layer}.mlp.down_proj"))
    return tp.all_gather(weights.get("lm_head.weight", embedding) @ norm(x[-1], "model.norm"), axis=0)


class Judge:
    """The same model in `transformers`, whole, on one rank."""

    def __init__(self, folder, prompt):
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        torch.set_grad_enabled(False)
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.tokens = self.tokenizer(prompt, return_tensors="pt").input_ids

    def step(self):
        for parameter in self.model.parameters():
            parameter.mul_(DECAY)

    def check(self, logits):
        expected = self.model(self.tokens).logits[0, -1].numpy()
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
        token, difference = self.tokenizer.decode(logits.argmax()), np.abs(logits - expected).max()
        return f"next token {token!r}; the logits are within {difference:.0e} of transformers'"


def find(comm, model):
    """The model's folder. If it must be downloaded, rank 0 does that."""
    if Path(model).is_dir():
        return Path(model)
    patterns = ["*.json", "*.safetensors", "merges.txt"]
    folder = snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*") if comm.rank == 0 else ""
    return Path(comm.broadcast(np.array(folder)).item())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--prompt", default="The capital of France is")
    arguments = parser.parse_args()
    comm = Communicator()
    if comm.size != TRAINER.size + SERVER.size:
        parser.error(f"start it with mpiexec -n {TRAINER.size + SERVER.size}")

    folder = find(comm, arguments.model)
    config = json.loads((folder / "config.json").read_text())
    shapes = {name: tensor.shape for name, tensor in checkpoint.inspect(folder).tensors.items()}
    src = dict.fromkeys(shapes, lm.Layout(TRAINER, ("dp",), uneven="ceil"))
    server = checkpoint.RuleLayouts(f"{RULES}:tp={SERVER.size}", shapes, np.float32, model=config, ranks=SERVER.ranks)

    push = comm.prepare_model(shapes, np.float32, src, server.layouts)
    shards = {name: shard.astype(np.float32) for name, shard in checkpoint.load(folder, src, comm=comm).items()}
    weights = {name: np.empty(shape, np.float32) for name, shape in server.local_shapes(comm.rank).items()}
    tp = comm.along(SERVER, "tp")
    judge = Judge(folder, arguments.prompt) if comm.rank == 0 else None
    tokens = comm.broadcast(judge.tokens[0].numpy() if judge else None)

    for step in range(2):
        comm.barrier()
        start = time.perf_counter()
        with server.filling(weights, comm.rank) as targets:
            push(shards, out=targets)
        comm.barrier()
        seconds = time.perf_counter() - start
        logits = comm.broadcast(next_logits(tp, weights, config, tokens) if tp else None, root=SERVER.ranks[0])
        if judge:
            print(f"step {step}: pushed {push.plan.moved_bytes / 1e6:.0f} MB in {seconds:.2f} s; {judge.check(logits)}")
            judge.step()
        for shard in shards.values():
            shard *= DECAY


if __name__ == "__main__":
    main()
