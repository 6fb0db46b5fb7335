"""The public calls. Each hands its arguments straight on: to the engine now, or to its thread for later."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, final

from mpi4py import MPI

from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.distributed import background
from layoutmath.distributed.calls import Call
from layoutmath.distributed.model_moves import STAGING_BYTES
from layoutmath.errors import LayoutError
from layoutmath.models.tables import Layouts, Shapes
from layoutmath.mpi.collectives import movement, rank_lists, replicas, whole_models
from layoutmath.mpi.collectives.entries import all_reduce, move, prepare, reduction, reshard
from layoutmath.mpi.collectives.group import MpiGroup
from layoutmath.mpi.collectives.prepared import Reshard
from layoutmath.mpi.engine import duplicates, waiting
from layoutmath.mpi.groups import Groups
from layoutmath.mpi.startup import Settings, read_comm, start

Buckets = float | Sequence[int] | None

_BARRIER = Call("barrier")


@final
class Communicator:
    """Collectives on arrays of any library, among the ranks of an mpi4py communicator or of the job.

    All ranks make it together, and then make the same calls in the same order. If they do not, or one rank's argument
    is bad, all raise the same `LayoutError`, nothing is written, and the communicator stays usable. An uncaught
    exception on one rank ends the whole job.

    - `timeout`: the seconds that a call may wait without progress before it raises `TimeoutError`.
    - `shared_memory`: False keeps a node's ranks from using a window, as does `LAYOUTMATH_SHARED_MEMORY=0`.
    - `bucket_mb`: how much of a list or dict travels together; a number, or a dict by the collective's name.
    - `message_bytes`: the most bytes in one MPI message.

    Wherever `x` is "arrays", it is an array or a Python value, or nested lists, tuples and dicts of them, and
    the result has the same form.
    `out=` receives the result, and may be the input. `async_op=True` returns a `Handle` at once. `buckets=` is a size
    in MB, or the indices at which to start a new bucket, or False to go array by array.

    >>> import numpy as np
    >>> from layoutmath.mpi import Communicator
    >>> comm = Communicator()
    >>> comm.rank, comm.size
    (0, 1)
    >>> comm.all_reduce({"loss": np.array([0.5])}, op="mean")
    {'loss': array([0.5])}
    """

    def __init__(
        self,
        comm: MPI.Intracomm | None = None,
        *,
        timeout: float | None = None,
        shared_memory: bool | None = None,
        bucket_mb: float | Mapping[str, float] = 64,
        message_bytes: int | None = None,
    ) -> None:
        self._mpi_comm = read_comm(comm)
        given = Settings(timeout, shared_memory, bucket_mb, message_bytes)
        self._engine, self._point_to_point, settings = start(self._mpi_comm, given)
        self._group = MpiGroup(self._engine)
        self._groups = Groups(self._group, settings.timeout, lambda comm: Communicator(comm, **settings._asdict()))

    def __del__(self) -> None:
        if hasattr(self, "_engine"):  # the cache refers back to the engine; without it, all is freed at once
            self._engine.forget()

    def __repr__(self) -> str:
        return f"<Communicator: rank {self.rank} of {self.size}>"

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._engine.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._engine.size

    @property
    def mpi_comm(self) -> MPI.Intracomm:
        """The mpi4py communicator of these ranks, for calls of your own. Ours use a duplicate, and never meet them."""
        if self._mpi_comm is None:
            raise LayoutError("this communicator has been freed")
        comm: MPI.Intracomm = self._mpi_comm
        return comm

    @property
    def nodes(self) -> tuple[int, ...]:
        """The node of each rank. Nodes are numbered from 0, in the order of their first ranks."""
        return self._engine.topology.node_of

    @property
    def shared_memory(self) -> bool | None:
        """Whether ranks of one node exchange data through a window; None until the first collective settles it."""
        return None if self._engine.routes is None else len(self._engine.routes.nodes) < self.size

    # Resharding

    def reshard(
        self,
        local: Any,
        shape: Sequence[int],
        src: Layout,
        dst: Layout,
        *,
        dtype: Any = None,
        reduce: str | None = None,
        over: str | Sequence[str] | None = None,
        axes: Sequence[int] | None = None,
        out: Any = None,
        async_op: bool = False,
    ) -> Any:
        """This rank's shard under `dst` of a tensor of `shape`, from its shard `local` under `src`.

        A rank outside the mesh of `src` passes None and `dtype=`, and one outside the mesh of `dst` gets None. With
        `reduce=`, an op, the copies in `src` are terms: along all axes that hold copies, or those in `over`. With
        `axes=`, the tensor is transposed on the way, and `dst` describes the transposed one.

        >>> import numpy as np, layoutmath as lm
        >>> mesh = lm.Mesh({"tp": 1})
        >>> Communicator().reshard(np.ones((2, 1)), (2, 1), lm.Layout(mesh, ("tp",)), lm.Layout(mesh), axes=(1, 0))
        array([[1., 1.]])
        """
        if async_op:
            shape, axes = background.snapshot_numbers(shape), background.snapshot_numbers(axes)
        return self._engine.call(async_op, reshard, local, out, shape, dtype, src, dst, reduce, over, axes)

    def prepare(
        self,
        shape: Sequence[int],
        dtype: Any,
        src: Layout,
        dst: Layout,
        *,
        reduce: str | None = None,
        over: str | Sequence[str] | None = None,
        axes: Sequence[int] | None = None,
    ) -> Reshard:
        """Check and plan a `reshard` once, on all ranks together, to run it many times.

        >>> import numpy as np, layoutmath as lm
        >>> mesh = lm.Mesh({"tp": 1})
        >>> move = Communicator().prepare((3,), "float64", lm.Layout(mesh, ("tp",)), lm.Layout(mesh))
        >>> move(np.ones(3), out=np.empty(3))
        array([1., 1., 1.])
        """
        return prepare(self._engine, shape, dtype, src, dst, reduce, over, axes)

    def prepare_model(
        self,
        shapes: Shapes,
        dtypes: Any,
        src: Layouts,
        dst: Layouts,
        *,
        axes: Mapping[str, Sequence[int]] | None = None,
        staging_bytes: int = STAGING_BYTES,
        dst_dtypes: Any = None,
    ) -> whole_models.ModelReshard:
        """`prepare` for a dict of tensors, with the arguments of `layoutmath.models.plan_model`.

        All that goes to one rank is one stream of messages, for which at most `staging_bytes` are set aside.
        `dst_dtypes` casts on the way: one dtype for all floats of 16 bits or more, or a dict for some names.

        >>> import numpy as np, layoutmath as lm
        >>> whole = lm.Layout(lm.Mesh({}))
        >>> Communicator().prepare_model({"w": (2, 1)}, "f8", whole, whole, axes={"w": (1, 0)})({"w": np.ones((2, 1))})
        {'w': array([[1., 1.]])}
        """
        return whole_models.prepare(self._group, shapes, dtypes, src, dst, axes, staging_bytes, dst_dtypes)

    # Copies

    def broadcast_copies(
        self,
        shards: Mapping[str, Any],
        shapes: Shapes,
        dtypes: Any,
        layouts: Layouts,
        *,
        out: Mapping[str, Any] | None = None,
        async_op: bool = False,
    ) -> Any:
        """All of this rank's shards by name, each with the bits that its keeper passes.

        The keepers are `layoutmath.models.choose_keepers(shapes, dtypes, layouts)`. A rank's `shards` need only have
        what it keeps; its other shards are not read. `out=shards` fills them in place.

        >>> import numpy as np, layoutmath as lm
        >>> Communicator().broadcast_copies({"w": np.ones(2)}, {"w": (2,)}, "float64", lm.Layout(lm.Mesh({"dp": 1})))
        {'w': array([1., 1.])}
        """
        return self._engine.call(async_op, replicas.broadcast, shards, out, shapes, dtypes, layouts)

    def gather_whole(
        self,
        local: Any,
        shape: Sequence[int],
        layout: Layout,
        *,
        root: int | None = None,
        dtype: Any = None,
        out: Any = None,
        async_op: bool = False,
    ) -> Any:
        """The whole tensor from its shards, in one exchange: on all ranks, or on `root` alone and None on the others.

        This is a `reshard`, so a rank outside the layout's mesh passes None and `dtype=`.

        >>> import numpy as np, layoutmath as lm
        >>> Communicator().gather_whole(np.arange(4), (2, 2), lm.Layout(lm.Mesh({"dp": 1}), flat="dp"), root=0).tolist()
        [[0, 1], [2, 3]]
        """
        return self._engine.call(async_op, replicas.gather_whole, local, out, shape, dtype, layout, root)

    # Reducing

    def all_reduce(
        self, x: Any, *, op: str = "sum", out: Any = None, buckets: Buckets = None, async_op: bool = False
    ) -> Any:
        """The "sum", "mean", "max", "min" or "prod" of all ranks' arrays, with the same bits on every rank.

        >>> import numpy as np
        >>> Communicator().all_reduce([np.array([1, 2]), np.array([0.5])], op="max")
        [array([1, 2]), array([0.5])]
        """
        if async_op:
            return self._engine.submit(all_reduce, self._engine, x, op, out, buckets)
        return all_reduce(self._engine, x, op, out, buckets)

    def reduce(
        self,
        x: Any,
        *,
        op: str = "sum",
        root: int = 0,
        out: Any = None,
        buckets: Buckets = None,
        async_op: bool = False,
    ) -> Any:
        """What `all_reduce` gives, on `root` alone. The other ranks get None, and their `out` is ignored.

        >>> import numpy as np
        >>> Communicator().reduce(np.array([1, 2]), root=0)
        array([1, 2])
        """
        return self._engine.call(async_op, reduction, "reduce", x, op, out, buckets, root, None)

    def reduce_scatter(
        self,
        x: Any,
        *,
        op: str = "sum",
        axis: int | None = 0,
        counts: Sequence[int] | None = None,
        displs: Sequence[int] | None = None,
        out: Any = None,
        buckets: Buckets = None,
        async_op: bool = False,
    ) -> Any:
        """This rank's share along `axis` of what `all_reduce` gives.

        Rank `r` gets `counts[r]` indices from `displs[r]` on. By default the shares are equal and follow each other.
        With `axis=None`, the arrays of `x` are flattened and laid end to end, and the result is one share of that.

        >>> import numpy as np
        >>> Communicator().reduce_scatter(np.arange(5), counts=[2], displs=[3])
        array([3, 4])
        """
        shares = axis, counts, displs
        if async_op:
            shares = axis, background.snapshot_numbers(counts), background.snapshot_numbers(displs)
        return self._engine.call(async_op, reduction, "reduce_scatter", x, op, out, buckets, None, shares)

    # Moving

    def broadcast(
        self, x: Any = None, *, root: int = 0, out: Any = None, buckets: Buckets = None, async_op: bool = False
    ) -> Any:
        """The arrays of `root`, on all ranks. The others' `x` is ignored. Without `out`, the root gets `x` itself.

        >>> import numpy as np
        >>> Communicator().broadcast({"step": np.array(7)})
        {'step': array(7)}
        """
        return self._engine.call(async_op, move, "broadcast", movement.broadcast, x, out, (root, buckets))

    def all_gather(
        self, x: Any, *, axis: int | None = None, out: Any = None, buckets: Buckets = None, async_op: bool = False
    ) -> Any:
        """A list of every rank's arrays, whose shapes may differ; or, with `axis`, each array joined along it.

        >>> import numpy as np
        >>> Communicator().all_gather(np.array([1, 2]))
        [array([1, 2])]
        >>> Communicator().all_gather(np.array([1, 2]), axis=0)
        array([1, 2])
        """
        return self._engine.call(
            async_op, move, "all_gather", movement.gather, x, out, ("all_gather", None, axis, buckets)
        )

    def gather(self, x: Any, *, root: int = 0, axis: int | None = None, out: Any = None, async_op: bool = False) -> Any:
        """What `all_gather` gives, on `root` alone. The other ranks get None, and their `out` is ignored.

        >>> import numpy as np
        >>> Communicator().gather(np.array([1, 2]), root=0)
        [array([1, 2])]
        """
        return self._engine.call(async_op, move, "gather", movement.gather, x, out, ("gather", root, axis, None))

    def scatter(
        self,
        x: Any = None,
        *,
        root: int = 0,
        axis: int = 0,
        counts: Sequence[int] | None = None,
        out: Any = None,
        async_op: bool = False,
    ) -> Any:
        """This rank's entry of the list `x` of `root`; or, if that is one array, its share along `axis`.

        The shares are equal, or of the lengths in `counts`. Only the root's `x` and `axis` are read, and the other
        ranks need not pass `counts`.

        >>> import numpy as np
        >>> Communicator().scatter([np.array([1, 2])])
        array([1, 2])
        """
        counts = background.snapshot_numbers(counts) if async_op else counts
        return self._engine.call(async_op, move, "scatter", movement.scatter, x, out, (root, axis, counts))

    def all_to_all(self, x: Sequence[Any], *, out: Sequence[Any] | None = None, async_op: bool = False) -> Any:
        """Send `x[r]`, of any shape, to each rank `r`, and return the list of what each has sent to this one.

        >>> import numpy as np
        >>> Communicator().all_to_all([np.array([1, 2])])
        [array([1, 2])]
        """
        return self._engine.call(async_op, move, "all_to_all", rank_lists.all_to_all, x, out, ())

    def barrier(self, *, async_op: bool = False) -> Any:
        """Wait until all ranks have come this far.

        >>> Communicator().barrier()
        """
        return self._engine.call(async_op, type(self._engine).check, _BARRIER)

    def send(self, x: Any, dest: int, *, tag: int = 0, async_op: bool = False) -> Any:
        """Send arrays to the rank `dest`. This may wait until they are received, unless `dest` is this rank.

        >>> import numpy as np
        >>> comm = Communicator()
        >>> comm.send((np.array([1, 2]), np.array(0.5)), 0, tag=3)
        >>> comm.recv(0, tag=3)
        (array([1, 2]), array(0.5))
        """
        return self._point_to_point.send(x, dest, tag, async_op)

    def recv(self, source: int, *, tag: int = 0, out: Any = None, async_op: bool = False) -> Any:
        """The next arrays that the rank `source` has sent with this tag.

        >>> import numpy as np
        >>> comm = Communicator()
        >>> coming = comm.recv(0, async_op=True)
        >>> comm.send(np.array([1, 2]), 0)
        >>> coming.wait()
        array([1, 2])
        """
        return self._point_to_point.recv(source, tag, out, async_op)

    # Groups

    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """A new communicator of the ranks that pass this `color`, in the order of their `key`s and then of their ranks.

        All ranks call it together. One that passes None, or `MPI.UNDEFINED`, gets None.

        >>> comm = Communicator()
        >>> comm.split(comm.rank % 2)
        <Communicator: rank 0 of 1>
        """
        group: Communicator | None = self._groups.split(color, key)
        return group

    def create_group(self, name: str, ranks: Sequence[int]) -> "Communicator | None":
        """Make a named group, on all ranks together. Its rank `i` is `ranks[i]`, and ranks outside it get None.

        >>> Communicator().create_group("first", [0])
        <Communicator: rank 0 of 1>
        """
        group: Communicator | None = self._groups.create(name, ranks)
        return group

    def group(self, name: str) -> "Communicator | None":
        """The group of that name, or None if this rank is outside it. "world" is this communicator.

        >>> comm = Communicator()
        >>> comm.group("world") is comm
        True
        """
        return self if name == "world" else self._groups.find(name)

    @property
    def groups(self) -> dict[str, tuple[int, ...]]:
        """The ranks of each named group."""
        return self._groups.listing()

    def free_group(self, name: str) -> None:
        """Free a named group, on all ranks together.

        >>> comm = Communicator()
        >>> group = comm.create_group("first", [0])
        >>> comm.free_group("first")
        >>> comm.groups
        {'world': (0,)}
        """
        self._groups.free(name)

    def along(self, mesh: Mesh, axes: str | Sequence[str]) -> "Communicator | None":
        """The group of the ranks that differ from this one only along `axes`; None if this rank is outside `mesh`.

        The mesh's ranks make the first call together. Later ones find the group in a cache, without communicating.

        >>> import layoutmath as lm
        >>> Communicator().along(lm.Mesh({"dp": 1, "tp": 1}), "tp")
        <Communicator: rank 0 of 1>
        """
        group: Communicator | None = self._groups.along(mesh, axes)
        return group

    # Ending

    def free(self) -> None:
        """Release the communicator, its window and its groups now, on all ranks, and not when it is collected.

        MPI gets its own communicator back a little later, so that no stray message can reach the next one.

        >>> Communicator().free()
        """
        self._engine.close()
        self._point_to_point.close()
        self._groups.free_all()
        self._mpi_comm = None
        duplicates.give_back()

    def abort(self, status: int = 1) -> NoReturn:
        """End every rank of the job with this exit status. One rank is enough to call it.

        >>> import numpy as np
        >>> comm, loss = Communicator(), 0.5
        >>> if not np.isfinite(loss):
        ...     comm.abort(3)
        """
        waiting.abort(status)
