"""Print the lines that a run never reached, and each folder's share. `make coverage` runs this in its own build.

It fails if the percentage of all lines that ran is below its argument.

coverage.py counts the Python, and gcov the C. Cython marks where each statement's C begins, so gcov's counts serve for
Cython too. Its own tracing would take the GIL at every line of the kernels, and cannot see into their C headers.
"""

import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import coverage

STATEMENT = re.compile(r'\s*/\* "([^"]+)":(\d+)$')


def python_lines():
    """Yield (file, line, whether it ran)."""
    measured = coverage.Coverage()
    measured.load()
    for path in Path("layoutmath").rglob("*.py"):
        _, statements, _, missing, _ = measured.analysis2(str(path))
        yield from ((str(path), line, line not in missing) for line in statements)


def compiled_lines():
    """The same for Cython and C. A line comes once for each place where it was compiled."""
    for notes in Path("build").rglob("*.gcno"):
        report = subprocess.run(["gcov", "--json-format", "--stdout", notes], capture_output=True, check=True).stdout
        for file in json.loads(report)["files"]:
            counts = defaultdict(int)
            for line in file["lines"]:
                counts[line["line_number"]] += line["count"]
            if file["file"].endswith(".c"):
                yield from cython_lines(Path(file["file"]), counts)
            else:
                yield from ((str(Path(file["file"])), line, count > 0) for line, count in counts.items())


def cython_lines(generated, counts):
    """A statement ran if the first of its lines of C did."""
    statement = None
    for number, text in enumerate(generated.read_text().split("\n"), 1):
        if mark := STATEMENT.match(text):
            statement = mark[1], int(mark[2])
        elif statement and number in counts:
            yield *statement, counts[number] > 0
            statement = None


def main(floor):
    files = defaultdict(lambda: defaultdict(bool))
    for file, line, ran in (*python_lines(), *compiled_lines()):
        if file.startswith("layoutmath/"):
            files[file][line] |= ran
    folders = defaultdict(list)
    for file, lines in sorted(files.items()):
        folders["/".join(Path(file).parent.parts[:2])] += lines.values()
        if missed := sorted(line for line, ran in lines.items() if not ran):
            print(f"{file}: {', '.join(map(str, missed))}")
    folders["all"] = [ran for lines in folders.values() for ran in lines]
    for folder, lines in folders.items():
        print(f"{folder:24}{sum(lines):6} of {len(lines):6} lines {sum(lines) / len(lines):7.1%}")
    if 100 * sum(folders["all"]) < floor * len(folders["all"]):
        sys.exit(f"less than {floor:g}% of the lines ran")


if __name__ == "__main__":
    main(float(sys.argv[1]))
