"""A tape shows a list of spans, in any arrays of any strides and item sizes, as one stream of bytes."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from layoutmath.core.kernels.copy cimport (
    ALL_STREAMED,
    CACHED,
    DST_SIDE,
    Stores,
    View,
    array_cursor,
    box_cursor,
    contiguous_start,
    copy_bytes,
    copy_views,
    end_stores,
    pack,
    skip,
    unpack,
)

cdef extern from "layoutmath/mpi/signals.h" nogil:
    double seconds "lm_seconds"() noexcept

cdef enum:
    SAMPLE = 16 << 10  # bytes that a gauge times with each kind of store
    TRUST = 16  # fills

cdef double CLEAR_GAIN = 1.3  # streaming must win by this much, since its reader then has to go to memory


cdef void transfer(Tape* tape, char* buffer, int64_t n, Stores stores) noexcept nogil:
    cdef int64_t moved
    cdef bint writing = tape.side == DST_SIDE
    while n:
        open_span(tape)
        moved = min(n, tape.left)
        if tape.flat:
            if tape.flat != buffer:  # as it is when a broadcast's root names its input as `out`
                copy_bytes(tape.flat if writing else buffer, buffer if writing else tape.flat, moved, stores)
            tape.flat += moved
        elif tape.carried or moved < tape.itemsize:
            moved = transfer_split(tape, buffer, moved)
        elif writing:
            moved = unpack(&tape.cursor, buffer, moved // tape.itemsize, stores) * tape.itemsize
        else:
            moved = pack(&tape.cursor, buffer, moved // tape.itemsize, stores) * tape.itemsize
        tape.left -= moved
        buffer += moved
        n -= moved
    end_stores(stores)


cdef void fill(Tape* tape, char* buffer, int64_t n, Gauge* gauge) noexcept nogil:
    if n < 3 * SAMPLE:
        transfer(tape, buffer, n, CACHED)
    elif gauge.trusted:
        gauge.trusted -= 1
        transfer(tape, buffer, n, gauge.best)
    else:
        transfer(tape, buffer, n - 2 * SAMPLE, gauge.best)  # first, so that both samples find the source flowing
        weigh(tape, buffer + n - 2 * SAMPLE, gauge)


cdef void weigh(Tape* tape, char* buffer, Gauge* gauge) noexcept nogil:
    """An interrupt can spoil a timing, so it takes two in a row to change the gauge's mind."""
    cdef double start = seconds()
    transfer(tape, buffer, SAMPLE, CACHED)
    cdef double middle = seconds()
    transfer(tape, buffer + SAMPLE, SAMPLE, ALL_STREAMED)
    cdef Stores faster = ALL_STREAMED if middle - start > CLEAR_GAIN * (seconds() - middle) else CACHED
    if faster == gauge.best or gauge.doubted:
        gauge[0] = Gauge(faster, False, TRUST)
    else:
        gauge.doubted = True


cdef int64_t stretch(Tape* tape, int64_t n) noexcept nogil:
    open_span(tape)
    return min(n, tape.left) if tape.flat else min(n, tape.left, <int64_t>BOUNCE)


cdef char* borrow(Tape* tape, int64_t n) noexcept nogil:
    open_span(tape)
    if not tape.flat or n > tape.left:
        return NULL
    tape.flat += n
    tape.left -= n
    return tape.flat - n


cdef int64_t copy_some(Tape* dst, Tape* src, int64_t n, char* bounce, Stores stores) noexcept nogil:
    cdef const Span* span = src.next
    if not src.left and not dst.left and span.boxes and span.boxes == dst.next.boxes:  # both sides of one transfer
        copy_views(
            &dst.views[dst.next.buffer], &src.views[span.buffer], span.boxes, span.box_count, span.loops, stores
        )
        end_stores(stores)
        src.next += 1
        dst.next += 1
        return span.size * span.itemsize

    open_span(src)
    open_span(dst)
    n = min(n, src.left, dst.left)
    if src.flat:
        transfer(dst, borrow(src, n), n, stores)
    elif dst.flat:
        transfer(src, borrow(dst, n), n, stores)
    else:
        n = min(n, <int64_t>BOUNCE)
        transfer(src, bounce, n, CACHED)
        transfer(dst, bounce, n, stores)
    return n


cdef inline void open_span(Tape* tape) noexcept nogil:
    """Open the next span if the current one is used up."""
    if tape.left:
        return
    cdef const Span* span = tape.next
    cdef const View* view = &tape.views[span.buffer]
    tape.next += 1
    tape.left = span.size * span.itemsize
    if span.boxes:
        tape.flat = contiguous_start(view, span.boxes, span.box_count, span.loops, tape.side)
    else:
        tape.flat = view.data if view.contiguous else NULL
    if tape.flat:
        tape.flat += span.start * span.itemsize
        return
    if span.boxes:
        tape.cursor = box_cursor(view, span.boxes, span.box_count, span.loops, tape.side)
    else:
        tape.cursor = array_cursor(view, count_items(view))
    tape.itemsize = span.itemsize
    if span.start:
        skip(&tape.cursor, span.start)


cdef int64_t count_items(const View* view) noexcept nogil:
    cdef int64_t size = 1
    cdef int axis
    for axis in range(view.ndim):
        size *= view.shape[axis]
    return size


cdef int64_t transfer_split(Tape* tape, char* buffer, int64_t n) noexcept nogil:
    """Move up to `n` bytes of one element, and return how many."""
    n = min(n, tape.itemsize - tape.carried)
    if tape.side == DST_SIDE:
        memcpy(tape.carry + tape.carried, buffer, n)
        if tape.carried + n == tape.itemsize:
            unpack(&tape.cursor, tape.carry, 1, CACHED)
    else:
        if not tape.carried:
            pack(&tape.cursor, tape.carry, 1, CACHED)
        memcpy(buffer, tape.carry + tape.carried, n)
    tape.carried = (tape.carried + n) % tape.itemsize
    return n
