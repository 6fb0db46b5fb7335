import itertools
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given

import layoutmath as lm
from tests.core.oracle import check_plan
from tests.strategies import Reshard, Spec, chance, generated, marked, random_layout, random_mesh, random_reshard


def random_plan(rng):
    """A reshard, most often a valid one, with the planner's options."""
    world = rng.choice((12, 6, 18))
    case = random_reshard(rng, world=world, valid=not chance(rng, 4))
    options = {"rotate": rng.choice((0, 1, 5, 2**62))}
    if chance(rng, 4):
        options["nodes"] = [rng.randrange(3) for _ in range(world)]
    if case.src.name == "Layout" and chance(rng, 2):
        names = [
            name for name in case.src.args[0].args[0] if repr(name) not in repr((case.src.args[1], case.src.options))
        ]
        options["over"] = ("a",) if chance(rng, 10) else rng.sample(names, rng.randint(0, len(names)))
    return case, options


@given(generated(random_plan))
def test_plan_obeys_the_laws(arguments):
    check_plan(arguments[0], **arguments[1])


def test_many_plans_obey_the_laws():
    """Plain seeds reach far more cases in a second than Hypothesis does."""
    plans = [check_plan(case, **options) for case, options in (random_plan(random.Random(s)) for s in range(600))]
    assert sum(plan is not None and plan.moved > 0 for plan in plans) > 350
    assert sum(plan is not None and plan.terms > 1 for plan in plans) > 20
    assert plans.count(None) > 20


def random_plan_with_extras(rng):
    return random_reshard(rng, world=rng.choice((4, 8, 12)), valid=not chance(rng, 4), extras=True)


@given(generated(random_plan_with_extras))
def test_plans_with_partial_values_halos_and_zigzags_obey_the_laws(case):
    check_plan(case)


def test_many_plans_with_extras_obey_the_laws():
    plans = [check_plan(random_plan_with_extras(random.Random(seed)), rotate=seed % 3) for seed in range(400)]
    plans = [plan for plan in plans if plan is not None and plan.moved]
    assert sum(plan.terms is None for plan in plans) > 5
    assert sum(plan.terms not in (1, None) for plan in plans) > 15
    assert sum(bool(plan.dst._halos) for plan in plans) > 25
    assert sum(bool(plan.dst.partial) for plan in plans) > 15


def random_scatter(rng):
    """From a few shards with many holders to many blocks, so that a holder skips most pieces of its shard."""
    shape = rng.choice(((7, 5), (12, 4), (3, 9), (30, 1)))
    axes = {"dp": rng.randint(2, 6), "tp": rng.randint(1, 3)}
    src = Spec("Layout", Spec("Mesh", axes), rng.choice(((), ("tp",), (None, "tp"))), uneven="balanced")
    mesh, dims, flat = random_mesh(rng, world=24), ([], [], []), []
    for name in rng.sample(list(mesh.args[0]), len(mesh.args[0])):
        rng.choice((*dims, *dims[:2], flat)).append(name)
    options = {"uneven": rng.choice(("ceil", "balanced", "pad")), "flat": Spec("Cut", flat) if flat else None}
    dst = Spec("Layout", mesh, dims[:2], **options)
    return Reshard(shape, src, dst, rng.choice((None, (1, 0)))), {"rotate": rng.randrange(5)}


def test_plans_from_many_holders_obey_the_laws():
    for seed in range(300):
        case, options = random_scatter(random.Random(seed))
        assert check_plan(case, **options) is not None


def random_fan(rng):
    """Between many plain pieces and a few of any kind, so that the planner meets series of equal neighbours."""
    shape = rng.choice(((37, 3), (24, 4), (3, 29), (50,)))
    mesh = random_mesh(rng, world=20)
    cuts = [
        Spec("Cut", name, uneven=rng.choice(("ceil", "balanced", "pad")), unit=rng.choice((1, 1, 2)))
        for name in mesh.args[0]
    ]
    many = Spec("Layout", mesh, (*[None] * shape.index(max(shape)), tuple(cuts)))
    if len(shape) == 2 and chance(rng, 4):
        return Reshard(shape, many, random_layout(rng, shape[::-1], world=3), (1, 0))
    return Reshard(shape, *rng.sample([many, random_layout(rng, shape, world=3, extras=chance(rng, 2))], 2), None)


