import pytest

from tests.mpi.launch import Ranks


@pytest.fixture(scope="session")
def ranks():
    """Four ranks for all tests, since each takes seconds to import torch."""
    with Ranks(4) as launched:
        yield launched
