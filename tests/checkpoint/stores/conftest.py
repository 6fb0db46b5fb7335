import pytest

from tests.checkpoint.stores import buckets, servers


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    with servers.moto(tmp_path_factory.mktemp("moto")) as port, buckets.serving(port) as served:
        yield served


@pytest.fixture
def bucket(moto, monkeypatch):
    return buckets.new_folder(*moto, monkeypatch)
