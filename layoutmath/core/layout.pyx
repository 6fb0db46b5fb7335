"""The public face of a layout: reading its arguments, and one call into the kernels for each question."""

cimport cython
cimport numpy as cnp
from cpython.ref cimport Py_INCREF
from cpython.slice cimport PySlice_New
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport int64_t

from layoutmath.core.algebra.reshaping cimport (
    read_new_shape, read_order, reshaped_boxes, reshaped_dims, transposed_dims,
)
from layoutmath.core.arrays cimport as_array, empty, like
from layoutmath.core.checks cimport MAX_DIMS, MAX_TABLE, int_tuple, read_int, read_ints
from layoutmath.core.cuts cimport Cut, Interleave, read_uneven
from layoutmath.core.in_memory cimport assemble, read_shards
from layoutmath.core.indexing.box_index cimport BoxIndex
from layoutmath.core.indexing.extents cimport all_boxes, rank_box, rank_runs
from layoutmath.core.indexing.geometry cimport CompiledLayout
from layoutmath.core.indexing.replicas cimport replica_positions
from layoutmath.core.indexing.shapes cimport VARIES, check_shape, shard_shape
from layoutmath.core.indexing.vectors cimport MAX_ITEMS, refuse_size
from layoutmath.core.mesh cimport Mesh, axis_names
from layoutmath.core.opt_shards cimport resolve_size
from layoutmath.core.planner.matching cimport LayoutPair, pair_layouts, plan_part
from layoutmath.core.planner.partial_values cimport check_uneven_op, term_count
from layoutmath.core.tensor_maps cimport NO_AXIS, TensorMap, is_named, read_tensor_map

import functools
from collections.abc import Mapping
from math import prod

import numpy as np

from layoutmath.core import notation
from layoutmath.core.values import pieces_of
from layoutmath.errors import LayoutError

cnp.import_array()

cdef object INT64 = np.dtype(np.int64)
cdef tuple OPS = ("sum", "mean", "max", "min", "prod")
cdef object UNCOMPILED = object()  # as a mesh, it makes a Layout that `make_layout` finishes


cdef Cut read_cut(object cut, str uneven, str name):
    if isinstance(cut, str):
        return Cut(cut, uneven=uneven)
    if not isinstance(cut, Cut):
        raise TypeError(f"{name} takes an axis name or a Cut, not {type(cut).__name__} {cut!r:.80}")
    return (<Cut>cut).inheriting(uneven)


cdef tuple read_dims(object dims, str uneven):
    """A tuple of steps for each dim, up to the last that has any."""
    cdef list result = []
    if not isinstance(dims, (tuple, list)):
        raise TypeError(f"dims must be a tuple, such as ('tp', None), not {type(dims).__name__} {dims!r:.80}")
    if len(dims) > MAX_DIMS:
        raise LayoutError(f"dims has {len(dims)} entries, but the limit is {MAX_DIMS}")
    for entry in dims:
        steps = []
        for step in () if entry is None else entry if isinstance(entry, (tuple, list)) else (entry,):
            if isinstance(step, Interleave) and steps:
                raise LayoutError(f"dims[{len(result)}] has {step} after another step, but it can only stand first")
            steps.append(step if isinstance(step, Interleave) else read_cut(step, uneven, "an entry of dims"))
        result.append(tuple(steps))
    while result and not result[len(result) - 1]:
        result.pop()
    return tuple(result)


cdef Layout make_layout(Mesh mesh, tuple dims, Cut flat, tuple partial_axes, str op):
    """A layout from values that are in their final form already, as another layout's are."""
    cdef Layout layout = Layout.__new__(Layout, UNCOMPILED)
    layout.compile(mesh, dims, flat, None, partial_axes, ())
    layout.op = op if partial_axes else None
    return layout


