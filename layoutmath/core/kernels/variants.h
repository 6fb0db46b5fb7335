/* The kernels are compiled once per variant, and the fastest one that the CPU can run is chosen at import.
 *
 * No compiler flag enables AVX2 or AVX-512: only the functions marked with their targets use them. */
#ifndef LM_VARIANTS_H
#define LM_VARIANTS_H

enum { LM_PORTABLE, LM_AVX2, LM_AVX512 }; /* a CPU that runs one runs those before it */

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#define LM_AVX2_TARGET __attribute__((target("avx2,f16c")))
#define LM_AVX512_TARGET __attribute__((target("avx512f")))
#endif

#define LM_INLINE static inline __attribute__((always_inline))

static int lm_variant = LM_PORTABLE; /* each module has its own */

/* Use the last variant up to the wanted one that this CPU can run, and return which it is. */
static inline int lm_use_variant(int wanted)
{
    int variant = LM_PORTABLE;
#ifdef __x86_64__
    unsigned a, b, c, d; /* older compilers cannot name F16C in __builtin_cpu_supports */
    if (wanted >= LM_AVX2 && __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C))
        variant = LM_AVX2;
    /* We use nothing of VBMI2. The CPUs from before it lower their clock for 64-byte vectors, and so slow the caller. */
    if (wanted >= LM_AVX512 && variant == LM_AVX2 && __builtin_cpu_supports("avx512vbmi2"))
        variant = LM_AVX512;
#endif
    return lm_variant = variant;
}

#endif
