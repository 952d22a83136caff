"""The gradient of a gather or a window, in the cheapest of three forms.

| The gather | Its gradient |
|---|---|
| picks one element for each that it follows, as `cross_entropy` does | a comparison with the index |
| is a window whose steps are not zero, as `concat`, `flip` and convolutions are | a window the other way, and a sum |
| any other | a scatter, which adds in a fixed order |

The first two write all of the source's gradient. So a loop's step that reads a part of a larger tensor scatters.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from torch_mlir import ir

from shapescript.dialect import mlir, ops, sizes
from shapescript.dialect.autodiff import copies
from shapescript.dialect.autodiff.phases import sum_in_phases
from shapescript.dialect.autodiff.window_sums import sum_of_windows
from shapescript.dialect.builder import Operand, Value
from shapescript.dialect.lines import Line
from shapescript.dialect.sizes import Size
from shapescript.dialect.types import DType

Places = Sequence[int | Value]
_MUCH_LARGER = 8


def gather_gradient(
    d: Value, places: Places, lines: Sequence[Line] | None, shape: Sequence[Size], total: Value | None, in_place: bool
) -> Value:
    """`total`, with the gradient of a source of `shape` added. A place outside the source gets nothing.

    A window gives its `lines` as well as the `places` that they stand for.
    """
    if not in_place and (part := _compared(d, places, shape) or (lines and _gathered(d, places, lines, shape))):
        part = d.builder.broadcast(part, shape)
        return part if total is None else total + part
    return _scattered(d, places, d.builder.broadcast(0.0, shape, d.dtype) if total is None else total, in_place)


def is_part(read: Sequence[Size], source: Sequence[Size]) -> bool:
    """Whether the source has a size that may grow while what is read does not, or is several times as large."""
    few, many = sizes.product(read), sizes.product(source)
    return not set(many.symbols()) <= set(few.symbols()) or sizes.estimate(many) > _MUCH_LARGER * sizes.estimate(few)


def places_before(view: ir.OpView, d: Value, places: Places, size: Callable[[Size], Size]) -> list[int | Value] | None:
    """The same places in an op's operand, if the op is a view that splits and joins no axes."""
    g = d.builder
    if view.name not in ("ss.slice", "ss.rearrange"):
        return list(places) if view.name == "ss.cast" else None
    shape, source = ([size(x) for x in ops.tensor_type(v).shape] for v in (view.result, view.operands[0]))
    if view.name == "ss.rearrange":
        moved = {before: places[after] for after, before in copies.followed(view).items()}
        if any(x != 1 for i, x in enumerate(source) if i not in moved) or any(
            isinstance(place, Value) for i, place in enumerate(places) if i not in copies.followed(view)
        ):
            return None
        return [moved.get(i, g.broadcast(0, [sizes.ONE] * d.rank, DType.I64)) for i in range(len(source))]
    found = list(places)
    for i, (place, step) in enumerate(zip(places, mlir.numbers(view, "steps"), strict=True)):
        if (start := size(ops.size_of(view.operands[1 + i]))) != 0 or shape[i] != source[i] or step != 1:
            index = g.iota(shape[i], place, d.rank) if isinstance(place, int) else place
            found[i] = g.where((index >= 0) & (index < shape[i]), index * step + start, -1)
    return found


def _compared(d: Value, places: Places, shape: Sequence[Size]) -> Value | None:
    g, followed = d.builder, [place for place in places if isinstance(place, int)]
    if any(size != 1 for axis, size in enumerate(d.shape) if axis not in followed):
        return None
    homes = [next((i for i, p in enumerate(places) if isinstance(p, int) and p == axis), -1) for axis in range(d.rank)]
    part = d.align(homes, len(shape))
    for i, place in enumerate(places):
        if i not in homes:  # An axis that is followed twice is a diagonal.
            index = g.iota(shape[i], place, d.rank) if isinstance(place, int) else place
            part = g.where(g.iota(shape[i], i, len(shape)).equals(index.align(homes, len(shape))), part, 0.0)
    return part