@cython.final
cdef class Layout(CompiledLayout):
    """Layout(mesh, dims=(), *, uneven="error", flat=None, partial=())

    Which rank holds which part of a tensor: a mesh and, for each dim, a list of cuts.

    dims: for each dim, None, an axis name, a `Cut`, or a tuple of those, each dividing what the ones before it left.
        An `Interleave` may stand first. Missing dims are uncut, and an axis that no cut names holds copies.
    uneven: the rule for the cuts that name none; see `Cut`.
    flat: a last cut, of the rank's block flattened in C order. The shard is then 1-D.
    partial: axes along which ranks hold partial values and not copies: a name or a tuple of them for a sum, or a dict
        such as `{"tp": "max"}`, with one of "sum", "mean", "max", "min" and "prod". It may name the axis of a cut that
        stores elements more than once, with `ways`, "repeat" or `halo`. Each of those is then a partial value.

    The attributes `dims` and `flat` give the cuts with their rules filled in; `copy_axes` are the unnamed axes.

    >>> import layoutmath as lm
    >>> fsdp = lm.Layout(lm.Mesh({"dp": 2, "tp": 2}), (("tp", "dp"), None), uneven="ceil")
    >>> [fsdp.local_shape((6, 4), rank) for rank in range(4)]
    [(2, 4), (2, 4), (1, 4), (1, 4)]
    """

    def __cinit__(self, mesh, dims=(), *, uneven="error", flat=None, partial=()):
        if mesh is UNCOMPILED:
            return
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a Mesh, such as Mesh({{'tp': 4}}), not {type(mesh).__name__} {mesh!r:.80}")
        self.read_partial(mesh, partial)
        if type(dims) is BoxIndex and mesh is (<BoxIndex>dims).mesh:
            self.compile(mesh, (), None, dims, self.partial_axes, ())
            return
        rule = read_uneven(uneven)
        flat_cut = None if flat is None else read_cut(flat, rule, "flat")
        self.compile(mesh, read_dims(dims, rule), flat_cut, None, self.partial_axes, ())

    cdef int read_partial(self, Mesh mesh, object partial) except -1:
        """Set `op`, and `partial_axes` in the order of the mesh."""
        self.partial_axes = ()
        if partial is None or (type(partial) is tuple and not partial):
            return 0
        if type(partial) is dict or (not isinstance(partial, (str, tuple)) and isinstance(partial, Mapping)):
            names, ops = axis_names(list(partial), "partial"), list(partial.values())
        else:
            names, ops = axis_names(partial, "partial"), ["sum"]
        for op in ops:
            if not isinstance(op, str):
                raise TypeError(f"an op in partial must be one of {OPS}, not {type(op).__name__} {op!r:.80}")
            if op not in OPS:
                raise LayoutError(f"partial has the op {op!r:.80}, but it must be one of {OPS}")
            if op != ops[0]:
                raise LayoutError(f"partial is {partial!r:.120}, but all its axes must have one op; reduce some first")
        for name in names:
            mesh.axis(name)
        if names:
            self.partial_axes = tuple([name for name in mesh.names if name in names])
            self.op = OPS[OPS.index(ops[0])]
        return 0

    @staticmethod
    def from_tensor_map(dev_matrix, tensor_map, *, opt_shard_size=0, first_rank=0):
        """The layout of a MindSpore tensor map, flat or nested. Axis k of the map is named "axis{k}".

        opt_shard_size: also cut each block's rows among this many of its copies; -1 for all of them, 0 for none.
        first_rank: where the mesh starts, for a later pipeline stage.

        >>> import layoutmath as lm
        >>> lm.Layout.from_tensor_map([4, 2], [0, -1], opt_shard_size=2).slices((16, 3), 2)
        (slice(4, 8, None), slice(0, 3, None))
        """
        cdef TensorMap parsed
        cdef int axis, dim
        read_tensor_map(dev_matrix, tensor_map, &parsed)
        ways = resolve_size(&parsed, read_int(opt_shard_size, "opt_shard_size", -1))
        first = <object>read_int(first_rank, "first_rank", 0)
        names = [f"axis{parsed.axis_count - 1 - axis}" for axis in range(parsed.axis_count)]
        sizes = int_tuple(parsed.sizes, parsed.axis_count)
        mesh = Mesh(dict(zip(names, sizes)), ranks=range(first, first + parsed.ranks))
        dims = [
            [names[axis] for axis in parsed.entries[parsed.first[dim]:parsed.first[dim + 1]] if axis != NO_AXIS]
            for dim in range(parsed.ndim)
        ]
        if ways > 1:
            if not dims:
                raise LayoutError(f"opt_shard_size is {opt_shard_size}, but a scalar has no rows to cut; pass 0")
            copies = [names[axis] for axis in range(parsed.axis_count) if not is_named(&parsed, axis)]
            dims[0].append(Cut(copies, ways=None if ways == parsed.copies else ways))
        return Layout(mesh, dims)

    @staticmethod
    def from_boxes(shape, boxes, *, partial=()):
        """An explicit layout for one shape, from `{rank: [(start, stop), ...]}`. Boxes may overlap, but leave no gap.

        A slice or a range may stand for a pair. The mesh has one axis, "rank". With `partial="rank"`, overlapping boxes
        hold partial values and not copies.

        >>> import layoutmath as lm
        >>> halo = lm.Layout.from_boxes((10,), {0: [(0, 6)], 1: [(4, 10)]})
        >>> halo.local_shape((10,), 1)
        (6,)
        """
        cdef BoxIndex index = BoxIndex(shape, boxes)
        return Layout(index.mesh, index, partial=partial)

    @staticmethod
    def from_dict(data):
        """Read back what `to_dict` gave.

        >>> import json, layoutmath as lm
        >>> rows = lm.Layout(lm.Mesh({"tp": 4}), ("tp",))
        >>> lm.Layout.from_dict(json.loads(json.dumps(rows.to_dict()))) == rows
        True
        """
        return notation.from_dict(Layout, data)

    def to_dict(self):
        """The layout as plain values that JSON can hold, with a format version.

        >>> import layoutmath as lm
        >>> lm.Layout(lm.Mesh({"tp": 4}), ("tp",)).to_dict()
        {'version': 1, 'axes': [['tp', 4]], 'dims': [[{'axis': ['tp'], 'uneven': 'error'}]]}
        """
        return notation.to_dict(self)

    def replace(self, **changes):
        """This layout with another `mesh`, `dims`, `flat` or `partial`. A table of boxes takes `mesh` and `partial`.

        >>> import layoutmath as lm
        >>> lm.Layout(lm.Mesh({"dp": 2, "tp": 2}), ("tp",)).replace(partial="dp")
        Layout(Mesh({'dp': 2, 'tp': 2}), ('tp',), partial='dp')
        """
        fields = {"mesh": self.mesh, "partial": self.partial}
        if self.index is None:
            fields.update(dims=self.dims, flat=self.flat)
        for name in changes:
            if name not in fields:
                raise TypeError(f"this layout has no {name!r} to replace; it has {', '.join(fields)}")
        fields.update(changes)
        if self.index is None:
            return Layout(**fields)
        mesh = fields["mesh"]
        if mesh is self.mesh:
            return Layout(mesh, self.index, partial=fields["partial"])
        if not isinstance(mesh, Mesh) or mesh.size != self.mesh.size:
            raise LayoutError(f"mesh is {mesh!r:.80}, but must be a Mesh of {self.mesh.size} ranks, one for each box")
        boxes = dict(zip(mesh.ranks, self.index.boxes.tolist()))
        return Layout.from_boxes(self.shape, boxes, partial=fields["partial"])

    @property
    def partial(self):
        """The op that reduces the partial values along each axis that holds them, by its name."""
        return dict.fromkeys(self.partial_axes, self.op)

    @property
    def _duplicating_axes(self):
        """The axes along which ranks may store the same element, ghost cells aside."""
        if self.index is not None:
            return self.mesh.names
        axes = {*self.copy_axes, *self.partial_axes}
        for steps in (*self.dims, (self.flat,)):
            for step in steps:
                if type(step) is Cut and (step.ways is not None or step.uneven == "repeat"):
                    axes.update(step.axes)
        return tuple([name for name in self.mesh.names if name in axes])

    @property
    def _halos(self):
        """The cuts that have ghost cells, by dim."""
        return {
            dim: steps[len(steps) - 1] for dim, steps in enumerate(self.dims) if self.geometry.dims[dim].halo != NULL
        }

    @property
    def shape(self):
        """The one shape that a layout made by `from_boxes` serves; None for any other layout."""
        return None if self.index is None else self.index.shape

    @property
    def _digest(self):
        """64 bits that are equal for equal layouts, in every process."""
        if self.cached_digest is None:
            self.cached_digest = notation.digest(self)
        return self.cached_digest

    cdef int read_shape(self, object shape, int64_t* lengths) except -1:
        cdef int ndim = read_ints(shape, "shape", 0, lengths, MAX_DIMS)
        check_shape(&self.geometry, lengths, ndim)
        return ndim

    def local_shape(self, shape, rank):
        """The shape of a rank's shard, with its padding and its ghost cells.

        >>> import layoutmath as lm
        >>> lm.Layout(lm.Mesh({"tp": 4}), ("tp",), uneven="pad").local_shape((10, 3), 3)
        (3, 3)
        """
        cdef int64_t lengths[MAX_DIMS]
        cdef int64_t local[MAX_DIMS]
        cdef int ndim = self.read_shape(shape, lengths)
        return int_tuple(local, shard_shape(&self.geometry, lengths, ndim, self.mesh.position(rank), local))

    def runs(self, shape, rank):
        """For each dim, the (start, stop) runs that a rank holds, in storage order and before any `flat` cut.

        >>> import layoutmath as lm
        >>> lm.Layout(lm.Mesh({"p": 2}), (lm.Cut("p", cyclic=2),)).runs((7, 3), 1)
        ([(2, 4), (6, 7)], [(0, 3)])
        """
        cdef int64_t lengths[MAX_DIMS]
        cdef int dim, ndim = self.read_shape(shape, lengths)
        cdef int64_t position = self.mesh.position(rank)
        return tuple([rank_runs(&self.geometry, dim, lengths[dim], position) for dim in range(ndim)])

    def slices(self, shape, rank):
        """The slices of the tensor that a rank holds, without padding or ghost cells. They must be one box.

        >>> import layoutmath as lm
        >>> lm.Layout(lm.Mesh({"tp": 4}), ("tp",), uneven="ceil").slices((10,), 3)
        (slice(9, 10, None),)
        """
        cdef int64_t lengths[MAX_DIMS]
        cdef int64_t box[2 * MAX_DIMS]
        cdef int dim, ndim = self.read_shape(shape, lengths)
        rank_box(&self.geometry, lengths, ndim, self.mesh.position(rank), box)
        cdef tuple result = PyTuple_New(ndim)
        for dim in range(ndim):
            item = PySlice_New(box[2 * dim], box[2 * dim + 1], None)
            Py_INCREF(item)
            PyTuple_SET_ITEM(result, dim, item)
        return result

    def boxes(self, shape):
        """Every rank's `slices` at once: (start, stop) pairs as int64 (ranks, ndim, 2), in mesh order.

        >>> import layoutmath as lm
        >>> lm.Layout(lm.Mesh({"tp": 2}), ("tp",)).boxes((4, 3)).tolist()
        [[[0, 2], [0, 3]], [[2, 4], [0, 3]]]
        """
        cdef int64_t lengths[MAX_DIMS]
        cdef int ndim = self.read_shape(shape, lengths)
        cdef int64_t[3] size = [self.geometry.ranks.size, ndim, 2]
        if size[0] > MAX_TABLE // max(ndim, 1):
            raise LayoutError(
                f"a table for {size[0]:,} ranks and {ndim} dims passes the limit of {MAX_TABLE:,} pairs;"
                " ask slices() for the ranks that you need"
            )
        cdef cnp.ndarray table = empty(size, 3, INT64)
        cdef int64_t* pairs = <int64_t*>cnp.PyArray_DATA(table)
        with nogil:
            all_boxes(&self.geometry, lengths, ndim, pairs)
        return table

    def pieces(self, shape, rank):
        """Any shard as a list of `Piece`: boxes, each with its place in the tensor and in the shard. No ghost cells.

        >>> import layoutmath as lm
        >>> for piece in lm.Layout(lm.Mesh({"dp": 2}), flat="dp").pieces((3, 4), 0):
        ...     print(piece.slices, piece.offset)
        (slice(0, 1, None), slice(0, 4, None)) 0
        (slice(1, 2, None), slice(0, 2, None)) 4
        """
        cdef LayoutPair pair
        cdef int64_t lengths[MAX_DIMS]
        cdef int dim, ndim = read_ints(shape, "shape", 0, lengths, MAX_DIMS)
        cdef CompiledLayout every_term = self.with_partial((), ())
        pair_layouts(&pair, &WHOLE.geometry, &every_term.geometry, lengths, ndim, NULL)
        pair.dst.is_written = False
        transfers = plan_part(&pair, self.mesh.member(rank), True)
        boxes = [box for transfer in transfers for box in transfer.boxes]
        within, loops = [], 0  # for each dim, the loop that runs within a block; any others run over blocks
        for dim in range(ndim):
            loops += 2 if pair.strided[dim] else 1
            within.append(loops - 1)
        if sum([prod(box.shape) // prod([box.shape[loop] for loop in within]) for box in boxes]) > MAX_ITEMS:
            refuse_size()
        return pieces_of(boxes, int_tuple(lengths, ndim), within)

    def copies(self, shape, rank):
        """The ranks that hold the same shard as `rank`, itself included, ascending.

        >>> import layoutmath as lm
        >>> lm.Layout(lm.Mesh({"dp": 2, "tp": 4}), ("tp",)).copies((8,), 6)
        (2, 6)
        """
        cdef int64_t lengths[MAX_DIMS]
        cdef int ndim = self.read_shape(shape, lengths)
        positions = replica_positions(&self.geometry, lengths, ndim, self.mesh.position(rank))
        return tuple(sorted([self.mesh.listed[position] for position in positions]))

    def shard(self, array, rank):
        """A rank's shard of a whole array, as a new array with zeros for its padding.

        Of a partial sum or product, the first term gets the values, and the others get zeros or ones.

        >>> import layoutmath as lm, numpy as np
        >>> lm.Layout(lm.Mesh({"tp": 2}), ("tp",), uneven="pad").shard(np.arange(1, 6), 1)
        array([4, 5, 0])
        """
        cdef LayoutPair pair
        cdef int64_t lengths[MAX_DIMS]
        whole = as_array(array, "array").view()
        cdef int ndim = read_ints(whole.shape, "the array's shape", 0, lengths, MAX_DIMS)
        cdef CompiledLayout target = self if self.op in ("sum", "prod") else self.with_partial((), ())
        pair_layouts(&pair, &WHOLE.geometry, &target.geometry, lengths, ndim, NULL)
        shard = assemble(&pair, self.mesh.member(rank), {0: whole}, whole.dtype, None)
        if self.op == "prod":
            everywhere = np.ones(whole.shape, bool)
            in_first_term = assemble(&pair, self.mesh.member(rank), {0: everywhere}, everywhere.dtype, None)
            shard[self.replace(partial=()).shard(everywhere, rank) & ~in_first_term] = 1
        return like(shard, array)

    def merge(self, shards, shape):
        """The whole array, from `{rank: shard}` for every rank. Of several copies one is read; terms are reduced.

        >>> import layoutmath as lm, numpy as np
        >>> lm.Layout(lm.Mesh({"p": 2}), (lm.Cut("p", cyclic=1),)).merge({0: np.array([0, 2]), 1: np.array([1])}, (3,))
        array([0, 1, 2])
        """
        cdef LayoutPair pair
        cdef int64_t lengths[MAX_DIMS]
        cdef int ndim = read_ints(shape, "shape", 0, lengths, MAX_DIMS)
        pair_layouts(&pair, &self.geometry, &WHOLE.geometry, lengths, ndim, NULL)
        pair.uneven_terms = term_count(&self.geometry, lengths, ndim) == VARIES
        if pair.uneven_terms:
            check_uneven_op(self.op)
        sources = read_shards(&pair, shards)
        whole = assemble(&pair, 0, sources, sources[self.mesh.listed[0]].dtype, self.op)
        return like(whole, next(iter(shards.values())))

    def transpose(self, axes):
        """The layout of the transposed tensor, if each rank transposes its shard. `axes` is as for `numpy.transpose`.

        >>> import layoutmath as lm
        >>> lm.Layout(lm.Mesh({"tp": 2}), ("tp",)).transpose((1, 0))
        Layout(Mesh({'tp': 2}), (None, 'tp'))
        """
        if self.index is None:
            return self.with_dims(transposed_dims(self, read_order(axes, len(self.dims))))
        order = list(read_order(axes, len(self.shape)))
        if len(order) != len(self.shape):
            raise LayoutError(f"axes is {axes!r:.120}, but this layout's boxes were given for shape {self.shape}")
        boxes = dict(zip(self.mesh.listed, self.index.boxes[:, order].tolist()))
        return Layout.from_boxes([self.shape[dim] for dim in order], boxes, partial=self.partial)

    def reshape(self, shape, new_shape):
        """The layout of the reshaped tensor, if each rank reshapes its shard to its new `local_shape`.

        One length of `new_shape` may be -1. Where no layout says the result, the error names one to move to first.

        >>> import layoutmath as lm
        >>> sequence = lm.Layout(lm.Mesh({"tp": 2}), (None, "tp"))
        >>> sequence.reshape((3, 8, 16), (-1, 16))
        Layout(Mesh({'tp': 2}), (Cut('tp', uneven='error', parts=3),))
        """
        cdef int64_t lengths[MAX_DIMS]
        cdef int64_t new_lengths[MAX_DIMS]
        cdef int ndim = self.read_shape(shape, lengths)
        cdef int new_ndim = read_new_shape(new_shape, lengths, ndim, new_lengths)
        cdef list blocked = []
        if self.index is not None:
            new_shape = int_tuple(new_lengths, new_ndim)
            if (boxes := reshaped_boxes(self.index.boxes, self.shape, new_shape)) is not None:
                return Layout.from_boxes(new_shape, dict(zip(self.mesh.listed, boxes.tolist())), partial=self.partial)
        else:
            dims = reshaped_dims(self, lengths, ndim, new_lengths, new_ndim, blocked)
            if not blocked:
                return self.with_dims(dims)
        raise self.refuse_reshape(int_tuple(lengths, ndim), int_tuple(new_lengths, new_ndim), blocked)

    cdef object refuse_reshape(self, tuple shape, tuple new_shape, list blocked):
        """The error, with a layout that can be reshaped: this one, less its cuts of the dims in `blocked`."""
        dims = list(self.dims)
        for group in blocked:
            dims = [() if dim in group else steps for dim, steps in enumerate(dims)]
        axes = {axis for steps in self.dims for step in steps if type(step) is Cut for axis in step.axes}
        partial = {} if self.index is not None else {axis: self.op for axis in self.partial_axes if axis not in axes}
        return LayoutError(
            f"no layout says what the shards of {self!r:.300} become when shape {shape} is reshaped to {new_shape};"
            f" move the tensor first, such as to {Layout(self.mesh, dims, partial=partial)!r}"
        )

    cdef Layout with_dims(self, tuple dims):
        """This layout with equivalent steps. A cut that has become plainly even holds no partial values any more."""
        if dims == self.dims:
            return self
        partial_axes = self.partial_axes
        if partial_axes:
            for steps in dims:
                for step in steps:
                    if type(step) is Cut and not (<Cut>step).may_duplicate():
                        partial_axes = tuple([axis for axis in partial_axes if axis not in step.axes])
        return make_layout(self.mesh, dims, self.flat, partial_axes, self.op)

    cdef tuple key(self):
        table = None if self.index is None else (self.shape, self.index.boxes.tobytes())
        return self.mesh, self.dims, self.flat, self.partial_axes, self.op, table

    def __eq__(self, other):
        return (self is other or self.key() == (<Layout>other).key()) if isinstance(other, Layout) else NotImplemented

    def __hash__(self):
        if not self.cached_hash:
            self.cached_hash = hash(self.key())
        return self.cached_hash

    def __reduce__(self):
        return functools.partial(Layout.from_dict, self.to_dict()), ()

    def __repr__(self):
        return notation.to_text(self)


cdef Layout WHOLE = Layout(Mesh({}))
