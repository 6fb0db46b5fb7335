"""The public surface: every exported name, with its members.

`python tools/surface.py --pin`, where torch and JAX are, rewrites tests/public_api.txt: the list that later releases
may add to but never take from.
"""

import argparse
import ast
import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from layoutmath import cli

ROOT = Path(__file__).resolve().parent.parent
PINNED = ROOT / "tests" / "public_api.txt"

MODULES = [
    "layoutmath",
    "layoutmath.mpi",
    "layoutmath.checkpoint",
    "layoutmath.models",
    "layoutmath.pipeline",
    "layoutmath.interop.mindspore",
    "layoutmath.reference",
]
MODULES_NEEDING_PEERS = ["layoutmath.interop.torch", "layoutmath.interop.torch.autograd", "layoutmath.interop.jax"]
# The classes that users make themselves. The others come from our functions, and their constructors are private.
CONSTRUCTED = {
    *("Mesh", "Cut", "Interleave", "Layout"),
    *("Communicator", "Parameters", "Strategy", "FlatBuffer", "Layer", "OperatorLists"),
}


class Name(NamedTuple):
    module: ModuleType
    path: str  # within the module, such as "Layout.shard"
    value: Any

    @property
    def line(self) -> str:
        return f"{self.module.__name__}.{self.path}{self.parameters}"

    @property
    def parameters(self) -> str:
        """As a caller sees them, without annotations. Empty for an attribute, or a class that users do not call."""
        if not callable(self.value) or (isinstance(self.value, type) and self.path not in CONSTRUCTED):
            return ""
        first_line = (self.value.__doc__ or "").partition("\n")[0]
        if first_line.startswith(f"{self.path}("):  # a compiled class states its own
            return "(" + ast.unparse(ast.parse(f"def {first_line}: ...").body[0].args) + ")"  # type: ignore[attr-defined]
        parameters = inspect.signature(self.value).parameters.values()
        if any(p.kind is p.VAR_POSITIONAL for p in parameters):  # a compiled `__call__`, which its class describes
            return ""
        return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))

    @property
    def doc(self) -> str:
        text = self.value.__doc__ if callable(self.value) or inspect.isdatadescriptor(self.value) else None
        if not text or text.startswith(("Alias for field", "Call self as")):
            return ""
        return inspect.cleandoc(text.partition("\n")[2] if text.startswith(f"{self.path}(") else text)


def is_public(member: str) -> bool:
    return not member.startswith("_") or member == "__call__"


def names(module_name: str) -> Iterator[Name]:
    module = importlib.import_module(module_name)
    for name in module.__all__:
        value = getattr(module, name)
        yield Name(module, name, value)
        if not isinstance(value, type):
            continue
        members: dict[str, Any] = {}
        for base in reversed(value.__mro__):
            if base.__module__.startswith("layoutmath"):
                members |= dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
        for member in sorted(members):
            if is_public(member):
                yield Name(module, f"{name}.{member}", getattr(value, member, None))


def command_lines() -> list[str]:
    """Every argument and flag of the `layoutmath` command."""
    lines = []
    for command in cli.COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"layoutmath.cli.{command}").add_arguments(parser)
        for action in parser._actions:
            lines += [f"$ layoutmath {command} {word}" for word in action.option_strings or [action.dest.upper()]]
    return lines


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--pin", action="store_true", help="rewrite the list, and do not print it")
    lines = [name.line for module in MODULES + MODULES_NEEDING_PEERS for name in names(module)] + command_lines()
    if options.parse_args().pin:
        PINNED.write_text("\n".join(lines) + "\n")
    else:
        print(*lines, sep="\n")
