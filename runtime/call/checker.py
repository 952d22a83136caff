"""Checks values from Python against their types, converts what may be converted, and words the errors.

Every backend comes through here, so all give the same messages. Native code does only after its own
faster check has said no.
"""

from __future__ import annotations

import functools
import math
import numbers
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np

from shapescript.runtime.call import arrays
from shapescript.runtime.errors import DeviceError, DomainError, DTypeError, Json, ShapeError
from shapescript.runtime.values import Leaf

BLOCK = "..."


def is_tensor(value: object) -> bool:
    """Nothing is a tensor until PyTorch has been imported."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


@functools.cache
def _tensors() -> ModuleType:
    from shapescript.runtime.call import tensors

    return tensors


def library_of(value: object) -> ModuleType:
    """`tensors` or `arrays`."""
    return arrays if arrays.is_array(value) else _tensors()


# While PyTorch traces, a size may be a `torch.SymInt`. Comparing one would tie the trace to its present value.
def _extreme(builtin: Callable[[int, int], int]) -> Callable[[int, int], int]:
    return lambda a, b: (
        builtin if type(a) is type(b) is int else getattr(sys.modules["torch"], f"sym_{builtin.__name__}")
    )(a, b)


def _differs(a: int, b: int) -> bool:
    if isinstance(answer := a != b, bool):
        return answer
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(answer)


_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "min": _extreme(min),
    "max": _extreme(max),
}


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


def _kind(dtype: str) -> str:
    if dtype.startswith(("f", "bf")):
        return "floats"
    return "booleans" if dtype == "bool" else "complex numbers" if dtype.startswith("complex") else "integers"


@dataclass
class Checker:
    """Checks leaves in order, and replaces each one's value by what a compiled function takes.

    With `strict` off, it still reads the sizes and converts, but lets wrong shapes through. Without `has_values`,
    it reads only the tensors' types, and leaves them as they are. Arrays become tensors unless it `keeps_arrays`.
    """

    devices: Sequence[str]
    strict: bool = True
    has_values: bool = True
    keeps_arrays: bool = False
    sizes: dict[str, int] = field(default_factory=dict)
    dtypes: dict[str, str] = field(default_factory=dict)  # each dtype variable's
    block: tuple[int, ...] | None = None
    device: str | None = None

    @property
    def library(self) -> ModuleType:
        return arrays if self.keeps_arrays else _tensors()

    def dtype(self, type_: Json) -> str:
        return str(self.dtypes.get(type_.get("variable", ""), type_["dtype"]))

    def check(self, leaves: Sequence[Leaf], generics: Sequence[str]) -> None:
        mixed = self._mixed_variables(leaves)
        self.dtypes |= mixed
        shapes = [self._tensor(leaf, mixed) if leaf.type["kind"] == "tensor" else self._number(leaf) for leaf in leaves]
        pending = [
            (leaf, shape)
            for leaf, shape in zip(leaves, shapes, strict=True)
            if shape is not None and not self._fits(leaf, shape)
        ]
        # A size that only an empty list could have given is 0.
        self.sizes = dict.fromkeys(generics, 0) | self.sizes
        for leaf, shape in pending:
            self._fits(leaf, shape)

    @staticmethod
    def _mixed_variables(leaves: Sequence[Leaf]) -> dict[str, str]:
        """Autocast hands narrow activations and wide weights to one dtype variable, which takes the wider dtype."""
        generic = [leaf for leaf in leaves if "variable" in leaf.type and is_tensor(leaf.value)]
        if not generic or not sys.modules["torch"].is_autocast_enabled("cuda" if generic[0].value.is_cuda else "cpu"):
            return {}
        found: dict[str, set[str]] = {}
        for leaf in generic:
            found.setdefault(leaf.type["variable"], set()).add(_tensors().dtype_name(leaf.value))
        return {name: "f32" for name, dtypes in found.items() if len(dtypes) > 1 and dtypes <= {"f32", "f16", "bf16"}}

    def _number(self, leaf: Leaf) -> tuple[int, ...] | None:
        kind, value = leaf.type["kind"], leaf.value
        if not self.has_values and type(value).__name__ in ("SymInt", "SymFloat", "SymBool"):
            if kind in ("int", "size") and type(value).__name__ == "SymInt":
                return (value,) if kind == "size" else None
            value = value.node.pytype(value)
        is_bool = isinstance(value, bool | np.bool_)
        if is_bool != (kind == "bool") or not (
            is_bool or isinstance(value, numbers.Real if kind == "float" else numbers.Integral)
        ):
            leaf.fail(DTypeError, f"should be a Python {'int' if kind == 'size' else kind}, got {type(value).__name__}")
        if isinstance(value, numbers.Integral) and not -(2**63) <= int(value) < 2**63:
            leaf.fail(DomainError, "does not fit in 64 bits")
        leaf.value = bool(value) if is_bool else float(value) if kind == "float" else int(value)
        return (leaf.value,) if kind == "size" else None

    def _tensor(self, leaf: Leaf, mixed: Mapping[str, str]) -> tuple[int, ...]:
        if not (is_tensor(leaf.value) or arrays.is_array(leaf.value)):
            leaf.fail(DTypeError, f"should be a tensor {leaf.type['shape']}, got {type(leaf.value).__name__}")
        library = self.library
        leaf.value = x = library.accept(leaf, self.has_values)
        device, found = library.device(x), library.dtype_name(x)
        if self.strict and device.partition(":")[0] not in self.devices:
            leaf.fail(DeviceError, f"should be on {' or '.join(self.devices)}, got {device}")
        self.device = self.device or device
        if self.strict and device != self.device:
            leaf.fail(DeviceError, f"should be on {self.device} like the tensors before it, got {device}")
        if variable := leaf.type.get("variable"):
            if found not in leaf.type["admits"]:
                leaf.fail(DTypeError, f"should hold one of {', '.join(leaf.type['admits'])}, got {found}")
            if self.dtypes.setdefault(variable, found) != found and variable not in mixed:
                leaf.fail(DTypeError, f"should hold {variable} = {self.dtypes[variable]}, got {found}")
        if found != (dtype := self.dtype(leaf.type)):
            if self.strict and _kind(found) != _kind(dtype):
                leaf.fail(DTypeError, f"should hold {_kind(dtype)} ({dtype}), got {_kind(found)} ({found})")
            if self.has_values:
                if _kind(dtype) == _kind(found) == "integers" and not library.fits(x, dtype):
                    leaf.fail(DomainError, f"holds values that do not fit in {dtype}")
                leaf.value = library.converted(x, dtype)
        return tuple(x.shape)

    def _fits(self, leaf: Leaf, shape: tuple[int, ...]) -> bool:
        """Reads new sizes from a shape, and checks it. False if it rests on a size that is not yet known."""
        axes, before, flat, block = _axes(leaf), dict(self.sizes), shape, self.block
        is_right = len(shape) >= len(axes) - 1 if BLOCK in axes else len(shape) == len(axes)
        if is_right and BLOCK in axes:
            start = axes.index(BLOCK)
            inner = shape[start : start + len(shape) - len(axes) + 1]
            self.block = inner if block is None else block
            is_right = len(inner) == len(self.block) and not any(map(_differs, inner, self.block))
            self.sizes[BLOCK], flat = (
                math.prod(self.block),
                (*shape[:start], math.prod(inner), *shape[start + len(inner) :]),
            )
            if self.has_values:
                leaf.value = leaf.value.reshape(flat)
        pairs = [(axis, size) for axis, size in zip(axes, flat, strict=False) if axis != BLOCK]
        for axis, size in pairs:
            if "solves" in axis:
                symbol, factor, offset = axis["solves"]
                self.sizes.setdefault(symbol, _OPERATORS["max"](size - offset, 0) // factor)
        try:
            wanted = [evaluate(axis, self.sizes) for axis, _ in pairs]
        except ZeroDivisionError:
            wanted = None
        if wanted is None:
            leaf.fail(ShapeError, "has a size that divides by zero")
        if self.strict and (
            not is_right
            or any(want is not None and _differs(want, size) for want, (_, size) in zip(wanted, pairs, strict=True))
        ):
            _misshapen(leaf, shape, before, block)
        return all(want is not None for want in wanted)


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
