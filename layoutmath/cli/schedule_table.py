"""The figures that `layoutmath schedule` prints, as JSON or as a table."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutmath import pipeline
from layoutmath.cli.text import table
from layoutmath.pipeline.balancer import ranking


class Result(NamedTuple):
    simulation: pipeline.Simulation
    shortfall: float
    balance: pipeline.Balance | None


class Row(NamedTuple):
    """What is kept of a result, which itself takes memory for every block."""

    rank: tuple[float, float, float]
    figures: dict[str, Any]
    lack: str


def as_row(result: Result, limits: NDArray[np.float64]) -> Row:
    simulation, shortfall, balance = result
    names = "name", "stages", "micro_batches", "chunks", "slices"
    figures = {name: getattr(simulation.schedule, name) for name in names}
    figures |= {"end_time": simulation.end_time, "idle": simulation.idle, "idle_parts": simulation.idle_parts._asdict()}
    figures |= {"peak_memory": simulation.peak_memory, "shortfall": shortfall}
    if balance:
        figures["layers"] = [[[layers.start, layers.stop] for layers in row] for row in balance.layers]
        figures |= {"recompute": balance.recompute, "optimal": balance.optimal}
    lack = f"stage {np.argmax(simulation.peak_memory - limits)} lacks {shortfall:g}" if shortfall else ""
    return Row(ranking(simulation, shortfall), figures, lack)


def as_text(rows: list[Row], balance: pipeline.Balance | None) -> str:
    lines = [["schedule", "chunks", "step", "idle", *pipeline.IdleParts._fields, "memory", ""]]
    for _, figures, lack in rows:
        sizes = [str(figures["chunks"]), f"{figures['end_time']:g}"]
        shares = [percent(share) for share in (figures["idle"], *figures["idle_parts"].values())]
        lines.append([figures["name"], *sizes, *shares, f"{max(figures['peak_memory']):g}", lack])
    text = table(lines, right=range(1, len(lines[0]) - 1))
    return f"{text}\n\n{split_as_text(balance)}" if balance else text


def percent(share: float) -> str:
    return f"{round(share, 3):.1%}".replace("-0.0%", "0.0%")


def split_as_text(balance: pipeline.Balance) -> str:
    def describe(layers: range) -> str:
        if not layers:
            return "none"
        span = f"{layers[0]}" if len(layers) == 1 else f"{layers[0]}-{layers[-1]}"
        chosen = Counter(balance.recompute[i] for i in layers)
        options = [f"{count} {name}" for name, count in chosen.items() if name is not None]
        return f"{span} ({', '.join(options)})" if options else span

    rows = [["stage", "memory", *(f"chunk {chunk}" for chunk in range(len(balance.layers)))]]
    for stage, peak in enumerate(balance.simulation.peak_memory):
        rows.append([str(stage), f"{peak:g}", *(describe(row[stage]) for row in balance.layers)])
    quality = "the best possible" if balance.optimal else "the best found"
    return f"Layers (and recompute) for the first row, {quality}:\n{table(rows, right=(0, 1))}"
