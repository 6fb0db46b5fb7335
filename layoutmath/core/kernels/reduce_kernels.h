/* The reduction kernels: reduce_loops.h, compiled once per variant. */
#ifndef LM_REDUCE_KERNELS_H
#define LM_REDUCE_KERNELS_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "layoutmath/core/kernels/reduce.h"
#include "layoutmath/core/kernels/variants.h"

/* Every reduction is this one pass: out = start op terms[0] op ... op terms[count - 1]. */
typedef struct {
    void *out;
    const void *start; /* wide values, or NULL to start from the first term */
    const void *const *terms;
    ptrdiff_t count;
    int64_t n;
    int finish;      /* whether `out` gets finished narrow values, or wide ones to be continued */
    int64_t divisor; /* of finished floating-point values */
} lm_pass;

typedef void lm_kernel(const lm_pass *);

typedef struct {
    lm_kernel *reduce[LM_TYPES][LM_OPS]; /* none for a mean, which is a sum, nor for a complex sum, which is real */
    int (*all_finite)(const char *data, int64_t bytes, uint64_t exponents);
    void (*add_squares[LM_TYPES])(double *sums, const char *data, int64_t blocks);
} lm_kernels;

static const int lm_itemsizes[LM_TYPES] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16};

#define LM_VECTOR_BYTES 16
#define LM_TARGET
#define V(name) lm_portable_##name
#include "layoutmath/core/kernels/reduce_loops.h"

#ifdef LM_AVX2_TARGET
#define LM_VECTOR_BYTES 32
#define LM_TARGET LM_AVX2_TARGET
#define V(name) lm_avx2_##name
#include "layoutmath/core/kernels/reduce_loops.h"
#endif

static inline const lm_kernels *lm_chosen_kernels(void)
{
#ifdef LM_AVX2_TARGET
    if (lm_variant >= LM_AVX2)
        return &lm_avx2_kernels;
#endif
    return &lm_portable_kernels;
}

static inline int lm_wide_type(int type) { return type == LM_F16 || type == LM_BF16 ? LM_F32 : type; }

/* View complex numbers as twice as many real ones. */
static inline int lm_split_complex(int type, int64_t *n)
{
    if (type != LM_C64 && type != LM_C128)
        return type;
    *n *= 2;
    return type == LM_C64 ? LM_F32 : LM_F64;
}

static inline void lm_reduce(int type, int op, lm_pass pass)
{
    if (op == LM_MEAN)
        op = LM_SUM;
    else
        pass.divisor = 1;
    if (op == LM_SUM)
        type = lm_split_complex(type, &pass.n);
    lm_chosen_kernels()->reduce[type][op](&pass);
}

static inline int lm_all_finite(int type, const void *data, int64_t n)
{
    static const uint64_t exponents[LM_TYPES] = {
        [LM_F16] = 0x7c007c007c007c00, [LM_BF16] = 0x7f807f807f807f80,
        [LM_F32] = 0x7f8000007f800000, [LM_F64] = 0x7ff0000000000000,
    };
    type = lm_split_complex(type, &n);
    return !exponents[type] || lm_chosen_kernels()->all_finite(data, n * lm_itemsizes[type], exponents[type]);
}

static inline double lm_sum_of_squares(int type, const void *data, int64_t n)
{
    type = lm_split_complex(type, &n);
    double sums[16] = {0}, total = 0;
    lm_chosen_kernels()->add_squares[type](sums, data, n / 16);
    if (n % 16) {
        char padded[16 * sizeof(double)] = {0};
        memcpy(padded, (const char *)data + n / 16 * 16 * lm_itemsizes[type], n % 16 * lm_itemsizes[type]);
        lm_chosen_kernels()->add_squares[type](sums, padded, 1);
    }
    for (int i = 0; i < 16; i++)
        total += sums[i];
    return isnan(total) ? NAN : total;
}

#endif
