"""Vector code for elementwise stages and reductions.

One loop runs across the lanes: the one along which memory is contiguous. It goes in wide steps of
several registers, so that independent work overlaps, then in single registers, then in a masked one.
Where masks are slow, the last register instead overlaps the one before, if doing an element twice does no harm.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from torch_mlir import ir

from shapescript.dialect import mlir, scalars
from shapescript.dialect.sizes import estimate, product
from shapescript.lowering.cpu.scope import Scope
from shapescript.lowering.cpu.tiling import TiledStage
from shapescript.lowering.linalg.generics import accumulator_dtype
from shapescript.lowering.linalg.shapes import element_bytes
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Int, Values
from shapescript.lowering.native.lanes import SHUFFLED_STRIDES, Lanes, Spread, calls_libm, extreme, memory_type

Point = Mapping[int, Int]  # the position along each loop, by the loop's number
_BLOCK = 256  # A float sum adds this many steps apart from the rest, so that a long one stays accurate.
_BAND, _MOST_BANDS = 8, 128  # Bands grow rather than multiply, so that a long sum stays accurate.
_AHEAD = 8192  # bytes
_SQUARES_AHEAD = 4
_FIELDS = 4  # A loop this short is written out if the body reads its index, as one over the fields of a byte does.
_SHORT = 16  # registers
_ROWS = 4  # Short reductions go this many at a time, and share the shuffles that finish them.


def _choose_vector_loop(stage: TiledStage) -> int | None:
    def merit(i: int) -> tuple[float, int]:
        loop = stage.loops[i]
        *inputs, output = loop.strides
        cost = sum(abs(x.literal or 0) if x.literal in (-1, 0, 1, *SHUFFLED_STRIDES) else 8 for x in inputs)
        cost += (0 if stage.op.combiner else 1 if output == 1 else 8) + stage.cost + 1
        if stage.gathered and loop.dimension != max(stage.op.indexed_loops, default=None):
            cost += 4 * (loop is not stage.parallel[-1] if stage.parallel else 0)
        # An elementwise stage goes along its output, and transposes its inputs if it must.
        cost += 8 * len(inputs) * (not stage.op.combiner and output != 1 and stage.loops[-1].reach >= 8)
        return -cost / min(max(loop.reach, 1), 8), i

    return max(range(len(stage.loops)), key=merit, default=None)


class LoopNest:
    def __init__(self, scope: Scope, stage: TiledStage) -> None:
        self.scope, self.stage, self.op = scope, stage, stage.op
        self.across = _choose_vector_loop(stage)
        self.extents = [scope.size(loop.extent) for loop in stage.loops]
        self.strides = [[scope.size(stride) for stride in loop.strides] for loop in stage.loops]
        self.addresses = scope.addresses
        self.staged: dict[int, ir.Value] = {}  # where an input's current row is, if it has been copied
        types = [
            self.op.element,
            *(value.type for value in self.stage.elements),
            *(r.type for op in self.op.nested for r in op.results),
        ]
        floats = [element_bytes(type_) for type_ in types if isinstance(type_, ir.FloatType)]
        self.width = scope.cpu.vector_bytes // max(4, *floats, element_bytes(self.op.element))
        is_slow = any(map(calls_libm, self.op.nested)) or self.gathers_lanes or self.is_strided
        self.cost = stage.cost
        self.unroll = 1 if is_slow or self.cost > 100 else 4

    @property
    def is_strided(self) -> bool:
        return self.across is not None and any(stride not in (0, 1) for stride in self.stage.loops[self.across].strides)

    @property
    def gathers_lanes(self) -> bool:
        """Whether a gather may read each lane from a place of its own, and not a run of a table's row."""
        if not self.stage.gathered or self.across is None:
            return False
        loop = self.stage.loops[self.across]
        varying = {x for x, stride in zip(self.stage.elements, loop.strides, strict=False) if stride != 0}
        lanes = {
            op.result
            for op in self.stage.body
            if op.name == "linalg.index" and mlir.number(op, "dim") == loop.dimension
        }
        for outer in self.stage.body:
            op = mlir.body(outer).operations[0] if outer.name == "scf.if" else outer  # a padded gather
            if op.name == "tensor.extract" and (
                (varying | lanes) & set(op.operands[:-1]) or op.operands[-1] in varying
            ):
                return True
            if (varying | lanes) & set(op.operands):
                is_shifted = op.name in ("arith.addi", "arith.subi", "arith.index_cast") and varying.isdisjoint(
                    op.operands
                )
                (lanes if is_shifted else varying).add(outer.result)
        return False

    def offset(self, operand: int, point: Point) -> Int:
        return sum((position * self.strides[i][operand] for i, position in sorted(point.items())), Int(0))

    def fetch_upcoming(self, point: Point, lanes: Lanes) -> None:
        for start in self.scope.upcoming:
            for lane in range(0, lanes.count or 0, code.CACHE_LINE // element_bytes(self.op.element)):
                code.prefetch(code.advance(start, self.offset(-1, point) + lane, memory_type(self.op.element)))

    def fetch_streams(self, point: Point, lanes: Lanes) -> None:
        """A CPU's own prefetcher stops at the end of each page, and a reduction has nothing to do meanwhile."""
        for operand in self.scope.streams if (lanes.count or 0) > self.width else ():
            address, stride = self.address(operand, point)
            bytes_ = (lanes.count or 0) * element_bytes(self.stage.elements[operand].type)
            for line in range(0, bytes_ * (stride.known == 1), code.CACHE_LINE):
                code.prefetch(code.advance(address, _AHEAD // 2 + line, code.integer(8)))

    def fetch_weights(self, first: Point, inner: Point, rows: int) -> None:
        """Several rows of weights that are read side by side confuse the CPU's own prefetcher. This asks for later ones in order."""
        assert self.op.contraction
        operand = self.stage.elements.index(
            max(self.op.contraction.right.reads, key=lambda read: len(read.steps)).element
        )
        element = memory_type(self.stage.elements[operand].type)
        offset = self.offset(operand, first) + self.offset(operand, inner) * rows + _AHEAD // element_bytes(element)
        code.prefetch(code.advance(self.addresses[operand], offset, element))

    def address(self, operand: int, point: Point) -> tuple[ir.Value, Int]:
        """An operand's address at a point, and its stride across the lanes."""
        if operand in self.staged:
            return self.staged[operand], Int(1)
        element = memory_type(self.stage.operands[operand].root.type.element_type)
        stride = Int(0) if self.across is None else self.strides[self.across][operand]
        return code.advance(self.addresses[operand], self.offset(operand, point), element), stride

    def compute(self, point: Point, lanes: Lanes, wanted: Sequence[ir.Value]) -> list[ir.Value]:
        values = {
            argument: lanes.load(*self.address(i, point), argument.type)
            for i, argument in enumerate(self.stage.elements)
        }

        def lookup(value: ir.Value) -> Spread:
            return values[value] if value in values else self.scope.captured(value)

        def index(dimension: int) -> Spread:
            i = next(i for i, loop in enumerate(self.stage.loops) if loop.dimension == dimension)
            return Spread((self.scope.size(self.stage.origins[dimension]) + point[i]).ir, int(i == self.across))

        lanes.run(self.stage.body, lookup, values, index, self.scope.memories.__getitem__)
        return [lanes.vector(lookup(value)) for value in wanted]

    def combine(self, a: ir.Value, b: ir.Value) -> ir.Value:
        dtype, function = accumulator_dtype(self.op.element), str(self.op.combiner)
        return (
            extreme(function, a, b)
            if dtype.is_float and function in ("max", "min") and not self.scope.cpu.has_nan_extremes
            else scalars.FUNCTIONS[function].emit(dtype, a, b)
        )

    def identity(self, lanes: int | None) -> ir.Value:
        return mlir.constant(
            scalars.identity(str(self.op.combiner), accumulator_dtype(self.op.element)),
            code.vector_of(self.op.element, lanes),
        )

    def accumulate(self, total: ir.Value, point: Point, lanes: Lanes) -> ir.Value:
        self.fetch_streams(point, lanes)
        multiply = mlir.defined_by(self.op.value, "arith.mulf") if self.op.combiner == "add" else None
        if multiply is not None and multiply.operation.block == self.op.block:
            a, b = self.compute(point, lanes, list(multiply.operands))
            result = code.multiply_add(a, b, total)
        else:
            result = self.combine(total, *self.compute(point, lanes, [self.op.value]))
        is_apart = self.across is None or not self.stage.loops[self.across].is_reduction  # No lane meets another.
        return result if lanes.mask is None or is_apart else scalars.select(lanes.mask, result, total)

    def fold_blocks(
        self, start: Int | int, stop: Int, step: int, totals: Values, body: Callable[[Int, Values], Values]
    ) -> Values:
        if (
            self.op.combiner != "add"
            or not isinstance(self.op.element, ir.FloatType)
            or (stop.known or 2**62) <= step * _BLOCK
        ):
            return code.fold(start, stop, step, totals, body)

        def block(first: Int, outer: Values) -> Values:
            fresh = [self.identity(code.lanes_of(total)) for total in outer]
            inner = code.fold(first, stop.min(first + step * _BLOCK), step, fresh, body)
            return [self.combine(a, b) for a, b in zip(outer, inner, strict=True)]

        return code.fold(start, stop, step * _BLOCK, totals, block)

    def narrowed(self, vector: ir.Value, lanes: int) -> ir.Value:
        """Combines halves until `lanes` are left."""
        while (count := code.lanes_of(vector) or 1) > lanes:
            vector = self.combine(
                *(code.shuffle(vector, vector, range(first, first + count // 2)) for first in (0, count // 2))
            )
        return vector

    @property
    def register(self) -> int:
        """The lanes of a single step: fewer than a register has, if the loop is shorter."""
        assert self.across is not None
        known = self.extents[self.across].known
        return self.width if known is None else min(self.width, 1 << max(known - 1, 1).bit_length())

    def sweep(
        self, totals: Values, body: Callable[[Int, Lanes, Values], Values], unroll: int, may_repeat: bool = False
    ) -> Values:
        """Runs the vector loop. `totals` have one register's lanes."""
        assert self.across is not None
        extent, single, done = self.extents[self.across], self.register, Int(0)
        while extent.known is not None and unroll > 1 and extent.known < single * unroll * (2 if totals else 1):
            unroll //= 2
        if unroll > 1:
            wide, done = self.scope.lanes(single * unroll), extent - extent % (single * unroll)

            def wide_steps() -> Values:
                start = [self.identity(wide.count) for _ in totals]
                steps = self.fold_blocks if totals else code.fold
                partial = steps(0, done, single * unroll, start, lambda at, sums: body(at, wide, sums))
                return [
                    self.combine(total, self.narrowed(part, single))
                    for total, part in zip(totals, partial, strict=True)
                ]

            totals = code.choose(done > 0, wide_steps, totals) if totals and done.known is None else wide_steps()
        left, whole = extent % single, self.scope.lanes(single)
        if may_repeat and not self.stage.is_in_place and not self.scope.cpu.has_masks:
            left = left * (Int(1) - (extent // single).min(1))
            code.repeat(done, extent - left, single, lambda at: body(at.min(extent - single), whole, []))
        else:
            steps = self.fold_blocks if totals and unroll == 1 else code.fold
            totals = steps(done, extent - left, single, totals, lambda at, sums: body(at, whole, sums))

        def last_step() -> Values:
            return body(extent - left, replace(whole, mask=code.first_lanes(left, single), live=left.known), totals)

        return totals if left.known == 0 else last_step() if left.known else code.choose(left > 0, last_step, totals)

    def nest(self, loops: Sequence[int], point: Point, innermost: Callable[[Point], None]) -> None:
        if not loops:
            return innermost(point)
        code.repeat(0, self.extents[loops[0]], 1, lambda at: self.nest(loops[1:], {**point, loops[0]: at}, innermost))

    def reduce(
        self, loops: Sequence[int], point: Point, totals: Values, innermost: Callable[[Point, Values], Values]
    ) -> Values:
        if not loops:
            return innermost(point, totals)
        first, rest = loops[0], loops[1:]

        def step(at: Int, sums: Values) -> Values:
            return self.reduce(rest, {**point, first: at}, sums, innermost)

        if self.is_over_fields(first) and not rest:
            return functools.reduce(lambda sums, at: step(Int(at), sums), range(self.extents[first].known or 0), totals)
        return self.fold_blocks(0, self.extents[first], 1, totals, step)

    def is_over_fields(self, loop: int) -> bool:
        return 0 < (self.extents[loop].known or 0) <= _FIELDS and self.stage.loops[loop].dimension is not None

    def emit(self) -> None:
        across = self.across
        others = [(i, loop) for i, loop in enumerate(self.stage.loops) if i != across]
        parallel, summed = ([i for i, loop in others if loop.is_reduction is kind] for kind in (False, True))

        def write(point: Point, lanes: Lanes) -> Values:
            if self.op.combiner:
                start = [self.identity(lanes.count)]
                (value,) = self.reduce(summed, point, start, lambda at, sums: [self.accumulate(sums[0], at, lanes)])
            else:
                (value,) = self.compute(point, lanes, [self.op.value])
            lanes.store(value, *self.address(-1, point))
            self.fetch_upcoming(point, lanes)
            return []

        def row(point: Point) -> None:
            if across is None:
                write(point, self.scope.lanes())
            else:
                self.sweep([], lambda at, lanes, _: write({**point, across: at}, lanes), self.unroll, True)

        if (down := self.turning_loop()) is not None:
            self.nest([i for i in parallel if i != down], {}, functools.partial(self.in_squares, down, write))
        elif across is not None and self.sums_down_columns(across, summed):
            self.nest(parallel, {}, functools.partial(self.in_bands, summed[0]))
        elif parallel and across is not None and self.has_narrow_sums(across):
            self.nest(parallel[:-1], {}, functools.partial(self.narrow_rows, parallel[-1], summed))
        elif across is None or not self.stage.loops[across].is_reduction:
            self.nest(parallel, {}, row)
        else:
            self.reduce_along_lanes(parallel, summed, self.extents[across])

    def reduce_along_lanes(self, parallel: Sequence[int], summed: Sequence[int], extent: Int) -> None:
        def one_by_one() -> None:
            self.nest(parallel, {}, lambda point: self.reduce_across([point], summed, self.unroll))

        def together() -> None:
            self.nest(parallel[:-1], {}, functools.partial(self.reduce_rows, parallel[-1], summed))

        # A costly body needs wide steps: LLVM interleaves those, and would emit separate rows one after another.
        short = self.width * _SHORT
        if (
            parallel and self.op.contraction and self.register >= _ROWS
        ):  # The rows share the loads of the other operand.
            together()
        elif not parallel or self.unroll == 1 or self.register < _ROWS or self.cost > 8 or (extent.known or 0) >= short:
            one_by_one()
        elif extent.known is not None:
            together()
        else:
            code.either(extent < short, together, one_by_one)

    def has_narrow_sums(self, across: int) -> bool:
        """Whether each lane has a long reduction of its own, in rows too short to keep several under way."""
        loop, terms = self.stage.loops[across], estimate(product(x.extent for x in self.stage.reductions))
        is_narrow = loop is self.stage.parallel[-1] and (self.op.shape[-1].literal or 2**62) < self.width * _ROWS
        return is_narrow and not loop.is_reduction and terms > 2 * _ROWS and self.cost <= 8 and not self.is_strided

    def narrow_rows(self, loop: int, summed: Sequence[int], point: Point) -> None:
        """Takes several rows at once. Past the end, the last is done again."""
        across, extent = self.across, self.extents[loop]
        assert across is not None
        reach = self.stage.loops[loop].reach
        count = min(range(_ROWS, 2 * _ROWS + 1), key=lambda rows: (-(-reach // rows), rows))

        def rows(first: Int, column: Int, lanes: Lanes, _: Values) -> Values:
            places = [{**point, loop: (first + i).min(extent - 1), across: column} for i in range(count)]

            def add(inner: Point, sums: Values) -> Values:
                return [self.accumulate(x, {**place, **inner}, lanes) for x, place in zip(sums, places, strict=True)]

            for total, place in zip(
                self.reduce(summed, {}, [self.identity(lanes.count)] * count, add), places, strict=True
            ):
                lanes.store(total, *self.address(-1, place))
            return []

        code.repeat(0, extent, count, lambda first: self.sweep([], functools.partial(rows, first), 1, True))

    def sums_down_columns(self, across: int, summed: Sequence[int]) -> bool:
        if self.stage.loops[across].is_reduction or len(summed) != 1:
            return False
        return (
            estimate(self.stage.loops[summed[0]].extent) > 4 * _BAND
            and estimate(self.stage.loops[across].extent) > self.width * self.unroll
        )

    def in_bands(self, down: int, point: Point) -> None:
        """Reduces a few whole rows at a time into the result, so that memory is read nearly in order."""
        across, extent = self.across, self.extents[down]
        height = (extent // _MOST_BANDS).max(_BAND)
        assert across is not None

        def band(first: Int, column: Int, lanes: Lanes, _: Values) -> Values:
            place = {**point, across: column}

            def step(row: Int, sums: Values) -> Values:
                return [self.accumulate(sums[0], {**place, down: row}, lanes)]

            def with_earlier() -> Values:
                return [self.combine(lanes.load(*self.address(-1, place), self.op.element).value, total)]

            (total,) = code.fold(first, extent.min(first + height), 1, [self.identity(lanes.count)], step)
            lanes.store(code.choose(first > 0, with_earlier, [total])[0], *self.address(-1, place))
            return []

        code.repeat(0, extent.max(1), height, lambda first: self.sweep([], functools.partial(band, first), self.unroll))

    def turning_loop(self) -> int | None:
        """The loop along which an input is contiguous, if it is not along the lanes, as in a transpose."""
        if self.op.combiner or self.across is None or self.register < self.width:
            return None
        own = self.stage.loops[self.across].strides
        for i, loop in enumerate(self.stage.loops):
            turned = any(a == 1 and b not in (0, 1) for a, b in zip(loop.strides[:-1], own, strict=False))
            if turned and loop.reach > max(self.width // 2, 4):
                return i
        return None

    def in_squares(self, down: int, write: Callable[[Point, Lanes], Values], point: Point) -> None:
        """Works on one square at a time, and transposes the inputs that need it onto the stack first."""
        across, side = self.across, self.width
        assert across is not None
        loops = self.stage.loops[down].strides[:-1], self.stage.loops[across].strides
        types = {
            i: memory_type(self.stage.elements[i].type)
            for i, (a, b) in enumerate(zip(*loops, strict=False))
            if a == 1 and b not in (0, 1)
        }
        squares = {i: code.stack_memory(type_, side * side) for i, type_ in types.items()}

        def square(row: Int, column: Int, height: Int, width: Int) -> None:
            for i, type_ in types.items():
                places = ({**point, down: row, across: column + (width - 1).min(j)} for j in range(side))
                mask = None if height.known == side else code.first_lanes(height, side)
                lines = [code.load(self.address(i, place)[0], code.vector_of(type_, side), mask) for place in places]
                for j, line in enumerate(code.transposed(lines)):
                    code.store(line, code.advance(squares[i], j * side, type_))

            def one_row(j: Int) -> None:
                self.staged = {i: code.advance(squares[i], j * side, type_) for i, type_ in types.items()}
                # A CPU follows too few streams by itself.
                code.prefetch(self.address(-1, {**point, down: row + j, across: column + _SQUARES_AHEAD * side})[0])
                mask = None if width.known == side else code.first_lanes(width, side)
                write({**point, down: row + j, across: column}, self.scope.lanes(side, mask))
                self.staged = {}

            code.repeat(0, height, 1, one_row)

        def any_square(column: Int, row: Int) -> None:
            """A masked store takes dozens of cycles on AMD's cores without AVX-512, so only edges have one."""
            height, width = ((self.extents[loop] - at).min(side) for loop, at in ((down, row), (across, column)))
            whole, edge = (functools.partial(square, row, column, *x) for x in ([Int(side)] * 2, (height, width)))
            code.either(height.min(width) < side, edge, whole)

        # Lines that lie far apart evict each other, so each is used up before the next column of squares.
        band = max(side, 2 * code.CACHE_LINE // min(map(element_bytes, types.values())))

        def column_of_squares(first: Int, column: Int) -> None:
            stop = self.extents[down].min(first + band)
            code.repeat(first, stop, side, functools.partial(any_square, column), unroll=False)

        code.repeat(
            0,
            self.extents[down],
            band,
            lambda first: code.repeat(0, self.extents[across], side, functools.partial(column_of_squares, first)),
        )

    def reduce_rows(self, loop: int, summed: Sequence[int], point: Point) -> None:
        extent = self.extents[loop]

        def rows(first: Int) -> None:
            # Past the end, the last row is done again: that costs less than a second copy of the code.
            self.reduce_across(
                [{**point, loop: (first + i).min(extent - 1) if i else first} for i in range(_ROWS)], summed, 1
            )

        code.repeat(0, extent, _ROWS, rows)

    def reduce_across(self, points: Sequence[Point], summed: Sequence[int], unroll: int) -> None:
        across = self.across
        assert across is not None

        # The fields of a byte go inside the vector loop, where they share its load.
        fields = [loop for loop in summed[-1:] if self.is_over_fields(loop)]

        def add(place: Point, lanes: Lanes, total: ir.Value) -> ir.Value:
            return self.reduce(fields, place, [total], lambda at, sums: [self.accumulate(sums[0], at, lanes)])[0]

        def innermost(inner: Point, totals: Values) -> Values:
            def step(at: Int, lanes: Lanes, sums: Values) -> Values:
                if self.op.contraction and len(points) > 1:
                    self.fetch_weights(points[0], {**inner, across: at}, len(points))
                return [add({**point, **inner, across: at}, lanes, x) for x, point in zip(sums, points, strict=True)]

            return self.sweep(totals, step, unroll)

        outer = [loop for loop in summed if loop not in fields]
        totals = self.reduce(outer, {}, [self.identity(self.register)] * len(points), innermost)
        results = code.across(totals, self.combine)
        for i, point in enumerate(points):
            code.store(code.lane(results, i), self.address(-1, point)[0])
