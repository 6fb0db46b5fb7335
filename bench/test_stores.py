"""Checkpoints in a bucket of SeaweedFS on loopback, which shares the cores with its clients. It takes 8 GB of disk."""

import shlex
import shutil
import subprocess

import pytest

from bench.processes import LAYOUTMATH, best_of
from bench.test_checkpoint import make_source
from bench.test_checkpoint_scale import make_experts
from layoutmath import checkpoint
from tests.checkpoint.stores import buckets, servers


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """rclone knows it as `weed:bucket`."""
    (tmp_path / "server").mkdir()
    with servers.seaweedfs(tmp_path / "server") as port, buckets.serving(port) as served:
        remote = {"TYPE": "s3", "PROVIDER": "SeaweedFS", "ENDPOINT": f"http://127.0.0.1:{port}"}
        for name, value in (remote | {"ACCESS_KEY_ID": servers.KEY, "SECRET_ACCESS_KEY": servers.SECRET}).items():
            monkeypatch.setenv(f"RCLONE_CONFIG_WEED_{name}", value)
        monkeypatch.setenv("RCLONE_CONFIG", "")
        yield buckets.new_folder(*served, monkeypatch)
    shutil.rmtree(tmp_path)


def test_beside_rclone(bucket, tmp_path, report, monkeypatch):
    """Each run writes to a new folder, which is named for its shell."""
    rclone = servers.program("rclone")
    buckets.use(bucket.proxy.upstream, monkeypatch)
    make_source(tmp_path, 1)
    subprocess.run([rclone, "copy", tmp_path / "tp2", "weed:bucket/tp2"], check=True)
    ours, peer = best_of(
        tmp_path,
        ["sh", "-c", f"{shlex.join(LAYOUTMATH)} reshard s3://bucket/tp2 s3://bucket/ours-$$ --to rules.toml:tp=3"],
        ["sh", "-c", "rclone copy weed:bucket/tp2 out && rclone copy out weed:bucket/peer-$$"],
        rounds=2,
    )
    written = next(name for name in bucket.client.list_with_delimiter()["common_prefixes"] if "ours" in name)
    checkpoint.verify(tmp_path / "tp2", f"s3://bucket/{written}")
    work = "reshard 1 GB from bucket to bucket, tp2 to tp3"
    report(work, ours.seconds, peer.seconds, beside="rclone's download and upload", at_most=1.5)
    report(f"{work}: peak memory", ours.peak, (256 + 80) << 20, beside="--memory plus 80 MiB", at_most=1, unit="bytes")


def test_requests_for_many_small_tensors(bucket, tmp_path, report):
    make_experts(tmp_path)
    url = bucket.upload(tmp_path / "model", "model")
    count = len(checkpoint.load(url))
    work = f"load {count:,} small tensors in 60 files from a bucket"
    report(work, len(bucket.proxy.requests), 1000, beside="the limit", at_most=1, unit="requests")
