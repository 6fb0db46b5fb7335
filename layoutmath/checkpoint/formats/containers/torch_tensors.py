"""The calls by which a pickle of torch's rebuilds its tensors, turned into records of where their elements are."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from math import prod
from typing import Any, ParamSpec

from layoutmath.checkpoint.contents.dtypes import BY_NAME, Dtype
from layoutmath.checkpoint.formats.containers.pickles import Builders, Call, Global, attributes
from layoutmath.checkpoint.parsing import as_shape, integer, integers
from layoutmath.errors import LayoutError

Shape = tuple[int, ...]
P = ParamSpec("P")

FLOAT4 = BY_NAME["float4_e2m1fn"]
# torch counts float4 in pairs, and we count single values as safetensors does.
TORCH_DTYPES = {f"torch.{name}": dtype for name, dtype in BY_NAME.items() if dtype.bits >= 8 and name != "qint4x2"}
TORCH_DTYPES["torch.float4_e2m1fn_x2"] = FLOAT4
STORAGE_CLASSES = {
    "BoolStorage": BY_NAME["bool"],
    "ByteStorage": BY_NAME["uint8"],
    "CharStorage": BY_NAME["int8"],
    "ShortStorage": BY_NAME["int16"],
    "IntStorage": BY_NAME["int32"],
    "LongStorage": BY_NAME["int64"],
    "HalfStorage": BY_NAME["float16"],
    "BFloat16Storage": BY_NAME["bfloat16"],
    "FloatStorage": BY_NAME["float32"],
    "DoubleStorage": BY_NAME["float64"],
    "ComplexFloatStorage": BY_NAME["complex64"],
    "ComplexDoubleStorage": BY_NAME["complex128"],
}


@dataclass(frozen=True, slots=True)
class Storage:
    """`size` bytes at `offset` in the file. `crc` is their CRC-32, or 0 if the file has none."""

    dtype: Dtype
    offset: int
    size: int
    crc: int


@dataclass(frozen=True, slots=True)
class ArchivedTensor:
    """A view of a storage. Its first element is at the byte `offset` of the file, and its `strides` count elements.

    Tensors that are equal records are one tensor under two names. torch can leave a negation or a conjugation pending,
    and then the values are not the stored ones.
    """

    dtype: Dtype
    shape: Shape
    strides: Shape
    offset: int
    storage: Storage
    negated: bool = False
    conjugated: bool = False

    @property
    def is_contiguous(self) -> bool:
        dims = [dim for dim, length in enumerate(self.shape) if length > 1]
        return 0 in self.shape or all(self.strides[dim] == prod(self.shape[dim + 1 :]) for dim in dims)

    @property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        if 0 in self.shape:
            return 0
        last = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.bits // 8


@dataclass(frozen=True, slots=True)
class UnreadableTensor:
    """A tensor that cannot be read. It stops only those who want it. `reason` completes "the tensor ..."."""

    reason: str


@dataclass(frozen=True, slots=True)
class ArchivedDTensor:
    """One rank's `local` shard of a DTensor of `shape`. `mesh` and `placements` are torch's objects, as pickled."""

    local: ArchivedTensor
    shape: Shape
    mesh: Call
    placements: tuple[Call, ...]


def dtype_of(name: object) -> Dtype:
    """The dtype that a pickle names."""
    if not isinstance(name, Global) or name.name not in TORCH_DTYPES:
        raise LayoutError(f"the dtype {getattr(name, 'name', name)!r:.60} is not one that layoutmath knows")
    return TORCH_DTYPES[name.name]


def in_values(dtype: Dtype, lengths: Shape) -> Shape:
    """A shape or offsets of torch's, with the last dim counted in single values and not in pairs of float4."""
    if dtype is not FLOAT4:
        return lengths
    return (*lengths[:-1], 2 * lengths[-1]) if lengths else (2,)


def _or_unreadable(build: Callable[P, Any]) -> Callable[P, Any]:
    @wraps(build)
    def guarded(*arguments: P.args, **keywords: P.kwargs) -> Any:
        try:
            return build(*arguments, **keywords)
        except LayoutError as error:
            return UnreadableTensor(f"cannot be read: {error}")

    return guarded


