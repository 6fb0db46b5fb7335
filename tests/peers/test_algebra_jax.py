"""Reshapes and products, beside JAX's explicit sharding, which works out a result's sharding while it traces."""

import random
from collections import Counter
from math import prod

import jax
import jax.numpy as jnp
from jax._src.core import ShardingTypeError
from jax.sharding import AxisType, NamedSharding

import layoutmath as lm
from layoutmath.interop.jax import from_layout, to_layout
from tests.core.algebra.cases import random_new_shape, random_plain_layout, random_small_mesh
from tests.core.oracle import outcome
from tests.strategies import marked, random_shape

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)


def explicit(layout):
    sizes, names = tuple(layout.mesh.axes.values()), tuple(layout.mesh.axes)
    mesh = jax.make_mesh(sizes, names, (AxisType.Explicit,) * len(names), devices=jax.devices()[: prod(sizes)])
    return from_layout(layout, mesh=mesh)


def traced(function, shapes, layouts):
    """The layout of the result, or None if JAX refuses."""
    shardings = list(map(explicit, layouts))
    arguments = [
        jax.ShapeDtypeStruct(shape, jnp.float32, sharding=s) for shape, s in zip(shapes, shardings, strict=True)
    ]
    try:
        with jax.set_mesh(shardings[0].mesh):
            result = jax.eval_shape(function, *arguments)
    except (ShardingTypeError, IndexError):
        return None
    return to_layout(NamedSharding(shardings[0].mesh, result.sharding.spec))


def held(layout, shape):
    return [layout.shard(marked(shape), rank).ravel().tolist() for rank in layout.mesh.ranks]


def compare_reshape(layout, shape, new_shape):
    ours, theirs = outcome(layout.reshape, shape, new_shape), traced(lambda x: x.reshape(new_shape), [shape], [layout])
    if theirs is None:
        return "neither" if ours is lm.LayoutError else "only ours"
    if outcome(held, theirs, new_shape) != held(layout, shape):
        return "theirs moves data"
    assert held(ours, new_shape) == held(theirs, new_shape)
    return "both"


def test_a_reshape_succeeds_wherever_jax_moves_nothing():
    verdicts = Counter()
    for rng in map(random.Random, range(600)):
        shape = random_shape(rng, most=600)
        layout = random_plain_layout(rng, random_small_mesh(rng), shape, partial=False).build()
        if layout.dims and prod(shape):
            verdicts[compare_reshape(layout, shape, random_new_shape(rng, shape))] += 1
    assert verdicts["both"] > 150 and verdicts["only ours"] > 20 and verdicts["theirs moves data"]


def compare_einsum(equation, shapes, layouts):
    """Where a dim that is cut is summed, JAX asks for the result's sharding, and checks an unreduced one."""
    inputs, output = lm.propagate(equation, shapes, layouts)
    asked = explicit(output) if output.partial else None
    theirs = traced(lambda *operands: jnp.einsum(equation, *operands, out_sharding=asked), shapes, inputs)
    assert theirs == output, (equation, shapes, inputs)
    return "partial" if output.partial else "whole"


def test_jax_gives_the_same_result_for_the_operands_that_we_choose():
    verdicts = Counter()
    for rng in map(random.Random, range(400)):
        equation = rng.choice(("ij,jk->ik", "bij,bjk->bik", "ij,kj->ik", "bij,kj->bik", "ij,ij->ij", "i,j->ij"))
        mesh, lengths = random_small_mesh(rng), {label: rng.choice((8, 12, 24)) for label in "bijk"}
        shapes = [tuple(map(lengths.get, term)) for term in equation.split("->")[0].split(",")]
        layouts = [random_plain_layout(rng, mesh, shape, partial=False).build() for shape in shapes]
        if 1 not in mesh.args[0].values():
            verdicts[compare_einsum(equation, shapes, layouts)] += 1
    assert verdicts["partial"] > 50 and verdicts["whole"] > 50
