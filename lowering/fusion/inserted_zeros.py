"""Skips the zeros that a program has put between a tensor's elements, as a transposed convolution by hand does.

With a zero after each element, an even place of the result meets elements only under its even taps, and an odd place
under its odd ones. Each such phase becomes a contraction of its own, with a quarter of the work in two dimensions.

    %spread = tensor.insert_slice %x into %zeros, strides [2]       %even = linalg.generic { %x[q + j] * %w[2 * j] }
    %y = linalg.generic { %spread[i + u] * %w[u] }            =>    %odd = linalg.generic { %x[q + j + 1] * %w[2 * j + 1] }
                                                                    %y = linalg.generic { (%even, %odd)[i % 2][i // 2] }

An infinite weight then no longer meets those zeros, which would have given NaN.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from torch_mlir import ir

from shapescript.dialect import mlir, scalars, sizes
from shapescript.dialect.sizes import Size
from shapescript.lowering.linalg.generics import Generic, Read, loop_index, make_generic
from shapescript.lowering.linalg.reads import make_contraction
from shapescript.lowering.linalg.shapes import Shapes, Window, whole

_MOST_PHASES = 16


@dataclass(frozen=True)
class _Spread:
    """A dimension with elements `stride` apart. A read meets one where `gap + place + sign * tap` is a multiple of that."""

    dimension: int
    stride: int
    gap: int
    place: int  # a loop of the result
    tap: int  # a summed loop
    sign: int


def skip_inserted_zeros(module: ir.Module) -> None:
    for function in mlir.functions(module):
        for op in [op for op in mlir.walk(function) if op.name == "tensor.insert_slice"]:
            if max(mlir.numbers(op, "static_strides"), default=1) > 1 and _is_zero(op.operands[1]):
                for reader in dict.fromkeys(map(_generic_around, mlir.users(op.result))):
                    if reader is not None:
                        with ir.InsertionPoint(reader), reader.location:
                            _split(Generic(reader, Shapes()), op)
        mlir.erase_dead_ops(mlir.body(function))


def _generic_around(user: ir.OpView) -> ir.OpView | None:
    return outer if (outer := mlir.parent(user)).name == "linalg.generic" else None


def _is_zero(tensor: ir.Value) -> bool:
    if (maker := mlir.defined_by(tensor, "linalg.generic")) is None or (op := Generic(maker, Shapes())).combiner:
        return False
    value = op.value
    while cast := mlir.defined_by(value, "arith.truncf", "arith.extf", "arith.uitofp", "arith.sitofp", "arith.extui"):
        value = cast.operands[0]
    return bool(mlir.constant_value(value) == 0)


def _find_spreads(op: Generic, read: Read, window: Window) -> list[_Spread] | None:
    found = []
    for dimension, stride in ((i, step) for i, step in enumerate(window.steps) if step > 1):
        steps, gap = read.steps[dimension], (read.starts[dimension] - window.starts[dimension]).literal
        if gap is None or window.starts[dimension].literal is None or len(steps) != 2:
            return None
        place, tap = sorted(steps)
        is_window = place < op.rank <= tap and steps[place] == 1 and steps[tap] in (1, -1)
        if not is_window or op.extents[tap].literal is None or sum(place in x or tap in x for x in read.steps) > 1:
            return None
        found.append(_Spread(dimension, stride, gap, place, tap, steps[tap].literal or 0))
    return found if math.prod(x.stride for x in found) <= _MOST_PHASES else None


def _every(read: Read, loop: int, first: int, stride: int) -> Read:
    """The same read in an op whose `loop` takes only every so many of the old one's steps."""
    starts = tuple(start + steps.get(loop, 0) * first for start, steps in zip(read.starts, read.steps, strict=True))
    steps = tuple({i: step * stride if i == loop else step for i, step in own.items()} for own in read.steps)
    return replace(read, starts=starts, steps=steps)


def _without_zeros(shapes: Shapes, update: ir.OpView) -> ir.Value:
    """The places at which elements may lie. The margins stay, and grow by one for a phase that overhangs."""
    window, element = shapes.window_of(update), update.result.type.element_type
    shape, starts = list(shapes.of(update.result)), list(window.starts)
    for i, step in ((i, step) for i, step in enumerate(window.steps) if step > 1):
        shape[i], starts[i] = shape[i] // step + 2, starts[i] // step
    zeros = make_generic(shapes, shape, [], element, lambda: mlir.constant(0, element))
    dense = Window(starts, window.lengths, [1] * len(shape))
    return shapes.windowed("tensor.insert_slice", [zeros.type], [update.operands[0], zeros], dense).result


def _split(op: Generic, update: ir.OpView) -> None:
    if not op.contraction or op.has_prologue or not isinstance(op.element, ir.FloatType):
        return
    reads, window = [*op.contraction.left.reads, *op.contraction.right.reads], op.shapes.window_of(update)
    own = [i for i, read in enumerate(reads) if read.tensor == update.result]
    if len(own) != 1 or not (spreads := _find_spreads(op, reads[own[0]], window)):
        return
    if any(x.place in reads[1 - own[0]].loops for x in spreads) or len({x.tap for x in spreads}) < len(spreads):
        return
    dense, phases = _without_zeros(op.shapes, update), dict[tuple[int, ...], ir.Value]()
    for remainders in itertools.product(*(range(x.stride) for x in spreads)):
        extents, image, weights = list(op.extents), replace(reads[own[0]], tensor=dense), reads[1 - own[0]]
        for x, remainder in zip(spreads, remainders, strict=True):
            first, starts = -x.sign * (x.gap + remainder) % x.stride, list(image.starts)
            extents[x.place] = sizes.cdiv(extents[x.place], x.stride)
            extents[x.tap] = Size.of(len(range(first, extents[x.tap].literal or 0, x.stride)))
            starts[x.dimension] = (starts[x.dimension] + remainder + x.sign * first) // x.stride
            image, weights = replace(image, starts=tuple(starts)), _every(weights, x.tap, first, x.stride)
        if all(extent != 0 for extent in extents):
            phases[remainders] = make_contraction(op, extents, image, weights)
    op.result.replace_all_uses_with(_interleaved(op, spreads, phases))


def _interleaved(op: Generic, spreads: Sequence[_Spread], phases: Mapping[tuple[int, ...], ir.Value]) -> ir.Value:
    """Each phase's remainder becomes an axis after its place's, and then the two become one. A missing phase is 0."""
    strides, shape, groups = {x.place: x.stride for x in spreads}, list[Size](), list[range]()
    for loop, extent in enumerate(op.shape):
        parts = [sizes.cdiv(extent, strides[loop]), Size.of(strides[loop])] if loop in strides else [extent]
        groups.append(range(len(shape), len(shape) + len(parts)))
        shape += parts

    def choose(*elements: ir.Value) -> ir.Value:
        chosen = mlir.constant(0, op.element)
        for remainders, element in zip(phases, elements, strict=True):
            pairs = zip(spreads, remainders, strict=True)
            tests = (scalars.compare("eq", loop_index(groups[x.place][1]), remainder) for x, remainder in pairs)
            chosen = scalars.select(reduce(partial(scalars.op, "arith.andi"), tests), element, chosen)
        return chosen

    inputs = [(phase, tuple(group[0] for group in groups)) for phase in phases.values()]
    joined = [sizes.product(shape[i] for i in group) for group in groups]
    result = make_generic(op.shapes, shape, inputs, op.element, choose)
    result = op.shapes.regrouped("tensor.collapse_shape", result, groups, joined)
    return result if tuple(joined) == op.shape else op.shapes.slice(result, whole(op.shape))
