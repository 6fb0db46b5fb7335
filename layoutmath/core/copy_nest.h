/* A nest of loops that copies runs of bytes, and how to run it fast. */
#ifndef LM_COPY_NEST_H
#define LM_COPY_NEST_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define LM_MAX_LOOPS 128

typedef struct {
    ptrdiff_t count, dst, src; /* the steps are in bytes */
} lm_loop;

static void lm_copy_nest(char *dst, const char *src, const lm_loop *loops, int depth, ptrdiff_t run)
{
    while (depth && loops[depth - 1].dst == run && loops[depth - 1].src == run)
        run *= loops[--depth].count;
    if (!depth) {
        memcpy(dst, src, run);
        return;
    }
    for (ptrdiff_t i = 0; i < loops->count; i++)
        lm_copy_nest(dst + i * loops->dst, src + i * loops->src, loops + 1, depth - 1, run);
}

#endif
