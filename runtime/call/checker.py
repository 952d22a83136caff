"""Checks leaves against their types, converts what may be converted, and words the errors.

Every backend comes through here, so all give the same messages. A call of compiled code does so only after the C++
core has refused its arguments as they are.
"""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from shapescript.runtime.call import arrays
from shapescript.runtime.call.libraries import is_tensor, torch_library
from shapescript.runtime.call.slots import Slot
from shapescript.runtime.dtypes import kind_of
from shapescript.runtime.errors import DeviceError, DomainError, DTypeError, ShapeError
from shapescript.runtime.ssx.extents import BLOCK, OPERATORS
from shapescript.runtime.ssx.specs import NumberSpec, TensorSpec


def _differs(a: int, b: int) -> bool:
    """While PyTorch traces, the answer may depend on data. The check is then left to the real call."""
    if isinstance(answer := a != b, bool):
        return answer
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(answer)


@dataclass
class Checker:
    """Checks leaves in order, and learns the generic sizes, the dtype variables and the device from them."""

    devices: Sequence[str]
    strict: bool = True  # If not, it still learns the sizes and converts, but lets wrong shapes through.
    has_values: bool = True  # If not, it looks only at the tensors' types, and does not convert them.
    keeps_arrays: bool = False  # If not, NumPy's arrays become tensors.
    sizes: dict[str, int] = field(default_factory=dict)
    dtypes: dict[str, str] = field(default_factory=dict)  # that of each dtype variable
    block: tuple[int, ...] | None = None  # the axes that `...` stands for
    device: str | None = None

    @property
    def library(self) -> ModuleType:
        return arrays if self.keeps_arrays else torch_library()

    def dtype(self, spec: TensorSpec) -> str:
        return self.dtypes.get(spec.variable or "", spec.dtype)

    def check(self, slots: Sequence[Slot], leaves: Sequence[Any], generics: Sequence[str] = ()) -> list[Any]:
        """Gives each leaf with the type that its slot declares."""
        mixed = _mixed_variables(slots, leaves)
        self.dtypes |= mixed
        converted, shapes = [], list[tuple[Slot, tuple[int, ...]]]()
        for slot, leaf in zip(slots, leaves, strict=True):
            if isinstance(slot.spec, TensorSpec):
                converted.append(leaf := self._tensor(slot, slot.spec, leaf, mixed))
                shapes.append((slot, tuple(leaf.shape)))
            else:
                converted.append(leaf := self._number(slot, slot.spec.kind, leaf))
                shapes += [(slot, (leaf,))] if slot.spec.kind == "size" else []
        undecided = [(slot, shape) for slot, shape in shapes if not self._check_shape(slot, shape)]
        # A size that only the elements of an empty list could have revealed is 0.
        self.sizes = dict.fromkeys(generics, 0) | self.sizes
        for slot, shape in undecided:
            self._check_shape(slot, shape)
        return converted

    def _number(self, slot: Slot, kind: str, value: Any) -> Any:
        if not self.has_values and type(value).__name__ in ("SymInt", "SymFloat", "SymBool"):
            if kind in ("int", "size") and type(value).__name__ == "SymInt":
                return value
            value = value.node.pytype(value)
        is_bool = isinstance(value, bool | np.bool_)
        if is_bool != (kind == "bool") or not (
            is_bool or isinstance(value, numbers.Real if kind == "float" else numbers.Integral)
        ):
            slot.fail(DTypeError, f"should be a Python {'int' if kind == 'size' else kind}, got {type(value).__name__}")
        if isinstance(value, numbers.Integral) and not -(2**63) <= int(value) < 2**63:
            slot.fail(DomainError, "does not fit in 64 bits")
        return bool(value) if is_bool else float(value) if kind == "float" else int(value)

    def _tensor(self, slot: Slot, spec: TensorSpec, value: Any, mixed: Mapping[str, str]) -> Any:
        if not (is_tensor(value) or arrays.is_array(value)):
            slot.fail(DTypeError, f"should be a tensor {spec.shape_text}, got {type(value).__name__}")
        library = self.library
        x = library.accept(slot, value, self.has_values)
        device, found = library.device(x), library.dtype_name(x)
        if self.strict and device.partition(":")[0] not in self.devices:
            slot.fail(DeviceError, f"should be on {' or '.join(self.devices)}, got {device}")
        self.device = self.device or device
        if self.strict and device != self.device:
            slot.fail(DeviceError, f"should be on {self.device} like the tensors before it, got {device}")
        if variable := spec.variable:
            if found not in spec.admits:
                slot.fail(DTypeError, f"should hold one of {', '.join(spec.admits)}, got {found}")
            if self.dtypes.setdefault(variable, found) != found and variable not in mixed:
                slot.fail(DTypeError, f"should hold {variable} = {self.dtypes[variable]}, got {found}")
        if found == (dtype := self.dtype(spec)):
            return x
        if self.strict and kind_of(found) != kind_of(dtype):
            slot.fail(DTypeError, f"should hold {kind_of(dtype)} ({dtype}), got {kind_of(found)} ({found})")
        if not self.has_values:
            return x
        if kind_of(dtype) == kind_of(found) == "integers" and not library.fits(x, dtype):
            slot.fail(DomainError, f"holds values that do not fit in {dtype}")
        return library.converted(x, dtype)

    def _check_shape(self, slot: Slot, shape: tuple[int, ...]) -> bool:
        """Learns new sizes from a shape, and checks it. Gives False if that needs a size that is not yet known."""
        axes, at = slot.spec.axes, slot.spec.block_axis if isinstance(slot.spec, TensorSpec) else None
        sizes_before, block_before, flat = dict(self.sizes), self.block, shape
        is_right = len(shape) == len(axes) if at is None else len(shape) >= len(axes) - 1
        if is_right and at is not None:
            inner = shape[at : at + len(shape) - len(axes) + 1]
            self.block = inner if block_before is None else block_before
            is_right = len(inner) == len(self.block) and not any(map(_differs, inner, self.block))
            self.sizes[BLOCK] = math.prod(self.block)
            flat = (*shape[:at], self.sizes[BLOCK], *shape[at + len(inner) :])
        pairs = [pair for i, pair in enumerate(zip(axes, flat, strict=False)) if i != at]
        for axis, size in pairs:
            if axis.solves:
                symbol, factor, offset = axis.solves
                self.sizes.setdefault(symbol, OPERATORS["max"](size - offset, 0) // factor)
        try:
            wanted = [axis.evaluate(self.sizes) for axis, _ in pairs]
        except ZeroDivisionError:
            wanted = None
        if wanted is None:
            slot.fail(ShapeError, "has a size that divides by zero")
        if self.strict and (
            not is_right
            or any(want is not None and _differs(want, size) for want, (_, size) in zip(wanted, pairs, strict=True))
        ):
            _misshapen(slot, shape, sizes_before, block_before)
        return all(want is not None for want in wanted)


def _mixed_variables(slots: Sequence[Slot], leaves: Sequence[Any]) -> dict[str, str]:
    """Autocast hands narrow activations and wide weights to one dtype variable, which then takes the wider dtype."""
    generic = [
        (slot.spec.variable, leaf)
        for slot, leaf in zip(slots, leaves, strict=True)
        if isinstance(slot.spec, TensorSpec) and slot.spec.variable and is_tensor(leaf)
    ]
    if not generic or not sys.modules["torch"].is_autocast_enabled("cuda" if generic[0][1].is_cuda else "cpu"):
        return {}
    found: dict[str, set[str]] = {}
    for variable, leaf in generic:
        found.setdefault(variable, set()).add(torch_library().dtype_name(leaf))
    return {name: "f32" for name, dtypes in found.items() if len(dtypes) > 1 and dtypes <= {"f32", "f16", "bf16"}}


def _misshapen(slot: Slot, shape: tuple[int, ...], sizes: Mapping[str, int], block: tuple[int, ...] | None) -> NoReturn:
    """`sizes` and `block` are what the leaves before this one have revealed."""
    spec = slot.spec
    items: list[object] = ["?" if (size := axis.evaluate(sizes)) is None else size for axis in spec.axes]
    if isinstance(spec, NumberSpec):
        if spec.is_length:
            slot.fail(ShapeError, f"should be {spec.text}, with {items[0]} elements, got {shape[0]}")
        slot.fail(ShapeError, f"should be {'a size, so at least 0' if items[0] == '?' else items[0]}, got {shape[0]}")
    if spec.block_axis is not None:
        items[spec.block_axis : spec.block_axis + 1] = [BLOCK] if block is None else block
    expected = f"({', '.join(map(str, items))}{',' * (len(items) == 1)})"
    slot.fail(ShapeError, f"should be {spec.shape_text} = {expected}, got shape {shape}")
