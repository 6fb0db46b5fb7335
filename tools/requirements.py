"""Print the package's requirements, and those of the extras or the `build-system` that are named.

pip can resolve them together with a dependency group only if it also builds and installs the package.
"""

import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

if __name__ == "__main__":
    pyproject = tomllib.loads(Path(__file__).parent.with_name("pyproject.toml").read_text(encoding="utf-8"))
    lists = {**pyproject["project"]["optional-dependencies"], "build-system": pyproject["build-system"]["requires"]}
    print(*pyproject["project"]["dependencies"], *(line for name in sys.argv[1:] for line in lists[name]), sep="\n")
