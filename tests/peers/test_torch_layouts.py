"""Translation, held to the shards that torch itself makes. One process plays each rank in turn, on a fake group."""

import gc
import weakref
from contextlib import contextmanager
from math import prod

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry
from torch.distributed.tensor.placement_types import _MaskPartial, _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

import layoutmath as lm
from layoutmath.interop.torch import from_layout, to_layout, to_terms
from tests.strategies import expected_shard, generated, marked, random_placed

MESH = lm.Mesh({"dp": 2, "tp": 2})


@contextmanager
def as_rank(rank, world):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
    try:
        yield
    finally:
        dist.destroy_process_group()


@pytest.fixture
def mesh():
    with as_rank(0, 4):
        yield init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def distributed(whole, mesh, placements):
    return distribute_tensor(torch.from_numpy(whole), mesh, placements, src_data_rank=None)


def assert_holds(x, layout, whole, rank):
    np.testing.assert_array_equal(x.to_local().detach().numpy(), layout.shard(whole, rank), strict=True)


@st.composite
def placed(draw):
    shape = draw(st.lists(st.integers(1, 13), min_size=1, max_size=3))
    sizes = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    dims = st.integers(0, len(shape) - 1)
    choices = st.builds(Shard, dims) | st.builds(_StridedShard, dims, split_factor=st.integers(1, 4))
    placements = [draw(choices | st.just(Replicate())) for _ in sizes]
    ranks = np.reshape(draw(st.just(range(prod(sizes))) | st.permutations(range(prod(sizes)))), sizes)
    return shape, ranks, placements, draw(st.integers(0, ranks.size - 1))


@settings(max_examples=200)
@given(placed())
def test_placements_give_the_shards_of_distribute_tensor(case):
    shape, ranks, placements, rank = case
    with as_rank(rank, ranks.size):
        mesh = DeviceMesh("cpu", ranks)
        x = distributed(marked(shape), mesh, placements)
        strided = "literal" if any(isinstance(placement, _StridedShard) for placement in placements) else None
        layout = to_layout(mesh, placements, strided=strided)
        assert_holds(x, layout, marked(shape), rank)
        if all(p == Replicate() or (np.sort(ranks, axis) == ranks).all() for axis, p in enumerate(placements)):
            assert to_layout(x, strided=strided) == layout
        else:
            with pytest.raises(lm.LayoutError, match="do not ascend"):
                to_layout(x, strided=strided)


def fully_sharded(whole, sizes, placement):
    """A weight that is cut by `placement` along the last mesh dim, and then by FSDP2 along the others."""
    names = ("copies", "dp", "tp")[-len(sizes) :]
    mesh, module = init_device_mesh("cpu", sizes, mesh_dim_names=names), torch.nn.Module()
    module.weight = torch.nn.Parameter(distributed(whole, mesh["tp"], [placement]))
    return fully_shard(module, mesh=mesh[names[:-1]]).weight


@settings(max_examples=60)
@given(st.data(), st.sampled_from([(3, 2), (2, 3), (2, 2), (4, 2), (2, 3, 2)]), st.integers(1, 20), st.integers(0, 1))
def test_fully_shard_in_its_real_order(data, sizes, rows, dim):
    rank, whole = data.draw(st.integers(0, prod(sizes) - 1)), marked((rows, 6))
    with as_rank(rank, prod(sizes)):
        weight = fully_sharded(whole, sizes, Shard(dim))
        assert_holds(weight, to_layout(weight), whole, rank)


def test_row_six_of_seven_is_where_its_maker_put_it():
    whole = marked((7, 1))
    with as_rank(5, 6):
        weight = fully_sharded(whole, (3, 2), Shard(0))
        assert to_layout(weight).slices((7, 1), 5)[0] == slice(6, 7)
        same_label = distributed(whole, weight.device_mesh, weight.placements)
        assert to_layout(same_label, strided="literal").runs((7, 1), 4)[0] == [(6, 7)]
        with pytest.warns(UserWarning, match=r"rank 5 has a shard of shape \(0, 1\).*strided='literal'"):
            assert to_layout(same_label) == to_layout(weight)


