"""`load` and `save`, alone and on real ranks, and a conversion that ranks share."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import layoutmath as lm
from layoutmath import checkpoint
from layoutmath.cli import main
from tests.checkpoint.containers.archives import torch_save
from tests.checkpoint.files import (
    BFLOAT16,
    arange,
    assert_same,
    flip,
    item,
    lists,
    put,
    read,
    read_ranks,
    refused,
    tp,
    write,
    write_split,
)
from tests.mpi.launch import Ranks, run_python

STATE = {"w": arange(6), "m": arange(6, start=10), "v": arange(6, start=20), "step": arange(start=7)}
HALVES = {**dict.fromkeys("wmv", tp(2, "tp")), "step": tp(2)}
THIRDS = {**dict.fromkeys("wmv", tp(3, "tp")), "step": None}


def test_a_rank_restores_its_state_in_place():
    out = {name: np.full(2, np.nan, np.float32) for name in "wmv"}
    loaded = checkpoint.load(write_split("a", STATE, HALVES), THIRDS, src=HALVES, rank=1, out=out)
    assert lists(loaded) == {"w": [2, 3], "m": [12, 13], "v": [22, 23], "step": 7}
    assert all(loaded[name] is out[name] for name in out)


def test_a_restore_that_cannot_be_right_touches_nothing():
    write_split("a", STATE, HALVES)
    out = {"w": np.full(2, np.nan, np.float32)}
    for asked, given, words in [
        ({**THIRDS, "exp_avg": None}, out, ["no tensor or plain value 'exp_avg'"]),
        (THIRDS, {**out, "m": arange(3)}, ["'m'", "shard is float32 (2,)", "out has float32 (3,)"]),
        (THIRDS, {**out, "other": arange(2)}, ["out has 'other'"]),
    ]:
        with refused(*words):
            checkpoint.load("a", asked, src=HALVES, rank=0, out=given)
    with refused("for 3 ranks", "rank= or comm="):
        checkpoint.load("a", THIRDS, src=HALVES)
    shutil.rmtree("a/rank_1")
    with refused("[3, 6) of tensor 'w'", "'m', 'v'"):
        checkpoint.load("a", THIRDS, src=HALVES, rank=0, out=out)
    assert np.isnan(out["w"]).all()


@pytest.mark.parametrize("memory", [256, "1M"])
def test_strided_and_byte_swapped_arrays(memory):
    whole = arange(30, 20)
    arrays = {"w": np.asfortranarray(whole), "half": arange(20, 10, dtype=BFLOAT16).T}
    checkpoint.save("a", {**arrays, "v": whole.astype(">f4")[::-1], "n": np.int8(3)}, {}, memory=memory)
    assert_same(read("a/rank_0"), {**arrays, "v": whole[::-1], "n": np.array(3, np.int8)})
    out = np.ones((20, 16), np.float32)
    checkpoint.load("a", {"w": tp(4, "tp", uneven="pad")}, rank=3, out={"w": out.T[::2]}, memory=memory)
    assert out.T[::2].tolist() == [*whole[24:].tolist(), [0] * 20, [0] * 20]
    assert (out.T[1::2] == 1).all()


def test_loading_by_rules_gives_the_ranks_own_names():
    rules = put("r.toml", '[mesh]\npp = 2\n[pipeline]\nlayers = 2\nlocal = true\n[[rule]]\nmatch = "h.{layer}"')
    source = write("a.ckpt", {"h.0": arange(1), "h.1": arange(2), "note": "text"})
    loaded = checkpoint.load(source, rules, rank=1)
    assert (loaded.pop("note"), lists(loaded)) == ("text", {"h.0": [0, 1]})
    assert checkpoint.load(source, {"h.0": lm.Layout(lm.Mesh({"tp": 1}))}, rank=1) == {}


def test_what_cannot_be_saved():
    with pytest.raises(TypeError, match="'w'"):
        checkpoint.save("a", {"w": object()}, {})
    with refused("'w'", "datetime64"):
        checkpoint.save("a", {"w": np.zeros(1, "M8[s]")}, {})
    with refused("takes 2 ranks, but the job has 1"):
        checkpoint.save("a", {"w": arange(1)}, {"w": tp(2, "tp")})
    with refused("'typo'", "no rank gave"):
        checkpoint.save("a", {"w": arange(1)}, {"typo": tp(1, "tp")})
    with refused("'w'", "spends a byte on each float4_e2m1fn", "uint8"):
        checkpoint.save("a", {"w": arange(2, dtype="float4_e2m1fn")})
    with pytest.raises(TypeError, match="shards must be a dict of arrays and values by name"):
        checkpoint.save("a", [arange(1)])
    assert os.listdir() == []


def test_values_may_nest_within_limits():
    groups = [{"lr": 0.5, "betas": [0.9, 0.99], "fused": None}]
    checkpoint.save("a", {"groups": groups})
    assert checkpoint.load("a") == {"groups": groups}
    loop = []
    loop.append(loop)
    for value in (loop, [[0] * (1 << 21)]):
        with pytest.raises(TypeError, match="'groups'"):
            checkpoint.save("b", {"groups": value})


@pytest.fixture(scope="module")
def ranks():
    with Ranks(4) as launched:
        yield launched


def on_a_rank(folder, name, *arguments):
    """The result of a function of this file, or its refusal."""
    from layoutmath.mpi import Communicator

    os.chdir(folder)
    os.fsync = lambda descriptor: None
    try:
        return globals()[name](Communicator(), *arguments)
    except (lm.LayoutError, TypeError, OSError) as error:
        return f"{type(error).__name__}: {error}"


@pytest.fixture
def call(ranks, tmp_path):
    return lambda function, *arguments: ranks.call(on_a_rank, tmp_path, function.__name__, *arguments)


MESH = lm.Mesh({"dp": 2, "tp": 2})
MODEL = {"rows": arange(7, 4), "more": arange(7, 4, dtype=np.float16), "padded": arange(5, 3), "copied": arange(9)}
LAYOUTS = {
    **dict.fromkeys(["rows", "more"], lm.Layout(MESH, ("tp",), uneven="ceil")),
    "padded": lm.Layout(MESH, flat=lm.Cut(("dp", "tp"), uneven="pad")),
}


def save_model(comm, fault=None):
    shards = {
        name: LAYOUTS[name].shard(array, comm.rank) if name in LAYOUTS else array for name, array in MODEL.items()
    }
    shards, layouts = {**shards, "epoch": 3}, dict(LAYOUTS)
    if comm.rank == 2 and fault:
        (layouts if isinstance(fault[1], lm.Layout) else shards)[fault[0]] = fault[1]
    checkpoint.save("saved", shards, layouts, shapes={"padded": (5, 3)}, comm=comm)


def load_columns(comm):
    return checkpoint.load("saved", {"rows": tp(4, None, "tp"), "epoch": None}, comm=comm)


def test_a_job_saves_each_byte_once_and_loads_another_layout(call):
    assert call(save_model) == [None] * 4
    files = read_ranks("saved")
    assert {name: sum(rank[name].size for rank in files if name in rank) for name in MODEL} == {
        "rows": 28,
        "more": 28,
        "padded": 16,
        "copied": 9,
    }
    assert all(("rows" in rank) != ("more" in rank) for rank in files)
    checkpoint.verify("saved", write("model.safetensors", MODEL), skip=["epoch"])
    for rank, loaded in enumerate(call(load_columns)):
        assert (loaded["rows"].tolist(), loaded["epoch"]) == (MODEL["rows"][:, rank : rank + 1].tolist(), 3)

    holder = next(rank for rank in range(4) if "rows" in files[rank])
    path = f"saved/rank_{holder}/model.safetensors"
    flip(path, Path(path).read_bytes().index(files[holder]["rows"].tobytes()))
    (error,) = set(call(load_columns))
    assert "checksum of tensor 'rows'" in error


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (("rows", arange(3, 4)), "rank 2 has shape (3, 4)"),
        (("rows", tp(4, "tp")), "rank 2 gives tensor 'rows'"),
        (("copied", arange(9, start=1)), "'copied' has no layout, but is different on rank 2"),
        (("epoch", 4), "'epoch' is different on rank 2"),
        (("rows", range(2)), "TypeError: save on rank 2:"),
    ],
)
def test_one_ranks_mistake_is_every_ranks_error(call, fault, words):
    (error,) = set(call(save_model, fault))
    assert words in error
    assert os.listdir() == []


def save_stage(comm, by_strategy):
    stage, half = divmod(comm.rank, 2)
    shards = {"embed": arange(2, start=2 * half), f"layer{stage}": arange(1, start=comm.rank)}
    strategy = {f"{stage}-{name}": item([2], [0]) for stage in range(2) for name in ("embed", f"layer{stage}")}
    layouts = dict.fromkeys(shards, lm.Layout(lm.Mesh({"tp": 2}, ranks=[2 * stage, 2 * stage + 1]), ("tp",)))
    checkpoint.save("saved", shards, strategy if by_strategy else layouts, comm=comm, format="ckpt")


@pytest.mark.parametrize("by_strategy", [False, True])
def test_pipeline_stages_save_what_each_knows(call, by_strategy):
    assert call(save_stage, by_strategy) == [None] * 4
    assert lists(checkpoint.load("saved")) == {"embed": [0, 1, 2, 3], "layer0": [0, 1], "layer1": [2, 3]}
    assert ("embed" in read("saved/rank_3")) == by_strategy


RULES = """
mesh.tp = 4
rule = [
    { match = "embed", rename = "e", dims = [{ axis = "tp", uneven = "pad" }] },
    { match = "turned", transpose = true, flat = { axis = "tp", uneven = "pad" } },
    { match = "fixed", shape = [-1, 3] },
]
"""


def save_by_rules(comm, changes):
    shards = {
        "e": tp(4, "tp", uneven="pad").shard(arange(5, 2), comm.rank),
        "turned": tp(4, flat=lm.Cut("tp", uneven="pad")).shard(arange(2, 3).T, comm.rank),
        "fixed": arange(2, 3),
    }
    shapes = {"e": (5, 2), "turned": (3, 2), **changes} if comm.rank == 1 else {"e": (5, 2)}
    checkpoint.save("saved", shards, "r.toml", shapes=shapes, comm=comm)


def test_shapes_go_with_rules_too(call):
    put("r.toml", RULES)
    for changes, words in [
        ({"embed": (5, 2)}, "shapes has 'embed', which no rank gave a shard of"),
        ({"e": (6, 2)}, "rank 1 gives tensor 'e' the shape (6, 2), not (5, 2)"),
        ({"fixed": (2, 4)}, "'fixed': its shape should be (-1, 3), not (2, 4)"),
        ({"fixed": (1, 3)}, "has shape (2, 3), but rank 0 should hold (1, 3)"),
    ]:
        (error,) = set(call(save_by_rules, changes))
        assert words in error
    assert call(save_by_rules, {}) == [None] * 4
    assert_same(checkpoint.load("saved"), {"embed": arange(5, 2), "turned": arange(2, 3), "fixed": arange(2, 3)})


@pytest.mark.parametrize("src", [None, {"w": item([1], [0])}], ids=["no layout", "a strategy"])
def test_a_shape_that_the_shards_contradict(src):
    with refused("'w'", "has shape (2,)", "should hold (3,)"):
        checkpoint.save("a", {"w": arange(2)}, src, shapes={"w": (3,)})


def convert(comm, outputs):
    totals = []
    options = {"dst": {"w": tp(3, None, "tp")}, "memory": 4096 + 64 * comm.rank, "comm": comm}
    report = checkpoint.reshard("a", outputs[comm.rank], progress=lambda done, total: totals.append(total), **options)
    return report, totals[-1]


def take_out(comm, kinds):
    checkpoint.reshard("run.pt", "state", only=kinds[comm.rank], comm=comm)


def test_ranks_that_would_fill_the_same_files_with_other_tensors(call):
    state = {"exp_avg": arange(4), "exp_avg_sq": arange(4, start=4)}
    put("run.pt", torch_save({"model": {"w": arange(4)}, "optimizer": {"state": {"w": state}}}))
    (error,) = set(call(take_out, ["exp_avg", "exp_avg_sq", "exp_avg", "exp_avg"]))
    assert "rank 1 and rank 0 disagree" in error


def test_ranks_share_a_conversion_by_bytes(call):
    arrays = {"w": arange(1024, 24)}
    checkpoint.reshard(write("w.ckpt", arrays), "a", dst={"w": tp(2, "tp")})
    reports, shares = zip(*call(convert, "bbbb"), strict=True)
    assert shares == (arrays["w"].nbytes // 4,) * 4
    assert {report.bytes_read for report in reports} == {arrays["w"].nbytes}
    checkpoint.verify("w.ckpt", "b")
    assert set(call(convert, "ccdc")) == {
        "LayoutError: rank 2 and rank 0 disagree on the source, the output or the options"
    }
    flip("a/rank_1/model.ckpt", -1)
    (error,) = set(call(convert, "cccc"))
    assert "checksum of tensor 'w'" in error
    assert sorted(os.listdir()) == ["a", "b", "w.ckpt"]


def save_apart(comm):
    os.chdir(f"host{comm.rank // 2}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os.path, "realpath", os.fspath)  # as if both were mounted at one path
        checkpoint.save("saved", {"w": arange(1)}, comm=comm)


def test_ranks_that_do_not_share_a_file_system(call):
    for host in ("host0", "host1"):
        os.mkdir(host)
    assert set(call(save_apart)) == {"LayoutError: ranks 2-3: . is not on a file system that all ranks share"}
    assert os.listdir("host0") == []


def run_command(comm, flags):
    return main(["reshard", "a.ckpt", "b", "--quiet", *flags[comm.rank].split()])


@pytest.mark.parametrize(("flag", "status"), [("--dry-run", 1), ("--memory=lots", 1), ("--no-such-flag", 2)])
def test_one_ranks_flag_stops_all_and_hangs_none(call, flag, status):
    write("a.ckpt", STATE)
    assert call(run_command, ["", flag, "", ""]) == [1, status, 1, 1]
    assert os.listdir() == ["a.ckpt"]


def test_ranks_that_each_write_their_own_folder(call):
    write("a.ckpt", {"w": arange(8)})
    put("rows.toml", 'mesh.tp = 4\ndefault.dims = ["tp"]')
    assert call(run_command, [f"--to rows.toml --rank {rank}" for rank in range(4)]) == [0] * 4
    checkpoint.verify("a.ckpt", "b")


def start_the_command(comm):
    if comm.rank == 0:
        subprocess.run([sys.executable, "-m", "layoutmath", "reshard", "a.ckpt", "b"], check=True, timeout=50)


def test_the_command_works_alone_when_a_rank_starts_it(call):
    write("a.ckpt", STATE)
    call(start_the_command)
    assert_same(read("b"), STATE)


def test_the_command_under_mpiexec(tmp_path):
    write("a.ckpt", STATE)
    done = run_python(2, "-m", "layoutmath", "reshard", "a.ckpt", "b", "--memory", "256", cwd=tmp_path)
    assert done.stdout.count("wrote") == 1
    assert_same(read("b"), STATE)
    done = run_python(2, "-m", "layoutmath", "reshard", "a.ckpt", "b", cwd=tmp_path, check=False)
    assert done.returncode != 0
    assert done.stderr.count("exists") == 1
