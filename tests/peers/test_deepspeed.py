"""The real DeepSpeed writes what we read, and resumes from what we write."""

import os
import shutil

import pytest

from layoutmath import checkpoint
from layoutmath.cli import main
from tests.checkpoint.files import assert_same, read, refused
from tests.peers import deepspeed_jobs as jobs

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.timeout(600)]

BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 18, "hysteresis": 1}}  # which overflows at first
CPU = {"device": "cpu"}


def zero(stage, **settings):
    return {"zero_optimization": {"stage": stage, **settings}}


CONFIGS = {
    "stage 1, float32": zero(1),
    "stage 1, float32 gradients": zero(1) | BF16 | {"data_types": {"grad_accum_dtype": "fp32"}},
    "stage 2, bfloat16": zero(2) | BF16,
    "stage 2, float16": zero(2) | FP16,
    "stage 2, offload": zero(2, offload_optimizer=CPU) | BF16,
    "stage 2, round robin": zero(2, round_robin_gradients=True) | BF16,
    "stage 2, aligned": zero(2, parameter_alignment=True) | BF16,
    "stage 3, sub-groups": zero(3, sub_group_size=30) | BF16,
    "stage 3, float16": zero(3) | FP16,
    "stage 3, offload": zero(3, offload_optimizer=CPU, offload_param=CPU, param_persistence_threshold=0) | BF16,
}


@pytest.fixture(scope="module")
def on_two():
    with jobs.launch(2) as call:
        yield call


@pytest.fixture(scope="module")
def on_three():
    with jobs.launch(3) as call:
        yield call


def convert(source, format):
    checkpoint.reshard(source, output := source.with_name(f"{source.name}-{format}"), format=format)
    return output


def assert_equal(found, expected, kinds=None):
    for kind in kinds or expected:
        assert_same(found[kind], expected[kind])


def assert_holds(source, expected):
    for kind, tensors in expected.items():
        checkpoint.reshard(source, output := source.with_name("only"), only=kind, overwrite=True)
        found = read(output)
        assert_same({name: found[name] for name in tensors} if kind == "master" else found, tensors)


def test_a_run_goes_from_zero2_to_zero3_to_fsdp2_and_back(on_two, on_three, tmp_path):
    whole = on_three(jobs.run_engine, tmp_path / "run", zero(2), then=[2, 3, 4, 5])
    same_losses = pytest.approx(whole.losses, rel=1e-5)
    in_torch = ("weights", *jobs.MOMENTS)

    zero3 = on_two(jobs.resume_engine, convert(tmp_path / "run", "deepspeed"), zero(3), then=[2, 3, 4, 5])
    assert_equal(zero3.tensors, whole.tensors)
    assert zero3.losses == same_losses

    fsdp2 = on_two(jobs.resume_fsdp2, convert(tmp_path / "run", "dcp"), tmp_path / "fsdp2", [2], [3, 4, 5])
    assert_equal(fsdp2.loaded, whole.tensors, in_torch)
    assert fsdp2.losses == same_losses

    universal = convert(tmp_path / "fsdp2", "deepspeed")
    for on_ranks, stage in ((on_three, 2), (on_two, 1), (on_three, 3)):
        back = on_ranks(jobs.resume_engine, universal, zero(stage), then=[3, 4, 5])
        assert_equal(back.tensors, fsdp2.saved, in_torch)
        assert (back.values["steps"], back.values["adam_steps"]) == ((3, 0), {3})
        assert [whole.losses[0], *back.losses] == same_losses


