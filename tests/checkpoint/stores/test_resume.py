"""`resume`, in a folder. A conversion of eight tensors has a stage for each."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from layoutmath import checkpoint
from layoutmath.checkpoint.contents import checksums
from layoutmath.checkpoint.sinks import journal
from layoutmath.checkpoint.storage import staging
from tests.checkpoint.files import SAMPLES, arange, flip, put, refused, write
from tests.checkpoint.stores.buckets import contents
from tests.mpi.launch import run_python

ARRAYS = {f"w{number}": arange(8, 8, start=100 * number) for number in range(8)}
EACH = 256  # bytes
RULES = 'mesh.tp = 2\ndefault.dims = [[], "tp"]\n'


@pytest.fixture(autouse=True)
def a_source(in_a_folder_without_syncs, monkeypatch):
    monkeypatch.setattr(journal, "LEAST_STAGE", 1)
    monkeypatch.setattr(checksums, "SHORT", 1)
    checkpoint.reshard(write("first.safetensors", ARRAYS), "source")
    put("rules.toml", RULES)


def killed(stages, source="source", output="out", **options):
    """By SIGKILL, in the stage after these."""

    def progress(done, total):
        if done > total * stages / 8:
            os.kill(os.getpid(), signal.SIGKILL)

    if (child := os.fork()) == 0:
        try:
            checkpoint.reshard(source, output, progress=progress, **options)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL and not os.path.exists(output)
    return next(Path().glob(".layoutmath-partial-*"))


def assert_as_in_one_run(source="source", **options):
    checkpoint.reshard(source, "expected", **options)
    assert contents("out") == contents("expected")
    assert not list(Path().glob(".layoutmath-partial-*"))


@pytest.mark.parametrize("options", [{"max_file_size": 600}, {"dst": "rules.toml"}, {"format": "dcp"}], ids=str)
def test_a_run_goes_on_from_where_two_were_killed(options):
    killed(2, **options)
    killed(4, **options, resume=True)  # at half of the six that are left
    assert checkpoint.reshard("source", "out", **options, resume=True, memory=512).bytes_read == 3 * EACH
    assert_as_in_one_run(**options)


def test_a_stage_of_many_shards_has_several_notes(monkeypatch):
    monkeypatch.setattr(journal, "_ITEMS_PER_NOTE", 1)
    folder = killed(5, dst="rules.toml")
    assert len(list(folder.glob(".layoutmath-journal/*-*.json"))) == 5 * 2
    next(folder.glob(".layoutmath-journal/*-9.json")).unlink()  # as if killed between the last stage's two notes
    assert 3 * EACH < checkpoint.reshard("source", "out", dst="rules.toml", resume=True).bytes_read <= 4 * EACH
    assert_as_in_one_run(dst="rules.toml")


def test_with_nothing_to_resume_it_starts_and_an_error_keeps_its_work():
    def full_disk(done, total):
        if done > 6 * EACH:
            raise OSError("full")

    with pytest.raises(OSError, match="full"):
        checkpoint.reshard("source", "out", resume=True, progress=full_disk)
    assert checkpoint.reshard("source", "out", resume=True).bytes_read == 2 * EACH
    assert_as_in_one_run()


def test_another_host_with_other_paths_resumes(monkeypatch):
    killed(5, dst="rules.toml")
    monkeypatch.setattr(staging, "_HOST", "another")
    shutil.copytree("source", "mounted")
    shutil.copy("rules.toml", "same.toml")
    assert checkpoint.reshard("mounted", Path("out").absolute(), dst="same.toml", resume=True).bytes_read == 3 * EACH
    assert_as_in_one_run(dst="rules.toml")


def test_what_was_lost_or_damaged_is_made_again():
    folder = killed(6, max_file_size=2 * EACH)
    os.remove(folder / "model-00001-of-00004.safetensors")
    flip(folder / "model-00002-of-00004.safetensors", -1)
    flip(folder / "model-00003-of-00004.safetensors", 20)  # in its header
    flip(next(folder.glob(".layoutmath-journal/*-5.json")), 30)
    assert checkpoint.reshard("source", "out", max_file_size=2 * EACH, resume=True).bytes_read == 6 * EACH
    assert_as_in_one_run(max_file_size=2 * EACH)


def test_a_damaged_source_is_refused_though_the_killed_run_read_the_damage():
    flip("source/model.safetensors", -8 * EACH)
    killed(5)
    with refused("the checksum of tensor 'w0'"):
        checkpoint.reshard("source", "out", resume=True)


def test_a_checksum_of_a_whole_file_is_finished_without_reading_it_again():
    killed(5, write("whole.ckpt", ARRAYS, crc=True))
    assert 3 * EACH <= checkpoint.reshard("whole.ckpt", "out", resume=True).bytes_read < 5 * EACH
    assert_as_in_one_run("whole.ckpt")


def test_an_overflow_in_the_killed_run_is_still_named():
    write("large.safetensors", ARRAYS | {"w0": np.full((8, 8), 1e30, np.float32)})
    killed(5, "large.safetensors", dtype="float16")
    with pytest.warns(UserWarning, match="'w0' became infinite"):
        checkpoint.reshard("large.safetensors", "out", dtype="float16", resume=True)


@pytest.mark.parametrize(
    ("change", "what"),
    [
        (lambda: os.utime("source/model.safetensors", (1, 1)), "the source's model.safetensors"),
        (lambda: put("source/config.json", "{}"), "the source's config.json"),
        (lambda: put("base.toml", RULES.replace('[], "tp"', '"tp"')), "--to"),
        (lambda: {"dtype": "bfloat16"}, "--dtype"),
        (lambda: {"skip": ["w1"]}, "--skip"),
        (lambda: {"checksums": False}, "--no-checksums"),
    ],
)
def test_a_change_is_refused_and_nothing_is_lost(change, what):
    put("base.toml", RULES)
    folder = killed(5, dst=put("rules.toml", 'version = 2\nextends = "base.toml"'))
    before, options = contents(folder), change()
    with refused(f"cannot be resumed, since {what} has changed"):
        checkpoint.reshard(
            "source", "out", dst="rules.toml", resume=True, **options if isinstance(options, dict) else {}
        )
    assert contents(folder) == before


def test_only_a_new_start_of_the_same_output_removes_the_work():
    folder = killed(5)
    checkpoint.reshard("source", "other")
    assert folder.exists()
    with pytest.warns(UserWarning, match="without --resume, this one starts again"):
        assert checkpoint.reshard("source", "out").bytes_read == 8 * EACH
    assert_as_in_one_run()


def test_a_live_run_is_not_taken_over():
    def second_run(done, total):
        with refused("another run is still writing"):
            checkpoint.reshard("source", "out", resume=True)

    checkpoint.reshard("source", "out", progress=second_run)
    assert_as_in_one_run()


@pytest.mark.slow
def test_ranks_resume_what_one_process_began():
    killed(5, dst="rules.toml")
    program = "import sys; from layoutmath.cli import main; sys.exit(main(sys.argv[1:]))"
    done = run_python(2, "-c", program, "reshard", "source", "out", "--to", "rules.toml", "--resume")
    assert f"read {3 * EACH} bytes" in done.stdout
    assert_as_in_one_run(dst="rules.toml")


def test_the_first_version_of_a_journal_is_read():
    run, record = (journal._decode(line) for line in (SAMPLES / "journal_v1.txt").read_bytes().splitlines())
    assert run["version"] == journal.VERSION and "--dtype" in run["identity"]
    earlier = journal.Journal(dict, "source/", resume=True).recall([record])
    assert earlier.items.tolist() == [[0, 0, EACH, checksums.Literal.of(ARRAYS["w0"].tobytes()).crc]]
    assert [key.split("\0")[:2] for key in earlier.sums] == [["source/model.safetensors", "tensor 'w0'"]]
