/* The innermost two loops of a copy, a "plane", specialised by the length of the runs that it moves. */
#ifndef LM_COPY_RUNS_H
#define LM_COPY_RUNS_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "layoutmath/core/kernels/variants.h"

#define LM_LONG_RUN 1024 /* bytes: past this, the C library is as fast as our own loop */

/* Hide a value from the optimiser. It then keeps one register for it, and not one per unrolled step, and it
 * cannot turn a loop back into a call of memcpy. */
#define LM_OPAQUE(value) __asm__("" : "+r"(value))

typedef uint8_t lm_bytes16 __attribute__((vector_size(16), aligned(1), may_alias));
typedef uint8_t lm_bytes32 __attribute__((vector_size(32), aligned(1), may_alias));

#define LM_LANES(lane) __typeof__(lane __attribute__((vector_size(16))))
#ifdef __clang__
#define LM_SHUFFLE(lane, a, b, ...) \
    (lm_bytes16) __builtin_shufflevector((LM_LANES(lane))a, (LM_LANES(lane))b, __VA_ARGS__)
#else
#define LM_SHUFFLE(lane, a, b, ...) \
    (lm_bytes16) __builtin_shuffle((LM_LANES(lane))a, (LM_LANES(lane))b, (LM_LANES(lane)){__VA_ARGS__})
#endif

typedef struct {
    ptrdiff_t count, dst, src; /* the steps are in bytes */
} lm_loop;

/* Copy `run` bytes at every column of every row. */
typedef void lm_plane(char *dst, const char *src, const lm_loop *rows, const lm_loop *columns, ptrdiff_t run);

/* Move a constant number of bytes through registers. */
LM_INLINE void lm_move(char *dst, const char *src, int bytes, int variant)
{
    if (variant == LM_AVX2 && bytes >= 32)
        for (int at = 0; at < bytes; at += 32)
            *(lm_bytes32 *)(dst + at) = *(const lm_bytes32 *)(src + at);
    else
        memcpy(dst, src, bytes);
}

/* A prefetch never faults, so it may point past the array. */
LM_INLINE void lm_prefetch(const char *base, ptrdiff_t bytes) { __builtin_prefetch((void *)((uintptr_t)base + bytes)); }

/* ---- Thin runs, up to 64 bytes ---- */

/* The even lanes of a, then those of b. */
LM_INLINE lm_bytes16 lm_evens(lm_bytes16 a, lm_bytes16 b, int width)
{
    return width == 1   ? LM_SHUFFLE(uint8_t, a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30)
           : width == 2 ? LM_SHUFFLE(uint16_t, a, b, 0, 2, 4, 6, 8, 10, 12, 14)
           : width == 4 ? LM_SHUFFLE(uint32_t, a, b, 0, 2, 4, 6)
                        : LM_SHUFFLE(uint64_t, a, b, 0, 2);
}

/* What the compiler knows about a row of thin runs. */
typedef enum {
    LM_RAGGED,  /* a run is longer than `width`, up to twice: it takes two moves, which overlap */
    LM_SPREAD,  /* a run is `width` bytes */
    LM_GATHER,  /* and the runs are adjacent in dst */
    LM_SCATTER, /* or in src */
} lm_form;

LM_INLINE void lm_move_thin(char *dst, const char *src, ptrdiff_t run, int width, lm_form form, int variant)
{
    lm_move(dst, src, width, variant);
    if (form == LM_RAGGED)
        lm_move(dst + run - width, src + run - width, width, variant);
}

/* Four adjacent runs of 2 or 4 bytes, with one load for every 8 bytes. */
LM_INLINE void lm_scatter_four(char *dst, const ptrdiff_t *offsets, const char *src, int width)
{
    uint64_t word = 0;
    for (int i = 0; i < 4; i++, word >>= 8 * width) {
        if (i * width % 8 == 0)
            memcpy(&word, src + i * width, 8);
        memcpy(dst + offsets[i], &word, width);
    }
}

