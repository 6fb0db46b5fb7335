"""An argument is a tree: lists, tuples and dicts, nested at will, with arrays and plain values as its leaves.

The *structure* of a leaf is None. That of a container is `(kind, keys, children)`: its type, its length or its sorted
keys, and the structures of its entries, or None in their place if all are leaves.
"""

cimport numpy as cnp

from collections.abc import Mapping

from layoutmath.errors import LayoutError

cnp.import_array()

cdef enum:
    MAX_DEPTH = 64


cpdef tuple flatten(object x, str name):
    """The structure of `x`, and its leaves in order."""
    cdef list leaves = []
    return gather_leaves(x, leaves, name, MAX_DEPTH), leaves


cdef object gather_leaves(object x, list leaves, str name, int depth):
    cdef list children = None
    cdef Py_ssize_t index = 0
    if cnp.PyArray_CheckExact(x) or x is None:
        leaves.append(x)
        return None
    if isinstance(x, (list, tuple)):
        kind, keys, entries = list if isinstance(x, list) else tuple, len(x), x
    elif isinstance(x, Mapping):
        if not all([isinstance(key, str) for key in x]) and not all([type(key) is int for key in x]):
            raise TypeError(f"the keys of {name} must be all strings or all integers, not {list(x)!r:.200}")
        kind, keys = dict, tuple(sorted(x))
        entries = [x[key] for key in keys]
    else:
        leaves.append(x)
        return None
    if not depth:
        raise LayoutError(f"{name} contains itself, or is nested more than {MAX_DEPTH} deep")
    for entry in entries:
        child = gather_leaves(entry, leaves, name, depth - 1)
        if child is not None:
            children = children or [None] * len(entries)
            children[index] = child
        index += 1
    return kind, keys, None if children is None else tuple(children)


cpdef object unflatten(object structure, list leaves):
    """The inverse of `flatten`."""
    return leaves[0] if structure is None else build(structure, iter(leaves))


cdef object build(object structure, object leaves):
    if structure is None:
        return next(leaves)
    kind, keys, _ = structure
    entries = [build(child, leaves) for child in children_of(structure)]
    return dict(zip(keys, entries)) if kind is dict else kind(entries)


cpdef list match(object structure, object out, str name):
    """The leaves of `out`, which must have this structure, though a list may stand for a tuple."""
    given, leaves = flatten(out, name)
    if given != structure and describe(given) != describe(structure):
        raise LayoutError(f"{name} is {describe(given):.200}, but must be {describe(structure):.200}")
    for index, leaf in enumerate(leaves):
        if leaf is None:
            raise TypeError(f"{names(structure, name)[index]} must be an array, not None")
    return leaves


cpdef str describe(object structure):
    """A structure in words. Lists and tuples read the same, so that ranks may mix them."""
    if structure is None:
        return "one array"
    kind, keys, children = structure
    text = f"a dict with the keys {keys_of(structure)}" if kind is dict else f"a list of length {keys}"
    if children is None:
        return text
    nested = [f"{key!r} is {describe(child)}" for key, child in zip(keys_of(structure), children) if child is not None]
    return f"{text} (in which {' and '.join(nested)})"


cpdef list names(object structure, str name):
    """What errors call each leaf of the argument `name`."""
    if structure is None:
        return [name]
    entries = zip(keys_of(structure), children_of(structure))
    return [leaf for key, child in entries for leaf in names(child, f"{name}[{key!r}]")]


def to_json(structure):
    if structure is None:
        return None
    kind, keys, children = structure
    return [kind.__name__, keys, None if children is None else list(map(to_json, children))]


def from_json(value):
    if value is None:
        return None
    name, keys, children = value
    kind = {"list": list, "tuple": tuple, "dict": dict}[name]
    return kind, tuple(keys) if kind is dict else keys, None if children is None else tuple(map(from_json, children))


cdef list keys_of(tuple structure):
    kind, keys, _ = structure
    return [key if type(key) is int else str(key) for key in keys] if kind is dict else list(range(keys))


cdef tuple children_of(tuple structure):
    kind, keys, children = structure
    return children or (None,) * (len(keys) if kind is dict else keys)
