"""An extension module that asks layoutmath for boxes without the GIL. Build it with `cythonize -i row_counts.pyx`."""

from libc.stdint cimport int64_t

from layoutmath.capi cimport LayoutHandle, layout_handle, local_shape, rank_box


def most_rows(layout, int64_t rows, int64_t columns, int64_t ranks):
    """The most real rows of a matrix that any of the first `ranks` ranks holds, and the most that any stores."""
    cdef LayoutHandle handle = layout_handle(layout)
    cdef int64_t[2] shape = [rows, columns]
    cdef int64_t box[4]
    cdef int64_t lengths[2]
    cdef int64_t rank, held = 0, stored = 0
    with nogil:
        for rank in range(ranks):
            rank_box(handle, shape, 2, rank, box)
            local_shape(handle, shape, 2, rank, lengths)
            held, stored = max(held, box[1] - box[0]), max(stored, lengths[0])
    return held, stored
