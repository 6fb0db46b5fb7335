import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from layoutmath import LayoutError
from layoutmath.core.kernels import reduce
from layoutmath.reference import reduce as reference

OPS = ["sum", "mean", "max", "min", "prod"]
HALVES = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]
FLOATS = [*HALVES, np.dtype("f4"), np.dtype("f8")]
DTYPES = [*FLOATS, *map(np.dtype, ["c8", "c16", "?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "q", "Q"])]
REFUSED = [np.dtype(kind) for kind in [">f4", ">i2", "S2", "V2", "M8[s]", "m8[s]", "f4,f4", ml_dtypes.float8_e4m3fn]]
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1.0, -1.0, 65504.0, 6e-8, 1e-40, 3e38]


@pytest.fixture(params=[0, 1], ids=["portable", "avx2"], autouse=True, scope="module")
def variant(request):
    if not reduce._use_variant(request.param):
        pytest.skip("this CPU lacks AVX2")
    yield
    reduce._use_variant(1)


def random_array(rng, dtype, n):
    """At any alignment: random bits, or ordinary numbers with special ones among them."""
    offset = rng.integers(32)
    array = rng.integers(256, size=offset + n * dtype.itemsize, dtype=np.uint8)[offset:].view(dtype)
    if dtype.kind == "b":
        array[:] = rng.random(n) < 0.5
    elif (dtype in FLOATS or dtype.kind == "c") and rng.random() < 0.7:
        parts = array.view(array.real.dtype)
        special = rng.random(parts.size) < rng.choice([0, 0.05, 0.9])
        with np.errstate(all="ignore"):
            parts[:] = np.where(special, rng.choice(SPECIAL, parts.size), rng.normal(size=parts.size))
    return array


def outcome(function, *args, **options):
    try:
        result = function(*args, **options)
    except (LayoutError, TypeError) as error:
        return type(error)
    return result.dtype, result.shape, result.tobytes()


@given(
    dtype=st.sampled_from(DTYPES + REFUSED),
    op=st.sampled_from([*OPS, "avg", None]),
    count=st.integers(0, 9),
    n=st.integers(0, 300),
    seed=st.integers(0, 2**32),
)
def test_results_and_refusals_equal_the_reference(dtype, op, count, n, seed):
    rng = np.random.default_rng(seed)
    terms = [random_array(rng, dtype, n) for _ in range(count)]
    expected = outcome(reference.reduce_arrays, terms, op=op)
    assert outcome(reduce.reduce_arrays, terms, op=op) == expected
    assert outcome(reduce._reduce_in_stages, terms, op=op) == expected


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_op_at_every_kind_of_length(dtype):
    rng = np.random.default_rng(0)
    for op in OPS:
        for n in [0, 1, 3, 7, 8, 17, 33, 127, 128, 171]:
            terms = [random_array(rng, dtype, n) for _ in range(1 + n % 5)]
            expected = outcome(reference.reduce_arrays, terms, op=op)
            assert outcome(reduce.reduce_arrays, terms, op=op) == expected
            assert outcome(reduce._reduce_in_stages, terms, op=op) == expected
            assert outcome(reduce.reduce_arrays, terms, op=op, out=terms[rng.integers(len(terms))]) == expected


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_all_16_bit_patterns(dtype, op):
    rng = np.random.default_rng(1)
    bits = np.arange(1 << 16, dtype=np.uint16)
    shuffled = [rng.permutation(bits) for _ in range(2)]
    for others in [[], [bits ^ 0x8000], [bits + 1], shuffled[:1], shuffled]:  # neighbours make ties to round
        terms = [term.view(dtype) for term in [bits, *others]]
        assert outcome(reduce.reduce_arrays, terms, op=op) == outcome(reference.reduce_arrays, terms, op=op)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nan_survives_and_zeros_are_ordered(dtype):
    a, b = np.array([[0.0, -0.0, -np.nan, 1], [-0.0, 0.0, np.inf, -np.nan]]).astype(dtype)
    for op, zero in [("max", 0.0), ("min", -0.0)]:
        expected = np.array([zero, zero, np.nan, np.nan]).astype(dtype)
        assert reduce.reduce_arrays([a, b], op=op).tobytes() == expected.tobytes()


def test_16_bit_floats_round_once():
    assert reduce.reduce_arrays(np.array([[2048], [1], [1]], np.float16)) == 2050
    assert reduce.reduce_arrays(np.array([[256], [1], [1]], ml_dtypes.bfloat16)) == 258
    assert reduce.reduce_arrays(np.full((4, 1), 60000, np.float16), op="mean") == 60000


def test_integers_wrap_and_any_nonzero_byte_is_true():
    assert reduce.reduce_arrays(np.full((2, 70), 100, np.int8)).tolist() == [-56] * 70
    terms = np.array([[2, 128, 0, 0], [4, 128, 9, 0]], np.uint8).view(bool)
    assert reduce.reduce_arrays(terms, op="sum").view(np.uint8).tolist() == [1, 1, 1, 0]
    assert reduce.reduce_arrays(terms, op="prod").view(np.uint8).tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_finiteness_and_norm_equal_the_reference(dtype):
    rng = np.random.default_rng(2)
    for n in [*range(20), 63, 64, 65, 300]:
        array = random_array(rng, dtype, n)
        assert reduce.is_finite(array) == reference.is_finite(array)
        np.testing.assert_equal(reduce.squared_norm(array), reference.squared_norm(array))


@pytest.mark.parametrize("dtype", [*FLOATS, np.dtype("c8"), np.dtype("c16")], ids=str)
def test_one_bad_value_is_found_anywhere(dtype):
    array = np.zeros(75, dtype)
    parts = array.view(array.real.dtype)
    parts[:] = largest = -ml_dtypes.finfo(parts.dtype).max
    assert reduce.is_finite(array)
    for i in range(parts.size):
        parts[i] = [np.inf, -np.inf, np.nan][i % 3]
        assert not reduce.is_finite(array)
        parts[i] = largest


@pytest.mark.parametrize(
    ("dtype", "op", "message"),
    [
        ("i4", "mean", "cannot hold a mean"),
        ("?", "mean", "cannot hold a mean"),
        ("c8", "max", "no max or min"),
        (">f4", "sum", "byte order"),
        (ml_dtypes.float8_e5m2, "sum", "float8_e5m2, which cannot be reduced"),
        ("f4", "avg", "op is 'avg', but must be one of"),
    ],
)
def test_refusals_name_the_cause(dtype, op, message):
    with pytest.raises(LayoutError, match=message):
        reduce.reduce_arrays([np.zeros(3, dtype)], op=op)


def test_a_bad_out_is_refused():
    memory = np.zeros(16)
    for out, message in [(memory[1:5], "overlaps"), (memory[8::2], "contiguous"), (memory[8:], "must match")]:
        with pytest.raises(LayoutError, match=message):
            reduce.reduce_arrays([memory[:4]], out=out)
