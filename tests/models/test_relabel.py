"""Relabelling against trying every order with the planner."""

import sys
from itertools import permutations

import pytest
from hypothesis import given

import layoutmath as lm
from layoutmath.models import Relabelling, plan_model, relabel, relabel_model
from tests.strategies import generated, random_placed, random_reshard


def orders(ranks):
    return [Relabelling(dict(zip(ranks, order, strict=True)), 0, 0) for order in permutations(ranks)]


def stayers(relabelling):
    return sum(old == new for old, new in relabelling.ranks.items())


@given(generated(random_reshard, world=4))
def test_no_order_moves_less(case):
    src, dst = case.src.build(), case.dst.build()

    def moved(relabelling):
        return lm.plan(case.shape, src, relabelling.apply(dst), axes=case.axes).moved

    best = relabel(case.shape, src, dst, axes=case.axes)
    assert (best.moved, -stayers(best)) == min((moved(order), -stayers(order)) for order in orders(dst.mesh.ranks))
    assert best.moved == moved(best)
    assert best.moved + best.saved == lm.plan(case.shape, src, dst, axes=case.axes).moved


def random_permuted(rng):
    shape, spec = random_placed(rng)
    layout = spec.build()
    ranks = list(layout.mesh.ranks)
    return shape, layout, Relabelling(dict(zip(ranks, rng.sample(ranks, len(ranks)), strict=True)), 0, 0).apply(layout)


@given(generated(random_permuted))
def test_a_permutation_moves_nothing(case):
    shape, src, dst = case
    assert lm.plan(shape, src, relabel(shape, src, dst).apply(dst)).moved == 0


def test_a_model_is_weighed_in_bytes():
    shapes = {"a": (8, 4), "b": (8, 4), "c": (8, 4), "head": (6,)}
    mesh = lm.Mesh({"x": 2, "y": 2})
    src = dict.fromkeys(shapes, lm.Layout(mesh, ("x", "y"))) | {"head": lm.Layout(mesh, ("x",))}
    dst = src | {"a": lm.Layout(mesh, ("y", "x")), "head": lm.Layout(lm.Mesh({"z": 3}, ranks=[2, 3, 4]), ("z",))}
    for dtype, is_swapped in (("int8", False), ("float64", True)):
        dtypes = dict.fromkeys(shapes, "int16") | {"a": dtype}

        def moved(relabelling, dtypes=dtypes):
            return plan_model(shapes, dtypes, src, {name: relabelling.apply(dst[name]) for name in dst}).moved_bytes

        best = relabel_model(shapes, dtypes, src, dst)
        assert best.moved == moved(best) == min(map(moved, orders(range(5))))
        assert (best.ranks[1] == 2) == is_swapped


def test_block_cyclic_grids_of_many_ranks():
    cuts = (lm.Cut("row", cyclic=64), lm.Cut("column", cyclic=64))
    src, dst = lm.Layout(lm.Mesh({"row": 16, "column": 16}), cuts), lm.Layout(lm.Mesh({"column": 16, "row": 16}), cuts)
    best = relabel((50_000, 50_000), src, dst)
    assert best.moved == 0 and best.ranks[1] == 16


def test_limits_and_a_missing_scipy(monkeypatch):
    one = lm.Layout(lm.Mesh({}))
    with pytest.raises(lm.LayoutError, match="16,384 ranks"):
        relabel((4,), one, lm.Layout(lm.Mesh({"dp": 10**9})))
    with pytest.raises(lm.LayoutError, match=r"2\*\*62 bytes"):
        relabel_model({"w": (2**61,)}, "float64", one, one)
    with pytest.raises(TypeError, match="layout must be a Layout, not Mesh"):
        Relabelling({}, 0, 0).apply(one.mesh)
    monkeypatch.setitem(sys.modules, "scipy.optimize", None)
    with pytest.raises(ImportError, match="pip install scipy"):
        relabel((4,), one, one)
