"""A product of a few rows and a transposed operand, as dot products.

Memory sets the pace here, and is fastest for a single stream. So the columns are read whole, one after
another, and the sums across lanes wait until there is a register's worth of them.
"""

from __future__ import annotations

import functools

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.lowering.cpu.routines import Routine
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Int, Values

FEW_ROWS = 4
_CHAINS, _STEPS = 4, 256  # A block of the sum is this many chains of additions, of this length.


class Dots(Routine):
    def emit(self) -> None:
        self.partial = code.stack_memory(self.shape.result, FEW_ROWS * self.lanes * self.lanes)
        block = _CHAINS * _STEPS * self.lanes

        def sums(first: Int) -> None:
            depth = (self.depth - first).min(block)
            code.repeat(0, self.columns, self.lanes, lambda column: self.strip(first, depth, column), unroll=False)

        code.repeat(0, self.depth.max(1), block, sums, unroll=False)

    def place(self, row: Int, lane: Int | int) -> ir.Value:
        return code.advance(self.partial, (row * self.lanes + lane) * self.lanes, self.shape.result)

    def strip(self, first: Int, depth: Int, column: Int) -> None:
        live = (self.columns - column).min(self.lanes)

        def keep(lane: Int, row: Int) -> None:
            code.store(self.dot(row, column + lane, first, depth), self.place(row, lane))

        def finish(row: Int) -> None:
            vectors = [code.load(self.place(row, lane), self.vector) for lane in range(self.lanes)]
            self.write(
                first,
                [code.across(vectors, code.add)],
                self.results_at(row, column),
                code.first_lanes(live, self.lanes),
            )

        code.repeat(0, live, 1, lambda lane: code.repeat(0, self.rows, 1, functools.partial(keep, lane), unroll=False))
        code.repeat(0, self.rows, 1, finish, unroll=False)

    def dot(self, row: Int, column: Int, first: Int, depth: Int) -> ir.Value:
        """Still spread over the lanes."""

        def add(k: Int, total: ir.Value, mask: ir.Value | None = None) -> ir.Value:
            a = self.read(self.left_at(row, first + k), Int(1), self.shape.left, mask)
            b = self.read(self.right_at(first + k, column), Int(1), self.shape.right, mask)
            return code.multiply_add(a, b, total)

        def wide_step(k: Int, totals: Values) -> Values:
            return [add(k + i * self.lanes, total) for i, total in enumerate(totals)]

        wide, rest = depth - depth % (_CHAINS * self.lanes), depth % self.lanes
        chains = code.fold(0, wide, _CHAINS * self.lanes, [mlir.constant(0, self.vector)] * _CHAINS, wide_step)
        total = functools.reduce(code.add, chains)
        (total,) = code.fold(wide, depth - rest, self.lanes, [total], lambda k, sums: [add(k, sums[0])])
        if rest.known == 0:
            return total
        return code.choose(rest > 0, lambda: [add(depth - rest, total, code.first_lanes(rest, self.lanes))], [total])[0]
