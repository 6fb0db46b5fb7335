cimport cython
from libc.stdint cimport int64_t

from layoutmath.core.indexing.vectors cimport Ints
from layoutmath.core.mesh cimport Mesh


# A branch splits its region at index `at` of `dim`; its lower child is the next node. A leaf has dim -1, and its
# region lies wholly inside the boxes at the positions replicas[at:at + other].
cdef struct Node:
    int dim
    int64_t at
    int64_t other  # a branch's upper child


cdef struct Tree:
    int ndim
    const int64_t* shape
    const int64_t* boxes  # (positions, ndim, 2)
    Node* nodes  # none, if the tensor is empty
    Py_ssize_t size, capacity
    Ints replicas


@cython.final
cdef class BoxIndex:
    cdef Tree tree
    cdef tuple shape
    cdef Mesh mesh
    cdef object boxes
    cdef object storage  # owns tree.shape


cdef inline const int64_t* box_at(const Tree* tree, int64_t position) noexcept nogil:
    return tree.boxes + position * 2 * tree.ndim
