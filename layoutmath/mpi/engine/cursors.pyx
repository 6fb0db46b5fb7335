"""A pack cursor shows a list of regions, in any arrays of any strides and item sizes, as one stream of bytes."""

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

cdef extern from "layoutmath/mpi/engine/signals.h" nogil:
    double seconds "lm_seconds"() noexcept

cdef enum:
    SAMPLE = 16 << 10  # bytes that a tuner times with each kind of store
    TRUST = 16  # fills

cdef double CLEAR_GAIN = 1.3  # streaming must win by this much, since its reader then has to go to memory


cdef void transfer(PackCursor* cursor, char* buffer, int64_t n, Stores stores) noexcept nogil:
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
        elif writing:
            moved = unpack(&cursor.place, buffer, moved // cursor.itemsize, stores) * cursor.itemsize
        else:
            moved = pack(&cursor.place, buffer, moved // cursor.itemsize, stores) * cursor.itemsize
        cursor.left -= moved
        buffer += moved
        n -= moved
    end_stores(stores)


cdef void fill(PackCursor* cursor, char* buffer, int64_t n, StoreTuner* tuner) noexcept nogil:
    if n < 3 * SAMPLE:
        transfer(cursor, buffer, n, CACHED)
    elif tuner.trusted:
        tuner.trusted -= 1
        transfer(cursor, buffer, n, tuner.best)
    else:
        transfer(cursor, buffer, n - 2 * SAMPLE, tuner.best)  # first, so that both samples find the source flowing
        time_stores(cursor, buffer + n - 2 * SAMPLE, tuner)


cdef void time_stores(PackCursor* cursor, char* buffer, StoreTuner* tuner) noexcept nogil:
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


cdef int64_t copy_some(PackCursor* dst, PackCursor* src, int64_t n, char* bounce, Stores stores) noexcept nogil:
    cdef const Region* region = src.next
    if not src.left and not dst.left and region.boxes and region.boxes == dst.next.boxes:  # both sides of one transfer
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
    if region.boxes:
        cursor.flat = contiguous_start(view, region.boxes, region.box_count, region.loops, cursor.side)
    else:
        cursor.flat = view.data if view.contiguous else NULL
    if cursor.flat:
        cursor.flat += region.start * region.itemsize
        return
    if region.boxes:
        cursor.place = box_cursor(view, region.boxes, region.box_count, region.loops, cursor.side)
    else:
        cursor.place = array_cursor(view, count_items(view))
    cursor.itemsize = region.itemsize
    if region.start:
        skip(&cursor.place, region.start)


cdef int64_t count_items(const View* view) noexcept nogil:
    cdef int64_t size = 1
    cdef int axis
    for axis in range(view.ndim):
        size *= view.shape[axis]
    return size


cdef int64_t transfer_split(PackCursor* cursor, char* buffer, int64_t n) noexcept nogil:
    """Move up to `n` bytes of one element, and return how many."""
    n = min(n, cursor.itemsize - cursor.carried)
    if cursor.side == DST_SIDE:
        memcpy(cursor.carry + cursor.carried, buffer, n)
        if cursor.carried + n == cursor.itemsize:
            unpack(&cursor.place, cursor.carry, 1, CACHED)
    else:
        if not cursor.carried:
            pack(&cursor.place, cursor.carry, 1, CACHED)
        memcpy(buffer, cursor.carry + cursor.carried, n)
    cursor.carried = (cursor.carried + n) % cursor.itemsize
    return n
