"""Element-wise reductions that give the same bits on every CPU. `reduce.pxd` states the rules.

The functions visible from Python are the same kernels on NumPy arrays, with every argument checked.
"""

cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t

from layoutmath.core.arrays cimport as_array, as_output, may_overlap

import numpy as np

from layoutmath.errors import LayoutError

cnp.import_array()

cdef extern from "layoutmath/core/kernels/variants.h":
    enum:
        LM_AVX2
    int lm_use_variant(int) noexcept

cdef extern from "layoutmath/core/kernels/reduce_kernels.h" nogil:
    enum:
        LM_I8
        LM_U8
        LM_BOOL
        LM_F16
        LM_BF16
        LM_F32
        LM_F64
        LM_C64
        LM_C128
    const int lm_itemsizes[]
    ctypedef struct lm_pass:
        void* out
        const void* start
        const void** terms
        Py_ssize_t count
        int64_t n
        bint finish
        int64_t divisor
    int lm_wide_type(int) noexcept
    void lm_reduce(int, int, lm_pass) noexcept
    bint lm_all_finite(int, const void*, int64_t) noexcept
    double lm_sum_of_squares(int, const void*, int64_t) noexcept

cdef dict OPS = {"sum": OP_SUM, "mean": OP_MEAN, "max": OP_MAX, "min": OP_MIN, "prod": OP_PROD}

# Equal dtypes hash alike, so `long` finds `long long`, and a byte-swapped dtype finds nothing.
# bfloat16 joins when it is first seen, since importing ml_dtypes is slow.
cdef dict TYPES = {
    np.dtype(np.bool_): LM_BOOL,
    **{np.dtype(f"i{1 << power}"): LM_I8 + power for power in range(4)},
    **{np.dtype(f"u{1 << power}"): LM_U8 + power for power in range(4)},
    np.dtype(np.float16): LM_F16,
    np.dtype(np.float32): LM_F32,
    np.dtype(np.float64): LM_F64,
    np.dtype(np.complex64): LM_C64,
    np.dtype(np.complex128): LM_C128,
}


cdef int type_code(object dtype, str name) except -1:
    code = TYPES.get(dtype)
    if code is not None:
        return code
    if not dtype.isnative and dtype.names is None:
        raise LayoutError(
            f"{name} has dtype {dtype}, whose byte order is not this machine's; "
            "use astype(dtype.newbyteorder('=')) before reducing it"
        )
    if dtype.name == "bfloat16":
        TYPES[dtype] = LM_BF16
        return LM_BF16
    raise LayoutError(
        f"{name} has dtype {dtype}, which cannot be reduced; convert it to bool, an integer of 8 to 64 bits, "
        "float16, bfloat16, float32, float64, complex64 or complex128"
    )


cdef int op_code(object op, str name) except -1:
    if not isinstance(op, str):
        raise TypeError(f"{name} must be one of {tuple(OPS)}, not {type(op).__name__} {op!r:.80}")
    code = OPS.get(op)
    if code is None:
        raise LayoutError(f"{name} is {op!r:.80}, but must be one of {tuple(OPS)}")
    return code


cdef Reduction reduction_of(object dtype, int op, str name) except *:
    cdef int code = type_code(dtype, name)
    if op == OP_MEAN and code < LM_F16:
        raise LayoutError(f"{name} has dtype {dtype}, which cannot hold a mean; convert it to a float, or use 'sum'")
    if op in (OP_MAX, OP_MIN) and code >= LM_C64:
        raise LayoutError(
            f"{name} has dtype {dtype}, and complex numbers have no max or min; reduce their parts or their magnitudes"
        )
    return Reduction(code, op, lm_itemsizes[code], lm_itemsizes[lm_wide_type(code)])


cdef void reduce_terms(
    const Reduction* how, void* out, const void** terms, Py_ssize_t count, int64_t n, int64_t divisor
) noexcept nogil:
    lm_reduce(how.type, how.op, lm_pass(out, NULL, terms, count, n, True, divisor))


cdef void begin(const Reduction* how, void* wide, const void* term, int64_t n) noexcept nogil:
    lm_reduce(how.type, how.op, lm_pass(wide, NULL, &term, 1, n, False, 1))


cdef void accumulate(const Reduction* how, void* wide, const void* term, int64_t n) noexcept nogil:
    lm_reduce(how.type, how.op, lm_pass(wide, wide, &term, 1, n, False, 1))


