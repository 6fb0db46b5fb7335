import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from layoutmath import LayoutError, pipeline
from layoutmath.reference import pipeline as reference
from tests.pipeline.cases import NAMES, build, by_block, by_piece, plain_orders, tables, with_or_without_backwards


@pytest.mark.parametrize("blocking", [False, True])
@given(with_or_without_backwards(), st.integers(0, 2**32), st.sampled_from([0, 0.25, 3, None]))
def test_times_and_memory_equal_the_reference(blocking, schedule, seed, latency):
    check_against_the_reference(blocking, schedule, seed, latency)


@pytest.mark.parametrize("name", NAMES)
def test_so_do_those_of_every_schedule_in_its_steady_state(name):
    """Small sizes never get there, and only there does the second block of a fused pair wait longer than the first."""
    for seed in range(6):
        check_against_the_reference(False, build(name, 3, 8), seed, latency=[0, 2, None][seed % 3])


def check_against_the_reference(blocking, schedule, seed, latency):
    """With `blocking`, the reference makes every transfer a true rendezvous, and would raise on a deadlock.

    A `latency` of None stands for one that differs by link and direction.
    """
    rng = np.random.default_rng(seed)
    costs = {name: tables(schedule, rng) for name in ("forward", "weight", "recompute", "activation", "parameters")}
    for name in ("forward", "weight", "recompute", "activation"):
        if rng.random() < 0.4:
            costs[name] = np.array([tables(schedule, rng) for _ in range(schedule.micro_batches)])
    costs["backward"] = costs["weight"] + tables(schedule, rng)
    if latency is None:
        latency = rng.integers(0, 9, (schedule.stages, schedule.stages)) / 2
    links = np.broadcast_to(latency, (schedule.stages, schedule.stages))
    result = pipeline.simulate(schedule, **costs, latency=latency, blocking=blocking)

    whole = costs["backward"] + costs["recompute"]
    kinds = {"F": costs["forward"], "B": whole, "I": whole - costs["weight"], "W": costs["weight"]}
    lengths = {kind: by_block(schedule, table / schedule.slices) for kind, table in kinds.items()}
    steps = plain_orders(schedule, transfers=blocking)
    expected = reference.timeline(steps, lambda block: lengths[block.kind](block), lambda *stages: links[stages])
    assert result.end_time == pytest.approx(max(times[-1][1] for times in expected))
    sizes = by_block(schedule, costs["activation"] / schedule.slices), by_piece(schedule, costs["parameters"])
    for stage, order in enumerate(plain_orders(schedule)):
        np.testing.assert_allclose(np.transpose(result.times(stage)), expected[stage])
        assert result.peak_memory[stage] == pytest.approx(reference.peak_memory(order, *sizes))
        assert result.memory(stage)[1].max() == pytest.approx(result.peak_memory[stage])
    work = by_block(schedule, costs["forward"] if schedule.forward_only else costs["forward"] + costs["backward"])
    useful = sum(work(block) for order in plain_orders(schedule) for block in order if block.kind == "F")
    assert (1 - result.idle) * result.end_time == pytest.approx(useful / schedule.slices / schedule.stages)
    assert sum(result.idle_parts) == pytest.approx(result.idle)


@given(st.integers(1, 9), st.integers(2, 5), st.integers(2, 4), st.integers(1, 5), st.integers(1, 9))
def test_published_idle_times_and_peaks(stages, rounds, parts, forward, backward):
    """Times and peaks are those of a stage's whole share of the model."""
    micro_batches, bubble = stages * rounds, (stages - 1) * (forward + backward)

    def idle_and_peak(name, chunks=1, slices=1):
        schedule = build(name, stages, micro_batches, chunks, slices)
        result = pipeline.simulate(
            schedule, forward=forward / chunks, backward=backward / chunks, activation=1 / chunks
        )
        return pytest.approx((result.idle * result.end_time, max(result.peak_memory)), abs=1e-9)

    assert idle_and_peak("gpipe") == (bubble, micro_batches)
    assert idle_and_peak("1f1b") == (bubble, stages)
    assert idle_and_peak("vpp", chunks=parts) == (bubble / parts, stages + (stages - 1) / parts)
    assert idle_and_peak("vpp2", chunks=parts) == (bubble / parts, stages)
    assert idle_and_peak("seqpipe", slices=parts) == (bubble / parts, (stages + parts - 1) / parts)


@given(st.integers(1, 9), st.integers(0, 9), st.integers(1, 4))
def test_published_idle_times_with_split_backwards(stages, more, weight):
    micro_batches = 2 * stages + more
    h1 = pipeline.simulate(
        build("zero_bubble", stages, micro_batches, 1), forward=4, backward=4 + weight, weight=weight
    )
    assert h1.idle * h1.end_time == pytest.approx((stages - 1) * (4 + 4 - weight))
    assert max(h1.peak_memory) == stages

    zbv = pipeline.simulate(build("zbv", stages, micro_batches), activation=0.5)
    for stage in range(stages):
        start, end = zbv.times(stage)
        assert end[-1] - start[0] == 6 * micro_batches
    assert max(zbv.peak_memory) == stages

    dual = pipeline.simulate(build("dualpipev", stages, micro_batches), activation=0.5)
    assert dual.idle * dual.end_time == pytest.approx((stages - 1) * (6 + 4 - 3 * 2) / 2)
    assert max(dual.peak_memory) == stages + 0.5


