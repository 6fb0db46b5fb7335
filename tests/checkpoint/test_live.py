"""Saving and loading the nested state of a running job: plain values, state of each rank, and the background."""

import json
import os
import random
import threading
from collections import Counter, OrderedDict, namedtuple
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layoutmath as lm
from layoutmath import checkpoint
from layoutmath.checkpoint import PerRank
from layoutmath.checkpoint.contents import values
from layoutmath.checkpoint.live import offers
from layoutmath.checkpoint.storage.local import LocalStore
from tests.checkpoint.files import BFLOAT16, arange, refused, tp, write
from tests.mpi.launch import Ranks, run_python

SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**200), 2**200),
    st.floats(),
    st.complex_numbers(allow_nan=False),
    st.text(st.characters(exclude_categories=()), max_size=4),
    st.sampled_from(["$tuple", "$"]),
    st.binary(max_size=4),
    st.sampled_from([np.float32(0.1), np.float64("inf"), np.int8(-3), np.bool_(True), ml_dtypes.bfloat16(1.5)]),
)
KEYS = SCALARS.filter(lambda key: key == key) | st.tuples(st.integers(), st.text(max_size=2))
PLAIN = st.recursive(
    SCALARS | st.frozensets(st.integers(0, 7)) | st.sets(st.integers(0, 7)),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(KEYS, inner, max_size=3),
        st.dictionaries(KEYS, inner, max_size=3).map(OrderedDict),
    ),
    max_leaves=8,
)


def spelled(tree):
    """Equal only for trees with the same types, order and bits."""
    if isinstance(tree, dict):
        return type(tree).__name__, [(spelled(key), spelled(value)) for key, value in tree.items()]
    if isinstance(tree, list | tuple):
        return type(tree).__name__, list(map(spelled, tree))
    if isinstance(tree, set | frozenset):
        return type(tree).__name__, sorted(tree)
    if isinstance(tree, np.ndarray):
        return tree.dtype.name, tree.shape, tree.tobytes()
    return type(tree).__name__, repr(tree)


@given(PLAIN)
def test_a_plain_value_comes_back_from_strict_json_as_it_went_in(value):
    assert values.is_plain(value)
    text = json.dumps(values.encode(value), allow_nan=False)
    assert spelled(values.decode(json.loads(text))) == spelled(value)


@pytest.mark.parametrize("data", [{"$tuple": 1}, {"$what": 1}, {"$scalar": ["float32", [], ""]}, {"$set": [[]]}])
def test_a_damaged_value_is_refused(data):
    with refused("damaged"):
        values.decode(data)


def trainer_state(start=0):
    return {
        "model": OrderedDict([("a.weight", arange(4, 2, start=start)), ("b.bias", arange(3, start=start + 1))]),
        "optimizer": {
            "state": {0: {"exp_avg": arange(4, 2, start=start + 2), "step": start + 3}},
            "param_groups": [{"lr": 0.5 + start, "betas": (0.9, float("inf")), "params": [0]}],
        },
        "scheduler": {"milestones": Counter({start + 30: 1}), "token": b"\0\xff" * start, "none": {}},
        "pair": (arange(2, start=start), [arange(start=start), "text"]),
        "rng": random.Random(start).getstate(),
        "count": np.int64(start),
    }


@pytest.mark.parametrize("format", ["safetensors", "ckpt", "dcp"])
def test_a_nested_state_comes_back_as_it_went_in(format):
    checkpoint.save("a", trainer_state(1), format=format)
    assert spelled(checkpoint.load("a")) == spelled(trainer_state(1))
    assert "optimizer.state.0.exp_avg" in checkpoint.inspect("a").tensors

    state = trainer_state(7)
    weight, scheduler, groups = state["model"]["a.weight"], state["scheduler"], state["optimizer"]["param_groups"]
    assert checkpoint.load("a", out=state) is state
    assert spelled(state) == spelled(trainer_state(1))
    assert state["model"]["a.weight"] is weight and state["scheduler"] is scheduler and groups[0]["lr"] == 1.5


