"""A folder of a bucket for one test, behind a proxy. It is read and filled here without layoutmath."""

import contextlib
import os
from datetime import timedelta
from pathlib import Path

import obstore.store
import pytest

from layoutmath.checkpoint.storage.objects import requests
from tests.checkpoint.files import put
from tests.checkpoint.stores import servers
from tests.checkpoint.stores.proxy import Proxy

QUICK_RETRIES = {
    "max_retries": 6,
    "backoff": {"init_backoff": timedelta(milliseconds=1), "max_backoff": timedelta(milliseconds=5), "base": 2},
}


class Folder:
    def __init__(self, client, prefix, proxy):
        self.client, self.prefix, self.proxy = client, prefix, proxy

    def __truediv__(self, name):
        return f"s3://bucket/{self.prefix}/{name}"

    def put(self, name, data):
        self.client.put(f"{self.prefix}/{name}", data)

    def upload(self, local, name):
        for file in Path(local).rglob("*"):
            if file.is_file():
                self.put(f"{name}/{file.relative_to(local)}", file.read_bytes())
        return self / name

    def names(self, name):
        inside = f"{self.prefix}/{name}/"
        return sorted(meta["path"].removeprefix(inside) for meta in self.client.list(inside).collect())

    def contents(self, name):
        return {own: bytes(self.client.get(f"{self.prefix}/{name}/{own}").bytes()) for own in self.names(name)}

    def download(self, name, local):
        for own, data in self.contents(name).items():
            put(Path(local, own), data)
        return local


def contents(local):
    return {str(file.relative_to(local)): file.read_bytes() for file in Path(local).rglob("*") if file.is_file()}


@contextlib.contextmanager
def serving(port):
    """A client of the server, and a proxy in front of it."""
    with pytest.MonkeyPatch.context() as patch:
        use(port, patch)
        client = obstore.store.from_url("s3://bucket", client_options={"allow_http": True})
    with Proxy(port) as proxy:
        yield client, proxy


def use(port, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in servers.settings(port).items():
        monkeypatch.setenv(name, value)


def new_folder(client, proxy, monkeypatch):
    use(proxy.port, monkeypatch)
    monkeypatch.setattr(requests, "RETRIES", QUICK_RETRIES)
    proxy.reset()
    return Folder(client, os.urandom(4).hex(), proxy)
