"""The command starts NumPy without OpenBLAS's threads. A program that imports the package keeps them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from layoutmath import _launch

SETTING = "OPENBLAS_NUM_THREADS"


@pytest.mark.parametrize(
    ("argv", "words", "expected"),
    [
        (["venv/bin/layoutmath", "inspect"], "python venv/bin/layoutmath inspect", True),
        (["-m", "inspect", "a"], "python -X dev -m layoutmath inspect a", True),
        (["-m", "layoutmath"], "python -m trainer layoutmath", False),
        (["layoutmath/examples/fft.py"], "python layoutmath/examples/fft.py", False),
        ([], "", False),
    ],
)
def test_the_command_is_told_from_other_programs(monkeypatch, argv, words, expected):
    monkeypatch.setattr(sys, "argv", argv)
    monkeypatch.setattr(sys, "orig_argv", words.split())
    assert _launch.is_command() == expected


@pytest.mark.parametrize(
    ("words", "given", "expected"),
    [
        (["-m", "layoutmath"], {}, "1"),
        (["-m", "layoutmath"], {SETTING: "4"}, "4"),
        (["-c", "import layoutmath"], {}, "None"),
    ],
)
def test_what_numpy_finds_when_it_loads(tmp_path, words, given, expected):
    (tmp_path / "numpy.py").write_text(f"import os; print(os.environ.get({SETTING!r}), flush=True); os._exit(0)")
    env = {name: value for name, value in os.environ.items() if name != SETTING}
    env |= {**given, "PYTHONPATH": str(Path(_launch.__file__).parent.parent)}
    found = subprocess.check_output([sys.executable, *words], cwd=tmp_path, env=env, text=True, timeout=60)
    assert found.strip() == expected
