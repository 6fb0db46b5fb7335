"""What a training step sends, on two ranks: beside torch on gloo in the same processes, or beside our own."""

import numpy as np
import pytest

import layoutmath as lm
from bench.ranks import MB, race, square
from bench.test_mpi_torch import timed  # noqa: F401
from examples.reshard_gpt2 import MadeUpWeights
from tests.mpi.launch import mpi_name

torch = pytest.importorskip("torch")

GPT2 = MadeUpWeights().shapes


def time_forward_and_backward(is_prepared):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    from layoutmath.interop.torch import autograd
    from layoutmath.mpi import Communicator

    comm, mesh, shape = Communicator(), lm.Mesh({"tp": 2}), square(MB)
    rows, columns = lm.Layout(mesh, ("tp",)), lm.Layout(mesh, (None, "tp"))
    x, arriving = (torch.rand(layout.local_shape(shape, comm.rank)) for layout in (rows, columns))
    device_mesh, move = init_device_mesh("cpu", (2,)), autograd.prepare(shape, rows, columns, comm=comm)
    their_x = DTensor.from_local(x, device_mesh, [Shard(0)]).requires_grad_()
    their_arriving = DTensor.from_local(arriving, device_mesh, [Shard(1)])
    own_x = x.detach().requires_grad_()

    def ours():
        y = move(own_x) if is_prepared else autograd.reshard(own_x, shape, rows, columns, comm=comm)
        return torch.autograd.grad(y, own_x, arriving)[0]

    def peer():
        return torch.autograd.grad(their_x.redistribute(placements=[Shard(1)]), their_x, their_arriving)[0].to_local()

    assert torch.equal(ours(), peer())
    return race({"ours": ours, "peer": peer}, MB, lambda: (x.mul_(1), arriving.mul_(1)), seconds=1)


@pytest.mark.parametrize("form", ["prepared", "unprepared"])
def test_forward_and_backward(timed, report, form):  # noqa: F811
    work = f"forward and backward through a reshard, {form}, 1 MB, on {mpi_name()}"
    times = timed(time_forward_and_backward, form == "prepared")
    report(work, *times.values(), beside="DTensor.redistribute on gloo", faster=10)


class Weights(torch.nn.Module):
    """GPT-2's weights, with the least forward and backward that give each a gradient."""

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.zeros(shape) for shape in GPT2.values())

    def forward(self, scale):
        return Touch.apply(scale, *self.weights)


class Touch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scale, *weights):
        ctx.gradients = [scale.expand(weight.shape) for weight in weights]
        return scale.clone()

    @staticmethod
    def backward(ctx, _):
        return None, *ctx.gradients


def time_gradient_averaging():
    """Both times include adding to the gradients, which stay allocated. DDP works in place, its fastest way."""
    from layoutmath.mpi import Communicator, Parameters

    comm, model, twin = Communicator(), Weights(), Weights()
    parameters, scale = Parameters(comm, model), torch.tensor(float(comm.rank))
    ddp = torch.nn.parallel.DistributedDataParallel(twin, gradient_as_bucket_view=True)

    def ours():
        model(scale).backward()
        parameters.average_gradients()

    times = race({"ours": ours, "peer": lambda: ddp(scale).backward()}, 500 * MB)
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), twin.parameters(), strict=True))
    parameters.clear()
    return times


def test_gradient_averaging(timed, report):  # noqa: F811
    work = f"average GPT-2's gradients from the module, on {mpi_name()}"
    report(work, *timed(time_gradient_averaging).values(), beside="DDP on gloo", faster=2)


def time_push(src_ranks, dst_ranks):
    from layoutmath.mpi import Communicator

    comm, candidates = Communicator(), {}
    src = lm.Layout(lm.Mesh({"dp": len(src_ranks)}, ranks=src_ranks), ("dp",), uneven="ceil")
    server = lm.Mesh({"tp": len(dst_ranks)}, ranks=dst_ranks)
    dst = {name: lm.Layout(server, (None, "tp") if len(shape) > 1 else ()) for name, shape in GPT2.items()}
    moves = {
        dtype: comm.prepare_model(GPT2, "float32", src, dst, dst_dtypes=dtype) for dtype in ("bfloat16", "float32")
    }
    rng = np.random.default_rng(0)
    shards = {name: rng.random(shape, np.float32) for name, shape in moves["float32"].src_shapes.items()}
    outs = {dtype: move(shards) for dtype, move in moves.items()}
    assert all((outs["float32"][name].astype(half.dtype) == half).all() for name, half in outs["bfloat16"].items())
    for dtype, move in moves.items():
        candidates[dtype] = lambda move=move, out=outs[dtype]: move(shards, out=out)
    return race(candidates, 500 * MB)


PUSHES = {"from one rank to another": ([0], [1]), "rows to columns": ([0, 1], [0, 1])}


@pytest.mark.parametrize("push", PUSHES)
def test_converting_push(timed, report, push):  # noqa: F811
    work = f"push GPT-2 from float32 to bfloat16, {push}, on {mpi_name()}"
    report(work, *timed(time_push, *PUSHES[push]).values(), beside="our float32 push", at_most=0.8)
