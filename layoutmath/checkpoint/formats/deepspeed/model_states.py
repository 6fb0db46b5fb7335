"""What the engine saves beside the optimizer: the module, the shapes of its parameters, counters and the program's own.

Up to stage 2 there is one such file, and the module in it is whole. In stage 3 each rank has one, where a parameter is
an empty tensor: its values are the optimizer's masters or, if it is frozen, fragments in all these files.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from layoutmath.checkpoint.contents.dtypes import Dtype
from layoutmath.checkpoint.contents.metadata import Keys, Opaque, Shape, ShardTable, Tensor
from layoutmath.checkpoint.contents.values import is_plain
from layoutmath.checkpoint.formats.base import Source
from layoutmath.checkpoint.formats.common.samples import sample
from layoutmath.checkpoint.formats.common.torch_files import TorchFile, array_tensor, as_state, as_value, tensors_in
from layoutmath.checkpoint.formats.containers import pickles
from layoutmath.checkpoint.formats.containers.torch_archive import ArchivedTensor, UnreadableTensor
from layoutmath.checkpoint.formats.deepspeed import files
from layoutmath.checkpoint.formats.deepspeed.flat_buffers import FlatBuffer
from layoutmath.checkpoint.parsing import MAX_RANKS, as_name, as_shape, blame, expect, integer, integers
from layoutmath.checkpoint.sharding.wrappers import without_inner_wrappers
from layoutmath.checkpoint.training.state import MASTER, MODEL_KEY, TrainingState
from layoutmath.checkpoint.transforms.casting import cast_tensors
from layoutmath.core.kernels.cast import TARGETS
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Batches

OF_TWO_SAVES = "so the files are of different saves"
CONFIG, LOSS_SCALER = "ds_config", "loss_scaler"
# These describe the files, and mean nothing once the tensors are whole.
BOOKKEEPING = frozenset(
    {
        *("module", "buffer_names", "shared_params", "param_shapes", "frozen_param_shapes", "frozen_param_fragments"),
        *("dp_world_size", "mp_world_size", "checkpoint_parallel_dimensions", "universal_checkpoint_info"),
        *("ds_version", "sparse_tensor_module_names", "csr_tensor_module_names"),
    }
)
_SAMPLE = 256  # elements of a weight that are compared with its master's


class ModelStates:
    """`shapes` has the parameters of each of the optimizer's flat buffers, in their order there."""

    def __init__(self, source: Source) -> None:
        self.source, step = source, source.location
        of_ranks = files.by_rank(step, "model")
        self.is_partitioned = bool(of_ranks) and not (step / files.MODEL_STATES).is_file()
        first = of_ranks[min(of_ranks)] if self.is_partitioned else step / files.MODEL_STATES
        if not first.is_file():
            raise LayoutError(f"{step} has no {first.name}, nor {files.RANK_MODEL_STATES.format(0)} of stage 3")
        self.file = TorchFile(source.open(first))
        with blame(self.file):
            self.saved = expect(self.file.tree, dict, "what it holds")
            if (count := self.saved.get("mp_world_size", 1)) != 1:
                raise LayoutError(f"it is of {count!r:.20} tensor-parallel ranks, which layoutmath does not read")
            self.ranks = integer(self.saved.get("dp_world_size"), "dp_world_size", 1, MAX_RANKS)
            listed = expect(self.saved.get("param_shapes") or [], list, "param_shapes")
            self.shapes = [_shapes(table, "param_shapes") for table in listed]
        self._whole: list[str] = []  # the floating weights whose own values the module has
        self.files = [self.file]
        if self.is_partitioned:
            self.files += [TorchFile(source.open(file)) for file in files.of_all_ranks(step, "model", self.ranks)[1:]]
        elif (step / files.PARAMETERS).is_dir():  # ours has this file under a second name
            source.explain(of_ranks.values())
        for other in self.files[1:]:
            for key in ("global_steps", "global_samples", "dp_world_size"):
                if _entry(other, key) != self.saved.get(key):
                    raise LayoutError(f"{self.file} and {other} differ in {key}, {OF_TWO_SAVES}")

    @property
    def updates(self) -> int | None:
        """The steps that the optimizer has taken, unless it was started afresh on the way."""
        steps, skipped = self.saved.get("global_steps"), self.saved.get("skipped_steps", 0)
        return steps - skipped if type(steps) is int and type(skipped) is int else None

    def groups(self, file: TorchFile, saved: object) -> list[dict[str, Any]]:
        """The optimizer's groups, which list flat buffers by number, with the names of the parameters in those."""
        found = []
        with blame(file):
            for group in expect(saved, list, "param_groups"):
                settings = {key: value for key, value in expect(group, dict, "a group").items() if key != "param_names"}
                buffers = integers(settings.pop("params", None), "a group's params")
                if any(number >= len(self.shapes) for number in buffers):
                    raise LayoutError(f"it has more flat buffers than {self.file}, {OF_TWO_SAVES}")
                names = [without_inner_wrappers(name) for number in buffers for name in self.shapes[number]]
                found.append({as_name(key): as_value(value) for key, value in settings.items()} | {"params": names})
        return found

    def complete(self, state: TrainingState[Tensor], optimizer: Mapping[str, Any]) -> TrainingState[Tensor]:
        """Add the weights and all the rest to a state that has only the optimizer's part."""
        for tables in (state.states, state.scalars):
            for kind, table in tables.items():
                tables[kind] = {without_inner_wrappers(name): entry for name, entry in table.items()}
        self._add_weights(state)
        rest = {key: value for key, value in self.saved.items() if key not in BOOKKEEPING and value is not None}
        if optimizer.get("dynamic_loss_scale") is True and LOSS_SCALER in optimizer:
            rest[LOSS_SCALER] = optimizer[LOSS_SCALER]
        for key, value in rest.items():
            for name, (keys, leaf) in self._leaves(value, (str(key),)):
                self.source.origin.keys[name] = keys
                if isinstance(leaf, ArchivedTensor):
                    state.tensors[name] = self.file.tensor(name, leaf)
                elif isinstance(leaf, np.ndarray):
                    state.tensors[name] = array_tensor(name, leaf)
                else:
                    state.values[name] = leaf if isinstance(leaf, Opaque) else as_state(leaf)
        return state

    def _leaves(self, value: Any, keys: Keys) -> Iterator[tuple[str, tuple[Keys, Any]]]:
        """What is not plain data, such as a loss scaler, is kept as it was pickled for the writer."""
        name = ".".join(map(str, keys))
        if keys == (CONFIG,):
            yield name, (keys, value)
        elif isinstance(value, dict) and value and all(isinstance(key, str) for key in value):
            for key, inner in value.items():
                yield from self._leaves(inner, (*keys, key))
        elif is_plain(value) or isinstance(pickles.simplify(value), np.ndarray) or any(tensors_in(value)):
            yield from self.file.leaves(value, keys).items()
        else:
            plain = as_value(value)
            yield name, (keys, plain._replace(tree=value) if isinstance(plain, Opaque) else plain)

    def _add_weights(self, state: TrainingState[Tensor]) -> None:
        with blame(self.file):
            module = expect(self.saved.get("module"), dict, "module")
        leaves = {without_inner_wrappers(name): leaf for name, (keys, leaf) in self.file.leaves(module).items() if keys}
        masters = state.states.get(MASTER, {})
        elsewhere = dict(self._frozen()) | _as_they_ran(masters, leaves)
        shared = self._shared()
        alike: dict[object, list[str]] = {}
        for name, leaf in leaves.items():
            if isinstance(leaf, ArchivedTensor):
                alike.setdefault(leaf if leaf.span else shared.get(name, name), []).append(name)
            elif isinstance(leaf, UnreadableTensor):
                state.values[f"{MODEL_KEY}.{name}"] = Opaque(f"a tensor in {self.file} that {leaf.reason}", state=True)
            else:
                state.values[f"{MODEL_KEY}.{name}"] = as_state(leaf)

        for names in alike.values():
            owner = next((name for name in names if name in elsewhere), names[0])
            leaf = leaves[owner]
            if not leaf.span and owner in elsewhere:
                weight = elsewhere[owner]
            elif self.is_partitioned and leaf.shape == (0,) and owner not in (self.saved.get("buffer_names") or ()):
                lost = Opaque(f"empty in {self.file}, and stage 3 has not saved its values elsewhere", state=True)
                state.values |= {f"{MODEL_KEY}.{name}": lost for name in names}
                continue
            else:
                weight = self.file.tensor(owner, leaf)
                self._whole += [owner] if weight.dtype in TARGETS else []
            if owner in masters and masters[owner].shape != weight.shape:
                raise LayoutError(f"{self.file}: {owner!r} has the shape {weight.shape}, but its master has another")
            state.weights |= dict.fromkeys(names, weight)
            state.ties |= {name: owner for name in names if name != owner}
        state.weights |= {name: tensor for name, tensor in elsewhere.items() if name not in leaves}

    def _shared(self) -> dict[str, str]:
        """For each further name of a parameter, its first. Older releases list pairs."""
        listed = self.saved.get("shared_params") or {}
        pairs = listed.items() if isinstance(listed, dict) else listed
        with blame(self.file):
            if not is_plain(listed) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
                raise LayoutError("shared_params must be pairs of names")
            return {_bare(alias): _bare(owner) for alias, owner in pairs}

    def _frozen(self) -> Iterator[tuple[str, Tensor]]:
        """In stage 3, each frozen parameter is like a flat buffer of its own."""
        with blame(self.file):
            shapes = _shapes(self.saved.get("frozen_param_shapes") or {}, "frozen_param_shapes")
        if not self.is_partitioned:
            return
        for name, shape in shapes.items():
            buffer = FlatBuffer.cut_one_by_one({name: shape}, self.ranks)
            parts = [(file, _entry(file, "frozen_param_fragments", name)) for file in self.files]
            for tensor in buffer.tensors(*checked_parts(buffer, parts, f"the frozen {name!r}")):
                yield without_inner_wrappers(name), tensor

    def stale_master(self, state: TrainingState[Tensor]) -> str | None:
        """A parameter whose weight is not its master, rounded, going by the first and the last elements of each."""
        masters = state.states.get(MASTER, {})
        for name in filter(masters.__contains__, self._whole):
            for start in {0, max(prod(masters[name].shape) - _SAMPLE, 0)}:
                both = (sample(table[name], _SAMPLE, start) for table in (state.weights, masters))
                narrower, wider = sorted(both, key=lambda values: values.itemsize)  # --dtype may round the master
                with np.errstate(over="ignore"):
                    rounded = wider.astype(narrower.dtype)
                if not np.array_equal(narrower, rounded, equal_nan=True):
                    return name
        return None


