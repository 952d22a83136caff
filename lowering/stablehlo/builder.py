"""Builds StableHLO ops, with a NumPy-like value that knows its shape as sizes.

An op whose shapes are all numbers takes its plain form, and any other its `dynamic_` form. Those compute their shapes
only with ops that StableHLO's shape refinement folds. Arithmetic on known scalars is done here, so that a check on
known sizes is decided while compiling.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch_mlir import ir

from shapescript.dialect import mlir, scalars, sizes
from shapescript.dialect.sizes import ONE, ZERO, Size, Symbol
from shapescript.dialect.types import DType
from shapescript.lowering.stablehlo.bounds import Bounds

Shape = tuple[Size, ...]


def _truncated(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


# How to do an op on known operands. None leaves it to run time.
_FOLDS: dict[str, Callable[..., float | None]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": lambda a, b: None if not b else a / b if isinstance(a, float) else _truncated(a, b),
    "maximum": lambda a, b: None if math.isnan(a + b) else max(a, b),
    "minimum": lambda a, b: None if math.isnan(a + b) else min(a, b),
    "sqrt": lambda a: math.sqrt(a) if a >= 0 else None,
    "negate": operator.neg,
    "abs": abs,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


def _operator(name: str) -> Callable[[HloValue, Operand], HloValue]:
    return lambda a, b: a.h.elementwise(name, a, b)


def _comparison(direction: str) -> Callable[[HloValue, Operand], HloValue]:
    return lambda a, b: a.h.compare(direction, a, b)


@dataclass(frozen=True, eq=False)
class HloValue:
    """A tensor. A scalar has rank 0, and broadcasts to any shape, as an axis of 1 does to any size."""

    h: HloBuilder
    ir: ir.Value
    dtype: DType
    shape: Shape  # of its buffer, so every size is fixed
    known: Any = None  # the value of a scalar that is a constant
    squeezed: HloValue | None = None  # the tensor that this was made of by adding axes of 1

    # As in StableHLO, `/` truncates integers.
    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "subtract", "multiply", "divide"))
    __and__, __or__, __xor__ = map(_operator, ("and", "or", "xor"))
    __lt__, __le__, __gt__, __ge__, equals, differs = map(_comparison, ("lt", "le", "gt", "ge", "eq", "ne"))

    @property
    def rank(self) -> int:
        return len(self.shape)

    def map(self, name: str, *others: Operand) -> HloValue:
        return self.h.elementwise(name, self, *others)

    def to(self, dtype: DType) -> HloValue:
        if dtype is self.dtype:
            return self
        if self.known is not None and (dtype.is_float or not self.dtype.is_float):
            return self.h.constant(self.known, dtype)
        if dtype is DType.BOOL:
            return self.differs(0)
        # Our other backends round twice on these ways too.
        is_narrow = dtype.working is not dtype if dtype.is_float else self.dtype.is_float and dtype.bytes < 4
        x = self.to(DType.F32 if dtype.is_float else DType.I32) if is_narrow else self
        return self.h.op("convert", dtype, self.shape, [x])

    def bitcast(self, dtype: DType) -> HloValue:
        return self.h.op("bitcast_convert", dtype, self.shape, [self])

    def transpose(self, order: Sequence[int]) -> HloValue:
        if list(order) == sorted(order):
            return self
        return self.h.op("transpose", self.dtype, [self.shape[i] for i in order], [self], permutation=order)

    def reversed(self, axes: Sequence[int]) -> HloValue:
        return self.h.op("reverse", self.dtype, self.shape, [self], dimensions=axes) if axes else self

    def reshape(self, shape: Sequence[Size]) -> HloValue:
        if tuple(shape) == self.shape:
            return self
        if is_static([*shape, *self.shape]):
            return self.h.op("reshape", self.dtype, shape, [self])
        kept = [i for i, size in enumerate(shape) if size != 1]
        if [shape[i] for i in kept] == [size for size in self.shape if size != 1]:  # IREE has no `dynamic_reshape`.
            return self._without_units().spread(kept, shape)
        return self.h.op("dynamic_reshape", self.dtype, shape, [self, self.h.vector(shape)])

    def _without_units(self) -> HloValue:
        x = self.squeezed or self
        if not (units := [i for i, size in enumerate(x.shape) if size == 1]):
            return x
        operands = [x, self.h.constant(-0.0, x.dtype)]  # Adding this changes no value, not even the sign of a zero.
        return self.h.combining("reduce", "add", [size for size in x.shape if size != 1], operands, dimensions=units)

    def spread(self, axes: Sequence[int], shape: Sequence[Size]) -> HloValue:
        """Makes axis `i` the axis `axes[i]` of `shape`, and repeats the values along the others."""
        x, axes = self.transpose(sorted(range(self.rank), key=axes.__getitem__)), sorted(axes)
        if tuple(shape) == x.shape:
            return x
        if is_static(shape):
            return self.h.op("broadcast_in_dim", x.dtype, shape, [x], broadcast_dimensions=axes)
        kept = [i for i, axis in enumerate(axes) if x.shape[i] == shape[axis]]
        result = self.h.op(
            "dynamic_broadcast_in_dim",
            x.dtype,
            shape,
            [x, self.h.vector(shape)],
            broadcast_dimensions=axes,
            known_expanding_dimensions=[i for i in range(x.rank) if i not in kept],
            known_nonexpanding_dimensions=kept,
        )
        adds_only_units = all(size == 1 for i, size in enumerate(shape) if i not in (axes[k] for k in kept))
        return replace(result, squeezed=x.squeezed or x) if adds_only_units else result

    def broadcast(self, shape: Sequence[Size]) -> HloValue:
        return self.spread(range(self.rank), shape)

    def shifted(self, starts: Sequence[Size], shape: Sequence[Size]) -> HloValue:
        """The part that has `shape` and begins at fixed `starts`. A place outside reads as zero."""
        stops = [start + size for start, size in zip(starts, shape, strict=True)]
        after = [stop - size for stop, size in zip(stops, self.shape, strict=True)]
        if all(amount == 0 for amount in (*starts, *after)):
            return self
        if all(sizes.at_least(a, 0) and sizes.at_least(-b, 0) for a, b in zip(starts, after, strict=True)):
            return self.sliced(starts, stops, [1] * self.rank, shape)
        h, zero = self.h, self.h.constant(0, self.dtype)
        amounts = {
            "edge_padding_low": [-start for start in starts],
            "edge_padding_high": after,
            "interior_padding": [ZERO] * self.rank,
        }
        if is_static([*starts, *after]) and (is_static(self.shape) or not is_static(shape)):
            return h.op("pad", self.dtype, shape, [self, zero], **{k: numbers(v) for k, v in amounts.items()})
        return h.op("dynamic_pad", self.dtype, shape, [self, zero, *map(h.vector, amounts.values())])

    def sliced(
        self, starts: Sequence[Size], stops: Sequence[Size], steps: Sequence[int], shape: Sequence[Size]
    ) -> HloValue:
        """The bounds are fixed, and lie inside the tensor."""
        if is_static([*starts, *stops]):
            bounds = {"start_indices": numbers(starts), "limit_indices": numbers(stops), "strides": steps}
            return self.h.op("slice", self.dtype, shape, [self], **bounds)
        vectors = map(self.h.vector, (starts, stops, list(map(Size.of, steps))))
        return self.h.op("real_dynamic_slice", self.dtype, shape, [self, *vectors])

    def resized(self, shape: Sequence[Size]) -> HloValue:
        """Cuts each axis, or pads its end."""
        if tuple(shape) == self.shape:
            return self
        if self.ir.type == tensor_type(self.dtype, shape) and all(map(sizes.equal, shape, self.shape)):
            return replace(self, shape=tuple(shape), squeezed=None)
        return self.shifted([ZERO] * self.rank, shape)

    def reduce(self, function: str, axes: Sequence[int]) -> HloValue:
        """`function` is one of `ss.reduce`'s. The axes go."""
        if not axes:
            return self
        shape = [size for i, size in enumerate(self.shape) if i not in axes]
        start = self.h.constant(scalars.identity(function, self.dtype), self.dtype)
        return self.h.combining("reduce", function, shape, [self, start], dimensions=sorted(axes))


