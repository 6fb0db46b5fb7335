"""The reductions beside NumPy giving the same result, and the AVX2 variant beside the portable one."""

import ml_dtypes
import numpy as np
import pytest

from layoutmath.core.kernels import reduce

DTYPES = [np.dtype(kind) for kind in (np.float32, np.float16, ml_dtypes.bfloat16, np.int8)]
UFUNCS = {"sum": np.add, "max": np.maximum}


def arrays(dtype):
    """Two terms and an output, of 1 MB each."""
    return (20 * np.random.default_rng(0).normal(size=(3, (1 << 20) // dtype.itemsize))).astype(dtype)


@pytest.mark.parametrize("op", UFUNCS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_beside_numpy(versus, dtype, op):
    a, b, out = arrays(dtype)
    assert np.array_equal(reduce.reduce_arrays([a, b], op=op), UFUNCS[op](a, b))
    versus(
        f"{op} of two {dtype} arrays, 1 MB",
        lambda: reduce.reduce_arrays([a, b], op=op, out=out),
        lambda: UFUNCS[op](a, b, out=out),
        beside=f"numpy.{UFUNCS[op].__name__}",
        rounds=40,
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_avx2_beside_portable(versus, dtype):
    if not reduce._use_variant(1):
        pytest.skip("this CPU lacks AVX2")
    a, b, out = arrays(dtype)

    def add(variant):
        reduce._use_variant(variant)
        reduce.reduce_arrays([a, b], out=out)

    work = f"sum of two {dtype} arrays, 1 MB, AVX2"
    versus(work, lambda: add(1), lambda: add(0), beside="the portable variant", rounds=40)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_finite(versus, dtype):
    a = arrays(dtype)[0]
    work = f"finite check, {dtype}, 1 MB"
    versus(work, lambda: reduce.is_finite(a), lambda: np.isfinite(a).all(), beside="numpy.isfinite")


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_norm(versus, dtype):
    a = arrays(dtype)[0]
    work = f"sum of squares in float64, {dtype}, 1 MB"
    versus(work, lambda: reduce.squared_norm(a), lambda: np.square(a, dtype=np.float64).sum(), beside="numpy.square")
