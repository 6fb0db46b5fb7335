"""Operator lists, run as real collectives would run them, must give every rank its shard of the target."""

from math import prod

import numpy as np
import pytest
from hypothesis import given
from safetensors import safe_open
from safetensors.numpy import save_file

import layoutmath as lm
from layoutmath.interop.mindspore import OperatorLists, apply_operators, expand_layout
from tests.interop.mindspore.cases import random_item_pair
from tests.strategies import generated, marked, random_cut_layout

TP2, TP4, TP8 = (lm.Layout(lm.Mesh({"tp": n}), ("tp",)) for n in (2, 4, 8))
GRID = lm.Mesh({"dp": 2, "tp": 2})
SCATTERED = lm.Mesh({"a": 2, "b": 2}, ranks=[7, 1, 4, 2])


def run_in_lockstep(lists, arrays):
    """Every rank runs every operator on its whole array. A gather is one collective of a group that agrees on it."""
    (names,) = {tuple(name for name, _ in operators) for operators in lists.values()}
    for level, name in enumerate(names):
        after = {}
        for rank, array in arrays.items():
            numbers = lists[rank][level][1]
            if name == "Reshape":
                after[rank] = array.reshape(numbers)
            elif name == "StridedSlice":
                after[rank] = array[tuple(slice(*numbers[dim :: array.ndim]) for dim in range(array.ndim))]
            else:
                *group, dim = numbers
                assert rank in group and all(lists[member][level][1] == numbers for member in group)
                after[rank] = np.concatenate([arrays[member] for member in group], dim)
        arrays = after
    return arrays


def check_lists(shape, src, dst, dst_shape=None):
    lists, tensor = OperatorLists(shape, src, dst, dst_shape=dst_shape), marked(shape)
    shards = {rank: src.shard(tensor, rank) for rank in src.mesh.ranks}
    plain = dict(lists)
    starts = {rank: shards[lists.source(rank)] for rank in lists}
    ends = run_in_lockstep(plain, starts)
    for rank in dst.mesh.ranks:
        expected = dst.shard(tensor.reshape(dst_shape or shape), rank)
        for got in (ends[rank], apply_operators(lists, shards, rank), apply_operators(plain, starts, rank)):
            np.testing.assert_array_equal(got, expected, strict=True)
    return plain, starts, ends


@given(generated(random_item_pair))
def test_lists_reshard_and_gather_only_where_needed(case):
    shape, *items = case
    src, dst = (lm.Layout.from_tensor_map(*item[:2], opt_shard_size=item[5]) for item in items)
    lists, starts, ends = check_lists(shape, src, dst)
    # An axis is needless if every rank finds all that it wants among the ranks with its own coordinate on it.
    ranks = list(lists)
    groups = [numbers[:-1] for rank in ranks for name, numbers in lists[rank] if name == "AllConcat"]
    for axis in src.mesh.axes:
        at = {rank: src.mesh.coordinates(rank % src.mesh.size)[axis] for rank in ranks}
        have = {c: {x for rank in ranks if at[rank] == c for x in starts[rank].flat} for c in set(at.values())}
        if all(have[at[rank]].issuperset(ends[rank].flat) for rank in ranks):
            assert all(len({at[member] for member in group}) == 1 for group in groups)


def random_any_pair(rng):
    shape = tuple(rng.choice((4, 8, 12, 24)) for _ in range(rng.randint(1, 2)))
    src, dst = (random_cut_layout(rng, shape, world=4).build() for _ in range(2))
    return shape, *(lm.Layout(lm.Mesh(side.mesh.axes), side.dims, flat=side.flat) for side in (src, dst))


@given(generated(random_any_pair))
def test_any_layouts_are_resharded_or_refused(case):
    try:
        OperatorLists(*case)
    except lm.LayoutError as error:
        assert "use a plan" in str(error)
    else:
        check_lists(*case)


@pytest.mark.parametrize(
    ("src", "dst"),
    [
        (lm.Layout(GRID, ((lm.Cut("tp", parts=2), "dp"),)), lm.Layout(GRID, (lm.Cut("dp", cyclic=3),))),
        (lm.Layout(lm.Mesh({"a": 2, "b": 4}), ((lm.Cut("a", parts=2), "b"),)), TP8),  # b's pieces lie around a's
        (lm.Layout(GRID, (None, "tp"), flat="dp"), TP4),
        (lm.Layout.from_tensor_map([2, 3], [-1], opt_shard_size=2), lm.Layout.from_tensor_map([3, 2], [1, 0])),
        (lm.Layout.from_tensor_map([6], [0]), TP4),
        (lm.Layout(SCATTERED, ("a", "b")), lm.Layout(SCATTERED, ("b",))),
    ],
)
def test_fields_flat_cuts_partial_shards_and_rank_lists(src, dst):
    check_lists((24, 4), src, dst)


