"""Which ranks hold the same shard."""

from functools import lru_cache

from layoutmath.checkpoint.stored import Shape
from layoutmath.core.layout import Layout
from layoutmath.models.replicas import copy_groups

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
