"""The entry point of the installed `layoutmath` command.

It stands outside the package because it settles two things before NumPy loads, which importing the package does.
"""

import atexit
import gc
import os


def main() -> int:
    # The command multiplies no matrices, and OpenBLAS starts a thread for each core that spins before it sleeps.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Modules are most of the objects, and live to the end. Searching them for garbage is a tenth of a short run.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)

    from layoutmath import cli

    return cli.main()
