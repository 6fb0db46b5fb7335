"""Strided runs: pairings of two index spaces whose size does not grow with the number of indices.

A cut pairs the indices of a dim with those of one piece, a shard pairs its own with the tensor's, and a transfer pairs
the sender's with the receiver's. `match` makes each of these from the one before.
"""

from libc.stdint cimport int64_t

from layoutmath.core.checks cimport ceil_div, floor_div, gcd, mul_overflows
from layoutmath.core.indexing.vectors cimport MAX_ITEMS, refuse_size


cdef inline int64_t end_of(const Run* run) noexcept nogil:
    return run.x + (run.count - 1) * run.x_stride + run.length


cdef inline Run part_of_block(const Run* run, int64_t block, int64_t start, int64_t stop) noexcept nogil:
    cdef int64_t x = run.x + block * run.x_stride
    cdef int64_t skipped = max(start - x, 0)
    return interval(x + skipped, run.y + block * run.y_stride + skipped, min(stop - x, run.length) - skipped)


cdef int clip_run(Run run, int64_t start, int64_t stop, Run* out) noexcept nogil:
    """The run within [start, stop) of x: a partial block, whole blocks, a partial block. Returns how many."""
    cdef int count = 0
    start, stop = next_in_run(&run, start), min(stop, end_of(&run))
    if start >= stop:
        return 0
    cdef int64_t first = (start - run.x) // run.x_stride, last = (stop - 1 - run.x) // run.x_stride
    if first == last:
        out[0] = part_of_block(&run, first, start, stop)
        return 1
    cdef bint cut_head = start > run.x + first * run.x_stride
    cdef bint cut_tail = stop < run.x + last * run.x_stride + run.length
    if cut_head:
        out[count] = part_of_block(&run, first, start, stop)
        count += 1
        first += 1
    if first <= last - cut_tail:
        out[count] = Run(
            run.x + first * run.x_stride, run.y + first * run.y_stride, run.length,
            last - cut_tail - first + 1, run.x_stride, run.y_stride,
        )
        count += 1
    if cut_tail:
        out[count] = part_of_block(&run, last, start, stop)
        count += 1
    return count


cdef int clip(Runs* runs, RunList* span, Space space, int64_t start, int64_t stop) except -1 nogil:
    """Point `span` at a copy of its runs that keeps only the indices [start, stop) of that side."""
    cdef Run kept[3]
    cdef Py_ssize_t i, top = runs.size
    cdef int k
    for i in range(span.start, span.stop):
        for k in range(clip_run(facing(runs.at[i], space), start, stop, kept)):
            push_run(runs, facing(kept[k], space))
    span[0] = RunList(top, runs.size)
    return 0


cdef int match_all(Runs* out, const Runs* first, RunList a, RunList b, Space space) except -1 nogil:
    cdef Py_ssize_t i, k
    if (a.stop - a.start) * (b.stop - b.start) > 32 * MAX_ITEMS:
        refuse_size()
    for i in range(a.start, a.stop):
        for k in range(b.start, b.stop):
            match_pair(out, &first.at[i], &out.at[k], space)
    return 0


cdef int match_blocks(
    Runs* out, const Run* coarse, const Run* fine, int64_t first, int64_t stop, Space space
) except -1 nogil:
    """Clip `fine` to each of the blocks [first, stop) of `coarse`, whose ys go to `side` of the result."""
    cdef Run kept[3]
    cdef int64_t block, x, y
    cdef int k
    for block in range(first, stop):
        x, y = coarse.x + block * coarse.x_stride, coarse.y + block * coarse.y_stride
        for k in range(clip_run(fine[0], x, x + coarse.length, kept)):
            kept[k].x = y + (kept[k].x - x)
            push_run(out, facing(kept[k], space))
    return 0


cdef int match_periods(
    Runs* out, const Run* coarse, const Run* fine, int64_t first, int64_t period, Space space
) except -1 nogil:
    """The two runs meet alike every `period` indices, so each meeting in one period starts one strided run."""
    cdef int64_t coarse_step = period // coarse.x_stride, fine_step = period // fine.x_stride
    cdef int64_t i, k, x, last, lead, skipped, count
    for i in range(first, first + coarse_step):
        x = coarse.x + i * coarse.x_stride - fine.x
        # k may be negative here: such a block does not exist, but its recurrences do.
        last = floor_div(x + coarse.length - 1, fine.x_stride)
        for k in range(floor_div(x - fine.length, fine.x_stride) + 1, last + 1):
            skipped = ceil_div(-k, fine_step) if k < 0 else 0
            count = min(ceil_div(coarse.count - i, coarse_step), ceil_div(max(fine.count - k, 0), fine_step)) - skipped
            if count <= 0:
                continue
            lead = k * fine.x_stride - x  # how far the fine block starts after the coarse one
            push_run(out, facing(Run(
                coarse.y + (i + skipped * coarse_step) * coarse.y_stride + max(lead, 0),
                fine.y + (k + skipped * fine_step) * fine.y_stride + max(-lead, 0),
                min(coarse.length, lead + fine.length) - max(lead, 0),
                count,
                coarse_step * coarse.y_stride if count > 1 else 0,
                fine_step * fine.y_stride if count > 1 else 0,
            ), space))
    return 0


cdef int match_strided(Runs* out, Run a, Run b) except -1 nogil:
    """`match_pair` on x, in general: block by block or period by period, whichever gives fewer runs."""
    cdef bint a_is_coarse = a.count == 1 or (b.count > 1 and a.x_stride >= b.x_stride)
    cdef Run* coarse = &a if a_is_coarse else &b
    cdef Run* fine = &b if a_is_coarse else &a
    cdef Space space = X if a_is_coarse else Y
    cdef int64_t start = max(a.x, b.x), stop = min(end_of(&a), end_of(&b))
    if start >= stop:
        return 0
    cdef int64_t first = (start - coarse.x) // coarse.x_stride, last = (stop - 1 - coarse.x) // coarse.x_stride
    cdef int64_t blocks_per_period = fine.x_stride // gcd(a.x_stride, b.x_stride), meetings = 0
    cdef bint periodic = (
        not mul_overflows(blocks_per_period, coarse.length // fine.x_stride + 1, &meetings) and meetings <= last - first
    )
    if (meetings if periodic else last - first) > MAX_ITEMS:
        refuse_size()
    if periodic:
        return match_periods(out, coarse, fine, first, blocks_per_period * coarse.x_stride, space)
    return match_blocks(out, coarse, fine, first, last + 1, space)
