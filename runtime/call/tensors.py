"""What a call needs from PyTorch's tensors. `arrays.py` has the same functions for NumPy's arrays.

A call with arrays alone never imports this.
"""

from __future__ import annotations

import contextlib
import warnings
from typing import Any

import torch
from torch.autograd import forward_ad

from shapescript.runtime.call import arrays
from shapescript.runtime.call.slots import Slot
from shapescript.runtime.dtypes import DTYPES
from shapescript.runtime.errors import DeviceError, DTypeError

Tensor = torch.Tensor
TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, spec.long_name) for name, spec in DTYPES.items()}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


def is_dispatched(tensor: Tensor) -> bool:
    """Whether its class, rather than its memory, gives it its values. Fake tensors are such."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_transformed(tensor: Tensor) -> bool:
    """Whether `torch.func`, or autograd's own batching, has wrapped it."""
    functorch = torch._C._functorch
    return functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor)


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def _from_array(array: Any) -> Tensor:
    if not (array.dtype.isnative and array.flags.aligned) or any(s < 0 or s % array.itemsize for s in array.strides):
        array = arrays.plain(array).copy()
    with warnings.catch_warnings(action="ignore") if not array.flags.writeable else contextlib.nullcontext():
        return torch.from_numpy(array)


def _has_memory(tensor: Tensor) -> bool:
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return not tensor.numel() or tensor.storage_offset() + reach < tensor.untyped_storage().nbytes() // tensor.itemsize


def is_readable(value: object) -> bool:
    """Whether it is a tensor whose values lie in its memory."""
    return isinstance(value, Tensor) and not (is_dispatched(value) or is_transformed(value)) and _has_memory(value)


def accept(slot: Slot, leaf: Any, has_values: bool = True) -> Tensor:
    """Refuses a tensor that no conversion could make right. An array becomes a tensor."""
    tensor: Tensor = _from_array(arrays.accept(slot, leaf)) if arrays.is_array(leaf) else leaf
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        slot.fail(DTypeError, "should be a dense tensor, not a sparse, nested or quantised one")
    if has_values and not (is_dispatched(tensor) or is_transformed(tensor) or _has_memory(tensor)):
        slot.fail(DeviceError, "has no memory: its storage was freed or shrunk")
    return tensor


def device(tensor: Tensor) -> str:
    return str(tensor.device)


def dtype_name(tensor: Tensor) -> str:
    return DTYPE_NAMES.get(tensor.dtype) or str(tensor.dtype).removeprefix("torch.")


def fits(tensor: Tensor, dtype: str) -> bool:
    """Whether another integer dtype can hold all its values."""
    own, limits = torch.iinfo(tensor.dtype), torch.iinfo(TORCH_DTYPES[dtype])
    if limits.min <= own.min and own.max <= limits.max:  # Looking at the values would wait for a GPU.
        return True
    wide = tensor.to(torch.int64)
    least = limits.min if tensor.dtype.is_signed else 0  # The largest uint64s have wrapped.
    return not tensor.numel() or (least <= int(wide.min()) and int(wide.max()) <= limits.max)


def converted(tensor: Tensor, dtype: str) -> Tensor:
    return tensor.to(TORCH_DTYPES[dtype])


def plain(tensor: Tensor) -> Tensor:
    """Gives it as the core takes it: contiguous, aligned and of no subclass. It is copied only if it must be."""
    if tensor.requires_grad or type(tensor) is not Tensor:
        tensor = tensor.detach().as_subclass(Tensor)
    tensor = tensor.resolve_neg().contiguous()
    return tensor.clone() if tensor._is_zerotensor() or tensor.data_ptr() % tensor.itemsize else tensor


def to_array(tensor: Tensor) -> Any:
    """Gives a result as a caller with arrays gets it."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def place(tensor: Tensor) -> tuple[int, tuple[int, ...]]:
    """The address of its first element, and its strides in bytes."""
    return tensor.data_ptr(), tuple(stride * tensor.itemsize for stride in tensor.stride())


def write_back(target: Tensor, update: Tensor) -> None:
    """Gives a `mut` argument its new value, unless the call has written straight into it."""
    if place(update) != place(target):
        with torch.no_grad():
            target.copy_(update.reshape(target.shape))


def without_autocast(device_type: str) -> contextlib.AbstractContextManager[Any]:
    """Turns autocast off, because a function computes in the dtypes that it declares."""
    is_on = torch._C._is_any_autocast_enabled()
    return torch.autocast(device_type, enabled=False) if is_on else contextlib.nullcontext()
