from cpython.ref cimport PyObject
from libc.stdint cimport int64_t

from layoutmath.core.indexing.box_index cimport BoxIndex, Tree
from layoutmath.core.checks cimport MAX_AXES
from layoutmath.core.cuts cimport Cut
from layoutmath.core.indexing.division cimport Rule
from layoutmath.core.mesh cimport Mesh, Ranks

cdef enum:
    MAX_SLOTS = MAX_AXES + 2


cdef struct Axis:
    int64_t size, stride  # in positions of the mesh


# Some axes of the mesh, seen as one, and the rule that deals to its coordinates. Every axis is in exactly one slot:
# that of its cut, that of a reduction's terms, or the last, which holds copies as a cut into one piece does.
cdef struct Slot:
    Rule rule
    int64_t size
    const Axis* axes  # slowest first; axes of size 1 are left out, and neighbours are merged
    int axis_count
    PyObject* cut  # borrowed, for error messages


cdef struct Dim:
    int first_slot, stop_slot
    int64_t pieces  # of all its cuts together
    bint plain  # every rank's indices are one range, whatever the length
    bint strided  # a run may have several blocks
    int64_t groups  # of its Interleave, or 0
    int parts
    const int64_t* bounds


cdef struct Geometry:
    Ranks ranks
    int ndim  # up to the last dim that is cut
    Dim* dims  # and one more, which stands for every later dim
    int slot_count
    Slot* slots
    int flat, terms  # indices of slots, or -1
    int64_t copies  # holders of every element, before "repeat" adds more
    bint repeats, pads
    const Tree* tree  # for explicit boxes, which have no cuts


cdef class Placement:
    cdef Geometry geometry
    cdef Axis* axes
    cdef readonly Mesh mesh
    cdef readonly tuple dims, copy_axes
    cdef readonly Cut flat
    cdef BoxIndex index

    cdef int compile(self, Mesh mesh, tuple dims, Cut flat, BoxIndex index, tuple over) except -1
    cdef Slot* add_slot(self, tuple names, dict unused) except NULL
    cdef Slot* add_cut(self, Cut cut, dict unused) except NULL


cdef inline const Dim* dim_of(const Geometry* geometry, int dim) noexcept nogil:
    return &geometry.dims[min(dim, geometry.ndim)]


cdef inline int64_t coordinate_at(const Slot* slot, int64_t position) noexcept nogil:
    cdef int64_t coordinate = 0
    cdef int i
    for i in range(slot.axis_count):
        coordinate = coordinate * slot.axes[i].size + position // slot.axes[i].stride % slot.axes[i].size
    return coordinate


cdef inline int64_t piece_at(const Slot* slot, int64_t position) noexcept nogil:
    cdef int64_t coordinate = coordinate_at(slot, position)
    return coordinate if coordinate < slot.rule.pieces else coordinate % slot.rule.pieces


cdef inline int64_t position_for(const Slot* slot, int64_t coordinate) noexcept nogil:
    """What this coordinate adds to a position."""
    cdef int64_t position = 0
    cdef int i
    for i in range(slot.axis_count - 1, 0, -1):
        position += coordinate % slot.axes[i].size * slot.axes[i].stride
        coordinate //= slot.axes[i].size
    return position + coordinate * slot.axes[0].stride if slot.axis_count else 0
