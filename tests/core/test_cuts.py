import itertools

import pytest

import layoutmath as lm
from layoutmath import reference
from tests.core.oracle import build_both, check_layout, check_same, check_value
from tests.strategies import RULES, Spec, marked


def along_one_dim(count, *steps, **options):
    return Spec("Layout", Spec("Mesh", {"a": count}), (steps,), **options)


def cut(**options):
    return Spec("Cut", "a", **options)


@pytest.mark.parametrize("module", [lm, reference], ids=["core", "reference"])
@pytest.mark.parametrize(
    ("steps", "n", "shards"),
    [
        ([cut()], 4, [[1, 2], [3, 4]]),
        ([cut(uneven="ceil")], 5, [[1, 2], [3, 4], [5], []]),
        ([cut(uneven="balanced")], 6, [[1, 2], [3, 4], [5], [6]]),
        ([cut(uneven="pad")], 5, [[1, 2], [3, 4], [5, 0], [0, 0]]),
        ([cut(uneven="pad", unit=2)], 3, [[1, 2, 3, 0]]),
        ([cut(uneven="repeat", unit=2)], 4, [[1, 2], [1, 2], [3, 4], [3, 4]]),
        ([cut(uneven="repeat")], 0, [[], [], []]),
        ([cut(uneven="ceil", unit=2)], 5, [[1, 2, 3, 4], [5]]),
        ([cut(uneven="balanced", unit=2)], 7, [[1, 2, 3, 4], [5, 6], [7]]),
        ([cut(sizes=(1, 0, 3, 1))], 5, [[1], [], [2, 3, 4], [5]]),
        ([cut(parts=2)], 8, [[1, 2, 5, 6], [3, 4, 7, 8]]),
        ([cut(parts=2, uneven="ceil")], 5, [[1, 2, 4], [3, 5]]),
        ([cut(parts=(4, 2, 2), uneven="repeat")], 8, [[1, 5, 7], [2, 5, 7], [3, 6, 8], [4, 6, 8]]),
        ([cut(cyclic=2)], 7, [[1, 2, 5, 6], [3, 4, 7]]),
        ([cut(ways=2)], 4, [[1, 2], [3, 4], [1, 2], [3, 4]]),
        ([Spec("Interleave", (4, 2, 2), 2), "a"], 8, [[1, 2], [5, 7], [3, 4], [6, 8]]),
    ],
    ids=repr,
)
def test_worked_answers(module, steps, n, shards):
    """Elements count from 1, so 0 is padding."""
    layout = along_one_dim(len(shards), *steps).build(module)
    assert [layout.shard(marked((n,), int), rank).tolist() for rank in range(len(shards))] == shards


def check_runs(spec, lengths):
    """The short form of `check_layout`, for sweeps."""
    if pair := build_both(spec):
        for n, rank in itertools.product(lengths, pair[1].mesh.ranks):
            for name in ("runs", "local_shape"):
                check_same(*pair, name, (n,), rank)


@pytest.mark.parametrize("uneven", RULES)
def test_every_small_cut_matches_the_reference(uneven):
    for count, unit, parts, ways in itertools.product(range(1, 5), (1, 2, 3), (None, 2, 3), (None, 2)):
        check_runs(along_one_dim(count, cut(uneven=uneven, unit=unit, parts=parts, ways=ways)), range(14))
    for count, unit, parts in itertools.product((2, 4), (1, 2), itertools.product(range(5), repeat=2)):
        check_runs(along_one_dim(count, cut(uneven=uneven, unit=unit, parts=parts)), [sum(parts), 5])


def test_every_small_cyclic_cut_list_of_sizes_and_interleave_matches_the_reference():
    for count, block in itertools.product(range(1, 5), repeat=2):
        check_runs(along_one_dim(count, cut(cyclic=block)), range(20))
    for sizes in itertools.product(range(3), repeat=3):
        check_layout((3,), along_one_dim(3, cut(sizes=sizes)))
    for parts, groups in itertools.product(itertools.product((0, 2, 3, 6), repeat=2), (1, 2, 3)):
        check_layout((sum(parts),), along_one_dim(2, Spec("Interleave", parts, groups), "a", uneven="ceil"))


