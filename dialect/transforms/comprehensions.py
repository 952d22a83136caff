"""Turns a comprehension's loop into ops on whole tensors.

The body is emitted once more, outside the loop, with a new first axis on every value that depends on
the counter. Inner comprehensions go first. Checks on scalars stay behind in a loop of their own, which
launches nothing and fails at the step where the whole loop would have. A body that checks a tensor's
values, or that has a loop or a size of its own, stays a loop, which is slower and just as right.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from torch_mlir import ir

from shapescript.dialect import mlir, ops, sizes
from shapescript.dialect.builder import Builder, Value, operand_dtype
from shapescript.dialect.sizes import ONE, ZERO, Size, Symbol
from shapescript.dialect.types import DType, TensorType

_RULES = ("symbol", "size", "map", "broadcast", "reduce", "contract", "rearrange", "cast", "slice", "gather")
# These stay within their operands, whatever the checks before them would have found.
_HARMLESS = ("arith.constant", "ss.symbol", "ss.map", "ss.reduce", "ss.contract", "ss.rearrange")


def vectorise_comprehensions(module: ir.Module) -> None:
    for function in mlir.functions(module):
        g = Builder.resume(function)
        for loop in reversed([op for op in mlir.walk(function) if "independent" in op.attributes]):
            mlir.erase_dead_ops(mlir.body(loop))
            body = _Body(loop)
            if body.can_vectorise():
                with ir.InsertionPoint(loop), loop.location:
                    body.emit_checks(g)
                    loop.result.replace_all_uses_with(body.emit_whole(g).ir)
                loop.erase()


def _symbol(op: ir.OpView) -> Symbol:
    return Symbol(mlir.text(op, "symbol"))


def _is_check(op: ir.OpView) -> bool:
    """A claim, or the loop of claims that an inner comprehension has left."""
    return not len(op.results) and mlir.has_effects(op)


def _reads(op: ir.OpView) -> set[ir.Value]:
    return {operand for inner in mlir.walk(op) for operand in inner.operands}


def _is_on_scalars(op: ir.OpView) -> bool:
    return not any(isinstance(value.type, ops.Tensor) for value in (*_reads(op), *op.results))


class _Body:
    """A comprehension's body, told apart into the checks and the work."""

    def __init__(self, loop: ir.OpView) -> None:
        self.loop, self.result = loop, ops.tensor_type(loop.result)
        self.first, *self.steps, self.update, _ = mlir.body(loop).operations
        self.work = [op for op in self.steps if not _is_check(op)]
        self.varying, self.symbols = set[ir.Value]([self.first.result]), {_symbol(self.first)}
        self.checks: list[ir.OpView] = []  # with the ops that they read, the last first
        read = set[ir.Value]()
        for op in reversed(self.steps):
            if _is_check(op) or not read.isdisjoint(op.results):
                self.checks.append(op)
                read |= _reads(op)
        self.checks_vary = self.first.result in read

    def can_vectorise(self) -> bool:
        return self.update.name == "ss.update" and all(map(self.can_stay, self.checks)) and self.can_batch(self.work)

    def can_stay(self, op: ir.OpView) -> bool:
        """Whether the host can run it in the loop of checks. A symbol cannot be defined both there and outside."""
        calls_python = any(inner.name == "ss.extern" for inner in mlir.walk(op))
        return _is_on_scalars(op) and not calls_python and op.name != "ss.symbol"

    def can_batch(self, work: Iterable[ir.OpView]) -> bool:
        """Also finds the values and the symbols that vary."""
        for op in work:
            if op.name == "scf.if":
                inside = [inner for block in mlir.blocks(op) for inner in list(block.operations)[:-1]]
                if op.operands[0] in self.varying or not self.can_batch(inside):
                    return False
            elif mlir.blocks(op) or (mlir.has_effects(op) and op.name != "ss.symbol"):
                return False
            if not self.varying.isdisjoint(_reads(op)):
                types = [ops.from_mlir(result.type) for result in op.results]
                shape = [size for type_ in types if isinstance(type_, TensorType) for size in type_.shape]
                has_own_size = any(self.symbols.intersection(size.symbols()) for size in shape)
                if op.name.removeprefix("ss.") not in (*_RULES, "scf.if") or has_own_size:
                    return False
                self.varying.update(op.results)
                self.symbols.update([_symbol(op)] if op.name == "ss.symbol" else [])
        return True

    def emit_checks(self, g: Builder) -> None:
        """One step is enough for checks that do not read the counter."""
        if not self.checks:
            return
        count = self.result.shape[0]
        steps = g.value(count if self.checks_vary else sizes.minimum(count, 1))
        loop, copy = mlir.new_for(self.loop.operands[0], steps.ir, self.loop.operands[2]), self.loop.operation.clone()
        mlir.counter(copy).replace_all_uses_with(mlir.counter(loop))
        with ir.InsertionPoint(mlir.body(loop)):
            last = mlir.yield_([])
        kept = {op.operation for op in (self.first, *self.checks)}
        for original, op in zip(mlir.body(self.loop).operations, list(mlir.body(copy).operations), strict=True):
            if original.operation in kept:
                op.move_before(last)
        copy.erase()

    def needs_checks(self, op: ir.OpView) -> bool:
        """Whether it could leave its bounds, or divide by zero, where no step has run to make the checks."""
        if op.name == "ss.size":
            fixed = map(Size.of, ops.size_of(op.result).atoms())
            return any(size.divisors() for size in fixed if self.symbols.isdisjoint(size.symbols()))
        return op.name == "scf.if" or (op.name not in _HARMLESS and self.varying.isdisjoint(op.results))

    def emit_whole(self, g: Builder) -> Value:
        count, shape = self.result.shape[0], self.result.shape

        def whole() -> list[Value]:
            batcher = _Batcher(g, _symbol(self.first), count, self.varying)
            batcher.run(self.work)
            with self.update.location:
                return [
                    g.conform(g.broadcast(batcher.operand(self.update.operands[1]).squeeze([1]), shape), self.result)
                ]

        checked = itertools.dropwhile(lambda op: not _is_check(op), self.steps)
        if sizes.at_least(count, 1) or not any(self.needs_checks(op) for op in checked if not _is_check(op)):
            return whole()[0]
        return g.branch(g.value(count) > 0, whole, lambda: [g.broadcast(0, shape, self.result.dtype)])[0]


