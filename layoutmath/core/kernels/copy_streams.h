/* Streaming stores, which go to memory without first fetching the line that they overwrite.
 *
 * They pay where that fetch is dear: when dst is too large for the caches, or when a distant core has its lines. Only
 * x86-64 has them here; elsewhere these are ordinary copies. */
#ifndef LM_COPY_STREAMS_H
#define LM_COPY_STREAMS_H

#include "layoutmath/core/kernels/copy.h"
#include "layoutmath/core/kernels/copy_tiles.h"

#define LM_STREAM_STRETCH 1024 /* adjacent bytes of dst: with fewer, too many lines would be written in part */
#define LM_STREAM_BUFFER 4096  /* bytes */

LM_INLINE void lm_stream_16(char *dst, const char *src)
{
#ifdef __x86_64__
    _mm_stream_si128((__m128i *)dst, _mm_loadu_si128((const __m128i *)src));
#else
    memcpy(dst, src, 16);
#endif
}

#ifdef LM_AVX512_TARGET
LM_AVX512_TARGET static void lm_avx512_stream_lines(char *dst, const char *src, ptrdiff_t bytes, ptrdiff_t ahead)
{
    for (ptrdiff_t at = 0; at < bytes; at += 64) {
        if (ahead)
            lm_prefetch(src, at + ahead);
        _mm512_stream_si512((void *)(dst + at), _mm512_loadu_si512(src + at));
    }
}
#endif

/* Whole lines of dst. Unless `ahead` is 0, the bytes that lie so far past those of src are fetched meanwhile. */
LM_INLINE void lm_stream_lines(char *dst, const char *src, ptrdiff_t bytes, ptrdiff_t ahead)
{
#ifdef LM_AVX512_TARGET
    if (lm_variant == LM_AVX512) {
        lm_avx512_stream_lines(dst, src, bytes, ahead);
        return;
    }
#endif
    for (ptrdiff_t at = 0; at < bytes; at += 64) {
        if (ahead)
            lm_prefetch(src, at + ahead);
        for (int i = 0; i < 64; i += 16)
            lm_stream_16(dst + at + i, src + at + i);
    }
}

/* A line that gets both kinds of store is written very slowly, so ragged ends take their whole lines with them. */
LM_INLINE void lm_stream_fetching(char *dst, const char *src, ptrdiff_t run, ptrdiff_t ahead)
{
    const int edge = ((uintptr_t)dst | run) % 16 ? 64 : 16;
    ptrdiff_t at = lm_min(-(uintptr_t)dst & (edge - 1), run);
    const ptrdiff_t stop = at + ((run - at) & -edge);
    if (at)
        memcpy(dst, src, at);
    for (; at < stop && (uintptr_t)(dst + at) % 64; at += 16)
        lm_stream_16(dst + at, src + at);
    const ptrdiff_t whole_lines = (stop - at) & -64;
    lm_stream_lines(dst + at, src + at, whole_lines, ahead);
    for (at += whole_lines; at < stop; at += 16)
        lm_stream_16(dst + at, src + at);
    if (at < run)
        memcpy(dst + at, src + at, run - at);
}

static inline void lm_stream(char *dst, const char *src, ptrdiff_t run) { lm_stream_fetching(dst, src, run, 0); }

/* The processor's own prefetching needs a few KB to get going again after each gap in src. */
static void lm_plane_streamed(char *dst, const char *src, const lm_loop *rows, const lm_loop *columns, ptrdiff_t run)
{
    const ptrdiff_t ahead = columns->src != run && run <= 8192 ? 2 * columns->src : 0;
    for (ptrdiff_t row = 0; row < rows->count; row++)
        for (ptrdiff_t column = 0; column < columns->count; column++)
            lm_stream_fetching(dst + row * rows->dst + column * columns->dst,
                               src + row * rows->src + column * columns->src, run, ahead);
}

LM_PLANE(lm_plane_buffered_streamed, lm_through_buffer(dst, src, rows, columns, run, lm_plane_streamed))

