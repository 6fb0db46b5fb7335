"""A generator that stopped reaching an option would let every comparison pass in silence."""

import itertools
import random

import layoutmath as lm
from layoutmath import reference
from tests.strategies import RULES, random_placed, random_reshard


def test_valid_layouts_reach_every_option_and_every_pair_of_cuts():
    combinations, pairs, seen = set(), set(), set()
    for seed in range(3000):
        shape, spec = random_placed(random.Random(seed), world=18)
        layout = spec.build(reference)
        seen |= {spec.name, ("ndim", len(shape)), ("empty", 0 in shape), ("flat", layout.flat is not None)}
        for steps in layout.dims:
            pairs |= set(itertools.pairwise(map(kind, steps)))
            for cut in steps:
                if isinstance(cut, reference.Cut) and layout.mesh.count(cut.axes) > 1:
                    combinations.add((cut.uneven, cut.unit is not None, type(cut.parts), cut.ways is not None))
                    seen.add(("joint", len(cut.axes) > 1))

    assert seen >= {"Layout.from_boxes", "Layout.from_tensor_map", ("ndim", 0), ("ndim", 4)}
    assert seen >= {("empty", True), ("flat", True), ("joint", True)}
    for uneven, unit, parts, ways in itertools.product(RULES, (False, True), (type(None), int, tuple), (False, True)):
        try:
            reference.Cut("a", uneven=uneven, parts={int: 2, tuple: (2, 2)}.get(parts))
        except lm.LayoutError:
            continue
        assert (uneven, unit, parts, ways) in combinations
    kinds = (*RULES, "parts", "sizes", "cyclic")
    assert pairs == set(itertools.product((*kinds, "interleave"), kinds))


def kind(step):
    if isinstance(step, reference.Interleave):
        return "interleave"
    return next((name for name in ("parts", "sizes", "cyclic") if getattr(step, name)), step.uneven)


def test_valid_reshards_are_valid_and_stay_within_their_world():
    for world, seed in itertools.product((1, 2, 3, 4, 6), range(30)):
        case = random_reshard(random.Random(seed), world=world)
        plan = reference.plan(case.shape, case.src.build(reference), case.dst.build(reference), axes=case.axes)
        assert max(plan.src.mesh.ranks + plan.dst.mesh.ranks) < world
