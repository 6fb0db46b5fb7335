"""A rule file as one side of a live move: ranks end up with what `reshard` writes for them."""

import numpy as np
import pytest

import layoutmath as lm
from layoutmath import checkpoint
from layoutmath.checkpoint import RuleLayouts
from tests.checkpoint.files import arange, assert_same, put, read_ranks, refused, write

MODEL = {"q": arange(16, 6, start=1), "k": arange(8, 6, start=100), "v": arange(8, 6, start=200)}
QKV = '{ fuse = ["q", "k", "v"], into = "qkv", sizes = [16, 8, 8] }'
GROUPED = '{ fuse = ["q", "k", "v"], into = "qkv", sizes = [16, 8, 8], groups = 4 }'
BY_HEAD = '[{ axis = "tp", parts = [16, 8, 8], unit = 4, uneven = "repeat" }]'
STACK = '{ rename = "k", into = "e0" }, { rename = "v", into = "e1" }, { stack = "e{n}", into = "e" }'


def shapes_of(arrays):
    return {name: array.shape for name, array in arrays.items()}


def rule_file(mesh, transforms, rule):
    return put("rules.toml", f"version = 2\nmesh = {{ {mesh} }}\ntransform = [{transforms}]\n[default]\n{rule}")


def assert_moves_as_files(side, model, path, *, views=None):
    """With `views`, no shard may be a copy."""
    checkpoint.reshard(write("model/model.safetensors", model).parent, "out", dst=path)
    for rank, expected in enumerate(read_ranks("out")):
        shards = {name: own.shard(model[name], rank) for name, own in side.layouts.items() if rank in own.mesh}
        assert_same(side.shards(expected, rank), shards)
        arrays = {name: np.zeros(shape, np.float32) for name, shape in side.local_shapes(rank).items()}
        with side.filling(arrays, rank) as out:
            for name, shard in shards.items():
                out[name][...] = shard
            assert not views or all(np.array_equal(arrays[name], expected[name]) for name in expected)
        assert_same(arrays, expected)


@pytest.mark.parametrize(
    ("mesh", "transforms", "rule", "views"),
    [
        ("tp = 2", QKV, f"dims = {BY_HEAD}", True),
        ("dp = 2, tp = 4", QKV, f"dims = {BY_HEAD}", True),
        ("tp = 3", QKV, 'dims = [{ axis = "tp", uneven = "pad" }]', True),  # cuts that fall inside the parts
        ("dp = 2, tp = 3", QKV, 'dims = [{ axis = "tp", uneven = "ceil" }, "dp"]', True),
        ("tp = 2", QKV, 'transpose = true\ndims = ["tp"]', True),
        ("tp = 2", GROUPED, 'dims = ["tp"]', False),
        ("tp = 2", '{ rotary_pairs = "q", head = 4 }, ' + QKV, f"dims = {BY_HEAD}", True),
        ("tp = 2", '{ rotary_halves = "q", head = 8 }, ' + GROUPED, 'dims = ["tp"]', False),
        ("tp = 4", '{ rotary_pairs = "q", head = 8 }', 'dims = ["tp"]', False),  # half a head for each
        ("ep = 2, tp = 3", STACK, 'dims = ["ep", { axis = "tp", uneven = "balanced" }]', True),
        ("tp = 2", '{ split = "q", into = ["a", "b"], groups = 2 }', 'dims = ["tp"]', False),
        ("tp = 2", '{ split = "q", into = ["a", "b"], dim = 1 }', 'dims = ["tp"]', False),
        ("tp = 2", '{ unstack = "k", into = "k{n}" }', 'dims = ["tp"]', False),
        ("tp = 2", '{ reshape = "q", from = [16, 6], to = [4, 4, 6] }', 'dims = [[], "tp"]', True),
        ("tp = 2", '{ transpose = "q" }, { reshape = "q", from = [6, 16], to = [96] }', 'dims = ["tp"]', True),
        ("tp = 4", '{ pad = "k", from = 8, to = 12 }', 'dims = ["tp"]', True),
        ("tp = 2", STACK + ', { transpose = "e", axes = [2, 0, 1] }', 'dims = ["tp"]', True),
        ("tp = 5", "", 'flat = { axis = "tp", uneven = "pad" }', True),
    ],
)
def test_every_transform_in_memory(mesh, transforms, rule, views):
    path = rule_file(mesh, transforms, rule)
    assert_moves_as_files(RuleLayouts(path, shapes_of(MODEL), "float32"), MODEL, path, views=views)


def test_shipped_rules_with_stages_experts_and_a_tied_embedding():
    config = '{"model_type": "qwen3_moe", "hidden_size": 6, "num_attention_heads": 2, "num_hidden_layers": 2, '
    put("model/config.json", config + '"num_experts": 2, "moe_intermediate_size": 8, "tie_word_embeddings": true}')
    model = {"model.embed_tokens.weight": MODEL["q"]}
    for layer, expert in np.ndindex(2, 2):
        model[f"model.layers.{layer}.mlp.experts.{expert}.up_proj.weight"] = MODEL["k"] + 10 * layer + expert
    side = RuleLayouts("pp=2,ep=2,tp=2", shapes_of(model), "float32", model="model")
    assert_moves_as_files(side, model, "pp=2,ep=2,tp=2", views=True)


def test_the_layouts_are_plain_ones_on_the_job_s_ranks():
    path = rule_file("tp = 2", '{ cast = "*", from = "float32", to = "bfloat16" }, ' + QKV, f"dims = {BY_HEAD}")
    side = RuleLayouts(path, shapes_of(MODEL), np.float32, ranks=[5, 3])
    assert side.layouts == dict.fromkeys("kqv", lm.Layout(lm.Mesh({"tp": 2}, ranks=[5, 3]), ("tp",)))
    assert side.dtypes == dict.fromkeys("kqv", "bfloat16")
    assert (side.local_shapes(3), side.local_shapes(0), side.shards({}, 0)) == ({"qkv": (16, 6)}, {}, {})


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({}, ["arrays lacks 'qkv'"]),
        ({"qkv": arange(16, 6), "o": arange(1)}, ["arrays has 'o'"]),
        ({"qkv": arange(32, 6)}, ["arrays['qkv'] has the shape (32, 6)", "(16, 6)"]),
    ],
)
def test_arrays_must_be_the_rank_s(arrays, words):
    side = RuleLayouts(rule_file("tp = 2", QKV, f"dims = {BY_HEAD}"), shapes_of(MODEL), "float32")
    with refused(*words):
        side.shards(arrays, 1)


@pytest.mark.parametrize(
    ("transforms", "rule", "words"),
    [
        ('{ trim = "q", from = 16, to = 12 }', "", ["'q'", "takes whole tensors"]),
        (QKV, 'flat = "tp"', ["'qkv'", "flat shards"]),
        ('{ reshape = "k", from = [8, 6], to = [16, 3] }', 'dims = [{ axis = "tp", cyclic = 3 }]', ["'k'", "no block"]),
    ],
)
def test_what_no_layout_can_say_is_refused(transforms, rule, words):
    with refused("rules.toml", *words):
        RuleLayouts(rule_file("tp = 2", transforms, rule), shapes_of(MODEL), "float32")
