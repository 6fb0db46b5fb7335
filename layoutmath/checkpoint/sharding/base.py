"""What every sharding answers, and the two simplest."""

from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from functools import lru_cache

from layoutmath.checkpoint.contents.metadata import WHOLE, Checkpoint, Placement, Shape, Tensor
from layoutmath.checkpoint.parsing import MAX_RANKS, integer
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError

Placements = tuple[Placement, ...]  # one for each pipeline stage that has the tensor


class Sharding:
    """How ranks keep a model's tensors. This base class keeps them whole, in one place."""

    label = "whole tensors"
    ranks: int | None = None  # `None` for a plain folder, without one for each rank
    names: Collection[str] = ()  # those that it lists one by one
    advice = ""  # why a shape cannot be cut, in the model's own terms
    has_transforms = False
    identifies = False  # whether `identify` has anything to tell
    framework: str | None = None  # whose it is, as the header of a weight file notes it
    # Whether each stage's files are loaded on their own. Each stage then has all its tensors, and perhaps others',
    # and each rank has what the sharding does not list.
    stages_stand_alone = False

    def transformed(self, checkpoint: Checkpoint) -> Checkpoint:
        """The model with the tensors that this sharding places, which may be fused or stacked from its own."""
        return checkpoint

    def restored(self, checkpoint: Checkpoint) -> Checkpoint:
        """The inverse of `transformed`."""
        return checkpoint

    def is_transformed(self, name: str) -> bool:
        """Whether `restored` may make other tensors of this one."""
        return False

    def meet(self, names: Collection[str]) -> None:
        """Learn which names the other side has, before any is placed."""

    def place(self, name: str, ndim: int) -> tuple[str, Placements]:
        """The name under which the tensor `name` is kept, and where; nowhere, if it is to be left out."""
        return name, (WHOLE,)

    def place_all(self, names: Sequence[str], ndims: Sequence[int]) -> Iterator[tuple[str, Placements]]:
        """`place` for each."""
        return map(self.place, names, ndims)

    def reason(self, name: str) -> str:
        """What decides where this tensor goes, for its user to read."""
        return self.label

    def identify(self, stored_name: str, ndim: int, rank: int) -> str:
        """The tensor that `rank` keeps under `stored_name`."""
        return stored_name

    def may_give(self, name: str, rank: int) -> bool:
        """Whether `rank` could be meant to hold a tensor of which only the name is known."""
        return any(rank in placement.layout.mesh for placement in self.place(name, 0)[1])

    def check_complete(self, names: Collection[str]) -> None:
        """Refuse a checkpoint in this sharding whose tensors are known not to be all."""

    def review(self, tensors: Mapping[str, Tensor], skipped: Collection[str]) -> None:
        """Before these tensors are written in this sharding, refuse or name what does not add up."""

    def check_partial(self, ranks: Collection[int]) -> None:
        """Refuse to go on with only these ranks, if they cannot show which tensors there are."""

    def check_shards(self, checkpoint: Checkpoint) -> None:
        """Refuse files that are known not to be in this sharding, although their shapes allow it."""

    def absent(self, names: Container[str], wanted: Callable[[str], bool]) -> list[str]:
        """What it lists and `names` lacks."""
        return [name for name in self.names if name not in names and wanted(name)]


@lru_cache(maxsize=16)
def on_every_rank(ranks: int, *, assumed: bool) -> Placements:
    return (Placement(Layout(Mesh({"rank": ranks})), assumed=assumed),)


def check_shape(placement: Placement, shape: Shape, advice: str = "") -> None:
    """`shape` has the dims in the placement's order."""
    declared = placement.declared or shape
    if len(declared) != len(shape) or any(want not in (-1, have) for want, have in zip(declared, shape, strict=True)):
        raise LayoutError(f"its shape should be {declared}, not {shape}")
    try:
        placement.layout.local_shape(shape, placement.layout.mesh.ranks[0])
    except LayoutError as error:
        raise LayoutError(advice or str(error)) from None


class LayoutTable(Sharding):
    """The layouts of each name, one for each stage that has it. A name with none is whole on every rank."""

    label = "the layouts"

    def __init__(self, layouts: Mapping[str, Sequence[Layout]], ranks: int = 1) -> None:
        self.names = self.layouts = layouts
        for mesh in {layout.mesh for stages in layouts.values() for layout in stages}:
            integer(mesh.size, "the ranks of a checkpoint", 1, MAX_RANKS)
            ranks = max(ranks, max(mesh.ranks) + 1)
        self.ranks = integer(ranks, "the ranks of a checkpoint", 1, MAX_RANKS)

    def place(self, name: str, ndim: int) -> tuple[str, Placements]:
        if not self.layouts.get(name):
            return name, on_every_rank(self.ranks or 1, assumed=name not in self.layouts)
        return name, tuple(map(Placement, self.layouts[name]))
