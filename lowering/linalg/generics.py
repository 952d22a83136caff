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
from shapescript.dialect.sizes import CALLS, ONE, ZERO, Size, Symbol
from shapescript.dialect.types import DType
from shapescript.lowering.linalg.shapes import Shapes

Map = tuple[int, ...]
Input = tuple[ir.Value, Map]
WINDOW = "ss.window"  # marks a generic that only reads a tensor at affine places, all of which are inside it
PROLOGUE = "ss.prologue"  # marks a contraction that computes its right operand as it reads it
IN_STRIPS = "ss.in_strips"  # marks a contraction whose right operand has been packed by `cpu/strips.py`
OF_INTEGERS = "ss.of_integers"  # marks a contraction that widens both of its operands to i32 as it reads them
CASTS, INTEGER_CASTS = ("arith.extf",), ("arith.extsi", "arith.extui")
LINEAR = {"arith.addi": "+", "arith.subi": "-", "arith.muli": "*"}
_COMBINERS = {
    **dict.fromkeys(("arith.addf", "arith.addi"), "add"),
    **dict.fromkeys(("arith.mulf", "arith.muli"), "mul"),
    **dict.fromkeys(("arith.maximumf", "arith.maxsi"), "max"),
    **dict.fromkeys(("arith.minimumf", "arith.minsi"), "min"),
}
_EXPENSIVE = {f"math.{name}" for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "powf", "sqrt")}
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


def cost_of(body: Sequence[ir.OpView]) -> int:
    """Roughly the instructions that one element takes."""
    names = [inner.name for op in body for inner in mlir.walk(op)]
    return sum(16 if name in _EXPENSIVE else 4 if "div" in name else name not in _FREE for name in names)


def loop_symbol(loop: int) -> Symbol:
    return Symbol(f"loop{loop}")


@dataclass(frozen=True)
class Read:
    """An element that a body reads at a place that is linear in the loops: an input's, or a stencil's."""

    element: ir.Value
    tensor: ir.Value
    starts: tuple[Size, ...]
    steps: tuple[dict[int, Size], ...]  # for each dimension, how far each loop moves along it

    @property
    def loops(self) -> set[int]:
        return {loop for steps in self.steps for loop in steps}


@dataclass(frozen=True)
class Factor:
    """One side of a contraction's product. It is an element of a tensor, or a prologue computes it from some."""

    element: ir.Value  # before it is widened for the product
    reads: tuple[Read, ...]
    loops: frozenset[int]  # those that it changes along

    @property
    def has_prologue(self) -> bool:
        return [read.element for read in self.reads] != [self.element]


@dataclass(frozen=True)
class Contraction:
    """A generic that is a matrix product: `right` and the result share their last loop, which `left` lacks.

    Only `right` may have a prologue, which is how narrow weights are widened as they are read.
    """

    left: Factor
    right: Factor


