/* The kernels are compiled once per variant, and the fastest one that the CPU can run is chosen at import.
 *
 * No compiler flag enables AVX2: only the functions marked LM_AVX2_TARGET use it. */
#ifndef LM_VARIANTS_H
#define LM_VARIANTS_H

enum { LM_PORTABLE, LM_AVX2 };

#ifdef __x86_64__
#include <cpuid.h>
#define LM_AVX2_TARGET __attribute__((target("avx2,f16c")))
#endif

#define LM_INLINE static inline __attribute__((always_inline))

static int lm_variant = LM_PORTABLE; /* each module has its own */

/* Use the wanted variant if this CPU can run it, else the portable one, and return which it is. */
static inline int lm_use_variant(int wanted)
{
    int variant = LM_PORTABLE;
#ifdef __x86_64__
    unsigned a, b, c, d; /* older compilers cannot name F16C in __builtin_cpu_supports */
    if (wanted == LM_AVX2 && __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C))
        variant = LM_AVX2;
#endif
    return lm_variant = variant;
}

#endif
