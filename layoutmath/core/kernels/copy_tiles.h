/* Planes that transpose: their runs are neighbours along a row in dst, but down a column in src. */
#ifndef LM_COPY_TILES_H
#define LM_COPY_TILES_H

#include "layoutmath/core/kernels/copy_runs.h"

#define LM_TILE_BYTES 16384 /* half of a small L1 cache */
#define LM_STRIP 256        /* runs, each on a cache line of its own */

static inline ptrdiff_t lm_min(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }

/* The lanes of the low or the high halves of a and b, in turns. */
LM_INLINE lm_bytes16 lm_zip_low(lm_bytes16 a, lm_bytes16 b, int width)
{
    return width == 1   ? LM_SHUFFLE(uint8_t, a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23)
           : width == 2 ? LM_SHUFFLE(uint16_t, a, b, 0, 8, 1, 9, 2, 10, 3, 11)
           : width == 4 ? LM_SHUFFLE(uint32_t, a, b, 0, 4, 1, 5)
                        : LM_SHUFFLE(uint64_t, a, b, 0, 2);
}

LM_INLINE lm_bytes16 lm_zip_high(lm_bytes16 a, lm_bytes16 b, int width)
{
    return width == 1   ? LM_SHUFFLE(uint8_t, a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31)
           : width == 2 ? LM_SHUFFLE(uint16_t, a, b, 4, 12, 5, 13, 6, 14, 7, 15)
           : width == 4 ? LM_SHUFFLE(uint32_t, a, b, 2, 6, 3, 7)
                        : LM_SHUFFLE(uint64_t, a, b, 1, 3);
}

/* Transpose a square of 16 / width vectors, by one perfect shuffle for each halving of its side. */
LM_INLINE void lm_transpose_square(char *dst, ptrdiff_t dst_step, const char *src, ptrdiff_t src_step, int width)
{
    const int side = 16 / width;
    lm_bytes16 lines[16], zipped[16];
    for (int i = 0; i < side; i++)
        lines[i] = *(const lm_bytes16 *)(src + i * src_step);
#pragma GCC unroll 4
    for (int round = 1; round < side; round *= 2) {
        for (int i = 0; i < side / 2; i++) {
            zipped[2 * i] = lm_zip_low(lines[i], lines[i + side / 2], width);
            zipped[2 * i + 1] = lm_zip_high(lines[i], lines[i + side / 2], width);
        }
#pragma GCC unroll 16
        for (int i = 0; i < side; i++)
            lines[i] = zipped[i];
    }
    for (int i = 0; i < side; i++)
        *(lm_bytes16 *)(dst + i * dst_step) = lines[i];
}

/* Cover a plane with squares. The last one each way overlaps the one before. */
LM_INLINE void lm_transpose_squares(char *dst, const char *src, lm_loop outer, lm_loop inner, int width)
{
    const int side = 16 / width;
    const ptrdiff_t dst_step = inner.dst == width ? outer.dst : inner.dst;
    const ptrdiff_t src_step = inner.dst == width ? inner.src : outer.src;
    for (ptrdiff_t i = 0; i < outer.count; i += side) {
        char *to = dst + lm_min(i, outer.count - side) * outer.dst;
        const char *from = src + lm_min(i, outer.count - side) * outer.src;
        const ptrdiff_t last = inner.count - side;
#pragma GCC unroll 2
        for (ptrdiff_t j = 0; j < last; j += side)
            lm_transpose_square(to + j * inner.dst, dst_step, from + j * inner.src, src_step, width);
        lm_transpose_square(to + last * inner.dst, dst_step, from + last * inner.src, src_step, width);
    }
}

/* Any plane, in the order given, by squares where it allows them. */
static void lm_copy_tile(char *dst, const char *src, lm_loop outer, lm_loop inner, ptrdiff_t run)
{
    const int dense = inner.dst == run ? outer.src == run : outer.dst == run && inner.src == run;
    switch (dense && lm_min(outer.count, inner.count) * run >= 16 ? run : 0) {
    case 1: lm_transpose_squares(dst, src, outer, inner, 1); break;
    case 2: lm_transpose_squares(dst, src, outer, inner, 2); break;
    case 4: lm_transpose_squares(dst, src, outer, inner, 4); break;
    case 8: lm_transpose_squares(dst, src, outer, inner, 8); break;
    default: lm_plane_for(run)(dst, src, &outer, &inner, run);
    }
}