def test_the_nesting_survives_a_conversion_and_tells_the_weights():
    checkpoint.save("a", trainer_state())
    with pytest.warns(UserWarning, match="only layoutmath.json keeps them"):
        checkpoint.reshard("a", "b", dst={"model.a.weight": tp(2, "tp")})
    assert spelled(checkpoint.load("b")) == spelled(trainer_state())
    checkpoint.reshard("b", "c", only="weights")
    assert list(checkpoint.load("c")) == ["a.weight", "b.bias"]
    assert checkpoint.load("b", {"model": {"a.weight": tp(4, "tp")}}, rank=3)["model.a.weight"].tolist() == [[6, 7]]


def test_named_tuples_keep_their_types():
    Adam, Empty = namedtuple("Adam", "count mu"), namedtuple("Empty", "")
    checkpoint.save("a", {"opt": (Adam(3, arange(2)), Empty())})
    assert list(checkpoint.inspect("a").tensors) == ["opt.0.mu"]
    loaded = checkpoint.load("a", out={"opt": (Adam(0, arange(2, start=5)), Empty())})
    assert spelled(loaded) == spelled({"opt": (Adam(3, arange(2)), Empty())})


def test_nothing_is_left_out_of_a_state_without_a_word():
    checkpoint.save("a", trainer_state(1))
    state = trainer_state(7)
    for extra in (arange(2), 5):
        with refused("has no 'new'", "skip="):
            checkpoint.load("a", out=state | {"new": extra})
    assert spelled(state) == spelled(trainer_state(7))
    with pytest.warns(UserWarning, match="no place for .*'optimizer.state.0.exp_avg'"):
        checkpoint.load("a", out={"model": trainer_state()["model"]})

    state["new"] = arange(2)
    checkpoint.load("a", out=state, skip=["new", "pair", "scheduler.*", "optimizer.param_groups.0.lr", "*.bias"])
    expected, old = trainer_state(1), trainer_state(7)
    expected |= {"new": arange(2), "pair": old["pair"], "scheduler": old["scheduler"]}
    expected["optimizer"]["param_groups"][0]["lr"], expected["model"]["b.bias"] = 7.5, old["model"]["b.bias"]
    assert spelled(state) == spelled(expected)


def test_an_optimizer_that_has_not_stepped_gets_its_state():
    checkpoint.save("a", trainer_state(1))
    state = trainer_state(7)
    state["optimizer"]["state"] = {}
    with refused("'optimizer.state.0.exp_avg'", "no tensors to tell their layouts"):
        checkpoint.load("a", {"model.a.weight": tp(2, "tp")}, rank=0, out=state)
    assert spelled(checkpoint.load("a", out=state)) == spelled(trainer_state(1))


def test_one_dict_in_two_places_gets_the_values_of_each():
    checkpoint.save("a", {"train": {"seen": [1]}, "test": {"seen": [2]}, "same": {"seen": [1]}, "a": [1], "b": [2]})
    counts, history = {"seen": []}, []
    state = checkpoint.load("a", out={"train": counts, "test": counts, "same": counts, "a": history, "b": history})
    assert state == checkpoint.load("a")
    assert state["train"] is state["same"] is counts and state["a"] is history


@pytest.mark.filterwarnings("error")
def test_what_is_skipped_is_neither_changed_nor_added():
    checkpoint.save("a", {"settings": {"x": 1, "y": 2}, "v": arange(2), "w": arange(2)})
    assert checkpoint.load("a", out={"settings": {"x": 0}}, skip=["settings.y", "v", "w"]) == {"settings": {"x": 1}}
    flat = {"v": arange(2, start=5), "w": arange(2, start=5)}
    checkpoint.load("a", out=flat, skip=["v"])
    assert (flat["v"].tolist(), flat["w"].tolist()) == ([5, 6], [0, 1])


def test_a_numpy_scalar_takes_the_place_of_a_number():
    checkpoint.save("a", {"best": np.float32(2)})
    assert spelled(checkpoint.load("a", out={"best": float("inf")})) == spelled({"best": np.float32(2)})


