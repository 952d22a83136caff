"""Convolutions and pools. Their backward operators are the language's own derivatives of the forward ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from shapescript.dialect import sizes
from shapescript.dialect.sizes import Size
from shapescript.dialect.types import DType
from shapescript.importer import layouts, spelling
from shapescript.importer.arithmetic import along, apply, arange, cast, reduce, spell
from shapescript.importer.rules.registry import Step, pullback, rule
from shapescript.importer.rules.shapes import pad
from shapescript.importer.terms import Term

Extents = Sequence[Size | int]


def _each(values: Extents, count: int) -> list[Size | int]:
    return list(values) * count if len(values) == 1 else list(values)


def _options(**given: tuple[Extents | int, Extents | int]) -> str:
    """Each option is given with its default, and is written if it differs from that."""
    found = {name: [spelling.option([x] if isinstance(x, int) else x) for x in pair] for name, pair in given.items()}
    return "".join(f", {name}={own}" for name, (own, default) in found.items() if own != default)


def _last(x: Term, count: int) -> range:
    return range(x.rank - count, x.rank)


def _convolve(
    x: Term,
    weight: Term,
    stride: Extents,
    padding: Extents,
    dilation: Extents,
    is_transposed: bool,
    extra: Extents,
    groups: int,
) -> Term:
    options = _options(stride=(stride, 1), padding=(padding, 0), dilation=(dilation, 1), groups=(groups, 1))
    options += _options(output_padding=(extra, 0)) if is_transposed else ""
    return along("conv_transpose" if is_transposed else "conv", x, _last(x, weight.rank - 2), f", {weight}", options)


@rule("convolution")
def convolution(step: Step, x: Term, weight: Term, bias: Term | None, *options: Any) -> Term:
    result = layouts.with_shape(_convolve(x, weight, *options), step.shape)
    return result if bias is None else apply("{} + {}", result, layouts.unsqueeze(bias, *range(1, weight.rank - 1)))


@rule("convolution_backward")
def convolution_backward(step: Step, gradient: Term, x: Term, weight: Term, _: Any, *rest: Any) -> list[Term | None]:
    options = rest[:-1]
    return [
        pullback("convolved", lambda x, w: _convolve(x, w, *options), gradient, x, weight) if step.needs(0) else None,
        pullback("convolved", lambda w, x: _convolve(x, w, *options), gradient, weight, x) if step.needs(1) else None,
        reduce("sum", gradient, [i for i in range(gradient.rank) if i != 1]),
    ]


def _pool(
    name: str, x: Term, count: int, size: Extents, stride: Extents, padding: Extents, dilation: Extents, options: str
) -> Term:
    options = _options(stride=(stride or size, size), padding=(padding, 0), dilation=(dilation, 1)) + options
    return along(name, x, _last(x, count), f", {spelling.option(size)}", options)


def _windows(x: Term, lengths: Sequence[Size], fill: float, *options: Extents) -> Term:
    """The windows that give a result of these `lengths`, along new last axes."""
    size, stride, padding, dilation = (_each(option, len(lengths)) for option in options)
    stride, amounts = stride or size, list[Size | int]()
    for i, own in enumerate(x.shape[-len(lengths) :]):
        amounts[:0] = [padding[i], (lengths[i] - 1) * stride[i] + dilation[i] * (size[i] - 1) + 1 - own - padding[i]]
    x, written = pad(x, amounts, f", value={spell(fill)}"), _options(stride=(stride, 1), dilation=(dilation, 1))
    windows = along("windows", x, _last(x, len(lengths)), f", {spelling.option(size)}", written)
    return layouts.with_shape(windows, [*x.shape[: -len(lengths)], *lengths, *map(Size.of, size)])


def _places_of_maxima(x: Term, lengths: Sequence[Size], *options: Extents) -> Term:
    """The position of each window's first maximum, counted through the pooled axes."""
    count = len(lengths)
    places = layouts.reshape(arange(x.body, total := sizes.product(x.shape[-count:])), x.shape[-count:])
    places = _windows(places, lengths, -1, *options)
    values = _windows(x, lengths, -math.inf if x.dtype.is_float else x.dtype.limits[0], *options)
    over = _last(values, count)
    is_hit = apply(
        "(({0} == {1}) | ({0} != {0})) & ({2} >= 0)", values, reduce("max", values, over, keeps=True), places
    )
    return reduce("min", apply("where({}, {}, {})", is_hit, places, total), over)


