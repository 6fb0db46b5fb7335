"""`Plan.collective` and `Plan.cost`. `check_plan` holds the cost of every generated plan to its transfers too."""

import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given

import layoutmath as lm
from layoutmath import Collective, Cut, Layout, Mesh, reference
from layoutmath.reference import algebra
from tests.core.algebra.cases import random_plain_layout, random_small_mesh
from tests.core.oracle import check_cost, twin
from tests.strategies import Spec, chance, generated, random_layout, random_terms

MESH = Mesh({"dp": 2, "tp": 4})


def random_even_plan(rng):
    mesh, shape = random_small_mesh(rng), rng.choice(((8,), (24,), (4, 6), (8, 4), (2, 6, 4)))
    other_mesh = Spec("Mesh", {"x": 2, "y": 3}, ranks=range(10, 16)) if chance(rng, 8) else mesh
    src = random_plain_layout(rng, mesh, shape)
    dst = random_plain_layout(rng, other_mesh, shape, partial=chance(rng, 4))
    return lm.plan(shape, src.build(), dst.build(), rotate=rng.randrange(3))


def random_plan_between_relatives(rng):
    """Any layout, with one axis more or less on some dim."""
    shape, inner = rng.choice(((12, 4), (6, 10), (7, 8))), Spec("Mesh", {"a": 2, "b": 2})
    spec = random_layout(rng, shape, extras=True, mesh=inner)
    layouts = []
    while len(layouts) < 2:
        base = spec.build() if spec.name == "Layout" and not chance(rng, 20) else Layout(inner.build())
        dims, place = [*map(list, base.dims), [], []][:2], rng.choice((0, 1, "partial", "replicas"))
        if place in (0, 1):
            dims[place].append(Cut("z", uneven="ceil"))
        partial = [*base.partial, *(["z"] if place == "partial" else [])]
        try:
            layouts.append(base.replace(mesh=Mesh({"a": 2, "z": 2, "b": 2}), dims=dims, partial=partial))
            layouts[-1].local_shape(shape, 0)
        except lm.LayoutError:
            layouts.clear()
    return lm.plan(shape, *layouts)


def check_collective(plan, *, is_complete):
    theirs = reference.plan(plan.shape, twin(plan.src), twin(plan.dst))
    check_cost(plan, theirs)
    if plan.collective == Collective("local") or (plan.collective is None and not is_complete):
        return
    shards = {rank: np.nan_to_num(shard) for rank, shard in random_terms(theirs.src, plan.shape).items()}
    possible = algebra.collectives(theirs, shards)
    assert plan.collective in (possible or [None])


@given(generated(random_even_plan))
def test_an_even_plan_is_the_collective_that_does_the_same(plan):
    check_collective(plan, is_complete=True)


def test_a_collective_among_other_cuts_does_the_same_as_its_plan():
    plans = [random_plan_between_relatives(random.Random(seed)) for seed in range(100)]
    for plan in plans:
        check_collective(plan, is_complete=False)
    kinds = Counter(plan.collective and plan.collective.kind for plan in plans)
    assert set(kinds) == {None, "local", "all_gather", "all_reduce", "reduce_scatter", "all_to_all"}


@pytest.mark.parametrize(
    ("src", "dst", "expected"),
    [
        (Layout(MESH), Layout(MESH, ("tp",)), Collective("local")),
        (Layout(MESH, (("tp", "dp"),)), Layout(MESH), Collective("all_gather", ("tp", "dp"), 0)),
        (Layout(MESH, partial=("dp", "tp")), Layout(MESH, partial="dp"), Collective("all_reduce", ("tp",))),
        (Layout(MESH, partial="tp"), Layout(MESH, (None, "tp")), Collective("reduce_scatter", ("tp",), None, 1)),
        (Layout(MESH, (("dp", "tp"),)), Layout(MESH, ("dp", "tp")), Collective("all_to_all", ("tp",), 0, 1)),
        (Layout(MESH, (("dp", "tp"),)), Layout(MESH, ("tp",)), None),
        (Layout(MESH, (Cut("tp", zigzag=True),)), Layout(MESH), None),
        (Layout(MESH, (Cut("tp", halo=1),)), Layout(MESH, (Cut("tp", halo=1),)), None),
    ],
)
def test_the_usual_moves(src, dst, expected):
    assert lm.plan((8, 8), src, dst).collective == expected


def test_the_cost_of_a_billion_ranks_needs_no_visit():
    mesh = Mesh({"dp": 2**15, "tp": 2**15})
    plan = lm.plan((2**30, 2**30), Layout(mesh, (("dp", "tp"),)), Layout(mesh, ("dp", "tp")))
    others = 2**15 - 1
    assert plan.cost("float32") == lm.Cost(4 * 2**15 * others, 4 * 2**15 * others, others, others)
    assert plan.moved == 2**45 * others
    assert plan.collective == Collective("all_to_all", ("tp",), 0, 1)