cdef void finish(const Reduction* how, void* out, const void* wide, int64_t n, int64_t divisor) noexcept nogil:
    lm_reduce(how.type, how.op, lm_pass(out, wide, NULL, 0, n, True, divisor))


cdef bint all_finite(int type, const void* data, int64_t n) noexcept nogil:
    return lm_all_finite(type, data, n)


cdef double sum_of_squares(int type, const void* data, int64_t n) noexcept nogil:
    return lm_sum_of_squares(type, data, n)


def reduce_arrays(terms, *, op="sum", out=None):
    """Reduce arrays of one shape and dtype, in order and in one pass. `out` is C-contiguous, and may be a term."""
    cdef list arrays = read_terms(terms)
    cdef cnp.ndarray first = arrays[0], term
    cdef Reduction how = reduction_of(first.dtype, op_code(op, "op"), "terms[0]")
    cdef cnp.ndarray result = np.empty_like(first) if out is None else read_out(out, arrays)
    cdef Py_ssize_t i, count = len(arrays)
    cdef void* target = cnp.PyArray_DATA(result)
    cdef int64_t n = cnp.PyArray_SIZE(first)
    cdef const void** sources = <const void**>PyMem_Malloc(count * sizeof(void*))
    if sources == NULL:
        raise MemoryError
    for i, term in enumerate(arrays):
        sources[i] = cnp.PyArray_DATA(term)
    with nogil:
        reduce_terms(&how, target, sources, count, n, count)
    PyMem_Free(sources)
    return result


def _reduce_in_stages(terms, *, op="sum"):
    """For tests: `reduce_arrays` as ranks do it when the terms arrive one by one."""
    cdef list arrays = read_terms(terms)
    cdef cnp.ndarray first = arrays[0], term
    cdef Reduction how = reduction_of(first.dtype, op_code(op, "op"), "terms[0]")
    cdef int64_t n = cnp.PyArray_SIZE(first)
    cdef cnp.ndarray result = np.empty_like(first), wide = np.empty(n * how.wide_itemsize, np.uint8)
    begin(&how, cnp.PyArray_DATA(wide), cnp.PyArray_DATA(first), n)
    for term in arrays[1:]:
        accumulate(&how, cnp.PyArray_DATA(wide), cnp.PyArray_DATA(term), n)
    finish(&how, cnp.PyArray_DATA(result), cnp.PyArray_DATA(wide), n, len(arrays))
    return result


def is_finite(array):
    """Whether no element is infinite or NaN."""
    cdef cnp.ndarray values = contiguous(array, "array")
    return all_finite(type_code(values.dtype, "array"), cnp.PyArray_DATA(values), cnp.PyArray_SIZE(values))


def squared_norm(array):
    """The sum of the squared magnitudes, in float64."""
    cdef cnp.ndarray values = contiguous(array, "array")
    return sum_of_squares(type_code(values.dtype, "array"), cnp.PyArray_DATA(values), cnp.PyArray_SIZE(values))


def _use_variant(int variant):
    """For tests: switch to the portable kernels (0) or to AVX2 (1), and return whether this CPU can."""
    return lm_use_variant(variant) == variant


lm_use_variant(LM_AVX2)


cdef cnp.ndarray contiguous(object value, str name):
    return np.asarray(as_array(value, name), order="C")


cdef list read_terms(object terms):
    cdef list arrays = [contiguous(term, f"terms[{i}]") for i, term in enumerate(terms)]
    if not arrays:
        raise LayoutError("terms is empty, but a reduction needs at least one")
    for i, term in enumerate(arrays):
        check_alike(term, f"terms[{i}]", arrays[0])
    return arrays


cdef cnp.ndarray read_out(object out, list terms):
    cdef cnp.ndarray result = as_output(out, "out"), term
    check_alike(result, "out", terms[0])
    if not cnp.PyArray_IS_C_CONTIGUOUS(result):
        raise LayoutError(f"out has strides {(<object>result).strides}, but must be C-contiguous")
    for term in terms:
        if cnp.PyArray_DATA(term) != cnp.PyArray_DATA(result) and may_overlap(term, result):
            raise LayoutError("out overlaps a term without being that term; pass separate memory")
    return result


cdef int check_alike(object array, str name, object first) except -1:
    if array.shape != first.shape or array.dtype != first.dtype:
        raise LayoutError(
            f"{name} is {array.dtype} of shape {array.shape}, but must match terms[0], "
            f"which is {first.dtype} of shape {first.shape}"
        )
    return 0
