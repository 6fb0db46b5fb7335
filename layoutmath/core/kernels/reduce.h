/* The codes of the reductions. reduce.pxd states their rules. */
#ifndef LM_REDUCE_H
#define LM_REDUCE_H

#include <stddef.h>

enum { LM_SUM, LM_MEAN, LM_MAX, LM_MIN, LM_PROD, LM_OPS };

enum {
    LM_BOOL, LM_I8, LM_I16, LM_I32, LM_I64, LM_U8, LM_U16, LM_U32, LM_U64,
    LM_F16, LM_BF16, LM_F32, LM_F64, LM_C64, LM_C128, LM_TYPES
};

typedef struct {
    int type, op;
    ptrdiff_t itemsize, wide_itemsize;
} lm_reduction;

#endif