def test_every_pair_of_cuts_on_one_dim_matches_the_reference():
    kinds = [{"uneven": rule} for rule in RULES] + [
        {"uneven": "pad", "unit": 2},
        {"uneven": "ceil", "parts": 3},
        {"uneven": "balanced", "parts": (1, 3)},
        {"cyclic": 1},
        {"cyclic": 2},
    ]
    for first, second in itertools.product(kinds, repeat=2):
        steps = Spec("Cut", "b", **first), Spec("Cut", "a", **second)
        check_runs(Spec("Layout", Spec("Mesh", {"a": 3, "b": 2}), (steps,)), (0, 1, 2, 4, 5, 7, 8, 12, 17, 29))


def test_options_combine_as_in_the_reference():
    options = {"uneven": RULES, "unit": [2], "sizes": [(1, 3)], "parts": [2, (2, 2)], "cyclic": [2], "ways": [2]}
    for values in itertools.product(*([None, *choices] for choices in options.values())):
        given = dict(zip(options, values, strict=True))
        if pair := build_both(cut(**given)):
            assert {name: getattr(pair[0], name) for name in given} == given
            check_value(pair[0], cut(**given).build())
            for rule in RULES:
                check_runs(along_one_dim(2, cut(**given), uneven=rule), (3, 4))


def test_cuts_that_differ_are_unequal():
    values = [lm.Cut(axis) for axis in ("a", "b", ("a", "b"), ("b", "a"))]
    values += [lm.Cut("a", **{name: 2}) for name in ("unit", "parts", "cyclic", "ways")]
    values += [lm.Cut("a", sizes=(2, 2)), lm.Cut("a", parts=(2, 2)), lm.Cut("a", parts=(2,))]
    values += [lm.Cut("a", uneven="error"), lm.Interleave((2, 2), 2), lm.Interleave((2, 2), 1), "a"]
    assert all(a != b for a, b in itertools.combinations(values, 2))
    check_value(lm.Interleave([2, 4], 2), lm.Interleave((2, 4), 2))
    check_value(lm.Cut(["a"], sizes=[1, 2]), lm.Cut("a", sizes=(1, 2)))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (Spec("Cut", ()), "axis"),
        (Spec("Cut", ("a", "a")), "twice"),
        (cut(uneven="floor"), "floor.*balanced"),
        (cut(unit=0), "unit is 0"),
        (cut(cyclic=0), "cyclic is 0"),
        (cut(ways=-1), "ways is -1"),
        (cut(parts=0), "parts is 0"),
        (cut(parts=()), "parts"),
        (cut(parts=(4, -1)), "parts is -1"),
        (cut(sizes=()), "sizes"),
        (cut(sizes=(3, -1)), "sizes is -1"),
        (cut(sizes=(1, 1), unit=1), "sizes"),
        (cut(cyclic=2, uneven="ceil"), "cyclic"),
        (cut(parts=(2, 2), uneven="pad"), "pad"),
        (cut(parts=2, uneven="balanced"), "parts"),
        (Spec("Interleave", (4, 3), 2), "3"),
        (Spec("Interleave", (), 2), "parts"),
        (Spec("Interleave", (4, 2), 0), "groups is 0"),
    ],
    ids=repr,
)
def test_bad_values_are_refused_when_the_cut_is_made(spec, message):
    with pytest.raises(lm.LayoutError, match=message):
        spec.build()
    assert build_both(spec) is None


@pytest.mark.parametrize(
    "spec", [cut(sizes=(2**62,) * 4), cut(parts=(2**62,) * 4), Spec("Interleave", (2**62,) * 4, 2)]
)
def test_lengths_whose_sum_overflows_are_refused(spec):
    with pytest.raises(lm.LayoutError, match=r"2\*\*62"):
        spec.build()


@pytest.mark.parametrize(
    "spec",
    [
        Spec("Cut", 0),
        Spec("Cut", ("a", 1)),
        Spec("Cut", {"a", "b"}),
        Spec("Cut", "a", "ceil"),
        cut(uneven=1),
        cut(unit=2.0),
        cut(sizes=3),
        cut(sizes=(1.5, 2)),
        cut(parts="22"),
        cut(cyclic=True),
        Spec("Interleave", 4, 2),
    ],
    ids=lambda spec: spec.name,
)
def test_wrong_types_are_refused(spec):
    with pytest.raises(TypeError):
        spec.build()