@pytest.mark.filterwarnings("ignore:rank 0 has a shard")
@pytest.mark.parametrize("sizes", [(3, 2), (2, 3), (4, 4), (5, 3), (2, 3, 2), (3, 2, 2)], ids=str)
def test_a_wrong_meaning_shows_in_some_shape_or_is_refused(sizes):
    ranks = range(prod(sizes))
    with as_rank(0, len(ranks)):
        mesh = init_device_mesh("cpu", sizes)
        placements = [_StridedShard(0, split_factor=prod(sizes[1:])), *[Shard(0)] * len(sizes[1:])]
        meanings = [to_layout(mesh, placements, strided=strided) for strided in ("fsdp", "literal")]
        for length in range(1, 3 * len(ranks)):
            runs = [[layout.runs((length,), rank) for rank in ranks] for layout in meanings]
            shapes = [[layout.local_shape((length,), rank) for rank in ranks] for layout in meanings]
            x = distributed(marked((length,)), mesh, placements)
            if runs[0] != runs[1] and shapes[0] == shapes[1]:
                with pytest.raises(lm.LayoutError, match="pass strided='fsdp'"):
                    to_layout(x)
            else:
                assert to_layout(x) == meanings[0]


@pytest.mark.parametrize("rank", range(4))
def test_fully_shard_over_fused_parts_must_be_named(rank):
    with as_rank(rank, 4):
        weight = fully_sharded(marked((16, 2)), (2, 2), _StridedShard(0, split_factor=2))
        with pytest.raises(lm.LayoutError, match="pass strided='fsdp'"):
            to_layout(weight)
        assert_holds(weight, to_layout(weight, strided="fsdp"), marked((16, 2)), rank)


@pytest.mark.parametrize("rank", range(4))
def test_a_flattened_view(rank):
    with as_rank(rank, 4):
        x = distributed(marked((4, 6)), init_device_mesh("cpu", (2, 2)), [Shard(1), Replicate()]).view(24)
        assert_holds(x, to_layout(x), marked((24,)), rank)


def test_an_explicit_shard_order(mesh):
    x = distributed(marked((8,)), mesh, [Shard(0), Shard(0)])
    x._spec = DTensorSpec(mesh, x.placements, x._spec.tensor_meta, shard_order=(ShardOrderEntry(0, (1, 0)),))
    for strided in (None, "fsdp", "literal"):
        assert to_layout(x, strided=strided) == lm.Layout(MESH, (("tp", "dp"),), uneven="ceil")


def test_a_slice_of_a_mesh_has_the_ranks_of_this_process():
    for rank, ranks in [(0, [0, 1]), (3, [2, 3])]:
        with as_rank(rank, 4):
            tp = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["tp"]
            assert list(to_layout(tp, [Shard(0)]).mesh.ranks) == ranks


def test_translating_does_not_keep_a_mesh_alive(mesh):
    other = DeviceMesh("cpu", [1, 0])
    to_layout(other, [Shard(0)])
    reference = weakref.ref(other)
    del other
    gc.collect()
    assert reference() is None


def test_partial_is_never_taken_for_copies(mesh):
    x = DTensor.from_local(torch.ones(2), mesh, [Partial("avg"), Shard(0)])
    assert to_terms(x) == (lm.Layout(MESH, ("tp",), uneven="ceil"), {"reduce": "mean", "over": ("dp",)})
    assert to_layout(x) == lm.Layout(MESH, ("tp",), uneven="ceil", partial={"dp": "mean"})
    assert from_layout(to_layout(x), mesh=mesh)[1] == x.placements


@pytest.mark.parametrize(
    ("placements", "error", "message"),
    [
        ([Shard(0)], lm.LayoutError, "one entry for each mesh dim"),
        ([Shard(-1), Replicate()], lm.LayoutError, "dim -1"),
        ([Partial("bor"), Replicate()], lm.LayoutError, "no layout or reduction means"),
        ([_MaskPartial(), Replicate()], lm.LayoutError, "no layout or reduction means"),
        ([Partial("sum"), Partial("max")], lm.LayoutError, "one op only"),
        ([0, None], TypeError, "must hold placements"),
        (None, TypeError, "pass a DTensor, or a DeviceMesh"),
    ],
)
def test_placements_without_a_layout(mesh, placements, error, message):
    with pytest.raises(error, match=message):
        to_terms(mesh, placements)


