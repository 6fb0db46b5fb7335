"""Turn a page of the manual into a program, and run it.

A page's ```python blocks, and the `$ layoutmath ...` lines of its ```console blocks, run in order in an empty folder.
What a page shows as output must be printed: the lines after a command, and a ```text block right after a ```python
block. `...` stands for anything.
A comment `<!-- ranks: N -->` puts the page on N MPI ranks, and `<!-- needs: a, b -->` leaves it to the peers' tests.
"""

import doctest
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.mpi.launch import run_python

ROOT = Path(__file__).resolve().parent.parent
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
OUTPUT = re.compile(
    r"^```python\n(?:(?!```).*\n)*```\n\n```text\n((?:(?!```).*\n)+)|^\$ layoutmath .*\n((?:(?!```|\$ ).*\n)+)",
    re.MULTILINE,
)


def setting(page, name):
    found = re.search(rf"^<!-- {name}: (.*?) -->$", page.read_text(), re.MULTILINE)
    return found[1].split(", ") if found else []


def program(page):
    """The page's examples, each on the line that it has in the page, so that a traceback points at it."""
    text = page.read_text()
    lines = [""] * (text.count("\n") + 1)
    for block in BLOCK.finditer(text):
        for number, line in enumerate(block[2].splitlines(), text.count("\n", 0, block.start(2))):
            if block[1] == "python":
                lines[number] = line
            elif line.startswith("$ layoutmath "):
                command = [sys.executable, "-m", *shlex.split(line[2:], comments=True)]
                lines[number] = (
                    f"print(end='', flush=True); __import__('subprocess').run({command}, check=True, stderr=1)"
                )
    return "\n".join(lines)


def pages(*, needing_peers):
    found = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    return [page for page in found if program(page).strip() and bool(setting(page, "needs")) == needing_peers]


def run(page, folder):
    script = folder / f"{page.stem}.md.py"
    script.write_text(program(page))
    if ranks := setting(page, "ranks"):
        done = run_python(int(ranks[0]), script, cwd=folder)
    else:
        env = {**os.environ, "PYTHONPATH": str(ROOT)}
        done = subprocess.run(
            [sys.executable, script], cwd=folder, env=env, capture_output=True, text=True, timeout=200
        )
    assert done.returncode == 0, done.stdout + done.stderr
    printed = "\n" + "".join(f"{line.rstrip()}\n" for line in done.stdout.splitlines())
    for output in OUTPUT.finditer(page.read_text()):
        shown = output[1] or output[2]
        is_printed = doctest.OutputChecker().check_output(f"...\n{shown}...", printed, doctest.ELLIPSIS)
        assert is_printed, f"{page.name} shows\n{shown}but its examples print{printed}"
