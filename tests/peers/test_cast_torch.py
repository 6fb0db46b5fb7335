"""torch judges the cast kernel."""

import ml_dtypes  # noqa: F401
import numpy as np
import pytest
import torch

from layoutmath.core.kernels import cast as kernel

FLOAT8 = [f"float8_{kind}" for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")]


def patterns(size):
    """Every value of a narrow type. Of a wide one, every upper 16 bits over ties, their neighbours and random bits."""
    if size <= 2:
        return np.arange(256**size).astype(f"u{size}")
    spare = 8 * size - 16
    ties = [(1 << bit) + step for bit in range(spare) for step in (-1, 0, 1) if bit > spare - 20]
    lower = np.array([0, *ties, *np.random.default_rng(0).integers(1 << spare, size=8)], f"u{size}")
    return (np.arange(1 << 16, dtype=f"u{size}")[:, None] << spare | lower).ravel()


@pytest.mark.parametrize("variant", [0, 1], ids=["portable", "avx2"])
@pytest.mark.parametrize("target", kernel.TARGETS)
@pytest.mark.parametrize("source", [*kernel.TARGETS, *FLOAT8])
def test_bits_and_overflows_are_those_of_torch(source, target, variant):
    bits = patterns(np.dtype(source).itemsize)
    tensor = torch.from_numpy(bits).view(getattr(torch, source))
    want = tensor.to(getattr(torch, target))
    got = np.empty(bits.shape, target)
    kernel._use_variant(variant)
    try:
        overflows = kernel.cast(got, bits.view(source))
    finally:
        kernel._use_variant(1)
    ours = torch.from_numpy(got.view(f"i{got.itemsize}"))
    assert torch.equal(ours.view(want.dtype).isnan(), want.isnan())
    assert torch.equal(ours[~want.isnan()], want.view(ours.dtype)[~want.isnan()])
    assert overflows == int((want.isinf() & ~tensor.double().isinf()).sum())
