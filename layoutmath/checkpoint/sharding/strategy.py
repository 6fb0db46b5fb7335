"""MindSpore strategies: pipeline stages, and the merging of a job's per-rank files."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

from layoutmath.checkpoint import folders, output
from layoutmath.checkpoint.formats import strategy as files
from layoutmath.checkpoint.parsing import MAX_RANKS, blame, integer, listing, parse_json, read_limited
from layoutmath.checkpoint.sharding.base import Sharding
from layoutmath.checkpoint.stored import Placement
from layoutmath.core.layout import Layout
from layoutmath.errors import LayoutError
from layoutmath.models.strategy_items import Item, to_layout

_STAGED = re.compile(r"([0-9]{1,6})-(.+)", re.DOTALL)

Stages = dict[str, dict[int, Item]]  # for each name, its item on each stage that has it


class Strategy:
    """A MindSpore parallel strategy: the layout of each parameter, on each pipeline stage that holds it.

    `source` is a strategy file, JSON or protobuf; a folder or a list of the files that the ranks of a pipeline wrote,
    which are merged; or a dict, of the whole JSON document or of just its items.

    >>> from layoutmath.checkpoint import Strategy
    >>> item = {"dev_matrix": [2, 4], "tensor_map": [0, -1]}
    >>> strategy = Strategy({"0-embed": item, "1-embed": item, "1-head": item})
    >>> strategy.ranks, strategy.stages, strategy.names
    (16, 2, ('embed', 'head'))
    >>> strategy.layouts("head")[1].slices((8, 2), 9)
    (slice(2, 4, None), slice(0, 2, None))
    """

    def __init__(self, source: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Mapping[str, Any]) -> None:
        self._label = "the strategy"
        if isinstance(source, Mapping):
            with blame(self._label):
                self._document = files.from_json(source)
        elif isinstance(source, str | os.PathLike):
            self._label = os.fspath(source)
            self._document = _merge(_files_in(Path(source))) if os.path.isdir(source) else _read(Path(source))
        elif isinstance(source, list | tuple):
            self._document = _merge([Path(path) for path in source])
        else:
            raise TypeError(f"a strategy is a path, a list of paths or a dict, not {type(source).__name__}")
        with blame(self._label):
            items = self._document.items
            if not items:
                raise LayoutError("it has no parameters")
            self._staged = _by_stage(items)
            self._stages = 1 + max(max(stages) for stages in self._staged.values())
            self._stage_ranks = max(prod(item.dev_matrix[:65]) for item in items.values())
            integer(self.ranks, "the number of ranks", 1, MAX_RANKS)
            for item, name in {item: name for name, item in items.items()}.items():
                with blame(f"parameter {name!r}"):
                    self._layout(item, 0)

    def _layout(self, item: Item, stage: int) -> Layout:
        return to_layout(item, first_rank=stage * self._stage_ranks, ranks=self._stage_ranks)

    @property
    def ranks(self) -> int:
        """The ranks of all stages together."""
        return self._stages * self._stage_ranks

    @property
    def stages(self) -> int:
        return self._stages

    @property
    def names(self) -> tuple[str, ...]:
        """The parameters, without their stages."""
        return tuple(self._staged)

    def layouts(self, name: str) -> dict[int, Layout]:
        """A parameter's layout on each stage that holds it, over global ranks."""
        if name not in self._staged:
            raise LayoutError(f"{self._label} has no parameter {name!r}; it has {listing(self._staged)}")
        return {stage: self._layout(item, stage) for stage, item in self._staged[name].items()}

    def write(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write it for MindSpore to read: as JSON if the name ends in `.json`, and otherwise as protobuf.

        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     Strategy({"w": {"dev_matrix": [4], "tensor_map": [0]}}).write(pathlib.Path(folder, "tp4.json"))
        ...     Strategy(pathlib.Path(folder, "tp4.json")).ranks
        4
        """
        encode = files.to_json if Path(path).suffix.lower() == ".json" else files.to_protobuf
        output.write_whole(Path(path), encode(self._document), overwrite=overwrite)

    def __repr__(self) -> str:
        return f"<Strategy of {len(self._staged)} parameters on {self.ranks} ranks in {self.stages} stages>"


def _read(path: Path) -> files.Document:
    with blame(path):
        if not path.exists():
            raise LayoutError("there is no such strategy file; a rule file ends in .toml, and sizes look like tp=4")
        data = read_limited(path)
        if not data:
            raise LayoutError("the strategy file is empty")
        is_json = path.suffix.lower() == ".json" or data.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")
        return files.from_json(parse_json(data)) if is_json else files.from_protobuf(data)


def _files_in(folder: Path) -> list[Path]:
    found = folders.files(folder, ".json", ".ckpt")
    if len({path.suffix.lower() for path in found}) != 1:
        raise LayoutError(f"{folder}: a folder of strategies must have .json files or .ckpt files, and not both")
    return found


def _merge(paths: Sequence[Path]) -> files.Document:
    """Each rank of a pipeline writes only its stage's parameters, and the stage of its first operator is its own."""
    stages: dict[int, tuple[Path, files.Document]] = {}
    for path in paths:
        document = _read(path)
        stage = next((operator.stage for operator in document.operators.values()), 0)
        first_path, first = stages.setdefault(stage, (path, document))
        if first.items != document.items:
            raise LayoutError(f"{first_path} and {path} are both of stage {stage}, but their layouts differ")
    _check_stages(stages)
    if len(stages) == 1:
        return stages[0][1]
    merged = files.Document(1, {}, {})
    for stage, (_, document) in sorted(stages.items()):
        merged.operators.update(document.operators)
        merged.items.update({f"{stage}-{name}": item for name, item in document.items.items()})
    return merged


def _check_stages(stages: Collection[int]) -> None:
    if absent := [stage for stage in range(len(stages)) if stage not in stages]:
        raise LayoutError(f"the strategy has stage {max(stages)}, but not stage {absent[0]}")


def _by_stage(items: Mapping[str, Item]) -> Stages:
    """Keys are `stage-name` only if all are, so that a hyphen in a parameter's name is harmless."""
    matches = [match for key in items if (match := _STAGED.fullmatch(key))]
    stages = {int(match[1]) for match in matches}
    if len(matches) < len(items) or 0 not in stages:
        return {name: {0: item} for name, item in items.items()}
    _check_stages(stages)
    staged: Stages = {}
    for match in sorted(matches, key=lambda match: int(match[1])):
        staged.setdefault(match[2], {})[int(match[1])] = items[match[0]]
    return staged


class StrategySharding(Sharding):
    for_mindspore = True

    def __init__(self, strategy: Strategy) -> None:
        self.strategy, self.label, self.ranks = strategy, strategy._label, strategy.ranks
        self.names = self.staged = strategy._staged

    def meet(self, names: Collection[str]) -> None:
        if any(name in names for name in self.staged):
            return
        items = self.strategy._document.items
        if not any(name in names for name in items):
            raise LayoutError(
                f"{self.label} knows none of the checkpoint's tensors:"
                f" it has {listing(self.staged, 2)}, and the checkpoint has {listing(names, 2)}"
            )
        # What looked like stage numbers are the beginnings of the names themselves.
        self.names = self.staged = {name: {0: item} for name, item in items.items()}
        self.ranks = self.strategy.ranks // self.strategy.stages

    def may_give(self, name: str, rank: int) -> bool:
        return name not in self.staged or rank // self.strategy._stage_ranks in self.staged[name]

    def place(self, name: str, ndim: int) -> list[Placement]:
        if name not in self.staged:
            return self.assume_whole(name)
        for item in self.staged[name].values():
            if len(item.tensor_map) != ndim and any(entry not in (-1, (-1,)) for entry in item.tensor_map):
                raise LayoutError(f"it has {ndim} dims, but its tensor map is {list(item.tensor_map)}")
        layouts = (self.strategy._layout(_with_dims(item, ndim), stage) for stage, item in self.staged[name].items())
        return [Placement(name, layout) for layout in layouts]


def _with_dims(item: Item, ndim: int) -> Item:
    """A map that splits nothing fits any tensor. MindSpore gives a scalar the map `[]` or `[-1]`."""
    return item if len(item.tensor_map) == ndim else item._replace(tensor_map=(-1,) * ndim)
