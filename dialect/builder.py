"""Builds `ss` functions, with a NumPy-like `Value` that the builtins' expansions are written in."""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch_mlir import ir

from shapescript.dialect import mlir, ops
from shapescript.dialect.affine import to_map
from shapescript.dialect.lines import Line
from shapescript.dialect.scalars import FUNCTIONS
from shapescript.dialect.sizes import ONE, Size, Symbol, product
from shapescript.dialect.types import Axis, DType, Kind, ScalarType, TensorType


def _operator(function: str, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda a, b: a.builder.map(function, b, a) if swapped else a.builder.map(function, a, b)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor or a scalar. Operands of one op have equal ranks, and axes of size 1 broadcast."""

    builder: Builder
    ir: Any
    type: TensorType | ScalarType

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __mod__ = _operator("floordiv"), _operator("mod")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__, __gt__, __ge__ = (_operator(name) for name in ("lt", "le", "gt", "ge"))
    equals, differs = _operator("eq"), _operator("ne")

    def __neg__(self) -> Value:
        return self.map("neg")

    def __invert__(self) -> Value:
        return self ^ (True if self.dtype is DType.BOOL else -1)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.type.axes if isinstance(self.type, TensorType) else ()

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def constant(self) -> float | None:
        """The number in every element, if that is known."""
        filled = mlir.defined_by(self.ir, "ss.broadcast")
        number: float | None = mlir.constant_value(self.ir if filled is None else filled.operands[0])
        return number

    def map(self, function: str, *others: Operand) -> Value:
        return self.builder.map(function, self, *others)

    def with_derivatives(self, *derivatives: tuple[Value, Operand]) -> Value:
        """The same value, whose derivative is only the given one with respect to each given operand.

        With none, it stops the gradient. A derivative that is a bool lets the gradient through, or gives exactly 0.
        """
        if not (isinstance(self.type, TensorType) and self.dtype.is_float):
            return self
        value = self.map("detach")
        for x, derivative in derivatives:
            value = value.map("derivative", x, derivative)
        return value

    def to(self, dtype: DType) -> Value:
        if dtype is self.dtype:
            return self
        result = TensorType(dtype, self.axes) if isinstance(self.type, TensorType) else ScalarType(dtype.kind)
        return self.builder.emit("ss.map", result, [self], function="convert")

    def widened(self) -> Value:
        return self.to(self.dtype.working)

    def cast(self, shape: Sequence[Size]) -> Value:
        if tuple(shape) == self.shape:
            return self
        axes = tuple(Axis(size, axis.name) for size, axis in zip(shape, self.axes, strict=True))
        return self.builder.emit("ss.cast", TensorType(self.dtype, axes), [self, *shape])

    def rearrange(
        self, source: Sequence[Sequence[Hashable]], result: Sequence[Sequence[Hashable]], sizes: Mapping[Any, Size]
    ) -> Value:
        """Each axis is a list of labels, which `sizes` gives the sizes of. An empty list is an axis of 1."""
        factors = [label for axis in source for label in axis]
        order = [factors.index(label) for axis in result for label in axis]
        value = self.cast([product(sizes[label] for label in axis) for axis in source])
        names = {tuple(labels): axis.name for labels, axis in zip(source, self.axes, strict=True) if labels}
        axes = tuple(Axis(product(sizes[label] for label in axis), names.get(tuple(axis))) for axis in result)
        if [list(axis) for axis in source] == [list(axis) for axis in result]:
            return value
        return self.builder.emit(
            "ss.rearrange",
            TensorType(self.dtype, axes),
            [value, *(sizes[label] for label in factors)],
            splits=[len(axis) for axis in source],
            order=order,
            merges=[len(axis) for axis in result],
        )

    def regroup(self, result: Sequence[Sequence[int]]) -> Value:
        """Reorders and joins axes, by position. An axis that is left out has size 1."""
        kept = {i for axis in result for i in axis}
        return self.rearrange([[i] * (i in kept) for i in range(self.rank)], result, dict(enumerate(self.shape)))

    def ungroup(self, groups: Sequence[Sequence[int]], shape: Sequence[Size]) -> Value:
        """Undoes `regroup(groups)` of a tensor that had `shape`."""
        return self.rearrange(groups, [[i] for i in range(len(shape))], dict(enumerate(shape)))

    def align(self, places: Sequence[int], rank: int) -> Value:
        """Puts axis `i` at `places[i]` among axes of size 1. An axis whose place is -1 is dropped."""
        return self.regroup([[places.index(i)] if i in places else [] for i in range(rank)])

    def squeeze(self, axes: Sequence[int]) -> Value:
        return self.regroup([[i] for i in range(self.rank) if i not in axes])

    def reduce(self, function: str, axes: Sequence[int]) -> Value:
        """Keeps the reduced axes, with size 1. Narrow dtypes are widened, and stay so."""
        value = self.widened() if self.dtype.is_float or self.dtype.bytes >= 4 else self.to(DType.I32)
        result = tuple(Axis(ONE) if i in axes else axis for i, axis in enumerate(self.axes))
        return self.builder.emit("ss.reduce", TensorType(value.dtype, result), [value], function=function, axes=axes)

    def slice(self, starts: Sequence[Size], lengths: Sequence[Size], steps: Sequence[int]) -> Value:
        if tuple(lengths) == self.shape and all(s == 0 for s in starts) and all(s == 1 for s in steps):
            return self
        axes = tuple(a if a.size == n else Axis(n) for a, n in zip(self.axes, lengths, strict=True))
        return self.builder.emit("ss.slice", TensorType(self.dtype, axes), [self, *starts, *lengths], steps=steps)

    def narrow(self, axis: int, start: Size, length: Size) -> Value:
        starts = [start * (i == axis) for i in range(self.rank)]
        return self.slice(starts, [length if i == axis else n for i, n in enumerate(self.shape)], [1] * self.rank)

    def update(self, source: Value, starts: Sequence[Size], steps: Sequence[int]) -> Value:
        return self.builder.emit("ss.update", TensorType(self.dtype, self.axes), [self, source, *starts], steps=steps)

    def window(self, lines: Sequence[Line], shape: Sequence[Size], padded: bool = False) -> Value:
        """Reads each axis at the places that its line gives."""
        lines = [line.without_units(self.shape[i], shape) for i, line in enumerate(lines)]
        if padded and (inner := _padded_along_other_axes(self, lines, shape)):
            return inner[0].window(inner[1], shape, padded)
        if [line.axis for line in lines] == list(range(len(shape))) and tuple(shape) == self.shape:
            return self
        map_, symbols = to_map(lines, len(shape))
        result = TensorType.of(self.dtype, shape)
        return self.builder.emit("ss.window", result, [self, *symbols, *shape], map=map_, padded=padded)

    def gather(self, places: Sequence[int | Value], shape: Sequence[Size], padded: bool = False) -> Value:
        """Each source axis follows a result axis, by position, or is read at an index tensor.

        If every index is affine in the result's position, this makes a window, which later passes can read in place.
        """
        lines = [ops.line_of(place.ir) if isinstance(place, Value) else Line.along(place) for place in places]
        if all(lines):
            return self.window(list(filter(None, lines)), shape, padded)
        indices = [place.to(DType.I64).fit(shape) for place in places if isinstance(place, Value)]
        follows = [-1 if isinstance(place, Value) else place for place in places]
        result = TensorType.of(self.dtype, shape)
        return self.builder.emit("ss.gather", result, [self, *indices], follows=follows, padded=padded)

    def take(self, axis: int, index: Value, padded: bool = False) -> Value:
        """Reads one axis at `index`, which has this tensor's rank."""
        shape = [index.shape[i] if i == axis else size for i, size in enumerate(self.shape)]
        return self.gather([index if i == axis else i for i in range(self.rank)], shape, padded)

    def scan(self, function: str, axis: int) -> Value:
        groups = [range(axis), [axis], range(axis + 1, self.rank)]
        flat = self.regroup(groups)
        return self.builder.emit("ss.scan", flat.type, [flat], function=function).ungroup(groups, self.shape)

    def scatter(self, function: str, ids: Value, rows: Value) -> Value:
        """Combines `rows [k d]` into this `[n d]` at `ids [k]`."""
        return self.builder.emit("ss.scatter", self.type, [self, ids, rows], function=function)

    def fit(self, shape: Sequence[Size]) -> Value:
        """Respells sizes that the checker proved equal to those of `shape`, leaving axes of size 1."""
        return self.cast([own if own == 1 else size for own, size in zip(self.shape, shape, strict=True)])


Operand = Value | Size | int | float | bool


def _padded_along_other_axes(x: Value, lines: Sequence[Line], shape: Sequence[Size]) -> tuple[Value, list[Line]] | None:
    """If `x` is itself padded, along axes that `lines` take whole, gives its source and the lines for both at once."""
    op = mlir.defined_by(x.ir, "ss.window")
    if op is None or len(inner := ops.lines_of(op)) != x.rank:
        return None
    source, joined = x.builder.wrap(op.operands[0]), []
    for i, (own, line) in enumerate(zip(inner, lines, strict=True)):
        is_whole = own.axis == i and source.shape[i] == x.shape[i]
        if not is_whole and not (line.axis == i and shape[i] == x.shape[i] and own.steps == {i: ONE}):
            return None
        joined.append(line if is_whole else own)
    return source, joined


def make_attribute(value: object) -> ir.Attribute:
    match value:
        case ir.Attribute():
            return value
        case str():
            return ir.StringAttr.get(value)
        case int():
            return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), int(value))
        case dict():
            return ir.StringAttr.get(json.dumps(value))
        case list() | tuple() | range():
            return mlir.integers(value)
    raise TypeError(f"{value!r} is no attribute")


