"""The `layoutmath` command.

Each subcommand is a module of this package, named in `COMMANDS`. Its docstring is its help, `add_arguments(parser)`
declares its options, and `run(arguments)` does the work and returns the exit status. If it has `refuse(words)`, that
is called when the arguments cannot be read, and `FAILURE` is its exit status after an error, if not 1. Only the module
of the subcommand that was asked for is imported, so that none pays for another's dependencies.

A subcommand's `EXAMPLES` end its help.
"""

import argparse
import contextlib
import importlib
import io
import os
import re
import signal
import sys
import textwrap
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import NoReturn

import layoutmath
from layoutmath.cli.text import printable
from layoutmath.errors import LayoutError

__all__ = ["main"]

COMMANDS: dict[str, str] = {
    # name: its line in `layoutmath --help`
    "reshard": "write a checkpoint in another layout",
    "inspect": "list a checkpoint's tensors and layouts",
    "verify": "check that two checkpoints hold the same tensors",
    "diff": "list all that differs between two checkpoints",
    "sources": "list the source ranks that one target rank needs",
    "show": "a layout or a plan, as a coloured grid or a picture",
    "schedule": "compare, check, balance and draw pipeline schedules",
}
EXAMPLES = """
layoutmath show 8x6 dp=2,tp=2:tp,_                 who holds what
layoutmath reshard MODEL OUT --to tp=4             split a Hugging Face model for four ranks
layoutmath schedule --stages 4 --micro-batches 8   compare the pipeline schedules
layoutmath reshard --help                          a command's options, and more examples
"""
_KEYWORD = re.compile(r"\A(memory|max_file_size|threads|rank|mode|rtol|atol)(?=, in bytes| is | must )")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)} (see {self.prog} --help)\n")


def _epilog(examples: str) -> str:
    return "examples:" + textwrap.indent(examples, "  ")


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="layoutmath",
        description="Which rank holds which part of a tensor, and what must move.",
        epilog=_epilog(EXAMPLES),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"layoutmath {layoutmath.__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter)
        if name == chosen:
            module = importlib.import_module(f"{__name__}.{name}")
            subparser.description, subparser.epilog = module.__doc__, _epilog(module.EXAMPLES)
            subparser.set_defaults(run=module.run)
            module.add_arguments(subparser)
    return parser


def _tell(kind: str, message: object) -> None:
    print(f"layoutmath: {kind}: {printable(str(message))}", file=sys.stderr)


class _Terminated(KeyboardInterrupt):
    """A scheduler's SIGTERM, or a closed terminal's SIGHUP. Like Ctrl-C, it removes what is half written."""


@contextlib.contextmanager
def _unwinding_on(number: signal.Signals) -> Iterator[None]:
    def terminate(*_: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
        raise _Terminated(number)

    if threading.current_thread() is not threading.main_thread() or signal.getsignal(number) != signal.SIG_DFL:
        yield
        return
    signal.signal(number, terminate)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL)


def _describe(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename and error.strerror else str(error)


def _naming_the_flag(message: str) -> str:
    """The library's refusal of an option's value begins with its keyword, and the command's with its flag."""
    return _KEYWORD.sub(lambda found: "--" + found[0].replace("_", "-"), message)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, by default the process's own, and return its exit status.

    >>> from layoutmath.cli import main
    >>> main(["no-such-command"])
    2
    """
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that is not UTF-8
    try:
        arguments = _parser(words[0] if words else None).parse_args(words)
    except SystemExit as stop:
        subcommand = sys.modules.get(f"{__name__}.{words[0]}") if words else None
        if stop.code and subcommand is not None and hasattr(subcommand, "refuse"):
            subcommand.refuse(words)
        return int(stop.code or 0)
    failure: int = getattr(sys.modules[arguments.run.__module__], "FAILURE", 1)
    try:
        with warnings.catch_warnings(), _unwinding_on(signal.SIGTERM), _unwinding_on(signal.SIGHUP):
            warnings.showwarning = lambda message, *_, **__: _tell("warning", message)
            status: int = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader (`head`, say) has seen enough. Keep the interpreter's last flush quiet too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (LayoutError, OSError) as error:
        _tell("error", _describe(error) if isinstance(error, OSError) else _naming_the_flag(str(error)))
        return failure
    except MemoryError:
        _tell("error", "out of memory; free some, or give a lower --memory if the command has it")
        return failure
    except _Terminated as stop:
        _tell("error", "terminated")
        return 128 + int(stop.args[0])
    except KeyboardInterrupt:
        _tell("error", "interrupted")
        return 130