def _declare(count: int) -> None:
    """Declares the pools over `count` axes."""

    def maxima(x: Term, size: Extents, stride: Extents, padding: Extents, dilation: Extents, rounds_up: bool) -> Term:
        return _pool("max_pool", x, count, size, stride, padding, dilation, ", ceil_mode=true" * rounds_up)

    def means(
        x: Term,
        lengths: Sequence[Size],
        size: Extents,
        stride: Extents,
        padding: Extents,
        rounds_up: bool,
        counts_padding: bool,
        divisor: int | None = None,
    ) -> Term:
        if divisor is not None:
            windows = _windows(x, lengths, 0, size, stride, padding, [1])
            return apply("{} / {}", reduce("sum", windows, _last(windows, count)), divisor)
        options = ", ceil_mode=true" * rounds_up + ", count_include_pad=false" * (not counts_padding)
        return _pool("avg_pool", x, count, size, stride, padding, [1], options)

    def adaptive(name: str, x: Term, lengths: Sequence[Size]) -> Term:
        if all(length == 1 for length in lengths):
            return reduce({"avg": "mean", "max": "max"}[name], x, _last(x, count), keeps=True)
        return along(f"adaptive_{name}_pool", x, _last(x, count), f", {spelling.option(lengths)}")

    @rule(f"max_pool{count}d_with_indices")
    def max_pool(step: Step, x: Term, *options: Any) -> list[Term | None]:
        places = _places_of_maxima(x, step.shape[-count:], *options[:4]) if step.needs(1) else None
        return [maxima(x, *options), places]

    @rule(f"max_pool{count}d_with_indices_backward")
    def max_pool_backward(step: Step, gradient: Term, x: Term, *options: Any) -> Term:
        return pullback("pooled", lambda x: maxima(x, *options[:-1]), gradient, x)

    @rule(f"avg_pool{count}d")
    def avg_pool(step: Step, x: Term, *options: Any) -> Term:
        return means(x, step.shape[-count:], *options)

    @rule(f"avg_pool{count}d_backward")
    def avg_pool_backward(step: Step, gradient: Term, x: Term, *options: Any) -> Term:
        return pullback("pooled", lambda x: means(x, gradient.shape[-count:], *options), gradient, x)

    @rule(f"_adaptive_avg_pool{count}d adaptive_avg_pool{count}d")
    def adaptive_avg_pool(step: Step, x: Term, _: Any) -> Term:
        return adaptive("avg", x, step.shape[-count:])

    @rule(f"_adaptive_avg_pool{count}d_backward")
    def adaptive_avg_pool_backward(step: Step, gradient: Term, x: Term) -> Term:
        return pullback("pooled", lambda x: adaptive("avg", x, gradient.shape[-count:]), gradient, x)

    @rule(f"adaptive_max_pool{count}d")
    def adaptive_max_pool(step: Step, x: Term, _: Any) -> list[Term | None]:
        lengths = step.shape[-count:]
        return [adaptive("max", x, lengths), _places_of_adaptive_maxima(x, lengths) if step.needs(1) else None]

    @rule(f"adaptive_max_pool{count}d_backward")
    def adaptive_max_pool_backward(step: Step, gradient: Term, x: Term, _: Term) -> Term:
        lengths = spelling.option(gradient.shape[-count:])
        return pullback("pooled", lambda x: along("adaptive_max_pool", x, _last(x, count), f", {lengths}"), gradient, x)


def _places_of_adaptive_maxima(x: Term, lengths: Sequence[Size]) -> Term:
    """Compares every place with every window's maximum, as the windows differ in size."""
    count, first = len(lengths), x.rank - len(lengths)
    maxima = along("adaptive_max_pool", x, _last(x, count), f", {spelling.option(lengths)}")
    values = layouts.unsqueeze(x, *range(first, first + count))
    is_hit = apply("({0} == {1}) | ({0} != {0})", values, layouts.unsqueeze(maxima, *range(x.rank, x.rank + count)))
    for i, (length, own) in enumerate(zip(lengths, x.shape[first:], strict=True)):
        window, place = arange(x.body, length, i, 2 * count), arange(x.body, own, count + i, 2 * count)
        is_inside = apply("({0} >= {1} * {2} // {3}) & ({0} * {3} < ({1} + 1) * {2})", place, window, own, length)
        is_hit = apply("{} & {}", is_hit, is_inside)
    return reduce("argmax", cast(is_hit, DType.I32), _last(is_hit, count))


for _count in (1, 2, 3):
    _declare(_count)
