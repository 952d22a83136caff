"""Checks values from Python against their types, converts what may be converted, and words the errors.

Every backend comes through here, so all give the same messages. Native code does only after its own
faster check has said no.
"""

from __future__ import annotations

import math
import numbers
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from shapescript.runtime.abi import DTYPES
from shapescript.runtime.errors import DeviceError, DomainError, DTypeError, Json, ShapeError
from shapescript.runtime.values import Leaf

_TORCH_NAMES = ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")
TORCH_DTYPES: dict[str, torch.dtype] = {
    ours: getattr(torch, theirs) for ours, theirs in zip(DTYPES, _TORCH_NAMES, strict=True)
}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "min": min,
    "max": max,
}
BLOCK = "..."


def evaluate(size: Json, sizes: Mapping[str, int]) -> int | None:
    """None while one of its symbols is unknown."""
    stack: list[int] = []
    for token in size["value"]:
        if isinstance(token, str):
            stack[-2:] = [_OPERATORS[token](*stack[-2:])]
        elif isinstance(token, int) or token[0] in sizes:
            stack.append(token if isinstance(token, int) else sizes[token[0]])
        else:
            return None
    return stack[0]


def _kind(dtype: torch.dtype) -> str:
    if dtype.is_complex or dtype == torch.bool:
        return "complex numbers" if dtype.is_complex else "booleans"
    return "floats" if dtype.is_floating_point else "integers"


def _name(dtype: torch.dtype) -> str:
    return DTYPE_NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def _from_numpy(leaf: Leaf) -> torch.Tensor:
    array = np.asarray(leaf.value)
    if (
        not array.dtype.isnative
        or not array.flags.aligned
        or any(stride < 0 or stride % array.itemsize for stride in array.strides)
    ):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    try:
        with warnings.catch_warnings(action="ignore"):  # of read-only arrays, which are only read
            return torch.from_numpy(array)
    except TypeError:
        pass
    leaf.fail(DTypeError, f"should be {leaf.type['text']}, got an array of {array.dtype}")


def _has_memory(tensor: torch.Tensor) -> bool:
    last = tensor.storage_offset() + sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.numel() == 0 or last < tensor.untyped_storage().nbytes() // tensor.element_size()


