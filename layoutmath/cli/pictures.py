"""Picture files of grids and of timelines. Importing this needs matplotlib."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from layoutmath.cli.grids import PALETTE, Grid, Scale, require_few
from layoutmath.cli.text import printable
from layoutmath.errors import LayoutError
from layoutmath.files import replacing
from layoutmath.pipeline import Simulation

try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.collections import LineCollection, PolyCollection
    from matplotlib.colors import to_rgb
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch
except ImportError:
    raise LayoutError("pictures need matplotlib; pip install matplotlib") from None

MAX_BLOCKS = 200_000
# Without a date, the same picture is the same file.
FORMATS: dict[str, dict[str, None]] = {".png": {}, ".svg": {"Date": None}, ".pdf": {"CreationDate": None}}
INK = "#333333"
KINDS = {"F": ("forward", 0), "B": ("backward", 1), "I": ("input gradient", 3), "W": ("weight gradient", 2)}
TIMELINE_INCHES = 11
LETTER_INCHES = 0.08


def check_name(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise LayoutError(f"the picture is named {path.name!r}, but must end in one of {', '.join(FORMATS)}")


def check_blocks(blocks: int) -> None:
    require_few(blocks, "blocks", MAX_BLOCKS)


@contextmanager
def canvas(path: Path, width: float, height: float) -> Iterator[Figure]:
    """A figure in the house style, written to `path` once it is drawn."""
    check_name(path)
    suffix = path.suffix.lower()
    with matplotlib.rc_context({"font.size": 9, "text.parse_math": False, "text.usetex": False, "svg.hashsalt": "-"}):
        figure, data = Figure(figsize=(width, height), layout="constrained"), BytesIO()
        yield figure
        figure.savefig(data, format=suffix[1:], dpi=110, metadata=FORMATS[suffix], bbox_inches="tight")
    with replacing(path, "wb") as file:
        file.write(data.getvalue())


def add_boxes(axes: Axes, boxes: ArrayLike, colours: Sequence[str | tuple[float, ...]], outline: float) -> None:
    """Filled rectangles, from rows of (left, right, top, bottom)."""
    corners = np.asarray(boxes, float)[:, [[0, 2], [1, 2], [1, 3], [0, 3]]]
    axes.add_collection(PolyCollection(list(corners), facecolors=colours, edgecolors=INK, linewidths=outline))


def draw_grids(grids: Sequence[Grid], path: Path, title: str) -> None:
    if not grids:
        raise LayoutError("the tensor has no elements, so there is nothing to draw")
    sizes = np.array([grid_inches(grid) for grid in grids])
    across = min(len(grids), 4)
    down = -(-len(grids) // across)
    widths = [sizes[column::across, 0].max() for column in range(across)]
    with canvas(path, sum(widths) + 0.7 * across, (sizes[:, 1].max() + 0.9) * down) as figure:
        places = figure.add_gridspec(down, across, width_ratios=widths)
        for i, (grid, (width, height)) in enumerate(zip(grids, sizes, strict=True)):
            axes = figure.add_subplot(places[i], box_aspect=height / width, anchor="N")
            draw_grid(axes, grid, width, height)
        if title:
            figure.suptitle(printable(title), fontsize=11)


def grid_inches(grid: Grid) -> tuple[float, float]:
    """Near the tensor's proportions, but with space for the text."""
    rows, columns = grid.rows.edges[-1], grid.columns.edges[-1]
    letters = max(len(cell.text) for row in grid.cells for cell in row)
    aspect = np.clip(rows / columns, 1 / 4, 4) ** 0.5
    width = max(2.2 / aspect, len(grid.cells[0]) * LETTER_INCHES * (letters + 2))
    height = max(2.2 * aspect, len(grid.cells) * 0.22) if grid.rows.name else 0.4
    return min(width, 20), min(height, 20)


def draw_grid(axes: Axes, grid: Grid, width: float, height: float) -> None:
    boxes, colours, borders = [], [], []
    x_inches, y_inches = width / grid.columns.edges[-1], height / grid.rows.edges[-1]
    for i, (top, bottom) in enumerate(pairwise(grid.rows.edges)):
        for j, (left, right) in enumerate(pairwise(grid.columns.edges)):
            cell = grid.cells[i][j]
            boxes.append((left, right, top, bottom))
            colours.append(cell.colour or "white")
            if j and (grid.rows.ranks or grid.cells[i][j - 1] != cell):
                borders.append([(left, top), (left, bottom)])
            if i and (grid.rows.ranks or grid.cells[i - 1][j] != cell):
                borders.append([(left, top), (right, top)])
            # A label that is too wide for its cell is turned, and left out if that does not help.
            space, length = ((right - left) * x_inches, (bottom - top) * y_inches), LETTER_INCHES * len(cell.text)
            if max(space) > length and min(space) > 0.11:
                turn = 0 if space[0] > length else 90
                axes.text((left + right) / 2, (top + bottom) / 2, cell.text, ha="center", va="center", rotation=turn)
    add_boxes(axes, boxes, colours, 0)
    axes.add_collection(LineCollection(borders, colors=INK, linewidths=0.8))
    axes.set(xlim=(0, grid.columns.edges[-1]), ylim=(grid.rows.edges[-1], 0), title=grid.title)
    mark(axes.xaxis, grid.columns, width / (LETTER_INCHES * (1 + len(str(grid.columns.edges[-1])))))
    mark(axes.yaxis, grid.rows, height / 0.15)


