from libc.stdint cimport INT64_MAX, int64_t

from layoutmath.core.indexing.vectors cimport grow


# Pairs index x + i * x_stride + j with index y + i * y_stride + j, for i < count and j < length.
# Neither stride is less than the length, and no stored run is empty.
cdef struct Run:
    int64_t x, y, length, count, x_stride, y_stride


# A stack of runs. It moves when it grows, so a list of runs on it is a RunList, not a pointer.
cdef struct Runs:
    Run* at
    Py_ssize_t size, capacity


cdef struct RunList:
    Py_ssize_t start, stop


cdef enum Space:
    X, Y


cdef int match_strided(Runs* out, Run a, Run b) except -1 nogil
cdef int match_all(Runs* out, const Runs* first, RunList a, RunList b, Space space) except -1 nogil
cdef int clip(Runs* runs, RunList* span, Space space, int64_t start, int64_t stop) except -1 nogil


cdef inline Run interval(int64_t x, int64_t y, int64_t length) noexcept nogil:
    return Run(x, y, length, 1, length, length)


cdef inline Run facing(Run run, Space space) noexcept nogil:
    """The run with that side as its x."""
    if space == X:
        return run
    return Run(run.y, run.x, run.length, run.count, run.y_stride, run.x_stride)


cdef inline int push_run(Runs* runs, Run run) except -1 nogil:
    if runs.size == runs.capacity:
        grow(&runs.at, &runs.capacity, runs.size + 1, sizeof(Run))
    # Field by field: copying a struct whose fields were only just stored stalls the processor.
    cdef Run* top = &runs.at[runs.size]
    runs.size += 1
    top.x = run.x
    top.y = run.y
    if run.count == 1 or run.x_stride == run.length == run.y_stride:
        top.count = 1
        top.length = top.x_stride = top.y_stride = run.length * run.count
    else:
        top.count, top.length, top.x_stride, top.y_stride = run.count, run.length, run.x_stride, run.y_stride
    return 0


cdef inline int match_pair(Runs* out, const Run* a, const Run* b, Space space) except -1 nogil:
    """Where `a` and `b` share an index on `side`, pair their other two: `a`'s becomes x and `b`'s becomes y."""
    if a.count > 1 or b.count > 1:
        return match_strided(out, facing(a[0], space), facing(b[0], space))
    cdef int64_t lead = b.x - a.x if space == X else b.y - a.y
    cdef int64_t into_a = max(lead, 0), into_b = max(-lead, 0)
    cdef int64_t length = min(a.length - into_a, b.length - into_b)
    if length > 0:
        push_run(out, interval((a.y if space == X else a.x) + into_a, (b.y if space == X else b.x) + into_b, length))
    return 0


cdef inline int match(Runs* out, RunList* result, const Runs* first, RunList a, RunList b, Space space) except -1 nogil:
    """Match the list `a` of `first` with the list `b` of `out` on `side`. This both composes and intersects."""
    result.start = out.size
    if a.stop - a.start == 1 and b.stop - b.start == 1:
        match_pair(out, &first.at[a.start], &out.at[b.start], space)
    else:
        match_all(out, first, a, b, space)
    result.stop = out.size
    return 0


cdef inline int64_t next_in_run(const Run* run, int64_t x) noexcept nogil:
    """The run's least x that is at least `x`, or INT64_MAX."""
    if x <= run.x:
        return run.x
    if run.count == 1:
        return x if x - run.x < run.length else INT64_MAX
    cdef int64_t block = (x - run.x) // run.x_stride
    if block < run.count and (x - run.x) % run.x_stride < run.length:
        return x
    return run.x + (block + 1) * run.x_stride if block + 1 < run.count else INT64_MAX


cdef inline int64_t next_in_list(const Runs* runs, RunList span, Space space, int64_t index) noexcept nogil:
    cdef int64_t least = INT64_MAX
    cdef Run run
    cdef Py_ssize_t i
    for i in range(span.start, span.stop):
        run = facing(runs.at[i], space)
        least = min(least, next_in_run(&run, index))
    return least
