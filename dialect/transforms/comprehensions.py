"""Turns a comprehension's loop into ops on whole tensors.

The body is emitted once more, outside the loop, with a new first axis on every value that depends on the counter.
`batching.py` has the rule for each op. Inner comprehensions go first.

    %1 = scf.for i < <n> (%2 = %0 : f32[n]) {independent} {
      %3 = ss.slice %x, <2*i> {steps = [1]} : f32[1]        =>    %3 = ss.slice %x, <0> {steps = [2]} : f32[n]
      %4 = ss.map exp %3 : f32[1]                                 %1 = ss.map exp %3 : f32[n]
      %5 = ss.update %2, %4, <i> {steps = [1]} : f32[n]
      yield %5
    }

Checks on scalars stay behind in a loop of their own, which launches nothing and fails at the step where the whole loop
would have. Checks on a tensor's values are made for all steps at once. A body that has both kinds, or that has a loop or
a size of its own, stays a loop, which is slower and just as right.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from torch_mlir import ir

from shapescript.dialect import mlir, ops, sizes
from shapescript.dialect.builder import Builder, Value
from shapescript.dialect.sizes import Size
from shapescript.dialect.transforms.batching import BATCHABLE, Batcher
from shapescript.dialect.types import TensorType

# These stay within their operands, whatever the checks before them would have found.
_HARMLESS = ("arith.constant", "ss.symbol", "ss.map", "ss.reduce", "ss.contract", "ss.rearrange")


def batch_comprehensions(module: ir.Module) -> None:
    for function in mlir.functions(module):
        batch_loops_in(Builder.resume(function), function)


def batch_loops_in(g: Builder, outer: ir.OpView) -> None:
    for loop in reversed([op for op in mlir.walk(outer) if "independent" in op.attributes]):
        mlir.erase_dead_ops(mlir.body(loop))
        body = _Body(loop)
        if not body.obstacle():
            with ir.InsertionPoint(loop), loop.location:
                body.emit_checks(g)
                for old, new in zip(loop.results, body.emit_whole(g), strict=True):
                    old.replace_all_uses_with(new.ir)
            loop.erase()


def obstacles(function: ir.OpView) -> list[tuple[ir.Location, str]]:
    """After the pass, says of each comprehension that is still a loop why it is."""
    loops = (op for op in mlir.walk(function) if "independent" in op.attributes)
    return [(loop.location, problem) for loop in loops if (problem := _Body(loop).obstacle())]


def _is_check(op: ir.OpView) -> bool:
    """A claim, or the loop of claims that an inner comprehension has left."""
    return not len(op.results) and mlir.has_effects(op)


def _is_on_scalars(op: ir.OpView) -> bool:
    return not any(isinstance(value.type, ops.Tensor) for value in (*mlir.reads(op), *op.results))


def _is_value_check(op: ir.OpView) -> bool:
    """A claim on a tensor, or a branch that only makes such claims, on whether the call checks values."""
    if op.name != "scf.if":
        return op.name == "ss.claim" and not _is_on_scalars(op)
    inside = _inside(op)
    # A function's only argument of this type is that flag.
    is_switch = mlir.defining_op(op.operands[0]) is None and op.operands[0].owner.owner.operation.name == "func.func"
    only_claims = all(x.name == "ss.claim" and _is_value_check(x) for x in inside if mlir.has_effects(x))
    return is_switch and _is_check(op) and only_claims


def _inside(branch: ir.OpView) -> list[ir.OpView]:
    return [op for block in mlir.blocks(branch) for op in list(block.operations)[:-1]]


class _Body:
    """A comprehension's body, told apart into the checks and the work."""

    def __init__(self, loop: ir.OpView) -> None:
        self.loop, self.count = loop, ops.size_of(mlir.upper_bound(loop))
        self.results = [ops.tensor_type(result) for result in loop.results]
        self.updates = [mlir.owner(value) for value in mlir.yielded(mlir.body(loop))]  # each writes one row
        self.first, *steps, _ = mlir.body(loop).operations
        self.value_checks = [op for op in steps if _is_value_check(op)]
        self.steps = [op for op in steps if op not in self.updates and op not in self.value_checks]
        self.work = [op for op in self.steps if not _is_check(op)]
        self.varying, self.symbols = set[ir.Value]([self.first.result]), {ops.symbol_of(self.first)}
        self.checks: list[ir.OpView] = []  # with the ops that they read, the last first
        read = set[ir.Value]()
        for op in reversed(self.steps):
            if _is_check(op) or not read.isdisjoint(op.results):
                self.checks.append(op)
                read |= mlir.reads(op)
        self.checks_vary = self.first.result in read

    def obstacle(self) -> str | None:
        """Says why the loop must stay one, if it must."""
        targets = [op.operands[0] for op in self.updates if op.name == "ss.update"]
        if self.checks and self.value_checks:  # Made apart, the two kinds could not fail in the loop's order.
            return "it has unproved indices that are ints, and also checks a tensor's values"
        testing = [op for check in self.value_checks for op in _inside(check) if op.name != "ss.claim"]
        if problem := self.obstacle_in([*self.work, *testing]):
            return problem
        is_plain = targets == mlir.carried(self.loop) and all(map(self.can_stay, self.checks))
        return None if is_plain else "it prints, calls an `extern`, or checks a number that it reads from a tensor"

    def can_stay(self, op: ir.OpView) -> bool:
        """Whether the host can run it in the loop of checks. A symbol cannot be defined both there and outside."""
        calls_python = any(inner.name in ("ss.extern", "ss.report") for inner in mlir.walk(op))
        return _is_on_scalars(op) and not calls_python and op.name != "ss.symbol"

    def obstacle_in(self, work: Iterable[ir.OpView]) -> str | None:
        """Also finds the values and the symbols that vary."""
        for op in work:
            if op.name == "scf.if":
                if op.operands[0] in self.varying:
                    return "an `if` in it depends on its variable; `where` would not"
                if problem := self.obstacle_in(_inside(op)):
                    return problem
            elif mlir.blocks(op):
                return "it holds a loop"
            elif mlir.has_effects(op) and op.name != "ss.symbol":
                return "it makes a size, or has a check in a branch"
            if not self.varying.isdisjoint(mlir.reads(op)):
                types = [ops.from_mlir(result.type) for result in op.results]
                shape = [size for type_ in types if isinstance(type_, TensorType) for size in type_.shape]
                has_own_size = any(self.symbols.intersection(size.symbols()) for size in shape)
                if has_own_size:
                    return "a size in it depends on its variable; a mask would not"
                if op.name not in BATCHABLE or self.has_varying_place(op):
                    return "what it updates, sorts or selects depends on its variable"
                self.varying.update(op.results)
                self.symbols.update([ops.symbol_of(op)] if op.name == "ss.symbol" else [])
        return None

    def has_varying_place(self, op: ir.OpView) -> bool:
        """Whether it writes to a place, or sorts a number of keys, that differs from step to step."""
        given = list(op.operands)[{"ss.update": 2, "ss.sort": 1}.get(op.name, len(op.operands)) :]
        return not self.varying.isdisjoint(given)

    def emit_checks(self, g: Builder) -> None:
        """One step is enough for checks that do not read the counter."""
        if not self.checks:
            return
        count = self.count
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

    def emit_value_checks(self, g: Builder, batcher: Batcher) -> None:
        def side(number: int) -> list[Value]:
            taken = [
                op
                for check in self.value_checks
                for op in (list(mlir.body(check, number).operations)[:-1] if check.name == "scf.if" else [check])
            ]
            batcher.run([op for op in taken if op.name != "ss.claim"])
            batcher.claim_at_first_failure([op for op in taken if op.name == "ss.claim"])
            return []

        if switches := [op.operands[0] for op in self.value_checks if op.name == "scf.if"]:
            g.branch(g.wrap(switches[0]), lambda: side(0), lambda: side(1))
        else:
            side(0)

    def emit_whole(self, g: Builder) -> list[Value]:
        def whole() -> list[Value]:
            batcher, results = Batcher(g, ops.symbol_of(self.first), self.count, self.varying), []
            batcher.pads_gathers = bool(self.value_checks)
            batcher.run(self.work)
            self.emit_value_checks(g, batcher)
            for update, type_ in zip(self.updates, self.results, strict=True):
                with update.location:
                    rows = batcher.operand(update.operands[1]).squeeze([1])
                    results.append(g.conform(g.broadcast(rows, type_.shape), type_))
            return results

        checked = itertools.dropwhile(lambda op: not _is_check(op), self.steps)
        needs_a_step = any(self.needs_checks(op) for op in checked if not _is_check(op))
        if sizes.at_least(self.count, 1) or not needs_a_step:
            return whole()
        return g.branch(
            g.value(self.count) > 0, whole, lambda: [g.broadcast(0, x.shape, x.dtype) for x in self.results]
        )
