"""What a checkpoint lacks that its configuration promises, and what the user's rules leave unused or get wrong."""

from collections.abc import Callable, Collection, Iterable, Sequence

from layoutmath.checkpoint.parsing import listing
from layoutmath.checkpoint.sharding.language.patterns import Match
from layoutmath.checkpoint.sharding.rules import members
from layoutmath.checkpoint.sharding.rules.rule import DEFAULT, Rule
from layoutmath.checkpoint.sharding.rules.stages import Experts, Pipeline


class Census:
    """What a checkpoint has tensors of: the user's rules, pairs of a layer and an expert, and members of modules."""

    def __init__(self, matched: Iterable[tuple[Rule, Match, str]]) -> None:
        self.entries: set[str | None] = set()
        self.numbers: set[tuple[int | None, int | None]] = set()
        self.members: set[str] = set()
        for rule, match, name in matched:
            self.entries.add(rule.entry)
            self.numbers.add((match.number("layer", name), match.number("expert", name)))
            if rule.is_module:
                self.members.add(name[match.last_star])

    def gap(self, pipeline: Pipeline, experts: Experts) -> str | None:
        """Which layer or expert the configuration promises and the tensors lack. An adapter need not have all."""
        if not self.members.isdisjoint(members.ADAPTERS):
            return None
        layers = {layer for layer, _ in self.numbers}
        if absent := [layer for layer in range(pipeline.layers) if layer not in layers]:
            return f"the model has {pipeline.layers} layers, but no tensor is of layer {listing(absent)}"
        count = len(experts.seats)
        for layer in sorted({layer for layer, expert in self.numbers if layer is not None and expert is not None}):
            if absent := [expert for expert in range(count) if (layer, expert) not in self.numbers]:
                return f"the model has {count} experts, but layer {layer} lacks expert {listing(absent)}"
        return None

    def unused(self, rules: Sequence[Rule]) -> str | None:
        """Which of the user's own rules no tensor falls under."""
        unused: dict[str | None, str] = {}
        for rule in rules:
            if rule.entry not in self.entries and rule.entry not in (None, DEFAULT):
                unused.setdefault(rule.entry, rule.match.text)
        return f"no tensor falls under the rule for {listing(unused.values())}" if unused else None


def torn_scales(names: Collection[str], rule_of: Callable[[str], Rule | None]) -> str | None:
    """A `[default]` knows nothing of quantisation, so it may leave whole the scales of a weight that is cut."""
    by_default = [name for name in names if (rule := rule_of(name)) and rule.entry == DEFAULT]
    weights = {name: rule_of(name.rpartition(".")[0] + ".weight") for name in by_default}
    scales = [name for name, rule in weights.items() if rule and rule.entry != DEFAULT and "dims" in rule.table]
    if not scales:
        return None
    return (
        f"the model is quantised, and {listing(scales, 3)} falls to [default] although its weight is cut; give the"
        " weight's rule as a module, so that its scales follow it"
    )
