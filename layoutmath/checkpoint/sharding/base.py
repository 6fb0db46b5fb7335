"""What every sharding answers, and the two simplest."""

from collections.abc import Callable, Collection, Container, Mapping, Sequence

from layoutmath.checkpoint.parsing import MAX_RANKS, blame, integer
from layoutmath.checkpoint.stored import WHOLE, Placement, Shape
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError


class Sharding:
    """How ranks keep a model's tensors. This base class keeps them whole, in one place."""

    label = "whole tensors"
    ranks: int | None = None  # `None` for a plain folder, without one for each rank
    names: Collection[str] = ()  # those that it lists one by one
    for_mindspore = False
    advice = ""  # why a shape cannot be cut, in the model's own terms

    def place(self, name: str, ndim: int) -> list[Placement]:
        """Where the tensor `name` is kept; nowhere, if it is to be left out."""
        return [Placement(name, WHOLE)]

    def identify(self, stored_name: str, ndim: int, rank: int) -> str:
        """The tensor that `rank` keeps under `stored_name`."""
        return stored_name

    def may_give(self, name: str, rank: int) -> bool:
        """Whether `rank` could be meant to hold a tensor of which only the name is known."""
        return any(rank in placement.layout.mesh for placement in self.place(name, 0))

    def meet(self, names: Collection[str]) -> None:
        """Learn which names the other side has, before any is placed."""

    def check_complete(self, names: Collection[str]) -> None:
        """Refuse a checkpoint in this sharding whose tensors are known not to be all."""

    def check_partial(self, ranks: Collection[int]) -> None:
        """Refuse to go on with only these ranks, if they cannot show which tensors there are."""

    def absent(self, names: Container[str], wanted: Callable[[str], bool]) -> list[str]:
        """What it lists and `names` lacks, but for MindSpore's gradient accumulators, which are seldom saved."""
        return [name for name in self.names if name not in names and wanted(name) and not name.startswith("accu_grads")]

    def assume_whole(self, name: str) -> list[Placement]:
        return [Placement(name, Layout(Mesh({"rank": self.ranks or 1})), assumed=True)]

    def fit(self, name: str, shape: Shape) -> list[Placement]:
        """As `place`, and the shape is one that the layouts can cut."""
        with blame(f"{self.label}: tensor {name!r} of shape {shape}"):
            placements = self.place(name, len(shape))
            for placement in placements:
                check_shape(placement, placement.transposed(shape), self.advice)
        return placements


def check_shape(placement: Placement, shape: Shape, advice: str = "") -> None:
    declared = placement.declared or shape
    if len(declared) != len(shape) or any(want not in (-1, have) for want, have in zip(declared, shape, strict=True)):
        raise LayoutError(f"its shape should be {declared}, not {shape}")
    try:
        placement.layout.local_shape(shape, placement.layout.mesh.ranks[0])
    except LayoutError as error:
        raise LayoutError(advice or str(error)) from None


class Table(Sharding):
    """The layouts of each name, one for each stage that has it. A name with none is whole on every rank."""

    label = "the layouts"

    def __init__(self, layouts: Mapping[str, Sequence[Layout]], ranks: int = 1) -> None:
        self.names = self.layouts = layouts
        for mesh in {layout.mesh for stages in layouts.values() for layout in stages}:
            integer(mesh.size, "the ranks of a checkpoint", 1, MAX_RANKS)
            ranks = max(ranks, max(mesh.ranks) + 1)
        self.ranks = integer(ranks, "the ranks of a checkpoint", 1, MAX_RANKS)

    def place(self, name: str, ndim: int) -> list[Placement]:
        if not self.layouts.get(name):
            return [placement._replace(assumed=name not in self.layouts) for placement in self.assume_whole(name)]
        return [Placement(name, layout) for layout in self.layouts[name]]
