"""The layouts of an einsum's operands and of its result.

Ranks can work on their shards alone if all operands cut a label alike. So a *choice* gives each label a list of steps,
and each mesh axis that no label uses may stay partial in one operand. A label's steps start as some operand's do, and
may go on with new plain cuts: to slice a replica is free, and makes what must move smaller. Choices are tried with no
new cuts first, then with one, and so on. The first that moves nothing ends the search.
"""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport PyObject
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from layoutmath.core.algebra.digits cimport MAX_LINKS, Links, Place, add_link, align, mark_independent
from layoutmath.core.algebra.operands cimport MAX_STEPS, Operand, Step, read_operand, same_step
from layoutmath.core.arrays cimport as_dtype
from layoutmath.core.checks cimport MAX_AXES, MAX_DIMS, int_tuple, snapshot
from layoutmath.core.cuts cimport Cut
from layoutmath.core.indexing.shapes cimport VARIES
from layoutmath.core.layout cimport Layout, make_layout
from layoutmath.core.mesh cimport Mesh

from layoutmath.core.algebra.einsum import parse
from layoutmath.core.plan import plan
from layoutmath.core.values import Propagation
from layoutmath.errors import LayoutError

cdef enum:
    MAX_OPERANDS = 32
    MAX_LABELS = 2 * MAX_DIMS  # 52 letters, and the dims of "..."
    COUNTED_RANKS = 256  # up to here, a move that has no closed form is counted; beyond, it is taken for an even one
    MAX_EFFORT = 1 << 20  # choices tried, and ranks counted. The best choice so far then stands.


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


cdef struct Score:
    double moved  # bytes
    int changed  # operands
    bint is_partial


cdef inline bint is_better(Score a, Score b) noexcept:
    if a.moved != b.moved:
        return a.moved < b.moved
    return a.changed < b.changed if a.changed != b.changed else a.is_partial < b.is_partial


cdef str SUM = "sum"


