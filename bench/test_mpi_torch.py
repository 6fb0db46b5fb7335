"""Resharding and `all_reduce` on two ranks, beside torch on gloo in the same processes."""

import ml_dtypes
import numpy as np
import pytest

import layoutmath as lm
from bench.ranks import SIZES, race, rewritten, square
from tests.mpi.launch import Ranks, mpi_name

pytest.importorskip("mpi4py")
torch = pytest.importorskip("torch")


def join_gloo(store):
    from mpi4py import MPI

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=MPI.COMM_WORLD.rank, world_size=2)


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    with Ranks(2) as ranks:
        ranks.call(join_gloo, tmp_path_factory.mktemp("gloo") / "store")
        yield lambda function, *arguments: ranks.call(function, *arguments)[0]


def time_reshard(nbytes):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    from layoutmath.mpi import Communicator

    comm, mesh, shape = Communicator(), lm.Mesh({"tp": 2}), square(nbytes)
    rows, columns = lm.Layout(mesh, ("tp",)), lm.Layout(mesh, (None, "tp"))
    local, refresh = rewritten(nbytes // 2)
    local = local.reshape(-1, shape[1])
    tensor = DTensor.from_local(torch.from_numpy(local), init_device_mesh("cpu", (2,)), [Shard(0)])
    candidates = {
        "ours": lambda: comm.reshard(local, shape, rows, columns),
        "peer": lambda: tensor.redistribute(placements=[Shard(1)]).to_local(),
    }
    assert (candidates["ours"]() == candidates["peer"]().numpy()).all()
    return race(candidates, nbytes, refresh)


@pytest.mark.parametrize("size", SIZES)
def test_unprepared_reshard(timed, report, size):
    work = f"reshard, rows to columns, {size}, on {mpi_name()}"
    report(work, *timed(time_reshard, SIZES[size]).values(), beside="DTensor.redistribute on gloo", faster=15)


def time_all_reduce(nbytes, dtype):
    from layoutmath.mpi import Communicator

    comm, (x, refresh) = Communicator(), rewritten(nbytes, dtype)
    tensor = torch.from_numpy(x.view(np.uint8)).view(getattr(torch, dtype.__name__))
    candidates = {"ours": lambda: comm.all_reduce(x, out=x), "peer": lambda: torch.distributed.all_reduce(tensor)}
    return race(candidates, nbytes, refresh, seconds=0.3)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_all_reduce(timed, report, dtype, size):
    work = f"{dtype.__name__} all_reduce, {size}, on {mpi_name()}"
    report(work, *timed(time_all_reduce, SIZES[size], dtype).values(), beside="torch on gloo", faster=4)


def time_reshard_on_gloo(collective, nbytes):
    """Both sides make a new tensor, and ours is not prepared."""
    from layoutmath.interop.torch import reshard

    dist, mesh, shape = torch.distributed, lm.Mesh({"tp": 2}), square(nbytes)
    rows, half = lm.Layout(mesh, ("tp",)), shape[0] // 2

    def all_to_all():
        out = torch.empty(shape[0], half)
        dist.all_to_all_single(out, local.view(half, 2, half).transpose(0, 1).contiguous().view(out.shape))
        return out

    def all_gather():
        dist.all_gather_into_tensor(out := torch.empty(shape), local)
        return out

    def reduce_scatter():
        dist.reduce_scatter_tensor(out := torch.empty(half, shape[1]), local)
        return out

    src, dst, by_hand = {
        "all_to_all_single": (rows, lm.Layout(mesh, (None, "tp")), all_to_all),
        "all_gather_into_tensor": (rows, lm.Layout(mesh), all_gather),
        "reduce_scatter_tensor": (lm.Layout(mesh, partial="tp"), rows, reduce_scatter),
    }[collective]
    local = torch.rand(src.local_shape(shape, dist.get_rank()))
    candidates = {"ours": lambda: reshard(local, shape, src, dst), "peer": by_hand}
    assert torch.equal(candidates["ours"](), by_hand())
    return race(candidates, nbytes)


@pytest.mark.parametrize("size", ["1 MB", "64 MB"])
@pytest.mark.parametrize("collective", ["all_to_all_single", "all_gather_into_tensor", "reduce_scatter_tensor"])
def test_reshard_on_gloo(timed, report, collective, size):
    times = timed(time_reshard_on_gloo, collective, SIZES[size])
    report(f"`interop.torch.reshard` on gloo, {size}", *times.values(), beside=f"`{collective}` by hand", at_most=1.1)
