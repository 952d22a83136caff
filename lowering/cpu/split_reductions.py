"""Shares a long reduction among the workers, if it has a small result or runs down columns.

One kernel reduces each tile of the reduced loops into a partial result, and an ordinary reduction then combines those
in order. The tiles depend on the sizes alone, so the number of threads changes no bit of the result.

    %total = linalg.generic ins(%x)    =>    %parts = "kernel.fused"(%tile, %count, %empty) ({
                                               %sum = linalg.generic ins(%x) attrs = {kernel.loops = [0]}
                                               "kernel.yield"("kernel.partials"(%sum)) })
                                             %total = linalg.generic ins(%parts)

The number of tiles is part of the shape of the partial results, so such a kernel gets its schedule at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch_mlir import ir

from shapescript.dialect import mlir, sizes
from shapescript.lowering.cpu.schedule import CpuSchedule, Split, attach_schedule
from shapescript.lowering.cpu.tile_sizes import attach_tiles, emit_tiles
from shapescript.lowering.kernel.axes import FusedOps
from shapescript.lowering.kernel.ops import LOOPS, make_kernel
from shapescript.lowering.linalg.generics import Generic, Map, make_generic
from shapescript.lowering.linalg.shapes import Shapes

_COMBINES = "ss.combines"  # marks the op that combines a kernel's partial results, which is not split again
_ENOUGH_ROWS, _LARGEST_RESULT = 32, 1 << 14
_LONG, _TALL = 1 << 15, 1 << 10


def _may_be_as_long_as(op: Generic, length: int) -> bool:
    known = sizes.product(op.extents[op.rank :]).literal
    return bool(op.combiner) and not op.strip_width and (known is None or known >= length)


def _widest(op: Generic) -> list[Map]:
    """The loops of the inputs that have all of them."""
    return [loops for _, loops in op.inputs if len(loops) == len(op.extents)]


def is_worth_splitting(op: Generic) -> bool:
    result = sizes.product(op.shape).literal
    widest = _widest(op)
    if result is not None and result <= _LARGEST_RESULT and _may_be_as_long_as(op, _LONG):
        # Enough rows keep the workers busy as they are, and can share a kernel with what reads them next.
        return not (result >= _ENOUGH_ROWS and widest and all(loops[-1] >= op.rank for loops in widest))
    # Summing down columns: a tile of rows reads memory in order, and a strip of columns would not.
    return bool(widest) and _may_be_as_long_as(op, _TALL) and all(loops[-1] < op.rank for loops in widest)


def runs_down_rows(op: Generic) -> bool:
    """Whether it is a product that sums over the first axis of both factors."""
    is_first = all(loops and loops[0] >= op.rank for _, loops in op.inputs)
    return op.contraction is not None and len(op.inputs) == 2 and is_first and _may_be_as_long_as(op, _TALL)


def split_reductions(module: ir.Module) -> None:
    shapes = Shapes()
    generics = [op for function in mlir.functions(module) for op in mlir.walk(function) if op.name == "linalg.generic"]
    unfused = [Generic(op, shapes) for op in generics if _COMBINES not in op.attributes and LOOPS not in op.attributes]
    for op in filter(is_worth_splitting, reversed(unfused)):
        reduced, parallel = range(op.rank, len(op.extents)), range(0 if op.contraction else op.rank)
        fused = FusedOps([op], [{op: loop} for loop in (*reduced, *parallel)])
        schedule = Split(list(range(len(reduced))), list(range(len(reduced), len(fused.axes))))
        if not op.contraction and any(
            loops[-1:] == (len(op.extents) - 1,) for loops in _widest(op) or [x for _, x in op.inputs]
        ):
            schedule = replace(schedule, most_columns=64, least_steps=2048)  # Each ends in a sum across the lanes.
        with ir.InsertionPoint(op.op), op.op.location:
            (total,) = emit_in_parts(fused, [op], "its partial results are combined next", schedule)
        op.result.replace_all_uses_with(total)
        op.op.erase()


def emit_in_parts(fused: FusedOps, outputs: Sequence[Generic], reason: str, schedule: CpuSchedule) -> list[ir.Value]:
    """Emits a kernel that reduces over shared axes, and then the ops that combine its partial results."""
    tiles = emit_tiles(fused, schedule)
    kernel = make_kernel(fused, outputs, reason, counts=[x.number for x in tiles])
    attach_schedule(kernel, schedule)
    results = attach_tiles(kernel, fused.ops[0].shapes, tiles).results
    return [_combined(op, x) if op in fused.sums else x for op, x in zip(outputs, results, strict=True)]


def _combined(op: Generic, parts: ir.Value) -> ir.Value:
    stacked = op.shapes.of(parts)
    extents = [*op.shape, *stacked[: len(stacked) - op.rank]]
    inputs = [(parts, (*range(op.rank, len(extents)), *range(op.rank)))]
    with op.op.location:
        result = make_generic(op.shapes, extents, inputs, op.element, lambda x: x, op.rank, op.combiner)
    mlir.owner(result).attributes[_COMBINES] = ir.UnitAttr.get()
    return result
