"""What the balancer knows of a model."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field

from layoutmath.errors import LayoutError
from layoutmath.pipeline.costs import read_cost

MAX_OPTIONS = 16


@dataclass(frozen=True)
class Layer:
    """One layer's costs for one micro-batch. The words mean what they do in `simulate`.

    >>> from layoutmath import pipeline
    >>> layer = pipeline.Layer(forward=3, activation=800, parameters=400, recompute={"full": (3, 50)})
    >>> layer.backward, layer.weight
    (6.0, 3.0)
    """

    _: KW_ONLY
    forward: float
    """The time of the forward."""
    backward: float | None = None
    """The time of the backward; by default twice `forward`."""
    weight: float | None = None
    """The time within `backward` for the weights' gradient; by default half."""
    activation: float = 0.0
    """The memory that a forward keeps for its backward."""
    parameters: float = 0.0
    """The memory that is always held."""
    recompute: Mapping[str, tuple[float, float]] = field(default_factory=dict, hash=False)
    """The ways to keep less, by name: the time that each adds to the backward, and the activation that it keeps."""

    def __post_init__(self) -> None:
        costs = {name: read_cost(getattr(self, name), name) for name in ("forward", "activation", "parameters")}
        backward = 2 * costs["forward"] if self.backward is None else read_cost(self.backward, "backward")
        weight = backward / 2 if self.weight is None else read_cost(self.weight, "weight")
        if weight > backward:
            raise LayoutError(f"weight is {weight:g}, but it is a part of backward, which is {backward:g}")
        checked = {**costs, "backward": backward, "weight": weight, "recompute": read_options(self.recompute)}
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def read_options(options: Mapping[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise TypeError(f"recompute must map names to (time, activation) pairs, not be {options!r:.80}")
    if len(options) > MAX_OPTIONS:
        raise LayoutError(f"recompute has {len(options)} options, but the limit is {MAX_OPTIONS}")
    checked = {}
    for name, pair in options.items():
        where = f"recompute[{name!r:.40}]"
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{where} must be a pair (time, activation), not {pair!r:.80}")
        checked[name] = read_cost(pair[0], f"the time of {where}"), read_cost(pair[1], f"the activation of {where}")
    return checked


def useful_options(layer: Layer) -> list[tuple[str | None, float, float]]:
    """(name, time, activation) from the quickest to the leanest, without those that another beats on both counts."""
    options: list[tuple[str | None, float, float]] = [(None, 0.0, layer.activation)]
    options += [(name, time, kept) for name, (time, kept) in layer.recompute.items()]
    useful: list[tuple[str | None, float, float]] = []
    for option in sorted(options, key=lambda option: option[1:]):
        if not useful or option[2] < useful[-1][2]:
            useful.append(option)
    return useful
