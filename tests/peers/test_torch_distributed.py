"""Plans run over gloo on four real ranks, against the reference. The `on_rank_*` functions run on each of them."""

import random
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard

import layoutmath as lm
from layoutmath.distributed.group import TorchGroup
from layoutmath.interop.torch import describe, from_layout, prepare_model, redistribute, reshard, single, to_layout
from layoutmath.interop.torch.executor import Executor
from layoutmath.models import plan_model
from tests.models.cases import assert_same, random_model, random_model_with_extras
from tests.strategies import expected_shard, generated, marked, random_reshard

WORLD = 4
ALL = lm.Mesh({"tp": WORLD})
ROWS, COLUMNS, COPIES = lm.Layout(ALL, ("tp",)), lm.Layout(ALL, (None, "tp")), lm.Layout(ALL)


def scattered(array):
    """A tensor of the same values, which lie in memory in reverse order of dims and with gaps."""
    room = torch.full((*(2 * n + 1 for n in reversed(array.shape)), 2), -7, dtype=torch.from_numpy(array).dtype)
    view = room[(*[slice(1, None, 2)] * array.ndim, 1)].permute(tuple(reversed(range(array.ndim))))
    return view.copy_(torch.from_numpy(array))


def on_rank_model(model):
    rank = dist.get_rank()
    move = prepare_model(model.shapes, model.dtypes, model.src, model.dst, axes=model.axes, staging_bytes=4096)
    before, after = model.before(rank), model.after(rank)
    assert_same(move({name: torch.from_numpy(shard) for name, shard in before.items()}), after)
    out = {name: scattered(np.full_like(shard, -3)) for name, shard in after.items()}
    assert move({name: scattered(shard) for name, shard in before.items()}, out=out) is out
    assert_same(out, after)


@settings(max_examples=50)
@given(model=generated(random_model, world=WORLD))
def test_generated_models(run, model):
    run(on_rank_model, model)


