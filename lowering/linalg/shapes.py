"""Moves between the size algebra and linalg's SSA `index` values, and makes tensor views.

Linalg forgets that two dynamic sizes are equal. But every tensor here traces back to ops that
take their sizes as operands, so its shape can be read back into the algebra.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from shapescript.dialect import mlir, sizes
from shapescript.dialect.scalars import op as scalar_op
from shapescript.dialect.sizes import ONE, ZERO, Size, Symbol

VIEWS = ("tensor.extract_slice", "tensor.expand_shape", "tensor.collapse_shape")
_OPS = {
    "+": "arith.addi",
    "-": "arith.subi",
    "*": "arith.muli",
    "//": "arith.floordivsi",
    "min": "arith.minsi",
    "max": "arith.maxsi",
}
_FUNCTIONS = {name: sizes.CALLS[function] for function, name in _OPS.items()}


def is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def element_bytes(element: ir.Type) -> int:
    return max(mlir.width(element) // 8, 1)


def is_static(size: Size) -> bool:
    """A literal 0 is written as dynamic: MLIR rejects even an empty slice of a static one."""
    return bool(size.literal)


def tensor_type(shape: Sequence[Size], element: ir.Type) -> ir.Type:
    dynamic = ir.ShapedType.get_dynamic_size()
    return ir.RankedTensorType.get([size.literal or dynamic for size in shape], element)


def root_of(value: ir.Value) -> ir.Value:
    """The tensor that a chain of views starts from."""
    while (op := mlir.defined_by(value, *VIEWS)) is not None:
        value = op.operands[0]
    return value


def reassociation(op: ir.OpView) -> list[list[int]]:
    return [
        [ir.IntegerAttr(dim).value for dim in mlir.array(group)] for group in mlir.array(op.attributes["reassociation"])
    ]


def row_major(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(sizes.product(shape[i + 1 :]) for i in range(len(shape)))


def ravel(place: Sequence[Size], strides: Sequence[Size]) -> Size:
    return sum((at * stride for at, stride in zip(place, strides, strict=True)), ZERO)


@dataclass(frozen=True)
class Window:
    starts: Sequence[Size]
    lengths: Sequence[Size]
    steps: Sequence[int]


@dataclass(frozen=True)
class Layout:
    """Where a tensor's elements lie in the buffer of `root`, counted in elements."""

    root: ir.Value
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = ZERO

    @property
    def is_dense(self) -> bool:
        return all(
            size == 1 or a == b for size, a, b in zip(self.shape, self.strides, row_major(self.shape), strict=True)
        )

    def squeezed(self, shape: Sequence[Size]) -> Layout:
        """Without the dimensions of size 1 that `shape` lacks."""
        own, strides = list(zip(self.shape, self.strides, strict=True)), list[Size]()
        for size in reversed(shape):
            while size != 1 and own[-1][0] == 1:
                own.pop()
            strides.append(own.pop()[1])
        return Layout(self.root, tuple(shape), tuple(strides[::-1]), self.offset)

    def window(self, window: Window) -> Layout:
        offset = self.offset + ravel(window.starts, self.strides)
        return Layout(
            self.root,
            tuple(window.lengths),
            tuple(a * b for a, b in zip(self.strides, window.steps, strict=True)),
            offset,
        )

    def regrouped(self, view: ir.OpView, shape: Sequence[Size]) -> Layout:
        """Gives the layout after a `tensor.expand_shape` or a `tensor.collapse_shape` to `shape`."""
        groups = reassociation(view)
        if not self.shape:
            strides = list(row_major(shape))
        elif view.name == "tensor.expand_shape":
            pairs = zip(self.strides, groups, strict=True)
            strides = [stride * inner for stride, group in pairs for inner in row_major([shape[i] for i in group])]
        else:
            strides = [next((self.strides[i] for i in group[::-1] if self.shape[i] != 1), ONE) for group in groups]
        return Layout(self.root, tuple(shape), tuple(strides), self.offset)


