/* Run a nest of loops that copies runs of bytes: reorder and merge the loops, then tile them if they transpose. */
#ifndef LM_COPY_NEST_H
#define LM_COPY_NEST_H

#include "layoutmath/core/kernels/copy_streams.h"

#define LM_MAX_LOOPS 128
#define LM_FEW 8 /* turns: fewer are not worth an innermost loop */

static inline ptrdiff_t lm_abs(ptrdiff_t x) { return x < 0 ? -x : x; }

static void lm_run_nest(char *dst, const char *src, const lm_loop *nest, int depth, ptrdiff_t run, lm_plane *plane)
{
    for (ptrdiff_t i = 0; i < nest->count; i++)
        if (depth == 3)
            plane(dst + i * nest->dst, src + i * nest->src, nest + 1, nest + 2, run);
        else
            lm_run_nest(dst + i * nest->dst, src + i * nest->src, nest + 1, depth - 1, run, plane);
}

/* Copy `run` > 0 bytes at every turn of the loops, in whatever order is fastest. */
static void lm_copy_nest(char *dst, const char *src, const lm_loop *loops, int count, ptrdiff_t run, lm_stores stores)
{
    lm_loop nest[LM_MAX_LOOPS];
    int sorted = 0, depth = 0;

    /* Write in ascending order: every loop forwards in dst, and the longest step outermost. */
    for (int i = 0; i < count; i++) {
        lm_loop loop = loops[i];
        if (loop.count == 1)
            continue;
        if (loop.dst < 0) {
            dst += (loop.count - 1) * loop.dst;
            src += (loop.count - 1) * loop.src;
            loop = (lm_loop){loop.count, -loop.dst, -loop.src};
        }
        int at = sorted++;
        for (; at && nest[at - 1].dst < loop.dst; at--)
            nest[at] = nest[at - 1];
        nest[at] = loop;
    }

    /* Merge each loop that carries on where the next one ends, and the last into the run. */
    for (int i = 0; i < sorted; i++) {
        const lm_loop loop = nest[i];
        if (depth && nest[depth - 1].dst == loop.count * loop.dst && nest[depth - 1].src == loop.count * loop.src)
            nest[depth - 1] = (lm_loop){nest[depth - 1].count * loop.count, loop.dst, loop.src};
        else
            nest[depth++] = loop;
    }
    if (depth && nest[depth - 1].dst == run && nest[depth - 1].src == run)
        run *= nest[--depth].count;

    if (depth == 0) {
        lm_copy_run(dst, src, run, stores);
        return;
    }
    lm_plane *plane = lm_plane_with(stores, nest + depth - 1, run);
    if (depth == 1) {
        plane(dst, src, &(lm_loop){1, 0, 0}, nest, run);
        return;
    }

    /* Runs shorter than a cache line share it with their neighbours. If an outer loop visits those in src, the copy
     * transposes, and that loop joins the innermost one in the plane. */
    lm_loop *const rows = nest + depth - 2, *const columns = nest + depth - 1, *finest = columns;
    if (run < 64) {
        for (lm_loop *loop = rows; loop >= nest; loop--)
            if (loop->src && lm_abs(loop->src) < lm_abs(finest->src))
                finest = loop;
        if (finest != columns) {
            const lm_loop moved = *finest;
            memmove(finest, finest + 1, (rows - finest) * sizeof *finest);
            *rows = moved;
            const int evicts = columns->src % 1024 == 0 && rows->count * columns->count * run > LM_TILE_BYTES;
            const int whole_lines = columns->count * run >= LM_STREAM_STRETCH && rows->dst % 64 == 0 && 64 % run == 0;
            lm_plane *buffered = stores == LM_STREAMED && whole_lines ? lm_plane_buffered_streamed : lm_plane_buffered;
            plane = evicts && run > 1 ? buffered : lm_plane_strips;
        }
        if (columns->count < LM_FEW || (finest != columns && rows->count < LM_FEW))
            plane = lm_plane_narrow;
    }
    if (depth == 2)
        plane(dst, src, rows, columns, run);
    else
        lm_run_nest(dst, src, nest, depth, run, plane);
}

#endif
