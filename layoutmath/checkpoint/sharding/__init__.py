"""Ways to say how ranks keep a model's tensors: a MindSpore strategy, a rule file, or a table of layouts.

- `base` has what every sharding answers. `strategy` and `rule_files` read the two kinds that come from files.
- A rule file is written in the `language`, and has `rules` and `transforms`. Ours are in `shipped`, and
  `model_types.toml` says which is for which model. `wrappers` knows the prefixes that trainers put in names.
- `assemble` applies one to the files of a source's ranks, with `shapes` and `coverage`.
- `placing` applies one to a checkpoint that is to be written or loaded.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

from layoutmath.checkpoint.sharding.base import LayoutTable, Sharding
from layoutmath.checkpoint.sharding.strategy import Strategy, StrategySharding
from layoutmath.checkpoint.storage import locate
from layoutmath.checkpoint.storage.base import Location
from layoutmath.core.layout import Layout
from layoutmath.errors import LayoutError

if TYPE_CHECKING:
    from layoutmath.checkpoint.sharding.rules.sharding import Rules

Spec: TypeAlias = str | os.PathLike[str] | Strategy | Mapping[str, Any] | None

_SIZES = re.compile(r"(?:(.+):)?( *[A-Za-z_]\w* *= *\d{1,9} *(?:, *[A-Za-z_]\w* *= *\d{1,9} *)*)", re.ASCII)


def is_table(spec: Spec) -> TypeGuard[Mapping[str, Layout | None]]:
    return isinstance(spec, Mapping) and all(layout is None or isinstance(layout, Layout) for layout in spec.values())


def is_rules(spec: Spec) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(spec, str | os.PathLike) and (Path(spec).suffix.lower() == ".toml" or bool(_sizes_in(spec)))


def _sizes_in(spec: str | os.PathLike[str]) -> re.Match[str] | None:
    return None if Path(spec).exists() else _SIZES.fullmatch(os.fspath(spec))


def with_rules(spec: Spec, name: str) -> Spec:
    """Sizes that name no rules, such as `tp=2`, with these."""
    sized = _sizes_in(spec) if isinstance(spec, str) else None
    return f"{name}:{spec}" if sized and not sized[1] else spec


def of_strategy(spec: str | os.PathLike[str] | Strategy | Mapping[str, Any]) -> StrategySharding:
    return StrategySharding(spec if isinstance(spec, Strategy) else Strategy(spec))


def files_of(*specs: Spec) -> list[Location]:
    """The strategy files and rule files that these name."""
    names = [spec for spec in specs if isinstance(spec, str | os.PathLike)]
    places = [locate(sized[1] or name if (sized := _sizes_in(name)) else name) for name in names]
    return [file for place in places for file in (place.files("*") if place.is_dir() else [place]) if file.is_file()]


def content_of(spec: Spec, model: Location | dict[str, Any] | None) -> object:
    """What prints the same for as long as `spec` says the same, wherever its files are."""
    if spec is None or is_table(spec):
        return spec and sorted(spec.items())
    if not is_rules(spec):
        return (spec if isinstance(spec, Strategy) else Strategy(spec))._document

    from layoutmath.checkpoint.sharding import rule_files

    sized = _sizes_in(spec)
    name = Path(spec) if sized is None else sized[1] or "auto"
    return sized and sized[2].replace(" ", ""), rule_files.tables(name, model)


def resolve(spec: Spec, model: Location | dict[str, Any] | None, ranks: int = 1) -> Sharding:
    """The sharding that `--from` or `--to` names.

    Rule files take their values from `model`: a configuration, or a folder with `config.json`. A table of layouts has
    at least `ranks` ranks.
    """
    if spec is None:
        return Sharding()
    if is_table(spec):
        return LayoutTable({name: [] if layout is None else [layout] for name, layout in spec.items()}, ranks)
    if not is_rules(spec):
        return of_strategy(spec)
    return of_rules(spec, model)


def of_rules(spec: str | os.PathLike[str], model: Location | dict[str, Any] | None) -> "Rules":
    from layoutmath.checkpoint.sharding import rule_files  # a TOML parser is start-up time that strategies can spare

    if (sized := _sizes_in(spec)) is None:
        return rule_files.read(Path(spec), {}, model)
    sizes: dict[str, int] = {}
    for axis, size in re.findall(r"(\w+)\s*=\s*([0-9]+)", sized[2]):
        if axis in sizes:
            raise LayoutError(f"{sized[0]!r} gives the axis {axis!r} twice; give each axis one size")
        sizes[axis] = int(size)
    return rule_files.read(sized[1] or "auto", sizes, model)
