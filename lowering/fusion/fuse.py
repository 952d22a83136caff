"""Replaces each group of ops by its kernel, or by a choice between plans."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from torch_mlir import ir
from torch_mlir.dialects import scf

from shapescript.dialect import mlir, scalars, sizes
from shapescript.lowering.fusion import regrouping
from shapescript.lowering.fusion.budget import Budget
from shapescript.lowering.fusion.grouping import LARGE_WEIGHTS, Group, Rule, form_groups, readers, why_not
from shapescript.lowering.fusion.tile_sizes import Arithmetic, always_splits_columns, splits_columns
from shapescript.lowering.fusion.tiling import emit_kernel, replaced
from shapescript.lowering.linalg.generics import Generic
from shapescript.lowering.linalg.shapes import VIEWS, Shapes

FEW_ROWS = "ss.few_rows"  # marks a kernel that the host runs only if it has few rows
Made = Mapping[ir.Value, ir.Value]  # what now stands for the results of ops that have been emitted
Emit = Callable[[], Sequence[ir.Value]]


def fuse(module: ir.Module, budget: Budget) -> None:
    for function in mlir.functions(module):
        _fuse_block(mlir.body(function), budget, regrouping.why_not_on_gpu if budget.saves_launches else why_not)
    mlir.clean(module)


def _fuse_block(block: ir.Block, budget: Budget, rule: Rule) -> None:
    for op in list(block.operations):
        if op.name in ("scf.for", "scf.if"):
            for inner in mlir.blocks(op):
                has_large_weights = "ss.plans" in op.attributes and inner == mlir.body(op)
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
    """`emit` is given the ops that are read outside the group, and makes their values."""
    outputs = _outputs(group.ops)
    with ir.InsertionPoint.after(group.ops[-1].op), ir.Location.fused([op.op.location for op in group.ops]):
        for op, result in zip(outputs, emit(outputs), strict=True):
            _redirect(op.result, result, {member.op.operation for member in group.ops})
    for op in reversed(group.ops):
        _erase_with_views(op.op)


def _outputs(ops: Sequence[Generic]) -> list[Generic]:
    members = {op.op.operation for op in ops}
    return [op for op in ops if any(reader.operation not in members for reader in readers(op.result))]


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


def choice_of_plans(condition: ir.Value, outputs: Sequence[Generic], description: str) -> scf.IfOp:
    """A choice between two plans. The second is the usual one."""
    branch = scf.IfOp(condition, [op.result.type for op in outputs], has_else=True)
    branch.attributes["ss.plans"] = ir.StringAttr.get(description)
    return branch


def _either(condition: ir.Value, outputs: Sequence[Generic], description: str, then: Emit, usual: Emit) -> scf.IfOp:
    branch = choice_of_plans(condition, outputs, description)
    for block, emit in ((branch.then_block, then), (branch.else_block, usual)):
        with ir.InsertionPoint(block):
            scf.YieldOp(emit())
    return branch


def copy_ops(group: Group, outputs: Sequence[Generic], made: Made | None = None) -> list[ir.Value]:
    """Emits a group's ops once more, unfused."""
    made = dict(made or {})
    for op in group.ops:
        operands = [replaced(value, made) for value in op.op.operands]
        copy = op.op.operation.clone()
        for i, value in enumerate(operands):
            copy.operands[i] = value
        made[op.result] = copy.result
    return [made[op.result] for op in outputs]


def _mark_few_rows(block: ir.Block) -> None:
    for op in block.operations:
        if op.name == "scf.forall":
            op.attributes[FEW_ROWS] = ir.UnitAttr.get()


def _emit_plans(shapes: Shapes, group: Group, budget: Budget, outputs: Sequence[Generic]) -> Sequence[ir.Value]:
    """A kernel over rows leaves cores idle if there are few. Then the host takes a plan with a kernel a product."""
    whole = partial(_emit_kernel, shapes, group, outputs, budget)
    if not group.may_have_large_weights:
        return whole()
    ops, rows = [op.op for op in group.ops], sizes.product(group.extents)
    parts = form_groups(shapes, ops, budget, regrouping.why_not_by_columns)
    by_columns = partial(_emit_parts, shapes, group, parts, outputs, budget)

    def usual() -> Sequence[ir.Value]:
        if always_splits_columns(group, budget):
            return by_columns()
        description = f"few{' or wide' * bool(budget.fused_width)} rows meet large weights"
        return list(_either(splits_columns(shapes, group, budget), outputs, description, by_columns, whole).results)

    if (rows.literal or 1) > budget.few_rows:
        return usual()
    joined = form_groups(shapes, ops, budget, regrouping.why_not_with_prologue)
    if len(joined) >= len(parts):
        return usual()
    are_few = scalars.compare("ule", shapes.emit(rows), budget.few_rows)
    condition = scalars.op("arith.andi", are_few, scalars.compare("ugt", shapes.emit(group.weights), LARGE_WEIGHTS))
    with_prologues = partial(_emit_parts, shapes, group, joined, outputs, budget)
    branch = _either(condition, outputs, f"up to {budget.few_rows} rows meet large weights", with_prologues, usual)
    _mark_few_rows(branch.then_block)
    return list(branch.results)


def _emit_parts(
    shapes: Shapes, group: Group, parts: Sequence[Group], outputs: Sequence[Generic], budget: Budget
) -> list[ir.Value]:
    made: dict[ir.Value, ir.Value] = {}
    first = next((i for i, part in enumerate(parts) if any(op.product for op in part.ops)), 0)
    for i, part in enumerate(parts):
        leaving = _outputs(part.ops)
        part.reason = group.reason if part.reason == Group.reason else part.reason
        with ir.Location.fused([op.op.location for op in part.ops]):
            # A row that a product goes on to sum takes little time beside that, however long it is.
            results = (emit_kernel if i < first else _emit_kernel)(shapes, part, leaving, budget, made)
        made.update(zip((op.result for op in leaving), results, strict=True))
    return [made[op.result] for op in outputs]


def _emit_kernel(
    shapes: Shapes, group: Group, outputs: Sequence[Generic], budget: Budget, made: Made | None = None
) -> Sequence[ir.Value]:
    """A few long rows would each keep one worker busy. Then the host takes a kernel for each pass over them."""
    whole = partial(emit_kernel, shapes, group, outputs, budget, made)
    if budget.long_row is None or (length := regrouping.row_length(group, budget.long_row)) is None:
        return whole()
    rows, tile = sizes.product(group.extents), regrouping.rows_in_a_tile(group)
    are_few = scalars.compare("ult", shapes.emit(rows), shapes.emit(Arithmetic(shapes).workers() * tile))
    are_long = scalars.compare("uge", shapes.emit(length * sizes.minimum(rows, tile)), budget.long_row)
    condition = scalars.op("arith.andi", are_few, are_long)
    branch = _either(condition, outputs, "there are few, long rows", partial(copy_ops, group, outputs, made), whole)
    _fuse_block(branch.then_block, replace(budget, long_row=None), regrouping.why_not_in_passes)
    if tile == 1:
        _mark_few_rows(branch.then_block)
    return list(branch.results)
