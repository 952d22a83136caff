"""Sums overlapping windows of a tensor, as the gradient of a convolution's input does.

If the tensor is a contraction, it is as large as all windows together. So the windows are taken of its operands instead,
and the result is one more convolution:

    %1 = ss.contract %weight, %d : f32[c k n]              %1 = ss.window %d {map = (o, i, k) -> (o, i - k)} : f32[o m k]
    %2 = ss.window %1 {map = (c, i, k) -> (c, k, i - k)}   =>
    %3 = ss.reduce add %2 {axes = [2]}                     %3 = ss.contract %weight, %1 : f32[c m]
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from shapescript.dialect import mlir, sizes, sliding
from shapescript.dialect.builder import Value
from shapescript.dialect.lines import Line
from shapescript.dialect.sizes import Size

Reach = Mapping[int, tuple[Size, Size]]  # for some axes, bounds on the places that are read


def sum_of_windows(
    x: Value, lines: Sequence[Line], shape: Sequence[Size], rank: int, reach: Reach | None = None
) -> Value:
    """Reads `x` at `lines`, with zeros outside it, and sums away the axes of `shape` from `rank` on.

    Sums that are given the same `reach` share their padded copies.
    """
    g, view = x.builder, mlir.defined_by(x.ir, "ss.cast")
    op = mlir.defined_by(x.ir if view is None else view.operands[0], "ss.contract")
    if op is None or g.wrap(op.result).shape != x.shape:
        summed = range(rank, len(shape))
        return _read(x, lines, shape, {}).reduce("add", summed).squeeze(summed)
    sides = []
    for value, name in zip(map(g.wrap, op.operands), ("left_labels", "right_labels"), strict=True):
        labels = mlir.numbers(op, name)
        own = [lines[label] if label < x.rank else Line.along(len(shape) + label) for label in labels]
        extents = dict(enumerate(shape)) | {len(shape) + label: n for label, n in zip(labels, value.shape, strict=True)}
        axes = list(dict.fromkeys(axis for line in own for axis in line.steps))
        ends = {i: reach[label] for i, label in enumerate(labels) if reach and label in reach}
        sides.append(
            (_read(value, [line.moved(axes.index) for line in own], [extents[axis] for axis in axes], ends), axes)
        )
    present = [axis for axis in range(rank) if any(axis in axes for _, axes in sides)]
    return g.contract(*sides[0], *sides[1], present).align(present, rank)


def _read(x: Value, lines: Sequence[Line], shape: Sequence[Size], reach: Reach) -> Value:
    """Pads a copy first where it can, so that the windows can be read in place and with no mask."""
    margins = {}
    for i, line in enumerate(lines):
        if (ends := reach.get(i) or line.bounds(shape)) is None:
            return x.window(lines, shape, padded=True)
        if not (sizes.at_least(ends[0], 0) and sizes.at_least(x.shape[i] - 1, ends[1])):
            margins[i] = -ends[0], sizes.maximum(ends[1] - ends[0] + 1, 0)
    moved = [line + Line(margins[i][0]) if i in margins else line for i, line in enumerate(lines)]
    return sliding.shifted(x, margins).window(moved, shape)
