"""Picks the code for a stage: loops, or for a matrix product a routine that all products of its shape share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.sizes import ONE, ZERO, Size, estimate, product
from shapescript.lowering.cpu.dots import FEW_ROWS, Dots
from shapescript.lowering.cpu.frame import Frame
from shapescript.lowering.cpu.loops import LoopNest
from shapescript.lowering.cpu.neon_panels import NeonPanels
from shapescript.lowering.cpu.paired_panels import Bf16Pairs, IntegerPairs, VnniPairs
from shapescript.lowering.cpu.panels import Panels
from shapescript.lowering.cpu.routines import FEW_ROWS_FOR_STRIPS, Routine, Shape, column_multiple
from shapescript.lowering.cpu.scope import call_shared
from shapescript.lowering.cpu.tile_panels import IntegerTiles, TilePanels
from shapescript.lowering.cpu.tiling import StridedLoop, TiledStage
from shapescript.lowering.cpu.windowed import Sides, emit_windowed
from shapescript.lowering.native import code, features
from shapescript.lowering.native.code import Int, Unit
from shapescript.lowering.native.lanes import memory_type


def _longest(loops: Sequence[StridedLoop]) -> StridedLoop:
    return max(reversed(loops), key=lambda loop: estimate(loop.extent))


def _by_rows(rows: Int, many: Callable[[], None], few: Callable[[], None], most: int = FEW_ROWS) -> None:
    if rows.known is None:
        return code.either(rows > most, many, few)
    return many() if rows.known > most else few()


def _all_rows(frame: Frame, loops: Sequence[StridedLoop]) -> Size:
    """The rows of all tiles. They choose the code, and so how a sum rounds, as a tile's depend on the number of threads."""
    return product(loop.extent for loop in loops).substitute({axis.extent: axis.size for axis in frame.kernel.axes})


def _call_routine(frame: Frame, shape: Shape, rows: Int, arguments: Sequence[ir.Value]) -> None:
    def call(kind: type[Routine], shape: Shape = shape) -> None:
        def define(name: str) -> None:
            with frame.unit.function(name, [x.type for x in arguments], features=kind.features) as parameters:
                kind(frame.unit, frame.cpu, shape, parameters).emit()

        frame.unit.call(frame.unit.once((kind, shape), kind.__name__, define), arguments)

    def first_offered(kinds: Sequence[tuple[Callable[[Unit], ir.Value], type[Routine]]], plain: type[Routine]) -> None:
        if not kinds or not frame.cpu.has_extensions:
            return call(plain)
        (is_offered, kind), *rest = kinds
        return code.either(is_offered(frame.unit), partial(call, kind), partial(first_offered, rest, plain))

    def panels() -> None:
        if frame.cpu.multiplies_by_lane:
            return call(NeonPanels)
        if isinstance(shape.result, ir.IntegerType) and shape.left != shape.result:
            are_bytes = mlir.width(shape.left) == mlir.width(shape.right) == 8 and left_step == 1
            return first_offered(
                [(features.has_tiles, IntegerTiles), (features.has_vnni, VnniPairs)][not are_bytes :], IntegerPairs
            )
        if is_bf16:
            kinds = [(features.has_tiles, TilePanels), (features.multiplies_bf16, Bf16Pairs)]
            return first_offered(kinds[left_step != 1 :], Panels)
        return call(Panels)

    *_, left_step, right_step, right_column, _ = shape.sizes
    is_bf16 = shape.left == shape.right == ir.BF16Type.get()
    if shape.strip_width:
        few = partial(call, Panels, replace(shape, has_few_rows=True))
        return _by_rows(rows, panels, few, FEW_ROWS if is_bf16 else FEW_ROWS_FOR_STRIPS)
    if not left_step == right_step == 1 or right_column == 1:
        return panels()
    # For so few rows, transposing the right operand would cost more than the dot products do.
    return _by_rows(rows, panels, partial(call, Dots))


