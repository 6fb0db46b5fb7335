"""PyTorch's tensors, which autograd must hear about whenever they are read or written behind its back."""

import sys
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.libraries.base import Device, Index, Library, ThreadState
from layoutmath.core.libraries.dlpack import array_at
from layoutmath.errors import LayoutError

# Items move as integers, which every device can copy and which keep every bit.
_INTEGERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}


class Torch(Library):
    name, array_type = "torch", "Tensor"

    def __init__(self) -> None:
        self.cpu = Device(self, "cpu", "cpu")

    def device_of(self, value: Any) -> Device:
        return self.cpu if value.is_cpu else Device(self, value.device, value.device.type)

    def find_device(self, kind: str) -> Device | None:
        torch = self.module
        accelerator = None if kind == "cpu" else torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None:
            return self.cpu
        return Device(self, torch.device(accelerator.type, torch.accelerator.current_device_index()), accelerator.type)

    def accept(self, value: Any, name: str, writing: bool) -> Any:
        torch = self.module
        if type(value) is not torch.Tensor and hasattr(value, "to_local"):
            raise TypeError(f"{name} is a {type(value).__name__}, which stands for all ranks' shards; use to_local()")
        if value.is_meta:
            raise LayoutError(f"{name} is on the device 'meta', which holds no values")
        if value.layout is not torch.strided or value.is_nested:
            raise LayoutError(f"{name} is a sparse, nested or opaque tensor, but must be dense; use to_dense()")
        if value.requires_grad:
            if value.grad_fn is not None and torch.is_grad_enabled():
                _warn_of_cut_graph(name)
            value = value.detach()
        if value.is_conj() or value.is_neg():
            if writing:
                raise LayoutError(
                    f"{name} is a lazily conjugated or negated view, which cannot be written in place; "
                    "use resolve_conj().resolve_neg()"
                )
            value = value.resolve_conj().resolve_neg()
        if writing:  # as torch's own operations in place do, so that a backward pass that needs the old values raises
            torch.autograd.graph.increment_version(value)
        return value

    def footprint(self, value: Any, name: str) -> NDArray[Any]:
        dtype = self.numpy_dtype(value.dtype, f"the dtype of {name}")
        try:
            if not value.is_cpu:
                strides = [stride * dtype.itemsize for stride in value.stride()]
                return array_at(value.data_ptr(), value.shape, strides, dtype, True, value)
            array: NDArray[Any] = (
                value.numpy() if _is_numpys_own(dtype) else self.as_integers(value).numpy().view(dtype)
            )
        except (RuntimeError, TypeError, ValueError) as error:
            raise LayoutError(f"{name} is a tensor that NumPy cannot view; pass a plain one ({error})") from None
        return array

    def from_host(self, array: NDArray[Any], device: Device) -> Any:
        torch = self.module
        if _is_numpys_own(array.dtype):
            tensor = torch.from_numpy(array)
        else:
            tensor = torch.from_numpy(array.view(f"i{array.itemsize}")).view(self.torch_dtype(array.dtype))
        return tensor if device.on_host else tensor.to(device.handle)

    def check_dtype(self, dtype: np.dtype[Any], device: Device) -> None:
        self.torch_dtype(dtype)

    def thread_state(self) -> ThreadState:
        torch = self.module
        state: ThreadState = [partial(torch.set_grad_enabled, torch.is_grad_enabled())]
        if torch.cuda.is_initialized():
            state.append(partial(torch.cuda.device, torch.cuda.current_device()))
            state.append(partial(torch.cuda.stream, torch.cuda.current_stream()))
        return state

    def to_host(self, value: Any) -> NDArray[Any]:
        return self.footprint(value.cpu(), "a tensor")

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any], device: Device) -> Any:
        return self.module.empty(shape, dtype=self.torch_dtype(dtype), device=device.handle)

    def copy(self, value: Any) -> Any:
        return value.clone()

    def assign(self, target: Any, index: Index, values: Any) -> Any:
        self.as_integers(target)[index] = self.as_integers(values)
        return target

    # What only torch has

    def owns_dtype(self, dtype: Any) -> bool:
        return isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ()))

    def numpy_dtype(self, dtype: Any, name: str) -> np.dtype[Any]:
        found = _numpy_dtype(dtype)
        if found is None:
            raise LayoutError(f"{name} is {dtype}, which NumPy lacks; view the tensor as integers of the same width")
        return found

    def torch_dtype(self, dtype: np.dtype[Any]) -> Any:
        found = _torch_dtype(dtype)
        if found is None:
            raise LayoutError(f"dtype is {dtype}, which torch lacks")
        return found

    def as_integers(self, tensor: Any) -> Any:
        return tensor.view(self.integer_dtype(tensor.element_size()))

    def integer_dtype(self, itemsize: int) -> Any:
        return getattr(self.module, _INTEGERS[itemsize])

    def without_autograd(self) -> AbstractContextManager[Any]:
        """For callers that carry gradients themselves, and so cut no graph by mistake."""
        return self.module.no_grad() if "torch" in sys.modules else nullcontext()


def _is_numpys_own(dtype: np.dtype[Any]) -> bool:
    """As opposed to one of ml_dtypes, which torch only takes as integers."""
    return dtype.isbuiltin != 2


@cache
def _numpy_dtype(dtype: Any) -> np.dtype[Any] | None:
    name = str(dtype).removeprefix("torch.")
    if name == "bfloat16" or name.startswith("float8_"):
        import ml_dtypes

        scalar = getattr(ml_dtypes, name, None)
    else:
        scalar = np.bool_ if name == "bool" else getattr(np, name, None)
    return None if scalar is None else np.dtype(scalar)


@cache
def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    torch = sys.modules["torch"]
    found = getattr(torch, dtype.name, None)
    return found if isinstance(found, torch.dtype) and dtype.isnative else None


def _warn_of_cut_graph(name: str) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("layoutmath."):
        frame, level = frame.f_back, level + 1
    warnings.warn(
        f"{name} is an intermediate result that needs a gradient, but autograd does not see this call, so no gradient "
        "will flow back through it. Use layoutmath.interop.torch.autograd.reshard, or pass a detach()ed tensor",
        stacklevel=level,
    )