/* Write dst in order, in strips so narrow that the lines of src that one row touches stay cached for the next. */
static void lm_plane_strips(char *dst, const char *src, const lm_loop *rows, const lm_loop *columns, ptrdiff_t run)
{
    for (ptrdiff_t at = 0; at < columns->count; at += LM_STRIP)
        lm_copy_tile(dst + at * columns->dst, src + at * columns->src, *rows,
                     (lm_loop){lm_min(LM_STRIP, columns->count - at), columns->dst, columns->src}, run);
}

/* `lm_copy_tile`, for short stretches of src that lie too far apart for the processor to see them coming. */
static void lm_read_tile(char *dst, const char *src, lm_loop stretches, lm_loop along, ptrdiff_t run)
{
    const ptrdiff_t bytes = along.count * run, group = run < 4 ? 16 / run : 4;
    if (along.src != run || bytes < 256) {
        lm_copy_tile(dst, src, stretches, along, run);
        return;
    }
    for (ptrdiff_t at = 0; at < stretches.count; at += group) {
        const lm_loop part = {lm_min(group, stretches.count - at), stretches.dst, stretches.src};
        for (ptrdiff_t i = 0; i < part.count; i++)
            for (ptrdiff_t line = 0; line < bytes + 63; line += 64)
                lm_prefetch(src, (at + i + 2 * group) * stretches.src + line);
        lm_copy_tile(dst + at * part.dst, src + at * part.src, part, along, run);
    }
}

/* Lines that lie a large power of two apart evict each other, however few they are. So read each tile into a buffer
 * in the order of src, and write it from there in the order of dst: neither needs a line twice. `write_rows` does that
 * if the runs are adjacent in dst, and then tiles end where its lines do. */
static void lm_through_buffer(char *dst, const char *src, const lm_loop *rows, const lm_loop *columns, ptrdiff_t run,
                              lm_plane *write_rows)
{
    _Alignas(64) char buffer[LM_TILE_BYTES];
    const ptrdiff_t height = lm_min(rows->count, run <= 2 ? 128 : run <= 8 ? 64 : 32);
    const ptrdiff_t width = LM_TILE_BYTES / (height * run);
    for (ptrdiff_t row = 0; row < rows->count; row += height)
        for (ptrdiff_t column = 0, wide; column < columns->count; column += wide) {
            char *to = dst + row * rows->dst + column * columns->dst;
            const ptrdiff_t high = lm_min(height, rows->count - row);
            const ptrdiff_t past_line = columns->dst == run ? (ptrdiff_t)((uintptr_t)to % 64) / run : 0;
            wide = lm_min(width - past_line, columns->count - column);
            lm_read_tile(buffer, src + row * rows->src + column * columns->src, (lm_loop){wide, run, columns->src},
                         (lm_loop){high, wide * run, rows->src}, run);
            const lm_loop once = {1, 0, 0}, down = {high, rows->dst, wide * run}, across = {wide, columns->dst, run};
            if (columns->dst == run)
                write_rows(to, buffer, &once, &down, wide * run);
            else
                lm_plane_for(run)(to, buffer, &down, &across, run);
        }
}

static void lm_plane_cached(char *dst, const char *src, const lm_loop *rows, const lm_loop *columns, ptrdiff_t run)
{
    lm_plane_for(run)(dst, src, rows, columns, run);
}

LM_PLANE(lm_plane_buffered, lm_through_buffer(dst, src, rows, columns, run, lm_plane_cached))

/* A plane with few rows or few columns, such as two interleaved matrices. The long loop goes inside, a cache's worth
 * at a time. */
static void lm_plane_narrow(char *dst, const char *src, const lm_loop *rows, const lm_loop *columns, ptrdiff_t run)
{
    const lm_loop *few = rows->count < columns->count ? rows : columns, *many = few == rows ? columns : rows;
    const ptrdiff_t length = LM_TILE_BYTES / 2 / (few->count * run);
    for (ptrdiff_t at = 0; at < many->count; at += length)
        lm_copy_tile(dst + at * many->dst, src + at * many->src, *few,
                     (lm_loop){lm_min(length, many->count - at), many->dst, many->src}, run);
}

#endif
