"""All the tests of buckets against a real S3 server, and commands that are killed at random moments."""

import os
import random
import subprocess
import sys
import threading

import pytest

from layoutmath import checkpoint
from tests.checkpoint.files import put, write
from tests.checkpoint.stores import buckets, servers
from tests.checkpoint.stores.test_buckets import *  # noqa: F403
from tests.checkpoint.stores.test_buckets import RULES, noise


@pytest.fixture(scope="module")
def seaweedfs(tmp_path_factory):
    with servers.seaweedfs(tmp_path_factory.mktemp("weed")) as port, buckets.serving(port) as served:
        yield served


@pytest.fixture
def bucket(seaweedfs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return buckets.new_folder(*seaweedfs, monkeypatch)


def run_until(bucket, requests, *words, since=""):
    """The command gets SIGKILL when so many requests have written, from the first to `since`. True if it ended."""
    lock, counted = threading.Lock(), []
    with subprocess.Popen([sys.executable, "-m", "layoutmath", *words, "--quiet"], stderr=subprocess.PIPE) as process:

        def count(request):
            with lock:
                if request.writes and (counted or since in request.target):
                    counted.append(request)
                if len(counted) == requests:
                    process.kill()

        bucket.proxy.after = count
        message = process.communicate(timeout=100)[1]
    bucket.proxy.reset()
    assert process.returncode in (0, -9), message
    return process.returncode == 0


def test_after_a_kill_at_any_moment_one_checkpoint_is_whole(bucket):
    steps = [{"a": noise(1024, 2800, seed=seed), "b": noise(5, seed=seed)} for seed in range(2)]
    for number, arrays in enumerate(steps):
        write(f"{number}.safetensors", arrays)
    checkpoint.reshard("0.safetensors", bucket / "out")
    chance, current, outcomes = random.Random(os.environ.get("LAYOUTMATH_TEST_SEED", "0")), 0, set()
    for since in ("", "files/layoutmath.json") * 4:  # the second is the last before the new one takes over
        source, options = f"{1 - current}.safetensors", ("--to", put("rules.toml", RULES), "--overwrite")
        ended = run_until(bucket, chance.randint(1, 12), "reshard", source, bucket / "out", *options, since=since)
        loaded = checkpoint.load(bucket / "out")
        [found] = [at for at, own in enumerate(steps) if all((loaded[name] == own[name]).all() for name in own)]
        assert found != current or not ended
        outcomes.add((ended, found != current))
        current = found
    assert {(False, False), (False, True)} <= outcomes


def test_a_conversion_that_is_killed_again_and_again_ends(bucket):
    """No one run gets far enough."""
    write("source.safetensors", {f"w{number}": noise(1 << 20, seed=number) for number in range(24)})
    words = "reshard", "source.safetensors", bucket / "out", "--max-file-size", "4M", "--memory", "16M", "--resume"
    for attempt in range(8):  # noqa: B007
        run_until(bucket, 22, *words)
        if ".layoutmath-run/claim.json" not in bucket.names("out"):
            break
    assert attempt > 0
    checkpoint.verify("source.safetensors", bucket / "out")
