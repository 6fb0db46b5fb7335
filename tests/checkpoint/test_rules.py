"""Rule files, ours and the user's."""

import itertools
import json
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layoutmath as lm
from layoutmath import checkpoint
from layoutmath.checkpoint.sharding.language.patterns import Pattern, PatternList
from tests.checkpoint.files import (
    BFLOAT16,
    arange,
    assert_same,
    item,
    lists,
    put,
    read,
    read_ranks,
    refused,
    write,
    write_ranks,
)


def split(arrays, rules):
    """Each rank's arrays. They must merge back, by the manifest and by the rules alike."""
    checkpoint.reshard(write("model/model.safetensors", arrays).parent, "out", dst=rules)
    assert_same(checkpoint.load("out"), arrays)
    os.remove("out/layoutmath.json")
    assert_same(checkpoint.load("out", src=rules), arrays)
    return read_ranks("out")


def rules(text):
    return put("rules.toml", text)


@pytest.mark.parametrize(
    ("text", "dims", "options"),
    [
        ('dims = ["tp"]', ("tp",), {}),
        ('dims = [[], ["tp", "dp"]]', (None, ("tp", "dp")), {}),
        (
            'dims = [{axis = ["dp", "tp"], uneven = "balanced", unit = 2}]',
            (lm.Cut(("dp", "tp"), uneven="balanced", unit=2),),
            {},
        ),
        ('dims = [{axis = "tp", uneven = "ceil", unit = 8}]', (lm.Cut("tp", uneven="ceil", unit=8),), {}),
        ('dims = [{axis = "tp", sizes = [0, "n - 1", 1]}]', (lm.Cut("tp", sizes=(0, 11, 1)),), {}),
        ('dims = [{axis = "tp", parts = [9, 3]}]', (lm.Cut("tp", parts=(9, 3)),), {}),
        ('dims = [{axis = "tp", parts = 2}]', (lm.Cut("tp", parts=2),), {}),
        ('dims = [{axis = "tp", zigzag = true}]', (lm.Cut("tp", zigzag=True),), {}),
        (
            'dims = [[{interleave = [2, 2], groups = 2, blocks = 3}, "dp"]]',
            ((lm.Interleave((2, 2), 2, blocks=3), "dp"),),
            {},
        ),
        ('dims = [{axis = "dp", cyclic = 5}]', (lm.Cut("dp", cyclic=5),), {}),
        ('dims = [{axis = ["dp", "tp"], ways = 2}]', (lm.Cut(("dp", "tp"), ways=2),), {}),
        (
            'dims = [{axis = "tp", unit = "n", uneven = "repeat"}]\nshape = ["n", -1]',
            (lm.Cut("tp", unit=12, uneven="repeat"),),
            {},
        ),
        ('dims = [[{interleave = [6, 6], groups = 3}, "dp"]]', ((lm.Interleave((6, 6), 3), "dp"),), {}),
        (
            'dims = ["dp"]\nflat = {axis = "tp", unit = 5, uneven = "pad"}\nshape = [12, 6]',
            ("dp",),
            {"flat": lm.Cut("tp", unit=5, uneven="pad")},
        ),
    ],
)
def test_every_option_of_a_cut(text, dims, options):
    array, layout = arange(12, 6, start=1), lm.Layout(lm.Mesh({"dp": 2, "tp": 3}), dims, **options)
    ranks = split(
        {"w": array}, rules(f'[mesh]\ndp = 2\ntp = 3\n[values]\nn = "dp * (tp + 3)"\n[[rule]]\nmatch = "w"\n{text}')
    )
    for rank, found in enumerate(ranks):
        assert_same(found, {"w": layout.shard(array, rank)})


def test_ghost_cells_are_loaded_but_never_stored():
    array, framed = arange(12, 6, start=1), rules('[mesh]\np = 3\n[default]\ndims = [{axis = "p", halo = [1, 2]}]')
    source = write("model/model.safetensors", {"w": array}).parent
    assert_same(checkpoint.load(source, dst=framed, rank=1), {"w": array[3:10]})
    with pytest.raises(lm.LayoutError, match="no ghost cells"):
        checkpoint.reshard(source, "out", dst=framed)


