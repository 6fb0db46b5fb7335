/* Boxes of elements become nests of loops over bytes: whole, or a range of their elements at a time. */
#ifndef LM_COPY_BOXES_H
#define LM_COPY_BOXES_H

#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#include "layoutmath/core/kernels/copy.h"
#include "layoutmath/core/kernels/copy_nest.h"

#define LM_MAX_THREADS 256

/* Where an offset or a stride in C-ordered elements leads, in bytes. */
static inline ptrdiff_t lm_bytes(const lm_view *array, int64_t elements)
{
    if (array->contiguous)
        return elements * array->itemsize;
    ptrdiff_t bytes = 0;
    for (int axis = array->ndim - 1; axis > 0 && elements; axis--) {
        bytes += elements % array->shape[axis] * array->strides[axis];
        elements /= array->shape[axis];
    }
    return bytes + elements * array->strides[0];
}

/* An output that would sweep the last cache had better pass it by. Unless its memory is new: the system zeroes each
 * page at the first store, which leaves it in the cache. One of the elements to be written stands for all. */
static inline lm_stores lm_stores_for(const lm_view *dst, int64_t element, int64_t bytes)
{
    if (bytes < 16 << 20)
        return LM_CACHED;
    const uintptr_t address = (uintptr_t)(dst->data + lm_bytes(dst, element));
    unsigned char present;
    if (mincore((void *)(address - address % getpagesize()), 1, (void *)&present))
        return LM_CACHED;
    return present & 1 ? LM_STREAMED : LM_CACHED;
}

/* Copy elements [start, stop) of a nest of `size` elements: a ragged head, whole turns of the outermost loop, and a
 * ragged tail. */
static void lm_copy_range(char *dst, const char *src, lm_loop *nest, int depth, ptrdiff_t itemsize, int64_t size,
                          int64_t start, int64_t stop, lm_stores stores)
{
    if (stop - start == size) {
        lm_copy_nest(dst, src, nest, depth, itemsize, stores);
        return;
    }
    const lm_loop outer = nest[0];
    const int64_t inner = size / outer.count;
    while (start < stop) {
        const int64_t turn = start / inner, within = start % inner;
        char *to = dst + turn * outer.dst;
        const char *from = src + turn * outer.src;
        if (within || stop - start < inner) {
            const int64_t end = stop - turn * inner < inner ? stop - turn * inner : inner;
            lm_copy_range(to, from, nest + 1, depth - 1, itemsize, inner, within, end, stores);
            start += end - within;
        } else {
            nest[0].count = (stop - start) / inner;
            start += nest[0].count * inner;
            lm_copy_nest(to, from, nest, depth, itemsize, stores);
            nest[0] = outer;
        }
    }
}

/* Fill `nest` with the loops of a box between two arrays, and return how many there are. */
static inline int lm_box_nest(lm_loop *nest, const lm_view *dst, const lm_view *src, const int64_t *box, int loops)
{
    int depth = 0;
    for (int i = 0; i < loops; i++)
        if (lm_box_counts(box)[i] > 1)
            nest[depth++] = (lm_loop){lm_box_counts(box)[i], lm_bytes(dst, lm_box_strides(box, loops, LM_DST)[i]),
                                      lm_bytes(src, lm_box_strides(box, loops, LM_SRC)[i])};
    return depth;
}

static void lm_copy_boxes(const lm_view *dst, const lm_view *src, const int64_t *box, ptrdiff_t count, int loops,
                          lm_stores stores)
{
    lm_loop nest[LM_MAX_LOOPS];
    if (!dst->itemsize)
        return;
    for (; count > 0; count--, box += lm_box_words(loops)) {
        const int depth = lm_box_nest(nest, dst, src, box, loops);
        lm_copy_nest(dst->data + lm_bytes(dst, box[LM_DST]), src->data + lm_bytes(src, box[LM_SRC]), nest, depth,
                     dst->itemsize, stores);
    }
}

/* ---- Cursors ---- */

typedef enum { LM_PACK, LM_UNPACK, LM_SKIP } lm_motion;

/* Move `n` elements of the cursor's box, which has `size`, between the array and the buffer. */
static inline void lm_move_within_box(const lm_cursor *cursor, lm_motion motion, char *buffer, int64_t size, int64_t n,
                                      lm_stores stores)
{
    const lm_view *array = &cursor->array;
    const int64_t *box = cursor->box;
    const int loops = box ? cursor->loops : array->contiguous ? 1 : array->ndim;
    lm_loop nest[LM_MAX_LOOPS], *outermost = nest + LM_MAX_LOOPS;
    ptrdiff_t packed = array->itemsize;
    for (int i = loops - 1; i >= 0; i--) {
        const ptrdiff_t count = box ? lm_box_counts(box)[i] : array->contiguous ? size : array->shape[i];
        if (count == 1)
            continue;
        const ptrdiff_t step = box                 ? lm_bytes(array, lm_box_strides(box, loops, cursor->side)[i])
                               : array->contiguous ? array->itemsize
                                                   : array->strides[i];
        *--outermost = motion == LM_PACK ? (lm_loop){count, packed, step} : (lm_loop){count, step, packed};
        packed *= count;
    }
    char *first = array->data + (box ? lm_bytes(array, box[cursor->side]) : 0);
    /* Where the box's first element would be in the buffer. */
    char *origin = (char *)((uintptr_t)buffer - cursor->done * array->itemsize);
    lm_copy_range(motion == LM_PACK ? origin : first, motion == LM_PACK ? first : origin, outermost,
                  nest + LM_MAX_LOOPS - outermost, array->itemsize, size, cursor->done, cursor->done + n, stores);
}

