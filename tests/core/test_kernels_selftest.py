"""The C kernels on their own. `make test-aarch64` runs the same program on an emulated ARM CPU."""

import os
import shlex
import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_name("kernels_selftest.c")


def test_the_kernels_agree_with_plain_loops(tmp_path):
    program = tmp_path / "selftest"
    compiler = shlex.split(os.environ.get("CC", "cc"))
    # -O0 compiles several times faster, and the other tests cover the optimised kernels.
    flags = ["-O0", "-ffp-contract=off", "-pthread", f"-I{SOURCE.parents[2]}"]
    subprocess.run([*compiler, *flags, SOURCE, "-lm", "-o", program], check=True)
    result = subprocess.run([program], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr, result.stdout.splitlines()[-1:]) == (0, "", ["ok"])