_SIZES_ARE_VARIADIC_FROM = {
    "ss.size": 0,
    "ss.receive": 0,
    "ss.argument": 1,
    "ss.broadcast": 1,
    "ss.rearrange": 1,
    "ss.slice": 1,
    "ss.window": 1,
    "ss.coordinate": 1,
    "ss.cast": 1,
    "ss.update": 2,
}
_VARIADIC = {"ss.map", "ss.gather", "ss.claim", "ss.range_check", "ss.extern", "ss.report"}
# Types refer to a symbol by its name, which is no SSA use, so it too must not be erased.
_EFFECTS = {"ss.symbol", "ss.claim", "ss.range_check", "ss.store", "ss.extern", "ss.report", "ss.receive"}


class Builder:
    """Emits ops at the current insertion point and location."""

    def __init__(self, is_for_gpu: bool = False, is_for_nan_checks: bool = False) -> None:
        self.is_for_gpu, self.is_for_nan_checks = is_for_gpu, is_for_nan_checks
        self.symbols: dict[Symbol, ir.Value] = {}

    @staticmethod
    def resume(function: ir.OpView) -> Builder:
        """A builder for adding to a function that is already built."""
        g = Builder()
        g.symbols = {ops.symbol_of(op): op.results[0] for op in mlir.walk(function) if "symbol" in op.attributes}
        return g

    @property
    def position(self) -> str:
        """The `file:line:column` of the ops that are being emitted."""
        return "{}:{}:{}".format(*mlir.positions(mlir.current_location())[0])

    def wrap(self, value: ir.Value) -> Value:
        return Value(self, value, ops.from_mlir(value.type))

    def function(
        self, name: str, generics: Sequence[str], run: Callable[[Value, list[Size]], Sequence[Value]]
    ) -> ir.OpView:
        """Builds `name(value_checks, *generics)`. Its other arguments are read by `argument`."""
        inputs = [mlir.element_type(DType.BOOL), *[ir.IndexType.get()] * len(generics)]
        function = mlir.new_function(name, inputs)
        with ir.InsertionPoint(mlir.body(function)):
            flag, *values = mlir.body(function).arguments
            symbols = [self.symbol(generic, value) for generic, value in zip(generics, values, strict=True)]
            results = [value.ir for value in run(Value(self, flag, ScalarType(Kind.BOOL)), symbols)]
        mlir.finish_function(function, results)
        return function

    def create(self, name: str, results: Sequence[ir.Type], operands: Sequence[Any], **options: object) -> ir.OpView:
        values = [self.value(v).ir if isinstance(v, Operand) else v for v in operands]
        attributes = {key: make_attribute(value) for key, value in options.items()}
        if name in _VARIADIC:
            segments = [int(i < len(values)) for i in range(ops.MAX_OPERANDS)]
            attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get(segments)
        elif (fixed := _SIZES_ARE_VARIADIC_FROM.get(name, 0)) > 0:
            attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([1] * fixed + [len(values) - fixed])
        elif name in _SIZES_ARE_VARIADIC_FROM:
            attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([len(values)])
        if name in _EFFECTS:
            attributes["effects"] = ir.UnitAttr.get()
        return mlir.create(name, results, values, 0, **attributes)

    def emit(self, name: str, result: TensorType | ScalarType, operands: Sequence[Operand], **options: object) -> Value:
        return Value(self, self.create(name, [ops.to_mlir(result)], operands, **options).result, result)

    def _new_symbol(self, hint: str) -> Symbol:
        """Symbols are read back as Python names, so each gets a plain and unused one."""
        stem = hint if hint.isascii() and hint.isidentifier() and len(hint) == 1 else "n"
        names = (stem + (str(i) if i else "") for i in range(len(self.symbols) + 1))
        return next(Symbol(name) for name in names if Symbol(name) not in self.symbols)

    def symbol(self, hint: str, value: ir.Value) -> Size:
        symbol = self._new_symbol(hint)
        op = self.create("ss.symbol", [ir.IndexType.get()], [value], symbol=symbol.name)
        self.symbols[symbol] = op.result
        return Size.of(symbol)

    def value(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, Size):
            symbols = [self.symbols[symbol] for symbol in operand.symbols()]
            op = self.create("ss.size", [ir.IndexType.get()], symbols, expression=str(operand))
            return Value(self, op.result, ScalarType(Kind.INT, operand))
        type_ = ScalarType(
            Kind.BOOL if isinstance(operand, bool) else Kind.INT if isinstance(operand, int) else Kind.FLOAT
        )
        return Value(self, mlir.constant(operand, ops.to_mlir(type_)), type_)

    def argument(self, slot: Size, type_: TensorType | ScalarType, **options: object) -> Value:
        shape = type_.shape if isinstance(type_, TensorType) else ()
        return self.emit("ss.argument", type_, [slot, *shape], **options)

    def map(self, function: str, *operands: Operand) -> Value:
        """Tensors have one dtype, a condition aside, and scalars take that dtype."""
        values = [self.value(operand) for operand in operands]
        dtype = operand_dtype(function, [value.type for value in values])
        result = DType.BOOL if FUNCTIONS[function].gives_bool else DType.I64 if function == "ordered_bits" else dtype
        tensors = [value for value in values if isinstance(value.type, TensorType)]
        if not tensors:
            return self.emit("ss.map", ScalarType(result.kind), values, function=function)
        columns = zip(*(value.axes for value in tensors), strict=True)
        type_ = TensorType(result, tuple(next((a for a in axes if a.size != 1), axes[0]) for axes in columns))
        values = [value.fit(type_.shape) if value in tensors else value for value in values]
        return self.emit("ss.map", type_, values, function=function)

    def where(self, condition: Operand, a: Operand, b: Operand) -> Value:
        return self.map("where", condition, a, b)

    def broadcast(self, source: Operand, shape: Sequence[Size], dtype: DType | None = None) -> Value:
        value = self.value(source)
        if isinstance(value.type, TensorType):
            value = value.fit(shape)
            if value.shape == tuple(shape):
                return value
        return self.emit("ss.broadcast", TensorType.of(dtype or value.dtype, shape), [value, *shape])

    def iota(self, size: Size, axis: int = 0, rank: int = 1) -> Value:
        return self.emit("ss.iota", TensorType.of(DType.I64, [size]), [size]).align([axis], rank)

    def positions(self, shape: Sequence[Size]) -> Value:
        """A tensor of at least one axis, whose elements hold their own positions in row-major order."""
        position = self.iota(shape[0], 0, len(shape))
        for axis, size in enumerate(shape[1:], 1):
            position = position * size + self.iota(size, axis, len(shape))
        return position

    def indices(self, line: Line, shape: Sequence[Size], value: Callable[[Size], Value] | None = None) -> Value:
        """A line as an index tensor that broadcasts to `shape`. `value` gives each of its sizes."""
        value, rank = value or self.value, len(shape)
        index = self.broadcast(0, [ONE] * rank) + value(line.start)
        for axis, step in line.steps.items():
            index = index + self.iota(shape[axis], axis, rank) * value(step)
        return index

    def places(self, lines: Sequence[Line], source: Sequence[Size], shape: Sequence[Size]) -> list[int | Value]:
        """The lines of a window of the shape `shape`, as `Value.gather` takes them."""
        return [
            line.axis if line.axis is not None and shape[line.axis] == size else self.indices(line, shape)
            for line, size in zip(lines, source, strict=True)
        ]

    def contract(
        self, a: Value, left: Sequence[Hashable], b: Value, right: Sequence[Hashable], out: Sequence[Hashable]
    ) -> Value:
        """Sums products in the working dtype, and leaves the result in it."""
        axes = dict(zip(right, b.axes, strict=True)) | dict(zip(left, a.axes, strict=True))
        labels = list(dict.fromkeys([*out, *left, *right]))
        return self.emit(
            "ss.contract",
            TensorType(a.dtype.working, tuple(axes[label] for label in out)),
            [a, b.cast([axes[label].size for label in right])],
            left_labels=[labels.index(label) for label in left],
            right_labels=[labels.index(label) for label in right],
        )

    def compact(self, mask: Value) -> Value:
        """The row-major positions at which `mask` is true."""
        symbol, flat = self._new_symbol("k"), mask.regroup([range(mask.rank)])
        type_ = TensorType.of(DType.I64, [Size.of(symbol)])
        op = self.create("ss.compact", [ir.IndexType.get(), ops.to_mlir(type_)], [flat], symbol=symbol.name)
        self.symbols[symbol] = op.results[0]
        return Value(self, op.results[1], type_)

    def claim(self, condition: Value, values: Sequence[Operand], site: dict[str, Any]) -> None:
        self.create("ss.claim", [], [condition, *values], site=site)

    def conform(self, value: Value, type_: TensorType | ScalarType) -> Value:
        """`value` with exactly the MLIR type of `type_`, as a loop or a branch needs."""
        if value.ir.type == ops.to_mlir(type_):
            return value
        if isinstance(type_, ScalarType):
            return self.emit("ss.map", ScalarType(type_.kind), [value], function="convert")
        return self.emit("ss.cast", type_, [value, *type_.shape])

    def loop(
        self,
        hint: str,
        count: Size,
        initial: Sequence[Value],
        step: Callable[[Size, list[Value]], Sequence[Value]],
        **flags: bool,
    ) -> list[Value]:
        """An `scf.for`. With `breaks`, it ends once its last value is true; `independent` steps share nothing."""
        types = [_carried(value.type) for value in initial]
        start = [self.conform(value, type_).ir for value, type_ in zip(initial, types, strict=True)]
        zero, one = (mlir.constant(n, ir.IndexType.get()) for n in (0, 1))
        loop = mlir.new_for(zero, self.value(count).ir, one, start)
        for flag in (flag for flag, on in flags.items() if on):
            loop.attributes[flag] = ir.UnitAttr.get()
        with ir.InsertionPoint(mlir.body(loop)):
            values = step(self.symbol(hint, mlir.counter(loop)), list(map(self.wrap, mlir.carried(loop))))
            mlir.yield_([self.conform(value, type_).ir for value, type_ in zip(values, types, strict=True)])
        return list(map(self.wrap, loop.results))

    def branch(
        self, condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        if isinstance(condition.type, TensorType):
            condition = self.emit("ss.read", ScalarType(Kind.BOOL), [condition])
        # The result types are known only once a branch is built, so the blocks start in a draft.
        draft = mlir.new_if(condition.ir)
        types: list[TensorType | ScalarType] | None = None
        for block, build in zip(mlir.blocks(draft), (then, otherwise), strict=True):
            with ir.InsertionPoint(block):
                values = build()
                types = [_carried(value.type) for value in values] if types is None else types
                mlir.yield_([self.conform(value, type_).ir for value, type_ in zip(values, types, strict=True)])
        assert types is not None
        final = mlir.create("scf.if", [ops.to_mlir(type_) for type_ in types], [condition.ir], regions=2)
        for block, region in zip(mlir.blocks(draft), final.regions, strict=True):
            block.append_to(region)
        draft.erase()
        return list(map(self.wrap, final.results))


def _carried(type_: TensorType | ScalarType) -> TensorType | ScalarType:
    return replace(type_, domain=None) if isinstance(type_, TensorType) else ScalarType(type_.kind)


def operand_dtype(function: str, types: Sequence[TensorType | ScalarType]) -> DType:
    """The dtype that `ss.map` takes its operands as."""
    types = types[function == "where" :]
    tensors = [type_ for type_ in types if isinstance(type_, TensorType)]
    return max((type_.dtype for type_ in tensors or types), key=lambda dtype: dtype.kind)
