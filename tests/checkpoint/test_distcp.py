"""Distributed Checkpoints that torch would write rarely or never, built opcode by opcode."""

import io
import pickle
import pickletools
import zipfile

import pytest

from layoutmath import checkpoint
from tests.checkpoint.files import arange, lists, put, refused


def pickled(value):
    """Bytes stand for opcodes."""
    match value:
        case bytes():
            return value
        case tuple():
            return b"(" + b"".join(map(pickled, value)) + b"t"
        case list():
            return b"](" + b"".join(map(pickled, value)) + b"e"
        case dict():
            return b"}(" + b"".join(pickled(key) + pickled(entry) for key, entry in value.items()) + b"u"
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


def record(kind, state, module="metadata"):
    return f"ctorch.distributed.checkpoint.{module}\n{kind}\n)".encode() + pickle.NEWOBJ + pickled(state) + pickle.BUILD


def distcp(
    *,
    dtype=b"ctorch\nfloat32\n",
    offsets=(0,),
    sizes=(2,),
    by_name=False,
    transforms=(),
    first=1,
    strides=(2,),
    flags=(),
    byteorder=b"little",
    compression=zipfile.ZIP_STORED,
):
    """One tensor of two elements, which are by default the second and the fourth of its storage."""
    storage = pickled(("storage", b"ctorch\nFloatStorage\n", "0", "cpu", 4)) + pickle.BINPERSID
    tensor = (
        b"ctorch._utils\n_rebuild_tensor_v2\n" + pickled((storage, first, (2,), strides, False, {}, *flags)) + b"R."
    )
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("archive/data.pkl", tensor)
        archive.writestr("archive/byteorder", byteorder)
        archive.writestr("archive/data/0", arange(4).tobytes(), compression)
    put("a/__0_0.distcp", data.getvalue())
    chunks = [record("ChunkStorageMetadata", {"offsets": offsets, "sizes": sizes})]
    properties = record("TensorProperties", {"dtype": dtype} if by_name else (dtype,))
    entry = {"properties": properties, "size": (2,), "chunks": chunks}
    place = {"relative_path": "__0_0.distcp", "offset": 0, "length": len(data.getvalue())}
    where = record("_StorageInfo", {**place, "transform_descriptors": transforms}, "filesystem")
    top = {
        "state_dict_metadata": {"w": record("TensorStorageMetadata", entry)},
        "storage_data": {record("MetadataIndex", {"fqn": "w", "offset": offsets}): where},
    }
    return put("a/.metadata", record("Metadata", top) + pickle.STOP)


def test_a_strided_view_of_a_storage():
    assert lists(checkpoint.load(distcp())) == {"w": [1, 3]}
    assert len(checkpoint.inspect("a").tensors["w"]._kind.shard_sets[0].rows) == 1


def test_older_releases_pickle_a_tensors_properties_by_name():
    assert lists(checkpoint.load(distcp(by_name=True))) == {"w": [1, 3]}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"dtype": None}, "its properties have no dtype"),
        ({"dtype": b"ctorch\nint32\n"}, "is float32 (2,), but the metadata says int32 (2,)"),
        ({"offsets": (0, 0)}, "do not have the 1 dims of the tensor"),
        ({"sizes": (0,)}, "no shard holds any of its shape (2,)"),
        ({"transforms": ["stream.zstd/1"]}, "save it without compression"),
        ({"first": 2}, "it needs 20 bytes, but its storage is truncated at 16"),
        ({"strides": (1, 1)}, "its shape (2,) and its strides have different lengths"),
        ({"byteorder": b"big"}, "big-endian"),
        ({"compression": zipfile.ZIP_DEFLATED}, "compressed after torch saved it"),
    ],
)
def test_what_would_be_misread_is_refused(changes, words):
    with refused("'w'", words):
        checkpoint.load(distcp(**changes))