Operand = HloValue | Size | float
COMBINERS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def is_static(shape: Sequence[Size]) -> bool:
    return all(size.literal is not None for size in shape)


def numbers(shape: Sequence[Size]) -> list[int]:
    """The sizes of a shape that `is_static`."""
    return [size.literal or 0 for size in shape]


def tensor_type(dtype: DType, shape: Sequence[Size]) -> ir.RankedTensorType:
    element = ir.IntegerType.get_unsigned(8) if dtype is DType.U8 else mlir.element_type(dtype)
    lengths = [ir.ShapedType.get_dynamic_size() if size.literal is None else size.literal for size in shape]
    return ir.RankedTensorType.get(lengths, element)


def padding_attribute(pairs: Sequence[Sequence[int]]) -> ir.Attribute:
    """The amounts before and after each axis."""
    return ir.DenseElementsAttr.get(np.array(pairs, np.int64).data)


def _attribute(value: ir.Attribute | int | Sequence[int]) -> ir.Attribute:
    if isinstance(value, ir.Attribute):
        return value
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    return ir.IntegerAttr.get(mlir.element_type(DType.I64), value) if isinstance(value, int) else mlir.integers(value)


def floor_divide(a: HloValue, b: HloValue) -> tuple[HloValue, HloValue]:
    """Python's `divmod` of integers. No divisor traps: zero is caught by a check."""
    h = a.h
    if not a.dtype.is_signed:
        b = h.select(b.equals(0), 1, b)
        return a / b, a.map("remainder", b)
    negates = b.equals(-1)
    safe = h.select(negates | b.equals(0), 1, b)
    whole = a / safe
    rest = a - whole * safe
    wraps = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    return h.select(negates, a * b, h.select(wraps, whole - 1, whole)), h.select(wraps, rest + b, rest)