def test_the_lists_are_the_plain_ones():
    def lists(src, dst):
        return OperatorLists((4, 4), lm.Layout(GRID, src), lm.Layout(GRID, dst))[1]

    assert lists(("dp", "tp"), ("dp", "tp")) == []
    assert lists(("dp", "tp"), ("dp",)) == [("AllConcat", [0, 1, 1])]
    assert lists(("dp", "tp"), (None, "tp")) == [("AllConcat", [1, 3, 0])]
    assert lists(("dp",), (("dp", "tp"),)) == [("StridedSlice", [1, 0, 2, 4, 1, 1])]
    assert lists(("dp",), (None, "tp")) == [("StridedSlice", [0, 2, 2, 4, 1, 1]), ("AllConcat", [1, 3, 0])]


def test_only_the_part_of_an_axis_that_differs_is_gathered():
    src, dst = lm.Layout.from_tensor_map([1024], [0]), lm.Layout.from_tensor_map([256, 4], [1])
    assert OperatorLists((4096,), src, dst)[5] == [("AllConcat", [4, 5, 6, 7, 0])]


def test_a_reshape_on_the_way():
    dev_matrix, tensor_map, shape = expand_layout([2, 2, 2], [[2, 0], 1], [8, 4])
    nested, flat = lm.Layout.from_tensor_map([2, 2, 2], [[2, 0], 1]), lm.Layout.from_tensor_map(dev_matrix, tensor_map)
    assert check_lists((8, 4), nested, flat, shape)[0][3] == [("Reshape", [1, 2, 2])]
    check_lists((4, 6), lm.Layout(GRID, (None, "tp")), lm.Layout(GRID, ("dp", "tp")), (6, 4))


def test_the_lists_are_a_mapping_by_rank():
    lists = OperatorLists((8,), TP4, TP2)
    assert (len(lists), 3 in lists, 4 in lists) == (4, True, False)
    assert repr(OperatorLists((8,), TP2, lm.Layout(TP2.mesh))) == "<OperatorLists for 2 ranks: AllConcat>"


def test_arguments_that_make_no_lists():
    with pytest.raises(lm.LayoutError, match=r"dst_shape is \(4,\), but must have the 8 elements"):
        OperatorLists((8,), TP4, TP2, dst_shape=(4,))
    with pytest.raises(TypeError, match=r"src must be a Layout, not tuple .*to_layout"):
        OperatorLists((8,), ([4], [0]), TP2)
    with pytest.raises(TypeError, match="shards must be a dict by rank, not list"):
        apply_operators(GATHER, [TWO, TWO], 0)


def test_a_tensor_without_elements():
    check_lists((4, 0), TP2, TP4)


@pytest.mark.parametrize(
    ("shape", "src", "dst", "message"),
    [
        ((10,), lm.Layout(TP4.mesh, ("tp",), uneven="ceil"), TP2, "only even splits"),
        ((12,), TP4, lm.Layout.from_tensor_map([6], [0]), "4 ranks of src cannot repeat"),
        ((8,), TP2, lm.Layout.from_tensor_map([2], [0], first_rank=2), "first ranks of the other"),
        ((8,), TP2, lm.Layout.from_boxes((8,), {0: [(0, 8)]}), "dst is a table of boxes"),
        ((8,), lm.Layout(TP2.mesh, (lm.Interleave((4, 4), 2),)), TP2, "cannot reorder"),
        ((24,), lm.Layout(GRID, ((lm.Cut("tp", parts=3), "dp"),)), TP4, "straddle"),
        ((8, 2), lm.Layout.from_tensor_map([2, 2, 3], [-1, 1], opt_shard_size=2), TP4, "do not line up"),
    ],
)
def test_what_collectives_cannot_do_is_refused(shape, src, dst, message):
    with pytest.raises(lm.LayoutError, match=message):
        OperatorLists(shape, src, dst)


