import numpy as np
import pytest

from layoutmath import LayoutError
from layoutmath.core.arrays import as_array, as_dtype, as_output, like

torch = pytest.importorskip("torch")

NAMES = ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int64", "uint16", "bool", "complex64"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("index", [..., (slice(1, None), slice(None, None, 2)), (1, 2), slice(0)], ids=str)
def test_tensors_become_views_and_come_back(name, index):
    tensor = torch.arange(12.0).reshape(3, 4).to(getattr(torch, name)).T[index]
    array = as_output(tensor, "x")
    assert array.dtype == as_dtype(tensor.dtype, "dtype") == as_dtype(name, "dtype")
    assert array.astype(np.complex64).tolist() == tensor.to(torch.complex64).tolist()
    back = like(array, tensor)
    assert (back.dtype, back.shape, back.data_ptr()) == (tensor.dtype, tensor.shape, tensor.data_ptr())


def test_a_parameter_is_written_in_place():
    parameter = torch.nn.Parameter(torch.zeros(3, dtype=torch.bfloat16))
    as_output(parameter, "out")[:] = 2
    assert parameter.tolist() == [2, 2, 2]


def test_lazy_signs_are_read_rightly_and_never_written():
    z = torch.tensor([1 + 2j, 3 - 4j])
    for lazy, values in [(z.conj(), [1 - 2j, 3 + 4j]), (z.conj().imag, [-2, 4])]:
        assert as_array(lazy, "x").tolist() == values
        with pytest.raises(LayoutError, match="lazily"):
            as_output(lazy, "out")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_without_plain_memory_are_refused():
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode():
        fake = [torch.zeros(3), torch.zeros(3, dtype=torch.bfloat16)]
    for tensor, message in [
        (torch.zeros(3, device="meta"), "on the device 'meta'"),
        (torch.zeros(3).to_sparse(), "must be dense"),
        (torch.nested.nested_tensor([torch.zeros(2), torch.zeros(3)]), "must be dense"),
        (torch.quantize_per_tensor(torch.zeros(3), 0.1, 0, torch.qint8), "NumPy lacks"),
        *((tensor, "cannot view") for tensor in fake),
    ]:
        with pytest.raises(LayoutError, match=message):
            as_array(tensor, "x")
    with pytest.raises(LayoutError, match="may share memory"):
        as_output(torch.zeros(3).expand(2, 3), "out")


def test_a_dtensor_is_refused():
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        tensor = DTensor.from_local(torch.ones(4), DeviceMesh("cpu", [0]), [Shard(0)])
        with pytest.raises(TypeError, match=r"use to_local\(\)"):
            as_array(tensor, "x")
        assert as_array(tensor.to_local(), "x").tolist() == [1, 1, 1, 1]
    finally:
        torch.distributed.destroy_process_group()
