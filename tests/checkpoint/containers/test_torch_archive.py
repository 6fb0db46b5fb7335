import io
import pickle
import zipfile
import zlib

import numpy as np
import pytest
from hypothesis import given

from layoutmath import LayoutError
from layoutmath.checkpoint.contents.dtypes import BY_NAME
from layoutmath.checkpoint.formats.containers import pickler, pickles, torch_archive, torch_skeleton
from layoutmath.checkpoint.formats.containers.torch_archive import ArchivedTensor, UnreadableTensor
from layoutmath.checkpoint.formats.containers.torch_skeleton import TensorSlot
from tests.checkpoint.containers.archives import Bytes, Made, View, torch_save, without_crcs
from tests.checkpoint.containers.test_pickles import PLAIN

BASE = np.arange(24, dtype="float32")
BOTH_FORMS = pytest.mark.parametrize("legacy", [False, True], ids=["zip", "legacy"])


def elements(source, tensor):
    """NumPy checks that the view stays inside the storage."""
    storage, dtype = tensor.storage, tensor.dtype.to_numpy()
    if 0 in tensor.shape:
        return np.empty(tensor.shape, dtype)
    strides = [stride * dtype.itemsize if n > 1 else 0 for n, stride in zip(tensor.shape, tensor.strides, strict=True)]
    data = source.read_bytes(storage.offset, storage.size)
    return np.ndarray(tensor.shape, dtype, data, tensor.offset - storage.offset, strides)


@BOTH_FORMS
def test_views_of_a_shared_storage_inside_a_larger_file(legacy):
    tree = {
        "whole": BASE,
        "tied": Made("torch._utils._rebuild_parameter", BASE, True, {}),
        "transposed": View(BASE, 2, (3, 2), (1, 4)),
        "expanded": View(BASE, 5, (2, 2), (0, 1)),
        "ids": np.arange(3),
        "note": "x" * 70_000,
    }
    data = torch_save(tree, legacy)
    source = Bytes(b"before" + data + b"after")
    got = torch_archive.read(source, 6, len(data))
    assert got["whole"] == got["tied"]
    assert elements(source, got["whole"]).tolist() == BASE.tolist()
    assert elements(source, got["transposed"]).tolist() == [[2, 6], [3, 7], [4, 8]]
    assert elements(source, got["expanded"]).tolist() == [[5, 6], [5, 6]]
    assert elements(source, got["ids"]).tolist() == [0, 1, 2]
    assert [got[name].is_contiguous for name in ("whole", "transposed", "expanded")] == [True, False, False]
    assert got["whole"].storage.crc == (0 if legacy else zlib.crc32(BASE))


