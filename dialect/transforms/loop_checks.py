"""Skips a loop that only makes checks, when a test at its ends shows that they all pass.

A comparison that is linear in a counter holds at every step if it holds at the first and the last. Otherwise the loop
runs, and fails with the message of the right step. A loop whose only effects are checks on its counter first leaves
them to such a loop, so that its own steps can be one kernel.

    scf.for i < <m> () {                        %1 = ss.map lt <n - m - k + 1>, 0
      scf.for j < <k> () {                =>    scf.if %1 {
        ss.claim <i + j> < <n> } }                scf.for i < <m> () { ... } }
"""

from __future__ import annotations

import functools
import operator

from torch_mlir import ir

from shapescript.dialect import mlir, ops, sizes
from shapescript.dialect.builder import Builder, Value
from shapescript.dialect.sizes import ZERO, Size

_MOST_TESTS = 64
_ON_SCALARS = ("ss.size", "ss.map", "ss.claim", "arith.constant")


def skip_passing_checks(module: ir.Module) -> None:
    for function in mlir.functions(module):
        g, pending = Builder.resume(function), [mlir.body(function)]
        for loop in [op for op in mlir.walk(function) if op.name == "scf.for" and len(op.results)]:
            _check_first(g, loop)
        for op in (op for block in pending for op in list(block.operations)):
            if op.name != "scf.for" or len(op.results) or (margins := _margins(op)) is None:
                pending += mlir.blocks(op)
                continue
            # The test is made even if there are no steps, so it may divide only by what the loop's count does.
            if {x for margin in margins for x in margin.divisors()} <= {*ops.size_of(mlir.upper_bound(op)).divisors()}:
                with ir.InsertionPoint(op), op.location:
                    fails = (g.value(margin) < 0 for margin in margins)
                    guard = mlir.new_if(functools.reduce(operator.or_, fails, g.value(False)).ir)
                    ends = [_end(block) for block in mlir.blocks(guard)]
                op.move_before(ends[0])


def _check_first(g: Builder, loop: ir.OpView) -> None:
    (first, *body), varying, scalar_ops = mlir.body(loop).operations, set(mlir.carried(loop)), list[ir.OpView]()
    for op in body:
        has_tensors = any(isinstance(x.type, ops.Tensor) for x in (*op.operands, *op.results))
        if op.name in _ON_SCALARS and not has_tensors and varying.isdisjoint(op.operands):
            scalar_ops.append(op)
        else:
            varying.update(op.results)
    claims = list(filter(mlir.has_effects, body))
    if not claims or "breaks" in loop.attributes or any(op not in scalar_ops for op in claims):
        return

    def check(counter: Size, _: list[Value]) -> list[Value]:
        copies: dict[ir.Value, ir.Value] = {}
        for op in scalar_ops:
            if op.name == "ss.size":
                copies[op.result] = g.value(ops.size_of(op.result).substitute({ops.symbol_of(first): counter})).ir
                continue
            copy = op.operation.clone()
            for i, operand in enumerate(op.operands):
                copy.operands[i] = g.value(counter).ir if operand == first.result else copies.get(operand, operand)
            copies.update(zip(op.results, copy.results, strict=True))
        return []

    with ir.InsertionPoint(loop), loop.location:
        g.loop("i", ops.size_of(mlir.upper_bound(loop)), [], check)
    for op in claims:
        op.erase()


def _end(block: ir.Block) -> ir.OpView:
    with ir.InsertionPoint(block):
        return mlir.yield_()


def _margins(loop: ir.OpView) -> list[Size] | None:
    """Sizes without the loop's counter, such that its checks pass if none of them is negative."""
    first, *body, _ = mlir.body(loop).operations
    counter, last, found = ops.symbol_of(first), ops.size_of(mlir.upper_bound(loop)) - 1, dict[Size, None]()
    for op in filter(mlir.has_effects, body):
        is_loop = op.name == "scf.for" and not len(op.results)
        own = _margins(op) if is_loop else _conditions(op.operands[0]) if op.name == "ss.claim" else None
        if own is None or not all(margin.linear(counter) for margin in own):
            return None
        found |= dict.fromkeys(margin.substitute({counter: end}) for margin in own for end in (ZERO, last))
    open_ = [margin for margin in found if not sizes.at_least(margin, 0)]
    return open_ if len(open_) <= _MOST_TESTS else None


def _conditions(condition: ir.Value) -> list[Size] | None:
    op = mlir.defined_by(condition, "ss.map")
    if op is None or isinstance(condition.type, ops.Tensor):
        return None
    if (function := mlir.text(op, "function")) == "and":
        first, second = map(_conditions, op.operands)
        return None if first is None or second is None else first + second
    if function in ("lt", "le") and (low := ops.line_of(op.operands[0])) and (high := ops.line_of(op.operands[1])):
        return [high.start - low.start - int(function == "lt")]
    return None
