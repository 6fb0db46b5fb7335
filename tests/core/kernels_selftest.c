/* The C kernels against plain loops, without Python, so that they can run on an emulated CPU too.
 *
 * It also hashes the result of every reduction. The hash is the same on every CPU, compiler and variant. */
#include <stdio.h>
#include <stdlib.h>

#include "layoutmath/core/kernels/copy_boxes.h"
#include "layoutmath/core/kernels/reduce_kernels.h"

#define EXPECTED_HASH 0x18da504b5d00ad7a
#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d, variant %d: %s\n", __LINE__, lm_variant, #condition), exit(1)))

static uint64_t state, hash;

static uint32_t below(uint32_t bound)
{
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % bound;
}

/* Exactly `size` bytes, so that a sanitizer sees any access beyond them. */
static char *noise(size_t size)
{
    char *memory = malloc(size ? size : 1);
    for (size_t i = 0; i < size; i++)
        memory[i] = below(256);
    return memory;
}

static void mix(const void *data, size_t size)
{
    for (size_t i = 0; i < size; i++)
        hash = (hash ^ ((const uint8_t *)data)[i]) * 1099511628211u;
}

/* ---- Copies ---- */

typedef struct {
    char *memory;
    ptrdiff_t bytes, strides[3];
    lm_view view;
} array;

/* An array whose axes are stored in a random order, some with gaps and some backwards. */
static void make_array(array *a, const ptrdiff_t *shape, ptrdiff_t itemsize)
{
    const int first = below(3), turn = 1 + below(2);
    ptrdiff_t step = itemsize, start = 0;
    a->bytes = itemsize;
    for (int i = 0; i < 3; i++) {
        const int axis = (first + i * turn) % 3, backwards = below(6) == 0;
        step *= below(4) ? 1 : 2;
        a->strides[axis] = backwards ? -step : step;
        a->bytes += (shape[axis] - 1) * step;
        start += backwards ? (shape[axis] - 1) * step : 0;
        step *= shape[axis];
    }
    a->memory = noise(a->bytes);
    const int contiguous = a->strides[2] == itemsize && a->strides[1] == shape[2] * itemsize &&
                           a->strides[0] == shape[1] * shape[2] * itemsize;
    a->view = (lm_view){a->memory + start, 3, shape, a->strides, itemsize, contiguous};
}

static ptrdiff_t place(const array *a, int64_t i)
{
    const ptrdiff_t *shape = a->view.shape;
    return a->view.data - a->memory + i / shape[2] / shape[1] * a->strides[0] +
           i / shape[2] % shape[1] * a->strides[1] + i % shape[2] * a->strides[2];
}

static void test_copy(ptrdiff_t itemsize, const ptrdiff_t *shape)
{
    const int64_t plane = shape[1] * shape[2], size = shape[0] * plane, head = 1 + below(shape[0]);
    const int64_t boxes[] = {
        0, 0, head, shape[1], shape[2], plane, shape[2], 1, plane, shape[2], 1,
        head * plane, head * plane, shape[0] - head, shape[1], shape[2], plane, shape[2], 1, plane, shape[2], 1,
    };
    const int count = head < shape[0] ? 2 : 1;
    array dst, src;
    make_array(&dst, shape, itemsize);
    make_array(&src, shape, itemsize);
    char *before = memcpy(malloc(dst.bytes + 1), dst.memory, dst.bytes);
    char *expected = memcpy(malloc(dst.bytes + 1), dst.memory, dst.bytes), *wire = noise(size * itemsize);
    int in_sequence = 1;
    for (int64_t i = 0; i < size; i++) {
        memcpy(expected + place(&dst, i), src.memory + place(&src, i), itemsize);
        memcpy(wire + i * itemsize, src.memory + place(&src, i), itemsize);
        in_sequence &= place(&src, i) == place(&src, 0) + i * itemsize;
    }
    CHECK(lm_count_elements(boxes, count, 3) == size);
    CHECK(lm_contiguous_start(&src.view, boxes, count, 3, LM_SRC) == (in_sequence ? src.view.data : NULL));

    const lm_stores stores = below(3);
    lm_copy_boxes_threaded(&dst.view, &src.view, boxes, count, 3, stores, below(4) ? 1 : 3);
    CHECK(memcmp(dst.memory, expected, dst.bytes) == 0);

    memcpy(dst.memory, before, dst.bytes);
    lm_cursor sender = below(2) ? lm_box_cursor(&src.view, boxes, count, 3, LM_SRC) : lm_array_cursor(&src.view, size);
    lm_cursor receiver =
        below(2) ? lm_box_cursor(&dst.view, boxes, count, 3, LM_DST) : lm_array_cursor(&dst.view, size);
    for (int64_t done = 0, n; done < size; done += n) {
        const int64_t wanted = 1 + below(size);
        n = lm_min(wanted, size - done);
        char *chunk = noise(n * itemsize);
        if (below(4)) {
            CHECK(lm_advance(&sender, LM_PACK, chunk, wanted, stores) == n);
            CHECK(memcmp(chunk, wire + done * itemsize, n * itemsize) == 0);
        } else
            CHECK(lm_advance(&sender, LM_SKIP, NULL, wanted, stores) == n);
        CHECK(lm_advance(&receiver, LM_UNPACK, wire + done * itemsize, wanted, stores) == n);
        free(chunk);
    }
    CHECK(lm_advance(&sender, LM_PACK, NULL, 1, stores) == 0);
    CHECK(memcmp(dst.memory, expected, dst.bytes) == 0);
    free(dst.memory), free(src.memory), free(before), free(expected), free(wire);
}