class _Batcher:
    """The method `map` gives `ss.map` its new axis, and so on. A scalar that varies becomes a tensor of rank 1."""

    def __init__(self, g: Builder, counter: Symbol, count: Size, varying: set[ir.Value]) -> None:
        self.g, self.counter, self.count, self.varying = g, counter, count, varying
        self.batched: dict[ir.Value, Value] = {}
        self.symbols: dict[Symbol, Value] = {}  # the others that vary, such as an index that may count from the end

    def run(self, body: Sequence[ir.OpView]) -> None:
        for op in body:
            if self.varying.isdisjoint(op.results):
                ir.InsertionPoint.current.insert(op.detach_from_parent())
                continue
            with op.location:
                results = self.branch(op) if op.name == "scf.if" else [getattr(self, op.name.removeprefix("ss."))(op)]
            self.batched |= zip(op.results, results, strict=True)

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
        return self.symbols.setdefault(_symbol(op), self.batched[op.operands[0]])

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
        places: list[int | Value] = [0] * (source in self.batched)
        for i, (start, length, step) in enumerate(zip(starts, lengths, steps, strict=True), 1):
            is_whole = (start, length, step) == (ZERO, ops.tensor_type(source).shape[i - 1], 1)
            places.append(i if is_whole else self.g.iota(length, i, len(shape)) * step + self.each(start, len(shape)))
        return x.gather(places, shape)

    def gather(self, op: ir.OpView) -> Value:
        source, indices = op.operands[0], iter(op.operands[1:])
        places: list[int | Value] = [
            self.operand(next(indices)) if i < 0 else i + 1 for i in mlir.numbers(op, "follows")
        ]
        x = self.batched.get(source) or self.g.wrap(source)
        return x.gather([0] * (source in self.batched) + places, self.shape(op), bool(mlir.number(op, "padded")))
