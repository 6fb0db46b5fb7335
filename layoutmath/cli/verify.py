"""Check that two checkpoints, in any layouts and formats, hold the same tensors, bit for bit.

All copies of each shard must agree and all checksums hold; without OTHER, only that is checked.
At the first difference, it says where and exits with 1.
"""

import argparse

from layoutmath import checkpoint
from layoutmath.cli.checkpoints import add_resources, add_source, counted, in_units, options_of

EXAMPLES = """
layoutmath verify SPLIT                           its checksums hold, and its replicas agree
layoutmath verify MODEL SPLIT                     the two hold the same tensors
layoutmath verify MODEL RANKS --to strategy.json  where OTHER does not record its layouts
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument("other", metavar="OTHER", nargs="?", help="the checkpoint to compare it with")
    parser.add_argument("--to", dest="dst", metavar="LAYOUTS", help="those of OTHER, unless it records them")
    add_resources(parser)


def run(arguments: argparse.Namespace) -> int:
    tensors = checkpoint.verify(**options_of(arguments)).tensors.values()
    verdict = "sound" if arguments.other is None else "the same"
    print(f"{verdict}: {counted(len(tensors), 'tensor')}, {in_units(sum(tensor.nbytes for tensor in tensors))}")
    return 0
