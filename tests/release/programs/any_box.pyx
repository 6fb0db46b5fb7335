"""Each function of the Cython API, in the form of the Python method that it stands for."""

from libc.stdint cimport int64_t

from layoutmath cimport capi


cdef struct Shape:
    int64_t lengths[128]
    int ndim


cdef Shape read(tuple lengths):
    cdef Shape shape
    shape.ndim = len(lengths)
    for dim, length in enumerate(lengths):
        shape.lengths[dim] = length
    return shape


def slices(layout, lengths, rank):
    cdef Shape shape = read(lengths)
    cdef int64_t box[256]
    capi.rank_box(NULL if layout is None else capi.layout_handle(layout), shape.lengths, shape.ndim, rank, box)
    return tuple([slice(box[2 * dim], box[2 * dim + 1]) for dim in range(shape.ndim)])


def local_shape(layout, lengths, rank):
    cdef Shape shape = read(lengths), local
    local.ndim = capi.local_shape(capi.layout_handle(layout), shape.lengths, shape.ndim, rank, local.lengths)
    return tuple([local.lengths[dim] for dim in range(local.ndim)])
