"""Torch jobs that the checkpoint tests run on several processes: `launch(job, ranks, folder)`."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def launch(job, ranks, folder, *arguments):
    with tempfile.TemporaryDirectory() as meeting:
        command = [sys.executable, __file__, job.__name__, f"{meeting}/store", str(ranks)]
        env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        processes = [subprocess.Popen([*command, str(rank), *arguments], cwd=folder, env=env) for rank in range(ranks)]
        try:
            assert [process.wait(400) for process in processes] == [0] * ranks
        finally:
            for process in processes:
                process.kill()


def training(mesh):
    """A sharded network, its optimizer, and a function that takes step `n` on this rank's part of a batch."""
    import torch
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 2)).double()
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

    def step(number):
        batch = torch.randn(12, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(number))
        mine = batch.chunk(mesh.size())[mesh.get_rank()]
        loss = (model(mine[:, :5]) - mine[:, 5:]).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach() / mesh.size()
        torch.distributed.all_reduce(total)
        return total.item()

    return model, optimizer, step


def train_and_save(mesh):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model, optimizer, step = training(mesh)
    for number in range(3):
        step(number)
    dcp.save(dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True)), checkpoint_id="saved")
    Path(f"before{mesh.get_rank()}.json").write_text(json.dumps([step(number) for number in range(3, 6)]))


def resume(mesh):
    """Once from the converted files, as torch's own library reads them, and once straight from torch's checkpoint."""
    from safetensors.torch import load_file
    from torch.distributed.checkpoint.state_dict import get_state_dict

    from layoutmath import checkpoint

    losses = []
    for converted in (True, False):
        model, optimizer, step = training(mesh)
        weights, state = get_state_dict(model, optimizer)
        tensors = {f"model.{name}": tensor for name, tensor in weights.items()}
        tensors |= {
            f"optim.state.{name}.{kind}": tensor for name, own in state["state"].items() for kind, tensor in own.items()
        }
        local = {name: tensor.to_local() if hasattr(tensor, "to_local") else tensor for name, tensor in tensors.items()}
        if converted:
            stored = load_file(f"converted/rank_{mesh.get_rank()}/model.safetensors")
            assert {name: tensor.shape for name, tensor in stored.items()} == {
                name: tensor.shape for name, tensor in local.items()
            }
            for name, tensor in local.items():
                tensor.copy_(stored[name])
        else:
            assert (
                checkpoint.load("saved", "fsdp.toml", rank=mesh.get_rank(), out=local)["optim.param_groups.0.lr"]
                == 0.05
            )
        losses.append([step(number) for number in range(3, 6)])
    Path(f"after{mesh.get_rank()}.json").write_text(json.dumps(losses))


def save_sample(mesh):
    """The checkpoint in tests/checkpoint/samples/distcp."""
    import fractions

    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import DTensor, Shard, distribute_tensor

    turned = torch.arange(240.0).reshape(2, 3, 40).chunk(2, dim=2)[mesh.get_rank()].permute(2, 0, 1).contiguous()
    state = {
        "rows": distribute_tensor(torch.arange(15).reshape(5, 3).bfloat16(), mesh, [Shard(0)]),
        "one": distribute_tensor(torch.tensor([[1234567, 7654321]]), mesh, [Shard(0)]),
        "turned": DTensor.from_local(turned.permute(1, 2, 0), mesh, [Shard(2)]),
        "fp8": torch.arange(4.0).to(torch.float8_e4m3fn),
        "empty": torch.zeros(0, 4),
        "optim": {"step": torch.tensor(7.0), "lr": 0.125, "betas": (0.9, 0.99), "name": "adam"},
        "object": fractions.Fraction(1, 3),
    }
    dcp.save(state, checkpoint_id="distcp")


def save_each_rank(mesh):
    """The state of `train_and_save`, and DTensors of other placements, as each rank's own `torch.save`."""
    import torch
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    model, optimizer, step = training(mesh)
    for number in range(3):
        step(number)
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
    Path("ranks").mkdir(exist_ok=True)
    torch.save(state, f"ranks/state_world_size_{mesh.size()}_rank_{mesh.get_rank()}.pt")
    Path(f"before{mesh.get_rank()}.json").write_text(json.dumps([step(number) for number in range(3, 6)]))

    grid = torch.distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    whole = torch.arange(40.0).view(8, 5)
    cuts = {
        "both": (grid, [Shard(1), Shard(0)]),
        "fsdp_on_tp": (grid, [_StridedShard(0, split_factor=2), Shard(0)]),
        "hybrid": (grid, [Replicate(), Shard(1)]),
        "part": (grid["tp"], [Shard(0)]),
        "same": (grid, [Replicate(), Replicate()]),
        "empty_shard": (mesh, [Shard(1)]),
    }
    Path("grid").mkdir(exist_ok=True)
    tensors = {name: distribute_tensor(whole, *cut) for name, cut in cuts.items()}
    torch.save(tensors, f"grid/rank{mesh.get_rank()}.pt")


def resume_with_torch(mesh, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model, optimizer, step = training(mesh)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    Path(f"after{mesh.get_rank()}.json").write_text(json.dumps([step(number) for number in range(3, 6)]))


def save_model(mesh, weights):
    """A model's tensors cut by rows, in both of torch's formats."""
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import load_file
    from torch.distributed.tensor import Shard, distribute_tensor

    state = {
        name: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)
        for name, tensor in sorted(load_file(weights).items())
    }
    dcp.save(state, checkpoint_id="distcp")
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter("sharded", save_distributed=True))


def main(job, store, ranks, rank, *arguments):
    import torch.distributed

    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=int(ranks), rank=int(rank))
    globals()[job](torch.distributed.init_device_mesh("cpu", (int(ranks),)), *arguments)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
