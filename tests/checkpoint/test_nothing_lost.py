"""Every file and tensor of a source is carried, left out at the user's word, or named in a warning."""

import json
import os
import shutil
import stat
import tempfile
import threading
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layoutmath as lm
from layoutmath import checkpoint
from layoutmath.checkpoint.storage import staging
from tests.checkpoint.containers.archives import torch_save
from tests.checkpoint.files import (
    arange,
    assert_same,
    ckpt_bytes,
    ckpt_entry,
    everything_in,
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
)

W = {"w": arange(4)}
HALVES = {"w": tp(2, "tp")}


def warned(call, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*arguments, **options)
    return "\n".join(str(warning.message) for warning in caught)


# Files

FILES = [
    *(
        "config.json",
        "modules.json",
        "tokenizer.json",
        "normalizer.json",
        "LICENSE",
        "modeling.py",
        "train.log",
        ".env",
    ),
    *(
        "pytorch_model.h5",
        "optimizer.npz",
        "onnx/model.onnx",
        "onnx/config.json",
        "1_Pooling/config.json",
        "a/b/c/d.txt",
    ),
    *("2_Dense/model.safetensors", "2_Dense/config.json", "other.safetensors", "rank_0/notes.txt", "empty/"),
]


@given(st.sets(st.sampled_from(FILES)), st.sets(st.sampled_from(["gone.json", "tokenizer.model"])), st.booleans())
def test_every_file_is_carried_or_named(names, broken_links, in_a_run):
    with tempfile.TemporaryDirectory() as name:
        top, folder = Path(name, "source"), Path(name, "source/checkpoint-5" if in_a_run else "source")
        write(folder / "model.safetensors", W)
        put(top / "run.txt", "notes")
        for name in names - {"rank_0/notes.txt"} if in_a_run else names:
            if name.endswith("/"):
                (folder / name).mkdir()
            else:
                put(folder / name, '[{"path": "2_Dense"}]' if name == "modules.json" else json.dumps({"is": name}))
        for name in broken_links:
            (folder / name).symlink_to("nowhere")
        split, merged = top.with_name("split"), top.with_name("merged")
        said = warned(checkpoint.reshard, top, split, dst=HALVES)
        assert warned(checkpoint.reshard, split, merged) == ""
        assert_same(checkpoint.load(merged), W)
        for path in top.rglob("*"):
            if path.is_dir() or path == folder / "model.safetensors":
                continue
            inner = path.relative_to(folder if path.is_relative_to(folder) else top)
            if (merged / inner).exists():
                assert (merged / inner).read_bytes() == path.read_bytes()
            else:
                assert inner.name in said or f"{inner.parts[0]}/'" in said, (inner, said)
        checkpoint.reshard(split, merged, overwrite=True)


def test_what_comes_with_a_model_and_what_does_not():
    write("a/model.safetensors", W)
    write("a/2_Dense/model.safetensors", W)
    put("a/modules.json", '[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]')
    for name in (
        "1_Pooling/config.json",
        "normalizer.json",
        "tf_model.h5",
        "onnx/model.onnx",
        "onnx/x.txt",
        ".git/HEAD",
    ):
        put(f"a/{name}", "{}")
    assert warned(checkpoint.reshard, "a", "b") == "a: not copied to the output: 'onnx/', 'tf_model.h5'"
    carried = ["1_Pooling/config.json", "2_Dense/model.safetensors", "modules.json", "normalizer.json"]
    assert everything_in("b") == sorted([*carried, "1_Pooling", "2_Dense", "layoutmath.json", "model.safetensors"])
    put("b/1_Pooling/mine.txt", "work")
    with refused("more than a checkpoint", "1_Pooling/mine.txt"):
        checkpoint.reshard("a/model.safetensors", "b", overwrite=True)


