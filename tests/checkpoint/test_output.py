"""The output appears whole or not at all, and nothing else is ever changed."""

import errno
import itertools
import os
import shutil
import signal
import stat
import sys
import threading
from pathlib import Path

import pytest

from layoutmath import checkpoint
from layoutmath.checkpoint.sinks.files import Writer
from layoutmath.checkpoint.storage import staging
from tests.checkpoint.files import arange, assert_same, everything_in, item, put, read, refused, tp, write

OLD, NEW = {"w": arange(100)}, {"w": arange(100, start=1)}


@pytest.fixture(autouse=True)
def a_source_and_an_old_output(in_a_folder_without_syncs):
    checkpoint.reshard(write("first.ckpt", OLD), "old")
    os.remove("first.ckpt")
    write("source/model.safetensors", NEW)


@pytest.mark.parametrize("swaps", [True, False])
def test_an_output_is_replaced_only_on_request(swaps, monkeypatch):
    if not swaps:
        monkeypatch.setattr(staging, "_exchange", lambda *_: False)
    with refused("old exists", "--overwrite"):
        checkpoint.reshard("source", "old")
    assert_same(read("old"), OLD)
    checkpoint.reshard("source", "old", overwrite=True)
    assert_same(read("old"), NEW)
    assert everything_in() == [
        "old",
        "old/layoutmath.json",
        "old/model.safetensors",
        "source",
        "source/model.safetensors",
    ]


def test_an_empty_folder_or_a_link_to_one_is_filled():
    os.mkdir("empty")
    os.symlink("empty", "link")
    checkpoint.reshard("source", "link")
    assert os.path.islink("link")
    assert_same(read("empty"), NEW)


@pytest.mark.parametrize("name", ["source", "source/inside", ".", "link", "link/../source"])
def test_the_source_is_never_written_to(name):
    os.symlink("source", "link")
    before = everything_in()
    with refused("overlaps the source"):
        checkpoint.reshard("source", name, overwrite=True)
    assert everything_in() == before


def test_an_output_that_the_source_links_to_is_not_replaced():
    os.mkdir("links")
    os.symlink("../old/model.ckpt", "links/model.ckpt")
    with refused("overlaps the source"):
        checkpoint.reshard("links", "old", overwrite=True)


@pytest.mark.parametrize("name", ["notes", "notes/thesis.tex"])
def test_what_is_no_checkpoint_is_never_replaced(name):
    put("notes/thesis.tex", "years of work")
    with refused("is no checkpoint folder"):
        checkpoint.reshard("source", name, overwrite=True)


@pytest.mark.parametrize("name", ["thesis.tex", ".git/HEAD", "rank_0/train.log", "checkpoint-5/a.ckpt", "train.py"])
def test_a_folder_with_more_than_a_checkpoint_is_never_replaced(name):
    write("project/adapter.safetensors", OLD)
    put("project/config.json", "{}")
    put(f"project/{name}", "years of work")
    with refused("more than a checkpoint", name.removesuffix("/HEAD").removesuffix("/a.ckpt")):
        checkpoint.reshard("source", "project", overwrite=True)


@pytest.mark.parametrize("options", [{}, {"dst": {"w": tp(2, "tp")}}, {"dst": {"w": tp(2, "tp")}, "rank": 1}])
def test_our_own_output_is_replaced_with_all_its_files(options):
    write("source/model.safetensors", {**NEW, "v": arange(100)})
    for name in ("config.json", "modeling.py", "tokenizer.json"):
        put(f"source/{name}", "{}")
    checkpoint.reshard("source", "new", max_file_size=400, **options)
    before = everything_in()
    checkpoint.reshard("source", "new", max_file_size=400, overwrite=True, **options)
    assert everything_in() == before


def test_an_output_that_a_chain_of_links_passes_through_is_not_replaced():
    os.mkdir("links")
    os.symlink("../source/model.safetensors", "old/model.safetensors.ckpt")
    os.symlink("../old/model.safetensors.ckpt", "links/model.safetensors")
    with refused("more than a checkpoint", "model.safetensors.ckpt"):
        checkpoint.reshard("links", "old", overwrite=True)


@pytest.mark.filterwarnings("ignore:.*2 steps")
def test_an_older_step_is_part_of_the_source():
    for step in (1, 2):
        write(f"run/step-{step}/model.safetensors", OLD)
    with refused("overlaps the source run"):
        checkpoint.reshard("run", "run/step-1", overwrite=True)


def test_a_strategy_inside_the_output_is_not_replaced():
    checkpoint.Strategy({"w": item([2], [0])}).write("old/tp2.ckpt")
    with refused("overlaps the source old/tp2.ckpt"):
        checkpoint.reshard("source", "old", dst="old/tp2.ckpt", overwrite=True)


