"""The examples' own code, on the ranks that the other tests have started."""

import importlib.util
import runpy
from contextlib import redirect_stdout
from io import StringIO

import numpy as np
import pytest

from tests.mpi.clusters import one_node
from tests.mpi.launch import ROOT


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def printed_by(comm, name, *arguments):
    with redirect_stdout(StringIO()) as printed:
        example(name)["main"](comm, *arguments)
    return printed.getvalue()


def test_one_two_and_three_ranks_learn_the_same_weights(ranks, tmp_path):
    if importlib.util.find_spec("sklearn") is None:
        pytest.skip("the digits come with scikit-learn")
    weights = {}
    for size in (1, 2, 3):
        printed, *_ = one_node(size).run(ranks, printed_by, "data_parallel_digits", tmp_path / f"{size}.npz")
        assert float(printed.split()[-1]) > 0.9, printed
        with np.load(tmp_path / f"{size}.npz") as saved:
            weights[size] = np.concatenate([saved[name].ravel() for name in saved])
    assert weights[1].dtype == np.float32
    for size in (2, 3):
        np.testing.assert_allclose(weights[size], weights[1], rtol=0, atol=1e-5)


def transform(comm, field):
    fft = example("pencil_fft")["PencilFFT"](comm, field.shape)
    return comm.gather_whole(fft(fft.src.shard(field, comm.rank)), field.shape, fft.dst, root=0)


@pytest.mark.parametrize(("size", "shape"), [(4, (7, 9, 5)), (4, (1, 3, 1)), (6, (5, 4, 7))])
def test_the_pencil_fft_is_numpys(ranks, size, shape):
    field = np.random.default_rng(0).normal(size=shape)
    np.testing.assert_allclose(one_node(size).run(ranks, transform, field)[0], np.fft.fftn(field), rtol=0, atol=1e-12)


def test_the_pencil_fft_finds_its_wave(ranks):
    assert one_node(4).run(ranks, printed_by, "pencil_fft", (7, 9, 5))[0].endswith("peak at (1, 2, 3)\n")


def call(comm, name, function, *arguments):
    return example(name)[function](comm, *arguments)


def numpy_block():
    """The example's block, with the same random numbers."""
    rng = np.random.default_rng(0)
    shapes = [*[(20, 20)] * 4, (20, 51), (51, 20), (3, 7, 20)]
    query, key, value, out, up, down, x = (rng.normal(size=shape) / 20**0.5 for shape in shapes)
    h = x / np.sqrt((x**2).mean(-1, keepdims=True))
    q, k, v = ((h @ weight).reshape(3, 7, 5, 4).swapaxes(1, 2) for weight in (query, key, value))
    scores = np.exp(q @ k.swapaxes(2, 3) / 2)
    x = x + (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(3, 7, 20) @ out
    return x + np.tanh(x / np.sqrt((x**2).mean(-1, keepdims=True)) @ up) @ down


@pytest.mark.parametrize("size", [4, 6])
def test_the_transformer_block_equals_one_process(ranks, size):
    result, _ = one_node(size).run(ranks, call, "transformer_block", "run")[0]
    np.testing.assert_allclose(result, numpy_block(), rtol=0, atol=1e-12)


def test_the_transformer_block_compares_itself(ranks):
    assert float(one_node(2).run(ranks, printed_by, "transformer_block")[0].split()[-1]) < 1e-12


@pytest.mark.parametrize(("size", "shape"), [(4, (7, 9, 5)), (6, (2, 5, 1))])
def test_the_stencil_equals_one_process(ranks, size, shape):
    field = expected = np.random.default_rng(0).normal(size=shape)
    for _ in range(3):
        expected = sum(np.roll(expected, (1 - i, 1 - j, 1 - k), (0, 1, 2)) for i, j, k in np.ndindex(3, 3, 3)) / 27
    assert np.array_equal(one_node(size).run(ranks, call, "heat_stencil", "diffuse", field, 3)[0], expected)


def test_the_stencil_keeps_its_heat(ranks):
    assert "sums to 1.000000" in one_node(4).run(ranks, printed_by, "heat_stencil", (7, 9, 5))[0]
