"""Four ranks on three hosts, over TCP: `make test-network`."""

import os
import shutil
import sys
import time

import pytest

from layoutmath import checkpoint
from tests.mpi.launch import mpi_name
from tests.release import gpt2
from tests.release.commands import PROGRAMS, place
from tests.release.hosts import connected_hosts

WIDTH = 512
SLURM_CONF = """
ClusterName=test
SlurmctldHost=login
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
TmpFS={folder}/spool-%n
SlurmctldPidFile={folder}/login.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/login.log
SlurmdLogFile={folder}/%n.log
NodeName=alpha,beta CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def hosts(tmp_path):
    with connected_hosts(tmp_path) as hosts:
        yield hosts


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return gpt2.write_model(tmp_path_factory.mktemp("gpt2") / "model", WIDTH)


@pytest.fixture
def output(tmp_path):
    """Alone in its folder."""
    (tmp_path / "outputs").mkdir()
    return tmp_path / "outputs" / "converted"


def fail(hosts, fault, work, *arguments):
    done = hosts.python(PROGRAMS / "faults.py", fault, work, *arguments, check=False)
    assert f"the last rank meets its fault in {work}" in done.stdout
    assert done.returncode != 0
    assert "finished" not in done.stdout
    return done.stdout


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_collectives(hosts):
    rows = 2001
    ran = place(hosts.python(PROGRAMS / "collectives.py", rows))
    assert ran["hosts"] == ["alpha", "alpha", "beta", "gamma"]
    assert ran["nodes"] == [0, 0, 1, 2]
    assert ran["window"]
    # all_gather and all_to_all alone bring each host the arrays of two other ranks or more, twice.
    assert min(hosts.received().values()) > 4 * rows * 256 * 4


def test_the_demo(hosts, model):
    gpt2.check_demo(hosts.python(gpt2.DEMO, model).stdout, model)
    # Under tp=4 a rank has a quarter of QKV and of the MLP's matrix, and it starts with at most half of that quarter.
    assert min(hosts.received().values()) > (3 + 4) * WIDTH * WIDTH * 4 / 8


def test_a_conversion(hosts, model, output, tmp_path):
    printed = hosts.python("-m", "layoutmath", "reshard", model, output, "--to", "tp=2", "--memory", "256K").stdout
    assert printed.count("wrote") == 1
    gpt2.check_halves(output, model)
    hosts.python("-m", "layoutmath", "reshard", output, tmp_path / "merged")
    gpt2.check_merged(tmp_path / "merged", model)


def test_a_conversion_to_a_disk_that_one_host_lacks(hosts, model):
    local = hosts.hidden_from("gamma")
    done = hosts.python("-m", "layoutmath", "reshard", model, local / "converted", "--to", "tp=2", check=False)
    assert done.returncode != 0
    assert done.stdout.count("layoutmath: error: rank 3:") == 1
    assert "file system" in done.stdout
    assert os.listdir(local) == []


def test_a_rank_killed_in_a_collective(hosts):
    fail(hosts, "kill", "collectives")


def test_a_host_unplugged_in_a_collective_is_a_timeout(hosts):
    if mpi_name() != "MPICH":
        pytest.skip("Open MPI's mpiexec does not return within a minute of losing a host")
    assert "TimeoutError" in fail(hosts, "unplug", "collectives")


def test_a_rank_killed_in_a_conversion_leaves_no_output_and_the_next_run_tidies_up(hosts, model, output):
    fail(hosts, "kill", "reshard", model, output)
    assert [name for name in os.listdir(output.parent) if not name.startswith(".")] == []
    hosts.python("-m", "layoutmath", "reshard", model, output, "--to", "tp=2")
    gpt2.check_halves(output, model)
    assert os.listdir(output.parent) == [output.name]


@pytest.mark.parametrize("work", ["reshard", "save"])
def test_a_killed_rank_leaves_the_checkpoint_that_was_to_be_replaced(hosts, model, output, work):
    checkpoint.reshard(model, output, dst="tp=4")
    before = contents(output)
    fail(hosts, "kill", work, *([model, output] if work == "reshard" else [output]))
    assert contents(output) == before


@pytest.fixture
def srun(hosts):
    """Runs Python as the manual says, on a Slurm cluster of two of the hosts."""
    if not all(map(shutil.which, ["slurmctld", "slurmd", "srun"])):
        pytest.skip("no Slurm; on Debian, apt-get install slurmctld slurmd slurm-client")
    hosts.variables["SLURM_CONF"] = hosts.folder / "slurm.conf"
    hosts.variables["SLURM_CONF"].write_text(SLURM_CONF.format(folder=hosts.folder))
    (hosts.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # which, unlike v2, can be left unused
    for host, daemon in [("login", "slurmctld"), ("alpha", "slurmd"), ("beta", "slurmd")]:
        hosts.run(host, daemon)
    deadline = time.monotonic() + 60
    while hosts.run("login", "sinfo", "--noheader", "--format=%t %D", check=False).stdout.strip() != "idle 2":
        assert time.monotonic() < deadline, [log.read_text() for log in hosts.folder.glob("*.log")]
        time.sleep(0.2)
    protocol = "pmi2" if mpi_name() == "MPICH" else "pmix"
    if "Invalid MPI type" in hosts.run("login", "srun", f"--mpi={protocol}", "true", check=False).stdout:
        pytest.skip(f"this Slurm lacks {protocol}; on Debian, apt-get install libpmix-dev")
    options = [f"--mpi={protocol}", "--kill-on-bad-exit", "--nodes=2", "--ntasks-per-node=2"]

    def srun(*arguments, check=True):
        return hosts.run("login", "srun", *options, sys.executable, *arguments, check=check)

    return srun


def test_under_slurm(srun, model, output):
    ran = place(srun("-m", "mpi4py", PROGRAMS / "collectives.py", 301))
    assert (ran["hosts"], ran["nodes"]) == (["alpha", "alpha", "beta", "beta"], [0, 0, 1, 1])
    assert srun("-m", "layoutmath", "reshard", model, output, "--to", "tp=2").stdout.count("wrote") == 1
    gpt2.check_halves(output, model)


def test_a_rank_killed_under_slurm(srun, model, output):
    done = srun(PROGRAMS / "faults.py", "kill", "reshard", model, output, check=False)
    assert "the last rank meets its fault" in done.stdout
    assert done.returncode != 0
    assert not output.exists()