static void test_copies(void)
{
    static const ptrdiff_t itemsizes[] = {0, 1, 1, 2, 2, 3, 4, 4, 7, 8, 8, 12, 16, 24, 32, 48, 64, 100};
    for (int trial = 0; trial < 1080; trial++) {
        ptrdiff_t shape[3];
        for (int axis = 0; axis < 3; axis++)
            shape[axis] = 1 + below(axis == trial % 3 ? 3 : 36);
        if (trial % 7 == 0)
            shape[(trial + 1) % 3] = 256 + trial % 2;
        test_copy(itemsizes[trial / 3 % 18], shape);
    }
}

/* ---- Reductions ---- */

/* A real element as a double; the 16-bit floats are decoded by their definition. */
static double value(int type, const char *data, int64_t i)
{
    union { uint16_t bits; float f32; double f64; } x;
    memcpy(&x, data + i * lm_itemsizes[type], lm_itemsizes[type]);
    if (type == LM_F32 || type == LM_F64)
        return type == LM_F32 ? x.f32 : x.f64;
    const int digits = type == LM_F16 ? 10 : 7, top = 0x7fff >> digits;
    const int exponent = (x.bits & 0x7fff) >> digits, fraction = x.bits & ((1 << digits) - 1);
    const double magnitude = exponent == top ? (fraction ? NAN : INFINITY)
                             : exponent      ? ldexp(fraction + (1 << digits), exponent - top / 2 - digits)
                                             : ldexp(fraction, 1 - top / 2 - digits);
    return x.bits >> 15 ? -magnitude : magnitude;
}

/* Whether 16 bits are the value nearest to `exact`, and the even one of two that are as near. */
static int is_nearest(int type, uint16_t bits, double exact)
{
    const uint16_t infinity = type == LM_F16 ? 0x7c00 : 0x7f80, own = bits & 0x7fff;
    if (bits >> 15 != !!signbit(exact) || own > infinity)
        return 0;
    double near[3];
    for (uint16_t i = 0, other = own - 1; i < 3; i++, other++)
        near[i] = other == infinity ? (type == LM_F16 ? 0x1p16 : 0x1p128) : value(type, (char *)&other, 0);
    const double low = own ? (near[0] + near[1]) / 2 : 0, high = own < infinity ? (near[1] + near[2]) / 2 : INFINITY;
    return own % 2 ? low < fabs(exact) && fabs(exact) < high : low <= fabs(exact) && fabs(exact) <= high;
}

