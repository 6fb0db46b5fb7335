"""Recognise optimizer state by its name, and tell which parameter it follows."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

from layoutmath.checkpoint.sharding.language.patterns import Pattern, PatternList
from layoutmath.checkpoint.sharding.wrappers import unwrapped

_MINDSPORE_STATE = ("adam_m", "adam_v", "moment1", "moment2", "moments", "accu_grads", "exp_avg", "exp_avg_sq")
_TORCH_STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "exp_inf", "sum", "step")

# The last star of each is the parameter's name.
MOMENTS = (
    *(f"{kind}.*" for kind in _MINDSPORE_STATE),
    *(f"*state.*.{kind}" for kind in (*_TORCH_STATE, "master")),
    *(f"*.{kind}" for kind in _TORCH_STATE),
)
# torch keeps the parameter `w` as `model.w`, and its moment as `optim.state.w.exp_avg`.
_MODEL = "model."


class State(NamedTuple):
    """The name `before + core + after`, read as that of some state of the parameter that the rules know as `owner`."""

    before: str
    core: str
    after: str
    owner: str

    def is_counter(self, ndim: int) -> bool:
        """Whether it is one number for the whole parameter, such as Adam's step."""
        return ndim == 0 or self.after == ".step"

    def renamed(self, owner: str) -> str:
        """Its name once the parameter's is `owner`."""
        if owner == self.owner:
            core = self.core
        elif self.owner.endswith(self.core):
            core = owner.removeprefix(self.owner.removesuffix(self.core))
        else:
            core = unwrapped(owner)
        return self.before + core + self.after


class Moments:
    """Reads names as state, in a checkpoint that has these `names`."""

    def __init__(self, patterns: Sequence[Pattern], names: Collection[str] = ()) -> None:
        self._patterns, self._names = PatternList(patterns), names

    @cached_property
    def _parameters(self) -> dict[str, str]:
        """By what is left of their names without wrappers."""
        names = sorted(name for name in self._names if not self._patterns.matches(name))
        return {unwrapped(name): name for name in reversed(names)}

    def ignores_numbers(self, name: str) -> bool:
        """Whether no name that differs from this one only in its numbers is state, and nor is this."""
        return not self._patterns.matches(name) and not self._patterns.tells_apart(name)

    def add_parameter(self, name: str) -> None:
        self._parameters.setdefault(unwrapped(name), name)

    def readings(self, name: str) -> Sequence[State]:
        """The ways to read `name` as state; none for a parameter."""
        matches = self._patterns.matches(name)
        if not matches:
            return ()
        span = matches[0].last_star
        core = name[span]
        owners = (core, _MODEL + core, self._parameters.get(unwrapped(core), core))
        return [State(name[: span.start], core, name[span.stop :], owner) for owner in dict.fromkeys(owners)]
