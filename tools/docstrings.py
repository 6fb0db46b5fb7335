"""An extension of griffe, through which mkdocstrings reads the package for the API reference.

griffe reads source, and for a compiled module its stub. So signatures come from the stubs, and this adds the docstrings
from the binaries.
"""

import importlib
import inspect
import re
from collections.abc import Iterator
from functools import reduce
from typing import Any

import griffe

from tools import surface

EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
ARGUMENT = re.compile(r"^(\w+(?:, \w+)*): ", re.MULTILINE)


class Docstrings(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        for path in surface.MODULES + surface.MODULES_NEEDING_PEERS:
            module = find(pkg, path)
            targets = {name: exported(module, name) for name in map(str, module.exports)}
            for name, target in targets.items():
                if target.is_class:
                    settle_constructor(target)
                for member in (target, *public_members(target)):
                    prepare(member.final_target if member.is_alias else member)
                if module[name].is_module:
                    module.members[name] = griffe.Alias(name, target, parent=module)
            if module.docstring:  # the rest is a map for contributors
                module.docstring.value = module.docstring.value.partition("\n\n")[0]


def find(package: griffe.Module, path: str) -> Any:
    return reduce(lambda parent, name: parent[name], path.split(".")[1:], package)


def exported(module: griffe.Module, name: str) -> Any:
    """Where a function has the name of its module, griffe sees only the module."""
    member = module[name][name] if module[name].is_module else module[name]
    return member.final_target if member.is_alias else member


def public_members(target: griffe.Object) -> Iterator[Any]:
    if target.is_class:
        yield from (member for name, member in target.all_members.items() if surface.is_public(name))


def settle_constructor(cls: griffe.Class) -> None:
    """The page shows the arguments of `__init__`, which stubs call `__new__`, and only if users call the class."""
    if cls.name not in surface.CONSTRUCTED:
        cls.members.pop("__init__", None)
    elif "__new__" in cls.members:
        cls.set_member("__init__", griffe.Function("__init__", parameters=cls["__new__"].parameters))


def prepare(member: griffe.Object) -> None:
    if member.extra["layoutmath"].setdefault("is_prepared", False):
        return
    member.extra["layoutmath"]["is_prepared"] = True
    if member.docstring:
        text = member.docstring.value
    else:
        text = compiled_docstring(member) if member.filepath.suffix == ".pyi" else ""
    member.docstring = griffe.Docstring(markdown(text), parent=member) if text else None


def compiled_docstring(member: griffe.Object) -> str:
    module = importlib.import_module(member.module.path)
    path = member.path.removeprefix(f"{module.__name__}.")
    return surface.Name(module, path, reduce(inspect.getattr_static, path.split("."), module)).doc


def markdown(text: str) -> str:
    """A docstring with its examples fenced, and its paragraphs of `name: meaning` lines as lists."""
    paragraphs = [ARGUMENT.sub(r"- `\1`: ", part) if ARGUMENT.match(part) else part for part in text.split("\n\n")]
    return EXAMPLE.sub(r"```pycon\n\g<0>\n```", "\n\n".join(paragraphs))
