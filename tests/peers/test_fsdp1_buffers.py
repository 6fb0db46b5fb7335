"""`FlatBuffer` against the flat parameters and Adam state of real FSDP1, on gloo ranks."""

import os
import socket

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

import layoutmath as lm
from layoutmath.models import FlatBuffer
from tests.mpi.launch import run_function


def make_model():
    torch.manual_seed(0)
    units = [torch.nn.Sequential(torch.nn.Linear(a, b), torch.nn.LayerNorm(b)) for a, b in ((5, 7), (7, 3))]
    return torch.nn.ModuleList(units).double()


def adam_step(units):
    optimizer = torch.optim.Adam([p for unit in units for p in unit.parameters()])
    (units[1](units[0](torch.linspace(-1, 2, 10).reshape(2, 5).double())) ** 3).sum().backward()
    optimizer.step()
    return optimizer


def on_rank(store):
    """What this rank of FSDP1 holds in a group of 3 ranks and, if it is in it, in a group of 2."""
    from mpi4py import MPI

    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # the loopback
    torch.set_num_threads(1)
    rank = MPI.COMM_WORLD.rank
    dist.init_process_group("gloo", store=dist.FileStore(store, 3), rank=rank, world_size=3)
    found = {}
    for ranks, group in {3: dist.group.WORLD, 2: dist.new_group([0, 1])}.items():
        for original in (False, True) if rank < ranks else ():
            options = {"process_group": group, "device_id": torch.device("cpu"), "use_orig_params": original}
            units = [FullyShardedDataParallel(unit, **options) for unit in make_model()]
            flats = [unit._handle.flat_param for unit in units]
            found[ranks, original] = torch.cat(flats).detach().numpy()
            if not original:
                optimizer = adam_step(units)
                found[ranks, "exp_avg"] = torch.cat([optimizer.state[flat]["exp_avg"] for flat in flats]).numpy()
    dist.destroy_process_group()
    return found


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return run_function(3, on_rank, str(tmp_path_factory.mktemp("gloo") / "store"))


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
        theirs = saved[rank][ranks, original]
        # FSDP1 fills the gaps that it makes for alignment with 42.
        np.testing.assert_array_equal(ours.numpy(), np.where(theirs == 42, 0, theirs), strict=True)


def test_adam_state_of_two_ranks_becomes_that_of_three(saved):
    two, three = flat_buffer(2), flat_buffer(3)
    views = [two.views(saved[rank][2, "exp_avg"], rank) for rank in range(2)]
    moved = {
        name: lm.plan(shape, two.layouts[name], three.layouts[name]).apply({r: views[r][name] for r in range(2)})
        for name, shape in two.shapes.items()
    }
    for rank in range(3):
        ours = three.pack({name: shards[rank] for name, shards in moved.items()}, rank)
        assert ours.any()
        np.testing.assert_allclose(ours, saved[rank][3, "exp_avg"], rtol=1e-12, atol=1e-15)
