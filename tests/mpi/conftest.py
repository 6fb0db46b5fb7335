import pytest

from tests.mpi.clusters import ALL_CLUSTERS, CLUSTERS, PATHS, RANKS
from tests.mpi.launch import Ranks


@pytest.fixture(scope="session")
def ranks():
    with Ranks(RANKS) as launched:
        yield launched


@pytest.fixture(
    scope="session",
    params=[pytest.param(cluster, marks=() if cluster in CLUSTERS else pytest.mark.slow) for cluster in ALL_CLUSTERS],
    ids=str,
)
def cluster(request):
    return request.param


@pytest.fixture(scope="session", params=PATHS, ids=str)
def path(request):
    return request.param
