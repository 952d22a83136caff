"""Picks the code for a stage: loops, or for a matrix product a routine that all products of its shape share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch_mlir import ir

from shapescript.dialect.sizes import ONE, ZERO, Size, estimate, product
from shapescript.lowering.cpu.dots import FEW_ROWS, Dots
from shapescript.lowering.cpu.frame import Frame
from shapescript.lowering.cpu.loops import LoopNest
from shapescript.lowering.cpu.neon_panels import NeonPanels
from shapescript.lowering.cpu.panels import PairedPanels, Panels
from shapescript.lowering.cpu.routines import FEW_ROWS_FOR_STRIPS, Routine, Shape
from shapescript.lowering.cpu.scope import call_shared
from shapescript.lowering.cpu.tiling import StridedLoop, TiledStage
from shapescript.lowering.cpu.windowed import Sides, emit_windowed
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Int
from shapescript.lowering.native.features import multiplies_bf16
from shapescript.lowering.native.lanes import memory_type


def _longest(loops: Sequence[StridedLoop]) -> StridedLoop:
    return max(reversed(loops), key=lambda loop: estimate(loop.extent))


def _by_rows(rows: Int, many: Callable[[], None], few: Callable[[], None], most: int = FEW_ROWS) -> None:
    if rows.known is None:
        return code.either(rows > most, many, few)
    return many() if rows.known > most else few()


def _call_routine(frame: Frame, shape: Shape, rows: Int, arguments: Sequence[ir.Value]) -> None:
    def call(kind: type[Routine], shape: Shape = shape) -> None:
        def define(name: str) -> None:
            with frame.unit.function(name, [x.type for x in arguments], features=kind.features) as parameters:
                kind(frame.unit, frame.cpu, shape, parameters).emit()

        frame.unit.call(frame.unit.once((kind, shape), kind.__name__, define), arguments)

    def panels() -> None:
        if frame.cpu.may_multiply_bf16 and shape.left == shape.right == ir.BF16Type.get():
            return code.either(multiplies_bf16(frame.unit), partial(call, PairedPanels), partial(call, Panels))
        return call(NeonPanels if frame.cpu.multiplies_by_lane else Panels)

    if shape.strip_width:
        return _by_rows(rows, panels, partial(call, Panels, replace(shape, has_few_rows=True)), FEW_ROWS_FOR_STRIPS)
    *_, left_step, right_step, right_column, _ = shape.sizes
    if not left_step == right_step == 1 or right_column == 1:
        return panels()
    # For so few rows, transposing the right operand would cost more than the dot products do.
    return _by_rows(rows, panels, partial(call, Dots))


def _emit_contraction(frame: Frame, stage: TiledStage, left: int, right: int) -> None:
    """Calls a routine for one row loop, one column loop and one summed loop, from inside all the others."""
    row, column, inner = _longest(stage.row_loops), stage.parallel[-1], _longest(stage.reductions)
    strides = row.strides[left], inner.strides[left], inner.strides[right], column.strides[right], row.strides[-1]
    types = [stage.operands[i].root.type.element_type for i in (left, right, -1)]
    outer_sums = [loop for loop in stage.reductions if loop is not inner]
    row_multiple = math.gcd(*(int(factor) for _, factor in row.extent.terms))

    def call(offsets: Sequence[Int], depth: Size, adds: bool) -> None:
        sizes = (row.extent, column.extent, depth, *strides)
        known = tuple(size.literal for size in sizes)
        shape = Shape(types[0], types[1], types[2], known, row_multiple, adds, stage.op.strip_width)
        passed = [frame.size(size).ir for size in sizes if size.literal is None]
        operands = zip((left, right, -1), types, strict=True)
        addresses = [code.advance(frame.address(stage.operands[i]), offsets[i], memory_type(t)) for i, t in operands]
        _call_routine(frame, shape, frame.size(row.extent), [*addresses, *passed])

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
    kind = "windowed, with a strided left operand" if sides.left_is_strided else "windowed"
    kind += (
        f", with the sums {[stage.reductions.index(x) for x in sides.sums]}" + f", in strips of {stage.op.strip_width}"
    )
    panels = partial(call_shared, frame, stage, kind, lambda scope: emit_windowed(scope, stage))
    if stage.op.strip_width:
        return panels()
    return (
        _by_rows(frame.size(product(loop.extent for loop in sides.rows)), panels, loops)
        if sides.suit_panels
        else loops()
    )


def emit_stage(frame: Frame, stage: TiledStage) -> None:
    is_plain = not stage.op.strip_width or (len(stage.reductions) == 1 and bool(stage.row_loops))
    if stage.op.contraction and (stage.op.has_prologue or stage.op.gathered or not is_plain):
        return _emit_windowed(frame, stage)
    if stage.factors is None or stage.parallel[-1].strides[-1] != ONE or not stage.row_loops:
        return _emit_loops(frame, stage)
    return _emit_contraction(frame, stage, *stage.factors)
