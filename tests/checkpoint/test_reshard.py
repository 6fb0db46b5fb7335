"""The executor: any layout to any other, whatever the memory, reading and writing no more than it must."""

import os
import resource
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layoutmath as lm
from layoutmath import checkpoint
from layoutmath.checkpoint import executor, parsing, routes
from layoutmath.checkpoint.contents import chunks
from layoutmath.checkpoint.contents.metadata import Placement
from layoutmath.checkpoint.formats import ckpt
from layoutmath.checkpoint.formats.containers import safetensors
from layoutmath.checkpoint.sharding.base import LayoutTable, Sharding
from layoutmath.checkpoint.storage.local import LocalStore
from layoutmath.models.replicas import fewest, primaries_among
from tests.checkpoint.files import (
    BFLOAT16,
    CODES,
    arange,
    assert_same,
    header_of,
    item,
    known,
    lists,
    put,
    read,
    read_ranks,
    refused,
    tp,
    with_header,
    write,
    write_ranks,
    write_split,
)
from tests.strategies import expected_shard, generated, marked, random_reshard

MIB = 1 << 20


@pytest.mark.filterwarnings("ignore:MindSpore takes a .ckpt entry of shape")
@given(
    generated(random_reshard, world=6),
    st.sampled_from([256, 300, 1000, "1M"]),
    st.sampled_from(["safetensors", "ckpt"]),
    st.sampled_from([np.uint8, np.float16, np.float64]),
    st.booleans(),
)
def test_any_layouts_give_the_references_shards(case, memory, form, dtype, copies):
    whole = marked(case.shape, dtype)
    turned = whole if case.axes is None else whole.transpose(case.axes)
    src, dst = case.src.build(), case.dst.build()
    shards = {rank: expected_shard(case.src, whole, rank, padding=77) for rank in range(max(src.mesh.ranks) + 1)}
    before, after = LayoutTable({"w": [src]}), LayoutTable({"w": [dst]})
    before.place = lambda name, ndim: (name, (Placement(src, declared=case.shape),))
    after.place = lambda name, ndim: (name, (Placement(dst, case.axes),))
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint.sharding, "resolve", lambda spec, *_: spec or Sharding())
        patch.setattr(LocalStore, "gap", 8)
        patch.setattr(chunks, "LONG_RUN", 24)
        patch.setattr(ckpt, "ENTRY_BYTES", 40)
        folder = Path(name)
        write_ranks(folder / "a", {rank: {} if shard is None else {"w": shard} for rank, shard in shards.items()})
        options = {"src": before, "dst": after, "memory": memory, "format": form, "copies": copies}
        predicted = checkpoint.reshard(folder / "a", folder / "b", dry_run=True, **options)
        assert checkpoint.reshard(folder / "a", folder / "b", **options) == predicted
        written = read_ranks(folder / "b")
        for rank, found in enumerate(written):
            expected = expected_shard(case.dst, turned, rank)
            if copies or found:
                assert_same(found, {} if expected is None else {"w": expected})
            if expected is not None and not copies:
                assert sum("w" in written[other] for other in dst.copies(turned.shape, rank)) == 1
        assert_same(checkpoint.load(folder / "b", memory=memory), {"w": whole})
        checkpoint.verify(folder / "b", folder / "a", dst=before, memory=memory)


