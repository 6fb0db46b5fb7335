import os
import shutil
import sys

import pytest

from tests.mpi.launch import ROOT
from tests.release.commands import run
from tests.release.environments import USERS_VARIABLES, Environment

PYTHONS = os.environ.get("LAYOUTMATH_TEST_PYTHONS", "").split() or [sys.executable]


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    """A repository of the checkout's files as they are now, committed or not, with nothing built."""
    folder = tmp_path_factory.mktemp("clone")
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@invalid", "-c", "commit.gpgsign=false"]
    for words in ("init", "add .", "commit --message=Copy"):
        run(*git, *words.split())
    return folder


@pytest.fixture(scope="session")
def sdist(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, clone, env=USERS_VARIABLES, timeout=600)
    (made,) = folder.iterdir()
    return made


@pytest.fixture(scope="session", params=PYTHONS)
def python(request):
    return request.param


@pytest.fixture(scope="session")
def wheel(python, sdist, tmp_path_factory):
    builder = Environment(python, tmp_path_factory.mktemp("wheel"))
    builder.pip("wheel", "--no-deps", sdist)
    (made,) = builder.folder.glob("*.whl")
    return made


@pytest.fixture
def env(python, tmp_path):
    environment = Environment(python, tmp_path)
    yield environment
    shutil.rmtree(environment.prefix)
