"""Tells NumPy's arrays from PyTorch's tensors, without importing PyTorch for a program that does not use it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from types import ModuleType

from shapescript.runtime.call import arrays


def has_torch() -> bool:
    return sys.modules.get("torch") is not None


def is_tensor(value: object) -> bool:
    """Nothing is a tensor until PyTorch has been imported."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


@functools.cache
def torch_library() -> ModuleType:
    from shapescript.runtime.call import tensors

    return tensors


def library_of(value: object) -> ModuleType:
    """Gives the module `arrays` or `tensors`, which have the same functions."""
    return arrays if arrays.is_array(value) else torch_library()


def wants_arrays(values: Iterable[object]) -> bool:
    """Results are arrays if the arguments are. If there are neither, they are tensors once PyTorch is imported."""
    has_arrays = False
    for value in values:
        if is_tensor(value):
            return False
        has_arrays = has_arrays or arrays.is_array(value)
    return has_arrays or not has_torch()