def on_rank_large(staging):
    rank, shapes = dist.get_rank(), {"wide": (4, 8, 1500), "tall": (min(staging // 2500, 1024), 1024), "empty": (0, 4)}
    shapes |= {f"small{i}": (4, 4 * i) for i in range(1, 40)}
    wholes = {name: marked(shape, np.int32) for name, shape in shapes.items()}
    for src, dst in [(ROWS, COLUMNS), (COLUMNS, ROWS), (ROWS, COPIES)]:
        move = prepare_model(shapes, torch.int32, src, dst, staging_bytes=staging)
        got = move({name: torch.from_numpy(src.shard(whole, rank)) for name, whole in wholes.items()})
        assert_same(got, {name: dst.shard(whole, rank) for name, whole in wholes.items()})
        assert 0 < move._executor.staging <= staging
    return sum(map(len, move._executor.waves))


def test_large_pieces_are_split_under_the_cap_and_small_ones_share_a_message(run):
    run(on_rank_large, 10_000)
    assert run(on_rank_large, 16 << 20) == [2 * 3 * 2] * WORLD  # to and from 3 peers: "tall", and all the rest


def on_rank_bits():
    rank, generator = dist.get_rank(), torch.Generator().manual_seed(0)
    dtypes = [torch.bfloat16, torch.float8_e4m3fn, torch.float16, torch.uint16, torch.float32, torch.complex128]
    noise = torch.randint(256, (64, 192), dtype=torch.uint8, generator=generator)
    wholes = {str(dtype): noise.view(dtype) for dtype in dtypes} | {"bool": noise > 99}
    move = prepare_model(*describe(wholes)[:2], ROWS, COLUMNS)
    for name, got in move({name: ROWS.shard(whole, rank) for name, whole in wholes.items()}).items():
        assert got.dtype == wholes[name].dtype
        assert torch.equal(got.view(torch.uint8), COLUMNS.shard(wholes[name], rank).view(torch.uint8))


def test_every_dtype_keeps_its_bits(run):
    run(on_rank_bits)


def on_rank_reductions(seeds):
    rank = dist.get_rank()
    for seed in seeds:
        rng = random.Random(seed)
        case = random_reshard(rng, world=WORLD)
        src, op = case.src.build(), rng.choice(["sum", "mean", "max", "min", "prod"])
        over = rng.sample(src.copy_axes, rng.randint(0, len(src.copy_axes))) if src.shape is None else []

        def term(holder, src=src, over=over, shape=case.shape):
            number = sum(src.mesh.coordinates(holder)[axis] * 5**i for i, axis in enumerate(over))
            return np.asarray((marked(shape) * (number + 2)) % 7 - 3)

        whole = getattr(np, op)([term(holder) for holder in src.mesh.along(over, src.mesh.ranks[0]).ranks], axis=0)
        expected = expected_shard(case.dst, np.asarray(whole).transpose(case.axes or range(whole.ndim)), rank)
        local = torch.from_numpy(expected_shard(case.src, term(rank), rank, np.nan)) if rank in src.mesh else None
        out = scattered(np.full_like(expected, 9)) if seed % 2 and expected is not None else None
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(single, "STAGING_BYTES", 4096 if seed % 3 else 1 << 20)
            options = {"dtype": "float64", "reduce": op, "over": over, "axes": case.axes, "out": out}
            got = reshard(local, case.shape, src, case.dst.build(), **options)
        assert out is None or got is out
        np.testing.assert_array_equal(got, expected, strict=True)


def test_generated_reductions(run):
    run(on_rank_reductions, range(150))


def on_rank_extras(seeds):
    rank = dist.get_rank()
    for seed in seeds:
        model = random_model_with_extras(random.Random(seed), WORLD)
        move = prepare_model(model.shapes, "float64", model.src, model.dst, axes=model.axes, staging_bytes=4096)
        before, after = model.before(rank), model.after(rank)
        out = {name: scattered(np.full_like(shard, -3)) for name, shard in after.items()} if seed % 2 else None
        assert_same(move({name: torch.from_numpy(shard) for name, shard in before.items()}, out=out), after)


def test_generated_partial_values_and_halos(run):
    run(on_rank_extras, range(100))


def on_rank_halo_exchange():
    mesh, whole = lm.Mesh({"x": 2, "y": 2}), torch.from_numpy(marked((6, 8)))
    framed = lm.Layout(mesh, (lm.Cut("x", halo=1), lm.Cut("y", halo=2, periodic=True)))
    expected = framed.shard(whole, dist.get_rank())
    local = torch.full_like(expected, torch.nan)
    local[1:-1, 2:-2] = expected[1:-1, 2:-2]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "clone", None)  # the block is not copied
        assert reshard(local, whole.shape, framed, framed, out=local) is local
    assert torch.equal(local, expected)


def test_a_halo_exchange_runs_in_place(run):
    run(on_rank_halo_exchange)


def on_rank_partial_dtensors():
    mesh, rank = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), dist.get_rank()
    x = DTensor.from_local(torch.full((2, 3), rank + 1.0), mesh, [Partial(), Shard(0)])
    layout = to_layout(x)
    assert layout.partial == {"dp": "sum"} and from_layout(layout, mesh=mesh)[1] == x.placements
    for placements in ([Partial(), Replicate()], [Shard(1), Partial()], [Partial("avg"), Shard(1)]):
        moved = redistribute(x, mesh, placements)
        assert list(moved.placements) == placements and torch.equal(moved.full_tensor(), x.full_tensor())
    move = prepare_model(*describe({"w": x}), lm.Layout(layout.mesh))
    assert torch.equal(move({"w": x})["w"], x.full_tensor())


def test_partial_dtensors_translate_and_move(run):
    run(on_rank_partial_dtensors)


def on_rank_rounding():
    local = torch.full((4096,), [256.0, 1.0, 1.0, 2.0][dist.get_rank()], dtype=torch.bfloat16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(single, "STAGING_BYTES", local.nbytes)
        total = reshard(local, local.shape, COPIES, lm.Layout(lm.Mesh({})), reduce="sum")
    return total if total is None else (total.dtype, total.unique().tolist())


def test_narrow_floats_round_once_also_where_terms_come_one_at_a_time(run):
    assert run(on_rank_rounding) == [(torch.bfloat16, [260.0]), None, None, None]


def on_rank_dtensors():
    rank, whole = dist.get_rank(), torch.arange(35.0).reshape(7, 5)
    grid, first, others = init_device_mesh("cpu", (2, 2)), DeviceMesh("cpu", [0]), DeviceMesh("cpu", [1, 2, 3])
    x = distribute_tensor(whole, grid, [Shard(0), Shard(0)])
    for mesh, placements in [(others, [Shard(-1)]), (first, [Replicate()]), (grid, [Shard(1), Shard(0)])]:
        x = redistribute(x, mesh, placements)
        assert torch.equal(x.to_local(), distribute_tensor(whole, mesh, placements, src_data_rank=None).to_local())
    assert torch.equal(x.full_tensor(), whole)
    for op in ("sum", "avg", "max"):
        terms = DTensor.from_local(whole * (rank + 1), grid, [Partial(op), Shard(1)])
        ours, theirs = (
            redistribute(terms, grid, [Shard(0), Replicate()]),
            terms.redistribute(grid, [Shard(0), Replicate()]),
        )
        assert torch.equal(ours.to_local(), theirs.to_local())

    trainer = {"w": torch.nn.Parameter(distribute_tensor(whole, first, [Shard(0)]))}
    server = {"w": distribute_tensor(torch.zeros(7, 5), others, [Shard(1)], src_data_rank=None)}
    trainer |= {"step": torch.tensor(7)} if rank == 0 else {}
    server |= {"step": torch.tensor(0)} if rank else {}
    with torch.device("meta"):  # as while a model is being built
        prepare_model(*describe(trainer), describe(server)[2])(trainer, out=server)
    if rank:
        assert torch.equal(server["w"].full_tensor(), whole) and server["step"] == 7


def test_dtensors_move_between_meshes(run):
    run(on_rank_dtensors)


def on_rank_misfit():
    """Only the last two ranks have shards that their label does not give them."""
    from layoutmath.mpi import Communicator

    grid, comm = init_device_mesh("cpu", (2, 2)), Communicator()
    label = [_StridedShard(0, split_factor=2), Shard(0)]
    x = DTensor.from_local(torch.ones([2, 2, 2, 0][comm.rank]), grid, label, shape=torch.Size([6]), stride=(1,))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        layout = to_layout(x)
    with pytest.raises(lm.LayoutError, match="but must be float32 of shape"):
        comm.reshard(x.to_local(), (6,), layout, COPIES)
    for call, *arguments in [(reshard, x, (6,), layout, COPIES), (describe, {"x": x}), (redistribute, x, grid, label)]:
        with pytest.raises(lm.LayoutError, match=r"on rank 2: .*strided='literal'"):
            call(*arguments)
    comm.free()
    return len(warned)


def test_shards_that_do_not_fit_their_label_are_every_ranks_error(run):
    assert run(on_rank_misfit) == [0, 0, 1, 1]


def on_rank_named_meaning():
    whole, grid, copies = torch.arange(16.0), init_device_mesh("cpu", (2, 2)), [Replicate()] * 2
    x = distribute_tensor(whole, grid, [_StridedShard(0, split_factor=2)] * 2, src_data_rank=None)
    with pytest.raises(lm.LayoutError, match="pass strided="):
        redistribute(x, grid, copies)
    assert torch.equal(redistribute(x, grid, copies, strided="literal").to_local(), whole)
    assert torch.equal(prepare_model(*describe({"x": x}, strided="literal"), COPIES)({"x": x})["x"], whole)


def test_every_call_can_be_told_the_meaning_of_a_label(run):
    run(on_rank_named_meaning)


def on_rank_descending():
    whole, line, backwards = torch.arange(4.0), DeviceMesh("cpu", [0, 1, 2, 3]), DeviceMesh("cpu", [3, 2, 1, 0])
    sent, cut = (distribute_tensor(whole, backwards, [Shard(0)], src_data_rank=root) for root in (0, None))
    assert not torch.equal(sent.to_local(), cut.to_local())  # one label, and two orders
    x = distribute_tensor(whole, line, [Shard(0)])
    for call, *arguments in [(describe, {"x": sent}), (redistribute, x, backwards, [Shard(0)])]:
        with pytest.raises(lm.LayoutError, match="do not ascend"):
            call(*arguments)
    assert torch.equal(redistribute(x, backwards, [Replicate()]).to_local(), whole)


def test_a_mesh_on_which_torch_has_two_orders_is_refused(run):
    run(on_rank_descending)


def on_rank_own_layouts():
    whole, line = torch.arange(16.0).reshape(4, 4), DeviceMesh("cpu", [0, 1, 2, 3])
    x = distribute_tensor(whole, line, [Shard(0)])
    with torch.inference_mode():
        served = torch.empty(4, 4)
    assert torch.equal(reshard(x, (4, 4), ROWS, COPIES, out=served), whole)
    assert torch.equal(reshard(whole, (4, 4), COPIES, COPIES, reduce="sum", out=served), WORLD * whole)
    with pytest.raises(lm.LayoutError, match="lacks its shard"):
        reshard(x, (4, 4), lm.Layout(lm.Mesh({"tp": 4}, ranks=[0, 1, 3, 2]), ("tp",)), COPIES)


def test_a_dtensor_serves_any_layout_with_the_same_shards(run):
    run(on_rank_own_layouts)


def on_rank_subgroup():
    rank, group = dist.get_rank(), dist.new_group([1, 3])
    if rank in (1, 3):
        src = lm.Layout(lm.Mesh({"tp": 2}, ranks=[3, 1]), ("tp",))
        with pytest.raises(lm.LayoutError, match=r"has rank 2, but the group has only ranks 1, 3"):
            reshard(torch.tensor([rank]), (2,), src, COPIES, group=group)
        return reshard(torch.tensor([rank]), (2,), src, lm.Layout(src.mesh), group=group).tolist()


def test_a_group_takes_the_ranks_of_the_job(run):
    assert run(on_rank_subgroup) == [None, [3, 1], None, [3, 1]]


def on_rank_aliases():
    rank, whole = dist.get_rank(), torch.arange(64.0).reshape(8, 8)
    expected, memory = COLUMNS.shard(whole, rank), ROWS.shard(whole, rank)
    assert torch.equal(reshard(memory, (8, 8), ROWS, COLUMNS, out=memory.view(8, 2)), expected)
    move, local = prepare_model({"a": (8, 8), "b": (8, 8)}, torch.float32, ROWS, COLUMNS), ROWS.shard(whole, rank)
    fused = torch.empty(8, 4)
    move({"a": local, "b": -local}, out={"a": fused[:, :2], "b": fused[:, 2:]})
    assert torch.equal(fused, torch.cat([expected, -expected], 1))
    tied = dict.fromkeys("ab", torch.empty(8, 2))
    assert torch.equal(move({"a": local, "b": local}, out=tied)["b"], expected)
    with pytest.raises(lm.LayoutError, match=r"on rank 2: .* their results differ"):
        move({"a": local, "b": local + 1}, out=tied if rank == 2 else None)
    with pytest.raises(lm.LayoutError, match="overlap in memory"):
        move({"a": local, "b": local}, out={"a": fused[:, :2], "b": fused[:, 1:3]})
    mixed = prepare_model({"a": (8, 8), "b": (8, 8)}, {"a": torch.float32, "b": torch.int32}, ROWS, COLUMNS)
    with pytest.raises(lm.LayoutError, match="overlap in memory; give each its own"):
        mixed({"a": local, "b": local.int()}, out={"a": tied["a"], "b": tied["a"].view(torch.int32)})
    lazy = torch.complex(local, local).conj()
    assert torch.equal(move({"a": lazy.imag, "b": lazy.real})["a"], -expected)


def test_outputs_that_share_memory(run):
    run(on_rank_aliases)


def on_rank_push(over_mpi):
    """All ranks train. Two servers of two ranks each want bfloat16, in DTensors on their own slices of the mesh."""
    from layoutmath.mpi import Communicator

    line, grid = DeviceMesh("cpu", [0, 1, 2, 3]), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    generator = torch.Generator().manual_seed(0)
    wholes = {"w": torch.randn(700, 501, generator=generator), "b": torch.randn(3, 5, generator=generator)}
    wholes["steps"] = torch.arange(8).reshape(4, 2)
    trainer = {name: distribute_tensor(x, line, [Shard(0)], src_data_rank=None) for name, x in wholes.items()}
    expected = {name: x.bfloat16() if x.is_floating_point() else x for name, x in wholes.items()}
    with torch.inference_mode():
        server = {
            name: distribute_tensor(0 * x, grid["tp"], [Shard(1)], src_data_rank=None) for name, x in expected.items()
        }
    with pytest.raises(lm.LayoutError, match="pass copies=True"):
        describe(server)
    _, dst_dtypes, dst = describe(server, copies=True)
    prepare = Communicator().prepare_model if over_mpi else prepare_model
    push = prepare(*describe(trainer), dst, dst_dtypes=dst_dtypes)

    def arrived():
        rank = grid["tp"].get_local_rank()
        return [name for name, x in expected.items() if torch.equal(server[name].to_local(), x.chunk(2, 1)[rank])]

    push(trainer, out=server, names=["b"])
    assert arrived() == ["b"]
    handle = push(trainer, out=server, async_op=True)
    for _ in range(20):  # the job's own collectives go on meanwhile
        dist.all_reduce(total := torch.ones(3))
        assert total.eq(WORLD).all()
    handle.wait()
    assert arrived() == list(wholes)
    back = prepare(*describe(server, copies=True), describe(trainer)[2], dst_dtypes="float32")(server)
    assert torch.equal(back["w"], expected["w"].float().chunk(4)[dist.get_rank()])
    with pytest.raises(lm.LayoutError, match="on rank 2: shards lacks"):
        push({} if dist.get_rank() == 2 else trainer, async_op=True).wait()


@pytest.mark.parametrize("over_mpi", [False, True])
def test_a_push_that_casts_to_servers_on_slices_of_a_mesh(run, over_mpi):
    run(on_rank_push, over_mpi)


def on_rank_cast_sums():
    local = torch.full((4, 40_000), [256.0, 1.0, 1.0, 2.5][dist.get_rank()])
    for dtype, target, total in [(torch.float32, torch.bfloat16, 260), (torch.bfloat16, torch.float32, 260)]:
        move = prepare_model({"w": local.shape}, dtype, COPIES.replace(partial="tp"), ROWS, dst_dtypes=target)
        result = move({"w": local.to(dtype)})["w"]
        assert result.dtype == target and result.eq(total).all()


def test_partial_values_are_cast_once_they_are_reduced(run):
    run(on_rank_cast_sums)


def on_rank_beside_autograd():
    x = torch.zeros(1, 4, requires_grad=True)
    with pytest.warns(UserWarning, match="no gradient will flow back"):
        reshard(x.exp(), (4, 4), ROWS, COLUMNS)
    y = x.exp()
    reshard(torch.ones(4, 1), (4, 4), COLUMNS, ROWS, out=y.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_autograd_hears_of_a_cut_graph_and_of_an_overwritten_tensor(run):
    run(on_rank_beside_autograd)


def faulty(fault, odd):
    """A call that is wrong on the rank where `odd` is true."""
    local, out = torch.ones(1, 4), torch.full((4, 1), 5.0)
    options = {"local": local, "shape": (4, 4), "src": ROWS, "dst": COLUMNS, "out": out}
    try:
        match fault:
            case "names":
                prepare_model({"v" if odd else "w": (4, 4)}, torch.float32, ROWS, COLUMNS)
            case "missing":
                prepare_model({"w": (4, 4)}, torch.float32, ROWS, COLUMNS)({} if odd else {"w": local})
            case "call":
                describe({}) if odd else reshard(**options)
            case "collision":
                stage = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "tp"))["tp"]
                describe({"layers.0": DTensor.from_local(local, stage, [Shard(0)])})
            case "outside":
                src = lm.Layout(lm.Mesh({}))
                whole = torch.ones(4, 4) if odd or dist.get_rank() == 0 else None
                reshard(whole, (4, 4), src, COLUMNS, dtype=torch.float32, out=out)
            case _:
                reshard(**options | (CHANGES[fault] if odd else {}))
    finally:
        assert out.eq(5).all()


class Quantized(torch.Tensor):
    pass


CHANGES = {
    "shape": {"local": torch.ones(2, 4)},
    "dtype": {"local": torch.ones(1, 4).double(), "out": None},
    "layout": {"dst": ROWS, "out": None},
    "meta": {"local": torch.ones(1, 4, device="meta")},
    "device": {"device": "cuda"},
    "sparse": {"local": torch.ones(1, 4).to_sparse()},
    "array": {"local": np.ones((1, 4), np.float32), "dtype": "float32"},
    "expanded": {"out": torch.ones(1, 1).expand(4, 1)},
    "op": {"reduce": "avg"},
    "reduce": {"reduce": "sum"},
    "over": {"over": "tp"},
    "none": {"local": None},
    "text": {"dtype": "S4"},
    "subclass": {"local": torch.ones(1, 4).as_subclass(Quantized)},
    "lazy": {"local": torch.ones(1, 4, dtype=torch.cfloat), "out": torch.ones(4, 1, dtype=torch.cfloat).conj()},
    "mean": {"local": torch.ones(1, 4).int(), "out": None, "reduce": "mean"},
    "max": {"local": torch.ones(1, 4, dtype=torch.cfloat), "out": None, "reduce": "max"},
}


def on_rank_fault(fault):
    with pytest.raises((lm.LayoutError, TypeError)) as caught:
        faulty(fault, dist.get_rank() == 2)
    assert reshard(torch.ones(1), (WORLD,), ROWS, COPIES).tolist() == [1] * WORLD
    return f"{caught.typename}: {caught.value}"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("shape", "LayoutError: reshard on rank 2: local is torch.float32 of shape (2, 4)"),
        ("dtype", "tensor 'local' is float64 (4, 4)"),
        ("layout", "reshard: tensor 'local' is "),
        ("meta", "rank 2: local is on the device 'meta'"),
        ("device", "rank 2: the group sends only tensors on ['cpu']"),
        ("sparse", "must be dense"),
        ("array", "TypeError: reshard on rank 2: local must be a torch tensor"),
        ("expanded", "may share memory"),
        ("op", "reduce is 'avg'"),
        ("reduce", "reduce is sum on rank 2 but None on ranks 0-1, 3"),
        ("over", "rank 2: over is 'tp', but there is nothing to reduce"),
        ("none", "rank 2: local is no tensor, so the dtype is unknown"),
        ("text", "rank 2: dtype is |S4, which torch lacks"),
        ("subclass", "rank 2: local is a Quantized, whose memory may not hold its values"),
        ("lazy", "rank 2: out is a lazily conjugated or negated view"),
        ("mean", "rank 2: a mean of torch.int32 would be rounded"),
        ("max", "rank 2: torch has no max of torch.complex64"),
        ("outside", "rank 2: local must be None on a rank that is outside the mesh"),
        ("names", "the list of names is ('v',) on rank 2 but ('w',)"),
        ("missing", "on rank 2: shards lacks 'w'"),
        ("call", "the call is describe on rank 2 but reshard"),
        ("collision", "the names 'layers.0' collide"),
    ],
)
def test_one_ranks_fault_is_every_ranks_error_and_the_group_goes_on(run, fault, message):
    (error,) = set(run(on_rank_fault, fault))
    assert message in error


