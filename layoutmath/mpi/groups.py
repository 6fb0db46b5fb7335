"""A communicator's groups: those with names, those split off, and those along the axes of meshes."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from layoutmath.core.checks import as_int, as_ints
from layoutmath.core.mesh import Mesh
from layoutmath.distributed.calls import REFUSAL, Call, Refusal
from layoutmath.errors import LayoutError
from layoutmath.mpi.collectives.group import MpiGroup
from layoutmath.mpi.engine.arguments import read_axis_names
from layoutmath.mpi.engine.duplicates import Duplicate, making_communicators
from layoutmath.mpi.engine.transport import GROUP_TAG
from layoutmath.mpi.engine.waiting import abandoned, wait_for
from layoutmath.mpi.standoffs import StandoffWatch


class Groups:
    """`wrap` makes a `Communicator` of an mpi4py one, with the settings of `parent`."""

    def __init__(self, parent: MpiGroup, timeout: float | None, wrap: Callable[[MPI.Intracomm], Any]) -> None:
        self._parent, self._engine = parent, parent.engine
        self._timeout, self._wrap = timeout, wrap
        self._named: dict[str, tuple[tuple[int, ...], Any]] = {}
        self._by_axes: dict[tuple[Mesh, tuple[str, ...]], Any] = {}
        self._by_ranks: dict[tuple[int, ...], Any] = {}  # different meshes often give the same group
        self._watch = StandoffWatch(parent.engine)

    def create(self, name: str, ranks: Sequence[int]) -> Any:
        with self._engine.checking("create_group"):
            if not isinstance(name, str):
                raise TypeError(f"name must be a string, not {type(name).__name__}")
            if name == "world" or name in self._named:
                raise LayoutError(f"there is a group named {name!r:.80} already; free it, or choose another name")
            ranks = as_ints(ranks, "ranks")
            if not ranks:
                raise LayoutError("ranks is empty, but a group needs a rank")
            self._parent.check_members(ranks, "ranks")
            rank, count = Counter(ranks).most_common(1)[0]
            if count > 1:
                raise LayoutError(f"ranks has rank {rank} {count} times, but may have each only once")
        self._engine.check(Call("create_group", (("name", repr(str(name))), ("ranks", ranks))))
        with self._engine.checking("create_group"):  # the ranks outside the group must hear of a failure too
            group = self._make(ranks) if self._engine.rank in ranks else None
        self._engine.check(Call("create_group"))
        self._named[name] = ranks, group
        return group

    def find(self, name: str) -> Any:
        if name not in self._named:
            raise LayoutError(f"there is no group named {name!r:.80}; the groups are {list(self.listing())!r:.200}")
        return self._named[name][1]

    def listing(self) -> dict[str, tuple[int, ...]]:
        return {"world": tuple(range(self._engine.size))} | {name: entry[0] for name, entry in self._named.items()}

    def free(self, name: str) -> None:
        with self._engine.checking("free_group"):
            if name == "world":
                raise LayoutError("the group 'world' is the communicator itself; call free()")
            group = self.find(name)
        self._engine.check(Call("free_group", (("name", repr(str(name))),)))
        del self._named[name]
        if group is not None:
            group.free()

    def split(self, color: Any, key: Any) -> Any:
        with self._engine.checking("split"):
            color = None if color is None or color == MPI.UNDEFINED else as_int(color, "color", 0)
            key = as_int(key, "key", -(2**62))
        self._engine.check(Call("split"))
        keys = {rank: theirs[1] for rank, theirs in enumerate(self._parent.share([color, key])) if theirs[0] == color}
        with self._parent.together("split"):
            return None if color is None else self._make(tuple(sorted(keys, key=keys.__getitem__)))

    def along(self, mesh: Mesh, axes: Any) -> Any:
        # A mesh that leaves ranks out gives them no say, since they may be busy elsewhere.
        is_part = isinstance(mesh, Mesh) and mesh.size < self._engine.size
        if is_part and self._engine.rank not in mesh:
            self._read_along(mesh, axes)
            return None
        try:
            names = self._read_along(mesh, axes)
        except (LayoutError, TypeError) as error:
            self._open_along(mesh, is_part, Refusal("along", error))
            raise
        if (mesh, names) not in self._by_axes:
            self._open_along(mesh, is_part, Call("along", (("mesh", repr(mesh)), ("axes", names))))
        elif self._by_axes[mesh, names]._engine.comm:
            self._watch.note_look_up()
            return self._by_axes[mesh, names]
        else:  # its members have freed it
            self._check_among(mesh.along(names, self._engine.rank).ranks, Call("along"))

        ranks = tuple(mesh.along(names, self._engine.rank).ranks)
        if ranks not in self._by_ranks or not self._by_ranks[ranks]._engine.comm:
            self._by_ranks[ranks] = self._make(ranks)
            self._watch.groups[ranks] = self._by_ranks[ranks]._engine
        group = self._by_axes[mesh, names] = self._by_ranks[ranks]
        return group

    def free_all(self) -> None:
        for group in (*(entry[1] for entry in self._named.values()), *self._by_ranks.values()):
            if group is not None:
                group.free()
        self._named, self._by_axes, self._by_ranks = {}, {}, {}
        self._watch.groups.clear()

    def _read_along(self, mesh: Mesh, axes: Any) -> tuple[str, ...]:
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a Mesh, not {type(mesh).__name__}")
        names = read_axis_names(axes, "axes")
        if (mesh, names) not in self._by_axes:
            self._parent.check_members(mesh.ranks, "mesh")
            mesh.along(names, mesh.ranks[0])
        return names

    def _open_along(self, mesh: Mesh, is_part: bool, own: Call | Refusal) -> None:
        """The consistency check of an `along` that the cache cannot answer."""
        engine = self._engine
        members = [rank for rank in mesh.ranks if rank < engine.size] if is_part else range(engine.size)
        with self._watch.waiting_for(members, own):
            if is_part:
                self._check_among(members, own)
            elif isinstance(own, Refusal):
                engine.refuse(own.name, own.error)
            else:
                engine.check(own)

    def _check_among(self, ranks: Sequence[int], own: Call | Refusal) -> None:
        """A consistency check of `ranks` alone. It raises on those that have no error of their own to raise."""
        engine, ranks = self._engine, sorted(ranks)
        if engine.unusable is not None:
            raise LayoutError(f"{own.name}: {engine.unusable}")
        place, who = ranks.index(engine.rank), f"{own.name} on rank {engine.rank}"
        digest = np.array([own.digest() if isinstance(own, Call) else REFUSAL], np.uint64)
        heard = np.empty(1, np.uint64)
        for bit in range((len(ranks) - 1).bit_length()):
            before, after = ranks[place - (1 << bit)], ranks[(place + (1 << bit)) % len(ranks)]
            sent = engine.comm.Isend(digest, after, GROUP_TAG)
            try:
                wait_for(engine.comm.Irecv(heard, before, GROUP_TAG), self._timeout, who, f"rank {before}")
                wait_for(sent, self._timeout, who, f"rank {after}")
            except BaseException as error:
                abandoned.append((sent, engine))
                engine.cut_short(own.name, error)
                raise
            if heard != digest:
                digest[0] = REFUSAL
        if digest == REFUSAL and isinstance(own, Call):
            raise LayoutError(
                f"{own.name}: the members of this group differ on its ranks, or one has a bad argument; "
                "pass the same mesh and axes"
            )

    def _make(self, ranks: tuple[int, ...]) -> Any:
        """Only `ranks` take part, and they have just passed a check.

        A rank that timed out in that check still counts as having passed it, and MPI's wait for a group's members has
        no timeout. So a second check shows that all are still here.
        """
        self._check_among(ranks, Call("making a group", (("ranks", ranks),)))
        everyone = self._engine.comm.Get_group()
        members = everyone.Incl(ranks)
        try:
            with making_communicators():
                comm = self._engine.comm.Create_group(members, GROUP_TAG)  # Open MPI sends messages with this tag
        finally:
            members.Free()
            everyone.Free()
        return self._wrap(Duplicate(comm))
