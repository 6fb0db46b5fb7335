"""Write a checkpoint in another layout. The output appears whole or not at all, and the source is never written to.

  layoutmath reshard MODEL OUT --to tp=4                  split a GPT-2 or Llama model
  layoutmath reshard OUT MERGED                           and merge it again
  layoutmath reshard SRC DST --from a.json --to b.json    between MindSpore strategies

Under mpiexec, the ranks share the work.
"""

import argparse
import os
import sys
import time
import warnings
from typing import TYPE_CHECKING

from layoutmath import checkpoint
from layoutmath.checkpoint.convert import MAX_FILE_SIZE
from layoutmath.checkpoint.writing import FORMATS
from layoutmath.cli.checkpoints import LAYOUTS, add_resources, add_source, counted, in_units
from layoutmath.cli.text import printable
from layoutmath.errors import LayoutError

if TYPE_CHECKING:
    from layoutmath.mpi import Communicator


def octal(text: str) -> int:
    return int(text, 8)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    add = parser.add_argument
    add("output", metavar="DST", help="the folder to create")
    add("--to", dest="dst", metavar="LAYOUTS", help=f"write DST/rank_N/, and not whole tensors: {LAYOUTS}")
    add("--format", choices=FORMATS, help="of the output (default: ckpt if SRC is, else safetensors)")
    add("--rank", metavar="N", type=int, help="write only DST/rank_N/; SRC may lack the ranks that it does not need")
    add("--no-copies", dest="copies", action="store_false", help="write a shard that several ranks hold only once")
    add("--max-file-size", metavar="SIZE", default=MAX_FILE_SIZE, help="for whole tensors (default: %(default)s)")
    add("--overwrite", action="store_true", help="replace DST if it holds a checkpoint and nothing else")
    add("--mode", type=octal, default=0o700, help="the permissions of new folders, in octal (default: 700)")
    add("--no-checksums", dest="checksums", action="store_false", help="do not check the checksums of SRC")
    add_resources(parser)
    add("--dry-run", action="store_true", help="write nothing; check, and count the bytes to read and write")
    add("--quiet", action="store_true", help="no progress bar and no summary")


class _Bar:
    """A progress bar on one line of the terminal, which it leaves empty."""

    def __init__(self) -> None:
        self.start = time.monotonic()
        self.drawn = 0.0

    def draw(self, done: int, total: int) -> None:
        now = time.monotonic()
        if now - self.drawn >= 0.1 or done == total:
            self.drawn = now
            bar = ("#" * (30 * done // total)).ljust(30, ".")
            rate = in_units(done / max(now - self.start, 1e-3))
            print(
                f"\r[{bar}] {done / total:4.0%} of {in_units(total)}, {rate}/s\x1b[K",
                end="",
                file=sys.stderr,
                flush=True,
            )

    def clear(self) -> None:
        if self.drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _communicator() -> "Communicator | None":
    """The job's, if a launcher started several of this process. A rank that then dies ends them all."""
    if (
        not any(os.environ.get(name, "1") != "1" for name in ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE"))
        and "PMIX_RANK" not in os.environ
    ):
        return None
    try:
        from layoutmath.mpi import Communicator

        return Communicator()
    except (ImportError, RuntimeError) as error:
        raise LayoutError(f"sharing the work among ranks needs MPI (pip install 'layoutmath[mpi]'): {error}") from None


def run(arguments: argparse.Namespace) -> int:
    options = vars(arguments).copy()
    del options["run"]
    quiet, comm, bar = options.pop("quiet"), _communicator(), _Bar()
    speaks = comm is None or comm.rank == 0
    if not speaks:
        warnings.simplefilter("ignore", UserWarning)
    shows_bar = speaks and not quiet and sys.stderr.isatty()
    try:
        report = checkpoint.reshard(**options, comm=comm, progress=bar.draw if shows_bar else None)
    except (LayoutError, OSError):
        if speaks:  # every rank has the same error
            raise
        return 1
    finally:
        bar.clear()
    if speaks and not quiet:
        read, wrote = ("would read", "would write") if arguments.dry_run else ("read", "wrote")
        print(f"{read} {report.bytes_read:,} bytes ({in_units(report.bytes_read)})")
        if arguments.rank is not None and report.source_ranks:
            print(f"source ranks: {' '.join(map(str, report.source_ranks))}")
        what = f"{counted(report.tensors, 'tensor')} in {counted(report.files, 'file')}"
        where = printable(arguments.output)
        print(f"{wrote} {report.bytes_written:,} bytes ({in_units(report.bytes_written)}): {what} under {where}")
    return 0
