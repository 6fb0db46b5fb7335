"""Checkpoints in a bucket. `tests/peers` runs all of these against SeaweedFS too, the slow ones included."""

import os
import pickle
import random
import subprocess
import sys
import threading
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest

import layoutmath as lm
from layoutmath import checkpoint
from layoutmath.checkpoint.sinks import journal
from layoutmath.checkpoint.storage.objects import buckets as bucket_store
from layoutmath.checkpoint.storage.objects import uploads
from layoutmath.cli import main
from tests.checkpoint.files import arange, assert_same, item, put, read, refused, tp, write
from tests.checkpoint.stores.buckets import contents, use
from tests.checkpoint.stores.proxy import Fault
from tests.checkpoint.test_contract import MAKERS
from tests.mpi.launch import run_python

MIB = 1 << 20
OLD = {"a": arange(4, 6), "b": arange(6)}
NEW = {"a": arange(4, 6, start=100), "b": arange(6, start=200)}
HALVES = {"a": tp(2, None, "tp"), "b": tp(2)}
RULES = 'mesh.tp = 2\n[[rule]]\nmatch = "a"\ndims = [[], "tp"]\n[default]\n'


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(1 << 31, size=shape, dtype=np.int32)


def some_slow(values, quick):
    return [value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values]


def dies_at(bucket, chosen):
    """From the first request that is `chosen`, none gets through. To the store, that is a kill."""
    dead = threading.Event()

    def before(request):
        if not dead.is_set() and chosen(request):
            dead.set()
        return Fault.DENIED if dead.is_set() else None

    bucket.proxy.before = before


def killed(bucket, chosen, *arguments, **options):
    dies_at(bucket, chosen)
    with pytest.raises(PermissionError):
        checkpoint.reshard(*arguments, **options)
    bucket.proxy.reset()


def writing(name):
    return lambda request: request.writes and name in request.target


# Reading


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", some_slow(MAKERS, ("layoutmath", "distcp")))
def test_every_format_is_read(bucket, format):
    expected = MAKERS[format](Path("local"))
    url = bucket.upload("local", "a b+é%20#[1]")
    loaded = checkpoint.load(url)
    assert_same({name: loaded[name] for name in expected}, expected)


def test_every_command_takes_urls(bucket, capsys):
    bucket.put("rules.toml", b'version = 2\nextends = "base.toml"\n')
    bucket.put("base.toml", RULES.encode())
    bucket.put("one.safetensors", write("one.safetensors", OLD).read_bytes())
    for words in (
        ["reshard", bucket / "one.safetensors", bucket / "out/", "--to", bucket / "rules.toml:tp=3"],
        ["verify", bucket / "out", "one.safetensors"],
        ["diff", "one.safetensors", bucket / "out"],
        ["sources", bucket / "out", "--to", bucket / "rules.toml", "--rank", "1"],
        ["inspect", bucket / "out"],
    ):
        assert main(words) == 0, capsys.readouterr()
    assert f"{bucket / 'out'}: safetensors on 3 ranks" in capsys.readouterr().out
    found = checkpoint.inspect(Path(bucket / "out"))
    assert pickle.loads(pickle.dumps(found)).path == bucket / "out"


def test_a_strategy_is_written_and_read(bucket):
    strategy = checkpoint.Strategy({"w": item([2], [0])})
    strategy.write(bucket / "strategies/a.json")
    assert checkpoint.Strategy(bucket / "strategies").ranks == 2
    with refused("exists; pass overwrite=True"):
        strategy.write(bucket / "strategies/a.json")


@pytest.mark.parametrize("format", some_slow(("safetensors", "dcp"), ("safetensors",)))
def test_small_tensors_share_requests(bucket, format):
    arrays = {f"t{number}": arange(64, start=number) for number in range(600)}
    checkpoint.save("local", arrays, format=format)
    assert_same(checkpoint.load(bucket.upload("local", "a")), arrays)
    assert len(bucket.proxy.requests) < 25