@cython.final
cdef class Search:
    cdef Mesh mesh
    cdef tuple layouts
    cdef int64_t sizes[MAX_AXES]
    cdef int axis_count, operand_count, label_count
    cdef Operand* operands
    cdef Label* labels
    cdef Choice* choice
    cdef Choice* best
    cdef Score best_score
    cdef int64_t effort
    cdef bint allows_uneven  # new cuts, as some operand's cuts do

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
            if not (linear and (only_moves or (<Layout>self.layouts[i]).op in (None, SUM, "mean"))):
                self.operands[i].keepable = 0
        return 0

    cdef int run(self) except -1:
        cdef int new_cuts
        self.best_score = Score(INFINITY, 0, False)
        self.choice.step_count = self.choice.first_step[0] = 0
        for new_cuts in range(self.axis_count + 1):
            self.choose_steps(0, 0, 0, new_cuts)
        return 0

    cdef inline bint is_over(self) noexcept:
        return self.best_score.moved == 0 or (self.effort > MAX_EFFORT and self.best_score.moved < INFINITY)

    cdef int choose_steps(self, int label, uint64_t used, uint64_t summed, int new_cuts) except -1:
        """Try every way to go on from the steps chosen so far, with exactly `new_cuts` more. Longer lists go first."""
        cdef Choice* choice = self.choice
        self.effort += 1
        if self.is_over():
            return 0
        if label == self.label_count:
            choice.summed = summed
            return 0 if new_cuts else self.choose_partial(0, used, <PyObject*>SUM if summed else NULL)
        cdef bint is_open = not self.labels[label].stays_whole
        if choice.step_count > choice.first_step[label]:
            is_open = not choice.steps[choice.step_count - 1].has_halo
        if is_open:
            self.extend(label, used, summed, new_cuts)
        choice.first_step[label + 1] = choice.step_count
        return self.choose_steps(label + 1, used, summed, new_cuts)

    cdef int extend(self, int label, uint64_t used, uint64_t summed, int new_cuts) except -1:
        cdef Choice* choice = self.choice
        cdef const Step* offers[MAX_OPERANDS]
        cdef const Step* offer
        cdef uint64_t offered_axes = 0, bit
        cdef int i, earlier, axis, offer_count = 0
        for i in range(self.operand_count):
            offer = self.next_step_of(&self.operands[i], label)
            if offer == NULL or offer.axes & used or (offer.duplicates and self.labels[label].is_summed):
                continue
            for earlier in range(offer_count):
                if same_step(offer, offers[earlier]):
                    break
            else:
                offers[offer_count] = offer
                offer_count += 1
                offered_axes |= offer.axes if offer.axis >= 0 else 0
                self.try_step(offer[0], label, used, summed, new_cuts)

        cdef Step step = Step(NULL, 0, 0, False, False, False, 1, 1, self.labels[label].length)
        if choice.step_count > choice.first_step[label]:
            step.length = choice.steps[choice.step_count - 1].length
            step.above = choice.steps[choice.step_count - 1].above * choice.steps[choice.step_count - 1].pieces
        cdef int64_t n = step.length
        for axis in range(self.axis_count if new_cuts else 0):
            bit = <uint64_t>1 << axis
            step.axes, step.axis, step.pieces = bit, axis, self.sizes[axis]
            if step.pieces > 1 and not bit & (used | offered_axes):
                step.is_even = n != VARIES and n % step.pieces == 0
                step.length = n // step.pieces if step.is_even else VARIES
                if step.is_even or self.allows_uneven:
                    self.try_step(step, label, used, summed, new_cuts - 1)
        return 0

    cdef inline int try_step(self, Step step, int label, uint64_t used, uint64_t summed, int new_cuts) except -1:
        self.choice.steps[self.choice.step_count] = step
        self.choice.step_count += 1
        if self.labels[label].is_summed:
            summed |= step.axes
        self.choose_steps(label, used | step.axes, summed, new_cuts)
        self.choice.step_count -= 1
        return 0

    cdef const Step* next_step_of(self, const Operand* operand, int label) except? NULL:
        """The operand's next step for a label, if its steps so far are the chosen ones; else NULL."""
        cdef int dim, count = self.choice.step_count - self.choice.first_step[label]
        cdef const Step* chosen = &self.choice.steps[self.choice.first_step[label]]
        for dim in range(operand.ndim):
            if operand.labels[dim] == label and operand.shape[dim] == self.labels[label].length:
                if step_count(operand, dim) > count and shared_steps(operand, dim, chosen, count) == count:
                    return &operand.steps[operand.first_step[dim] + count]
        return NULL

    cdef int choose_partial(self, int index, uint64_t used, PyObject* op) except -1:
        """Try every way for the operands from `index` on to keep partial axes, all with one op. More go first."""
        if index == self.operand_count:
            self.choice.op = op
            return self.score()
        cdef const Operand* operand = &self.operands[index]
        cdef uint64_t free = operand.keepable & ~used
        if free and op != NULL and <object>op != <object>operand.op:
            free = 0
        cdef uint64_t kept = free
        while not self.is_over():
            self.effort += 1
            self.choice.kept[index] = kept
            self.choose_partial(index + 1, used | kept, <PyObject*>operand.op if kept else op)
            if not kept:
                break
            kept = (kept - 1) & free  # the next subset
        return 0

    cdef int score(self) except -1:
        cdef Score score = Score(0, 0, self.choice.op != NULL)
        cdef int i
        for i in range(self.operand_count):
            if not self.fits(self.choice, i):
                score.changed += 1
                score.moved += self.elements_moved(i) * self.operands[i].itemsize
                if score.moved > self.best_score.moved:
                    return 0
        if is_better(score, self.best_score):
            self.best_score = score
            memcpy(self.best, self.choice, <char*>&self.choice.steps[self.choice.step_count] - <char*>self.choice)
        return 0

    cdef inline int chosen_count(self, const Choice* choice, const Operand* operand, int dim) noexcept:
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

    cdef object result(self, tuple output_labels):
        cdef uint64_t partial = self.best.summed
        cdef list inputs = []
        cdef int i
        for i in range(self.operand_count):
            inputs.append(self.layouts[i] if self.fits(self.best, i) else self.layout_of(self.best, i))
            partial |= self.best.kept[i]
        output = self.layout_from([self.steps_of(self.best, i) for i in output_labels], partial, self.best.op)
        return tuple.__new__(Propagation, (tuple(inputs), output))


