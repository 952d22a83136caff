"""What a call needs from NumPy arrays. `tensors.py` has the same functions for PyTorch's tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from shapescript.runtime.abi import DTYPES
from shapescript.runtime.errors import DTypeError
from shapescript.runtime.values import Leaf

Array = Any
# NumPy has no bf16, so compiled code takes and gives its bits.
_CODES = dict(zip(DTYPES, ("f8", "f4", "f2", "u2", "i8", "i4", "i2", "i1", "u1", "b1"), strict=True))
_NAMES = {code: name for name, code in _CODES.items() if name != "bf16"}


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic)


def accept(leaf: Leaf, has_values: bool = True) -> Array:
    array = np.asarray(leaf.value)
    if isinstance(leaf.value, np.ma.MaskedArray):
        leaf.fail(DTypeError, "is a masked array, whose mask would be ignored")
    if array.dtype.kind not in "biufc" or array.dtype.type in (np.longdouble, np.clongdouble):
        leaf.fail(DTypeError, f"should be {leaf.type['text']}, got an array of {array.dtype}")
    return array


def device(array: Array) -> str:
    return "cpu"


def dtype_name(array: Array) -> str:
    return _NAMES.get(array.dtype.str[1:], array.dtype.name)


def fits(array: Array, dtype: str) -> bool:
    limits = np.iinfo(_CODES[dtype])
    return not array.size or (limits.min <= int(array.min()) and int(array.max()) <= limits.max)


def converted(array: Array, dtype: str) -> Array:
    with np.errstate(all="ignore"):
        if dtype != "bf16":
            return array.astype(_CODES[dtype])
        bits = array.astype(np.float32).view(np.uint32)
        return np.where(np.isnan(array), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def plain(array: Array) -> Array:
    """As the core takes it. It is copied only if it must be."""
    return np.require(array, array.dtype.newbyteorder("="), ["C", "A", "E"])


def returned(array: Array) -> Array:
    return np.asarray(array.astype(np.uint32) << 16).view(np.float32) if array.dtype == np.uint16 else array


def place(array: Array) -> tuple[int, tuple[int, ...]]:
    """The address of its first element, and its strides in bytes."""
    return array.ctypes.data, array.strides


def write_back(target: Array, update: Array) -> None:
    if place(update)[0] != place(target)[0] or not target.flags.c_contiguous:
        target[...] = update.reshape(target.shape)
