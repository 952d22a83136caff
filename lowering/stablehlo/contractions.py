"""Lowers a contraction to a `dot_general`, or to a `convolution` if one operand is a sliding window."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch_mlir import ir

from shapescript.dialect import sizes
from shapescript.dialect.lines import Line
from shapescript.dialect.sizes import ZERO, Size, product
from shapescript.dialect.types import DType
from shapescript.lowering.stablehlo import indexing
from shapescript.lowering.stablehlo.builder import HloBuilder, HloValue, is_static, numbers, padding_attribute


class Labelled(NamedTuple):
    """An operand with a label for each axis. Axis `i` of the result has the label `i`, and greater ones are summed."""

    value: HloValue
    labels: list[int]

    def size(self, label: int) -> Size:
        return self.value.shape[self.labels.index(label)]

    def grouped(self, groups: Sequence[Sequence[int]]) -> HloValue:
        """Makes one axis of each group of labels."""
        ordered = self.value.transpose([self.labels.index(label) for group in groups for label in group])
        return ordered.reshape([product(map(self.size, group)) for group in groups])


class _Slider(NamedTuple):
    """An axis that is read at `start + stride * position + dilation * tap`. The last two are labels."""

    start: Size
    stride: int
    dilation: int
    position: int
    tap: int


def _precision(h: HloBuilder) -> ir.Attribute:
    """By default an accelerator may round f32 operands to fewer bits, which our other backends never do."""
    return ir.ArrayAttr.get([h.attributes.PrecisionAttr.get("HIGHEST")] * 2)


def _prepared(x: Labelled, needed: Sequence[int], dtype: DType) -> Labelled:
    """Takes the diagonal for a label that is repeated, and sums over those that are not `needed`."""
    value, labels = x.value, list(dict.fromkeys(x.labels))
    if labels != x.labels:
        value = indexing.gather(value, list(map(labels.index, x.labels)), list(map(x.size, labels)))
    if lone := [i for i, label in enumerate(labels) if label not in needed]:
        value = value.to(dtype).reduce("add", lone)
    return Labelled(value, [label for label in labels if label in needed])


def dot(a: Labelled, b: Labelled, rank: int, dtype: DType) -> HloValue:
    h = a.value.h
    a, b = _prepared(a, [*range(rank), *b.labels], dtype), _prepared(b, [*range(rank), *a.labels], dtype)
    left, right = (x.value if a.value.dtype is b.value.dtype else x.value.to(dtype) for x in (a, b))
    shared = sorted(label for label in a.labels if label in b.labels)
    batch, summed = [label for label in shared if label < rank], [label for label in shared if label >= rank]
    layout = h.attributes.DotDimensionNumbers.get(
        *([x.labels.index(label) for label in labels] for labels in (batch, summed) for x in (a, b))
    )
    labels = [*batch, *(label for x in (a, b) for label in x.labels if label not in shared)]
    shape = [(a if label in a.labels else b).size(label) for label in labels]
    result = h.op(
        "dot_general", dtype, shape, [left, right], dot_dimension_numbers=layout, precision_config=_precision(h)
    )
    return result.transpose([labels.index(label) for label in range(rank)])


def _slider(line: Line, labels: Sequence[int], weight: Labelled, rank: int) -> _Slider | None:
    if len(line.steps) != 2:
        return None
    (position, stride), (tap, dilation) = sorted((labels[axis], step.literal or 0) for axis, step in line.steps.items())
    is_sliding = position < rank <= tap and position not in weight.labels and tap in weight.labels
    return _Slider(line.start, stride, dilation, position, tap) if is_sliding and stride > 0 and dilation else None


def convolution(
    x: HloValue,
    lines: Sequence[Line],
    lengths: Sequence[Size],
    labels: Sequence[int],
    weight: Labelled,
    rank: int,
    dtype: DType,
) -> HloValue | None:
    """Contracts `weight` with a window of `x`, whose axes have `lengths` and `labels`, if that is a convolution.

    The gradient of a convolution's weight is one too, in which the positions and the taps have changed places.
    """
    h, used = x.h, sorted(axis for line in lines for axis in line.steps)
    sliders = {i: found for i, line in enumerate(lines) if (found := _slider(line, labels, weight, rank))}
    others = {i: line for i, line in enumerate(lines) if i not in sliders}
    every_size = [*lengths, *(line.start for line in lines)]
    if (
        not dtype.is_float
        or not 0 < len(sliders) <= 3
        or used != list(range(len(lengths)))
        or any(len(line.steps) != 1 for line in others.values())
        or any(len(set(own)) < len(own) for own in (labels, weight.labels))
        or any(label >= rank for label in set(labels) ^ set(weight.labels))
        or any(map(h.bounds.varies, every_size))
        or any(sizes.at_least(ZERO, size) for size in (*lengths, *x.shape, *weight.value.shape))
    ):
        return None
    extents = dict(zip(labels, h.bounds.capacities(lengths), strict=True))
    extents |= dict(zip(weight.labels, weight.value.shape, strict=True))
    own = {i: labels[axis] for i, line in others.items() for axis in line.steps}
    batch = [label for label in own.values() if label not in weight.labels]
    groups = [label for label in own.values() if label in weight.labels and label < rank]
    channels = [label for label in own.values() if label >= rank]
    made = [label for label in weight.labels if label not in labels]
    if (group_count := product(extents[label] for label in groups).literal) is None:
        return None

    # A transposed convolution reads its taps backwards.
    backwards = {i: slider for i, slider in sliders.items() if slider.dilation < 0}
    for i, s in backwards.items():
        sliders[i] = s._replace(start=s.start + (extents[s.tap] - 1) * s.dilation, dilation=-s.dilation)
    weight = Labelled(weight.value.reversed([weight.labels.index(s.tap) for s in backwards.values()]), weight.labels)

    # The op pads by numbers. Any other padding, and any stride along an axis that has one tap, is applied first.
    reaches = {
        i: sizes.maximum((extents[s.position] - 1) * s.stride + (extents[s.tap] - 1) * s.dilation + 1, 0)
        for i, s in sliders.items()
    }
    padding = {i: [-s.start, s.start + reaches[i] - x.shape[i]] for i, s in sliders.items()}
    first, shape = [], []
    for i, line in enumerate(lines):
        if i in others:
            first.append(Line(line.start, dict.fromkeys([i], *line.steps.values())))
            shape.append(extents[own[i]])
        elif is_static(padding[i]) and min(numbers(padding[i])) >= 0:
            first.append(Line.along(i))
            shape.append(x.shape[i])
        else:
            first.append(Line.along(i, sliders[i].start))
            shape.append(reaches[i])
            padding[i] = [ZERO, ZERO]
    own |= {i: slider.position for i, slider in sliders.items()}
    source = Labelled(indexing.window(x, first, shape, padded=True), [own[i] for i in range(x.rank)])

    positions, spatial = [slider.position for slider in sliders.values()], list(range(2, 2 + len(sliders)))
    result_groups = [batch, [*groups, *made], *([label] for label in positions)]
    result = h.op(
        "convolution",
        dtype,
        [product(extents[label] for label in group) for group in result_groups],
        [
            source.grouped([batch, [*groups, *channels], *([label] for label in positions)]),
            weight.grouped([[*groups, *made], channels, *([slider.tap] for slider in sliders.values())]),
        ],
        dimension_numbers=h.attributes.ConvDimensionNumbers.get(0, 1, spatial, 1, 0, spatial, 0, 1, spatial),
        window_strides=[slider.stride for slider in sliders.values()],
        rhs_dilation=[slider.dilation for slider in sliders.values()],
        padding=padding_attribute(list(map(numbers, padding.values()))),
        feature_group_count=group_count,
        batch_group_count=1,
        precision_config=_precision(h),
    )
    flat = [label for group in result_groups for label in group]
    return Labelled(result.reshape([extents[label] for label in flat]), flat).grouped([[i] for i in range(rank)])