class HloBuilder:
    """Emits ops at the current insertion point and location."""

    def __init__(self, library: Any) -> None:
        self.attributes = library  # the bindings' module that makes StableHLO's own attributes
        self.bounds = Bounds()
        self.symbols: dict[Symbol, HloValue] = {}
        self._made: dict[Hashable, HloValue] = {}  # the constants, sizes and shapes that are in scope

    def create(
        self, name: str, results: Sequence[ir.Type], operands: Sequence[HloValue], regions: int = 0, **options: Any
    ) -> ir.OpView:
        attributes = {key: _attribute(value) for key, value in options.items()}
        return mlir.create(f"stablehlo.{name}", results, [x.ir for x in operands], regions, **attributes)

    def op(
        self, name: str, dtype: DType, shape: Sequence[Size], operands: Sequence[HloValue], **options: Any
    ) -> HloValue:
        result = self.create(name, [tensor_type(dtype, shape)], operands, **options).result
        return HloValue(self, result, dtype, tuple(shape))

    def alike(self, values: Sequence[ir.Value], models: Sequence[HloValue]) -> list[HloValue]:
        return [HloValue(self, value, x.dtype, x.shape) for value, x in zip(values, models, strict=True)]

    @contextmanager
    def _scope(self, block: ir.Block) -> Iterator[None]:
        outer, self._made = self._made, dict(self._made)
        try:
            with ir.InsertionPoint(block):
                yield
        finally:
            self._made = outer

    def fill(
        self, region: ir.Region, models: Sequence[HloValue], run: Callable[..., Sequence[HloValue]]
    ) -> Sequence[HloValue]:
        """Gives a region a block whose arguments are like `models`, and which returns what `run` makes of them."""
        block = region.blocks.append(*(x.ir.type for x in models))
        with self._scope(block):
            results = run(*self.alike(mlir.arguments(block), models))
            self.create("return", [], results)
        return results

    def combining(
        self, name: str, function: str, shape: Sequence[Size], operands: Sequence[HloValue], **options: Any
    ) -> HloValue:
        """An op whose region combines two elements with one of the functions of `ss.reduce`."""
        dtype = operands[0].dtype
        scalar = self.constant(0, dtype)
        op = self.create(name, [tensor_type(dtype, shape)], operands, 1, **options)
        self.fill(op.regions[0], [scalar, scalar], lambda a, b: [a.map(COMBINERS[function], b)])
        return HloValue(self, op.result, dtype, tuple(shape))

    def loop(
        self, initial: Sequence[HloValue], test: Callable[..., HloValue], step: Callable[..., Sequence[HloValue]]
    ) -> list[HloValue]:
        op = self.create("while", [x.ir.type for x in initial], initial, 2)
        self.fill(op.regions[0], initial, lambda *values: [test(*values)])
        self.fill(op.regions[1], initial, step)
        return self.alike(mlir.results(op), initial)

    def choose(self, selector: HloValue, branches: Sequence[Callable[[], Sequence[HloValue]]]) -> list[HloValue]:
        """A bool picks the first branch if it is true. An i32 picks by position, and the last if it is out of range."""
        # The result types are known only once a branch is built, so the blocks start in a draft.
        name = "if" if selector.dtype is DType.BOOL else "case"
        draft = self.create(name, [], [selector], len(branches))
        models, *_ = [self.fill(region, [], run) for region, run in zip(draft.regions, branches, strict=True)]
        final = self.create(name, [x.ir.type for x in models], [selector], len(branches))
        for block, region in zip(mlir.blocks(draft), final.regions, strict=True):
            block.append_to(region)
        draft.erase()
        return self.alike(mlir.results(final), models)

    def _once(self, key: Hashable, make: Callable[[], HloValue]) -> HloValue:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def constant(self, value: float, dtype: DType) -> HloValue:
        """An integer wraps to fit."""
        if dtype.is_float:
            value = dtype.round(dtype.working.round(float(value)))
        else:
            low, high = dtype.limits
            value = bool(value) if dtype is DType.BOOL else (int(value) - low) % (high - low + 1) + low

        def make() -> HloValue:
            type_ = tensor_type(dtype, ())
            get: Callable[..., ir.Attribute] = ir.FloatAttr.get if dtype.is_float else ir.IntegerAttr.get
            attribute = ir.DenseElementsAttr.get_splat(type_, get(type_.element_type, value))
            return replace(self.op("constant", dtype, (), [], value=attribute), known=value)

        return self._once((repr(value), dtype), make)

    def zeros(self, dtype: DType, shape: Sequence[Size]) -> HloValue:
        return self.constant(0, dtype).broadcast(shape)

    def size(self, size: Size) -> HloValue:
        """The value of a size, as an i64."""

        def atom(item: sizes.Atom) -> HloValue | None:
            if isinstance(item, Symbol):
                return self.symbols[item]
            assert isinstance(item, sizes.Call)
            is_plain = item.function == "//" and sizes.at_least(item.left, 0) and sizes.at_least(item.right, 1)
            return self.size(item.left) / item.right if is_plain else None

        def apply(function: str, a: HloValue, b: HloValue) -> HloValue:
            names = {"+": "add", "*": "multiply", "min": "minimum", "max": "maximum"}
            return floor_divide(a, b)[0] if function == "//" else a.map(names[function], b)

        return self._once(("size", size), lambda: size.fold(lambda n: self.constant(n, DType.I64), atom, apply))

    def forget_sizes(self) -> None:
        """A symbol has been given a new value."""
        self._made = {key: x for key, x in self._made.items() if not (isinstance(key, tuple) and key[0] == "size")}

    def concatenate(self, parts: Sequence[HloValue], axis: int) -> HloValue:
        shape = list(parts[0].shape)
        shape[axis] = sum((x.shape[axis] for x in parts), ZERO)
        return self.op("concatenate", parts[0].dtype, shape, parts, dimension=axis) if parts[1:] else parts[0]

    def stack(self, values: Sequence[HloValue]) -> HloValue:
        """Makes a vector of scalars."""
        return self.concatenate([value.reshape([ONE]) for value in values], 0)

    def vector(self, shape: Sequence[Size]) -> HloValue:
        """Fixed sizes, as the `dynamic_` ops take them."""
        if not shape:
            return self.zeros(DType.I64, [ZERO])
        return self._once(("vector", *shape), lambda: self.stack(list(map(self.size, shape))))

    def iota(self, size: Size, axis: int = 0, rank: int = 1) -> HloValue:
        shape = [size if i == axis else ONE for i in range(rank)]
        if is_static(shape):
            return self.op("iota", DType.I64, shape, [], iota_dimension=axis)
        return self.op("dynamic_iota", DType.I64, shape, [self.vector(shape)], iota_dimension=axis)

    def _values(self, operands: Sequence[Operand]) -> list[HloValue]:
        """Numbers and sizes take the dtype of the tensors beside them."""
        dtype = next(x.dtype for x in operands if isinstance(x, HloValue))
        return [
            x if isinstance(x, HloValue) else self.size(x).to(dtype) if isinstance(x, Size) else self.constant(x, dtype)
            for x in operands
        ]

    def _pointwise(self, name: str, dtype: DType, values: Sequence[HloValue], **options: Any) -> HloValue:
        shape = common_shape(values)
        return self.op(name, dtype, shape, [x.broadcast(shape) for x in values], **options)

    def elementwise(self, name: str, *operands: Operand) -> HloValue:
        values = self._values(operands)
        known, dtype = [x.known for x in values], values[0].dtype
        if name in _FOLDS and None not in known and (folded := _FOLDS[name](*known)) is not None:
            return self.constant(folded, dtype)
        if dtype is DType.BOOL and name in ("and", "or") and not any(x.rank for x in values):
            for constant, other in (values, values[::-1]):
                if constant.known is not None:
                    return other if constant.known == (name == "and") else constant
        return self._pointwise(name, dtype, values)

    def compare(self, direction: str, a: Operand, b: Operand) -> HloValue:
        values = self._values([a, b])
        if all(x.known is not None for x in values):
            return self.constant(getattr(operator, direction)(*(x.known for x in values)), DType.BOOL)
        attribute = self.attributes.ComparisonDirectionAttr.get(direction.upper())
        return self._pointwise("compare", DType.BOOL, values, comparison_direction=attribute)

    def select(self, condition: HloValue, a: Operand, b: Operand) -> HloValue:
        values = self._values([a, b])
        if condition.known is not None:
            return values[0 if condition.known else 1].broadcast(common_shape(values))
        return self._pointwise("select", values[0].dtype, [condition, *values])

    def masked(self, x: HloValue, lengths: Sequence[Size], axes: Sequence[int], value: float) -> HloValue:
        """Puts `value` in the places of `axes` that lie past a varying length."""
        masks = [self.iota(x.shape[i], i, x.rank) < lengths[i] for i in axes if self.bounds.varies(lengths[i])]
        return self.select(functools.reduce(operator.and_, masks), x, value) if masks else x


def common_shape(values: Sequence[HloValue]) -> Shape:
    columns = zip(*(x.shape for x in values if x.rank), strict=True)
    return tuple(next((size for size in column if size != 1), ONE) for column in columns)