def test_a_jobs_other_files_are_named_once_for_all_ranks():
    write_ranks("a", [W, {"w": arange(4, start=4)}])
    strategy = put("a/strategy.json", json.dumps({"w": item([2], [0])}))
    for rank in range(2):
        put(f"a/rank_{rank}/net-graph.meta", "")
    assert warned(checkpoint.reshard, "a", "b", src=strategy) == "a: not copied to the output: 'rank_*/net-graph.meta'"


def test_around_one_file_only_the_models_own_come_along():
    for name in ("config.json", "thesis.tex"):
        put(f"a/{name}", "{}")
    assert "'thesis.tex'" in warned(checkpoint.reshard, write("a/model.safetensors", W), "b")
    assert everything_in("b") == ["config.json", "layoutmath.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("stem", "index"),
    [
        ("adapter_model", "adapter_model.safetensors.index.json"),
        ("diffusion_pytorch_model.fp16", "diffusion_pytorch_model.safetensors.index.fp16.json"),
    ],
)
def test_the_name_that_a_loader_looks_for_survives_a_split_and_a_merge(stem, index):
    write(f"a/{stem}.safetensors", {**W, "v": arange(4)})
    put("a/adapter_config.json", "{}")
    put("base/config.json", "{}")
    checkpoint.reshard("a", "split", dst=HALVES, model="base")
    checkpoint.reshard("split", "merged")
    assert everything_in("merged") == sorted(
        ["adapter_config.json", "config.json", "layoutmath.json", f"{stem}.safetensors"]
    )
    checkpoint.reshard("merged", "parts", max_file_size=16)
    assert Path(f"parts/{stem}-00002-of-00002.safetensors").exists()
    assert Path("parts", index).exists()
    os.remove("parts/layoutmath.json")
    assert warned(checkpoint.reshard, "parts", "again") == ""
    assert everything_in("again") == everything_in("merged")


@pytest.mark.parametrize("stem", ["model", "diffusion_pytorch_model"])
def test_a_model_goes_before_its_variants(stem):
    write(f"a/{stem}.safetensors", W)
    write(f"a/{stem}.fp16-00001-of-00001.safetensors", {"w": arange(4, dtype="float16")})
    put(f"a/{stem}.safetensors.index.fp16.json", json.dumps({"w": f"{stem}.fp16-00001-of-00001.safetensors"}))
    put("a/config.json", "{}")
    said = warned(checkpoint.reshard, "a", "b")
    assert f"taking {stem}.safetensors, and not '{stem}.fp16-" in said
    assert f"not copied to the output: '{stem}.safetensors.index.fp16.json'" in said
    assert_same(read("b"), W)


def test_another_name_of_a_models_weights_is_not_changed_without_a_word():
    write("a/weights.safetensors", W)
    put("a/config.json", "{}")
    assert "'weights' are written as 'model'" in warned(checkpoint.reshard, "a", "b")


@pytest.mark.parametrize("path", ["https://example.invalid/model", Path("ftp://example.invalid/model")])
def test_a_url_is_never_a_folders_name(path):
    with refused("is a URL"):
        checkpoint.Strategy({"w": item([2], [0])}).write(path)
    assert os.listdir() == []


# Notes


def notes_of(folder):
    return header_of(next(Path(folder).rglob("*.safetensors")))[0]["__metadata__"]


@pytest.mark.parametrize(("note", "whole", "for_mindspore"), [("mlx",) * 3, ("ms", "pt", "ms"), ("pt", "pt", "ms")])
def test_the_format_note_changes_only_between_torch_and_mindspore(note, whole, for_mindspore):
    source = write("a.safetensors", W, metadata={"format": note})
    checkpoint.reshard(source, "b")
    checkpoint.reshard(source, "c", dst={"w": item([2], [0])})
    assert (notes_of("b"), notes_of("c")) == ({"format": whole}, {"format": for_mindspore})


