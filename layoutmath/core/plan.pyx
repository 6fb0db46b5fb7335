"""Plans: what must move between two layouts."""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t, uint64_t

from layoutmath.core.arrays cimport like
from layoutmath.core.checks cimport MAX_DIMS, MAX_SIZE, MAX_TABLE, as_sequence, int_tuple, read_int, read_ints
from layoutmath.core.indexing.geometry cimport Placement
from layoutmath.core.mesh cimport axis_names, position_of, rank_at
from layoutmath.core.planner.matching cimport Move, plan_part, prepare_move
from layoutmath.core.in_memory cimport assemble, read_shards
from layoutmath.core.transfers cimport Transfers
from layoutmath.core.indexing.vectors cimport MAX_ITEMS

import reprlib
from functools import partial

import numpy as np

from layoutmath.errors import LayoutError

cnp.import_array()


cdef Placement read_layout(object layout, str name):
    if not isinstance(layout, Placement) or (<Placement>layout).mesh is None:
        raise TypeError(f"{name} must be a Layout, not {type(layout).__name__} {layout!r:.80}")
    return <Placement>layout


cdef int read_axes(object axes, int ndim, int64_t* out) except -1:
    cdef int i, count = read_ints(axes, "axes", -MAX_SIZE, out, MAX_DIMS)
    cdef uint64_t seen = 0
    for i in range(count):
        if count != ndim or not 0 <= out[i] < ndim or seen >> out[i] & 1:
            break
        seen |= <uint64_t>1 << out[i]
    else:
        if count == ndim:
            return 0
    raise LayoutError(f"axes is {int_tuple(out, count)}, but must have each of the dims {tuple(range(ndim))} once")


cdef Placement with_terms(Placement layout, tuple over):
    for name in over:
        layout.mesh.axis(name)
        if name not in layout.copy_axes:
            raise LayoutError(f"over names axis {name!r}, but src holds copies only along {layout.copy_axes}")
    cdef Placement terms = Placement.__new__(Placement)
    terms.compile(layout.mesh, layout.dims, layout.flat, layout.index, over)
    return terms


cdef object read_nodes(object nodes, int64_t greatest):
    if greatest >= MAX_TABLE:
        raise LayoutError(f"nodes needs an entry for rank {greatest}, but the limit is {MAX_TABLE:,}; leave it out")
    used = as_sequence(nodes, "nodes")[:greatest + 1]
    try:
        table = np.array(used)
    except ValueError:  # ragged
        table = None
    if table is None or table.ndim != 1 or (table.size and table.dtype.kind not in "iu"):
        raise TypeError(f"nodes must hold one integer for each rank, not {reprlib.repr(nodes)}")
    if len(table) <= greatest:
        raise LayoutError(f"nodes has {len(table)} entries, but needs one for each rank from 0 to {greatest}")
    return table.astype(np.int64)