def test_only_what_is_asked_for_is_fetched(bucket):
    arrays = {"large": noise(1024, 1024), "other": noise(1024, 256)}
    bucket.put("a/model.safetensors", write("model.safetensors", arrays).read_bytes())
    checkpoint.inspect(bucket / "a")
    assert sum(bucket.proxy.sent) < 32 << 10
    assert_same(checkpoint.load(bucket / "a", {"large": tp(8, "tp")}, rank=7), {"large": arrays["large"][896:]})
    assert sum(bucket.proxy.sent) < 600 << 10


def test_a_file_that_is_replaced_while_it_is_read(bucket):
    first, second = (write("model.safetensors", {"w": noise(50_000, seed=seed)}).read_bytes() for seed in (1, 2))
    bucket.put("a/model.safetensors", first)
    with refused("a/model.safetensors was changed while it was read"):
        checkpoint.reshard(bucket / "a", "b", explain=lambda _: bucket.put("a/model.safetensors", second))


@pytest.mark.slow
def test_a_large_folder_is_listed_one_level_at_a_time(bucket, monkeypatch):
    checkpoint.reshard(write("old.safetensors", OLD), bucket / "run/step_1", dst=HALVES)
    killed(bucket, writing("layoutmath.json"), write("new.safetensors", NEW), bucket / "run/step_2", dst=HALVES)
    monkeypatch.setattr(bucket_store, "_MOST_AT_ONCE", 2)
    with pytest.warns(UserWarning, match="taking step_1"):
        assert_same(checkpoint.load(bucket / "run"), OLD)


@pytest.mark.slow
def test_a_listing_of_several_pages(bucket):
    for number in range(1001):
        bucket.put(f"a/logs/{number}", b"")
    bucket.put("a/model.safetensors", write("model.safetensors", OLD).read_bytes())
    assert_same(checkpoint.load(bucket / "a"), OLD)


# Writing


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", some_slow(("safetensors", "ckpt", "dcp", "deepspeed", "huggingface"), ("dcp",)))
def test_a_bucket_gets_the_bytes_that_a_folder_gets(bucket, format):
    MAKERS["deepspeed"](Path("source"))
    put("source/config.json", '{"model_type": "unknown"}')
    put("source/vocab.txt", "")
    for output in ("local", bucket / "out"):
        checkpoint.reshard("source", output, format=format, memory="8M")
    assert bucket.contents("out") == contents("local")


def test_large_files_go_up_in_parts_a_few_at_a_time(bucket):
    """Two files of 6 MiB do not fit in half of this memory, so there is a pass for each."""
    arrays = {"w": noise(1024, 3072), "replicated": noise(7)}
    options = {"dst": {"w": tp(2, None, "tp"), "replicated": tp(2)}, "memory": "16M"}
    checkpoint.reshard(write("source.safetensors", arrays), "local", **options)
    checkpoint.reshard("source.safetensors", bucket / "out", **options)
    parts = [request for request in bucket.proxy.requests if "partNumber" in request.target]
    assert ["rank_1" in part.target for part in parts] == [False, False, True, True]
    assert max(part.size for part in parts) == 5 * MIB
    assert bucket.contents("out") == contents("local")
    with refused("need a --memory of 13M"):
        checkpoint.reshard("source.safetensors", bucket / "other", **options | {"memory": "8M"})
    assert bucket.names("other") == []


@pytest.mark.slow
def test_an_upload_stays_within_its_memory(bucket, monkeypatch):
    write("source.safetensors", {f"w{number}": noise(1024, 4096) for number in range(6)})
    use(bucket.proxy.upstream, monkeypatch)  # the proxy's buffers would count
    tracemalloc.start()
    checkpoint.reshard("source.safetensors", bucket / "out", max_file_size="40M", memory="32M")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 * MIB
    checkpoint.verify("source.safetensors", bucket / "out")


