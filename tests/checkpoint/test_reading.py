"""Each format as it is really kept, and each way in which it can be broken."""

import errno
import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import layoutmath as lm
from layoutmath import checkpoint
from layoutmath.checkpoint.contents.metadata import WHOLE
from layoutmath.checkpoint.formats import ckpt
from layoutmath.checkpoint.formats.common import manifest
from layoutmath.checkpoint.formats.containers import protobuf
from tests.checkpoint.files import (
    BFLOAT16,
    SAMPLES,
    arange,
    assert_same,
    ckpt_bytes,
    ckpt_entry,
    field,
    flip,
    header_of,
    item,
    lists,
    put,
    read,
    refused,
    tp,
    with_header,
    write,
    write_ranks,
    write_split,
)

STATE = {"w": arange(6), "m": arange(6, start=10), "v": arange(6, start=20)}
HALVES = dict.fromkeys(STATE, tp(2, "tp"))


def cut_short(path, count):
    os.truncate(path, os.path.getsize(path) - count)


# Rank folders


def test_files_as_people_keep_them():
    folder = Path("mes modèles/run 1")
    write_split(folder, STATE, HALVES, name="NET-1_1.SAFETENSORS")
    (folder / "rank_1").rename("elsewhere")
    (folder / "RANK_01").symlink_to(Path("elsewhere").resolve())
    for stray in ("train.log", ".DS_Store", "rank_0/._NET-1_1.SAFETENSORS", "rank_0/strategy.ckpt", "rank_0/net.meta"):
        put(folder / stray, b"\0\5\x16\7")
    Path("latest").symlink_to(folder)
    text = json.dumps({"parallel_layout_item": dict.fromkeys(STATE, item([2], [0]))}, indent=1)
    checkpoint.reshard("latest", "résultat final", src=put("S.JSON", text.replace("\n", "\r\n").encode("utf-8-sig")))
    assert_same(read("résultat final"), STATE)


@pytest.mark.parametrize("ending", ["ckpt", "safetensors"])
def test_the_newest_step_is_found_by_number(ending):
    for step in (9, 10, 11):
        for rank in range(2 if step < 11 else 1):
            write(f"a/rank_{rank}/gpt2_rank_{rank}-1_{step}.{ending}", {"w": np.array([step])})
    with pytest.warns(UserWarning, match="3 steps; taking 1_10, since rank 1 lacks 1_11"):
        assert lists(checkpoint.load("a", src={"w": tp(2, "tp")})) == {"w": [10, 10]}
    with pytest.warns(UserWarning, match="3 steps; taking 1_11$"):
        assert lists(checkpoint.load("a/rank_0")) == {"w": [11]}


def test_the_newest_step_folder_that_has_all_ranks():
    for step, ranks in ((900, 2), (1000, 2), (1100, 1)):
        write_ranks(f"run/checkpoint-{step}", [{"w": np.array([step])}] * ranks)
    with pytest.warns(UserWarning, match="3 steps; taking checkpoint-1000, since checkpoint-1100 has only 1 of 2"):
        assert lists(checkpoint.load("run", src={"w": tp(2, "tp")})) == {"w": [1000, 1000]}


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["rank_0/net-1_9.ckpt", "rank_1/net-1_10.ckpt"], ["no step is on all ranks", "rank 0 lacks the newest, 1_10"]),
        (["rank_0/step8.ckpt", "rank_1/step9.ckpt"], ["no step is on all ranks"]),
        (["rank_0/a.ckpt", "rank_0/b.ckpt", "rank_1/a.ckpt"], ["no number tells", "a.ckpt", "b.ckpt"]),
        (["rank_0/a.ckpt", "rank_1/a.safetensors"], ["mixes formats"]),
        (["rank_0/a.ckpt", "rank_1/a.ckpt", "rank_01/a.ckpt"], ["both for rank 1"]),
        (["rank_0/a.ckpt", "rank_1/a.ckpt", "rank_2/a.ckpt"], ["has rank 2", "for 2 ranks"]),
        (["model-00001-of-00002.safetensors"], ["one of 2 files, but there are 1"]),
        (["one1/a.ckpt", "other2/a.ckpt"], ["several checkpoints"]),
        (["layer_1.safetensors", "layer_2.safetensors"], ["'layer_1', 'layer_2'", "may not be steps"]),
        (["stage_0/a.ckpt", "stage_1/a.ckpt"], ["may not be steps"]),
        (["unet/a.ckpt", "text_encoder_2/a.ckpt"], ["may not be steps"]),
        (["rank_0/unet_fp16.ckpt", "rank_0/vae_fp32.ckpt"], ["may not be steps"]),
        (["rank_0/net_part0.ckpt", "rank_0/net_part2.ckpt"], ["part 1 is missing"]),
        (["snapshots/12fd/model.safetensors"], ["hub cache", "a/snapshots"]),
        (["tf_model.h5"], ["has no checkpoint", "tf_model.h5"]),
        (["pytorch_model.bin"], ["pytorch_model.bin", "not what torch.save writes"]),
        (["rank_0/log.txt"], ["no weight files"]),
    ],
)
def test_folders_that_leave_a_doubt(names, words):
    for name in names:
        write(f"a/{name}", {"w": arange(1)})
    with refused(*words):
        checkpoint.inspect("a", src={"w": tp(2, "tp")})


