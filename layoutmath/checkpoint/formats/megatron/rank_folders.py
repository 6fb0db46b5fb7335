"""Read the `mp_rank_*` folders of `--ckpt-format torch`, each of which has one rank's state dict.

A rank numbers its layers and its experts from 0. The result has the names of the same model on one rank.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from layoutmath.checkpoint.contents.metadata import Checkpoint, Opaque, Placement, Tensor
from layoutmath.checkpoint.contents.values import same_value
from layoutmath.checkpoint.formats.base import Source
from layoutmath.checkpoint.formats.common.torch_files import TorchFile, as_value, tensors_in
from layoutmath.checkpoint.formats.common.torch_ranks import Shard, sharded_tensor
from layoutmath.checkpoint.formats.containers.torch_archive import ArchivedTensor
from layoutmath.checkpoint.formats.megatron import common_state, flat_state, names, torch_dist
from layoutmath.checkpoint.parsing import MAX_RANKS, as_name, blame, expect, integer
from layoutmath.checkpoint.storage.base import Location
from layoutmath.core.cuts import Cut
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError

MODEL_FILE, OPTIMIZER_FILE = "model_optim_rng.pt", "distrib_optim.pt"

_FOLDER = re.compile(r"mp_rank_([0-9]{2,6})(?:_([0-9]{3,6}))?(?:_([0-9]{3,6}))?")
_MODEL_KEY = re.compile(r"model[0-9]{0,4}")  # virtual stages are numbered
_GROUPED_EXPERT = re.compile(r"\.experts\.(linear_fc[12]\.(?:weight|bias))([0-9]{1,6})$")  # Transformer Engine's
# How tensor parallelism cuts them.
_BY_ROWS = re.compile(r"(word_embeddings|output_layer|linear_(qkv|fc1|q_proj|q_up_proj|kv_up_proj))\.(weight|bias)$")
_BY_COLUMNS = re.compile(r"linear_(proj|fc2)\.weight$")
_WHOLE = re.compile(r"norm[._](weight|bias)$|\.router\.|linear_(proj|fc2)\.bias$|position_embeddings\.|\.gate_weight$")
_GATED = ("swiglu", "geglu", "quick_geglu", "gated_linear_unit")  # the arguments that say so
_NUMBERED = (
    "the optimizer of each rank numbers its parameters, and the checkpoint does not tell their names; have Megatron"
    " save it with --ckpt-format torch_dist, or take --only weights"
)


class _Rank(NamedTuple):
    """Its tensor-parallel rank, its pipeline stage and its expert-parallel rank; or how many there are of each."""

    tp: int
    pp: int
    ep: int


def find(folder: Location) -> list[Location]:
    return [child for child in folder.children() if _FOLDER.fullmatch(child.name) and child.is_dir()]


def read(source: Source, folder: Location) -> Checkpoint:
    homes = find(folder)
    files = [TorchFile(source.open(home / MODEL_FILE)) for home in homes]
    first, *others = (expect(file.tree, dict, f"{file}: what it holds") for file in files)
    for file, state in zip(files[1:], others, strict=True):
        if not same_value(as_value(state.get("iteration")), as_value(first.get("iteration"))):
            raise LayoutError(f"{files[0]} and {file} are of different iterations")
    with blame(folder):
        job = _Job(common_state.arguments_of(first), dict(zip((home.name for home in homes), files, strict=True)))
        weights, values = job.weights(source)

    common = {key: value for key, value in first.items() if not _is_model(key)}
    values |= common_state.values_of(common, weights)
    values |= common_state.optimizer_settings([state.get("optimizer") for state in (first, *others)], weights)
    if "rng_state" in values:
        values["rng_state"] = common_state.OF_EACH_RANK
    buffers = {buffer.name: buffer for home in homes for buffer in _buffers(source, home) if source.wanted(buffer.name)}
    if any(tensor.shape for tensor in tensors_in(first.get("optimizer")) if isinstance(tensor, ArchivedTensor)):
        values["optimizer.state"] = Opaque("the optimizer's state on each rank, without names", state=True)
        source.origin.unnamed = _NUMBERED if source.wanted("optimizer.state") else None
    flat_state.declare(source, weights | buffers)
    return Checkpoint(
        folder.path, "", weights | buffers, {name: values[name] for name in filter(source.wanted, values)}
    )


def _is_model(key: object) -> bool:
    return isinstance(key, str) and _MODEL_KEY.fullmatch(key) is not None


class _Job:
    """The files of a job by rank, and what its arguments say of their layouts."""

    def __init__(self, arguments: Mapping[str, Any], files: Mapping[str, TorchFile]) -> None:
        if not arguments:
            raise LayoutError("its files lack the trainer's `args`, which alone tell how the tensors are cut")
        self.arguments = arguments
        self.sizes = _Rank(*(self._size(f"{kind}_model", 1) for kind in ("tensor", "pipeline", "expert")))
        self.expert_tp = self._size("expert_tensor", self.sizes.tp)
        self.files = {self._rank_of(name): file for name, file in files.items()}
        # Where experts are not cut as the rest is, not every pair of a tp and an ep rank exists.
        by_tp, by_ep = {(rank.pp, rank.tp) for rank in self.files}, {(rank.pp, rank.ep) for rank in self.files}
        for axis, present, size in (("tensor", by_tp, self.sizes.tp), ("expert", by_ep, self.sizes.ep)):
            if absent := next((pair for pair in product(range(self.sizes.pp), range(size)) if pair not in present), ()):
                raise LayoutError(f"the folder of {axis}-parallel rank {absent[1]} on stage {absent[0]} is missing")

    def _size(self, kind: str, default: int) -> int:
        name = f"{kind}_parallel_size"
        return integer(self.arguments.get(name) or default, name, 1, MAX_RANKS)

    def _rank_of(self, folder: str) -> _Rank:
        """The name has a stage, and an expert-parallel rank, only if there are several."""
        numbers = [int(number) for number in folder.split("_")[2:]]
        axes = [axis for axis, size in self.sizes._asdict().items() if axis == "tp" or size > 1]
        rank = _Rank(0, 0, 0)._replace(**dict(zip(axes, numbers, strict=False)))
        if len(numbers) != len(axes) or any(place >= size for place, size in zip(rank, self.sizes, strict=True)):
            raise LayoutError(f"{folder} is no rank of a job with tp, pp, ep = {tuple(self.sizes)}")
        return rank

    def weights(self, source: Source) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors of the model, and its other state."""
        shards: dict[str, list[Shard]] = {}
        values: dict[str, Any] = {}
        for name, rank, leaf in self._leaves():
            if not source.wanted(name) or (names.EXTRA_STATE in name and torch_dist.is_empty(leaf)):
                continue
            if names.EXTRA_STATE in name:
                values[name] = Opaque("the extra state of a module")
            elif isinstance(leaf, ArchivedTensor):
                shards.setdefault(name, []).append(Shard(rank.tp, self.files[rank], leaf))
            elif leaf is not None:
                raise LayoutError(
                    f"{self.files[rank]}: {name!r} is no dense tensor, as those of megatron-core's models are;"
                    " leave it out with --skip"
                )
        if self.arguments.get("untie_embeddings_and_output_weights") is False and names.EMBEDDING in shards:
            shards[names.EMBEDDING] += shards.pop(names.HEAD, [])  # the last stage's replica
        tensors = {}
        for name, own in shards.items():
            with blame(f"tensor {name!r}"):
                tensors[name] = self._tensor(name, own)
        return tensors, values

    def _leaves(self) -> Iterator[tuple[str, _Rank, Any]]:
        """Virtual stages take the layers in turns: the first of every rank, then the second."""
        keys = sorted(filter(_is_model, next(iter(self.files.values())).tree), key=lambda key: (len(key), key))
        if not keys:
            raise LayoutError("its files hold no model")
        first_layer = 0
        for key, stage in product(keys, range(self.sizes.pp)):
            models = {rank: _model(file, key) for rank, file in self.files.items() if rank.pp == stage}
            stored = {name for model in models.values() for name in model}
            experts = _count(names.EXPERT, stored)
            for rank, model in models.items():
                if absent := [name for name in stored - model.keys() if names.EXTRA_STATE not in name]:
                    raise LayoutError(f"{self.files[rank]} lacks {min(absent)!r}, which its stage has")
                for name, leaf in model.items():
                    yield (
                        _shifted(names.EXPERT, _shifted(names.LAYER, name, first_layer), rank.ep * experts),
                        rank,
                        leaf,
                    )
            first_layer += _count(names.LAYER, stored)

    def _tensor(self, name: str, shards: Sequence[Shard]) -> Tensor:
        ways, shape = self.sizes.tp, shards[0].tensor.shape
        if names.is_of_experts(name):
            if self.expert_tp not in (1, ways) or not names.EXPERT.search(name):
                raise LayoutError("nothing tells which experts a rank has; save it with --ckpt-format torch_dist")
            ways = self.expert_tp
            shards = [shard._replace(rank=shard.rank % ways) for shard in shards]
        if len({shard.rank for shard in shards}) < ways:
            raise LayoutError(f"the folder of one of its {ways} tensor-parallel ranks is missing")
        mesh = Mesh({"tp": ways})
        if ways == 1 or _WHOLE.search(name):
            layout = Layout(mesh)
        elif _BY_COLUMNS.search(name) and len(shape) == 2:
            layout, shape = Layout(mesh, (None, "tp")), (shape[0], shape[1] * ways)
        elif _BY_ROWS.search(name) and shape:
            is_gated = "linear_fc1" in name and any(map(self.arguments.get, _GATED))
            layout, shape = Layout(mesh, (Cut("tp", parts=2) if is_gated else "tp",)), (shape[0] * ways, *shape[1:])
        else:
            raise LayoutError("nothing tells how it is cut; save it with --ckpt-format torch_dist, or --skip it")
        return sharded_tensor(name, shape, Placement(layout), shards)


