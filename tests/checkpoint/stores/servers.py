"""S3 servers on loopback, and the settings that keep every client there."""

import contextlib
import http.client
import json
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

KEY, SECRET = "dummy-key-id-7f3a", "dummy-secret-91c2"


def settings(port):
    """Environment variables. Clients that look for an instance's credentials are told not to, or sent here too."""
    endpoint = f"http://127.0.0.1:{port}"
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_METADATA_ENDPOINT": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def request(port, method, target, body=b""):
    """The status and the body of the answer to a request that is not signed."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request(method, target, body)
        response = connection.getresponse()
        return response.status, response.read()


@contextlib.contextmanager
def _serving(command, port, folder):
    """From when the server can store an object in the bucket `bucket`."""
    log = Path(folder, "server.log")
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, cwd=folder) as server:
        try:
            deadline = time.monotonic() + 90
            while not _stores(port):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield port
        finally:
            server.kill()


def _stores(port):
    """SeaweedFS stalls on its second object, until it has been up for 20 seconds."""
    with contextlib.suppress(OSError):
        request(port, "PUT", "/bucket")
        return all(request(port, "PUT", f"/bucket/ready-{n}", b"yes")[0] == 200 for n in range(2))
    return False


def moto(folder):
    [port] = free_ports(1)
    return _serving([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port, folder)


def program(name):
    return shutil.which(name) or pytest.skip(f"there is no {name}; `make servers` installs it, with micromamba")


@contextlib.contextmanager
def seaweedfs(folder):
    """It checks the signatures of the requests that have one."""
    rights = ["Admin", "Read", "Write", "List", "Tagging"]
    user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": rights}
    Path(folder, "users.json").write_text(json.dumps({"identities": [user, {"name": "anonymous", "actions": rights}]}))
    options = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(options))
    command = [
        *(program("weed"), "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-s3", "-s3.config=users.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.socket"),
        *("-filer.localSocket=filer.socket", "-volume.max=100"),
        *(f"{option}={port}" for option, port in zip(options, ports, strict=True)),
    ]
    try:
        with _serving(command, ports[0], folder):
            yield ports[0]
    finally:
        for port in ports:
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()
