"""Translation, held to the shards that JAX itself makes on eight CPU devices."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from math import prod

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

import layoutmath as lm
from layoutmath.interop.jax import from_layout, to_layout, to_terms
from tests.strategies import expected_shard, generated, marked, random_placed

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)

MESH = lm.Mesh({"x": 2, "y": 4})


@st.composite
def shardings(draw):
    sizes = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3).filter(lambda sizes: prod(sizes) <= 8))
    devices = draw(st.permutations(jax.devices()))[: prod(sizes)]
    shape = draw(st.lists(st.sampled_from([12, 24, 8, 6, 4, 1, 0]), max_size=3))
    names, dims = "xyz"[: len(sizes)], [[] for _ in range(len(shape) + 1)]
    for name in draw(st.permutations(names)):
        draw(st.sampled_from(dims)).append(name)
    spec = PartitionSpec(*(tuple(dim) or None for dim in dims[: draw(st.integers(0, len(shape)))]))
    return tuple(shape), NamedSharding(Mesh(np.array(devices).reshape(sizes), tuple(names)), spec)


def shards_of(whole, sharding):
    return {shard.device.id: np.asarray(shard.data) for shard in jax.device_put(whole, sharding).addressable_shards}


@settings(max_examples=200)
@given(shardings())
def test_each_device_has_the_shard_of_its_rank_or_both_refuse(case):
    shape, sharding = case
    layout, whole = to_layout(sharding), marked(shape, np.float32)
    assert to_layout(from_layout(layout)) == layout
    try:
        sharding.devices_indices_map(shape)
    except ValueError:
        with pytest.raises(lm.LayoutError, match="does not divide"):
            layout.boxes(shape)
        return
    shards = shards_of(whole, sharding)
    assert sorted(shards) == sorted(layout.mesh.ranks)
    for rank, shard in shards.items():
        np.testing.assert_array_equal(shard, layout.shard(whole, rank), strict=True)


@settings(max_examples=200)
@given(generated(random_placed, world=8), st.booleans())
def test_the_way_back_is_exact_or_refused(case, with_shape):
    try:
        sharding = from_layout(case.layout.build(), shape=case.shape if with_shape else None)
    except lm.LayoutError as error:
        assert "JAX" in str(error)
        return
    whole = marked(case.shape, np.float32)
    try:
        sharding.devices_indices_map(case.shape)
    except ValueError:
        assert not with_shape
        return
    for rank, shard in shards_of(whole, sharding).items():
        np.testing.assert_array_equal(shard, expected_shard(case.layout, whole, rank), strict=True)


def test_arrays_bring_their_sharding():
    layout = lm.Layout(MESH, (("y", "x"),))
    assert to_layout(jax.device_put(np.arange(8), from_layout(layout))) == layout
    assert to_layout(jax.device_put(np.arange(8), jax.devices()[5])) == lm.Layout(lm.Mesh({}, ranks=[5]))


def test_unreduced_axes_are_never_taken_for_copies():
    mesh = Mesh(np.array(jax.devices()).reshape(2, 4), ("x", "y"), axis_types=(AxisType.Explicit,) * 2)
    sharding = NamedSharding(mesh, PartitionSpec("y", unreduced={"x"}))
    assert to_terms(sharding) == (lm.Layout(MESH, ("y",)), {"reduce": "sum", "over": ("x",)})
    assert to_layout(sharding) == lm.Layout(MESH, ("y",), partial="x")
    assert to_layout(from_layout(to_layout(sharding))) == to_layout(sharding)
    with pytest.raises(lm.LayoutError, match="are sums"):
        from_layout(lm.Layout(MESH, partial={"x": "max"}))
    with pytest.raises(lm.LayoutError, match="only along Explicit axes"):
        from_layout(to_layout(sharding), mesh=from_layout(lm.Layout(MESH)).mesh)
    with pytest.raises(lm.LayoutError, match="no ghost cells"):
        from_layout(lm.Layout(MESH, (lm.Cut("x", halo=1),)), shape=(4,))


def test_a_sharding_survives_the_round_trip_on_its_mesh():
    mesh = jax.make_mesh((2, 4), ("x", "y"))
    x = jax.device_put(np.ones(4), NamedSharding(mesh, PartitionSpec("x")))
    assert (x + jax.device_put(np.ones(4), from_layout(to_layout(x), mesh=mesh))).tolist() == [2] * 4
    with pytest.raises(lm.LayoutError, match="leave mesh= out"):
        from_layout(lm.Layout(lm.Mesh({"x": 8})), mesh=mesh)


TWO_PROCESSES = """
import sys, jax, layoutmath as lm
from layoutmath.interop.jax import from_layout, to_layout
jax.config.update("jax_num_cpu_devices", 1)
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x"))
assert to_layout(sharding) == lm.Layout(lm.Mesh({"x": 2}), ("x",)), to_layout(sharding)
assert from_layout(to_layout(sharding)) == sharding
"""


def test_ranks_have_no_gaps_with_several_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    commands = [[sys.executable, "-c", TWO_PROCESSES, address, str(process)] for process in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda command: subprocess.run(command, check=True, timeout=120), commands))


def test_refusals():
    mesh = from_layout(lm.Layout(MESH)).mesh
    with pytest.raises(lm.LayoutError, match="leaves a dim to the compiler"):
        to_layout(NamedSharding(mesh, PartitionSpec(PartitionSpec.UNCONSTRAINED)))
    with pytest.raises(lm.LayoutError, match="abstract"):
        to_layout(NamedSharding(AbstractMesh((2,), ("x",)), PartitionSpec("x")))
    with pytest.raises(lm.LayoutError, match="reorders its mesh's devices by logical ids"):
        to_layout(NamedSharding(mesh, PartitionSpec("x"), _logical_device_ids=tuple(range(7, -1, -1))))
    with pytest.raises(TypeError, match="must be a NamedSharding"):
        to_layout(np.ones(2))
    with pytest.raises(lm.LayoutError, match="rank 8, but no device"):
        from_layout(lm.Layout(lm.Mesh({"x": 9})))
    with pytest.raises(lm.LayoutError, match="cannot say Cut"):
        from_layout(lm.Layout(MESH, (lm.Cut("x", cyclic=2),)))
    with pytest.raises(lm.LayoutError, match="cuts only evenly"):
        from_layout(lm.Layout(MESH, ("x",), uneven="ceil"), shape=(3,))
    assert from_layout(lm.Layout(MESH, (lm.Cut("x", cyclic=2),)), shape=(4,)).spec == PartitionSpec("x")


def test_no_framework_is_imported_before_it_is_asked_for():
    code = "import sys, layoutmath.interop, layoutmath.models; assert not {'jax', 'torch', 'mpi4py'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
