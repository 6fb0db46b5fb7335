"""Hypothesis runs seeded and quick, unless `--hypothesis-profile=long` asks for a search."""

import gc
import os

from hypothesis import HealthCheck, settings

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or each of hundreds of interpreters starts threads that spin

settings.register_profile(
    "quick", max_examples=100, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=3000, derandomize=False)
settings.load_profile("quick")


def pytest_collection_finish():
    """The collector then skips the imported modules and the tests themselves, which never become garbage."""
    gc.freeze()
