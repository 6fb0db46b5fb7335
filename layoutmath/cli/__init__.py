"""The `layoutmath` command.

Each subcommand is a module of this package, named in `COMMANDS`. Its docstring is its help, `add_arguments(parser)`
declares its options, and `run(arguments)` does the work and returns the exit status. Only the module of the
subcommand that was asked for is imported, so that none pays for another's dependencies.
"""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from layoutmath.cli.text import printable
from layoutmath.errors import LayoutError

__all__ = ["main"]

COMMANDS: dict[str, str] = {
    # name: its line in `layoutmath --help`
    "reshard": "write a checkpoint in another layout",
    "inspect": "list a checkpoint's tensors and layouts",
    "verify": "check that two checkpoints hold the same tensors",
    "sources": "list the source ranks that one target rank needs",
    "show": "a layout or a plan, as a coloured grid or a picture",
    "schedule": "compare, check, balance and draw pipeline schedules",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)} (see {self.prog} --help)\n")


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = _Parser(prog="layoutmath", description="Which rank holds which part of a tensor, and what must move.")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter)
        if name == chosen:
            module = importlib.import_module(f"{__name__}.{name}")
            subparser.description = module.__doc__
            subparser.set_defaults(run=module.run)
            module.add_arguments(subparser)
    return parser


def _tell(kind: str, message: object) -> None:
    print(f"layoutmath: {kind}: {printable(str(message))}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, by default the process's own, and return its exit status.

    >>> from layoutmath.cli import main
    >>> main(["no-such-command"])
    2
    """
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        arguments = _parser(words[0] if words else None).parse_args(words)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell("warning", message)
            status: int = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader (`head`, say) has seen enough. Keep the interpreter's last flush quiet too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (LayoutError, OSError) as error:
        _tell("error", error)
        return 1
    except KeyboardInterrupt:
        _tell("error", "interrupted")
        return 130
