/* One variant of the reduction kernels.
 *
 * reduce_kernels.h includes this once per variant, having defined LM_VECTOR_BYTES, LM_TARGET and V(name).
 * A kernel is `fold` with three small functions inlined: how to load, to combine and to finish one vector. */

#include "layoutmath/core/kernels/vectors.h"

/* ---- Finishing: divide, make NaN canonical, round and store ---- */

INLINE vec V(settle_f32)(vec x, int64_t divisor)
{
    const VECTOR(float) value = divisor == 1 ? (VECTOR(float))x : (VECTOR(float))x / (float)divisor;
    return SELECT(value != value, (vec){0} + 0x7fc00000, (vec)value);
}

INLINE void V(finish_f64)(char *to, vec x, int64_t divisor)
{
    const VECTOR(double) value = divisor == 1 ? (VECTOR(double))x : (VECTOR(double))x / (double)divisor;
    const vec nan = (vec)((VECTOR(uint64_t)){0} + 0x7ff8000000000000);
    V(store)(to, SELECT(value != value, nan, (vec)value));
}

/* The result is in the upper half of each lane. */
INLINE vec V(round_bf16)(vec x, int64_t divisor)
{
    x = V(settle_f32)(x, divisor);
    return x + 0x7fff + (x >> 16 & 1);
}

INLINE void V(finish_bf16)(char *to, vec x, int64_t divisor) { V(store_halves)(to, V(round_bf16)(x, divisor) >> 16); }
INLINE void V(finish_f32)(char *to, vec x, int64_t divisor) { V(store)(to, V(settle_f32)(x, divisor)); }
INLINE void V(finish_f16)(char *to, vec x, int64_t divisor) { V(store_f16)(to, V(settle_f32)(x, divisor)); }
INLINE void V(finish_integer)(char *to, vec x, int64_t divisor) { V(store)(to, x); }
INLINE void V(finish_bool)(char *to, vec x, int64_t divisor) { V(store)(to, (vec)-((VECTOR(uint8_t))x != 0)); }

/* ---- Combining ---- */

#define COMBINE(name, lane, expression)                             \
    INLINE vec V(name)(vec x, vec y)                                \
    {                                                               \
        const VECTOR(lane) a = (VECTOR(lane))x, b = (VECTOR(lane))y; \
        return (vec)(expression);                                   \
    }

