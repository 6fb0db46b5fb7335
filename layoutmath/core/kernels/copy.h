/* Arrays, boxes and cursors, as every user of the copy kernel sees them.
 *
 * copy.pxd describes the interface, and transfers.pxd the format of a box. */
#ifndef LM_COPY_H
#define LM_COPY_H

#include <stddef.h>
#include <stdint.h>

typedef struct {
    char *data;
    int ndim;
    const ptrdiff_t *shape, *strides;
    ptrdiff_t itemsize;
    int contiguous;
} lm_view;

typedef enum { LM_SRC, LM_DST } lm_side;
typedef enum { LM_CACHED, LM_STREAMED, LM_ALL_STREAMED } lm_stores;

static inline void lm_end_stores(lm_stores stores)
{
#ifdef __x86_64__
    if (stores != LM_CACHED)
        __builtin_ia32_sfence();
#endif
}

typedef struct {
    lm_view array;
    const int64_t *box; /* the current one; NULL to walk the whole array as one box of `size` elements */
    ptrdiff_t boxes_left;
    int loops;
    lm_side side;
    int64_t size;
    int64_t done; /* elements of the current box */
} lm_cursor;

static inline ptrdiff_t lm_box_words(int loops) { return 2 + 3 * (ptrdiff_t)loops; }
static inline const int64_t *lm_box_counts(const int64_t *box) { return box + 2; }
static inline const int64_t *lm_box_strides(const int64_t *box, int loops, lm_side side)
{
    return box + 2 + (1 + side) * loops;
}

static inline int64_t lm_box_size(const int64_t *box, int loops)
{
    int64_t size = 1;
    for (int i = 0; i < loops; i++)
        size *= lm_box_counts(box)[i];
    return size;
}

static inline int64_t lm_box_middle(const int64_t *box, int loops, lm_side side)
{
    int64_t element = box[side];
    for (int i = 0; i < loops; i++)
        element += lm_box_counts(box)[i] / 2 * lm_box_strides(box, loops, side)[i];
    return element;
}

static inline int64_t lm_count_elements(const int64_t *boxes, ptrdiff_t count, int loops)
{
    int64_t total = 0;
    for (; count > 0; count--, boxes += lm_box_words(loops))
        total += lm_box_size(boxes, loops);
    return total;
}

static inline lm_view lm_view_of_buffer(void *data, ptrdiff_t itemsize)
{
    return (lm_view){.data = data, .itemsize = itemsize, .contiguous = 1};
}

static inline lm_cursor lm_box_cursor(const lm_view *array, const int64_t *boxes, ptrdiff_t count, int loops,
                                      lm_side side)
{
    return (lm_cursor){.array = *array, .box = boxes, .boxes_left = count, .loops = loops, .side = side};
}

static inline lm_cursor lm_array_cursor(const lm_view *array, int64_t size)
{
    return (lm_cursor){.array = *array, .boxes_left = size > 0, .size = size};
}

#endif
