"""JAX arrays and torch tensors over MPI, on the host and as if on an accelerator; and what autograd is told."""

import warnings
from contextlib import nullcontext
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch

import layoutmath as lm
from layoutmath.core.libraries.base import Device
from layoutmath.core.libraries.jax_arrays import Jax
from layoutmath.core.libraries.torch_tensors import Torch
from tests.mpi.clusters import one_node
from tests.mpi.launch import run_python
from tests.mpi.test_libraries import small_chunks

MESH = lm.Mesh({"x": 2})
ROWS, CYCLIC = lm.Layout(MESH, ("x",)), lm.Layout(MESH, (None, lm.Cut("x", cyclic=2)))


def as_if_on_an_accelerator(library, handle):
    """The CPU's arrays then go the way of a GPU's: by the library's own slices and copies."""

    def device(self, _):
        return Device(self, handle, "stand-in")

    return mock.patch.multiple(library, device_of=device, find_device=device)


def round_trips(comm, put, fetch, dtype):
    """`fetch` checks the kind of array."""
    whole = (np.arange(40 * 24) % 64).reshape(40, 24).astype(dtype)
    local, first = put(ROWS.shard(whole, comm.rank)), comm.rank == 0
    with small_chunks(400):
        if first:
            comm.send({"w": put(whole)}, 1)
        for found, expected in [
            (put(whole) if first else comm.recv(0)["w"], whole),
            (comm.reshard(local, whole.shape, ROWS, CYCLIC), CYCLIC.shard(whole, comm.rank)),
            (comm.reshard(local, whole.shape, ROWS, ROWS, axes=(1, 0)), ROWS.shard(whole.T, comm.rank)),
            (comm.all_reduce(put(whole), async_op=True).wait(), whole + whole),
            (comm.all_reduce(put(whole[1, 1, ...])), whole[1, 1] + whole[1, 1]),
            (comm.broadcast(put(whole) if first else None), whole),
            (comm.all_gather(local, axis=0), whole),
            (ROWS.shard(put(whole), 1), whole[20:]),
        ]:
            np.testing.assert_array_equal(fetch(found), expected, strict=True)


def with_jax(comm, accelerator, dtype):
    import jax

    def fetch(array):
        assert isinstance(array, jax.Array) and array.devices() == {device}
        return np.asarray(array)

    device = jax.devices("cpu")[0]
    with as_if_on_an_accelerator(Jax, device) if accelerator else nullcontext():
        round_trips(comm, jax.numpy.asarray, fetch, dtype)
    x, whole = jax.numpy.ones(2), lm.Layout(MESH)
    with pytest.raises(lm.LayoutError, match="out is a JAX array, which cannot be changed"):
        comm.all_reduce(x, out=x)
    with pytest.raises(TypeError, match="being traced"):
        jax.jit(comm.all_reduce)(x)
    with pytest.raises(lm.LayoutError, match="would round a result of float64"):
        comm.prepare_model({"w": (2,)}, "float32", whole, whole, dst_dtypes="float64")({"w": x})


def with_torch(comm, accelerator, dtype):
    def fetch(tensor):
        assert type(tensor) is torch.Tensor and tensor.dtype == own
        return tensor.double().numpy().astype(dtype)

    own = getattr(torch, np.dtype(dtype).name)
    with as_if_on_an_accelerator(Torch, torch.device("cpu")) if accelerator else nullcontext():
        round_trips(comm, lambda array: torch.from_numpy(array.astype(float)).to(own), fetch, dtype)
        parameter = torch.nn.Parameter(torch.ones(3, 2, dtype=own).T)
        assert comm.all_reduce(parameter, out=parameter).eq(2).all()


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("accelerator", [False, True])
@pytest.mark.parametrize("function", [with_jax, with_torch])
def test_an_array_comes_back_as_it_went_in(ranks, function, accelerator, dtype):
    one_node(2).run(ranks, function, accelerator, dtype)


def test_dlpack_gives_bfloat16_too():
    from layoutmath.core.libraries import dlpack

    tensor = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T[1:]
    assert dlpack.view(tensor, "x").astype(float).tolist() == tensor.tolist()
    with pytest.raises(lm.LayoutError, match="which NumPy lacks"):
        dlpack.view(torch.zeros(2, dtype=torch.float4_e2m1fn_x2), "x")


def beside_autograd(comm):
    x = torch.zeros(2, 4, requires_grad=True)
    calls = [
        comm.all_reduce,
        comm.all_gather,
        lambda y: comm.reshard(y, (4, 4), ROWS, CYCLIC),
        lambda y: ROWS.shard(y, 0),
    ]
    for call in calls:
        with pytest.warns(UserWarning, match="no gradient will flow back") as warned:
            call(x.exp())
        assert {warning.filename for warning in warned} == {__file__}
    y = x.exp()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        comm.all_reduce([x, y.detach()])
        with torch.no_grad():
            comm.all_reduce(y, async_op=True).wait()

    for overwrite in [
        lambda y: comm.all_reduce(y, out=y),
        lambda y: comm.broadcast(y, out=y),
        lambda y: comm.reshard(y, (4, 4), ROWS, ROWS, out=y),
        lambda y: (comm.send(y, comm.rank), comm.recv(comm.rank, out=y)),
    ]:
        y = x.exp()
        overwrite(y.detach())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_autograd_hears_of_a_cut_graph_and_of_an_overwritten_tensor(ranks):
    one_node(2).run(ranks, beside_autograd)


def test_a_program_that_keeps_its_communicator_ends_without_a_word():
    program = (
        "import torch; from layoutmath.mpi import Communicator; comm = Communicator();"
        "x = torch.ones(2, requires_grad=True); x.sum().backward(); comm.all_reduce(x.grad)"
    )
    assert run_python(1, "-c", program).stderr == ""
