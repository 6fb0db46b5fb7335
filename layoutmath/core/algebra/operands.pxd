from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint64_t

from layoutmath.core.checks cimport MAX_AXES, MAX_DIMS
from layoutmath.core.layout cimport Layout
from layoutmath.core.mesh cimport Mesh

cdef enum:
    MAX_STEPS = MAX_AXES + 2 * MAX_DIMS  # of all dims or labels together: a cut for each axis, and the interleaves


# A step of a dim. Sets of mesh axes are bit masks.
cdef struct Step:
    PyObject* value  # the Cut or Interleave, borrowed; NULL for a plain cut that is yet to be made
    uint64_t axes
    int axis  # where it is a plain cut by one axis that is even or has the rule "ceil"; else -1
    bint is_even  # a plain cut by one axis, which divides
    bint duplicates  # some elements are on several of its coordinates
    bint has_halo
    int64_t pieces
    int64_t above  # the pieces of the dim's earlier steps
    int64_t length  # that it leaves, or VARIES


cdef struct Operand:
    int ndim
    int64_t shape[MAX_DIMS]
    int labels[MAX_DIMS]
    int first_step[MAX_DIMS + 1]  # by dim
    Step steps[MAX_STEPS]
    uint64_t partial, keepable  # its partial axes, and those of them that the operation may keep
    PyObject* op  # borrowed
    bint has_cuts_only  # no flat cut, no table of boxes, and no partial values within a cut
    double size, itemsize


cdef int read_operand(Operand* operand, Layout layout, object shape) except -1
cdef uint64_t mask_of(Mesh mesh, tuple names) except? 0
cdef bint same_step(const Step* a, const Step* b) except -1