def _type_of(element: ir.Value) -> ir.Type:
    """An integer's type does not say whether it has a sign, but the way in which it is widened does."""
    is_unsigned = any(user.name == "arith.extui" for user in mlir.users(element))
    return ir.IntegerType.get_unsigned(mlir.width(element.type)) if is_unsigned else element.type


def _emit_contraction(frame: Frame, stage: TiledStage, left: int, right: int) -> None:
    """Calls a routine for one row loop, one column loop and one summed loop, from inside all the others."""
    row, column, inner = _longest(stage.row_loops), stage.parallel[-1], _longest(stage.reductions)
    strides = row.strides[left], inner.strides[left], inner.strides[right], column.strides[right], row.strides[-1]
    types = [_type_of(stage.elements[left]), _type_of(stage.elements[right]), stage.op.element]
    outer_sums = [loop for loop in stage.reductions if loop is not inner]
    all_rows = _all_rows(frame, [row])
    row_multiple = math.gcd(*(int(factor) for _, factor in row.extent.terms))

    def call(offsets: Sequence[Int], depth: Size, adds: bool) -> None:
        sizes = (all_rows, row.extent, column.extent, depth, *strides)
        known = tuple(size.literal for size in sizes)
        if stage.op.strip_width:  # Knowing the other sizes would gain little, and one routine can serve a whole model.
            known = (0, *[None] * 3, *(1 if n == 1 else None for n in known[4:6]), 0, 0, None)
        multiples = 1 if stage.op.strip_width else row_multiple, column_multiple(stage)
        shape = Shape(types[0], types[1], types[2], known, *multiples, adds, stage.op.strip_width)
        passed = [frame.size(size).ir for size, n in zip(sizes, known, strict=True) if n is None]
        operands = zip((left, right, -1), types, strict=True)
        addresses = [code.advance(frame.address(stage.operands[i]), offsets[i], memory_type(t)) for i, t in operands]
        _call_routine(frame, shape, frame.size(all_rows), [*addresses, *passed])

    def nest(loops: Sequence[StridedLoop], offsets: Sequence[Int]) -> None:
        if outer_sums and len(loops) == len(outer_sums):
            call(offsets, ZERO, adds=False)
        if not loops:
            return call(offsets, inner.extent, adds=bool(outer_sums))
        steps = [frame.size(stride) for stride in loops[0].strides]

        def step(at: Int) -> None:
            nest(loops[1:], [offset + at * stride for offset, stride in zip(offsets, steps, strict=True)])

        code.repeat(0, frame.size(loops[0].extent), 1, step)

    nest([*(loop for loop in stage.parallel if loop not in (row, column)), *outer_sums], [Int(0)] * 3)


def _emit_loops(frame: Frame, stage: TiledStage) -> None:
    call_shared(frame, stage, "loops", lambda scope: LoopNest(scope, stage).emit())


def _emit_windowed(frame: Frame, stage: TiledStage) -> None:
    """Packing a panel pays only if several rows use it."""
    sides, loops = Sides(stage), partial(_emit_loops, frame, stage)
    kind = (
        "windowed",
        sides.left_is_strided,
        *map(stage.reductions.index, sides.sums),
        stage.op.strip_width,
        column_multiple(stage),
    )
    panels = partial(call_shared, frame, stage, kind, lambda scope: emit_windowed(scope, stage))
    if stage.op.strip_width:
        return panels()
    return _by_rows(frame.size(_all_rows(frame, sides.rows)), panels, loops) if sides.suit_panels else loops()


def emit_stage(frame: Frame, stage: TiledStage) -> None:
    is_plain = not stage.op.strip_width or (len(stage.reductions) == 1 and bool(stage.row_loops))
    if stage.op.contraction and (stage.op.has_prologue or stage.op.gathered or not is_plain):
        return _emit_windowed(frame, stage)
    if stage.factors is None or stage.parallel[-1].strides[-1] != ONE or not stage.row_loops:
        return _emit_loops(frame, stage)
    return _emit_contraction(frame, stage, *stage.factors)
