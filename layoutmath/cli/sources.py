"""List the least source ranks whose files one target rank needs, from two MindSpore strategies alone."""

import argparse

from layoutmath import checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rank", metavar="N", type=int, required=True, help="the target rank")
    parser.add_argument("--from", dest="src", metavar="STRATEGY", help="of the source; without it, whole tensors")
    parser.add_argument("--to", dest="dst", metavar="STRATEGY", help="of the target; without it, whole tensors")


def run(arguments: argparse.Namespace) -> int:
    print(*checkpoint.source_ranks(arguments.src, arguments.dst, arguments.rank))
    return 0
