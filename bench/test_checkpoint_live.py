"""Saving and loading inside a job: GPT-2 with Adam's state on 2 ranks, beside torch's Distributed Checkpoint."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import layoutmath as lm
from layoutmath import checkpoint
from layoutmath.checkpoint.formats import writer_of
from layoutmath.checkpoint.live import offers
from layoutmath.checkpoint.sinks.files import Writer
from layoutmath.checkpoint.storage import locate
from layoutmath.distributed.group import Group

BLOCK = {
    **{f"ln_{n}.{kind}": (768,) for n in (1, 2) for kind in ("weight", "bias")},
    **{"attn.c_attn.weight": (768, 2304), "attn.c_attn.bias": (2304,)},
    **{"attn.c_proj.weight": (768, 768), "attn.c_proj.bias": (768,)},
    **{"mlp.c_fc.weight": (768, 3072), "mlp.c_fc.bias": (3072,)},
    **{"mlp.c_proj.weight": (3072, 768), "mlp.c_proj.bias": (768,)},
}
GPT2 = {"wte.weight": (50257, 768), "wpe.weight": (1024, 768), "ln_f.weight": (768,), "ln_f.bias": (768,)}
GPT2 |= {f"h.{layer}.{name}": shape for layer in range(12) for name, shape in BLOCK.items()}
ROUNDS = 3


def with_adam(make, step):
    moments = {
        name: {"step": step(), "exp_avg": make(shape), "exp_avg_sq": make(shape)} for name, shape in GPT2.items()
    }
    groups = [{"lr": 1e-3, "betas": (0.9, 0.999), "params": list(GPT2)}]
    weights = {name: make(shape) for name, shape in GPT2.items()}
    return {"model": weights, "optimizer": {"state": moments, "param_groups": groups}}


def job():
    """What each of the two processes runs. A time is that of the slower rank, in the best round."""
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed import tensor

    dist.init_process_group("gloo")
    mesh, world, best = dist.init_device_mesh("cpu", (2,)), dist.group.WORLD, {}

    def state(dim):
        def make(shape):
            made = tensor.empty(shape, device_mesh=mesh, placements=[tensor.Shard(dim % len(shape))])
            made.to_local().uniform_()
            return made

        return with_adam(make, lambda: torch.tensor(7.0))

    def timed(name, work, finish=lambda _: None):
        dist.barrier()
        began = time.perf_counter()
        result = work()
        seconds = torch.tensor(time.perf_counter() - began)
        finish(result)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        best[name] = min(best.get(name, np.inf), seconds.item())

    def clear():
        for folder in ("ours", "torchs") if dist.get_rank() == 0 else ():
            shutil.rmtree(folder, ignore_errors=True)
        os.sync()

    def read_into_the_cache(folder):
        """Some machines soon drop pages that are not used, which would favour the files that were written last."""
        if dist.get_rank() == 0:
            subprocess.run(["find", folder, "-type", "f", "-exec", "cat", "{}", "+"], stdout=subprocess.DEVNULL)

    rows, columns = state(0), state(-1)
    shards = [leaf.to_local().numpy() for leaf in torch.utils._pytree.tree_leaves(rows) if hasattr(leaf, "to_local")]
    source = np.concatenate([shard.ravel() for shard in shards])
    target = source.copy()
    for _ in range(ROUNDS):
        clear()
        timed("memcpy", lambda: np.copyto(target, source))
        timed("pause", lambda: checkpoint.save("ours", rows, comm=world, async_op=True), lambda handle: handle.wait())
        timed("torch's pause", lambda: dcp.async_save(rows, checkpoint_id="torchs"), lambda future: future.result())
        clear()
        timed("save", lambda: checkpoint.save("ours", rows, comm=world))
        timed("torch's save", lambda: dcp.save(rows, checkpoint_id="torchs"))  # which also syncs its files
        read_into_the_cache("torchs")
        timed("torch's load", lambda: dcp.load(columns, checkpoint_id="torchs"))
        columns["model"]["wpe.weight"].zero_()
        read_into_the_cache("ours")
        timed("load", lambda: checkpoint.load("ours", out=columns, comm=world))
    assert torch.equal(columns["model"]["wpe.weight"].full_tensor(), rows["model"]["wpe.weight"].full_tensor())
    clear()
    Path(f"times{dist.get_rank()}.json").write_text(json.dumps(best))
    dist.destroy_process_group()


def test_gpt2_with_adam_on_two_ranks(tmp_path, report):
    pytest.importorskip("torch")
    from tests.peers.test_live_jobs import torchrun

    torchrun(2, "bench.test_checkpoint_live", "job", tmp_path)
    times = json.loads((tmp_path / "times0.json").read_text())
    work = "GPT-2 with Adam's state on 2 ranks"
    report(f"save {work}, synced", times["save"], times["torch's save"], beside="torch's dcp.save", faster=1.5)
    pause = "the pause of a repeated background save of it"
    report(pause, times["pause"], times["memcpy"], beside="one memcpy of the shards", at_most=1.3)
    report(pause, times["pause"], times["torch's pause"], beside="torch's async_save", faster=1)
    report("load it, from rows to columns", times["load"], times["torch's load"], beside="torch's dcp.load", faster=3)


class Simulated(Group):
    """One rank of a job whose other ranks' messages are known, by the messages that this one sends."""

    def __init__(self, size, others):
        super().__init__(size // 2, range(size))
        self.others = others

    def all_gather_bytes(self, data):
        return next(self.others)


class Recording(Group):
    def __init__(self, size):
        super().__init__(0, range(size))
        self.sent = []

    def all_gather_bytes(self, data):
        self.sent.append(data)
        return [data]


def planning_seconds(size, folder):
    """From the state to the files laid out, under FSDP's uneven cut, with nothing kept from an earlier save."""
    layout = lm.Layout(lm.Mesh({"dp": size}), ("dp",), uneven="ceil")

    def offer(rank):
        state = with_adam(lambda shape: np.empty(layout.local_shape(shape, rank), "float32"), lambda: np.zeros(()))
        layouts = with_adam(lambda _: layout, lambda: None)
        del layouts["optimizer"]["param_groups"]
        return offers.offer_of(state, layouts, {}, Recording(size))

    shapes = [tuple(layout.local_shape(shape, rank) for shape in set(GPT2.values())) for rank in range(size)]
    first_ranks, messages = {}, {}
    for rank, own in enumerate(shapes):
        if first_ranks.setdefault(own, rank) == rank:
            messages[own] = Recording(size)
            offers.Offers.shared(offer(rank), messages[own])
    rounds = [[messages[own].sent[number] for own in shapes] for number in range(6)]

    began = time.process_time()
    group = Simulated(size, iter(rounds))
    offered = offers.Offers.shared(offer(group.rank), group)
    offered.joint_values()
    plan = offers.SavePlan(offered.descriptions, group.rank, None, None)
    writer = Writer(writer_of("safetensors"), plan.output, locate(folder / "out"), overwrite=False, mode=0o700)
    assert len(writer.files) == 1 and writer.nbytes
    return time.process_time() - began


def test_planning_a_save_on_many_ranks(tmp_path, report):
    few, many = (min(planning_seconds(size, tmp_path) for _ in range(ROUNDS)) for size in (512, 4096))
    report("one rank's planning for a save at 4,096 ranks, simulated", many, few, beside="512 ranks", at_most=10)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
