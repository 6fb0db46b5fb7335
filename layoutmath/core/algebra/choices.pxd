from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint64_t

from layoutmath.core.algebra.operands cimport MAX_STEPS, Operand, Step, same_step
from layoutmath.core.checks cimport MAX_AXES, MAX_DIMS
from layoutmath.core.layout cimport Layout
from layoutmath.core.mesh cimport Mesh

cdef enum:
    MAX_OPERANDS = 32
    MAX_LABELS = 2 * MAX_DIMS  # 52 letters, and the dims of "..."


cdef struct Label:
    int64_t length
    bint is_summed
    bint stays_whole  # an operand has it twice, and an axis cannot cut two dims; or it is reduced, but not by a sum


cdef struct Choice:
    int first_step[MAX_LABELS + 1]  # by label
    uint64_t kept[MAX_OPERANDS]  # the axes that stay partial in each operand
    uint64_t summed  # the axes that cut a label which is summed
    PyObject* op  # of the result's partial values, or NULL
    int step_count
    Step steps[MAX_STEPS]


cdef class Einsum:
    cdef Mesh mesh
    cdef tuple layouts
    cdef int64_t sizes[MAX_AXES]
    cdef int axis_count, operand_count, label_count
    cdef Operand* operands
    cdef Label* labels
    cdef Choice* choice  # the one in hand
    cdef Choice* best
    cdef int64_t effort  # choices tried, and ranks counted
    cdef bint allows_uneven  # new cuts, as some operand's cuts do

    cdef tuple read(self, str equation, tuple shapes, tuple layouts)
    cdef int read_labels(self, tuple of_operands, tuple of_output, tuple names) except -1
    cdef int limit_partial_values(self, bint linear) except -1
    cdef int chosen_count(self, const Choice* choice, const Operand* operand, int dim) noexcept
    cdef bint fits(self, const Choice* choice, int index) except -1
    cdef double elements_moved(self, int index) except -1
    cdef tuple steps_of(self, const Choice* choice, int label)
    cdef Layout layout_from(self, list dims, uint64_t partial, PyObject* op)
    cdef Layout layout_of(self, const Choice* choice, int index)


cdef inline int step_count(const Operand* operand, int dim) noexcept:
    return operand.first_step[dim + 1] - operand.first_step[dim]


cdef inline int shared_steps(const Operand* operand, int dim, const Step* chosen, int count) except -1:
    """With how many of the chosen steps a dim's own begin."""
    cdef int shared = 0
    count = min(count, step_count(operand, dim))
    while shared < count and same_step(&operand.steps[operand.first_step[dim] + shared], &chosen[shared]):
        shared += 1
    return shared
