import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given

import layoutmath as lm
from tests.core.oracle import build_both, check_same, check_value
from tests.strategies import generated, random_mesh


@given(generated(random_mesh, world=24))
def test_mesh_matches_the_reference(spec):
    ours, theirs = build_both(spec)
    assert list(ours.axes.items()) == list(theirs.axes.items())
    assert (tuple(ours.ranks), ours.size) == (theirs.ranks, theirs.size)
    for rank in range(-1, 25):
        assert (rank in ours) == (rank in theirs.ranks)
        check_same(ours, theirs, "coordinates", rank)
    for axes in [*theirs.axes, *itertools.permutations(theirs.axes, 2), ()]:
        got, want = ours.along(axes, theirs.ranks[-1]), theirs.along(axes, theirs.ranks[-1])
        assert (list(got.axes.items()), tuple(got.ranks)) == (list(want.axes.items()), want.ranks)
    check_value(ours, spec.build())


def test_last_axis_is_fastest():
    mesh = lm.Mesh({"dp": 2, "tp": 4})
    assert mesh.coordinates(6) == {"dp": 1, "tp": 2}
    assert list(mesh.along("dp", 6).ranks) == [2, 6]
    assert list(mesh.along(("tp", "dp"), 6).ranks) == [0, 4, 1, 5, 2, 6, 3, 7]


def test_equality_follows_the_ranks_not_how_they_were_given():
    same = [lm.Mesh({"a": 4}, ranks=ranks) for ranks in (None, range(4), [0, 1, 2, 3], np.arange(4, dtype=np.uint8))]
    assert len(set(same)) == 1
    assert lm.Mesh({"a": 1}, ranks=range(3, 4)) == lm.Mesh({"a": 1}, ranks=range(3, -9, -50))
    different = [
        lm.Mesh({"a": 2, "b": 2}),
        lm.Mesh({"b": 2, "a": 2}),
        lm.Mesh({"a": 4, "b": 1}),
        lm.Mesh({"a": 2, "b": 2}, ranks=[0, 2, 1, 3]),
        lm.Mesh({"a": 2, "b": 2}, ranks=[0, 1, 3, 2]),
        lm.Mesh({"a": 2, "b": 2}, ranks=range(1, 5)),
    ]
    assert all(a != b for a, b in itertools.combinations(different, 2))


def test_a_mesh_cannot_be_changed():
    axes, ranks = {"a": 3}, [2, 0, 1]
    mesh = lm.Mesh(axes, ranks=ranks)
    axes["a"] = ranks[0] = mesh.axes["a"] = 7
    assert mesh == lm.Mesh({"a": 3}, ranks=[2, 0, 1])
    with pytest.raises(AttributeError):
        mesh.size = 4


def test_a_huge_mesh_takes_no_room():
    tracemalloc.start()
    try:
        mesh = lm.Mesh({"dp": 2**30, "tp": 2**10}, ranks=range(5, 5 + 3 * 2**40, 3))
        assert mesh.coordinates(5 + 3 * (2**40 - 2)) == {"dp": 2**30 - 1, "tp": 2**10 - 2}
        assert mesh.along("dp", 8).ranks == range(8, 8 + 3 * 2**40, 3 * 2**10)
        assert 6 not in mesh
        assert len(pickle.dumps(mesh)) + len(repr(mesh)) < 500
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("axes", "ranks", "message"),
    [
        ({"tp": 0}, None, "'tp' is 0"),
        ({"tp": -2}, None, "'tp' is -2"),
        ({"a": 2**32, "b": 2**32}, None, "overflow"),
        ({f"a{i}": 1 for i in range(65)}, None, "64"),
        ({"a": 2}, [0], "ranks"),
        ({"a": 2}, range(10**15), "ranks"),
        ({"a": 2}, range(10**30), "ranks"),
        ({"a": 3}, [4, 1, 4], "4"),
        ({"a": 2}, [0, -1], "-1"),
        ({"a": 2}, range(0, -2, -1), "-1"),
        ({"a": 2}, range(0, 2**65, 2**64), "at most"),
    ],
)
def test_bad_values_are_refused(axes, ranks, message):
    with pytest.raises(lm.LayoutError, match=message):
        lm.Mesh(axes, ranks=ranks)


@pytest.mark.parametrize(
    ("axes", "ranks"),
    [([2, 4], None), ({0: 2}, None), ({"a": 2.0}, None), ({"a": True}, None), ({"a": 2}, {0, 1}), ({"a": 1}, [0.0])],
)
def test_wrong_types_are_refused(axes, ranks):
    with pytest.raises(TypeError):
        lm.Mesh(axes, ranks=ranks)


@pytest.mark.parametrize(("axes", "rank", "message"), [("z", 0, "'z'"), (("a", "a"), 0, "twice"), ("a", 4, "rank 4")])
def test_bad_sub_meshes_are_refused(axes, rank, message):
    with pytest.raises(lm.LayoutError, match=message):
        lm.Mesh({"a": 2, "b": 2}).along(axes, rank)


def test_only_ranks_are_in_a_mesh():
    mesh = lm.Mesh({"a": 2})
    assert np.int32(1) in mesh
    assert not any(value in mesh for value in (2, -1, 2**70, None, "0", 0.5))
