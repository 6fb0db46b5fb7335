"""The copy kernel beside NumPy's sliced assignment. Both use one thread, unless a row says otherwise."""

import numpy as np
import pytest

from layoutmath import get_threads
from layoutmath.core.kernels.copy import copy_table

MB = 1 << 20


def race(versus, work, dst, src, *, threads=1, **target):
    rows, columns = dst.shape
    table = np.array([[0, 0, rows, columns, columns, 1, columns, 1]])

    def assign():
        dst[...] = src

    copy_table(dst, src, table, threads=threads)
    assert np.array_equal(dst, src)
    rounds = 60 if dst.nbytes <= 4 * MB else 7
    options = {"beside": "NumPy assignment", "rounds": rounds, **target}
    versus(work, lambda: copy_table(dst, src, table, threads=threads), assign, **options)


def indices(rows, columns, dtype):
    return np.arange(rows * columns, dtype=np.uint32).astype(dtype).reshape(rows, columns)


@pytest.mark.parametrize("run", [2, 4, 8, 16, 24, 64, 256, 4096])
@pytest.mark.parametrize("direction", ["pack", "unpack"])
@pytest.mark.parametrize("megabytes", [1, 32])
def test_runs(versus, megabytes, direction, run):
    """One of two ranks' columns, to or from a contiguous buffer, in 4-byte elements where they fit."""
    itemsize = min(run, 4)
    rows, columns = megabytes * MB // run, run // itemsize
    strided = indices(rows, 2 * columns, f"u{itemsize}")[:, :columns]
    packed = indices(rows, columns, f"u{itemsize}")
    dst, src = (packed, strided) if direction == "pack" else (strided, packed)
    race(versus, f"{direction} {run}-byte runs, {megabytes} MB", dst, src, faster=4 if run == 16 else 1)


@pytest.mark.parametrize("side", [500, 2048])
@pytest.mark.parametrize("itemsize", [2, 4, 8])
def test_transpose(versus, itemsize, side):
    src = indices(side, side, f"u{itemsize}")
    race(versus, f"transpose {side} x {side}, {itemsize}-byte items", np.zeros_like(src), src.T, faster=1)


@pytest.mark.parametrize("run", [16, 4096])
def test_threads(versus, run):
    src = indices(64 * MB // run, run // 2, "u4")[:, : run // 4]
    threads = get_threads()
    race(versus, f"pack {run}-byte runs, 64 MB, {threads} threads", np.zeros(src.shape, "u4"), src, threads=threads)