class Shapes:
    """An `index` value that is not arithmetic on others is a symbol."""

    def __init__(self) -> None:
        self.values: dict[Symbol, ir.Value] = {}
        self._symbols: dict[ir.Value, Symbol] = {}

    def symbol(self, value: ir.Value, name: str | None = None) -> Size:
        if value not in self._symbols or name:
            self._symbols[value] = Symbol(name or f"s{len(self.values)}")
            self.values[self._symbols[value]] = value
        return Size.of(self._symbols[value])

    def read(self, value: ir.Value) -> Size:
        op = mlir.defining_op(value)
        if op is not None and op.name == "arith.constant":
            return Size.of(int(mlir.constant_value(value)))
        if op is not None and op.name in _FUNCTIONS:
            return _FUNCTIONS[op.name](*map(self.read, op.operands))
        return self.symbol(value)

    def emit(self, size: Size) -> ir.Value:
        return size.fold(
            lambda number: mlir.constant(number, ir.IndexType.get()),
            lambda atom: self.values[atom] if isinstance(atom, Symbol) else None,
            lambda function, a, b: scalar_op(_OPS[function], a, b),
        )

    def _mixed(self, static: Sequence[int], dynamic: Sequence[ir.Value]) -> list[Size]:
        rest, marker = iter(dynamic), ir.ShapedType.get_dynamic_size()
        return [self.read(next(rest)) if number == marker else Size.of(number) for number in static]

    def _split(self, values: Sequence[Size]) -> tuple[ir.Attribute, list[ir.Value]]:
        marker = ir.ShapedType.get_dynamic_size()
        static = mlir.integers([size.literal or marker for size in values])
        return static, [self.emit(size) for size in values if not is_static(size)]

    def window_of(self, op: ir.OpView) -> Window:
        starts, lengths = (
            self._mixed(mlir.numbers(op, f"static_{name}"), getattr(op, name)) for name in ("offsets", "sizes")
        )
        return Window(starts, lengths, mlir.numbers(op, "static_strides"))

    def of(self, value: ir.Value) -> tuple[Size, ...]:
        """A tensor's shape."""
        if value.type.has_static_shape:
            return tuple(Size.of(size) for size in value.type.shape)
        op = mlir.defining_op(value)
        if op is None:
            loop = mlir.owner(value)
            tensors = [v for v in mlir.arguments(mlir.body(loop)) if is_tensor(v)]
            return self.of([v for v in loop.operands if is_tensor(v)][tensors.index(value)])
        position = mlir.results(op).index(value)
        match op.name:
            case "tensor.empty" | "func.call":  # A call takes its result's sizes first.
                return tuple(self._mixed(value.type.shape, op.operands))
            case "tensor.extract_slice":
                return tuple(self.window_of(op).lengths)
            case "tensor.expand_shape":
                return tuple(self._mixed(mlir.numbers(op, "static_output_shape"), op.operands[1:]))
            case "tensor.collapse_shape":
                source = self.of(op.operands[0])
                return tuple(sizes.product(source[i] for i in group) for group in reassociation(op))
            case "tensor.insert_slice":
                return tuple(self.of(op.operands[1]))
            case "scf.if":
                return self.of(mlir.terminator(mlir.body(op)).operands[position])
        return self.of(op.operands[position - len(op.results)])

    def estimated_bytes(self, tensor: ir.Value) -> int:
        return sizes.estimate(sizes.product(self.of(tensor))) * element_bytes(tensor.type.element_type)

    def layout(self, value: ir.Value) -> Layout:
        """A tensor that is not a view is dense."""
        op, shape = mlir.defined_by(value, *VIEWS), self.of(value)
        if op is None:
            return Layout(value, shape, row_major(shape))
        source = self.layout(op.operands[0])
        if op.name != "tensor.extract_slice":
            return source.regrouped(op, shape)
        if "ss.cast" in op.attributes and source.is_dense:
            return Layout(source.root, shape, row_major(shape), source.offset)
        return source.window(self.window_of(op))

    def is_whole(self, value: ir.Value) -> bool:
        """Whether a tensor is all of its root's buffer, in order."""
        while (op := mlir.defined_by(value, *VIEWS)) is not None:
            if op.name == "tensor.extract_slice" and "ss.cast" not in op.attributes:
                return False
            value = op.operands[0]
        return True

    def empty(self, shape: Sequence[Size], element: ir.Type) -> ir.Value:
        return mlir.create("tensor.empty", [tensor_type(shape, element)], self._split(shape)[1]).result

    def windowed(self, name: str, results: Sequence[ir.Type], tensors: Sequence[ir.Value], window: Window) -> ir.OpView:
        """One of the `tensor` ops that take offsets, sizes and strides."""
        (static_starts, starts), (static_lengths, lengths) = self._split(window.starts), self._split(window.lengths)
        return mlir.create(
            name,
            results,
            [*tensors, *starts, *lengths],
            static_offsets=static_starts,
            static_sizes=static_lengths,
            static_strides=mlir.integers(window.steps),
            operandSegmentSizes=ir.DenseI32ArrayAttr.get([*[1] * len(tensors), len(starts), len(lengths), 0]),
        )

    def slice(self, tensor: ir.Value, window: Window, is_cast: bool = False) -> ir.Value:
        """A cast is the whole tensor, under other spellings of its sizes."""
        op = self.windowed(
            "tensor.extract_slice", [tensor_type(window.lengths, tensor.type.element_type)], [tensor], window
        )
        if is_cast:
            op.attributes["ss.cast"] = ir.UnitAttr.get()
        return op.result

    def regrouped(
        self, name: str, tensor: ir.Value, groups: Sequence[Sequence[int]], shape: Sequence[Size]
    ) -> ir.Value:
        """`tensor.expand_shape` or `tensor.collapse_shape`."""
        i64 = ir.IntegerType.get_signless(64)
        attributes: dict[str, ir.Attribute] = {
            "reassociation": ir.ArrayAttr.get(
                [ir.ArrayAttr.get([ir.IntegerAttr.get(i64, i) for i in g]) for g in groups]
            )
        }
        dynamic: list[ir.Value] = []
        if name == "tensor.expand_shape":
            attributes["static_output_shape"], dynamic = self._split(shape)
        return mlir.create(
            name, [tensor_type(shape, tensor.type.element_type)], [tensor, *dynamic], 0, **attributes
        ).result


def whole(shape: Sequence[Size]) -> Window:
    return Window([ZERO] * len(shape), shape, [1] * len(shape))
