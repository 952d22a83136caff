"""The microkernel of a product of bf16 or of 8-bit integers on Intel's AMX.

AMX has eight tiles of 16 rows of 64 bytes. One instruction adds to a tile of 16 by 16 sums the product of 16 rows of
32 or 64 terms and a tile that is 16 steps of a `Packed` panel. Here tiles 0 to 3 hold a square of 32 by 32
sums, 4 and 5 its rows of the left operand, and 6 and 7 its columns of the panel.
"""

from __future__ import annotations

from functools import partial

from torch_mlir import ir
from torch_mlir.dialects import llvm

from shapescript.dialect import mlir
from shapescript.dialect.scalars import compare, op
from shapescript.lowering.cpu.paired_panels import Packed
from shapescript.lowering.cpu.routines import STEPS
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Int, Values

SIDE, ROW_BYTES, TILES = 16, 64, 8
_LEFT, _RIGHT = 4, 6
# What `ldtilecfg` reads: the palette, and then each tile's bytes in a row, as 16 bits, and its rows.
_CONFIGURATION = [1, *[0] * 15, *[ROW_BYTES, 0] * TILES, *[0] * 16, *[SIDE] * TILES, *[0] * 8]


def instruction(text: str, *operands: ir.Value) -> None:
    """Emits one instruction in AT&T's syntax. LLVM never uses the tiles itself, so it need not know of them."""
    constraints = ",".join([*"r" * len(operands), "~{memory}"])
    llvm.InlineAsmOp(None, list(operands), text, constraints, has_side_effects=True)


class TilePanels(Packed):
    """The left operand's terms must be adjacent."""

    features = ("+amx-tile", "+amx-bf16", "+amx-int8")

    @property
    def product(self) -> str:
        """The instruction that multiplies two tiles."""
        return "tdpbf16ps"

    def emit(self) -> None:
        self.padded_rows = code.stack_memory(self.shape.result, 2 * SIDE * STEPS)
        self.sums = code.stack_memory(self.shape.result, 4 * SIDE * SIDE)
        configuration, byte = code.stack_memory(code.integer(), len(_CONFIGURATION) // 8), code.integer(8)
        for i, number in enumerate(_CONFIGURATION):
            code.store(mlir.constant(number, byte), code.advance(configuration, i, byte))
        instruction("ldtilecfg ($0)", configuration)
        super().emit()
        instruction("tilerelease")

    def sweep(self, first: Int, depth: Int, registers: int, mask: ir.Value | None, column: Int) -> None:
        panel, _ = self.pack(first, depth, column, registers, mask)
        steps, zeros = (self.steps(depth) + (SIDE - 1)) // SIDE * SIDE, mlir.constant(0, self.vector)

        def clear(at: Int) -> None:
            code.store(zeros, code.advance(panel, at * SIDE, self.shape.result))

        def piece(halves: int, row: Int) -> None:
            rows = self.rows_for_tiles(first, depth, steps, row, halves * SIDE)
            for j in range(0, registers, 2):
                part, count = code.advance(panel, j * SIDE, self.shape.result), min(registers, 2)
                self.multiply(rows, halves, part, registers * ROW_BYTES, count, steps)
                write = partial(self.write_row, first, row, column + j * SIDE, count, mask)
                code.repeat(0, (self.rows - row).min(halves * SIDE), 1, write, unroll=False)

        code.repeat(self.steps(depth) * registers, steps * registers, 1, clear, unroll=False)
        whole = (self.rows + (SIDE - 1)) // (2 * SIDE) * (2 * SIDE)
        code.repeat(0, whole, 2 * SIDE, partial(piece, 2), unroll=False)
        code.repeat(whole, self.rows, SIDE, partial(piece, 1), unroll=False)

    def rows_for_tiles(self, first: Int, depth: Int, steps: Int, row: Int, count: int) -> Values:
        """Gives an address and a stride in bytes. Rows that do not fill their tiles are copied, with zeros after them."""

        def copied() -> Values:
            def copy(i: Int, step: Int) -> None:
                start = self.left_at((row + i).min(self.rows - 1), first + step * self.terms)
                line = self.along_sum(
                    start, Int(1), self.shape.left, (depth - step * self.terms).min(self.terms * SIDE)
                )
                code.store(line, code.advance(self.padded_rows, i * STEPS + step, self.shape.result))

            code.repeat(
                0, count, 1, lambda i: code.repeat(0, steps, SIDE, partial(copy, i), unroll=False), unroll=False
            )
            return [self.padded_rows, Int(STEPS * 4).ir]

        is_short = op("arith.ori", self.rows < row + count, compare("ne", (steps * self.terms).ir, depth.ir))
        return code.choose(is_short, copied, [self.left_at(row, first), (self.left_row * (4 // self.terms)).ir])

    def multiply(self, rows: Values, halves: int, panel: ir.Value, panel_stride: int, count: int, steps: Int) -> None:
        """Leaves in `sums` the product of `halves` tiles of rows and `count` tiles of columns."""
        byte, pairs = code.integer(8), [(i, j) for i in range(halves) for j in range(count)]

        def add(step: Int) -> None:
            for i in range(halves):
                start = code.advance(rows[0], Int(rows[1]) * (i * SIDE) + step * 4, byte)
                instruction(f"tileloadd ($0,$1,1), %tmm{_LEFT + i}", start, rows[1])
            for j in range(count):
                start = code.advance(panel, step * panel_stride + j * ROW_BYTES, byte)
                instruction(f"tileloadd ($0,$1,1), %tmm{_RIGHT + j}", start, Int(panel_stride).ir)
            for i, j in pairs:
                instruction(f"{self.product} %tmm{_RIGHT + j}, %tmm{_LEFT + i}, %tmm{2 * i + j}")

        for i, j in pairs:
            instruction(f"tilezero %tmm{2 * i + j}")
        code.repeat(0, steps, SIDE, add, unroll=False)
        for i, j in pairs:
            start = code.advance(self.sums, (2 * i * SIDE + j) * ROW_BYTES, byte)
            instruction(f"tilestored %tmm{2 * i + j}, ($0,$1,1)", start, Int(2 * ROW_BYTES).ir)

    def write_row(self, first: Int, row: Int, column: Int, count: int, mask: ir.Value | None, i: Int) -> None:
        starts = (code.advance(self.sums, (i * 2 + j) * SIDE, self.shape.result) for j in range(count))
        places = self.results_at(row + i, column, count)
        self.write(first, [code.load(start, self.vector) for start in starts], places, mask)


class IntegerTiles(TilePanels):
    terms = 4

    @property
    def product(self) -> str:
        left, right = ("su"[ir.IntegerType(type_).is_unsigned] for type_ in (self.shape.left, self.shape.right))
        return f"tdpb{left}{right}d"