@pytest.mark.parametrize("name", CONFIGS)
def test_what_three_ranks_save_is_read_and_resumes_on_two(on_two, on_three, tmp_path, name):
    config = CONFIGS[name]
    saved = on_three(jobs.run_engine, tmp_path / "run", config, saves=[6], then=[6, 7], scheduled=True)
    assert_holds(tmp_path / "run", saved.tensors)
    if "fp16" in config:
        assert 0 < saved.values["steps"][1] < 6 and saved.values["loss_scale"] < 2**18
    if "round robin" in name:  # with which the engine scrambles any Universal checkpoint
        config = zero(2) | BF16

    resumed = on_two(jobs.resume_engine, convert(tmp_path / "run", "deepspeed"), config, then=[6, 7], scheduled=True)
    assert_equal(resumed.tensors, saved.tensors)
    assert (resumed.values, resumed.epoch) == (saved.values, 5)
    assert resumed.losses == pytest.approx(saved.losses, rel=0.02)


def test_a_program_with_more_groups_than_the_source_gets_every_parameter(on_two, tmp_path):
    saved = on_two(jobs.run_engine, tmp_path / "run", zero(3), groups=1)
    assert_equal(on_two(jobs.resume_engine, convert(tmp_path / "run", "deepspeed"), zero(2)).tensors, saved.tensors)


@pytest.mark.parametrize("stage", [2, 3])
def test_weights_alone_start_a_run(on_two, tmp_path, stage):
    saved = on_two(jobs.run_engine, tmp_path / "run", zero(2) | BF16)
    checkpoint.reshard(tmp_path / "run", tmp_path / "weights", only="weights")
    universal = convert(tmp_path / "weights", "deepspeed")
    started = on_two(jobs.resume_engine, universal, zero(stage) | BF16, load_optimizer_states=False)
    assert_equal(started.tensors, saved.tensors, ["weights"])


def test_a_run_without_zero_gives_its_optimizers_state_only_by_name(on_two, tmp_path):
    saved = on_two(jobs.run_engine, tmp_path / "named", zero(0), groups=1)
    assert_holds(tmp_path / "named", saved.tensors)
    for name, config in (("numbered", zero(0)), ("wrapped", zero(0) | FP16)):
        saved = on_two(jobs.run_engine, tmp_path / name, config, saves=[6])
        assert_holds(tmp_path / name, {"weights": saved.tensors["weights"]})
        with refused("numbers", "names"):
            convert(tmp_path / name, "dcp")


@pytest.mark.parametrize("name", ["stage 2, bfloat16", "stage 3, sub-groups"])
def test_deepspeeds_own_universal_checkpoint_is_read(on_two, tmp_path, name):
    saved = on_two(jobs.run_engine, tmp_path / "run", CONFIGS[name])
    on_two(jobs.ds_to_universal, tmp_path / "run/global_step2", tmp_path / "universal", on=1)
    assert_holds(tmp_path / "universal", saved.tensors)


def test_one_that_deepspeed_has_scrambled_is_refused(on_two, tmp_path):
    on_two(jobs.run_engine, tmp_path / "run", CONFIGS["stage 2, round robin"])
    on_two(jobs.ds_to_universal, tmp_path / "run/global_step2", tmp_path / "universal", on=1)
    with refused("round_robin_gradients"):
        checkpoint.inspect(tmp_path / "universal")


@pytest.mark.parametrize("stage", [2, 3])
def test_any_file_that_is_missing_stale_or_truncated_is_named(on_three, tmp_path, capsys, stage):
    on_three(jobs.run_engine, tmp_path / "run", zero(stage) | BF16, saves=[1, 2])
    damages = (
        os.unlink,
        lambda path: shutil.copy(tmp_path / "run/global_step1" / path.name, path),
        lambda path: os.truncate(path, path.stat().st_size // 2),
    )
    paths = sorted((tmp_path / "run/global_step2").iterdir())
    assert len(paths) == (4 if stage == 2 else 6)
    for path in paths:
        sound = path.read_bytes()
        for damage in damages:
            damage(path)
            assert main(["reshard", str(tmp_path / "run"), str(tmp_path / "out"), "--format", "deepspeed"]) != 0
            [line] = capsys.readouterr().err.splitlines()
            assert path.name in line
            assert os.listdir(tmp_path) == ["run"]
            path.write_bytes(sound)
