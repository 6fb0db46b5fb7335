"""Quantised weights and adapters: what follows a weight through a cut, and FP8 made plain."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from layoutmath import checkpoint
from tests.checkpoint.files import BFLOAT16, arange, assert_same, known, put, read, read_ranks, refused, write

FP8 = "float8_e4m3fn"
UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"
LLAMA = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [16, 32]}


def model(arrays, quantization, **config):
    config = {**LLAMA, "intermediate_size": 128, "quantization_config": quantization, **config}
    put("model/config.json", json.dumps(config))
    write("model/model.safetensors", arrays)
    return "model"


def noise(*shape, dtype="float32"):
    return np.asarray(np.random.default_rng([0, *shape]).random(shape) * 100 + 1).astype(known(dtype))


def split(array, dim):
    return [array, array] if dim is None else np.split(array, 2, dim)


# For each ending: its dtype; and its shape and the dim that is cut, in the up and in the down projection.
SCHEMES = {
    "fp8 blocks": (
        BLOCKS,
        {
            ".weight": (FP8, (128, 64), 0, (64, 128), 1),
            ".weight_scale_inv": ("float32", (8, 2), 0, (4, 4), 1),
            ".input_scale": ("float32", (), None, (), None),
        },
    ),
    "fp8 channels": ({"quant_method": "fbgemm_fp8"}, {".weight_scale": ("float32", (128, 1), 0, (64, 1), None)}),
    "int8": ({"quant_method": "bitsandbytes", "load_in_8bit": True}, {".SCB": ("float32", (128,), 0, (64,), None)}),
    "gptq": (
        {"quant_method": "gptq", "bits": 4, "group_size": 32},
        {
            ".qweight": ("int32", (8, 128), 1, (16, 64), 0),
            ".qzeros": ("int32", (2, 16), 1, (4, 8), None),  # g_idx numbers all the groups
            ".scales": ("float16", (2, 128), 1, (4, 64), None),
            ".g_idx": ("int32", (64,), None, (128,), 0),
        },
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 32},
        {
            ".qweight": ("int32", (64, 16), 1, (128, 8), 0),
            ".qzeros": ("int32", (2, 16), 1, (4, 8), 0),
            ".scales": ("float16", (2, 128), 1, (4, 64), 0),
        },
    ),
    "mxfp4": (
        {"quant_method": "mxfp4"},
        {"_blocks": ("uint8", (128, 2, 16), 0, (64, 4, 16), 1), "_scales": ("uint8", (128, 2), 0, (64, 4), 1)},
    ),
    "lora": (
        None,
        {
            ".lora_A.weight": ("float32", (4, 64), None, (4, 128), 1),
            ".lora_B.weight": ("float32", (128, 4), 0, (64, 4), None),
        },
    ),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_members_of_a_module_follow_its_weight(scheme):
    quantization, endings = SCHEMES[scheme]
    arrays, dims = {}, {}
    for ending, (dtype, *columns) in endings.items():
        for module, shape, dim in ((UP, *columns[:2]), (DOWN, *columns[2:])):
            arrays[module + ending], dims[module + ending] = noise(*shape, dtype=dtype), dim
    checkpoint.reshard(model(arrays, quantization), "out", dst="tp=2")
    for rank, found in enumerate(read_ranks("out")):
        assert_same(found, {name: split(array, dims[name])[rank] for name, array in arrays.items()})
    os.remove("out/layoutmath.json")
    assert_same(checkpoint.load("out", src="tp=2"), arrays)


@pytest.mark.parametrize(("scheme", "ending"), [("fp8 blocks", ".weight_scale_inv"), ("awq", ".scales")])
def test_no_cut_falls_inside_a_block(scheme, ending):
    quantization, endings = SCHEMES[scheme]
    source = model({DOWN + ending: noise(*endings[ending][3])}, quantization, num_attention_heads=8)
    with refused("blocks or words of 32", "cut 8 ways", "whole blocks"):
        checkpoint.reshard(source, "out", dst="tp=8")


FP8_UP = {UP + ".weight": noise(48, 64, dtype=FP8), UP + ".weight_scale_inv": noise(3, 2)}


@pytest.mark.parametrize(("ending", "quantization"), [(".mystery", BLOCKS), (".weight_scale_inv", None)])
def test_advice_for_an_unknown_part_does_not_break_the_model(ending, quantization):
    with refused(ending, "is quantised", "must be cut where that weight is") as error:
        checkpoint.reshard(model({UP + ending: noise(8)}, quantization), "out", dst="tp=2")
    assert "[default]" not in str(error.value) and "--skip" not in str(error.value)


@pytest.mark.parametrize(
    "rules",
    [
        'rule = [{ match = "*.weight", dims = [{ axis = "tp", unit = 16, uneven = "ceil" }] }]\n[default]',
        'default.dims = [{ axis = "tp", uneven = "ceil" }]',
        'rule = [{ match = "*.weight", dims = [[], "tp"] }, { match = "*_inv" }]',
    ],
)
def test_a_user_s_rules_cannot_tear_scales_from_their_blocks(rules):
    source = model(FP8_UP, BLOCKS)
    with refused("weight_scale_inv", "as a module"):
        checkpoint.reshard(source, "out", dst=put("new.toml", "version = 2\nmesh.tp = 2\n" + rules))
    with pytest.warns(UserWarning, match="weight_scale_inv"):
        checkpoint.reshard(source, "out", dst=put("old.toml", "mesh.tp = 2\n" + rules))


def test_a_default_does_not_copy_the_scales_of_a_weight_that_is_cut():
    rules = put("rules.toml", 'version = 2\nextends = "llama"\n[default]')
    with refused("weight_scale_inv' falls to [default]"):
        checkpoint.reshard(model(FP8_UP, None, intermediate_size=48), "out", dst=f"{rules}:tp=2")


@pytest.mark.filterwarnings("error")
def test_a_user_s_rules_may_deal_out_whole_blocks_unevenly():
    rules = 'version = 2\nmesh.tp = 2\nuneven = "ceil"\ndefault.dims = ["tp"]\n'
    rules += 'rule = [{ match = "*.weight", dims = [{ axis = "tp", unit = 16 }] }]'
    checkpoint.reshard(model(FP8_UP, BLOCKS), "out", dst=put("rules.toml", rules))
    assert [len(rank[UP + ".weight"]) for rank in read_ranks("out")] == [32, 16]


def times_scales(weight, scales, block):
    full = scales.astype(np.float32).repeat(block[0], -2).repeat(block[1], -1)
    return weight.astype(np.float32) * full[..., : weight.shape[-2], : weight.shape[-1]]


@pytest.mark.parametrize("memory", [2048, "1M"])
@pytest.mark.parametrize(
    ("shape", "scales", "block", "quantization"),
    [
        ((40, 70), (3, 3), (16, 32), BLOCKS),
        ((3, 20, 64), (3, 2, 2), (16, 32), BLOCKS),
        ((40, 70), (40, 1), (1, 70), {"quant_method": "fbgemm_fp8"}),
        ((40, 70), (), (40, 70), {"quant_method": "fp8"}),
        ((2, 40, 70), (2,), (40, 70), {"quant_method": "fp8"}),
    ],
)
def test_dequantising(shape, scales, block, quantization, memory):
    weight, factors = noise(*shape, dtype=FP8), noise(*scales)
    source = model({"w": weight, "w_scale_inv": factors, "norm": arange(4)}, quantization)
    rules = 'mesh.tp = 2\nrule = [{ match = "w", transpose = true, dims = ["tp"] }]\n[default]'
    checkpoint.reshard(source, "whole", dequantize=True, memory=memory)
    checkpoint.reshard(source, "split", dequantize=True, memory=memory, dst=put("rules.toml", rules))
    grid = factors if len(scales) == len(shape) else factors.reshape(*shape[:-2], 1, 1)
    expected = {"w": times_scales(weight, grid, block).astype(known(BFLOAT16)), "norm": arange(4)}
    assert_same(read("whole"), expected)
    assert_same(checkpoint.load("split"), expected)
    assert json.loads(Path("whole/config.json").read_text()) == {**LLAMA, "intermediate_size": 128}


def test_dequantised_weights_leave_the_quantisers_own_configuration_behind():
    source = model(FP8_UP, BLOCKS)
    put(Path(source, "hf_quant_config.json"), '{"quantization": {"quant_algo": "FP8"}}')
    checkpoint.reshard(source, "same")
    with pytest.warns(UserWarning, match="not copied to the output: 'hf_quant_config.json'$"):
        checkpoint.reshard(source, "out", dequantize=True)
    assert [Path(folder, "hf_quant_config.json").exists() for folder in ("same", "out")] == [True, False]


def test_dequantising_ranks_with_powers_of_two_for_scales():
    exponents = arange(8, 2, dtype="uint8", start=120)
    arrays = {UP + ".weight": noise(128, 64, dtype=FP8), UP + ".weight_scale_inv": exponents}
    checkpoint.reshard(model(arrays | {UP + ".input_scale": arange()}, BLOCKS), "split", dst="tp=2")
    with pytest.warns(UserWarning, match="left out.*input_scale"):
        checkpoint.reshard("split", "out", dequantize=True, dtype="float32")
    expected = times_scales(arrays[UP + ".weight"], 2.0 ** (exponents - 127.0), (16, 32))
    assert_same(read("out"), {UP + ".weight": expected})


@pytest.mark.parametrize(
    ("arrays", "quantization", "words"),
    [
        ({"w": arange(2, 2)}, None, ["FP8 weights", "none"]),
        ({"w": noise(2, 2, dtype=FP8)}, BLOCKS, ["'w'", "one tensor of scales"]),
        ({"w": noise(48, 64, dtype=FP8), "w_scale": noise(2, 2)}, BLOCKS, ["(2, 2)", "blocks of (16, 32)"]),
        ({"w": noise(40, 70, dtype=FP8), "w_scale": noise(3, 3)}, None, ["(3, 3)", "--model"]),
        ({**FP8_UP, "e.qweight": arange(2, dtype="int32")}, BLOCKS, ["'e.qweight'", "another kind"]),
        ({"w": noise(2, 2, dtype=FP8), "w_scale": arange(start=10**6)}, None, ["'w'", "too large for float16"]),
    ],
)
def test_what_cannot_be_dequantised(arrays, quantization, words):
    with refused(*words):
        checkpoint.reshard(model(arrays, quantization), "out", dequantize=True, dtype="float16")
    assert not os.path.exists("out")


@pytest.mark.parametrize(
    ("rows", "step", "is_right"),
    [
        (32, 'fuse = ["a*", "b*"], into = "ab*"', True),
        (24, 'fuse = ["a*", "b*"], into = "ab*"', False),
        (32, 'fuse = ["a*", "b*"], into = "ab*", groups = 2', True),
        (32, 'rotary_pairs = "a*", head = 2', False),
    ],
)
def test_transforms_move_whole_blocks_or_are_refused(rows, step, is_right):
    weight, scales = noise(rows, 32, dtype=FP8), noise(2, 1)
    source = model({"a": weight, "a_scale_inv": scales, "b": weight[::-1], "b_scale_inv": scales + 1}, BLOCKS)
    path = put("rules.toml", f"version = 2\ntransform = [{{ {step} }}]")
    if not is_right:
        with refused("break up the blocks of 'a'", "--dequantize"):
            checkpoint.reshard(source, "out", dst=path)
        return
    checkpoint.reshard(source, "fused", dst=path)
    checkpoint.reshard("fused", "second", dequantize=True)
    checkpoint.reshard(source, "first", dst=path, dequantize=True)
    assert_same(read("second"), read("first"))


def fp8_with_many_scales():
    weights = {f"{UP}.weight": noise(128, 64, dtype=FP8), f"{UP}.weight_scale_inv": noise(64, 32)}
    blocks = {"quant_method": "fp8", "weight_block_size": [2, 2]}
    return model(weights | {"model.norm.weight": noise(64)}, blocks, dtype="float32")


def test_scales_do_not_count_towards_the_dtype_of_an_export():
    checkpoint.reshard(fp8_with_many_scales(), "out", format="huggingface", dtype="float16")
    assert json.loads(Path("out/config.json").read_text())["dtype"] == "float16"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("keep_dtype", [(), ("model.*",)])
def test_scales_keep_their_bits_and_get_no_master_in_a_cast_for_deepspeed(keep_dtype):
    checkpoint.reshard(fp8_with_many_scales(), "out", format="deepspeed", dtype="float16", keep_dtype=keep_dtype)
    checkpoint.reshard("out", "masters", only="master")
    masters = read("masters")
    assert masters["model.norm.weight"].dtype == np.float16
    assert np.array_equal(masters[f"{UP}.weight_scale_inv"], noise(64, 32))