/* Unsigned arithmetic wraps, and gives the bits that signed arithmetic should. */
#define COMBINE_INTEGERS(bits)                               \
    COMBINE(sum_##bits, uint##bits##_t, a + b)               \
    COMBINE(prod_##bits, uint##bits##_t, a * b)              \
    COMBINE(max_u##bits, uint##bits##_t, SELECT(a > b, x, y)) \
    COMBINE(min_u##bits, uint##bits##_t, SELECT(a > b, y, x)) \
    COMBINE(max_i##bits, int##bits##_t, SELECT(a > b, x, y))  \
    COMBINE(min_i##bits, int##bits##_t, SELECT(a > b, y, x))

/* Where neither is less, min is x | y: that is -0.0 of the two zeros, and a NaN if either is one. Max mirrors it. */
#define COMBINE_FLOATS(bits, complex_bits, lane)                                             \
    COMBINE(sum_f##bits, lane, a + b)                                                        \
    COMBINE(prod_f##bits, lane, a * b)                                                       \
    COMBINE(min_f##bits, lane, (x & ~(vec)(b < a)) | (y & ~(vec)(a < b)))                    \
    COMBINE(max_f##bits, lane, -(VECTOR(lane))V(min_f##bits)((vec)-a, (vec)-b))              \
    INLINE vec V(prod_c##complex_bits)(vec x, vec y)                                         \
    {                                                                                        \
        const VECTOR(lane) a = (VECTOR(lane))x, b = (VECTOR(lane))y;                         \
        VECTOR(lane) real = a, imaginary = a, swapped = b, signs = b;                        \
        for (int i = 0; i < LANES(lane); i++) {                                              \
            real[i] = a[i & ~1], imaginary[i] = a[i | 1];                                    \
            swapped[i] = b[i ^ 1], signs[i] = i & 1 ? 1 : -1;                                \
        }                                                                                    \
        return (vec)(real * b + imaginary * swapped * signs);                                \
    }

COMBINE_INTEGERS(8)
COMBINE_INTEGERS(16)
COMBINE_INTEGERS(32)
COMBINE_INTEGERS(64)
COMBINE_FLOATS(32, 64, float)
COMBINE_FLOATS(64, 128, double)

/* ---- The pass ---- */

typedef struct {
    vec (*load)(const char *);
    vec (*combine)(vec, vec);
    void (*finish)(char *, vec, int64_t);
    int widening; /* wide bytes per narrow byte */
} V(recipe);

/* Reduce `vectors` vectors, `at` bytes into the terms. All loads come before any store, so `out` may be a term. */
INLINE void V(fold_block)(V(recipe) how, lm_pass pass, int64_t at, int vectors)
{
    const int step = LM_VECTOR_BYTES / how.widening;
    vec value[4];
    if (pass.start)
        for (int v = 0; v < vectors; v++)
            value[v] = V(load)((const char *)pass.start + (at + v * step) * how.widening);
    else
        for (int v = 0; v < vectors; v++)
            value[v] = how.load((const char *)pass.terms[0] + at + v * step);
    for (ptrdiff_t t = !pass.start; t < pass.count; t++) {
        const char *term = (const char *)pass.terms[t] + at;
        for (int v = 0; v < vectors; v++)
            value[v] = how.combine(value[v], how.load(term + v * step));
    }
    if (!pass.finish)
        for (int v = 0; v < vectors; v++)
            V(store)((char *)pass.out + (at + v * step) * how.widening, value[v]);
    else if (pass.divisor == 1)
        for (int v = 0; v < vectors; v++)
            how.finish((char *)pass.out + at + v * step, value[v], 1);
    else
        for (int v = 0; v < vectors; v++)
            how.finish((char *)pass.out + at + v * step, value[v], pass.divisor);
}

/* Less than a vector goes through padded copies, so that it meets the very same instructions. */
INLINE void V(fold_tail)(V(recipe) how, lm_pass pass, int64_t at, size_t bytes)
{
    char padded[LM_VECTOR_BYTES] = {0};
    vec value = pass.start ? V(load)(memcpy(padded, (const char *)pass.start + at * how.widening, bytes * how.widening))
                           : how.load(memcpy(padded, (const char *)pass.terms[0] + at, bytes));
    for (ptrdiff_t t = !pass.start; t < pass.count; t++)
        value = how.combine(value, how.load(memcpy(padded, (const char *)pass.terms[t] + at, bytes)));
    if (pass.finish) {
        how.finish(padded, value, pass.divisor);
        memcpy((char *)pass.out + at, padded, bytes);
    } else {
        V(store)(padded, value);
        memcpy((char *)pass.out + at * how.widening, padded, bytes * how.widening);
    }
}

/* Two vectors from bfloat16 to bfloat16. No lane need move: a shift and a mask take the two numbers in each apart. */
INLINE void V(fold_bf16_pairs)(V(recipe) how, lm_pass pass, int64_t at)
{
    vec low[2], high[2];
    for (int v = 0; v < 2; v++) {
        const vec x = V(load)((const char *)pass.terms[0] + at + v * LM_VECTOR_BYTES);
        low[v] = x << 16, high[v] = x & 0xffff0000;
    }
    for (ptrdiff_t t = 1; t < pass.count; t++)
        for (int v = 0; v < 2; v++) {
            const vec x = V(load)((const char *)pass.terms[t] + at + v * LM_VECTOR_BYTES);
            low[v] = how.combine(low[v], x << 16), high[v] = how.combine(high[v], x & 0xffff0000);
        }
    for (int v = 0; v < 2; v++)
        V(store)((char *)pass.out + at + v * LM_VECTOR_BYTES,
                 V(round_bf16)(low[v], pass.divisor) >> 16 | (V(round_bf16)(high[v], pass.divisor) & 0xffff0000));
}

/* Whole blocks, of any type. Returns how many of the bytes that has covered. */
INLINE int64_t V(fold_bulk)(V(recipe) how, lm_pass pass, int64_t bytes)
{
    const int pairs = how.load == V(load_bf16) && !pass.start && pass.finish;
    const int64_t block = 4 * LM_VECTOR_BYTES / how.widening;
    int64_t at = 0;
    for (; at + block <= bytes; at += block)
        if (pairs)
            V(fold_bf16_pairs)(how, pass, at);
        else
            V(fold_block)(how, pass, at, 4);
    return at;
}

INLINE void V(fold)(V(recipe) how, lm_pass pass, int itemsize)
{
    const int64_t bytes = pass.n * itemsize, step = LM_VECTOR_BYTES / how.widening;
    int64_t at;
    if (how.combine == V(sum_f32) && !pass.start && pass.finish && pass.count == 2 && pass.divisor == 1)
        /* The commonest pass of all is compiled once more, with its constants. */
        at = V(fold_bulk)(how, (lm_pass){pass.out, NULL, (const void *[]){pass.terms[0], pass.terms[1]}, 2, 0, 1, 1},
                          bytes);
    else
        at = V(fold_bulk)(how, pass, bytes);
    for (; at + step <= bytes; at += step)
        V(fold_block)(how, pass, at, 1);
    if (at < bytes)
        V(fold_tail)(how, pass, at, bytes - at);
}

#define KERNEL(name, itemsize, widening, load, combine, finish)                          \
    static LM_TARGET void V(kernel_##name)(const lm_pass *pass)                          \
    {                                                                                    \
        V(fold)((V(recipe)){V(load), V(combine), V(finish), widening}, *pass, itemsize); \
    }
#define INTEGER_KERNEL(name, bits) KERNEL(name##bits, bits / 8, 1, load, name##bits, finish_integer)
#define INTEGER_KERNELS(bits)                                \
    INTEGER_KERNEL(sum_, bits) INTEGER_KERNEL(prod_, bits)   \
    INTEGER_KERNEL(max_i, bits) INTEGER_KERNEL(min_i, bits)  \
    INTEGER_KERNEL(max_u, bits) INTEGER_KERNEL(min_u, bits)
#define FLOAT_KERNELS(type, itemsize, wide, widening, load)                 \
    KERNEL(sum_##type, itemsize, widening, load, sum_##wide, finish_##type) \
    KERNEL(max_##type, itemsize, widening, load, max_##wide, finish_##type) \
    KERNEL(min_##type, itemsize, widening, load, min_##wide, finish_##type) \
    KERNEL(prod_##type, itemsize, widening, load, prod_##wide, finish_##type)

KERNEL(any, 1, 1, load, max_u8, finish_bool)
KERNEL(all, 1, 1, load, min_u8, finish_bool)
INTEGER_KERNELS(8)
INTEGER_KERNELS(16)
INTEGER_KERNELS(32)
INTEGER_KERNELS(64)
FLOAT_KERNELS(f16, 2, f32, 2, load_f16)
FLOAT_KERNELS(bf16, 2, f32, 2, load_bf16)
FLOAT_KERNELS(f32, 4, f32, 1, load)
FLOAT_KERNELS(f64, 8, f64, 1, load)
KERNEL(prod_c64, 8, 1, load, prod_c64, finish_f32)
KERNEL(prod_c128, 16, 1, load, prod_c128, finish_f64)

/* ---- Checks on gradients ---- */

/* `exponents` masks the exponent fields in 8 bytes. Adding its lowest bit to a full field carries into the sign. */
static LM_TARGET int V(all_finite)(const char *data, int64_t bytes, uint64_t exponents)
{
    const uint64_t lowest = exponents & ~(exponents << 1), signs = exponents + lowest;
    uint64_t seen = 0, word;
    for (int64_t i = 0; i < bytes / 8; i++) {
        memcpy(&word, data + 8 * i, 8);
        seen |= (word & exponents) + lowest;
    }
    word = 0;
    if (bytes % 8)
        memcpy(&word, data + bytes / 8 * 8, bytes % 8);
    return !((seen | ((word & exponents) + lowest)) & signs);
}

/* Element i is added to sum i % 16, whatever the vector's width. A kernel takes whole blocks of 16 elements. */
#define SQUARES(name, lane, widening, load, expression)                                              \
    static LM_TARGET void V(squares_##name)(double *totals, const char *data, int64_t blocks)        \
    {                                                                                                \
        VECTOR(double) sums[16 / LANES(double)];                                                     \
        memcpy(sums, totals, sizeof sums);                                                           \
        for (; blocks; blocks--, data += 16 * sizeof(lane) / widening) {                             \
            float wide[16];                                                                          \
            for (int i = 0; widening == 2 && i < 16; i += LANES(float))                              \
                V(store)((char *)(wide + i), V(load)(data + 2 * i));                                 \
            for (int i = 0; i < 16 / LANES(double); i++) {                                           \
                lane x[LANES(double)];                                                               \
                VECTOR(double) value = {0};                                                          \
                memcpy(x, (widening == 2 ? (const char *)wide : data) + i * sizeof x, sizeof x);     \
                for (int j = 0; j < LANES(double); j++)                                              \
                    value[j] = expression;                                                           \
                sums[i] += value * value;                                                            \
            }                                                                                        \
        }                                                                                            \
        memcpy(totals, sums, sizeof sums);                                                           \
    }
#define INTEGER_SQUARES(bits) \
    SQUARES(i##bits, int##bits##_t, 1, load, x[j]) SQUARES(u##bits, uint##bits##_t, 1, load, x[j])

SQUARES(flags, uint8_t, 1, load, x[j] != 0)
INTEGER_SQUARES(8)
INTEGER_SQUARES(16)
INTEGER_SQUARES(32)
INTEGER_SQUARES(64)
SQUARES(f16, float, 2, load_f16, x[j])
SQUARES(bf16, float, 2, load_bf16, x[j])
SQUARES(f32, float, 1, load, x[j])
SQUARES(f64, double, 1, load, x[j])

/* ---- The table ---- */

#define ROW(sum, max, min, prod) \
    {[LM_SUM] = V(kernel_##sum), [LM_MAX] = V(kernel_##max), [LM_MIN] = V(kernel_##min), [LM_PROD] = V(kernel_##prod)}
#define INTEGER_ROW(sign, bits) ROW(sum_##bits, max_##sign##bits, min_##sign##bits, prod_##bits)
#define FLOAT_ROW(type) ROW(sum_##type, max_##type, min_##type, prod_##type)

static const lm_kernels V(kernels) = {
    {
        [LM_BOOL] = ROW(any, any, all, all),
        [LM_I8] = INTEGER_ROW(i, 8), INTEGER_ROW(i, 16), INTEGER_ROW(i, 32), INTEGER_ROW(i, 64),
        [LM_U8] = INTEGER_ROW(u, 8), INTEGER_ROW(u, 16), INTEGER_ROW(u, 32), INTEGER_ROW(u, 64),
        [LM_F16] = FLOAT_ROW(f16), FLOAT_ROW(bf16), FLOAT_ROW(f32), FLOAT_ROW(f64),
        [LM_C64] = {[LM_PROD] = V(kernel_prod_c64)},
        [LM_C128] = {[LM_PROD] = V(kernel_prod_c128)},
    },
    V(all_finite),
    {
        [LM_BOOL] = V(squares_flags),
        [LM_I8] = V(squares_i8), V(squares_i16), V(squares_i32), V(squares_i64),
        [LM_U8] = V(squares_u8), V(squares_u16), V(squares_u32), V(squares_u64),
        [LM_F16] = V(squares_f16), V(squares_bf16), V(squares_f32), V(squares_f64),
    },
};

/* The parameters, and the macros whose names a later header might want. */
#undef LM_VECTOR_BYTES
#undef LM_TARGET
#undef V
#undef vec
#undef INLINE
