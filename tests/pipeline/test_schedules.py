import pickle
import subprocess
import sys
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layoutmath import LayoutError, pipeline
from layoutmath.reference import pipeline as reference
from tests.pipeline.cases import NAMES, build, plain_orders, schedules, with_or_without_backwards


def text(schedule, stage):
    return " ".join(map(str, schedule.order(stage)))


@settings(max_examples=max(400, settings.default.max_examples))
@given(
    st.sampled_from([*NAMES, "pipedream"]),
    st.integers(0, 7),
    st.integers(0, 23),
    st.sampled_from([1, 1, 2, 2, 2, 3, 4, 0]),
    st.sampled_from([1, 1, 1, 1, 2, 3, 0]),
)
def test_orders_and_refusals_equal_the_reference(name, stages, micro_batches, chunks, slices):
    sizes = {"stages": stages, "micro_batches": micro_batches, "chunks": chunks, "slices": slices}
    try:
        expected = reference.orders(name, **sizes)
    except LayoutError:
        with pytest.raises(LayoutError):
            pipeline.schedule(name, **sizes)
    else:
        assert plain_orders(pipeline.schedule(name, **sizes)) == expected
        evaluation = pipeline.schedule(name, **sizes, forward_only=True)
        assert plain_orders(evaluation) == [reference.forwards_alone(order) for order in expected]


@pytest.mark.parametrize("name", NAMES)
def test_no_size_deadlocks(name):
    for stages, chunks in product([1, 2, 3, 4, 5, 8], [1, 2, 3]):
        for micro_batches in range(1, 3 * stages + 2):
            assert pipeline.simulate(build(name, stages, micro_batches, chunks, slices=chunks)).end_time > 0


@given(schedules())
def test_the_checker_accepts_every_built_schedule(schedule):
    assert pipeline.check([schedule.order(stage) for stage in range(schedule.stages)]) == schedule


@given(with_or_without_backwards())
def test_neighbours_list_their_messages_in_the_same_order(schedule):
    steps = [schedule.steps(stage) for stage in range(schedule.stages)]
    assert pipeline.check(steps, forward_only=schedule.forward_only) == schedule

    def between(stage, peer):
        return [step for step in steps[stage] if isinstance(step, pipeline.Message) and step.peer == peer]

    for stage, peer in product(range(schedule.stages), repeat=2):
        for mine, theirs in zip(between(stage, peer), between(peer, stage), strict=True):
            assert {mine.kind, theirs.kind} == {"send", "recv"}
            assert (mine.micro, mine.slice, mine.gradient) == (theirs.micro, theirs.slice, theirs.gradient)


@pytest.mark.parametrize(
    ("name", "micro_batches", "beginnings"),
    [
        (
            "vpp",
            6,
            [
                "0F0 0F1 0F2 3F0 3F1 3F2 0F3 0F4 3B0 0F5 3B1 3F3 3B2 3F4",
                "1F0 1F1 1F2 4F0 4F1 4F2 4B0 1F3 4B1 1F4 4B2 1F5 1B0 4F3",
                "2F0 2F1 2F2 5F0 5B0 5F1 5B1 5F2 5B2 2F3 2B0 2F4 2B1 2F5",
            ],
        ),
        (
            "vpp",
            4,
            [
                "0F0 0F1 0F2 0F3 3F0 3F1 3F2 3F3 3B0 3B1 3B2 3B3 0B0 0B1",
                "1F0 1F1 1F2 1F3 4F0 4F1 4F2 4B0 4F3 4B1 4B2 4B3 1B0 1B1",
                "2F0 2F1 2F2 2F3 5F0 5B0 5F1 5B1 5F2 5B2 5F3 5B3 2B0 2B1",
            ],
        ),
        (
            "zero_bubble",
            4,
            [
                "0F0 0F1 0F2 0F3 3F0 3F1 3F2 3I0 3W0 3F3 3I1 3W1 3I2 3W2",
                "1F0 1F1 1F2 1F3 4F0 4F1 4I0 4F2 4I1 4W0 4F3 4I2 4W1 4I3",
                "2F0 2F1 2F2 2F3 5F0 5I0 5F1 5I1 5F2 5I2 5W0 5F3 5I3 5W1",
            ],
        ),
    ],
)
def test_warm_ups_are_those_that_torch_2_13_gave(name, micro_batches, beginnings):
    schedule = build(name, 3, micro_batches)
    assert [" ".join(map(str, schedule.order(stage)[:14])) for stage in range(3)] == beginnings


