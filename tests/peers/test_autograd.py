"""Reshards with a gradient, over MPI and over gloo. The `on_rank_*` functions run on each of four ranks."""

import copy
import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import layoutmath as lm
from layoutmath import reference
from layoutmath.interop.torch.autograd import prepare, redistribute, reshard
from tests.mpi.clusters import communicator, one_node
from tests.mpi.samples import few
from tests.strategies import Spec, generated, random_reshard, random_terms, with_partial

ALL = lm.Mesh({"tp": 4})
COPIES, TERMS = lm.Layout(ALL), lm.Layout(ALL, partial="tp")
ROWS, COLUMNS = (lm.Layout(ALL, dims, uneven="balanced") for dims in [("tp",), (None, "tp")])
FRAMED = lm.Layout(ALL, (lm.Cut("tp", halo=1, uneven="balanced"),))
FIRST, LAST = lm.Mesh({"x": 2}), lm.Mesh({"x": 2}, ranks=[3, 2])

on_both = pytest.mark.parametrize("carrier", ["mpi", "gloo"])


def comm_of(carrier):
    return communicator(one_node(4)) if carrier == "mpi" else None


def seeded(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def without_partial(spec):
    return Spec(spec.name, *spec.args, **{name: value for name, value in spec.options.items() if name != "partial"})


def random_case(rng):
    """Two layouts that hold sums or copies, and one for the gradient."""
    while True:
        case = random_reshard(rng, world=4, transpose=False, extras=True)
        grad = with_partial(rng, without_partial(case.dst))
        if all(set(spec.build().partial.values()) <= {"sum"} for spec in (case.src, case.dst, grad)):
            return case, grad


def on_rank_against_the_reference(carrier, case, grad):
    rank, shape = dist.get_rank(), case.shape
    src, dst, arrives = (spec.build(reference) for spec in (case.src, case.dst, grad))
    terms, gradients = random_terms(src, shape), random_terms(arrives, shape, seed=1)
    x = torch.from_numpy(terms[rank]).requires_grad_() if rank in terms else None
    layouts = case.src.build(), case.dst.build()
    y = reshard(x, shape, *layouts, grad=grad.build(), comm=comm_of(carrier))
    expected = lm.plan(shape, *layouts).apply(terms)[rank] if rank in dst.mesh.ranks else np.empty(0)
    np.testing.assert_array_equal(y.detach(), expected, strict=True)

    y.backward(torch.from_numpy(gradients.get(rank, np.empty(0))))
    if x is not None:
        whole = arrives.merge(gradients, shape).ravel()
        places = zip(src.elements(shape, rank), src.is_read(shape, rank), strict=True)
        assert x.grad.ravel().tolist() == [whole[element] if is_read else 0 for element, is_read in places]


@on_both
@few(2)
@given(drawn=generated(random_case))
def test_each_element_that_is_read_gets_the_whole_gradient(run, carrier, drawn):
    run(on_rank_against_the_reference, carrier, *drawn)


GRADCHECKED = {
    "uneven": (ROWS, COLUMNS),
    "fused, with repeated heads": (COLUMNS, lm.Layout(ALL, (lm.Cut("tp", parts=(4, 1), uneven="repeat"),))),
    "halos": (FRAMED, lm.Layout(ALL, (None, lm.Cut("tp", halo=(1, 2), periodic=True, uneven="ceil")))),
    "disjoint": (lm.Layout(FIRST, ("x",), uneven="pad"), lm.Layout(LAST, (None, "x"))),
    "a sum": (TERMS, COPIES),
    "a mean": (COPIES.replace(partial={"tp": "mean"}), ROWS),
}


def on_rank_gradcheck(carrier, name):
    """A function of the whole tensor, in which each rank does its own thing with its shard."""
    comm, shape, (src, dst) = comm_of(carrier), (5, 2), GRADCHECKED[name]
    parts = dst if name in ("uneven", "disjoint", "a mean") else dst.replace(partial="tp")
    move = prepare(shape, src, dst, grad=parts, comm=comm)

    def function(whole):
        x = reshard(whole, shape, COPIES, src, grad=src.replace(partial="tp") if src is FRAMED else None, comm=comm)
        return reshard(move(x).mul(1 + dist.get_rank()).sin(), shape, parts, COPIES, comm=comm)

    whole, fast = seeded(*shape).requires_grad_(), {"fast_mode": carrier == "gloo"}
    assert torch.autograd.gradcheck(function, whole, **fast)
    assert torch.autograd.gradgradcheck(function, whole, seeded(*shape, seed=1).requires_grad_(), **fast)


@on_both
@pytest.mark.parametrize("name", GRADCHECKED)
def test_gradcheck_holds_to_the_second_derivative(run, carrier, name):
    run(on_rank_gradcheck, carrier, name)


def on_rank_means(carrier):
    means = COPIES.replace(partial={"tp": "mean"})
    x = torch.full((3,), float(dist.get_rank()), requires_grad=True)
    reshard(x, (3,), means, COPIES, comm=comm_of(carrier)).sum().backward()
    assert x.grad.tolist() == [0.25] * 3


@on_both
def test_a_term_of_a_mean_gets_its_share(run, carrier):
    run(on_rank_means, carrier)


def on_rank_megatron(carrier, between):
    """An MLP, cut along its hidden dim. Before and after it the tokens are in the layout `between`."""
    comm, rank = comm_of(carrier), dist.get_rank()
    wholes = [seeded(*shape, seed=seed).requires_grad_() for seed, shape in enumerate([(7, 3), (3, 6), (6, 3)])]
    (F.gelu(wholes[0] @ wholes[1]) @ wholes[2]).square().sum().backward()
    layouts = between, COLUMNS, ROWS
    x, up, down = (lay.shard(w.detach(), rank).requires_grad_() for lay, w in zip(layouts, wholes, strict=True))
    gathered = reshard(x, (7, 3), between, COPIES, grad=TERMS, comm=comm)
    reshard(F.gelu(gathered @ up) @ down, (7, 3), TERMS, between, comm=comm).square().sum().backward()
    for shard, layout, whole in zip((x, up, down), layouts, wholes, strict=True):
        torch.testing.assert_close(shard.grad, layout.shard(whole.grad, rank))


@on_both
@pytest.mark.parametrize("between", [COPIES, ROWS], ids=["tensor", "sequence"])
def test_megatrons_four_operators(run, carrier, between):
    run(on_rank_megatron, carrier, between)


def on_rank_who_needs_a_gradient(carrier):
    comm, rank = comm_of(carrier), dist.get_rank()
    x = torch.ones(2, dtype=torch.bfloat16, requires_grad=rank == 1)
    reshard(x, (2,), TERMS, COPIES, comm=comm).mul_(3).sum().backward()
    assert x.grad.tolist() == [3, 3] if rank == 1 else x.grad is None
    tokens = reshard(torch.arange(2) if rank < 2 else None, (2,), lm.Layout(FIRST), lm.Layout(LAST), comm=comm)
    assert tokens.dtype == torch.int64 and tokens.tolist() == ([] if rank < 2 else [0, 1])
    data = reshard(torch.ones(2) if rank < 2 else None, (2,), lm.Layout(FIRST), lm.Layout(LAST), comm=comm)
    assert not data.requires_grad
    with torch.inference_mode():
        means = reshard(x, (2,), COPIES.replace(partial={"tp": "mean"}), COPIES, comm=comm)
    assert means.tolist() == [1, 1]


@on_both
def test_all_ranks_record_a_call_if_one_needs_a_gradient(run, carrier):
    run(on_rank_who_needs_a_gradient, carrier)


def on_rank_faults(carrier):
    comm, rank = comm_of(carrier), dist.get_rank()
    x, maxima = torch.ones(4, requires_grad=True), COPIES.replace(partial={"tp": "max"})

    def call(x=x, src=COPIES, dst=COPIES, **options):
        return reshard(x, (4,), src, dst, comm=comm, **options)

    def in_another_order():
        results = [call(), call()]
        results[rank == 2].sum().backward()

    for message, fault in [
        ("gradients of different calls", in_another_order),
        ("grad mode is off on rank 3", torch.set_grad_enabled(rank != 3)(call)),
        ("only through a sum or a mean", lambda: call(src=maxima)),
        ("grad is .* on rank 0 but", lambda: call(grad=COPIES if rank else TERMS)),
        (r"grad gives this rank the shape \(1,\)", lambda: call(grad=ROWS)),
        ("on rank 1: x must be a torch tensor, not NoneType", lambda: call(None if rank == 1 else x)),
        ("on ranks 2-3: x has shape .* must be None or empty", lambda: call(src=lm.Layout(FIRST))),
        (r"on rank 2: local is .* of shape \(3,\)", lambda: call(x[1:] if rank == 2 else x)),
        ("dtype is float64|float64 .* on rank 0", lambda: call(x if rank else x.double())),
    ]:
        with pytest.raises(lm.LayoutError, match=message):
            fault()
    assert call(x.detach() * rank, src=maxima).tolist() == [3] * 4
    with pytest.warns(UserWarning, match=r"pass grad=dst.replace\(partial=\('tp',\)\)") as warned:
        call(dst=FRAMED)
    assert warned[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        call(x.exp(), dst=FRAMED, grad=FRAMED).sum().backward()


@on_both
def test_faults_raise_on_all_ranks(run, carrier):
    run(on_rank_faults, carrier)


def on_rank_dtensors(carrier):
    comm, whole, weights = comm_of(carrier), seeded(5, 3), seeded(3, 3, seed=1)
    grid, pair = DeviceMesh("cpu", [[0, 1], [2, 3]]), DeviceMesh("cpu", [2, 3])
    rng, choices = random.Random(0), [Shard(0), Shard(1), Replicate()]
    for mesh in (grid, grid, grid, pair):
        before, after = rng.choices(choices, k=2), rng.choices(choices, k=mesh.ndim)
        x = distribute_tensor(whole, grid, before, src_data_rank=None).requires_grad_()
        y = redistribute(x, mesh, after, comm=comm)
        (gradient,) = torch.autograd.grad(y.pow(3).sum(), x, create_graph=True)
        assert list(gradient.placements) == before
        torch.testing.assert_close(gradient.full_tensor(), 3 * whole**2)
        if mesh is grid:
            gradient.sum().backward()
            torch.testing.assert_close(x.grad.full_tensor(), 6 * whole)

    # The gradient of the input of a column-parallel layer arrives as partial values.
    x = DTensor.from_local(whole / 2, grid, [Partial(), Replicate()]).requires_grad_()
    y = redistribute(x, grid, [Replicate()] * 2, comm=comm)
    (y @ distribute_tensor(weights, grid, [Replicate(), Shard(1)], src_data_rank=None)).square().sum().backward()
    assert x.grad.placements == (Replicate(),) * 2
    torch.testing.assert_close(x.grad.to_local(), 2 * whole @ weights @ weights.T)


@on_both
def test_a_dtensor_moves_with_its_gradient_also_to_another_mesh(run, carrier):
    run(on_rank_dtensors, carrier)


def on_rank_in_pairs():
    rank = dist.get_rank()
    group, _ = dist.new_subgroups(2)
    pair = lm.Layout(lm.Mesh({"tp": 2}, ranks=[rank // 2 * 2, rank // 2 * 2 + 1]))
    x = torch.ones(1, requires_grad=True)
    reshard(x, (1,), pair, pair, grad=pair.replace(partial="tp"), comm=group).mul(rank).sum().backward()
    return x.grad.item()


def test_a_torch_group_of_some_ranks(run):
    assert run(on_rank_in_pairs) == [1, 1, 5, 5]


def on_rank_recomputed(carrier, reentrant):
    gather = copy.deepcopy(prepare((5,), ROWS, COPIES, grad=TERMS, comm=comm_of(carrier)))  # as with its module
    x = ROWS.shard(seeded(5), dist.get_rank()).requires_grad_()
    checkpoint(lambda x: gather(x.square()).square(), x, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(x.grad, 16 * x**3)


@on_both
@pytest.mark.parametrize("reentrant", [False, True])
def test_activations_may_be_recomputed(run, carrier, reentrant):
    run(on_rank_recomputed, carrier, reentrant)