def test_plans_between_many_ranks_and_few_obey_the_laws():
    assert all(check_plan(random_fan(random.Random(seed))) for seed in range(100))


@pytest.mark.parametrize("n", [3, 10, 25])
def test_every_pair_of_cuts_can_be_planned(n):
    kinds = [{"uneven": "pad"}, {"uneven": "balanced", "unit": 2}, {"uneven": "ceil", "parts": 3}]
    kinds += [{"cyclic": block} for block in (1, 2, 3)]
    layouts = [
        Spec("Layout", Spec("Mesh", {"a": count}), (Spec("Cut", "a", **options),))
        for options in kinds
        for count in (2, 3)
    ]
    for src, dst in itertools.product(layouts, repeat=2):
        assert check_plan(Reshard((n,), src, dst, None)) is not None


@pytest.mark.parametrize("ways", [2, 3])
def test_copies_that_cut_across_scattered_axes(ways):
    mesh = Spec("Mesh", {"a": 3, "b": 2, "c": 2})
    partial = Spec("Layout", mesh, (Spec("Cut", ("c", "a"), ways=ways),))
    for other in (Spec("Layout", mesh, ("b",)), Spec("Layout", mesh, (Spec("Cut", ("b", "a"), ways=5 - ways),))):
        assert check_plan(Reshard((6,), partial, other, None)) and check_plan(Reshard((6,), other, partial, None))


def block_layout(axes, dims, first_rank=0):
    size = lm.Mesh(axes).size
    return lm.Layout(lm.Mesh(axes, ranks=range(first_rank, first_rank + size)), dims)


def random_block_layout(rng):
    """Even blocks of a matrix. Axis sizes are powers of two, so any two such layouts' edges line up."""
    axes = {name: rng.choice((2, 4, 1)) for name in "abc"}
    places = [[], [], []]
    for name in rng.sample(list(axes), len(axes)):
        rng.choice(places).append(name)
    first, size = rng.choice((0, 3, 100)), lm.Mesh(axes).size
    ranks = range(first, first + size)
    return lm.Layout(lm.Mesh(axes, ranks=rng.sample(ranks, size) if chance(rng, 3) else ranks), places[:2])


@given(generated(random_block_layout), generated(random_block_layout))
def test_the_holders_of_a_shard_send_the_same_amount_within_one_piece(src, dst):
    plan = lm.plan((64, 64), src, dst)
    for holders in {src.copies(plan.shape, rank) for rank in src.mesh.ranks}:
        sizes = [[transfer.size for transfer in plan.sends(rank) if transfer.dst != rank] for rank in holders]
        assert max(map(sum, sizes)) - min(map(sum, sizes)) <= max(itertools.chain([0], *sizes))


def test_transposing_on_the_way_does_not_change_who_sends():
    rng = random.Random(0)
    for _ in range(100):
        src, dst = random_block_layout(rng), random_block_layout(rng)
        turned = lm.Layout(src.mesh, (*src.dims, (), ())[1::-1])
        plans = lm.plan((64, 64), src, dst), lm.plan((64, 64), turned, dst, axes=(1, 0))
        for rank in dst.mesh.ranks:
            straight, transposing = ([(t.src, t.size) for t in plan.receives(rank)] for plan in plans)
            assert straight == transposing, (src, dst, rank)


@pytest.mark.parametrize(
    ("src_axes", "dst_axes", "dst_dims"),
    [
        ({"dp": 3, "tp": 4}, {"x": 12, "y": 3}, ("x", "y")),
        ({"dp": 2, "tp": 3}, {"x": 12, "y": 2}, ("x", "y")),
        ({"dp": 6, "tp": 2}, {"x": 6, "y": 3, "z": 2}, ("x", ("y", "z"))),
    ],
)
def test_holders_share_the_sending_where_the_edges_do_not_line_up(src_axes, dst_axes, dst_dims):
    """Each source shard meets every row of receivers, but only some columns."""
    src = block_layout(src_axes, (None, "tp"))
    plan = lm.plan((24, 24), src, block_layout(dst_axes, dst_dims, first_rank=100))
    assert len({sum(transfer.size for transfer in plan.sends(rank)) for rank in src.mesh.ranks}) == 1