def test_a_note_about_one_file_is_not_copied_to_all():
    shared = {"license": "mine", "DCP_VERSION": "1.0"}
    write("a/m-1-of-2.safetensors", W, metadata={**shared, "sha": "1", "tied": "w", "DCP_SHARDING_INFO": "{}"})
    write("a/m-2-of-2.safetensors", {"v": arange(1)}, metadata={**shared, "sha": "2", "only": "here"})
    assert "same note 'sha', 'only'" in warned(checkpoint.reshard, "a", "b")
    assert notes_of("b") == {"license": "mine", "tied": "w", "format": "pt"}


def test_a_format_without_a_place_for_notes_names_them():
    source = write("a.safetensors", W, metadata={"format": "pt", "license": "mine"})
    assert "dcp has no place for the notes 'license' of" in warned(checkpoint.reshard, source, "b", format="dcp")


@pytest.mark.parametrize(("layout", "marked"), [(tp(2), True), (tp(2, "tp"), False)])
def test_mindspore_is_told_of_removed_replicas_only_if_there_were_any(layout, marked):
    checkpoint.reshard(write("a.safetensors", W), "b", dst={"w": layout}, copies=False)
    assert ("remove_redundancy" in notes_of("b")) == marked


# Steps and parts


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"0.safetensors": "a", "1.safetensors": "b"}, ["no tensor in common", "model_part0.safetensors"]),
        ({"0/model.safetensors": "a", "1/model.safetensors": "b"}, ["no tensor in common"]),
        ({"net-5_100.ckpt": "a", "net_1-3_100.ckpt": "a"}, ["'net-5_100', 'net_1-3_100'", "started again"]),
        ({"rank_0/net-5_100.ckpt": "a", "rank_0/net_1-3_100.ckpt": "a"}, ["started again"]),
        ({"epoch=1-loss=0.50.ckpt": "a", "epoch=2-loss=0.25.ckpt": "a"}, ["differ in more than a step"]),
        (
            {"checkpoint-5/m.safetensors": "a", "final/m.safetensors": "a"},
            ["'final' beside 'checkpoint-5'", "name one"],
        ),
        ({"m-1-of-2.safetensors": "a", "m-00001-of-00002.safetensors": "b"}, ["one of 2 files, but there are 1"]),
    ],
)
def test_numbers_that_are_not_the_steps_of_one_run(files, words):
    for file, name in files.items():
        write(f"a/{file}", {name: arange(1)})
    with refused(*words):
        checkpoint.inspect("a")


def test_a_link_to_a_step_is_no_rival_to_it():
    write("a/checkpoint-5/model.safetensors", W)
    os.symlink("checkpoint-5", "a/last")
    assert warned(checkpoint.inspect, "a") == "a has 1 step; taking checkpoint-5"


def test_a_part_that_torchs_sharded_safetensors_lack():
    notes = {"DCP_SHARDING_INFO": json.dumps({"w": {"saved_offsets": [0]}})}
    write("a/shard-00001-model-00001-of-00002.safetensors", W, metadata=notes)
    assert "no file is numbered model 2" in warned(checkpoint.inspect, "a")


def test_an_index_that_lacks_a_part():
    write("a/model-00001-of-00002.safetensors", W)
    put("a/model.safetensors.index.json", json.dumps({"weight_map": {"w": "model-00001-of-00002.safetensors"}}))
    assert "is one of 2 files, but there are 1" in warned(checkpoint.inspect, "a")


@pytest.mark.parametrize(
    ("name", "is_in_doubt"),
    [("rank_0/m.pt", True), ("m_rank_0.pt", True), ("m_rank_3.safetensors", True), ("m_world_size_1_rank_0.pt", False)],
)
def test_the_file_of_one_rank_may_be_a_part_of_a_model(name, is_in_doubt):
    file = put(f"a/{name}", torch_save(W)) if name.endswith(".pt") else write(f"a/{name}", W)
    assert ("taken to be whole" in warned(checkpoint.inspect, "a")) == is_in_doubt
    assert warned(checkpoint.inspect, file) == ""


