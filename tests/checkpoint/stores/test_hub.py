"""`hf://`, against a mock of the hub on loopback. Like the real one, it redirects to a second host for files."""

import json
import re
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from layoutmath import checkpoint
from layoutmath.cli import main
from tests.checkpoint.files import arange, assert_same, read, refused, safetensors_bytes
from tests.checkpoint.stores.proxy import Handler, Server

COMMIT, TOKEN = "c0ffee" + "0" * 34, "hf_dummy"
ARRAYS = {"w": arange(512, 512), "b": arange(3)}
FILES = {
    "model.safetensors": safetensors_bytes(ARRAYS),
    "config.json": b"{}",
    "sub/a b.safetensors": safetensors_bytes({"b": arange(2)}),
}


class _Hub(Handler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if self.headers["Authorization"] != f"Bearer {TOKEN}" or "/org/model" not in path:
            self.answer(401, {"X-Error-Code": "RepoNotFound"}, str(self.headers).encode())
        elif path in ("/api/models/org/model", "/api/models/org/model/revision/refs/pr/1"):
            siblings = [
                {"rfilename": name, "size": None if self.server.is_mirror else len(data)}
                for name, data in FILES.items()
            ]
            self.answer(200, {}, json.dumps({"id": "org/model", "sha": COMMIT, "siblings": siblings}).encode())
        elif path.startswith(f"/org/model/resolve/{COMMIT}/"):
            name = self.path.split("/", 5)[5]
            headers = {"X-Linked-Size": len(FILES[unquote(name)]), "Content-Length": 0}
            self.answer(302, {"Location": f"http://localhost:{self.server.files.port}/{name}", **headers})
        else:
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})

    do_HEAD = do_GET


class _Files(Handler):
    def do_GET(self):
        data = FILES[unquote(self.path[1:])]
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        self.server.sent += last + 1 - first
        self.server.tokens.add(self.headers["Authorization"])
        self.answer(206, {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1])


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    with Server(_Hub) as hub, Server(_Files) as hub.files:
        hub.is_mirror, hub.files.sent, hub.files.tokens = False, 0, set()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{hub.port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
        yield hub


@pytest.mark.parametrize("is_mirror", [False, True])
def test_inspect_reads_headers_only(hub, is_mirror):
    """A mirror may list files without their sizes."""
    hub.is_mirror, files = is_mirror, hub.files
    found = checkpoint.inspect("hf://org/model")
    assert (found.path, found.tensors["w"].shape) == ("hf://org/model", (512, 512))
    assert files.sent <= 16 << 10
    assert files.tokens == {None}


def test_a_revision_is_converted_and_a_file_is_loaded():
    with pytest.warns(UserWarning, match="not copied to the output: 'sub/'"):
        checkpoint.reshard("hf://org/model@refs%2Fpr%2F1", "out")
    assert_same(read("out"), ARRAYS)
    assert_same(checkpoint.load("hf://org/model/sub/a b.safetensors"), {"b": arange(2)})


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("hf://org/other", "there is no such model"),
        ("hf://org/model@v9", "has no such revision"),
        ("hf://org/model/absent", "hf://org/model has no absent"),
        ("hf://model", "write hf://org/model"),
    ],
)
def test_what_is_not_there_is_one_line(url, words, capsys):
    assert main(["inspect", url]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert words in line and TOKEN not in line


def test_the_hub_is_never_written():
    with refused("the hub is only read"):
        checkpoint.save("hf://org/model/new", ARRAYS)