LM_INLINE void lm_copy_thin(char *dst, const char *src, lm_loop rows, lm_loop columns, ptrdiff_t run, int width,
                            lm_form form, int variant)
{
    const int unroll = width <= 4 ? 8 : 4;
    const ptrdiff_t dst_step = form == LM_GATHER ? width : columns.dst;
    const ptrdiff_t src_step = form == LM_SCATTER ? width : columns.src;
    /* Prefetching pays on the strided side of long rows: for the thinnest runs, which fill the CPU's queues before it
     * sees far enough ahead, and for wide scattered stores. */
    const int prefetch_every = width <= 4 ? 4 : width >= 16 && form == LM_SCATTER ? 2 : 0;
    const ptrdiff_t runs_ahead = columns.count < 512 ? 0 : width <= 4 ? 256 : 96;
    const ptrdiff_t ahead = runs_ahead * (form == LM_SCATTER ? dst_step : src_step);
    for (ptrdiff_t row = 0; row < rows.count; row++) {
        char *to = dst + row * rows.dst;
        const char *from = src + row * rows.src;
        ptrdiff_t left = columns.count;
        /* Every other element, a vector at a time. This reads the gap after each run, so it spares the last one. */
        if (form == LM_GATHER && width <= 8 && src_step == 2 * width)
            for (; left > 16 / width; left -= 16 / width, to += 16, from += 32)
                *(lm_bytes16 *)to = lm_evens(*(const lm_bytes16 *)from, *(const lm_bytes16 *)(from + 16), width);
        if (form == LM_SCATTER && (width == 2 || width == 4) && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__) {
            /* Or the compiler would add step after step, and each store would wait a cycle for its address. */
            ptrdiff_t offsets[4] = {0, dst_step, 2 * dst_step, 3 * dst_step};
            LM_OPAQUE(offsets[2]);
            LM_OPAQUE(offsets[3]);
            for (; left >= 8; left -= 8) {
                lm_prefetch(to, ahead);
                for (int half = 0; half < 2; half++, to += 4 * dst_step, from += 4 * width) {
                    LM_OPAQUE(to);
                    lm_scatter_four(to, offsets, from, width);
                }
            }
        }
        for (; left >= unroll; left -= unroll) {
            for (int i = 0; i < unroll; i++, to += dst_step, from += src_step) {
                if (prefetch_every && i % prefetch_every == 0)
                    lm_prefetch(form == LM_SCATTER ? to : from, ahead);
                lm_move_thin(to, from, run, width, form, variant);
                if (form != LM_GATHER)
                    LM_OPAQUE(to);
                if (form != LM_SCATTER)
                    LM_OPAQUE(from);
            }
        }
        for (; left; left--, to += dst_step, from += src_step)
            lm_move_thin(to, from, run, width, form, variant);
    }
}

LM_INLINE void lm_copy_exact(char *dst, const char *src, lm_loop rows, lm_loop columns, int width, int variant)
{
    if (columns.dst == width)
        lm_copy_thin(dst, src, rows, columns, width, width, LM_GATHER, variant);
    else if (columns.src == width)
        lm_copy_thin(dst, src, rows, columns, width, width, LM_SCATTER, variant);
    else
        lm_copy_thin(dst, src, rows, columns, width, width, LM_SPREAD, variant);
}

/* ---- Runs of several cache lines ---- */

/* Aligned stores between an unaligned head and tail. The hardware cannot foresee the jump to a later run, so each
 * line moved asks for its counterpart there. */
LM_INLINE void lm_copy_lines(char *dst, const char *src, lm_loop rows, lm_loop columns, ptrdiff_t run, int variant)
{
    const ptrdiff_t ahead = run < 512 ? 4 : 2; /* in runs */
    const ptrdiff_t dst_ahead = ahead * columns.dst, src_ahead = ahead * columns.src;
    for (ptrdiff_t row = 0; row < rows.count; row++)
        for (ptrdiff_t column = 0; column < columns.count; column++) {
            char *to = dst + row * rows.dst + column * columns.dst;
            const char *from = src + row * rows.src + column * columns.src;
            lm_prefetch(from, src_ahead);
            lm_prefetch(to, dst_ahead);
            lm_move(to, from, 32, variant);
            for (ptrdiff_t at = 32 - (uintptr_t)to % 32; at < run - 64; at += 64) {
                lm_prefetch(from, src_ahead + at + 32);
                lm_prefetch(to, dst_ahead + at + 32);
                lm_move(to + at, from + at, 64, variant);
            }
            lm_move(to + run - 64, from + run - 64, 64, variant);
        }
}

/* ---- Long runs ---- */