def mark(axis: Axis, scale: Scale, space: float) -> None:
    """Tick a scale's ranks, or as many of its edges as fit where there is `space` for so many labels."""
    axis.set_label_text(scale.name)
    if scale.ranks:
        axis.set_ticks(np.arange(len(scale.ranks)) + 0.5, scale.labels())
        axis.set_tick_params(length=0)
        return
    ticks: list[int] = []
    if scale.name:
        for edge in scale.edges:
            if not ticks or (edge - ticks[-1]) * space >= scale.edges[-1]:
                ticks.append(edge)
    axis.set_ticks(ticks, [str(tick) for tick in ticks])


def draw_timelines(simulations: Sequence[Simulation], path: Path, limits: Sequence[float]) -> None:
    """Each schedule's blocks above its memory curves, all on one clock."""
    check_blocks(sum(len(simulation.schedule) for simulation in simulations))
    heights = [h for one in simulations for h in (np.clip(0.24 * one.schedule.stages, 0.6, 6), 0.8)]
    end_time = max(simulation.end_time for simulation in simulations) or 1
    top = 1.08 * max(0, *limits, *(max(simulation.peak_memory) for simulation in simulations)) or 1
    with canvas(path, TIMELINE_INCHES + 1, sum(heights) + 0.45 * len(simulations) + 0.7) as figure:
        panels = figure.subplots(len(heights), sharex=True, height_ratios=heights)
        kinds = set()
        for simulation, timeline, memory in zip(simulations, panels[::2], panels[1::2], strict=True):
            kinds |= draw_blocks(timeline, simulation, TIMELINE_INCHES / end_time)
            draw_memory(memory, simulation)
            memory.set(ylim=(0, top), xlim=(0, end_time), ylabel="memory")
            for limit in sorted(set(limits)):
                memory.axhline(limit, color="crimson", linewidth=0.8, linestyle="--")
        panels[-1].set_xlabel("time (numbers are micro-batches; later chunks are darker)")
        legend = [Patch(color=PALETTE[index], label=name) for kind, (name, index) in KINDS.items() if kind in kinds]
        figure.legend(handles=legend, loc="outside upper right", ncols=len(legend), frameon=False)


def draw_blocks(axes: Axes, simulation: Simulation, inches: float) -> set[str]:
    """Return the kinds that were drawn. `inches` is the width of one unit of time."""
    schedule = simulation.schedule
    shades = np.linspace(1, 0.75, schedule.chunks)
    colours = {kind: np.outer(shades, to_rgb(PALETTE[index])) for kind, (_, index) in KINDS.items()}
    kinds = set()
    for stage in range(schedule.stages):
        order, (starts, ends) = schedule.order(stage), simulation.times(stage)
        kinds |= {block.kind for block in order}
        boxes = np.column_stack([starts, ends, np.tile([stage - 0.45, stage + 0.45], (len(order), 1))])
        outline = 0.4 if np.median(ends - starts) * inches > 0.03 else 0
        add_boxes(axes, boxes, [tuple(colours[block.kind][block.chunk]) for block in order], outline)
        for block, start, end in zip(order, starts, ends, strict=True):
            if schedule.stages <= 40 and (end - start) * inches > 0.065 * len(str(block.micro)):
                axes.text((start + end) / 2, stage, str(block.micro), ha="center", va="center", fontsize=7)
    axes.set(ylim=(schedule.stages - 0.5, -0.5), ylabel="stage")
    axes.set_yticks(range(0, schedule.stages, -(-schedule.stages // 32)))
    axes.set_title(f"{printable(schedule.name)}: {simulation.end_time:g}, {simulation.idle:.1%} idle", loc="left")
    return kinds


def draw_memory(axes: Axes, simulation: Simulation) -> None:
    stages = simulation.schedule.stages
    named = {0, stages - 1, int(np.argmax(simulation.peak_memory))}
    for stage in range(stages):
        times, levels = simulation.memory(stage)
        # A block that frees and the next that takes, at one instant, are no dip.
        lasting = np.append(np.diff(times) > 0, True)
        times, levels = times[lasting], levels[lasting]
        axes.step(
            np.append(times, simulation.end_time),
            np.append(levels, levels[-1]),
            where="post",
            color=matplotlib.colormaps["viridis"](0.85 * stage / max(stages - 1, 1)),
            linewidth=1,
            label=f"stage {stage}" if stages <= 4 or stage in named else None,
        )
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=7, frameon=False, labelspacing=0.2)
