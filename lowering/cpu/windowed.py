"""A contraction that reads windows or has a prologue, such as a convolution or a product with quantised weights.

It runs the microkernels of `panels.py`, with several loops taken as one for each of the rows, the columns and the sum.
So a 3 by 3 convolution of a 7 by 7 image has 49 columns, and sums over all channels and taps at once. For each block of
the sum, a table says where each step lies in each operand. The right operand is computed as its panel is packed, so
neither the windows nor the widened weights are ever in memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

from torch_mlir import ir

from shapescript.dialect import sizes
from shapescript.dialect.scalars import compare
from shapescript.dialect.sizes import Size
from shapescript.lowering.cpu.panels import DEEP_STEPS, Panels
from shapescript.lowering.cpu.routines import FEW_ROWS_FOR_STRIPS, Shape, column_multiple
from shapescript.lowering.cpu.scope import Scope
from shapescript.lowering.cpu.tiling import StridedLoop, TiledStage
from shapescript.lowering.kernel.stages import backward_slice
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Int, Values
from shapescript.lowering.native.lanes import Spread, memory_type

_BAND = 768  # A table holds the places of this many rows, which would each take several divisions to find again.


class Nest:
    """Some loops taken as one, the last of them fastest.

    A stream is an operand of the stage, or after those the `linalg.index` of one of the loops that the body needs.
    """

    def __init__(self, scope: Scope, loops: Sequence[StridedLoop], indexed: Sequence[int]) -> None:
        self.extents = [scope.size(loop.extent) for loop in loops]
        self.strides = [[*map(scope.size, x.strides), *(Int(int(x.dimension == i)) for i in indexed)] for x in loops]
        self.volume = math.prod(self.extents, start=Int(1))

    @property
    def run(self) -> Int:
        """The positions in a row of the last loop."""
        return self.extents[-1].max(1)

    def offsets(self, position: Int, streams: Sequence[int]) -> list[Int]:
        found = [Int(0)] * len(streams)
        for i, (extent, strides) in reversed(list(enumerate(zip(self.extents, self.strides, strict=True)))):
            at, position = (position % extent.max(1), position // extent.max(1)) if i else (position, position)
            found = [offset + at * strides[stream] for offset, stream in zip(found, streams, strict=True)]
        return found

    def each(self, first: Int, count: Int, streams: Sequence[int], body: Callable[[Int, Sequence[Int]], None]) -> None:
        """Gives `body` each number below `count`, and the offsets that far after `first`. It divides once for each run."""

        def run(number: Int) -> None:
            start = number * self.run
            offsets = self.offsets(start, streams)

            def position(at: Int) -> None:
                moved = [offset + at * self.strides[-1][i] for offset, i in zip(offsets, streams, strict=True)]
                body(start + at - first, moved)

            code.repeat((first - start).max(0), (first + count - start).min(self.run), 1, position, unroll=False)

        if not self.extents:
            body(Int(0), [Int(0)] * len(streams))
        elif streams:
            code.repeat(first // self.run, (first + count + self.run - 1) // self.run, 1, run, unroll=False)


def _in_memory_order(loops: Sequence[StridedLoop], operand: int) -> list[StridedLoop]:
    return sorted(loops, key=lambda loop: -abs(sizes.estimate(loop.strides[operand])))


def _is_one_run(loops: Sequence[StridedLoop], operand: int) -> bool:
    return all(a.strides[operand] == b.strides[operand] * b.extent for a, b in itertools.pairwise(loops))


class Sides:
    """Sorts a contraction's loops into its rows, columns and sums, and the others, which stay loops around it."""

    def __init__(self, stage: TiledStage) -> None:
        contraction = stage.op.contraction
        assert contraction
        self.left = stage.elements.index(contraction.left.element)
        self.right = [stage.elements.index(read.element) for read in contraction.right.reads]
        self.rows = [x for x in stage.parallel if x.dimension is None and all(x.strides[i] == 0 for i in self.right)]
        *outer, last = stage.parallel
        in_strips = stage.op.strip_width
        fitting = (
            x.runs_on and x.strides[self.left] == 0 and x not in self.rows and not in_strips for x in outer[::-1]
        )
        self.columns = [*outer[len(outer) - len(list(itertools.takewhile(bool, fitting))) :], last]
        self.others = [x for x in outer if x not in self.rows and x not in self.columns]
        # The sums go in the order in which one operand lies in a single run, if there is one.
        orders = [_in_memory_order(stage.reductions, i) for i in (self.left, self.right[0])]
        follows_right = not _is_one_run(orders[0], self.left) and _is_one_run(orders[1], self.right[0])
        self.sums = stage.reductions if in_strips else orders[follows_right]
        self.left_is_strided, self.right_is_strided = (
            all(_is_one_run(self.sums, i) for i in side) for side in ([self.left], self.right)
        )

    @property
    def suit_panels(self) -> bool:
        return bool(self.rows) and self.columns[-1] not in self.rows and self.columns[-1].strides[-1] == 1


