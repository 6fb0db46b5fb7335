"""A communicator's groups: those with names, and those along the axes of meshes."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from layoutmath.core.checks import as_ints
from layoutmath.core.mesh import Mesh
from layoutmath.distributed.calls import REFUSAL, Call, digest_of
from layoutmath.errors import LayoutError
from layoutmath.mpi.collectives.group import MpiGroup
from layoutmath.mpi.engine.arguments import read_axis_names
from layoutmath.mpi.engine.duplicates import making_communicators
from layoutmath.mpi.engine.transport import GROUP_TAG
from layoutmath.mpi.engine.waiting import abandoned, wait_for


class Groups:
    """`wrap` makes a `Communicator` of an mpi4py one, with the settings of `parent`."""

    def __init__(self, parent: MpiGroup, timeout: float | None, wrap: Callable[[MPI.Intracomm], Any]) -> None:
        self._parent, self._engine = parent, parent.engine
        self._timeout, self._wrap = timeout, wrap
        self._named: dict[str, tuple[tuple[int, ...], Any]] = {}
        self._by_axes: dict[tuple[Mesh, tuple[str, ...]], Any] = {}
        self._by_ranks: dict[tuple[int, ...], Any] = {}  # different meshes often give the same group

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

    def along(self, mesh: Mesh, axes: Any) -> Any:
        engine = self._engine
        if isinstance(mesh, Mesh) and mesh.size < engine.size:  # the other ranks may be elsewhere, and get no say
            self._parent.check_members(mesh.ranks, "mesh")
            if engine.rank not in mesh:
                mesh.along(axes, mesh.ranks[0])
                return None
            names = read_axis_names(axes, "axes")
            return self._cached(mesh, names) or self._add(mesh, names, tuple(mesh.along(names, engine.rank).ranks))

        try:
            group = self._cached(mesh, read_axis_names(axes, "axes"))
        except TypeError:
            group = None
        if group is not None:
            return group
        with engine.checking("along"):
            if not isinstance(mesh, Mesh):
                raise TypeError(f"mesh must be a Mesh, not {type(mesh).__name__}")
            self._parent.check_members(mesh.ranks, "mesh")
            names = read_axis_names(axes, "axes")
            ranks = tuple(mesh.along(names, engine.rank).ranks)
        engine.check(Call("along", (("mesh", repr(mesh)), ("axes", names))))
        return self._add(mesh, names, ranks)

    def free_all(self) -> None:
        for group in (*(entry[1] for entry in self._named.values()), *self._by_ranks.values()):
            if group is not None:
                group.free()
        self._named, self._by_axes, self._by_ranks = {}, {}, {}

    def _cached(self, mesh: Mesh, names: tuple[str, ...]) -> Any:
        group = self._by_axes.get((mesh, names))
        if group is not None and not group._engine.comm:  # freed by its user
            return self._add(mesh, names, tuple(mesh.along(names, self._engine.rank).ranks))
        return group

    def _add(self, mesh: Mesh, names: tuple[str, ...], ranks: tuple[int, ...]) -> Any:
        if ranks not in self._by_ranks or not self._by_ranks[ranks]._engine.comm:
            self._meet(ranks)
            self._by_ranks[ranks] = self._make(ranks)
        group = self._by_axes[mesh, names] = self._by_ranks[ranks]
        return group

    def _meet(self, ranks: tuple[int, ...]) -> None:
        """A consistency check among `ranks` alone, since MPI's wait for a group's members has no timeout."""
        engine = self._engine
        if not engine.comm:
            raise LayoutError("this communicator has been freed")
        place, who = ranks.index(engine.rank), f"along on rank {engine.rank}"
        digest, heard = np.array([digest_of(str(ranks))], np.uint64), np.empty(1, np.uint64)
        for bit in range((len(ranks) - 1).bit_length()):
            before, after = (ranks[(place + shift) % len(ranks)] for shift in (-(1 << bit), 1 << bit))
            sent = engine.comm.Isend(digest, after, GROUP_TAG)
            try:
                wait_for(engine.comm.Irecv(heard, before, GROUP_TAG), self._timeout, who, f"rank {before}")
                wait_for(sent, self._timeout, who, f"rank {after}")
            except BaseException as error:
                abandoned.append((sent, engine))
                engine.cut_short("along", error)
                raise
            if heard != digest:
                digest[0] = REFUSAL
        if digest == REFUSAL:
            raise LayoutError("along: the members of this group differ on its ranks; pass the same mesh and axes")

    def _make(self, ranks: tuple[int, ...]) -> Any:
        """Only `ranks` take part."""
        everyone = self._engine.comm.Get_group()
        members = everyone.Incl(ranks)
        try:
            with making_communicators():
                comm = self._engine.comm.Create_group(members, GROUP_TAG)  # Open MPI sends messages with this tag
        finally:
            members.Free()
            everyone.Free()
        try:
            return self._wrap(comm)
        finally:
            comm.Free()