def test_known_orders():
    seqpipe = pipeline.schedule("seqpipe", stages=2, micro_batches=2, slices=2)
    assert text(seqpipe, 0) == "0F0 0F0/1 0F1 0B0/1 0F1/1 0B0 0B1/1 0B1"
    assert text(seqpipe, 1) == "1F0 1F0/1 1B0/1 1F1 1B0 1F1/1 1B1/1 1B1"
    zbv = pipeline.schedule("zbv", stages=2, micro_batches=4)
    assert text(zbv, 1).startswith("1F0 2F0 1F1 2F1 2I0 2W0 1F2 1I0 1W0 2F2")
    dual = pipeline.schedule("dualpipev", stages=2, micro_batches=4)
    assert [str(block) for block in dual.order(0) if block.fused] == ["0F3", "3F2", "3F3"]


@pytest.mark.parametrize(
    ("name", "micro_batches", "stage", "phases"),
    [
        ("1f1b", 4, 0, "wwwscccc"),
        ("1f1b", 4, 2, "wssssscc"),
        ("1f1b", 2, 0, "wwcc"),
        ("gpipe", 2, 3, "wwcc"),
        ("zbv", 2, 3, "wwwscccccccc"),
    ],
)
def test_phases(name, micro_batches, stage, phases):
    order = pipeline.schedule(name, stages=4, micro_batches=micro_batches).order(stage)
    assert "".join(block.phase[0] for block in order) == phases


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        ("1F1b", {}, "no schedule named '1F1b'; choose one of gpipe"),
        ("zbv", {"chunks": 3}, "nearest that zbv can serve is chunks=2"),
        ("1f1b", {"chunks": 2}, "nearest that 1f1b can serve is chunks=1"),
        ("vpp", {"slices": 2}, "slices=1"),
        ("vpp", {"stages": 0}, "stages is 0, but must be at least 1"),
        ("vpp", {"stages": 5000}, "stages=4096"),
        (
            "vpp",
            {"micro_batches": 2**62},
            "limit of 100,000,000 blocks; the nearest within it is micro_batches=12500000",
        ),
        ("seqpipe", {"stages": 4096, "chunks": 4096, "slices": 4096}, "fewer chunks or slices"),
    ],
)
def test_refusals_give_the_nearest_size(name, sizes, message):
    with pytest.raises(LayoutError, match=message):
        pipeline.schedule(name, **{"stages": 4, "micro_batches": 8, **sizes})


def test_wrong_types_and_stages():
    for name, stages in [(None, 4), ("vpp", 4.0), ("vpp", True), ("vpp", "4")]:
        with pytest.raises(TypeError):
            pipeline.schedule(name, stages=stages, micro_batches=8)
    with pytest.raises(TypeError, match="make a Schedule with"):
        pipeline.Schedule("vpp")
    schedule = pipeline.schedule("vpp", stages=np.int64(4), micro_batches=np.int32(8))
    for stage in (-1, 4):
        with pytest.raises(LayoutError, match=f"stage is {stage}"):
            schedule.order(stage)


def test_a_schedule_is_a_value():
    schedule = build("vpp", 3, 7)
    assert {schedule: 1}[pickle.loads(pickle.dumps(schedule))] == 1
    assert schedule != build("vpp2", 3, 7)
    with pytest.raises(AttributeError):
        schedule.micro_batches = 100


def test_importing_needs_no_mpi_scipy_or_matplotlib():
    code = "import sys, layoutmath.pipeline; assert not {'mpi4py', 'scipy', 'matplotlib'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
