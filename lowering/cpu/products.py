"""Matrix products: register-tiled multiply-add microkernels, over packed panels of the right operand.

The sum is cut into blocks, and the columns into panels a few registers wide. A panel's block is
copied to the stack unless it is compact already. Then each few rows of the left operand are
broadcast against it, with the whole piece of the result in registers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch_mlir import ir

from shapescript.dialect import mlir, scalars
from shapescript.dialect.sizes import ONE, ZERO, Size, estimate
from shapescript.lowering.cpu import code
from shapescript.lowering.cpu.code import Int, Unit, Values
from shapescript.lowering.cpu.frame import Frame
from shapescript.lowering.cpu.lanes import Lanes, memory_type
from shapescript.lowering.cpu.loops import LoopNest
from shapescript.lowering.cpu.target import Cpu
from shapescript.lowering.shapes import element_bytes
from shapescript.lowering.stages import Loop, Stage

_DEPTH = 256  # steps of the sum in one block
_SHALLOW = 16  # the same, for few rows against an operand too large for the cache
_STREAMED = 1 << 18  # elements
_FEW, _TALLEST = 2, 8  # rows
_COMPACT_BYTES = 512  # Rows of the right operand that are at most this far apart are read in place.


@dataclass(frozen=True)
class _Shape:
    """What one product routine is specialised for. A size of None is an argument."""

    left: ir.Type
    right: ir.Type
    result: ir.Type
    sizes: tuple[int | None, ...]
    row_multiple: int
    adds: bool  # whether it adds to the result, instead of replacing it


class _Routine:
    def __init__(self, unit: Unit, cpu: Cpu, shape: _Shape, arguments: Sequence[ir.Value]) -> None:
        self.unit, self.cpu, self.shape = unit, cpu, shape
        self.left, self.right, self.result, *rest = arguments
        passed = iter(rest)
        sizes = [Int(next(passed) if size is None else size) for size in shape.sizes]
        (
            self.rows,
            self.columns,
            self.depth,
            self.left_row,
            self.left_step,
            self.right_step,
            self.right_column,
            self.result_row,
        ) = sizes
        self.lanes = cpu.vector_bytes // element_bytes(shape.result)
        self.widest = 4 if cpu.registers >= 32 else 2
        self.vector = code.vector_of(shape.result, self.lanes)
        self.panel = code.stack_memory(shape.result, min(self.depth.known or _DEPTH, _DEPTH) * self.widest * self.lanes)
        self.rows_copy = code.stack_memory(shape.result, _TALLEST * _DEPTH * (shape.left != shape.result))

    def read(self, lanes: Lanes, address: ir.Value, stride: Int, type_: ir.Type) -> ir.Value:
        value = lanes.vector(lanes.load(address, stride, type_))
        return value if type_ == self.shape.result else lanes.widen(value, type_)

    def emit(self) -> None:
        step, size = Int(_DEPTH), self.depth * self.right_step
        if (
            self.right_column.known == 1
            and (self.rows.known or 0) <= 4
            and (size.known is None or size.known > _STREAMED)
        ):
            # Each element is used only a few times, so memory sets the pace: read a few whole rows side by side.
            is_streamed = scalars.op("arith.andi", self.rows < 5, size > _STREAMED)
            step = (
                Int(scalars.select(is_streamed, _SHALLOW, step.ir)) if (self.depth.known or _DEPTH) > _SHALLOW else step
            )
        # An empty sum still takes one block, which writes the zeros.
        code.repeat(0, self.depth.max(1), step, lambda first: self.block(first, (self.depth - first).min(step)))

    def block(self, first: Int, depth: Int) -> None:
        column, registers = Int(0), self.widest
        while registers:
            width = registers * self.lanes
            stop = self.columns - self.columns % width
            if registers > 1 or self.columns.known is not None:
                code.repeat(column, stop, width, lambda at, n=registers: self.sweep(first, depth, at, n, None))  # type: ignore[misc]
                column = stop
            registers //= 2
        code.repeat(
            column,
            self.columns,
            self.lanes,
            lambda at: self.sweep(first, depth, at, 1, (self.columns - at).min(self.lanes)),
        )

    def pack(self, source: ir.Value, depth: Int, registers: int, mask: ir.Value | None) -> Values:
        lanes, element = Lanes(self.unit, self.cpu, self.lanes, mask), memory_type(self.shape.right)

        def step(k: Int) -> None:
            for j in range(registers):
                address = code.advance(source, k * self.right_step + self.right_column * (j * self.lanes), element)
                target = code.advance(self.panel, (k * registers + j) * self.lanes, self.shape.result)
                code.store(self.read(lanes, address, self.right_column, self.shape.right), target)

        def square(column: Int, k: Int) -> None:
            starts = (code.advance(source, k + self.right_column * (column + i), element) for i in range(self.lanes))
            lines = code.transposed([self.read(lanes, start, Int(1), self.shape.right) for start in starts])
            for i, line in enumerate(lines):
                code.store(
                    line, code.advance(self.panel, (k + i) * (registers * self.lanes) + column, self.shape.result)
                )

        done = Int(0)
        if self.right_step.known == 1 and self.right_column.known != 1 and mask is None:
            done = depth - depth % self.lanes
            code.repeat(
                0,
                registers * self.lanes,
                self.lanes,
                lambda j: code.repeat(0, done, self.lanes, partial(square, j)),
                unroll=False,
            )
        code.repeat(done, depth, 1, step)
        return [self.panel, Int(registers * self.lanes).ir]

    def height(self, registers: int) -> int:
        """As many rows as leave registers for the panel and a broadcast, or fewer if that saves a remainder."""
        most = min((self.cpu.registers - registers - 2) // registers, _TALLEST)
        even = next((rows for rows in range(most, 3, -1) if self.shape.row_multiple % rows == 0), None)
        return even or min(most, self.rows.known or most)

    def sweep(self, first: Int, depth: Int, column: Int, registers: int, live: Int | None) -> None:
        """Multiplies all rows by one panel, of which only `live` columns may exist."""
        mask = None if live is None else code.first_lanes(live, self.lanes)
        source = code.advance(
            self.right, first * self.right_step + column * self.right_column, memory_type(self.shape.right)
        )
        height, compact = self.height(registers), _COMPACT_BYTES // element_bytes(self.shape.result)
        if mask is not None or self.right_column.known != 1 or self.shape.right != self.shape.result:
            panel, stride = self.pack(source, depth, registers, mask)
        elif (self.right_step.known or compact + 1) <= compact:
            panel, stride = source, self.right_step.ir
        else:
            pays = scalars.op("arith.andi", self.right_step > compact, self.rows > height)
            panel, stride = code.choose(
                pays, lambda: self.pack(source, depth, registers, None), [source, self.right_step.ir]
            )
        whole = self.rows if self.shape.row_multiple % height == 0 else self.rows - self.rows % height

        def piece(row: Int, rows: int) -> None:
            totals = self.multiply(first, depth, row, rows, registers, panel, Int(stride))
            places = [
                (row + i) * self.result_row + column + j * self.lanes for i in range(rows) for j in range(registers)
            ]
            self.write(first, totals, [code.advance(self.result, place, self.shape.result) for place in places], mask)

        code.repeat(0, whole, height, lambda row: piece(row, height))
        if whole is not self.rows:
            code.repeat(whole, self.rows, 1, lambda row: piece(row, 1))

    def widened(self, starts: Values, depth: Int) -> list[ir.Value]:
        """Copies of narrow rows as f32, which can be broadcast straight from memory."""
        copies = [code.advance(self.rows_copy, i * _DEPTH, self.shape.result) for i in range(len(starts))]

        def step(k: Int) -> None:
            lanes = Lanes(self.unit, self.cpu, self.lanes, code.first_lanes((depth - k).min(self.lanes), self.lanes))
            for start, copy in zip(starts, copies, strict=True):
                address = code.advance(start, k * self.left_step, memory_type(self.shape.left))
                code.store(
                    self.read(lanes, address, self.left_step, self.shape.left), code.advance(copy, k, self.shape.result)
                )

        code.repeat(0, depth, self.lanes, step)
        return copies

    def multiply(
        self, first: Int, depth: Int, row: Int, rows: int, registers: int, panel: ir.Value, stride: Int
    ) -> Values:
        element, left_step = memory_type(self.shape.left), self.left_step
        starts = [code.advance(self.left, (row + i) * self.left_row + first * left_step, element) for i in range(rows)]
        if self.shape.left != self.shape.result:
            starts, element, left_step = self.widened(starts, depth), self.shape.result, Int(1)

        def step(k: Int, totals: Values) -> Values:
            line = code.advance(panel, k * stride, self.shape.result)
            columns = [
                code.load(code.advance(line, j * self.lanes, self.shape.result), self.vector) for j in range(registers)
            ]
            result: list[ir.Value] = []
            for start in starts:
                factor = code.splat(code.load(code.advance(start, k * left_step, element), element), self.lanes)
                result += [
                    code.multiply_add(factor, column, totals[len(result) + j]) for j, column in enumerate(columns)
                ]
            return result

        return code.fold(0, depth, 1, [mlir.constant(0, self.vector)] * (rows * registers), step)

    def write(self, first: Int, totals: Values, addresses: Values, mask: ir.Value | None) -> None:
        def added() -> Values:
            add = "arith.addf" if isinstance(self.shape.result, ir.FloatType) else "arith.addi"
            return [
                scalars.op(add, code.load(at, self.vector, mask), total)
                for total, at in zip(totals, addresses, strict=True)
            ]

        final = added() if self.shape.adds else totals if first.known == 0 else code.choose(first > 0, added, totals)
        for total, address in zip(final, addresses, strict=True):
            code.store(total, address, mask)


def _longest(loops: Sequence[Loop]) -> Loop:
    return max(reversed(loops), key=lambda loop: estimate(loop.extent))


def _call_routines(frame: Frame, stage: Stage, left: int, right: int) -> None:
    """Calls a routine for one row loop, one column loop and one summed loop, from inside all the others."""
    row, column, inner = _longest(stage.product_loops()[1]), stage.parallel[-1], _longest(stage.reductions)
    strides = row.strides[left], inner.strides[left], inner.strides[right], column.strides[right], row.strides[-1]
    types = [stage.operands[i].root.type.element_type for i in (left, right, -1)]
    outer_sums = [loop for loop in stage.reductions if loop is not inner]
    row_multiple = math.gcd(*(int(factor) for _, factor in row.extent.terms))

    def call(offsets: Sequence[Int], depth: Size, adds: bool) -> None:
        sizes = (row.extent, column.extent, depth, *strides)
        shape = _Shape(types[0], types[1], types[2], tuple(size.literal for size in sizes), row_multiple, adds)
        passed = [frame.size(size).ir for size in sizes if size.literal is None]

        def define(name: str) -> None:
            with frame.unit.function(name, [code.pointer()] * 3 + [code.integer()] * len(passed)) as arguments:
                _Routine(frame.unit, frame.cpu, shape, arguments).emit()

        operands = zip((left, right, -1), types, strict=True)
        addresses = [code.advance(frame.address(stage.operands[i]), offsets[i], memory_type(t)) for i, t in operands]
        frame.unit.call(frame.unit.once(shape, "product", define), [*addresses, *passed])

    def nest(loops: Sequence[Loop], offsets: Sequence[Int]) -> None:
        if outer_sums and len(loops) == len(outer_sums):
            call(offsets, ZERO, adds=False)
        if not loops:
            return call(offsets, inner.extent, adds=bool(outer_sums))
        steps = [frame.size(stride) for stride in loops[0].strides]

        def step(at: Int) -> None:
            nest(loops[1:], [offset + at * stride for offset, stride in zip(offsets, steps, strict=True)])

        code.repeat(0, frame.size(loops[0].extent), 1, step)

    nest([*(loop for loop in stage.parallel if loop not in (row, column)), *outer_sums], [Int(0)] * 3)


def emit_stage(frame: Frame, stage: Stage) -> None:
    if stage.factors is None or stage.parallel[-1].strides[-1] != ONE or not stage.product_loops()[1]:
        return LoopNest(frame, stage).emit()
    (left, right), rows = stage.factors, frame.size(_longest(stage.product_loops()[1]).extent)
    product = partial(_call_routines, frame, stage, left, right)
    steps = stage.reductions[-1].strides
    if not (steps[left] == steps[right] == 1 and stage.parallel[-1].strides[right] != 1) or (rows.known or 0) > _FEW:
        return product()
    # For so few rows, transposing the right operand would cost more than the dot products do.
    dots = LoopNest(frame, stage).emit
    return dots() if rows.known is not None else code.either(rows > _FEW, product, dots)
