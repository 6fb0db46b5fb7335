"""Generated models: a few kinds of tensor, each under several names and dtypes."""

from typing import NamedTuple

import numpy as np

from layoutmath import reference
from tests.strategies import expected_shard, marked, random_reshard, random_terms

DTYPES = ("float32", "int16", "float64", "int64", "complex64")


class Model(NamedTuple):
    cases: dict
    dtypes: dict

    @property
    def shapes(self):
        return {name: case.shape for name, case in self.cases.items()}

    @property
    def src(self):
        return {name: case.src.build() for name, case in self.cases.items()}

    @property
    def dst(self):
        return {name: case.dst.build() for name, case in self.cases.items()}

    @property
    def axes(self):
        return {name: case.axes for name, case in self.cases.items() if case.axes is not None}

    def whole(self, name):
        """No two tensors have an element in common."""
        return marked(self.cases[name].shape, self.dtypes[name]) + np.array(
            256 * sorted(self.cases).index(name), self.dtypes[name]
        )

    def before(self, rank):
        """According to the reference, with -1 as the padding that must not be read."""
        shards = {n: expected_shard(c.src, np.asarray(self.whole(n)), rank, -1) for n, c in self.cases.items()}
        return {name: shard for name, shard in shards.items() if shard is not None}

    def after(self, rank):
        turned = {n: np.transpose(self.whole(n), c.axes or range(len(c.shape))) for n, c in self.cases.items()}
        shards = {n: expected_shard(c.dst, np.asarray(turned[n]), rank) for n, c in self.cases.items()}
        return {name: shard for name, shard in shards.items() if shard is not None}


def random_model(rng, *, world):
    kinds = [random_reshard(rng, world=world) for _ in range(rng.randint(1, 3))]
    names = [f"w{number}" for number in rng.sample(range(20), rng.randint(1, 6))]
    return Model({name: rng.choice(kinds) for name in names}, {name: rng.choice(DTYPES) for name in names})


def assert_same(got, expected):
    assert sorted(got) == sorted(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(np.asarray(got[name]), array, err_msg=name, strict=True)


class ModelWithExtras(NamedTuple):
    """Tensors of float64 with partial values, halos and zigzags. Each case occurs twice, so that some are fused."""

    cases: dict

    shapes = property(lambda self: {name: case.shape for name, case in self.cases.items()})
    src = property(lambda self: {name: case.src.build() for name, case in self.cases.items()})
    dst = property(lambda self: {name: case.dst.build() for name, case in self.cases.items()})
    axes = property(lambda self: {name: case.axes for name, case in self.cases.items() if case.axes is not None})

    def terms(self, name):
        case = self.cases[name]
        return random_terms(case.src.build(reference), case.shape, seed=list(self.cases).index(name))

    def before(self, rank):
        return {name: terms[rank] for name in self.cases if rank in (terms := self.terms(name))}

    def after(self, rank):
        shards = {}
        for name, (shape, src, dst, axes) in self.cases.items():
            results = reference.plan(shape, src.build(reference), dst.build(reference), axes=axes).apply(
                self.terms(name)
            )
            if rank in results:
                shards[name] = results[rank]
        return shards


def random_model_with_extras(rng, world):
    cases = [random_reshard(rng, world=world, extras=True) for _ in range(2)]
    cases.append(cases[0]._replace(dst=cases[0].src, axes=None))  # a halo exchange, if it has halos
    return ModelWithExtras({f"t{number}": case for number, case in enumerate(cases * 2)})
