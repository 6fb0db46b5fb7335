"""Several hosts on one Linux machine, joined by a switch and by nothing else.

Each host is a network namespace with one veth link, `wire`. A command on a host also has its own host name, /dev/shm
and System V memory, and starts with an empty environment, as it would through ssh. The file system is common to all.
The switch is a bridge in the namespace of one more host, `login`, where mpiexec runs. There is no route out.
"""

import json
import os
import shlex
import shutil
import signal
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest

from tests.mpi.launch import OPEN_MPI, ROOT, mpi_name, mpiexec
from tests.release.commands import run

SLOTS = {"alpha": 2, "beta": 1, "gamma": 1}
ADDRESSES = {name: f"10.77.0.{number}" for number, name in enumerate(["login", *SLOTS], 1)}
OVER_TCP = {"UCX_TLS": "tcp,self", "FI_PROVIDER": "tcp", "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "^ofi,uct,openib"}

# Stands in for ssh: remote-shell [-OPTION...] HOST COMMAND...
REMOTE_SHELL = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=$1; shift
exec env -i PATH={path} HOME={folder} ip netns exec {prefix}$host unshare --uts --ipc --mount sh -ec '
    hostname $0
    mount --bind "$HOME/hosts" /etc/hosts
    mount -t tmpfs tmpfs /dev/shm
    if [ -d "$HOME/local-to-$0" ]; then mount -t tmpfs tmpfs "$HOME/local-to-$0"; fi
    exec sh -c "$1"' $host "$*"
"""


class Hosts:
    def __init__(self, folder):
        self.folder, self.prefix = folder, f"layoutmath-{os.urandom(4).hex()}-"
        self.variables = OPEN_MPI | OVER_TCP | {"PYTHONPATH": ROOT, "OPENBLAS_NUM_THREADS": 1}
        if mpi_name() == "Intel MPI":  # whose wheel does not find its own network providers
            self.variables["FI_PROVIDER_PATH"] = os.path.join(sys.prefix, "lib", "libfabric")
        self.shell = folder / "remote-shell"
        path = shlex.quote(os.pathsep.join([os.path.dirname(mpiexec()), "/usr/sbin:/usr/bin:/sbin:/bin"]))
        self.shell.write_text(REMOTE_SHELL.format(path=path, folder=shlex.quote(str(folder)), prefix=self.prefix))
        self.shell.chmod(0o700)
        names = {"localhost": "127.0.0.1", **ADDRESSES}
        (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))

    def ip(self, host, words):
        return run("ip", "-n", self.prefix + host, *words.split()).stdout

    def hidden_from(self, host):
        """A folder in whose place this host has an empty one of its own, like a local disk."""
        folder = self.folder / f"local-to-{host}"
        folder.mkdir()
        return folder

    def run(self, host, *command, check=True):
        words = ["env", *(f"{name}={value}" for name, value in self.variables.items()), *map(str, command)]
        return run(self.shell, host, "exec", shlex.join(words), cwd=self.folder, check=check)

    def python(self, *arguments, check=True, slots=SLOTS):
        """Run `python *arguments` with a rank in each slot. Whatever its status, it must leave no process behind."""
        hosts = ",".join(f"{name}:{count}" for name, count in slots.items())
        if mpi_name() == "MPICH":
            options = ["-hosts", hosts, "-launcher", "ssh", "-launcher-exec", self.shell]
        elif mpi_name() == "Intel MPI":
            options = ["-hosts", hosts, "-ppn", 1, "-bootstrap", "ssh", "-bootstrap-exec", self.shell]
        else:
            options = ["--host", hosts, "--mca", "plm_rsh_agent", self.shell, "--bind-to", "none", "-x", "PYTHONPATH"]
        done = self.run(
            "login", mpiexec(), *options, "-n", sum(slots.values()), sys.executable, *arguments, check=check
        )
        reachable = [host for host in SLOTS if self.link(host)["operstate"] == "UP"]
        assert all(map(self.falls_idle, reachable)), f"processes outlive the job:\n{done.stdout}"
        return done

    def link(self, host):
        return json.loads(self.ip(host, "-json -stats link show wire"))[0]

    def received(self):
        """The bytes that have reached each host through its link."""
        return {host: self.link(host)["stats64"]["rx"]["bytes"] for host in SLOTS}

    def processes(self, host):
        return [int(pid) for pid in run("ip", "netns", "pids", self.prefix + host).stdout.split()]

    def falls_idle(self, host):
        deadline = time.monotonic() + 30
        while self.processes(host) and time.monotonic() < deadline:
            time.sleep(0.1)
        return not self.processes(host)

    def remove(self, host):
        for pid in self.processes(host):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        run("ip", "netns", "delete", self.prefix + host)


@contextmanager
def connected_hosts(folder):
    """Skips the test where they cannot be made."""
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("network namespaces need Linux, with `ip` and `unshare`")
    hosts = Hosts(folder)

    def attempt(*command):
        if (done := run(*command, check=False)).returncode:
            pytest.skip(f"cannot make hosts out of namespaces, which takes root: {done.stdout.strip()}")

    with ExitStack() as cleanup:
        for name in ADDRESSES:
            attempt("ip", "netns", "add", hosts.prefix + name)
            cleanup.callback(hosts.remove, name)
        attempt(hosts.shell, "login", "ip link add wire type bridge && ip link add spare type veth")
        for name, address in ADDRESSES.items():
            if name in SLOTS:
                hosts.ip("login", f"link add to-{name} up master wire type veth peer wire netns {hosts.prefix}{name}")
            hosts.ip(name, f"address add {address}/24 dev wire")
            hosts.ip(name, "link set wire up")
            hosts.ip(name, "link set lo up")
        yield hosts
