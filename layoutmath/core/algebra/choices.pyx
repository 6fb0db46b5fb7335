"""An einsum, and what a choice of layouts for it means: which operands fit, what the others move, and the layouts.

Ranks can work on their shards alone if all operands cut a label alike. So a *choice* gives each label a list of steps,
and each mesh axis that no label uses may stay partial in one operand.
"""

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport PyObject
from libc.stdint cimport uint64_t

from layoutmath.core.algebra.digits cimport MAX_LINKS, Links, Place, add_link, align, mark_independent
from layoutmath.core.algebra.operands cimport read_operand
from layoutmath.core.checks cimport int_tuple
from layoutmath.core.cuts cimport Cut
from layoutmath.core.layout cimport make_layout

from layoutmath.core.algebra.equations import parse
from layoutmath.core.plan import plan
from layoutmath.errors import LayoutError

cdef enum:
    COUNTED_RANKS = 256  # up to here, a move that has no closed form is counted; beyond, it is taken for an even one


cdef double implied(const Links* links) noexcept:
    """The product of the sizes of the links that follow from the others."""
    cdef bint independent[MAX_LINKS]
    cdef double product = 1
    cdef int i
    mark_independent(links, independent)
    for i in range(links.count):
        if not independent[i]:
            product *= links.at[i].size
    return product


