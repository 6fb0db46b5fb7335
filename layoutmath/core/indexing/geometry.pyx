"""A layout, compiled to the plain C structs that the kernels read."""

from libc.stdlib cimport free, malloc
from libc.string cimport memset

from layoutmath.core.cuts cimport Interleave
from layoutmath.core.indexing.division cimport CYCLIC, EQUAL_PARTS, PAD, PLAIN, REPEAT, SIZES

from layoutmath.errors import LayoutError


cdef bint holds_partial_values(Cut cut, tuple partial) except -1:
    """Whether a cut's axes are among the partial ones. That needs a cut which can store an element more than once."""
    named = [axis for axis in cut.axes if axis in partial]
    if not named:
        return False
    if not cut.may_duplicate():
        raise LayoutError(
            f"axis {named[0]!r} is to hold partial values, but {cut} gives each element to just one of its ranks;"
            " name an axis that holds copies"
        )
    if len(named) < len(cut.axes):
        raise LayoutError(f"axis {named[0]!r} is to hold partial values, but it is part of {cut}; name all its axes")
    return True


cdef Axis* allocate_tables(Geometry* geometry, Py_ssize_t dims, Py_ssize_t axes) except NULL:
    """Zeroed dims, groups and axes, in one block. Returns the axes."""
    geometry.dims = <Dim*>malloc(dims * sizeof(Dim) + axes * (sizeof(AxisGroup) + sizeof(Axis)))
    if geometry.dims == NULL:
        raise MemoryError
    geometry.groups = <AxisGroup*>(geometry.dims + dims)
    memset(geometry.dims, 0, dims * sizeof(Dim))
    memset(geometry.groups, 0, axes * (sizeof(AxisGroup) + sizeof(Axis)))
    return <Axis*>(geometry.groups + axes)


cdef class CompiledLayout:
    """Owns a Geometry and the values that it borrows from. `Layout` adds the public methods."""

    def __dealloc__(self):
        free(self.geometry.dims)  # and with it the groups and the axes

    cdef int compile(self, Mesh mesh, tuple dims, Cut flat, BoxIndex index, tuple partial, tuple kept) except -1:
        """Called once. Every cut has its `uneven` by now. `partial` and `kept` are axis names."""
        cdef Geometry* geometry = &self.geometry
        cdef dict unused = mesh.strides.copy()
        cdef AxisGroup* group
        cdef Py_ssize_t i
        self.mesh, self.dims, self.flat, self.index, self.partial_axes = mesh, dims, flat, index, partial
        self.axes = allocate_tables(geometry, len(dims) + 1, len(unused) + 1)
        geometry.ranks, geometry.ndim = mesh.order, len(dims)
        geometry.flat, geometry.kept, geometry.replica_count = -1, -1, 1
        geometry.partial = len(partial) > 0
        if index is not None:
            geometry.tree = &index.tree

        for i in range(len(dims) + 1):
            self.compile_dim(&geometry.dims[i], dims[i] if i < len(dims) else (), unused)
        if flat is not None:
            if geometry.halos or flat.halo is not None:
                raise LayoutError("flat= does not combine with halo=, since a flattened shard has no frame; drop one")
            geometry.flat = geometry.group_count
            self.add_cut(flat, unused)
        if partial and (uncut := tuple([name for name in partial if name in unused])):
            group = self.add_group(uncut, unused)
            group.rule.pieces, group.partial = 1, True
        if kept:
            geometry.kept = geometry.group_count
            self.add_group(kept, unused)
        replica_axes = tuple([name for name in unused])
        self.copy_axes = replica_axes if index is None else ()
        group = self.add_group(replica_axes, unused)
        group.rule.pieces = 1
        geometry.replica_count *= group.size
        return 0

    cdef int compile_dim(self, Dim* dim, tuple steps, dict unused) except -1:
        cdef Interleave interleave
        cdef AxisGroup* group
        cdef bint pads_or_repeats = False
        dim.first_group, dim.pieces, dim.plain = self.geometry.group_count, 1, True
        for step in steps:
            if dim.halo != NULL:
                raise LayoutError(f"{step} follows a cut with halo=, which must be the last of its dim; move the halo")
            if type(step) is Interleave:
                interleave = step
                dim.order.groups, dim.order.blocks = interleave.groups, interleave.blocks
                dim.order.parts, dim.order.bounds = len(interleave.parts), interleave.section_bounds()
                dim.plain, dim.strided = False, True
                continue
            group = self.add_cut(step, unused)
            dim.pieces *= group.rule.pieces
            dim.plain &= group.rule.kind in (PLAIN, SIZES) and not group.rule.zigzag
            dim.strided |= group.rule.kind in (CYCLIC, EQUAL_PARTS)
            pads_or_repeats |= group.rule.uneven in (PAD, REPEAT)
            if (<Cut>step).halo is not None:
                dim.halo, self.geometry.halos = group, True
        dim.stop_group = self.geometry.group_count
        if dim.halo != NULL and (pads_or_repeats or not dim.plain):
            raise LayoutError(
                f"a dim has the cuts {steps}, but halo= needs cuts that give each rank one range of its own;"
                " use plain cuts or sizes=, with uneven='error', 'ceil' or 'balanced'"
            )
        return 0

    cdef AxisGroup* add_group(self, tuple names, dict unused) except NULL:
        cdef AxisGroup* group = &self.geometry.groups[self.geometry.group_count]
        cdef Axis* axes = &self.axes[len(self.mesh.names) - len(unused)]
        cdef Axis axis
        group.axes, group.size = axes, 1
        for name in names:
            found = unused.pop(name, None)
            if found is None:
                self.mesh.axis(name)
                raise LayoutError(f"axis {name!r} is named twice, but an axis can cut only once; split it in the mesh")
            axis.size, axis.stride = <tuple>found
            group.size *= axis.size
            if group.axis_count and axes[group.axis_count - 1].stride == axis.size * axis.stride:
                axes[group.axis_count - 1] = Axis(axes[group.axis_count - 1].size * axis.size, axis.stride)
            elif axis.size > 1:
                axes[group.axis_count] = axis
                group.axis_count += 1
        group.rule.pieces = group.size
        self.geometry.group_count += 1
        return group

    cdef AxisGroup* add_cut(self, Cut cut, dict unused) except NULL:
        cdef AxisGroup* group = self.add_group(cut.axes, unused)
        cut.compile(group.size, &group.rule)
        group.cut = <PyObject*>cut
        if self.partial_axes:
            group.partial = holds_partial_values(cut, self.partial_axes)
        if not group.partial:
            self.geometry.replica_count *= group.size // group.rule.pieces
        self.geometry.repeats |= group.rule.uneven == REPEAT
        self.geometry.pads |= group.rule.uneven == PAD
        return group

    cdef CompiledLayout with_partial(self, tuple partial, tuple kept):
        """The same cuts, with other axes for the partial values."""
        if not kept and partial == self.partial_axes:
            return self
        cdef CompiledLayout other = CompiledLayout.__new__(CompiledLayout)
        other.compile(self.mesh, self.dims, self.flat, self.index, partial, kept)
        return other