def emit_windowed(scope: Scope, stage: TiledStage) -> None:
    sides, indexed = Sides(stage), list(stage.origins)
    around, streams = Nest(scope, sides.others, indexed), range(len(stage.operands) + len(indexed))
    rows = Nest(scope, sides.rows, indexed).volume

    def bands(at: Int) -> None:
        def band(first: Int) -> None:
            WindowedPanels(scope, stage, starts, first, (rows - first).min(_BAND)).emit()

        starts = around.offsets(at, streams)
        code.repeat(0, rows, _BAND, band, unroll=False)

    code.repeat(0, around.volume, 1, bands, unroll=False)


class WindowedPanels(Panels):
    streamed_steps = DEEP_STEPS  # A table holds no more.

    def __init__(self, scope: Scope, stage: TiledStage, starts: Sequence[Int], first_row: Int, count: Int) -> None:
        """`starts` has the offset of each stream that the loops around have reached. It multiplies `count` rows."""
        assert stage.op.contraction
        self.scope, self.stage, self.starts, self.sides = scope, stage, starts, (sides := Sides(stage))
        self.value, self.indexed, self.output = (
            stage.op.contraction.right.element,
            list(stage.origins),
            len(stage.elements),
        )
        self.streams = [*sides.right, *range(len(stage.operands), len(starts))]
        self.row_nest, self.column_nest, self.sum_nest = (
            Nest(scope, loops, self.indexed) for loops in (sides.rows, sides.columns, sides.sums)
        )
        left_step = self.sum_nest.strides[-1][sides.left] if self.sides.left_is_strided else Int(1)
        # The right operand has no strides of its own, and each row's place is found from the nest.
        given = [Int(0), count, self.column_nest.volume, self.sum_nest.volume, Int(0), left_step, *[Int(0)] * 3]
        rows: Size = sizes.product(loop.extent for loop in sides.rows)
        types = stage.elements[sides.left].type, self.value.type, stage.op.element
        has_few_rows = sizes.estimate(rows) <= FEW_ROWS_FOR_STRIPS
        multiple = math.gcd(_BAND, *(int(factor) for _, factor in rows.terms))
        shape = Shape(
            *types,
            tuple(x.known for x in given),
            multiple,
            column_multiple(stage),
            False,
            stage.op.strip_width,
            has_few_rows,
        )
        addresses = [
            self.address(sides.left, Int(0)),
            self.address(sides.right[0], Int(0)),
            self.address(self.output, Int(0)),
        ]
        super().__init__(scope.unit, scope.cpu, shape, [*addresses, *(x.ir for x in given if x.known is None)])
        self.tables = {stream: code.stack_memory(code.integer(), DEEP_STEPS) for stream in (sides.left, *self.streams)}
        self.pieces = code.stack_memory(code.integer(), 4 * self.lanes * (len(self.streams) + 2))
        self.row_places = code.stack_memory(code.integer(), 2 * _BAND)

        def note(row: Int, offsets: Sequence[Int]) -> None:
            for i, offset in enumerate(offsets):
                code.store(offset.ir, code.advance(self.row_places, row * 2 + i, code.integer()))

        self.row_nest.each(first_row, count, [sides.left, self.output], note)

    def address(self, operand: int, offset: Int) -> ir.Value:
        element = memory_type(self.stage.operands[operand].root.type.element_type)
        return code.advance(self.scope.addresses[operand], self.starts[operand] + offset, element)

    def looked_up(self, stream: int, step: Int) -> Int:
        return Int(code.load_slot(self.tables[stream], step, code.integer()))

    def block(self, first: Int, depth: Int) -> None:
        streams = [*self.streams * (not self.shape.strip_width), *[self.sides.left] * (not self.sides.left_is_strided)]

        def fill(step: Int, offsets: Sequence[Int]) -> None:
            for stream, offset in zip(streams, offsets, strict=True):
                code.store(offset.ir, code.advance(self.tables[stream], step, code.integer()))

        self.sum_nest.each(first, depth, streams, fill)
        super().block(first, depth)

    def left_at(self, row: Int, k: Int) -> ir.Value:
        offset = Int(code.load_slot(self.row_places, row * 2, code.integer()))
        return code.advance(self.left, offset + k * self.left_step, memory_type(self.shape.left))

    def result_row_at(self, row: Int) -> Int:
        return Int(code.load_slot(self.row_places, row * 2 + 1, code.integer()))

    def factors(self, first: Int, depth: Int, rows: Sequence[Int]) -> tuple[Values, Int]:
        if self.sides.left_is_strided:
            return super().factors(first, depth, rows)
        return [self.left_at(row, Int(0)) for row in rows], Int(0)

    def factor(self, start: ir.Value, k: Int, stride: Int) -> ir.Value:
        if self.sides.left_is_strided:
            return super().factor(start, k, stride)
        type_, scalars = self.shape.left, self.scope.lanes()
        value = code.load(
            code.advance(start, self.looked_up(self.sides.left, k), memory_type(type_)), memory_type(type_)
        )
        return value if type_ == self.shape.result else scalars.widen(value, type_)

    def computed(self, step: Int, offsets: Sequence[Int], strides: Sequence[Int], mask: ir.Value | None) -> ir.Value:
        """A register of the right operand, from `offsets` at a step of the sum. Each stream has a stride across the lanes."""
        lanes, values, indices = self.scope.lanes(self.lanes, mask), dict[ir.Value, Spread](), dict[int, Spread]()
        for stream, offset, stride in zip(self.streams, offsets, strides, strict=True):
            at = offset + self.looked_up(stream, step)
            if stream < self.output:
                element = self.stage.elements[stream]
                values[element] = lanes.load(self.address(stream, at), stride, element.type)
            else:
                loop = self.indexed[stream - self.output - 1]
                origin = self.scope.size(self.stage.origins[loop]) + self.starts[stream]
                indices[loop] = Spread((origin + at).ir, stride.known or 0)

        def lookup(value: ir.Value) -> Spread:
            return values[value] if value in values else self.scope.captured(value)

        prologue, _ = backward_slice(self.stage.body, self.value, self.stage.elements)
        lanes.run(prologue, lookup, values, indices.__getitem__, self.scope.memories.__getitem__)
        result = lanes.vector(values[self.value])
        return result if self.value.type == self.shape.result else lanes.widen(result, self.value.type)

    def pack(self, first: Int, depth: Int, column: Int, registers: int, mask: ir.Value | None) -> Values:
        if self.shape.strip_width:
            return super().pack(first, depth, column, registers, mask)
        width, done = registers * self.lanes, Int(0)
        across, along = ([nest.strides[-1][i] for i in self.streams] for nest in (self.column_nest, self.sum_nest))
        run = self.sum_nest.extents[-1].known
        is_whole = len(self.sum_nest.extents) == 1 or (self.sides.right_is_strided and not self.indexed)
        is_whole |= run is not None and run % self.lanes == 0
        if mask is None and is_whole and across[0].known != 1 and all(x.known in (0, 1) for x in along):
            done = depth - depth % self.lanes
            code.repeat(0, width, self.lanes, partial(self.pack_squares, column, done, width, along), unroll=False)
        if across[0].known is None and len(across) == 1:  # A stride of 1 is far too common to be left to a gather.
            unit, general = (partial(self.pack_lines, column, done, depth, width, x) for x in ([Int(1)], across))
            code.either(compare("eq", across[0].ir, 1), unit, general)
        else:
            self.pack_lines(column, done, depth, width, across)
        return [self.panel, Int(width).ir]

    def put(self, line: ir.Value, place: Int) -> None:
        code.store(line, code.advance(self.panel, place, self.shape.result))

    def pack_squares(self, column: Int, depth: Int, width: int, strides: Sequence[Int], j: Int) -> None:
        """Where memory runs along the sum, each column is read along that, and squares are transposed."""
        offsets = [self.column_nest.offsets(column + j + i, self.streams) for i in range(self.lanes)]

        def square(step: Int) -> None:
            for i, line in enumerate(code.transposed([self.computed(step, own, strides, None) for own in offsets])):
                self.put(line, (step + i) * width + j)

        code.repeat(0, depth, self.lanes, square, unroll=False)

    def pack_lines(self, column: Int, start: Int, stop: Int, width: int, strides: Sequence[Int]) -> None:
        """A panel that lies in one row of the last column loop is read in whole registers, and any other in pieces."""
        nest, live = self.column_nest, (self.columns - column).min(width)

        def whole() -> None:
            offsets = [nest.offsets(column + j, self.streams) for j in range(0, width, self.lanes)]

            def line(step: Int) -> None:
                for j, own in enumerate(offsets):
                    self.put(self.computed(step, own, strides, None), step * width + j * self.lanes)

            code.repeat(start, stop, 1, line, unroll=False)

        def in_pieces() -> None:
            count = self.list_pieces(column, live, width)

            def piece(step: Int, number: Int) -> None:
                slots = range(len(self.streams) + 2)
                place, length, *own = (
                    Int(code.load_slot(self.pieces, number * len(slots) + i, code.integer())) for i in slots
                )
                # What is stored past the piece's end is overwritten by the next piece, or by the next step's first.
                self.put(self.computed(step, own, strides, code.first_lanes(length, self.lanes)), step * width + place)

            code.repeat(start, stop, 1, lambda step: code.repeat(0, count, 1, partial(piece, step)), unroll=False)

        code.either(column % nest.run + (width - 1) < nest.run, whole, in_pieces)

    def list_pieces(self, column: Int, live: Int, width: int) -> Int:
        """Notes the place, the length and the offsets of each piece that fits a register and a row. Gives their number."""
        run = self.column_nest.run

        def note(_: Int, state: Values) -> Values:
            place, count = map(Int, state)
            length = (live - place).min(run - (column + place) % run).min(self.lanes)

            def noted() -> Values:
                fields = [place, length, *self.column_nest.offsets(column + place, self.streams)]
                for i, field in enumerate(fields):
                    code.store(field.ir, code.advance(self.pieces, count * len(fields) + i, code.integer()))
                return [(place + length).ir, (count + 1).ir]

            return code.choose(place < live, noted, state)

        return Int(code.fold(0, width, 1, [Int(0).ir] * 2, note, unroll=False)[1])