@cython.final
cdef class Plan:
    """What must move between two layouts. Make one with `plan`. It is lazy: a rank's part is computed when asked for.

    >>> import layoutmath as lm
    >>> mesh = lm.Mesh({"tp": 4})
    >>> lm.plan((8, 8), lm.Layout(mesh, ("tp",)), lm.Layout(mesh, (None, "tp"))).moved
    48
    """

    cdef Move move
    cdef readonly Placement src, dst
    cdef Placement senders  # src, with its terms if it has any
    cdef object over, nodes

    def __init__(self):
        raise TypeError("a Plan comes from layoutmath.plan(shape, src, dst)")

    cdef const Move* checked(self) except NULL:
        if self.senders is None:
            raise TypeError("a Plan comes from layoutmath.plan(shape, src, dst)")
        return &self.move

    cdef Transfers part(self, object rank, bint receiving):
        cdef const Move* move = self.checked()
        cdef int64_t number = read_int(rank, "rank", 0)
        if position_of(&move.dst.geometry.ranks, number) < 0 and position_of(&move.src.geometry.ranks, number) < 0:
            raise LayoutError(
                f"rank {number} is in neither mesh: src has ranks {reprlib.repr(self.src.mesh.listed)}"
                f" and dst has {reprlib.repr(self.dst.mesh.listed)}"
            )
        return plan_part(move, number, receiving)

    @property
    def shape(self):
        """The tensor's shape, as `src` sees it."""
        return int_tuple(self.move.src.shape, self.move.ndim)

    @property
    def dst_shape(self):
        """The tensor's shape as `dst` sees it, which differs if the plan transposes."""
        return int_tuple(self.move.dst.shape, self.move.ndim)

    @property
    def terms(self):
        """How many terms of each element a receiver gets: 1, unless the plan has `over=`."""
        geometry = self.checked().src.geometry
        return geometry.slots[geometry.terms].size if geometry.terms >= 0 else 1

    @property
    def moved(self):
        """The number of elements that cross between ranks, in all. This visits every transfer."""
        cdef const Move* move = self.checked()
        cdef Transfers transfers
        cdef int64_t position, crossing
        cdef Py_ssize_t i
        total = 0
        for position in range(move.dst.geometry.ranks.size):
            PyErr_CheckSignals()
            transfers, crossing = plan_part(move, rank_at(&move.dst.geometry.ranks, position), True), 0
            for i in range(transfers.count):
                if crossing >= MAX_SIZE:
                    total, crossing = total + <object>crossing, 0
                if transfers.entries[i].src != transfers.entries[i].dst:
                    crossing += transfers.entries[i].size
            total += <object>crossing
        return total

    def receives(self, rank):
        """The transfers that fill a rank's new shard, by sender, its copy to itself included.

        >>> import layoutmath as lm
        >>> src, dst = lm.Layout(lm.Mesh({"tp": 3}), ("tp",)), lm.Layout(lm.Mesh({"tp": 2}), ("tp",))
        >>> [(t.src, t.size) for t in lm.plan((6,), src, dst).receives(1)]
        [(1, 1), (2, 2)]
        """
        return self.part(rank, True)

    def sends(self, rank):
        """The transfers that a rank's old shard serves, by receiver, its copy to itself included.

        >>> import layoutmath as lm
        >>> src, dst = lm.Layout(lm.Mesh({"tp": 3}), ("tp",)), lm.Layout(lm.Mesh({"tp": 2}), ("tp",))
        >>> [(t.dst, t.size) for t in lm.plan((6,), src, dst).sends(1)]
        [(0, 1), (1, 1)]
        """
        return self.part(rank, False)

    def apply(self, shards):
        """Run the plan in memory: new `{rank: array}` for `dst`, from `{rank: array}` for every rank of `src`.

        >>> import layoutmath as lm, numpy as np
        >>> src, dst = lm.Layout(lm.Mesh({"tp": 3}), ("tp",)), lm.Layout(lm.Mesh({"tp": 2}), ("tp",))
        >>> lm.plan((6,), src, dst).apply({rank: src.shard(np.arange(6), rank) for rank in range(3)})
        {0: array([0, 1, 2]), 1: array([3, 4, 5])}
        """
        cdef const Move* move = self.checked()
        if self.over:
            raise LayoutError(f"this plan has terms over {self.over}; reduce them with Communicator.reshard(reduce=)")
        if move.dst.geometry.ranks.size > MAX_ITEMS:
            raise LayoutError(
                f"dst has {move.dst.geometry.ranks.size:,} ranks, but apply() makes at most {MAX_ITEMS:,} shards;"
                " ask receives() for the ranks that you need"
            )
        sources = read_shards(move, shards)
        dtype, original = sources[self.src.mesh.listed[0]].dtype, next(iter(shards.values()))
        return {rank: like(assemble(move, rank, sources, dtype), original) for rank in self.dst.mesh.listed}

    def __reduce__(self):
        axes = int_tuple(self.checked().src.dims, self.move.ndim)
        options = dict(axes=axes, rotate=self.move.dealer.rotate, over=self.over or (), nodes=self.nodes)
        return partial(plan, self.shape, self.src, self.dst, **options), ()

    def __repr__(self):
        return f"<Plan for shape {self.shape} from {self.src} to {self.dst}>"


def plan(shape, src, dst, *, axes=None, rotate=0, over=(), nodes=None):
    """Plan the move of a tensor of this shape from one layout to another, on the same ranks or on others.

    A rank receives each element that it needs and lacks exactly once. Where several ranks hold a piece, its
    receivers are dealt among them in turn.

    axes: transpose on the way, as `numpy.transpose` does. `dst` then describes the transposed tensor.
    rotate: shift which holder is dealt to first. Give each tensor of a model its own value, to spread their bytes.
    over: axes along which the copies in `src` are terms of a reduction. A receiver then gets every term.
    nodes: the node of rank 0, 1, 2, ... A holder on the receiver's node is then preferred.

    >>> import layoutmath as lm
    >>> copies = lm.Layout(lm.Mesh({"dp": 2}))
    >>> halves = lm.Layout(lm.Mesh({"tp": 2}, ranks=[2, 3]), ("tp",))
    >>> [lm.plan((8,), copies, halves).receives(rank)[0] for rank in (2, 3)]
    [Transfer(src=0, dst=2, size=4), Transfer(src=1, dst=3, size=4)]
    """
    cdef int64_t lengths[MAX_DIMS]
    cdef int64_t order[MAX_DIMS]
    cdef int ndim = read_ints(shape, "shape", 0, lengths, MAX_DIMS)
    cdef Plan made = Plan.__new__(Plan)
    cdef Move* move = &made.move
    made.src = made.senders = read_layout(src, "src")
    made.dst = read_layout(dst, "dst")
    if axes is not None:
        read_axes(axes, ndim, order)
    if type(over) is not tuple or over:
        made.over = axis_names(over, "over")
        made.senders = with_terms(made.src, made.over)
    prepare_move(move, &made.senders.geometry, &made.dst.geometry, lengths, ndim, NULL if axes is None else order)
    move.dealer.rotate = read_int(rotate, "rotate", 0)
    move.dealer.same_ranks = made.src.mesh.lists_same_ranks(made.dst.mesh)
    if nodes is not None:
        made.nodes = read_nodes(nodes, max(made.src.mesh.order.greatest, made.dst.mesh.order.greatest))
        move.dealer.nodes = <const int64_t*>cnp.PyArray_DATA(made.nodes)
    return made
