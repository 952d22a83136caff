"""Replaces each group of linalg ops by an untiled kernel, or by a run-time choice between several plans.

`grouping.py` forms the groups of each block. Each group's ops are then copied into a `kernel.fused`:

    %peak = linalg.generic ins(%x)              %y = "kernel.fused"(%empty) ({
    %y = linalg.generic ins(%x, %peak)    =>      %peak = linalg.generic ins(%x) attrs = {kernel.loops = [0]}
                                                  %rest = linalg.generic ins(%x, %peak) attrs = {kernel.loops = [0]}
                                                  "kernel.yield"(%rest) })

A kernel over whole rows leaves workers idle if there are few rows. Where that can happen, the same ops are grouped
again by the rules in `regrouping.py`, and an `scf.if` from `choices.py` lets the host pick a plan from the sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from torch_mlir import ir

from shapescript.dialect import mlir, sizes
from shapescript.lowering.fusion import choices, regrouping
from shapescript.lowering.fusion.budget import Budget
from shapescript.lowering.fusion.grouping import FusionRule, Group, form_groups, why_not
from shapescript.lowering.kernel.ops import FEW_ROWS, FUSED, PLANS, Replacements, make_kernel, replaced
from shapescript.lowering.linalg.generics import Generic
from shapescript.lowering.linalg.shapes import VIEWS, Shapes


def fuse(module: ir.Module, budget: Budget) -> None:
    for function in mlir.functions(module):
        _fuse_block(mlir.body(function), budget, regrouping.why_not_on_gpu if budget.saves_launches else why_not)
    mlir.clean(module)


def _fuse_block(block: ir.Block, budget: Budget, rule: FusionRule) -> None:
    for op in list(block.operations):
        if op.name in ("scf.for", "scf.if"):
            for inner in mlir.blocks(op):
                has_large_weights = PLANS in op.attributes and inner == mlir.body(op)
                _fuse_block(inner, replace(budget, fused_weights=-1) if has_large_weights else budget, rule)
    shapes = Shapes()
    groups = form_groups(shapes, list(block.operations), budget, rule)
    if budget.saves_launches:
        if regrouping.recompute_in_readers(block, groups):
            groups = form_groups(shapes, list(block.operations), budget, rule)
        groups = regrouping.join_siblings(groups)
    # The last group goes first, so that each still finds the ops that it was formed from.
    for group in reversed(groups):
        replace_group(group, partial(_emit_plans, shapes, group, budget))


def replace_group(group: Group, emit: Callable[[Sequence[Generic]], Sequence[ir.Value]]) -> None:
    """Erases a group's ops. `emit` is given those that are read outside the group, and makes their new values."""
    outputs = group.outputs
    with ir.InsertionPoint.after(group.ops[-1].op), ir.Location.fused([op.op.location for op in group.ops]):
        for op, result in zip(outputs, emit(outputs), strict=True):
            _redirect(op.result, result, {member.op.operation for member in group.ops})
    for op in reversed(group.ops):
        _erase_with_views(op.op)


def _redirect(old: ir.Value, new: ir.Value, members: set[ir.Operation]) -> None:
    """Gives `new` to the readers of `old` outside the group. Views that stand before `new` are made again after it."""
    maker = mlir.defining_op(new)
    assert maker is not None
    for user, position in [(use.owner, use.operand_number) for use in old.uses]:
        if user.name in VIEWS and user.operation.block == maker.operation.block and user.is_before_in_block(maker):
            copy = user.operation.clone()
            copy.operands[0] = new
            _redirect(user.result, copy.result, members)
        elif user.operation not in members:
            user.operands[position] = new


def _erase_with_views(op: ir.OpView) -> None:
    for user in mlir.users(op.result):
        _erase_with_views(user)
    op.erase()


def copy_ops(group: Group, outputs: Sequence[Generic], replacements: Replacements | None = None) -> list[ir.Value]:
    """Emits a group's ops once more, outside any kernel."""
    made = dict(replacements or {})
    for op in group.ops:
        operands = [replaced(value, made) for value in op.op.operands]
        copy = op.op.operation.clone()
        for i, value in enumerate(operands):
            copy.operands[i] = value
        made[op.result] = copy.result
    return [made[op.result] for op in outputs]