def test_outputs_that_a_rename_cannot_make_are_refused_first(monkeypatch):
    with refused("cannot be made", "model.ckpt is no folder"):
        checkpoint.reshard("source", "old/model.ckpt/new", dry_run=True)
    os.mkdir("empty")
    monkeypatch.chdir("empty")
    with refused("the current folder", "inside it"):
        checkpoint.reshard("../source", ".", dry_run=True)
    monkeypatch.chdir("..")
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path).name == "empty")
    with refused("a mount point", "inside it"):
        checkpoint.reshard("source", "empty", dry_run=True)


def test_what_is_put_into_the_old_output_meanwhile_is_kept():
    with refused("more than a checkpoint", "theirs"):
        checkpoint.reshard("source", "old", overwrite=True, progress=lambda *_: put("old/theirs", "kept"))
    assert_same(read("old"), OLD)


def test_an_output_that_appears_meanwhile_is_kept():
    with refused("changed during this run", "new exists") as raised:
        checkpoint.reshard("source", "new", progress=lambda *_: put("new/theirs", "kept"))
    assert isinstance(raised.value, OSError), "which is what programs written for 0.1 catch"
    assert (os.listdir("new"), sorted(os.listdir())) == (["theirs"], ["new", "old", "source"])


@pytest.mark.parametrize(("options", "folder", "file"), [({}, 0o700, 0o600), ({"mode": 0o775}, 0o775, 0o664)])
def test_permissions(options, folder, file):
    checkpoint.reshard("source", "deep/er", dst={"w": tp(2, "tp")}, **options)
    for path in (Path("deep"), *Path("deep").rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (folder if path.is_dir() else file), path


def test_everything_is_synced_before_the_rename_and_the_parent_after(monkeypatch):
    put("source/config.json", "{}")
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, os.path.exists("new")))
    )
    checkpoint.reshard("source", "new", dst={"w": tp(2, "tp")})
    assert set(synced[:-1]) == {(path.stat().st_ino, False) for path in (Path("new"), *Path("new").rglob("*"))}
    assert synced[-1] == (os.stat(".").st_ino, True)


