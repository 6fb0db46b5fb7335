"""Write a checkpoint in another layout. The output appears whole or not at all, and the source is never written to.

Under mpiexec, the ranks share the work.
"""

import argparse
import contextlib
import sys
import warnings
from collections.abc import Iterator

from layoutmath import checkpoint
from layoutmath.checkpoint.api.resharding import MAX_FILE_SIZE
from layoutmath.checkpoint.executor import ProgressCallback
from layoutmath.checkpoint.formats import WRITTEN
from layoutmath.cli import explanations, job
from layoutmath.cli.checkpoints import LAYOUTS, add_only, add_resources, add_source, counted, in_units, options_of
from layoutmath.cli.text import printable
from layoutmath.core.kernels.cast import TARGETS
from layoutmath.errors import LayoutError

EXAMPLES = """
layoutmath reshard MODEL OUT --to tp=4                         split a Hugging Face model
layoutmath reshard OUT MERGED                                  and merge it again
layoutmath reshard MODEL OUT --to ep=8 --dry-run --explain     see what each rank would get
layoutmath reshard MODEL OUT --dequantize                      from FP8 to bfloat16
layoutmath reshard RUN OUT --format huggingface --model BASE   a training run, for transformers
layoutmath reshard SRC DST --from a.json --to b.json           between MindSpore strategies
layoutmath reshard s3://runs/a s3://runs/b --resume            between buckets, going on after a kill
"""


def octal(text: str) -> int:
    return int(text, 8)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    add = parser.add_argument
    add("output", metavar="DST", help="the folder to create, or a URL such as s3://bucket/folder")
    add("--to", dest="dst", metavar="LAYOUTS", help=f"write DST/rank_N/, and not whole tensors: {LAYOUTS}")
    add("--format", choices=WRITTEN, help="of the output (default: ckpt if SRC is, else safetensors)")
    add_only(parser)
    add("--dtype", choices=TARGETS, help="cast floating tensors; quantised weights and their scales keep their bits")
    add("--keep-dtype", metavar="GLOB", action="append", default=[], help="do not cast these names; repeatable")
    add("--dequantize", action="store_true", help="multiply FP8 weights by their scales, into bfloat16 or --dtype")
    add("--rank", metavar="N", type=int, help="write only DST/rank_N/; SRC may lack the ranks that it does not need")
    add("--no-copies", dest="copies", action="store_false", help="write a shard that several ranks hold only once")
    add("--max-file-size", metavar="SIZE", default=MAX_FILE_SIZE, help="for whole tensors (default: %(default)s)")
    add("--overwrite", action="store_true", help="replace DST if it holds a checkpoint and nothing else")
    add("--resume", action="store_true", help="go on from where a killed run stopped; keep the work if this one fails")
    add("--mode", type=octal, default=0o700, help="the permissions of new folders, in octal (default: 700)")
    add("--no-checksums", dest="checksums", action="store_false", help="do not check the checksums of SRC")
    add_resources(parser)
    add("--dry-run", action="store_true", help="write nothing; check, and count the bytes to read and write")
    add("--explain", action="store_true", help="show for each pattern of names its rule, its cut and each rank's bytes")
    add("--no-mpi", action="store_true", help="work alone, even if mpiexec or srun started this process")
    add("--quiet", action="store_true", help="no progress bar and no summary")


@contextlib.contextmanager
def _progress_bar(shown: bool) -> Iterator[ProgressCallback | None]:
    if not (shown and sys.stderr.isatty()):
        yield None
        return
    from tqdm import tqdm  # start-up time that a script can spare

    with tqdm(unit="B", unit_scale=True, unit_divisor=1024, leave=False) as bar:

        def draw(done: int, total: int) -> None:
            if bar.total != total:
                bar.reset(total)
            bar.update(done - bar.n)

        yield draw


def refuse(words: list[str]) -> None:
    """This process cannot read its arguments. The other ranks of its job must not wait for it."""
    if "--no-mpi" not in words:
        job.join(None, refused=True)


def run(arguments: argparse.Namespace) -> int:
    options = options_of(arguments, "quiet", "no_mpi")
    comm = None if arguments.no_mpi else job.join(arguments.rank)
    speaks = comm is None or comm.rank == 0
    options["explain"] = explanations.show if arguments.explain and speaks else None
    if not speaks:
        warnings.simplefilter("ignore", UserWarning)
    try:
        with _progress_bar(speaks and not arguments.quiet) as progress:
            report = checkpoint.reshard(**options, comm=comm, progress=progress)
    except (LayoutError, OSError):
        if speaks:  # every rank has the same error
            raise
        return 1
    if speaks and not arguments.quiet:
        read, wrote = ("would read", "would write") if arguments.dry_run else ("read", "wrote")
        print(f"{read} {report.bytes_read:,} bytes ({in_units(report.bytes_read)})")
        if arguments.rank is not None and report.source_ranks:
            print(f"source ranks: {' '.join(map(str, report.source_ranks))}")
        what = f"{counted(report.tensors, 'tensor')} in {counted(report.files, 'file')}"
        where = printable(arguments.output)
        print(f"{wrote} {report.bytes_written:,} bytes ({in_units(report.bytes_written)}): {what} under {where}")
    return 0
