"""Emits the host's run-time choice between two plans, which compute the same values with different kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from torch_mlir import ir

from shapescript.dialect import mlir, scalars, sizes
from shapescript.dialect.sizes import Size
from shapescript.lowering.fusion import regrouping
from shapescript.lowering.fusion.budget import Budget
from shapescript.lowering.fusion.grouping import LARGE_WEIGHTS, Group
from shapescript.lowering.kernel.ops import PLANS
from shapescript.lowering.linalg import intrinsics
from shapescript.lowering.linalg.shapes import Shapes

EmitPlan = Callable[[], Sequence[ir.Value]]


def workers(shapes: Shapes) -> Size:
    """Asks the runtime for the number of threads, or of multiprocessors."""
    return shapes.symbol(intrinsics.call("workers", [], [ir.IndexType.get()]).result)


def tuned_pick(candidates: Sequence[str]) -> ir.Value:
    """Asks the runtime which candidate the tuner has picked. They count from 1, and 0 means none."""
    names = ir.ArrayAttr.get([ir.StringAttr.get(name) for name in candidates])
    return intrinsics.call("choose", [], [ir.IndexType.get()], candidates=names).result


def either(condition: ir.Value, types: Sequence[ir.Type], when: str, then: EmitPlan, usual: EmitPlan) -> ir.OpView:
    """Emits a branch between two plans for some tensors. `when` describes the condition for `--emit kernels`."""
    branch = mlir.create("scf.if", types, [condition], regions=2)
    branch.attributes[PLANS] = ir.StringAttr.get(when)
    for region, emit in zip(branch.regions, (then, usual), strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            mlir.create("scf.yield", [], emit())
    return branch


def _width(group: Group) -> Size:
    """Of the widest result. A product's result that only the next one reads need not be held."""
    widths = (group.unshared_volume(op, range(op.rank)) for op in group.outputs)
    return functools.reduce(sizes.maximum, widths, sizes.ZERO)


def _has_large_weights(shapes: Shapes, group: Group) -> ir.Value:
    return scalars.compare("ugt", shapes.emit(group.weights), LARGE_WEIGHTS)


def always_splits_columns(group: Group, budget: Budget) -> bool:
    """Whether the known sizes already show that a kernel over whole rows would never pay."""
    limits = (group.weights, budget.fused_weights), (_width(group), budget.fused_width)
    return any(most is not None and (size.literal or 0) > most for size, most in limits)


def splits_columns(shapes: Shapes, group: Group, budget: Budget) -> ir.Value:
    """Emits the test of whether the workers should share the contractions' columns, and not the rows."""
    enough = workers(shapes) * budget.rows_per_worker
    suits = scalars.compare("ult", shapes.emit(sizes.product(group.extents)), shapes.emit(enough))
    if budget.fused_width is not None:
        suits = scalars.op("arith.ori", suits, scalars.compare("ugt", shapes.emit(_width(group)), budget.fused_width))
    suits = scalars.op("arith.andi", suits, _has_large_weights(shapes, group))
    if not budget.is_tunable:
        return suits
    pick = tuned_pick(["a kernel for each product", "one kernel"])
    return scalars.select(scalars.compare("eq", pick, 0), suits, scalars.compare("eq", pick, 1))


def recomputes_prologue(shapes: Shapes, group: Group, budget: Budget) -> ir.Value:
    """Emits the test of whether there are so few rows that each tile of columns can repeat the work on them."""
    are_few = scalars.compare("ule", shapes.emit(sizes.product(group.extents)), budget.few_rows)
    return scalars.op("arith.andi", are_few, _has_large_weights(shapes, group))


def shares_rows(shapes: Shapes, group: Group, length: Size, long_row: int) -> ir.Value:
    """Emits the test of whether the rows are too few for the workers, and long enough for them to share."""
    rows, tile = sizes.product(group.extents), regrouping.rows_in_a_tile(group)
    are_few = scalars.compare("ult", shapes.emit(rows), shapes.emit(workers(shapes) * tile))
    are_long = scalars.compare("uge", shapes.emit(length * sizes.minimum(rows, tile)), long_row)
    return scalars.op("arith.andi", are_few, are_long)
