"""What every format must do. Each has a sample here, made without layoutmath's writers unless the format is ours."""

import contextlib
import json
import os
import shutil
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import layoutmath as lm
from layoutmath import checkpoint
from layoutmath.checkpoint.formats import FORMATS, WRITTEN, writer_of
from tests.checkpoint import deepspeed_files, small_models
from tests.checkpoint.containers.archives import Made, View, torch_save, without_crcs
from tests.checkpoint.files import BFLOAT16, SAMPLES, arange, assert_same, put, read, tp, write
from tests.checkpoint.test_orbax import save as save_orbax

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ARRAYS = {"w": arange(6, 4), "half": arange(5, dtype=BFLOAT16), "step": arange(dtype="int64", start=7)}


def safetensors(folder):
    write(folder / "model.safetensors", ARRAYS)
    return ARRAYS


def ckpt(folder):
    write(folder / "net.ckpt", ARRAYS, entry_bytes=40, crc=False)
    return ARRAYS


def unified(folder):
    write(folder / "part0.safetensors", {"w": ARRAYS["w"]})
    write(folder / "hyper_param.safetensors", {"step": ARRAYS["step"]})
    put(folder / "param_name_map.json", json.dumps({"w": "part0.safetensors"}))
    return {name: ARRAYS[name] for name in ("w", "step")}


def ours(folder):
    checkpoint.reshard(write("whole.safetensors", ARRAYS), folder, dst={"w": tp(2, None, "tp")})
    return ARRAYS


def dcp_safetensors(folder):
    for rank in range(2):
        notes = {"DCP_SHARDING_INFO": json.dumps({"w": {"saved_offsets": [3 * rank, 0]}})}
        shard = {"w": ARRAYS["w"][3 * rank :][:3]}
        write(folder / f"shard-0000{rank + 1}-model-00001-of-00001.safetensors", shard, metadata=notes)
    return {"w": ARRAYS["w"]}


def distcp(folder):
    """Without its CRCs, as torch writes it on request, so that damage gets as far as the tensors' pickles."""
    shutil.copytree(SAMPLES / "distcp", folder)
    for path in folder.glob("*.distcp"):
        head, *entries = path.read_bytes().split(b"PK\1\2")
        path.write_bytes(b"PK\1\2".join([head, *(entry[:12] + bytes(4) + entry[16:] for entry in entries)]))
    expected = {"rows": arange(5, 3, dtype=BFLOAT16), "one": np.array([[1234567, 7654321]]), "turned": arange(2, 3, 40)}
    return expected | {"fp8": arange(4, dtype="float8_e4m3fn"), "empty": arange(0, 4), "optim.step": arange(start=7)}


def torch(folder):
    base = arange(24)
    put(folder / "model.pt", without_crcs(torch_save({"w": ARRAYS["w"], "turned": View(base, 2, (3, 2), (1, 4))})))
    return {"w": ARRAYS["w"], "turned": base[2:10].reshape(2, 4).T[:3]}


def accelerate(folder):
    return distcp(folder / "pytorch_model_fsdp_0")


def meta_llama(folder):
    name, query = "layers.0.attention.wq.weight", arange(4, 4)
    for rank in range(2):
        put(folder / f"consolidated.0{rank}.pth", torch_save({name: query[2 * rank :][:2].copy()}, legacy=True))
    return {name: query}


def orbax(folder):
    save_orbax(folder, {(name,): array for name, array in ARRAYS.items()}, chunk=4)
    return ARRAYS


def deepspeed(folder):
    groups = [{"w": (5, 3)}]
    deepspeed_files.save(folder, 3, 2, groups=groups, encode=lambda tree: without_crcs(torch_save(tree)))
    tensors = deepspeed_files.contents(groups)
    states = {kind: tensors[kind]["w"] for kind in deepspeed_files.KINDS} | {"step": arange(start=2)}
    weights = {f"model.{name}": weight for name, weight in tensors["weights"].items()}
    return weights | {f"optimizer.state.w.{kind}": state for kind, state in states.items()}


def megatron(folder):
    """`torch_dist` has the files of `distcp`, so this is the older form."""
    name, arguments = "decoder.layers.0.mlp.linear_fc2.weight", {"tensor_model_parallel_size": 2}
    for rank, shard in enumerate(np.hsplit(ARRAYS["w"], 2)):
        tree = {"args": Made("argparse.Namespace", state=arguments), "model": {name: shard.copy()}}
        put(folder / f"mp_rank_0{rank}/model_optim_rng.pt", without_crcs(torch_save(tree)))
    return {name: ARRAYS["w"]}


def vllm(folder):
    small_models.save(folder, small_models.configuration(num_hidden_layers=1))
    gate, up = arange(12, 8), arange(12, 8, start=100)
    for rank, rows in enumerate((slice(6), slice(6, 12))):
        fused = {"model.layers.0.mlp.gate_up_proj.weight": np.vstack([gate[rows], up[rows]])}
        write(folder / f"model-rank-{rank}-part-0.safetensors", fused)
    return {"model.layers.0.mlp.gate_proj.weight": gate, "model.layers.0.mlp.up_proj.weight": up}


# For each format: what makes its sample in a new folder, and returns the tensors that are in it.
MAKERS = {
    "safetensors": safetensors,
    "ckpt": ckpt,
    "unified": unified,
    "layoutmath": ours,
    "dcp-safetensors": dcp_safetensors,
    "distcp": distcp,
    "torch": torch,
    "accelerate": accelerate,
    "meta-llama": meta_llama,
    "orbax": orbax,
    "deepspeed": deepspeed,
    "megatron": megatron,
    "vllm": vllm,
}


