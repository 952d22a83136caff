"""Shares a long reduction with a small result, or one down columns, among the workers.

One kernel reduces each tile of the reduced loops into a partial result, and an ordinary reduction then
combines those in order. The tiles depend on the sizes alone, so the number of threads changes no bit.
"""

from __future__ import annotations

from torch_mlir import ir

from shapescript.dialect import mlir, sizes
from shapescript.lowering.generics import Generic, make_generic
from shapescript.lowering.grouping import Group
from shapescript.lowering.shapes import Shapes, Window
from shapescript.lowering.tile_sizes import reduction_tiles
from shapescript.lowering.tiling import Tiler, emit_forall

_LARGEST_RESULT = 1 << 14
_LONG, _TALL = 1 << 15, 1 << 10


def _is_worth_splitting(op: Generic) -> bool:
    result, length = sizes.product(op.shape).literal, sizes.product(op.extents[op.rank :]).literal
    if result is not None and result <= _LARGEST_RESULT and (length is None or length >= _LONG):
        return bool(op.combiner)
    # Summing down columns: a tile of rows reads memory in order, and a strip of columns would not.
    widest = [loops for _, loops in op.inputs if len(loops) == len(op.extents)]
    return (
        bool(op.combiner and widest)
        and all(loops[-1] < op.rank for loops in widest)
        and (length is None or length >= _TALL)
    )


def split_reductions(module: ir.Module) -> None:
    shapes = Shapes()
    for op in [Generic(op, shapes) for op in mlir.walk(module.operation) if op.name == "linalg.generic"][::-1]:
        if _is_worth_splitting(op):
            with ir.InsertionPoint(op.op), op.op.location:
                op.result.replace_all_uses_with(_split(shapes, op))
            op.op.erase()


def _split(shapes: Shapes, op: Generic) -> ir.Value:
    summed = range(op.rank, len(op.extents))
    loops = [*summed, *(() if op.product else range(op.rank))]
    group = Group([op], [{op: loop} for loop in loops], "its partial results are combined next")
    tiles = reduction_tiles(shapes, group)
    counts = [tile.count for tile in tiles[: len(summed)]]

    def place(positions: list[sizes.Size], tiler: Tiler) -> list[Window]:
        own = tiler.window(op.shape, tiler.axes_of(op))
        return [
            Window(
                [*positions[: len(summed)], *own.starts],
                [*[sizes.ONE] * len(summed), *own.lengths],
                [1] * len(op.extents),
            )
        ]

    (partial,) = emit_forall(shapes, group, tiles, {op: shapes.empty([*counts, *op.shape], op.element)}, place)
    map_ = (*summed, *range(op.rank))
    return make_generic(shapes, [*op.shape, *counts], [(partial, map_)], op.element, lambda x: x, op.rank, op.combiner)
