"""`reshard`, `inspect`, `verify` and `sources`, as a user types them."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import layoutmath as lm
from layoutmath.cli import main
from layoutmath.cli.checkpoints import in_units
from tests.checkpoint.files import SAMPLES, arange, assert_same, flip, item, put, read, tp, write

ARRAYS = {"w": arange(4, 6), "step": arange(dtype="int64")}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    write("model/model.safetensors", ARRAYS)
    for ways in (2, 3):
        put(f"tp{ways}.json", json.dumps({"w": item([ways], [-1, 0])}))

    def run(*words):
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return run


def test_there_and_back(run):
    assert run("reshard", "model", "two", "--to", "tp2.json", "--format", "ckpt", "--quiet") == (0, "", "")
    assert run("reshard", "two", "three", "--to", "tp3.json", "--no-copies", "--mode", "750", "--memory", "1k")[0] == 0
    assert os.stat("three").st_mode & 0o777 == 0o750
    assert run("verify", "model", "three") == (0, "the same: 2 tensors, 104 B\n", "")
    assert run("reshard", "three", "whole", "--skip", "st*", "--threads", "1")[0] == 0
    assert_same(read("whole"), {"w": ARRAYS["w"]})
    assert run("verify", "whole") == (0, "sound: 1 tensor, 96 B\n", "")


def test_a_dry_run_counts_what_the_real_one_does(run):
    words = "reshard", "model", "out", "--to", "tp3.json", "--rank", "1"
    _, predicted, _ = run(*words, "--dry-run")
    assert not os.path.exists("out")
    _, done, _ = run(*words)
    assert predicted.replace("would read", "read").replace("would write", "wrote") == done
    assert f"wrote {os.path.getsize('out/rank_1/model.safetensors')} bytes" in done


def test_source_ranks(run):
    assert run("sources", "--from", "tp2.json", "--to", "tp3.json", "--rank", "1") == (0, "0 1\n", "")
    run("reshard", "model", "two", "--to", "tp2.json")
    assert "source ranks: 1\n" in run("reshard", "two", "out", "--to", "tp3.json", "--rank", "2", "--dry-run")[1]


def test_source_ranks_by_rules(run):
    rules = put("r.toml", 'mesh.tp = 2\nrule = [{ match = "w", dims = [[], "tp"] }]\n[default]')
    run("reshard", "model", "two", "--to", rules)
    os.remove("two/layoutmath.json")
    words = "--from", rules, "--to", "r.toml:tp=3", "--rank"
    assert [run("sources", "two", *words, rank)[1] for rank in range(3)] == ["0\n", "0 1\n", "1\n"]
    assert run("sources", "two", *words, 1, "--skip", "w")[1] == "0\n"
    assert "rank must be from 0 to 2, not 3" in run("sources", "two", *words, 3)[2]
    assert "give the checkpoint" in run("sources", *words, 0)[2]
    assert "give the checkpoint" in run("sources", "--to", "tp=4", "--rank", 0)[2]
    assert "give SRC" in run("sources", "--from", "tp2.json", "--rank", 0, "--skip", "w")[2]
    assert "no folder for each rank" in run("sources", "model", "--to", rules, "--rank", 0)[2]


def test_a_terminal_gets_a_progress_bar(run, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    bar = run("reshard", "model", "out")[2]
    assert "/104 " in bar
    assert bar.endswith(" \r")


def test_inspect(run):
    status, text, _ = run("inspect", SAMPLES / "manifest-v1")
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert (status, lines[1]) == (0, "embed float32 [5, 2] 40 B #1, #2")
    assert "layers.1.w float32 [2, 4] 32 B #4 transposed as blocks.0.w" in lines
    assert lines[-2:] == ["note = 'a sample'", f"{SAMPLES / 'manifest-v1'}: ckpt on 4 ranks, 3 tensors, 104 B"]


def test_inspect_as_json(run):
    run(
        "reshard",
        "model",
        "two",
        "--to",
        put("r.toml", '[mesh]\ntp = 2\n[[rule]]\nmatch = "w"\ndims = ["tp"]\n[default]'),
    )
    found = json.loads(run("inspect", "two", "--json")[1])
    (placement,) = found["tensors"]["w"].pop("placements")
    assert (found["version"], found["ranks"], found["tensors"]["w"]) == (
        1,
        2,
        {"dtype": "float32", "shape": [4, 6], "bytes": 96},
    )
    assert lm.Layout.from_dict(placement["layout"]) == tp(2, "tp")
    found = json.loads(run("inspect", SAMPLES / "distcp", "--json")[1])
    assert (found["format"], found["values"]["optim.lr"], found["opaque"]) == ("distcp", 0.125, ["object"])


def test_a_name_cannot_drive_the_terminal(run):
    text = run("inspect", write("odd.ckpt", {"a\x1b[2J\nb": arange(1), "note": "\x1b]0;title\a"}))[1]
    assert "a\\x1b[2J\\nb" in text
    assert "\x1b" not in text


def test_warnings_are_one_line_each(run):
    status, _, warnings = run("reshard", SAMPLES / "distcp", "out")
    assert status == 0
    assert [line[:21] for line in warnings.splitlines()] == ["layoutmath: warning: "] * 2


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["reshard", "no\nwhere", "out"], 1, "no\\nwhere: there is no such checkpoint"),
        (["reshard", "model", "tp2.json/out"], 1, "tp2.json"),
        (["reshard", "model", "out", "--memory", "-"], 1, "--memory is '-'"),
        (["reshard", "model", "out", "--max-file-size", "0"], 1, "--max-file-size, in bytes, must be"),
        (["reshard", "model", "out", "--mode", "rwx"], 2, "invalid octal value"),
        (["reshard", "model"], 2, "required: DST"),
        (["verify", "model", "changed.safetensors"], 1, "tensor 'step' differs at []"),
        ([], 2, "required: COMMAND"),
    ],
)
def test_errors_are_one_line(run, words, status, message):
    flip(write("changed.safetensors", ARRAYS), -1)
    found, text, error = run(*words)
    assert (found, text, error.count("\n")) == (status, "", 1)
    assert message in error


def test_an_interruption_is_one_line(run, monkeypatch):
    monkeypatch.setattr(os, "preadv", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    assert run("reshard", "model", "out") == (130, "", "layoutmath: error: interrupted\n")
    assert not os.path.exists("out")


def test_a_reader_that_has_left_is_no_error(run, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert run("inspect", "model") == (141, "", "")


def test_ranks_without_mpi_are_told_what_to_install(run, monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setitem(sys.modules, "layoutmath.mpi", None)
    assert "needs MPI (pip install mpi4py)" in run("reshard", "model", "out")[2]
    assert not os.path.exists("out")


def test_sizes_are_shown_in_binary_units():
    assert [in_units(size) for size in (1023, 1536, 3 << 29, 1 << 50)] == ["1023 B", "1.5 KiB", "1.5 GiB", "1024.0 TiB"]


def test_no_framework_and_no_mpi_is_imported(run):
    program = (
        "import sys; from layoutmath.cli import main; main(['reshard', 'model', 'dcp', '--format', 'dcp', '--quiet']);"
        " main(['reshard', 'dcp', 'half', '--dtype', 'bfloat16', '--quiet']);"
        " main(['reshard', 'dcp', 'out', '--quiet']); print(*sys.modules)"
    )
    env = {**os.environ, "PYTHONPATH": str(Path(lm.__file__).parent.parent)}
    done = subprocess.run(
        [sys.executable, "-c", program], env=env, capture_output=True, text=True, timeout=60, check=True
    )
    assert_same(read("out"), {f"model.{name}": array for name, array in ARRAYS.items()})
    slow = {"mpi4py", "torch", "mindspore", "safetensors", "matplotlib", "ml_dtypes", "numpy.ma"}
    assert not slow & set(done.stdout.split())


def environment(**changes):
    return {**os.environ, "PYTHONPATH": str(Path(lm.__file__).parent.parent), **changes}


def test_a_terminal_that_is_not_utf8_gets_escapes(run):
    words = [sys.executable, "-m", "layoutmath", "reshard", "model", "出力"]
    text = subprocess.check_output(words, env=environment(PYTHONIOENCODING="latin-1"), timeout=60)
    assert text.endswith(b"under \\u51fa\\u529b\n")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGHUP, 129)])
def test_a_signal_to_end_removes_the_unfinished_output(run, monkeypatch, request, number, status):
    inherited = signal.signal(number, signal.SIG_DFL)  # `nohup` ignores one
    request.addfinalizer(lambda: signal.signal(number, inherited))
    monkeypatch.setattr(os, "pwritev", lambda *_: signal.raise_signal(number))
    assert run("reshard", "model", "out") == (status, "", "layoutmath: error: terminated\n")
    assert sorted(os.listdir()) == ["model", "tp2.json", "tp3.json"]
    assert signal.getsignal(number) == signal.SIG_DFL


def test_running_out_of_memory_is_one_line(run, monkeypatch):
    monkeypatch.setattr(os, "preadv", lambda *_: bytearray(1 << 60))
    status, _, error = run("reshard", "model", "out")
    assert (status, error.count("\n")) == (1, 1)
    assert "out of memory" in error


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"PMIX_RANK": "0", "SLURM_STEP_NUM_TASKS": "1"}, []),
        ({"PMI_SIZE": "2", "PMI_FD": "999"}, []),
        ({"PMI_SIZE": "2"}, ["--no-mpi"]),
        ({"PMI_SIZE": "2"}, ["--to", "tp2.json", "--rank", "1"]),
    ],
    ids=["a lone task", "the child of a rank", "on request", "one rank each"],
)
def test_a_launchers_variables_do_not_always_call_for_mpi(run, monkeypatch, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(sys.modules, "layoutmath.mpi", None)
    assert run("reshard", "model", "out", "--quiet", *words) == (0, "", "")