_JOB = """
import sys, numpy as np, layoutmath as lm
from layoutmath import checkpoint, mpi
from layoutmath.cli import main
comm, folder = mpi.Communicator(), sys.argv[1]
rows = lm.Layout(lm.Mesh({"tp": 2}), ("tp",))
for format in ("dcp", "safetensors"):
    shards = {"a": np.arange(24.0).reshape(4, 6)[2 * comm.rank :][:2], "b": np.arange(6.0)}
    checkpoint.save(f"{folder}saved", shards, {"a": rows}, format=format, overwrite=True, comm=comm)
    assert (checkpoint.load(f"{folder}saved", {"a": rows}, comm=comm)["a"] == shards["a"]).all()
whole = {"a": np.arange(24.0).reshape(4, 6), "b": np.arange(6.0)}
columns = lm.Layout(rows.mesh, (None, "tp"))
assert (checkpoint.load(f"{folder}saved", {"a": columns}, comm=comm)["a"] == columns.shard(whole["a"], comm.rank)).all()
checkpoint.save(f"{folder}converted", shards, {"a": rows}, format="huggingface", model=".", comm=comm)
assert (checkpoint.load(f"{folder}converted")["a"] == whole["a"]).all()
sys.exit(main(["reshard", f"{folder}saved", f"{folder}thirds", "--to", "rules.toml:tp=3"]))
"""


@pytest.mark.slow
def test_ranks_write_one_checkpoint(bucket):
    put("rules.toml", RULES)
    put("config.json", '{"model_type": "unknown"}')
    run_python(2, "-c", _JOB, bucket / "")
    assert_same(read(Path(bucket.download("thirds", "thirds"), "rank_2")), {
        "a": arange(4, 6, dtype="f8")[:, 4:], "b": arange(6, dtype="f8")
    })  # fmt: skip
    assert sum(map(writing("thirds/rank_"), bucket.proxy.requests)) == 3
    assert bucket.names(".converted.layoutmath-scratch") == []
    assert bucket.names("saved") == ["layoutmath.json", "rank_0/model.safetensors", "rank_1/model.safetensors"]


def test_what_is_there_is_not_lost(bucket):
    checkpoint.reshard(write("old.safetensors", OLD), bucket / "out")
    with refused("exists; replace it with --overwrite"):
        checkpoint.reshard("old.safetensors", bucket / "out")
    with refused("overlaps the source"):
        checkpoint.reshard(bucket / "out", bucket / "out/inner")
    bucket.put("out/notes.txt", b"mine")
    with refused("move 'notes.txt' away"):
        checkpoint.reshard("old.safetensors", bucket / "out", overwrite=True)


# Never half a checkpoint


def state_of(url):
    try:
        loaded = checkpoint.load(url)
    except lm.LayoutError as error:
        return "absent" if "is not finished" in str(error) or "no such checkpoint" in str(error) else str(error)
    whole = {"old": OLD, "new": NEW}.items()
    return next((name for name, own in whole if all((loaded[key] == own[key]).all() for key in own)), "a mix")


@pytest.mark.parametrize("before", some_slow(("absent", "old"), ("absent",)))
def test_after_any_request_there_is_the_old_checkpoint_or_the_new_one(bucket, before):
    """Programs that do not know claims see whole checkpoints too, whenever they see a manifest."""
    if before == "old":
        checkpoint.reshard(write("old.safetensors", OLD), bucket / "out", dst={"a": tp(3, None, "tp"), "b": tp(3)})
    checkpoint.reshard(write("new.safetensors", NEW), "new", dst=HALVES)
    wholes, states, plain, turn = [bucket.contents("out"), contents("new")], [], [], threading.Lock()

    def look(request):
        if request.writes:
            try:
                states.append(state_of(bucket / "out"))
                plain.append({name: data for name, data in bucket.contents("out").items() if name[0] != "."})
            finally:
                turn.release()

    def wait(request):
        if request.writes:
            turn.acquire()

    bucket.proxy.before = wait
    bucket.proxy.after = look
    checkpoint.reshard("new.safetensors", bucket / "out", dst=HALVES, overwrite=True)
    flipped = states.index("new")
    assert states == [before] * flipped + ["new"] * (len(states) - flipped) and flipped > 2
    for files in plain:
        assert files in wholes if "layoutmath.json" in files else any(files.items() <= own.items() for own in wholes)
    assert bucket.contents("out") == wholes[1]