def test_grouped_qkv_to_sections_with_repeated_heads():
    rows = np.repeat(arange(16, 1, dtype=BFLOAT16), 4, axis=1)  # q0 q1 k0 v0 q2 q3 k1 v1, two rows each
    write_ranks("grouped", [{"qkv": part} for part in np.split(rows, 4)])
    grouped = put("grouped.toml", '[mesh]\ntp = 4\n[default]\ndims = [[{interleave = [8, 4, 4], groups = 2}, "tp"]]')
    sections = rules(
        '[mesh]\ntp = 4\n[default]\ndims = [{axis = "tp", parts = [8, 4, 4], unit = 2, uneven = "repeat"}]'
    )
    checkpoint.reshard("grouped", "out", src=grouped, dst=sections)
    expected = [[0, 1, 4, 5, 6, 7], [2, 3, 4, 5, 6, 7], [8, 9, 12, 13, 14, 15], [10, 11, 12, 13, 14, 15]]
    assert [rank["qkv"][:, 0].tolist() for rank in read_ranks("out")] == expected
    checkpoint.reshard("out", "back", dst=grouped)
    assert np.concatenate([rank["qkv"] for rank in read_ranks("back")]).tolist() == rows.tolist()


@pytest.mark.parametrize("columns", [4, 6])
def test_transposition_is_seen_in_the_values(columns):
    weight = arange(4, columns)
    write_ranks("a", [{"w": part} for part in np.split(weight, 2, axis=1)])
    by_input = put("a.toml", '[mesh]\ntp = 2\n[default]\ndims = [[], "tp"]')
    checkpoint.reshard("a", "b", src=by_input, dst=rules('[default]\ntranspose = true\nrename = "*.T"'))
    assert_same(read("b"), {"w.T": weight.T})
    assert_same(checkpoint.load("b"), {"w": weight})


def test_transpositions_on_both_sides_compose():
    array = arange(2, 3, 4)
    assert_same(
        split({"w": array}, rules('[mesh]\ntp = 2\n[default]\ntranspose = [2, 0, 1]\ndims = ["tp"]'))[1],
        {"w": array.transpose(2, 0, 1)[2:]},
    )
    checkpoint.reshard("out", "other", src="rules.toml", dst=put("other.toml", "[default]\ntranspose = [0, 2, 1]"))
    assert_same(read("other"), {"w": array.transpose(0, 2, 1)})


def test_quantisation_blocks_are_kept_whole_with_their_scales():
    text = """
    uneven = "ceil"
    [mesh]
    tp = 2
    [[rule]]
    match = "scale"
    dims = [[], "tp"]
    [default]
    dims = [[], {axis = "tp", unit = 128}]
    """
    ranks = split({"w": arange(2, 384, dtype=np.uint8), "scale": arange(1, 3)}, rules(text))
    assert [(rank["w"].shape[1], rank["scale"].tolist()) for rank in ranks] == [(256, [[0, 1]]), (128, [[2]])]


PIPELINE = """
[mesh]
tp = 1
pp = 2
[pipeline]
layers = 8
chunks = 2
local = true
[[rule]]
match = "layers.{layer}.*"
"""
LAYERS = {f"layers.{layer}.w": np.full((2, 2), layer) for layer in range(8)}


@pytest.mark.parametrize(
    ("more", "names"),
    [
        ("", [f"layers.{local}.w" for local in range(4)]),
        ('rename = "model{chunk}.{layer}.*"', ["model0.0.w", "model0.1.w", "model1.0.w", "model1.1.w"]),
    ],
)
def test_layers_are_numbered_within_their_stage_or_chunk(more, names):
    ranks = split(LAYERS, rules(PIPELINE + more))
    assert [[rank[name][0, 0] for name in names] for rank in ranks] == [[0, 1, 4, 5], [2, 3, 6, 7]]


