"""A trainer's nested state is stored flat, each leaf under its keys joined by dots. Its structure nests it again.

A structure is the state's dicts, lists and tuples, with a mark in place of each tensor and each plain value.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from layoutmath.checkpoint.contents import values
from layoutmath.checkpoint.contents.metadata import Checkpoint, Keys
from layoutmath.errors import LayoutError

LEAF, SCALAR = 0, 1  # a NumPy scalar that is stored as a tensor has a mark of its own
ABSENT = object()
MAX_DEPTH = 64


def name_of(keys: Keys) -> str:
    return ".".join(map(str, keys))


def children_of(tree: Any, keys: Keys) -> list[tuple[Any, Keys, Any]]:
    """Each child's own key, its keys from the root, and the child. As in torch, only a list's keys stay numbers."""
    if isinstance(tree, Mapping):
        return [(key, (*keys, str(key)), child) for key, child in tree.items()]
    if isinstance(tree, list | tuple):
        return [(index, (*keys, index), child) for index, child in enumerate(tree)]
    return []


def walk(tree: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Every node, before its children."""
    yield keys, tree
    for _, own, child in children_of(tree, keys):
        yield from walk(child, own)


def decode(data: Any) -> Any:
    """A structure from the JSON of `values.encode`; or None, of a state that was flat."""
    structure = values.decode(data)
    if structure is None:
        return None
    for keys, node in walk(structure):
        if len(keys) > MAX_DEPTH or not isinstance(node, (dict, list, tuple, int) if keys else (dict, list, tuple)):
            raise LayoutError(f"the structure of the saved state is damaged at {name_of(keys)!r:.80}")
    return structure


def keys_by_name(structure: Any) -> dict[str, Keys]:
    return {name_of(keys): keys for keys, node in walk(structure) if isinstance(node, int)}


def structure_from(paths: Iterable[Keys]) -> Any:
    """For formats that keep only the keys of each leaf."""
    root: dict[str | int, Any] = {}
    for keys in paths:
        node = root
        for key in keys[:-1]:
            if not isinstance(node.get(key), dict):
                node[key] = {}
            node = node[key]
        node.setdefault(keys[-1], LEAF)
    return _with_lists(root)


def nested(leaves: Mapping[Keys, Any]) -> Any:
    """The tree with these leaves. Integer keys are places in a list."""
    tree = unflatten(structure_from(leaves), {name_of(keys): leaf for keys, leaf in leaves.items()})
    return {} if tree is ABSENT else tree


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    children = {key: _with_lists(child) for key, child in node.items()}
    is_list = children and children.keys() == set(range(len(children)))
    return [children[index] for index in range(len(children))] if is_list else children


def merged(first: Any, second: Any, keys: Keys = ()) -> Any:
    """One structure from those of two ranks, such as the stages of a pipeline."""
    if first == second:
        return first
    if isinstance(first, dict) and isinstance(second, dict):
        shared = {key: merged(first[key], second[key], (*keys, key)) for key in first if key in second}
        return first | second | shared
    if isinstance(first, list | tuple) and type(first) is type(second) and len(first) == len(second):
        return type(first)(merged(one, second[index], own) for index, own, one in children_of(first, keys))
    raise LayoutError(f"the ranks nest {name_of(keys)!r} differently; give each form a key of its own")


def unflatten(structure: Any, leaves: Mapping[str, Any], keys: Keys = ()) -> Any:
    """The tree with these leaves, or `ABSENT` if it has none. A dict drops an absent one; a list has None for it."""
    if isinstance(structure, int):
        leaf = leaves.get(name_of(keys), ABSENT)
        return leaf[()] if structure == SCALAR and getattr(leaf, "shape", None) == () else leaf
    children = {key: unflatten(child, leaves, own) for key, own, child in children_of(structure, keys)}
    present = {key: child for key, child in children.items() if child is not ABSENT}
    if not present:
        return ABSENT
    return type(structure)(present if isinstance(structure, dict) else map(present.get, children))


def with_values_split(checkpoint: Checkpoint) -> Checkpoint:
    """Each dict among the values as its entries, since torch asks a Distributed Checkpoint for them one by one."""
    origin, entries, parts = checkpoint._origin, {}, {}
    keys = dict(origin.keys)
    for name, value in checkpoint.values.items():
        leaves: dict[Keys, Any] = {}
        parts[name] = _split(value, keys.pop(name, (name,)), leaves)
        for own, leaf in leaves.items():
            if name_of(own) in entries or name_of(own) in checkpoint.tensors:
                raise LayoutError(f"{checkpoint.path}: two things would get the name {name_of(own)!r}; rename one")
            entries[name_of(own)], keys[name_of(own)] = leaf, own
    structure = None if origin.structure is None else _grafted(origin.structure, parts, ())
    return replace(checkpoint, values=entries, _origin=replace(origin, keys=keys, structure=structure))


def _split(value: Any, keys: Keys, leaves: dict[Keys, Any]) -> Any:
    """The structure of `value`, whose leaves are added to `leaves`."""
    if not _holds_a_dict(value):
        leaves[keys] = value
        return LEAF
    return with_children(value, {key: _split(child, own, leaves) for key, own, child in children_of(value, keys)})


def _holds_a_dict(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value) and len(set(map(str, value))) == len(value)
    return isinstance(value, list) and any(map(_holds_a_dict, value))


def _grafted(structure: Any, parts: Mapping[str, Any], keys: Keys) -> Any:
    if isinstance(structure, int):
        return parts.get(name_of(keys), structure)
    return with_children(
        structure, {key: _grafted(child, parts, own) for key, own, child in children_of(structure, keys)}
    )


def with_children(container: Any, children: dict[Any, Any]) -> Any:
    """A structure's node for this container. Of the kinds of dict, only Python's own are kept."""
    if isinstance(container, list | tuple):
        return list(children.values()) if isinstance(container, list) else tuple(children.values())
    return type(container)(children) if type(container) in (Counter, OrderedDict) else children