def random_foreign_lists(rng):
    """Lists that we would never make: any reshapes, slices with strides, empty slices and descending groups."""
    first = shape = tuple(rng.choice((1, 2, 3, 4, 6)) for _ in range(rng.randint(1, 3)))
    lists = {rank: [] for rank in range(4)}
    for name in [rng.choice(("Reshape", "AllConcat", "StridedSlice")) for _ in range(rng.randint(0, 5))]:
        if name == "Reshape":
            lengths, left = [], prod(shape)
            for _ in range(rng.randint(0, 3)):
                lengths.append(rng.choice([d for d in range(1, left + 1) if left % d == 0] or [2]))
                left //= lengths[-1]
            shape = (*lengths, left)
            numbers = [list(shape)] * 4
        elif name == "AllConcat":
            dim, bit = rng.randrange(len(shape)), rng.choice((1, 2))
            shape = tuple(2 * n if at == dim else n for at, n in enumerate(shape))
            numbers = [[rank | bit, rank & ~bit, dim] for rank in lists]
        else:
            spans = [rng.choice((n, max(n - 1, 0), -(-n // 2))) for n in shape]
            strides = [rng.choice((1, 1, 2, 3)) for _ in shape]
            begins = [[(n - span) * rank // 3 for n, span in zip(shape, spans, strict=True)] for rank in lists]
            numbers = [[*begin, *np.add(begin, spans).tolist(), *strides] for begin in begins]
            shape = tuple(-(-span // stride) for span, stride in zip(spans, strides, strict=True))
        for rank, operators in lists.items():
            operators.append((name, numbers[rank]))
    return first, lists


@given(generated(random_foreign_lists))
def test_the_interpreter_agrees_with_lockstep_on_any_lists(case):
    shape, lists = case
    shards = dict(enumerate(marked((4, *shape))))
    for rank, expected in run_in_lockstep(lists, shards).items():
        got = apply_operators(lists, shards, rank)
        np.testing.assert_array_equal(got, expected, strict=True)
        assert got.flags.c_contiguous and not np.shares_memory(got, shards[rank])


class Counted:
    """A lazy slice that counts the elements which are read from it."""

    def __init__(self, lazy):
        self.lazy, self.get_shape, self.read = lazy, lazy.get_shape, 0

    def __getitem__(self, slices):
        array = self.lazy[slices]
        self.read += array.size
        return array


@pytest.mark.parametrize(
    ("src", "dst", "reads"),
    [
        (TP8, TP4, [0, 0, 32, 32, 0, 0, 0, 0]),
        (TP2, lm.Layout(TP4.mesh, (None, "tp")), [32, 32]),
        (lm.Layout(TP2.mesh, (lm.Cut("tp", parts=2),)), TP4, [0, 64]),
    ],
)
def test_lazy_safetensors_slices_are_read_only_where_needed(tmp_path, src, dst, reads):
    tensor, shards = marked((16, 16), np.float32), {}
    for rank in src.mesh.ranks:
        save_file({"w": src.shard(tensor, rank)}, tmp_path / f"{rank}.safetensors")
        shards[rank] = Counted(safe_open(tmp_path / f"{rank}.safetensors", "np").get_slice("w"))
    got = apply_operators(OperatorLists(tensor.shape, src, dst), shards, 1)
    np.testing.assert_array_equal(got, dst.shard(tensor, 1), strict=True)
    assert [shard.read for shard in shards.values()] == reads


@pytest.mark.parametrize(("tensor", "dims"), [(np.array(7), ()), (np.zeros((0, 4), np.float32), (None, "tp"))])
def test_lazy_scalars_and_empty_tensors(tmp_path, tensor, dims):
    save_file({"w": tensor}, tmp_path / "0.safetensors")
    shards, dst = {0: safe_open(tmp_path / "0.safetensors", "np").get_slice("w")}, lm.Layout(TP2.mesh, dims)
    got = apply_operators(OperatorLists(tensor.shape, lm.Layout(lm.Mesh({})), dst), shards, 1)
    np.testing.assert_array_equal(got, dst.shard(tensor, 1), strict=True)


GATHER = {rank: [("AllConcat", [0, 1, 0])] for rank in (0, 1)}
TWO = np.zeros(2)


@pytest.mark.parametrize(
    ("lists", "shards", "message"),
    [
        (OperatorLists((8,), TP4, TP2), {0: TWO, 2: TWO}, "the shard of rank 1 is missing, and rank 0 needs it"),
        (OperatorLists((8,), TP4, TP2), {0: np.zeros(4), 1: np.zeros(4)}, r"shape \(4,\), but src gives \(2,\)"),
        (GATHER, {}, "shards is empty"),
        (GATHER, {0: TWO, 1: np.zeros(3)}, r"shards\[1\] has shape \(3,\)"),
        (GATHER, {0: TWO, 1: np.zeros(2, np.int8)}, "dtype int8"),
        ({1: []}, {0: TWO}, "no operators for rank 0"),
        ({0: [("Reshape", [2]), *GATHER[0]], 1: GATHER[1]}, {0: TWO, 1: TWO}, "must agree"),
        (
            {rank: [("StridedSlice", [0, 1 + rank, 1]), *GATHER[rank]] for rank in (0, 1)},
            {0: TWO, 1: TWO},
            "operator 0 gives ranks 1 and 0 arrays of different shapes",
        ),
        ({0: [("Broadcast", [0])]}, {0: TWO}, "'Broadcast' is not one of"),
        ({0: [("Reshape", [3])]}, {0: TWO}, "does not fit"),
        ({0: [("StridedSlice", [0, 3, 1])]}, {0: TWO}, "does not fit"),
    ],
)
def test_the_interpreter_names_what_is_wrong(lists, shards, message):
    with pytest.raises(lm.LayoutError, match=message):
        apply_operators(lists, shards, 0)