@dataclass
class Checker:
    """Checks leaves in order, and replaces each one's value by what a compiled function takes.

    With `strict` off, it still reads the sizes and converts, but lets wrong shapes through.
    """

    devices: Sequence[str]
    strict: bool = True
    sizes: dict[str, int] = field(default_factory=dict)
    dtypes: dict[str, str] = field(default_factory=dict)  # each dtype variable's
    block: tuple[int, ...] | None = None
    device: torch.device | None = None
    saw_numpy: bool = False
    saw_torch: bool = False

    def check(self, leaves: Sequence[Leaf], generics: Sequence[str]) -> None:
        shapes = [self._tensor(leaf) if leaf.type["kind"] == "tensor" else self._number(leaf) for leaf in leaves]
        pending = [
            (leaf, shape)
            for leaf, shape in zip(leaves, shapes, strict=True)
            if shape is not None and not self._fits(leaf, shape)
        ]
        # A size that only an empty list could have given is 0.
        self.sizes = dict.fromkeys(generics, 0) | self.sizes
        for leaf, shape in pending:
            self._fits(leaf, shape)

    def _number(self, leaf: Leaf) -> tuple[int, ...] | None:
        kind, value = leaf.type["kind"], leaf.value
        is_bool = isinstance(value, bool | np.bool_)
        if is_bool != (kind == "bool") or not (
            is_bool or isinstance(value, numbers.Real if kind == "float" else numbers.Integral)
        ):
            leaf.fail(DTypeError, f"should be a Python {'int' if kind == 'size' else kind}, got {type(value).__name__}")
        if isinstance(value, numbers.Integral) and not -(2**63) <= int(value) < 2**63:
            leaf.fail(DomainError, "does not fit in 64 bits")
        leaf.value = bool(value) if is_bool else float(value) if kind == "float" else int(value)
        return (leaf.value,) if kind == "size" else None

    def _tensor(self, leaf: Leaf) -> tuple[int, ...]:
        if isinstance(leaf.value, np.ndarray | np.generic):
            tensor, self.saw_numpy = _from_numpy(leaf), True
        elif isinstance(leaf.value, torch.Tensor):
            tensor, self.saw_torch = leaf.value, True
        else:
            leaf.fail(DTypeError, f"should be a tensor {leaf.type['shape']}, got {type(leaf.value).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            leaf.fail(DTypeError, "should be a dense tensor, not a sparse, nested or quantised one")
        if self.strict and tensor.device.type not in self.devices:
            leaf.fail(DeviceError, f"should be on {' or '.join(self.devices)}, got {tensor.device}")
        self.device = self.device or tensor.device
        if self.strict and tensor.device != self.device:
            leaf.fail(DeviceError, f"should be on {self.device} like the tensors before it, got {tensor.device}")
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not _has_memory(tensor):
            leaf.fail(DeviceError, "has no memory: its storage was freed or shrunk")
        leaf.value = self._converted(leaf, tensor)
        return tuple(tensor.shape)

    def _converted(self, leaf: Leaf, tensor: torch.Tensor) -> torch.Tensor:
        found = _name(tensor.dtype)
        if variable := leaf.type.get("variable"):
            if found not in leaf.type["admits"]:
                leaf.fail(DTypeError, f"should hold one of {', '.join(leaf.type['admits'])}, got {found}")
            if self.dtypes.setdefault(variable, found) != found:
                leaf.fail(DTypeError, f"should hold {variable} = {self.dtypes[variable]}, got {found}")
            return tensor
        dtype = TORCH_DTYPES[leaf.type["dtype"]]
        if tensor.dtype == dtype:
            return tensor
        if self.strict and _kind(tensor.dtype) != _kind(dtype):
            leaf.fail(
                DTypeError, f"should hold {_kind(dtype)} ({leaf.type['dtype']}), got {_kind(tensor.dtype)} ({found})"
            )
        if _kind(dtype) == _kind(tensor.dtype) == "integers" and tensor.numel():
            wide, limits = tensor.to(torch.int64), torch.iinfo(dtype)
            low, high = int(wide.min()), int(wide.max())
            if low < (limits.min if tensor.dtype.is_signed else 0) or high > limits.max:
                leaf.fail(DomainError, f"holds values that do not fit in {leaf.type['dtype']}")
        return tensor.to(dtype)

    def _fits(self, leaf: Leaf, shape: tuple[int, ...]) -> bool:
        """Reads new sizes from a shape, and checks it. False if it rests on a size that is not yet known."""
        axes, before, flat, block = _axes(leaf), dict(self.sizes), shape, self.block
        is_right = len(shape) >= len(axes) - 1 if BLOCK in axes else len(shape) == len(axes)
        if is_right and BLOCK in axes:
            start = axes.index(BLOCK)
            inner = shape[start : start + len(shape) - len(axes) + 1]
            self.block = inner if block is None else block
            is_right, flat = inner == self.block, (*shape[:start], math.prod(inner), *shape[start + len(inner) :])
            self.sizes[BLOCK], leaf.value = math.prod(self.block), leaf.value.reshape(flat)
        pairs = [(axis, size) for axis, size in zip(axes, flat, strict=False) if axis != BLOCK]
        for axis, size in pairs:
            if "solves" in axis:
                symbol, factor, offset = axis["solves"]
                self.sizes.setdefault(symbol, max(size - offset, 0) // factor)
        try:
            wanted = [evaluate(axis, self.sizes) for axis, _ in pairs]
        except ZeroDivisionError:
            wanted = None
        if wanted is None:
            leaf.fail(ShapeError, "has a size that divides by zero")
        if self.strict and (
            not is_right or any(want not in (None, size) for want, (_, size) in zip(wanted, pairs, strict=True))
        ):
            _misshapen(leaf, shape, before, block)
        return None not in wanted


def _axes(leaf: Leaf) -> list[Any]:
    return list(leaf.type["axes"]) if leaf.type["kind"] == "tensor" else [leaf.type["size"]]


def _misshapen(leaf: Leaf, shape: tuple[int, ...], sizes: Mapping[str, int], block: tuple[int, ...] | None) -> None:
    items: list[object] = []
    for axis in _axes(leaf):
        items += (
            ([BLOCK] if block is None else block)
            if axis == BLOCK
            else ["?" if (size := evaluate(axis, sizes)) is None else size]
        )
    if "list" in leaf.type:
        leaf.fail(ShapeError, f"should be {leaf.type['list']}, with {items[0]} elements, got {shape[0]}")
    if leaf.type["kind"] == "size":
        leaf.fail(ShapeError, f"should be {'a size, so at least 0' if items[0] == '?' else items[0]}, got {shape[0]}")
    expected = f"({', '.join(map(str, items))}{',' * (len(items) == 1)})"
    leaf.fail(ShapeError, f"should be {leaf.type['shape']} = {expected}, got shape {shape}")