def _gathered(d: Value, places: Places, lines: Sequence[Line], shape: Sequence[Size]) -> Value | None:
    """Each index is solved for its longest axis. The result's other axes are summed over."""
    g = d.builder
    if not all(
        line.steps and all(step.literal or sizes.at_least(step, 1) for step in line.steps.values()) for line in lines
    ):
        return None
    longest = [_may_be_longest(list(line.steps), d.shape) for line in lines]
    if any(sum(axis in line.steps for line in lines) > 1 for axes in longest for axis in axes):
        return None

    def choose(open_: list[list[int]]) -> list[Value]:
        """Where only a call knows which of two axes is longer, it chooses."""
        for i, (a, *rest) in enumerate(open_):
            if rest:
                first, second = ([*open_[:i], [axis, *rest[1:]], *open_[i + 1 :]] for axis in (a, rest[0]))
                return g.branch(
                    g.value(d.shape[a]) >= d.shape[rest[0]],
                    functools.partial(choose, first),
                    functools.partial(choose, second),
                )
        solved = [axis for (axis,) in open_]
        return [sum_in_phases(d, shape, lines, solved) or _solved(d, places, shape, lines, solved)]

    return choose(longest)[0]


def _may_be_longest(axes: Sequence[int], shape: Sequence[Size]) -> list[int]:
    unknown = [axis for axis in axes if shape[axis].symbols()]
    return unknown or [max(axes, key=lambda axis: sizes.estimate(shape[axis]))]


def _solved(d: Value, places: Places, shape: Sequence[Size], lines: Sequence[Line], solved: Sequence[int]) -> Value:
    g = d.builder
    others = [axis for axis in range(d.rank) if axis not in solved]
    wide = [*shape, *(d.shape[axis] for axis in others)]
    back: dict[int, int | Value] = {axis: len(shape) + i for i, axis in enumerate(others)}
    for i, (line, axis) in enumerate(zip(lines, solved, strict=True)):
        if isinstance(places[i], int):
            back[axis] = i
            continue
        rest = g.iota(shape[i], i, len(wide)) - line.start
        for other, step in line.steps.items():
            if other != axis:
                rest = rest - g.iota(d.shape[other], len(shape) + others.index(other), len(wide)) * step
        stride = line.steps[axis]
        back[axis] = (
            rest * stride if stride.literal in (1, -1) else g.where((rest % stride).equals(0), rest // stride, -1)
        )
    summed, inverse = range(len(shape), len(wide)), [back[axis] for axis in range(d.rank)]
    found = [Line.along(place) if isinstance(place, int) else ops.line_of(place.ir) for place in inverse]
    if others and all(found):
        return sum_of_windows(d, list(filter(None, found)), wide, len(shape))
    part = d.gather(inverse, wide, padded=True)
    return part.reduce("add", summed).squeeze(summed) if others else part


def _scattered(d: Value, places: Places, total: Value, in_place: bool) -> Value:
    """An axis that is only followed goes into the rows, unless moving it would copy a `total` that is to stay in place.

    The others make up the ids.
    """
    g, shape = d.builder, total.shape
    followed = [place for place in places if isinstance(place, int)]
    varying = {axis for p in places if isinstance(p, Value) for axis, size in enumerate(p.shape) if size != 1}
    columns = {i: p for i, p in enumerate(places) if isinstance(p, int) and p not in varying and followed.count(p) == 1}
    if in_place:
        columns = {i: p for i, p in columns.items() if all(later in columns for later in range(i, len(places)))}
    indices = {
        i: g.iota(shape[i], place, d.rank) if isinstance(place, int) else place
        for i, place in enumerate(places)
        if i not in columns
    }
    ids: Operand = 0
    for i, index in indices.items():
        ids = index + ids * shape[i] if isinstance(ids, Value) else index
    inside = functools.reduce(operator.and_, ((index >= 0) & (index < shape[i]) for i, index in indices.items()))
    rows = [axis for axis in range(d.rank) if axis not in columns.values()]
    each = [size if axis in rows else sizes.ONE for axis, size in enumerate(d.shape)]
    groups = [list(indices), list(columns)]
    target, flat_ids = total.regroup(groups), g.broadcast(g.where(inside, ids, -1), each).regroup([rows])
    parts = d.regroup([rows, list(columns.values())]).cast([flat_ids.shape[0], target.shape[1]])
    return target.scatter("add", flat_ids, parts).ungroup(groups, shape)
