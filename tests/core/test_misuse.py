"""Arguments and objects that no careful user makes. The compiled code must answer or refuse, and never crash."""

import copy
import gc
import pickle
import sys
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest

import layoutmath as lm
from layoutmath import pipeline
from layoutmath.core.checks import as_ints
from layoutmath.core.indexing.geometry import CompiledLayout
from tests.core.oracle import outcome

MESH = lm.Mesh({"a": 2})
ROWS = lm.Layout(MESH, ("a",))


class Index:
    """An integer only through `__index__`, as a torch scalar is. Reading it empties the list that it stands in."""

    def __init__(self, value, home=None):
        self.value, self.home = value, home

    def __index__(self):
        if self.home is not None:
            self.home.clear()
        return self.value


def vanishing(first, *rest):
    items = []
    items += [Index(first, items), *rest]
    return items


def vanishing_box():
    box = []
    box += [(Index(0, box), 4), (0, 3)]
    return box


# Each takes a sequence of integers; the second item is one that it accepts.
TAKES_INTEGERS = {
    "dev_matrix": (lambda values: lm.tensor_strategy(values, [0, 1]), [2, 3]),
    "tensor_map": (lambda values: lm.tensor_strategy([2, 3], values), [0, 1]),
    "a dim of tensor_map": (lambda values: lm.tensor_strategy([2, 3], [values]), [0, 1]),
    "shape": (lambda values: ROWS.slices(values, 1), [4, 3]),
    "ranks": (lambda values: lm.Mesh({"a": 3}, ranks=values), [5, 1, 2]),
    "sizes": (lambda values: lm.Cut("a", sizes=values), [1, 2]),
    "parts": (lambda values: lm.Interleave(values, 2), [2, 4]),
    "axes": (lambda values: lm.plan((2, 4), ROWS, ROWS, axes=values).dst_shape, [1, 0]),
    "range": (lambda values: lm.Layout.from_boxes((4,), {0: [values]}), [0, 4]),
    "values": (lambda values: as_ints(values, "values"), [1, 2]),
}


@pytest.mark.parametrize("name", TAKES_INTEGERS)
def test_a_list_that_changes_while_it_is_read_counts_as_it_was_given(name):
    call, values = TAKES_INTEGERS[name]
    assert call(vanishing(*values)) == call(values)


def test_so_does_a_box():
    assert lm.Layout.from_boxes((4, 3), {0: vanishing_box()}).local_shape((4, 3), 0) == (4, 3)


@pytest.mark.parametrize("name", TAKES_INTEGERS)
@pytest.mark.parametrize("endless", [range(2**40), range(2**70), np.broadcast_to(1, 2**40)], ids=["40", "70", "array"])
def test_an_endless_sequence_is_refused_without_being_read(name, endless):
    with pytest.raises(lm.LayoutError):
        TAKES_INTEGERS[name][0](endless)


@pytest.mark.parametrize("name", TAKES_INTEGERS)
def test_a_sequence_is_not_trusted_about_its_length(name):
    class Boastful(list):
        def __len__(self):
            return len(values)

        def __getitem__(self, index):
            return values[index]

    call, values = TAKES_INTEGERS[name]
    for items in ([], list(range(1000))):
        assert outcome(call, Boastful(items)) in (outcome(call, items), lm.LayoutError)
    assert outcome(call, Boastful(values)) == outcome(call, values) != lm.LayoutError


def test_masked_ranks_are_checked_like_the_others():
    with pytest.raises(lm.LayoutError, match="-7"):
        lm.Mesh({"a": 3}, ranks=np.ma.array([4, -7, 1], mask=[0, 1, 0]))


def test_ranks_may_be_keys_that_do_not_hash_as_integers():
    assert lm.Layout.from_boxes((4,), {Index(1): [(2, 4)], Index(0): [(0, 2)]}).slices((4,), 1) == (slice(2, 4),)
    shards = {Index(0): np.array([1]), Index(1): np.array([2])}
    assert ROWS.merge(shards, (2,)).tolist() == [1, 2]
    assert lm.plan((2,), ROWS, lm.Layout(MESH)).apply(shards)[1].tolist() == [1, 2]
    with pytest.raises(lm.LayoutError, match="rank 0 twice"):
        lm.Layout.from_boxes((4,), {Index(0): [(2, 4)], 0: [(0, 2)]})


def test_a_slice_or_a_range_stands_for_the_pair_of_its_ends():
    pairs = lm.Layout.from_boxes((4, 3), {0: [(0, 2), (0, 3)], 1: [(2, 4), (0, 3)]})
    assert lm.Layout.from_boxes((4, 3), {0: np.s_[:2, :], 1: [range(2, 4), slice(0, 3, 1)]}) == pairs
    for strided in (slice(0, 4, 2), range(0, 8, 4)):
        with pytest.raises(lm.LayoutError, match="without a step"):
            lm.Layout.from_boxes((4,), {0: [strided]})


