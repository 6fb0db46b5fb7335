import subprocess
import sys

import pytest

from tests import surface_checks
from tools import surface


@pytest.mark.parametrize("module", surface.MODULES)
def test_names_and_signatures_are_as_released(module):
    surface_checks.check_pinned(module)


def test_the_command_keeps_its_flags():
    assert surface.command_lines() == [line for line in surface.PINNED.read_text().splitlines() if line[0] == "$"]


@pytest.mark.parametrize("module", surface.MODULES)
def test_every_public_name_has_an_example_that_runs(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    surface_checks.check_examples(module)


@pytest.mark.parametrize("module", [module for module in surface.MODULES if module != "layoutmath.mpi"])
def test_an_import_loads_nothing_optional(module):
    program = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=surface.ROOT, text=True).split()
    assert not {"mpi4py", "torch", "jax", "mindspore", "scipy", "matplotlib", "ml_dtypes"} & set(loaded)
