/* One variant of the cast kernel. cast.h includes this once per variant.
 *
 * Every cast goes through float32, a vector at a time: `convert` with a way to load and a way to store inlined. */

#include "layoutmath/core/kernels/vectors.h"

typedef double V(doubles) __attribute__((vector_size(2 * LM_VECTOR_BYTES)));

/* A load gives float32, and in `finite` the mask of the lanes that were finite before it. */

INLINE vec V(is_finite)(vec x) { return (vec)((VECTOR(int32_t))(x & 0x7fffffff) < 0x7f800000); }

INLINE vec V(from_f64)(const char *from, const float *table, vec *finite)
{
    V(doubles) x;
    memcpy(&x, from, sizeof x);
    *finite = V(is_finite)((vec)__builtin_convertvector(x - x, VECTOR(float))); /* 0, or NaN */
    return (vec)__builtin_convertvector(x, VECTOR(float));
}

#define FROM(type, load)                                                         \
    INLINE vec V(from_##type)(const char *from, const float *table, vec *finite) \
    {                                                                            \
        const vec x = V(load)(from);                                             \
        *finite = V(is_finite)(x);                                               \
        return x;                                                                \
    }

FROM(f32, load)
FROM(f16, load_f16)
FROM(bf16, load_bf16)

INLINE vec V(from_f8)(const char *from, const float *table, vec *finite)
{
    VECTOR(float) x;
    for (int lane = 0; lane < LANES(float); lane++)
        x[lane] = table[(uint8_t)from[lane]];
    *finite = V(is_finite)((vec)x);
    return (vec)x;
}

INLINE void V(to_f64)(char *to, vec x)
{
    const V(doubles) wide = __builtin_convertvector((VECTOR(float))x, V(doubles));
    memcpy(to, &wide, sizeof wide);
}

INLINE void V(to_bf16)(char *to, vec x)
{
    const VECTOR(float) value = (VECTOR(float))x;
    V(store_halves)(to, SELECT(value != value, (vec){0} + 0x7fc0, (x + 0x7fff + (x >> 16 & 1)) >> 16));
}

/* `limit` is the bits of the least float32 that is stored as infinity. */
INLINE int64_t V(convert)(const lm_cast_job *job, int src_size, vec (*load)(const char *, const float *, vec *),
                          int dst_size, void (*store)(char *, vec), int32_t limit)
{
    const char *from = job->src;
    char *to = job->dst;
    const float *table = job->table;
    const int64_t ahead = job->ahead;
    vec finite, overflows = {0};
    for (int64_t left = job->n / LANES(float); left; left--) {
        __builtin_prefetch(from + ahead);
        const vec x = load(from, table, &finite);
        overflows -= finite & (vec)((VECTOR(int32_t))(x & 0x7fffffff) >= limit);
        store(to, x);
        from += LANES(float) * src_size;
        to += LANES(float) * dst_size;
    }
    int64_t total = 0;
    for (int lane = 0; lane < LANES(float); lane++)
        total += overflows[lane];
    return total;
}

INLINE int64_t V(convert_from)(const lm_cast_job *job, int size, vec (*load)(const char *, const float *, vec *))
{
    switch (job->dst_type) {
    case LM_CAST_BF16: return V(convert)(job, size, load, 2, V(to_bf16), 0x7f7f8000);
    case LM_CAST_F16: return V(convert)(job, size, load, 2, V(store_f16), 0x477ff000);
    case LM_CAST_F32: return V(convert)(job, size, load, 4, V(store), 0x7f800000);
    default: return V(convert)(job, size, load, 8, V(to_f64), 0x7f800000);
    }
}

/* job->n is a multiple of the lanes. */
static LM_TARGET int64_t V(cast)(const lm_cast_job *job)
{
    switch (job->src_type) {
    case LM_CAST_F8: return V(convert_from)(job, 1, V(from_f8));
    case LM_CAST_BF16: return V(convert_from)(job, 2, V(from_bf16));
    case LM_CAST_F16: return V(convert_from)(job, 2, V(from_f16));
    case LM_CAST_F32: return V(convert_from)(job, 4, V(from_f32));
    default: return V(convert_from)(job, 8, V(from_f64));
    }
}

#undef FROM
#undef INLINE
#undef VECTOR
#undef LANES
#undef vec
#undef SELECT
#undef LM_VECTOR_BYTES
#undef LM_TARGET
#undef V
