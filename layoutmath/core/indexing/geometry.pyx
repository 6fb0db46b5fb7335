"""A layout, compiled to the plain C structs that the kernels read."""

from libc.stdlib cimport calloc, free

from layoutmath.core.cuts cimport Interleave
from layoutmath.core.indexing.division cimport CYCLIC, EQUAL_PARTS, PAD, PLAIN, REPEAT, SIZES

from layoutmath.errors import LayoutError


cdef class Placement:
    """Owns a Geometry and the values that it borrows from. `Layout` adds the public methods."""

    def __dealloc__(self):
        free(self.geometry.dims)
        free(self.geometry.slots)
        free(self.axes)

    cdef int compile(self, Mesh mesh, tuple dims, Cut flat, BoxIndex index, tuple over) except -1:
        """Called once. Every cut has its `uneven` by now; the copies along `over` become terms."""
        cdef Geometry* geometry = &self.geometry
        cdef dict unused = mesh.strides.copy()
        cdef Interleave interleave
        cdef Slot* slot
        cdef Dim* dim
        cdef int i
        self.mesh, self.dims, self.flat, self.index = mesh, dims, flat, index
        geometry.dims = <Dim*>calloc(len(dims) + 1, sizeof(Dim))
        geometry.slots = <Slot*>calloc(len(unused) + 2, sizeof(Slot))
        self.axes = <Axis*>calloc(len(unused) + 1, sizeof(Axis))
        if geometry.dims == NULL or geometry.slots == NULL or self.axes == NULL:
            raise MemoryError
        geometry.ranks, geometry.ndim = mesh.order, len(dims)
        geometry.flat, geometry.terms, geometry.copies = -1, -1, 1
        if index is not None:
            geometry.tree = &index.tree

        for i, steps in enumerate(dims + ((),)):
            dim = &geometry.dims[i]
            dim.first_slot, dim.pieces, dim.plain = geometry.slot_count, 1, True
            for step in steps:
                if type(step) is Interleave:
                    interleave = step
                    dim.groups, dim.parts = interleave.groups, len(interleave.parts)
                    dim.bounds = interleave.section_bounds()
                    dim.plain, dim.strided = False, True
                else:
                    slot = self.add_cut(step, unused)
                    dim.pieces *= slot.rule.pieces
                    dim.plain &= slot.rule.kind in (PLAIN, SIZES)
                    dim.strided |= slot.rule.kind in (CYCLIC, EQUAL_PARTS)
            dim.stop_slot = geometry.slot_count
        if flat is not None:
            geometry.flat = geometry.slot_count
            self.add_cut(flat, unused)
        self.copy_axes = tuple(unused) if index is None else ()
        if over:
            geometry.terms = geometry.slot_count
            self.add_slot(over, unused)
        slot = self.add_slot(tuple(unused), unused)
        slot.rule.pieces = 1
        geometry.copies *= slot.size
        return 0

    cdef Slot* add_slot(self, tuple names, dict unused) except NULL:
        cdef Slot* slot = &self.geometry.slots[self.geometry.slot_count]
        cdef Axis* axes = &self.axes[len(self.mesh.names) - len(unused)]
        cdef Axis axis
        slot.axes, slot.size = axes, 1
        for name in names:
            axis.size, axis.stride = self.mesh.axis(name)
            if unused.pop(name, None) is None:
                raise LayoutError(f"axis {name!r} is named twice, but an axis can cut only once; split it in the mesh")
            slot.size *= axis.size
            if slot.axis_count and axes[slot.axis_count - 1].stride == axis.size * axis.stride:
                axes[slot.axis_count - 1] = Axis(axes[slot.axis_count - 1].size * axis.size, axis.stride)
            elif axis.size > 1:
                axes[slot.axis_count] = axis
                slot.axis_count += 1
        slot.rule.pieces = slot.size
        self.geometry.slot_count += 1
        return slot

    cdef Slot* add_cut(self, Cut cut, dict unused) except NULL:
        cdef Slot* slot = self.add_slot(cut.axes, unused)
        cut.compile(slot.size, &slot.rule)
        slot.cut = <PyObject*>cut
        self.geometry.copies *= slot.size // slot.rule.pieces
        self.geometry.repeats |= slot.rule.uneven == REPEAT
        self.geometry.pads |= slot.rule.uneven == PAD
        return slot
