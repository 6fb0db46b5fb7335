"""Casts between floating-point types, with the bits that torch gives, on every CPU.

A value is rounded to nearest, and ties to even. float64 reaches a 16-bit type through float32, so it is rounded twice,
as in torch. A NaN stays one, and keeps its sign and as much of its payload as fits, except that bfloat16 gets 0x7fc0.
That is the bfloat16 NaN of torch's scalar code; its vector code, which takes a part of each tensor, writes 0xffff.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t

from layoutmath.core.arrays cimport as_array, as_output, may_overlap

import numpy as np

from layoutmath.errors import LayoutError

cnp.import_array()

cdef extern from "layoutmath/core/kernels/variants.h":
    enum:
        LM_AVX2
    int lm_use_variant(int) noexcept

cdef extern from "layoutmath/core/kernels/cast.h" nogil:
    enum:
        LM_CAST_F8
        LM_CAST_BF16
        LM_CAST_F16
        LM_CAST_F32
        LM_CAST_F64
    ctypedef struct lm_cast_job:
        char* dst
        const char* src
        int64_t n
        int dst_type, src_type
        const float* table
        int64_t ahead
    int64_t lm_cast(lm_cast_job) noexcept

cdef enum:
    PREFETCH = 2048  # bytes ahead, where no other run follows

cdef dict TYPES = {"bfloat16": LM_CAST_BF16, "float16": LM_CAST_F16, "float32": LM_CAST_F32, "float64": LM_CAST_F64}
TARGETS = tuple(TYPES)
# A cast takes this for bfloat16. Importing ml_dtypes, which has the real one, takes longer than casting a gigabyte.
BFLOAT16_BITS = np.dtype([("bfloat16", np.uint16)])

# For each dtype that has been seen, its type and, for a float8, its values.
cdef dict KNOWN = {BFLOAT16_BITS: (LM_CAST_BF16, None)}

lm_use_variant(LM_AVX2)


cdef tuple look_up(dtype, str name):
    """NumPy takes microseconds to tell a dtype's name."""
    if dtype not in KNOWN:
        if dtype.name.startswith("float8_"):
            KNOWN[dtype] = LM_CAST_F8, np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
        elif dtype.name in TYPES and dtype.isnative:
            KNOWN[dtype] = TYPES[dtype.name], None
        else:
            raise LayoutError(f"{name} has dtype {dtype}, but a cast is to {', '.join(TYPES)}, from those or a float8")
    return KNOWN[dtype]


cdef Cast find_cast(object dst_dtype, object src_dtype) except *:
    cdef Cast how
    cdef cnp.ndarray table
    how.dst_type = look_up(dst_dtype, "dst")[0]
    how.src_type, table = look_up(src_dtype, "src")
    if how.dst_type == LM_CAST_F8:
        raise LayoutError(f"dst has dtype {dst_dtype}, which needs a scale; a cast is to {', '.join(TYPES)}")
    how.table = NULL if table is None else <float*>cnp.PyArray_DATA(table)
    return how


cdef int64_t run_cast(const Cast* how, char* dst, const char* src, int64_t n, int64_t period=0) noexcept nogil:
    cdef int64_t ahead = 2 * period if period else PREFETCH
    return lm_cast(lm_cast_job(dst, src, n, how.dst_type, how.src_type, how.table, ahead))


def cast(dst, src):
    """Write the values of `src` into `dst`, in its dtype, and return how many finite ones became infinite.

    Both are C-contiguous, at any alignment, and have one shape.
    """
    cdef cnp.ndarray target = as_output(dst, "dst"), source = as_array(src, "src")
    cdef Cast how = find_cast(target.dtype, source.dtype)
    cdef int64_t overflows, n = cnp.PyArray_SIZE(source)
    if not cnp.PyArray_SAMESHAPE(target, source):
        raise LayoutError(f"dst has shape {(<object>target).shape}, but src has {(<object>source).shape}")
    if not cnp.PyArray_IS_C_CONTIGUOUS(target) or not cnp.PyArray_IS_C_CONTIGUOUS(source):
        raise LayoutError("dst and src must be C-contiguous")
    if may_overlap(target, source):
        raise LayoutError("dst overlaps src; pass separate memory")
    if how.dst_type == how.src_type:
        np.copyto(target, source)
        return 0
    cdef char* to = cnp.PyArray_BYTES(target)
    cdef const char* origin = cnp.PyArray_BYTES(source)
    with nogil:
        overflows = run_cast(&how, to, origin, n)
    return overflows


def _use_variant(int variant):
    """For tests: switch to the portable kernel (0) or to AVX2 (1), and return whether this CPU can."""
    return lm_use_variant(variant) == variant
