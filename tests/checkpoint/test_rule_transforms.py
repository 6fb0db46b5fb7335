"""The transforms of rule files, each against NumPy and with its inverse."""

import os

import numpy as np
import pytest

import layoutmath as lm
from layoutmath import checkpoint
from tests.checkpoint.files import BFLOAT16, arange, assert_same, put, read, read_ranks, refused, write, write_ranks


def rule_file(*steps, rest="", name="rules.toml"):
    return put(name, "version = 2\n" + rest + "".join(f"\n[[transform]]\n{step}" for step in steps))


def converted(arrays, *steps, **options):
    """The transformed arrays. The same file must undo them."""
    path = rule_file(*steps)
    checkpoint.reshard(write("a.safetensors", arrays), "out", dst=path, overwrite=True, **options)
    assert_same(checkpoint.load("out", src=path), arrays)
    return read("out")


Q, K, V = arange(8, 3), arange(4, 3, start=100), arange(4, 3, start=200)
QKV = 'fuse = ["*q.*", "*k.*", "*v.*"]\ninto = "*qkv.*"\nsizes = [8, 4, 4]'
CUBE = arange(2, 3, 4)
MODEL = {"q": Q, "k": K, "v": V, "e1": K, "w": K.astype("int8"), "w_scale": arange()}


@pytest.mark.parametrize(
    ("step", "before", "after"),
    [
        (QKV, {"q.w": Q, "k.w": K, "v.w": V, "other": V}, {"qkv.w": np.vstack([Q, K, V]), "other": V}),
        (
            QKV + "\ngroups = 2",
            {"q.w": Q, "k.w": K, "v.w": V},
            {"qkv.w": np.vstack([Q[:4], K[:2], V[:2], Q[4:], K[2:], V[2:]])},
        ),
        ('fuse = ["k", "v"]\ninto = "kv"\ndim = -1', {"k": K, "v": V}, {"kv": np.hstack([K, V])}),
        ('split = "w"\ninto = ["a", "b"]\ndim = 1\nsizes = [1, 2]', {"w": CUBE}, {"a": CUBE[:, :1], "b": CUBE[:, 1:]}),
        ('stack = "e.{n}.*"\ninto = "e.*"', {"e.1.w": V, "e.0.w": K}, {"e.w": np.stack([K, V])}),
        ('unstack = "e"\ninto = "e{n}"\ncount = 2', {"e": CUBE}, {"e0": CUBE[0], "e1": CUBE[1]}),
        ('rotary_pairs = "q"\nhead = 4', {"q": Q}, {"q": Q[[0, 2, 1, 3, 4, 6, 5, 7]]}),
        ('rotary_halves = "q"\nhead = 8', {"q": Q[:, 0]}, {"q": Q[[0, 2, 4, 6, 1, 3, 5, 7], 0]}),
        ('transpose = "w"\naxes = [2, 0, 1]', {"w": CUBE}, {"w": CUBE.transpose(2, 0, 1)}),
        ('transpose = "w"\ninto = "t"', {"w": Q}, {"t": Q.T}),
        ('reshape = "w"\nfrom = [2, -1, 4]\nto = [-1, 2]', {"w": CUBE}, {"w": CUBE.reshape(12, 2)}),
        ('pad = "w"\ndim = 1\nfrom = 3\nto = 5', {"w": K}, {"w": np.pad(K, [(0, 0), (0, 2)])}),
        ('cast = "*"\nfrom = "float32"\nto = "bfloat16"', {"w": K}, {"w": arange(4, 3, start=100, dtype=BFLOAT16)}),
        ('rename = "a.*"\ninto = "b.*"\nwhen = "has(\'*.w\')"', {"a.w": K}, {"b.w": K}),
    ],
    ids=lambda value: value.split("\n")[0] if isinstance(value, str) else "",
)
def test_each_kind_and_its_inverse(step, before, after):
    assert_same(converted(before, step), after)


def test_a_chain_runs_in_the_pass_that_splits_and_in_little_memory():
    gate, up = arange(3, 2, 128, 64), arange(3, 2, 128, 64, start=10**6)
    arrays = {
        f"layers.{layer}.experts.{expert}.{name}": matrices[layer, expert]
        for name, matrices in {"gate": gate, "up": up}.items()
        for layer, expert in np.ndindex(3, 2)
    }
    path = rule_file(
        'fuse = ["*.gate", "*.up"]\ninto = "*.fc1"',
        'stack = "*.experts.{expert}.fc1"\ninto = "*.fc1"',
        'stack = "layers.{layer}.fc1"\ninto = "fc1"',
        'rename = "fc1"\ninto = "decoder.fc1"',
        rest='mesh = { ep = 2, tp = 2 }\ndefault.dims = [[], "ep", { axis = "tp", parts = 2 }]',
    )
    checkpoint.reshard(write("a.safetensors", arrays), "out", dst=path, memory="64KiB")
    assert_same(read_ranks("out")[3], {"decoder.fc1": np.concatenate([gate[:, 1:, 64:], up[:, 1:, 64:]], axis=2)})
    os.remove("out/layoutmath.json")
    assert_same(checkpoint.load("out", src=path, memory="64KiB"), arrays)


