"""A product as register-tiled multiply-add microkernels, over packed panels of the right operand.

The sum is cut into blocks, and the columns into panels a few registers wide. A panel's block is
copied to the stack unless it is compact already, as frozen weights are. Then each few rows of the left operand are
broadcast against it, with the whole piece of the result in registers, while the next panel is fetched.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from functools import partial

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.scalars import op, select
from shapescript.lowering.cpu.fetching import Fetch, Fetcher, LineFetcher, StripFetcher
from shapescript.lowering.cpu.routines import STEPS, UNROLLED, Routine
from shapescript.lowering.linalg.shapes import element_bytes
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Int, Values
from shapescript.lowering.native.lanes import memory_type

STRIP_STEPS = 512  # in a block of strips, which need no room on the stack
_UNROLLED_FROM, _UNROLLED_DEPTH = 12, 256  # A microkernel is unrolled if it has this many sums, and this many steps.
_SHALLOW, _FEW_ROWS = 8, 12  # the steps in a block, for this few rows against an operand too large for the cache
_MOST_BLOCKS = 4096  # Shallow blocks deepen rather than multiply, so that a long sum stays accurate.
_FAR = 1 << 17  # The right operand is taken to come from memory if it spans this many elements.
_TALLEST, _BAND = 8, 48  # rows
_COMPACT_BYTES = 512  # Steps of an operand that are at most this far apart are read in place.


class Panels(Routine):
    @property
    def reads_strips(self) -> bool:
        """Whether the microkernel reads the right operand's strips where they lie. For many rows, narrow ones are widened first."""
        return bool(self.strip_width) and (self.shape.right == self.shape.result or self.shape.has_few_rows)

    def emit(self) -> None:
        self.panel = code.stack_memory(
            self.shape.result, (min((self.depth.known or STEPS) + self.lanes, STEPS) * self.widest + 1) * self.lanes
        )
        self.compact = _COMPACT_BYTES // element_bytes(self.shape.result)
        is_narrow = self.shape.left != self.shape.result
        is_turned = self.left_row.known == 1 and self.left_step.known != 1
        self.copies_bands = is_turned and (is_narrow or (self.left_step.known or _FAR) > self.compact)
        self.rows_copy = code.stack_memory(
            self.shape.result, STEPS * (_BAND if self.copies_bands else _TALLEST * is_narrow)
        )
        span = (self.depth * self.right_step).max(self.columns * self.right_column)
        self.may_be_far = (span.known or _FAR) >= _FAR and (self.depth.known or STEPS) > STEPS // 2
        self.is_far, step = span > _FAR - 1, Int(STEPS * self.terms)
        if self.reads_strips and not is_narrow and not self.copies_bands:
            step = Int(STRIP_STEPS * self.terms)
        elif (
            not self.strip_width
            and self.may_be_far
            and self.right_column.known == 1
            and (self.rows.known or 0) <= _FEW_ROWS
        ):
            # Each element is used only a few times, so memory sets the pace: read a few whole rows side by side.
            shallow = (self.depth // _MOST_BLOCKS * 2).max(_SHALLOW).min(step)
            step = Int(select(op("arith.andi", self.rows < _FEW_ROWS + 1, self.is_far), shallow.ir, step.ir))
        # An empty sum still takes one block, which writes the zeros.
        code.repeat(
            0, self.depth.max(1), step, lambda first: self.block(first, (self.depth - first).min(step)), unroll=False
        )

    def block(self, first: Int, depth: Int) -> None:
        column, registers = Int(0), self.widest
        while registers:
            width = registers * self.lanes
            stop = self.columns - self.columns % width
            is_last = self.shape.column_multiple % width == 0
            if registers > 1 or is_last or self.columns.known is not None:
                code.repeat(column, stop, width, partial(self.sweep, first, depth, registers, None), unroll=False)
                column = stop
            if is_last:
                return
            registers //= 2

        def last(at: Int) -> None:
            self.sweep(first, depth, 1, code.first_lanes((self.columns - at).min(self.lanes), self.lanes), at)

        code.repeat(column, self.columns, self.lanes, last)

    def steps(self, depth: Int) -> Int:
        return (depth + (self.terms - 1)) // self.terms

    def across_sum(
        self, at: Callable[[Int], ir.Value], k: Int, stop: Int, stride: Int, type_: ir.Type, mask: ir.Value | None
    ) -> ir.Value:
        """A register of rows or of columns, for the step that starts at `k`. The block ends at `stop`."""
        return self.read(at(k), stride, type_, mask)

    def along_sum(self, address: ir.Value, stride: Int, type_: ir.Type, count: Int | None = None) -> ir.Value:
        """A register of successive steps, from `count` elements if there are no more."""
        return self.read(address, stride, type_, None if count is None else code.first_lanes(count, self.lanes))

    def multiply_add(self, factor: ir.Value, column: ir.Value, total: ir.Value) -> ir.Value:
        return code.multiply_add(factor, column, total)

    def pack(self, first: Int, depth: Int, column: Int, registers: int, mask: ir.Value | None) -> Values:
        width = registers * self.lanes

        def put(line: ir.Value, step: Int, j: Int | int) -> None:
            code.store(line, code.advance(self.panel, step * width + j, self.shape.result))

        def lines(step: Int) -> None:
            for j in range(0, width, self.lanes):
                at, k = partial(self.right_at, column=column + j), first + step * self.terms
                put(self.across_sum(at, k, first + depth, self.right_column, self.shape.right, mask), step, j)

        def square(j: Int, step: Int) -> None:
            starts = (self.right_at(first + step * self.terms, column + j + i) for i in range(self.lanes))
            for i, line in enumerate(code.transposed([self.along_sum(at, Int(1), self.shape.right) for at in starts])):
                put(line, step + i, j)

        def squares(j: Int) -> None:
            code.repeat(0, done, self.lanes, partial(square, j), unroll=False)

        done = Int(0)
        if self.right_step.known == 1 and self.right_column.known != 1 and mask is None:
            done = depth // (self.lanes * self.terms) * self.lanes
            code.repeat(0, width, self.lanes, squares, unroll=False)
        code.repeat(done, self.steps(depth), 1, lines)
        return [self.panel, Int(width).ir]

    def height(self, registers: int) -> int:
        """As many rows as leave registers for the panel and a broadcast, or fewer if that saves a remainder."""
        most = min((self.cpu.registers - registers - 2) // registers, _TALLEST)
        even = next((rows for rows in range(most, 3, -1) if self.shape.row_multiple % rows == 0), None)
        return even or min(most, self.rows.known or most)

    def rows_in_pieces(self, height: int) -> Int:
        """The rows that go `height` at a time. The others go one by one, which wastes most of the registers.

        So if three or more would be left, a last piece overhangs, and does the last row again for each missing one.
        """
        if self.shape.row_multiple % height == 0:
            return self.rows
        rest = self.rows % height
        if self.left_row.known == 1:  # Adjacent rows are read from the first one's address, so none may be missing.
            return self.rows - rest
        return self.rows - rest * (Int(1) - (rest // 3).min(1))

    def sweep(self, first: Int, depth: Int, registers: int, mask: ir.Value | None, column: Int) -> None:
        """Multiplies all rows by one panel, of which only the columns in `mask` may exist."""
        source = self.right_at(first, column)
        height, compact = self.height(registers), self.compact
        if self.reads_strips:
            panel, stride = source, self.right_step.ir
        elif mask is not None or self.right_column.known != 1 or self.shape.right != self.shape.result:
            panel, stride = self.pack(first, depth, column, registers, mask)
        elif (self.right_step.known or compact + 1) <= compact:
            panel, stride = source, self.right_step.ir
        else:
            pays = op("arith.andi", self.right_step > compact, self.rows > height)
            panel, stride = code.choose(
                pays, lambda: self.pack(first, depth, column, registers, None), [source, self.right_step.ir]
            )
        whole = self.rows_in_pieces(height)
        pieces, fetcher = (whole + (height - 1)) // height, Fetcher()
        if registers == self.widest and self.strip_width:
            fetcher = StripFetcher(self, first, depth, column, pieces)
        elif registers == self.widest and self.may_be_far and 1 in (self.right_column.known, self.right_step.known):
            fetcher = LineFetcher(self, first, depth, column, pieces, self.is_far)

        def piece(rows: int, fetcher: Fetcher, row: Int) -> None:
            totals: Values = [mlir.constant(0, self.vector)] * (rows * registers)
            is_full = whole is self.rows
            own = [row + i if is_full or not i else (row + i).min(self.rows - 1) for i in range(rows)]
            if self.copies_bands:
                factors = self.band_of_factors(first, depth, row, rows, _BAND - _BAND % height)
            else:
                factors = self.factors(first, depth, own)
            accumulate = partial(self.accumulate, *factors, panel, Int(stride))
            totals = fetcher.fold(row // height, self.steps(depth), totals, accumulate)
            places = [(at, column + j * self.lanes) for at in own for j in range(registers)]
            self.write(first, totals[::-1], places[::-1], mask)  # The last row is written after those that overhang.

        code.repeat(0, whole, height, partial(piece, height, fetcher), unroll=False)
        if whole is not self.rows:
            code.repeat(whole, self.rows, 1, partial(piece, 1, Fetcher()), unroll=False)

    def factors(self, first: Int, depth: Int, rows: Sequence[Int]) -> tuple[Values, Int]:
        """Where each row starts, and its stride. Narrow rows are copied, so that they can be broadcast from memory."""
        if self.shape.left == self.shape.result:
            return [self.left_at(row, first) for row in rows], self.left_step
        copies = [code.advance(self.rows_copy, i * STEPS, self.shape.result) for i in range(len(rows))]

        def copy(step: Int) -> None:
            k = step * self.terms
            count = (depth - k).min(self.lanes * self.terms)
            for row, start in zip(rows, copies, strict=True):
                line = self.along_sum(self.left_at(row, first + k), self.left_step, self.shape.left, count)
                code.store(line, code.advance(start, step, self.shape.result))

        code.repeat(0, self.steps(depth), self.lanes, copy, unroll=False)
        return copies, Int(1)

    def band_of_factors(self, first: Int, depth: Int, row: Int, rows: int, band: int) -> tuple[Values, Int]:
        """The same for a transposed operand. Far apart, its steps would evict each other, so a band is copied."""

        def copied() -> Values:
            def copy(step: Int) -> None:
                for i in range(0, _BAND, self.lanes):
                    at, k = partial(self.left_at, row + i), first + step * self.terms
                    mask = code.first_lanes((self.rows - row - i).max(0).min(self.lanes), self.lanes)
                    line = self.across_sum(at, k, first + depth, Int(1), self.shape.left, mask)
                    code.store(line, code.advance(self.rows_copy, step * _BAND + i, self.shape.result))

            with code.when(row % band < 1):
                code.repeat(0, self.steps(depth), 1, copy, unroll=False)
            return [code.advance(self.rows_copy, row % band, self.shape.result), Int(_BAND).ir]

        if self.shape.left != self.shape.result or self.left_step.known is not None:
            start, stride = copied()
        else:
            start, stride = code.choose(
                self.left_step > self.compact, copied, [self.left_at(row, first), self.left_step.ir]
            )
        return [code.advance(start, i, self.shape.result) for i in range(rows)], Int(stride)

    def accumulate(
        self,
        starts: Values,
        left_step: Int,
        panel: ir.Value,
        stride: Int,
        first: Int,
        stop: Int,
        totals: Values,
        fetch: Fetch,
    ) -> Values:
        """The microkernel: adds the steps from `first` to `stop` to the sums in `totals`."""
        step = partial(self.step, starts, left_step, panel, stride)

        def several(k: Int, sums: Values) -> Values:
            fetch(k)
            return functools.reduce(lambda own, i: step(k + i, own), range(UNROLLED), sums)

        if len(totals) >= _UNROLLED_FROM and (self.depth.known or STEPS) >= _UNROLLED_DEPTH:
            whole = stop - (stop - first) % UNROLLED
            totals, first = code.fold(first, whole, UNROLLED, totals, several, unroll=False), whole
        return code.fold(first, stop, 1, totals, step)

    def factor(self, start: ir.Value, k: Int, stride: Int) -> ir.Value:
        """The element of one row of the left operand at a step of the block."""
        return code.load(code.advance(start, k * stride, self.shape.result), self.shape.result)

    def from_panel(self, panel: ir.Value, line: Int, column: int) -> ir.Value:
        if not self.reads_strips:
            return code.load(code.advance(panel, line + column, self.shape.result), self.vector)
        element = memory_type(self.shape.right)
        strip = code.advance(
            panel, self.depth * (column - column % self.strip_width) + column % self.strip_width, element
        )
        return self.read(code.advance(strip, line, element), Int(1), self.shape.right)

    def step(self, starts: Values, left_step: Int, panel: ir.Value, stride: Int, k: Int, totals: Values) -> Values:
        columns = [self.from_panel(panel, k * stride, j * self.lanes) for j in range(len(totals) // len(starts))]
        result: list[ir.Value] = []
        for start in starts:
            factor = code.splat(self.factor(start, k, left_step), self.lanes)
            result += [self.multiply_add(factor, column, totals[len(result) + j]) for j, column in enumerate(columns)]
        return result
