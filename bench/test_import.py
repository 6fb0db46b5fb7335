"""What `import layoutmath` adds to NumPy's own import."""

import subprocess
import sys

PROGRAM = "import numpy, time; start = time.perf_counter(); import layoutmath; print(time.perf_counter() - start)"


def test_import(report):
    seconds = min(float(subprocess.check_output([sys.executable, "-c", PROGRAM])) for _ in range(7))
    report("`import layoutmath`, after NumPy", seconds, 0.020, beside="the limit", at_most=1)
