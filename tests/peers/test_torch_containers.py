"""torch judges the reader and the writer of its archives."""

import io
import zlib

import pytest
import torch

from layoutmath.checkpoint.contents.dtypes import BY_NAME
from layoutmath.checkpoint.formats.containers import pickler, torch_archive, torch_skeleton
from layoutmath.checkpoint.formats.containers.torch_tensors import TORCH_DTYPES, in_values
from tests.checkpoint.containers.archives import Bytes

DTYPES = {getattr(torch, name[6:]): dtype for name, dtype in TORCH_DTYPES.items() if hasattr(torch, name[6:])}


class Subclass(torch.Tensor):
    pass


def sample(dtype):
    return (torch.arange(6 * dtype.itemsize, dtype=torch.uint8) % 2).view(dtype).view(2, 3)


def raw(tensor):
    return tensor.detach().as_subclass(torch.Tensor).view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_every_kind_of_tensor_that_torch_saves(zipped, protocol):
    tensors = [sample(dtype) for dtype in DTYPES]
    tensors += [torch.nn.Parameter(sample(torch.float32)), sample(torch.int16).as_subclass(Subclass)]
    file = io.BytesIO()
    quantized = torch.quantize_per_tensor(torch.ones(3), 1.0, 0, torch.qint32)
    tree = [tensors, torch.nn.Linear(2, 2), quantized]
    torch.save(tree, file, _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    source = Bytes(file.getvalue())
    records, module, unreadable = torch_archive.read(source)
    for tensor, record in zip(tensors, records, strict=True):
        assert (record.dtype, record.shape) == (DTYPES[tensor.dtype], in_values(record.dtype, tuple(tensor.shape)))
        assert source.read_bytes(record.offset, record.span) == raw(tensor)
    assert module.state["_parameters"]["weight"].shape == (2, 2)
    assert "quantized" in unreadable.reason


def write(path, tree, contents):
    """A tensor without contents is left a hole in the file."""
    skeleton = torch_skeleton.lay_out(tree)
    data = skeleton.with_crcs({gap.key: zlib.crc32(contents.get(gap.key, b"")) for gap in skeleton.gaps})
    with open(path, "wb") as file:
        written = 0
        for gap in skeleton.gaps:
            file.write(data[written : gap.position])
            file.seek(gap.size - file.write(contents.get(gap.key, b"")), 1)
            written = gap.position
        file.write(data[written:])


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_what_is_laid_out(tmp_path, mmap):
    slots = [torch_skeleton.TensorSlot(kind, ours, in_values(ours, (2, 3))) for kind, ours in DTYPES.items()]
    values = {"betas": (0.9, 0.999), 3: [None, True, -(2**40), b"\xff", {1}], "é": float("inf")}
    empty = torch_skeleton.TensorSlot("empty", BY_NAME["float32"], (0, 3))
    tree = [slots, values, pickler.torch_size([2]), empty]
    write(tmp_path / "saved.pt", tree, {kind: raw(sample(kind)) for kind in DTYPES})
    tensors, got, size, nothing = torch.load(tmp_path / "saved.pt", weights_only=True, mmap=mmap)
    assert [(t.dtype, t.shape, raw(t)) for t in tensors] == [(kind, (2, 3), raw(sample(kind))) for kind in DTYPES]
    assert (got, type(size), nothing.shape) == (values, torch.Size, (0, 3))


def test_torch_loads_members_past_four_gibibytes(tmp_path):
    slots = [torch_skeleton.TensorSlot(key, BY_NAME["uint8"], (size,)) for key, size in enumerate([5 << 30, 3])]
    write(tmp_path / "sparse.pt", slots, {1: b"abc"})
    large, small = torch.load(tmp_path / "sparse.pt", mmap=True)
    assert (large.numel(), int(large[-1]), raw(small)) == (5 << 30, 0, b"abc")
