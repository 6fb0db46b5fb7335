import errno
import os
import resource
import stat
from contextlib import contextmanager

import pytest

from layoutmath.cli import main
from layoutmath.files import replacing

SCHEDULE = ["schedule", "1f1b", "--stages", "2", "--micro-batches", "99"]


@contextmanager
def files_of_at_most(nbytes):
    """As a full disk does, this lets a write begin and then fails it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ([*SCHEDULE, "--csv"], "best.csv"),
        ([*SCHEDULE, "--trace"], "best.json"),
        (["schedule", "1f1b", "--stages", "1", "--micro-batches", "1", "--picture"], "step.svg"),
        (["show", "4", "tp=2:tp", "--picture"], "grid.svg"),
    ],
)
def test_a_failed_output_leaves_the_earlier_file(tmp_path, capsys, monkeypatch, words, name):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # before 3.12.8, Python would keep a .pyc that is cut short
    if "--picture" in words:
        pytest.importorskip("matplotlib.figure")  # which may write its cache of fonts
    path = tmp_path / name
    path.write_text("earlier")
    with files_of_at_most(1000):
        assert main([*words, str(path)]) == 1
    assert f"{path}: {os.strerror(errno.EFBIG)}" in capsys.readouterr().err
    assert {entry.name: entry.read_text() for entry in tmp_path.iterdir()} == {name: "earlier"}


def test_a_link_and_the_permissions_stay(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o640)
    link.symlink_to("target")
    with replacing(link, "w") as file:
        file.write("new")
    assert (link.is_symlink(), target.read_text(), stat.S_IMODE(target.stat().st_mode)) == (True, "new", 0o640)


def test_an_interrupt_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "new", "w") as file:
        file.write("half")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        with replacing(tmp_path / "pipe", "w") as file:
            file.write("through")
        assert reader.read() == "through"
