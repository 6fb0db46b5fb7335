"""`verify` finds the first difference between checkpoints, and between copies."""

import numpy as np
import pytest

import layoutmath as lm
from layoutmath import checkpoint
from tests.checkpoint.files import SAMPLES, arange, flip, put, refused, tp, write, write_ranks, write_split

MESH = lm.Mesh({"dp": 2, "tp": 2})


@pytest.mark.parametrize("memory", [256, "1M"])
@pytest.mark.parametrize(
    "layout", [tp(3, None, "tp"), tp(2, lm.Cut("tp", cyclic=2)), lm.Layout(MESH, ("tp",), flat="dp")], ids=str
)
def test_the_place_is_given_in_the_whole_tensor(layout, memory):
    changed = arange(20, 6)
    changed[15, 5] = changed[19, 5] = -1
    checkpoint.reshard(write("changed.ckpt", {"w": changed}), "b", dst={"w": layout})
    with refused("tensor 'w' differs at [15, 5]: 95.0 in a.safetensors, but -1.0 in b/rank_"):
        checkpoint.verify(write("a.safetensors", {"w": arange(20, 6)}), "b", memory=memory)


def test_the_place_is_before_any_transposition():
    checkpoint.reshard(write("c.ckpt", {"w": np.eye(2, 3, 2)}), "b", dst=put("t.toml", "[default]\ntranspose = true"))
    with refused("differs at [0, 2]"):
        checkpoint.verify(write("a.ckpt", {"w": np.zeros((2, 3))}), "b")


def test_bits_are_compared_and_not_values():
    quiet = np.array([np.nan], np.float32)
    checkpoint.verify(write("a.ckpt", {"w": quiet}), write("b.safetensors", {"w": quiet}))
    with refused("nan in a.ckpt, but nan in c.ckpt (in their bits)"):
        checkpoint.verify("a.ckpt", write("c.ckpt", {"w": -quiet}))
    with refused("0.0 in d.ckpt, but -0.0"):
        checkpoint.verify(write("d.ckpt", {"w": arange(1)}), write("e.ckpt", {"w": -arange(1)}))


@pytest.mark.parametrize("first", [True, False])
def test_copies_must_agree_on_either_side(first):
    layouts = {"w": lm.Layout(MESH, ("tp",))}
    flip(write_split("a", {"w": arange(4, dtype=np.uint8)}, layouts) / "rank_3/net-1_1.safetensors", -1)
    whole = write("whole.ckpt", {"w": arange(4, dtype=np.uint8)})
    with refused("differs at [3]: 3 in", "but 2 in a/rank_3"):
        checkpoint.verify("a", whole, src=layouts) if first else checkpoint.verify(whole, "a", dst=layouts)


def test_heads_that_fused_shards_repeat_must_agree():
    layouts = {"qk": tp(2, lm.Cut("tp", parts=(2, 1), uneven="repeat"))}
    write_ranks("a", [{"qk": np.array([0, 5])}, {"qk": np.array([1, 6])}])
    with refused("'qk' differs at [2]"):
        checkpoint.verify("a", src=layouts)


def test_a_copy_of_only_some_rows_is_compared_where_it_has_them():
    layouts = {"w": lm.Layout(MESH, ("tp",))}
    write_split("a", {"w": arange(200, dtype=np.uint8)}, layouts)
    write_ranks("a", {2: {}})
    flip("a/rank_3/net-1_1.safetensors", -1)
    with refused("differs at [199]: 199 in a/rank_1", "198 in a/rank_3"):
        checkpoint.verify("a", src=layouts, memory=256)


def test_alone_it_checks_every_checksum():
    checkpoint.reshard(write("a.ckpt", {"w": arange(4)}), "b", dst={"w": tp(2, "tp")})
    assert list(checkpoint.verify("b").tensors) == ["w"]
    flip("b/rank_1/model.ckpt", -1)
    with refused("rank_1/model.ckpt", "checksum of tensor 'w'"):
        checkpoint.verify("b")


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"note": "a"}, ["'w' is in a.ckpt, but not in b.ckpt"]),
        ({"w": arange(2), "v": arange(2)}, ["'v' is in b.ckpt, but not in a.ckpt"]),
        ({"w": arange(1, 2)}, ["float32 (2,) in a.ckpt, but float32 (1, 2)"]),
        ({"w": arange(2).view(np.int32)}, ["float32 (2,) in a.ckpt, but int32 (2,)"]),
        ({"w": arange(2), "note": "b"}, ["'note' is 'a' in a.ckpt, but 'b'"]),
        ({"w": arange(2)}, ["value 'note' is in a.ckpt, but not in b.ckpt", "--skip"]),
        ({"w": arange(2), "note": "a", "more": ""}, ["value 'more' is in b.ckpt, but not in a.ckpt"]),
    ],
)
def test_names_shapes_dtypes_and_values(other, words):
    with refused(*words):
        checkpoint.verify(write("a.ckpt", {"w": arange(2), "note": "a"}), write("b.ckpt", other))


def test_a_ckpt_has_the_metadata_of_safetensors_as_values():
    checkpoint.reshard(write("a.safetensors", {"w": arange(2)}, metadata={"license": "mine"}), "b", format="ckpt")
    assert checkpoint.verify("b", "a.safetensors").values == {"license": "mine"}
    with refused("'license' is 'yours' in c.safetensors, but 'mine' in b"):
        checkpoint.verify(write("c.safetensors", {"w": arange(2)}, metadata={"license": "yours"}), "b")


def test_pickled_objects_are_not_passed_off_as_the_same():
    with pytest.warns(UserWarning, match="not compared: 'object'$"):
        checkpoint.verify(SAMPLES / "distcp", SAMPLES / "distcp")


def test_each_side_is_described_by_its_own_option():
    whole, split = write("a.ckpt", {"w": arange(4)}), write_split("b", {"w": arange(4)}, {"w": tp(2, "tp")})
    with refused("nothing tells their layouts", "--to"):
        checkpoint.verify(whole, split)
    with refused("the other checkpoint, but there is none"):
        checkpoint.verify(whole, dst={"w": tp(2, "tp")})
