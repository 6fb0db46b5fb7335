"""The command under a real launcher: as a rank, as a rank's child, and with ranks that were told different things."""

import pytest

from tests.checkpoint.files import arange, assert_same, put, read, write
from tests.mpi.launch import run_python

W = {"w": arange(4)}
RANK = "rank = int(os.environ.get('PMI_RANK') or os.environ['PMIX_RANK'])"


@pytest.fixture
def launch(tmp_path):
    write(tmp_path / "a.ckpt", W)
    put(tmp_path / "r.toml", 'mesh.p = 2\ndefault.dims = ["p"]')

    def launch(words):
        """`words` is an expression, in which `rank` is known."""
        program = f"import os, sys; from layoutmath.cli import main; {RANK}; sys.exit(main({words}))"
        return run_python(2, "-c", program, cwd=tmp_path, check=False)

    return launch


def test_each_rank_writes_its_own_folder(launch, tmp_path):
    assert launch("['reshard', 'a.ckpt', 'b', '--to', 'r.toml', '--rank', str(rank)]").returncode == 0
    assert_same(read(tmp_path / "b/rank_1"), {"w": W["w"][2:]})


@pytest.mark.parametrize(("flag", "message"), [("--dry-run", "disagree"), ("--typo", "could not read its arguments")])
def test_one_ranks_flag_hangs_no_other(launch, tmp_path, flag, message):
    done = launch(f"['reshard', 'a.ckpt', 'b', *[{flag!r}][:rank]]")
    assert done.returncode != 0
    assert message in done.stderr or "unrecognized arguments" in done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "b").exists()


def test_the_child_of_a_rank_works_alone(launch, tmp_path):
    """`os.system` leaves the launcher's connection open, so only the parent shows that this is no rank."""
    program = (
        "import os, sys; from mpi4py import MPI\n"
        "if MPI.COMM_WORLD.rank == 0: assert os.system(f'{sys.executable} -m layoutmath reshard a.ckpt b') == 0\n"
        "MPI.COMM_WORLD.Barrier()"
    )
    run_python(2, "-c", program, cwd=tmp_path)
    assert_same(read(tmp_path / "b"), W)
