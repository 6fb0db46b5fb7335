"""What the `layoutmath` command settles before NumPy loads. For a program that imports the package, nothing.

Both ways to start the command import the package, and so NumPy, before any of `cli` runs.
"""

import atexit
import gc
import os
import sys


def is_command() -> bool:
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # as Python has it while it looks for the module
        return sys.orig_argv[-len(sys.argv) :][:1] == ["layoutmath"]
    return os.path.basename(program) == "layoutmath"


if is_command():
    # The command multiplies no matrices, and OpenBLAS starts a thread for each core that spins before it sleeps.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Modules are most of the objects, and live to the end. Searching them for garbage is a tenth of a short run.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
