"""Shares a long reduction with a small result, or one down columns, among the workers.

One kernel reduces each tile of the reduced loops into a partial result, and an ordinary reduction then
combines those in order. The tiles depend on the sizes alone, so the number of threads changes no bit.
"""

from __future__ import annotations

from torch_mlir import ir

from shapescript.dialect import mlir, sizes
from shapescript.lowering.fusion.grouping import Group
from shapescript.lowering.fusion.tile_sizes import reduction_tiles
from shapescript.lowering.fusion.tiling import COMBINES, emit_tiles
from shapescript.lowering.linalg.generics import Generic
from shapescript.lowering.linalg.shapes import Shapes

_LARGEST_RESULT = 1 << 14
_LONG, _TALL = 1 << 15, 1 << 10


def _may_be_as_long_as(op: Generic, length: int) -> bool:
    known = sizes.product(op.extents[op.rank :]).literal
    return bool(op.combiner) and (known is None or known >= length)


def is_worth_splitting(op: Generic) -> bool:
    result = sizes.product(op.shape).literal
    if result is not None and result <= _LARGEST_RESULT and _may_be_as_long_as(op, _LONG):
        return True
    # Summing down columns: a tile of rows reads memory in order, and a strip of columns would not.
    widest = [loops for _, loops in op.inputs if len(loops) == len(op.extents)]
    return bool(widest) and _may_be_as_long_as(op, _TALL) and all(loops[-1] < op.rank for loops in widest)


def runs_down_rows(op: Generic) -> bool:
    """Whether it is a product that sums over the first axis of both factors."""
    is_first = all(loops and loops[0] >= op.rank for _, loops in op.inputs)
    return op.product is not None and len(op.inputs) == 2 and is_first and _may_be_as_long_as(op, _TALL)


def split_reductions(module: ir.Module) -> None:
    shapes = Shapes()
    generics = [op for op in mlir.walk(module.operation) if op.name == "linalg.generic"]
    whole = [op for op in generics if COMBINES not in op.attributes and op.operation.parent.name != "scf.forall"]
    for op in [Generic(op, shapes) for op in whole][::-1]:
        if is_worth_splitting(op):
            loops = [*range(op.rank, len(op.extents)), *(() if op.product else range(op.rank))]
            group = Group([op], [{op: loop} for loop in loops], "its partial results are combined next")
            with ir.InsertionPoint(op.op), op.op.location:
                op.result.replace_all_uses_with(*emit_tiles(shapes, group, reduction_tiles(shapes, group), [op]))
            op.op.erase()
