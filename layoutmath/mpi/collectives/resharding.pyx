"""Plans as exchanges: one tensor's for `reshard` and `prepare`, or many tensors' together."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from layoutmath.core.arrays cimport as_dtype
from layoutmath.mpi.collectives.pieces cimport PeerBoxes, pieces_of
from layoutmath.mpi.collectives.prepared cimport Reshard
from layoutmath.mpi.engine.arguments cimport with_shape
from layoutmath.mpi.engine.exchange cimport Engine, Exchange
from layoutmath.mpi.engine.steps cimport Absent, Receive, Spec, Step, direct, whole

from layoutmath.core.checks import as_ints
from layoutmath.core.libraries import device_for_dtype
from layoutmath.core.plan import plan as make_plan
from layoutmath.distributed import gaps
from layoutmath.distributed.calls import Call
from layoutmath.distributed.model_moves import wire_dtype
from layoutmath.distributed.partial_values import with_reduction
from layoutmath.mpi.collectives.group import MpiGroup
from layoutmath.mpi.collectives.partial_values import Reduced, UnevenSums, reduce_together
from layoutmath.mpi.collectives.tiles import in_tiles
from layoutmath.mpi.engine.arguments import check_reduction
from layoutmath.mpi.engine.steps import STEP_STAGING, slab

cnp.import_array()


@cython.final
cdef class PlannedTensor:
    """One tensor of an exchange. `local` and `out` are what errors call its shards. With `dst_dtype`, it is cast."""

    cdef object plan
    cdef str local, out
    cdef cnp.dtype dtype, dst_dtype, wire_dtype

    def __cinit__(self, plan, cnp.dtype dtype not None, str local="local", str out="out", cnp.dtype dst_dtype=None):
        self.plan, self.local, self.out = plan, local, out
        self.dtype = self.dst_dtype = self.wire_dtype = dtype
        if dst_dtype is not None and dst_dtype != dtype:
            self.dst_dtype, self.wire_dtype = dst_dtype, wire_dtype(dtype, dst_dtype, plan.reduce is not None)

    cdef object spec(self, str name, str side, layout, shape, cnp.dtype dtype, int rank):
        if rank not in layout.mesh:
            return Absent(f"{name} must be None on a rank that is outside the mesh of {side}")
        return Spec(name, layout.local_shape(shape, rank), dtype, None if dtype == self.wire_dtype else self.wire_dtype)


@cython.final
cdef class Streams:
    """What one rank does for the tensors of an exchange. All that they copy to one peer is one stream."""

    cdef int rank
    cdef list inputs, outputs
    cdef dict sends, receives  # regions by peer
    cdef list zeroed, staying
    cdef dict fused  # the tensors that are reduced together, by their `fusion_key`
    cdef object uneven  # the `UnevenSums`, if there are any
    cdef dict pieces  # by the plan's id, since equal layouts share a plan
    cdef bint in_place

    def __cinit__(self, int rank):
        self.rank, self.in_place = rank, True
        self.inputs, self.outputs, self.zeroed, self.staying = [], [], [], []
        self.sends, self.receives, self.fused, self.pieces = {}, {}, {}, {}

    cdef int add(self, PlannedTensor tensor, Py_ssize_t src, Py_ssize_t dst) except -1:
        """Add a tensor, whose shards are the buffers `src` and `dst`."""
        plan = tensor.plan
        output = tensor.spec(tensor.out, "dst", plan.dst, plan.dst_shape, tensor.dst_dtype, self.rank)
        self.inputs.append(tensor.spec(tensor.local, "src", plan.src, plan.shape, tensor.dtype, self.rank))
        self.outputs.append(output)
        pieces = self.pieces.get(id(plan))
        if pieces is None:
            pieces = self.pieces[id(plan)] = pieces_of(plan, self.rank)
        outgoing, incoming = pieces
        cdef bint refreshes_ghosts = plan._refreshes_ghosts
        self.in_place &= refreshes_ghosts and tensor.dst_dtype is tensor.dtype
        if type(output) is Spec:
            self.zero_gaps(plan, output, dst, incoming)
        if plan.reduce is None:
            if swaps_last_dim(plan._axes):
                outgoing, incoming = in_tiles(outgoing, self.rank), in_tiles(incoming, self.rank)
            self.add_copies(outgoing, incoming, src, dst, tensor.wire_dtype.itemsize, refreshes_ghosts)
        else:
            check_reduction(tensor.dtype, plan.reduce, "the op of src", tensor.local)
            self.add_reduction(Reduced(plan, tensor.dtype, src, dst))
        return 0

    cdef int zero_gaps(self, plan, Spec output, Py_ssize_t dst, list incoming) except -1:
        size = sum([(<PeerBoxes>piece).size for piece in incoming])
        slabs = gaps.unfilled(plan, output.shape, [(<PeerBoxes>piece).boxes for piece in incoming], size)
        if slabs is None:
            self.zeroed.append(whole(dst, output))
            self.in_place = False  # a shard that is zeroed whole would lose its own elements
        else:
            self.zeroed += [slab(dst, output, *each) for each in slabs]
        return 0

    cdef int add_copies(
        self, list outgoing, list incoming, Py_ssize_t src, Py_ssize_t dst, int64_t itemsize, bint refreshes_ghosts
    ) except -1:
        cdef PeerBoxes piece, owned
        for piece in outgoing:
            if piece.peer != self.rank:
                self.sends.setdefault(piece.peer, []).append(piece.region(src, itemsize))
        for piece in incoming:
            if piece.peer == self.rank and refreshes_ghosts:
                is_owned = gaps.stays(piece.boxes)
                owned, piece = piece.only(is_owned), piece.only(~is_owned)
                self.staying.append(
                    Receive([self.rank], [owned.region(dst, itemsize)], [owned.region(src, itemsize)], stays=True)
                )
            if piece.peer == self.rank:
                self.sends.setdefault(self.rank, []).append(piece.region(src, itemsize))
            self.receives.setdefault(piece.peer, []).append(piece.region(dst, itemsize))
        return 0

    cdef int add_reduction(self, reduced) except -1:
        if reduced.plan.terms is None:
            self.uneven = self.uneven or UnevenSums(self.rank)
            self.uneven.add(reduced, self.sends, self.receives)
        else:
            self.fused.setdefault(reduced.fusion_key(), []).append(reduced)
        return 0

    cdef list steps(self, routes):
        cdef Step copies = direct(self.rank, self.sends, self.receives)
        cdef list steps = [Step((), [Receive((), self.zeroed)])] if self.zeroed else []
        steps.append(Step(copies.sends, copies.receives + self.staying))
        for group in self.fused.values():
            steps += reduce_together(routes, self.rank, group)
        return steps


cdef inline bint swaps_last_dim(tuple axes) except -1:
    cdef Py_ssize_t last = len(axes) - 1
    return last > 0 and axes[last] != last


def plan_nodes(Engine engine not None):
    """The `nodes=` for a plan, so that it prefers senders on the receiver's node."""
    return engine.topology.node_of if 1 < len(engine.topology.nodes) < engine.size else None


