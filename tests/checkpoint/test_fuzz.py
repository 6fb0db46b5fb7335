"""Any bytes give a result or a `LayoutError`. Valid files are damaged a little, so that a parser gets far into them."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import layoutmath as lm
from layoutmath import checkpoint
from tests.checkpoint.files import SAMPLES, arange, item, put, with_header, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ARRAYS = {"embed": arange(5, 2), "layers.0.w": arange(2, 4), "layers.1.w": arange(2, 4)}
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    1 << 40,
    1 << 70,
    1.5,
    "",
    "tp",
    "a/../b",
    "\ud800",
    [],
    [[]],
    [-1],
    [0, 0],
    {},
    {"": []},
]
ODD_TOML = [
    "-1",
    "0",
    "7",
    "1.5",
    "true",
    '""',
    '"tp"',
    '"pp"',
    '"*"',
    '"{layer}"',
    "[]",
    "[[]]",
    "{}",
    "1979-05-27",
    "9" * 19,
]
ITEMS = {"0-embed": item([2], [0, -1], param_split_shape=[1, 4]), "1-layers.0.w": item([1, 2], [-1, -1], -1, field=1)}


def damaged_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 6))):
        at = rng.randrange(len(data) + 1)
        other = rng.choice(
            (rng.randbytes(1), rng.randbytes(4), b"\xff" * 9, b"\0", b"", data[rng.randrange(at + 1) :][:9])
        )
        data[at : at + rng.choice((len(other), len(other), 1, 0, len(data)))] = other
    return bytes(data)


def damaged_tree(rng, value):
    if not value or not isinstance(value, dict | list) or rng.random() < 0.15:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = damaged_tree(rng, value[key])
    return value


def damaged_json(rng, data):
    return json.dumps(damaged_tree(rng, json.loads(data))).encode()


def damaged_header(rng, data):
    end = 8 + int.from_bytes(data[:8], "little")
    return with_header(damaged_json(rng, data[8:end]), data[end:])


def damaged_toml(rng, data):
    token = rng.choice(list(re.finditer(rb'"[^"]*"|-?\d+|true|\[[^][\n]*\]', data)))
    return data[: token.start()] + rng.choice(ODD_TOML).encode() + data[token.end() :]


def make(kind):
    """A valid file of this kind, and the arguments of a conversion that reads it."""
    match kind:
        case "a.safetensors":
            return write(kind, ARRAYS, metadata={"crc_num": "1", "embed": "Int4"}), {"source": kind}
        case "a.ckpt":
            return write(kind, {**ARRAYS, "note": "text"}, crc=True, entry_bytes=24), {"source": kind}
        case "s.json" | "s.ckpt":
            checkpoint.Strategy(ITEMS).write(kind)
            return Path(kind), {"source": write("a.ckpt", ARRAYS), "dst": kind}
        case "rules.toml":
            return put(kind, (SAMPLES / "rules-v1.toml").read_bytes()), {"source": write("a.ckpt", ARRAYS), "dst": kind}
        case "model.safetensors.index.json":
            write("a/w.safetensors", ARRAYS)
            return put(f"a/{kind}", json.dumps({"weight_map": dict.fromkeys(ARRAYS, "w.safetensors")})), {"source": "a"}
        case "DCP_SHARDING_INFO":
            info = json.dumps({name: {"saved_offsets": [0, 0]} for name in ARRAYS})
            return write("a/shard-1-model-1-of-1.safetensors", ARRAYS, metadata={kind: info}), {"source": "a"}
    shutil.copytree(SAMPLES / ("manifest-v1" if kind == "layoutmath.json" else "distcp"), "a")
    return Path("a", kind), {"source": "a"}


@pytest.mark.parametrize(
    ("kind", "damages"),
    [
        ("a.safetensors", [damaged_bytes, damaged_header]),
        ("a.ckpt", [damaged_bytes]),
        ("s.json", [damaged_bytes, damaged_json, damaged_json]),
        ("s.ckpt", [damaged_bytes]),
        ("rules.toml", [damaged_bytes, damaged_toml, damaged_toml]),
        ("model.safetensors.index.json", [damaged_bytes, damaged_json]),
        ("DCP_SHARDING_INFO", [damaged_bytes, damaged_header]),
        ("layoutmath.json", [damaged_bytes, damaged_json, damaged_json]),
        (".metadata", [damaged_bytes]),
        ("__0_0.distcp", [damaged_bytes]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.hypothesis
def test_damaged_files(kind, damages):
    path, arguments = make(kind)
    valid = path.read_bytes()
    assert checkpoint.reshard(output="out", dry_run=True, **arguments).tensors

    @settings(deadline=5000)
    @given(st.randoms(use_true_random=True))
    def check(rng):
        with path.open("r+b") as file:
            file.write(rng.choice(damages)(rng, valid))
            file.truncate()
        with contextlib.suppress(lm.LayoutError):
            checkpoint.reshard(output="out", dry_run=True, threads=1, **arguments)

    check()
