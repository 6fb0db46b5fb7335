# Element-wise reductions on contiguous memory of any alignment. `n` always counts elements.
#
# Terms combine from left to right: ((t0 op t1) op t2) ... Every CPU and every variant gives the same bits:
# - float16 and bfloat16 are combined in float32 (their "wide" type) and rounded once, to nearest even, at the end.
#   Every other type is its own wide type.
# - A mean is the wide sum divided by `divisor`, in the wide type. Other ops ignore `divisor`.
# - A NaN in any term survives every op, and every NaN in a result is the positive quiet NaN with no payload, even
#   from a single term. For max and min, -0.0 is less than +0.0.
# - Integers wrap. For bool, sum and max are "or", and prod and min are "and".
# - A complex product is (ac - bd) + (ad + bc)i, each operation rounded.
from libc.stdint cimport int64_t

cdef extern from "layoutmath/core/kernels/reduce.h" nogil:
    enum:
        OP_SUM "LM_SUM"
        OP_MEAN "LM_MEAN"
        OP_MAX "LM_MAX"
        OP_MIN "LM_MIN"
        OP_PROD "LM_PROD"

    # A checked pair of a dtype and an op. The codes are small, and the same on every machine.
    ctypedef struct Reduction "lm_reduction":
        int type, op
        Py_ssize_t itemsize, wide_itemsize


cdef int type_code(object dtype, str name) except -1  # of a NumPy dtype; `name` is the array, for the error
cdef int op_code(object op, str name) except -1  # of "sum", "mean", "max", "min" or "prod"
# Also refuses the pairs that mean nothing: an integer or bool mean, a complex max or min.
cdef Reduction reduction_of(object dtype, int op, str name) except *

# out[i] = finish(terms[0][i] op ... op terms[count - 1][i]) in one pass, for count >= 1. `out` may be any of the
# terms itself, but must not overlap one otherwise.
cdef void reduce_terms(
    const Reduction* how, void* out, const void** terms, Py_ssize_t count, int64_t n, int64_t divisor
) noexcept nogil

# The same bits in stages, through `wide`: n * wide_itemsize bytes, which may be cut at any element and sent to
# another rank. Where the two item sizes are equal, `wide` may be `term` or `out` itself.
cdef void begin(const Reduction* how, void* wide, const void* term, int64_t n) noexcept nogil  # wide = term
cdef void accumulate(const Reduction* how, void* wide, const void* term, int64_t n) noexcept nogil  # wide op= term
cdef void finish(const Reduction* how, void* out, const void* wide, int64_t n, int64_t divisor) noexcept nogil

# Whether no element is infinite or NaN; always true of integers. `type` is a type code.
cdef bint all_finite(int type, const void* data, int64_t n) noexcept nogil
# The sum of |x|**2 in float64, added in an order that depends on `n` alone.
cdef double sum_of_squares(int type, const void* data, int64_t n) noexcept nogil
