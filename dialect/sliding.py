"""Sliding windows over some axes of a tensor, from which convolutions and pools are built.

`unfold` gives every window as a tensor with further axes, which fusion keeps out of memory.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from shapescript.dialect import sizes
from shapescript.dialect.lines import Line
from shapescript.dialect.sizes import Size

if TYPE_CHECKING:
    from shapescript.dialect.builder import Value


class Slide(NamedTuple):
    """How windows of `size` elements move along one axis. There are `number` of them."""

    axis: int
    size: Size
    stride: Size
    padding: Size
    dilation: Size
    number: Size

    @property
    def reach(self) -> Size:
        """The number of places, padding included, from the start of the first window to the end of the last."""
        return (self.number - 1) * self.stride + (self.size - 1) * self.dilation + 1


# A label names an axis of the windows: the number of an axis of the source, or `inside` of one that has a slide.
Labels = Sequence[Hashable]


def inside(slide: Slide) -> Hashable:
    return "inside", slide.axis


def inner_labels(slides: Sequence[Slide]) -> list[Hashable]:
    """A window of one element needs no axis."""
    return [inside(slide) for slide in slides if slide.size != 1]


def _geometry(shape: Sequence[Size], slides: Sequence[Slide], labels: Labels) -> tuple[list[Line], list[Size]]:
    extents: dict[Hashable, Size] = dict(enumerate(shape))
    lines = [Line.along(labels.index(axis)) for axis in range(len(shape))]
    for slide in slides:
        extents |= {slide.axis: slide.number, inside(slide): slide.size}
        # The checker has required both to be positive. Spelling that out lets a gradient solve for them.
        stride, dilation = (sizes.maximum(step, 1) for step in (slide.stride, slide.dilation))
        lines[slide.axis] = Line.along(labels.index(slide.axis), -slide.padding, stride)
        if inside(slide) in labels:
            lines[slide.axis] += Line.along(labels.index(inside(slide)), step=dilation)
    return lines, [extents[label] for label in labels]


def unfold(x: Value, slides: Sequence[Slide], labels: Labels, padded: bool) -> Value:
    """The windows, with their axes in the order of `labels`. If `padded`, a place outside `x` reads as zero."""
    return x.window(*_geometry(x.shape, slides, labels), padded)


def transposed(
    windows: Value, slides: Sequence[Slide], labels: Labels, shape: Sequence[Size]
) -> tuple[Value, list[Line]]:
    """Gives `windows` with the sizes that `unfold` of a tensor of `shape` would spell, and the lines that it would read."""
    lines, own = _geometry(shape, slides, labels)
    return windows.cast(own), lines


def shifted(x: Value, margins: Mapping[int, tuple[Size, Size]], value: Value | float = 0) -> Value:
    """For each axis, `margins` gives the places to put before `x`, which may be negative, and the new length."""
    g, shape = x.builder, [margins[i][1] if i in margins else size for i, size in enumerate(x.shape)]
    lines = [Line.along(i, -margins[i][0] if i in margins else sizes.ZERO) for i in range(x.rank)]
    result, fill = x.window(lines, shape, padded=True), g.value(value)
    for i in margins if fill.constant != 0 else ():
        source = g.iota(shape[i], i, x.rank) - margins[i][0]
        result = g.where((source >= 0) & (source < x.shape[i]), result, fill)
    return result


def unfold_padded(x: Value, slides: Sequence[Slide], labels: Labels, value: float, may_overhang: bool) -> Value:
    """Pads a copy first, so that the windows can be read in place and with no mask."""
    if may_overhang or any(slide.padding != 0 for slide in slides):
        x = shifted(x, {slide.axis: (slide.padding, slide.reach) for slide in slides}, value)
    return unfold(x, [slide._replace(padding=sizes.ZERO) for slide in slides], labels, padded=False)