def test_options_that_mean_nothing(mesh):
    with pytest.raises(lm.LayoutError, match="strided is 'auto', but must be 'fsdp', 'literal' or None"):
        to_layout(mesh, [Shard(0), Shard(0)], strided="auto")
    with pytest.raises(TypeError, match="mesh must be a DeviceMesh, not Mesh"):
        from_layout(lm.Layout(MESH), mesh=MESH)


def test_a_third_cut_on_another_dim_adds_no_doubt():
    whole, placements = marked((8, 3)), [_StridedShard(0, split_factor=2), Shard(0), Shard(1)]
    with as_rank(5, 8):
        x = distributed(whole, init_device_mesh("cpu", (2, 2, 2)), placements)
        assert_holds(x, to_layout(x), whole, 5)


@settings(max_examples=200)
@given(st.data(), generated(random_placed, world=8), st.booleans())
def test_the_way_back_is_exact_or_refused(data, case, with_shape):
    layout, whole = case.layout.build(), marked(case.shape)
    rank = data.draw(st.sampled_from(layout.mesh.ranks))
    with as_rank(rank, 8):
        try:
            mesh, placements = from_layout(layout, shape=case.shape if with_shape else None)
        except lm.LayoutError as error:
            assert "DTensor" in str(error)
            return
        expected = expected_shard(case.layout, whole, rank)
        np.testing.assert_array_equal(to_layout(mesh, placements).shard(whole, rank), expected, strict=True)
        if not any(isinstance(placement, _StridedShard) for placement in placements):
            np.testing.assert_array_equal(distributed(whole, mesh, placements).to_local(), expected, strict=True)


@pytest.mark.parametrize(
    ("dims", "shape", "placements"),
    [
        ((None, "tp"), None, (Replicate(), Shard(1))),
        ((("tp", "dp"),), None, (_StridedShard(0, split_factor=2), Shard(0))),
        ((lm.Cut(("dp", "tp")),), None, (Shard(0), Shard(0))),
        ((lm.Cut("tp", parts=(4, 4)), "dp"), None, (Shard(1), _StridedShard(0, split_factor=2))),
        ((lm.Cut("tp", unit=4, uneven="balanced"),), (8,), (Replicate(), Shard(0))),
        (((lm.Cut("dp", parts=2), "tp"),), (8,), (_StridedShard(0, split_factor=2), Shard(0))),
    ],
)
def test_what_torch_can_say(mesh, dims, shape, placements):
    assert from_layout(lm.Layout(MESH, dims), shape=shape, mesh=mesh) == (mesh, placements)


@pytest.mark.parametrize(
    ("layout", "shape", "message"),
    [
        (lm.Layout(MESH, ("tp",), uneven="balanced"), None, "cannot say Cut"),
        (lm.Layout(MESH, ("tp",), uneven="pad"), (3,), r"rank 1 has .* in a shard of shape \(2,\)"),
        (lm.Layout(MESH, (lm.Cut(("dp", "tp")),), uneven="ceil"), (6,), "rank 1 has"),
        (lm.Layout(MESH, ((lm.Cut("dp", parts=2), "tp"),), uneven="ceil"), None, "as an order of cuts"),
        (lm.Layout(MESH, ((lm.Cut("tp", parts=2), "dp"),)), None, "both an order of cuts and parts"),
        (lm.Layout(lm.Mesh({"tp": 2}, ranks=[1, 0]), ("tp",)), None, "do not ascend along 'tp'"),
        (lm.Layout(MESH, flat="dp"), (4,), "no flat cut"),
        (lm.Layout.from_boxes((2,), {0: [(0, 2)]}), None, "no table of boxes"),
        (lm.Layout(lm.Mesh({"dp": 2, "tp": 2}, ranks=[0, 2, 1, 3])), None, "leave mesh= out"),
    ],
)
def test_what_torch_cannot_say(mesh, layout, shape, message):
    with pytest.raises(lm.LayoutError, match=message):
        from_layout(layout, shape=shape, mesh=mesh)
