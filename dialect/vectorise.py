"""Turns a comprehension's loop into ops on whole tensors.

The body is emitted once more, outside the loop, with a new first axis on every value that depends on
the counter. Inner comprehensions go first. A body that has a check, a loop or a size of its own
stays a loop, which is slower and just as right.
"""

from __future__ import annotations

import functools
import operator

from torch_mlir import ir

from shapescript.dialect import mlir, ops, sizes
from shapescript.dialect.builder import Builder, Value, operand_dtype
from shapescript.dialect.sizes import ONE, ZERO, Size, Symbol
from shapescript.dialect.types import DType, TensorType

_RULES = ("size", "map", "broadcast", "reduce", "contract", "rearrange", "cast", "slice", "gather")


def vectorise_comprehensions(module: ir.Module) -> None:
    for function in mlir.functions(module):
        g = Builder.resume(function)
        for loop in reversed([op for op in mlir.walk(function) if "independent" in op.attributes]):
            mlir.erase_dead_ops(loop.body)
            symbol, *body, update, _ = loop.body.operations
            if update.name == "ss.update" and _can_vectorise(
                counter := Symbol(ops.text(symbol, "symbol")), symbol, body
            ):
                with ir.InsertionPoint(loop):
                    result = _Batcher(g, counter, ops.tensor_type(loop.result)).run(body, update)
                loop.result.replace_all_uses_with(result.ir)
                loop.erase()


def _can_vectorise(counter: Symbol, symbol: ir.OpView, body: list[ir.OpView]) -> bool:
    varying = {symbol.result}
    for op in body:
        if mlir.has_effects(op) or mlir.blocks(op):
            return False
        if any(operand in varying for operand in op.operands):
            type_ = ops.from_mlir(op.results[0].type)
            has_own_size = isinstance(type_, TensorType) and any(counter in size.symbols() for size in type_.shape)
            if op.name.removeprefix("ss.") not in _RULES or has_own_size:
                return False
            varying.update(op.results)
    return True


class _Batcher:
    """The method `map` gives `ss.map` its new axis, and so on. A scalar that varies becomes a tensor of rank 1."""

    def __init__(self, g: Builder, counter: Symbol, result: TensorType) -> None:
        self.g, self.counter, self.result, self.count = g, counter, result, result.shape[0]
        self.batched: dict[ir.Value, Value] = {}

    def run(self, body: list[ir.OpView], update: ir.OpView) -> Value:
        for op in body:
            varies = op.name == "ss.size" and self.counter in ops.size_of(op.result).symbols()
            if varies or any(operand in self.batched for operand in op.operands):
                with op.location:
                    self.batched[op.result] = getattr(self, op.name.removeprefix("ss."))(op)
            else:
                ir.InsertionPoint.current.insert(op.detach_from_parent())
        with update.location:
            element = self.operand(update.operands[1]).squeeze([1])
            return self.g.conform(self.g.broadcast(element, self.result.shape), self.result)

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

        def atom(item: sizes.Atom) -> Value:
            if self.counter not in Size.of(item).symbols():
                return self.g.value(Size.of(item))
            if not isinstance(item, sizes.Call):
                return self.g.iota(self.count, 0, rank)
            return self.g.map(
                {"//": "floordiv"}.get(item.function, item.function),
                self.each(item.left, rank),
                self.each(item.right, rank),
            )

        terms = [
            functools.reduce(
                operator.mul,
                [atom(a) for a, power in monomial for _ in range(power)]
                + [self.g.value(int(f))] * (f != 1 or not monomial),
            )
            for monomial, f in size.terms
        ]
        return functools.reduce(operator.add, terms or [self.g.value(0)])

    def size(self, op: ir.OpView) -> Value:
        return self.each(ops.size_of(op.result))

    def spread(self, value: ir.Value, rank: int, dtype: DType) -> Value:
        """An operand of an elementwise op. A scalar that varies takes the dtype that it would have taken."""
        x = self.operand(value)
        return x.align([0], rank).to(dtype) if value in self.batched and not isinstance(value.type, ops.Tensor) else x

    def map(self, op: ir.OpView) -> Value:
        function, result = ops.text(op, "function"), ops.from_mlir(op.result.type)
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
            ops.text(op, "function"), [axis + 1 for axis in ops.numbers(op, "axes")]
        )

    def contract(self, op: ir.OpView) -> Value:
        (a, left), (b, right) = (
            (self.batched.get(value) or self.g.wrap(value), [-1] * (value in self.batched) + ops.numbers(op, name))
            for value, name in zip(op.operands, ("left_labels", "right_labels"), strict=True)
        )
        return self.g.contract(a, left, b, right, range(-1, ops.tensor_type(op.result).rank))

    def rearrange(self, op: ir.OpView) -> Value:
        source, result, factors = ops.pattern_of(op)
        return self.batched[op.operands[0]].rearrange([[-1], *source], [[-1], *result], factors | {-1: self.count})

    def cast(self, op: ir.OpView) -> Value:
        return self.batched[op.operands[0]].cast(self.shape(op))

    def slice(self, op: ir.OpView) -> Value:
        source, shape, steps = op.operands[0], self.shape(op), ops.numbers(op, "steps")
        x, starts, lengths = (
            self.batched.get(source) or self.g.wrap(source),
            [ops.size_of(v) for v in op.operands[1 : len(shape)]],
            shape[1:],
        )
        moving = [i for i, start in enumerate(starts) if self.counter in start.symbols()]
        if not moving:
            return x.slice([ZERO, *starts], shape, [1, *steps])
        line = starts[moving[0]].linear(self.counter)
        if (
            source not in self.batched
            and len(moving) == 1
            and lengths[moving[0]] == 1
            and line
            and (line[0].literal or 0) > 0
        ):
            # One element at each step is a strided view.
            axis = moving[0]
            starts[axis], lengths[axis], steps[axis] = line[1], self.count, line[0].literal or 1
            return x.slice(starts, lengths, steps).regroup([[axis], *([i] * (i != axis) for i in range(x.rank))])
        places: list[int | Value] = [0] * (source in self.batched)
        for i, (start, length, step) in enumerate(zip(starts, lengths, steps, strict=True), 1):
            is_whole = (start, length, step) == (ZERO, ops.tensor_type(source).shape[i - 1], 1)
            places.append(i if is_whole else self.g.iota(length, i, len(shape)) * step + self.each(start, len(shape)))
        return x.gather(places, shape)

    def gather(self, op: ir.OpView) -> Value:
        source, indices = op.operands[0], iter(op.operands[1:])
        places: list[int | Value] = [
            self.operand(next(indices)) if i < 0 else i + 1 for i in ops.numbers(op, "follows")
        ]
        x = self.batched.get(source) or self.g.wrap(source)
        return x.gather([0] * (source in self.batched) + places, self.shape(op), bool(op.attributes["padded"].value))