def test_the_advice_for_numbered_parts_joins_them():
    for part, name in enumerate("ab"):
        write(f"a/model_part{part}.safetensors", {name: arange(1)})
    assert list(checkpoint.load("a")) == ["a", "b"]


def save_step(folder, value):
    """As a trainer does: a temporary file, then a rename."""
    for part in (1, 2):
        write(f"{folder}/new", {f"w{part}": np.full(100, value, "float32")})
        os.replace(f"{folder}/new", f"{folder}/model-0000{part}-of-00002.safetensors")


@pytest.mark.parametrize("memory", [256, "1M"], ids=["in the middle", "after the last read"])
@pytest.mark.parametrize("change", [lambda: save_step("a", 2), lambda: flip("a/model-00002-of-00002.safetensors", -1)])
def test_a_source_that_is_saved_again_during_the_run(change, memory):
    save_step("a", 1)
    for path in Path("a").iterdir():
        os.utime(path, (0, 0))
    with refused("safetensors was changed while", "run again"):
        checkpoint.reshard("a", "b", memory=memory, progress=lambda *_: change())
    assert os.listdir() == ["a"]


@pytest.mark.parametrize("in_place", [False, True])
def test_ranks_without_a_common_shard_that_were_written_from_different_steps(in_place):
    for rank in range(2):
        save_step("run" if in_place else f"run/checkpoint-{rank}", rank)
        warned(checkpoint.reshard, "run", "b", dst=dict.fromkeys(["w1", "w2"], tp(2, "tp")), rank=rank)
    with refused("rank_1/layoutmath.rank.json", "different sources"):
        checkpoint.verify("b")


def test_ranks_from_two_steps_of_a_model_that_is_nearly_all_frozen():
    for rank in range(2):
        write("a.safetensors", {"before": arange(99_000), "w": arange(4, start=rank), "after": arange(99_000)})
        checkpoint.reshard("a.safetensors", "b", dst=dict.fromkeys(["before", "w", "after"], tp(2, "tp")), rank=rank)
    with refused("different sources"):
        checkpoint.verify("b")


def test_ranks_that_were_written_from_copies_of_one_source():
    save_step("first", 1)
    shutil.copytree("first", "second", copy_function=shutil.copy)
    for rank, source in enumerate(["first", "second"]):
        checkpoint.reshard(source, "b", dst=dict.fromkeys(["w1", "w2"], tp(2, "tp")), rank=rank)
    checkpoint.verify("first", "b")


# MindSpore


def test_whole_tensors_on_every_rank_are_not_joined_as_shards():
    whole, entry = {"w": arange(64, 2), "bias": np.zeros(4, "f4")}, item([2], [0, -1])
    write_ranks("a", [whole, whole])
    strategy = {"w": entry, "bias": item([2], [0])}
    with refused("splits tensor 'w'", "integrated_save=True", "one rank's folder"):
        checkpoint.inspect("a", src=strategy)
    assert_same(checkpoint.load("a/rank_0"), whole)
    with refused("'w' make (128, 2)", "the shape (64, 2)", "integrated_save=True"):
        checkpoint.inspect("a", src=strategy | {"w": entry | {"tensor_shape": [64, 2]}})
    stated = strategy | {"w": entry | {"tensor_shape": [128, 2]}}
    assert checkpoint.inspect("a", src=stated).tensors["w"].shape == (128, 2)
    assert "integrated_save" in warned(checkpoint.inspect, write_ranks("b", [W, W]), src={"w": item([2], [0])})