cpdef Exchange build(Engine engine, call, tensors, staging=STEP_STAGING, digest=None):
    """An exchange with an input and an output for each tensor, None where this rank is outside the mesh.

    `staging` caps the bytes set aside for messages, and must be the same on all ranks.
    """
    cdef Streams streams = Streams(engine.rank)
    cdef Py_ssize_t index, count = len(tensors)
    for index in range(count):
        streams.add(tensors[index], index, count + index)
    steps = streams.steps(engine.routes)
    cdef Exchange exchange = Exchange(
        engine, call, streams.inputs, streams.outputs, steps, streams.in_place, staging, digest
    )
    exchange.epilogue = streams.uneven or None
    return exchange


@cython.final
cdef class Resharder:
    """The options of `reshard` or `prepare` but for the shape, checked. Nothing here communicates."""

    def __cinit__(self, Engine engine not None, dtype, src, dst, op, over, axes):
        group = MpiGroup(engine)
        group.check_layout(src, "src")
        group.check_layout(dst, "dst")
        self.device, self.dtype = device_for_dtype(dtype), as_dtype(dtype, "dtype")
        self.axes = None if axes is None else as_ints(axes, "axes", -64)
        if op is not None:
            check_reduction(self.dtype, op, "reduce", "local")
        self.src, self.dst, self.nodes = with_reduction(src, op, over), dst, plan_nodes(engine)
        self.fields = ("dtype", self.dtype), ("reduce", op), ("src", self.src), ("dst", dst), ("axes", self.axes)
        self.digest = Call("reshard", self.fields).digest()

    cdef Reshard plan(self, Engine engine, tuple shape):
        tensor = PlannedTensor(make_plan(shape, self.src, self.dst, axes=self.axes, nodes=self.nodes), self.dtype)
        call = Call("reshard", (("shape", shape),) + self.fields)
        return Reshard(build(engine, call, (tensor,), STEP_STAGING, with_shape(self.digest, shape)), self.device)