def zero_setting(config: object, key: str) -> Any:
    """One of a configuration's `zero_optimization`, or None."""
    match config:
        case {"zero_optimization": dict(settings)}:
            return settings.get(key)
    return None


def checked_parts(buffer: FlatBuffer, parts: Sequence[tuple[TorchFile, Any]], what: str) -> tuple[Dtype, ShardTable]:
    """The dtype of a flat buffer and where each rank's part of it is, from each rank's file and its record there."""
    for rank, (file, part) in enumerate(parts):
        if isinstance(part, UnreadableTensor):
            raise LayoutError(f"{file}: its part of {what} {part.reason}")
        if not isinstance(part, ArchivedTensor):
            raise LayoutError(f"{file} lacks its part of {what}, {OF_TWO_SAVES}")
        if not buffer.fits(rank, part.shape) or part.dtype is not parts[0][1].dtype:
            raise LayoutError(
                f"{file} has {part.dtype.name} {part.shape} as its part of {what}, but the model's shapes make that"
                f" {parts[0][1].dtype.name} ({buffer.length},), {OF_TWO_SAVES}"
            )
    return parts[0][1].dtype, ShardTable.of([file.address(part) for file, part in parts])


def _as_they_ran(masters: Mapping[str, Tensor], leaves: Mapping[str, Any]) -> dict[str, Tensor]:
    """The masters, rounded to the dtype of the empty tensor that stands for each in the module."""
    found = dict(masters)
    empty = [name for name in masters if isinstance(leaves.get(name), ArchivedTensor) and not leaves[name].span]
    names = [name for name in empty if masters[name].dtype in TARGETS and leaves[name].dtype.name in TARGETS]
    by_dtype = Batches(leaves[name].dtype for name in names)
    for dtype, members in zip(by_dtype.keys, by_dtype.members(), strict=True):
        own = [names[member] for member in members]
        found |= zip(own, cast_tensors([masters[name] for name in own], dtype), strict=True)
    return found


def _shapes(table: object, what: str) -> dict[str, Shape]:
    return {as_name(name): as_shape(shape) for name, shape in expect(table, dict, what).items()}


def _bare(name: object) -> str:
    return without_inner_wrappers(as_name(name))


def _entry(file: TorchFile, *keys: str) -> Any:
    """What a file has under these keys, or None."""
    found = file.tree
    for key in keys:
        found = found.get(key) if isinstance(found, dict) else None
    return found
