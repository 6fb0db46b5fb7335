"""Which ranks hold the same shard, and which one of them is read or written."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

from layoutmath.checkpoint.stored import Shape
from layoutmath.core.layout import Layout
from layoutmath.models.keepers import copy_groups

Group = tuple[int, ...]


class Groups(dict[int, Group]):
    """For each rank, the ranks whose shard is the same as its own. A group is worked out when first asked for."""

    def __init__(self, layout: Layout, shape: Shape) -> None:
        self.layout, self.shape = layout, shape

    def __missing__(self, rank: int) -> Group:
        group = self.layout.copies(self.shape, rank)
        self.update(dict.fromkeys(group, group))
        return group


groups = lru_cache(maxsize=256)(Groups)


@lru_cache(maxsize=256)
def every_group(layout: Layout, shape: Shape) -> list[Group]:
    return copy_groups(shape, layout)


def fewest(choices: Iterable[Group]) -> set[int]:
    """Few ranks, among which each choice has one: the fewest, when any two choices are nested or disjoint."""
    distinct = sorted(set(choices), key=lambda choice: (len(choice), choice))
    uses = Counter(rank for choice in distinct for rank in choice)
    chosen: set[int] = set()
    for choice in distinct:
        if chosen.isdisjoint(choice):
            chosen.add(max(choice, key=uses.__getitem__))
    return chosen


def keepers(items: Sequence[tuple[int, Collection[int]]]) -> list[int]:
    """For each size and the ranks that could take it, the one that does, so that the ranks' totals are close."""
    load: Counter[int] = Counter()
    chosen = [0] * len(items)
    for index in sorted(range(len(items)), key=lambda index: (len(items[index][1]) > 1, -items[index][0])):
        size, ranks = items[index]
        chosen[index] = min(ranks, key=load.__getitem__)
        load[chosen[index]] += size
    return chosen
