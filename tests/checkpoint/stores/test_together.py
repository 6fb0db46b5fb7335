"""Each written format, with a cast, has the same bytes from ranks, from a resumed run and in a bucket."""

import json

import pytest

from layoutmath import checkpoint
from layoutmath.checkpoint.formats import WRITTEN
from layoutmath.checkpoint.sinks import journal
from tests.checkpoint import megatron_files, small_models
from tests.checkpoint.stores.buckets import contents
from tests.checkpoint.test_megatron import LLAMA, STATES, WEIGHTS
from tests.mpi.launch import run_python

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

_JOB = """
import json, sys, warnings
from layoutmath import checkpoint, mpi
warnings.simplefilter("ignore")
comm = mpi.Communicator()
for output in sys.argv[3:]:
    checkpoint.reshard(sys.argv[1], output, comm=comm, **json.loads(sys.argv[2]))
"""


class Stop(Exception):
    pass


def stop_halfway(done, total):
    if 2 * done > total:
        raise Stop


@pytest.mark.parametrize("format", WRITTEN)
def test_every_way_to_convert_gives_the_same_bytes(bucket, format, monkeypatch):
    monkeypatch.setattr(journal, "LEAST_STAGE", 1)
    megatron_files.save("run", WEIGHTS, LLAMA, tp=2, pp=2, states=STATES)
    small_models.save("base", LLAMA)
    bucket.upload("run", "run")
    options = {"format": format, "dtype": "bfloat16", "model": "base", "dst": "tp=2" if format == "vllm" else None}
    checkpoint.reshard("run", "alone", **options)

    for output in ("resumed", bucket / "resumed"):
        with pytest.raises(Stop):
            checkpoint.reshard("run", output, resume=True, progress=stop_halfway, **options)
        checkpoint.reshard("run", output, resume=True, **options)
    assert bucket.contents("resumed") == contents("alone")
    checkpoint.reshard(bucket / "run", bucket / "resumed", overwrite=True, **options)
    run_python(2, "-c", _JOB, "run", json.dumps(options), "shared", bucket / "shared")

    for name in ("resumed", "shared"):
        assert contents(name) == bucket.contents(name) == contents("alone")
    checkpoint.verify("alone", bucket / "shared")
