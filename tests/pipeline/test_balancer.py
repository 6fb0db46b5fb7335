import pickle
from itertools import combinations, pairwise, product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from layoutmath import LayoutError, pipeline
from layoutmath.pipeline import Layer, balancer
from layoutmath.pipeline.splitting.problem import Problem, peak_candidates
from tests.pipeline.cases import NAMES, build, tables, with_or_without_backwards

SCALES = "time_scale", "activation_scale"


def score(schedule, pieces, time_scale=1, activation_scale=1, **transfers):
    """Simulate a list of (layer, option) for each piece."""
    names = ("forward", "backward", "weight", "parameters", "recompute", "activation")
    costs = np.zeros((len(names), schedule.chunks, schedule.stages))
    for piece, stage in enumerate(schedule.placement):
        for layer, option in pieces[piece]:
            row = layer.forward, layer.backward, layer.weight, layer.parameters
            costs[:, schedule.placement[:piece].count(stage), stage] += row + layer.recompute.get(
                option, (0, layer.activation)
            )
    tables = dict(zip(names, costs, strict=True))
    for name in ("forward", "backward", "weight", "recompute", "activation"):
        tables[name] = np.multiply.outer(activation_scale if name == "activation" else time_scale, tables[name])
    return pipeline.simulate(schedule, **tables, **transfers)


def every_split(schedule, layers, **transfers):
    for cuts in combinations(range(1, len(layers)), len(schedule.placement) - 1):
        for options in product(*([None] if schedule.forward_only else [None, *layer.recompute] for layer in layers)):
            chosen = list(zip(layers, options, strict=True))
            result = score(schedule, [chosen[a:b] for a, b in pairwise([0, *cuts, len(layers)])], **transfers)
            yield result.end_time, np.array(result.peak_memory)


def random_layer(rng, options):
    forward, backward, activation, parameters = rng.uniform(0.5, 5, 4)
    recompute = {f"option {i}": (rng.uniform(0, forward), rng.uniform(0, activation)) for i in range(options)}
    costs = {"forward": forward, "backward": backward, "weight": backward * rng.random()}
    return Layer(**costs, activation=activation, parameters=parameters, recompute=recompute)


