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

DEEP_STEPS = 512  # in a block whose left operand is not copied
_LONG_PIECE, _WIDE_RESULT = 128, 1024  # steps, and columns
_UNROLLED_FROM, _UNROLLED_DEPTH = 12, 128  # A microkernel is unrolled if it has this many sums, and this many steps.
# Against an operand that is too large for the cache: the most rows, its least stride, and the steps in a block
_SHALLOW = ((96, 512, 64), (48, 512, 32), (12, 0, 8))
_MOST_BLOCKS = 4096  # Shallow blocks deepen rather than multiply, so that a long sum stays accurate.
_FAR = 1 << 17  # The right operand is taken to come from memory if it spans this many elements.
_TALLEST = 8  # rows
_ONE_ROW_REGISTERS = 8
_AHEAD = 2048  # bytes of a strip that few rows ask for before they need them
_BUSY_SUMS, _FEW_PIECES = 10, 4  # So many sums keep the multipliers busy, which beats a remainder after so many pieces.
_BAND_BYTES = 1152  # of one step, for all of a tile's rows
_BAND_STEPS = STEPS + 8  # leaves room after each piece, which also spreads the pieces over the cache
_FETCHED_STEPS = 4  # how far ahead the copy of a band asks for memory
_COMPACT_BYTES = 512  # Steps of an operand that are at most this far apart are read in place.


