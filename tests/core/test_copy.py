import ctypes
import itertools
import math
import mmap
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layoutmath as lm
from layoutmath.core.kernels import copy
from layoutmath.reference import copy as reference
from tests.core.oracle import outcome

PADDED_RECORD = np.dtype("u1,f8", align=True)
DTYPES = ["u1", ">u2", "f4", "f8", "c16", "V0", "S3", "V70", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, PADDED_RECORD]


@pytest.fixture(params=[0, 1, 2], ids=["portable", "avx2", "avx512"], scope="module")
def variant(request):
    if not copy._use_variant(request.param):
        pytest.skip("this CPU cannot run the variant")
    yield
    copy._use_variant(2)


def noise(size, seed=0):
    return np.frombuffer(bytearray(np.random.default_rng(seed).bytes(size)), np.uint8)


def whole(shape):
    """The table that copies all of an array."""
    strides = [math.prod(shape[axis + 1 :]) if shape[axis] > 1 else 0 for axis in range(len(shape))]
    return np.array([[0, 0, *shape, *strides, *strides]], np.int64)


@st.composite
def views(draw, shape, dtype):
    """A function that views a buffer as an array of any axis order, steps and alignment, and that buffer."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1, -3])) for _ in shape]
    if draw(st.booleans()):
        order, steps = sorted(order), [1] * len(shape)
    stored = [shape[axis] * abs(steps[axis]) for axis in order]
    offset = draw(st.integers(0, 9))

    def view(memory):
        array = np.ndarray(stored, dtype, memory, offset).transpose(np.argsort(order).tolist())
        return array[(*(slice(None, None, step) for step in steps), ...)]

    return view, noise(offset + math.prod(stored) * np.dtype(dtype).itemsize + 9, draw(st.integers(0, 999)))


@st.composite
def copies(draw):
    """Boxes that deal the rows of dst among them, from anywhere in src, perhaps with one word then changed."""
    dtype = draw(st.sampled_from(DTYPES))
    shape = draw(st.lists(st.integers(1, 6), max_size=4))
    axes = draw(st.permutations(range(len(shape))))
    src_shape = [shape[axes.index(axis)] + draw(st.integers(0, 2)) for axis in range(len(shape))]
    dst_strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    src_strides = [math.prod(src_shape[axis + 1 :]) for axis in axes]
    boxes = draw(st.integers(0, min([3, *shape[:1]]) if shape else 1))
    rows = []
    for box in range(boxes):
        steps = [boxes if axis == 0 else draw(st.sampled_from([1, 1, 2])) for axis in range(len(shape))]
        starts = [box if axis == 0 else draw(st.integers(0, n - 1)) // 2 for axis, n in enumerate(shape)]
        counts = [len(range(start, n, step)) for start, n, step in zip(starts, shape, steps, strict=True)]
        src_starts = [draw(st.integers(0, src_shape[axis] - count)) for axis, count in zip(axes, counts, strict=True)]
        offsets = [np.dot(src_starts, src_strides), np.dot(starts, dst_strides)]
        rows.append([*offsets, *counts, *src_strides, *np.multiply(steps, dst_strides)])
    table = np.array(rows, np.int64).reshape(boxes, 2 + 3 * len(shape))
    if boxes and draw(st.integers(0, 2)) == 0:
        src_word = draw(st.sampled_from([0, *range(2 + len(shape), 2 + 2 * len(shape))]))
        word, value = draw(
            st.tuples(st.just(src_word), st.integers(0, 12))
            | st.tuples(st.integers(0, table.shape[1] - 1), st.sampled_from([-1, -(2**63)]))
            | st.tuples(st.integers(0, 1), st.sampled_from([math.prod(src_shape), 2**63 - 1]))
        )
        table[draw(st.integers(0, boxes - 1)), word] = value
    return draw(views(shape, dtype)), draw(views(src_shape, dtype)), table


@pytest.mark.usefixtures("variant")
@given(copies(), st.integers(1, 50), st.booleans())
def test_results_and_refusals_equal_the_reference(case, chunk, streamed):
    (dst_view, dst_memory), (src_view, src_memory), table = case
    src = src_view(src_memory)
    src.flags.writeable = False

    def effect(function, *args):
        memory = dst_memory.copy()
        try:
            wire = function(dst_view(memory), src, table, *args)
        except lm.LayoutError:
            wire = "refused"
        return memory.tobytes(), wire

    memory, wire = effect(reference.copy_table)
    assert effect(copy.copy_table) == (memory, "refused" if wire == "refused" else None)
    assert effect(copy._relay_table, chunk, streamed) == (memory, wire)


def assert_copies_like_numpy(dst_view, dst_size, src, **options):
    """The bytes around and between the elements are compared too."""
    ours = noise(dst_size, 1)
    expected = ours.copy()
    dst_view(expected)[...] = src
    copy.copy_table(dst_view(ours), src, whole(src.shape), **options)
    assert np.array_equal(ours, expected), (src.shape, src.strides, dst_view(ours).strides)


@pytest.mark.usefixtures("variant")
@pytest.mark.parametrize(("dst_gap", "src_gap"), [(0, 1), (1, 0), (2, 1), (0, 2)])
def test_every_run_length(dst_gap, src_gap):
    for run in [*range(1, 200), 511, 512, 1024, 1025]:
        for count in [3, 37] if run > 4 else [3, 37, 300]:
            src_step, dst_step = run * (1 + src_gap), run * (1 + dst_gap)
            src = np.ndarray((count, run), "u1", noise(count * src_step + 5), 5, (src_step, 1))

            def view(memory, shape=src.shape, step=dst_step, offset=run % 32):
                return np.ndarray(shape, "u1", memory, offset, (step, 1))

            assert_copies_like_numpy(view, count * dst_step + 64, src)


@pytest.mark.usefixtures("variant")
@given(
    st.integers(1, 130) | st.sampled_from([16, 32, 256, 1023, 1024, 1025, 4099]),
    st.integers(900, 9000),
    st.tuples(st.sampled_from([0, 0, 1, 64]), st.sampled_from([0, 1, 64])),
    st.integers(0, 64) | st.just(0),
    st.integers(1, 9000) | st.just(1 << 16),
)
def test_streaming_stores_copy_as_numpy_does(run, length, gaps, offset, chunk):
    """Rows long enough to be streamed, at every alignment."""
    shape = (2, length // run + 1, run)

    def view(memory, gap):
        return np.ndarray(shape, "u1", memory, offset, (shape[1] * (run + gap) + gap, run + gap, 1))

    ours, theirs, source = (noise(2 * (shape[1] + 1) * (run + 64) + 128, seed) for seed in (0, 0, 1))
    wire = copy._relay_table(view(ours, gaps[0]), view(source, gaps[1]), whole(shape), chunk, streamed=True)
    view(theirs, gaps[0])[...] = view(source, gaps[1])
    assert np.array_equal(np.frombuffer(wire, "u1"), view(source, gaps[1]).ravel())
    assert np.array_equal(ours, theirs)


@pytest.mark.parametrize("threads", [1, 3])
def test_an_output_beyond_the_caches(threads):
    src = noise(17 * 1001 * 1004).reshape(17, 1001, 1004)[..., 3:]
    assert_copies_like_numpy(lambda m: m[5:-5].reshape(src.shape), src.size + 10, src, threads=threads)


@pytest.mark.parametrize(("run", "dst_step", "offset"), [(16, 16, 0), (32, 32, 1), (16, 48, 0), (41, 41, 0)])
def test_long_rows_of_thin_runs_beyond_the_caches(run, dst_step, offset):
    shape = (2, (8 << 20) // run + 77, run)
    src = noise(math.prod(shape[:2]) * (run + 8) + 64)
    src = np.ndarray(shape[:2], f"V{run}", src, 0, (shape[1] * (run + 8) + 64, run + 8))

    def view(memory):
        return np.ndarray(src.shape, src.dtype, memory, offset, (shape[1] * dst_step, dst_step))

    assert_copies_like_numpy(view, 2 * shape[1] * dst_step + 8, src, threads=1)


@pytest.fixture(scope="module")
def fenced():
    """A page of noise between two that cannot be touched."""
    pages = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), np.uint8).reshape(3, -1)
    pages[1] = noise(mmap.PAGESIZE)
    for fence in pages[::2]:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(fence.size), 0) == 0
    return pages[1]


@pytest.mark.usefixtures("variant")
@pytest.mark.parametrize("run", [1, 2, 3, 4, 8, 16, 24, 32, 48, 65])
def test_no_byte_outside_the_source_is_read(fenced, run):
    """A vector load past either end changes no result, but crashes where a mapped file ends."""
    for rows, columns, gap in itertools.product([1, 2, 16], [1, 2, 4, 8, 16, 17, 32], [1, 2, 3]):
        size = ((rows * columns - 1) * gap + 1) * run
        for offset in [0, fenced.size - size] if size <= fenced.size else []:
            src = np.ndarray((rows, columns), f"V{run}", fenced, offset, (columns * gap * run, gap * run))
            for view in (src, src.T, src[::-1, ::-1]):
                dst = np.empty(view.shape, view.dtype)
                copy.copy_table(dst, view, whole(view.shape))
                assert dst.tobytes() == view.tobytes()


@pytest.mark.parametrize("lead", [0, 1, 16, 31, 32])
def test_long_runs_at_nearly_the_same_page_offset(lead):
    for size in [2049, 4096, 8191]:
        memory = noise(4 * 4096 + 64)
        expected = memory.copy()
        target = slice(2 * 4096 + lead, 2 * 4096 + lead + size)
        expected[target] = memory[:size]
        copy.copy_table(memory[target], memory[:size], whole([size]))
        assert np.array_equal(memory, expected)


@pytest.mark.usefixtures("variant")
@pytest.mark.parametrize("itemsize", [1, 2, 3, 4, 8, 16, 48, 64])
def test_transposes_of_every_kind(itemsize):
    dtype = f"V{itemsize}"
    for shape in [(2, 700), (700, 3), (16, 16), (9, 17), (301, 37), (70, 1024), (19, 3, 33), (5, 4, 2, 21)]:
        size = math.prod(shape) * itemsize
        src = noise(size).view(dtype).reshape(shape).T
        for dst_step, source in [(1, src), (2, src), (-1, src[1:]), (1, src[::-1])]:

            def view(memory, shape=source.shape, step=dst_step):
                return np.ndarray((*shape[:-1], shape[-1] * abs(step)), dtype, memory, 1)[..., ::step]

            assert_copies_like_numpy(view, 2 * size + 40, source)


@pytest.mark.parametrize("threads", [1, 2, 3, 256])
def test_threads_change_nothing(threads):
    src = noise(7 * 301 * 1001 * 4).view("u4").reshape(7, 301, 1001)
    for source in [src, src[:, ::-1], src.T]:
        assert_copies_like_numpy(lambda m, s=source.shape: m.view("u4").reshape(s), src.nbytes, source, threads=threads)
    cuts = [0, 1, 5, 1_000_003, 1_000_004, src.size]
    table = np.array([[a, src.size - b, b - a, 1, 1] for a, b in itertools.pairwise(cuts)])
    dst = np.zeros(src.size, "u4")
    copy.copy_table(dst, src, table, threads=threads)
    assert np.array_equal(dst, np.concatenate(np.split(src.ravel(), cuts[1:-1])[::-1]))


def test_many_python_threads_copy_at_once():
    def transposes(seed):
        src = noise(5 << 20, seed).view("u8").reshape(640, 1024).T
        dst = np.empty(src.shape, "u8")
        copy.copy_table(dst, src, whole(src.shape), threads=2)
        return np.array_equal(dst, src)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(transposes, range(12)))


def test_threads_work_after_a_fork_and_the_environment_sets_them():
    program = """