cdef inline int step_count(const Operand* operand, int dim) noexcept:
    return operand.first_step[dim + 1] - operand.first_step[dim]


cdef inline int shared_steps(const Operand* operand, int dim, const Step* chosen, int count) except -1:
    """With how many of the chosen steps a dim's own begin."""
    cdef int shared = 0
    count = min(count, step_count(operand, dim))
    while shared < count and same_step(&operand.steps[operand.first_step[dim] + shared], &chosen[shared]):
        shared += 1
    return shared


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


def propagate(equation, shapes, layouts, *, dtypes=None, linear=True):
    """The layouts in which every rank can compute an einsum on its own shards, and the layout of the result.

    Operands that fit each other are kept. Otherwise they get the layouts to which the fewest bytes move in all. The
    result is partial where a dim that is cut is summed. `equation` is as for `numpy.einsum`, broadcasts included.

    dtypes: one for each operand, if their sizes differ.
    linear: pass False for any operation that is no sum of products, such as an addition, a GELU, a maximum or a norm.
        Partial values are then reduced first, and the dims that the result lacks are made whole.

    >>> import layoutmath as lm
    >>> mesh = lm.Mesh({"dp": 2, "tp": 4})
    >>> hidden, weight = lm.Layout(mesh, ("dp", "tp")), lm.Layout(mesh, ("tp",))
    >>> lm.propagate("ij,jk->ik", [(6, 8), (8, 5)], [hidden, weight]).output
    Layout(Mesh({'dp': 2, 'tp': 4}), ('dp',), partial='tp')
    """
    cdef tuple given_shapes = snapshot(shapes, "shapes", MAX_OPERANDS)
    cdef tuple given = snapshot(layouts, "layouts", MAX_OPERANDS)
    cdef Py_ssize_t i
    if not isinstance(equation, str):
        raise TypeError(f"equation must be a string, such as 'ij,jk->ik', not {type(equation).__name__}")
    if not given or len(given) != len(given_shapes):
        raise LayoutError(f"shapes has {len(given_shapes)} entries and layouts {len(given)}; give one for each operand")
    for i in range(len(given)):
        if type(given[i]) is not Layout:
            raise TypeError(f"layouts[{i}] must be a Layout, not {type(given[i]).__name__} {given[i]!r:.80}")
        if (<Layout>given[i]).mesh is not (<Layout>given[0]).mesh and given[i].mesh != given[0].mesh:
            raise LayoutError(
                f"layouts[{i}] is on {given[i].mesh!r:.120}, but layouts[0] is on {given[0].mesh!r:.120};"
                " move the operands to one mesh first"
            )
    cdef Search search = Search.__new__(Search)
    output_labels = search.read(equation if type(equation) is str else str.__str__(equation), given_shapes, given)
    if dtypes is not None:
        dtypes = snapshot(dtypes, "dtypes", MAX_OPERANDS)
        if len(dtypes) != len(given):
            raise LayoutError(f"dtypes has {len(dtypes)} entries, but must have one for each of {len(given)} operands")
        for i in range(len(given)):
            search.operands[i].itemsize = as_dtype(dtypes[i], f"dtypes[{i}]").itemsize
    search.limit_partial_values(linear)
    search.run()
    return search.result(output_labels)