def the_safetensors_library(folder):
    from safetensors import deserialize

    entries = dict(deserialize((folder / "model.safetensors").read_bytes()))
    return {
        name: np.frombuffer(entry["data"], ARRAYS[name].dtype).reshape(entry["shape"])
        for name, entry in entries.items()
    }


# For each format that is written: a reader that is not ours, or else the tests in which its framework reads it.
READERS = {"safetensors": the_safetensors_library, "ckpt": read}
PEERS = {
    "huggingface": "test_trainers.py",
    "dcp": "test_trainers.py",
    "deepspeed": "test_deepspeed.py",
    "megatron": "test_megatron.py",
    "vllm": None,  # which needs a GPU; test_vllm.py follows its source
}


def test_no_format_is_left_out():
    assert MAKERS.keys() == {entry.name for entry in FORMATS if entry.marks}
    assert READERS.keys() | PEERS.keys() == set(WRITTEN)


def tensors_of(source, **options):
    return {name: value for name, value in checkpoint.load(source, **options).items() if isinstance(value, np.ndarray)}


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file() and path.stat().st_size)


@pytest.fixture(params=MAKERS)
def expected(request):
    return MAKERS[request.param](Path("sample"))


@pytest.mark.parametrize("memory", [256, "1M"])
def test_it_is_read_and_survives_a_split_and_a_merge(expected, memory):
    assert_same(tensors_of("sample", memory=memory), expected)
    layouts = {name: tp(3, "tp", uneven="ceil") if array.ndim else tp(3) for name, array in expected.items()}
    checkpoint.reshard("sample", "split", dst=layouts, format="safetensors", memory=memory)
    checkpoint.reshard("split", "merged", memory=memory)
    assert_same(read("merged"), expected)


def test_a_truncated_file_is_named_and_nothing_is_written(expected):
    for path in files_in(checkpoint.inspect("sample").path):
        if path not in [file.location.path for file in checkpoint.inspect("sample")._origin.files]:
            continue
        sound = path.read_bytes()
        for size in ((len(sound) + 1) // 2, len(sound) - 2):
            os.truncate(path, size)
            with pytest.raises(lm.LayoutError, match=path.name):
                checkpoint.reshard("sample", "out")
            path.write_bytes(sound)
    assert not os.path.exists("out")
    assert_same(tensors_of("sample"), expected)


@pytest.mark.hypothesis
def test_damaged_offsets_and_strides_never_reach_outside_a_buffer(expected):
    """The tensors are really copied. Small changes to small numbers, in text or in binary, get the furthest."""
    files = {path: path.read_bytes() for path in files_in("sample")}
    numbers = {path: [at for at, byte in enumerate(data) if 0 < byte < 58] for path, data in files.items()}

    @settings(deadline=5000)
    @given(st.randoms(use_true_random=True))
    def check(rng):
        path = rng.choice([path for path in files if numbers[path]])
        data = bytearray(files[path])
        for at in rng.choices(numbers[path], k=rng.choice((1, 1, 3))):
            data[at] = max(data[at] + rng.choice((-2, -1, 1, 2, 40)), 0)
        path.write_bytes(data)
        with contextlib.suppress(lm.LayoutError):
            if sum(tensor.nbytes for tensor in checkpoint.inspect("sample").tensors.values()) < 1 << 20:
                checkpoint.load("sample", checksums=False, memory=1024, threads=1)
        path.write_bytes(files[path])

    check()


@pytest.mark.parametrize("format", READERS)
def test_what_is_written_is_read_by_another_reader_and_by_ours(format):
    checkpoint.reshard(write("whole.safetensors", ARRAYS), "out", format=format, memory=256)
    assert_same(READERS[format](Path("out")), ARRAYS)
    assert_same(tensors_of("out"), ARRAYS)
    checkpoint.reshard("whole.safetensors", "out", format=format, overwrite=True)


LLAMA = small_models.configuration(num_hidden_layers=1)
STARTS = {"weights": 1, "exp_avg": 100_000, "exp_avg_sq": 200_000}
TRAINED = {kind: small_models.weights_of(LLAMA, start) for kind, start in STARTS.items()}
RESUMED = [format for format in WRITTEN if writer_of(format).resumes]


def training_run():
    """A small Llama after three steps, as a training script saves it."""
    weights = TRAINED["weights"]
    states = {
        name: {"step": arange(start=3), **{kind: TRAINED[kind][name] for kind in ("exp_avg", "exp_avg_sq")}}
        for name in weights
    }
    group = {"params": list(weights), "lr": 0.5, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.0}
    put("run/run.pt", torch_save({"model": weights, "optimizer": {"state": states, "param_groups": [group]}}))
    put("run/docs/card.md", "a side file")
    return small_models.save("run", LLAMA)


@pytest.mark.parametrize("format", WRITTEN)
def test_every_writer_keeps_the_weights_and_the_side_files_and_replaces_only_its_own(format):
    checkpoint.reshard(training_run(), "out", format=format, memory=1024)
    checkpoint.reshard("run", "out", format=format, overwrite=True)
    checkpoint.reshard("out", "exported", format="huggingface")
    assert_same(read("exported"), TRAINED["weights"])
    assert Path("exported/docs/card.md").read_text() == "a side file"
    put("out/docs/mine.md", "work")
    with pytest.raises(lm.LayoutError, match=r"move 'docs/mine\.md' away"):
        checkpoint.reshard("run", "out", format=format, overwrite=True)


@pytest.mark.parametrize(("first", "second"), list(permutations(RESUMED, 2)))
def test_the_optimizers_state_goes_from_one_trainer_to_another(first, second):
    checkpoint.reshard(training_run(), "first", format=first)
    checkpoint.reshard("first", "second", format=second)
    for kind, expected in TRAINED.items():
        checkpoint.reshard("second", kind, only=kind, format="huggingface")
        assert_same(read(kind), expected)