@pytest.mark.parametrize("call", ["pwritev", "fsync"])
def test_a_full_disk_leaves_the_old_output(call, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = everything_in()
    monkeypatch.setattr(os, call, full)
    with pytest.raises(OSError, match=r"No space left.*model.safetensors"):
        checkpoint.reshard("source", "old", overwrite=True)
    assert everything_in() == before
    assert_same(read("old"), OLD)


def test_a_failed_write_that_only_an_early_sync_is_told_of_stops_the_run(monkeypatch):
    def fail_in_the_background(descriptor):
        if threading.current_thread() is not threading.main_thread():
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fsync", fail_in_the_background)
    checkpoint.reshard("source", "small", memory=256)
    monkeypatch.setattr(staging, "_WORTH_A_SYNC", 300)
    with pytest.raises(OSError, match=r"Input/output error.*model.safetensors"):
        checkpoint.reshard("source", "old", overwrite=True, memory=256)
    assert_same(read("old"), OLD)


def test_short_reads_and_writes_are_continued(monkeypatch):
    preadv, pwritev = os.preadv, os.pwritev
    monkeypatch.setattr(os, "preadv", lambda descriptor, buffers, offset: preadv(descriptor, [buffers[0][:7]], offset))
    monkeypatch.setattr(os, "pwritev", lambda descriptor, buffers, at: pwritev(descriptor, [buffers[0][:5]], at))
    checkpoint.reshard("source", "new")
    assert_same(read("new"), NEW)


def killed_at(event, count):
    """Replace the old output in a child, which dies on reaching this audit event for the `count`th time."""
    if child := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        return
    try:
        seen = itertools.count(1)
        sys.addaudithook(lambda name, _: name == event and next(seen) == count and os.kill(os.getpid(), signal.SIGKILL))
        checkpoint.reshard("source", "old", overwrite=True)
    finally:
        os._exit(0)


@pytest.mark.parametrize(
    ("event", "count", "kept"),
    [
        pytest.param("os.chmod", 2, OLD, id="while files are made"),
        pytest.param("ctypes.dlopen", 1, OLD, id="before the swap"),
        pytest.param("shutil.rmtree", 1, NEW, id="after the swap"),
        pytest.param("os.remove", 2, NEW, id="while the old files go"),
        pytest.param("os.rmdir", 1, NEW, id="when they are gone"),
    ],
)
def test_what_a_killed_run_left_is_tidied_up_by_the_next_run(event, count, kept):
    killed_at(event, count)
    assert_same(checkpoint.load("old"), kept)
    assert len(os.listdir()) == 3
    checkpoint.reshard("source", "new")
    assert sorted(os.listdir()) == ["new", "old", "source"]


@pytest.mark.parametrize("renames", [1, 2])
def test_a_kill_between_the_renames_loses_nothing_and_is_explained(renames, monkeypatch):
    monkeypatch.setattr(staging, "_exchange", lambda *_: False)
    killed_at("os.rename", 2 + renames)  # the very first names the staging folder
    (aside,) = Path().glob("old.replaced-*")
    if renames == 1:
        with refused("old is missing", "killed", f"rename {aside} back"):
            checkpoint.load("old")
    with pytest.warns(UserWarning, match=f"killed left the earlier old as .*{aside}"):
        checkpoint.reshard("source", "old", overwrite=True)
    assert sorted(os.listdir()) == ["old", aside.name, "source"]
    assert_same(read(aside), OLD)
    assert_same(read("old"), NEW)


def test_a_failure_between_the_renames_brings_the_old_output_back(monkeypatch):
    def rename(path, target, rename=Path.rename):
        if path.name.startswith(".") and Path(target).name == "old":
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(staging, "_exchange", lambda *_: False)
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(KeyboardInterrupt):
        checkpoint.reshard("source", "old", overwrite=True)
    assert sorted(os.listdir()) == ["old", "source"]
    assert_same(read("old"), OLD)


def test_the_old_output_stays_if_somebody_removes_the_new_one(monkeypatch):
    monkeypatch.setattr(staging, "_exchange", lambda new, _: shutil.rmtree(new))
    with pytest.raises(FileNotFoundError):
        checkpoint.reshard("source", "old", overwrite=True)
    assert sorted(os.listdir()) == ["old", "source"]
    assert_same(read("old"), OLD)


def test_what_a_killed_run_left_is_kept_while_it_is_the_source():
    killed_at("shutil.rmtree", 1)
    (left,) = Path().glob(".layoutmath-*")
    checkpoint.reshard(left, "rescued")
    assert_same(read(left), OLD)


def test_another_hosts_folder_is_left_alone_and_named_once_it_is_old(recwarn):
    theirs = put(f".layoutmath-partial-{'0' * 16}-on-elsewhere/model.ckpt", "")
    checkpoint.reshard("source", "new")
    assert not recwarn
    os.utime(theirs.parent, (0, 0))
    with pytest.warns(UserWarning, match="a run on elsewhere left .*delete it"):
        checkpoint.reshard("source", "newer")
    assert theirs.exists()


def test_an_old_output_that_cannot_be_removed_is_named(monkeypatch):
    def denied(*arguments, **options):
        raise PermissionError

    monkeypatch.setattr(os, "unlink", denied)
    with pytest.warns(UserWarning, match="layoutmath-partial.* could not be removed"):
        checkpoint.reshard("source", "old", overwrite=True)
    assert_same(read("old"), NEW)


def test_a_live_runs_folder_is_not_tidied_away():
    checkpoint.reshard("source", "outer", progress=lambda *_: checkpoint.reshard("source", "inner"))
    assert_same(read("outer"), NEW)


def test_an_interruption_leaves_nothing():
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        checkpoint.reshard("source", "new", progress=interrupt)
    assert sorted(os.listdir()) == ["old", "source"]


def test_an_output_with_a_hole_is_never_published(monkeypatch):
    write_some = Writer.take
    monkeypatch.setattr(Writer, "take", lambda *given: given[1].starts[0] == 192 or write_some(*given))
    with pytest.raises(AssertionError, match=r"bytes \[192, 384\) of a shard were never written"):
        checkpoint.reshard("source", "new", memory=256)
    assert sorted(os.listdir()) == ["old", "source"]


def test_a_parent_that_another_process_makes_first(monkeypatch):
    def second(path, mode, mkdir=Path.mkdir):
        mkdir(path, mode)
        if path.name == "parent":
            raise FileExistsError

    monkeypatch.setattr(Path, "mkdir", second)
    checkpoint.reshard("source", "parent/new")
    assert_same(read("parent/new"), NEW)
    with pytest.raises(FileExistsError):
        staging.make_folder(Path("old/model.ckpt"), 0o700)


def test_two_folders_are_swapped_in_one_step():
    put("a/first", "")
    put("b/second", "")
    if not staging._exchange(Path("a"), Path("b")):
        pytest.skip("this file system cannot swap folders")
    assert (os.listdir("a"), os.listdir("b")) == (["second"], ["first"])
    assert not staging._exchange(Path("a"), Path("absent"))
