"""List the least source ranks whose files one target rank needs."""

import argparse

from layoutmath import checkpoint
from layoutmath.cli.checkpoints import LAYOUTS, add_source, options_of

EXAMPLES = """
layoutmath sources --from a.json --to b.json --rank 1        two MindSpore strategies tell that alone
layoutmath sources SRC --from a.toml --to b.toml --rank 1    rule files need the shapes, from the headers of SRC
layoutmath sources layoutmath.json --to tp=4 --rank 1        of our own output, the manifest is enough
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rank", metavar="N", type=int, required=True, help="the target rank")
    add_source(parser, optional=True)
    parser.add_argument("--to", dest="dst", metavar="LAYOUTS", help=f"those of the target, if not whole: {LAYOUTS}")


def run(arguments: argparse.Namespace) -> int:
    print(*checkpoint.source_ranks(**options_of(arguments)))
    return 0
