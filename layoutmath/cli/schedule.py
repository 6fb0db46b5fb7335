"""Compare pipeline schedules, check your own, and balance a model over them.

The table has the quickest schedule first, and those over --memory last. So that schedules with different chunks
compare fairly, each cost is that of a stage's whole share of the model for one micro-batch, and its chunks divide it.
Give one number, or one for each stage with commas between. Times and memory are plain numbers in units of your choice.
Without --activation, memory is counted in micro-batches.

  layoutmath schedule --stages 4 --micro-batches 8
  layoutmath schedule --stages 8 --micro-batches 32 --activation 6 --parameters 30 --memory 80
  layoutmath schedule 1f1b zbv --stages 4 --micro-batches 8 --forward 10,10,10,14 --latency 1 --picture step.png
  layoutmath schedule --stages 16 --micro-batches 64 --model model.json --memory 40000
  layoutmath schedule mine.csv --trace mine.json
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from layoutmath import LayoutError, pipeline
from layoutmath.cli.text import table
from layoutmath.pipeline.balancer import all_schedules, sized
from layoutmath.pipeline.costs import read_cost, read_costs
from layoutmath.pipeline.orders import NAMES

COSTS = {
    "forward": "time (default: 1)",
    "backward": "time (default: twice the forward)",
    "weight": "the time within the backward for the weights' gradient (default: half)",
    "recompute": "time added to the backward (default: 0)",
    "activation": "memory that a forward keeps for its backward (default: 1)",
    "parameters": "memory that is always held (default: 0)",
}


class Entry(NamedTuple):
    """A row of the table."""

    simulation: pipeline.Simulation
    shortfall: float
    balance: pipeline.Balance | None


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r:.40} is not a plain number; leave out the unit, and use one for all times and one for all memory"
        ) from None


def numbers(text: str) -> list[float]:
    return [number(word) for word in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = f"{', '.join(NAMES)}, or one of torch's CSV files (default: all the names)"
    parser.add_argument("schedules", metavar="SCHEDULE", nargs="*", help=names)
    sizes = parser.add_argument_group("sizes")
    sizes.add_argument("--stages", type=int, metavar="N", help="needed, unless a CSV file gives it")
    sizes.add_argument("--micro-batches", type=int, metavar="N", help="likewise")
    sizes.add_argument("--chunks", type=int, metavar="N", help="where a schedule leaves it open (default: 2)")
    sizes.add_argument("--slices", type=int, metavar="N", help="of a micro-batch, for seqpipe")
    costs = parser.add_argument_group("costs")
    for name, meaning in COSTS.items():
        costs.add_argument(f"--{name}", type=numbers, metavar="X", help=meaning)
    costs.add_argument("--model", type=Path, metavar="FILE", help="instead of those, layers to balance, as JSON")
    costs.add_argument("--memory", type=number, metavar="X", help="the limit for each stage, in the unit of the others")
    costs.add_argument("--latency", type=number, default=0.0, metavar="X", help="the time of a transfer (default: 0)")
    costs.add_argument("--blocking", action="store_true", help="a transfer holds up both of its stages")
    output = parser.add_argument_group("output")
    output.add_argument("--json", action="store_true", help="print JSON instead of the table")
    output.add_argument("--picture", type=Path, metavar="FILE", help="every row's timeline, as .png, .svg or .pdf")
    output.add_argument("--trace", type=Path, metavar="FILE", help="the first row for Perfetto, with times as ms")
    output.add_argument("--csv", type=Path, metavar="FILE", help="the first row's schedule, for torch")


def run(arguments: argparse.Namespace) -> int:
    inputs = [Path(word) for word in arguments.schedules if word not in NAMES] + [arguments.model]
    for output in filter(None, [arguments.picture, arguments.trace, arguments.csv]):
        if output.exists() and any(path and path.exists() and output.samefile(path) for path in inputs):
            raise LayoutError(f"{output} is an input as well; write to another file")
    limit = None if arguments.memory is None else read_cost(arguments.memory, "--memory")
    entries = (balanced if arguments.model else simulated)(chosen_schedules(arguments), arguments, limit)
    entries.sort(key=lambda entry: (entry.shortfall, entry.simulation.end_time, max(entry.simulation.peak_memory)))
    best = entries[0]

    print(json.dumps([as_json(entry) for entry in entries]) if arguments.json else as_text(entries), flush=True)
    if arguments.picture:
        from layoutmath.cli.pictures import draw_timelines

        draw_timelines([entry.simulation for entry in entries], arguments.picture, limit)
    if arguments.trace:
        pipeline.write_trace(best.simulation, arguments.trace)
    if best.shortfall:
        raise LayoutError(
            f"no schedule in the table fits in --memory {limit:g}; under the nearest, {lack(best)}. Fewer activations"
            " are held with --chunks 1 --slices N, or with recompute, which --model chooses for each layer"
        )
    if arguments.csv:
        pipeline.write_csv(best.simulation.schedule, arguments.csv)
    return 0


def chosen_schedules(arguments: argparse.Namespace) -> list[pipeline.Schedule]:
    stages, micro_batches, files = arguments.stages, arguments.micro_batches, []
    for word in dict.fromkeys(word for word in arguments.schedules if word not in NAMES):
        if not Path(word).exists():
            raise LayoutError(f"{word!r:.200} is neither a file nor one of {', '.join(NAMES)}")
        files.append(pipeline.read_csv(word, micro_batches=micro_batches))
        if stages not in (None, files[-1].stages):
            raise LayoutError(f"{word} has {files[-1].stages} stages, but the comparison is of {stages}")
        stages, micro_batches = files[-1].stages, files[-1].micro_batches
    if stages is None or micro_batches is None:
        raise LayoutError("give --stages and --micro-batches, or a CSV file")
    chunks = 2 if arguments.chunks is None else arguments.chunks
    sizes = stages, micro_batches, chunks, 1 if arguments.slices is None else arguments.slices
    if not arguments.schedules:
        return all_schedules(*sizes)
    built = [sized(name, *sizes) for name in NAMES if name in arguments.schedules]
    for option, given in (("chunks", arguments.chunks), ("slices", arguments.slices)):
        served = sorted({getattr(schedule, option) for schedule in files + built})
        if given not in (None, *served):
            nearest = min(served, key=lambda size: abs(size - given))
            raise LayoutError(f"--{option} is {given}, but the nearest that these schedules can serve is {nearest}")
    return files + built


def simulated(schedules: list[pipeline.Schedule], arguments: argparse.Namespace, limit: float | None) -> list[Entry]:
    shares = {"forward": np.ones(1), "activation": np.ones(1)}
    for name in COSTS:
        if (values := getattr(arguments, name)) is not None:
            if len(values) not in (1, schedules[0].stages):
                raise LayoutError(f"--{name} has {len(values)} numbers, but there are {schedules[0].stages} stages")
            shares[name] = read_costs(values if len(values) > 1 else values[0], f"--{name}")
    if "weight" in shares and np.any(shares["weight"] > shares.get("backward", 2 * shares["forward"])):
        raise LayoutError("--weight exceeds --backward, of which it is a part; that is twice --forward unless given")
    entries = []
    for schedule in schedules:
        chunks = np.tile(np.bincount(schedule.placement), (schedule.chunks, 1))
        costs = {name: share / chunks for name, share in shares.items()}
        result = pipeline.simulate(schedule, **costs, latency=arguments.latency, blocking=arguments.blocking)
        peak = max(result.peak_memory)
        entries.append(Entry(result, 0.0 if limit is None or peak <= limit * (1 + 1e-12) else peak - limit, None))
    return entries


def balanced(schedules: list[pipeline.Schedule], arguments: argparse.Namespace, limit: float | None) -> list[Entry]:
    from layoutmath.cli.model_file import read_model

    for name in COSTS:
        if getattr(arguments, name) is not None:
            raise LayoutError(f"--{name} and --model both give costs; put it in the model's file")
    model = read_model(arguments.model)
    results = [
        model.split(schedule, limit, arguments.latency, arguments.blocking)
        for schedule in (schedules if arguments.schedules else model.possible(schedules))
    ]
    return [Entry(result.simulation, result.shortfall, result) for result in results]


def lack(entry: Entry) -> str:
    return f"stage {np.argmax(entry.simulation.peak_memory)} lacks {entry.shortfall:g}" if entry.shortfall else ""


def as_text(entries: list[Entry]) -> str:
    rows = [["schedule", "chunks", "step", "idle", *pipeline.IdleParts._fields, "memory", ""]]
    for entry in entries:
        result = entry.simulation
        shares = [f"{round(share, 3) + 0:.1%}" for share in (result.idle, *result.idle_parts)]
        sizes = [str(result.schedule.chunks), f"{result.end_time:g}"]
        rows.append([result.schedule.name, *sizes, *shares, f"{max(result.peak_memory):g}", lack(entry)])
    text = table(rows, right=range(1, len(rows[0]) - 1))
    return f"{text}\n\n{split_as_text(entries[0].balance)}" if entries[0].balance else text


def split_as_text(balance: pipeline.Balance) -> str:
    def describe(layers: range) -> str:
        span = "none" if not layers else f"{layers[0]}" if len(layers) == 1 else f"{layers[0]}-{layers[-1]}"
        chosen = Counter(balance.recompute[i] for i in layers)
        options = [f"{count} {name}" for name, count in chosen.items() if name is not None]
        return f"{span} ({', '.join(options)})" if options else span

    rows = [["stage", "memory", *(f"chunk {chunk}" for chunk in range(len(balance.layers)))]]
    for stage, peak in enumerate(balance.simulation.peak_memory):
        rows.append([str(stage), f"{peak:g}", *(describe(row[stage]) for row in balance.layers)])
    quality = "the best possible" if balance.optimal else "the best found"
    return f"Layers (and recompute) for the first row, {quality}:\n{table(rows, right=(0, 1))}"


def as_json(entry: Entry) -> dict[str, Any]:
    result, balance = entry.simulation, entry.balance
    data = {name: getattr(result.schedule, name) for name in ("name", "stages", "micro_batches", "chunks", "slices")}
    data |= {"end_time": result.end_time, "idle": result.idle, "idle_parts": result.idle_parts._asdict()}
    data |= {"peak_memory": result.peak_memory, "shortfall": entry.shortfall}
    if balance:
        data["layers"] = [[[layers.start, layers.stop] for layers in row] for row in balance.layers]
        data |= {"recompute": balance.recompute, "optimal": balance.optimal}
    return data
