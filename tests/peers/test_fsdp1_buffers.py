"""`FlatBuffer` against the flat parameters and Adam state of real FSDP1, on gloo ranks."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

import layoutmath as lm
from layoutmath.models import FlatBuffer


def make_model():
    torch.manual_seed(0)
    units = [torch.nn.Sequential(torch.nn.Linear(a, b), torch.nn.LayerNorm(b)) for a, b in ((5, 7), (7, 3))]
    return torch.nn.ModuleList(units).double()


def adam_step(units):
    optimizer = torch.optim.Adam([p for unit in units for p in unit.parameters()])
    (units[1](units[0](torch.linspace(-1, 2, 10).reshape(2, 5).double())) ** 3).sum().backward()
    optimizer.step()
    return optimizer


def run_rank(rank, ranks, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    found = {}
    for original in (False, True):
        units = [
            FullyShardedDataParallel(u, device_id=torch.device("cpu"), use_orig_params=original) for u in make_model()
        ]
        flats = [unit._handle.flat_param for unit in units]
        found[f"weights{original}"] = torch.cat(flats).detach().numpy()
        if not original:
            optimizer = adam_step(units)
            found["exp_avg"] = torch.cat([optimizer.state[flat]["exp_avg"] for flat in flats]).numpy()
    np.savez(folder / f"{rank}.npz", **found)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """For 2 and for 3 ranks, what each rank of FSDP1 held."""
    found = {}
    for ranks in (2, 3):
        folder = tmp_path_factory.mktemp("fsdp")
        subprocess.run([sys.executable, __file__, str(ranks), folder], check=True, timeout=120)
        found[ranks] = [dict(np.load(folder / f"{rank}.npz")) for rank in range(ranks)]
    return found


def flat_buffer(ranks, **options):
    units = [
        {f"{n}.{name}": tuple(p.shape) for name, p in unit.named_parameters()} for n, unit in enumerate(make_model())
    ]
    return FlatBuffer(units, lm.Mesh({"dp": ranks}), "dp", rule="fsdp1", **options)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("original", [False, True])
def test_flat_parameters(saved, ranks, original):
    flat, weights = flat_buffer(ranks, align=16 // 8 if original else None), make_model().state_dict()
    for rank in range(ranks):
        ours = flat.pack({name: flat.layouts[name].shard(weights[name], rank) for name in weights}, rank)
        theirs = saved[ranks][rank][f"weights{original}"]
        # FSDP1 fills the gaps that it makes for alignment with 42.
        np.testing.assert_array_equal(ours.numpy(), np.where(theirs == 42, 0, theirs), strict=True)


def test_adam_state_of_two_ranks_becomes_that_of_three(saved):
    two, three = flat_buffer(2), flat_buffer(3)
    views = [two.views(saved[2][rank]["exp_avg"], rank) for rank in range(2)]
    moved = {
        name: lm.plan(shape, two.layouts[name], three.layouts[name]).apply({r: views[r][name] for r in range(2)})
        for name, shape in two.shapes.items()
    }
    for rank in range(3):
        ours = three.pack({name: shards[rank] for name, shards in moved.items()}, rank)
        assert ours.any()
        np.testing.assert_allclose(ours, saved[3][rank]["exp_avg"], rtol=1e-12, atol=1e-15)


if __name__ == "__main__":
    count = int(sys.argv[1])
    torch.multiprocessing.start_processes(run_rank, (count, Path(sys.argv[2])), count, start_method="fork")
