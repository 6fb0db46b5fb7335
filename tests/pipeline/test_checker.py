import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from layoutmath import LayoutError, pipeline
from layoutmath.reference import pipeline as reference
from tests.pipeline.cases import plain, schedules


@given(schedules(3, 4, 2, 2), st.randoms(use_true_random=False))
def test_shuffled_orders_deadlock_exactly_when_the_reference_does(schedule, random):
    orders = [[block._replace(fused=False) for block in schedule.order(stage)] for stage in range(schedule.stages)]
    for _ in range(random.randint(1, 3)):
        order = random.choice(orders)
        i = random.randrange(len(order))
        order.insert(max(0, i + random.randint(-2, 2)), order.pop(i))
    lengths = {"F": 1, "B": 2, "I": 1, "W": 1}
    try:
        times = reference.timeline(
            [[plain(b) for b in order] for order in orders], lambda b: lengths[b.kind], lambda *_: 0
        )
    except LayoutError:
        with pytest.raises(LayoutError, match=r"^deadlock") as refusal:
            pipeline.check(orders)
        waits = re.findall(r"stage (\d+) waits at \S+ for (\d+)", str(refusal.value))
        owners = [schedule.placement[int(piece)] for _, piece in waits]
        assert [int(stage) for stage, _ in waits] == owners[-1:] + owners[:-1]
    else:
        custom = pipeline.check(orders)
        assert pipeline.simulate(custom, forward=custom.slices).end_time == max(row[-1][1] for row in times)
        reference.timeline(
            [[plain(step) for step in custom.steps(s)] for s in range(custom.stages)], lambda _: 1, lambda *_: 1
        )


@given(schedules(3, 4, 2, 2), st.randoms(use_true_random=False))
def test_any_dropped_or_repeated_step_is_found(schedule, random):
    orders = [[str(step) for step in schedule.steps(stage)] for stage in range(schedule.stages)]
    order = random.choice(orders)
    step = order.pop(random.randrange(len(order)))
    with pytest.raises(LayoutError, match=f"is missing {step}(;|$)"):
        pipeline.check(orders, micro_batches=schedule.micro_batches)
    order += [step, step]
    with pytest.raises(LayoutError, match=f"repeats {step}, 2 times"):
        pipeline.check(orders)


@given(schedules(3, 4, 2, 2).filter(lambda s: s.stages > 1), st.randoms(use_true_random=False))
def test_receives_may_come_early_but_only_in_the_order_of_the_sends(schedule, random):
    orders = [schedule.steps(stage) for stage in range(schedule.stages)]
    order = random.choice(orders)
    receives = [step for step in order if step.kind == "recv"]
    rest = [step for step in order if step.kind != "recv"]
    first, second = (random.randrange(len(receives)) for _ in range(2))
    swapped = receives.copy()
    swapped[first], swapped[second] = receives[second], receives[first]
    order[:] = swapped + rest
    if sorted(swapped, key=lambda step: step.peer) == sorted(receives, key=lambda step: step.peer):
        assert pipeline.check(orders) == schedule
    else:
        with pytest.raises(LayoutError, match="pair up in order"):
            pipeline.check(orders)


def test_crossed_messages_are_named():
    orders = ["0F0 0SEND_F0 0F1 0SEND_F1", "1RECV_F1 1RECV_F0 1F0 1F1"]
    with pytest.raises(LayoutError, match=r"^1RECV_F1 of stage 1 would get what 0SEND_F0 of stage 0 sends"):
        pipeline.check(orders, forward_only=True)


@pytest.mark.parametrize(
    ("orders", "message"),
    [(["0F0 0F1", "1F1"], "is missing 1F0$"), (["0F0 0F1 0B0"], "is missing 0B1$"), (["1F0 0F0"], "deadlock")],
)
def test_forwards_alone_are_checked_too(orders, message):
    with pytest.raises(LayoutError, match=message):
        pipeline.check(orders, forward_only=True)


@pytest.mark.parametrize(
    ("orders", "message"),
    [
        ([], "0 stages"),
        (["0F0 0B0", ""], "stage 1 has no blocks"),
        (["0F0 0B0", "2F0 2B0"], "no stage has piece 1"),
        (["0F0", "0B0"], "piece 0 is on stage 0"),
        (["0F0 0B0 0W0"], "has 0W0, whose work 0B0 already does"),
        (["0F0 0B0 0F999999999"], "missing 0B1; stage 0 is missing 0F1; .*and more$"),
        (["0F0 0B0 0F0/9999"], "10000 slices"),
        (["0F0 0B0x"], r"orders\[0\] has '0B0x'"),
        (["(0F0;0F1)OVERLAP_F_B"], "one forward and one backward"),
        (["0B0 0F0"], "stage 0 waits at 0B0 for 0F0, which it has not yet run"),
        (["0F0 0W0 0I0"], "waits at 0W0 for 0I0"),
        (["0F0 0F0/1 0B0 0B0/1"], "waits at 0B0 for 0B0/1"),
        (["(0F0;0B0)OVERLAP_F_B"], "waits at 0B0 for 0F0"),
        (["0F0 0SEND_F0 0B0"], "does not cross"),
        (["0F0 0F1"], "is missing 0B0"),
        (["0F0 0F1 0B0 0REDUCE_GRAD 0B1"], "has 0B1 after 0REDUCE_GRAD"),
        (["0F0 0I0 0REDUCE_GRAD 0W0"], "has 0W0 after 0REDUCE_GRAD"),
        (["0F0 0B0 0REDUCE_GRAD 0REDUCE_GRAD"], "repeats 0REDUCE_GRAD"),
        (["0F0 0B0 0REDUCE_GRAD", "1F0 1B0"], "stage 1 is missing 1REDUCE_GRAD"),
        (["0F0 0RECV_B0 0B0 0SEND_F0", "1RECV_F0 1F0 1B0 1SEND_B0"], "stage 1 waits at 1F0 for 0SEND_F0 of stage 0"),
    ],
)
def test_faults_are_named(orders, message):
    with pytest.raises(LayoutError, match=message):
        pipeline.check(orders)


def test_the_count_of_micro_batches_can_be_held_to():
    with pytest.raises(LayoutError, match="0F1, but micro_batches is 1"):
        pipeline.check(["0F0 0B0 0F1 0B1"], micro_batches=1)


@pytest.mark.parametrize("orders", ["0F0 0B0", [[0]], [None], {0: "0F0 0B0"}])
def test_wrong_types(orders):
    with pytest.raises(TypeError, match="orders"):
        pipeline.check(orders)


def test_stages_may_hold_different_numbers_of_pieces():
    schedule = pipeline.check(["0F0 2F0 2B0 0B0", "1F0 1B0"])
    assert (schedule.placement, schedule.chunks) == ((0, 1, 0), 2)
    result = pipeline.simulate(schedule, forward=[[1, 2], [3, 100]], parameters=10)
    assert (result.end_time, result.peak_memory) == (18, (22, 11))
