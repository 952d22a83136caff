"""Makes and reads `linalg.generic` ops of the one form that this compiler uses.

There is one result. Its dimensions are the first loops, in order, and any further loops are reduced.
Each input's map is a list of loops. A reduction's body ends by combining one value into the
accumulator, which starts from that function's identity.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch_mlir import ir

from shapescript.dialect import mlir, scalars
from shapescript.dialect.sizes import Size
from shapescript.dialect.types import DType
from shapescript.lowering.shapes import Shapes

Map = tuple[int, ...]
Input = tuple[ir.Value, Map]
CASTS = ("arith.extf",)
_COMBINERS = {
    **dict.fromkeys(("arith.addf", "arith.addi"), "add"),
    **dict.fromkeys(("arith.mulf", "arith.muli"), "mul"),
    **dict.fromkeys(("arith.maximumf", "arith.maxsi"), "max"),
    **dict.fromkeys(("arith.minimumf", "arith.minsi"), "min"),
}
_FREE = ("arith.constant", "arith.index_cast", "linalg.index", "linalg.yield", "scf.yield")


def accumulator_dtype(element: ir.Type) -> DType:
    return DType[str(element).upper()]


def loop_index(loop: int) -> ir.Value:
    return mlir.create(
        "linalg.index", [ir.IndexType.get()], dim=ir.IntegerAttr.get(ir.IntegerType.get_signless(64), loop)
    ).result


def make_generic(
    shapes: Shapes,
    extents: Sequence[Size],
    inputs: Sequence[Input],
    element: ir.Type,
    compute: Callable[..., ir.Value],
    rank: int | None = None,
    combiner: str | None = None,
) -> ir.Value:
    """`compute` takes an element of each input. With a `combiner`, the loops from `rank` on are reduced."""
    rank, inputs, count = len(extents) if rank is None else rank, list(inputs), len(inputs)
    if unseen := tuple(loop for loop in range(rank, len(extents)) if not any(loop in map_ for _, map_ in inputs)):
        inputs.append(
            (shapes.empty([extents[loop] for loop in unseen], element), unseen)
        )  # only to give these loops a size
    start = shapes.empty(extents[:rank], element)
    if combiner:
        identity = mlir.constant(scalars.identity(combiner, accumulator_dtype(element)), element)
        fill = mlir.create(
            "linalg.fill", [start.type], [identity, start], 1, operandSegmentSizes=ir.DenseI32ArrayAttr.get([1, 1])
        )
        with ir.InsertionPoint(block := fill.regions[0].blocks.append(element, element)):
            mlir.create("linalg.yield", [], [block.arguments[0]])
        start = fill.result
    maps = [*(map_ for _, map_ in inputs), range(rank)]
    kinds = [ir.Attribute.parse(f"#linalg.iterator_type<{kind}>") for kind in ("parallel", "reduction")]
    op = mlir.create(
        "linalg.generic",
        [start.type],
        [*(value for value, _ in inputs), start],
        regions=1,
        indexing_maps=ir.ArrayAttr.get(
            [
                ir.AffineMapAttr.get(ir.AffineMap.get(len(extents), 0, [ir.AffineDimExpr.get(i) for i in m]))
                for m in maps
            ]
        ),
        iterator_types=ir.ArrayAttr.get([kinds[loop >= rank] for loop in range(len(extents))]),
        operandSegmentSizes=ir.DenseI32ArrayAttr.get([len(inputs), 1]),
    )
    block = op.regions[0].blocks.append(*(value.type.element_type for value in op.operands))
    with ir.InsertionPoint(block):
        arguments = list(block.arguments)
        value = compute(*arguments[:count])
        if combiner:
            value = scalars.FUNCTIONS[combiner].emit(accumulator_dtype(element), arguments[-1], value)
        mlir.create("linalg.yield", [], [value])
    return op.result


def make_copy(shapes: Shapes, tensor: ir.Value, shape: Sequence[Size]) -> ir.Value:
    return make_generic(shapes, shape, [(tensor, tuple(range(len(shape))))], tensor.type.element_type, lambda x: x)


@dataclass(frozen=True)
class Product:
    """A generic that is a matrix product: input `right` and the result share their last loop, which `left` lacks."""

    left: int
    right: int


class Generic:
    def __init__(self, op: ir.OpView, shapes: Shapes) -> None:
        self.op, self.result, self.block = op, op.result, mlir.body(op)
        self.rank: int = self.result.type.rank
        maps = [
            tuple(ir.AffineDimExpr(e).position for e in attribute.value.results)
            for attribute in op.attributes["indexing_maps"]
        ]
        operands = list(zip(op.operands, maps, strict=True))
        sized = {loop: size for value, map_ in operands for loop, size in zip(map_, shapes.of(value), strict=True)}
        self.extents = tuple(sized[loop] for loop in range(len(sized)))
        used = [i for i, argument in enumerate(list(self.block.arguments)[:-1]) if mlir.is_used(argument)]
        self.inputs: list[Input] = [operands[i] for i in used]
        self.arguments: list[ir.Value] = [self.block.arguments[i] for i in used]
        self.body: list[ir.OpView] = list(self.block.operations)
        self.value: ir.Value = self.body.pop().operands[0]
        self.combiner: str | None = None
        if self.rank < len(self.extents):
            last = self.body.pop()
            self.combiner = _COMBINERS[last.name]
            self.value = next(v for v in last.operands if v != self.block.arguments[len(operands) - 1])

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.extents[: self.rank]

    @property
    def element(self) -> ir.Type:
        return self.result.type.element_type

    @cached_property
    def nested(self) -> list[ir.OpView]:
        return [inner for op in self.body for inner in mlir.walk(op)]

    @cached_property
    def gathered(self) -> list[ir.Value]:
        """The tensors that the body reads at computed places."""
        return [op.operands[0] for op in self.nested if op.name == "tensor.extract"]

    @cached_property
    def indexed_loops(self) -> set[int]:
        return {op.attributes["dim"].value for op in self.nested if op.name == "linalg.index"}

    @cached_property
    def cost(self) -> int:
        """Roughly the instructions that one element takes."""
        return sum(
            16 if op.name.startswith("math.") else 4 if "div" in op.name else op.name not in _FREE for op in self.nested
        )

    @cached_property
    def product(self) -> Product | None:
        multiply = mlir.defined_by(self.value, "arith.mulf", "arith.muli")
        if self.combiner != "add" or multiply is None or len(self.inputs) != 2 or not self.rank:
            return None
        factors = [v if (cast := mlir.defined_by(v, *CASTS)) is None else cast.operands[0] for v in multiply.operands]
        if set(factors) != set(self.arguments):
            return None
        right = int(self.rank - 1 in self.inputs[1][1])
        left_map, right_map = self.inputs[1 - right][1], self.inputs[right][1]
        has_rows = any(loop < self.rank and loop not in right_map for loop in left_map)
        shares_sums = all(loop in left_map and loop in right_map for loop in range(self.rank, len(self.extents)))
        return (
            Product(1 - right, right)
            if has_rows and shares_sums and self.rank - 1 in set(right_map) - set(left_map)
            else None
        )

    def replay(self, arguments: Sequence[ir.Value], index: Callable[[int], ir.Value]) -> ir.Value:
        """Emits the body again, without its combiner, on other elements and loop positions."""
        values = dict(zip(self.arguments, arguments, strict=True))
        for op in self.body:
            if op.name == "linalg.index":
                values[op.result] = index(op.attributes["dim"].value)
                continue
            copy = op.operation.clone()
            for inner in mlir.walk(copy):
                for i, operand in enumerate(list(inner.operands)):
                    if operand in values:
                        inner.operands[i] = values[operand]
            values.update(zip(op.results, copy.results, strict=True))
        return values.get(self.value, self.value)

    def copy_hints(self, result: ir.Value) -> None:
        if "ss.tiles" in self.op.attributes:
            result.owner.attributes["ss.tiles"] = self.op.attributes["ss.tiles"]