/* Runs of one or two vectors, adjacent in dst. */
LM_INLINE void lm_stream_thin(char *dst, const char *src, lm_loop rows, lm_loop columns, int width)
{
    const ptrdiff_t ahead = 1024 / width * columns.src;
    for (ptrdiff_t row = 0; row < rows.count; row++) {
        char *to = dst + row * rows.dst;
        const char *from = src + row * rows.src;
        if ((uintptr_t)to % 16) {
            lm_plane_for(width)(to, from, &(lm_loop){1, 0, 0}, &columns, width);
            continue;
        }
        for (ptrdiff_t left = columns.count; left; left--, to += width, from += columns.src) {
            lm_prefetch(from, ahead);
            for (int at = 0; at < width; at += 16)
                lm_stream_16(to + at, from + at);
        }
    }
}

LM_PLANE(lm_plane_streamed_16, lm_stream_thin(dst, src, *rows, *columns, 16))
LM_PLANE(lm_plane_streamed_32, lm_stream_thin(dst, src, *rows, *columns, 32))

/* Other runs that are adjacent in dst are gathered in the L1 cache first. */
static void lm_plane_gathered(char *dst, const char *src, const lm_loop *rows, const lm_loop *columns, ptrdiff_t run)
{
    _Alignas(64) char buffer[LM_STREAM_BUFFER];
    lm_plane *const gather = lm_plane_for(run);
    const ptrdiff_t width = LM_STREAM_BUFFER / run;
    for (ptrdiff_t row = 0; row < rows->count; row++)
        for (ptrdiff_t column = 0; column < columns->count; column += width) {
            const lm_loop once = {1, 0, 0}, part = {lm_min(width, columns->count - column), run, columns->src};
            gather(buffer, src + row * rows->src + column * columns->src, &once, &part, run);
            lm_stream(dst + row * rows->dst + column * run, buffer, part.count * run);
        }
}

/* A core has more lines on their way from memory if it follows two places at once, so long rows of thin runs that lie
 * apart in dst go by halves. */
static void lm_plane_halves(char *dst, const char *src, const lm_loop *rows, const lm_loop *columns, ptrdiff_t run)
{
    lm_plane *const plane = lm_plane_for(run);
    const lm_loop part = {320 / run, columns->dst, columns->src};
    const ptrdiff_t half = columns->count / 2 / part.count * part.count;
    const lm_loop halves = {2, half * part.dst, half * part.src};
    const lm_loop rest = {columns->count - 2 * half, part.dst, part.src};
    for (ptrdiff_t row = 0; row < rows->count; row++) {
        char *to = dst + row * rows->dst;
        const char *from = src + row * rows->src;
        for (ptrdiff_t at = 0; at < half; at += part.count)
            plane(to + at * part.dst, from + at * part.src, &halves, &part, run);
        if (rest.count)
            plane(to + 2 * halves.dst, from + 2 * halves.src, &(lm_loop){1, 0, 0}, &rest, run);
    }
}

static inline lm_plane *lm_plane_with(lm_stores stores, const lm_loop *columns, ptrdiff_t run)
{
    if (stores == LM_STREAMED && 16 <= run && run <= 32 && columns->dst != run && columns->count * run >= 1 << 20)
        return lm_plane_halves;
    if (stores == LM_CACHED || (columns->dst == run ? columns->count * run : run) < LM_STREAM_STRETCH)
        return lm_plane_for(run);
    if (run >= LM_STREAM_STRETCH)
        return lm_plane_streamed;
    if (run == 16 || run == 32)
        return run == 16 ? lm_plane_streamed_16 : lm_plane_streamed_32;
    return stores == LM_ALL_STREAMED ? lm_plane_gathered : lm_plane_for(run);
}

static inline void lm_copy_run(char *dst, const char *src, ptrdiff_t run, lm_stores stores)
{
    if (stores != LM_CACHED && run >= LM_STREAM_STRETCH)
        lm_stream(dst, src, run);
    else
        lm_copy_long(dst, src, run);
}

#endif
