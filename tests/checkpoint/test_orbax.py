"""Orbax's folders, made here with tensorstore alone. tests/peers has those that Orbax makes."""

import json
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tensorstore

import layoutmath as lm
from layoutmath import LayoutError, checkpoint

KERNEL = np.arange(35).reshape(5, 7).astype(ml_dtypes.bfloat16)
TREE = {("params", "dense", "kernel"): KERNEL, ("opt_state", 0, "mu", "dense", "kernel"): KERNEL.astype("float32") / 2}
TREE |= {("step",): 7, ("name",): "tiny", ("nothing",): None, ("count",): np.array(3, "int32")}


def save(folder, tree=TREE, *, ocdbt=False, zarr3=False, chunk=2):
    Path(folder).mkdir(parents=True)
    base = {"driver": "file", "path": f"{Path(folder).absolute()}/", "file_io_sync": False}
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": base} if ocdbt else base).result()
    leaves, strings = {}, {}
    for keys, leaf in tree.items():
        name = ".".join(map(str, keys))
        kind = {str: "string", type(None): "None", int: "scalar"}.get(type(leaf), "jax.Array")
        listed = [{"key": str(key), "key_type": 1 if isinstance(key, int) else 2} for key in keys]
        leaves[str(keys)] = {"key_metadata": listed, "value_metadata": {"value_type": kind}}
        if kind == "string":
            strings[name] = leaf
        elif leaf is not None:
            array = np.asarray(leaf)
            spec = {"driver": "zarr3" if zarr3 else "zarr", "store_data_equal_to_fill_value": True}
            layout = tensorstore.ChunkLayout(chunk_shape=[chunk] * array.ndim)
            options = {"dtype": array.dtype, "shape": array.shape, "chunk_layout": layout, "create": True}
            tensorstore.open(spec, kvstore=store / f"{name}/", **options).result().write(array).result()
    flags = {"use_ocdbt": ocdbt, "use_zarr3": zarr3, "store_array_data_equal_to_fill_value": True}
    Path(folder, "_METADATA").write_text(json.dumps({"tree_metadata": leaves, **flags}))
    Path(folder, "_strings.json").write_text(json.dumps(strings))


@pytest.mark.parametrize("ocdbt", [False, True])
@pytest.mark.parametrize("zarr3", [False, True])
def test_every_leaf_and_any_shard(ocdbt, zarr3):
    save("item", ocdbt=ocdbt, zarr3=zarr3)
    loaded = checkpoint.load("item")
    assert loaded.keys() == {".".join(map(str, keys)) for keys in TREE}
    assert all(np.array_equal(loaded[".".join(map(str, keys))], leaf) for keys, leaf in TREE.items())
    columns = {"params.dense.kernel": lm.Layout(lm.Mesh({"tp": 2}), (None, lm.Cut("tp", uneven="ceil")))}
    assert checkpoint.load("item", columns, rank=1)["params.dense.kernel"].tobytes() == KERNEL[:, 4:].tobytes()


def test_a_managers_newest_finished_step():
    for step in ("1", "2", "3.orbax-checkpoint-tmp"):
        save(f"run/{step}/state", {**TREE, ("step",): int(step[0])}, chunk=8)
        Path(f"run/{step}/extra").mkdir()
        Path(f"run/{step}/extra/metadata").write_text('{"epoch": 5}')
        Path(f"run/{step}/_CHECKPOINT_METADATA").write_text("{}")
    with pytest.warns(UserWarning) as said:
        checkpoint.reshard("run", "out", only="exp_avg")
    assert [str(warning.message) for warning in said] == [
        "run has 2 steps; taking 2",
        "run: not copied to the output: '3.orbax-checkpoint-tmp/'",
    ]
    assert checkpoint.load("out")["dense.kernel"].tolist() == (KERNEL.astype("float32") / 2).tolist()
    assert checkpoint.inspect("run/2").values == {"step": 2, "name": "tiny", "nothing": None, "extra.epoch": 5}


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-3])])
def test_a_lost_chunk_is_not_taken_for_zeros(damage):
    save("item")
    damage(Path("item/params.dense.kernel/1.2"))
    with pytest.raises(LayoutError, match=r"^item/params\.dense\.kernel: .*1\.2[^\n]*$"):
        checkpoint.reshard("item", "out", only="weights")
    assert not Path("out").exists()


def test_without_tensorstore_the_extra_is_named(monkeypatch):
    save("item", {("step",): 1})
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(LayoutError, match=r"\[orbax\]"):
        checkpoint.inspect("item")
