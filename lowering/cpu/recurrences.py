"""A recurrence's kernel. A tile is a few vectors of lanes, which take their steps in runs.

Where the steps lie next to each other in memory and the lanes do not, a run's columns are first transposed to the
stack, and back again if it writes them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch_mlir import ir

from shapescript.dialect import mlir, sizes
from shapescript.dialect.sizes import Size
from shapescript.lowering.kernel.recurrences import Recurrence
from shapescript.lowering.linalg.shapes import Layout, element_bytes
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Int, Unit, Values
from shapescript.lowering.native.lanes import Lanes, Spread, held_type, memory_type
from shapescript.lowering.native.target import Cpu

_STAGED_RUN, _RUN = 64, 16  # steps
_MOST_REACH, _MOST_STAGED = 16, 8  # These bound what the stack holds.
_VECTORS = 8  # in a tile whose lanes lie next to each other, so that it reads long runs of memory


@dataclass(frozen=True)
class _Columns:
    """All that the steps touch of one buffer: `reach` more columns than `first`, which moves by one in each step."""

    first: Layout
    reach: int
    is_rising: bool
    is_read: bool
    is_written: bool


def _columns_of(recurrence: Recurrence, root: ir.Value) -> _Columns | None:
    own, (counter,) = [x for x in recurrence.layouts if x.root == root], recurrence.counter.symbols()
    gaps = [gap for x in own if (gap := (x.offset - own[0].offset).literal) is not None]
    slope, _ = own[0].offset.linear(counter) or (None, None)
    if len(gaps) < len(own) or slope not in (1, -1) or any(x.strides != own[0].strides for x in own):
        return None
    reach, writes = max(gaps) - min(gaps), sum(s.target is not None and s.target.root == root for s in recurrence.steps)
    columns = _Columns(own[gaps.index(min(gaps))], reach, slope == 1, writes < len(own) or reach > 0, writes > 0)
    return columns if reach <= _MOST_REACH and own[0].strides[-1] not in (0, 1) else None


class RecurrenceKernel:
    """Its function takes the addresses of the buffers, the scalars, the first step, and the step to stop at."""

    def __init__(self, recurrence: Recurrence, unit: Unit, cpu: Cpu) -> None:
        self.recurrence, self.unit, self.cpu = recurrence, unit, cpu
        found = (_columns_of(recurrence, root) for root in dict.fromkeys(x.root for x in recurrence.layouts))
        self.staged = {columns.first.root: columns for columns in list(filter(None, found))[:_MOST_STAGED]}
        self.width = min(cpu.vector_bytes // 2, 1 << max((recurrence.lanes[-1].literal or 64) - 1, 1).bit_length())
        self.tile_width = self.width * (1 if self.staged or not recurrence.layouts else _VECTORS)
        self.across = sizes.cdiv(recurrence.lanes[-1], self.tile_width)
        self.tiles = sizes.product(recurrence.lanes[:-1]) * self.across

    def emit(self, arguments: ir.Value, first_tile: Int, end_tile: Int) -> None:
        recurrence, (buffers, scalars) = self.recurrence, (self.recurrence.buffers, self.recurrence.scalars)
        self.addresses = {root: code.load_slot(arguments, i, code.pointer()) for i, root in enumerate(buffers)}
        self.scalars = {x: code.load_slot(arguments, i, held_type(x.type)) for i, x in enumerate(scalars, len(buffers))}
        self.symbols = {s: Int(self.scalars[x]) for s, x in recurrence.shapes.values.items() if x in self.scalars}
        start, stop = (Int(code.load_slot(arguments, len(buffers) + len(scalars) + i, code.integer())) for i in (0, 1))
        self.stacks = {
            root: code.stack_memory(memory_type(root.type.element_type), (_STAGED_RUN + 2 * _MOST_REACH) * self.width)
            for root in self.staged
        }
        length = _STAGED_RUN if self.staged or not recurrence.layouts else _RUN

        def tile(number: Int) -> None:
            across, extent = self.size(self.across), self.size(recurrence.lanes[-1])
            first, rest, outer = number % across * self.tile_width, number // across, list[Int]()
            for size in map(self.size, reversed(recurrence.lanes[:-1])):
                outer, rest = [rest % size, *outer], rest // size

            def vector(step: Int, lane: Int) -> None:
                run, live = partial(self.run, [*outer, lane], step, stop.min(step + length)), extent - lane
                if extent.known is not None and extent.known % self.width == 0:
                    return run(None)
                code.either(live < self.width, partial(run, live), partial(run, None))

            def vectors(step: Int) -> None:
                code.repeat(first, extent.min(first + self.tile_width), self.width, partial(vector, step))

            code.repeat(start, stop, length, vectors)

        code.repeat(first_tile, end_tile, 1, tile)

    def size(self, size: Size, step: Int | None = None) -> Int:
        (counter,) = self.recurrence.counter.symbols()
        return code.evaluate(size, self.symbols if step is None else self.symbols | {counter: step})

    def address(self, layout: Layout, place: Sequence[Int], step: Int | None = None) -> ir.Value:
        along = (at * self.size(stride) for at, stride in zip(place, layout.strides, strict=True))
        offset = sum(along, self.size(layout.offset, step))
        return code.advance(self.addresses[layout.root], offset, memory_type(layout.root.type.element_type))

    def run(self, place: Sequence[Int], start: Int, stop: Int, live: Int | None) -> None:
        """Takes the steps from `start` to `stop` on the vector of lanes at `place`, of which only `live` may exist."""
        recurrence, whole = self.recurrence, Lanes(self.unit, self.cpu, self.width)
        lanes = whole if live is None else Lanes(self.unit, self.cpu, self.width, code.first_lanes(live, self.width))
        lowest = {root: start if columns.is_rising else stop - 1 for root, columns in self.staged.items()}

        def located(layout: Layout, step: Int | None) -> tuple[Lanes, ir.Value, Int]:
            if (columns := self.staged.get(layout.root)) is None:
                return lanes, self.address(layout, place, step), self.size(layout.strides[-1])
            column = self.size(layout.offset, step) - self.size(columns.first.offset, lowest[layout.root])
            element = memory_type(layout.root.type.element_type)
            return whole, code.advance(self.stacks[layout.root], column * self.width, element), Int(1)

        def load(layout: Layout, step: Int | None = None) -> Spread:
            own, address, stride = located(layout, step)
            return own.load(address, stride, layout.root.type.element_type)

        def store(value: ir.Value, layout: Layout, step: Int | None = None) -> None:
            own, address, stride = located(layout, step)
            own.store(value, address, stride)

        def one_step(step: Int, states: Values) -> Values:
            values = {state: Spread(x) for state, x in zip(recurrence.states, states, strict=True)}

            def lookup(value: ir.Value) -> Spread:
                if value in values:
                    return values[value]
                if isinstance(value.type, ir.IndexType):
                    return Spread(self.size(recurrence.shapes.read(value), step).ir)
                return Spread(self.scalars[value]) if mlir.constant_value(value) is None else lanes.constant(value)

            def apply(ops: Sequence[ir.OpView]) -> None:
                values.update((op.result, lanes.apply(op, list(map(lookup, op.operands)))) for op in ops)

            apply(recurrence.scalar_ops)
            for each in recurrence.steps:
                values.update(
                    {e: load(x, step) if isinstance(x, Layout) else values[x] for e, x in each.inputs.items()}
                )
                apply(each.op.body)
                values[each.op.result] = lookup(each.op.value)
                if each.target:
                    store(lanes.vector(values[each.op.result]), each.target, step)
            return [lanes.vector(values[new]) for new in recurrence.states.values()]

        def transpose(to_stack: bool) -> None:
            for root, columns in self.staged.items():
                if columns.is_read if to_stack else columns.is_written:
                    corner = self.address(columns.first, place, lowest[root])
                    self.transpose(columns, corner, stop - start + columns.reach, live, to_stack)

        homes = list(map(recurrence.state_layout, recurrence.states))
        transpose(to_stack=True)
        ends = code.fold(start, stop, 1, [lanes.vector(load(home)) for home in homes], one_step)
        for value, home in zip(ends, homes, strict=True):
            store(value, home)
        transpose(to_stack=False)

    def transpose(self, columns: _Columns, corner: ir.Value, count: Int, live: Int | None, to_stack: bool) -> None:
        """Moves `count` columns, by squares. A lane that does not exist takes the last row, and is written before it."""
        layout, ahead = columns.first, _STAGED_RUN if columns.is_rising else -_STAGED_RUN
        element, stride = memory_type(layout.root.type.element_type), self.size(layout.strides[-1])
        side = min(self.cpu.vector_bytes // max(element_bytes(element), 4), self.width)
        vector = code.vector_of(element, side)

        def square(lane: Int, mask: ir.Value | None, column: Int) -> None:
            numbers = [lane + i if live is None else (lane + i).min(live - 1) for i in range(side)]
            rows = [code.advance(corner, number * stride + column, element) for number in numbers]
            lines = [
                code.advance(self.stacks[layout.root], (column + i) * self.width + lane, element) for i in range(side)
            ]
            (sources, reading), (targets, writing) = [(lines, None), (rows, mask)][:: -1 if to_stack else 1]
            for row in rows if to_stack or not columns.is_read else ():  # A CPU follows too few streams by itself.
                code.prefetch(code.advance(row, ahead, element))
            turned = code.transposed([code.load(source, vector, reading) for source in sources])
            for value, target in reversed(list(zip(turned, targets, strict=True))):
                code.store(value, target, writing)

        def squares(lane: Int) -> None:
            def masked(column: Int) -> None:
                square(lane, code.first_lanes((count - column).min(side), side), column)

            done = count - count % side if live is None else Int(0)
            code.repeat(0, done, side, partial(square, lane, None))
            code.repeat(done, count, side, masked)

        code.repeat(0, self.width if live is None else live, side, squares, unroll=False)
