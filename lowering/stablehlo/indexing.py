"""Moves elements about: gathers, windows, updates and rearrangements.

Every op here is valid whatever the sizes turn out to be. A branch that is not taken may index an empty axis, and a
call goes on after a check has failed.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from shapescript.dialect import ops, sizes
from shapescript.dialect.lines import Line
from shapescript.dialect.sizes import ONE, ZERO, Size, product
from shapescript.dialect.types import DType
from shapescript.lowering.stablehlo.builder import HloBuilder, HloValue, common_shape, is_static, numbers


def gather(x: HloValue, places: Sequence[int | HloValue], shape: Sequence[Size], padded: bool = False) -> HloValue:
    """Each axis of `x` follows an axis of the result, or is read at an index tensor that broadcasts to `shape`.

    If `padded`, a place outside `x` reads as zero.
    """
    h, rank = x.h, len(shape)
    followed = [place for place in places if isinstance(place, int)]
    indices = {i: place for i, place in enumerate(places) if isinstance(place, HloValue)}
    inside = [(index >= 0) & (index < x.shape[i]) for i, index in indices.items() if padded]
    varying = {axis for index in indices.values() for axis, size in enumerate(index.shape) if size != 1}
    for i, place in enumerate(places):
        if isinstance(place, int) and (place in varying or followed.count(place) > 1):
            indices[i] = h.iota(shape[place], place, rank)
    # The other axes are copied whole.
    whole = {i: place for i, place in enumerate(places) if isinstance(place, int) and i not in indices}
    x = x.resized([shape[whole[i]] if i in whole else sizes.maximum(size, 1) for i, size in enumerate(x.shape)])
    if not indices:
        return x.spread(list(whole.values()), shape)

    indices = dict(sorted(indices.items()))
    grid = common_shape(list(indices.values()))
    batch = [axis for axis, size in enumerate(grid) if size != 1]
    columns = [index.broadcast(grid).reshape([*(grid[axis] for axis in batch), ONE]) for index in indices.values()]
    layout = h.attributes.GatherDimensionNumbers.get(
        offset_dims=list(range(len(batch), len(batch) + len(whole))),
        collapsed_slice_dims=list(indices),
        operand_batching_dims=[],
        start_indices_batching_dims=[],
        start_index_map=list(indices),
        index_vector_dim=len(batch),
    )
    axes, operands = [*batch, *whole.values()], [x, h.concatenate(columns, len(batch))]
    part, found = [size if i in whole else ONE for i, size in enumerate(x.shape)], [shape[axis] for axis in axes]
    if is_static(part):
        result = h.op("gather", x.dtype, found, operands, dimension_numbers=layout, slice_sizes=numbers(part))
    else:
        result = h.op("dynamic_gather", x.dtype, found, [*operands, h.vector(part)], dimension_numbers=layout)
    result = result.spread(axes, shape)
    return h.select(functools.reduce(operator.and_, inside), result, 0) if inside else result


def take(x: HloValue, axis: int, index: HloValue) -> HloValue:
    """Reads one axis at a vector of places."""
    shape = [index.shape[0] if i == axis else size for i, size in enumerate(x.shape)]
    along = index.spread([axis], [size if i == axis else ONE for i, size in enumerate(shape)])
    return gather(x, [along if i == axis else i for i in range(x.rank)], shape)


def _cut(x: HloValue, starts: Sequence[Size], shape: Sequence[Size]) -> HloValue:
    """The part that has `shape` and begins at `starts`. A start that varies must leave it inside `x`."""
    h = x.h
    moves = list(map(h.bounds.varies, starts))
    room = [sizes.maximum(own, size) if move else size for own, size, move in zip(x.shape, shape, moves, strict=True)]
    x = x.shifted([ZERO if move else start for start, move in zip(starts, moves, strict=True)], room)
    if not any(moves):
        return x
    offsets = [h.size(start if move else ZERO) for start, move in zip(starts, moves, strict=True)]
    if is_static(shape):
        return h.op("dynamic_slice", x.dtype, shape, [x, *offsets], slice_sizes=numbers(shape))
    # Shape refinement knows this form as a `dynamic_slice`. Unlike that op, it does not clamp its start.
    first = h.stack(offsets).map("minimum", h.vector([a - b for a, b in zip(room, shape, strict=True)]))
    first = first.map("maximum", 0)
    return h.op("real_dynamic_slice", x.dtype, shape, [x, first, first + h.vector(shape), h.vector([ONE] * x.rank)])


def _indices(h: HloBuilder, line: Line, shape: Sequence[Size]) -> HloValue:
    terms = (h.iota(shape[axis], axis, len(shape)) * step for axis, step in line.steps.items())
    return functools.reduce(operator.add, terms, h.size(line.start))


def window(x: HloValue, lines: Sequence[Line], lengths: Sequence[Size], padded: bool) -> HloValue:
    """Reads each axis at the places of its line: by slicing, padding and reversing if it can, and else by a gather."""
    h, shape = x.h, x.h.bounds.capacities(lengths)
    starts, reach, steps, counts = [ZERO] * x.rank, list(x.shape), [1] * x.rank, list(x.shape)
    places: dict[int, int | HloValue] = {}
    for i, line in enumerate(lines):
        axis, step = next(iter(line.steps.items()), (None, ONE))
        length, count = (ONE, ONE) if axis is None else (lengths[axis], shape[axis])
        may_overhang = h.bounds.varies(line.start) and (padded or h.bounds.varies(length))
        if len(line.steps) > 1 or not step.literal or may_overhang:
            places[i] = _indices(h, line, shape)
            continue
        starts[i] = line.start + (count - 1) * min(step.literal, 0)
        reach[i], steps[i], counts[i] = sizes.maximum((count - 1) * abs(step.literal) + 1, 0), step.literal, count
        if axis is not None:
            places[i] = axis
    x = _cut(x, starts, reach)
    if any(abs(step) > 1 for step in steps):
        x = x.sliced([ZERO] * x.rank, reach, list(map(abs, steps)), counts)
    x = x.reversed([i for i, step in enumerate(steps) if step < 0])
    return gather(x.reshape([x.shape[i] for i in places]), list(places.values()), shape, padded)


def update(
    target: HloValue, source: HloValue, starts: Sequence[Size], lengths: Sequence[Size], steps: Sequence[int]
) -> HloValue:
    """Along an axis that is strided or whose length varies, the source is first spread over the whole of the target's."""
    h, starts, masks = target.h, list(starts), []
    for i, (start, length, step) in enumerate(zip(starts, lengths, steps, strict=True)):
        if step != 1 or h.bounds.varies(length):
            offset = h.iota(target.shape[i]) - start
            is_written = (offset >= 0) & (offset < length * step) & offset.map("remainder", step).equals(0)
            masks.append(is_written.spread([i], [size if j == i else ONE for j, size in enumerate(target.shape)]))
            source, starts[i] = take(source, i, offset / step), ZERO
    source = source.resized(list(map(sizes.minimum, source.shape, target.shape)))
    if masks:
        source = h.select(functools.reduce(operator.and_, masks), source, _cut(target, starts, source.shape))
    if not target.rank:
        return source
    return h.op("dynamic_update_slice", target.dtype, target.shape, [target, source, *map(h.size, starts)])


