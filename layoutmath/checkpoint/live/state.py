"""A trainer's nested state as named leaves, and the way back.

A leaf is a tensor, a `PerRank`, or a plain value, which may itself be a dict or a list that holds no tensor.
"""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from layoutmath.checkpoint.contents import values
from layoutmath.checkpoint.contents.metadata import Checkpoint, Keys
from layoutmath.checkpoint.live import shards, stateful
from layoutmath.checkpoint.live.per_rank import PerRank
from layoutmath.checkpoint.parsing import as_name
from layoutmath.checkpoint.training import trees
from layoutmath.core.layout import Layout
from layoutmath.errors import LayoutError


class _Node(NamedTuple):
    structure: Any
    rebuild: Callable[[Mapping[str, Any]], Any]  # from the loaded leaves, by name


class State:
    """`tensors`, `values` and `per_rank` are the leaves of `root`, which errors call `argument`.

    To load into it, give the checkpoint as `stored`, and say which names are `wanted`. The others stay as they are.
    """

    def __init__(
        self, root: Any, argument: str, stored: Checkpoint | None = None, wanted: Callable[[str], bool] = lambda _: True
    ) -> None:
        self.argument, self._stored, self._wanted = argument, stored, wanted
        self.tensors: dict[str, Any] = {}
        self.values: dict[str, Any] = {}
        self.per_rank: dict[str, PerRank] = {}
        self.keys: dict[str, Keys] = {}
        self.owners: dict[str, int] = {}  # as `stateful.Opened` has them, by name
        self._filled: dict[int, Any] = {}  # the dicts and lists that were changed in place, by id
        self._parameter_names = cache(lambda: stateful.parameter_names(_objects_in(root)))
        if not (isinstance(root, Mapping) or stateful.is_stateful(root) or _is_pytree(root)):
            raise TypeError(f"{argument} must be a dict of arrays and values by name, not {type(root).__name__}")
        self.structure, self.rebuild = self._visit(root, ())

    def label(self, keys: Keys) -> str:
        return f"{self.argument}[{']['.join(map(repr, keys))}]" if keys else self.argument

    def label_of(self, name: str) -> str:
        return self.label(self.keys[name])

    def _visit(self, value: Any, keys: Keys) -> _Node:
        name = trees.name_of(keys)
        if len(keys) > trees.MAX_DEPTH:
            raise TypeError(f"{self.label(keys[:4])} is nested more than {trees.MAX_DEPTH} deep, or holds itself")
        if keys and not self._wanted(name):
            return _Node(trees.LEAF, lambda _: value)
        if shards.is_tensor(value):
            return self._leaf(self.tensors, name, value, keys, trees.LEAF)
        if isinstance(value, np.generic) and len(keys) == 1 and self._is_tensor_in_files(name):
            return self._leaf(self.tensors, name, np.array(value), keys, trees.SCALAR)
        if isinstance(value, PerRank):
            return self._leaf(self.per_rank, name, value, keys, trees.LEAF)
        if stateful.is_stateful(value):
            return self._stateful(value, keys)
        if keys and values.is_plain(value):
            return self._leaf(self.values, name, value, keys, trees.LEAF)
        return self._branch(value, keys)

    def _is_tensor_in_files(self, name: str) -> bool:
        """A NumPy scalar beside the weights is one of them, as MindSpore has its counters."""
        return self._stored is None or name in self._stored.tensors

    def _leaf(self, table: dict[str, Any], name: str, value: Any, keys: Keys, mark: int) -> _Node:
        if as_name(name) in self.keys:
            both = f"{self.label(self.keys[name])} and {self.label(keys)}"
            raise LayoutError(f"{both} would both be stored as {name!r}; rename one")
        table[name], self.keys[name] = value, keys
        return _Node(mark, (lambda loaded: loaded[name][()]) if mark == trees.SCALAR else lambda loaded: loaded[name])

    def _stateful(self, value: Any, keys: Keys) -> _Node:
        opened = stateful.open_stateful(value, keys, self._parameter_names, self._stored)
        self.owners |= {trees.name_of((*keys, key)): rank for key, rank in opened.owners.items()}
        inner = self._visit(opened.state, keys)

        def rebuild(loaded: Mapping[str, Any]) -> Any:
            opened.restore(inner.rebuild(loaded))
            return value

        return _Node(inner.structure, rebuild)

    def _branch(self, value: Any, keys: Keys) -> _Node:
        container, assemble = _open(value, self.label(keys), self._fill)
        if len(container) > values.MAX_ITEMS:
            raise TypeError(f"{self.label(keys)} has over {values.MAX_ITEMS:,} items; save it as an array")
        nodes = {key: self._visit(child, own) for key, own, child in trees.children_of(container, keys)}
        if odd := [key for key in nodes if type(key) is not str and not values.is_plain(key)]:
            raise TypeError(f"{self.label(keys)} has the key {odd[0]!r:.80}, but keys must be text or plain values")
        structure = trees.with_children(container, {key: node.structure for key, node in nodes.items()})
        return _Node(structure, lambda loaded: assemble({key: node.rebuild(loaded) for key, node in nodes.items()}))

    def replaced(self, name: str, stored: Any) -> Any:
        """The plain value `stored`, to take the place of that of this name. A dict or a list is changed in place."""
        own = self.values[name]
        value = _overlaid(own, stored, name, self._wanted)
        if isinstance(own, dict) and isinstance(value, dict):
            return self._fill(own, value)
        if isinstance(own, list) and isinstance(value, list):
            return self._fill(own, dict(enumerate(value)))
        return value

    def _fill(self, container: Any, children: dict[Any, Any]) -> Any:
        """One that stands in several places, as JAX's weights do for their average at first, can take only one set."""
        if id(container) in self._filled:
            if _has_children(container, children):
                return container
            container = copy.copy(container)
        self._filled[id(container)] = container
        if isinstance(container, list):
            container[:] = children.values()
            return container
        if list(container) != list(children):
            container.clear()
        return _set_items(container, children)