import os, numpy as np, layoutmath as lm
from layoutmath.core.kernels.copy import copy_table
def copied():
    src = np.arange(1 << 20)
    dst = np.zeros_like(src)
    copy_table(dst, src, np.array([[0, 0, src.size, 1, 1]]))
    return np.array_equal(dst, src)
assert lm.get_threads() == 3 and copied()
if os.fork() == 0:
    os._exit(not copied())
assert os.wait()[1] == 0
"""
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"LAYOUTMATH_THREADS": "3"}, check=True, timeout=60
    )


def test_the_thread_setting(monkeypatch):
    lm.set_threads(5)
    for bad, error in [(0, lm.LayoutError), (257, lm.LayoutError), (2.0, TypeError), (True, TypeError)]:
        with pytest.raises(error, match="threads"):
            lm.set_threads(bad)
    assert lm.get_threads() == 5
    lm.set_threads(None)
    for text in ["many", "0", "-1", "9" * 5000]:
        monkeypatch.setenv("LAYOUTMATH_THREADS", text)
        with pytest.raises(lm.LayoutError, match="LAYOUTMATH_THREADS is"):
            lm.get_threads()
    monkeypatch.delenv("LAYOUTMATH_THREADS")
    assert 1 <= lm.get_threads() <= 8
    lm.set_threads(None)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([[0, 0, 13, 1, 1]], "inside src"),
        ([[0, 9, 4, 1, 1]], "inside dst"),
        ([[0, 0, 3, 2**62, 1]], "inside src"),
        ([[0, 0, 5, 1, 2**62]], "inside dst"),
        ([[0, 0, 0, 1, 1]], "count of 0"),
        ([[0, 0, 2**32, 2**32, 0, 0, 0, 0]], r"2\*\*62"),
        ([[0, 0, 2**59, 0, 0]] * 2, r"2\*\*62"),
        ([[0, 0, 1]], "2 \\+ 3"),
        ([[0.0, 0.0]], "int64"),
        ([0, 0], "int64 of shape"),
        ([[0, 0] + [1] * 3 * 129], "128 loops"),
    ],
)
def test_bad_tables_are_refused(table, message):
    with pytest.raises(lm.LayoutError, match=message):
        copy.copy_table(np.zeros(12), np.zeros(12), np.array(table))


def test_every_short_loop_over_a_strided_array_is_refused_as_the_reference_does():
    src = np.arange(24.0).reshape(3, 8)[:, :4]
    for offset, count, stride in itertools.product(range(13), range(1, 6), range(7)):
        table = np.array([[offset, 0, count, stride, 1]])
        ours, theirs = np.zeros(5), np.zeros(5)
        refused = outcome(reference.copy_table, theirs, src, table) is lm.LayoutError
        assert outcome(copy.copy_table, ours, src, table) is (lm.LayoutError if refused else None), table
        assert ours.tolist() == theirs.tolist()


def test_bad_arrays_are_refused():
    memory = np.zeros(12)
    for dst, src, message in [
        (memory[:6], memory[5:], "share memory"),
        (memory, np.zeros(12, "i8"), "must be the same"),
        (np.zeros(12, object), np.zeros(12, object), "pointers"),
        (np.frombuffer(bytes(96)), memory, "read-only"),
        (np.zeros((3, 8))[:, :4], memory, "inside dst"),
    ]:
        with pytest.raises(lm.LayoutError, match=message):
            copy.copy_table(dst, src, whole([6]))
