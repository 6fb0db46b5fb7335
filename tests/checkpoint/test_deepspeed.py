"""DeepSpeed's checkpoints, sound and damaged. The real engine judges them in `tests/peers`."""

import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layoutmath import checkpoint
from tests.checkpoint.containers.archives import Made, torch_save
from tests.checkpoint.deepspeed_files import BUFFERS, FROZEN, KINDS, TIES, contents, save
from tests.checkpoint.files import arange, assert_same, put, read, refused, tp, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

OPTIMIZER = "bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt".format
MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt".format
STEP = Path("universal/global_step2_universal")


def only(source, kind):
    checkpoint.reshard(source, "only", only=kind, overwrite=True)
    return read("only")


def assert_holds(source, expected):
    loaded = checkpoint.load(source)
    assert_same({name: loaded[f"model.{name}"] for name in expected["weights"]}, expected["weights"])
    for kind in KINDS:
        assert_same({name: loaded[f"optimizer.state.{name}.{kind}"] for name in expected[kind]}, expected[kind])


def assert_refused(source, *words, **options):
    with refused(*words):
        checkpoint.reshard(source, "out", **options)
    assert not os.path.exists("out")


def warnings_of(source):
    """Of writing it as `universal`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        checkpoint.reshard(source, "universal", format="deepspeed", overwrite=True)
    return "\n".join(str(warning.message) for warning in caught)


def torch_run(states, groups=({"params": ["w"]},), weights=None):
    optimizer = {"state": states, "param_groups": list(groups)}
    return put("run.pt", torch_save({"model": weights or {"w": arange(2, 3)}, "optimizer": optimizer}))


SHAPES = st.lists(st.lists(st.integers(0, 5), max_size=3).map(tuple), min_size=1, max_size=4)


@pytest.mark.hypothesis
def test_any_parameters_are_found_in_the_flat_buffers():
    @settings(max_examples=settings().max_examples // 4)
    @given(st.lists(SHAPES, min_size=1, max_size=2), st.sampled_from([2, 3]), st.integers(1, 5), st.integers(0, 2))
    def check(shapes, stage, ranks, gap):
        groups = [{f"p{number}_{at}": shape for at, shape in enumerate(own)} for number, own in enumerate(shapes)]
        shutil.rmtree("run", ignore_errors=True)
        save("run", stage, ranks, groups=groups, gap=gap)
        assert_holds("run", contents(groups))

    check()


@pytest.mark.parametrize("stage", [2, 3])
def test_a_run_and_its_universal_checkpoint_hold_one_state(stage):
    schedule = {"last_epoch": 2, "milestones": Made("collections.Counter", {5: 1})}
    save("run", stage, 3, lr_scheduler=schedule, epoch=4, rng=arange(3, dtype="uint8"))
    checkpoint.reshard("run", "universal", format="deepspeed")
    expected = contents()
    tied = {alias: expected["master"][owner] for alias, owner in TIES.items()}
    for source in ("run", "run/global_step2", "universal"):
        assert_holds(source, expected)
        assert_same(only(source, "master"), expected["master"] | tied | FROZEN | BUFFERS)
        loaded = checkpoint.load(source)
        assert (loaded["epoch"], loaded["lr_scheduler.last_epoch"], list(loaded["rng"])) == (4, 2, [0, 1, 2])
        assert loaded["optimizer.state.gain.step"] == loaded["global_steps"] == 2
        assert loaded["optimizer.param_groups.1.params"] == ["layer.bias", "gain"]
        assert loaded["optimizer.param_groups.1.lr"] == 0.05
        assert "optimizer.param_groups.2.params" not in loaded
    assert b"collections\nCounter" in (STEP / "mp_rank_00_model_states.pt").read_bytes()


@pytest.mark.parametrize("stage", [2, 3])
def test_a_rank_loads_its_shard_straight_from_the_flat_buffers(stage):
    save("run", stage, 3)
    [shard] = checkpoint.load("run", {"optimizer.state.embed.weight.exp_avg": tp(3, None, "tp")}, rank=1).values()
    assert np.array_equal(shard, contents()["exp_avg"]["embed.weight"][:, 1:2])


def test_latest_chooses_the_step():
    save("run", 2, 2, step=4)
    save("run", 2, 2, step=2)
    put("run/latest", "\ufeffglobal_step2\r\n")
    assert_holds("run", contents(step=2))
    put("run/latest", "../elsewhere")
    assert_refused("run", "latest", "'../elsewhere'", "global_step2")


def test_a_trainers_folder_gives_its_safetensors_unless_the_optimizer_is_needed():
    step = save("run/checkpoint-2", 3, 2)
    write("run/checkpoint-2/model.safetensors", {"w": arange(2)})
    put("run/checkpoint-2/config.json", "{}")
    assert list(only("run", "weights")) == ["w"]
    assert_same(only("run", "exp_avg"), contents()["exp_avg"])
    assert not checkpoint.diff("run", step, only="master")
    assert "config.json" not in warnings_of("run")
    assert Path("universal/config.json").is_file()
    assert_holds("universal", contents())


@pytest.mark.parametrize(
    ("stage", "name"), [(2, OPTIMIZER(0)), (2, OPTIMIZER(2)), (3, OPTIMIZER(1)), (3, MODEL(0)), (3, MODEL(2))]
)
def test_a_missing_rank_is_named(stage, name):
    (save("run", stage, 3) / name).unlink()
    assert_refused("run", name, "is missing")


@pytest.mark.parametrize(
    ("stage", "names"),
    [
        (2, [OPTIMIZER(1)]),
        (2, ["mp_rank_00_model_states.pt"]),
        (3, [OPTIMIZER(0)]),
        (3, [MODEL(1)]),
        (3, [OPTIMIZER(0), OPTIMIZER(1)]),
    ],
)
def test_files_of_two_steps_are_named(stage, names):
    step, later = save("run", stage, 2), save("later", stage, 2, step=3)
    for name in names:
        shutil.copy(later / name, step)
    assert_refused("run", names[0], "different saves")


def test_files_of_another_world_size_are_named():
    save("run", 2, 3)
    save("run", 2, 2)
    assert_refused("run", OPTIMIZER(2), "another save")
    shutil.copy(save("wider", 2, 3) / OPTIMIZER(1), save("mixed", 2, 2))
    assert_refused("mixed", OPTIMIZER(1), "partition_count")


@pytest.mark.parametrize("stage", [2, 3])
def test_an_optimizer_that_was_started_afresh_is_read(stage):
    save("run", stage, 2, global_steps=100)
    assert_holds("run", contents())


def test_a_changed_bit_in_a_flat_buffer_is_found():
    path = save("run", 3, 2) / OPTIMIZER(1)
    value = contents()["exp_avg"]["embed.weight"][-1, -1].tobytes()
    put(path, path.read_bytes().replace(value, bytes([value[0] ^ 1]) + value[1:]))
    assert_refused("run", OPTIMIZER(1), format="deepspeed")


def test_without_the_optimizers_files_only_the_weights_are_read():
    for file in save("run", 2, 2).glob("*optim_states.pt"):
        file.unlink()
    with pytest.warns(UserWarning, match="only the weights are read"):
        assert_same(only("run", "weights"), contents()["weights"])
    assert_refused("run", "optim_states.pt is missing", only="master")
    assert_refused("run", "optim_states.pt is missing", format="dcp")


@pytest.mark.parametrize(
    ("name", "feature"),
    [
        ("mp_rank_01_model_states.pt", "tensor or pipeline parallelism"),
        ("layer_03-model_00-model_states.pt", "pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert parallelism"),
        ("offloaded_tensors/rank00/0.tensor.swp", "NVMe"),
    ],
)
def test_other_kinds_of_parallelism_are_refused_by_name(name, feature):
    put(save("run", 2, 2) / name, b"")
    assert_refused("run", name.partition("/")[0], feature)


@pytest.mark.parametrize("name", ["zero/gain", "zero/gain/exp_avg.pt", "zero/gain/fp32.pt", "zero/optimizer_state.pt"])
def test_a_missing_part_of_a_universal_checkpoint_is_named(name):
    warnings_of(save("run", 2, 2))
    (STEP / name).rename("moved")
    assert_refused("universal", name)


def test_a_universal_checkpoint_of_two_steps_is_refused():
    warnings_of(save("run", 2, 2))
    put(STEP / "zero/gain/step.pt", torch_save(np.array(3, np.float32)))
    assert_refused("universal", "gain/step.pt", "different saves")


def test_what_the_engine_will_not_restore_is_said():
    said = warnings_of(save("run", 2, 2, ds_config={"zero_optimization": {"round_robin_gradients": True}}))
    for words in ("no state for 'frozen.weight'", "differ in 'lr'", "counts too fast", "round_robin_gradients"):
        assert words in said
    assert "load_optimizer_states=False" in warnings_of(write("w.safetensors", {"w": arange(2)}))
    assert not warnings_of(torch_run({"w": {"step": np.array(2, np.float32), "exp_avg": arange(2, 3)}}))


def test_a_listed_parameter_without_a_state_gets_zeros_and_keeps_its_weight():
    weights = {"w": arange(2, 3), "idle.weight": arange(2, 2, start=5)}
    groups = [{"lr": 1.0, "params": []}, {"lr": 2.0, "params": list(weights)}]
    assert "'idle.weight'" in warnings_of(torch_run({"w": {"step": 2, "exp_avg": arange(2, 3)}}, groups, weights))
    assert_same(only("universal", "exp_avg"), {"w": arange(2, 3), "idle.weight": np.zeros((2, 2), np.float32)})
    assert checkpoint.load("universal")["optimizer.param_groups.0.lr"] == 2
    assert np.array_equal(checkpoint.load(STEP / MODEL(0))["module.idle.weight"], weights["idle.weight"])


def test_what_deepspeed_cannot_hold_is_refused():
    assert_refused(torch_run({"w": {"row_var": arange(2)}}), "'row_var' of 'w'", "--skip", format="deepspeed")
    checkpoint.reshard("run.pt", "without", format="deepspeed", skip=["*.row_var"])
    assert_refused(torch_run({0: {"exp_avg": arange(2, 3)}}, [{"params": [0]}]), "numbers", format="deepspeed")
    assert_refused(write("w.safetensors", {"../w": arange(2)}), "'../w'", "rename", format="deepspeed")
    assert_refused(save("run", 2, 2), "leave out --to", format="deepspeed", dst={"w": tp(2)})


def test_a_run_is_never_overwritten():
    warnings_of(save("run", 2, 2))
    save("universal", 2, 2, step=9)
    for output in ("run", "universal"):
        with refused(output, "never replaced"):
            checkpoint.reshard(save("other", 2, 2), output, format="deepspeed", overwrite=True)
