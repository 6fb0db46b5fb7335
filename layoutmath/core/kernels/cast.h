/* The cast kernel: cast_loops.h, compiled once per variant. cast.pyx states its rules. */
#ifndef LM_CAST_H
#define LM_CAST_H

#include <stdint.h>
#include <string.h>

#include "layoutmath/core/kernels/variants.h"

enum { LM_CAST_F8, LM_CAST_BF16, LM_CAST_F16, LM_CAST_F32, LM_CAST_F64 };

typedef struct {
    char *dst;
    const char *src;
    int64_t n;
    int dst_type, src_type;
    const float *table; /* the 256 values of a float8 source */
    int64_t ahead;      /* bytes from an element to the one to prefetch: the loop is too long for the CPU to see so far */
} lm_cast_job;

#define LM_VECTOR_BYTES 16
#define LM_TARGET
#define V(name) lm_portable_##name
#include "layoutmath/core/kernels/cast_loops.h"

#ifdef LM_AVX2_TARGET
#define LM_VECTOR_BYTES 32
#define LM_TARGET LM_AVX2_TARGET
#define V(name) lm_avx2_##name
#include "layoutmath/core/kernels/cast_loops.h"
#endif

static inline int64_t lm_cast_vectors(const lm_cast_job *job)
{
#ifdef LM_AVX2_TARGET
    if (lm_variant >= LM_AVX2)
        return lm_avx2_cast(job);
#endif
    return lm_portable_cast(job);
}

/* Returns how many finite values became infinite. The types differ, and the destination's is not float8. */
static inline int64_t lm_cast(lm_cast_job job)
{
    enum { MOST_LANES = 8, LONGEST = 1 << 30 }; /* the lanes count overflows in 32 bits */
    static const int sizes[] = {1, 2, 2, 4, 8};
    int64_t overflows = 0, left = job.n;
    while (left >= MOST_LANES) {
        job.n = left < LONGEST ? left - left % MOST_LANES : LONGEST;
        overflows += lm_cast_vectors(&job);
        job.src += job.n * sizes[job.src_type];
        job.dst += job.n * sizes[job.dst_type];
        left -= job.n;
    }
    if (left) {
        char src[MOST_LANES * sizeof(double)] = {0}, dst[sizeof src];
        memcpy(src, job.src, left * sizes[job.src_type]);
        overflows += lm_cast_vectors(&(lm_cast_job){dst, src, MOST_LANES, job.dst_type, job.src_type, job.table});
        memcpy(job.dst, dst, left * sizes[job.dst_type]);
    }
    return overflows;
}

#endif
