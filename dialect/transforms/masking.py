"""Replaces a compaction that is only reduced by a masked reduction over everything.

What was computed for the `?k` hits is computed for every position of the mask instead, and each
reduction takes its identity where the mask is false. Nothing is then written, counted or waited for.

    k, %2 = ss.compact %mask : i64[k]                        %3 = ss.map where %mask, %x, 0 : f32[n]
    %3 = ss.gather %x, %2 {follows = [-1]} : f32[k]    =>    %4 = ss.reduce add %3 {axes = [0]} : f32[1]
    %4 = ss.reduce add %3 {axes = [0]} : f32[1]
"""

from __future__ import annotations

from torch_mlir import ir

from shapescript.dialect import mlir, ops, scalars, sizes
from shapescript.dialect.builder import Builder, Value
from shapescript.dialect.sizes import Size, Symbol
from shapescript.dialect.types import TensorType

_RULES = ("ss.coordinate", "ss.map", "ss.rearrange", "ss.gather", "ss.reduce")
_WIDEST = 16  # Past this many elements a hit, a sparse mask saves more than a compaction costs.


def mask_reductions(module: ir.Module) -> None:
    for function in mlir.functions(module):
        g = Builder.resume(function)
        for compact in [op for op in mlir.walk(function) if op.name == "ss.compact"]:
            if (users := _users(compact)) is not None:
                _Spreader(g, compact).run(users)


def _hit_axes(value: ir.Value, count: Symbol) -> list[int]:
    type_ = ops.from_mlir(value.type)
    return [i for i, size in enumerate(type_.shape) if count in size.symbols()] if isinstance(type_, TensorType) else []


def _users(compact: ir.OpView) -> list[ir.OpView] | None:
    """The ops that work on the hits, in order, if every chain of them ends in a reduction."""
    count, hits, found = ops.symbol_of(compact), {compact.results[1]}, []
    for op in mlir.walk(mlir.parent(compact)):
        if not any(operand in hits for operand in op.operands):
            continue
        if op.name not in _RULES or (op.name == "ss.gather" and op.operands[0] in hits):
            return None
        if any(_hit_axes(operand, count) and operand not in hits for operand in op.operands):
            return None
        if axes := _hit_axes(op.result, count):
            shape = ops.tensor_type(op.result).shape
            width = sizes.product(size for i, size in enumerate(shape) if i != axes[0]).literal
            if shape[axes[0]] != Size.of(count) or width is None or width > _WIDEST:
                return None
            hits.add(op.result)
        found.append(op)
    return found


class _Spreader:
    def __init__(self, g: Builder, compact: ir.OpView) -> None:
        self.g, self.count, self.mask = g, ops.symbol_of(compact), g.wrap(compact.operands[0])
        self.positions = {compact.results[1]}  # the positions, under any number of axes of size 1
        self.in_range = set(self.positions)
        with ir.InsertionPoint.after(compact), compact.location:
            self.values = {compact.results[1]: g.iota(self.mask.shape[0])}

    def dense(self, size: Size) -> Size:
        return size.substitute({self.count: self.mask.shape[0]})

    def run(self, users: list[ir.OpView]) -> None:
        for op in users:
            with ir.InsertionPoint(op), op.location:
                operands = [self.values.get(value) or self.g.wrap(value) for value in op.operands]
                self.values[op.result] = result = getattr(self, op.name.removeprefix("ss."))(op, *operands)
                if not _hit_axes(op.result, self.count):
                    op.result.replace_all_uses_with(self.g.conform(result, ops.tensor_type(op.result)).ir)

    def coordinate(self, op: ir.OpView, *_: Value) -> Value:
        shape, axis = [ops.size_of(value) for value in op.operands[1:]], mlir.number(op, "axis")
        self.in_range.add(op.result)
        return (
            self.g.broadcast(self.g.iota(shape[axis], axis, len(shape)), shape)
            .regroup([range(len(shape))])
            .cast(self.mask.shape)
        )

    def map(self, op: ir.OpView, *operands: Value) -> Value:
        function = mlir.text(op, "function")
        return (
            operands[0].to(ops.tensor_type(op.result).dtype)
            if function == "convert"
            else self.g.map(function, *operands)
        )

    def rearrange(self, op: ir.OpView, x: Value, *_: Value) -> Value:
        source, result, factors = ops.pattern_of(op)
        for known in (self.positions, self.in_range):
            known |= {op.result} if op.operands[0] in known else set()
        return x.rearrange(source, result, {label: self.dense(size) for label, size in factors.items()})

    def gather(self, op: ir.OpView, x: Value, *indices: Value) -> Value:
        shape, follows, rest = (
            [self.dense(size) for size in ops.tensor_type(op.result).shape],
            mlir.numbers(op, "follows"),
            iter(indices),
        )
        if (
            len(indices) == 1
            and op.operands[1] in self.positions
            and x.shape == tuple(shape)
            and follows.index(-1) in _hit_axes(op.result, self.count)
        ):
            return x
        # An index that a check has passed for the hits may be anything elsewhere.
        is_safe = all(value in self.in_range for value in op.operands[1:]) and not mlir.number(op, "padded")
        return x.gather([next(rest) if i < 0 else i for i in follows], shape, padded=not is_safe)

    def reduce(self, op: ir.OpView, x: Value) -> Value:
        function, axes, (axis,) = (
            mlir.text(op, "function"),
            mlir.numbers(op, "axes"),
            _hit_axes(op.operands[0], self.count),
        )
        if axis in axes:
            x = self.g.where(self.mask.align([axis], x.rank), x, scalars.identity(function, x.dtype))
        return x.reduce(function, axes)