def test_a_cast_is_made_only_on_request():
    checkpoint.save("a", {"model": {"w": np.array([1.00390625, 1e5], np.float32)}, "ids": np.arange(2)})
    out = {"model": {"w": np.zeros(2, BFLOAT16)}, "ids": np.zeros(2, np.int64)}
    with refused("cast=True"):
        checkpoint.load("a", out=out)
    assert checkpoint.load("a", out=out, cast=True)["model"]["w"].tolist() == [1, 99840]
    with pytest.warns(UserWarning, match="'model.w' became infinite"):
        checkpoint.load("a", out=out | {"model": {"w": np.zeros(2, np.float16)}}, cast=True)
    with refused("int64", "int32"):
        checkpoint.load("a", out=out | {"ids": np.zeros(2, np.int32)}, cast=True)


def test_what_cannot_be_saved_is_named():
    with refused("shards['a.b'] and shards['a']['b']"):
        checkpoint.save("a", {"a.b": 1, "a": {"b": arange(2)}})
    with pytest.raises(TypeError, match=r"shards\['a'\]\[1\] is a function"):
        checkpoint.save("a", {"a": [1, spelled]})
    for format in ("huggingface", "megatron", "vllm"):
        with refused("config.json", "model="):
            checkpoint.save("a", {"w": arange(2)}, format=format, async_op=True)
    assert not os.listdir()


class Counting:
    def __init__(self, count):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_a_repeated_save_reuses_its_plan_and_keeps_no_array(monkeypatch):
    plans, real = [], offers.SavePlan
    monkeypatch.setattr(offers, "SavePlan", lambda *arguments: plans.append(real(*arguments)) or plans[-1])
    for step, length in enumerate((11, 11, 12)):
        checkpoint.save(f"{step}", {"w": arange(length, start=step), "loader": Counting(step)})
        assert spelled(checkpoint.load(f"{step}")) == spelled(
            {"w": arange(length, start=step), "loader": {"count": step}}
        )
    assert len(plans) == 2 and not any(slot.bytes.size for slot in plans[-1]._slots.values())


def test_a_background_save_has_the_values_of_its_start(monkeypatch):
    gate, upload = threading.Event(), LocalStore.upload
    monkeypatch.setattr(LocalStore, "upload", lambda *arguments: gate.wait(60) and upload(*arguments))
    state = {"w": arange(4, 3).T, "v": arange(5), "seen": [1]}
    handle = checkpoint.save("a", state, async_op=True)
    state["w"][:], state["v"][:], state["seen"][0] = 0, 0, 0
    assert not handle.test() and not Path("a").exists()
    gate.set()
    assert spelled(checkpoint.load("a")) == spelled({"w": arange(4, 3).T, "v": arange(5), "seen": [1]})
    assert handle.test() and handle.wait() is None


def test_a_background_save_goes_where_its_path_led_at_the_start(monkeypatch, tmp_path):
    gate, real = threading.Event(), offers.rules_of
    monkeypatch.setattr(offers, "rules_of", lambda *arguments: gate.wait(60) and real(*arguments))
    Path("elsewhere").mkdir()
    handle = checkpoint.save("a", {"w": arange(2)}, async_op=True)
    os.chdir("elsewhere")
    gate.set()
    handle.wait()
    assert not os.listdir() and checkpoint.load(tmp_path / "a")["w"].tolist() == [0, 1]


@pytest.fixture(scope="module")
def ranks():
    with Ranks(4) as launched:
        yield launched


def on_a_rank(folder, name, size):
    from layoutmath.mpi import Communicator

    os.chdir(folder)
    os.fsync = lambda descriptor: None
    world = Communicator()
    comm = world.split(0 if world.rank < size else None)
    return None if comm is None else globals()[name](comm)


@pytest.fixture
def call(ranks, tmp_path):
    return lambda function, size=4: ranks.call(on_a_rank, tmp_path, function.__name__, size)[:size]


def refusal(function, *arguments, **options):
    with pytest.raises((lm.LayoutError, OSError)) as caught:
        function(*arguments, **options)
    return str(caught.value)


def rows(comm):
    return lm.Layout(lm.Mesh({"dp": comm.size}), ("dp",), uneven="ceil")


def job_state(comm, start):
    shard = arange(7, 2, start=start)[rows(comm).slices((7, 2), comm.rank)].copy()
    own = {"noise": arange(2, start=start + comm.rank), "rng": random.Random(start + comm.rank).getstate()}
    return {"model": {"w": shard}, "own": PerRank(own), "loader": PerRank(Counting(start + comm.rank)), "step": start}


