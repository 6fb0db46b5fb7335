import argparse
import collections
import dataclasses
import enum
import pathlib
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from layoutmath import LayoutError
from layoutmath.checkpoint.formats.containers import pickles
from layoutmath.checkpoint.formats.containers.pickles import Call, Global

PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
KEYS = st.recursive(SCALARS, lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=2), max_leaves=3)
PLAIN = st.recursive(
    KEYS | st.sets(KEYS, max_size=3),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=10,
)


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Node:
    parent: object = None
    children: list = dataclasses.field(default_factory=list)


class Settings(dict):
    pass


def size_of(value):
    """Walks all of a loaded value, with no care for depth, sharing or cycles."""
    if isinstance(value, Call):
        return 1 + sum(map(size_of, (value.arguments, value.state, value.items)))
    if isinstance(value, dict):
        return 1 + sum(map(size_of, [*value, *value.values()]))
    return 1 + (sum(map(size_of, value)) if isinstance(value, list | tuple | set | frozenset) else 0)


@given(PLAIN, st.sampled_from(PROTOCOLS))
def test_plain_values_come_back_as_pickle_gives_them(value, protocol):
    assert pickles.load(pickle.dumps([value, value], protocol)) == [value, value]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_what_trainers_put_into_checkpoints(protocol):
    ordered = collections.OrderedDict(a=1)
    ordered._metadata = {"": {"version": 1}}
    arrays = [np.arange(6, dtype=">i4").reshape(2, 3), np.asfortranarray(np.eye(2, 3)), np.zeros((0, 2), bool)]
    values = [
        (ordered, {"a": 1}),
        (collections.defaultdict(list, b=[2]), {"b": [2]}),
        (collections.Counter({30: 1}), {30: 1}),
        (argparse.Namespace(lr=0.1), {"lr": 0.1}),
        (Settings(depth=2), {"depth": 2}),
        (pathlib.PurePosixPath("/data/run"), "/data/run"),
        (np.float32(0.5), 0.5),
        (np.bool_(True), True),
        (bytearray(b"\xff"), b"\xff"),
    ]
    saved = [[value for value, _ in values], arrays, Colour.RED, np.array([None])]
    got, got_arrays, colour, objects = pickles.load(pickle.dumps(saved, protocol))
    assert list(map(pickles.simplify, got)) == [plain for _, plain in values]
    assert [pickles.simplify(array).tolist() for array in got_arrays] == [array.tolist() for array in arrays]
    assert "Colour" in colour.name
    assert pickles.simplify(objects) is objects


def test_nothing_is_imported_or_called():
    call = pickles.load(b"cantigravity\nfly\n(Vnow\ntR.")
    assert (call.name, call.arguments) == ("antigravity.fly", ("now",))
    assert pickles.load(b"cos\nsystem\n.") == Global("os.system")
    assert "antigravity" not in sys.modules


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_instance_that_its_children_refer_to_is_empty_inside_them(protocol):
    root = Node()
    root.children.append(Node(root))
    first, again = pickles.load(pickle.dumps([root, root], protocol))
    [child] = pickles.attributes(first)["children"]
    assert again is first
    assert pickles.attributes(child)["parent"].name == first.name
    assert pickles.attributes(pickles.attributes(child)["parent"]) == {}


def doubled(times):
    value = ()
    for _ in range(times):
        value = (value, value)
    return value


def holding_itself():
    value = {}
    value["self"] = [value]
    return value


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"N" + b"\x85" * 10**6 + b".", "nested deeper"),
        (b"]" * 10**4 + b"a" * 9999 + b".", "nested deeper"),
        (b"(" * 10**6, "nested deeper"),
        (pickle.dumps(doubled(100)), "repeats"),
        (pickle.dumps(["x" * 10**5] * 10**4), "repeats"),
        (b"}" + pickle.dumps(doubled(100), 2)[2:-1] + b"Ns.", "repeats"),
        (pickle.dumps(holding_itself()), "contains itself"),
        (b"]q\x000h\x00Na.", "finished object"),
        (b"Nr\xff\xff\xff\x7f.", "out of order"),
        (b"\x8e" + b"\xff" * 8, "truncated"),
        (b"cbuiltins\nbytearray\nJ\xff\xff\xff\x7f\x85R.", "damaged"),
        (pickle.dumps(1 << 10**5), "integer past the limit"),
        (b"NNa.", "damaged"),
        (b"NNNs.", "damaged"),
        (b"N(N\x90.", "damaged"),
        (b"", "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_pickle_that_would_cost_more_than_its_size_is_refused(data, message):
    tracemalloc.start()
    try:
        with pytest.raises(LayoutError, match=message):
            pickles.load(data)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


WORDS = [bytes([opcode]) for opcode in b"()]}Ntlaedsub0RQo1\x81\x85\x86\x87\x8f\x90\x91\x92\x93\x94"]
WORDS += [b"h\0", b"h\1", b"h\2", b"K\1", b"\x8c\1a", b"cm\nC\n", b"ccollections\nOrderedDict\n", b"ctorch\nSize\n"]
WORDS += [b"cbuiltins\nset\n", b"ccopyreg\n_reconstructor\n", b"cbuiltins\ngetattr\n"]


@pytest.mark.filterwarnings("ignore:invalid .*escape")
def test_any_opcodes_give_a_value_that_can_be_walked_or_a_refusal():
    random = np.random.default_rng(0)
    valid = [pickle.dumps([Node(Settings(a=np.ones(2))), {1, 2}, b"x", 2**70], protocol) for protocol in PROTOCOLS]
    loaded = 0
    for trial in range(6_000):
        if trial % 2:
            data = b"]\x94}\x94cm\nC\n)R\x94" + b"".join(WORDS[at] for at in random.integers(len(WORDS), size=5)) + b"."
        else:
            damaged = bytearray(valid[trial // 2 % len(valid)])
            damaged[random.integers(len(damaged))] = random.integers(256)
            data = bytes(damaged)
        try:
            value = pickles.load(data)
        except LayoutError:
            continue
        loaded += 1
        assert size_of(value) < 1000
        pickles.simplify(value)
    assert loaded > 600
