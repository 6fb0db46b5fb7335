"""The Cython API, through the function pointers that a `cimport` would fetch."""

import ctypes
import random
from ctypes import POINTER, PYFUNCTYPE, c_char_p, c_int, c_int64, c_void_p, py_object

import pytest

import layoutmath as lm
from layoutmath import capi
from tests.core.oracle import outcome
from tests.strategies import random_placed

capsule_name = PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
capsule_pointer = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def exported(name, *signature):
    capsule = capi.__pyx_capi__[name]
    return PYFUNCTYPE(*signature)(capsule_pointer(capsule, capsule_name(capsule)))


QUESTION = c_int, c_void_p, POINTER(c_int64), c_int, c_int64, POINTER(c_int64)
layout_handle = exported("layout_handle", c_void_p, py_object)
rank_box, local_shape = exported("rank_box", *QUESTION), exported("local_shape", *QUESTION)
rank_runs = exported("rank_runs", c_int64, c_void_p, POINTER(c_int64), c_int, c_int64, c_int, POINTER(c_int64), c_int64)
ghost_widths = exported("ghost_widths", c_int, c_void_p, c_int, POINTER(c_int64))
is_partial = exported("is_partial", c_int, c_void_p)


def ask(function, handle, shape, rank):
    """What the function returns, and what it writes."""
    out = (c_int64 * (2 * len(shape) + 1))()
    return function(handle, (c_int64 * len(shape))(*shape), len(shape), rank, out), list(out)


def slices_from_c(handle, shape, rank):
    _, box = ask(rank_box, handle, shape, rank)
    return tuple(map(slice, box[:-1:2], box[1::2]))


def local_shape_from_c(handle, shape, rank):
    count, lengths = ask(local_shape, handle, shape, rank)
    return tuple(lengths[:count])


def test_results_and_refusals_equal_the_methods():
    for seed in range(100):
        shape, spec = random_placed(random.Random(seed), extras=seed % 2)
        layout = spec.build()
        handle = layout_handle(layout)
        for given in (shape, tuple(n + 1 for n in shape), (-1, *shape), (2**62 + 1,), (1,) * 65):
            for rank in (-1, 0, layout.mesh.ranks[-1], 12):
                assert outcome(slices_from_c, handle, given, rank) == outcome(layout.slices, given, rank)
                assert outcome(local_shape_from_c, handle, given, rank) == outcome(layout.local_shape, given, rank)


def test_zigzags_halos_and_partial_values():
    mesh = lm.Mesh({"dp": 2, "cp": 2, "x": 2})
    layout = lm.Layout(mesh, (lm.Cut("cp", zigzag=True), lm.Cut("x", halo=(1, 2), periodic=True)), partial="dp")
    handle, shape, out = layout_handle(layout), (c_int64 * 2)(8, 6), (c_int64 * 4)()
    assert (rank_runs(handle, shape, 2, 0, 0, out, 1), list(out)) == (2, [0, 2, 0, 0])
    assert (rank_runs(handle, shape, 2, 0, 0, out, 2), list(out)) == (2, [0, 2, 6, 8])
    assert [(ghost_widths(handle, dim, out), out[:2]) for dim in range(3)] == [(0, [0, 0]), (1, [1, 2]), (0, [0, 0])]
    copies = layout.replace(partial=())
    assert (is_partial(handle), is_partial(layout_handle(copies))) == (1, 0)
    with pytest.raises(lm.LayoutError, match="dim is 2"):
        rank_runs(handle, shape, 2, 0, 2, out, 2)


def test_only_a_layout_gives_a_handle():
    with pytest.raises(TypeError, match="must be a Layout"):
        layout_handle(lm.Mesh({"a": 2}))
    with pytest.raises(lm.LayoutError, match="NULL"):
        ask(rank_box, None, (4,), 0)
