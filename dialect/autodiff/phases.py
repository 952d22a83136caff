"""Sums windows that are a stride apart, as a transposed convolution and the gradient of a strided one do.

With a stride of 2, an even place gets only the even taps, and an odd place the odd ones. Each such phase is a sum of
windows with a stride of 1, so no place is tested for divisibility, and no zeros are put between the elements.

    result[2*y + k] += d[y, k]    =>    phases[r, q] = sum over j of d[q - j, 2*j + r]
                                        result[2*q + r] = phases[r, q]
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence

from torch_mlir import ir

from shapescript.dialect import mlir, sizes
from shapescript.dialect.autodiff.window_sums import sum_of_windows
from shapescript.dialect.builder import Value
from shapescript.dialect.lines import Line
from shapescript.dialect.sizes import Size

_MOST_APART, _MANY_CHANNELS = 8, 16  # On a CPU, up to this many phases with this many channels are summed apart.


def sum_in_phases(d: Value, shape: Sequence[Size], lines: Sequence[Line], solved: Sequence[int]) -> Value | None:
    """`lines` say where in a tensor of `shape` each element of `d` goes, and each is solved for one axis of `d`.

    Gives None unless some line has a known stride above 1, and each of those has a known start and adjacent taps.
    """
    strides = [line.steps[axis].literal or 0 for line, axis in zip(lines, solved, strict=True)]
    strided, used = [i for i, stride in enumerate(strides) if stride > 1], [axis for x in lines for axis in x.steps]
    if not strided or min(strides) < 1 or sorted(used) != list(range(d.rank)):
        return None
    for i in strided:
        taps = [other for other in lines[i].steps if other != solved[i]]
        if (
            lines[i].start.literal is None
            or [lines[i].steps[tap] for tap in taps] != [1]
            or d.shape[taps[0]].literal is None
        ):
            return None
    if not d.builder.is_for_gpu and math.prod(strides) <= _MOST_APART and _has_many_channels(d, solved, strided):
        return _sum_apart(d, shape, lines, solved, strides)
    # The phases are the first axes, and the sums the last.
    rank, wide = len(strided) + len(shape), [*(Size.of(strides[i]) for i in strided), *shape]
    back, skipped, is_exact = dict[int, Line](), [0] * len(shape), True
    for i, (line, axis, stride) in enumerate(zip(lines, solved, strides, strict=True)):
        taps, here = [other for other in line.steps if other != axis], Line.along(len(strided) + i)
        if stride == 1:
            back |= _unstrided(d, line, axis, here, wide)
            continue
        start, count = line.start.literal or 0, d.shape[taps[0]].literal or 0
        skipped[i], is_exact = -start % stride, is_exact and count % stride == 0
        wide[len(strided) + i] = sizes.cdiv(shape[i] + skipped[i], stride)
        back[taps[0]] = Line.along(strided.index(i))
        back[axis] = here + Line(Size.of(-(start + skipped[i]) // stride))
        if count > stride:
            back[taps[0]] += Line.along(len(wide), step=stride)
            back[axis] += Line.along(len(wide), step=-1)
            wide.append(Size.of(-(-count // stride)))
    reads, summed = [back[axis] for axis in range(d.rank)], range(rank, len(wide))
    if (
        is_exact and summed and _contraction_of(d) is not None
    ):  # A missing tap would be a 0 there, which a NaN would get past.
        phases = d.builder.broadcast(sum_of_windows(d, reads, wide, rank), wide[:rank])
    else:
        phases = d.window(reads, wide, padded=True)
        phases = phases.reduce("add", summed).squeeze(summed) if summed else phases
    groups = [[len(strided) + i, strided.index(i)] if i in strided else [len(strided) + i] for i in range(len(shape))]
    return phases.regroup(groups).slice(list(map(Size.of, skipped)), shape, [1] * len(shape))


def _unstrided(d: Value, line: Line, axis: int, here: Line, wide: list[Size]) -> dict[int, Line]:
    """Where the axes of a line with a stride of 1 are read. Each of its taps adds a summed axis to `wide`."""
    back = {axis: here + Line(-line.start)}
    for tap in (other for other in line.steps if other != axis):
        back[tap] = Line.along(len(wide))
        back[axis] += Line.along(len(wide), step=-line.steps[tap])
        wide.append(d.shape[tap])
    return back


def _sum_apart(
    d: Value, shape: Sequence[Size], lines: Sequence[Line], solved: Sequence[int], strides: Sequence[int]
) -> Value:
    """Gives each phase a contraction of its own, over just the taps that it has."""
    g, strided = d.builder, [i for i, stride in enumerate(strides) if stride > 1]
    short = [sizes.cdiv(size, stride) for size, stride in zip(shape, strides, strict=True)]
    groups = [[i + sum(k < i for k in strided) + j for j in range(1 + (i in strided))] for i in range(len(shape))]
    rank, taps = len(shape) + len(strided), {i: next(x for x in lines[i].steps if x != solved[i]) for i in strided}
    reach = {
        solved[i]: (
            (-lines[i].start - d.shape[tap] + strides[i]) // strides[i],
            (-lines[i].start + strides[i] - 1) // strides[i] + short[i] - 1,
        )
        for i, tap in taps.items()
    }
    total = g.broadcast(0.0, [sizes.ONE] * rank, d.dtype)
    for remainders in itertools.product(*map(range, strides)):
        back, wide = dict[int, Line](), list(short)
        for i, (line, axis, stride, remainder) in enumerate(zip(lines, solved, strides, remainders, strict=True)):
            if stride == 1:
                back |= _unstrided(d, line, axis, Line.along(i), wide)
                continue
            ahead, first = divmod(remainder - (line.start.literal or 0), stride)
            back[taps[i]] = Line.along(len(wide), Size.of(first), stride)
            back[axis] = Line.along(i, Size.of(ahead)) + Line.along(len(wide), step=-1)
            wide.append(Size.of(len(range(first, d.shape[taps[i]].literal or 0, stride))))
        if all(size != 0 for size in wide[len(shape) :]):
            phase = sum_of_windows(d, [back[axis] for axis in range(d.rank)], wide, len(shape), reach)
            tests = (g.iota(Size.of(strides[i]), groups[i][1], rank).equals(remainders[i]) for i in strided)
            total = g.where(functools.reduce(operator.and_, tests), phase.align([x[0] for x in groups], rank), total)
    whole = [size for i in range(len(shape)) for size in (short[i], Size.of(strides[i]))[: len(groups[i])]]
    return g.broadcast(total, whole).regroup(groups).slice([sizes.ZERO] * len(shape), shape, [1] * len(shape))


def _contraction_of(x: Value) -> ir.OpView | None:
    view = mlir.defined_by(x.ir, "ss.cast")
    return mlir.defined_by(x.ir if view is None else view.operands[0], "ss.contract")


def _has_many_channels(d: Value, solved: Sequence[int], strided: Sequence[int]) -> bool:
    """Whether `d` is a contraction whose weights alone fill a register of one phase."""
    if (op := _contraction_of(d)) is None or d.builder.wrap(op.result).shape != d.shape:
        return False
    image, weights = sorted(
        (mlir.numbers(op, name) for name in ("left_labels", "right_labels")), key=lambda x: solved[strided[0]] not in x
    )
    channels = (d.shape[axis] for axis in solved if axis in weights and axis not in image)
    return sizes.estimate(sizes.product(channels)) >= _MANY_CHANNELS
