"""CuPy arrays and CUDA tensors over MPI, and CUDA tensors over NCCL. `make test-gpu` runs this; it needs a GPU.

Ranks of MPI may share a GPU, but NCCL needs one for each. LAYOUTMATH_TEST_DEVICE=cpu rehearses torch's part on gloo.
"""

import os
import socket
from datetime import timedelta

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed as dist

import layoutmath as lm
from layoutmath.interop.torch import autograd, prepare_model
from tests.mpi.clusters import one_node
from tests.mpi.launch import Ranks
from tests.peers.test_other_libraries import CYCLIC, MESH, ROWS, round_trips

DEVICE = os.environ.get("LAYOUTMATH_TEST_DEVICE", "cuda")
needs_cuda = pytest.mark.skipif(DEVICE == "cpu", reason="this is a rehearsal")


@pytest.fixture(scope="module")
def ranks():
    assert DEVICE == "cpu" or torch.cuda.is_available(), "torch finds no GPU"
    with Ranks(2) as launched:
        yield launched


def own_device(rank):
    if DEVICE == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def with_cupy(comm):
    import cupy

    def fetch(array):
        assert type(array) is cupy.ndarray and array.device == device
        return array.get()

    with cupy.cuda.Device(own_device(comm.rank).index) as device, cupy.cuda.Stream(non_blocking=True):
        round_trips(comm, cupy.asarray, fetch, np.float32)
        x = cupy.ones((3, 2)).T
        assert (comm.all_reduce(x, out=x) == 2).all()


@needs_cuda
def test_cupy_over_mpi(ranks):
    one_node(2).run(ranks, with_cupy)


def with_tensors(comm, dtype):
    def fetch(tensor):
        assert tensor.device == device and tensor.dtype == own
        return tensor.cpu().double().numpy().astype(dtype)

    device, own = own_device(comm.rank), getattr(torch, np.dtype(dtype).name)
    round_trips(comm, lambda array: torch.from_numpy(array.astype(float)).to(device, own), fetch, dtype)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_tensors_over_mpi(ranks, dtype):
    one_node(2).run(ranks, with_tensors, dtype)


def train(comm):
    from layoutmath.mpi import Parameters

    device = own_device(comm.rank)
    model = torch.nn.Linear(3, 2).to(device)
    parameters = Parameters(comm, model)
    model(torch.full((3,), 1.0 + 2 * comm.rank, device=device)).sum().backward()
    assert parameters.average_gradients(norms=True).global_norm == pytest.approx(26**0.5)
    assert model.weight.grad.eq(2).all()


def test_a_module_over_mpi(ranks):
    one_node(2).run(ranks, train)


def reshard_and_push(rank, comm, prepare_push):
    device, whole = own_device(rank), torch.arange(512.0 * 2048).reshape(512, 2048)
    local, expected = ROWS.shard(whole, rank).to(device), CYCLIC.shard(whole, rank).to(device)
    push = prepare_push({"w": whole.shape}, torch.float32, ROWS, CYCLIC, dst_dtypes=torch.bfloat16)
    assert torch.equal(push({"w": local}, async_op=True).wait()["w"], expected.bfloat16())

    x = local.requires_grad_()
    y = autograd.reshard(x, whole.shape, ROWS, lm.Layout(MESH), grad=lm.Layout(MESH, partial="x"), comm=comm)
    (y.square() * (1 + rank)).sum().backward()
    assert torch.equal(y, whole.to(device)) and torch.equal(x.grad, 6 * x)


def over_mpi(comm):
    reshard_and_push(comm.rank, comm, comm.prepare_model)


def test_a_gradient_and_a_push_over_mpi(ranks):
    one_node(2).run(ranks, over_mpi)


def over_nccl(comm, path):
    os.environ["NCCL_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # the loopback
    backend = dist.get_default_backend_for_device(own_device(comm.rank))
    store = dist.FileStore(path, 2)
    dist.init_process_group(backend, store=store, rank=comm.rank, world_size=2, timeout=timedelta(seconds=60))
    reshard_and_push(comm.rank, None, prepare_model)
    dist.destroy_process_group()


def test_a_gradient_and_a_push_over_nccl(ranks, tmp_path):
    if DEVICE == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs")
    one_node(2).run(ranks, over_nccl, str(tmp_path / "store"))
