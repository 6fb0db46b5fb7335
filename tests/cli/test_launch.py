"""The command starts NumPy without OpenBLAS's threads. A program that imports the package keeps them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import layoutmath_command

SETTING = "OPENBLAS_NUM_THREADS"
COMMAND = ["-c", "import layoutmath_command; layoutmath_command.main()"]


@pytest.mark.parametrize(
    ("words", "given", "expected"),
    [
        (COMMAND, {}, "1"),
        (COMMAND, {SETTING: "4"}, "4"),
        (["-c", "import sys; sys.argv[0] = 'layoutmath'; import layoutmath"], {}, "None"),
    ],
)
def test_what_numpy_finds_when_it_loads(tmp_path, words, given, expected):
    (tmp_path / "numpy.py").write_text(f"import os; print(os.environ.get({SETTING!r}), flush=True); os._exit(0)")
    env = {name: value for name, value in os.environ.items() if name != SETTING}
    env |= {**given, "PYTHONPATH": str(Path(layoutmath_command.__file__).parent)}
    found = subprocess.check_output([sys.executable, *words], cwd=tmp_path, env=env, text=True, timeout=60)
    assert found.strip() == expected