def test_what_is_asked_for_or_skipped_goes_by_the_restored_names():
    path = rule_file(QKV, rest='mesh.tp = 2\ndefault.dims = [{ axis = "tp", parts = [8, 4, 4] }]')
    write_ranks("a", [{"qkv.w": np.vstack([np.split(part, 2)[rank] for part in (Q, K, V)])} for rank in (0, 1)])
    assert_same(checkpoint.load("a", src=path, skip=["k.*"]), {"q.w": Q, "v.w": V})
    assert_same(checkpoint.load("a", {"k.w": lm.Layout(lm.Mesh({"p": 2}), ("p",))}, src=path, rank=1), {"k.w": K[2:]})


def training_state(parameters):
    state = {}
    for name, array in parameters.items():
        state |= {f"model.{name}": array, f"optimizer.state.{name}.exp_avg": -array}
        state[f"optimizer.state.{name}.step"] = arange(start=7)
    return state


@pytest.mark.parametrize(
    ("step", "before", "after"),
    [
        ('fuse = ["model.k", "model.v"]\ninto = "model.kv"', {"k": K, "v": V}, {"kv": np.vstack([K, V])}),
        ('stack = "*e.{n}"\ninto = "*all"', {"e.0": K, "e.1": V}, {"all": np.stack([K, V])}),
    ],
)
def test_optimizer_state_follows(step, before, after):
    assert_same(converted(training_state(before), step), training_state(after))


def test_an_optimizer_s_groups_name_the_new_parameters():
    groups = "optimizer.param_groups.0.params"
    checkpoint.save("a", {**training_state({"k": K, "v": V, "w": Q}), groups: ["k", "v", "w"]})
    path = rule_file('fuse = ["*k", "*v"]\ninto = "*both"')
    checkpoint.reshard("a", "b", dst=path)
    assert checkpoint.load("b")[groups] == ["both", "w"]
    assert checkpoint.load("b", src=path)[groups] == ["k", "v", "w"]


def test_parameters_of_different_ages_are_not_fused_with_their_state():
    state = training_state({"k": K, "v": V}) | {"optimizer.state.v.step": arange(start=8)}
    with refused("k.step", "v.step", "differ"):
        converted(state, 'fuse = ["*k", "*v"]\ninto = "*both"')
    assert not os.path.exists("out")


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ('fuse = ["k", "x"]\ninto = "y"', ["there is 'k', but no 'x'"]),
        ('fuse = ["k", "q"]\ninto = "y"', ["'k' should have the shape (6, 3), not (4, 3)"]),
        ('fuse = ["k", "v"]\ninto = "q"', ["two tensors", "'q'"]),
        ('split = "q"\ninto = ["a", "b"]\nsizes = [4, 3]', ["sizes [4, 3]", "have 8"]),
        ('stack = "e{n}"\ninto = "e"', ["there is 'e1', but no 'e0'"]),
        ('unstack = "q"\ninto = "q{n}"\ncount = 2', ["should be 2 in the stack, not 8"]),
        ('stack = "e*"\ninto = "e"', ["one more placeholder"]),
        ('rename = "k*"\ninto = "x"', ["so that it can be undone"]),
        ('rotary_pairs = "k"\nhead = 8', ["4 rows are not whole heads"]),
        ('reshape = "k"\nfrom = [3, 4]\nto = [12]', ["should be (3, 4), not (4, 3)"]),
        ('reshape = "k"\nto = [12]', ["reshape needs from"]),
        ('cast = "k"\nfrom = "float16"\nto = "float32"', ["should be float16, not float32"]),
        ('transpose = "w"', ["'w' from its scales", "--dequantize"]),
        ('rename = "k"\nfuse = "k"', ["exactly one of"]),
    ],
)
def test_mistakes_are_named(step, words):
    with refused("rules.toml", "transform 1", *words):
        converted(MODEL, step)


def test_a_transform_that_finds_nothing_is_named():
    with pytest.warns(UserWarning, match="transform 1 finds no tensor like 'typo'"):
        checkpoint.reshard(write("a.safetensors", MODEL), "out", dst=rule_file('rename = "typo"\ninto = "b"'))
