"""A 3 by 3 convolution by Winograd's F(2x2, 3x3), which takes 16 multiplications for four outputs in place of 36.

The result is cut into squares of 2 by 2, each of which needs 4 by 4 pixels. Along one axis, with pixels d and taps g:

    v = (d0 - d2,  d1 + d2,             d2 - d1,             d1 - d3)
    u = (g0,       (g0 + g1 + g2) / 2,  (g0 - g1 + g2) / 2,  g2)
    m = v * u, summed over the input channels
    y = (m0 + m1 + m2,  m1 - m2 - m3)

Along both axes, `m` is a batch of 16 matrix products. It rounds about as well as the direct sum, and a NaN reaches only
the outputs that it should. An infinity may become a NaN, though.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from shapescript.dialect import mlir, sizes
from shapescript.dialect.scalars import compare, op, select
from shapescript.dialect.sizes import ONE, Size
from shapescript.lowering.linalg.generics import Generic, Read, loop_index, make_generic
from shapescript.lowering.linalg.reads import backwards, emit_places, strides_of

_LEAST_CHANNELS = 48
_LEAST_PIXELS, _LEAST_PIXELS_IF_FROZEN = 512, 36  # These pay for transforming the weights, or for reading 16/9 as many.
_LARGE_IMAGE = 400  # pixels. With fewer, the images of a batch share each product.
_FOUR = Size.of(4)


def _number(value: int) -> ir.Value:
    return mlir.constant(value, ir.IndexType.get())


def _signed(is_negative: ir.Value, size: float = 1) -> ir.Value:
    return select(is_negative, mlir.constant(-size, ir.F32Type.get()), mlir.constant(size, ir.F32Type.get()))


def _extract(tensor: ir.Value, *place: ir.Value) -> ir.Value:
    return mlir.create("tensor.extract", [tensor.type.element_type], [tensor, *place]).result


@dataclass(frozen=True)
class Convolution:
    """A contraction that is such a convolution, with the loop that plays each part."""

    op: Generic
    image: Read
    weights: Read
    batch: Sequence[int]
    pixels: Sequence[int]
    taps: Sequence[int]
    taken: int  # the input channels
    made: int

    @staticmethod
    def find(op: Generic, image: Read, weights: Read) -> Convolution | None:
        for tap in (loop for steps in image.steps for loop, step in steps.items() if loop >= op.rank and step == -1):
            image, weights = (backwards(read, tap, op.extents[tap]) for read in (image, weights))  # as in a gradient
        windows = [sorted(steps) for steps in image.steps if list(steps.values()) == [ONE, ONE]]
        types = op.element, image.element.type, weights.element.type
        if len(windows) != 2 or len(op.extents) != op.rank + 3 or not all(isinstance(x, ir.F32Type) for x in types):
            return None
        pixels, taps = zip(*windows, strict=True)
        taken, made = set(range(op.rank, op.rank + 3)) - set(taps), weights.loops & set(range(op.rank))
        moved = [loop for steps in image.steps for loop in steps]
        if len(taken) != 1 or len(made) != 1 or sorted([*moved, *made]) != list(range(op.rank + 3)):
            return None
        if max(pixels) >= op.rank or any(op.extents[tap] != 3 for tap in taps):
            return None
        batch = [loop for loop in range(op.rank) if loop not in (*pixels, *made)]
        return Convolution(op, image, weights, batch, pixels, taps, taken.pop(), made.pop())

    @property
    def order(self) -> list[int]:
        """The loops, with those of the result in the order in which `emit` lays them out."""
        return [*self.batch, *self.pixels, self.made, *range(self.op.rank, len(self.op.extents))]

    def sized(self, *loops: int) -> list[Size]:
        return [self.op.extents[loop] for loop in loops]

    def margins(self, is_frozen: bool) -> list[tuple[Size, int]]:
        """It pays if each of these sizes is at least the number beside it."""
        pixels = sizes.product(self.sized(*self.batch, *self.pixels))
        channels = [(size, _LEAST_CHANNELS) for size in self.sized(self.taken, self.made)]
        sides = [(size, 4) for size in self.sized(*self.pixels)]
        return [*channels, *sides, (pixels, _LEAST_PIXELS_IF_FROZEN if is_frozen else _LEAST_PIXELS)]

    def make(self, shape: Sequence[Size], compute: Callable[..., ir.Value]) -> ir.Value:
        """`compute` is given the position along each axis."""
        return make_generic(
            self.op.shapes, shape, [], self.op.element, lambda: compute(*map(loop_index, range(len(shape))))
        )

    def emit(self) -> ir.Value:
        batch, squares = self.sized(*self.batch), [sizes.cdiv(size, 2) for size in self.sized(*self.pixels)]
        # The 16 products go along two axes, which start at this one.
        at = len(batch) if sizes.estimate(sizes.product(self.sized(*self.pixels))) >= _LARGE_IMAGE else 0
        outer, (taken, made) = [*batch[:at], _FOUR, _FOUR, *batch[at:], *squares], self.sized(self.taken, self.made)
        rank = len(outer) + 1
        factors = [
            (self.transformed_image([*outer, taken], at), (*range(rank - 1), rank)),
            (self.transformed_weights(), (at, at + 1, rank, rank - 1)),
        ]
        multiply = functools.partial(op, "arith.mulf")
        products = make_generic(self.op.shapes, [*outer, made, taken], factors, self.op.element, multiply, rank, "add")
        return self.outputs(products, at)

    def channels_last(self) -> Callable[..., ir.Value]:
        """Gives what reads the image at a place in the batch, two pixels and a channel. It is transposed if need be."""
        loops, extract = [*self.batch, *self.pixels, self.taken], emit_places(self.op.shapes, self.image)

        def read(*place: ir.Value) -> ir.Value:
            return extract(lambda loop: place[loops.index(loop)] if loop in loops else _number(0))

        if strides_of(self.op.shapes, self.image)[self.taken] == 1:
            return read
        shape = [size + 2 * (loop in self.pixels) for loop, size in zip(loops, self.sized(*loops), strict=True)]
        return functools.partial(_extract, self.make(shape, read))

    def transformed_image(self, shape: Sequence[Size], at: int) -> ir.Value:
        read, ends = self.channels_last(), [self.op.shapes.emit(size + 1) for size in self.sized(*self.pixels)]

        def terms(part: ir.Value, square: ir.Value, last: ir.Value) -> tuple[list[ir.Value], ir.Value]:
            """Two pixels, and the sign of the second. One past an odd edge feeds no output, so any pixel will do."""
            is_second, is_third, is_last = (compare("eq", part, _number(i)) for i in (1, 2, 3))
            first = select(is_last, _number(1), part)
            second = select(is_last, part, select(is_third, _number(1), _number(2)))
            start = op("arith.addi", square, square)
            sign = op("arith.negf", _signed(is_second))
            return [op("arith.minsi", op("arith.addi", start, x), last) for x in (first, second)], sign

        def combined(values: Sequence[ir.Value], sign: ir.Value) -> ir.Value:
            return op("arith.addf", values[0], op("arith.mulf", sign, values[1]))

        def compute(*place: ir.Value) -> ir.Value:
            *batch, row, column, channel = *place[:at], *place[at + 2 :]
            (ys, down), (xs, across) = terms(place[at], row, ends[0]), terms(place[at + 1], column, ends[1])
            return combined([combined([read(*batch, y, x, channel) for x in xs], across) for y in ys], down)

        return self.make(shape, compute)

    def transformed_weights(self) -> ir.Value:
        loops, extract = [self.taken, *self.taps, self.made], emit_places(self.op.shapes, self.weights)
        taps = self.make(self.sized(*loops), lambda *place: extract(lambda loop: place[loops.index(loop)]))

        def combined(g: Sequence[ir.Value], part: ir.Value) -> ir.Value:
            is_first, is_third, is_last = (compare("eq", part, _number(i)) for i in (0, 2, 3))
            total = op("arith.addf", op("arith.addf", g[0], g[2]), op("arith.mulf", _signed(is_third), g[1]))
            return select(
                is_first, g[0], select(is_last, g[2], op("arith.mulf", total, mlir.constant(0.5, total.type)))
            )

        def compute(a: ir.Value, b: ir.Value, taken: ir.Value, made: ir.Value) -> ir.Value:
            rows = ([_extract(taps, taken, _number(u), _number(v), made) for v in range(3)] for u in range(3))
            return combined([combined(row, b) for row in rows], a)

        return self.make([_FOUR, _FOUR, *self.sized(self.taken, self.made)], compute)

    def outputs(self, products: ir.Value, at: int) -> ir.Value:
        def combined(m: Sequence[ir.Value], odd: ir.Value) -> ir.Value:
            sign = _signed(compare("ne", odd, _number(0)))
            return op("arith.addf", m[0], op("arith.mulf", sign, op("arith.addf", m[1], m[2])))

        def compute(*place: ir.Value) -> ir.Value:
            *batch, y, x, channel = place
            (i, j), squares = ([op(name, z, _number(1)) for z in (y, x)] for name in ("arith.andi", "arith.shrui"))
            down, across = ([op("arith.addi", odd, _number(k)) for k in range(3)] for odd in (i, j))
            rows = (
                [_extract(products, *batch[:at], a, b, *batch[at:], *squares, channel) for b in across] for a in down
            )
            return combined([combined(row, j) for row in rows], i)

        return self.make(self.sized(*self.order[: self.op.rank]), compute)