def test_the_shards_among_a_unified_folders_extras():
    write("a/part0.safetensors", W)
    extras = {"accu_grads.w": arange(2), "dropped": arange(3), "adam_m.w": arange(4), "step": arange(1)}
    write("a/hyper_param.safetensors", extras)
    put("a/param_name_map.json", json.dumps({"w": "part0.safetensors"}))
    said = warned(checkpoint.reshard, "a", "b")
    assert "rank 0's shard of 'accu_grads.w', left out" in said
    assert "'dropped' as rank 0 had it, perhaps a shard" in said
    assert sorted(read("b")) == ["adam_m.w", "dropped", "step", "w"]


def test_mindspore_sums_an_integer_scalar_as_so_many_zeros():
    crc = zlib.crc32(b"step" + bytes(1000) + b"w" + W["w"].tobytes())
    write("a.safetensors", {**W, "step": np.array(1000, "int32")}, metadata={"crc_num": str(crc)})
    assert checkpoint.load("a.safetensors")["step"] == 1000
    flip("a.safetensors", -4)
    with refused("checksum of the file"):
        checkpoint.load("a.safetensors")


def test_a_checksum_that_mindspores_transform_may_have_copied():
    for name in ("net0", "net-1_10"):
        write(f"{name}/rank_0/{name}.safetensors", W, metadata={"crc_num": "1"})
    assert "unless MindSpore's transform_checkpoints" in warned(checkpoint.load, "net0/rank_0")
    with refused("the file is damaged"):
        checkpoint.load("net-1_10/rank_0")


def test_a_hash_table_is_no_part_of_a_ckpts_checksum():
    data = ckpt_bytes(W, crc=True)
    put("a.ckpt", field(1, field(1, b"table") + field(3, b"")) + data)
    assert_same(checkpoint.load("a.ckpt", skip=["table"]), W)


# What is skipped


def test_a_skip_that_matches_nothing_is_named():
    source = write("a.ckpt", {"w[0]": arange(1), "v": arange(1), "note": "text"})
    said = warned(checkpoint.reshard, source, "b", skip=["w[0]", "no*", "optimizer.*"])
    assert said == "--skip 'optimizer.*' matches nothing; the names are like 'v'"


