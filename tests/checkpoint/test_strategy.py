"""MindSpore's strategies, and every case in which its own converter is wrong or refuses."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given

from layoutmath import checkpoint, reference
from layoutmath.checkpoint import Strategy
from tests.checkpoint.files import (
    BFLOAT16,
    arange,
    assert_same,
    header_of,
    item,
    lists,
    mindspore_crc,
    put,
    read,
    read_ranks,
    refused,
    write,
    write_ranks,
)
from tests.strategies import generated, random_tensor_map

FORMATS = pytest.mark.parametrize("name", ["net-1_1.ckpt", "net-1_1.safetensors"])


def convert(ranks, src, dst, name="net-1_1.safetensors", **options):
    """The arrays of each target rank, as lists; or of the whole model."""
    checkpoint.reshard(write_ranks("a", ranks, name) / ("" if src else "rank_0"), "b", src=src, dst=dst, **options)
    return list(map(lists, read_ranks("b"))) if dst else lists(read("b"))


def pieces(array, count, name="w"):
    return [{name: piece} for piece in np.split(array, count)]


def document(items, stage=0):
    operators = {f"op{stage}": {"stage": stage, "parallel_strategy": [[1, 2], [2]]}}
    return {"current_stage": 0, "parallel_strategy_item": operators, "parallel_layout_item": items, "other": 1}


@pytest.mark.parametrize("name", ["s.json", "s.ckpt"])
def test_files_read_back_as_written(name):
    items = {
        "0-q-proj.w": item([2, 2], [0, -1], -1, tensor_shape=[8, 4]),
        "1-table": item([4], [0, -1], param_split_shape=[1, 2, 3, 4], indices_offset=[0, 1, 3, 6]),
        "1-fields": item([4], [0, -1], field=3),
        "1-scalar": item([4], []),
    }
    strategy = Strategy(document(items))
    strategy.write(name)
    again = Strategy(name)
    assert (again.ranks, again.stages, again.names) == (8, 2, ("q-proj.w", "table", "fields", "scalar"))
    assert [again.layouts(key) for key in again.names] == [strategy.layouts(key) for key in again.names]
    again.write("again.json")
    assert json.loads(Path("again.json").read_text())["parallel_layout_item"]["1-table"] == items["1-table"]
    with refused("exists", "overwrite"):
        strategy.write(name)


def test_protobuf_is_laid_out_as_mindspore_writes_it():
    Strategy({"w": item([2], [-1, 0])}).write("s.ckpt")
    minus_one = "ff" * 9 + "01"
    layout = f"0a 02 08 02  12 0d 08 {minus_one} 08 00  1a 00 22 00  28 00 30 00 38 00"
    assert Path("s.ckpt").read_bytes() == bytes.fromhex(f"08 00 1a 22 0a 01 77 12 1d {layout}")


@pytest.mark.parametrize("tensor_map", [[[1, 0]], [[1, 0], -1], [[-1, 0], [1]]])
def test_nested_maps_survive_protobuf_and_are_refused_for_json(tensor_map):
    strategy = Strategy({"w": item([2, 2], tensor_map)})
    strategy.write("s.ckpt")
    assert Strategy("s.ckpt").layouts("w") == strategy.layouts("w")
    assert Strategy(put("s.txt", json.dumps(document({"w": item([2, 2], tensor_map)})))).layouts(
        "w"
    ) == strategy.layouts("w")
    with refused("nested", "write a .ckpt"):
        strategy.write("s.json")


def test_items_may_be_mindspores_lists():
    assert Strategy({"w": [[2, 2], [0], [], 0, 2, -1, [0]]}).layouts("w") == Strategy(
        {"w": item([2, 2], [0], -1)}
    ).layouts("w")


def test_the_files_of_a_pipelines_ranks_merge():
    stages = [{"embed": item([2], [0]), "first": item([2], [-1])}, {"embed": item([2], [0]), "last": item([2], [0])}]
    for rank in range(4):
        put(f"each/strategy_{3 - rank}.json", json.dumps(document(stages[rank // 2], rank // 2)))
    put("each/._strategy_0.json", b"\0\5")
    Strategy("each").write("merged.json")
    merged = json.loads(Path("merged.json").read_text())
    assert (merged["current_stage"], list(merged["parallel_layout_item"])) == (
        1,
        ["0-embed", "0-first", "1-embed", "1-last"],
    )
    assert [list(layout.mesh.ranks) for layout in Strategy("each").layouts("embed").values()] == [[0, 1], [2, 3]]
    with refused("has stage 1, but not stage 0"):
        Strategy(["each/strategy_0.json"])
    put("each/strategy_4.json", json.dumps(document(stages[0], 1)))
    with refused("strategy_4.json", "both of stage 1", "differ"):
        Strategy("each")


@pytest.mark.parametrize(
    ("items", "words"),
    [
        ({"w": item([2], [0, 0])}, ["'w'", "twice"]),
        ({"w": item([2, 3], [-2])}, ["'w'", "-2"]),
        ({"w": item([2, 3], [[2]])}, ["'w'", "2"]),
        ({"w": item([4], [-1], 3)}, ["'w'", "3"]),
        ({"w": item([4], [0]), "v": item([3], [0])}, ["'v'", "does not fit the 4 ranks"]),
        ({"w": item([2], [0], param_split_shape=[1, 2, 3])}, ["param_split_shape [1, 2, 3]"]),
        ({"0-w": item([2], [0]), "2-w": item([2], [0])}, ["has stage 2, but not stage 1"]),
        ({"w": item([1 << 30], [0])}, ["number of ranks", "1048576"]),
        ({"w": {"tensor_map": [0]}}, ["'w'", "dev_matrix must be a list"]),
        ({"parallel_layout_item": {}}, ["no parameters"]),
    ],
)
def test_bad_strategies(items, words):
    with refused(*words):
        Strategy(items)


def test_files_that_are_no_strategy():
    with refused("s.ckpt", "empty"):
        Strategy(put("s.ckpt", b""))
    with refused("a weight file, not a strategy"):
        Strategy(write("w.ckpt", {"w": arange(2)}))
    Strategy({"w": item([2], [0])}).write("layouts.ckpt")
    with refused("layouts.ckpt", "if it is a strategy"):
        checkpoint.inspect("layouts.ckpt")


@FORMATS
def test_columns_are_cut_as_columns(name):
    assert convert([{"w": arange(2, 4)}], None, {"w": item([2], [-1, 0])}, name)[0] == {"w": [[0, 1], [4, 5]]}


def test_optimizer_shards_of_a_map_that_is_not_descending():
    # Rank (a, b, c) has rows c and columns b, and then half a of those rows.
    whole = arange(4, 2)
    ranks = [{"w": whole[2 * c + a : 2 * c + a + 1, b : b + 1]} for a, b, c in np.ndindex(2, 2, 2)]
    assert convert(ranks, {"w": item([2, 2, 2], [0, 1], -1)}, None) == {"w": whole.tolist()}


def test_a_partial_optimizer_shard_need_not_line_up_with_the_axes():
    ranks = convert([{"w": arange(2, 2)}], None, {"w": item([2, 2, 3], [-1, 1], 2)})
    assert [rank["w"] for rank in ranks] == [[[value]] for value in (0, 2, 0, 1, 3, 1, 2, 0, 2, 3, 1, 3)]


@FORMATS
def test_a_source_without_copies_loses_nothing(name):
    a, b = arange(4), arange(4, dtype=BFLOAT16, start=10)
    strategy = dict.fromkeys("ab", item([2, 2], [0]))
    ranks = [{"a": a[:2]}, {"a": a[2:]}, {"b": b[:2]}, {"b": b[2:]}]
    checkpoint.reshard(write_ranks("a", ranks, name), "b", src=put("s.json", json.dumps(document(strategy))))
    assert_same(read("b"), {"a": a, "b": b})


@pytest.mark.parametrize("entry", [item([2, 2], [1], -1), item([512], [0])])
def test_shards_that_are_no_copies_are_all_kept(entry):
    ranks = convert([{"w": arange(512)}], None, {"w": entry}, copies=False)
    assert [value for rank in ranks for value in rank["w"]] == list(range(512))


def test_without_copies_every_rank_still_has_what_the_strategy_does_not_list():
    ranks = convert(
        [{"w": arange(2), "s": arange(), "step": arange(1)}],
        None,
        {"w": item([2], [-1]), "s": item([2], [])},
        copies=False,
    )
    assert ranks == [{"w": [0, 1], "step": [0]}, {"s": 0, "step": [0]}]
    assert header_of("b/rank_1/model.safetensors")[0]["__metadata__"] == {"format": "ms", "remove_redundancy": "True"}


@FORMATS
def test_a_shared_parameter_goes_to_every_stage(name):
    stages = {"0-embed": item([2], [0]), "1-embed": item([2], [-1])}
    ranks = convert(pieces(arange(4), 4, "embed"), {"embed": item([4], [0])}, stages, name)
    assert [rank["embed"] for rank in ranks] == [[0, 1], [2, 3], [0, 1, 2, 3], [0, 1, 2, 3]]


def test_the_lowest_stage_wins_and_verify_sees_the_other():
    stages = {"0-w": item([1], [-1]), "1-w": item([1], [-1])}
    assert convert([{"w": arange(2)}, {"w": arange(2, start=5)}], stages, None) == {"w": [0, 1]}
    with refused("'w' differs at [0]: 0.0 in a/rank_0", "5.0 in a/rank_1"):
        checkpoint.verify("a", src=stages)


def test_a_stage_may_have_stubs_of_the_others_parameters():
    stages = {"0-a": item([1], [-1]), "1-b": item([1], [-1])}
    with pytest.warns(UserWarning, match="ignoring 'a' on ranks of stages that do not own it"):
        assert convert([{"a": arange(2)}, {"a": arange(1), "b": arange(3)}], stages, None) == {
            "a": [0, 1],
            "b": [0, 1, 2],
        }


def test_a_sharded_name_that_only_one_strategy_knows():
    known = {"v": item([2], [-1])}
    ranks = [{"v": arange(1), "w": arange(2)}] * 2
    with refused("'w' is split in a", "does not know it"):
        convert(ranks, {**known, "w": item([2], [0])}, known)
    with refused("splits tensor 'w'", "source's strategy does not know it"):
        convert(ranks, known, {**known, "w": item([2], [0])})
    with refused("knows none of the checkpoint's tensors"):
        convert(ranks, known, {"net.w": item([2], [0])})
    assert convert(ranks, {**known, "w": item([2], [0])}, known, skip=["w"]) == [{"v": [0]}] * 2


def test_names_that_the_files_lack_are_told():
    strategy = {name: item([1], [-1]) for name in ("w", "adam_m.w", "accu_grads.w")}
    with pytest.warns(UserWarning, match="lists 'adam_m.w', which no file has"):
        convert([{"w": arange(1)}], strategy, None)
    with pytest.warns(UserWarning, match="lists 'adam_m.w', which the source does not have"):
        checkpoint.reshard("b", "c", dst=strategy)


@FORMATS
def test_values_outside_the_strategy_pass_through(name):
    extras = {"global_step": arange(1, dtype=np.int32, start=7), "learning_rate": np.array(0.5, "f4")}
    ranks = convert(
        [{**rank, **extras} for rank in pieces(arange(6), 2)], {"w": item([2], [0])}, {"w": item([3], [0])}, name
    )
    assert ranks == [{"w": [2 * rank, 2 * rank + 1], "global_step": [7], "learning_rate": 0.5} for rank in range(3)]


@pytest.mark.parametrize(
    ("other", "words"), [(arange(2, start=1), ["differs at [0]"]), (arange(3), ["(2,)", "(3,)"]), ("b", [])]
)
def test_state_that_differs_by_rank_is_refused(other, words):
    ranks = [{"w": arange(1), "seed": "a" if isinstance(other, str) else arange(2)}, {"w": arange(1), "seed": other}]
    with refused("'seed'", *words, "per-rank state cannot be resharded", "--skip"):
        convert(ranks, {"w": item([2], [0])}, None, "net.ckpt")
    assert os.listdir() == ["a"]
    assert convert(ranks, {"w": item([2], [0])}, None, "net.ckpt", skip=["se*"]) == {"w": [0, 0]}


@pytest.mark.parametrize(("length", "count"), [(10, 4), (5, 2), (50257, 8)])
def test_an_uneven_length_is_refused_by_name(length, count):
    with refused(f"tensor 'w' of shape ({length},)", "does not divide"):
        convert([{"w": arange(length)}], None, {"w": item([count], [0])})


@pytest.mark.parametrize(("before", "after", "length"), [(6, 4, 12), (3, 2, 6)])
def test_rank_counts_need_not_divide(before, after, length):
    ranks = convert(pieces(arange(length), before), {"w": item([before], [0])}, {"w": item([after], [0])})
    assert ranks == list(map(lists, pieces(arange(length), after)))


@FORMATS
@pytest.mark.parametrize("form", ["ckpt", "safetensors"])
def test_empty_tensors_scalars_and_bfloat16_in_both_formats(name, form):
    arrays = {"empty": arange(0, 2), "scalar": arange(start=3), "half": arange(2, dtype=BFLOAT16)}
    strategy = {"empty": item([2], [-1, 0]), "scalar": item([2], [-1]), "half": item([2], [-1], -1)}
    checkpoint.reshard(write_ranks("a", [arrays] * 2, name), "b", src=strategy, format=form)
    assert_same(read("b"), {**arrays, "empty": arange(0, 4), "half": np.tile(arrays["half"], 2)})


@pytest.mark.parametrize("names", [["q-proj.w"], ["0-w"], ["0-w", "1-w"], ["0-w", "b"], ["1-w"]])
def test_hyphens_in_names_are_not_stages(names):
    ranks = [dict.fromkeys(names, arange(2, start=2 * rank)) for rank in range(2)]
    found = convert(ranks, dict.fromkeys(names, item([2], [0])), dict.fromkeys(names, item([4], [0])))
    assert found == [{name: [rank] for name in names} for rank in range(4)]


def test_a_hand_made_split():
    ranks = [{"w": arange(1, 2)}, {"w": arange(3, 2, start=2)}]
    src = {"w": item([2], [0, -1], param_split_shape=[1, 3])}
    assert convert(ranks, src, {"w": item([2], [0, -1])}) == list(map(lists, pieces(arange(4, 2), 2)))
    with refused("rank_0", "has shape (1, 2)", "should hold (3, 2)"):
        checkpoint.inspect("a", src={"w": item([2], [0, -1], param_split_shape=[3, 1])})


def test_fields_give_each_rank_a_share_of_every_run():
    ranks = convert([{"w": arange(8, 1)}], None, {"w": item([2, 2], [0, -1], field=2)})
    assert [np.ravel(rank["w"]).tolist() for rank in ranks] == [[0, 1, 4, 5], [2, 3, 6, 7]] * 2
    os.remove("b/layoutmath.json")
    assert_same(checkpoint.load("b", src={"w": item([2, 2], [0, -1], field=2)}), {"w": arange(8, 1)})


def test_a_smaller_device_matrix_repeats():
    ranks = convert([{"w": arange(4), "v": arange(2)}], None, {"v": item([2], [0]), "w": item([4], [0])})
    assert [rank["v"] for rank in ranks] == [[0], [1], [0], [1]]


@FORMATS
@pytest.mark.parametrize("damaged", ["w", "skipped"])
def test_mindspores_checksums_are_checked(name, damaged):
    arrays = {"w": arange(4, dtype=BFLOAT16, start=1), "skipped": arange(4, start=1)}
    options = {"crc": True} if name.endswith("ckpt") else {"metadata": {"crc_num": mindspore_crc(arrays)}}
    path = write(name, arrays, **options)
    checkpoint.reshard(path, "good", skip=["skipped"])
    put(path, path.read_bytes().replace(arrays[damaged].tobytes(), bytes(arrays[damaged].nbytes)))
    with refused(name, "checksum of the file", "damaged"):
        checkpoint.reshard(path, "bad", skip=["skipped"])
    assert not os.path.exists("bad")
    checkpoint.reshard(path, "bad", checksums=False)
    assert "crc_num" not in str(Path("bad", "model" + path.suffix).read_bytes())


@pytest.mark.parametrize(
    ("src", "dst", "rank", "needed"),
    [
        (item([2], [0]), item([4], [0]), 3, [1]),
        (item([8], [0]), item([4], [0]), 1, [2, 3]),
        (item([6], [0]), item([4], [0]), 1, [1, 2]),
        (item([128, 8], [0, -1], -1), item([256, 4], [0, -1], -1), 5, [10]),
        (item([2], [0], param_split_shape=[1, 7]), item([4], [0]), 1, [1]),
        (item([2], [0], field=2), item([4], [0]), 2, [0]),
        (item([2, 2], [0]), None, 0, [0, 1]),
        (None, item([4], [0]), 2, [0]),
    ],
)
def test_the_least_source_ranks(src, dst, rank, needed):
    copied = src and {"norm": item(src["dev_matrix"], [-1])}
    target = dst and {"w": dst, "norm": item(dst["dev_matrix"], [-1])}
    assert checkpoint.source_ranks(src and {**copied, "w": src}, target, rank) == needed


def two_maps(rng):
    return [random_tensor_map(rng, 2, world=6) for _ in range(2)]


@given(generated(two_maps))
def test_source_ranks_hold_the_target_and_none_is_spare(maps):
    shape = tuple(int(np.lcm(*ways)) for ways in zip(*(reference.tensor_strategy(*pair) for pair in maps), strict=True))
    src, dst = (reference.Layout.from_tensor_map(*pair) for pair in maps)
    for rank in dst.mesh.ranks:
        needed = set(dst.elements(shape, rank))
        held = [
            set(src.elements(shape, source)) & needed
            for source in checkpoint.source_ranks(*({"w": item(*pair)} for pair in maps), rank)
        ]
        assert all(held) and sum(map(len, held)) == len(needed) and set.union(*held) == needed


def test_one_rank_at_a_time_from_only_the_sources_that_it_needs():
    src = {"0-a": item([2], [0]), "0-norm": item([2], [-1]), "1-b": item([2], [0])}
    dst = {"0-a": item([4], [0]), "0-norm": item([4], [-1]), "1-b": item([4], [0])}
    arrays = {"a": arange(4), "b": arange(4, start=4), "norm": arange(2)}
    checkpoint.reshard(write("w.ckpt", arrays), "all", dst=src)
    for rank in range(8):
        (source,) = checkpoint.source_ranks(src, dst, rank)
        shutil.copytree(f"all/rank_{source}", f"host{rank}/rank_{source}")
        checkpoint.reshard(f"host{rank}", "out", src=src, dst=dst, rank=rank)
    assert_same(checkpoint.load("out"), arrays)
    with refused("no file holds [2, 4) of tensor 'a'", "rank_1 is missing"):
        checkpoint.reshard("host0", "more", src=src, dst=dst, rank=2)
    with refused("no file holds tensor 'b'", "rank 1, 2, 3 is missing"):
        checkpoint.reshard("host0", "more", src=src, dst=dst, rank=4)
    with refused("rank_3 exists"):
        checkpoint.reshard("all", "out", dst=dst, rank=3)
    shutil.rmtree("out/rank_6")
    with refused("no file holds [2, 3) of tensor 'b'", "rank_6 is missing"):
        checkpoint.inspect("out")


def test_a_folder_of_strategies_without_a_pipeline():
    os.mkdir("s")
    for rank in range(2):
        Strategy({"w": item([2], [0])}).write(f"s/strategy_{rank}.json")
    assert repr(Strategy("s")) == "<Strategy of 1 parameters on 2 ranks in 1 stages>"
    with refused("s has no parameter 'v'; it has 'w'"):
        Strategy("s").layouts("v")
    Strategy("s").write("s/strategy_0.ckpt")
    with refused(".json files or .ckpt files, and not both"):
        Strategy("s")


def test_a_parameter_that_a_strategy_has_twice():
    for ways in (2, 4):
        Strategy({"w": item([ways], [0])}).write(f"{ways}.ckpt")
    with refused("both.ckpt", "'w'", "twice, with different layouts"):
        Strategy(put("both.ckpt", Path("2.ckpt").read_bytes() + Path("4.ckpt").read_bytes()))


def test_a_tensor_map_with_other_dims_than_its_tensor():
    with refused("'w'", "has 2 dims, but its tensor map is [0]"):
        convert([{"w": arange(2, 2)}], None, {"w": item([2], [0])})


@pytest.mark.parametrize(
    ("key", "meant"),
    [("opt_shard_size", "opt_weight_shard_size"), ("Field", "field"), ("param_split_shapes", "param_split_shape")],
)
def test_a_misspelt_key_is_not_taken_for_an_absent_one(key, meant):
    entry = {"dev_matrix": [2], "tensor_map": [0], "comment": "by hand"}
    assert Strategy({"w": entry}).ranks == 2
    with refused("parameter 'w'", f"unknown key {key!r}; write {meant!r}"):
        Strategy({"w": {**entry, key: 2}})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("// tp2\n{}", ["line 1 column 1", "'// tp2\\n{}'", "no comments"]),
        ('{"w": {"dev_matrix": [2],\n}}', ["not valid JSON", "trailing commas"]),
        ('{"w": {"dev_matrix": [2', ["not valid JSON", "cut short"]),
        ("\r\n", ["it is empty"]),
    ],
)
def test_what_is_not_json_is_shown(text, words):
    with refused("s.json", *words):
        Strategy(put("s.json", text))
