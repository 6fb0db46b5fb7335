import pytest

from tests import surface_checks
from tools import surface

pytest.importorskip("torch")
pytest.importorskip("jax")


@pytest.mark.parametrize("module", surface.MODULES_NEEDING_PEERS)
def test_names_and_signatures_are_as_released(module):
    surface_checks.check_pinned(module)


@pytest.mark.parametrize("module", surface.MODULES_NEEDING_PEERS)
def test_every_public_name_has_an_example_that_runs(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    surface_checks.check_examples(module)