static void check_float(int type, int op, const char *out, const void *const *terms, int count, int64_t i)
{
    double total = value(type, terms[0], i);
    for (int t = 1; t < count; t++) {
        const double x = value(type, terms[t], i);
        const int greater = x > total || (x == total && !signbit(x));
        if (op == LM_MAX || op == LM_MIN)
            total = isnan(x) || isnan(total) ? NAN : greater == (op == LM_MAX) ? x : total;
        else
            total = op == LM_PROD ? total * x : total + x;
        total = type == LM_F64 ? total : (float)total; /* a double has digits enough to round twice safely */
    }
    if (op == LM_MEAN)
        total = type == LM_F64 ? total / count : (float)(total / count);
    const double result = value(type, out, i);
    uint16_t bits;
    memcpy(&bits, out + 2 * i, 2);
    if (isnan(total))
        CHECK(isnan(result) && !signbit(result));
    else if (lm_itemsizes[type] == 2)
        CHECK(is_nearest(type, bits, total));
    else
        CHECK(memcmp(&result, &total, sizeof total) == 0);
}

static void check_integer(int type, int op, const char *out, const void *const *terms, int count, int64_t i)
{
    const int size = lm_itemsizes[type];
    const uint64_t sign = type >= LM_I8 && type <= LM_I64 ? 1ull << (8 * size - 1) : 0;
    uint64_t total = 0;
    for (int t = 0; t < count; t++) {
        uint64_t x = 0;
        memcpy(&x, (const char *)terms[t] + i * size, size);
        x = type == LM_BOOL ? x != 0 : x;
        if (t == 0 || op == LM_MAX || op == LM_MIN)
            total = t == 0 || ((x ^ sign) > (total ^ sign)) == (op == LM_MAX) ? x : total;
        else
            total = op == LM_SUM ? total + x : total * x;
    }
    total = type == LM_BOOL ? total != 0 : total;
    CHECK(memcmp(out + i * size, &total, size) == 0);
}

static void test_reduction(int type, int op, int count, int64_t n)
{
    const size_t bytes = n * lm_itemsizes[type];
    char *memory[4], *out = noise(bytes), *staged = noise(bytes), *wide = noise(n * lm_itemsizes[lm_wide_type(type)]);
    const void *terms[4];
    for (int t = 0; t < count; t++)
        terms[t] = (memory[t] = noise(t + bytes)) + t;
    for (int64_t i = 0; n == 65536 && i < n; i++)
        memcpy(memory[0] + 2 * i, &(uint16_t){i}, 2);

    lm_reduce(type, op, (lm_pass){out, NULL, terms, count, n, 1, count});
    for (int64_t i = 0; type < LM_C64 && i < n; i++)
        (type < LM_F16 ? check_integer : check_float)(type, op, out, terms, count, i);
    for (int t = 0; t < count; t++)
        lm_reduce(type, op, (lm_pass){wide, t ? wide : NULL, terms + t, 1, n, 0, 1});
    lm_reduce(type, op, (lm_pass){staged, wide, NULL, 0, n, 1, count});
    CHECK(memcmp(out, staged, bytes) == 0);

    int64_t reals = n;
    int finite = 1, real = lm_split_complex(type, &reals);
    for (int64_t i = 0; type >= LM_F16 && i < reals; i++)
        finite &= isfinite(value(real, out, i)) != 0;
    CHECK(lm_all_finite(type, out, n) == finite);
    mix(out, bytes);
    mix(&(double){lm_sum_of_squares(type, out, n)}, sizeof(double));
    while (count)
        free(memory[--count]);
    free(out), free(staged), free(wide);
}

static void test_reductions(void)
{
    for (int type = 0; type < LM_TYPES; type++)
        for (int op = 0; op < LM_OPS; op++) {
            if ((op == LM_MEAN && type < LM_F16) || ((op == LM_MAX || op == LM_MIN) && type >= LM_C64))
                continue;
            for (int n = 0; n < 300; n += 1 + n / 8)
                test_reduction(type, op, 1 + below(4), n);
            if (type == LM_F16 || type == LM_BF16)
                test_reduction(type, op, op == LM_MIN ? 1 : 2, 65536);
        }
}

int main(void)
{
    for (int variant = LM_PORTABLE; variant <= LM_AVX512 && lm_use_variant(variant) == variant; variant++) {
        state = hash = 1;
        test_reductions();
        printf("variant %d: hash %#llx\n", variant, (unsigned long long)hash);
        CHECK(hash == EXPECTED_HASH);
        test_copies();
    }
    puts("ok");
}
