from cpython.ref cimport PyObject
from libc.stdint cimport int64_t

from layoutmath.core.checks cimport MAX_AXES
from layoutmath.core.cuts cimport Cut
from layoutmath.core.indexing.box_index cimport BoxIndex, Tree
from layoutmath.core.indexing.division cimport Rule
from layoutmath.core.mesh cimport Mesh, Ranks

cdef enum:
    MAX_AXIS_GROUPS = MAX_AXES + 1


cdef struct Axis:
    int64_t size, stride  # in positions of the mesh


# Some axes of the mesh, seen as one, and the rule that divides among its coordinates. Every axis is in exactly one
# group: that of its cut, or one of the last three, which have no cut. They are for the axes that hold partial values,
# for those whose partial values a plan keeps apart, and for those that hold replicas.
cdef struct AxisGroup:
    Rule rule
    int64_t size
    const Axis* axes  # slowest first; axes of size 1 are left out, and neighbours are merged
    int axis_count
    bint partial  # its coordinates that store the same element hold terms of it, and not replicas
    PyObject* cut  # borrowed; or NULL


# An Interleave.
cdef struct Order:
    int64_t groups  # 0 if the dim has none
    int64_t blocks
    int parts
    const int64_t* bounds


cdef struct Dim:
    int first_group, stop_group
    int64_t pieces  # of all its cuts together
    bint plain  # every rank's indices are one range, whatever the length
    bint strided  # a run may have several blocks
    Order order
    const AxisGroup* halo  # its last cut, if that has ghost cells


cdef struct Geometry:
    Ranks ranks
    int ndim  # up to the last dim that is cut
    Dim* dims  # and one more, which stands for every later dim
    int group_count
    AxisGroup* groups
    int flat, kept  # indices of groups, or -1
    int64_t replica_count  # of every element, before "repeat" adds more
    bint repeats, pads, halos, partial  # whether any group does
    const Tree* tree  # for explicit boxes, which have no cuts


cdef class CompiledLayout:
    cdef Geometry geometry
    cdef Axis* axes
    cdef readonly Mesh mesh
    cdef readonly tuple dims, copy_axes
    cdef readonly Cut flat
    cdef BoxIndex index
    cdef tuple partial_axes
    cdef str op  # that reduces the partial values, or None

    cdef int compile(self, Mesh mesh, tuple dims, Cut flat, BoxIndex index, tuple partial, tuple kept) except -1
    cdef int compile_dim(self, Dim* dim, tuple steps, dict unused) except -1
    cdef AxisGroup* add_group(self, tuple names, dict unused) except NULL
    cdef AxisGroup* add_cut(self, Cut cut, dict unused) except NULL
    cdef CompiledLayout with_partial(self, tuple partial, tuple kept)


cdef inline const Dim* dim_of(const Geometry* geometry, int dim) noexcept nogil:
    return &geometry.dims[min(dim, geometry.ndim)]


cdef inline int64_t ghost_count(const Dim* dim) noexcept nogil:
    return 0 if dim.halo == NULL else dim.halo.rule.before + dim.halo.rule.after


cdef inline int64_t coordinate_at(const AxisGroup* group, int64_t position) noexcept nogil:
    cdef int64_t coordinate = 0
    cdef int i
    for i in range(group.axis_count):
        coordinate = coordinate * group.axes[i].size + position // group.axes[i].stride % group.axes[i].size
    return coordinate


cdef inline int64_t piece_at(const AxisGroup* group, int64_t position) noexcept nogil:
    cdef int64_t coordinate = coordinate_at(group, position)
    return coordinate if coordinate < group.rule.pieces else coordinate % group.rule.pieces


cdef inline int64_t position_for(const AxisGroup* group, int64_t coordinate) noexcept nogil:
    """What this coordinate adds to a position."""
    cdef int64_t position = 0
    cdef int i
    for i in range(group.axis_count - 1, 0, -1):
        position += coordinate % group.axes[i].size * group.axes[i].stride
        coordinate //= group.axes[i].size
    return position + coordinate * group.axes[0].stride if group.axis_count else 0
