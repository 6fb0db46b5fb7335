import os
import re
import subprocess

import pytest

from tests import line_coverage
from tests.mpi.launch import ROOT


def test_the_hosted_workflow_calls_the_targets_of_the_script():
    script = re.findall(r"^step make (\S+)", (ROOT / ".ci" / "run").read_text(), re.MULTILINE)
    workflow = re.search(r"target: \[(.*)\]", (ROOT / ".github" / "workflows" / "ci.yml").read_text())[1]
    assert workflow.split(", ") == script


def test_the_absence_of_the_conformance_check_is_printed(tmp_path):
    command = ["make", "--file", ROOT / "Makefile", "conformance", "CONFORMANCE=absent"]
    printed = subprocess.check_output(command, cwd=tmp_path, env={"PATH": os.environ["PATH"]}, text=True)
    assert "did not run: there is no folder absent" in printed


def test_coverage_below_the_floor_fails(monkeypatch):
    monkeypatch.setattr(line_coverage, "python_lines", lambda: [("layoutmath/a.py", n, n > 0) for n in range(3)])
    monkeypatch.setattr(line_coverage, "compiled_lines", lambda: [("layoutmath/b.pyx", 1, True)])
    line_coverage.main(75)
    with pytest.raises(SystemExit, match="less than 76%"):
        line_coverage.main(76)


def test_nothing_advises_installing_the_package_by_name():
    """It is not on PyPI, so that name could bring a stranger's."""
    texts = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md"), *(ROOT / "layoutmath").rglob("*.py")]
    by_name = re.compile(r"pip install \W?layoutmath(?!\S* @ )")
    assert [path.name for path in texts if by_name.search(path.read_text())] == []
