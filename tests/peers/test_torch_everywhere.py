"""CPU tensors go into every call as they are, `out=` is written in place, and the results are tensors."""

import pytest
import torch

import layoutmath as lm
from layoutmath import checkpoint
from tests.mpi.clusters import one_node

DTYPES = ["float32", "bfloat16", "float8_e4m3fn", "int64"]
MESH = lm.Mesh({"tp": 2})
ROWS, COLUMNS, COPIES = lm.Layout(MESH, ("tp",)), lm.Layout(MESH, (None, "tp")), lm.Layout(MESH)
FIRST, SECOND = (lm.Layout(lm.Mesh({}, ranks=[rank])) for rank in range(2))


def sample(dtype, times=1):
    """Not contiguous, and a parameter where it can be one."""
    x = (times * torch.arange(8)).reshape(2, 4).to(getattr(torch, dtype)).T
    return x.requires_grad_() if x.is_floating_point() else x


def check(got, expected):
    if isinstance(expected, dict):
        assert got.keys() == expected.keys()
        got, expected = [got[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            check(*pair)
    elif expected is None:
        assert got is None
    else:
        assert isinstance(got, torch.Tensor) and got.dtype == expected.dtype
        assert torch.equal(got.double(), expected.double())


def check_call(function, *arguments, expected, **options):
    """Once for a new result, and once into tensors of the caller's."""

    def blank(x):
        if isinstance(x, dict):
            return {key: blank(value) for key, value in x.items()}
        return list(map(blank, x)) if isinstance(x, list) else x if x is None else torch.ones_like(x)

    check(function(*arguments, **options), expected)
    out = blank(expected)
    function(*arguments, **options, out=out)
    check(out, expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_in_memory(dtype):
    x = sample(dtype)
    shards = {rank: ROWS.shard(x, rank) for rank in range(2)}
    check(shards, dict(enumerate(x.chunk(2))))
    check(ROWS.merge(shards, x.shape), x)
    check(lm.plan(x.shape, ROWS, COLUMNS).apply(shards), dict(enumerate(x.chunk(2, 1))))


def between_ranks(comm, dtype):
    x = sample(dtype)
    rank, first = comm.rank, comm.rank == 0
    rows, columns, shapes = x.chunk(2)[rank], x.chunk(2, 1)[rank], {"w": x.shape}
    check_call(comm.reshard, rows, x.shape, ROWS, COLUMNS, expected=columns)
    check_call(comm.reshard, x if first else None, x.shape, FIRST, ROWS, dtype=x.dtype, expected=rows)
    check_call(comm.prepare(x.shape, x.dtype, FIRST, SECOND), x if first else None, expected=None if first else x)
    check_call(comm.prepare_model(shapes, x.dtype, FIRST, ROWS), {"w": x} if first else {}, expected={"w": rows})
    check_call(comm.broadcast_copies, {"w": x} if first else {}, shapes, x.dtype, COPIES, expected={"w": x})
    check_call(comm.gather_whole, rows, x.shape, ROWS, expected=x)
    check_call(comm.broadcast, {"w": x} if first else None, expected={"w": x})
    check_call(comm.all_gather, rows, expected=list(x.chunk(2)))
    check_call(comm.all_gather, columns, axis=1, expected=x)
    check_call(comm.gather, rows, axis=0, expected=x if first else None)
    check_call(comm.scatter, x if first else None, expected=rows)
    check_call(comm.scatter, list(x.chunk(2)) if first else None, expected=rows)
    check_call(comm.all_to_all, list(rows.chunk(2, 1)), expected=list(columns.chunk(2)))
    if first:
        comm.send(x, 1)
        comm.send(x, 1)
    else:
        check_call(comm.recv, 0, expected=x)
    if x.element_size() > 1:  # float8 has no reductions
        twice = sample(dtype, 2)
        check_call(comm.all_reduce, [x, rows[:1] * 0], expected=[twice, rows[:1] * 0])
        check_call(comm.reduce, x, expected=twice if first else None)
        check_call(comm.reduce_scatter, x, expected=twice.chunk(2)[rank])
        check_call(comm.reshard, x, x.shape, COPIES, ROWS, reduce="sum", expected=twice.chunk(2)[rank])
        check(comm.all_reduce(x, async_op=True).wait(), twice)


@pytest.mark.parametrize("dtype", DTYPES)
def test_between_ranks(ranks, dtype):
    one_node(2).run(ranks, between_ranks, dtype)


def registered(comm, dtype):
    from layoutmath.mpi import Parameters

    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).to(getattr(torch, dtype))
    parameters, linear, norm = Parameters(comm), *model
    for name, weight in model.named_parameters():
        parameters.add(name, torch.nn.init.constant_(weight, comm.rank + 1))
    parameters.add("mean", norm.running_mean.fill_(2 * comm.rank), kind="statistic")
    parameters.add("count", norm.num_batches_tracked.fill_(comm.rank + 7), kind="constant")
    parameters.average_statistics()
    parameters.broadcast()
    assert linear.weight.eq(1).all() and norm.running_mean.eq(1).all() and norm.num_batches_tracked == 7

    (linear.weight.sum() * (1 + 2 * comm.rank) + (4 * linear.bias.sum() if comm.rank else 0)).backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    averaged = parameters.average_gradients(gradients, missing="zero", check_finite=True, norms=True)
    assert averaged.arrays["0.weight"] is linear.weight.grad and averaged.global_norm == 6
    check(linear.weight.grad, torch.full_like(linear.weight, 2))
    check(averaged.arrays["0.bias"], torch.full_like(linear.bias, 2))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_modules_parameters(ranks, dtype):
    one_node(2).run(ranks, registered, dtype)


def through_files(comm, dtype, folder):
    x = sample(dtype)
    checkpoint.save(folder, {"w": x.chunk(2)[comm.rank]}, {"w": ROWS}, comm=comm)
    columns = x.chunk(2, 1)[comm.rank]
    out = {"w": torch.ones_like(columns)}
    assert checkpoint.load(folder, {"w": COLUMNS}, out=out, comm=comm)["w"] is out["w"]
    check(out, {"w": columns})


@pytest.mark.parametrize("dtype", DTYPES)
def test_through_files(ranks, dtype, tmp_path):
    one_node(2).run(ranks, through_files, dtype, tmp_path / "saved")


def with_replaced_storage(comm):
    from layoutmath.mpi import Parameters

    weight, gradient, parameters = torch.zeros(2), torch.zeros(2), Parameters(comm)
    parameters.add("w", weight, gradient=gradient)
    for step in (1.0, 2.0):
        weight.data, gradient.data = (torch.full((2,), step + comm.rank) for _ in range(2))
        parameters.broadcast()
        parameters.average_gradients()
        assert weight.tolist() == [step] * 2
        assert gradient.tolist() == [step + (comm.size - 1) / 2] * 2


def test_registered_tensors_may_get_new_storage(ranks):
    one_node(2).run(ranks, with_replaced_storage)