class Panels(Routine):
    streamed_steps = 2048  # in a block, where memory sets the pace, so that most strips are read from end to end

    @property
    def streams_strips(self) -> bool:
        return self.reads_strips and self.shape.has_few_rows

    @property
    def reads_strips(self) -> bool:
        """Whether the microkernel reads the right operand's strips where they lie. For many rows, narrow ones are widened first."""
        return bool(self.strip_width) and (self.shape.right == self.shape.result or self.shape.has_few_rows)

    def emit(self) -> None:
        self.compact, self.band = (size // element_bytes(self.shape.result) for size in (_COMPACT_BYTES, _BAND_BYTES))
        is_narrow = self.shape.left != self.shape.result
        is_turned = self.left_row.known == 1 and self.left_step.known != 1
        self.copies_bands = is_turned and (is_narrow or (self.left_step.known or _FAR) > self.compact)
        self.most_steps = STEPS if is_narrow or self.copies_bands else DEEP_STEPS
        if self.streams_strips and not is_narrow and not self.copies_bands:
            self.most_steps = self.streamed_steps
        packed = 0 if self.reads_strips else min((self.depth.known or _FAR) + self.lanes, self.most_steps)
        self.panel = code.stack_memory(self.shape.result, (packed * self.widest + 1) * self.lanes)
        self.rows_copy = code.stack_memory(
            self.shape.result, _BAND_STEPS * self.band if self.copies_bands else STEPS * _TALLEST * is_narrow
        )
        span = (self.depth * self.right_step).max(self.columns * self.right_column)
        self.may_be_far = (span.known or _FAR) >= _FAR and (self.depth.known or STEPS) > STEPS // 2
        self.is_far, step = span > _FAR - 1, Int(self.most_steps * self.terms)
        if not self.strip_width and self.may_be_far and self.right_column.known == 1:
            # If each element is used only a few times, memory sets the pace: read a few whole rows side by side.
            for most_rows, least_stride, steps in _SHALLOW:
                if (self.all_rows.known or 0) <= most_rows and (self.right_step.known or _FAR) >= least_stride:
                    suits = op("arith.andi", self.all_rows < most_rows + 1, self.right_step > least_stride - 1)
                    shallow = (self.depth // _MOST_BLOCKS * 2).max(steps).min(step)
                    step = Int(select(op("arith.andi", suits, self.is_far), shallow.ir, step.ir))
        # An empty sum still takes one block, which writes the zeros.
        code.repeat(
            0, self.depth.max(1), step, lambda first: self.block(first, (self.depth - first).min(step)), unroll=False
        )

    def block(self, first: Int, depth: Int) -> None:
        column, registers = self.one_row(first, depth), self.widest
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

    def one_row(self, first: Int, depth: Int) -> Int:
        """A single row needs a wider panel to keep the multipliers busy. Gives the number of columns that it has done."""
        is_in_place = not self.strip_width and self.right_column.known == 1 and self.terms == 1
        if not is_in_place or self.shape.left != self.shape.result or (self.all_rows.known or 1) > 1:
            return Int(0)
        width = _ONE_ROW_REGISTERS * self.lanes
        stop = (self.columns - self.columns % width) * (Int(1) // self.all_rows.max(1)) * self.rows

        def sweep(column: Int) -> None:
            def step(k: Int, sums: Values) -> Values:
                factor = code.splat(code.load(self.left_at(Int(0), k), self.shape.left), self.lanes)
                start, element = self.right_at(k, column), memory_type(self.shape.right)
                starts = (code.advance(start, j, element) for j in range(0, width, self.lanes))
                lines = (self.read(at, Int(1), self.shape.right) for at in starts)
                return [self.multiply_add(factor, line, total) for line, total in zip(lines, sums, strict=True)]

            totals = code.fold(first, first + depth, 1, [mlir.constant(0, self.vector)] * _ONE_ROW_REGISTERS, step)
            self.write(first, totals, self.results_at(Int(0), column, _ONE_ROW_REGISTERS), None)

        code.repeat(0, stop, width, sweep, unroll=False)
        return stop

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
        is_tall = (self.all_rows.known or _FAR) > _FEW_PIECES * most
        least = min(-(-_BUSY_SUMS // registers), most) if is_tall else 4
        even = next((rows for rows in range(most, max(least, 4) - 1, -1) if self.shape.row_multiple % rows == 0), None)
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
        height, compact = self.height(self.widest if self.copies_bands else registers), self.compact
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
            fetcher = LineFetcher(self, first, depth, column, pieces, self.is_far, self.most_steps)

        def piece(rows: int, fetcher: Fetcher, row: Int) -> None:
            totals: Values = [mlir.constant(0, self.vector)] * (rows * registers)
            is_full = whole is self.rows
            own = [row + i if is_full or not i else (row + i).min(self.rows - 1) for i in range(rows)]
            if self.copies_bands:
                factors = self.band_of_factors(first, depth, row, rows, column)
            else:
                factors = self.factors(first, depth, own)
            places = [place for at in own for place in self.results_at(at, column, registers)]
            if rows > 1 and registers == self.widest and (worth := self.fetches_results(depth)) is not None:
                with code.when(worth):
                    for place in places:
                        code.prefetch(place)
            accumulate = partial(self.accumulate, *factors, panel, Int(stride))
            totals = fetcher.fold(row // height, self.steps(depth), totals, accumulate)
            self.write(first, totals[::-1], places[::-1], mask)  # The last row is written after those that overhang.

        code.repeat(0, whole, height, partial(piece, height, fetcher), unroll=False)
        if whole is not self.rows:
            code.repeat(whole, self.rows, 1, partial(piece, 1, Fetcher()), unroll=False)

    def fetches_results(self, depth: Int) -> ir.Value | None:
        """Whether a piece asks for its results first: if it is long, or if their rows are too far apart for the cache."""
        known, stride = self.depth.known, self.result_row.known
        if known is not None and known < _LONG_PIECE and stride is not None and stride < _WIDE_RESULT:
            return None
        return op("arith.ori", depth > _LONG_PIECE - 1, self.result_row > _WIDE_RESULT - 1)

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

    def band_of_factors(self, first: Int, depth: Int, row: Int, rows: int, column: Int) -> tuple[Values, Int]:
        """The same for a transposed operand, whose steps are far apart. A band of rows is packed, piece by piece.

        If one band holds all the rows, the copy that is made for a block's first panel serves the others too.
        """
        height, element = self.height(self.widest), self.shape.result
        band, stored = self.band - self.band % height, min(1 << (height - 1).bit_length(), self.lanes)

        def place(i: Int, step: Int) -> ir.Value:
            return code.advance(self.rows_copy, (i - i % height) * _BAND_STEPS + step * height + i % height, element)

        def copied() -> Values:
            count = (self.rows - row).min(band)

            def piece(step: Int, is_whole: bool, number: Int) -> None:
                """What is stored past a piece's step is overwritten by its next step."""
                start, k = number * height, first + step * self.terms
                for i in range(0, height, self.lanes):
                    at = partial(self.left_at, row + start + i)
                    mask = (
                        None if is_whole else code.first_lanes((count - start - i).max(0).min(self.lanes), self.lanes)
                    )
                    code.prefetch(at(k + _FETCHED_STEPS))
                    value = self.across_sum(at, k, first + depth, Int(1), self.shape.left, mask)
                    address = code.advance(self.rows_copy, start * _BAND_STEPS + step * height + i, element)
                    code.store(code.shuffle(value, value, range(stored)), address)

            def copy(step: Int) -> None:
                whole = (count - self.lanes).max(0) // height
                code.repeat(0, whole, 1, partial(piece, step, True), unroll=False)
                code.repeat(whole, (count + (height - 1)) // height, 1, partial(piece, step, False), unroll=False)

            with code.when(op("arith.andi", row % band < 1, op("arith.ori", column < 1, self.rows > band))):
                code.repeat(0, self.steps(depth), 1, copy, unroll=False)
            return [place(row % band, Int(0)), Int(height).ir]

        if self.shape.left != self.shape.result or self.left_step.known is not None:
            start, stride = copied()
        else:
            in_place = [self.left_at(row, first), self.left_step.ir]
            start, stride = code.choose(self.left_step > self.compact, copied, in_place)
        return [code.advance(start, i, element) for i in range(rows)], Int(stride)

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
        if not self.streams_strips:
            return code.fold(first, stop, 1, totals, step)

        def streaming(k: Int, sums: Values) -> Values:
            size = element_bytes(self.shape.right)
            for j in range(0, len(totals) // len(starts) * self.lanes, min(self.strip_width, code.CACHE_LINE // size)):
                code.prefetch(code.advance(self.in_strip(panel, k * stride, j), _AHEAD, code.integer(8)))
            return step(k, sums)

        return code.fold(first, stop, 1, totals, streaming)

    def factor(self, start: ir.Value, k: Int, stride: Int) -> ir.Value:
        """The element of one row of the left operand at a step of the block."""
        return code.load(code.advance(start, k * stride, self.shape.result), self.shape.result)

    def from_panel(self, panel: ir.Value, line: Int, column: int) -> ir.Value:
        if not self.reads_strips:
            return code.load(code.advance(panel, line + column, self.shape.result), self.vector)
        return self.read(self.in_strip(panel, line, column), Int(1), self.shape.right)

    def in_strip(self, panel: ir.Value, line: Int, column: int) -> ir.Value:
        element, within = memory_type(self.shape.right), column % self.strip_width
        return code.advance(code.advance(panel, self.depth * (column - within) + within, element), line, element)

    def step(self, starts: Values, left_step: Int, panel: ir.Value, stride: Int, k: Int, totals: Values) -> Values:
        columns = [self.from_panel(panel, k * stride, j * self.lanes) for j in range(len(totals) // len(starts))]
        result: list[ir.Value] = []
        for start in starts:
            factor = code.splat(self.factor(start, k, left_step), self.lanes)
            result += [self.multiply_add(factor, column, totals[len(result) + j]) for j, column in enumerate(columns)]
        return result