@pytest.mark.parametrize("dst", [None, {"w": tp(2, "tp")}])
def test_a_newer_step_may_have_fewer_ranks(dst):
    checkpoint.reshard(write("old.ckpt", {"w": arange(4)}), "run/step-1", dst={"w": tp(4, "tp")})
    checkpoint.reshard(write("new.ckpt", {"w": arange(4, start=1)}), "run/step-2", dst=dst)
    with pytest.warns(UserWarning, match="taking step-2$"):
        assert lists(checkpoint.load("run")) == {"w": [1, 2, 3, 4]}


def test_a_hub_name_is_told_how_to_fetch_it():
    with refused("no such checkpoint", "hf download openai-community/gpt2 --local-dir gpt2"):
        checkpoint.inspect("openai-community/gpt2")


def test_an_index_beside_a_whole_model_may_be_stale():
    checkpoint.reshard(write("a.ckpt", STATE), "b", format="safetensors", max_file_size=24)
    os.remove("b/layoutmath.json")
    write("b/model.safetensors", {"w": arange(1)})
    with refused("both model.safetensors and model.safetensors.index.json", "name one"):
        checkpoint.inspect("b")
    assert_same(checkpoint.load("b/model.safetensors.index.json"), STATE)


@pytest.mark.parametrize("cut", [lm.Cut("tp", parts=2), lm.Cut("tp", cyclic=1)])
def test_layouts_that_contradict_the_manifest_with_the_same_shapes(cut):
    checkpoint.reshard(write("a.ckpt", {"w": arange(8)}), "b", dst={"w": tp(2, cut)})
    with refused("tensor 'w' in another layout than --from says"):
        checkpoint.load("b", src={"w": tp(2, "tp")})
    assert_same(checkpoint.load("b", src={"w": lm.Layout(lm.Mesh({"dp": 1, "tp": 2}), (cut,))}), {"w": arange(8)})


@pytest.mark.parametrize("src", [None, {"a": tp(2)}])
def test_the_manifest_shows_what_only_an_absent_rank_has(src):
    layouts = dict.fromkeys("ab", tp(2))
    checkpoint.reshard(write("a.ckpt", dict.fromkeys("ab", arange(2))), "b", dst=layouts, copies=False)
    shutil.rmtree("b/rank_1")
    with refused("no file holds", "tensor 'b'", "1 is missing"):
        checkpoint.reshard("b", "c", src=src, dst=layouts, rank=0)


def test_the_missing_ranks_that_may_have_kept_a_shard_are_named():
    layouts = dict.fromkeys("abc", tp(3))
    checkpoint.reshard(write("a.ckpt", dict.fromkeys("abc", arange(2))), "b", dst=layouts, copies=False)
    shutil.rmtree("b/rank_1")
    shutil.rmtree("b/rank_2")
    with refused("no file holds [0, 2) of tensor 'b': rank_1 is missing, as is rank 2"):
        checkpoint.reshard("b", "c", dst=layouts, rank=0)


def test_ranks_that_were_written_from_different_steps():
    for rank in range(2):
        write(f"{rank}/net{rank}.ckpt", {"w": arange(4, start=rank), "global_step": np.array([rank])})
        checkpoint.reshard(str(rank), "b", dst={"w": tp(2, "tp")}, rank=rank)
    with refused("copies of tensor 'global_step'", "rank_0", "rank_1", "different sources"):
        checkpoint.inspect("b")


