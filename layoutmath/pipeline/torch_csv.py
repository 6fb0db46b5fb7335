"""The schedule files of `torch.distributed.pipelining`: a row for each stage and an action in each cell."""

import codecs
import csv
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from layoutmath.errors import LayoutError
from layoutmath.pipeline.checker import Step, assemble, parse
from layoutmath.pipeline.schedules import Block, Message, Schedule, require_schedule

MAX_BYTES = 1 << 26
# No action holds a quote, and only a fused pair holds a separator. So cells can be told apart without knowing which
# separator a spreadsheet chose, or whether it quoted the pairs.
SEPARATOR = re.compile(r"[,\t|]|;(?![^(),;]{0,40}\))")
EXCEL_HINT = re.compile(r'"?sep=.?"?', re.IGNORECASE)


def read_csv(path: str | os.PathLike[str], *, micro_batches: int | None = None) -> Schedule:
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
        encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        return assemble(list(read_rows(data.decode(encoding, errors="replace"))), micro_batches, path.stem)
    except LayoutError as error:
        raise LayoutError(f"{path}: {error}") from None


def read_rows(text: str) -> Iterator[list[Step]]:
    """A row with no actions is no stage."""
    for row, line in enumerate(text.splitlines(), 1):
        if row == 1 and EXCEL_HINT.fullmatch(line):
            continue
        cells = enumerate(SEPARATOR.split(line.replace('"', " ")), 1)
        if steps := [step for column, cell in cells if cell for step in parse(cell, f"row {row}, cell {column}")]:
            yield steps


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
    with Path(path).open("w", newline="", encoding="ascii") as file:
        writer = csv.writer(file, lineterminator="\n")
        for stage in range(schedule.stages):
            if transfers:
                pieces = [piece for piece, holder in enumerate(schedule.placement) if holder == stage]
                opening = [f"{piece}UNSHARD" for piece in pieces]
                closing = [f"{piece}{action}" for piece in pieces for action in ("REDUCE_GRAD", "RESHARD")]
                writer.writerow([*opening, *cells(schedule.steps(stage)), *closing])
            else:
                writer.writerow(cells(schedule.order(stage)))


def cells(steps: Sequence[Block | Message]) -> Iterator[str]:
    rest = iter(steps)
    for step in rest:
        yield f"({step};{next(rest)})OVERLAP_F_B" if isinstance(step, Block) and step.fused else str(step)