@pytest.mark.parametrize("smoothing", [balancer.SMOOTHING, ()], ids=["annealed", "by the proof alone"])
@settings(max_examples=settings.default.max_examples // 4)
@given(
    with_or_without_backwards(2, 5, 2, 2) | with_or_without_backwards(4, 6, 1, 2).filter(lambda s: s.chunks == 1),
    st.integers(0, 2**32),
)
@example(build("vpp", 2, 4, 2), 0)  # the first split that fits is the best, and comes after some that do not
def test_equals_brute_force(monkeypatch, smoothing, schedule, seed):
    monkeypatch.setattr(balancer, "SMOOTHING", smoothing)
    rng = np.random.default_rng(seed)
    kinds = [random_layer(rng, options) for options in (0, 1, 1, 2)]
    head, tail = random_layer(rng, 0), random_layer(rng, 0)
    layers = [kinds[i] for i in rng.integers(len(kinds), size=4)]
    transfers = {"latency": rng.choice([0, 0.7]), "blocking": rng.random() < 0.3}
    if rng.random() < 0.5:
        transfers["latency"] = rng.uniform(0, 4, (schedule.stages, schedule.stages))
    transfers |= {name: rng.uniform(0.2, 3, schedule.micro_batches) for name in SCALES if rng.random() < 0.5}
    spare = rng.uniform(0, 3, schedule.stages) if rng.random() < 0.5 else 0  # what each stage has beyond the others
    splits = [(time, max(peaks - spare)) for time, peaks in every_split(schedule, [head, *layers, tail], **transfers)]
    least, of_the_quickest = min(peak for _, peak in splits), min(splits)[1]

    for common in (least, rng.uniform(least, of_the_quickest), None):
        memory = None if common is None else common + spare
        best = pipeline.balance(schedule, layers, head=head, tail=tail, memory=memory, **transfers)
        limit = np.inf if common is None else common + 1e-11
        assert best.optimal
        assert best.simulation.end_time == pytest.approx(min(time for time, peak in splits if peak <= limit))
        # The answer, read as a user would read it, has the score that it claims.
        ranges = [best.layers[schedule.placement[:q].count(s)][s] for q, s in enumerate(schedule.placement)]
        pieces = [[(layers[i], best.recompute[i]) for i in indices] for indices in ranges]
        pieces[0].append((head, None))
        pieces[-1].append((tail, None))
        again = score(schedule, pieces, **transfers)
        assert again.end_time == pytest.approx(best.simulation.end_time)
        assert max(np.subtract(again.peak_memory, spare)) <= limit
    with pytest.raises(LayoutError, match=r"^nothing fits .* stage \d needs .*, which is 0.25 more"):
        pipeline.balance(schedule, layers, head=head, tail=tail, memory=least - 0.25 + spare, **transfers)


@given(st.sampled_from(["gpipe", "1f1b"]), st.integers(1, 4), st.integers(1, 5), st.integers(0, 2**32))
def test_with_one_chunk_the_first_split_fits_if_any_does(name, stages, micro_batches, seed):
    rng, schedule = np.random.default_rng(seed), build(name, stages, micro_batches)
    layers = [random_layer(rng, 0) for _ in range(6)]
    least = min(max(peaks) for _, peaks in every_split(schedule, layers))
    conditions = balancer.read_conditions(schedule, least * rng.choice([0.5, 1]), 1, 1)
    bounds = Problem(schedule, layers, conditions).first_split()
    pieces = [[(layer, None) for layer in layers[start:stop]] for start, stop in pairwise(bounds)]
    assert max(score(schedule, pieces).peak_memory) == pytest.approx(least)


@given(with_or_without_backwards(), st.integers(0, 2**32), st.booleans())
def test_the_moments_that_the_search_watches_hold_the_peak(schedule, seed, varied):
    rng = np.random.default_rng(seed)
    activation, scale = tables(schedule, rng), rng.uniform(1, 5 if varied else 1, schedule.micro_batches)
    peaks = [(peak_candidates(schedule, s, scale) @ activation[:, s]).max() for s in range(schedule.stages)]
    result = pipeline.simulate(schedule, activation=np.multiply.outer(scale, activation))
    assert np.divide(peaks, schedule.slices) == pytest.approx(result.peak_memory)


BLOCK = Layer(forward=30, activation=800, parameters=900, recompute={"selective": (2.4, 560), "full": (30, 50)})
ENDS = {"head": Layer(forward=8, parameters=4000), "tail": Layer(forward=50, parameters=4000, activation=1500)}


def test_a_large_model_beats_the_even_split_and_fits():
    schedule = build("vpp", 16, 32)
    best = pipeline.balance(schedule, [BLOCK] * 96, **ENDS, memory=40_000)
    assert [i for row in best.layers for indices in row for i in indices] == list(range(96))
    assert max(best.simulation.peak_memory) <= 40_000
    even = [[(BLOCK, "full"), (BLOCK, "full"), (BLOCK, None)] for _ in range(32)]
    even[0].append((ENDS["head"], None))
    even[-1].append((ENDS["tail"], None))
    assert best.simulation.end_time < 0.9 * score(schedule, even).end_time


def test_the_fullest_stage_is_named():
    with pytest.raises(
        LayoutError, match="nothing fits in memory=3500: in the nearest split, stage 0 needs 4000, which is 500 more"
    ):
        pipeline.balance(build("1f1b", 4, 8), [BLOCK] * 6, head=ENDS["head"], memory=3500)


def test_the_stage_that_lacks_the_most_is_named_and_not_the_fullest():
    with pytest.raises(LayoutError, match="memory=2: in the nearest split, stage 1 needs 5, which is 3 more"):
        pipeline.balance(build("1f1b", 2, 4), [Layer(forward=1, parameters=5)] * 6, memory=[100, 2])


def test_compare_refuses_a_size_before_it_builds_any_schedule(monkeypatch):
    monkeypatch.setattr(balancer, "from_recipe", None)
    with pytest.raises(LayoutError, match="for zero_bubble, over the limit"):
        pipeline.compare([BLOCK] * 64, stages=32, micro_batches=600_000)


def test_compare_ranks_every_schedule():
    ranking = pipeline.compare([Layer(forward=1, activation=1)] * 8, stages=2, micro_batches=6, slices=2, memory=9)
    names = [result.simulation.schedule.name for result in ranking]
    assert sorted(names) == sorted(NAMES)
    times = [result.simulation.end_time for result in ranking if not result.shortfall]
    assert times == sorted(times)
    assert (names[-1], ranking[-1].shortfall) == ("gpipe", 15)
    few = pipeline.compare([Layer(forward=1)] * 3, stages=2, micro_batches=6)
    assert {result.simulation.schedule.name for result in few} == {"gpipe", "1f1b"}


def test_a_result_that_version_0_1_pickled_still_opens():
    result = pickle.loads(Path(__file__).with_name("balance-0.1.pickle").read_bytes()).simulation
    assert (result.idle, result.times(0)[1][-1], result.memory(0)[1].max()) == (0.25, 24, 8)
    assert result.schedule == build("1f1b", 2, 3)


def test_layers_that_cost_nothing():
    assert pipeline.balance(build("vpp", 2, 2), [Layer(forward=0)] * 5, memory=0).simulation.end_time == 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Layer(forward=-1), LayoutError, "forward is -1"),
        (lambda: Layer(forward=1, weight=3), LayoutError, "weight is 3"),
        (lambda: Layer(forward=1, recompute={"full": (np.nan, 1)}), LayoutError, r"time of recompute\['full'\] is nan"),
        (lambda: Layer(forward=1, recompute={"full": 1}), TypeError, "pair"),
        (lambda: pipeline.balance(build("vpp", 2, 2), [BLOCK] * 3), LayoutError, "4 pieces, but it has only 3"),
        (lambda: pipeline.balance(build("vpp", 2, 2), [BLOCK] * 1025), LayoutError, "limit is 1024"),
        (lambda: pipeline.balance(build("vpp", 2, 2), [BLOCK] * 4, memory=-1), LayoutError, "memory is -1"),
        (lambda: pipeline.balance(build("vpp", 2, 2), [BLOCK] * 4, tail=BLOCK), LayoutError, "tail has recompute"),
        (lambda: pipeline.balance(build("vpp", 2, 2), [BLOCK, 1.0]), TypeError, r"layers\[1\]"),
        (lambda: pipeline.balance(build("1f1b", 2, 2), [BLOCK] * 4, memory=[1] * 3), LayoutError, "there are 2 stages"),
        (lambda: pipeline.balance(build("1f1b", 2, 2), [BLOCK] * 4, time_scale=[1, 0]), LayoutError, "micro-batch 1"),
        (lambda: pipeline.balance("vpp", [BLOCK]), TypeError, "schedule"),
        (lambda: pipeline.compare([BLOCK], stages=2, micro_batches=2), LayoutError, "only 1 layers"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
