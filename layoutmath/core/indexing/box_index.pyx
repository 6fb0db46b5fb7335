"""An explicit table of boxes, indexed by a k-d tree whose leaves tile the tensor.

A region is split until no box's edge runs through it. Each leaf then has one set of replicas, so the planner treats
overlapping boxes like any other replicas, and a leaf that no rank holds is a gap.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.stdlib cimport free

from layoutmath.core.checks cimport MAX_DIMS, int_tuple, read_int, read_ints, snapshot
from layoutmath.core.indexing.vectors cimport MAX_ITEMS, grow, push_int, refuse_size

from collections.abc import Mapping
from operator import itemgetter

import numpy as np

from layoutmath.errors import LayoutError

cnp.import_array()

cdef enum:
    MAX_BOXES = MAX_ITEMS // 4
    MAX_DEPTH = 4096
    SAMPLE = 31  # edges looked at to estimate a median


cdef struct Builder:
    Tree* tree
    Ints members  # a stack of lists of positions: the boxes that reach into each region on the way down
    int64_t start[MAX_DIMS]
    int64_t stop[MAX_DIMS]


cdef int64_t middle_edge(const Builder* builder, Py_ssize_t first, int dim) noexcept nogil:
    """About the median of the edges that run through the region on this dim, or -1 if none does."""
    cdef int64_t sample[SAMPLE + 1]
    cdef Py_ssize_t i, seen = 0, every = 1
    cdef int64_t edge
    cdef int end, k, size = 0
    for i in range(first, builder.members.size):
        for end in range(2):
            edge = box_at(builder.tree, builder.members.at[i])[2 * dim + end]
            if not builder.start[dim] < edge < builder.stop[dim]:
                continue
            if seen & (every - 1) == 0:
                sample[size] = edge
                size += 1
                if size > SAMPLE:
                    size, every = size // 2, 2 * every
                    for k in range(size):
                        sample[k] = sample[2 * k]
            seen += 1
    for i in range(1, size):
        k = <int>i
        while k and sample[k - 1] > sample[k]:
            sample[k - 1], sample[k] = sample[k], sample[k - 1]
            k -= 1
    return sample[size // 2] if size else -1


cdef Node choose_split(const Builder* builder, Py_ssize_t first) noexcept nogil:
    """The dim whose middle edge divides the fewest boxes."""
    cdef Node node = Node(-1, 0, 0)
    cdef Py_ssize_t i, divided, fewest = 0
    cdef const int64_t* box
    cdef int64_t edge
    cdef int dim
    for dim in range(builder.tree.ndim):
        edge = middle_edge(builder, first, dim)
        if edge < 0:
            continue
        divided = 0
        for i in range(first, builder.members.size):
            box = box_at(builder.tree, builder.members.at[i])
            divided += box[2 * dim] < edge < box[2 * dim + 1]
        if node.dim < 0 or divided < fewest:
            node.dim, node.at, fewest = dim, edge, divided
        if not fewest:
            break
    return node


cdef int build(Builder* builder, Py_ssize_t first, int depth) except -1 nogil:
    """Add the subtree for the current region, into which the boxes members[first:] reach."""
    cdef Tree* tree = builder.tree
    cdef Py_ssize_t i, top = builder.members.size, index = tree.size
    cdef Node node = choose_split(builder, first)
    cdef const int64_t* box
    cdef int64_t* edge
    cdef int64_t outer
    cdef int upper
    if first == top:
        with gil:
            gap = ", ".join([f"{builder.start[i]}:{builder.stop[i]}" for i in range(tree.ndim)])
            raise LayoutError(f"boxes leave a gap: no rank holds [{gap}]; every element needs a holder")
    if depth > MAX_DEPTH:
        refuse_size()
    if tree.size == tree.capacity:
        grow(&tree.nodes, &tree.capacity, tree.size + 1, sizeof(Node))
    tree.size += 1
    if node.dim < 0:
        node.at, node.other = tree.replicas.size, top - first
        for i in range(first, top):
            push_int(&tree.replicas, builder.members.at[i])
    else:
        for upper in range(2):
            for i in range(first, top):
                box = box_at(tree, builder.members.at[i]) + 2 * node.dim
                if box[1] > node.at if upper else box[0] < node.at:
                    push_int(&builder.members, builder.members.at[i])
            edge = &builder.start[node.dim] if upper else &builder.stop[node.dim]
            outer, edge[0] = edge[0], node.at
            node.other = tree.size
            build(builder, top, depth + 1)
            edge[0], builder.members.size = outer, top
    tree.nodes[index] = node
    return 0


cdef int read_box(object box, tuple shape, int64_t* out) except -1:
    cdef tuple pairs = snapshot(box, "the box", MAX_DIMS), pair
    cdef int dim
    if len(pairs) != len(shape):
        raise LayoutError(f"the box is {box!r:.200}, but shape {shape} needs {len(shape)} (start, stop) pairs")
    for dim, given in enumerate(pairs):
        if not isinstance(given, (slice, range)):
            pair = snapshot(given, "a dim's range", MAX_DIMS)
        elif given.step is None or given.step == 1:
            pair = 0 if given.start is None else given.start, shape[dim] if given.stop is None else given.stop
        else:
            pair = ()
        if len(pair) != 2:
            raise LayoutError(f"dim {dim} is {given!r:.80}, but must be a (start, stop) pair or a slice without a step")
        out[2 * dim], out[2 * dim + 1] = read_int(pair[0], "start", 0), read_int(pair[1], "stop", 0)
        if not out[2 * dim] <= out[2 * dim + 1] <= shape[dim]:
            raise LayoutError(f"dim {dim} is {pair!r}, but must have start <= stop <= {shape[dim]}")
    return 0


@cython.final
cdef class BoxIndex:
    """The checked form of `{rank: box}`: a mesh of the ranks, ascending, and `boxes` as an array in that order."""

    def __cinit__(self, shape, boxes):
        cdef Builder builder
        cdef Py_ssize_t position
        cdef int dim, ndim = read_ints(shape, "shape", 0, builder.stop, MAX_DIMS)
        if not isinstance(boxes, Mapping):
            raise TypeError(f"boxes must map ranks to boxes, not {type(boxes).__name__} {boxes!r:.80}")
        if not 1 <= len(boxes) <= MAX_BOXES:
            raise LayoutError(f"boxes has {len(boxes):,} entries, but must have from 1 to {MAX_BOXES:,}")
        self.shape = int_tuple(builder.stop, ndim)
        entries = [(read_int(rank, "a rank in boxes", 0), box) for rank, box in boxes.items()]
        entries.sort(key=itemgetter(0))
        ranks = [rank for rank, _ in entries]
        self.mesh = Mesh({"rank": len(ranks)}, ranks=ranks)
        self.boxes = np.empty((len(ranks), ndim, 2), np.int64)
        self.storage = np.array(self.shape, np.int64)
        self.tree.ndim = ndim
        self.tree.shape = <const int64_t*>cnp.PyArray_DATA(self.storage)
        self.tree.boxes = <const int64_t*>cnp.PyArray_DATA(self.boxes)
        for position, (rank, box) in enumerate(entries):
            try:
                read_box(box, self.shape, <int64_t*>box_at(&self.tree, position))
            except (LayoutError, TypeError) as error:
                raise type(error)(f"boxes[{rank}]: {error}") from None
        if 0 in self.shape:
            return
        builder.tree, builder.members = &self.tree, Ints(NULL, 0, 0)
        for dim in range(ndim):
            builder.start[dim] = 0
        try:
            for position in np.flatnonzero((self.boxes[:, :, 0] < self.boxes[:, :, 1]).all(axis=1)).tolist():
                push_int(&builder.members, position)
            with nogil:
                build(&builder, 0, 0)
        finally:
            free(builder.members.at)

    def __dealloc__(self):
        free(self.tree.nodes)
        free(self.tree.replicas.at)
