"""MindSpore strategies: pipeline stages, and the merging of a job's per-rank files."""

import os
import re
import warnings
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from layoutmath.checkpoint.contents.chunks import Ranges, Reader
from layoutmath.checkpoint.contents.metadata import Checkpoint, Placement, Tensor
from layoutmath.checkpoint.formats.containers import strategy as files
from layoutmath.checkpoint.parsing import MAX_HEADER, MAX_RANKS, blame, integer, listing, parse_json
from layoutmath.checkpoint.routes import replica_groups
from layoutmath.checkpoint.sharding.base import Placements, Sharding, on_every_rank
from layoutmath.checkpoint.storage import locate
from layoutmath.checkpoint.storage.base import Location
from layoutmath.core.layout import Layout
from layoutmath.errors import LayoutError
from layoutmath.models.strategy_items import Item, to_layout

_STAGED = re.compile(r"([0-9]{1,6})-(.+)", re.DOTALL)

_STARTS_AS_JSON = re.compile(rb"[\s\0\xbb\xbf\xef\xfe\xff]*\{")  # in any encoding, after a byte order mark
_SAMPLE_BYTES = 4096
_BEYOND_CHANCE = 256  # bytes that are not the same in two shards by accident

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
            place, self._label = locate(source), os.fspath(source)
            self._document = _merge(_files_in(place)) if place.is_dir() else _read(place)
        elif isinstance(source, list | tuple):
            self._document = _merge([locate(path) for path in source])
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
        """The number of pipeline stages."""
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
        place = locate(path)
        place.store.write_whole(place.path, encode(self._document), overwrite=overwrite)

    def __repr__(self) -> str:
        return f"<Strategy of {len(self._staged)} parameters on {self.ranks} ranks in {self.stages} stages>"


def _read(path: Location) -> files.Document:
    with blame(path):
        if path.entry() is None:
            raise LayoutError("there is no such strategy file; a rule file ends in .toml, and sizes look like tp=4")
        data = path.read_all(MAX_HEADER)
        if not data:
            raise LayoutError("the strategy file is empty")
        is_json = path.path.suffix.lower() == ".json" or _STARTS_AS_JSON.match(data)
        return files.from_json(parse_json(data)) if is_json else files.from_protobuf(data)


def _files_in(folder: Location) -> list[Location]:
    found = folder.files("*.json", "*.ckpt")
    if len({file.path.suffix.lower() for file in found}) != 1:
        raise LayoutError(f"{folder}: a folder of strategies must have .json files or .ckpt files, and not both")
    return found


def _merge(paths: Sequence[Location]) -> files.Document:
    """Each rank of a pipeline writes only its stage's parameters, and the stage of its first operator is its own."""
    stages: dict[int, tuple[Location, files.Document]] = {}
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
    framework, stages_stand_alone = "ms", True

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

    def absent(self, names: Container[str], wanted: Callable[[str], bool]) -> list[str]:
        """Gradient accumulators are listed, but seldom saved."""
        return [name for name in super().absent(names, wanted) if not name.startswith("accu_grads")]

    def place(self, name: str, ndim: int) -> tuple[str, Placements]:
        if name not in self.staged:
            return name, on_every_rank(self.ranks or 1, assumed=True)
        placements = []
        for stage, item in self.staged[name].items():
            if len(item.tensor_map) != ndim and any(entry not in (-1, (-1,)) for entry in item.tensor_map):
                raise LayoutError(f"it has {ndim} dims, but its tensor map is {list(item.tensor_map)}")
            placements.append(Placement(self.strategy._layout(_with_dims(item, ndim), stage)))
        return name, tuple(placements)

    def check_shards(self, checkpoint: Checkpoint) -> None:
        """MindSpore's default, `integrated_save=True`, gathers each split tensor and gives all of it to every rank.

        Nothing in the files says so. It shows where the strategy states a whole shape, and otherwise in that the
        shards are alike: of tensors whose elements vary, all that are split have equal shards.
        """
        alike, evidence = None, 0
        for name, tensor in checkpoint.tensors.items():
            stated = next((item.tensor_shape for item in self.staged.get(name, {}).values()), None)
            if stated and -1 not in stated:
                if stated != tensor.shape:
                    raise LayoutError(
                        f"{checkpoint.path}: the shards of tensor {name!r} make {tensor.shape}, but {self.label} gives"
                        f" it the shape {stated}. {_IF_INTEGRATED}"
                    )
                continue
            samples = _samples(tensor)
            if len(set(samples)) > 1:
                return
            size = max(tensor._kind.dtype.bits // 8, 1)
            if len(samples) == 2 and samples[0][size:] != samples[0][:-size]:
                alike, evidence = name, evidence + len(samples[0])
        message = (
            f"{checkpoint.path}: {self.label} splits tensor {alike!r}, but its ranks have the same values, as they do"
            f" for every other. {_IF_INTEGRATED}. If they are shards, give each its tensor_shape in the strategy"
        )
        if evidence >= _BEYOND_CHANCE:
            raise LayoutError(message)
        if evidence:
            warnings.warn(message, stacklevel=2)


_IF_INTEGRATED = (
    "If the job saved with integrated_save=True, MindSpore's default, each rank has whole tensors:"
    " convert one rank's folder of each stage, without --from"
)


def _samples(tensor: Tensor) -> list[bytes]:
    """The first bytes of two shards that are different parts of the tensor, as far as the files have such."""
    placement, rows = tensor._kind.shard_sets[0]
    samples = []
    for replicas in replica_groups(tensor.shape, placement.layout):
        if (rank := next(filter(rows.__contains__, replicas), None)) is not None:
            size = tensor._kind.dtype.nbytes(placement.layout.local_shape(tensor.shape, rank))
            data, (chunk, offset) = np.empty(min(size, _SAMPLE_BYTES), np.uint8), tensor._address(rows[rank])
            chunk.read_ranges(Ranges.one(offset, len(data)), data, Reader(4 * _SAMPLE_BYTES))
            samples.append(data.tobytes())
        if len(samples) == 2:
            break
    return samples


def _with_dims(item: Item, ndim: int) -> Item:
    """A map that splits nothing fits any tensor. MindSpore gives a scalar the map `[]` or `[-1]`."""
    return item if len(item.tensor_map) == ndim else item._replace(tensor_map=(-1,) * ndim)
