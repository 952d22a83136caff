"""Pools, scans, sorts, scatters and compactions."""

from __future__ import annotations

from collections.abc import Sequence

from shapescript.dialect import scalars, sizes
from shapescript.dialect.lines import Line
from shapescript.dialect.sizes import ONE, Size
from shapescript.dialect.types import DType
from shapescript.lowering.stablehlo import indexing
from shapescript.lowering.stablehlo.builder import COMBINERS, HloValue, padding_attribute


def pool(
    function: str, x: HloValue, lines: Sequence[Line], lengths: Sequence[Size], reduced: Sequence[int]
) -> HloValue | None:
    """Reduces a window of `x` that has `lengths`, if a `reduce_window` can. The axes stay, with size 1."""
    h, used = x.h, sorted(axis for line in lines for axis in line.steps)
    if used != list(range(len(lengths))) or any(map(h.bounds.varies, (*lengths, *(line.start for line in lines)))):
        return None
    kept, strides, taps, dilations = [], [], [], []
    for line in lines:
        steps = {axis: step.literal or 0 for axis, step in line.steps.items()}
        outer, inner = [axis for axis in steps if axis not in reduced], [axis for axis in steps if axis in reduced]
        if len(outer) != 1 or inner[1:] or min(steps.values()) < 1:
            return None
        kept.append(outer[0])
        strides.append(steps[outer[0]])
        taps.append(lengths[inner[0]].literal or 0 if inner else 1)
        dilations.append(steps[inner[0]] if inner else 1)
    shape = h.bounds.capacities(lengths[axis] for axis in kept)
    if not reduced or min(taps) < 1 or 0 in shape:
        return None
    geometry = zip(shape, strides, taps, dilations, strict=True)
    reach = [
        sizes.maximum((count - 1) * stride + (size - 1) * dilation + 1, 0) for count, stride, size, dilation in geometry
    ]
    operands = [
        x.shifted([line.start for line in lines], reach),
        h.constant(scalars.identity(function, x.dtype), x.dtype),
    ]
    options = {"window_dimensions": taps, "window_strides": strides, "window_dilations": dilations}
    result = h.combining("reduce_window", function, shape, operands, **options)
    return result.spread(kept, [shape[kept.index(i)] if i in kept else ONE for i in range(len(lengths))])


def scan(function: str, x: HloValue) -> HloValue:
    """Running totals along the middle one of three axes."""
    h, length, identity = x.h, x.shape[1], scalars.identity(function, x.dtype)
    if length.literal is not None:
        if length.literal < 2:
            return x
        padding = padding_attribute([[0, 0], [length.literal - 1, 0], [0, 0]])
        operands = [x, h.constant(identity, x.dtype)]
        window = [1, length.literal, 1]
        return h.combining("reduce_window", function, x.shape, operands, window_dimensions=window, padding=padding)

    # A window's size must be a number. So each step doubles the stretch that a place has the total of.
    def step(stretch: HloValue, totals: HloValue) -> list[HloValue]:
        earlier = indexing.take(totals, 1, h.iota(length) - stretch)
        combined = earlier.map(COMBINERS[function], totals)
        return [stretch * 2, h.select(h.iota(length, 1, 3) >= stretch, combined, totals)]

    return h.loop([h.constant(1, DType.I64), x], lambda stretch, _: stretch < length, step)[1]


def argsort(keys: HloValue) -> HloValue:
    """The positions that put the last axis in rising order. Ties keep their order."""
    h, axis = keys.h, keys.rank - 1
    operands = [keys, h.iota(keys.shape[axis], axis, keys.rank).broadcast(keys.shape)]
    elements = [h.constant(0, x.dtype) for x in operands for _ in range(2)]
    op = h.create("sort", [x.ir.type for x in operands], operands, 1, dimension=axis, is_stable=True)
    h.fill(op.regions[0], elements, lambda a, b, *_: [a < b])
    return h.alike(list(op.results), operands)[1]


def scatter(function: str, target: HloValue, ids: HloValue, rows: HloValue) -> HloValue:
    """Combines `rows [k d]` into `target [n d]` at `ids [k]`. An id that is out of range is skipped."""
    h, (count, width) = target.h, target.shape
    if function == "replace":
        # StableHLO leaves the order of equal ids open, so the last of them is found first.
        none = h.constant(-1, DType.I64).broadcast([count, ONE])
        last = scatter("max", none, ids, h.iota(ids.shape[0], 0, 2))
        return h.select(last >= 0, indexing.gather(rows, [last, 1], target.shape), target)
    layout = h.attributes.ScatterDimensionNumbers.get(
        update_window_dims=[1],
        inserted_window_dims=[0],
        input_batching_dims=[],
        scatter_indices_batching_dims=[],
        scattered_dims_to_operand_dims=[0],
        index_vector_dim=1,
    )
    operands = [target, ids.spread([0], [ids.shape[0], ONE]), rows]
    return h.combining("scatter", function, [count, width], operands, scatter_dimension_numbers=layout)


def compact(mask: HloValue) -> tuple[HloValue, HloValue]:
    """Gives the number of hits, and every position, with those of the hits first."""
    return mask.to(DType.I64).reduce("add", [0]), argsort((mask ^ True).to(DType.I32))
