"""Which ranks hold the same data, and which of them saves it, in the order in which MindSpore lists them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any

from layoutmath.core.checks import as_int, as_ints
from layoutmath.core.tensor_maps import tensor_strategy
from layoutmath.errors import LayoutError
from layoutmath.interop.mindspore.intake import read_item, read_stages
from layoutmath.models import strategy_items
from layoutmath.models.replicas import copy_groups
from layoutmath.models.strategy_items import Ints, Item
from layoutmath.models.tables import naming


def parameter_redundancy(
    layouts: Mapping[str, Any], *, stage: int | None = None, opt_group_size: int | None = None
) -> dict[str, tuple[Ints, ...]]:
    """For each name, in sorted order, the groups of ranks of a pipeline stage that hold the same data.

    layouts: strategy items or layout tuples, by name, as `to_layout` takes them.
    stage: the pipeline stage. By default, each of the stages that an item lists; else stage 0.
    opt_group_size: as for `to_layout`.

    >>> from layoutmath.interop.mindspore import parameter_redundancy
    >>> parameter_redundancy({"w": [[4, 2], [0], [], 0, 2, 2]})
    {'w': ((0, 4), (2, 6), (1, 5), (3, 7))}
    """
    if not isinstance(layouts, Mapping):
        raise TypeError(f"layouts must be a dict of layouts by name, not {type(layouts).__name__} {layouts!r:.80}")
    groups = {}
    for name in sorted(layouts):
        with naming(name):
            item, stages = read_item(layouts[name], opt_group_size), read_stages(layouts[name], stage)
            groups[name] = tuple(group for each in stages for group in _groups(item, each))
    return groups


@lru_cache(maxsize=256)
def _groups(item: Item, stage: int) -> tuple[Ints, ...]:
    ranks = prod(item.dev_matrix)
    layout = strategy_items.to_layout(item._replace(param_split_shape=(), field=0), first_rank=stage * ranks)
    # Any shape that fits will do: a row for every rank leaves room for the optimizer's cut.
    shape = [ranks if dim == 0 else ways for dim, ways in enumerate(tensor_strategy(item.dev_matrix, item.tensor_map))]
    entries = [entry if isinstance(entry, tuple) else (entry,) for entry in item.tensor_map]
    mapped = [f"axis{axis}" for axis in sorted(sum(entries, ())) if axis != -1]
    groups = copy_groups(shape, layout)
    return tuple(sorted(groups, key=lambda group: [layout.mesh.coordinates(group[0])[axis] for axis in mapped]))


def remove_redundancy(groups: Mapping[str, Sequence[Sequence[int]]], *, keep: int = 1) -> dict[int, set[str]]:
    """The names that each rank saves, so that `keep` members of every group do. Members take the names round-robin.

    Ranks that save nothing are absent.

    >>> from layoutmath.interop.mindspore import remove_redundancy
    >>> remove_redundancy({"a": [(0, 1)], "b": [(0, 1)]})
    {0: {'a'}, 1: {'b'}}
    """
    if not isinstance(groups, Mapping):
        raise TypeError(
            f"groups must be a dict from parameter_redundancy(), not {type(groups).__name__} {groups!r:.80}"
        )
    keep = as_int(keep, "keep", 1)
    assigned: Counter[Ints] = Counter()
    saves: dict[int, set[str]] = {}
    for name, listed in groups.items():
        members = [as_ints(group, f"a group of {name!r}") for group in listed]
        if not members or not all(members):
            raise LayoutError(
                f"groups[{name!r}] is {listed!r:.80}, so no rank would save it; list the ranks that hold it"
            )
        for group in members:
            for index in range(assigned[group], assigned[group] + min(keep, len(group))):
                saves.setdefault(group[index % len(group)], set()).add(name)
            assigned[group] += 1
    return saves
