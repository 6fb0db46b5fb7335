"""Plans: what must move between two layouts."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from layoutmath.core.algebra.collectives cimport collective_of
from layoutmath.core.algebra.traffic cimport busiest, moved_elements
from layoutmath.core.arrays cimport as_dtype, like
from layoutmath.core.checks cimport MAX_DIMS, MAX_SIZE, MAX_TABLE, as_sequence, int_tuple, read_int, read_ints
from layoutmath.core.in_memory cimport assemble, read_shards
from layoutmath.core.indexing.geometry cimport CompiledLayout
from layoutmath.core.indexing.shapes cimport VARIES
from layoutmath.core.indexing.vectors cimport MAX_ITEMS
from layoutmath.core.mesh cimport axis_names, position_of
from layoutmath.core.planner.matching cimport LayoutPair, pair_layouts, plan_part
from layoutmath.core.planner.partial_values cimport as_source, as_target, check_uneven_op, kept_axes, term_count
from layoutmath.core.transfers cimport Transfers

import reprlib
from functools import partial

import numpy as np

from layoutmath.core.values import Cost
from layoutmath.errors import LayoutError

cnp.import_array()


cdef CompiledLayout read_layout(object layout, str name):
    if not isinstance(layout, CompiledLayout) or (<CompiledLayout>layout).mesh is None:
        raise TypeError(f"{name} must be a Layout, not {type(layout).__name__} {layout!r:.80}")
    return <CompiledLayout>layout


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

    cdef LayoutPair pair
    cdef readonly CompiledLayout src, dst
    cdef CompiledLayout senders, receivers  # src and dst, as `partial_values.pyx` makes them
    cdef int64_t term_count
    cdef tuple over
    cdef object nodes

    def __init__(self):
        raise TypeError("a Plan comes from layoutmath.plan(shape, src, dst)")

    cdef const LayoutPair* checked(self) except NULL:
        if self.senders is None:
            raise TypeError("a Plan comes from layoutmath.plan(shape, src, dst)")
        return &self.pair

    cdef Transfers part(self, object rank, bint receiving):
        cdef const LayoutPair* pair = self.checked()
        cdef int64_t number = read_int(rank, "rank", 0)
        if position_of(&pair.dst.geometry.ranks, number) < 0 and position_of(&pair.src.geometry.ranks, number) < 0:
            raise LayoutError(
                f"rank {number} is in neither mesh: src has ranks {reprlib.repr(self.src.mesh.listed)}"
                f" and dst has {reprlib.repr(self.dst.mesh.listed)}"
            )
        return plan_part(pair, number, receiving)

    @property
    def shape(self):
        """The tensor's shape, as `src` sees it."""
        return int_tuple(self.pair.src.shape, self.pair.ndim)

    @property
    def dst_shape(self):
        """The tensor's shape as `dst` sees it, which differs if the plan transposes."""
        return int_tuple(self.pair.dst.shape, self.pair.ndim)

    @property
    def terms(self):
        """How many terms of each element a receiver gets and reduces: 1, unless `src` has partial values.

        It is None where elements have different numbers of terms, as when ghost cells are added to their owners.
        """
        self.checked()
        return None if self.term_count == VARIES else self.term_count

    @property
    def reduce(self):
        """The op that reduces the partial values of `src` on the way, or None if there are none to reduce."""
        return self.src.op if self.checked().src.geometry.partial else None

    @property
    def _reduced_axes(self):
        self.checked()
        return self.senders.partial_axes

    @property
    def _axes(self):
        return int_tuple(self.checked().src.dims, self.pair.ndim)

    @property
    def _refreshes_ghosts(self):
        """Whether this is a halo exchange: every element that a rank owns stays where it is."""
        is_transposed = self._axes != tuple(range(self.pair.ndim))
        return self.src.geometry.halos and self.src == self.dst and not self.senders.partial_axes and not is_transposed

    @property
    def moved(self):
        """The number of elements that cross between ranks, in all. It takes as long as `cost`."""
        return moved_elements(self.checked())

    @property
    def collective(self):
        """The `Collective` that does what this plan does, for a framework to run; or None if no single one does."""
        cdef const LayoutPair* pair = self.checked()
        kept = kept_axes(self.src, self.dst)
        new = tuple([axis for axis in self.dst.partial_axes if axis not in kept or axis in self.over])
        return collective_of(pair, self.senders, self.receivers, self.senders.partial_axes, new)

    def cost(self, dtype):
        """The bytes and the messages of the busiest ranks, as a `Cost`, for elements of this dtype.

        It is a closed form where all cuts are plain and even, and line up. Otherwise it visits every rank's transfers.

        >>> import layoutmath as lm
        >>> mesh = lm.Mesh({"tp": 2**20})
        >>> lm.plan((2**30,), lm.Layout(mesh, ("tp",)), lm.Layout(mesh)).cost("int8").messages_received
        1048575
        """
        itemsize = as_dtype(dtype, "dtype").itemsize
        sent, received, sends, receives = busiest(self.checked())
        return Cost(sent * itemsize, received * itemsize, sends, receives)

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
        cdef const LayoutPair* pair = self.checked()
        if self.over:
            raise LayoutError(f"this plan has terms over {self.over}; reduce them with Communicator.reshard(reduce=)")
        if pair.dst.geometry.ranks.size > MAX_ITEMS:
            raise LayoutError(
                f"dst has {pair.dst.geometry.ranks.size:,} ranks, but apply() makes at most {MAX_ITEMS:,} shards;"
                " ask receives() for the ranks that you need"
            )
        sources = read_shards(pair, shards)
        op = self.reduce
        dtype, original = sources[self.src.mesh.listed[0]].dtype, next(iter(shards.values()))
        return {rank: like(assemble(pair, rank, sources, dtype, op), original) for rank in self.dst.mesh.listed}

    def __reduce__(self):
        options = dict(axes=self._axes, rotate=self.pair.policy.rotate, over=self.over, nodes=self.nodes)
        return partial(plan, self.shape, self.src, self.dst, **options), ()

    def __repr__(self):
        return f"<Plan for shape {self.shape} from {self.src} to {self.dst}>"


