"""Search for the choice of layouts that moves the fewest bytes.

A label's steps start as some operand's do, and may go on with new plain cuts: to slice a replica is free, and makes
what must move smaller. Choices are tried with no new cuts first, then with one, and so on. The first that moves nothing
ends the search.
"""

cimport cython
from cpython.ref cimport PyObject
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from layoutmath.core.algebra.choices cimport MAX_OPERANDS, Choice, Einsum, shared_steps, step_count
from layoutmath.core.algebra.operands cimport Operand, Step, same_step
from layoutmath.core.arrays cimport as_dtype
from layoutmath.core.checks cimport snapshot
from layoutmath.core.indexing.shapes cimport VARIES
from layoutmath.core.layout cimport Layout

from layoutmath.core.values import Propagation
from layoutmath.errors import LayoutError

cdef enum:
    MAX_EFFORT = 1 << 20  # past this, the best choice so far stands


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
cdef class Search(Einsum):
    cdef Score best_score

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

    cdef object result(self, tuple output_labels):
        cdef uint64_t partial = self.best.summed
        cdef list inputs = []
        cdef int i
        for i in range(self.operand_count):
            inputs.append(self.layouts[i] if self.fits(self.best, i) else self.layout_of(self.best, i))
            partial |= self.best.kept[i]
        output = self.layout_from([self.steps_of(self.best, i) for i in output_labels], partial, self.best.op)
        return tuple.__new__(Propagation, (tuple(inputs), output))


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