def _model(file: TorchFile, key: str) -> dict[str, Any]:
    model = expect(file.tree.get(key), dict, f"{file}: its {key}")
    return {_GROUPED_EXPERT.sub(r".experts.local_experts.\2.\1", as_name(name)): leaf for name, leaf in model.items()}


def _count(numbered: re.Pattern[str], stored: set[str]) -> int:
    return max((int(match[1]) + 1 for name in stored if (match := numbered.search(name))), default=0)


def _shifted(numbered: re.Pattern[str], name: str, first: int) -> str:
    match = numbered.search(name)
    return f"{name[: match.start(1)]}{first + int(match[1])}{name[match.end(1) :]}" if match else name


def _buffers(source: Source, home: Location) -> Iterator[Tensor]:
    """The flat buffers of a rank's distributed optimizer, which it has gathered from its data-parallel group."""
    if not (home / OPTIMIZER_FILE).is_file():
        return
    file = TorchFile(source.open(home / OPTIMIZER_FILE))
    for number, buffer in enumerate(_tables_of_tensors(file.tree)):
        for kind, leaf in buffer.items():
            if isinstance(leaf, ArchivedTensor):
                yield file.tensor(f"optimizer.distributed.{home.name}.buffer_{number}.{kind}", leaf)


def _tables_of_tensors(tree: Any) -> Iterator[dict[Any, Any]]:
    if isinstance(tree, dict) and any(isinstance(leaf, ArchivedTensor) for leaf in tree.values()):
        yield tree
    elif isinstance(tree, dict | list):
        for inner in tree.values() if isinstance(tree, dict) else tree:
            yield from _tables_of_tensors(inner)