def test_rotation_takes_a_piece_round_all_its_holders():
    src, dst = block_layout({"tp": 2, "dp": 3}, ("tp",)), block_layout({"x": 4}, (None, "x"), first_rank=6)
    pairs = Counter(
        (transfer.src, rank)
        for rotate, rank in itertools.product(range(3), dst.mesh.ranks)
        for transfer in lm.plan((4, 4), src, dst, rotate=rotate).receives(rank)
    )
    assert pairs == Counter(itertools.product(src.mesh.ranks, dst.mesh.ranks))


def test_a_holder_on_the_receivers_node_sends():
    src, dst = block_layout({"dp": 2}, ()), block_layout({"x": 4}, (), first_rank=2)
    plan = lm.plan((8,), src, dst, nodes=[0, 1, 1, 1, 1, 0])
    assert [plan.receives(rank)[0].src for rank in dst.mesh.ranks] == [1, 1, 1, 0]


def test_nodes_is_read_only_as_far_as_the_last_rank():
    src, near, far = (block_layout({"a": 1}, (), first_rank) for first_rank in (0, 1, 2**40))
    assert lm.plan((8,), src, near, nodes=range(2**50)).moved == 8
    with pytest.raises(lm.LayoutError, match="limit"):
        lm.plan((8,), src, far, nodes=range(2**50))


def test_a_reduction_brings_each_element_once_per_term():
    mesh = lm.Mesh({"a": 2, "b": 2})
    plan = lm.plan((4,), lm.Layout(mesh), lm.Layout(mesh, (("a", "b"),)), over=("b", "a"))
    assert [(t.term, t.src, t.size) for t in plan.receives(3)] == [(0, 0, 1), (1, 2, 1), (2, 1, 1), (3, 3, 1)]
    assert (plan.terms, plan.moved) == (4, 12)


def test_transfers_are_a_sequence():
    plan = lm.plan((4, 4), block_layout({"a": 4}, ("a",)), block_layout({"a": 2}, (None, "a")))
    transfers = plan.receives(1)
    del plan
    assert (len(transfers), transfers[0].src, transfers[-1].src) == (4, 0, 3)
    assert [transfer.src for transfer in transfers[::-2]] == [3, 1]
    with pytest.raises(TypeError, match="integer or a slice"):
        transfers["src"]
    for index in (4, -5):
        with pytest.raises(IndexError):
            transfers[index]


def test_a_rank_on_one_side_only_has_nothing_to_do_on_the_other():
    plan = lm.plan((4,), block_layout({"a": 2}, ("a",)), block_layout({"a": 2}, ("a",), first_rank=2))
    assert len(plan.receives(0)) == len(plan.sends(2)) == 0


def test_apply_gives_fresh_arrays_and_leaves_its_input_alone():
    layout = block_layout({"a": 2}, ())
    shards = {0: marked((3,)), 1: marked((3,))}
    result = lm.plan((3,), layout, layout).apply(shards)
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations([*shards.values(), *result.values()], 2))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((3, 4), {}, "3"),
        ((4, 3), {}, "3"),
        ((4, 4), {"axes": (0, 0)}, "axes"),
        ((4, 4), {"axes": (0, 2)}, "axes"),
        ((4, 4), {"axes": (0,)}, "axes"),
        ((4, 4), {"over": "a"}, "'a'"),
        ((4, 4), {"over": "z"}, "'z'"),
        ((4, 4), {"over": ("b", "b")}, "'b'"),
        ((4, 4), {"nodes": [0, 0, 1]}, "nodes"),
        ((2**32, 2**32), {}, "overflow"),
    ],
)
def test_bad_values_are_refused_when_the_plan_is_made(shape, options, message):
    mesh = lm.Mesh({"a": 2, "b": 2})
    with pytest.raises(lm.LayoutError, match=message):
        lm.plan(shape, lm.Layout(mesh, ("a",)), lm.Layout(mesh, (None, "a")), **options)


@pytest.mark.parametrize(
    "changes", [{"src": None}, {"dst": "a"}, {"shape": 4}, {"rotate": 1.0}, {"nodes": 2}, {"nodes": [0, [1]]}]
)
def test_wrong_types_are_refused(changes):
    layout = block_layout({"a": 2}, ("a",))
    with pytest.raises(TypeError):
        lm.plan(**{"shape": (4,), "src": layout, "dst": layout} | changes)