@pytest.mark.parametrize("at", some_slow(("files/rank_1", "out/rank_1"), ()))
def test_the_next_run_tidies_up_after_a_killed_one(bucket, at, monkeypatch):
    checkpoint.reshard(write("old.safetensors", OLD), bucket / "out")
    killed(bucket, writing(at), write("new.safetensors", NEW), bucket / "out", dst=HALVES, overwrite=True)
    assert state_of(bucket / "out") == ("old" if "files" in at else "new")
    monkeypatch.setattr(uploads, "MOST_COPIED", 100)  # larger files pass through this process
    checkpoint.reshard("old.safetensors", bucket / "out", overwrite=True)
    assert (state_of(bucket / "out"), bucket.names("out")) == ("old", ["layoutmath.json", "model.safetensors"])


@pytest.mark.slow
def test_a_file_that_came_after_a_killed_replacement_is_not_lost(bucket):
    checkpoint.reshard(write("old.safetensors", OLD), bucket / "out")
    killed(bucket, writing("out/rank_1"), write("new.safetensors", NEW), bucket / "out", dst=HALVES, overwrite=True)
    time.sleep(1.1)  # a listing's times are in seconds
    bucket.put("out/notes.txt", b"mine")
    with refused("move 'notes.txt' away"):
        checkpoint.reshard("old.safetensors", bucket / "out", overwrite=True)
    assert state_of(bucket / "out") == "new"


@pytest.mark.slow
def test_a_program_that_ends_first_finishes_its_save(bucket):
    save = "checkpoint.save(sys.argv[1], {'w': np.arange(2e6)}, async_op=True)"
    program = f"import sys, numpy as np; from layoutmath import checkpoint; {save}"
    subprocess.run([sys.executable, "-c", program, bucket / "out"], check=True, timeout=100)
    assert_same(checkpoint.load(bucket / "out"), {"w": np.arange(2e6)})


@pytest.mark.slow
def test_only_a_killed_runs_own_files_are_removed(bucket):
    killed(bucket, writing("layoutmath.json"), write("new.safetensors", NEW), bucket / "out", dst=HALVES)
    with refused("rank_0: there is no such checkpoint"):
        checkpoint.load(bucket / "out/rank_0")
    bucket.put("out/notes.txt", b"mine")
    with refused("is no checkpoint folder"):
        checkpoint.reshard("new.safetensors", bucket / "out")
    assert bucket.names("out") == ["notes.txt"]


def test_of_two_runs_the_later_wins(bucket):
    def second_run(request):
        if "rank_0" in request.target:
            bucket.proxy.reset()
            checkpoint.reshard(write("new.safetensors", NEW), bucket / "out")

    bucket.proxy.after = second_run
    with refused("another run has taken over"):
        checkpoint.reshard(write("old.safetensors", OLD), bucket / "out", dst={"a": tp(1), "b": tp(1)})
    assert (state_of(bucket / "out"), bucket.names("out")) == ("new", ["layoutmath.json", "model.safetensors"])


def test_a_file_that_another_writer_replaces_is_never_published(bucket):
    bucket.proxy.after = lambda request: (
        writing("layoutmath.json")(request) and bucket.put("out/model.safetensors", b"?")
    )
    with refused("model.safetensors was changed during this run"):
        checkpoint.reshard(write("old.safetensors", OLD), bucket / "out")
    assert bucket.names("out") == ["model.safetensors"]


# Faults


@pytest.mark.parametrize("seed", some_slow(range(6), ()))
def test_under_faults_a_run_gets_the_right_bits_or_fails_with_one_line(bucket, seed, monkeypatch, capsys):
    arrays = {"a": noise(1024, 3072 if seed % 2 else 128), "b": noise(9)}
    bucket.put("a/model.safetensors", write("a.safetensors", arrays).read_bytes())
    put("rules.toml", RULES)
    chance, faults = random.Random(seed), [fault for fault in Fault if seed or fault is not Fault.STALL]
    faults.remove(Fault.DENIED)
    monkeypatch.setenv("AWS_TIMEOUT", "1s")
    bucket.proxy.before = lambda _: chance.choice(faults) if chance.random() < 0.15 else None
    status = main(["reshard", bucket / "a", bucket / "b", "--to", "rules.toml", "--quiet"])
    bucket.proxy.reset()
    assert len(capsys.readouterr().err.splitlines()) == status
    if status == 0 or ((names := bucket.names("b")) and ".layoutmath-run/claim.json" not in names):
        checkpoint.verify("a.safetensors", bucket / "b")


