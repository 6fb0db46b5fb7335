"""Virtual environments such as users have, which know nothing of the checkout."""

import os
import sys
from pathlib import Path

from packaging.requirements import Requirement

from tests.mpi.launch import OPEN_MPI, ROOT
from tests.release.commands import run

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
COMPILE_TIMEOUT = 3600  # seconds

# Without the checkout's PYTHONPATH, and without the programs of any virtual environment, such as its mpiexec.
USERS_PATH = [folder for folder in os.get_exec_path() if not Path(folder).parent.joinpath("pyvenv.cfg").exists()]
USERS_VARIABLES = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
USERS_VARIABLES |= OPEN_MPI | {"PATH": os.pathsep.join(USERS_PATH), "OPENBLAS_NUM_THREADS": "1"}


def oldest(requirements):
    """`a>=1.2` as `a==1.2`."""
    parsed = map(Requirement, requirements)
    return [str(requirement).replace(">=", "==", 1) for requirement in parsed if requirement.specifier]


class Environment:
    """Its commands run in `folder`, and find its own programs first."""

    def __init__(self, python, folder):
        self.folder, self.prefix = folder, folder / "venv"
        self.python = self.prefix / "bin" / "python"
        run(python, "-m", "venv", "--without-pip", self.prefix, env=USERS_VARIABLES)
        self.variables = USERS_VARIABLES | {"PATH": os.pathsep.join([str(self.python.parent), *USERS_PATH])}

    def run(self, *command, **options):
        return run(*command, env=self.variables, cwd=self.folder, **options)

    def evaluate(self, code):
        return self.run(self.python, "-W", "error", "-c", code).stdout.strip()

    def pip(self, *arguments):
        self.run(sys.executable, "-m", "pip", "--python", self.python, *arguments, timeout=COMPILE_TIMEOUT)

    def install(self, *arguments):
        self.pip("install", "--no-compile", *arguments)