def _types(outputs: Sequence[Generic]) -> list[ir.Type]:
    return [op.result.type for op in outputs]


def _mark_few_rows(block: ir.Block) -> None:
    for op in block.operations:
        if op.name == FUSED:
            op.attributes[FEW_ROWS] = ir.UnitAttr.get()


def _emit_plans(shapes: Shapes, group: Group, budget: Budget, outputs: Sequence[Generic]) -> Sequence[ir.Value]:
    """Emits the group as one kernel. If its weights may be large, adds plans with a kernel for each contraction."""
    whole = partial(_emit_kernel_or_passes, shapes, group, outputs, budget)
    on_both_sides = replace(group, counts_left=True)
    if budget.counts_left and not group.chain and on_both_sides.weights != group.weights:
        group = on_both_sides
    if not group.may_have_large_weights:
        return whole()
    ops, rows = [op.op for op in group.ops], sizes.product(group.extents)
    rule = regrouping.why_not_by_rows_and_columns if group.counts_left else regrouping.why_not_by_columns
    parts = form_groups(shapes, ops, budget, rule)
    by_columns = partial(_emit_parts, shapes, group, parts, outputs, budget)

    def usual() -> Sequence[ir.Value]:
        if choices.always_splits_columns(group, budget):
            return by_columns()
        when = f"few{' or wide' * bool(budget.fused_width)} rows meet large weights"
        return list(
            choices.either(
                choices.splits_columns(shapes, group, budget), _types(outputs), when, by_columns, whole
            ).results
        )

    if group.counts_left or (rows.literal or 1) > budget.few_rows:
        return usual()
    joined = form_groups(shapes, ops, budget, regrouping.why_not_with_prologue)
    if len(joined) >= len(parts):
        return usual()
    condition, when = (
        choices.recomputes_prologue(shapes, group, budget),
        f"up to {budget.few_rows} rows meet large weights",
    )
    branch = choices.either(
        condition, _types(outputs), when, partial(_emit_parts, shapes, group, joined, outputs, budget), usual
    )
    _mark_few_rows(mlir.body(branch))
    return list(branch.results)


def _emit_parts(
    shapes: Shapes, group: Group, parts: Sequence[Group], outputs: Sequence[Generic], budget: Budget
) -> list[ir.Value]:
    """Emits a group as several kernels, one for each of `parts`."""
    made: dict[ir.Value, ir.Value] = {}
    first = next((i for i, part in enumerate(parts) if any(op.contraction for op in part.ops)), 0)
    for i, part in enumerate(parts):
        leaving = part.outputs
        part.reason = group.reason if part.reason == Group.reason else part.reason
        # Work on a row before the first contraction takes little time beside that, however long the row is.
        own = replace(budget, long_row=None) if i < first else budget
        with ir.Location.fused([op.op.location for op in part.ops]):
            results = _emit_kernel_or_passes(shapes, part, leaving, own, made)
        made.update(zip((op.result for op in leaving), results, strict=True))
    return [made[op.result] for op in outputs]


def _emit_kernel_or_passes(
    shapes: Shapes, group: Group, outputs: Sequence[Generic], budget: Budget, made: Replacements | None = None
) -> Sequence[ir.Value]:
    """Emits one kernel. If the rows may be few and long, adds a plan with a kernel for each pass over them."""

    def whole() -> Sequence[ir.Value]:
        return list(make_kernel(group, outputs, group.reason, made).results)

    if budget.long_row is None or (length := regrouping.row_length(group, budget.long_row)) is None:
        return whole()
    condition, unfused = (
        choices.shares_rows(shapes, group, length, budget.long_row),
        partial(copy_ops, group, outputs, made),
    )
    branch = choices.either(condition, _types(outputs), "there are few, long rows", unfused, whole)
    _fuse_block(mlir.body(branch), replace(budget, long_row=None), regrouping.why_not_in_passes)
    if regrouping.rows_in_a_tile(group) == 1:
        _mark_few_rows(mlir.body(branch))
    return list(branch.results)