def test_stage_numbers_may_be_small_integer_types():
    schedule = pipeline.schedule("gpipe", stages=Index(256), micro_batches=Index(1), slices=Index(1))
    for stage in (np.uint8(255), Index(255)):
        assert schedule.steps(stage) == schedule.steps(255)
        assert pipeline.simulate(schedule).memory(stage)[1].tolist() == [0, 1, 0]


@pytest.mark.parametrize("kind", [lm.Mesh, lm.Cut, lm.Interleave, lm.Layout])
def test_a_value_cannot_be_made_without_its_checks_or_changed_afterwards(kind):
    with pytest.raises(TypeError):
        kind.__new__(kind)
    with pytest.raises(TypeError):
        type("Derived", (kind,), {})
    value = {lm.Mesh: MESH, lm.Cut: ROWS.dims[0][0], lm.Interleave: lm.Interleave((2,), 2), lm.Layout: ROWS}[kind]
    for name in dir(value):
        with pytest.raises((AttributeError, TypeError)):
            setattr(value, name, None)


@pytest.mark.parametrize("kind", [lm.Plan, lm.Transfer, lm.Transfers, CompiledLayout])
def test_a_blank_object_answers_or_raises_a_type_error(kind):
    blank = kind.__new__(kind)
    uses = [repr, hash, list, pickle.dumps, copy.copy, lambda _: blank == kind.__new__(kind)]
    for use in (*uses, lambda _: lm.plan((2,), blank, blank)):
        with suppress(TypeError):
            use(blank)
    for name in dir(kind):
        with suppress(TypeError):
            if not name.startswith("__") and callable(member := getattr(blank, name)):
                member(0)


@pytest.mark.parametrize("use", [lm.Plan, lm.Transfer, lambda: lm.Transfer.__new__(lm.Transfer).boxes])
def test_the_error_says_where_plans_and_transfers_come_from(use):
    with pytest.raises(TypeError, match="comes from"):
        use()


def test_a_pickled_plan_keeps_its_options():
    mesh = lm.Mesh({"t": 2, "c": 3})
    dst = lm.Layout(lm.Mesh({"x": 3}, ranks=range(6, 9)), ("x",))
    plan = lm.plan((2, 6), lm.Layout(mesh), dst, axes=(1, 0), rotate=1, over="t", nodes=[0, 0, 1, 0, 0, 1, 0, 1, 2])
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        twin = pickle.loads(pickle.dumps(plan, protocol))
        assert repr(twin) == repr(plan)
        assert all(list(twin.receives(rank)) == list(plan.receives(rank)) for rank in dst.mesh.ranks)


def use_everything(array):
    """Make every kind of compiled object, and meet a refusal in the middle of each search."""
    fused = lm.Layout(lm.Mesh({"a": 2, "b": 2}, ranks=[3, 0, 1, 2]), (lm.Cut("a", cyclic=3),), flat="b")
    table = lm.Layout.from_boxes(array.shape, {0: [(0, 5), (0, 4)], 1: [(3, 8), (0, 4)]})
    plan = lm.plan(array.shape, table, fused)
    fused.merge(plan.apply({rank: table.shard(array, rank) for rank in range(2)}), array.shape)
    plan.sends(0)[0].boxes, fused.runs(array.shape, 0), fused.pieces(array.shape, 0), ROWS.boxes(array.shape)
    lm.rank_slices([2], [0], (2**40,), 1), ROWS.slices((2**40,), 1)
    for refused in (
        lambda: lm.Layout.from_boxes((8,), {0: [(0, 2)], 1: [(3, 8)]}),
        lambda: lm.Layout(MESH, ("a", "a")),
        lambda: lm.Layout(MESH, (lm.Cut("a", cyclic=1),)).boxes((8,)),
        lambda: fused.local_shape((7, 1), 0),
        lambda: plan.apply({0: array}),
    ):
        with suppress(lm.LayoutError):
            refused()


def test_no_python_object_leaks():
    array = np.zeros((8, 4), [("field", "f4")])
    use_everything(array)
    gc.collect()
    references = sys.getrefcount(array), sys.getrefcount(array.dtype), sys.getrefcount(MESH)
    tracemalloc.start()
    try:
        sizes = []
        for _ in range(2):  # the first round fills free lists and caches
            for _ in range(150):
                use_everything(array)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 150 * 28  # one integer a call
    assert references == (sys.getrefcount(array), sys.getrefcount(array.dtype), sys.getrefcount(MESH))
