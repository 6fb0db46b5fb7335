"""Run a command to its end, under a timeout; and the programs that these tests run."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from tests.mpi.launch import finish

PROGRAMS = Path(__file__).parent / "programs"


def run(*command, env=None, cwd=None, timeout=180, check=True):
    """Its status, and in `stdout` all that it printed. A timeout always fails the test; with `check`, an error too."""
    command = list(map(str, command))
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(command, env=env, cwd=cwd, preexec_fn=os.setpgrp, **streams)
        status = finish(process, timeout)
        output.seek(0)
        printed = output.read()
    assert status is not None, f"{command} is still running after {timeout} s:\n{printed}"
    assert not check or status == 0, f"{command} ended with status {status}:\n{printed}"
    return subprocess.CompletedProcess(command, status, printed)


def place(done):
    """Where programs/collectives.py says that it ran."""
    return json.loads(done.stdout.partition("ran on")[2].splitlines()[0])
