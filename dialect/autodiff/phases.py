"""Sums windows that are a stride apart, as a transposed convolution and the gradient of a strided one do.

With a stride of 2, an even place gets only the even taps, and an odd place the odd ones. Each such phase is a sum of
windows with a stride of 1, so no place is tested for divisibility, and no zeros are put between the elements.

    result[2*y + k] += d[y, k]    =>    phases[r, q] = sum over j of d[q - j, 2*j + r]
                                        result[2*q + r] = phases[r, q]
"""

from __future__ import annotations

from collections.abc import Sequence

from shapescript.dialect import mlir, sizes
from shapescript.dialect.autodiff.window_sums import sum_of_windows
from shapescript.dialect.builder import Value
from shapescript.dialect.lines import Line
from shapescript.dialect.sizes import Size


def sum_in_phases(d: Value, shape: Sequence[Size], lines: Sequence[Line], solved: Sequence[int]) -> Value | None:
    """`lines` say where in a tensor of `shape` each element of `d` goes, and each is solved for one axis of `d`.

    Gives None unless some line has a known stride above 1, and each of those has a known start and adjacent taps.
    """
    strides = [line.steps[axis].literal or 0 for line, axis in zip(lines, solved, strict=True)]
    strided, used = [i for i, stride in enumerate(strides) if stride > 1], [axis for x in lines for axis in x.steps]
    if not strided or min(strides) < 1 or sorted(used) != list(range(d.rank)):
        return None
    # The phases are the first axes, and the sums the last.
    rank, wide = len(strided) + len(shape), [*(Size.of(strides[i]) for i in strided), *shape]
    back, skipped, is_exact = dict[int, Line](), [0] * len(shape), True
    for i, (line, axis, stride) in enumerate(zip(lines, solved, strides, strict=True)):
        taps, here = [other for other in line.steps if other != axis], Line.along(len(strided) + i)
        if stride == 1:
            back[axis] = here + Line(-line.start)
            for tap in taps:
                back[tap] = Line.along(len(wide))
                back[axis] += Line.along(len(wide), step=-line.steps[tap])
                wide.append(d.shape[tap])
            continue
        start, count = line.start.literal, d.shape[taps[0]].literal if taps else None
        if start is None or count is None or [line.steps[tap] for tap in taps] != [1]:
            return None
        skipped[i], is_exact = -start % stride, is_exact and count % stride == 0
        wide[len(strided) + i] = sizes.cdiv(shape[i] + skipped[i], stride)
        back[taps[0]] = Line.along(strided.index(i))
        back[axis] = here + Line(Size.of(-(start + skipped[i]) // stride))
        if count > stride:
            back[taps[0]] += Line.along(len(wide), step=stride)
            back[axis] += Line.along(len(wide), step=-1)
            wide.append(Size.of(-(-count // stride)))
    reads, summed = [back[axis] for axis in range(d.rank)], range(rank, len(wide))
    if is_exact and summed and _is_contraction(d):  # A missing tap would be a 0 there, which a NaN would get past.
        phases = d.builder.broadcast(sum_of_windows(d, reads, wide, rank), wide[:rank])
    else:
        phases = d.window(reads, wide, padded=True)
        phases = phases.reduce("add", summed).squeeze(summed) if summed else phases
    groups = [[len(strided) + i, strided.index(i)] if i in strided else [len(strided) + i] for i in range(len(shape))]
    return phases.regroup(groups).slice(list(map(Size.of, skipped)), shape, [1] * len(shape))


def _is_contraction(x: Value) -> bool:
    view = mlir.defined_by(x.ir, "ss.cast")
    return mlir.defined_by(x.ir if view is None else view.operands[0], "ss.contract") is not None