def saves(comm):
    for format in ("safetensors", "dcp"):
        checkpoint.save(format, job_state(comm, 10), {"model": {"w": rows(comm)}}, format=format, comm=comm)
    return refusal(checkpoint.save, "b", {"seed": comm.rank}, comm=comm)


def resumes(comm):
    for format in ("safetensors", "dcp"):
        state, expected = job_state(comm, 0), job_state(comm, 10)
        skip = [] if comm.size == 4 else ["own", "loader"]
        if skip:
            message = refusal(checkpoint.load, format, {"model.w": rows(comm)}, out=state, comm=comm)
            assert "each of 4 ranks, and cannot be given to 3" in message
            expected |= {name: job_state(comm, 0)[name] for name in skip}
        checkpoint.load(format, {"model.w": rows(comm)}, out=state, skip=skip, comm=comm)
        assert spelled([state["model"], state["own"].value]) == spelled([expected["model"], expected["own"].value])
        assert (state["step"], state["loader"].value.count) == (10, expected["loader"].value.count)


def test_state_of_each_rank_comes_back_only_at_its_world_size(call):
    assert all("'seed' is different on rank 1" in message and "PerRank" in message for message in call(saves))
    call(resumes, 4)
    call(resumes, 3)


def loads_replicas(comm):
    from layoutmath.checkpoint.contents.chunks import File

    read, real = [], File.read_ranges
    File.read_ranges = lambda file, ranges, *rest: read.append(int(ranges.sizes.sum())) or real(file, ranges, *rest)
    try:
        halves = lm.Layout(lm.Mesh({"dp": comm.size // 2, "tp": 2}), ("tp",))
        out = {"t0": np.zeros((1024, 8), np.float32).T}
        loaded = checkpoint.load("a", {"cut": halves} | {f"t{n}": None for n in range(7)}, out=out, comm=comm)
    finally:
        File.read_ranges = real
    return sum(read), loaded


@pytest.mark.parametrize("size", [3, 4])
def test_each_byte_is_read_once_and_replicas_get_it_from_a_peer(call, size):
    whole = {f"t{n}": arange(8, 1024, start=n) for n in range(7)} | {"cut": arange(32, 1024)}
    checkpoint.save("a", whole)
    counts, results = zip(*call(loads_replicas, size), strict=True)
    assert sum(counts) == sum(array.nbytes for array in whole.values()) and min(counts) >= 32 << 10
    for rank, loaded in enumerate(results):
        cut = {"cut": whole["cut"][rank % 2 * 16 :][:16]} if rank < size // 2 * 2 else {}
        expected = {name: whole[name] for name in whole if name != "cut"} | cut
        assert spelled(dict(sorted(loaded.items()))) == spelled(dict(sorted(expected.items())))


def interleaved(size):
    """Layouts whose shards lie between each other in a file, on several meshes."""
    mesh, some = lm.Mesh({"tp": size}), lm.Mesh({"tp": 3}, ranks=[size - 1, 0, 1])
    return {
        "columns": lm.Layout(mesh, (None, "tp")),
        "uneven": lm.Layout(some, (None, lm.Cut("tp", uneven="ceil"))),
        "cyclic": lm.Layout(mesh, (lm.Cut("tp", cyclic=1),)),
        "fused": lm.Layout(some, (None, lm.Cut("tp", parts=(768, 768)))),
        "rows": lm.Layout(mesh, ("tp",)),
    }


def loads_interleaved(comm):
    from layoutmath.checkpoint.contents.chunks import File

    read, real = [], File.read_ranges
    File.read_ranges = lambda file, ranges, *rest: read.append(int(ranges.sizes.sum())) or real(file, ranges, *rest)
    try:
        loaded = [checkpoint.load("a", interleaved(comm.size), comm=comm)]
    finally:
        File.read_ranges = real
    loaded.append(checkpoint.load("a", interleaved(comm.size), comm=comm, memory=(100 + 50 * comm.rank) << 10))
    out = {"columns": np.zeros((1536 // comm.size, 384), np.float32).T} if comm.rank == 1 else None
    loaded.append(checkpoint.load("a", interleaved(comm.size), comm=comm, out=out))
    return sum(read), loaded, refusal(checkpoint.load, "damaged", interleaved(comm.size), comm=comm)


@pytest.mark.parametrize("size", [3, 4])
def test_ranks_that_take_columns_read_each_byte_once_between_them(call, size):
    layouts = interleaved(size)
    whole = {name: arange(384, 1536 + (name == "uneven"), start=start) for start, name in enumerate(layouts)}
    checkpoint.save("a", whole)
    checkpoint.save("damaged", whole)
    with next(Path("damaged").glob("*/*.safetensors")).open("r+b") as file:
        file.seek(1 << 20)
        file.write(b"\xff")
    counts, results, refusals = zip(*call(loads_interleaved, size), strict=True)
    assert sum(counts) == sum(array.nbytes for array in whole.values()) and min(counts) > 0
    assert all("checksum" in message for message in refusals)
    for rank, loads in enumerate(results):
        expected = {name: own.shard(whole[name], rank) for name, own in sorted(layouts.items()) if rank in own.mesh}
        assert all(spelled(dict(sorted(loaded.items()))) == spelled(expected) for loaded in loads)


def own_shards(comm):
    """One that ranks would read as a team, and one of which they would be replicas."""
    return {"columns": lm.Layout(lm.Mesh({"tp": comm.size}), (None, "tp")), "whole": None}


def loads_from_a_folder_of_its_own(comm):
    os.chdir(str(comm.rank))
    return checkpoint.load("a", own_shards(comm), comm=comm)


def test_ranks_share_nothing_of_two_checkpoints_with_one_name(call):
    wholes = [arange(4, 8, start=100 * rank) for rank in range(4)]
    for rank, whole in enumerate(wholes):
        Path(str(rank)).mkdir()
        checkpoint.save(f"{rank}/a", {"columns": whole, "whole": whole})
    for rank, (loaded, whole) in enumerate(zip(call(loads_from_a_folder_of_its_own), wholes, strict=True)):
        assert spelled(loaded) == spelled({"columns": whole[:, 2 * rank :][:, :2].copy(), "whole": whole})


def stored_in_order(ranks):
    return {"columns": lm.Layout(lm.Mesh({"tp": 2}, ranks=ranks), ("tp",))}


def loads_by_a_src_of_its_own(comm):
    src = stored_in_order([1, 0] if comm.rank else [0, 1])
    return checkpoint.load("a", {"columns": own_shards(comm)["columns"]}, src=src, comm=comm)["columns"]


def test_ranks_that_take_the_files_differently_form_no_team(call):
    halves = arange(2, 8), arange(2, 8, start=100)
    for rank, half in enumerate(halves):
        write(f"a/rank_{rank}/net.safetensors", {"columns": half})
    for rank, loaded in enumerate(call(loads_by_a_src_of_its_own)):
        assert np.array_equal(loaded, np.vstack(halves[::-1] if rank else halves)[:, 2 * rank :][:, :2])


def checks_on_one_rank(comm):
    tables = [{name: layout} for name, layout in own_shards(comm).items()]
    return [refusal(checkpoint.load, "a", dst, checksums=comm.rank == 0, comm=comm) for dst in tables]


def test_a_rank_that_checks_sums_takes_nothing_from_one_that_does_not(call):
    whole = np.full((4, 8), 0x55555555, np.uint32)
    checkpoint.save("a", {"columns": whole, "whole": whole})
    file = next(Path("a").rglob("*.safetensors"))
    file.write_bytes(file.read_bytes().replace(whole.tobytes(), bytes(whole.nbytes)))
    assert all("checksum" in message for messages in call(checks_on_one_rank) for message in messages)


def saves_on_two_meshes(comm):
    layout = lm.Layout(lm.Mesh({"tp": 2}, ranks=[comm.rank // 2 * 2, comm.rank // 2 * 2 + 1]), ("tp",))
    checkpoint.save("same", {"w": arange(2, start=comm.rank % 2 * 2)}, {"w": layout}, comm=comm)
    return refusal(checkpoint.save, "other", {"w": arange(2, start=comm.rank * 2)}, {"w": layout}, comm=comm)


def test_one_name_on_several_meshes_must_be_one_tensor(call):
    assert all("'w' is on several meshes, but is different" in message for message in call(saves_on_two_meshes))
    assert checkpoint.load("same")["w"].tolist() == [0, 1, 2, 3] and not Path("other").exists()


def differs_in_arguments(comm):
    strategy = checkpoint.Strategy({"w": {"dev_matrix": [2], "tensor_map": [[0, -1], [-1, 0]][comm.rank]}})
    message = refusal(checkpoint.save, "refused", {"w": arange(2, 2, start=comm.rank)}, strategy, comm=comm)
    checkpoint.save("a", {"model": {"w": arange(3)}}, comm=comm)
    out = {"model": {"w": np.zeros(3, ["float32", "float16"][comm.rank])}}
    return message, checkpoint.load("a", out=out, cast=comm.rank == 1, comm=comm)["model"]["w"].tolist()


def test_ranks_must_agree_on_src_but_not_on_a_cast(call):
    for message, loaded in call(differs_in_arguments, 2):
        assert "src or the options" in message and loaded == [0, 1, 2]


def saves_in_another_order(comm):
    state = {name: arange(2, start=start) for start, name in enumerate("abcd")}
    checkpoint.save("first", state, comm=comm)
    if comm.rank == 0:  # which then has no plan to use again
        checkpoint.save("alone", {"step": 1})
    checkpoint.save("second", dict(reversed(state.items())), comm=comm)


def test_all_ranks_make_one_plan_whatever_each_saved_before(call):
    call(saves_in_another_order, 2)
    checkpoint.verify("first", "second")


def saves_what_ranks_do_not_have(comm):
    cyclic = lm.Layout(lm.Mesh({"dp": 4}), (lm.Cut("dp", cyclic=1),))
    state = {"model": {"lm_head.weight": arange(8, 2)[comm.rank :: 4]}}
    checkpoint.save("dcp", state, {"model.lm_head.weight": cyclic}, format="dcp", comm=comm)
    checkpoint.save("hf", state, {"model.lm_head.weight": cyclic}, format="huggingface", model="config", comm=comm)


def test_a_format_that_needs_other_pieces_gets_them(call):
    Path("config").mkdir()
    Path("config/config.json").write_text('{"model_type": "own"}')
    call(saves_what_ranks_do_not_have)
    assert sorted(os.listdir()) == ["config", "dcp", "hf"] and Path("dcp/.metadata").exists()
    assert spelled(checkpoint.load("dcp")["model"]) == spelled({"lm_head.weight": arange(8, 2)})
    assert spelled(checkpoint.load("hf")) == spelled({"lm_head.weight": arange(8, 2)})


def fails_in_the_background(comm):
    def start(name):
        return checkpoint.save(name, {"w": arange(2, start=comm.rank * 2)}, {"w": rows(comm)}, comm=comm, async_op=True)

    first = start("a")
    total = comm.all_reduce(1)  # the job's own calls go on meanwhile
    first.wait()
    waited = refusal(start("a").wait)
    start("a")
    unheard = refusal(start, "b")
    start("c").wait()
    return total, waited, unheard


def test_a_failure_in_the_background_reaches_every_rank_once(call):
    for total, waited, unheard in call(fails_in_the_background):
        assert total == 4 and "a exists" in waited and "a exists" in unheard
    assert sorted(os.listdir()) == ["a", "c"] and checkpoint.load("c")["w"].tolist() == list(range(8))


EXITING = """
import sys, time, numpy as np
from mpi4py import MPI
from layoutmath import checkpoint, mpi
from layoutmath.checkpoint.sinks.files import Writer
from layoutmath.distributed import background
background.GRACE, take = 0, Writer.take
Writer.take = lambda *arguments: time.sleep(0.3) or take(*arguments)
comm = mpi.Communicator()
checkpoint.save("a", {"w": np.arange(3)}, comm=comm, async_op=True)
if sys.argv[1] == "finalize":
    comm.free()
    MPI.Finalize()
"""


@pytest.mark.parametrize("ending", ["exit", "finalize"])
def test_a_job_that_exits_first_finishes_its_save(ending):
    run_python(2, "-c", EXITING, ending, timeout=60)
    assert checkpoint.load("a")["w"].tolist() == [0, 1, 2]
