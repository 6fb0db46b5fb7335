import pytest

from tests import manual


@pytest.mark.parametrize("page", manual.pages(needing_peers=True), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    for package in manual.setting(page, "needs"):
        pytest.importorskip(package)
    manual.run(page, tmp_path)
