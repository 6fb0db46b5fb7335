"""Measure whole processes that write a folder named `out`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from layoutmath.checkpoint.executor import MEMORY
from layoutmath.checkpoint.parsing import parse_size

# What the installed command runs.
LAYOUTMATH = [sys.executable, "-c", "import sys, layoutmath_command; sys.exit(layoutmath_command.main())"]

# A child's peak counts its parent's memory at the fork, so a small process of its own starts it.
_WATCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak: float


def measure(folder, command):
    """Python keeps its bytecode, as it does for an installed package."""
    shutil.rmtree(folder / "out", ignore_errors=True)
    os.sync()
    root = Path(__file__).parent.parent
    env = {"PYTHONPYCACHEPREFIX": str(root / "build/bytecode"), **os.environ, "PYTHONPATH": str(root)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    watcher = [sys.executable, "-S", "-c", _WATCHER, *map(str, command)]
    return Cost(*map(float, subprocess.check_output(watcher, cwd=folder, env=env, text=True).split()))


def best_of(folder, *commands, rounds=3):
    """The least of each cost, for each command. They run in turns."""
    costs = [[measure(folder, command) for command in commands] for _ in range(rounds)]
    return [Cost(*map(min, zip(*own, strict=True))) for own in zip(*costs, strict=True)]


def report_peak(report, work, peak):
    limit = parse_size(MEMORY, "memory") + (100 << 20)
    report(f"peak memory, {work}", peak, limit, beside="--memory plus 100 MiB", at_most=1, unit="bytes")