def test_the_parts_of_a_rank_are_joined():
    for rank in range(2):
        write(f"a/rank_{rank}/net{rank}_part0.ckpt", {"w": STATE["w"][3 * rank :][:3]})
        write(f"a/rank_{rank}/net{rank}_part1.ckpt", {name: STATE[name][3 * rank :][:3] for name in "mv"})
    assert_same(checkpoint.load("a", src=HALVES), STATE)


def test_rank_folders_need_their_layouts():
    with refused("a has a folder for each rank", "--from"):
        checkpoint.reshard(write_split("a", STATE, HALVES), "b")


def test_a_lone_rank_may_be_a_part_of_a_job(recwarn):
    shutil.rmtree(write_split("a", STATE, HALVES) / "rank_1")
    assert lists(checkpoint.load("a/rank_0"))["w"] == [0, 1, 2]
    assert not recwarn
    with pytest.warns(UserWarning, match="a has only rank 0.*taken to be whole.*--from.*a/rank_0 itself"):
        assert lists(checkpoint.load("a"))["w"] == [0, 1, 2]
    put("a/rank_1/train.log", "killed while saving")
    with refused("a has a folder for each rank", "--from"):
        checkpoint.load("a")


def test_a_missing_rank_is_named_with_its_tensors_and_range():
    shutil.rmtree(write_split("a", STATE, HALVES) / "rank_1")
    with refused("no file holds [3, 6) of tensor 'w'", "rank_1 is missing", "'m', 'v'"):
        checkpoint.reshard("a", "b", src=HALVES)
    with refused("no files for rank 1"):
        checkpoint.reshard("a", "b", src=dict.fromkeys(STATE, tp(2)))
    with refused("tensor 'w'", "shard of rank 1", "uneven"):
        checkpoint.reshard("a", "b", src=dict.fromkeys(STATE, tp(2, "tp", uneven="ceil")))
    assert os.listdir() == ["a"]


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ({"renamed": arange(3)}, ["no file holds [3, 6) of tensor 'w'", "rank_1 lacks it"]),
        ({"w": arange(2)}, ["tensor 'w'", "rank_1/net-1_1.safetensors has shape (2,)", "should hold (3,)"]),
        ({"w": arange(3, 1)}, ["tensor 'w'", "rank_1/net-1_1.safetensors has shape (3, 1)"]),
        ({"w": arange(3, dtype=np.int32)}, ["tensor 'w'", "float32 (3,) in a/rank_0", "int32 (3,) in a/rank_1"]),
    ],
)
def test_shards_that_disagree(second, words):
    with refused(*words):
        checkpoint.inspect(write_ranks("a", [{"w": arange(3)}, second]), src={"w": tp(2, "tp")})


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        (lm.Layout(lm.Mesh({}, ranks=[1])), "rank 0 has it, but is not in its layout"),
        (tp(2, flat="tp"), "it is flattened, so its shards do not tell its shape"),
        (tp(2, None, "tp"), "its shards have 1 dims, but its layout is for 2"),
    ],
)
def test_layouts_that_the_shards_cannot_have(layout, words):
    with refused("tensor 'w'", words):
        checkpoint.inspect(write_ranks("a", [{"w": arange(3)}] * 2), src={"w": layout})


# .ckpt


def test_split_entries_strings_and_old_scalars():
    data = ckpt_bytes({"w": arange(5, 3), "note": "héllo"}, entry_bytes=28)
    source = put("a.ckpt", data + ckpt_entry("old", "Int32", [0], np.int32(7).tobytes()))
    checkpoint.reshard(source, "b", dst={"w": tp(3, None, "tp")}, memory=256)
    written = read("b/rank_2")
    assert written.pop("note") == "héllo"
    assert_same(written, {"w": arange(5, 3)[:, 2:], "old": np.array(7, np.int32)})
    with pytest.warns(UserWarning, match="safetensors cannot hold 'note'; only layoutmath.json keeps"):
        checkpoint.reshard("b", "c", format="safetensors")
    checkpoint.reshard("c", "d", format="ckpt")
    assert read("d")["note"] == "héllo"


def test_dims_may_be_packed_as_newer_protobuf_writes_them():
    tensor = field(1, b"\x02\x80\x01") + field(2, b"UInt8") + field(3, bytes(range(256)))
    source = put("a.ckpt", field(1, field(1, b"w") + field(2, tensor)))
    assert_same(checkpoint.load(source), {"w": arange(2, 128, dtype=np.uint8)})
    with refused("longer than the limit of 1"):
        protobuf.Message(tensor, (0, len(tensor))).integers(1, limit=1)