class Generic:
    def __init__(self, op: ir.OpView, shapes: Shapes) -> None:
        self.op, self.block, self.shapes = op, mlir.body(op), shapes
        self.result: ir.Value = op.result
        self.rank: int = self.result.type.rank
        maps = [
            tuple(ir.AffineDimExpr(e).position for e in ir.AffineMapAttr(attribute).value.results)
            for attribute in mlir.array(op.attributes["indexing_maps"])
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
        return ir.ShapedType(self.result.type).element_type

    @cached_property
    def nested(self) -> list[ir.OpView]:
        return [inner for op in self.body for inner in mlir.walk(op)]

    @cached_property
    def gathered(self) -> list[ir.Value]:
        """The tensors that the body reads at computed places."""
        return [op.operands[0] for op in self.nested if op.name == "tensor.extract"]

    @cached_property
    def captured(self) -> list[ir.Value]:
        """What the body takes from outside itself: scalars, and the tensors that it gathers from."""
        own = {*self.block.arguments, *(result for inner in self.nested for result in inner.results)}
        used = self.value, *(value for inner in self.nested for value in inner.operands)
        return [value for value in used if value not in own]

    @cached_property
    def indexed_loops(self) -> set[int]:
        return {mlir.number(op, "dim") for op in self.nested if op.name == "linalg.index"}

    @cached_property
    def cost(self) -> int:
        """Less the ops on outer scalars alone, which are done once."""
        varying, ops = set(self.arguments), []
        for op in self.body:
            if op.name in ("linalg.index", "scf.if") or not varying.isdisjoint(op.operands):
                varying.add(op.result)
                ops.append(op)
        return cost_of(ops)

    def as_size(self, value: ir.Value) -> Size | None:
        """An integer of the body in terms of sizes and of `loop_symbol`s, if it is only arithmetic on those."""
        op = mlir.defining_op(value)
        if op is not None and op.name == "linalg.index":
            return Size.of(loop_symbol(mlir.number(op, "dim")))
        if op is not None and op.name == "arith.index_cast":
            return self.as_size(op.operands[0])
        if op is not None and op.name == "arith.constant":
            return self.shapes.read(value) if str(value.type) in ("i64", "index") else None
        if isinstance(value.type, ir.IndexType) and (op is None or op.operation.block != self.block):
            return self.shapes.read(value)
        if op is not None and op.name in LINEAR:
            a, b = map(self.as_size, op.operands)
            return None if a is None or b is None else CALLS[LINEAR[op.name]](a, b)
        return None

    def as_linear(self, size: Size | None) -> tuple[Size, dict[int, Size]] | None:
        """A size as its value where all loops are at 0, and what a step of each loop adds."""
        if size is None:
            return None
        loops = {loop: symbol for loop in range(len(self.extents)) if (symbol := loop_symbol(loop)) in size.symbols()}
        zeros = dict.fromkeys(loops.values(), ZERO)
        start = size.substitute(zeros)
        steps = {loop: size.substitute(zeros | {symbol: ONE}) - start for loop, symbol in loops.items()}
        return (start, steps) if sum((step * Size.of(loops[i]) for i, step in steps.items()), start) == size else None

    @cached_property
    def reads(self) -> list[Read]:
        """The inputs first."""
        pairs = zip(self.arguments, self.inputs, strict=True)
        found = [
            Read(element, value, (ZERO,) * len(map_), tuple({loop: ONE} for loop in map_))
            for element, (value, map_) in pairs
        ]
        for op in (op for op in self.body if op.name == "tensor.extract"):
            tensor, *place = op.operands
            if len(lines := [line for at in place if (line := self.as_linear(self.as_size(at)))]) == len(place):
                found.append(
                    Read(op.result, tensor, tuple(start for start, _ in lines), tuple(steps for _, steps in lines))
                )
        return found

    @cached_property
    def contraction(self) -> Contraction | None:
        multiply = mlir.defined_by(self.value, "arith.mulf", "arith.muli")
        if self.combiner != "add" or multiply is None or not self.rank:
            return None
        casts = INTEGER_CASTS if OF_INTEGERS in self.op.attributes else CASTS
        values = [v if (cast := mlir.defined_by(v, *casts)) is None else cast.operands[0] for v in multiply.operands]
        if len(factors := list(filter(None, map(self._factor, values)))) < 2:
            return None
        left, right = sorted(factors, key=lambda factor: self.rank - 1 in factor.loops)
        if left.has_prologue or (right.has_prologue and not self.has_prologue):
            return None
        has_rows = any(loop < self.rank for loop in left.loops - right.loops)
        shares_sums = set(range(self.rank, len(self.extents))) <= left.loops & right.loops
        return (
            Contraction(left, right) if has_rows and shares_sums and self.rank - 1 in right.loops - left.loops else None
        )

    @property
    def has_prologue(self) -> bool:
        return PROLOGUE in self.op.attributes

    @property
    def strip_width(self) -> int:
        """It is 0 unless the right operand lies in strips."""
        return mlir.number(self.op, IN_STRIPS) if IN_STRIPS in self.op.attributes else 0

    def _factor(self, element: ir.Value) -> Factor | None:
        """Gives None unless the element comes from at least one tensor, and only at linear places."""
        reads, wanted, loops = {read.element: read for read in self.reads}, {element}, set[int]()
        for op in reversed(self.body):
            if op.result in wanted and op.result not in reads:
                if op.name in ("tensor.extract", "scf.if"):
                    return None
                loops |= {mlir.number(op, "dim")} if op.name == "linalg.index" else set()
                wanted.update(op.operands)
        own = tuple(read for value, read in reads.items() if value in wanted)
        return Factor(element, own, frozenset(loops.union(*(read.loops for read in own)))) if own else None

    def replay(self, arguments: Sequence[ir.Value], index: Callable[[int], ir.Value]) -> ir.Value:
        """Emits the body again, without its combiner, on other elements and loop positions."""
        values = dict(zip(self.arguments, arguments, strict=True))
        for op in self.body:
            if op.name == "linalg.index":
                values[op.result] = index(mlir.number(op, "dim"))
                continue
            copy = op.operation.clone()
            for inner in mlir.walk(copy):
                for i, operand in enumerate(list(inner.operands)):
                    if operand in values:
                        inner.operands[i] = values[operand]
            values.update(zip(op.results, copy.results, strict=True))
        return values.get(self.value, self.value)

    def copy_hints(self, result: ir.Value) -> None:
        for name in (name for name in ("ss.tiles", PROLOGUE, OF_INTEGERS) if name in self.op.attributes):
            mlir.owner(result).attributes[name] = self.op.attributes[name]
