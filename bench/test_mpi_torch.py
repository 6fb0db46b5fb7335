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
