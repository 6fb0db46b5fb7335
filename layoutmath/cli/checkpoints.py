"""Options that the checkpoint subcommands share."""

import argparse
from typing import Any

from layoutmath.checkpoint.executor import MEMORY

LAYOUTS = "a MindSpore strategy (file or folder), a .toml rule file, or sizes such as tp=4 for a known model"


def add_source(parser: argparse.ArgumentParser, *, optional: bool = False) -> None:
    parser.add_argument(
        "source", metavar="SRC", nargs="?" if optional else None, help="a checkpoint's folder, or one weight file"
    )
    parser.add_argument(
        "--from", dest="src", metavar="LAYOUTS", help=f"those of SRC, unless it records them: {LAYOUTS}"
    )
    parser.add_argument("--model", metavar="FOLDER", help="where config.json and the tokenizer are, if not in SRC")
    parser.add_argument("--skip", metavar="GLOB", action="append", default=[], help="leave these names out; repeatable")


def add_only(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only",
        metavar="KIND",
        help="one tensor for each parameter, under the model's own name: weights, master, or a state such as exp_avg",
    )


def add_resources(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--memory", metavar="SIZE", default=MEMORY, help=f"the cap on buffers (default: {MEMORY})")
    parser.add_argument("--threads", metavar="N", type=int, help="the most threads to use")


def options_of(arguments: argparse.Namespace, *own: str) -> dict[str, Any]:
    """The flags as keywords of the library's call, without those that are the command's `own`."""
    return {name: value for name, value in vars(arguments).items() if name not in ("run", *own)}


def in_units(size: float) -> str:
    """Bytes, as in `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
