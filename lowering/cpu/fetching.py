"""Asks for the next panel's memory a few lines at a time, spread evenly over the microkernel's work on this one."""

from __future__ import annotations

from collections.abc import Callable

from torch_mlir import ir

from shapescript.dialect.scalars import op, select
from shapescript.lowering.cpu.routines import UNROLLED, Routine
from shapescript.lowering.linalg.shapes import element_bytes
from shapescript.lowering.native import code
from shapescript.lowering.native.code import CACHE_LINE, Int, Values
from shapescript.lowering.native.lanes import memory_type

_MANY_PIECES = 10
Fetch = Callable[[Int], None]  # An unrolled microkernel calls it in each turn, with the step that it is at.
Accumulate = Callable[[Int, Int, Values, Fetch], Values]  # the microkernel, on a range of steps


def _nothing(step: Int) -> None:
    pass


def _next_panel(routine: Routine, first: Int, depth: Int, column: Int) -> ir.Value:
    """After a block's last panel comes the next block, and after the last block most likely the next tile."""
    following = column + routine.widest * routine.lanes
    panel, tile = (routine.right_at(k, following) for k in (first, Int(0)))
    beyond = select(first + depth < routine.depth, routine.right_at(first + depth, Int(0)), tile)
    return select(following < routine.columns, panel, beyond)


class Fetcher:
    """This one asks for nothing."""

    def fold(self, piece: Int, steps: Int, totals: Values, accumulate: Accumulate) -> Values:
        """Runs the microkernel on one piece of the rows."""
        return accumulate(Int(0), steps, totals, _nothing)


class LineFetcher(Fetcher):
    """For an operand with any strides. The microkernel pauses for each request, or with many rows once for a few."""

    def __init__(
        self, routine: Routine, first: Int, depth: Int, column: Int, pieces: Int, is_far: ir.Value, most_steps: int
    ) -> None:
        self.routine, self.width, self.most_steps = routine, routine.widest * routine.lanes, most_steps
        self.start, are_many = _next_panel(routine, first, depth, column), pieces > _MANY_PIECES - 1
        steps, whole = (depth + (routine.terms - 1)) // routine.terms, Int(most_steps).ir
        self.pause = Int(
            select(is_far, select(are_many, whole, (pieces - pieces % UNROLLED).max(2).ir), whole)
        )  # steps
        self.pauses = (steps + self.pause - 1) // self.pause  # in each piece
        share = code.choose(op("arith.andi", is_far, are_many), lambda: [(steps // pieces.max(1) + 1).ir], [Int(0).ir])
        self.burst = Int(share[0])  # the requests before each piece

    def request(self, number: Int) -> None:
        """There are as many requests as a full block has steps."""
        routine, count = self.routine, self.width * self.routine.terms
        size = element_bytes(routine.shape.right)
        if routine.right_column.known == 1:
            offsets = [(number * routine.terms + i) * routine.right_step for i in range(routine.terms)]
            count = self.width
        else:
            runs = self.most_steps // self.width  # in each column
            offsets = [number // runs * routine.right_column + number % runs * count]
        for offset in offsets:
            address = code.advance(self.start, offset, memory_type(routine.shape.right))
            for last in range(min(count * size, CACHE_LINE) - 1, count * size, CACHE_LINE):
                code.prefetch(code.advance(address, last, code.integer(8)))

    def fold(self, piece: Int, steps: Int, totals: Values, accumulate: Accumulate) -> Values:
        def run(number: Int, sums: Values) -> Values:
            self.request(piece * self.pauses + number)
            return accumulate(number * self.pause, steps.min(number * self.pause + self.pause), sums, _nothing)

        code.repeat(piece * self.burst, (piece + 1) * self.burst, 1, self.request)
        return code.fold(0, self.pauses, 1, totals, run)


class StripFetcher(Fetcher):
    """For strips. Each piece of the rows goes through its share of each strip of the next panel."""

    def __init__(self, routine: Routine, first: Int, depth: Int, column: Int, pieces: Int) -> None:
        self.start, step = (
            _next_panel(routine, first, depth, column),
            routine.strip_width * element_bytes(routine.shape.right),
        )
        strips = max(routine.widest * routine.lanes // routine.strip_width, 1)
        lines = max((6 if routine.shape.has_few_rows else 2) // strips, 1)  # of each strip, in each turn
        self.offsets = [routine.depth * (i * step) + j * CACHE_LINE for i in range(strips) for j in range(lines)]
        self.pace = ((pieces + (step * routine.terms - 1)) // pieces.max(1)).min(lines * CACHE_LINE // UNROLLED)

    def fold(self, piece: Int, steps: Int, totals: Values, accumulate: Accumulate) -> Values:
        start = code.advance(self.start, piece * steps * self.pace, byte := code.integer(8))

        def fetch(step: Int) -> None:
            reached = code.advance(start, step * self.pace, byte)
            for offset in self.offsets:
                code.prefetch(code.advance(reached, offset, byte))

        return accumulate(Int(0), steps, totals, fetch)