def test_the_limits_on_strings_and_on_descriptions(monkeypatch):
    monkeypatch.setattr(ckpt, "MAX_HEADER", 8)
    with refused("'note'", "limit of 8 bytes"):
        checkpoint.inspect(write("a.ckpt", {"note": "abc"}))
    os.truncate(put("s.json", "{}"), 100_000_001)
    with refused("s.json", "larger than the limit of 100,000,000 bytes"):
        checkpoint.Strategy("s.json")


def test_a_hash_table_is_state_that_cannot_be_resharded():
    source = put("a.ckpt", ckpt_bytes({"w": arange(2)}) + field(1, field(1, b"table") + field(3, b"")))
    with refused("'table' is a hash-table parameter", "--skip"):
        checkpoint.reshard(source, "b")
    assert checkpoint.reshard(source, "b", skip="table").tensors == 1


def test_packed_four_bit_integers_keep_their_mark():
    checkpoint.reshard(put("a.ckpt", ckpt_entry("q", "Int4", [2], b"\1\2")), "b", format="safetensors")
    header, data = header_of("b/model.safetensors")
    assert (header["__metadata__"]["q"], header["q"]["dtype"], data) == ("Int4", "I8", b"\1\2")
    checkpoint.reshard("b/model.safetensors", "c", format="ckpt")
    assert Path("c/model.ckpt").read_bytes() == Path("a.ckpt").read_bytes()