#ifdef LM_AVX2_TARGET
LM_AVX2_TARGET static void lm_avx2_copy_long(char *dst, const char *src, ptrdiff_t run)
{
    lm_move(dst, src, 32, LM_AVX2);
    for (ptrdiff_t at = 32 - (uintptr_t)dst % 32; at < run - 64; at += 64) {
        lm_move(dst + at, src + at, 64, LM_AVX2);
        LM_OPAQUE(dst);
    }
    lm_move(dst + run - 64, src + run - 64, 64, LM_AVX2);
}
#endif

/* memcpy, except where it would use `rep movsb` on an AMD CPU. Zen 3 is two to five times slower with that when another
 * core has the lines, and eight times slower when dst lies just after src, page offsets compared. */
static inline void lm_copy_long(char *dst, const char *src, ptrdiff_t run)
{
#ifdef LM_AVX2_TARGET
    if (run > 2048 && run <= 1 << 20 && lm_variant >= LM_AVX2 && __builtin_cpu_is("amd")) {
        lm_avx2_copy_long(dst, src, run);
        return;
    }
#endif
    memcpy(dst, src, run);
}

/* ---- A plane function for every length ---- */

#define LM_PLANE(name, call)                                                                                  \
    static void name(char *dst, const char *src, const lm_loop *rows, const lm_loop *columns, ptrdiff_t run) \
    {                                                                                                         \
        call;                                                                                                 \
    }
#define LM_EXACT_PLANE(name, width, variant) LM_PLANE(name, lm_copy_exact(dst, src, *rows, *columns, width, variant))
#define LM_RAGGED_PLANE(name, width, variant) \
    LM_PLANE(name, lm_copy_thin(dst, src, *rows, *columns, run, width, LM_RAGGED, variant))
#define LM_THIN_PLANES(width)                            \
    LM_EXACT_PLANE(lm_plane_##width, width, LM_PORTABLE) \
    LM_RAGGED_PLANE(lm_plane_over_##width, width, LM_PORTABLE)

LM_EXACT_PLANE(lm_plane_1, 1, LM_PORTABLE)
LM_THIN_PLANES(2)
LM_THIN_PLANES(4)
LM_THIN_PLANES(8)
LM_THIN_PLANES(16)
LM_THIN_PLANES(32)
LM_PLANE(lm_plane_over_64, lm_copy_lines(dst, src, *rows, *columns, run, LM_PORTABLE))

/* A shorter run fits the 16-byte vectors that every CPU has. */
#ifdef LM_AVX2_TARGET
LM_AVX2_TARGET LM_EXACT_PLANE(lm_avx2_plane_32, 32, LM_AVX2)
LM_AVX2_TARGET LM_RAGGED_PLANE(lm_avx2_plane_over_32, 32, LM_AVX2)
LM_AVX2_TARGET LM_PLANE(lm_avx2_plane_over_64, lm_copy_lines(dst, src, *rows, *columns, run, LM_AVX2))
#endif

static void lm_plane_long(char *dst, const char *src, const lm_loop *rows, const lm_loop *columns, ptrdiff_t run)
{
    for (ptrdiff_t row = 0; row < rows->count; row++)
        for (ptrdiff_t column = 0; column < columns->count; column++)
            lm_copy_long(dst + row * rows->dst + column * columns->dst,
                         src + row * rows->src + column * columns->src, run);
}

static inline lm_plane *lm_plane_for(ptrdiff_t run)
{
    static lm_plane *const exact[] = {lm_plane_1, lm_plane_2, lm_plane_4, lm_plane_8, lm_plane_16, lm_plane_32};
    static lm_plane *const over[] = {NULL, lm_plane_over_2, lm_plane_over_4, lm_plane_over_8, lm_plane_over_16};
    if (run > LM_LONG_RUN)
        return lm_plane_long;
#ifdef LM_AVX2_TARGET
    if (run >= 32 && lm_variant >= LM_AVX2)
        return run == 32 ? lm_avx2_plane_32 : run <= 64 ? lm_avx2_plane_over_32 : lm_avx2_plane_over_64;
#endif
    if (run > 32)
        return run <= 64 ? lm_plane_over_32 : lm_plane_over_64;
    const int power = 31 - __builtin_clz(run);
    return run == 1 << power ? exact[power] : over[power];
}

#endif