cdef class Einsum:
    """The operands and labels of one call of `propagate`."""

    def __dealloc__(self):
        PyMem_Free(self.operands)
        PyMem_Free(self.labels)
        PyMem_Free(self.choice)

    cdef tuple read(self, str equation, tuple shapes, tuple layouts):
        """Returns the labels of the result."""
        cdef int i
        self.layouts, self.operand_count, self.mesh = layouts, len(layouts), (<Layout>layouts[0]).mesh
        self.axis_count = len(self.mesh.sizes)
        for i in range(self.axis_count):
            self.sizes[i] = self.mesh.sizes[i]
        self.operands = <Operand*>PyMem_Malloc(self.operand_count * sizeof(Operand))
        self.labels = <Label*>PyMem_Malloc(MAX_LABELS * sizeof(Label))
        self.choice = <Choice*>PyMem_Malloc(2 * sizeof(Choice))
        if self.operands == NULL or self.labels == NULL or self.choice == NULL:
            raise MemoryError
        self.best = self.choice + 1
        for i in range(self.operand_count):
            read_operand(&self.operands[i], layouts[i], shapes[i])
            self.operands[i].itemsize = 1
            for steps in (<Layout>layouts[i]).dims:
                for step in <tuple>steps:
                    self.allows_uneven |= type(step) is Cut and (<Cut>step).uneven != "error"
        ndims = tuple([self.operands[i].ndim for i in range(self.operand_count)])
        cdef tuple parsed = <tuple>parse(equation, ndims)
        self.read_labels(parsed[0], parsed[1], parsed[2])
        return parsed[1]

    cdef int read_labels(self, tuple of_operands, tuple of_output, tuple names) except -1:
        cdef Operand* operand
        cdef Label* label
        cdef int i, dim, earlier
        cdef bint is_valid
        if len(of_output) > MAX_DIMS:
            raise LayoutError(f"the result has {len(of_output)} dims, but the limit is {MAX_DIMS}")
        self.label_count = len(names)
        for i in range(self.label_count):
            self.labels[i] = Label(1, True, False)
        for i in of_output:
            self.labels[i].is_summed = False
        for i in range(self.operand_count):
            operand = &self.operands[i]
            for dim in range(operand.ndim):
                operand.labels[dim] = (<tuple>of_operands[i])[dim]
                label = &self.labels[operand.labels[dim]]
                is_valid = label.length == 1 or operand.shape[dim] in (1, label.length)
                for earlier in range(dim):
                    if operand.labels[earlier] == operand.labels[dim]:
                        label.stays_whole = True
                        is_valid &= operand.shape[earlier] == operand.shape[dim]
                if not is_valid:
                    raise LayoutError(
                        f"shapes[{i}] is {int_tuple(operand.shape, operand.ndim)}, but {names[operand.labels[dim]]!r}"
                        f" has another length before it; only a length of 1 in another operand is broadcast"
                    )
                if label.length == 1:
                    label.length = operand.shape[dim]
        return 0

    cdef int limit_partial_values(self, bint linear) except -1:
        """Sums and means pass through a product. Other ops pass only where values are merely moved."""
        cdef bint only_moves = self.operand_count == 1
        cdef int i
        for i in range(self.label_count):
            only_moves &= not self.labels[i].is_summed
            self.labels[i].stays_whole |= self.labels[i].is_summed and not linear
        for i in range(self.operand_count):
            if not (linear and (only_moves or (<Layout>self.layouts[i]).op in (None, "sum", "mean"))):
                self.operands[i].keepable = 0
        return 0

    cdef int chosen_count(self, const Choice* choice, const Operand* operand, int dim) noexcept:
        """How many steps a dim gets: its label's, or none if it is broadcast."""
        cdef int label = operand.labels[dim]
        if operand.shape[dim] != self.labels[label].length:
            return 0
        return choice.first_step[label + 1] - choice.first_step[label]

    cdef bint fits(self, const Choice* choice, int index) except -1:
        cdef const Operand* operand = &self.operands[index]
        cdef int dim, count
        if not operand.has_cuts_only or operand.partial != choice.kept[index]:
            return False
        for dim in range(operand.ndim):
            count = self.chosen_count(choice, operand, dim)
            if count != step_count(operand, dim):
                return False
            if shared_steps(operand, dim, &choice.steps[choice.first_step[operand.labels[dim]]], count) != count:
                return False
        return True

    cdef double elements_moved(self, int index) except -1:
        """What the plan to the chosen layout moves: what all ranks need, less the share that they hold already."""
        cdef const Operand* operand = &self.operands[index]
        cdef Place held[MAX_AXES]  # the digit that each axis cuts, where the chosen layout does not do the same
        cdef uint64_t even_axes = 0
        cdef double needed = operand.size * self.mesh.order.size, one_in = 1, terms = 1
        cdef bint is_exact = operand.has_cuts_only
        cdef int shared[MAX_DIMS]
        cdef const Step* step
        cdef const Step* chosen
        cdef Links links
        cdef int dim, i
        for dim in range(operand.ndim):
            chosen = &self.choice.steps[self.choice.first_step[operand.labels[dim]]]
            shared[dim] = shared_steps(operand, dim, chosen, self.chosen_count(self.choice, operand, dim))
            for i in range(step_count(operand, dim)):
                step = &operand.steps[operand.first_step[dim] + i]
                is_exact &= step.is_even
                if i >= shared[dim]:
                    one_in *= step.pieces
                    if step.is_even:
                        held[step.axis] = Place(dim, step.above)
                        even_axes |= step.axes
        links.count = 0
        for dim in range(operand.ndim):
            for i in range(self.chosen_count(self.choice, operand, dim)):
                step = &self.choice.steps[self.choice.first_step[operand.labels[dim]] + i]
                is_exact &= step.is_even
                needed /= step.pieces
                if step.is_even and step.axes & even_axes:
                    add_link(&links, step.pieces, held[step.axis], Place(dim, step.above), 0)
        if align(&links):
            one_in /= implied(&links)
        else:
            is_exact = False
        if not is_exact and self.mesh.order.size <= COUNTED_RANKS:
            self.effort += 16 * self.mesh.order.size
            shape = int_tuple(operand.shape, operand.ndim)
            return plan(shape, self.layouts[index], self.layout_of(self.choice, index)).moved
        for i in range(self.axis_count):
            if (operand.partial & ~self.choice.kept[index]) >> i & 1:
                terms *= self.sizes[i]
        return needed * terms - needed / one_in

    cdef tuple steps_of(self, const Choice* choice, int label):
        cdef const Step* step
        cdef int i
        cdef list steps = []
        for i in range(choice.first_step[label], choice.first_step[label + 1]):
            step = &choice.steps[i]
            if step.value != NULL:
                steps.append(<object>step.value)
            else:
                steps.append(Cut(self.mesh.names[step.axis], uneven="ceil" if self.allows_uneven else "error"))
        return tuple(steps)

    cdef Layout layout_from(self, list dims, uint64_t partial, PyObject* op):
        cdef int axis
        while dims and not dims[len(dims) - 1]:
            dims.pop()
        if not partial:
            return make_layout(self.mesh, tuple(dims), None, (), None)
        names = tuple([self.mesh.names[axis] for axis in range(self.axis_count) if partial >> axis & 1])
        return make_layout(self.mesh, tuple(dims), None, names, <str>op)

    cdef Layout layout_of(self, const Choice* choice, int index):
        cdef const Operand* operand = &self.operands[index]
        cdef int dim
        dims = [
            self.steps_of(choice, operand.labels[dim]) if self.chosen_count(choice, operand, dim) else ()
            for dim in range(operand.ndim)
        ]
        return self.layout_from(dims, choice.kept[index], <PyObject*>operand.op)
