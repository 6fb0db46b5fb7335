"""Arrays for the ranks: every rank can make every rank's from a seed, and so knows what to expect."""

import ml_dtypes
import numpy as np
from hypothesis import Phase, settings

NUMBERS = ["float32", "float16", ml_dtypes.bfloat16, "float64", "complex64", "complex128", "bool"]
NUMBERS += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
RECORD = [("id", "u1"), ("weights", ml_dtypes.bfloat16, (3,))]  # 7 bytes, so the end of a message splits one
ANY_DTYPES = [*NUMBERS[:4], "int8", ">i4", "S3", "U5", "M8[s]", "M8[ms]", ml_dtypes.float8_e4m3fn, RECORD]


def few(share=5):
    """Settings for a property that runs once on each of many clusters. Shrinking would take a launch per attempt."""
    return settings(max_examples=max(settings().max_examples // share, 1), phases=[Phase.generate])


def random_shape(rng, ndim=None):
    """Mostly small, or empty; now and then large enough for many slots, lanes and blocks."""
    shape = [rng.choice((3, 2, 4, 1, 5, 6, 12, 0)) for _ in range(rng.randint(0, 3) if ndim is None else ndim)]
    if shape and rng.randrange(3) == 2:
        shape[rng.randrange(len(shape))] = rng.choice((3000, 30_011, 200_040)) // max(int(np.prod(shape)) // 4, 1)
    return tuple(shape)


def random_bits(seed, shape, dtype):
    """Any bit patterns: NaNs with payloads and negative zeros among them."""
    dtype = np.dtype(dtype)
    data = np.random.default_rng(seed).bytes(int(np.prod(shape)) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(shape).copy()


def random_numbers(seed, shape, dtype):
    """Integers that wrap, and floats whose sums depend on the order, with a few NaNs, infinities and zeros."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(seed)
    if dtype.kind in "iub":
        return np.asarray(rng.random(shape) < 0.5) if dtype.kind == "b" else random_bits(seed, shape, dtype)
    values = rng.standard_normal(int(np.prod(shape)) * (1 + (dtype.kind == "c")))
    values[::11] = rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0, -0.0, 0.0, 1e4], len(values[::11]))
    return (values.view(complex) if dtype.kind == "c" else values).astype(dtype).reshape(shape)


def stored(array, how):
    """A copy, laid out in memory in one of four ways."""
    if array is None:
        return None
    if not array.ndim or how % 4 == 0:
        return array.copy()
    if how % 4 == 1:
        return array.copy(order="F")
    if how % 4 == 2:
        result = np.empty((*array.shape[:-1], 2 * array.shape[-1]), array.dtype)[..., ::-2]
    else:
        result = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


def each(function, x):
    """`function` of every array in nested lists, tuples and dicts."""
    if isinstance(x, dict):
        return {key: each(function, value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return type(x)(each(function, value) for value in x)
    return None if x is None else function(x)


def room_for(x, how=0):
    """Arrays to receive `x`, full of something else."""
    return each(lambda array: stored(random_bits(1, array.shape, array.dtype), how), x)


def assert_same(found, expected):
    """The same form, shapes, dtypes and bits."""
    assert type(found) is type(np.asarray(expected) if isinstance(expected, np.generic) else expected)
    if isinstance(expected, dict):
        assert_same(*(sorted(x.items(), key=lambda item: item[0]) for x in (found, expected)))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(found, np.ndarray):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        same = found.tobytes() == expected.tobytes()
        assert same, f"{found!r} is not {expected!r}"
    else:
        assert found == expected