ONE = ckpt_entry("w", "Float32", [2], bytes(8))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (ONE[:-3], ["tensor 'w'", "truncated", "ends at byte 25", "[2, 28)"]),
        (ckpt_entry("w", "Float32", [4], bytes(8)), ["tensor 'w'", "takes 16 bytes", "has 8"]),
        (ckpt_entry("w", "Float8", [2], bytes(2)), ["tensor 'w'", "'Float8'"]),
        (ONE + ckpt_entry("v", "Int8", [], b"1") + ONE, ["tensor 'w'", "twice"]),
        (ONE + ckpt_entry("w", "Int32", [2], b""), ["tensor 'w'", "differ in dtype"]),
        (ckpt_entry("w", "Int8", [1 << 40, 1 << 40], b""), ["tensor 'w'", "2^56"]),
        (b"\x7f\x3a\x5e\xd8" + bytes(20), ["encrypted"]),
        (b"", ["holds nothing"]),
        (ONE + b"\x0a\x7f", ["truncated", "ends at byte 30"]),
        (ckpt_entry("note", "str", [0], b"abc"), ["'note'", "not UTF-32"]),
        (field(1, b"\x08\x01"), ["field 1 is a number"]),
        (ckpt_entry("w" * 70_000, "Int8", [], b"1"), ["an entry's name", "limit of 65,536 bytes"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_broken_ckpt_files(data, words):
    with refused("a.ckpt", *words):
        checkpoint.inspect(put("a.ckpt", data))


# safetensors, with an index or without


def entry(start, stop, **changes):
    return {"dtype": "U8", "shape": [stop - start], "data_offsets": [start, stop], **changes}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (with_header({"w": entry(0, 4)}, b"12"), ["truncated", "tensor 'w' takes bytes [68, 72)"]),
        (with_header({"w": entry(0, 1)})[:20], ["truncated", "inside its header"]),
        (with_header({"w": entry(1, 2)}, b"12"), ["tensor 'w' starts at byte"]),
        (with_header({"w": entry(0, 2), "v": entry(1, 2)}, b"12"), ["tensor 'v' starts at byte"]),
        (with_header({"w": entry(0, 1)}, b"12"), ["follow the last tensor"]),
        (with_header({"w": entry(0, 2, dtype="F32")}, b"12"), ["tensor 'w'", "takes 8 bytes"]),
        (with_header({"w": entry(0, 1, shape=[-1, -1])}, b"1"), ["tensor 'w'", "not -1"]),
        (with_header({"w": entry(0, 1, shape=[True])}, b"1"), ["tensor 'w'", "integer"]),
        (with_header({"w": entry(0, 1, shape=[1] * 65)}, b"1"), ["64 dims"]),
        (with_header({"\ud800": entry(0, 1)}, b"1"), ["not valid Unicode"]),
        (with_header(b'{"w": 1, "w": 2}'), ["'w' appears twice"]),
        (with_header(b"[" * 100_000), ["nested too deeply"]),
        ((1 << 60).to_bytes(8, "little"), ["the limit is 100,000,000"]),
        (with_header({"__metadata__": {"crc_num": "0x1f"}}), ["crc_num is '0x1f'"]),
        (b"version https://git-lfs.github.com/spec/v1\n", ["git lfs pull"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_broken_safetensors_files(data, words):
    with refused("a.safetensors", *words):
        checkpoint.inspect(put("a.safetensors", data))


def test_brackets_in_a_name_are_not_nesting():
    name = '\\"' + "[" * 40
    assert list(checkpoint.load(write("a.safetensors", {name: arange(1)}))) == [name]


def indexed(folder, **files):
    for name, array in STATE.items():
        write(f"{folder}/{name}.safetensors", {name: array}, metadata={"format": "pt", "license": "mine"})
    weight_map = {name: f"{name}.safetensors" for name in STATE} | files
    put(f"{folder}/model.safetensors.index.json", json.dumps({"metadata": {}, "weight_map": weight_map}))
    return Path(folder)


def test_a_model_folder_with_an_index_and_its_other_files():
    for name in ("config.json", "tokenizer.model", "merges.txt", "train.log", "._config.json", "stale.safetensors"):
        put(f"a/{name}", "{}")
    checkpoint.reshard(indexed("a"), "b", max_file_size=48)
    first, second = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
    small = ["config.json", "layoutmath.json", "merges.txt", "model.safetensors.index.json", "tokenizer.model"]
    assert sorted(os.listdir("b")) == sorted([*small, first, second])
    index = json.loads(Path("b/model.safetensors.index.json").read_text())
    assert index == {"metadata": {"total_size": 72}, "weight_map": {"w": first, "m": first, "v": second}}
    assert header_of(f"b/{second}")[0]["__metadata__"] == {"format": "pt", "license": "mine"}
    assert_same(read("b"), STATE)
    os.remove(f"b/{second}")
    with refused(second, "is missing", "'v'"):
        checkpoint.inspect("b")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("../outside.safetensors", ["does not stay inside"]),
        ("{here}/outside.safetensors", ["does not stay inside"]),
        ("link.safetensors", ["is a link to", "outside the checkpoint"]),
        ("gone.safetensors", ["'gone.safetensors', which holds 'w', is missing"]),
        ("m.safetensors", ["m.safetensors lacks tensor 'w'"]),
    ],
)
def test_an_index_that_points_astray(name, words):
    outside = write("outside.safetensors", {"w": STATE["w"]}).resolve()
    (indexed("a", w=name.format(here=os.getcwd())) / "link.safetensors").symlink_to(outside)
    with refused(*words):
        checkpoint.inspect("a")


def test_the_index_decides_between_files_that_have_one_name():
    indexed("a")
    write("a/m.safetensors", {"m": STATE["m"], "w": arange(1)})
    assert_same(checkpoint.load("a"), STATE)
    write("b/net_part0.ckpt", {"w": arange(1)})
    write("b/net_part1.ckpt", {"w": arange(1)})
    with refused("tensor 'w' is in both b/net_part0.ckpt and b/net_part1.ckpt"):
        checkpoint.inspect("b")


def test_the_standard_names_win_over_others():
    shutil.copy(indexed("a") / "model.safetensors.index.json", "a/ema.safetensors.index.json")
    assert_same(checkpoint.load("a"), STATE)
    os.rename("a/model.safetensors.index.json", "a/base.safetensors.index.json")
    with refused("several indexes", "name one"):
        checkpoint.inspect("a")
    write("b/adapter.safetensors", {"w": arange(1)})
    with pytest.warns(UserWarning, match="taking model.safetensors, and not 'adapter.safetensors'"):
        assert_same(checkpoint.load(write("b/model.safetensors", STATE).parent), STATE)


def test_a_hub_caches_links_are_followed():
    Path("repo/snapshots/abc").mkdir(parents=True)
    for path in indexed("repo/blobs").iterdir():
        Path("repo/snapshots/abc", path.name).symlink_to(f"../../blobs/{path.name}")
    assert_same(checkpoint.load("repo/snapshots/abc"), STATE)


@pytest.mark.parametrize("bare", [False, True])
def test_mindspores_unified_folder_whose_part_inherited_a_crc(bare):
    write("a/part0.safetensors", STATE, metadata={"format": "ms", "remove_redundancy": "False", "crc_num": "1"})
    write("a/hyper_param.safetensors", {"global_step": arange(1)})
    weight_map = dict.fromkeys(STATE, "part0.safetensors")
    put("a/param_name_map.json", json.dumps(weight_map if bare else {"weight_map": weight_map}))
    assert_same(checkpoint.load("a"), {**STATE, "global_step": arange(1)})


# torch's Distributed Checkpoint


@pytest.fixture
def distcp():
    return shutil.copytree(SAMPLES / "distcp", Path("a"))


@pytest.mark.parametrize("memory", [256, "1M"])
def test_distcp_with_strides_empty_shards_and_values(distcp, memory):
    with pytest.warns(UserWarning) as caught:
        checkpoint.reshard(distcp, "b", memory=memory)
    assert [str(warning.message).count("'") // 2 for warning in caught] == [1, 3]
    assert "left out: 'object'" in str(caught[0].message)
    expected = {"rows": arange(5, 3, dtype=BFLOAT16), "one": np.array([[1234567, 7654321]]), "turned": arange(2, 3, 40)}
    expected |= {"fp8": arange(4, dtype="float8_e4m3fn"), "empty": arange(0, 4), "optim.step": arange(start=7)}
    assert_same(read("b"), expected)
    assert checkpoint.inspect("b").values == {"optim.lr": 0.125, "optim.betas": (0.9, 0.99), "optim.name": "adam"}
    checkpoint.verify("b", distcp, skip=["object"], memory=memory)
    columns = checkpoint.load(distcp, {"turned": tp(3, None, None, "tp", uneven="ceil")}, rank=1, memory=memory)
    assert_same(columns, {"turned": expected["turned"][..., 14:28]})


def test_load_names_the_objects_that_it_leaves_out():
    with pytest.warns(UserWarning, match="never loaded, so these are left out: 'object'"):
        assert "object" not in checkpoint.load(SAMPLES / "distcp")


def test_distcp_that_is_missing_truncated_or_damaged(distcp):
    second = distcp / "__1_0.distcp"
    holder = next(path for path in distcp.glob("*.distcp") if np.int64(1234567).tobytes() in path.read_bytes())
    flip(holder, holder.read_bytes().index(np.int64(1234567).tobytes()))
    with refused(holder.name, "checksum of tensor 'one'"):
        checkpoint.load(distcp, {"one": None})
    cut_short(second, 1)
    with refused("__1_0.distcp is truncated", "takes bytes ["):
        checkpoint.inspect(distcp)
    second.unlink()
    with refused("'__1_0.distcp', which holds", "is missing"):
        checkpoint.inspect(distcp)
    (distcp / ".metadata").unlink()
    with refused("no .metadata"):
        checkpoint.inspect(distcp)


def test_distcp_cannot_name_a_file_outside(distcp):
    put(distcp / ".metadata", (distcp / ".metadata").read_bytes().replace(b"__1_0.distcp", b"../10.distcp"))
    (distcp / "__1_0.distcp").rename("10.distcp")
    with refused("'../10.distcp' does not stay inside"):
        checkpoint.inspect(distcp)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_never_runs_code(protocol):
    with refused(".metadata", "where a Metadata belongs"):
        checkpoint.inspect(put("a/.metadata", pickle.dumps(MakesAFolder(), protocol)).parent)
    assert os.listdir() == ["a"]


@pytest.mark.parametrize(
    "data",
    [
        b"Nr\xff\xff\xff\x7f.",
        b"\x8d" + bytes(7) + b"\x10",
        b"})" + b"\x85" * 20_000 + b"Ns.",
        b"})q\0" + b"h\0\x86q\0" * 99 + b"Ns.",
    ],
    ids=["a huge memo index", "a huge string", "a deep key", "a key that shares"],
)
def test_pickles_that_would_exhaust_pickle_itself(data):
    with refused(".metadata"):
        checkpoint.inspect(put("a/.metadata", data).parent)


def shard_files(*shards):
    for number, (start, array) in enumerate(shards, 1):
        info = json.dumps({"w": {"saved_offsets": [start, 0]}})
        write(
            f"a/shard-{number:05}-model-00001-of-00001.safetensors", {"w": array}, metadata={"DCP_SHARDING_INFO": info}
        )
    return "a"


def test_sharded_safetensors_with_a_gap_or_an_overlap():
    whole = arange(5, 2, dtype=np.int64)
    shard_files((0, whole[:2]), (2, whole[2:4]), (4, whole[4:]), (5, whole[5:]))
    assert_same(checkpoint.load("a"), {"w": whole})
    with refused("records its own layouts"):
        checkpoint.inspect("a", src={"w": tp(4, "tp")})
    os.remove("a/shard-00002-model-00001-of-00001.safetensors")
    with refused("tensor 'w'", "2", "4"):
        checkpoint.inspect("a")
    with refused("tensor 'w'", "overlap"):
        checkpoint.inspect(shard_files((0, whole[:3]), (2, whole[2:4])))
    with refused("tensor 'w'", "int64 (2, 2) in a/shard-00001", "float32 (2, 2) at (2, 0) in a/shard-00002"):
        checkpoint.inspect(shard_files((0, whole[:2]), (2, arange(2, 2))))


def test_a_sharded_file_may_be_missing_without_a_gap():
    shard_files((0, arange(0, 2)), (0, arange(3, 2)))
    os.remove("a/shard-00001-model-00001-of-00001.safetensors")
    with pytest.warns(UserWarning, match="no file is numbered shard 1; any tensor that only it held is missing"):
        assert checkpoint.inspect("a").tensors["w"].shape == (3, 2)


# Our manifest


@pytest.mark.parametrize("version", [1, 2])
def test_every_version_of_the_manifest_stays_readable(version):
    loaded = checkpoint.load(SAMPLES / f"manifest-v{version}")
    assert loaded.pop("note") == "a sample"
    assert_same(loaded, {"embed": arange(5, 2), "layers.0.w": arange(2, 4), "layers.1.w": arange(2, 4, start=8)})
    checkpoint.reshard(SAMPLES / f"manifest-v{version}", "again", dst=SAMPLES / "rules-v1.toml")
    for name in ("layoutmath.json", *(f"rank_{rank}/model.ckpt" for rank in range(4))):
        assert Path("again", name).read_bytes() == (SAMPLES / "manifest-v2" / name).read_bytes()


@pytest.fixture
def ours():
    checkpoint.reshard(write("whole.safetensors", {"w": arange(4, 6)}), "a", dst={"w": tp(2, "tp")})
    return Path("a")


@pytest.mark.parametrize("options", [{}, {"dst": {"w": tp(6, None, "tp")}, "rank": 0}, {"src": {"w": tp(2, "tp")}}])
def test_a_wrong_checksum_stops_the_run(ours, options):
    flip(ours / "rank_1/model.safetensors", -1)
    with refused("rank_1/model.safetensors", "checksum of tensor 'w'", "changed after layoutmath.json"):
        checkpoint.reshard(ours, "b", **options)
    assert not list(Path().glob("b/*"))


def test_files_that_no_longer_match_their_manifest(ours):
    with refused("has tensor 'w' as float32 (4, 6)", "reads as float32 (2, 12)"):
        checkpoint.inspect(ours, src={"w": tp(2, None, "tp")})
    write(ours / "rank_0/newer-2_5.safetensors", {"w": arange(2, 6)})
    with pytest.warns(UserWarning, match="ignoring 'a/rank_0/newer-2_5.safetensors'"):
        checkpoint.inspect(ours)
    (ours / "rank_0/newer-2_5.safetensors").unlink()
    write(ours / "rank_0/model.safetensors", {"v": arange(2, 6)})
    with refused("rank_0/model.safetensors and its manifest disagree", "'v', 'w'"):
        checkpoint.inspect(ours)
    put(ours / "layoutmath.json", '{"version": 3}')
    with refused("layoutmath.json", "version is 3"):
        checkpoint.inspect(ours)


def test_the_layout_of_a_tensor(ours):
    assert checkpoint.inspect(ours / "layoutmath.json").tensors["w"].layout == tp(2, "tp")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"transpose":[1,0]', '"transpose":[0,0]', "each of its 2 dims once"),
        ('"transpose"', '"trqnspose"', "unknown key 'trqnspose'"),
        ('{"version":1,"ranks"', '{"version":"1","ranks"', "version must be an integer, not '1'"),
        ('{"layout":0},{"layout":1}', "", "it has no placement"),
        ('"float32"', '"int32"', "as int32 (5, 2), but it reads as float32"),
        ('"tensors":{', '"tensors":{"v":{"dtype":"bool","shape":[2],"placements":[{"layout":0}]},', "no file has"),
    ],
)
def test_a_first_version_manifest_that_was_edited(old, new, words):
    record = shutil.copytree(SAMPLES / "manifest-v1", Path("a")) / "layoutmath.json"
    put(record, record.read_text().replace(old, new))
    with refused("layoutmath.json", words):
        checkpoint.inspect("a")


def test_no_flipped_bit_of_a_manifest_goes_unseen():
    record = shutil.copytree(SAMPLES / "manifest-v2", Path("a")) / "layoutmath.json"
    sound = record.read_bytes()
    for offset in range(len(sound) - 1):  # the last is a line's end
        put(record, sound[:offset] + bytes([sound[offset] ^ 1 << offset % 8]) + sound[offset + 1 :])
        with refused("layoutmath.json"):
            checkpoint.inspect("a")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_manifest_that_an_editor_has_saved_again(encoding):
    record = shutil.copytree(SAMPLES / "manifest-v2", Path("a")) / "layoutmath.json"
    put(record, json.dumps(json.loads(record.read_text()), indent=2).replace("\n", "\r\n").encode(encoding))
    checkpoint.verify("a", SAMPLES / "manifest-v1")


@pytest.mark.parametrize(
    ("second", "layout", "words"),
    [
        ({}, tp(4, "tp"), "it is for 4 ranks, but b/rank_0/layoutmath.rank.json is for 2"),
        ({"w": arange(8)}, tp(2, "tp"), "'w': the manifest of another rank describes it differently"),
        ({"note": "later"}, tp(2, "tp"), "another value for 'note'"),
    ],
)
def test_ranks_that_were_written_with_different_arguments(second, layout, words):
    first = {"w": arange(4), "note": "earlier"}
    checkpoint.reshard(write("0.ckpt", first), "b", dst={"w": tp(2, "tp")}, rank=0)
    checkpoint.reshard(write("1.ckpt", first | second), "b", dst={"w": layout}, rank=1)
    with refused("rank_1/layoutmath.rank.json", words):
        checkpoint.inspect("b")


def test_layouts_that_contradict_the_manifest_on_a_tensors_stage():
    layouts = {"w": lm.Layout(lm.Mesh({}, ranks=[1])), "v": tp(2)}
    checkpoint.reshard(write("a.ckpt", dict.fromkeys("wv", arange(2))), "b", dst=layouts)
    recorded = manifest.decode(Path("b/layoutmath.json").read_bytes())
    recorded.records["w"] = recorded.records["w"]._replace(placements=(WHOLE,))
    put("b/layoutmath.json", manifest.encode(recorded))
    with refused("tensor 'w' in another layout than --from says"):
        checkpoint.inspect("b", src=layouts)


def test_a_failing_disk_is_named(monkeypatch):
    def fail(*arguments):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "preadv", fail)
    with pytest.raises(OSError, match=r"Input/output error: 'a.ckpt'"):
        checkpoint.load(write("a.ckpt", STATE))


