/* One variant's vectors, in the extensions that GCC and Clang have for every CPU, and their 16-bit floats.
 *
 * A file of loops includes this once per variant, with LM_VECTOR_BYTES, LM_TARGET and V(name) defined, and undefines
 * the macros at its end. The portable conversions of float16 give the bits that F16C's do, for NaN too. */

#define INLINE LM_INLINE LM_TARGET
#define VECTOR(lane) __typeof__(lane __attribute__((vector_size(LM_VECTOR_BYTES))))
#define LANES(lane) (LM_VECTOR_BYTES / (int)sizeof(lane))

/* Values travel as `vec` whatever their type: a cast between vectors keeps the bits. A comparison gives a mask. */
typedef uint32_t V(vec) __attribute__((vector_size(LM_VECTOR_BYTES)));
typedef uint16_t V(halves) __attribute__((vector_size(LM_VECTOR_BYTES / 2)));
#define vec V(vec)
#define SELECT(mask, yes, no) V(select)((vec)(mask), yes, no)

INLINE vec V(load)(const char *from)
{
    vec x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void V(store)(char *to, vec x) { memcpy(to, &x, sizeof x); }

#if LM_VECTOR_BYTES == 32

INLINE vec V(select)(vec mask, vec yes, vec no)
{
    return (vec)_mm256_blendv_epi8((__m256i)no, (__m256i)yes, (__m256i)mask);
}

INLINE vec V(load_halves)(const char *from) { return (vec)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from)); }
INLINE vec V(load_f16)(const char *from) { return (vec)_mm256_cvtph_ps(_mm_loadu_si128((const void *)from)); }

INLINE void V(store_halves)(char *to, vec x)
{
    _mm_storeu_si128((void *)to,
                     _mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1)));
}

INLINE void V(store_f16)(char *to, vec x)
{
    _mm_storeu_si128((void *)to, _mm256_cvtps_ph((__m256)x, _MM_FROUND_TO_NEAREST_INT));
}

#else

INLINE vec V(select)(vec mask, vec yes, vec no) { return (mask & yes) | (~mask & no); }

INLINE vec V(load_halves)(const char *from)
{
    V(halves) x;
    memcpy(&x, from, sizeof x);
    return __builtin_convertvector(x, vec);
}

INLINE void V(store_halves)(char *to, vec x)
{
    const V(halves) narrow = __builtin_convertvector(x, V(halves));
    memcpy(to, &narrow, sizeof narrow);
}

INLINE vec V(load_f16)(const char *from)
{
    const vec half = V(load_halves)(from), exponent = half & 0x7c00;
    const vec normal = ((half & 0x7fff) << 13) + ((127 - 15) << 23);
    /* Give a subnormal the leading one of the least normal number, 2**-14, and take that away again. */
    const vec subnormal = (vec)((VECTOR(float))(normal + (1 << 23)) - 0x1p-14f);
    const vec special = (vec)(exponent == 0x7c00) & 0x7f800000, quiet = (vec)((half & 0x7fff) > 0x7c00) & 0x400000;
    return SELECT(exponent == 0, subnormal, normal) | special | quiet | (half & 0x8000) << 16;
}

INLINE void V(store_f16)(char *to, vec x)
{
    const vec bits = x & 0x7fffffff;
    const VECTOR(float) magnitude = (VECTOR(float))bits;
    const vec normal = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    /* Floats from 0.5 up lie 2**-24 apart, as float16's subnormals do, so the addition rounds for us. */
    const vec subnormal = (vec)(magnitude + 0.5f) - 0x3f000000;
    const vec finite = SELECT(magnitude < 0x1p-14f, subnormal, normal);
    const vec special = 0x7c00 | ((vec)(magnitude != magnitude) & (0x200 | (bits >> 13 & 0x3ff)));
    V(store_halves)(to, SELECT(magnitude < 0x1p16f, finite, special) | (x >> 16 & 0x8000));
}

#endif

INLINE vec V(load_bf16)(const char *from) { return V(load_halves)(from) << 16; }
