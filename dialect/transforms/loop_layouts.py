"""Transposes a tensor around a loop that goes through it one column at a time.

A column takes one element from each cache line. With the last axis moved to the front, each step reads and writes one
contiguous run. Only a loop that takes about as many steps as there are columns is sure to pay for the transpose.

    scf.for t < <n> (%1 = %out : f32[b n]) {          %xt = ss.rearrange %x : f32[n b]
      %2 = ss.slice %x, <0>, <t> : f32[b 1]     =>    scf.for t < <n> (%1 = %out_transposed : f32[n b]) {
      %3 = ss.update %1, %2, <0>, <t>                   %2 = ss.slice %xt, <t>, <0> : f32[1 b]
                                                        %3 = ss.update %1, %2, <t>, <0>
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from torch_mlir import ir

from shapescript.dialect import mlir, ops, sizes
from shapescript.dialect.builder import Builder, Value

T = TypeVar("T")
_FEW = 8  # With fewer columns or rows than this, little of a cache line is wasted.
_ELEMENTWISE = (
    "ss.map",
    "ss.slice",
    "ss.update",
    "ss.rearrange",
    "ss.broadcast",
    "ss.size",
    "ss.symbol",
    "arith.constant",
)


def transpose_around_loops(module: ir.Module) -> None:
    for function in mlir.functions(module):
        g = Builder.resume(function)
        for loop in [op for op in mlir.walk(function) if op.name == "scf.for" and "breaks" not in op.attributes]:
            if _is_elementwise(loop):
                continue
            for position in range(len(loop.results)):
                _transpose_carried(g, loop, position)
            body = mlir.body(loop)
            sources = dict.fromkeys(op.operands[0] for op in body.operations if op.name == "ss.slice")
            for source in (x for x in sources if _is_outside(x, loop)):
                reads = [op for op in mlir.users(source) if op.name == "ss.slice" and op.operation.block == body]
                if all(_takes_a_column(op, loop) for op in reads):
                    with ir.InsertionPoint(loop), loop.location:
                        turned = _turned(g.wrap(source))
                    for op in reads:
                        _rewrite(g, op, turned)


def _is_elementwise(loop: ir.OpView) -> bool:
    """Whether the loop will most likely become one kernel, which transposes a few columns at a time in the cache."""
    body = list(mlir.body(loop).operations)
    updates = [op for op in body if op.name == "ss.update"]
    written = [
        *(op.operands[1] for op in updates),
        *(x for x in body[-1].operands if not mlir.defined_by(x, "ss.update")),
    ]
    if not all(op.name in _ELEMENTWISE for op in body[:-1]) or not all(isinstance(x.type, ops.Tensor) for x in written):
        return False
    return len({sizes.product(ops.tensor_type(x).shape) for x in written}) == 1


def _is_outside(value: ir.Value, loop: ir.OpView) -> bool:
    maker = mlir.defining_op(value)
    return mlir.owner(value) != loop if maker is None else maker.operation.block != mlir.body(loop)


def _rotated(items: Sequence[T]) -> list[T]:
    return [items[-1], *items[:-1]]


def _turned(x: Value) -> Value:
    return x.regroup(_rotated([[i] for i in range(x.rank)]))


def _turned_back(x: Value) -> Value:
    return x.regroup([[i % x.rank] for i in range(1, x.rank + 1)])


def _takes_a_column(op: ir.OpView, loop: ir.OpView) -> bool:
    """Whether it is a slice or an update of one whole column, in a loop over all but a few of the columns."""
    if op.name not in ("ss.slice", "ss.update") or op.operation.block != mlir.body(loop):
        return False
    whole, part = (
        ops.tensor_type(x).shape for x in (op.operands[0], op.operands[1] if op.name == "ss.update" else op.result)
    )
    if len(whole) < 2 or part != (*whole[:-1], sizes.ONE):
        return False
    is_large = min(sizes.estimate(whole[-1]), sizes.estimate(sizes.product(whole[:-1]))) >= _FEW
    moves = ops.size_of(op.operands[len(whole) + (op.name == "ss.update")]).symbols()
    return is_large and bool(moves) and sizes.at_least(ops.size_of(mlir.upper_bound(loop)) + _FEW // 2, whole[-1])


def _rewrite(g: Builder, op: ir.OpView, turned: Value) -> Value:
    """Emits a slice or an update on the transposed tensor. Gives that tensor as it is afterwards."""
    first, steps = 1 + (op.name == "ss.update"), _rotated(mlir.numbers(op, "steps"))
    starts = _rotated([ops.size_of(x) for x in op.operands[first : first + turned.rank]])
    with ir.InsertionPoint(op), op.location:
        if op.name == "ss.update":
            return turned.update(_turned(g.wrap(op.operands[1])), starts, steps)
        column = _turned_back(turned.slice(starts, [sizes.ONE, *turned.shape[1:]], steps))
        op.result.replace_all_uses_with(g.conform(column, ops.tensor_type(op.result)).ir)
    return turned


def _transpose_carried(g: Builder, loop: ir.OpView, position: int) -> None:
    """It must only be read and updated by columns, on its way from the start of a step to the end."""
    versions, last = [mlir.carried(loop)[position]], mlir.terminator(mlir.body(loop))
    accesses: list[ir.OpView] = []
    for value in versions:
        for op, place in [(use.owner, use.operand_number) for use in value.uses]:
            if (op, place) != (last, position):
                if place or not _takes_a_column(op, loop):
                    return
                accesses.append(op)
                versions += [op.result] * (op.name == "ss.update")
    if not accesses or last.operands[position] not in versions:
        return
    result, type_ = loop.results[position], ops.tensor_type(loop.results[position])
    with ir.InsertionPoint(loop), loop.location:
        start = _turned(g.wrap(mlir.initial(loop)[position]))
    loop.operands[position - len(loop.results) + len(loop.operands)] = start.ir
    for value in (versions[0], result):
        value.set_type(start.ir.type)
    turned = {versions[0]: g.wrap(versions[0])}
    for op in accesses:
        turned[op.result] = _rewrite(g, op, turned[op.operands[0]])
    last.operands[position] = turned[last.operands[position]].ir
    for op in reversed(accesses):
        op.erase()
    readers = [(use.owner, use.operand_number) for use in result.uses]
    with ir.InsertionPoint.after(loop), loop.location:
        back = g.conform(_turned_back(g.wrap(result)), type_)
    for op, place in readers:
        op.operands[place] = back.ir
