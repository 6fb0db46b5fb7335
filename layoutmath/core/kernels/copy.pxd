# The copy kernel. A box is a row of 2 + 3 * loops words, as transfers.pxd describes.
#
# Nothing in this file checks bounds: the boxes must lie inside the arrays (a plan's do, once the shards' shapes
# are checked), dst must be writable, and the memory read must not overlap the memory written.
cimport numpy as cnp
from libc.stdint cimport int64_t

cdef extern from "layoutmath/core/kernels/copy.h" nogil:
    # An array, for use without the GIL. It borrows everything: keep the ndarray alive and do not reshape it in place.
    ctypedef struct View "lm_view":
        char* data
        int ndim
        const Py_ssize_t* shape  # shape and strides are only read where the array is not contiguous
        const Py_ssize_t* strides  # in bytes
        Py_ssize_t itemsize
        bint contiguous  # in C order

    # Which offset and strides of a box apply to an array.
    ctypedef enum Side "lm_side":
        SRC_SIDE "LM_SRC"
        DST_SIDE "LM_DST"

    # Whether a copy writes through the caches, or past them where it can. The bytes are the same.
    ctypedef enum Stores "lm_stores":
        CACHED "LM_CACHED"
        STREAMED "LM_STREAMED"
        ALL_STREAMED "LM_ALL_STREAMED"  # even where thin runs must be gathered first
    # Later stores can overtake streamed ones. So whoever passes `stores` calls this before another core may look.
    void end_stores "lm_end_stores"(Stores stores) noexcept

    # A place in the elements of one side of a list of boxes, in wire order. A plain value: assign it to save it.
    # It holds a copy of the View and a pointer to the boxes, which must outlive it.
    ctypedef struct Cursor "lm_cursor":
        pass

    # Contiguous memory as a View.
    View view_of_buffer "lm_view_of_buffer"(void* data, Py_ssize_t itemsize) noexcept
    # The elements in `count` boxes.
    int64_t count_elements "lm_count_elements"(const int64_t* boxes, Py_ssize_t count, int loops) noexcept
    # The offset of the element in the middle of a box.
    int64_t box_middle "lm_box_middle"(const int64_t* box, int loops, Side side) noexcept
    # A cursor at the first element of `count` boxes.
    Cursor box_cursor "lm_box_cursor"(
        const View* array, const int64_t* boxes, Py_ssize_t count, int loops, Side side
    ) noexcept
    # A cursor at the first element of a whole array, which it walks in C order.
    Cursor array_cursor "lm_array_cursor"(const View* array, int64_t size) noexcept


# Copy `count` boxes from src to dst, which have any strides and the same item size. Long copies release the GIL,
# and large ones are shared among get_threads() threads.
cdef int copy_boxes(cnp.ndarray dst, cnp.ndarray src, const int64_t* boxes, Py_ssize_t count, int loops) except -1

# The same on the calling thread alone.
cdef void copy_views(
    const View* dst, const View* src, const int64_t* boxes, Py_ssize_t count, int loops, Stores stores
) noexcept nogil

# The faster stores for writing so many bytes, among them the element of dst at this offset.
cdef Stores stores_for(const View* dst, int64_t element, int64_t total_bytes) noexcept nogil

# memcpy, but without its slow cases.
cdef void copy_bytes(char* dst, const char* src, int64_t n, Stores stores) noexcept nogil

# Move the cursor's next `n` elements to or from a contiguous buffer of any alignment, or just pass over them.
# Each returns how many there were: fewer than `n` only at the end. Resuming costs the same at any place.
cdef int64_t pack(Cursor* cursor, void* buffer, int64_t n, Stores stores) noexcept nogil
cdef int64_t unpack(Cursor* cursor, const void* buffer, int64_t n, Stores stores) noexcept nogil
cdef int64_t skip(Cursor* cursor, int64_t n) noexcept nogil
# Set `start` to the cursor's next element, which must exist. At least as many as this returns are adjacent from there.
# `period` becomes the bytes from one such run to the next, or 0 if the box has only one.
cdef int64_t next_run(const Cursor* cursor, char** start, int64_t* period) noexcept nogil

# If one side of the boxes, in wire order, is one ascending range of bytes, its first address, so that it needs no
# packing; else NULL, as for no boxes at all.
cdef char* contiguous_start(
    const View* array, const int64_t* boxes, Py_ssize_t count, int loops, Side side
) noexcept nogil


cdef inline View view_of(cnp.ndarray array) noexcept:
    cdef View view
    view.data = cnp.PyArray_BYTES(array)
    view.ndim = cnp.PyArray_NDIM(array)
    view.shape = <const Py_ssize_t*>cnp.PyArray_DIMS(array)
    view.strides = <const Py_ssize_t*>cnp.PyArray_STRIDES(array)
    view.itemsize = cnp.PyArray_ITEMSIZE(array)
    view.contiguous = cnp.PyArray_IS_C_CONTIGUOUS(array)
    return view