def test_each_cause_of_idle_time_shows_in_its_own_part():
    schedule = build("gpipe", 2, 2)
    result = pipeline.simulate(schedule, forward=[1, 3], backward=[1, 3], recompute=1, latency=0.5)
    assert result.end_time == 18
    assert np.multiply(result.idle_parts, 18) == pytest.approx([4, 2, 1, 3])
    assert pipeline.simulate(schedule, forward=0).idle_parts == (0, 0, 0, 0)


@pytest.mark.parametrize("name", ["gpipe", "1f1b", "vpp2", "zero_bubble", "zbv", "dualpipev"])
def test_free_transfers_cost_nothing_even_when_they_block(name):
    schedule = build(name, 8, 32)
    assert pipeline.simulate(schedule, blocking=True).end_time == pipeline.simulate(schedule).end_time


@pytest.mark.parametrize(
    ("name", "links"), [("1f1b", [1, 7]), ("zbv", [1, 7]), ("vpp", [1, 7, 4]), ("gpipe", [1, 7, 4])]
)
def test_a_list_gives_the_latency_between_neighbours(name, links):
    table = [[0, 1, 4], [1, 0, 7], [4, 7, 0]]
    listed, tabled = (pipeline.simulate(build(name, 3, 5), latency=latency) for latency in (links, table))
    np.testing.assert_array_equal(listed.times(1), tabled.times(1))


def test_a_list_of_links_that_could_mean_two_things_is_refused():
    with pytest.raises(LayoutError, match="two stages have one link"):
        pipeline.simulate(build("vpp", 2, 2), latency=[1, 2])
    skipping = pipeline.check(["0F0 0B0", "2F0 2B0", "1F0 1B0", "3F0 3B0"])
    with pytest.raises(LayoutError, match="between stages 0 and 2; give a table"):
        pipeline.simulate(skipping, latency=[1, 1, 1])


def test_an_evaluation_step_worked_by_hand():
    schedule = build("1f1b", 2, 3, forward_only=True)
    lengths = np.reshape([1, 4, 2], (3, 1, 1))
    result = pipeline.simulate(schedule, forward=lengths, activation=10 * lengths, recompute=9, latency=[0.5])
    assert result.times(1)[0].tolist() == [1.5, 5.5, 9.5]
    assert (result.end_time, result.peak_memory, result.idle_parts.recompute) == (11.5, (40, 40), 0)
    assert result.memory(0)[1].tolist() == [0, 10, 0, 40, 0, 20, 0]


def test_long_and_wide_pipelines():
    assert pipeline.simulate(build("1f1b", 4, 100_000)).end_time == 3 * 100_003
    assert pipeline.simulate(build("1f1b", 4096, 2), blocking=True).end_time == 3 * 4097


@pytest.mark.parametrize(
    ("costs", "message"),
    [
        ({"forward": -1}, "forward is -1"),
        ({"forward": 10**400}, "forward is 1000"),
        ({"backward": [[1, 2, 3], [4, float("nan"), 6]]}, r"backward\[1\]\[1\] is nan"),
        ({"activation": np.float16("inf")}, "activation is inf"),
        ({"recompute": np.ones((3, 2))}, r"recompute has the shape \(3, 2\).*\(2, 3\)"),
        ({"parameters": [1, 2, 3]}, r"parameters has the shape \(3,\)"),
        ({"forward": [[1, 2, 3], [4]]}, "forward .* rows differ"),
        ({"weight": 3}, "weight is 3 .* backward, which is 2"),
        ({"latency": -0.5}, "latency is -0.5"),
        ({"latency": [1, 2]}, "latency has no number for the link between stages 0 and 2; add it at the end"),
        ({"latency": [1, 2, 3, 4]}, "latency has the shape .* the 2 links"),
        ({"forward": np.ones((4, 2, 3))}, r"\[micro\]\[chunk\]\[stage\] of the shape \(3, 2, 3\)"),
        ({"parameters": np.ones((3, 2, 3))}, r"parameters has the shape .* \(2, 3\)$"),
        ({"weight": np.reshape([1, 3, 1], (3, 1, 1))}, "weight is 3 for micro-batch 1 on chunk 0"),
    ],
)
def test_bad_costs_are_named(costs, message):
    with pytest.raises(LayoutError, match=message):
        pipeline.simulate(build("vpp", 3, 3), **costs)


@pytest.mark.parametrize("costs", [{"forward": "1"}, {"forward": None}, {"recompute": True}, {"blocking": "no"}])
def test_wrong_types_are_named(costs):
    with pytest.raises(TypeError, match=next(iter(costs))):
        pipeline.simulate(build("vpp", 3, 3), **costs)


def test_the_trace_has_every_block_and_no_overlap(tmp_path):
    result = pipeline.simulate(build("dualpipev", 3, 7), forward=1 / 3, latency=0.01, parameters=5)
    pipeline.write_trace(result, tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    for stage in range(3):
        blocks = [event for event in events if event["ph"] == "X" and event["pid"] == stage + 1]
        assert [event["name"] for event in blocks] == [str(block) for block in result.schedule.order(stage)]
        start, length = (np.round([1000 * event[key] for event in blocks]) for key in ("ts", "dur"))
        assert start == pytest.approx(1e6 * result.times(stage)[0], abs=0.5)
        assert (start[:-1] + length[:-1] <= start[1:]).all()
        levels = [event["args"]["held"] for event in events if event["ph"] == "C" and event["pid"] == stage + 1]
        assert (levels[0], max(levels), levels[-1]) == (10, result.peak_memory[stage], 10)
    with pytest.raises(LayoutError, match="unit is 0"):
        pipeline.write_trace(result, tmp_path / "trace.json", unit=0)
