"""Compare pipeline schedules, check your own, and balance a model over them.

The table has the quickest schedule first, and those over --memory last. So that schedules with different chunks
compare fairly, each cost is that of a stage's whole share of the model for one micro-batch, and its chunks divide it.
Give one number, or one for each stage with commas between. Times and memory are plain numbers in units of your choice.
Without --activation, memory is counted in micro-batches.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from layoutmath import LayoutError, pipeline
from layoutmath.cli.schedule_table import Result, Row, as_row, as_text
from layoutmath.pipeline.balancer import NO_LIMIT, ranking
from layoutmath.pipeline.costs import read_delays, read_each, read_scale, scaled
from layoutmath.pipeline.orders import NAMES, Recipe, placement_of
from layoutmath.pipeline.schedules import from_recipe, read_recipes
from layoutmath.pipeline.splitting.problem import Conditions

EXAMPLES = """
layoutmath schedule --stages 4 --micro-batches 8
layoutmath schedule --stages 8 --micro-batches 32 --activation 6 --parameters 30 --memory 80
layoutmath schedule 1f1b zbv --stages 4 --micro-batches 8 --forward 10,10,10,14 --latency 1,5,1 --picture step.png
layoutmath schedule --stages 16 --micro-batches 64 --model model.json --memory 40000
layoutmath schedule mine.csv --trace mine.json
"""
COSTS = {
    "forward": "time (default: 1)",
    "backward": "time (default: twice the forward)",
    "weight": "the time within the backward for the weights' gradient (default: half)",
    "recompute": "time added to the backward (default: 0)",
    "activation": "memory that a forward keeps for its backward (default: 1)",
    "parameters": "memory that is always held (default: 0)",
}

Candidate = pipeline.Schedule | Recipe  # a named schedule is built only when its turn comes


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r:.40} is not a plain number; leave out the unit, and use one for all times and one for all memory"
        ) from None


def numbers(text: str) -> float | list[float]:
    return [number(word) for word in text.split(",")] if "," in text else number(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = f"{', '.join(NAMES)}, or one of torch's CSV files (default: all the names)"
    parser.add_argument("schedules", metavar="SCHEDULE", nargs="*", help=names)
    sizes = parser.add_argument_group("sizes")
    sizes.add_argument("--stages", type=int, metavar="N", help="needed, unless a CSV file gives it")
    sizes.add_argument("--micro-batches", type=int, metavar="N", help="likewise")
    sizes.add_argument("--chunks", type=int, metavar="N", help="where a schedule leaves it open (default: 2)")
    sizes.add_argument("--slices", type=int, metavar="N", help="of a micro-batch, for seqpipe")
    sizes.add_argument("--forward-only", action="store_true", help="leave the backwards out, as in evaluation")
    costs = parser.add_argument_group("costs")
    for name, meaning in COSTS.items():
        costs.add_argument(f"--{name}", type=numbers, metavar="X", help=meaning)
    costs.add_argument("--model", type=Path, metavar="FILE", help="instead of those, layers to balance, as JSON")
    for name, default, meaning in [
        ("time-scale", 1.0, "a factor on the times of each micro-batch"),
        ("activation-scale", 1.0, "a factor on the activation of each micro-batch"),
        ("memory", None, "the limit for all stages or for each, in the unit of the others"),
        ("latency", 0.0, "the time of a transfer, on all links or on that from each stage to the next (default: 0)"),
    ]:
        costs.add_argument(f"--{name}", type=numbers, default=default, metavar="X", help=meaning)
    costs.add_argument("--blocking", action="store_true", help="a transfer holds up both of its stages")
    output = parser.add_argument_group("output")
    output.add_argument("--json", action="store_true", help="print JSON instead of the table")
    output.add_argument("--picture", type=Path, metavar="FILE", help="every row's timeline, as .png, .svg or .pdf")
    output.add_argument("--trace", type=Path, metavar="FILE", help="the first row for Perfetto, with times as ms")
    output.add_argument("--csv", type=Path, metavar="FILE", help="the first row's schedule, for torch")


def run(arguments: argparse.Namespace) -> int:
    """Whatever can be refused is refused before the first named schedule is built."""
    check_outputs(arguments)
    candidates = chosen_schedules(arguments)
    conditions = read_conditions(arguments, candidates[0])
    if arguments.model:
        candidates, score = balancing(arguments, candidates, conditions)
    else:
        score = simulating(arguments, candidates[0].stages, conditions)
    for candidate in candidates:
        placement = placement_of(candidate) if isinstance(candidate, Recipe) else candidate.placement
        read_delays(arguments.latency, "--latency", placement)
    if arguments.picture:
        check_picture(arguments, candidates)

    rows: list[Row] = []
    kept: list[Result] = []  # the best first. Only a picture needs the others.
    for result in map(score, built(candidates, arguments.forward_only)):
        rows.append(as_row(result, conditions.limits))
        kept.append(result)
        kept.sort(key=lambda result: ranking(result.simulation, result.shortfall))
        if not arguments.picture:
            del kept[1:]
    rows.sort(key=lambda row: row.rank)
    print(json.dumps([row.figures for row in rows]) if arguments.json else as_text(rows, kept[0].balance), flush=True)
    write_outputs(arguments, kept, rows[0].lack)
    return 0


def check_outputs(arguments: argparse.Namespace) -> None:
    inputs = [Path(word) for word in arguments.schedules if word not in NAMES] + [arguments.model]
    outputs = [path for path in (arguments.picture, arguments.trace, arguments.csv) if path]
    for i, output in enumerate(outputs):
        if output.exists() and any(path and path.exists() and output.samefile(path) for path in inputs):
            raise LayoutError(f"{output} is an input as well; write to another file")
        if any(output.resolve() == other.resolve() for other in outputs[:i]):
            raise LayoutError(f"{output} is given for two outputs; give each its own file")
        if output.is_dir():
            raise LayoutError(f"{output} is a folder; give the name of a file")
        if not output.parent.is_dir():
            raise LayoutError(f"{output}: there is no folder {output.parent}; create it first")


def check_picture(arguments: argparse.Namespace, candidates: list[Candidate]) -> None:
    from layoutmath.cli import pictures

    pictures.check_name(arguments.picture)
    forwards = sum(
        one.stages * one.micro_batches * one.chunks * one.slices for one in candidates if isinstance(one, Recipe)
    )
    pictures.check_blocks(forwards if arguments.forward_only else 2 * forwards)  # split backwards make it more


def write_outputs(arguments: argparse.Namespace, results: list[Result], lack: str) -> None:
    best = results[0].simulation
    limits = [] if arguments.memory is None else np.ravel(arguments.memory).tolist()
    if arguments.picture:
        from layoutmath.cli.pictures import draw_timelines

        draw_timelines([result.simulation for result in results], arguments.picture, limits)
    if arguments.trace:
        pipeline.write_trace(best, arguments.trace)
    if lack:
        memory = ",".join(f"{limit:g}" for limit in limits)
        raise LayoutError(
            f"no schedule in the table fits in --memory {memory}; under the nearest, {lack}. Fewer activations are"
            " held with --chunks 1 --slices N, or with recompute, which --model chooses for each layer"
        )
    if arguments.csv:
        pipeline.write_csv(best.schedule, arguments.csv)


def chosen_schedules(arguments: argparse.Namespace) -> list[Candidate]:
    stages, micro_batches = arguments.stages, arguments.micro_batches
    chosen: list[Candidate] = []
    for word in dict.fromkeys(word for word in arguments.schedules if word not in NAMES):
        if not Path(word).exists():
            raise LayoutError(f"{word!r:.200} is neither a file nor one of {', '.join(NAMES)}")
        chosen.append(pipeline.read_csv(word, micro_batches=micro_batches, forward_only=arguments.forward_only))
        if stages not in (None, chosen[-1].stages):
            raise LayoutError(f"{word} has {chosen[-1].stages} stages, but the comparison is of {stages}")
        stages, micro_batches = chosen[-1].stages, chosen[-1].micro_batches
    if stages is None or micro_batches is None:
        raise LayoutError("give --stages and --micro-batches, or a CSV file")
    chunks = 2 if arguments.chunks is None else arguments.chunks
    sizes = stages, micro_batches, chunks, 1 if arguments.slices is None else arguments.slices
    if not arguments.schedules:
        return list(read_recipes(None, *sizes))
    chosen += read_recipes([name for name in NAMES if name in arguments.schedules], *sizes)
    for option, given in (("chunks", arguments.chunks), ("slices", arguments.slices)):
        served = sorted({getattr(schedule, option) for schedule in chosen})
        if given not in (None, *served):
            nearest = min(served, key=lambda size: abs(size - given))
            raise LayoutError(f"--{option} is {given}, but the nearest that these schedules can serve is {nearest}")
    return chosen


def built(candidates: list[Candidate], forward_only: bool) -> Iterator[pipeline.Schedule]:
    for candidate in candidates:
        yield from_recipe(candidate, forward_only) if isinstance(candidate, Recipe) else candidate


def read_conditions(arguments: argparse.Namespace, sizes: Candidate) -> Conditions:
    limits = np.full(sizes.stages, NO_LIMIT)
    if arguments.memory is not None:
        limits = read_each(arguments.memory, "--memory", sizes.stages, "stages")
    time_scale = read_scale(arguments.time_scale, "--time-scale", sizes.micro_batches)
    activation_scale = read_scale(arguments.activation_scale, "--activation-scale", sizes.micro_batches)
    return Conditions(limits, time_scale, activation_scale)


def simulating(
    arguments: argparse.Namespace, stages: int, conditions: Conditions
) -> Callable[[pipeline.Schedule], Result]:
    shares: dict[str, NDArray[np.float64]] = {"forward": np.ones(stages), "activation": np.ones(stages)}
    for name in COSTS:
        if (values := getattr(arguments, name)) is not None:
            shares[name] = read_each(values, f"--{name}", stages, "stages")
    if "weight" in shares and np.any(shares["weight"] > shares.get("backward", 2 * shares["forward"])):
        raise LayoutError("--weight exceeds --backward, of which it is a part; that is twice --forward unless given")

    def score(schedule: pipeline.Schedule) -> Result:
        chunks = np.tile(np.bincount(schedule.placement), (schedule.chunks, 1))
        costs = {name: share / chunks for name, share in shares.items()}
        for name in costs.keys() - {"parameters"}:
            table = scaled(costs[name], conditions.activation_scale if name == "activation" else conditions.time_scale)
            costs[name] = table if len(table) > 1 else table[0]
        simulation = pipeline.simulate(schedule, **costs, latency=arguments.latency, blocking=arguments.blocking)
        fits = np.all(simulation.peak_memory <= conditions.limits * (1 + 1e-12))
        return Result(simulation, 0.0 if fits else float(max(simulation.peak_memory - conditions.limits)), None)

    return score


def balancing(
    arguments: argparse.Namespace, candidates: list[Candidate], conditions: Conditions
) -> tuple[list[Candidate], Callable[[pipeline.Schedule], Result]]:
    """The candidates that the model has layers enough for, and the way to score one."""
    from layoutmath.cli.model_file import read_model

    for name in COSTS:
        if getattr(arguments, name) is not None:
            raise LayoutError(f"--{name} and --model both give costs; put it in the model's file")
    model = read_model(arguments.model)
    recipes = [candidate for candidate in candidates if isinstance(candidate, Recipe)]
    if arguments.schedules:
        for recipe in recipes:
            model.check_pieces(recipe.name, recipe.stages * recipe.chunks)
    else:
        candidates = list(model.possible(recipes))

    def score(schedule: pipeline.Schedule) -> Result:
        balance = model.split(schedule, conditions, arguments.latency, arguments.blocking)
        return Result(balance.simulation, balance.shortfall, balance)

    return candidates, score
