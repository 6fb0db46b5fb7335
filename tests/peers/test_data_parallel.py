"""`Parameters` of a module, beside torch's DDP. The `on_rank_*` functions run on each of four ranks."""

import copy
import gc
import weakref
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import layoutmath as lm
from tests.mpi.clusters import make, one_node


class Net(nn.Module):
    """With tied and frozen weights, buffers, and a layer that runs only on demand."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(7, 6), nn.BatchNorm1d(6)
        self.middle, self.optional, self.head = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 7)
        self.head.weight = self.embedding.weight
        self.middle.bias.requires_grad_(False)
        self.register_buffer("mask", torch.full((3,), torch.finfo(torch.float64).min, dtype=torch.float64))
        self.double()

    def forward(self, tokens, optional=True, reentrant=None):
        x = self.norm(self.embedding(tokens))
        x = self.middle(x) if reentrant is None else checkpoint(self.middle, x, use_reentrant=reentrant)
        return self.head(self.optional(x.tanh()) if optional else x).logsumexp(1).mean()


def start():
    """Each rank has other weights and other data. A bucket holds about one weight."""
    from layoutmath.mpi import Parameters

    comm = make(one_node(4), timeout=60, bucket_mb=400 / 2**20)
    torch.manual_seed(comm.rank)
    model = Net()
    twin = copy.deepcopy(model)
    return comm, model, Parameters(comm, model), twin


def tokens():
    return torch.randint(7, (5,))


def on_rank_beside_ddp(case):
    comm, model, parameters, twin = start()
    ddp = DistributedDataParallel(twin, find_unused_parameters=case == "unused")
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9, weight_decay=0.1) for each in (model, twin)]
    for step in range(4):
        options = {"optional": comm.rank < step} if case == "unused" else {}
        options |= {"reentrant": case == "reentrant"} if case in ("reentrant", "checkpoint") else {}
        for optimizer in optimizers:
            optimizer.zero_grad(set_to_none=step != 2)
        for is_last in [False, True] if case in ("no_sync", "accumulate") else [True]:
            batch = tokens()
            for forward, no_sync in [(model, parameters.no_sync), (ddp, ddp.no_sync)]:
                with no_sync() if case == "no_sync" and not is_last else nullcontext():
                    forward(batch, **options).backward()
        averaged = parameters.average_gradients(missing="zero" if case == "unused" else "error", norms=True)
        gradients = [weight.grad for weight in twin.parameters() if weight.grad is not None]
        assert averaged.global_norm == pytest.approx(nn.utils.get_total_norm(gradients).item())
        for optimizer in optimizers:
            optimizer.step()
        torch.testing.assert_close(list(model.parameters()), list(twin.parameters()), rtol=0, atol=1e-12)


@pytest.mark.parametrize("case", ["plain", "accumulate", "no_sync", "unused", "checkpoint", "reentrant"])
def test_training_matches_ddp(run, case):
    run(on_rank_beside_ddp, case)


def on_rank_buffers():
    comm, model, parameters, _ = start()
    model(tokens()).backward()
    expected = sum(comm.all_gather(model.norm.running_mean)) / 4
    parameters.average_gradients()
    torch.testing.assert_close(model.norm.running_mean, expected)
    assert expected.any() and model.mask.isfinite().all()


def test_buffers_are_averaged_and_a_constant_one_keeps_its_bits(run):
    run(on_rank_buffers)


def on_rank_buffer_under_two_names():
    from layoutmath.mpi import Parameters

    comm = make(one_node(4), timeout=60)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    shared = torch.zeros(3)
    model[0].register_buffer("same", shared)
    model[1].register_buffer("same", shared)
    model[1].register_buffer("view", shared.view(3))
    parameters = Parameters(comm, model)
    shared += comm.rank
    model(torch.ones(2)).sum().backward()
    parameters.average_gradients()
    assert shared.tolist() == [1.5] * 3


def test_a_buffer_may_have_several_names(run):
    run(on_rank_buffer_under_two_names)


def on_rank_overlap():
    from layoutmath.mpi import Communicator

    _, model, _, _ = start()
    started = []
    with mock.patch.object(Communicator, "all_reduce", autospec=True, side_effect=Communicator.all_reduce) as calls:
        model.embedding.weight.register_hook(lambda _: started.append(calls.call_count))
        model(tokens()).backward()
    return started


def test_buckets_start_while_backward_runs(run):
    assert all(count >= 2 for (count,) in run(on_rank_overlap))


def on_rank_changes_and_faults():
    from layoutmath.mpi import Parameters

    comm, model, parameters, _ = start()

    def step(backward=True, **options):
        model.zero_grad()
        if backward:
            model(tokens(), **options).backward()

    def assert_ranks_agree():
        for gradient in (weight.grad for weight in model.parameters() if weight.requires_grad):
            assert all(torch.equal(gradient, other) for other in comm.all_gather(gradient))

    step(optional=comm.rank != 2)
    with pytest.raises(lm.LayoutError, match=r"on rank 2: the gradient of 'optional\.bias' is missing"):
        parameters.average_gradients()
    step(backward=comm.rank != 1)  # it has run out of data
    parameters.average_gradients(missing="zero")
    assert_ranks_agree()

    model.middle.bias.requires_grad_()
    model.optional = nn.Linear(6, 6).double()
    for _ in range(2):
        step()
        parameters.average_gradients()
        assert_ranks_agree()
        assert all(torch.equal(model.optional.weight, other) for other in comm.all_gather(model.optional.weight))
    step()
    if comm.rank == 3:
        model.head.bias.grad += 1
    parameters.average_gradients()
    assert_ranks_agree()

    with pytest.raises(lm.LayoutError, match="on rank 0"):
        Parameters(comm, nn.Linear(2, 3 if comm.rank else 2))
    parameters.clear()
    if comm.rank == 0:
        step()  # alone, so it must not communicate


def test_a_module_may_change_and_faults_raise_on_all_ranks(run):
    run(on_rank_changes_and_faults)


def on_rank_checkpointed_throughout():
    from layoutmath.mpi import Communicator, Parameters

    comm, model = make(one_node(4), timeout=60), nn.Sequential(*(nn.Linear(2, 2) for _ in range(5)))
    Parameters(comm, model)
    x = torch.full((2,), float(comm.rank), requires_grad=True)
    gradients = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    for layer in model:
        x = checkpoint(layer, x, use_reentrant=True)
    with mock.patch.object(Communicator, "all_reduce", autospec=True, side_effect=Communicator.all_reduce) as calls:
        x.sum().backward()
    torch.testing.assert_close([weight.grad for weight in model.parameters()], comm.all_reduce(gradients, op="mean"))
    return calls.call_count


def test_nested_backwards_average_once(run):
    assert run(on_rank_checkpointed_throughout) == [2] * 4  # the one bucket, and which weights were used


def on_rank_failed_backward():
    comm, model, parameters, _ = start()
    model(tokens()).backward()
    if comm.rank == 1:
        with model.embedding.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
            model(tokens()).backward()
    else:
        model(tokens()).backward()
    parameters.average_gradients(missing="zero")
    model.zero_grad()
    model(tokens()).backward()
    return parameters.average_gradients(norms=True).global_norm


def test_training_goes_on_after_a_backward_that_raised(run):
    assert len(set(run(on_rank_failed_backward))) == 1


def on_rank_cast_and_dropped():
    from layoutmath.mpi import Parameters

    comm, model = make(one_node(4), timeout=60), nn.Linear(2, 2)
    parameters = Parameters(comm, model)
    nn.init.constant_(model.double().weight, comm.rank)
    parameters.broadcast(root=2)
    model.register_buffer("quantised", torch.full((2,), comm.rank).to(torch.float8_e4m3fn))
    parameters.broadcast(root=3)
    assert model.weight.eq(2).all() and model.quantised.float().eq(3).all()

    weight = weakref.ref(model.weight)
    del model, parameters
    gc.collect()
    assert weight() is None


def test_a_module_may_be_cast_or_quantised_and_is_freed_when_dropped(run):
    run(on_rank_cast_and_dropped)


def on_rank_registered_tensors():
    from layoutmath.mpi import Parameters

    comm = make(one_node(4), timeout=60)
    weight, parameters = torch.zeros(2, requires_grad=True), Parameters(comm)
    weight.sum().backward()
    parameters.add("weight", weight, gradient=weight.grad)
    for step, missing in enumerate(["error", "error", "zero"]):
        weight.grad = None
        if step < 2 or comm.rank:
            (weight * (comm.rank + step)).sum().backward()
        parameters.average_gradients(missing=missing)
        assert weight.grad.tolist() == [[1.5, 2.5, 3][step]] * 2


def test_a_registered_tensors_gradient_is_read_at_each_step(run):
    run(on_rank_registered_tensors)