def test_a_file_that_shrinks_during_the_run():
    source = write("a.safetensors", {"w": arange(100)})
    with refused("a.safetensors was truncated while it was read"):
        checkpoint.reshard(source, "b", memory=256, progress=lambda *_: cut_short(source, 100))
    assert os.listdir() == ["a.safetensors"]


@pytest.mark.parametrize("copies", [True, False])
def test_the_manifest_alone_tells_the_source_ranks_that_will_do(copies):
    """The rules have stages, padding, renaming and a transposition."""
    checkpoint.reshard(SAMPLES / "manifest-v1", "a", dst=SAMPLES / "rules-v1.toml", copies=copies)
    rules = put("r.toml", 'uneven = "ceil"\nmesh.dp = 5\ndefault.dims = ["dp"]')
    found = []
    for rank in range(5):
        record = put(f"host{rank}/layoutmath.json", Path("a/layoutmath.json").read_bytes())
        found.append(checkpoint.source_ranks(None, rules, rank, source=record))
        for source in found[-1]:
            shutil.copytree(f"a/rank_{source}", f"host{rank}/rank_{source}")
        assert list(checkpoint.reshard(f"host{rank}", "b", dst=rules, rank=rank).source_ranks) == found[-1]
    checkpoint.verify("a", "b")
    assert [len(ranks) for ranks in found] == [4, 4, 1, 1, 1]
