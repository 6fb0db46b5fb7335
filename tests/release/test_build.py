"""The build's own machinery: setup.py, on a package of two modules, and the wheels that cibuildwheel would make."""

import os
import shutil
import sys

import pytest

from tests.mpi.launch import ROOT
from tests.release.commands import run
from tests.release.environments import PYPROJECT, USERS_VARIABLES

FILES = {
    "layoutmath/__init__.py": "",
    "layoutmath/core/__init__.py": "",
    "layoutmath/core/outer.h": '#include "layoutmath/core/middle.h"\n',
    "layoutmath/core/middle.h": '#include "inner.h"\n',
    "layoutmath/core/inner.h": "#define ANSWER 1\n",
    "layoutmath/core/declared.pxd": 'cdef extern from "layoutmath/core/outer.h":\n    int ANSWER\n',
    "layoutmath/core/user.pyx": "from layoutmath.core.declared cimport ANSWER\nanswer = ANSWER\n",
    "layoutmath/core/bystander.pyx": "",
    "sitecustomize.py": "import multiprocessing\nmultiprocessing.set_start_method('spawn')  # as on macOS\n",
}


def test_an_edit_to_a_nested_header_rebuilds_what_includes_it_and_nothing_else(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    shutil.copy(ROOT / "setup.py", tmp_path)
    quickly = {"LAYOUTMATH_DEBUG": "1", "CFLAGS": "-O0"}
    options = {"cwd": tmp_path, "env": USERS_VARIABLES | quickly | {"PYTHONPATH": str(tmp_path)}}

    def build():
        run(sys.executable, "setup.py", "build_ext", "--inplace", **options)
        answer = run(sys.executable, "-c", "from layoutmath.core import user; print(user.answer)", **options).stdout
        return int(answer), {path.stem: os.path.getmtime(path) for path in tmp_path.glob("build/**/*.o")}

    answer, before = build()
    assert answer == 1
    (tmp_path / "layoutmath/core/inner.h").write_text("#define ANSWER 2\n")
    answer, after = build()
    assert answer == 2
    assert [name for name in before if after[name] != before[name]] == ["user"]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="cibuildwheel's current versions need Python 3.11")
def test_cibuildwheel_makes_a_wheel_for_each_python_that_is_claimed():
    classifiers = PYPROJECT["project"]["classifiers"]
    minors = [text.rpartition(".")[2] for text in classifiers if "Python :: 3." in text]
    assert PYPROJECT["project"]["requires-python"] == f">=3.{minors[0]}"
    printed = run(sys.executable, "-m", "cibuildwheel", "--print-build-identifiers", "--platform", "linux", cwd=ROOT)
    assert set(printed.stdout.split()) == {f"cp3{minor}-manylinux_x86_64" for minor in minors}
