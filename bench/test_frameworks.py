"""Translation, whole-model planning and whole-model moves, beside torch's own."""

import itertools
import math
import os
import socket

import numpy as np
import pytest

import layoutmath as lm
from bench.ranks import race
from layoutmath.models import plan_model
from tests.mpi.launch import Ranks, mpi_name

torch = pytest.importorskip("torch")
pytest.importorskip("mpi4py")


def expert_model():
    """About 37,000 tensors, as in a model of 48 layers with 256 experts each."""
    shapes = {"embed": (129_024, 7168), "head": (129_024, 7168)}
    for layer in range(48):
        shapes |= {f"layers.{layer}.{name}": (7168,) for name in ("norm1", "norm2")}
        shapes |= {f"layers.{layer}.qkv": (24_576, 7168), f"layers.{layer}.o": (7168, 16_384)}
        for expert in range(256):
            shapes |= {f"layers.{layer}.experts.{expert}.{name}": (2048, 7168) for name in ("gate", "up")}
            shapes[f"layers.{layer}.experts.{expert}.down"] = (7168, 2048)
    return shapes


def test_planning_a_model(versus):
    """torch plans every hundredth tensor, since its time is the same for each. Ours ends with the exported array."""
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    def chunk(shape, index, count):
        rows = shape[0] // count
        return ChunkStorageMetadata(torch.Size([index * rows, *[0] * len(shape[1:])]), torch.Size([rows, *shape[1:]]))

    shapes, rank = expert_model(), 100
    saved = {
        shape: TensorStorageMetadata(
            TensorProperties(), torch.Size(shape), [chunk(shape, i, 1024) for i in range(1024)]
        )
        for shape in set(shapes.values())
    }
    sample = [(name, saved[shape], [chunk(shape, rank, 256)]) for name, shape in list(shapes.items())[::100]]
    dtypes = dict.fromkeys(shapes, torch.bfloat16)
    src, dst = (dict.fromkeys(shapes, lm.Layout(lm.Mesh({"dp": size}), ("dp",))) for size in (1024, 256))

    def ours():
        return plan_model(shapes, dtypes, src, dst).receives(rank)

    def peer():
        return [item for arguments in sample for item in create_read_items_for_chunk_list(*arguments)]

    assert len(ours()) / len(shapes) == len(peer()) / len(sample) == 4
    work = f"one rank's plan for {len(shapes):,} tensors, 1,024 ranks to 256, per tensor"
    versus(
        work, ours, peer, calls=(len(shapes), len(sample)), rounds=5, beside="torch's checkpoint planner", faster=100
    )


@pytest.mark.parametrize("layouts", ["cached", "new"])
def test_translating(versus, layouts):
    """Every DTensor has a shape of its own. A model's tensors share a few layouts; "new" translates each afresh."""
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from layoutmath.distributed.dtensors import layout_of
    from layoutmath.interop.torch import to_layout

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=37, world_size=64)
    mesh = init_device_mesh("cpu", (8, 8), mesh_dim_names=("dp", "tp"))
    tensors = [DTensor.from_local(torch.empty(rows, 1), mesh, [Shard(0), Shard(1)]) for rows in range(1, 501)]
    forget = layout_of.cache_clear if layouts == "new" else int

    def ours():
        for x in tensors:
            forget()
            to_layout(x).slices(x.shape, 37)

    def peer():
        for x in tensors:
            _compute_local_shape_and_global_offset(x.shape, (8, 8), [4, 5], x.placements)

    work, calls = f"a DTensor's layout ({layouts}) and a rank's slices", (len(tensors), len(tensors))
    versus(work, ours, peer, calls=calls, beside="torch's _compute_local_shape_and_global_offset", faster=1)
    torch.distributed.destroy_process_group()


def gpt2():
    layer = {"ln_1": (768,), "ln_2": (768,), "attn.c_attn": (768, 2304), "attn.c_proj": (768, 768)}
    layer |= {"mlp.c_fc": (768, 3072), "mlp.c_proj": (3072, 768)}
    modules = {f"h.{i}.{name}": shape for i, (name, shape) in itertools.product(range(12), layer.items())}
    shapes = {"wte.weight": (50_257, 768), "wpe.weight": (1024, 768)}
    for name, shape in (modules | {"ln_f": (768,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    assert sum(map(math.prod, shapes.values())) == 124_439_808
    return shapes


def time_gpt2(store):
    """Matrices go from rows to columns, and vectors stay cut."""
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    from layoutmath.interop.torch import describe, prepare_model, to_layout
    from layoutmath.mpi import Communicator

    comm = Communicator()
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # the loopback
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=comm.rank, world_size=2)
    mesh, state = init_device_mesh("cpu", (2,)), {}
    for name, shape in gpt2().items():
        local = torch.rand(to_layout(mesh, [Shard(0)]).local_shape(shape, comm.rank))
        state[name] = DTensor.from_local(local, mesh, [Shard(0)], shape=shape, stride=(*shape[1:], 1))
    columns = {name: [Shard(x.ndim - 1)] for name, x in state.items()}
    arguments = *describe(state), {name: to_layout(mesh, placements) for name, placements in columns.items()}
    over_mpi, over_gloo = comm.prepare_model(*arguments), prepare_model(*arguments)
    shards = {name: x.to_local() for name, x in state.items()}

    def peer():
        return {name: x.redistribute(mesh, columns[name]).to_local() for name, x in state.items()}

    out = peer()
    for move in (over_mpi, over_gloo):
        assert all(torch.equal(x, out[name]) for name, x in move(shards).items())
    out = {name: torch.empty(x.shape) for name, x in out.items()}
    source, target = (np.ones(sum(x.nbytes for x in out.values()), np.uint8) for _ in range(2))
    candidates = {
        "peer": peer,
        "mpi, out=": lambda: over_mpi(shards, out=out),
        "mpi, new tensors": lambda: over_mpi(shards),
        "gloo, out=": lambda: over_gloo(shards, out=out),
        "gloo, new tensors": lambda: over_gloo(shards),
        "memcpy": lambda: np.copyto(target, source),
    }
    return race(candidates, source.nbytes)


def test_moving_gpt2(report, tmp_path):
    with Ranks(2) as ranks:
        times = ranks.call(time_gpt2, tmp_path / "store")[0]
    work, beside = "all of GPT-2, rows to columns", "DTensor.redistribute on gloo"
    for into in ("out=", "new tensors"):
        report(f"{work}, {into}, on {mpi_name()}", times[f"mpi, {into}"], times["peer"], beside=beside, faster=15)
        report(f"{work}, {into}, on gloo", times[f"gloo, {into}"], times["peer"], beside=beside, faster=2)
    report(
        f"{work}, out=, on {mpi_name()}",
        times["mpi, out="],
        times["memcpy"],
        beside="memcpy of the output",
        at_most=1.3,
    )
