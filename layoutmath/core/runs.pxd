from libc.stdint cimport INT64_MAX, int64_t

from layoutmath.core.vectors cimport grow


# Pairs index x + i * x_stride + j with index y + i * y_stride + j, for i < count and j < length.
# Neither stride is less than the length, and no stored run is empty.
cdef struct Run:
    int64_t x, y, length, count, x_stride, y_stride


# A stack of runs. It moves when it grows, so a list of runs on it is a Span, not a pointer.
cdef struct Runs:
    Run* at
    Py_ssize_t size, capacity


cdef struct Span:
    Py_ssize_t start, stop


cdef enum Side:
    X, Y


cdef int match_strided(Runs* out, Run a, Run b) except -1 nogil
cdef int check_match_cost(Span a, Span b) except -1 nogil
cdef int clip(Runs* runs, Span* span, Side side, int64_t start, int64_t stop) except -1 nogil


cdef inline Run interval(int64_t x, int64_t y, int64_t length) noexcept nogil:
    return Run(x, y, length, 1, length, length)


cdef inline Run facing(Run run, Side side) noexcept nogil:
    """The run with that side as its x."""
    if side == X:
        return run
    return Run(run.y, run.x, run.length, run.count, run.y_stride, run.x_stride)


cdef inline int push_run(Runs* runs, Run run) except -1 nogil:
    if run.count == 1 or run.x_stride == run.length == run.y_stride:
        run = interval(run.x, run.y, run.length * run.count)
    if runs.size == runs.capacity:
        grow(&runs.at, &runs.capacity, runs.size + 1, sizeof(Run))
    runs.at[runs.size] = run
    runs.size += 1
    return 0


cdef inline int match_pair(Runs* out, Run a, Run b) except -1 nogil:
    """Where `a` and `b` share an x, pair their two ys: `a`'s becomes x and `b`'s becomes y."""
    cdef int64_t start, stop
    if a.count > 1 or b.count > 1:
        return match_strided(out, a, b)
    start, stop = max(a.x, b.x), min(a.x + a.length, b.x + b.length)
    if start < stop:
        push_run(out, interval(a.y + (start - a.x), b.y + (start - b.x), stop - start))
    return 0


cdef inline int match(
    Runs* out, Span* result, const Runs* first, Span a, Span b, Side side
) except -1 nogil:
    """Match the list `a` of `first` with the list `b` of `out` on `side`. This both composes and intersects."""
    cdef Py_ssize_t i, k
    if a.stop - a.start > 1:
        check_match_cost(a, b)
    result.start = out.size
    for i in range(a.start, a.stop):
        for k in range(b.start, b.stop):
            match_pair(out, facing(first.at[i], side), facing(out.at[k], side))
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


cdef inline int64_t next_in_span(const Runs* runs, Span span, Side side, int64_t index) noexcept nogil:
    cdef int64_t least = INT64_MAX
    cdef Run run
    cdef Py_ssize_t i
    for i in range(span.start, span.stop):
        run = facing(runs.at[i], side)
        least = min(least, next_in_run(&run, index))
    return least
