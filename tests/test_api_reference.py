"""The API reference, as mkdocstrings reads it. That needs no framework, so all public modules are held to it here."""

import re

import griffe
import pytest

from tools import docstrings, surface

PINNED = [line.partition("(")[0] for line in surface.PINNED.read_text().splitlines() if not line.startswith("$")]


@pytest.fixture(scope="module")
def package():
    extensions = griffe.load_extensions(docstrings.Docstrings)
    return griffe.load("layoutmath", search_paths=[surface.ROOT], extensions=extensions, allow_inspection=False)


def is_described(package, path):
    """By a docstring or, for an attribute or the call of an instance, by name in that of its class."""
    owner, _, name = path.rpartition(".")
    parent = docstrings.find(package, owner)
    member = parent.all_members.get(name)
    if member is not None and member.docstring:
        return not member.is_module
    if not parent.is_class or not parent.docstring:
        return False
    prose = parent.docstring.value.partition("```")[0]
    if name == "__call__":
        return re.search(r"`\w+\(.*?\)`", prose) is not None
    return (member is None or member.is_attribute) and re.search(rf"`\.?{name}\b", prose) is not None


def test_every_public_member_is_described(package):
    assert [path for path in PINNED if not is_described(package, path)] == []


def test_a_member_without_a_description_is_seen(package, monkeypatch):
    for path in ("layoutmath.Mesh.along", "layoutmath.pipeline.Block.phase"):
        monkeypatch.setattr(docstrings.find(package, path).final_target, "docstring", None)
        assert not is_described(package, path)


def test_compiled_classes_have_their_stubs_arguments_and_their_binaries_text(package):
    mesh = package["Mesh"]
    assert [parameter.name for parameter in mesh.parameters][1:] == ["axes", "ranks"]
    assert mesh.docstring.value.startswith("Ranks arranged on named axes")
    assert "```pycon\n>>> import layoutmath as lm\n" in mesh.docstring.value


def test_the_page_lists_every_public_module():
    listed = re.findall(r"^::: (\S+)$", (surface.ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(surface.MODULES + surface.MODULES_NEEDING_PEERS)
