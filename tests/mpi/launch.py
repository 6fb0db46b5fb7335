"""Run Python on real MPI ranks, under a timeout, with the `mpiexec` of the current environment.

    run_python(2, "script.py", "--flag").stdout      # a whole program
    run_function(4, function, *args)                 # [function(*args) on rank 0, ... on rank 3]
    with Ranks(4) as ranks:                          # many calls to one launch
        ranks.call(function, *args)

A function must be at the top level of its file, which the ranks import. Its arguments and results are pickled.
"""

import faulthandler
import importlib.util
import inspect
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection, wait
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT = 120  # seconds

# Open MPI needs leave to run as root and on more ranks than cores. MPICH ignores all of these.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
}
# What makes MPICH take one machine for two nodes, with the even ranks on one and the odd ranks on the other.
TWO_NODES = {"MPIR_CVAR_NUM_CLIQUES": "2"}


def mpiexec():
    """The launcher beside this Python, since one MPI's cannot start another's library; else the one on the PATH."""
    found = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    assert found, "no mpiexec: pip install mpich"
    return found


@cache
def mpi_name():
    version = subprocess.run([mpiexec(), "--version"], capture_output=True, text=True, timeout=TIMEOUT).stdout
    return "Intel MPI" if "Intel(R)" in version else "MPICH" if "HYDRA" in version else "Open MPI"


def start_python(ranks, *arguments, env=None, **options):
    """Start `python *arguments` on the ranks, as a Popen. `stop` ends it."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # A process that has initialized MPI by itself leaves settings in its C environment, which `os.environ` lacks.
    env = {**os.environ, **OPEN_MPI, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1", **(env or {})}
    if sys.dont_write_bytecode:  # or every rank of every launch would compile all that it imports
        env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(ROOT / "build" / "pycache")}
    command = [mpiexec(), "-n", str(ranks), sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, text=True, start_new_session=True, **options)


def stop(process):
    """Have the launcher end its ranks, and failing that kill its process group."""
    if process.poll() is None:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def finish(process, timeout):
    """Its exit status, or None if it had to be stopped after `timeout` seconds."""
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout)
        return process.poll()
    finally:
        stop(process)


def run_python(ranks, *arguments, timeout=TIMEOUT, env=None, cwd=None, check=True):
    """Run `python *arguments` on the ranks. A timeout always fails the test, and with `check` so does an error."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = start_python(ranks, *arguments, env=env, cwd=cwd, stdout=stdout, stderr=stderr)
        status = finish(process, timeout)
        done = subprocess.CompletedProcess(process.args, status, _read(stdout), _read(stderr))
    assert status is not None, f"still running after {timeout} s:\n{done.stdout}\n{done.stderr}"
    assert not check or status == 0, f"exit status {status}:\n{done.stdout}\n{done.stderr}"
    return done


def run_function(ranks, function, *arguments, timeout=TIMEOUT, env=None, cwd=None):
    """Each rank's result of `function(*arguments)`, from a launch of its own."""
    with Ranks(ranks, timeout=timeout, env=env, cwd=cwd) as launched:
        return launched.call(function, *arguments)


class Ranks:
    """Ranks that sleep until they are given a function. A failure ends them, and the next call starts new ones."""

    def __init__(self, size, *, timeout=TIMEOUT, env=None, cwd=None):
        self.size, self.timeout, self._options = size, timeout, {"env": env, "cwd": cwd}
        self._process = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def call(self, function, *arguments, on=None):
        """The results of `function(*arguments)` on all ranks, or on the first `on` of them."""
        try:
            if self._process is None:
                self._start()
            request = pickle.dumps((locate(function), pickle.dumps(arguments), self.timeout))
            for pipe in self._pipes[:on]:
                pipe.send_bytes(request)
            return self._collect(self._pipes[:on], function.__name__)
        except BaseException:
            self.close(patience=0)
            raise

    def close(self, patience=20):
        if self._process is not None:
            for pipe in self._pipes:
                pipe.close()
            finish(self._process, patience)
            self._output.close()
            self._process = None

    def _start(self):
        self._pipes, self._output = [], tempfile.TemporaryFile("w+")  # noqa: SIM115
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address := os.path.join(folder, "ranks"))
            listener.listen(self.size)
            command = "-c", "from tests.mpi.launch import serve; serve()", address
            self._process = start_python(self.size, *command, stdout=self._output, stderr=self._output, **self._options)
            deadline = time.monotonic() + self.timeout
            while len(self._pipes) < self.size:
                assert self._process.poll() is None and time.monotonic() < deadline, _read(self._output)
                if wait([listener], 0.2):
                    self._pipes.append(Connection(listener.accept()[0].detach()))
        ranks = self._collect(self._pipes, "starting")
        self._pipes = [self._pipes[ranks.index(rank)] for rank in range(self.size)]

    def _collect(self, pipes, name):
        results, deadline = {}, time.monotonic() + self.timeout
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = wait(waiting, max(deadline - time.monotonic(), 0))
            assert ready, f"{name} hangs on ranks {list(map(pipes.index, waiting))}:\n{_read(self._output)}"
            try:
                failure, results[ready[0]] = ready[0].recv()
            except (EOFError, ConnectionError):
                failure = "the process died"
            assert not failure, f"{name} failed on rank {pipes.index(ready[0])}:\n{failure}\n{_read(self._output)}"
        return [results[pipe] for pipe in pipes]


def locate(function):
    """What `load` needs to find a function in another process."""
    return inspect.getfile(function), function.__module__, function.__name__


def load(path, module_name, name):
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, path)
        sys.modules[module_name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[module_name])
    return getattr(sys.modules[module_name], name)


def serve():
    """The main program of each of `Ranks`."""
    from mpi4py import MPI

    with socket.socket(socket.AF_UNIX) as link:
        link.connect(sys.argv[1])
        pipe = Connection(link.detach())
    pipe.send((None, MPI.COMM_WORLD.rank))
    with suppress(EOFError):
        while True:
            location, arguments, timeout = pipe.recv()
            faulthandler.dump_traceback_later(0.95 * timeout)  # so that the report of a hang says where
            try:
                pipe.send((None, load(*location)(*pickle.loads(arguments))))
            except BaseException:  # pytest's failures are not Exceptions
                pipe.send((traceback.format_exc(), None))
            faulthandler.cancel_dump_traceback_later()


def _read(file):
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")
