"""Folders and files of `torch.save`, made here without torch. tests/peers has those that torch makes."""

import argparse
import json
from pathlib import Path

import numpy as np
import pytest

from layoutmath import LayoutError, checkpoint
from tests.checkpoint.containers.archives import Made, Named, View, torch_save

BASE = np.arange(24, dtype="float32")
MATRIX = BASE.reshape(4, 6).copy()
SPARSE = Made("torch._utils._rebuild_sparse_tensor", None, (BASE,))
pytestmark = pytest.mark.filterwarnings("ignore:safetensors cannot hold")


def put(name, tree, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(torch_save(tree, **options))
    return name


def listed(path, **options):
    loaded = checkpoint.load(path, **options)
    return {name: leaf.tolist() if isinstance(leaf, np.ndarray) else leaf for name, leaf in loaded.items()}


@pytest.mark.parametrize("name", ["model.pt", "epoch=1-step=10.ckpt", "checkpoint.pth.tar", "no_suffix"])
@pytest.mark.parametrize("legacy", [False, True])
def test_every_leaf_of_a_trainers_tree(name, legacy):
    complex_values = np.array([1 + 2j, 3j], "complex64")
    tree = {
        "views": [View(BASE, 2, (3, 2), (1, 4)), View(BASE, 5, (2, 2), (0, 1)), View(BASE, 0, (0, 3), (3, 1))],
        "pending": (View(BASE, 1, (2,), (2,), {"neg": True}), View(complex_values, 0, (2,), (1,), {"conj": True})),
        "args": argparse.Namespace(betas=(0.9, 0.99), out=Path("runs/1")),
        "state": {3: {}},
    }
    assert listed(put(name, tree, legacy=legacy), memory=256) == {
        "views.0": [[2, 6], [3, 7], [4, 8]],
        "views.1": [[5, 6], [5, 6]],
        "views.2": [],
        "pending.0": [-1, -3],
        "pending.1": [1 - 2j, -3j],
        "args.betas": (0.9, 0.99),
        "args.out": "runs/1",
        "state": {3: {}},
    }


def test_a_module_that_was_pickled_whole_gives_its_state_dict():
    def module(parameters=(), buffers=(), children=()):
        fields = {"_parameters": dict(parameters), "_buffers": dict(buffers), "_modules": dict(children)}
        return Made("mine.Net", state={**fields, "_non_persistent_buffers_set": {"cache"}})

    linear = module({"weight": MATRIX, "bias": None}, {"cache": BASE})
    assert listed(put("net.pt", module(children={"fc": linear}))) == {"fc.weight": MATRIX.tolist()}
    assert listed(put("bare.pt", BASE)) == {"bare": BASE.tolist()}


def test_what_cannot_be_read_stops_only_those_who_want_it():
    put("run.pt", {"model": {"w": BASE}, "cache": SPARSE, "scaler": Made("mine.Scaler", BASE)})
    with pytest.raises(LayoutError, match="'cache' is a tensor that is sparse"):
        checkpoint.reshard("run.pt", "out")
    with pytest.raises(LayoutError, match=r"'scaler' is a pickled mine\.Scaler that holds tensors"):
        checkpoint.reshard("run.pt", "out", skip=["cache"])
    checkpoint.reshard("run.pt", "out", only="weights")
    assert listed("out") == {"w": BASE.tolist()}
    with pytest.raises(LayoutError, match=r"'model\.w' is a tensor that is sparse"):
        checkpoint.reshard(put("run.pt", {"model": {"w": SPARSE, "b": BASE}}), "none", only="weights")
    assert not Path("none").exists()


def test_keys_that_give_one_name_are_refused():
    with pytest.raises(LayoutError, match=r"'a\.b' .* one name for the keys \('a\.b',\) and \('a', 'b'\)"):
        checkpoint.load(put("run.pt", {"a.b": 1, "a": {"b": 2}}))


def test_a_tensor_without_elements_may_start_anywhere():
    assert checkpoint.load(put("run.pt", {"w": View(BASE, 1 << 62, (0, 2), (2, 1))}))["w"].shape == (0, 2)


def test_a_flipped_bit_in_a_storage_is_seen():
    data = torch_save({"w": View(BASE, 0, (2,), (1,))})
    Path("run.pt").write_bytes(data.replace(BASE[1].tobytes(), np.float32(1.5).tobytes()))
    with pytest.raises(LayoutError, match=r"run\.pt: the checksum .* damaged"):
        checkpoint.reshard("run.pt", "out")


def test_a_trainers_folders():
    for step in (9, 10):
        put(f"run/checkpoint-{step}/pytorch_model-00001-of-00002.bin", {"a": BASE + step})
        put(f"run/checkpoint-{step}/pytorch_model-00002-of-00002.bin", {"b": MATRIX})
        put(f"run/checkpoint-{step}/optimizer.pt", {"state": {}})
        homes = {"a": "pytorch_model-00001-of-00002.bin", "b": "pytorch_model-00002-of-00002.bin"}
        Path(f"run/checkpoint-{step}/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    put("run/training_args.bin", Made("transformers.TrainingArguments"))
    with pytest.warns(UserWarning) as said:
        checkpoint.reshard("run", "out")
    assert "taking checkpoint-10" in str(said[0].message) and "optimizer.pt" in str(said[1].message)
    assert listed("out/model.safetensors") == {"a": (BASE + 10).tolist(), "b": MATRIX.tolist()}


def test_safetensors_go_before_the_same_model_as_a_pickle_and_no_output_replaces_that():
    checkpoint.reshard(put("one.pt", {"w": BASE}), "both")
    Path("both/layoutmath.json").unlink()
    put("both/pytorch_model.bin", {"w": BASE + 1})
    assert checkpoint.inspect("both").format == "safetensors"
    with pytest.raises(LayoutError, match=r"move 'pytorch_model\.bin' away"):
        checkpoint.reshard("one.pt", "both", overwrite=True)


def dtensor(local, shape, mesh, coordinates, *placements):
    """As releases of torch before 2.9 pickle one."""
    module = "torch.distributed.tensor"
    fields = {"mesh": np.arange(np.prod(mesh)).reshape(mesh).copy(), "_coordinate_on_dim": list(coordinates)}
    kinds = [
        Made(f"{module}.Replicate") if dim is None else Made(f"{module}.Shard", state={"dim": dim})
        for dim in placements
    ]
    spec = Made(
        f"{module}.DTensorSpec", state={"mesh": Made(f"{module}.DeviceMesh", state=fields), "placements": tuple(kinds)}
    )
    wrapper, kind = Named("torch._utils._rebuild_wrapper_subclass"), Named(f"{module}.DTensor")
    state = (None, {"_local_tensor": local.copy(), "_spec": spec})
    return Made("torch._tensor._rebuild_from_type_v2", wrapper, kind, (kind, None, shape), state)


def save_rank(rank, step=7, shift=0, stem="model_rank"):
    replica, shard = divmod(rank, 3)
    w = dtensor(MATRIX[2 * shard : 2 * shard + 2] + shift, (4, 6), (2, 3), (replica, shard), None, 0)
    put(f"job/{stem}_{rank}.pt", {"model": {"w": w, "buffer": BASE}, "rng": np.array([rank]), "step": step})


def test_the_files_of_ranks_with_dtensors():
    for rank in range(6):
        save_rank(rank)
    assert listed("job", skip=["rng"]) == {"model.w": MATRIX.tolist(), "model.buffer": BASE.tolist(), "step": 7}
    checkpoint.reshard("job", "out", only="weights")
    with pytest.raises(LayoutError, match=r"'rng' is different in job/model_rank_0\.pt and job/model_rank_1\.pt"):
        checkpoint.load("job")
    with pytest.raises(LayoutError, match="the file of rank 1 of its 6 is missing"):
        checkpoint.inspect("job/model_rank_0.pt")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: Path("job/model_rank_1.pt").unlink(), r"job/model_rank_1\.pt is missing"),
        (lambda: save_rank(2, step=8), r"'step': it differs between .*_0\.pt and .*_2\.pt"),
        (lambda: save_rank(4, shift=1), r"its replicas in .*_1\.pt and .*_4\.pt differ"),
        (lambda: save_rank(0, stem="model_old_rank"), "several saves"),
    ],
)
def test_ranks_that_are_not_of_one_save(damage, message):
    for rank in range(6):
        save_rank(rank)
    damage()
    with pytest.raises(LayoutError, match=message):
        checkpoint.reshard("job", "out", only="weights")
    assert not Path("out").exists()