@_or_unreadable
def _view(storage: object, first: object, sizes: object, steps: object, flags: object, dtype: object) -> Any:
    if isinstance(storage, UnreadableTensor):
        return storage
    if not isinstance(storage, Storage):
        raise LayoutError("it has no storage")
    element = storage.dtype if dtype is None else dtype_of(dtype)
    shape, strides = as_shape(sizes), integers(steps, "the strides")
    if len(shape) != len(strides):
        raise LayoutError(f"its shape {shape} and its strides have different lengths")
    start = integer(first, "the storage offset") * max(element.bits // 8, 1)
    if element is FLOAT4:
        if shape and shape[-1] > 1 and strides[-1] != 1:
            raise LayoutError("its pairs of float4 are not adjacent; call contiguous() before saving")
        shape, strides = in_values(element, shape), (*(2 * stride for stride in strides[:-1]), 1)
    if 0 in shape:  # it may start anywhere
        start = 0
    pending = flags if isinstance(flags, dict) else {}
    tensor = ArchivedTensor(
        element, shape, strides, storage.offset + start, storage, bool(pending.get("neg")), bool(pending.get("conj"))
    )
    if tensor.span and start + tensor.span > storage.size:
        raise LayoutError(f"it needs {start + tensor.span} bytes, but its storage is truncated at {storage.size}")
    return tensor


def _typed_tensor(storage: Any, first: Any, sizes: Any, steps: Any, *rest: Any) -> Any:
    """After the strides come `requires_grad`, the hooks and, only if one is set, the pending flags."""
    return _view(storage, first, sizes, steps, rest[2] if len(rest) > 2 else None, None)


def _untyped_tensor(
    storage: Any, first: Any, sizes: Any, steps: Any, requires_grad: Any, hooks: Any, dtype: Any, flags: Any = None
) -> Any:
    return _view(storage, first, sizes, steps, flags, dtype)


def _parameter(tensor: object, *_: object) -> Any:
    if isinstance(tensor, ArchivedTensor | ArchivedDTensor | UnreadableTensor):
        return tensor
    return UnreadableTensor("is a parameter that holds no tensor")


def _moved_tensor(tensor: object, dtype: object, *_: object) -> Any:
    """Devices without storages of their own, such as XLA's, save a copy on the CPU."""
    if isinstance(tensor, ArchivedTensor) and TORCH_DTYPES.get(getattr(dtype, "name", "")) is tensor.dtype:
        return tensor
    return UnreadableTensor("was saved from a device that converts it on loading; move it to the CPU before saving")


@_or_unreadable
def _subclass(rebuild: object, kind: object, arguments: object, state: object) -> Any:
    """A subclass of Tensor, or a tensor with attributes, which are dropped."""
    match rebuild, kind, arguments:
        case Global("torch._utils._rebuild_wrapper_subclass"), Global(name), (_, _, sizes, *_):
            if not name.endswith(".DTensor"):
                return UnreadableTensor(f"is a {name:.100}, whose values only its own library can compute")
            fields = attributes(Call(name, (), state))
            local, spec = fields.get("_local_tensor"), attributes(fields.get("_spec"))
            match local, spec.get("mesh"), spec.get("placements"):
                case ArchivedTensor(), Call() as mesh, [*placements] if all(type(p) is Call for p in placements):
                    return ArchivedDTensor(local, in_values(local.dtype, as_shape(sizes)), mesh, tuple(placements))
                case UnreadableTensor(), _, _:
                    return local
        case Global(name), _, tuple() if name in BUILDERS and BUILDERS[name] is not _subclass:
            return BUILDERS[name](*arguments)
    raise LayoutError("it is of a subclass of Tensor that is saved in an unknown way")


def _unreadable(reason: str) -> Callable[..., UnreadableTensor]:
    return lambda *_: UnreadableTensor(reason)


BUILDERS: Builders = {
    "torch._utils._rebuild_tensor": _typed_tensor,
    "torch._utils._rebuild_tensor_v2": _typed_tensor,
    "torch._utils._rebuild_tensor_v3": _untyped_tensor,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch.nn.parameter.Parameter": _parameter,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _moved_tensor,
    "torch._utils._rebuild_device_tensor_from_numpy": _moved_tensor,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch._utils._rebuild_wrapper_subclass": _unreadable("is a wrapper that holds no elements"),
    "torch._utils._rebuild_meta_tensor_no_storage": _unreadable("was on the meta device, so its values were not saved"),
    "torch._utils._rebuild_sparse_tensor": _unreadable("is sparse; call to_dense() before saving"),
    "torch._utils._rebuild_nested_tensor": _unreadable("is nested; save its parts as dense tensors"),
    "torch._utils._rebuild_qtensor": _unreadable(
        "has one of torch's quantized dtypes; call dequantize() before saving"
    ),
}
