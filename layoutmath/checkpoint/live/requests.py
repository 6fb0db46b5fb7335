"""What a call of `load` asks for, and the form that its result takes."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from layoutmath.checkpoint.contents.metadata import Checkpoint, Opaque
from layoutmath.checkpoint.live import per_rank, shards, stateful
from layoutmath.checkpoint.live.shards import Array, Target
from layoutmath.checkpoint.live.state import State, layout_table
from layoutmath.checkpoint.opening import Skip
from layoutmath.checkpoint.parsing import listing
from layoutmath.checkpoint.planner import Placed
from layoutmath.checkpoint.sharding import Spec, placing
from layoutmath.checkpoint.training import trees
from layoutmath.core.arrays import deliver, device_of
from layoutmath.distributed.dtensors import is_dtensor
from layoutmath.distributed.group import Group
from layoutmath.errors import LayoutError


class Request:
    """For tensors by name: those of a table of layouts, or else all. `out` has plain arrays for some of them."""

    def __init__(self, dst: Spec, out: Any, skip: Skip, group: Group) -> None:
        self.out, self.skip, self.group = out, skip, group
        self.table = layout_table(dst)
        self.spec = dst if self.table is None else self.table
        self.targets: dict[str, Target] = {}
        self.arrays: dict[str, Array] = {}  # of the targets

    def wants(self, name: str) -> bool:
        return self.skip(name) and (self.table is None or name in self.table)

    def meet(self, checkpoint: Checkpoint) -> None:
        """Refuse what the checkpoint lacks, and find the arrays to fill."""
        self.checkpoint = checkpoint
        placing.check_state(checkpoint)
        self._require([name for name in self.table or () if self.skip(name) and name not in checkpoint.tensors])
        if lost := [name for name, value in checkpoint.values.items() if isinstance(value, Opaque)]:
            message = f"pickled objects are never loaded, so these are left out: {listing(lost, 1000)}"
            warnings.warn(message, stacklevel=3)
        self.skip.warn_of_unused(checkpoint)
        for name, value in self.out.items():
            if self.skip(name):
                self._fill(name, shards.Shard(value, f"out[{name!r}]"))

    def _require(self, names: Sequence[str]) -> None:
        stored = self.checkpoint.values
        if absent := [name for name in names if name not in stored or isinstance(stored[name], Opaque)]:
            raise LayoutError(f"{self.checkpoint.path} has no tensor or plain value {listing(absent)}")

    def _fill(self, name: str, shard: shards.Shard) -> None:
        self.targets[name] = shard.target()
        self.arrays[name] = self.targets[name].array

    def values(self, rank: int, ranks: int) -> dict[str, Any]:
        """The plain values for one of so many ranks."""
        return {
            name: per_rank.own_part(name, value, rank, ranks) if per_rank.is_stored(value) else value
            for name, value in self.narrowed().values.items()
            if not isinstance(value, Opaque)
        }

    def narrowed(self) -> Checkpoint:
        """The checkpoint without what is known not to be needed."""
        return self.checkpoint

    def chosen(self, placed: list[Placed]) -> list[Placed]:
        """Of the tensors that the layouts give this rank, those to load."""
        return placed

    def warn_of_unasked(self, placed: Sequence[Placed]) -> None:
        """All ranks call this together."""
        self.group.share_distinct(None)

    def result(self, arrays: Mapping[str, Array], values: Mapping[str, Any]) -> Any:
        loaded = {**arrays, **{name: target.finish() for name, target in self.targets.items()}, **values}
        structure = self.checkpoint._origin.structure
        if structure is None or self.out:
            return loaded
        if self.spec is not None:
            scalars = (name for name, _, mark in trees.children_of(structure, ()) if mark == trees.SCALAR)
            return loaded | {name: loaded[name][()] for name in scalars if name in arrays}
        tree, known = trees.unflatten(structure, loaded), trees.keys_by_name(structure)
        others = {name: leaf for name, leaf in loaded.items() if name not in known}  # such as a rule has renamed
        if tree is trees.ABSENT or not isinstance(tree, dict):
            return loaded if others or tree is trees.ABSENT else tree
        return tree | others


class StateRequest(Request):
    """For what the nested state `out` has, which is filled in place."""

    def wants(self, name: str) -> bool:
        """To skip a part of the state is to skip all that is in it."""
        if not self.skip.names:
            return True
        fronts = accumulate(name.split("."), lambda front, key: f"{front}.{key}")
        return all([*map(self.skip, fronts), self.skip(f"{name}.")])

    def meet(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.state = checkpoint, State(self.out, "out", checkpoint, self.wants)
        self.shapes = {}
        layouts = dict(self.table or {})
        for name, shard in shards.shards_of(self.state.tensors, self.state.label_of, self.group, layouts):
            self._fill(name, shard)
            layouts[name] = shard.layout or layouts.get(name)
            if shard.whole_shape is not None:
                self.shapes[name] = shard.whole_shape
        self._is_split = any(layout is not None and layout.mesh.size > 1 for layout in layouts.values())
        self._find_plain_parts()
        if self.table is not None or self.spec is None:
            self._check_tensors()
            names = [name for name in checkpoint.tensors if name in self.targets or name in self.asked]
            self.spec = self.table = {name: layouts.get(name) for name in names}
        elif self.shapes:
            raise LayoutError("the tensors of out carry their own layouts; leave out dst, or give it as a dict")
        placing.check_state(self.narrowed())
        for name, value in (*self.state.values.items(), *checkpoint.values.items()) if self.skip.unused else ():
            for keys, _ in trees.walk(value, (name,)):
                self.wants(trees.name_of(keys))  # a pattern may match inside a plain value
        self.skip.warn_of_unused(checkpoint)

    def _find_plain_parts(self) -> None:
        """A plain value of `out` gets all that the checkpoint has under its name, in one piece or in several."""
        checkpoint, origin = self.checkpoint, self.checkpoint._origin
        stored = {**checkpoint.tensors, **checkpoint.values}
        structure = origin.structure or trees.structure_from(origin.keys.get(name, (name,)) for name in stored)
        nodes = {trees.name_of(keys): (keys, node) for keys, node in trees.walk(structure)}
        self.parts, self.asked, absent = {}, set(), []
        for name, own in (self.state.values | self.state.per_rank).items():
            keys, node = nodes.get(name, ((), {}))
            if name in stored and node != trees.SCALAR:
                keys, node = (name,), trees.LEAF
            self.parts[name] = keys, node
            found = {trees.name_of(at) for at, _ in trees.walk(node, keys)} & stored.keys()
            self.asked |= found
            if not found and not _is_hollow(own):
                absent.append(name)
            self._check_part(name, found)
        if absent:
            raise self._lacks(absent)

    def _check_part(self, name: str, found: set[str]) -> None:
        stored = self.checkpoint.values
        if opaque := sorted(own for own in found if isinstance(stored.get(own), Opaque)):
            what = stored[opaque[0]].what
            raise LayoutError(f"{opaque[0]!r} is {what}, which is never loaded; leave it out with skip=")
        tensors = sorted(found - stored.keys())
        if tensors and (self._is_split or (self.checkpoint._origin.structure is None and tensors != [name])):
            raise LayoutError(
                f"the checkpoint has {listing(tensors, 3)}, but {self.state.label_of(name)} has no"
                " tensors to tell their layouts. Pass a new optimizer itself, with its model, and not its state_dict()"
            )

    def _check_tensors(self) -> None:
        tensors = self.checkpoint.tensors
        if absent := [name for name in self.targets if name not in tensors]:
            raise self._lacks(absent)
        for name, shape in self.shapes.items():
            if tensors[name].shape != shape:
                raise LayoutError(f"tensor {name!r} has the shape {tensors[name].shape}, but in out it has {shape}")

    def _lacks(self, names: Sequence[str]) -> LayoutError:
        others = [name for name in self.checkpoint.tensors if name not in self.targets]
        like = f" It has {listing(others, 3)}, which out lacks." if others else ""
        return LayoutError(
            f"{self.checkpoint.path} has no {listing(names)}.{like} To keep what out has there, give it to skip="
        )

    def narrowed(self) -> Checkpoint:
        whole = self.checkpoint
        tensors = {name: whole.tensors[name] for name in (whole.tensors if self.table is None else self.table)}
        return replace(
            whole, tensors=tensors, values={name: whole.values[name] for name in whole.values.keys() & self.asked}
        )

    def chosen(self, placed: list[Placed]) -> list[Placed]:
        return [entry for entry in placed if entry.name in self.targets or entry.name in self.asked]

    def warn_of_unasked(self, placed: Sequence[Placed]) -> None:
        used = self.asked | {entry.tensor.name for entry in placed}
        own = [name for name in (*self.checkpoint.tensors, *self.checkpoint.values) if name not in used]
        for theirs in self.group.share_distinct(own).values:
            unused = set(theirs or ())
            own = [name for name in own if name in unused]
        if own:
            warnings.warn(f"out has no place for {listing(own)}; skip= leaves them out without a word", stacklevel=3)

    def _plain_values(self, loaded: Mapping[str, Any]) -> dict[str, Any]:
        found = {name: trees.unflatten(node, loaded, keys) for name, (keys, node) in self.parts.items()}
        return {name: value for name, value in found.items() if value is not trees.ABSENT}

    def result(self, arrays: Mapping[str, Array], values: Mapping[str, Any]) -> Any:
        state = self.state
        example: Any = next(iter(state.tensors.values()), None)
        device = device_of(example._local_tensor if is_dtensor(example) else example)
        new = {name: deliver(array, device) for name, array in arrays.items() if name not in self.targets}
        new |= {name: arrays[name] for name, (_, node) in self.parts.items() if node == trees.SCALAR and name in arrays}
        leaves = state.tensors | state.values | state.per_rank
        for name, stored in self._plain_values({**new, **values}).items():
            if name in state.per_rank:
                _restore(state.per_rank[name], stored.value if isinstance(stored, per_rank.PerRank) else stored)
            else:
                leaves[name] = state.replaced(name, stored)
        return state.rebuild(leaves | {name: target.finish() for name, target in self.targets.items()})


def _restore(mark: per_rank.PerRank, value: Any) -> None:
    if stateful.is_stateful(mark.value):
        mark.value.load_state_dict(value)
    else:
        mark.value = value


def _is_hollow(value: Any) -> bool:
    """Whether it is only empty containers, which other formats do not store."""
    return all(isinstance(node, dict | list | tuple) for _, node in trees.walk(value))


def request_for(dst: Spec, out: Any, skip: Skip, group: Group) -> Request:
    out = {} if out is None else out
    is_flat = isinstance(out, Mapping) and all(type(name) is str for name in out)
    if is_flat and all(map(shards.is_plain_array, out.values())):
        return Request(dst, out, skip, group)
    return StateRequest(dst, out, skip, group)
