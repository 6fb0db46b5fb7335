"""What a checkpoint lacks that its configuration promises, and what the user's rules leave unused or get wrong."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod

from layoutmath.checkpoint.contents.metadata import Shape, Tensor
from layoutmath.checkpoint.parsing import listing
from layoutmath.checkpoint.sharding.base import Placements, Sharding
from layoutmath.checkpoint.sharding.language.patterns import Match
from layoutmath.checkpoint.sharding.rules import members
from layoutmath.checkpoint.sharding.rules.rule import DEFAULT, Rule
from layoutmath.checkpoint.sharding.rules.scales import block_of, cut_alike, is_quantised_part, scales_of
from layoutmath.checkpoint.sharding.rules.stages import Experts, Pipeline
from layoutmath.errors import LayoutError

_AS_A_MODULE = "in a file of version 2, give the weight's rule as a module with a shape, so that its scales follow it"


class Census:
    """What a checkpoint has tensors of: the user's rules, the experts of each layer, and members of modules."""

    def __init__(self, matched: Iterable[tuple[Rule, Match, Sequence[str]]]) -> None:
        self.entries: set[str | None] = set()
        self.members: set[str] = set()
        numbers: set[tuple[str, str]] = set()
        for rule, match, names in matched:
            self.entries.add(rule.entry)
            layer, expert = match.span("layer"), match.span("expert")
            numbers.update([(name[layer], name[expert]) for name in names])
            if rule.is_module:
                self.members.add(names[0][match.last_star])
        self.experts: defaultdict[int, set[int]] = defaultdict(set)  # by layer
        for layer_text, expert_text in numbers:
            if layer_text:
                self.experts[int(layer_text)].update([int(expert_text)] if expert_text else ())

    def gap(self, pipeline: Pipeline, experts: Experts) -> str | None:
        """Which layer or expert the configuration promises and the tensors lack. An adapter need not have all."""
        if not self.members.isdisjoint(members.ADAPTERS):
            return None
        if absent := [layer for layer in range(pipeline.layers) if layer not in self.experts]:
            return f"the model has {pipeline.layers} layers, but no tensor is of layer {listing(absent)}"
        count = len(experts.seats)
        for layer, own in sorted(self.experts.items()):
            if own and (absent := sorted({*range(count)} - own)):
                return f"the model has {count} experts, but layer {layer} lacks expert {listing(absent)}"
        return None

    def unused(self, rules: Sequence[Rule]) -> str | None:
        """Which of the user's own rules no tensor falls under."""
        unused: dict[str | None, str] = {}
        for rule in rules:
            if rule.entry not in self.entries and rule.entry not in (None, DEFAULT):
                unused.setdefault(rule.entry, rule.match.text)
        return f"no tensor falls under the rule for {listing(unused.values())}" if unused else None


def copied_parts(tensors: Mapping[str, Tensor], rule_of: Callable[[str], Rule | None]) -> str | None:
    """Which part of a quantised weight a `[default]` leaves whole, although the rule for that weight cuts it."""
    for name in filter(is_quantised_part, tensors):
        rule, owner, shape = rule_of(name), rule_of(name.rpartition(".")[0] + ".weight"), tensors[name].shape
        is_copied = rule is not None and rule.entry == DEFAULT and "dims" not in rule.table
        may_be_whole = prod(shape) == 1 or shape[1:] == (1,)  # a scale for the tensor, or for each of its outputs
        if is_copied and not may_be_whole and owner is not None and "dims" in owner.table:
            return f"{name!r} falls to {DEFAULT}, but its weight is cut; {_AS_A_MODULE}"
    return None


def torn_scales(sharding: Sharding, tensors: Mapping[str, Tensor], block: Shape | None) -> str | None:
    """Which quantised weight is not cut as its scales are."""
    checked: set[object] = set()
    for name, tensor in tensors.items():
        for scales in map(tensors.__getitem__, scales_of(name, tensors)):
            pair = tuple(sharding.place(one.name, len(one.shape))[1] for one in (tensor, scales))
            if (key := (tensor.shape, scales.shape, pair)) not in checked and _is_torn(*key, block):
                return f"{name!r} is not cut where the blocks of its scales, {scales.name!r}, end; {_AS_A_MODULE}"
            checked.add(key)
    return None


def _is_torn(shape: Shape, scales: Shape, pair: Sequence[Placements], stated: Shape | None) -> bool:
    if len(scales) != len(shape) or prod(scales) == 1:
        return False
    try:
        block = block_of(shape, scales, stated)
    except LayoutError:  # some other kind of scales, of which only the user knows
        return False
    return len(pair[0]) != len(pair[1]) or not all(cut_alike(shape, block, *both) for both in zip(*pair, strict=True))