def test_plain_tensors_of_ranks_need_a_rule_file():
    for rank in range(2):
        put(f"job/rank{rank}.pt", {"w": MATRIX[2 * rank : 2 * rank + 2].copy()})
    with pytest.raises(LayoutError, match="give a rule file with --from"):
        checkpoint.inspect("job")
    Path("rules.toml").write_text('mesh.tp = 2\n[[rule]]\nmatch = "w"\ndims = ["tp"]\n')
    assert listed("job", src="rules.toml") == {"w": MATRIX.tolist()}


def meta_llama(embedding_dim):
    whole = {
        "tok_embeddings.weight": (np.arange(48, dtype="float32").reshape(6, 8), embedding_dim),
        "layers.0.attention.wq.weight": (np.arange(64, dtype="float32").reshape(8, 8), 0),
        "layers.0.attention.wo.weight": (np.arange(64, dtype="float32").reshape(8, 8), 1),
        "norm.weight": (np.ones(8, "float32"), None),
    }
    for rank in range(2):
        own = {name: a if dim is None else np.split(a, 2, dim)[rank].copy() for name, (a, dim) in whole.items()}
        put(f"llama/consolidated.0{rank}.pth", own)
    return {name: array.tolist() for name, (array, _) in whole.items()}


@pytest.mark.parametrize("embedding_dim", [0, 1])
def test_metas_llama(embedding_dim):
    whole = meta_llama(embedding_dim)
    assert listed("llama") == whole
    config = {"model_type": "llama", "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    Path("llama/config.json").write_text(json.dumps(config))
    checkpoint.reshard("llama", "out", format="huggingface")
    rows = whole["layers.0.attention.wq.weight"]
    assert listed("out")["model.layers.0.self_attn.q_proj.weight"] == [rows[at] for at in (0, 2, 1, 3, 4, 6, 5, 7)]
    Path("llama/consolidated.01.pth").unlink()
    with pytest.raises(LayoutError, match=r"consolidated\.01\.pth is missing, one of 2 files"):
        checkpoint.inspect("llama")


def exported(tree, skip=(), **config):
    Path("base").mkdir(exist_ok=True)
    Path("base/config.json").write_text(json.dumps(config))
    checkpoint.reshard(put("run.ckpt", tree), "out", format="huggingface", model="base", dtype="float16", skip=skip)
    return checkpoint.inspect("out"), json.loads(Path("out/config.json").read_text())


LLAMA = {"model_type": "llama", "hidden_size": 6, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 4}
WEIGHTS = {"model.embed_tokens.weight": MATRIX, "model.layers.0.input_layernorm.weight": MATRIX[0].copy()}


def test_a_lightning_run_becomes_a_folder_for_transformers():
    weights = {f"model.{name}": array for name, array in {**WEIGHTS, "lm_head.weight": MATRIX}.items()}
    tree = {"state_dict": weights, "optimizer_states": [{"state": {0: {"exp_avg": BASE}}}], "epoch": 1}
    found, config = exported(tree, **LLAMA, tie_word_embeddings=True, torch_dtype="float32")
    assert {name: tensor.dtype for name, tensor in found.tensors.items()} == dict.fromkeys(WEIGHTS, "float16")
    assert (found.values, config["torch_dtype"]) == ({}, "float16")
    with (
        pytest.warns(UserWarning, match="written as 'model'"),
        pytest.warns(UserWarning, match="the names keep the trainer's keys"),
    ):
        checkpoint.reshard("run.ckpt", "plain", model="base")


@pytest.mark.parametrize(
    ("more", "changes", "message"),
    [
        ({}, {"num_hidden_layers": 2}, "has 2 layers, but the checkpoint has 1"),
        ({}, {"vocab_size": 5}, "a vocabulary of 5"),
        ({}, {"tie_word_embeddings": False, "architectures": ["LlamaForCausalLM"]}, "only one of them"),
        ({"decoder.kernel": MATRIX}, {}, "'decoder.kernel' of shape .* does not fit the 'llama'"),
        ({"model.layers.0.self_attn.q_proj.weight": MATRIX}, {}, "q_proj.weight' of shape .* does not fit"),
    ],
)
def test_weights_that_do_not_fit_the_configuration_are_refused(more, changes, message):
    with pytest.raises(LayoutError, match=message):
        exported({"model": WEIGHTS | more}, **LLAMA | changes)


def test_a_gap_that_the_caller_made_is_only_worth_a_warning():
    with pytest.warns(UserWarning, match="a vocabulary of 4"):
        exported({"model": WEIGHTS}, skip=["*embed*"], **LLAMA)