def test_local_numbers_never_pass_for_global_ones():
    split(LAYERS, rules(PIPELINE))
    with refused("rank_0", "'layers.2.w'", "no such name on stage 0", "local = true"):
        checkpoint.reshard("out", "merged", src=rules(PIPELINE.replace("local = true", "")))
    with refused("has 12 layers, but no tensor is of layer 7, 8, 10, 11"):
        checkpoint.reshard("out", "merged", src=rules(PIPELINE.replace("= 8", "= 12")))
    with refused("'layers.0.w' differs"):
        checkpoint.verify("out", src=rules("[mesh]\npp = 2\n[default]"))
    with refused("'layers.6.w'", "the pipeline has 6 layers"):
        checkpoint.reshard("model", "six", dst=rules(PIPELINE.replace("= 8", "= 6")))


def test_stages_of_any_size_along_any_axis():
    text = """
    [mesh]
    tp = 2
    stage = 2
    [pipeline]
    axis = "stage"
    layers = [1, 2]
    [[rule]]
    match = "{layer}"
    dims = ["tp"]
    [[rule]]
    match = "head"
    stage = -1
    [default]
    """
    ranks = split({name: arange(2) for name in ("0", "1", "2", "head", "step")}, rules(text))
    assert list(map(sorted, ranks)) == [["0", "step"], ["1", "2", "head", "step"]] * 2
    assert ranks[3]["2"].tolist() == [1]


@pytest.mark.parametrize("model", ["", "model."])
def test_moments_follow_their_parameter(model):
    def state(parameter, value):
        forms = ["optim.state.{}.exp_avg", "optimizer.state.{}.exp_avg_sq", "adam_m.{}", "{}.exp_avg", "ema/{}"]
        return {
            model + parameter: value,
            **{form.format(parameter): value for form in forms},
            f"optim.state.{parameter}.step": arange(),
        }

    text = f"""
    moments = ["ema/*"]
    [mesh]
    tp = 2
    [[rule]]
    match = "{model}fc{{number}}.weight"
    rename = "{model}linear{{number}}"
    transpose = true
    dims = ["tp"]
    """
    assert_same(split(state("fc1.weight", arange(3, 4)), rules(text))[1], state("linear1", arange(3, 4).T[2:]))


def test_a_moment_may_have_a_rule_of_its_own():
    text = '[mesh]\ndp = 2\n[[rule]]\nmatch = "adam_m.*"\ndims = ["dp"]\n[[rule]]\nmatch = "w"'
    assert lists(split({"w": arange(2), "adam_m.w": arange(2)}, rules(text))[1]) == {"w": [0, 1], "adam_m.w": [1]}


def test_unmatched_dropped_and_colliding_names():
    source = write("a.safetensors", {"w": arange(2), "mask": arange(2)})
    with refused("rules.toml", "'mask'", "no rule matches", "[default]"):
        checkpoint.reshard(source, "b", dst=rules('[[rule]]\nmatch = "w"'))
    with refused("'w' and 'mask' one name", "'w'"):
        checkpoint.reshard(source, "b", dst=rules('[[rule]]\nmatch = ["w", "mask"]\nrename = "w"'))
    with refused("tensor 'w'", "the rules give this name to 'mask' too"):
        checkpoint.load(source, "rules.toml")
    checkpoint.reshard(source, "b", dst=rules('[[rule]]\nmatch = "mask"\ndrop = true\n[default]'))
    assert list(read("b")) == list(checkpoint.load(source, src="rules.toml")) == ["w"]
    with refused("a.safetensors", "'mask'", "no rule matches"):
        checkpoint.inspect(source, src=rules('[[rule]]\nmatch = "w"'))
    assert list(checkpoint.inspect(source, src="rules.toml", skip=["mask"]).tensors) == ["w"]


@pytest.mark.parametrize(
    ("pattern", "name", "fields"),
    [
        ("*h.{layer}.*.w", "a.h.h.12.b.c.w", {"_1": "a.h.", "layer": "12", "_2": "b.c"}),
        ("a.w", "aXw", None),
        ("w[0](+)", "w[0](+)", {}),
        ("{n}", "٣", None),
        ("*a*a*a*a*a*a*a*b", "a" * 5000, None),
    ],
)
def test_patterns(pattern, name, fields):
    assert Pattern(pattern).match(name) == fields
    assert fields is None or Pattern(pattern).fill(fields) == name


