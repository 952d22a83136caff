"""The microkernel of a matrix product for NEON.

On x86-64, a multiply-add can broadcast its factor straight from memory. NEON cannot, but it can multiply by one lane
of a register. So one load fetches several factors of the left operand:

- If a row's steps are adjacent, a register holds four steps of one row. Six rows against a panel of four registers
  keep 24 sums and 6 such registers live, and make 96 multiply-adds for 22 loads.
- If the rows are adjacent, as in a transposed operand, a register holds one step of four rows.
"""

from __future__ import annotations

from functools import partial

from torch_mlir import ir

from shapescript.lowering.cpu.fetching import Fetch
from shapescript.lowering.cpu.panels import Panels
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Int, Values


class NeonPanels(Panels):
    def _in_every_lane(self, factors: ir.Value, lane: int) -> ir.Value:
        """LLVM folds this into the multiply-add that uses it."""
        return code.shuffle(factors, factors, [lane] * self.lanes)

    def _add_step(self, factors: Values, line: ir.Value, totals: Values) -> Values:
        """Takes the panel's registers one at a time, so that only one of them need be live."""
        registers, totals = len(totals) // len(factors), list(totals)
        for j in range(registers):
            column = code.load(code.advance(line, j * self.lanes, self.shape.result), self.vector)
            for i, factor in enumerate(factors):
                totals[i * registers + j] = self.multiply_add(factor, column, totals[i * registers + j])
        return totals

    def _add_steps(self, starts: Values, panel: ir.Value, stride: Int, k: Int, totals: Values) -> Values:
        """Adds as many steps as a register has lanes."""
        element = self.shape.result
        rows = [code.load(code.advance(start, k, element), self.vector) for start in starts]
        for lane in range(self.lanes):
            line = code.advance(panel, (k + lane) * stride, element)
            totals = self._add_step([self._in_every_lane(row, lane) for row in rows], line, totals)
        return totals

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
        if left_step.known == 1:
            whole = stop - (stop - first).max(0) % self.lanes
            totals = code.fold(
                first, whole, self.lanes, totals, partial(self._add_steps, starts, panel, stride), unroll=False
            )
            first = whole.max(first)
        return super().accumulate(starts, left_step, panel, stride, first, stop, totals, fetch)

    def step(self, starts: Values, left_step: Int, panel: ir.Value, stride: Int, k: Int, totals: Values) -> Values:
        element = self.shape.result
        if not (self.copies_bands or (self.left_row.known == 1 and self.shape.left == element)):
            return super().step(starts, left_step, panel, stride, k, totals)
        factors, count = list[ir.Value](), self.lanes
        while len(factors) < len(starts):
            while count > len(starts) - len(factors):  # A load must not reach past the last row.
                count //= 2
            rows = code.load(code.advance(starts[len(factors)], k * left_step, element), code.vector_of(element, count))
            factors += [self._in_every_lane(rows, lane) for lane in range(count)]
        return self._add_step(factors, code.advance(panel, k * stride, element), totals)
