"""What the routines for matrix products share: their operands, and what each is specialised for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from shapescript.lowering.cpu.schedule import VECTOR_MULTIPLE
from shapescript.lowering.cpu.tiling import TiledStage
from shapescript.lowering.linalg.shapes import element_bytes
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Int, Unit
from shapescript.lowering.native.lanes import Lanes, memory_type
from shapescript.lowering.native.target import Cpu

STEPS = 256  # of the microkernel, in one block
UNROLLED = 4  # the steps in each turn of a microkernel's loop
FEW_ROWS_FOR_STRIPS = 24


@dataclass(frozen=True)
class Shape:
    """A size of None is an argument, after the three addresses."""

    left: ir.Type
    right: ir.Type
    result: ir.Type
    sizes: tuple[int | None, ...]
    row_multiple: int
    column_multiple: int
    adds: bool  # whether it adds to the result, instead of replacing it
    strip_width: int = 0  # if the right operand has been packed by `strips.py`
    has_few_rows: bool = False  # for strips, so that memory sets the pace


def column_multiple(stage: TiledStage) -> int:
    """A number that divides the columns of every tile. Only tiles of strips are sure to start at a whole panel."""
    return math.gcd(stage.op.shape[-1].literal or 1, VECTOR_MULTIPLE) if stage.op.strip_width else 1


class Routine:
    """`result[rows, columns] = left[rows, depth] @ right[depth, columns]`. The result's rows are contiguous."""

    features: tuple[str, ...] = ()  # what it needs beyond the CPU's variant
    terms = 1  # of the sum, in one step of the microkernel

    def __init__(self, unit: Unit, cpu: Cpu, shape: Shape, arguments: Sequence[ir.Value]) -> None:
        self.unit, self.cpu, self.shape = unit, cpu, shape
        self.left, self.right, self.result, *rest = arguments
        passed = iter(rest)
        given = (Int(next(passed) if n is None else n) for n in shape.sizes)
        self.all_rows, self.rows, self.columns, self.depth, *strides = given  # The first are those of all tiles.
        self.left_row, self.left_step, self.right_step, self.right_column, self.result_row = strides
        self.strip_width = shape.strip_width
        if shape.strip_width:
            self.right_step, self.right_column = Int(self.strip_width), Int(1)
        self.lanes = cpu.vector_bytes // element_bytes(shape.result)
        self.widest = cpu.panel_bytes // cpu.vector_bytes  # the registers across a panel
        self.vector = code.vector_of(shape.result, self.lanes)

    def emit(self) -> None:
        raise NotImplementedError

    def left_at(self, row: Int, k: Int) -> ir.Value:
        return code.advance(self.left, row * self.left_row + k * self.left_step, memory_type(self.shape.left))

    def right_at(self, k: Int, column: Int) -> ir.Value:
        if self.shape.strip_width:
            offset = (column // self.strip_width * self.depth + k) * self.strip_width + column % self.strip_width
        else:
            offset = k * self.right_step + column * self.right_column
        return code.advance(self.right, offset, memory_type(self.shape.right))

    def result_row_at(self, row: Int) -> Int:
        return row * self.result_row

    def read(self, address: ir.Value, stride: Int, type_: ir.Type, mask: ir.Value | None = None) -> ir.Value:
        """A register of an operand's elements, in the result's type."""
        lanes = Lanes(self.unit, self.cpu, self.lanes, mask)
        value = lanes.vector(lanes.load(address, stride, type_))
        return value if type_ == self.shape.result else lanes.widen(value, type_)

    def results_at(self, row: Int, column: Int, registers: int = 1) -> list[ir.Value]:
        """The addresses of some registers side by side, in a form that takes one of the CPU's registers for all."""
        start = code.advance(self.result, self.result_row_at(row) + column, self.shape.result)
        return [code.advance(start, j * self.lanes, self.shape.result) for j in range(registers)]

    def write(self, first: Int, totals: code.Values, addresses: code.Values, mask: ir.Value | None) -> None:
        """Stores the sums of the block that starts at step `first`."""

        def added() -> code.Values:
            return [code.add(code.load(at, self.vector, mask), x) for x, at in zip(totals, addresses, strict=True)]

        final = added() if self.shape.adds else totals if first.known == 0 else code.choose(first > 0, added, totals)
        for total, address in zip(final, addresses, strict=True):
            code.store(total, address, mask)
