"""What must hold for a public module. The default suite and the peers' each run it on their own modules."""

import doctest
import sys

from tools import surface


def check_pinned(module):
    others = tuple(f"{m}." for m in surface.MODULES + surface.MODULES_NEEDING_PEERS if m.startswith(f"{module}."))
    lines = surface.PINNED.read_text().splitlines()
    pinned = [line for line in lines if line.startswith(f"{module}.") and not line.startswith(others)]
    assert [name.line for name in surface.names(module)] == pinned, (
        "a released name or argument must keep working; after adding one, run tools/surface.py --pin"
    )


def check_examples(module):
    """Every function, class and method has an example, and they all give what they show."""
    runner, failures = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE), []
    names = list(surface.names(module))
    for name in names:
        owner = getattr(name.module, name.path.partition(".")[0])
        scope = vars(name.module) | vars(sys.modules[owner.__module__])
        runner.run(doctest.DocTestParser().get_doctest(name.doc, scope, name.line, None, 0), out=failures.append)
    assert not failures, "".join(failures)
    docs = {name.path: name.doc for name in names}
    assert [name.line for name in names if callable(name.value) and not has_example(name.path, docs)] == []


def has_example(path, docs):
    """Its own or, for a method, a call in its class's."""
    owner, _, member = path.partition(".")
    shown = docs[owner].partition(">>>")[2]
    return ">>>" in docs[path] or (bool(member and shown) and (member == "__call__" or f".{member}(" in shown))