def test_what_is_skipped_is_no_reason_to_refuse():
    entries = {"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}
    put("a.safetensors", with_header(entries | {"odd": {"dtype": "Q3", "shape": [5], "data_offsets": [1, 3]}}, b"123"))
    put("a.ckpt", ckpt_entry("w", "UInt8", [1], b"1") + ckpt_entry("odd", "Q3", [5], b"23"))
    put("indexed/w.safetensors", with_header(entries, b"1"))
    index = {"weight_map": {"w": "w.safetensors", "odd": "gone.safetensors"}}
    put("indexed/model.safetensors.index.json", json.dumps(index))
    checkpoint.reshard(write("b.safetensors", {"w": np.uint8([49]), "odd": np.uint8([0])}), "ours", max_file_size=1)
    os.remove("ours/model-00002-of-00002.safetensors")
    put("a.pt", torch_save({"w": np.uint8([49]), "odd.x": 1, "odd": {"x": 2}}))
    for source in ("a.safetensors", "a.ckpt", "indexed", "ours", "a.pt"):
        with refused("'odd"):
            checkpoint.load(source)
        assert lists(checkpoint.load(source, skip=["odd*"])) == {"w": [49]}


# Arrays that overlap


def test_tied_arrays_are_filled_only_if_both_names_have_the_same():
    checkpoint.save("a", {"embed": arange(4), "same": arange(4), "head": arange(4, start=1)})
    tied, wide = np.zeros(4, "f4"), np.zeros(8, "f4")
    with refused("out['embed'] and out['head'] are one array", "differ"):
        checkpoint.load("a", out={"embed": tied, "head": tied})
    with refused("out['embed'] and out['same'] overlap"):
        checkpoint.load("a", out={"embed": wide[:4], "same": wide[3:7]})
    assert not tied.any() and not wide.any()
    checkpoint.load("a", out={"embed": tied, "same": tied, "head": wide[::2]})
    checkpoint.load("a", out={"embed": wide[1::2], "head": wide[::2]})
    assert (tied.tolist(), wide.tolist()) == ([0, 1, 2, 3], [1, 0, 2, 1, 3, 2, 4, 3])


# Surroundings


@pytest.mark.parametrize("marked", [True, False])
def test_a_hub_cache_whose_repositories_share_their_blobs(marked):
    snapshot = Path("cache/models--a--b/snapshots/c")
    put(snapshot / "model.safetensors.index.json", json.dumps({"weight_map": {"w": "w.safetensors"}}))
    write("cache/blobs/12/1234", W)
    put("cache/blobs/.huggingface-shared-blobs" if marked else "cache/blobs/other", "1")
    os.mkdir("cache/models--a--b/blobs")
    os.symlink("../../blobs/12/1234", "cache/models--a--b/blobs/etag")
    os.symlink("../../blobs/etag", snapshot / "w.safetensors")
    if marked:
        assert_same(checkpoint.load(snapshot), W)
    else:
        with refused("outside the checkpoint"):
            checkpoint.load(snapshot)


@pytest.mark.parametrize("output", ["project/new/out", "project"])
def test_a_project_folders_group_is_kept(output):
    group = 12345 if os.geteuid() == 0 else os.getgroups()[-1]
    os.mkdir("project")
    os.chown("project", -1, group)
    os.chmod("project", 0o2770)
    checkpoint.save(output, W, mode=0o770)
    for path in Path("project").rglob("*"):
        assert path.stat().st_gid == group
        assert bool(path.stat().st_mode & stat.S_ISGID) == path.is_dir()


@pytest.mark.parametrize("finished", [[], [0]])
def test_what_a_killed_rank_left_does_not_block_the_next_run(finished):
    source = write("a.ckpt", W)
    for rank in finished:
        checkpoint.reshard(source, "b", dst=HALVES, rank=rank)
    if child := os.fork():
        os.waitpid(child, 0)
    else:
        try:
            checkpoint.reshard(source, "b", dst=HALVES, rank=1, progress=lambda *_: os._exit(0))
        finally:
            os._exit(1)
    assert len(os.listdir("b")) == len(finished) + 1
    checkpoint.reshard(source, "b", overwrite=bool(finished))
    assert everything_in("b") == ["layoutmath.json", "model.ckpt"]


def test_the_loser_of_two_runs_is_told_so():
    source = write("a.ckpt", W)
    with refused("changed during this run, perhaps by another", "b exists"):
        checkpoint.reshard(source, "b", progress=lambda *_: checkpoint.reshard(source, "b", dst=HALVES))
    assert sorted(os.listdir()) == ["a.ckpt", "b"]
    assert checkpoint.inspect("b").ranks == 2


def test_threads_that_cannot_be_had_are_done_without(monkeypatch):
    def start(_):
        raise RuntimeError("can't start new thread")

    synced = []
    monkeypatch.setattr(threading.Thread, "start", start)
    monkeypatch.setattr(staging, "_WORTH_A_SYNC", 1)
    monkeypatch.setattr(staging, "sync", lambda path: synced.append(path.name))
    checkpoint.reshard(write("a.safetensors", W), "b", threads=4)
    assert_same(read("b"), W)
    assert "model.safetensors" in synced


def test_a_git_lfs_pointer_is_called_that_in_any_format():
    for name in ("model.safetensors", "pytorch_model.bin", "model.safetensors.index.json"):
        with refused(name, "git lfs pull"):
            checkpoint.inspect(put(f"{name}.d/{name}", "version https://git-lfs.github.com/spec/v1\nsize 5\n").parent)


def test_absurd_padding_is_refused_at_once():
    with refused("tensor 'w'", "padding would take", "the limit is 68,719,476,736"):
        checkpoint.reshard(write("a.ckpt", W), "b", dst={"w": tp(2, lm.Cut("tp", uneven="pad", unit=2**45))})
