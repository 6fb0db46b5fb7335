"""Tensors and meshes far too large to list. Any work for each element or each rank would never end."""

import random

import numpy as np
import pytest

import layoutmath as lm
from tests.strategies import Spec, random_cut_layout

HUGE = 2**62
MILLION = 2**20


def along_one_dim(count, **options):
    return lm.Layout(lm.Mesh({"a": count}), (lm.Cut("a", **options),))


def summary(transfers):
    return [(transfer.src, transfer.dst, transfer.size) for transfer in transfers]


@pytest.mark.parametrize(
    ("count", "options", "runs", "length"),
    [
        (4, {}, [(3 * 2**60, HUGE)], 2**60),
        (3, {"uneven": "ceil"}, [(2 * (HUGE // 3 + 1), HUGE)], HUGE // 3 - 1),
        (3, {"uneven": "balanced"}, [(2 * (HUGE // 3) + 1, HUGE)], HUGE // 3),
        (3, {"uneven": "pad"}, [(2 * (HUGE // 3 + 1), HUGE)], HUGE // 3 + 1),
        (8, {"uneven": "repeat", "unit": 2**61}, [(2**61, HUGE)], 2**61),
        (2**40, {"uneven": "ceil", "unit": 2**61}, [], 0),
        (2**40, {"uneven": "balanced", "unit": HUGE - 1}, [], 0),
        (2**40, {"uneven": "pad", "unit": 2**61}, [], 2**61),
        (2**40, {"cyclic": 2**61}, [], 0),
        (2, {"cyclic": 2**60}, [(2**60, 2**61), (3 * 2**60, HUGE)], 2**61),
        (2, {"parts": 2}, [(2**60, 2**61), (3 * 2**60, HUGE)], 2**61),
        (2, {"sizes": (1, HUGE - 1)}, [(1, HUGE)], HUGE - 1),
        (HUGE, {}, [(HUGE - 1, HUGE)], 1),
    ],
)
def test_the_last_piece_of_the_longest_dim(count, options, runs, length):
    layout = along_one_dim(count, **options)
    assert layout.runs((HUGE,), count - 1) == (runs,)
    assert layout.local_shape((HUGE,), count - 1) == (length,)


def test_strided_layouts_do_not_grow_with_their_tensor():
    assert along_one_dim(3, cyclic=1).local_shape((HUGE,), 0) == (HUGE // 3 + 1,)
    assert along_one_dim(2, parts=2**40).local_shape((HUGE,), 1) == (2**61,)
    mesh = lm.Mesh({"a": 2, "b": 4})
    twice = lm.Layout(mesh, ((lm.Cut("a", cyclic=3), lm.Cut("b", cyclic=2)),))
    assert twice.local_shape((3 * 2**60,), 7) == (3 * 2**57,)
    interleaved = lm.Layout(mesh, ((lm.Interleave((2**61, 2**61), 2**60), "a"),))
    assert interleaved.local_shape((HUGE,), 7) == (2**61,)


@pytest.mark.parametrize(
    "ask",
    [
        lambda: along_one_dim(2, cyclic=1).runs((HUGE,), 0),
        lambda: along_one_dim(2, cyclic=1).pieces((HUGE,), 0),
        lambda: along_one_dim(2, cyclic=1).slices((HUGE,), 0),
        lambda: along_one_dim(2**40).boxes((HUGE,)),
        lambda: lm.Layout(lm.Mesh({"a": 2**40})).copies((4,), 0),
        lambda: along_one_dim(1, uneven="pad", unit=HUGE - 1).local_shape((HUGE,), 0),
        lambda: along_one_dim(1, uneven="pad", unit=2**40).pieces((1, 2**40), 0),
        lambda: lm.plan((HUGE,), along_one_dim(2**40), along_one_dim(1)).receives(0),
        lambda: lm.plan((HUGE,), along_one_dim(1), along_one_dim(2**40)).sends(0),
        lambda: lm.plan((1,), along_one_dim(1), lm.Layout(lm.Mesh({"a": 2**40}))).apply({0: np.zeros(1)}),
    ],
)
def test_an_answer_too_large_to_hold_is_refused(ask):
    with pytest.raises(lm.LayoutError):
        ask()


@pytest.mark.slow
def test_a_walk_through_pieces_that_other_holders_send_ends():
    src = lm.Layout(lm.Mesh({"a": 2**40}))
    dst = lm.Layout(src.mesh, flat=lm.Cut("a", uneven="repeat"))
    with pytest.raises(lm.LayoutError, match="limit"):
        lm.plan((2**40,), src, dst).sends(0)


def magnified(value, factor):
    """The layout in which every element of a vector has become `factor` elements."""
    if isinstance(value, tuple):
        return tuple(magnified(item, factor) for item in value)
    if isinstance(value, str):
        return Spec("Cut", value, unit=factor)
    if value is None:
        return None
    if value.name == "Layout":
        flat = magnified(value.options.get("flat"), factor)
        return Spec("Layout", value.args[0], magnified(value.args[1], factor), **value.options | {"flat": flat})
    if value.name == "Interleave":
        return Spec("Interleave", tuple(part * factor for part in value.args[0]), value.args[1])
    options = dict(value.options)
    for name in ("sizes", "parts"):
        if isinstance(options.get(name), tuple):
            options[name] = tuple(length * factor for length in options[name])
    if "sizes" not in options:
        name = "cyclic" if "cyclic" in options else "unit"
        options[name] = options.get(name, 1) * factor
    return Spec("Cut", *value.args, **options)


def check_magnified(rng):
    """A small answer, which other tests hold to the reference, predicts the answer next to the limit."""
    n = rng.choice((8, 16, 32, 7, 12, 24, 29))
    specs = [random_cut_layout(rng, (n,), world=24) for _ in range(2)]
    small = [spec.build() for spec in specs]
    factor = HUGE // (n + 12 * repr(specs).count("pad") * n)
    large = [magnified(spec, factor).build() for spec in specs]
    for rank in small[0].mesh.ranks:
        (runs,), (length,) = small[0].runs((n,), rank), small[0].local_shape((n,), rank)
        assert large[0].runs((n * factor,), rank) == ([(start * factor, stop * factor) for start, stop in runs],)
        assert large[0].local_shape((n * factor,), rank) == (length * factor,)
    small_plan, large_plan = lm.plan((n,), *small), lm.plan((n * factor,), *large)
    assert large_plan.moved == small_plan.moved * factor
    for part, layout in (("sends", small[0]), ("receives", small[1])):
        for rank in layout.mesh.ranks:
            expected = [(src, dst, size * factor) for src, dst, size in summary(getattr(small_plan, part)(rank))]
            assert summary(getattr(large_plan, part)(rank)) == expected


def test_generated_layouts_and_plans_scale_up_to_the_limit():
    for seed in range(500):
        check_magnified(random.Random(seed))


def test_a_million_ranks():
    layout = lm.Layout(lm.Mesh({"dp": 1024, "tp": 1024}), (("tp", "dp"), None), uneven="balanced")
    shape = (3 * MILLION + 1, 8)
    assert layout.slices(shape, 0) == (slice(0, 4), slice(0, 8))
    assert layout.slices(shape, 1) == (slice(3073, 3076), slice(0, 8))
    assert layout.boxes(shape)[-1].tolist() == [[3 * MILLION - 2, 3 * MILLION + 1], [0, 8]]


@pytest.mark.parametrize("ranks", [MILLION, 2**40])
def test_a_ranks_plan_does_not_depend_on_the_other_ranks(ranks):
    plan = lm.plan((3 * ranks, 5), along_one_dim(ranks), along_one_dim(ranks // 4 * 3))
    last = ranks // 4 * 3 - 1
    assert summary(plan.receives(last)) == [(ranks - 2, last, 5), (ranks - 1, last, 15)]
    assert summary(plan.sends(ranks - 2)) == [(ranks - 2, last - 1, 10), (ranks - 2, last, 5)]


def test_ranks_with_empty_shards_and_copies_cost_nothing():
    sparse = along_one_dim(2**40, uneven="ceil")
    whole = lm.Layout(lm.Mesh({"a": 1}))
    assert summary(lm.plan((2,), sparse, whole).receives(0)) == [(0, 0, 1), (1, 0, 1)]
    assert summary(lm.plan((2,), whole, sparse).sends(0)) == [(0, 0, 1), (0, 1, 1)]
    everywhere = lm.Layout(lm.Mesh({"a": 2**40}))
    assert summary(lm.plan((2,), everywhere, everywhere).receives(77)) == [(77, 77, 2)]
    assert summary(lm.plan((2,), everywhere, sparse).sends(1)) == [(1, 1, 1)]


@pytest.mark.parametrize("options", [{"dims": ("b", lm.Cut("a", uneven="balanced"))}, {"dims": ("b",), "flat": "a"}])
@pytest.mark.parametrize("first_rank", [0, 5, 2**40])
def test_a_holder_never_looks_at_the_pieces_that_other_holders_send(options, first_rank):
    src = lm.Layout(lm.Mesh({"b": 2**10, "a": 2**30}), ("b",))
    dst = lm.Layout(lm.Mesh({"b": 2**10, "a": 2**30}, ranks=range(first_rank, first_rank + 2**40)), **options)
    plan = lm.plan((2**31, 2**30), src, dst)
    (transfer,) = plan.sends(3 * 2**30 + 7)
    assert transfer.size == 2**21
    assert [transfer] == list(plan.receives(transfer.dst))


def test_listed_ranks_are_matched_up_once_and_not_for_each_piece():
    count = 2**17
    src = lm.Layout(lm.Mesh({"a": count}))
    dst = lm.Layout(lm.Mesh({"a": count}, ranks=[1, 0, *range(2, count)]), (lm.Cut("a", cyclic=1),))
    assert summary(lm.plan((2 * count,), src, dst).sends(9)) == [(9, 9, 2)]


def test_plans_of_the_largest_tensor():
    mesh = lm.Mesh({"a": 4})
    plan = lm.plan((2**31, 2**31), lm.Layout(mesh, ("a",)), lm.Layout(mesh, (None, "a")))
    assert summary(plan.receives(1)) == [(src, 1, 2**58) for src in range(4)]
    assert plan.moved == 3 * 2**60
    everywhere = lm.Layout(lm.Mesh({"a": 8}, ranks=range(4, 12)))
    assert lm.plan((HUGE,), along_one_dim(4), everywhere).moved == 8 * HUGE


def test_cyclic_plans_do_not_grow_with_their_tensor():
    n = 3 * 2**60
    plan = lm.plan((n,), along_one_dim(2, cyclic=2), along_one_dim(3, cyclic=1))
    assert summary(plan.receives(2)) == [(0, 2, n // 6), (1, 2, n // 6)]
    assert sum(len(transfer.boxes) for transfer in plan.receives(2)) <= 8
    assert summary(lm.plan((n,), along_one_dim(2), along_one_dim(3, cyclic=1)).sends(1))[0] == (1, 0, n // 6)


def test_flat_plans_do_not_grow_with_their_tensor():
    mesh = lm.Mesh({"a": 2})
    plan = lm.plan((2**30 + 1, 2**30), lm.Layout(mesh, flat="a"), lm.Layout(mesh, (None, "a")))
    assert summary(plan.receives(0)) == [(0, 0, 2**58 + 2**29), (1, 0, 2**58)]


def test_the_most_dims_and_axes():
    mesh = lm.Mesh({f"a{i}": 2 if i < 60 else 1 for i in range(64)})
    shape = (2,) * 60 + (1,) * 4
    src, dst = lm.Layout(mesh, tuple(mesh.axes)), lm.Layout(mesh, (*reversed(list(mesh.axes)[:60]),))
    assert src.slices(shape, 1)[58:60] == (slice(0, 1), slice(1, 2))
    assert summary(lm.plan(shape, src, dst).receives(1)) == [(2**59, 1, 1)]
