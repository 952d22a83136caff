"""What a call needs from NumPy arrays. `tensors.py` has the same functions for PyTorch's tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from shapescript.runtime import bfloat16
from shapescript.runtime.call.slots import Slot
from shapescript.runtime.dtypes import DTYPES
from shapescript.runtime.errors import DTypeError

Array = Any
_NUMPY_DTYPES = {name: np.dtype("uint16" if name == "bf16" else spec.long_name) for name, spec in DTYPES.items()}
_NAMES = {dtype.str[1:]: name for name, dtype in _NUMPY_DTYPES.items() if name != "bf16"}


def is_array(value: object) -> bool:
    return isinstance(value, (np.ndarray, np.generic))


def accept(slot: Slot, leaf: Any, has_values: bool = True) -> Array:
    """Refuses an array that no conversion could make right."""
    array = np.asarray(leaf)
    if isinstance(leaf, np.ma.MaskedArray):
        slot.fail(DTypeError, "is a masked array, whose mask would be ignored")
    if array.dtype.kind not in "biufc" or array.dtype.type in (np.longdouble, np.clongdouble):
        slot.fail(DTypeError, f"should be {slot.spec.text}, got an array of {array.dtype}")
    return array


def device(array: Array) -> str:
    return "cpu"


def dtype_name(array: Array) -> str:
    return _NAMES.get(array.dtype.str[1:], array.dtype.name)


def fits(array: Array, dtype: str) -> bool:
    """Whether another integer dtype can hold all its values."""
    limits = np.iinfo(_NUMPY_DTYPES[dtype])
    return not array.size or (limits.min <= int(array.min()) and int(array.max()) <= limits.max)


def converted(array: Array, dtype: str) -> Array:
    with np.errstate(all="ignore"):
        return bfloat16.narrow(array) if dtype == "bf16" else array.astype(_NUMPY_DTYPES[dtype])


def plain(array: Array) -> Array:
    """Gives it as the core takes it: contiguous, aligned and of no subclass. It is copied only if it must be."""
    return np.require(array, array.dtype.newbyteorder("="), ["C", "A", "E"])


def to_array(array: Array) -> Array:
    """Gives a result as a caller with arrays gets it."""
    return bfloat16.widen(array) if array.dtype == np.uint16 else array


def place(array: Array) -> tuple[int, tuple[int, ...]]:
    """The address of its first element, and its strides in bytes."""
    return array.ctypes.data, array.strides


def write_back(target: Array, update: Array) -> None:
    """Gives a `mut` argument its new value, unless the call has written straight into it."""
    if place(update)[0] != place(target)[0] or not target.flags.c_contiguous:
        target[...] = update.reshape(target.shape)
