"""Fuses a reduction over a kernel's own tile axes into that kernel, as the gradient of a weight needs.

Each tile reduces its rows into a partial result of its own while they are in cache, and an ordinary
reduction then combines those in order. Such a kernel's tiles depend on the sizes alone, so the number
of threads changes no bit. All other ops are left for `fuse`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from torch_mlir import ir
from torch_mlir.dialects import scf

from shapescript.dialect import mlir, scalars
from shapescript.lowering.fusion.budget import Budget
from shapescript.lowering.fusion.fuse import choice_of_plans, copy_ops, replace_group
from shapescript.lowering.fusion.grouping import LARGE_WEIGHTS, Group, form_groups
from shapescript.lowering.fusion.split_reductions import is_worth_splitting, runs_down_rows
from shapescript.lowering.fusion.tiling import emit_kernel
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
                replace_group(group, partial(_emit_plans, shapes, group, budget))


def _postpone_readers(block: ir.Block, sums: set[ir.Value]) -> None:
    """Reading a sum ends its kernel. So what is made of sums alone moves down to where it is needed."""
    small, postponed = set(sums), []
    for op in block.operations:
        if op.name == "linalg.generic" or op.name in VIEWS:
            inputs = list(op.operands)[: 1 if op.name in VIEWS else -1]
            if inputs and small.issuperset(filter(is_tensor, inputs)):
                small.add(op.result)
                postponed.append(op)
    for op in reversed(postponed):
        first = mlir.terminator(block).operation
        for reader in (user.operation for user in mlir.users(op.result)):
            while reader.block != block:
                reader = reader.parent
            first = reader if reader.is_before_in_block(first) else first
        op.move_before(first)


def _emit_plans(shapes: Shapes, group: Group, budget: Budget, outputs: Sequence[Generic]) -> Sequence[ir.Value]:
    """Partial results as large as large weights cost more than they save. Then the host takes the ops unfused."""
    if not group.may_have_large_weights:
        return emit_kernel(shapes, group, outputs, budget)
    branch = choice_of_plans(
        scalars.compare("ugt", shapes.emit(group.weights), LARGE_WEIGHTS), outputs, "the weights are large"
    )
    with ir.InsertionPoint(branch.then_block):
        scf.YieldOp(copy_ops(group, outputs))
    with ir.InsertionPoint(branch.else_block):
        scf.YieldOp(emit_kernel(shapes, group, outputs, budget))
    return list(branch.results)
