"""Which ranks hold the same shard, and which one of them is read."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from layoutmath.checkpoint.stored import Shape
from layoutmath.core.layout import Layout
from layoutmath.models.keepers import copy_groups

Group = tuple[int, ...]


class Groups(dict[int, Group]):
    """For each rank, the ranks whose shard is the same as its own. A group is worked out when first asked for."""

    def __init__(self, shape: Shape, layout: Layout) -> None:
        self.layout, self.shape = layout, shape

    def __missing__(self, rank: int) -> Group:
        group = self.layout.copies(self.shape, rank)
        self.update(dict.fromkeys(group, group))
        return group


groups = lru_cache(maxsize=256)(Groups)
every_group = lru_cache(maxsize=256)(copy_groups)


def fewest(choices: Iterable[Group]) -> set[int]:
    """Few ranks, among which each choice has one: the fewest, when any two choices are nested or disjoint."""
    distinct = sorted(set(choices), key=lambda choice: (len(choice), choice))
    uses = Counter(rank for choice in distinct for rank in choice)
    chosen: set[int] = set()
    for choice in distinct:
        if chosen.isdisjoint(choice):
            chosen.add(max(choice, key=uses.__getitem__))
    return chosen
