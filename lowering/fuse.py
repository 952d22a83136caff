"""Replaces each group of ops by its kernel, or by a choice between two plans."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from torch_mlir import ir
from torch_mlir.dialects import scf

from shapescript.dialect import mlir
from shapescript.lowering.budget import Budget
from shapescript.lowering.generics import Generic
from shapescript.lowering.grouping import Group, form_groups, why_not
from shapescript.lowering.shapes import VIEWS, Shapes
from shapescript.lowering.tile_sizes import always_splits_columns, splits_columns
from shapescript.lowering.tiling import emit_kernel


def fuse(module: ir.Module, budget: Budget) -> None:
    for function in mlir.functions(module):
        _fuse_block(mlir.body(function), budget)
    mlir.clean(module)


def _fuse_block(block: ir.Block, budget: Budget) -> None:
    shapes, ops = Shapes(), list(block.operations)
    for op in ops:
        if op.name in ("scf.for", "scf.if"):
            for inner in mlir.blocks(op):
                has_large_weights = "ss.plans" in op.attributes and inner == mlir.body(op)
                _fuse_block(inner, replace(budget, fused_weights=-1) if has_large_weights else budget)
    # The last group goes first, so that each still finds the ops that it was formed from.
    for group in reversed(form_groups(shapes, ops, budget)):
        replace_group(group, partial(_emit_plans, shapes, group, budget))


def replace_group(group: Group, emit: Callable[[Sequence[Generic]], Sequence[ir.Value]]) -> None:
    """`emit` is given the ops that are read outside the group, and makes their values."""
    outputs = _outputs(group.ops)
    with ir.InsertionPoint.after(group.ops[-1].op), ir.Location.fused([op.op.location for op in group.ops]):
        for op, result in zip(outputs, emit(outputs), strict=True):
            _redirect(op.result, result, {member.op.operation for member in group.ops})
    for op in reversed(group.ops):
        _erase_with_views(op.op)


def _readers(value: ir.Value) -> list[ir.OpView]:
    return [
        reader for user in mlir.users(value) for reader in (_readers(user.result) if user.name in VIEWS else [user])
    ]


def _outputs(ops: Sequence[Generic]) -> list[Generic]:
    members = {op.op.operation for op in ops}
    return [op for op in ops if any(reader.operation not in members for reader in _readers(op.result))]


def _redirect(old: ir.Value, new: ir.Value, members: set[ir.Operation]) -> None:
    """Gives `new` to the readers outside the group. Views that stand before it are made again after it."""
    for user, position in [(use.owner, use.operand_number) for use in old.uses]:
        if (
            user.name in VIEWS
            and user.operation.block == new.owner.operation.block
            and user.is_before_in_block(new.owner)
        ):
            copy = user.operation.clone()
            copy.operands[0] = new
            _redirect(user.result, copy.result, members)
        elif user.operation not in members:
            user.operands[position] = new


def _erase_with_views(op: ir.OpView) -> None:
    for user in mlir.users(op.result):
        _erase_with_views(user)
    op.erase()


def when_large_weights(condition: ir.Value, outputs: Sequence[Generic], description: str) -> scf.IfOp:
    """A choice between two plans. The second is the usual one."""
    branch = scf.IfOp(condition, [op.result.type for op in outputs], has_else=True)
    branch.attributes["ss.plans"] = ir.StringAttr.get(description)
    return branch


def _emit_plans(shapes: Shapes, group: Group, budget: Budget, outputs: Sequence[Generic]) -> Sequence[ir.Value]:
    """A kernel over rows leaves cores idle if there are few. Then the host takes a plan with a kernel a product."""
    if not group.may_have_large_weights:
        return emit_kernel(shapes, group, outputs, budget)
    if always_splits_columns(group, budget):
        return _emit_by_columns(shapes, group, outputs, budget)
    description = f"few{' or wide' * bool(budget.fused_width)} rows meet large weights"
    branch = when_large_weights(splits_columns(shapes, group, budget), outputs, description)
    with ir.InsertionPoint(branch.then_block):
        scf.YieldOp(_emit_by_columns(shapes, group, outputs, budget))
    with ir.InsertionPoint(branch.else_block):
        scf.YieldOp(emit_kernel(shapes, group, outputs, budget))
    return list(branch.results)


def _why_not_by_columns(group: Group, budget: Budget, has_sums: bool) -> str | None:
    if group.axes and any(op.product and not group.splits_columns(op) for op in group.ops):
        return "this plan shares a product's columns among the cores"
    return why_not(group, budget, has_sums)


def _emit_by_columns(shapes: Shapes, group: Group, outputs: Sequence[Generic], budget: Budget) -> list[ir.Value]:
    made: dict[ir.Value, ir.Value] = {}
    for part in form_groups(shapes, [op.op for op in group.ops], budget, _why_not_by_columns):
        leaving = _outputs(part.ops)
        part.reason = group.reason if part.reason == Group.reason else part.reason
        with ir.Location.fused([op.op.location for op in part.ops]):
            results = emit_kernel(shapes, part, leaving, budget, made)
        made.update(zip((op.result for op in leaving), results, strict=True))
    return [made[op.result] for op in outputs]
