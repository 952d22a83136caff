"""The batching rule of each op: what it becomes when some of its operands have one more axis, in front.

The new axis stands for the steps of a loop. A size that depends on the loop's counter cannot be the size of an axis,
but it can be a place that an op reads, and it then becomes a step of a window or an index tensor.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from torch_mlir import ir

from shapescript.dialect import mlir, ops, sizes
from shapescript.dialect.builder import Builder, Value, make_attribute, operand_dtype
from shapescript.dialect.lines import Line
from shapescript.dialect.sizes import ONE, ZERO, Size, Symbol
from shapescript.dialect.types import DType, TensorType

BATCHABLE = (
    *("ss.symbol", "ss.size", "ss.map", "ss.broadcast", "ss.reduce", "ss.contract", "ss.rearrange", "ss.cast"),
    *("ss.slice", "ss.window", "ss.gather", "ss.update", "ss.scatter", "ss.scan", "ss.sort", "scf.if"),
)


class Batcher:
    """The method `map` gives `ss.map` its new axis, and so on. A scalar that varies becomes a tensor of rank 1."""

    def __init__(self, g: Builder, counter: Symbol, count: Size, varying: set[ir.Value]) -> None:
        self.g, self.counter, self.count, self.varying = g, counter, count, varying
        self.pads_gathers = False  # whether an index may be out of range, as the checks come only afterwards
        self.batched: dict[ir.Value, Value] = {}
        self.symbols: dict[Symbol, Value] = {}  # the others that vary, such as an index that may count from the end

    def run(self, body: Sequence[ir.OpView]) -> None:
        for op in body:
            if self.varying.isdisjoint(op.results):
                if self.pads_gathers:
                    for gather in (inner for inner in mlir.walk(op) if inner.name in ("ss.gather", "ss.window")):
                        gather.attributes["padded"] = make_attribute(True)
                ir.InsertionPoint.current.insert(op.detach_from_parent())
                continue
            with op.location:
                results = self.branch(op) if op.name == "scf.if" else [getattr(self, op.name.removeprefix("ss."))(op)]
            self.batched |= zip(op.results, results, strict=True)

    def is_padded(self, op: ir.OpView) -> bool:
        return self.pads_gathers or bool(mlir.number(op, "padded"))

    def claim_at_first_failure(self, claims: Sequence[ir.OpView]) -> None:
        """Finds the first step at which any claim fails, or else the last, and makes the claims of only that step."""
        if not claims:
            return
        hold = functools.reduce(operator.and_, (self.operand(op.operands[0]) for op in claims))
        step = self.g.where(hold, self.count - 1, self.g.iota(self.count)).reduce("min", [0])
        for op in claims:
            with op.location:
                holds, *values = (self.at_step(x, step) for x in op.operands)
                holds |= self.g.value(self.count) < 1
                self.g.create("ss.claim", [], [holds, *values], site=op.attributes["site"])

    def at_step(self, value: ir.Value, step: Value) -> Value:
        if value not in self.batched:
            return self.g.wrap(value)
        return self.g.broadcast(self.batched[value], [self.count]).take(0, step, padded=True).squeeze([0])

    def varies(self, size: Size) -> bool:
        return any(symbol == self.counter or symbol in self.symbols for symbol in size.symbols())

    def operand(self, value: ir.Value) -> Value:
        """A tensor with the new axis, which has size 1 if it does not vary."""
        own = self.batched.get(value) or self.g.wrap(value)
        return (
            own
            if value in self.batched or not isinstance(own.type, TensorType)
            else own.align(range(1, own.rank + 1), own.rank + 1)
        )

    def shape(self, op: ir.OpView) -> list[Size]:
        return [self.count, *ops.tensor_type(op.result).shape]

    def each(self, size: Size, rank: int = 1) -> Value:
        """A size's value at every step."""

        def atom(item: sizes.Atom) -> Value | None:
            if not self.varies(Size.of(item)):
                return self.g.value(Size.of(item))
            if not isinstance(item, Symbol):
                return None
            return self.symbols[item].align([0], rank) if item in self.symbols else self.g.iota(self.count, 0, rank)

        names = {"+": "add", "*": "mul", "//": "floordiv"}
        return size.fold(self.g.value, atom, lambda function, a, b: self.g.map(names.get(function, function), a, b))

    def branch(self, op: ir.OpView) -> list[Value]:
        """All steps take the same side."""

        def side(block: ir.Block) -> list[Value]:
            *body, last = block.operations
            self.run(body)
            return [self.g.broadcast(self.operand(v), [self.count, *self.g.wrap(v).shape]) for v in last.operands]

        then, otherwise = mlir.blocks(op)
        return self.g.branch(self.g.wrap(op.operands[0]), lambda: side(then), lambda: side(otherwise))

    def symbol(self, op: ir.OpView) -> Value:
        return self.symbols.setdefault(ops.symbol_of(op), self.batched[op.operands[0]])

    def size(self, op: ir.OpView) -> Value:
        return self.each(ops.size_of(op.result))

    def spread(self, value: ir.Value, rank: int, dtype: DType) -> Value:
        """An operand of an elementwise op. A scalar that varies takes the dtype that it would have taken."""
        x = self.operand(value)
        return x.align([0], rank).to(dtype) if value in self.batched and not isinstance(value.type, ops.Tensor) else x

    def map(self, op: ir.OpView) -> Value:
        function, result = mlir.text(op, "function"), ops.from_mlir(op.result.type)
        rank = 1 + (result.rank if isinstance(result, TensorType) else 0)
        if function == "convert":
            return self.operand(op.operands[0]).to(result.dtype)
        dtype = operand_dtype(function, [ops.from_mlir(value.type) for value in op.operands])
        dtypes = [DType.BOOL if function == "where" and i == 0 else dtype for i in range(len(op.operands))]
        operands = [self.spread(value, rank, own) for value, own in zip(op.operands, dtypes, strict=True)]
        if not any(isinstance(x.type, TensorType) for x in operands[function == "where" :]):
            operands[1] = self.g.broadcast(operands[1], [ONE] * rank, dtype)
        return self.g.map(function, *operands)

    def broadcast(self, op: ir.OpView) -> Value:
        shape = self.shape(op)
        return self.g.broadcast(self.spread(op.operands[0], len(shape), ops.tensor_type(op.result).dtype), shape)

    def reduce(self, op: ir.OpView) -> Value:
        return self.batched[op.operands[0]].reduce(
            mlir.text(op, "function"), [axis + 1 for axis in mlir.numbers(op, "axes")]
        )

    def contract(self, op: ir.OpView) -> Value:
        (a, left), (b, right) = (
            (self.batched.get(value) or self.g.wrap(value), [-1] * (value in self.batched) + mlir.numbers(op, name))
            for value, name in zip(op.operands, ("left_labels", "right_labels"), strict=True)
        )
        return self.g.contract(a, left, b, right, range(-1, ops.tensor_type(op.result).rank))

    def rearrange(self, op: ir.OpView) -> Value:
        source, result, factors = ops.pattern_of(op)
        return self.batched[op.operands[0]].rearrange([[-1], *source], [[-1], *result], factors | {-1: self.count})

    def cast(self, op: ir.OpView) -> Value:
        return self.batched[op.operands[0]].cast(self.shape(op))

    def slice(self, op: ir.OpView) -> Value:
        source, shape, steps = op.operands[0], self.shape(op), mlir.numbers(op, "steps")
        x, starts, lengths = (
            self.batched.get(source) or self.g.wrap(source),
            [ops.size_of(v) for v in op.operands[1 : len(shape)]],
            shape[1:],
        )
        moving = [i for i, start in enumerate(starts) if self.varies(start)]
        if not moving:
            return x.slice([ZERO, *starts], shape, [1, *steps])
        line = starts[moving[0]].linear(self.counter)
        if (
            source not in self.batched
            and len(moving) == 1
            and lengths[moving[0]] == 1
            and line
            and not self.varies(line[1])
            and (line[0].literal or 0) > 0
        ):
            # One element at each step is a strided view.
            axis = moving[0]
            starts[axis], lengths[axis], steps[axis] = line[1], self.count, line[0].literal or 1
            return x.slice(starts, lengths, steps).regroup([[axis], *([i] * (i != axis) for i in range(x.rank))])
        return self.window(op)

    def window(self, op: ir.OpView) -> Value:
        """A start that is linear in the counter becomes one more step of the map."""
        source, shape = op.operands[0], self.shape(op)
        x, padded = self.batched.get(source) or self.g.wrap(source), op.name == "ss.window" and self.is_padded(op)
        lines = [*[Line.along(0)] * (source in self.batched), *map(self.with_counter, ops.lines_of(op))]
        if not any(self.varies(size) for line in lines for size in (line.start, *line.steps.values())):
            return x.window(lines, shape, padded)
        places = [
            line.axis
            if line.axis is not None and shape[line.axis] == size
            else self.g.indices(line, shape, lambda part: self.each(part, len(shape)))
            for line, size in zip(lines, x.shape, strict=True)
        ]
        return x.gather(places, shape, padded)

    def with_counter(self, line: Line) -> Line:
        step, start = line.start.linear(self.counter) or (ZERO, line.start)
        return Line(ZERO, line.moved(lambda axis: axis + 1).steps) + Line.along(0, start, step)

    def gather(self, op: ir.OpView) -> Value:
        source, indices = op.operands[0], iter(op.operands[1:])
        places: list[int | Value] = [
            self.operand(next(indices)) if i < 0 else i + 1 for i in mlir.numbers(op, "follows")
        ]
        x = self.batched.get(source) or self.g.wrap(source)
        return x.gather([0] * (source in self.batched) + places, self.shape(op), self.is_padded(op))

    def whole(self, value: ir.Value) -> Value:
        """A tensor with the new axis at its full size."""
        return self.g.broadcast(self.operand(value), [self.count, *ops.tensor_type(value).shape])

    def update(self, op: ir.OpView) -> Value:
        starts, steps = [ops.size_of(value) for value in op.operands[2:]], mlir.numbers(op, "steps")
        return self.whole(op.operands[0]).update(self.whole(op.operands[1]), [ZERO, *starts], [1, *steps])

    def along_rows(self, op: ir.OpView, *rest: Value) -> Value:
        """An op that treats its rows alike takes those of all steps as one tensor."""
        x = self.whole(op.operands[0])
        groups = [[0, 1], *([i] for i in range(2, x.rank))]
        flat, options = x.regroup(groups), {name: op.attributes[name] for name in op.attributes}
        type_ = TensorType.of(x.dtype, flat.shape)
        return self.g.emit(op.name, type_, [flat, *rest], **options).ungroup(groups, x.shape)

    def scan(self, op: ir.OpView) -> Value:
        return self.along_rows(op)

    def sort(self, op: ir.OpView) -> Value:
        return self.along_rows(op, self.g.wrap(op.operands[1]))

    def scatter(self, op: ir.OpView) -> Value:
        ids, rows = map(self.whole, op.operands[1:])
        height = ops.tensor_type(op.result).shape[0]
        ids = self.g.where((ids >= 0) & (ids < height), ids + self.g.iota(self.count, 0, 2) * height, -1)
        return self.along_rows(op, ids.regroup([[0, 1]]), rows.regroup([[0, 1], [2]]))
