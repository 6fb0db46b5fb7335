"""A pack cursor shows a list of regions, in any arrays of any strides and item sizes, as one stream of bytes.

It is the one place that knows whether an array lies on a device, or is cast on its way. So every collective takes both.
"""

from cpython.buffer cimport PyBUF_WRITE
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from layoutmath.core.kernels.cast cimport run_cast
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
    next_run,
    pack,
    skip,
    unpack,
)

cdef extern from "layoutmath/mpi/engine/signals.h" nogil:
    double seconds "lm_seconds"() noexcept

cdef enum:
    SAMPLE = 16 << 10  # bytes that a tuner times with each kind of store
    TRUST = 16  # fills
    CAST_BYTES = 8 << 10  # that are cast at a time, between two buffers in the first cache
    LONG_RUN = 64  # adjacent elements that are worth casting where they lie

cdef double CLEAR_GAIN = 1.3  # streaming must win by this much, since its reader then has to go to memory


cdef int transfer(PackCursor* cursor, char* buffer, int64_t n, Stores stores) except -1 nogil:
    cdef int64_t moved
    cdef bint writing = cursor.side == DST_SIDE
    while n:
        open_region(cursor)
        moved = min(n, cursor.left)
        if cursor.flat:
            if cursor.flat != buffer:  # as it is when a broadcast's root names its input as `out`
                copy_bytes(cursor.flat if writing else buffer, buffer if writing else cursor.flat, moved, stores)
            cursor.flat += moved
        elif cursor.carried or moved < cursor.itemsize:
            moved = transfer_split(cursor, buffer, moved)
        else:
            moved = move_elements(cursor, buffer, moved // cursor.itemsize, stores) * cursor.itemsize
        cursor.left -= moved
        buffer += moved
        n -= moved
    end_stores(stores)
    return 0


cdef inline int64_t move_elements(PackCursor* cursor, char* buffer, int64_t count, Stores stores) except -1 nogil:
    """Read or write up to `count` whole elements of the open region, in the wire's dtype, and return how many."""
    if cursor.conversions[open_buffer(cursor)].casts:
        return cast_elements(cursor, buffer, count, stores)
    return move_stored(cursor, buffer, count, stores)


cdef int64_t cast_elements(PackCursor* cursor, char* buffer, int64_t count, Stores stores) except -1 nogil:
    cdef Py_ssize_t index = open_buffer(cursor)
    cdef const Conversion* conversion = &cursor.conversions[index]
    cdef char[CAST_BYTES] stored
    cdef char[CAST_BYTES] converted
    cdef char* source = NULL
    cdef int64_t run, period = 0
    count = min(count, CAST_BYTES // max(cursor.views[index].itemsize, cursor.itemsize))
    if cursor.side == DST_SIDE:
        run_cast(&conversion.store, stored, buffer, count)
        return move_stored(cursor, stored, count, stores)
    run = 0 if conversion.staging else next_run(&cursor.place, &source, &period)
    if run >= LONG_RUN:  # the arithmetic then hides behind the wait for memory
        count = skip(&cursor.place, min(count, run))
        cursor.passed += count
    else:
        source, period = stored, 0
        move_stored(cursor, stored, count, CACHED)
    if stores == CACHED:
        run_cast(&conversion.load, buffer, source, count, period)
    else:
        run_cast(&conversion.load, converted, source, count, period)
        copy_bytes(buffer, converted, count * cursor.itemsize, stores)
    return count


cdef inline int64_t move_stored(PackCursor* cursor, char* buffer, int64_t count, Stores stores) except -1 nogil:
    """The same in the array's own dtype, and always `count` of them."""
    if cursor.conversions[open_buffer(cursor)].staging:
        move_staged(cursor, buffer, count)
    elif cursor.side == DST_SIDE:
        unpack(&cursor.place, buffer, count, stores)
    else:
        pack(&cursor.place, buffer, count, stores)
    cursor.passed += count
    return count


cdef int move_staged(PackCursor* cursor, char* buffer, int64_t count) except -1 with gil:
    cdef const Region* region = cursor.next - 1
    memory = PyMemoryView_FromMemory(buffer, count * cursor.views[region.buffer].itemsize, PyBUF_WRITE)
    staging = <object>cursor.conversions[region.buffer].staging
    staging.move(<size_t>cursor, <object>region.source, cursor.passed, memory, cursor.side == DST_SIDE)
    return 0


cdef inline Py_ssize_t open_buffer(const PackCursor* cursor) noexcept nogil:
    return (cursor.next - 1).buffer


cdef inline bint is_converted(const PackCursor* cursor, const Region* region) noexcept nogil:
    return cursor.conversions[region.buffer].casts or cursor.conversions[region.buffer].staging != NULL


cdef int fill(PackCursor* cursor, char* buffer, int64_t n, StoreTuner* tuner) except -1 nogil:
    if n < 3 * SAMPLE:
        transfer(cursor, buffer, n, CACHED)
    elif tuner.trusted:
        tuner.trusted -= 1
        transfer(cursor, buffer, n, tuner.best)
    else:
        transfer(cursor, buffer, n - 2 * SAMPLE, tuner.best)  # first, so that both samples find the source flowing
        time_stores(cursor, buffer + n - 2 * SAMPLE, tuner)
    return 0


cdef int time_stores(PackCursor* cursor, char* buffer, StoreTuner* tuner) except -1 nogil:
    """An interrupt can spoil a timing, so it takes two in a row to change the tuner's mind."""
    cdef double start = seconds()
    transfer(cursor, buffer, SAMPLE, CACHED)
    cdef double middle = seconds()
    transfer(cursor, buffer + SAMPLE, SAMPLE, ALL_STREAMED)
    cdef Stores faster = ALL_STREAMED if middle - start > CLEAR_GAIN * (seconds() - middle) else CACHED
    if faster == tuner.best or tuner.doubted:
        tuner[0] = StoreTuner(faster, False, TRUST)
    else:
        tuner.doubted = True
    return 0


cdef int64_t stretch(PackCursor* cursor, int64_t n) noexcept nogil:
    open_region(cursor)
    return min(n, cursor.left) if cursor.flat else min(n, cursor.left, <int64_t>BOUNCE)


cdef char* borrow(PackCursor* cursor, int64_t n) noexcept nogil:
    open_region(cursor)
    if not cursor.flat or n > cursor.left:
        return NULL
    cursor.flat += n
    cursor.left -= n
    return cursor.flat - n


cdef int64_t copy_some(PackCursor* dst, PackCursor* src, int64_t n, char* bounce, Stores stores) except -1 nogil:
    cdef const Region* region = src.next
    cdef bint one_transfer = not src.left and not dst.left and region.boxes and region.boxes == dst.next.boxes
    if one_transfer and not is_converted(src, region) and not is_converted(dst, dst.next):
        copy_views(
            &dst.views[dst.next.buffer], &src.views[region.buffer], region.boxes, region.box_count, region.loops, stores
        )
        end_stores(stores)
        src.next += 1
        dst.next += 1
        return region.size * region.itemsize

    open_region(src)
    open_region(dst)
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


cdef inline void open_region(PackCursor* cursor) noexcept nogil:
    """Open the next region if the current one is used up."""
    if cursor.left:
        return
    cdef const Region* region = cursor.next
    cdef const View* view = &cursor.views[region.buffer]
    cursor.next += 1
    cursor.left = region.size * region.itemsize
    if is_converted(cursor, region):
        cursor.flat = NULL
    elif region.boxes:
        cursor.flat = contiguous_start(view, region.boxes, region.box_count, region.loops, cursor.side)
    else:
        cursor.flat = view.data if view.contiguous else NULL
    if cursor.flat:
        cursor.flat += region.start * region.itemsize
        return
    cursor.itemsize, cursor.passed = region.itemsize, 0
    if cursor.conversions[region.buffer].staging:
        return
    if region.boxes:
        cursor.place = box_cursor(view, region.boxes, region.box_count, region.loops, cursor.side)
    else:
        cursor.place = array_cursor(view, count_items(view))
    if region.start:
        skip(&cursor.place, region.start)


cdef int64_t count_items(const View* view) noexcept nogil:
    cdef int64_t size = 1
    cdef int axis
    for axis in range(view.ndim):
        size *= view.shape[axis]
    return size


cdef int64_t transfer_split(PackCursor* cursor, char* buffer, int64_t n) except -1 nogil:
    """Move up to `n` bytes of one element, and return how many."""
    n = min(n, cursor.itemsize - cursor.carried)
    if cursor.side == DST_SIDE:
        memcpy(cursor.carry + cursor.carried, buffer, n)
        if cursor.carried + n == cursor.itemsize:
            move_elements(cursor, cursor.carry, 1, CACHED)
    else:
        if not cursor.carried:
            move_elements(cursor, cursor.carry, 1, CACHED)
        memcpy(buffer, cursor.carry + cursor.carried, n)
    cursor.carried = (cursor.carried + n) % cursor.itemsize
    return n
