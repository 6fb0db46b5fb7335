"""The one copy kernel: strided boxes of any item size, between arrays of any strides.

`copy_boxes.h` turns boxes into nests of loops over bytes, `copy_nest.h` puts those in their best order, and
`copy_runs.h`, `copy_tiles.h` and `copy_streams.h` hold the innermost loops.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from layoutmath.core.arrays cimport as_array, as_output, may_overlap
from layoutmath.core.checks cimport MAX_DIMS, MAX_SIZE, add_overflows, mul_overflows, read_int

import os

from layoutmath.errors import LayoutError

cnp.import_array()

cdef extern from "layoutmath/core/kernels/variants.h":
    enum:
        LM_AVX512
    int lm_use_variant(int) noexcept

cdef extern from "layoutmath/core/kernels/copy_boxes.h" nogil:
    enum:
        LM_MAX_LOOPS
        LM_MAX_THREADS
    ctypedef enum lm_motion:
        LM_PACK
        LM_UNPACK
        LM_SKIP
    Stores lm_stores_for(const View*, int64_t, int64_t) noexcept
    void lm_copy_run(char*, const char*, Py_ssize_t, Stores) noexcept
    void lm_copy_boxes(const View*, const View*, const int64_t*, Py_ssize_t, int, Stores) noexcept
    void lm_copy_boxes_threaded(const View*, const View*, const int64_t*, Py_ssize_t, int, Stores, int) noexcept
    int64_t lm_advance(Cursor*, lm_motion, char*, int64_t, Stores) noexcept
    int64_t lm_next_run(const Cursor*, char**, int64_t*) noexcept
    char* lm_contiguous_start(const View*, const int64_t*, Py_ssize_t, int, Side) noexcept

cdef enum:
    LONG_COPY = 1 << 16  # bytes: below this, handing over the GIL can take longer than the copy
    BYTES_PER_THREAD = 1 << 21  # below this, starting a thread takes longer than it saves
    DEFAULT_THREADS = 8  # at most: a few cores fill the memory bus

cdef int thread_setting = 0  # 0 until it is set or first needed


def get_threads():
    """The most threads that one large `Plan.apply`, `Layout.shard` or `Layout.merge` uses.

    Unless `set_threads` was called, this is the environment variable `LAYOUTMATH_THREADS`, or else the number of
    cores that the process may run on, up to 8.

    >>> import layoutmath as lm
    >>> lm.get_threads() >= 1
    True
    """
    return current_threads()


def set_threads(threads):
    """Let each large in-memory copy use up to `threads` threads (1 to 256), or the default again for `None`.

    The setting holds for the whole process, and never changes a result. Copies under 4 MiB use one thread.

    >>> import layoutmath as lm
    >>> lm.set_threads(2)
    >>> lm.get_threads()
    2
    >>> lm.set_threads(None)
    """
    global thread_setting
    thread_setting = 0 if threads is None else read_threads(threads, "threads")


def copy_table(dst, src, table, *, threads=None, int64_t job_bytes=0):
    """Copy the boxes in `table`, an int64 array of shape `(boxes, 2 + 3 * loops)`, from `src` to `dst`.

    All boxes are checked before any is copied. In a C-contiguous array a loop may have any stride from 0 up; in any
    other, no loop may run off the end of an axis. Where boxes overlap in `dst`, it is not defined which one wins.
    `job_bytes` counts all the copies that this is one of. Together they may be worth passing the cache by.
    """
    cdef cnp.ndarray target = as_output(dst, "dst"), source = as_array(src, "src")
    cdef int most = 0 if threads is None else read_threads(threads, "threads")
    cdef cnp.ndarray rows = read_table(table, target, source)
    cdef const int64_t* boxes = <int64_t*>cnp.PyArray_DATA(rows)
    copy_with_threads(target, source, boxes, rows.shape[0], rows.shape[1] // 3, most, job_bytes)


def _relay_table(dst, src, table, chunk, bint streamed=False):
    """For tests: `copy_table` as two ranks would do it, `chunk` elements at a time. Returns the bytes on the wire."""
    cdef cnp.ndarray target = as_output(dst, "dst"), source = as_array(src, "src")
    cdef cnp.ndarray rows = read_table(table, target, source)
    cdef const int64_t* boxes = <int64_t*>cnp.PyArray_DATA(rows)
    cdef View target_view = view_of(target), source_view = view_of(source)
    cdef Cursor sender = box_cursor(&source_view, boxes, rows.shape[0], rows.shape[1] // 3, SRC_SIDE)
    cdef Cursor receiver = box_cursor(&target_view, boxes, rows.shape[0], rows.shape[1] // 3, DST_SIDE)
    cdef int64_t n = read_int(chunk, "chunk", 1)
    cdef bytearray buffer = bytearray(int(chunk) * source.itemsize), wire = bytearray()
    cdef Stores stores = ALL_STREAMED if streamed else CACHED
    while n:
        n = unpack(&receiver, <char*>buffer, pack(&sender, <char*>buffer, n, stores), stores)
        end_stores(stores)
        wire += buffer[:n * source_view.itemsize]
    return bytes(wire)


def _use_variant(int variant):
    """For tests: switch to the portable kernels (0), AVX2 (1) or AVX-512 (2), and return whether this CPU can."""
    return lm_use_variant(variant) == variant


lm_use_variant(LM_AVX512)


cdef int copy_boxes(cnp.ndarray dst, cnp.ndarray src, const int64_t* boxes, Py_ssize_t count, int loops) except -1:
    return copy_with_threads(dst, src, boxes, count, loops, 0, 0)


cdef void copy_views(
    const View* dst, const View* src, const int64_t* boxes, Py_ssize_t count, int loops, Stores stores
) noexcept nogil:
    lm_copy_boxes(dst, src, boxes, count, loops, stores)


cdef Stores stores_for(const View* dst, int64_t element, int64_t total_bytes) noexcept nogil:
    return lm_stores_for(dst, element, total_bytes)


cdef void copy_bytes(char* dst, const char* src, int64_t n, Stores stores) noexcept nogil:
    lm_copy_run(dst, src, n, stores)


cdef int64_t pack(Cursor* cursor, void* buffer, int64_t n, Stores stores) noexcept nogil:
    return lm_advance(cursor, LM_PACK, <char*>buffer, n, stores)


cdef int64_t unpack(Cursor* cursor, const void* buffer, int64_t n, Stores stores) noexcept nogil:
    return lm_advance(cursor, LM_UNPACK, <char*>buffer, n, stores)


cdef int64_t skip(Cursor* cursor, int64_t n) noexcept nogil:
    return lm_advance(cursor, LM_SKIP, NULL, n, CACHED)


cdef int64_t next_run(const Cursor* cursor, char** start, int64_t* period) noexcept nogil:
    return lm_next_run(cursor, start, period)


cdef char* contiguous_start(
    const View* array, const int64_t* boxes, Py_ssize_t count, int loops, Side side
) noexcept nogil:
    return lm_contiguous_start(array, boxes, count, loops, side)


cdef int copy_with_threads(
    cnp.ndarray dst, cnp.ndarray src, const int64_t* boxes, Py_ssize_t count, int loops, int most, int64_t job_bytes
) except -1:
    """Copy on at most `most` threads; 0 stands for the setting."""
    cdef View target = view_of(dst), source = view_of(src)
    cdef Py_ssize_t[2 * MAX_DIMS] target_dims, source_dims
    cdef int64_t size = count_elements(boxes, count, loops) * target.itemsize
    if target.itemsize != source.itemsize:
        raise LayoutError(f"cannot copy {src.dtype} to {dst.dtype}: their item sizes differ")
    if size < LONG_COPY:
        lm_copy_boxes(&target, &source, boxes, count, loops, CACHED)
        return 0
    cdef int threads = min(most or current_threads(), size // BYTES_PER_THREAD)
    cdef int64_t middle = box_middle(boxes + count // 2 * (2 + 3 * loops), loops, DST_SIDE)
    cdef Stores stores = stores_for(&target, middle, max(size, job_bytes))
    keep_dims(&target, target_dims)
    keep_dims(&source, source_dims)
    with nogil:
        lm_copy_boxes_threaded(&target, &source, boxes, count, loops, stores, threads)
    return 0


cdef void keep_dims(View* view, Py_ssize_t* storage) noexcept:
    """Stop borrowing the shape and the strides, which another thread frees if it assigns to `array.shape`."""
    if not view.contiguous:
        view.shape = <Py_ssize_t*>memcpy(storage, view.shape, view.ndim * sizeof(Py_ssize_t))
        view.strides = <Py_ssize_t*>memcpy(storage + MAX_DIMS, view.strides, view.ndim * sizeof(Py_ssize_t))


cdef int current_threads() except -1:
    global thread_setting
    if not thread_setting:
        text = os.environ.get("LAYOUTMATH_THREADS", "").strip()
        if not text:
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            thread_setting = min(cores, DEFAULT_THREADS)
        elif text.isdecimal() and len(text) < 20:
            thread_setting = read_threads(int(text), "LAYOUTMATH_THREADS")
        else:
            raise LayoutError(f"LAYOUTMATH_THREADS is {text!r:.80}, but must be a number from 1 to {LM_MAX_THREADS}")
    return thread_setting


cdef int read_threads(object value, str name) except -1:
    cdef int64_t threads = read_int(value, name, 1)
    if threads > LM_MAX_THREADS:
        raise LayoutError(f"{name} is {threads}, but must be at most {LM_MAX_THREADS}")
    return <int>threads


cdef cnp.ndarray read_table(object table, cnp.ndarray dst, cnp.ndarray src):
    """A checked, C-ordered copy of the table."""
    cdef cnp.ndarray rows = as_array(table, "table")
    if dst.dtype != src.dtype:
        raise LayoutError(f"dst has dtype {dst.dtype} and src has {src.dtype}, but they must be the same")
    if may_overlap(dst, src):
        raise LayoutError("dst and src may share memory; pass a copy of src")
    if rows.dtype != "int64" or rows.ndim != 2 or rows.shape[1] % 3 != 2 or rows.shape[1] > 2 + 3 * LM_MAX_LOOPS:
        raise LayoutError(
            f"table is {rows.dtype} of shape {(<object>rows).shape}, but must be int64 of shape "
            f"(boxes, 2 + 3 * loops), with at most {LM_MAX_LOOPS} loops"
        )
    rows = cnp.PyArray_NewCopy(rows, cnp.NPY_CORDER)  # aligned, and nobody can change it once it is checked
    check_boxes(dst, src, <int64_t*>cnp.PyArray_DATA(rows), rows.shape[0], rows.shape[1] // 3)
    return rows


cdef int check_boxes(cnp.ndarray dst, cnp.ndarray src, const int64_t* box, Py_ssize_t count, int loops) except -1:
    cdef int64_t size, total = 0, itemsize = max(cnp.PyArray_ITEMSIZE(dst), 1)
    cdef Py_ssize_t row
    cdef int i
    for row in range(count):
        size = itemsize
        for i in range(loops):
            if box[2 + i] < 1:
                raise LayoutError(f"box {row} of table has a count of {box[2 + i]}, but each must be at least 1")
            if mul_overflows(size, box[2 + i], &size):
                size = MAX_SIZE + 1
        if add_overflows(total, size, &total) or total > MAX_SIZE:
            raise LayoutError(f"the boxes of table, up to box {row}, hold more than 2**62 bytes, which is the limit")
        if not is_inside(src, box[0], box + 2, box + 2 + loops, loops):
            raise LayoutError(f"box {row} of table does not lie inside src, of shape {(<object>src).shape}")
        if not is_inside(dst, box[1], box + 2, box + 2 + 2 * loops, loops):
            raise LayoutError(f"box {row} of table does not lie inside dst, of shape {(<object>dst).shape}")
        box += 2 + 3 * loops
    return 0


cdef bint is_inside(
    cnp.ndarray array, int64_t offset, const int64_t* counts, const int64_t* strides, int loops
) noexcept:
    """Whether one side of a box stays in the array and, unless that is contiguous, never wraps around an axis."""
    cdef int64_t reach, last = offset, inner = 1, length
    cdef int i, axis
    for i in range(loops):
        if strides[i] < 0 or mul_overflows(counts[i] - 1, strides[i], &reach) or add_overflows(last, reach, &last):
            return False
    if offset < 0 or last >= cnp.PyArray_SIZE(array):
        return False
    if cnp.PyArray_IS_C_CONTIGUOUS(array):
        return True
    for axis in reversed(range(array.ndim)):
        length = array.shape[axis]
        last = offset // inner % length
        for i in range(loops):
            last += (counts[i] - 1) * (strides[i] // inner % length)
        if last >= length:
            return False
        inner *= length
    return True
