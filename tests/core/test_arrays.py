import subprocess
import sys

import array_api_strict as xp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layoutmath as lm
from layoutmath import LayoutError
from layoutmath.core.arrays import as_array, as_dtype, as_output, like, may_overlap

POINTERS = [object, [("a", "f4"), ("b", [("c", object, 2)])], *(["T"] if hasattr(np.dtypes, "StringDType") else [])]


def test_an_exact_array_passes_as_it_is():
    array = np.zeros((3, 4))[::-1, ::2]
    assert as_array(array, "x") is array
    assert as_output(array, "x") is array
    assert like(array, np.zeros(1)) is array
    assert like(array, None) is array


def test_subclasses_become_plain_views(tmp_path):
    for value in [np.memmap(tmp_path / "data", "f4", "w+", shape=(2, 3)), np.zeros(3, "f4,i4").view(np.recarray)]:
        array = as_output(value, "x")
        assert type(array) is np.ndarray
        assert np.shares_memory(array, value)


def test_scalars_can_be_read_but_not_written():
    array = as_array(ml_dtypes.bfloat16(1.5), "x")
    assert (array.shape, array.dtype, array.item()) == ((), ml_dtypes.bfloat16, 1.5)
    with pytest.raises(TypeError, match="out must be a NumPy array"):
        as_output(np.float32(1), "out")


@pytest.mark.parametrize("accept", [as_array, as_output])
@pytest.mark.parametrize("value", [None, 1.0, [1, 2], b"ab", np.ndarray, np.ma.array([1, 2], mask=[0, 1])], ids=type)
def test_other_types_are_refused(accept, value):
    with pytest.raises(TypeError, match=r"^local "):
        accept(value, "local")


@pytest.mark.parametrize("dtype", POINTERS, ids=str)
def test_pointers_are_refused(dtype):
    for accept, value in [(as_array, np.empty(2, dtype)), (as_output, np.empty(2, dtype)), (as_dtype, dtype)]:
        with pytest.raises(LayoutError, match="pointers"):
            accept(value, "x")


def test_arrays_on_a_device_are_refused():
    def spread(self):
        raise BufferError

    for members in [
        {"__dlpack_device__": lambda self: (2, 0)},
        {"__dlpack_device__": spread},
        {"__cuda_array_interface__": {}},
    ]:
        with pytest.raises(LayoutError, match="x is a Remote outside this process's CPU memory"):
            as_array(type("Remote", (), members)(), "x")


def test_an_output_must_be_writable_everywhere():
    with pytest.raises(LayoutError, match="out is read-only"):
        as_output(np.frombuffer(bytes(8)), "out")
    for strides in [(0, 8), (8, 8), (16, 8), (24, 4), (-16, 8)]:
        with pytest.raises(LayoutError, match="may share memory"):
            as_output(np.ndarray((2, 3), "f8", np.zeros(20), 64, strides), "out")


slices = st.tuples(st.slices(4), st.slices(5), st.slices(6))


@given(slices, slices, st.permutations(range(3)))
def test_slices_are_outputs_and_overlap_as_in_numpy(first, second, axes):
    base = np.zeros((4, 5, 6), "f4")
    a, b = base[first].transpose(axes), base[second]
    assert as_output(a, "out") is a
    assert may_overlap(a, b) == np.may_share_memory(a, b)


def test_dtypes():
    assert as_dtype("float32", "dtype") == as_dtype(np.float32, "dtype") == np.dtype("f4")
    assert as_dtype(ml_dtypes.float8_e5m2, "dtype") == as_dtype("float8_e5m2", "dtype") == ml_dtypes.float8_e5m2
    for bad in ["float33", "f4,,", "(2,)f4", "S", str]:
        with pytest.raises(LayoutError, match=r"^dtype is "):
            as_dtype(bad, "dtype")
    for bad in [None, 3, np.zeros(2)]:
        with pytest.raises(TypeError, match="dtype must be a dtype"):
            as_dtype(bad, "dtype")


def test_ml_dtypes_is_imported_only_on_demand():
    program = """
import sys
from layoutmath.core import arrays
from layoutmath.core.kernels import copy, reduce
assert "ml_dtypes" not in sys.modules
assert arrays.as_dtype("bfloat16", "dtype").itemsize == 2
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


@pytest.mark.parametrize("device", ["CPU_DEVICE", "device1"])
def test_an_array_of_any_library_comes_back_as_one_on_its_device(device):
    whole, rows = np.arange(12, dtype=np.int16).reshape(3, 4).T, lm.Layout(lm.Mesh({"x": 2}), ("x",))
    x = xp.asarray(whole, device=xp.Device(device))
    merged = rows.merge({rank: rows.shard(x, rank) for rank in range(2)}, x.shape)
    assert (type(merged), merged.device, merged.dtype) == (type(x), x.device, x.dtype)
    assert np.from_dlpack(merged).tolist() == whole.tolist()


def test_a_copy_of_a_devices_array_never_passes_for_its_memory():
    x = xp.ones(4, device=xp.Device("device1"))
    for call in (lambda: as_output(x, "out"), lambda: lm.Layout(lm.Mesh({})).pieces((4,), 0)[0].view(x)):
        with pytest.raises(LayoutError, match="must be in CPU memory"):
            call()


def test_dlpack_alone_is_enough_on_the_host():
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    array = np.arange(12.0).reshape(3, 4)[::-1, 1::2]
    view = as_array(Foreign(array), "x")
    assert view.tolist() == array.tolist() and np.shares_memory(view, array)
