"""Scans, sorts, scatters and compactions."""

from __future__ import annotations

from shapescript.dialect import scalars, sizes
from shapescript.dialect.types import DType
from shapescript.lowering.stablehlo import indexing
from shapescript.lowering.stablehlo.builder import COMBINERS, HloValue, padding_attribute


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
        none = h.constant(-1, DType.I64).broadcast([count, sizes.ONE])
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
    operands = [target, ids.spread([0], [ids.shape[0], sizes.ONE]), rows]
    return h.combining("scatter", function, [count, width], operands, scatter_dimension_numbers=layout)


def compact(mask: HloValue) -> tuple[HloValue, HloValue]:
    """Gives the number of hits, and every position, with those of the hits first."""
    return mask.to(DType.I64).reduce("add", [0]), argsort((mask ^ True).to(DType.I32))
