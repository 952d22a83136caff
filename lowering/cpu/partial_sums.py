"""Fuses a reduction over a kernel's own shared axes into that kernel, as the gradient of a weight needs.

Each tile reduces its rows into a partial result of its own while they are in cache, and an ordinary reduction then
combines those in order. The tiles of such a kernel depend on the sizes alone, so the number of threads changes no bit
of the result. All other ops are left for `fuse`.

    %y = linalg.generic ins(%x) { tanh }          %y, %parts = "kernel.fused"(%tile, %count, %empty, %stack) ({
    %total = linalg.generic ins(%y) { addf }  =>    %tanh = linalg.generic ins(%x)
                                                    %sum = linalg.generic ins(%tanh)
                                                    "kernel.yield"(%tanh, "kernel.partials"(%sum)) })
                                                  %total = linalg.generic ins(%parts) { addf }
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from torch_mlir import ir

from shapescript.dialect import mlir, scalars
from shapescript.lowering.cpu.schedule import choose_schedule
from shapescript.lowering.cpu.split_reductions import emit_in_parts, is_worth_splitting, runs_down_rows
from shapescript.lowering.fusion.budget import Budget
from shapescript.lowering.fusion.choices import either
from shapescript.lowering.fusion.fuse import copy_ops, replace_group
from shapescript.lowering.fusion.grouping import LARGE_WEIGHTS, Group, form_groups
from shapescript.lowering.kernel.masked_loops import find_masked_loop
from shapescript.lowering.linalg.generics import Generic
from shapescript.lowering.linalg.shapes import VIEWS, Shapes, is_tensor


def fuse_sums(module: ir.Module, budget: Budget) -> None:
    for function in mlir.functions(module):
        for op in list(mlir.walk(function))[::-1]:
            for block in mlir.blocks(op) if op.operation.name in ("func.func", "scf.for", "scf.if") else ():
                _fuse_block(block, budget)


def _fuse_block(block: ir.Block, budget: Budget) -> None:
    shapes = Shapes()
    generics = (Generic(op, shapes) for op in block.operations if op.name == "linalg.generic")
    if sums := {op.result for op in generics if is_worth_splitting(op) or runs_down_rows(op)}:
        _postpone_readers(block, sums)
        for group in reversed(form_groups(shapes, list(block.operations), budget, sums=sums)):
            if group.sums:
                replace_group(group, partial(_emit_plans, shapes, group))


def _postpone_readers(block: ir.Block, sums: set[ir.Value]) -> None:
    """Reading a sum ends its kernel. So what is made of sums alone moves down to where it is needed."""
    small, postponed = set(sums), []
    for op in block.operations:
        if op.name == "linalg.generic" or op.name in VIEWS:
            inputs = list(op.operands)[: 1 if op.name in VIEWS else -1]
            if inputs and all(x in small for x in inputs if is_tensor(x)):
                small.add(op.result)
                postponed.append(op)
    for op in reversed(postponed):
        first = mlir.terminator(block)
        for reader in (mlir.ancestor_in(block, user) for user in mlir.users(op.result)):
            first = reader if reader.is_before_in_block(first) else first
        op.move_before(first)


def _emit_plans(shapes: Shapes, group: Group, outputs: Sequence[Generic]) -> Sequence[ir.Value]:
    """Partial results of the size of large weights cost more than they save, so the host then runs the ops unfused."""
    fused = partial(
        emit_in_parts, group, outputs, group.reason, choose_schedule(group, find_masked_loop(group, outputs))
    )
    if not group.may_have_large_weights:
        return fused()
    are_large = scalars.compare("ugt", shapes.emit(group.weights), LARGE_WEIGHTS)
    types, unfused = [op.result.type for op in outputs], partial(copy_ops, group, outputs)
    return list(either(are_large, types, "the weights are large", unfused, fused).results)