def _has_children(container: Any, children: dict[Any, Any]) -> bool:
    own = {key: child for key, _, child in trees.children_of(container, ())}
    pairs = [(own[key], child) for key, child in children.items() if key in own and own[key] is not child]
    if own.keys() != children.keys() or not values.is_plain(pairs):
        return False
    return all(values.same_value(*pair) for pair in pairs)


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _is_pytree(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return _is_named_tuple(value) or (jax is not None and not jax.tree_util.all_leaves([value]))


def _open(value: Any, label: str, fill: Callable[..., Any]) -> tuple[Any, Callable[[dict[Any, Any]], Any]]:
    """The children of `value` as a dict, a list or a tuple, and what makes it again from new ones, by their keys."""
    if isinstance(value, MutableMapping | list):
        return value, partial(fill, value)
    if _is_named_tuple(value):
        return value._asdict(), lambda children: type(value)(**children)
    if isinstance(value, tuple):
        return value, lambda children: tuple(children.values())
    if _is_pytree(value):
        pairs, definition = sys.modules["jax"].tree_util.tree_flatten_with_path(value, lambda node: node is not value)
        children = {_pytree_key(key): child for (key,), child in pairs}
        return children, lambda children: definition.unflatten(children.values())
    if isinstance(value, Mapping):
        return value, dict
    if isinstance(value, str | bytes | int | set | frozenset):
        raise TypeError(f"{label} is too large for a plain value, or holds objects; save it as an array")
    raise TypeError(
        f"{label} is a {type(value).__name__}, but must be an array, a plain value, a dict or list of those, or an"
        " object with state_dict and load_state_dict; nothing is pickled"
    )


def _pytree_key(entry: Any) -> Any:
    return next((getattr(entry, field) for field in ("key", "name", "idx") if hasattr(entry, field)), str(entry))


def _set_items(container: Any, children: dict[Any, Any]) -> Any:
    for key, child in children.items():
        container[key] = child
    return container


def _objects_in(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    yield keys, value
    for _, own, child in trees.children_of(value, keys) if len(keys) < 4 else ():
        yield from _objects_in(child, own)


def _overlaid(own: Any, stored: Any, name: str, wanted: Callable[[str], bool]) -> Any:
    """What is not `wanted` of `own` stays. It also tells the types of keys that a format has turned into text."""
    if not wanted(name):
        return own
    if isinstance(own, list | tuple) and isinstance(stored, list | tuple) and len(own) == len(stored):
        items = [_overlaid(own[at], stored[at], f"{name}.{at}", wanted) for at in range(len(own))]
        return type(own)(*items) if _is_named_tuple(own) else type(stored)(items)
    if not (isinstance(own, dict) and isinstance(stored, dict)):
        return stored
    own_keys = {str(key): key for key in own if key not in stored}
    result = copy.copy(own if type(stored) is dict else stored)
    result.clear()
    for key, value in stored.items():
        key = own_keys.get(key, key)
        if key in own or wanted(f"{name}.{key}"):
            result[key] = _overlaid(own.get(key), value, f"{name}.{key}", wanted)
    return _set_items(result, {key: value for key, value in own.items() if not wanted(f"{name}.{key}")})


def layout_table(spec: Any) -> dict[str, Layout | None] | None:
    """Layouts by name, from a dict of them that may be nested as the state is. None for a strategy or for rules."""
    if not isinstance(spec, Mapping):
        return None
    nodes = [(keys, node) for keys, node in trees.walk(spec) if not isinstance(node, Mapping | list | tuple)]
    if not all(node is None or isinstance(node, Layout) for _, node in nodes) or (spec and not nodes):
        return None
    return {trees.name_of(keys): node for keys, node in nodes}
