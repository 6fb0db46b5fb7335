"""Layouts and plans as grids of coloured cells, and those grids in a terminal. `pictures` draws the same ones."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise, product
from math import prod
from typing import NamedTuple

import layoutmath as lm
from layoutmath import Layout, LayoutError, Mesh, Plan
from layoutmath.cli.text import printable

MAX_RANKS = 4096
MAX_CELLS = 4096
MAX_PANELS = 16
# Light enough for black text. A rank keeps its colour in every grid.
PALETTE = (
    *("#9ecae1", "#fdbe85", "#a1d99b", "#f7a8b8", "#c5b0e5", "#f5e17a"),
    *("#8fdcd0", "#d9b99b", "#b3bfff", "#d2e68c", "#eeb0e6", "#ff9d8a"),
)
GREY = "#e4e4e4"

RanksByBox = dict[tuple[tuple[int, int], ...], list[int]]


class Cell(NamedTuple):
    text: str
    colour: str | None


class Scale(NamedTuple):
    """The rows or the columns of a grid: those of a tensor between its `edges`, or else one for each of `ranks`."""

    name: str
    edges: Sequence[int]
    ranks: Sequence[int] = ()

    def labels(self) -> list[str]:
        spans = [str(start) if stop == start + 1 else f"{start}:{stop}" for start, stop in pairwise(self.edges)]
        return [str(rank) for rank in self.ranks] or (spans if self.name else [""])


class Grid(NamedTuple):
    title: str
    rows: Scale
    columns: Scale
    cells: list[list[Cell]]


def rank_colour(rank: int) -> str:
    # The shift keeps ranks that are a multiple of the palette apart from all looking alike.
    return PALETTE[(rank + rank // len(PALETTE)) % len(PALETTE)]


def rank_list(ranks: Iterable[int]) -> str:
    """As "0-3,8", or "0,4..60" for a long list with even steps."""
    ranks = sorted(ranks)
    steps = {b - a for a, b in pairwise(ranks)}
    if len(ranks) > 4 and len(steps) == 1 and steps != {1}:
        return f"{ranks[0]},{ranks[1]}..{ranks[-1]}"
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs)


def require_few(count: int, what: str, limit: int) -> None:
    if count > limit:
        raise LayoutError(f"that takes more than {limit} {what}, which is the most we show; try a smaller case")


def stored_runs(layout: Layout, shape: Sequence[int], rank: int) -> list[list[tuple[int, int]]]:
    """`layout.runs`, with the indices that the ghost cells mirror. Those may wrap round more than once."""
    runs = list(layout.runs(shape, rank))
    for dim, cut in layout._halos.items():
        require_few(sum(cut.halo or ()) // shape[dim], "cells", MAX_CELLS)
        filling = lm.plan([shape[dim]], Layout(Mesh({})), Layout(layout.mesh, [layout.dims[dim]])).receives(rank)
        boxes = [box for transfer in filling for box in transfer.boxes]
        runs[dim] = [(box.src_offset, box.src_offset + box.shape[0]) for box in boxes]
    return runs


def held_boxes(layout: Layout, shape: Sequence[int]) -> tuple[RanksByBox, RanksByBox]:
    """The boxes that the ranks own; and, if there is a halo, those that they store, ghost cells included."""
    owned, stored = defaultdict(list), defaultdict(list)
    for rank in layout.mesh.ranks:
        runs = stored_runs(layout, shape, rank)
        require_few(prod(map(len, runs)), "cells", MAX_CELLS)
        for piece in layout.pieces(shape, rank):
            owned[tuple((part.start, part.stop) for part in piece.slices)].append(rank)
        if layout._halos:
            for box in product(*runs):
                stored[box].append(rank)
        require_few(max(len(owned), len(stored)), "cells", MAX_CELLS)
    return owned, stored


def ranks_by_cell(boxes: RanksByBox, edges: Sequence[Sequence[int]]) -> dict[tuple[int, ...], Counter[int]]:
    cells: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
    for box, ranks in boxes.items():
        spans = [range(row.index(start), row.index(stop)) for row, (start, stop) in zip(edges, box, strict=True)]
        for index in product(*spans):
            cells[index].update(ranks)
    return cells


def describe_cell(layout: Layout, owners: Iterable[int], ghosts: Iterable[int]) -> str:
    """As "0,1" for replicas, "0,1+2,3" for a sum of two partial values, "max(0|1)", or "0[1]" with a ghost cell."""
    terms = defaultdict(list)
    for rank in sorted(owners):
        coordinates = layout.mesh.coordinates(rank)
        terms[tuple(coordinates[axis] for axis in layout.partial)].append(rank)
    op, lists = next(iter(layout.partial.values()), "sum"), list(map(rank_list, terms.values()))
    text = "+".join(lists) if op == "sum" else f"{op}({'|'.join(lists)})"
    return f"{text}[{rank_list(ghosts)}]" if ghosts else text


def layout_grids(layout: Layout, shape: Sequence[int], title: str = "") -> list[Grid]:
    """The tensor, cut wherever its ranks change. Dims before the last two give a grid for each of their parts."""
    require_few(layout.mesh.size, "ranks", MAX_RANKS)
    if not all(shape):
        return []
    owned, stored = held_boxes(layout, shape)
    edges = [sorted({edge for box in (*owned, *stored) for edge in box[dim]}) for dim in range(len(shape))]
    require_few(prod(len(row) - 1 for row in edges), "cells", MAX_CELLS)
    require_few(prod(len(row) - 1 for row in edges[:-2]), "grids", MAX_PANELS)

    padding, storers = (0,) * (2 - len(shape)), ranks_by_cell(stored, edges)
    cells = {
        padding + index: Cell(describe_cell(layout, owners, storers[index] - owners), rank_colour(min(owners)))
        for index, owners in ranks_by_cell(owned, edges).items()
    }
    *leading, rows, columns = [Scale("", (0, 1))] * len(padding) + [Scale(f"dim {i}", e) for i, e in enumerate(edges)]
    grids = []
    for panel in product(*(range(len(scale.edges) - 1) for scale in leading)):
        where = "".join(f"{scale.labels()[i]}, " for scale, i in zip(leading, panel, strict=True))
        body = [[cells[(*panel, i, j)] for j in range(len(columns.edges) - 1)] for i in range(len(rows.edges) - 1)]
        grids.append(Grid(f"{title} [{where}:, :]".strip() if where else title, rows, columns, body))
    return grids


def describe_collective(plan: Plan) -> str:
    collective = plan.collective
    if collective is None or collective.kind == "local":
        return ""
    return printable(f": {collective.kind} over {', '.join(collective.axes)}")


def traffic_grid(plan: Plan) -> Grid:
    """The elements that each rank sends to each. What a rank keeps is grey."""
    senders, receivers = sorted(plan.src.mesh.ranks), sorted(plan.dst.mesh.ranks)
    require_few(len(senders) * len(receivers), "pairs of ranks", MAX_CELLS)
    sizes: Counter[tuple[int, int]] = Counter()
    for rank in receivers:
        for transfer in plan.receives(rank):
            sizes[transfer.src, rank] += transfer.size
    cells = {(src, dst): Cell(str(n), GREY if src == dst else rank_colour(src)) for (src, dst), n in sizes.items()}
    return Grid(
        f"{plan.moved:,} elements move{describe_collective(plan)}",
        Scale("from rank", range(len(senders) + 1), senders),
        Scale("to rank", range(len(receivers) + 1), receivers),
        [[cells.get((sender, receiver), Cell("", None)) for receiver in receivers] for sender in senders],
    )


def shard_shapes(layout: Layout, shape: Sequence[int]) -> str:
    """Padding and empty shards do not show in a grid, but they do here."""
    ranks = defaultdict(list)
    for rank in layout.mesh.ranks:
        ranks[layout.local_shape(shape, rank)].append(rank)
    return "shards: " + "; ".join(f"{local} on {rank_list(holders)}" for local, holders in ranks.items())


def to_text(grid: Grid, *, colour: bool) -> str:
    rows, columns = grid.rows.labels(), grid.columns.labels()
    corner = " \\ ".join(filter(None, [grid.rows.name, grid.columns.name]))
    margin = max(map(len, [corner, *rows]))
    width = 2 + max(map(len, columns + [cell.text for row in grid.cells for cell in row]))
    lines = [grid.title] if grid.title else []
    lines.append(f"{corner:>{margin}} " + "".join(label.center(width) for label in columns))
    for label, row in zip(rows, grid.cells, strict=True):
        painted = (paint((cell.text or ".").center(width), cell.colour if colour else None) for cell in row)
        lines.append(f"{label:>{margin}} " + "".join(painted))
    return "\n".join(line.rstrip() for line in lines)


def paint(text: str, colour: str | None) -> str:
    """Black text on the nearest of the 256 colours that every terminal has."""
    if colour is None:
        return text
    red, green, blue = (round((level - 55) / 40) for level in bytes.fromhex(colour[1:]))
    return f"\x1b[38;5;16;48;5;{16 + 36 * red + 6 * green + blue}m{text}\x1b[0m"
