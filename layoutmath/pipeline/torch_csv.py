"""The schedule files of `torch.distributed.pipelining`: a row for each stage and an action in each cell."""

import csv
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from layoutmath.errors import LayoutError
from layoutmath.files import replacing
from layoutmath.pipeline.checker import Entry, assemble, parse
from layoutmath.pipeline.orders import KINDS
from layoutmath.pipeline.schedules import Block, Message, Schedule, require_schedule
from layoutmath.text import decode_text

MAX_BYTES = 1 << 26
SEPARATORS = ",;\t|"
EXCEL_HINT = re.compile(r'"?sep=.?"?', re.IGNORECASE)


def read_csv(path: str | os.PathLike[str], *, micro_batches: int | None = None, forward_only: bool = False) -> Schedule:
    """Read one of torch's schedule files, with or without its sends and receives, and `check` it.

    >>> import pathlib, tempfile
    >>> from layoutmath import pipeline
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "mine.csv").write_text("0F0,,0B0\\n,1F0,1B0\\n")
    ...     pipeline.read_csv(f"{folder}/mine.csv")
    <Schedule 'mine': stages=2, micro_batches=1, chunks=1, slices=1>
    """
    path = Path(path)
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    try:
        if len(data) > MAX_BYTES:
            raise LayoutError(f"the file is larger than the limit of {MAX_BYTES:,} bytes")
        schedule = assemble(list(read_rows(decode_text(data))), micro_batches, path.stem, forward_only)
    except LayoutError as error:
        raise LayoutError(f"{path}: {error}") from None
    warn_of_mixed_losses(schedule, path)
    return schedule


def read_rows(text: str) -> Iterator[list[Entry]]:
    """A row with no actions is no stage."""
    separator = max(SEPARATORS, key=text.count)
    for row, line in enumerate(text.splitlines(), 1):
        if row == 1 and EXCEL_HINT.fullmatch(line):
            continue
        cells = enumerate(read_cells(line, separator), 1)
        if order := [entry for column, cell in cells if cell for entry in parse(cell, f"row {row}, cell {column}")]:
            yield order


def read_cells(line: str, separator: str) -> list[str]:
    try:
        fields = next(csv.reader([line], delimiter=separator))
    except csv.Error:  # a cell is longer than `csv` allows, or has a NUL; `parse` tells the words apart or refuses
        return [line]
    cells: list[str] = []
    for field in fields:
        if cells and cells[-1].rfind("(") > cells[-1].rfind(")") and ")" in field:  # a fused pair without quotes
            cells[-1] += separator + field
        else:
            cells.append(field)
    return cells


def warn_of_mixed_losses(schedule: Schedule, path: str | os.PathLike[str]) -> None:
    """torch lists the losses as they are computed, and looks them up by micro-batch."""
    last = len(schedule.placement) - 1
    blocks = schedule._blocks[schedule._span(schedule.placement[last])]
    micro = blocks["micro"][(blocks["piece"] == last) & (blocks["kind"] == KINDS.index("F"))]
    if (micro[:-1] > micro[1:]).any():
        warnings.warn(
            f"{path}: piece {last} runs its forwards out of order, so torch would mix up the micro-batches' losses;"
            " put them in order, or use pipeline.run",
            stacklevel=3,
        )


def write_csv(schedule: Schedule, path: str | os.PathLike[str], *, transfers: bool = False) -> None:
    """Write a schedule in torch's `compute_only` format or, with `transfers`, in its `compute_comms` format.

    The second has the sends and receives of `schedule.steps`, and keeps every piece's weights unsharded for the step.

    >>> import pathlib, tempfile
    >>> from layoutmath import pipeline
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pipeline.write_csv(pipeline.schedule("1f1b", stages=2, micro_batches=2), f"{folder}/1f1b.csv")
    ...     pathlib.Path(folder, "1f1b.csv").read_text().split()
    ['0F0,0F1,0B0,0B1', '1F0,1B0,1F1,1B1']
    """
    require_schedule(schedule)
    if schedule.slices > 1:
        raise LayoutError(f"the schedule has slices={schedule.slices}, but torch's files cannot describe slices")
    warn_of_mixed_losses(schedule, path)
    last_actions = ["RESHARD"] if schedule.forward_only else ["REDUCE_GRAD", "RESHARD"]
    with replacing(path, "w", newline="", encoding="ascii") as file:
        writer = csv.writer(file, lineterminator="\n")
        for stage in range(schedule.stages):
            if transfers:
                pieces = [piece for piece, owner in enumerate(schedule.placement) if owner == stage]
                opening = [f"{piece}UNSHARD" for piece in pieces]
                closing = [f"{piece}{action}" for piece in pieces for action in last_actions]
                writer.writerow([*opening, *as_cells(schedule.steps(stage)), *closing])
            else:
                writer.writerow(as_cells(schedule.order(stage)))


def as_cells(steps: Sequence[Block | Message]) -> Iterator[str]:
    rest = iter(steps)
    for step in rest:
        yield f"({step};{next(rest)})OVERLAP_F_B" if isinstance(step, Block) and step.fused else str(step)