@BOTH_FORMS
def test_a_tensor_that_cannot_be_read_says_why_and_stops_nothing(legacy):
    tree = {
        "truncated": View(BASE, 20, (5,), (1,)),
        "sparse": Made("torch._utils._rebuild_sparse_tensor", None, (BASE,)),
        "meta": Made("torch._utils._rebuild_meta_tensor_no_storage", None, (2,), (1,), False),
        "strides": View(BASE, 0, (2,), (-1,)),
    }
    got = torch_archive.read(Bytes(torch_save({**tree, "good": BASE}, legacy)))
    assert isinstance(got.pop("good"), ArchivedTensor)
    assert all(name in tensor.reason for name, tensor in got.items())
    assert "big-endian" in torch_archive.read(Bytes(torch_save(BASE, legacy, "big"))).reason


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (torch_save(BASE)[:-30], "truncated"),
        (torch_save(BASE, legacy=True)[:-1], "truncated"),
        (torch_save(BASE, compression=zipfile.ZIP_DEFLATED), "compressed"),
        (torch_save(BASE).replace(b"FloatStorage", b"FloatStorags"), "checksum"),
        (torch_save(BASE).replace(b"data.pkl", b"data.npy"), "no data.pkl"),
        (pickle.dumps({}), "not what torch.save writes"),
        (b"", "not what torch.save writes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_file_and_the_cause(data, message):
    with pytest.raises(LayoutError, match=f"^model.pt: .*{message}"):
        torch_archive.read(Bytes(data))


def filled(skeleton, contents):
    data = bytearray(skeleton.with_crcs({key: zlib.crc32(value) for key, value in contents.items()}))
    for gap in reversed(skeleton.gaps):
        data[gap.position : gap.position] = contents[gap.key]
    return bytes(data)


@pytest.mark.filterwarnings("ignore:invalid .*escape")
def test_damage_gives_a_refusal_or_tensors_that_lie_inside_the_file():
    random = np.random.default_rng(0)
    tree = [View(BASE, 2, (3, 2), (1, 4)), np.arange(3)]
    ours = filled(torch_skeleton.lay_out([TensorSlot(0, BY_NAME["uint16"], (2, 3))]), {0: bytes(range(12))})
    samples = [without_crcs(torch_save(tree)), torch_save(tree, legacy=True), without_crcs(ours)]
    read = 0
    for trial in range(3000):
        data = bytearray(samples[trial % 3])
        at = random.integers(len(data))
        data[at : at + 4] = random.choice([b"\xff" * 4, bytes([random.integers(256)]) + data[at + 1 : at + 4]])
        source = Bytes(data)
        try:
            got = torch_archive.read(source)
        except LayoutError:
            continue
        for tensor in got if isinstance(got, list) else []:
            if isinstance(tensor, ArchivedTensor):
                read += elements(source, tensor).size > 0
    assert read > 500


@given(PLAIN)
def test_pickle_reads_what_is_written(value):
    assert pickle.loads(pickler.dumps([value, value])) == [value, value]


def test_records_are_written_as_the_objects_that_they_stand_for():
    ordered = pickles.Call("collections.OrderedDict", items={"a": pickles.Global("builtins.len")})
    namespace, table = pickle.loads(pickler.dumps([pickler.instance("argparse.Namespace", lr=0.5), ordered]))
    assert (type(namespace).__name__, namespace.lr) == ("Namespace", 0.5)
    assert (type(table).__name__, table) == ("OrderedDict", {"a": len})
    with pytest.raises(LayoutError, match="dotted name"):
        pickler.dumps(pickles.Global("a\nb.c"))


def test_a_filled_skeleton_is_a_sound_zip_of_aligned_tensors():
    slot = TensorSlot("w", BY_NAME["float32"], (4, 6))
    skeleton = torch_skeleton.lay_out({"w": slot, "tied": slot, "q": TensorSlot("q", BY_NAME["float4_e2m1fn"], (2, 4))})
    source = Bytes(filled(skeleton, {"w": BASE.tobytes(), "q": b"abcd"}))
    assert source.size == skeleton.size
    assert zipfile.ZipFile(io.BytesIO(source.data)).testzip() is None
    got = torch_archive.read(source)
    assert got["w"] == got["tied"]
    assert elements(source, got["w"]).tolist() == BASE.reshape(4, 6).tolist()
    assert (got["q"].shape, got["q"].strides, got["q"].span) == ((2, 4), (4, 1), 4)
    assert got["w"].offset % 64 == got["q"].offset % 64 == 0
    assert source.reads == 2, "a small archive is read once, and then the storage"


def test_members_past_four_gibibytes():
    slots = [TensorSlot(key, BY_NAME["uint8"], (size,)) for key, size in enumerate([5 << 30, 3])]
    skeleton = torch_skeleton.lay_out(slots)
    with open("sparse.pt", "wb+") as file:
        written = 0
        for gap in skeleton.gaps:
            file.write(skeleton.data[written : gap.position])
            file.seek(gap.size, 1)
            written = gap.position
        file.write(skeleton.data[written:])

        class File:
            size = skeleton.size

            def read_bytes(self, offset, size):
                file.seek(offset)
                return file.read(size)

        large, small = torch_archive.read(File())
        assert zipfile.ZipFile(file).getinfo("archive/data/0").file_size == large.storage.size == 5 << 30
        assert not isinstance(small, UnreadableTensor) and small.offset > 5 << 30