@pytest.fixture
def calls(monkeypatch):
    """The sizes of the executor's reads and writes, and the offsets of its writes."""
    seen = {"reads": [], "writes": [], "offsets": []}
    preadv, pwritev = os.preadv, os.pwritev

    def reading(descriptor, buffers, offset):
        if offset > 8:  # or else it is a header
            seen["reads"].append(len(buffers[0]))
        return preadv(descriptor, buffers, offset)

    def writing(descriptor, buffers, offset):
        if len(buffers[-1]) > 4096:  # or else it is the manifest. A header goes with the bytes after it.
            seen["writes"].append(len(buffers[-1]))
            seen["offsets"].append(offset)
        return pwritev(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", reading)
    monkeypatch.setattr(os, "pwritev", writing)
    return seen


@pytest.mark.parametrize(
    ("band", "reads", "writes"), [(4 * MIB, [MIB] * 4, [4 * MIB]), (MIB, [MIB // 4] * 16, [MIB] * 4)]
)
def test_columns_merge_in_a_few_large_reads_and_sequential_writes(calls, monkeypatch, band, reads, writes):
    monkeypatch.setattr(executor, "BUFFER", band)
    arrays, layouts = {"w": arange(1024, 1024)}, {"w": tp(4, None, "tp")}
    checkpoint.reshard(write_split("a", arrays, layouts), "b", src=layouts, threads=1)
    assert (calls["reads"], calls["writes"]) == (reads, writes)
    assert calls["offsets"] == sorted(calls["offsets"])
    assert_same(read("b"), arrays)


@pytest.mark.parametrize("dims", [("tp",), (None, "tp"), ()])
@pytest.mark.parametrize("memory", ["256M", "1M"])
def test_each_byte_is_read_once_with_its_checksum(calls, dims, memory):
    arrays = {"w": arange(600, 1200)}
    copied = lm.Layout(lm.Mesh({"dp": 2, "tp": 2}), dims)
    checkpoint.reshard(write("whole.safetensors", arrays), "a", dst={"w": copied})
    calls["reads"].clear()
    report = checkpoint.reshard("a", "b", dst={"w": lm.Layout(lm.Mesh({"dp": 2, "tp": 3}), dims)}, memory=memory)
    assert report.bytes_read == sum(calls["reads"]) == arrays["w"].nbytes
    assert report.source_ranks == ((0, 1) if dims else (0,))
    assert report.bytes_written == sum(path.stat().st_size for path in Path("b").glob("*/*"))


@pytest.mark.parametrize("layout", [tp(5, lm.Cut("tp", cyclic=3)), tp(5, flat=lm.Cut("tp", cyclic=1))])
def test_shards_that_take_turns_share_one_pass_over_the_source(layout):
    whole = arange(30_000, 16)
    report = checkpoint.reshard(write("a.safetensors", {"w": whole}), "b", dst={"w": layout}, memory="256K")
    assert report.bytes_read < 1.02 * whole.nbytes
    assert_same(read("b/rank_4"), {"w": layout.shard(whole, 4)})


def test_one_rank_skips_the_long_gaps_between_its_columns():
    arrays = {"w": arange(8, 8192)}
    report = checkpoint.reshard(write("w.safetensors", arrays), "out", dst={"w": tp(4, None, "tp")}, rank=1)
    assert report.bytes_read == arrays["w"].nbytes // 4
    assert_same(read("out/rank_1"), {"w": arrays["w"][:, 2048:4096]})


@pytest.mark.parametrize("dims", [("tp",), (None, "tp")])
@pytest.mark.parametrize(("memory", "threads"), [(MIB // 2, 1), (4 * MIB, 2)])
def test_memory_is_capped_below_the_size_of_one_shard(dims, memory, threads):
    arrays, layouts = {"w": arange(2048, 1280)}, {"w": tp(2, *dims)}
    write_split("a", arrays, layouts)
    tracemalloc.start()
    checkpoint.reshard("a", "b", src=layouts, memory=memory, threads=threads)
    checkpoint.verify("a", "b", src=layouts, memory=memory, threads=threads)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert memory // 2 < peak < memory + MIB // 4
    assert_same(read("b"), arrays)


def test_a_flat_cyclic_cut_takes_no_memory_for_each_element():
    arrays, layout = {"w": arange(300, 256)}, tp(2, flat=lm.Cut("tp", cyclic=1))
    write("a.safetensors", arrays)
    tracemalloc.start()
    checkpoint.reshard("a.safetensors", "b", dst={"w": layout}, memory=MIB)
    checkpoint.reshard("b", "c", memory=MIB)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * MIB
    assert_same(read("b/rank_1"), {"w": arrays["w"].ravel()[1::2]})
    assert_same(read("c"), arrays)


def test_more_files_than_may_be_open():
    arrays, layouts = {"w": arange(6, 600), "v": arange(600)}, {"w": tp(100, None, "tp"), "v": tp(100, "tp")}
    write_split("a", arrays, layouts)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 30, limits[1]))
    try:
        checkpoint.reshard("a", "b", src=layouts, dst={"w": tp(120, None, "tp"), "v": tp(120, "tp")}, threads=4)
        assert_same(checkpoint.load("b"), arrays)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_every_dtype_keeps_its_bits_and_is_aligned():
    noise = np.random.default_rng(0).bytes(6 * 8 * 8)
    arrays = {name: np.frombuffer(noise, known(name))[:42].reshape(7, 6) for name in CODES}
    checkpoint.reshard(write("a.safetensors", arrays), "b", dst=dict.fromkeys(arrays, tp(2, None, "tp")))
    checkpoint.reshard("b", "c")
    assert_same(read("c"), arrays)
    assert_same(checkpoint.load("b"), arrays)
    header, _ = header_of("b/rank_0/model.safetensors")
    assert all(header[name]["data_offsets"][0] % array.itemsize == 0 for name, array in arrays.items())
    with refused("'complex64'", ".ckpt cannot hold", "--format safetensors"):
        checkpoint.reshard("b", "d", format="ckpt")


@pytest.mark.parametrize(("code", "bits"), [("F4", 4), ("F6_E2M3", 6)])
@pytest.mark.parametrize("memory", [256, "1M"])
def test_elements_below_a_byte_move_in_whole_bytes(code, bits, memory):
    packed = arange(40, 2 * bits, dtype=np.uint8)
    entry = {"dtype": code, "shape": [40, 16], "data_offsets": [0, packed.size]}
    source = put("a.safetensors", with_header({"w": entry}, packed.tobytes()))
    checkpoint.reshard(source, "b", dst={"w": tp(2, None, "tp")}, memory=memory)
    assert header_of("b/rank_1/model.safetensors")[1] == packed[:, bits:].tobytes()
    checkpoint.reshard("b", "c", dst={"w": tp(4, "tp")}, memory=memory)
    assert header_of("c/rank_3/model.safetensors")[1] == packed[30:].tobytes()
    checkpoint.verify(source, "c", memory=memory)
    with refused("tensor 'w'", "would cut or turn a byte"):
        checkpoint.reshard(source, "d", dst={"w": tp(16, None, "tp")})
    with refused("'w'", "packed below a byte"):
        checkpoint.load(source)
    with refused("'w'", "shape (1,) does not fill whole bytes"):
        checkpoint.inspect(put("odd.safetensors", with_header({"w": {**entry, "shape": [1]}})))


def test_what_safetensors_cannot_hold(monkeypatch):
    with refused("reserves the name '__metadata__'"):
        checkpoint.save("a", {"__metadata__": arange(1)})
    with refused("'w' is complex128", "cannot hold"):
        checkpoint.save("a", {"w": arange(1, dtype=complex)})
    monkeypatch.setattr(safetensors, "MAX_HEADER", 100)
    with refused("a header of", "past the limit of safetensors, 100"):
        checkpoint.save("a", {"w" * 100: arange(1)})


def test_the_safetensors_library_reads_what_we_write():
    from safetensors.numpy import load_file

    arrays = {"é": arange(3, dtype=np.int8), "scalar": arange(), "empty": arange(0, 4), "w": arange(2, 2, dtype="f8")}
    checkpoint.reshard(write("a.ckpt", arrays), "b", format="safetensors")
    assert_same(load_file("b/model.safetensors"), arrays)


def test_padding_is_never_read_and_is_written_as_zeros():
    vocabulary = arange(10, 2, start=1)
    padded = np.concatenate([vocabulary, np.full((2, 2), np.nan, "f4")])
    write_ranks("tp2", [{"embed": padded[:6]}, {"embed": padded[6:]}])
    rules = '[mesh]\ntp = 2\n[default]\ndims = [{axis = "tp", unit = 2, uneven = "pad"}]\nshape = [10, -1]'
    put("rules.toml", rules)
    checkpoint.reshard("tp2", "tp4", src="rules.toml", dst="rules.toml:tp=4")
    stacked = np.concatenate([rank["embed"] for rank in read_ranks("tp4")])
    assert stacked.tolist() == [*vocabulary.tolist(), *[[0, 0]] * 6]
    checkpoint.reshard("tp4", "whole")
    assert_same(read("whole"), {"embed": vocabulary})
    checkpoint.verify("whole", "tp2", dst="rules.toml")
    with refused("'embed'", "padded or repeated", "give `shape`"):
        checkpoint.inspect("tp2", src=put("open.toml", rules.rpartition("\n")[0]))


def test_flat_shards_with_padding_for_each_parameter():
    arrays = {"a": arange(5, start=1), "b": arange(3, start=11), "c": arange(2, start=21)}
    zero = [dict.fromkeys(arrays, lm.Layout(lm.Mesh({"dp": n}), flat=lm.Cut("dp", uneven="pad"))) for n in (2, 3, 4)]
    checkpoint.reshard(write("w.safetensors", arrays), "two", dst=zero[0])
    checkpoint.reshard("two", "three", dst=zero[1])
    assert list(map(lists, read_ranks("three"))) == [
        {"a": [1, 2], "b": [11], "c": [21]},
        {"a": [3, 4], "b": [12], "c": [22]},
        {"a": [5, 0], "b": [13], "c": [0]},
    ]
    checkpoint.reshard("three", "four", dst=zero[2])
    assert lists(read("four/rank_3")) == {"a": [0, 0], "b": [0], "c": [0]}


@pytest.mark.parametrize(
    ("length", "sizes", "held"),
    [(5, {"a": 4}, [[0, 1], [2, 3], [4], []]), (2, {"a": 4, "b": 2}, [[0], [], [1], *[[]] * 5])],
)
def test_empty_shards_survive_without_a_manifest(length, sizes, held):
    layouts = {"w": lm.Layout(lm.Mesh(sizes), (tuple(sizes),), uneven="ceil")}
    with pytest.warns(UserWarning, match=r"shape \(0,\) for a scalar, and so will misread 'w'"):
        checkpoint.reshard(write("w.ckpt", {"w": arange(length)}), "out", dst=layouts)
    assert [rank["w"].tolist() for rank in read_ranks("out")] == held
    os.remove("out/layoutmath.json")
    assert_same(checkpoint.load("out", src=layouts), {"w": arange(length)})


def test_a_target_reads_only_the_ranks_that_hold_its_rows():
    strategies = [{"w": item([1, 64], [0])}, {"w": item([2], [0])}]
    write_ranks("a", [{"w": arange(2, start=2 * rank)} for rank in range(64)])
    assert checkpoint.inspect("a", src=strategies[0]).tensors["w"].shape == (128,)
    report = checkpoint.reshard("a", "b", src=strategies[0], dst=strategies[1], rank=0)
    assert list(report.source_ranks) == checkpoint.source_ranks(*strategies, 0) == list(range(32))


def test_equal_layouts_share_one_plan(monkeypatch):
    planned = []
    monkeypatch.setattr(routes, "plan", lambda *given, **options: planned.append(given) or lm.plan(*given, **options))
    arrays = {f"w{number}": arange(24, 1, dtype=BFLOAT16) for number in range(50)}
    layouts = dict.fromkeys(arrays, tp(8, "tp"))
    checkpoint.reshard(write_split("a", arrays, layouts), "b", src=layouts, dst=dict.fromkeys(arrays, tp(6, "tp")))
    assert len(planned) == 1


def test_without_copies_the_ranks_keep_even_shares():
    arrays = {f"w{index}": arange(size * 100) for index, size in enumerate([2, 4, 2, 8, 2, 4, 2])}
    checkpoint.reshard(write("a.safetensors", arrays), "b", dst=dict.fromkeys(arrays, tp(3)), copies=False)
    assert [sum(array.size for array in rank.values()) for rank in read_ranks("b")] == [800, 800, 800]
    for rank in range(3):
        checkpoint.reshard("a.safetensors", "c", dst=dict.fromkeys(arrays, tp(3)), copies=False, rank=rank)
    assert list(map(lists, read_ranks("c"))) == list(map(lists, read_ranks("b")))
    assert_same(checkpoint.load("c"), arrays)


def test_one_rank_without_copies_needs_the_whole_source():
    layouts = {"w": tp(2, "tp")}
    with refused("without copies needs all the source's ranks"):
        checkpoint.reshard(write_ranks("a", [{"w": arange(1)}]), "b", src=layouts, dst=layouts, rank=0, copies=False)


def test_choices_among_copies():
    assert fewest([(0, 1, 2, 3), (1, 3), (3, 7), (4,)]) == {3, 4}
    assert primaries_among([((5, (0, 1)),), ((4, (0,)),), ((1, (0, 1)), (1, (2,)))]) == [(1,), (0,), (0, 2)]


def test_progress_counts_up_to_the_total():
    seen = []
    checkpoint.reshard(write("a.ckpt", {"w": arange(100)}), "b", memory=256, progress=lambda *pair: seen.append(pair))
    assert seen == [(192, 400), (384, 400), (400, 400)]


@pytest.mark.parametrize(
    ("text", "size"), [("256M", 256 * MIB), ("1.5 GiB", 3 << 29), ("5gb", 5 * 10**9), ("300B", 300)]
)
def test_sizes(text, size):
    assert parsing.parse_size(text, "memory") == size


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"memory": "lots"}, ["memory is 'lots'", "256M"]),
        ({"memory": 10}, ["memory", "256", "not 10"]),
        ({"threads": 0}, ["threads", "not 0"]),
        ({"format": "npz"}, ["format is 'npz'", "'safetensors' or 'ckpt'"]),
        ({"mode": 0o444}, ["mode is 444"]),
        ({"rank": 0}, ["whole tensors have no ranks"]),
        ({"rank": 2, "dst": {"w": tp(2, "tp")}}, ["rank must be from 0 to 1, not 2"]),
        ({"dst": {"w": tp(3, "tp")}}, ["tensor 'w' of shape (4,)", "does not divide"]),
        ({"dst": "nowhere.json"}, ["nowhere.json", "no such strategy file"]),
        ({"model": "nowhere"}, ["nowhere is no folder"]),
    ],
)
def test_bad_options_write_nothing(options, words):
    with refused(*words):
        checkpoint.reshard(write("a.ckpt", {"w": arange(4)}), "b", **options)
    assert os.listdir() == ["a.ckpt"]


@pytest.mark.parametrize("options", [{"memory": 1.5}, {"dst": 4}, {"comm": "world"}, {"rank": "0"}, {"threads": 2.0}])
def test_options_of_the_wrong_type(options):
    with pytest.raises(TypeError):
        checkpoint.reshard(write("a.ckpt", {"w": arange(4)}), "b", **{"dst": {"w": tp(2)}, **options})


@pytest.mark.parametrize("text", ["half of a pair: \ud800", "ends in \0"])
def test_text_that_a_ckpt_cannot_hold_is_kept_by_the_manifest(text):
    checkpoint.save("a", {"w": arange(2), "note": text})
    with pytest.warns(UserWarning, match="ckpt cannot hold 'note'"):
        checkpoint.reshard("a", "b", format="ckpt")
    assert checkpoint.load("b")["note"] == text