def plan(shape, src, dst, *, axes=None, rotate=0, over=(), nodes=None):
    """Plan the move of a tensor of this shape from one layout to another, on the same ranks or on others.

    A rank receives each element that it needs and lacks exactly once. Where several ranks hold a piece, its
    receivers are assigned to them round-robin. Partial values of `src` are reduced, except along the axes on which
    `dst` has the same. Ghost cells of `dst` are filled.

    axes: transpose on the way, as `numpy.transpose` does. `dst` then describes the transposed tensor.
    rotate: shift which replica takes the first receiver. A value for each tensor of a model spreads their bytes.
    over: axes along which the copies in `src` are terms of a reduction. A receiver then gets every term.
        `Layout(partial=)` says the same, and names the op too.
    nodes: the node of rank 0, 1, 2, ... A replica on the receiver's node is then preferred.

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
    cdef LayoutPair* pair = &made.pair
    made.src = read_layout(src, "src")
    made.dst = read_layout(dst, "dst")
    if axes is not None:
        read_axes(axes, ndim, order)
    made.over = over if type(over) is tuple and not over else axis_names(over, "over")
    senders, receivers = made.src, made.dst
    if made.over or made.src.partial_axes or made.dst.partial_axes:
        kept = tuple([axis for axis in kept_axes(made.src, made.dst) if axis not in made.over])
        senders, receivers = as_source(made.src, made.over, kept), as_target(made.dst, kept)
    made.senders, made.receivers = senders, receivers
    pair_layouts(pair, &made.senders.geometry, &made.receivers.geometry, lengths, ndim, NULL if axes is None else order)
    made.term_count = term_count(pair.src.geometry, lengths, ndim)
    pair.uneven_terms = made.term_count == VARIES
    if pair.uneven_terms:
        check_uneven_op(made.src.op or "sum")
    pair.policy.rotate = read_int(rotate, "rotate", 0)
    pair.policy.same_ranks = made.src.mesh.lists_same_ranks(made.dst.mesh)
    if nodes is not None:
        made.nodes = read_nodes(nodes, max(made.src.mesh.order.greatest, made.dst.mesh.order.greatest))
        pair.policy.nodes = <const int64_t*>cnp.PyArray_DATA(made.nodes)
    return made
