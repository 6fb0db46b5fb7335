import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from layoutmath import LayoutError
from layoutmath.core.kernels import cast as kernel
from layoutmath.reference import cast as reference

FLOATS = [np.dtype(kind) for kind in (ml_dtypes.bfloat16, "f2", "f4", "f8")]
FLOAT8 = [np.dtype(f"float8_{kind}") for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")]
REFUSED = [np.dtype(kind) for kind in ("i4", ">f4", "c8")]
# Ties, a value that two roundings move, the edges of overflow, and subnormals.
EDGES = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 2**-8 + 2**-40, 65519.996, 65520, 3.3961775e38, 3.3961773e38, 1e39]
EDGES += [2**-25, 3 * 2**-25, 2**-134, 2**-150, 0, np.inf, np.nan]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=[0, 1], ids=["portable", "avx2"], autouse=True, scope="module")
def variant(request):
    if not kernel._use_variant(request.param):
        pytest.skip("this CPU lacks AVX2")
    yield
    kernel._use_variant(1)


def outcome(function, src, dtype):
    memory = np.full((src.size + 2) * dtype.itemsize + 1, 7, np.uint8)
    dst = memory[1:].view(dtype)[1:-1]
    try:
        overflows = function(dst, src)
    except LayoutError:
        return "refused"
    dst[np.isnan(dst)] = np.nan
    return overflows, memory.tobytes()


@given(
    source=st.sampled_from(FLOATS * 3 + FLOAT8 + REFUSED),
    target=st.sampled_from(FLOATS * 5 + FLOAT8[:1] + REFUSED),
    size=st.integers(0, 40),
    seed=st.integers(0, 2**32),
)
def test_cast_matches_the_reference(source, target, size, seed):
    random = np.random.default_rng(seed)
    src = random.integers(256, size=size * source.itemsize + 3, dtype=np.uint8)[3:].view(source)
    edges = random.random(size) < 0.5
    src[edges] = (random.choice(EDGES, size) * random.choice([-1, 1], size))[edges].astype(source)
    assert outcome(kernel.cast, src, target) == outcome(reference.cast, src, target)


@pytest.mark.parametrize(
    ("source", "bits", "target", "expected"),
    [
        ("float32", 0xFFA12345, "bfloat16", 0x7FC0),
        ("float32", 0xFFA12345, "float16", 0xFF09),
        ("float32", 0x7F800001, "float16", 0x7E00),
        ("float16", 0xFD23, "float32", 0xFFE46000),
        ("bfloat16", 0xFFA1, "float32", 0xFFA10000),
        ("float64", 0xFFF4123400000001, "float16", 0xFF04),
    ],
)
def test_a_nan_gets_the_bits_that_torch_gives_it(source, bits, target, expected):
    src, dst = np.full(11, bits, f"u{np.dtype(source).itemsize}").view(source), np.empty(11, target)
    assert kernel.cast(dst, src) == 0
    assert set(dst.view(f"u{dst.itemsize}").tolist()) == {expected}


def test_arrays_that_do_not_fit_are_refused():
    wide = np.zeros(8, "f4")
    for dst, message in [(np.zeros(7, "f2"), "shape"), (np.zeros(16, "f2")[::2], "contiguous")]:
        with pytest.raises(LayoutError, match=message):
            kernel.cast(dst, wide)
    with pytest.raises(LayoutError, match="overlaps"):
        kernel.cast(wide.view("f2")[:8], wide)