MESH = "[mesh]\npp = 2\ntp = 2\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("version = 3", ["version is 3", "reads versions 1 to 2"]),
        ("[mesh", ["not valid TOML"]),
        ("[[rules]]", ["unknown key 'rules'"]),
        ("[default]\ndim = []", ["[default] has the unknown key 'dim'", "dims"]),
        ("[[rule]]\ndims = []", ["rule 1", "match must be text"]),
        (MESH + '[default]\ndims = ["dp"]', ["[default]", "'dp'"]),
        (MESH + '[default]\ndims = [{axis = "tp", unit = "head"}]', ["unit = 'head'", "config.json"]),
        (MESH + '[default]\ndims = [{axis = "tp", unit = 2, cyclic = 2}]', ["cyclic"]),
        ("[values]\nx = \"__import__('os').mkdir('ran')\"", ["only integers, names"]),
        ('[values]\nx = "1 // 0"', ["x = '1 // 0'", "zero"]),
        ('[values]\nx = "9 ** 9 ** 9"', ["only integers, names"]),
        ('[[rule]]\nmatch = "a.*"\nrename = "b"', ["so that it can be undone"]),
        ('[[rule]]\nmatch = "a.{b"', ["brace"]),
        ('[[rule]]\nmatch = "{n}.{n}"', ["repeats a placeholder"]),
        ('[[rule]]\nmatch = "{m}0{n}"', ["nothing that tells two of its numbers apart"]),
        ('moments = ["ema"]', ["each of moments needs a *"]),
        (f'[values]\nx = "{"1 + " * 50}1"', ["longer than 200 characters"]),
        (MESH + '[pipeline]\nlayers = 2\n[[rule]]\nmatch = "{layer}"\nstage = 0', ["decides its stage"]),
        ("[default]\ntranspose = [0, 0]", ["transpose is [0, 0]"]),
        ("[default]\ntranspose = [1, 0]", ["'w'", "has 1 dims", "transposes by [1, 0]"]),
        ("[default]\nshape = [3]", ["'w'", "should be (3,), not (4,)"]),
        ("[pipeline]\nlayers = 2", ["axis 'pp' is not in [mesh]"]),
        (MESH + "[pipeline]\nlayers = [1, 2, 3]", ["3 counts", "2 chunks"]),
        (MESH + "[pipeline]\nlayers = 2\n[default]\nstage = 2", ["stage must be from -2 to 1"]),
        (MESH + '[pipeline]\nlayers = 2\n[default]\ndims = ["pp"]', ["cuts along the pipeline's axis"]),
        ("[mesh]\ntp = 2000000", ["number of ranks"]),
        ("a" + ".a" * 300 + " = 1", ["256 dots"]),
        ("a = " + "[" * 100_000, ["not valid TOML"]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_mistakes_are_named(text, words):
    with refused("rules.toml", *words):
        checkpoint.reshard(write("a.ckpt", {"w": arange(4)}), "b", dst=rules(text))
    assert sorted(os.listdir()) == ["a.ckpt", "rules.toml"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_rule_file_as_windows_saves_it(encoding):
    path = put("Règles de base.TOML", '# é\r\n[mesh]\r\ntp = 2\r\n[default]\r\ndims = ["tp"]\r\n'.encode(encoding))
    assert lists(split({"w": arange(2)}, path)[1]) == {"w": [1]}


def llama(**config):
    sizes = {"hidden_size": 8, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 3}
    put("model/config.json", json.dumps({"model_type": "llama", "head_dim": None, **sizes, **config}))
    attention = {"q_proj": (8, 8), "k_proj": (4, 8), "v_proj": (4, 8), "o_proj": (8, 8), "q_norm": (2,)}
    layer = {f"self_attn.{name}": shape for name, shape in attention.items()}
    layer |= {"mlp.gate_proj": (6, 8), "mlp.up_proj": (6, 8), "mlp.down_proj": (8, 6), "input_layernorm": (8,)}
    shapes = {f"layers.{number}.{name}": shape for number in range(3) for name, shape in layer.items()}
    return {
        f"model.{name}.weight": arange(*shape)
        for name, shape in {**shapes, "embed_tokens": (10, 8), "norm": (8,)}.items()
    }


def test_llama_is_cut_by_heads():
    arrays = llama(tie_word_embeddings=True)
    ranks = split(arrays, "pp=2, tp=4")
    layer = "model.layers.2."
    for name, part in {
        "self_attn.q_proj": np.s_[6:],
        "self_attn.k_proj": np.s_[2:],
        "self_attn.o_proj": np.s_[:, 6:],
        "mlp.up_proj": np.s_[6:],
    }.items():
        np.testing.assert_array_equal(ranks[7][f"{layer}{name}.weight"], arrays[f"{layer}{name}.weight"][part])
    assert [rank["model.embed_tokens.weight"].shape[0] for rank in ranks] == [3, 3, 3, 1] * 2
    assert ["model.norm.weight" in rank for rank in ranks] == [False] * 4 + [True] * 4
    assert not any(name.startswith(layer) for name in ranks[3])


def test_sizes_that_a_model_cannot_take():
    write("model/model.safetensors", llama())
    with refused("the llama rules", "q_proj", "tp is 8, but must divide the 4 attention heads", "the 2 key/value"):
        checkpoint.reshard("model", "out", dst="tp=8")
    with refused("layers cannot fill 40 pipeline stages"):
        checkpoint.reshard("model", "out", dst="pp=40")
    with refused("no axis 'ep'", "'pp', 'dp', 'tp'"):
        checkpoint.reshard("model", "out", dst="ep=2")
    llama(num_key_value_heads=4)
    with refused("k_proj", "should be (8, 8), not (4, 8)"):
        checkpoint.reshard("model", "out", dst="tp=2")
    llama(model_type="bert")
    with refused("the model is 'bert'", "give a rule file"):
        checkpoint.reshard("model", "out", dst="tp=2")
    os.renames("model/config.json", "elsewhere/config.json")
    with refused("no config.json", "--model"):
        checkpoint.reshard("model", "out", dst="tp=2")
    checkpoint.reshard("model", "out", dst="llama:tp=2", model="elsewhere")
    assert os.path.exists("out/config.json")


def test_one_rank_is_not_written_without_the_layers_of_an_absent_stage():
    write("model/model.safetensors", llama())
    checkpoint.reshard("model", "split", dst="pp=2")
    write("host/rank_0/model.safetensors", read("split/rank_0"))
    with refused("one rank of each stage", "bring rank 1"):
        checkpoint.reshard("host", "out", src="pp=2", dst="tp=2", model="model", rank=0)


def test_one_rank_is_written_without_what_the_rules_give_to_other_stages():
    strategy = {"0-h.0": item([1], [-1, -1]), "1-h.1": item([1], [-1, -1])}
    text = 'mesh.pp = 2\npipeline.layers = 2\nrule = [{ match = "h.{layer}", transpose = [1, 0] }]'
    checkpoint.reshard(write_ranks("a", [{"h.0": arange(1, 2)}]), "b", src=strategy, dst=rules(text), rank=0)
    assert lists(read("b/rank_0")) == {"h.0": [[0], [1]]}
    with refused("no file holds tensor 'h.1'", "rank 1 is missing"):
        checkpoint.reshard("a", "b", src=strategy, dst="rules.toml", rank=1)


def test_a_rule_file_that_is_not_there():
    with refused("typo.toml: there is no such rule file"):
        checkpoint.load(write("a.ckpt", {"w": arange(1)}), "typo.toml")


def test_gpt2_gives_each_rank_its_heads_of_q_k_and_v():
    put("model/config.json", json.dumps({"model_type": "gpt2", "n_embd": 4, "n_head": 2, "n_layer": 1}))
    shapes = {
        "wte.weight": (5, 4),
        "h.0.attn.c_attn.weight": (4, 12),
        "h.0.attn.c_attn.bias": (12,),
        "h.0.attn.bias": (1, 1, 2, 2),
    }
    shapes |= {
        "h.0.attn.c_proj.weight": (4, 4),
        "h.0.mlp.c_fc.weight": (4, 16),
        "h.0.ln_1.bias": (4,),
        "ln_f.bias": (4,),
    }
    second = split({f"transformer.{name}": arange(*shape) for name, shape in shapes.items()}, "tp=2")[1]
    assert second["transformer.h.0.attn.c_attn.bias"].tolist() == [2, 3, 6, 7, 10, 11]
    assert second["transformer.h.0.attn.c_attn.weight"][0].tolist() == [2, 3, 6, 7, 10, 11]
    assert [second[f"transformer.{name}.weight"].shape for name in ("wte", "h.0.attn.c_proj", "h.0.mlp.c_fc")] == [
        (2, 4),
        (2, 4),
        (4, 8),
    ]


PIECES = st.sampled_from(["a", "b.", ".", "0", "1", "12", "é"])


@given(
    st.lists(st.lists(PIECES | st.sampled_from(["*", ".{n}", "a{m}"]), max_size=4).map("".join), max_size=6),
    st.lists(st.lists(PIECES, max_size=5).map("".join), max_size=6),
)
def test_a_list_of_patterns_answers_as_each_pattern_does(texts, names):
    patterns = [Pattern(text) for text in texts if text.count("{n}") < 2 and text.count("{m}") < 2]
    together = PatternList(patterns)
    names += [pattern.fill(dict.fromkeys(pattern.fields, "1")) for pattern in patterns]
    for name in [name.replace("1", digit) for name in names for digit in "201"]:
        alone = [(position, pattern.match(name)) for position, pattern in enumerate(patterns)]
        found = [(match.position, match.fields(name)) for match in together.matches(name)]
        assert found == [(position, fields) for position, fields in alone if fields is not None]


def test_rules_are_tried_once_for_each_kind_of_name(monkeypatch):
    tried, spans = [], Pattern.spans
    monkeypatch.setattr(Pattern, "spans", lambda pattern, name: tried.append(name) or spans(pattern, name))
    experts = PatternList([Pattern("*.{layer}.experts.{expert}.w1"), Pattern("*.{layer}.experts.{expert}.w2")])
    for layer, expert, matrix in itertools.product(range(10, 40), range(10, 40), (1, 2)):
        assert experts.matches(f"layers.{layer}.experts.{expert}.w{matrix}")[0].position == matrix - 1
    assert len(tried) <= 4
    blocks = PatternList([Pattern(f"*block{number}.*") for number in range(200)])
    assert [blocks.matches(f"block{number}.w")[0].position for number in range(200)] == list(range(200))
    assert len(tried) <= 4 + 200


@pytest.mark.parametrize("rename", [False, True])
@pytest.mark.parametrize(
    ("parameter", "moment"),
    [
        ("app.model.a.w", "app.optim.state.a.w.exp_avg"),
        ("app.model.model.a.w", "app.optim.state.model.a.w.exp_avg"),
        ("model.module._orig_mod.a.w", "optimizer.state.a.w.exp_avg"),
        ("model.a.w", "optimizer.state.module.a._checkpoint_wrapped_module.w.exp_avg"),
        ("model.a._orig_mod.w", "optimizer.state.a.w.exp_avg"),
    ],
)
def test_moments_follow_their_parameter_under_any_wrapper(parameter, moment, rename):
    new = parameter.replace(".w", ".v") if rename else parameter
    path = rules(f'mesh.dp = 3\n[[rule]]\nmatch = "{parameter}"\nrename = "{new}"\ndims = ["dp"]\n[default]')
    arrays = {parameter: arange(6), moment: arange(6), "other": arange(2)}
    checkpoint.reshard(write("a.safetensors", arrays), "out", dst=path)
    last = lists(read("out/rank_2"))
    assert [last.pop(new), last.pop("other")] == [[4, 5], [0, 1]]
    assert [(name.endswith(".v.exp_avg"), shard) for name, shard in last.items()] == [(rename, [4, 5])]
    os.remove("out/layoutmath.json")
    assert sorted(lists(checkpoint.load("out", src=path)).values()) == sorted(lists(arrays).values())


def test_an_axis_has_one_size():
    with refused("'tp' twice"):
        checkpoint.reshard(write("a.ckpt", {"w": arange(4)}), "b", dst=f"{rules('mesh.tp = 1')}:tp=2,tp=4")