def on_rank_misused():
    line = DeviceMesh("cpu", [0, 1, 2, 3])
    x, terms = (DTensor.from_local(torch.ones(1, 4), line, [placement]) for placement in (Shard(0), Partial()))
    for call, arguments, error, message in [
        (redistribute, (x.to_local(), line, [Replicate()]), TypeError, "x must be a DTensor, not Tensor"),
        (redistribute, (x, line, Replicate()), TypeError, "a list of placements, not DeviceMesh and Replicate"),
        (describe, ([x],), TypeError, "must map names to tensors, not list"),
        (describe, ({"step": 7},), TypeError, "but has 'step': int"),
        (reshard, (x, (8, 4), ROWS, COPIES), lm.LayoutError, r"of shape \(4, 4\), but the shape is \(8, 4\)"),
        (reshard, (terms, (1, 4), COPIES, COPIES), lm.LayoutError, "a Partial holds no copies"),
        (partial(describe, group=line), ({},), TypeError, "group must be a ProcessGroup"),
    ]:
        with pytest.raises(error, match=message):
            call(*arguments)


def test_dtensors_that_are_misused(run):
    run(on_rank_misused)


def test_a_group_that_serves_an_accelerator_uses_the_current_one(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 3)
    group = SimpleNamespace(device_types=["cpu", "cuda"], _torch=torch)
    found = [str(TorchGroup.device(group, device)) for device in (None, "cuda", "cuda:1", "cpu:0")]
    assert found == ["cuda:3", "cuda:3", "cuda:1", "cpu"]


def test_data_stays_on_its_device():
    """A tensor on the meta device has no values, so any way through the host would fail."""
    posted, whole = [], lm.Layout(lm.Mesh({}, ranks=[1]))
    group = SimpleNamespace(
        rank=1, ranks=range(WORLD), size=WORLD, start=lambda messages: posted.extend(messages) or []
    )
    plan = plan_model({"a": (512, 512), "b": (4, 4)}, "bfloat16", ROWS, {"a": whole, "b": COLUMNS})
    sources, targets = (
        {shard.tensor: torch.empty(shard.shape, dtype=torch.bfloat16, device="meta") for shard in plan._shards(1, side)}
        for side in (False, True)
    )
    executor = Executor(plan, group, 1 << 20, [plan._table.kinds[0].dtype] * 2)
    executor.run(sources, targets, torch.empty(executor.staging, dtype=torch.uint8, device="meta"))
    assert [buffer.device.type for buffer, _, _ in posted] == ["meta"] * 6


def test_without_a_process_group():
    with pytest.raises(lm.LayoutError, match="call init_process_group"):
        reshard(torch.ones(1), (4,), ROWS, COPIES)