static inline int64_t lm_advance(lm_cursor *cursor, lm_motion motion, char *buffer, int64_t n, lm_stores stores)
{
    const ptrdiff_t itemsize = cursor->array.itemsize;
    int64_t moved = 0;
    while (moved < n && cursor->boxes_left) {
        const int64_t size = cursor->box ? lm_box_size(cursor->box, cursor->loops) : cursor->size;
        const int64_t part = size - cursor->done < n - moved ? size - cursor->done : n - moved;
        if (motion != LM_SKIP && itemsize)
            lm_move_within_box(cursor, motion, buffer + moved * itemsize, size, part, stores);
        moved += part;
        cursor->done += part;
        if (cursor->done == size) {
            cursor->done = 0;
            if (--cursor->boxes_left)
                cursor->box += lm_box_words(cursor->loops);
        }
    }
    return moved;
}

static int64_t lm_next_run(const lm_cursor *cursor, char **start, int64_t *period)
{
    const lm_view *array = &cursor->array;
    const int64_t *box = cursor->box;
    *period = 0;
    if (!box) {
        *start = array->data + lm_bytes(array, cursor->done);
        return array->contiguous ? cursor->size - cursor->done : 1;
    }
    int64_t run = 1, turns = cursor->done;
    int adjacent = 1;
    *start = array->data + lm_bytes(array, box[cursor->side]);
    for (int i = cursor->loops - 1; i >= 0; i--) {
        const int64_t count = lm_box_counts(box)[i];
        if (count == 1)
            continue;
        const ptrdiff_t step = lm_bytes(array, lm_box_strides(box, cursor->loops, cursor->side)[i]);
        *start += turns % count * step;
        turns /= count;
        if (adjacent && step == run * array->itemsize) {
            run *= count;
        } else if (adjacent) {
            adjacent = 0;
            *period = step;
        }
    }
    return run - cursor->done % run;
}

static char *lm_contiguous_start(const lm_view *array, const int64_t *box, ptrdiff_t count, int loops, lm_side side)
{
    if (count < 1)
        return NULL;
    const ptrdiff_t start = lm_bytes(array, box[side]);
    for (ptrdiff_t next = start; count > 0; count--, box += lm_box_words(loops)) {
        ptrdiff_t length = array->itemsize;
        if (lm_bytes(array, box[side]) != next)
            return NULL;
        for (int i = loops - 1; i >= 0; i--) {
            if (lm_box_counts(box)[i] > 1 && lm_bytes(array, lm_box_strides(box, loops, side)[i]) != length)
                return NULL;
            length *= lm_box_counts(box)[i];
        }
        next += length;
    }
    return array->data + start;
}

/* ---- Threads ----
 *
 * They live for one call. That costs tens of microseconds, and leaves no pool to lock or to repair after a fork. */

typedef struct {
    const lm_view *dst, *src;
    const int64_t *boxes;
    int loops;
    lm_stores stores;
    int64_t total, share; /* elements: in all, and taken at a time */
    _Atomic int64_t taken;
} lm_job;

/* Take shares until none is left, so that a thread that starts late or loses its core holds up nobody. */
static void *lm_work(void *argument)
{
    lm_job *job = argument;
    lm_loop nest[LM_MAX_LOOPS];
    const int64_t *box = job->boxes;
    int64_t before = 0, start; /* `before` counts the elements of the boxes ahead of `box` */
    while ((start = atomic_fetch_add_explicit(&job->taken, job->share, memory_order_relaxed)) < job->total) {
        const int64_t stop = job->total - start < job->share ? job->total : start + job->share;
        while (start < stop) {
            const int64_t size = lm_box_size(box, job->loops);
            if (start >= before + size) {
                before += size;
                box += lm_box_words(job->loops);
                continue;
            }
            const int64_t end = stop < before + size ? stop : before + size;
            const int depth = lm_box_nest(nest, job->dst, job->src, box, job->loops);
            lm_copy_range(job->dst->data + lm_bytes(job->dst, box[LM_DST]),
                          job->src->data + lm_bytes(job->src, box[LM_SRC]), nest, depth, job->dst->itemsize, size,
                          start - before, end - before, job->stores);
            start = end;
        }
    }
    lm_end_stores(job->stores);
    return NULL;
}

static void lm_copy_boxes_threaded(const lm_view *dst, const lm_view *src, const int64_t *boxes, ptrdiff_t count,
                                   int loops, lm_stores stores, int threads)
{
    if (threads < 2 || !dst->itemsize) {
        lm_copy_boxes(dst, src, boxes, count, loops, stores);
        lm_end_stores(stores);
        return;
    }
    const int64_t total = lm_count_elements(boxes, count, loops), shares = 4 * threads;
    lm_job job = {dst, src, boxes, loops, stores, total, (total + shares - 1) / shares, 0};
    pthread_t helpers[LM_MAX_THREADS];
    int started = 0;
    while (started < threads - 1 && pthread_create(&helpers[started], NULL, lm_work, &job) == 0)
        started++;
    lm_work(&job);
    while (started)
        pthread_join(helpers[--started], NULL);
}

#endif
