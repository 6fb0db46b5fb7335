"""List every tensor and value that differs between two checkpoints, in any formats, layouts and dtypes.

Elements a and b differ if |a - b| > ATOL + RTOL * |b|. NaN equals NaN.
It exits with 0 if nothing differs, with 1 if something does, and with 2 if it cannot read them.
"""

import argparse
import json
import math

from layoutmath import checkpoint
from layoutmath.cli.checkpoints import add_only, add_resources, add_source, counted, options_of
from layoutmath.cli.text import table

DIFFERS, FAILURE = 1, 2
EXAMPLES = """
layoutmath diff STEP_1000 STEP_2000                         what has changed?
layoutmath diff RUN EXPORTED --only weights --rtol 0.004    was a cast to bfloat16 all that happened?
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    add = parser.add_argument
    add("other", metavar="OTHER", help="the checkpoint to compare it with")
    add("--to", dest="dst", metavar="LAYOUTS", help="those of OTHER, unless it records them")
    add_only(parser)
    add("--atol", type=float, default=0, help="the absolute error to allow (default: 0)")
    add("--rtol", type=float, default=0, help="the error to allow, relative to OTHER's element (default: 0)")
    add("--json", action="store_true", help="print JSON, in which an infinite error is the text inf")
    add_resources(parser)


def run(arguments: argparse.Namespace) -> int:
    found = checkpoint.diff(**options_of(arguments, "json"))
    if arguments.json:
        rows = [row._asdict() | ({"max_error": "inf"} if row.max_error == math.inf else {}) for row in found]
        print(json.dumps({"mismatches": rows}, indent=2))
    elif found:
        print(table([(row.name, row.how) for row in found]))
        print(counted(len(found), "difference"))
    else:
        print("no differences")
    return DIFFERS if found else 0