@pytest.mark.parametrize(
    "fault", some_slow([fault for fault in Fault if fault is not Fault.DENIED], (Fault.CUT_AFTER,))
)
def test_a_fault_in_the_first_try_of_every_request_is_overcome(bucket, fault, monkeypatch):
    arrays, seen = {"a": noise(100, 1000)}, set()
    bucket.put("a/model.safetensors", write("a.safetensors", arrays).read_bytes())
    if fault is Fault.STALL:
        monkeypatch.setenv("AWS_TIMEOUT", "1s")

    def first_try(request):
        is_new = request not in seen and (fault is not Fault.STALL or "model" in request.target)
        seen.add(request)
        return fault if is_new else None

    bucket.proxy.before = first_try
    checkpoint.reshard(bucket / "a", bucket / "b")
    assert_same(read(bucket.download("b", "b")), arrays)


@pytest.mark.parametrize(
    ("fault", "words"),
    [(Fault.DENIED, "403 Forbidden (AccessDenied); check"), (Fault.BUSY, "503"), (Fault.CUT_BEFORE, "was cut")],
)
def test_a_lasting_fault_is_one_line_without_credentials(bucket, fault, words, monkeypatch, capsys):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "dummy-token")
    bucket.proxy.before = lambda _: fault
    assert main(["inspect", bucket / "a"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert words in line and f"s3://bucket/{bucket.prefix}" in line and "dummy" not in line


@pytest.mark.parametrize("url", ["s3://key:dummy@bucket/a.toml", "s3://bucket/a.toml?Signature=dummy"])
def test_a_credential_in_a_url_is_refused_and_not_repeated(bucket, url, capsys):
    source = str(write("old.safetensors", OLD))
    for words in ([url, "b"], [source, url], [source, "b", "--to", url], [source, "b", "--model", url]):
        assert main(["reshard", *words]) == 1
        message = capsys.readouterr().err
        assert "credentials go in the environment" in message and "dummy" not in message
    assert not bucket.proxy.requests


# Resuming


@pytest.mark.parametrize("replacing", some_slow((False, True), (False,)))
def test_a_killed_conversion_keeps_its_finished_files(bucket, replacing, monkeypatch):
    monkeypatch.setattr(journal, "LEAST_STAGE", 1)
    arrays = {f"w{number}": noise(100, seed=number) for number in range(4)}
    options = {"max_file_size": 400, "overwrite": replacing, "format": "dcp"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        checkpoint.reshard(write("source.safetensors", arrays), "local", **options)
    if replacing:
        checkpoint.reshard(write("old.safetensors", OLD), bucket / "out")
    killed(bucket, writing("/.metadata"), "source.safetensors", bucket / "out", **options)
    [replaced] = (name for name in bucket.names("out") if name.endswith("__0_2.distcp"))
    bucket.put(f"out/{replaced}", os.urandom(len(contents("local")["__0_2.distcp"])))
    with refused("cannot be resumed, since --max-file-size has changed"):
        checkpoint.reshard("source.safetensors", bucket / "out", **options | {"max_file_size": 800}, resume=True)
    assert checkpoint.reshard("source.safetensors", bucket / "out", **options, resume=True).bytes_read == 400
    assert bucket.contents("out") == contents("local")


def test_the_first_version_of_a_claim_is_read(bucket):
    hidden = "out/.layoutmath-run"
    bucket.put("out/model.safetensors", write("old.safetensors", OLD).read_bytes())
    bucket.put(f"{hidden}/r/files/model.safetensors", write("new.safetensors", NEW).read_bytes())
    claim = b'{"version": 1, "state": "replaced", "run": "r", "owner": "o", "last": []}'
    bucket.put(f"{hidden}/claim.json", claim)
    assert state_of(bucket / "out") == "new"
    bucket.put(f"{hidden}/claim.json", claim.replace(b"1", b"2"))
    assert "another version of layoutmath" in state_of(bucket / "out")