def coordinate(positions: HloValue, shape: Sequence[Size], axis: int) -> HloValue:
    """Where along one axis each of `positions` lies, which count through `shape` in row-major order."""
    steps = positions / sizes.maximum(product(shape[axis + 1 :]), 1)
    return steps.map("remainder", sizes.maximum(shape[axis], 1)) if axis else steps


def rearrange(
    x: HloValue, factors: Sequence[Size], splits: Sequence[int], order: Sequence[int], merges: Sequence[int]
) -> HloValue:
    """A reshape does it, unless a factor other than the first of an axis varies, and so leaves gaps in the buffer."""
    h, bounds = x.h, x.h.bounds

    def relaid(x: HloValue, axis: int, count: Size, here: Sequence[Size], there: Sequence[Size]) -> HloValue:
        """Lays out an axis by the factors `here`, where it was laid out by the factors `there`."""
        if not any(map(bounds.varies, (*here[1:], *there[1:]))):
            return x.resized([count if i == axis else size for i, size in enumerate(x.shape)])
        positions = h.iota(count)
        terms = (coordinate(positions, here, i) * product(there[i + 1 :]) for i in range(len(here)))
        return take(x, axis, functools.reduce(operator.add, terms))

    for axis, run in enumerate(ops.runs(factors, splits)):
        x = relaid(x, axis, product(bounds.capacities(run)), bounds.capacities(run), run)
    runs = ops.runs([factors[i] for i in order], merges)
    # Axes of 1 take no part in the transposition.
    kept = [i for i, factor in enumerate(factors) if factor != 1]
    if (moved := [kept.index(i) for i in order if i in kept]) != sorted(moved):
        x = x.reshape(bounds.capacities(factors[i] for i in kept)).transpose(moved)
    x = x.reshape([product(bounds.capacities(run)) for run in runs])
    for axis, run in enumerate(runs):
        x = relaid(x, axis, bounds.capacity(product(run)), run, bounds.capacities(run))
    return x


def element(candidates: Sequence[HloValue], position: HloValue) -> HloValue:
    """One of several tensors, by a position that is known only at run time."""

    def only(candidate: HloValue) -> list[HloValue]:
        return [candidate]

    branches = [functools.partial(only, candidate) for candidate in candidates]
    return position.h.choose(position.to(DType.I32), branches)[0]
