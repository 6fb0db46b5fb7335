"""Converting checkpoints, as whole processes with start-up. It takes 11 GB of disk under pytest's `--basetemp`."""

import shutil
import subprocess

import numpy as np
import pytest

from bench.processes import LAYOUTMATH, best_of, measure
from layoutmath import checkpoint
from layoutmath.checkpoint.parsing import parse_size

RULES = """
[mesh]
tp = 2
[[rule]]
match = "*.up"
dims = ["tp"]
[[rule]]
match = "*.down"
dims = [[], "tp"]
[default]
"""


def make_source(folder, gigabytes, hidden=3072):
    """A tp2 model of 16-bit matrices, half of them cut by rows and half by columns. Each takes 50 MB."""
    (folder / "rules.toml").write_text(RULES)
    matrix = np.random.default_rng(0).integers(1 << 16, size=(8184, hidden), dtype=np.uint16)
    layer = {"up": matrix, "down": matrix.reshape(hidden, -1), "norm": matrix[0]}
    layers = range(round(gigabytes * 10))
    checkpoint.save(folder / "whole", {f"{number}.{name}": layer[name] for number in layers for name in layer}, {})
    checkpoint.reshard(folder / "whole", folder / "tp2", dst=folder / "rules.toml")
    shutil.rmtree(folder / "whole")


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("ways", [4, 3])
def test_beside_a_copy(folder, report, ways):
    make_source(folder, 2)
    subprocess.run(["sync"], check=True)
    ours, copy = best_of(
        folder,
        [*LAYOUTMATH, "reshard", "tp2", "out", "--to", f"rules.toml:tp={ways}"],
        ["sh", "-c", "cp -r tp2 out && sync"],
    )
    report(f"reshard 2 GB, tp2 to tp{ways}", ours.seconds, copy.seconds, beside="cp -r and sync", at_most=1.5)


@pytest.mark.parametrize("gigabytes", [0.5, 5])
def test_peak_memory(folder, report, gigabytes):
    """The transposition is there to use all the memory that it may."""
    make_source(folder, gigabytes)
    (folder / "turned.toml").write_text(RULES.replace('dims = [[], "tp"]', "transpose = true"))
    for memory, rules in [("16M", "rules.toml:tp=3"), ("256M", "rules.toml:tp=3"), ("64M", "turned.toml")]:
        peak = measure(folder, [*LAYOUTMATH, "reshard", "tp2", "out", "--to", rules, "--memory", memory]).peak
        work = f"peak memory, {gigabytes} GB {'transposed' if 'turned' in rules else 'to tp3'} with --memory {memory}"
        report(
            work,
            peak,
            parse_size(memory, "memory") + (80 << 20),
            beside="--memory plus 80 MiB",
            at_most=1,
            unit="bytes",
        )
