"""Imports point one way. This reads the sources, because import linters do not see into Cython."""

import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parent.parent / "layoutmath"
IMPORT = re.compile(r"^\s*(?:from ([\w.]+) c?import \(?\s*([\w, ]+)|c?import ([\w.]+))", re.MULTILINE)

# A part may import only the parts in the rows below its own. The root package stands for the core.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"pipeline"},
    {"interop", "checkpoint"},
    {"mpi"},
    {"distributed"},
    {"models", "capi", "__init__"},
    {"core"},
    {"text", "files"},
    {"errors"},
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def parts_imported(source):
    for origin, names, whole in IMPORT.findall(source):
        assert not origin.startswith("."), "imports are absolute"
        for module in [f"{origin}.{name.split()[0]}" for name in names.split(",") if name.strip()] or [whole]:
            package, part, *_ = [*module.split("."), ""]
            if package == "layoutmath":
                yield part if part in DEPTH or part == "reference" else "core"


def allowed(part, imported):
    if "reference" in (part, imported):
        return part == "reference" and imported in ("reference", "errors")
    return part == imported or DEPTH[imported] > DEPTH[part]


def test_imports_point_one_way():
    sources = [path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".pyx", ".pxd", ".pyi")]
    edges = {(path.relative_to(PACKAGE), imported) for path in sources for imported in parts_imported(path.read_text())}
    assert (Path("mpi/communicator.py"), "core") in edges
    assert [(path, imported) for path, imported in edges if not allowed(Path(path.parts[0]).stem, imported)] == []


@pytest.mark.parametrize(
    ("part", "source"),
    [
        ("core", "from layoutmath.mpi.engine.transport cimport Link"),
        ("checkpoint", "def f():\n    from layoutmath import interop"),
        ("reference", "import layoutmath"),
        ("core", "from layoutmath import (\n    reference,\n)"),
    ],
)
def test_a_wrong_import_is_seen(part, source):
    assert [allowed(part, imported) for imported in parts_imported(source)] == [False]


def module_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def find_circle(sources):
    """Modules that import each other in a circle, or None. Imports inside functions and for types count too."""
    graph = {}
    for module, source in sources.items():
        graph[module] = set()
        for origin, names, whole in IMPORT.findall(source):
            for name in re.findall(r"(?:^|,)\s*(\w+)", names) or [None]:
                graph[module].add(f"{origin}.{name}" if f"{origin}.{name}" in sources else origin or whole)
        graph[module].discard(module)
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def test_no_modules_import_each_other_in_a_circle():
    sources = {}
    for path in PACKAGE.rglob("*"):
        if path.suffix in (".py", ".pyx", ".pxd"):
            sources[module_of(path)] = sources.get(module_of(path), "") + path.read_text()
    assert find_circle(sources) is None


def test_a_circle_is_seen():
    sources = {"p": "", "p.a": "from p import b, c", "p.b": "import numpy", "p.c": "def f():\n    from p.a import x"}
    assert set(find_circle(sources)) == {"p.a", "p.c"}
