"""Sliding windows, and the pools that reduce them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from shapescript.dialect import sizes, sliding
from shapescript.dialect.sizes import ONE, Size
from shapescript.dialect.types import Axis, Kind, TensorType
from shapescript.frontend.builtins.registry import Use, builtin
from shapescript.frontend.builtins.resizing import target_lengths
from shapescript.frontend.diagnostics import error
from shapescript.frontend.rules import operations as ops
from shapescript.frontend.rules import slides
from shapescript.frontend.typed.tree import Expr

if TYPE_CHECKING:
    from shapescript.dialect.builder import Builder, Value


def _sliding_rule(use: Use) -> Expr:
    is_pool = use.name != "windows"
    x = use.tensor("x", *[Kind.FLOAT] * is_pool)
    over = use.ordered(x)
    if is_pool and len(over) > 3:
        raise error("E0301", f"{use.user} works over one to three axes", use.nodes["over"].span)
    options, rounds_up = slides.Sliding(use.scope, use.nodes, use.span, over), slides.flag(use.nodes, "ceil_mode")
    window = options.option("size", 1)
    found: Any = options.slides(x, window, window * is_pool, rounds_up)
    type_ = slides.resized(x.tensor, {slide[0]: slide[-1] for slide in found})
    if not is_pool:
        type_ = type_.with_axes([*type_.axes, *map(Axis, window)])
        ops.require_shape(use.scope, type_, use.span)
        return use.apply(type_, x, slides=found)
    for axis, size, _, padding, *_ in found:
        slides.require_at_least(use.scope, x.tensor.shape[axis], ONE, use.span, "an axis has {0} elements to pool")
        problem = "a window has {0} elements, but must have twice the padding, which is {1}"
        slides.require_at_least(use.scope, size, 2 * padding, use.span, problem)
    counted = {"counts_padding": slides.flag(use.nodes, "count_include_pad", True)} if use.name == "avg_pool" else {}
    return use.apply(type_, x, slides=found, rounds_up=rounds_up, **counted)


@builtin("windows", "x size over? stride? padding? dilation?", _sliding_rule, "_ss.windows({0}, {slides})")
def windows(g: Builder, x: Value, slides: Sequence[Any]) -> Value:
    own = [sliding.Slide(*fields) for fields in slides]
    return sliding.unfold_padded(x, own, [*range(x.rank), *map(sliding.inside, own)], 0, may_overhang=False)


def _first_maximum(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    """As in PyTorch's pools, all of the gradient goes to the first of equal maxima."""
    peak, position = x.reduce("max", axes), g.iota(x.shape[axes[0]], axes[0], x.rank)
    for axis in axes[1:]:
        position = position * x.shape[axis] + g.iota(x.shape[axis], axis, x.rank)
    is_peak = x.widened().equals(peak) | x.differs(x)
    first = g.where(is_peak, position, sizes.product(x.shape[i] for i in axes)).reduce("min", axes)
    chosen = g.where(position.equals(first), x.widened(), 0.0).reduce("add", axes)
    return peak.with_derivatives((chosen, 1.0)).squeeze(axes).to(x.dtype)


@builtin(
    "max_pool",
    "x size over? stride? padding? dilation? ceil_mode?",
    _sliding_rule,
    "_ss.max_pool({0}, {slides}, {rounds_up})",
)
def max_pool(g: Builder, x: Value, slides: Sequence[Any], rounds_up: bool) -> Value:
    own = [sliding.Slide(*fields) for fields in slides]
    found = sliding.unfold_padded(x, own, [*range(x.rank), *map(sliding.inside, own)], -math.inf, rounds_up)
    return _first_maximum(g, found, range(x.rank, found.rank))


@builtin(
    "avg_pool",
    "x size over? stride? padding? ceil_mode? count_include_pad?",
    _sliding_rule,
    "_ss.avg_pool({0}, {slides}, {rounds_up}, {counts_padding})",
)
def avg_pool(g: Builder, x: Value, slides: Sequence[Any], rounds_up: bool, counts_padding: bool) -> Value:
    own = [sliding.Slide(*fields) for fields in slides]
    found = sliding.unfold_padded(x, own, [*range(x.rank), *map(sliding.inside, own)], 0, rounds_up)
    total, divisor = found.reduce("add", inner := range(x.rank, found.rank)).squeeze(inner), g.value(1)
    for slide in own:
        margin, start = slide.padding * counts_padding, g.iota(slide.number, slide.axis, x.rank) * slide.stride
        if not rounds_up and margin == slide.padding:
            divisor = divisor * slide.size
            continue
        end = (start + (slide.size - slide.padding)).map("min", x.shape[slide.axis] + margin)
        divisor = (end - (start - slide.padding).map("max", -margin)) * divisor
    return (total / (divisor.to(total.dtype) if divisor.rank else divisor)).to(x.dtype)


def _adaptive_rule(use: Use) -> Expr:
    x = use.tensor("x", Kind.FLOAT)
    type_, lengths = target_lengths(use, x)
    if len(lengths) > 3:
        raise error("E0301", f"{use.user} works over one to three axes", use.nodes["over"].span)
    return use.apply(TensorType(type_.dtype, type_.axes), x, lengths=lengths)


def _bins(g: Builder, x: Value, axis: int, count: Size, fill: float) -> tuple[Value, Value]:
    """Cuts an axis into `count` bins, whose elements lie along a new axis after it. Also gives the size of each."""
    length, rank = x.shape[axis], x.rank + 1
    if (width := sizes.divide_exactly(length, count)) is not None:
        groups = [[i, i + 1] if i == axis else [i + (i > axis)] for i in range(x.rank)]
        return x.ungroup(groups, [*x.shape[:axis], count, width, *x.shape[axis + 1 :]]), g.value(width)
    width, number = sizes.minimum(sizes.cdiv(length, count) + 1, length), g.iota(count, axis, rank)
    start, end = number * length // count, ((number + 1) * length + (count - 1)) // count
    place = start + g.iota(width, axis + 1, rank)
    places: list[int | Value] = [place if i == axis else i + (i > axis) for i in range(x.rank)]
    found = x.gather(places, [*x.shape[:axis], count, width, *x.shape[axis + 1 :]], padded=True)
    return g.where(place < end, found, fill), (end - start).to(x.dtype)


@builtin("adaptive_avg_pool", "x size over?", _adaptive_rule, '_ss.adaptive_pool({0}, {lengths}, "avg")')
def adaptive_avg_pool(g: Builder, x: Value, lengths: Sequence[tuple[int, Size]]) -> Value:
    result = x.widened()
    for axis, count in lengths:
        bins, widths = _bins(g, result, axis, count, 0.0)
        result = (bins.reduce("add", [axis + 1]) / widths).squeeze([axis + 1])
    return result.to(x.dtype)


@builtin("adaptive_max_pool", "x size over?", _adaptive_rule, '_ss.adaptive_pool({0}, {lengths}, "max")')
def adaptive_max_pool(g: Builder, x: Value, lengths: Sequence[tuple[int, Size]]) -> Value:
    for axis, count in reversed(lengths):  # The last axis goes first, so that the first maximum is PyTorch's.
        x = _first_maximum(g, _bins(g, x, axis, count, -math.inf)[0], [axis + 1])
    return x
