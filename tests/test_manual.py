import pytest

from tests import manual


@pytest.mark.parametrize("page", manual.pages(needing_peers=False), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    manual.run(page, tmp_path)


@pytest.mark.parametrize("example", ["```python\nassert 1 == 2\n```\n", "```console\n$ layoutmath nonsense\n```\n"])
def test_a_wrong_example_fails_at_its_line(example, tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# Title\n\n" + example)
    with pytest.raises(AssertionError, match="line 4"):
        manual.run(page, tmp_path)


@pytest.mark.parametrize(
    "example", ["```python\nprint(12)\n```\n\n```text\n2\n```\n", "```console\n$ layoutmath --version\n2\n```\n"]
)
def test_output_that_is_not_printed_fails(example, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(example)
    with pytest.raises(AssertionError, match="shows\n2\n"):
        manual.run(page, tmp_path)
