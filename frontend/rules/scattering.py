"""Writes into a tensor at computed places: the operations behind `x[ids] = rows`, `scatter_add` and `scatter_max`.

The tensor's axes up to the last indexed one are numbered through as one axis of rows. Axes before an indexed one
thus become part of the row's number, and the tensor is never transposed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from shapescript.dialect.sizes import Size
from shapescript.dialect.types import Axis, DType, TensorType
from shapescript.frontend.rules.operations import apply, operation
from shapescript.frontend.source import Span
from shapescript.frontend.typed.tree import Expr

if TYPE_CHECKING:
    from shapescript.dialect.builder import Builder, Value


def spell_gather(x: str, *indices: str, axes: Sequence[int], **_: object) -> str:
    return f"{x}[{', '.join(indices[axes.index(i)] if i in axes else ':' for i in range(axes[-1] + 1))}]"


def _row_major(g: Builder, places: Sequence[Value], extents: Sequence[Size], shape: Sequence[Size]) -> Value:
    number = places[0]
    for place, extent in zip(places[1:], extents[1:], strict=True):
        number = number * extent + place
    return g.broadcast(number, shape)


@operation(lambda *indices, extents, axes, **_: spell_gather(f"_ss.numbered({extents})", *indices, axes=axes))
def INDEXED_ROWS(
    g: Builder, *indices: Value, extents: Sequence[Size], axes: Sequence[int], at: int, shape: Sequence[Size]
) -> Value:
    """Numbers the elements that indexing `axes` of a tensor of `extents` would read. `at` is as for a gather."""
    inner = range(at, at + indices[0].rank)
    kept = (g.iota(shape[i], i, len(shape)) for i in range(len(shape)) if i not in inner)
    places = [indices[axes.index(i)].align(inner, len(shape)) if i in axes else next(kept) for i in range(len(extents))]
    return _row_major(g, places, extents, shape)


@operation("_ss.numbered({extents}).gather({axis}, {0})")
def ELEMENTS_ALONG(g: Builder, ids: Value, extents: Sequence[Size], axis: int) -> Value:
    """Numbers the elements that `take_along` would read."""
    places = [ids if i == axis else g.iota(size, i, ids.rank) for i, size in enumerate(ids.shape)]
    return _row_major(g, places, extents, ids.shape)


def _scatter_maximum(g: Builder, x: Value, ids: Value, rows: Value) -> Value:
    result = x.with_derivatives().scatter("max", ids, rows.with_derivatives())
    if not x.dtype.is_float:
        return result
    # Ties share the gradient alike, so the derivative is that of the mean of the elements that equal the maximum.
    keeps, wins = x.equals(result), rows.equals(result.take(0, ids.align([0], 2)))
    ties = keeps.to(x.dtype).scatter("add", ids, wins.to(x.dtype))
    total = g.where(keeps, x, 0.0).scatter("add", ids, g.where(wins, rows, 0.0))
    return result.with_derivatives((total, 1.0 / ties))


@operation('_ss.scattered({0}, {1}, {2}, {leading}, "{function}")')
def SCATTER(g: Builder, x: Value, numbers: Value, values: Value, leading: int, function: str) -> Value:
    """`numbers` counts through the first `leading` axes of `x`. `values` has its axes, and then the others of `x`."""
    dtype = x.dtype if function == "replace" else x.dtype.working
    if x.dtype is DType.BOOL or (function == "max" and not x.dtype.is_signed):
        dtype = DType.I16 if function == "max" else DType.U8
    groups = [range(leading), range(leading, x.rank)]
    table, ids = x.to(dtype).regroup(groups), numbers.regroup([range(numbers.rank)])
    rows = values.to(dtype).regroup([range(numbers.rank), range(numbers.rank, values.rank)])
    rows = rows.cast([ids.shape[0], table.shape[1]])
    result = _scatter_maximum(g, table, ids, rows) if function == "max" else table.scatter(function, ids, rows)
    return result.ungroup(groups, x.shape).to(x.dtype)


def indexed_rows(
    extents: Sequence[Size], indices: Sequence[Expr], axes: Sequence[int], at: int, read: Sequence[Axis], span: Span
) -> Expr:
    """`read` has the axes that reading a tensor of `extents` at the indices would give."""
    if axes[-1] == 0:
        return indices[0]
    type_ = TensorType(DType.I64, tuple(read[: len(read) - len(extents) + axes[-1] + 1]))
    options = {"extents": tuple(extents[: axes[-1] + 1]), "axes": tuple(axes), "at": at, "shape": type_.shape}
    return apply(INDEXED_ROWS, type_, span, *indices, **options)


def scatter(function: str, x: Expr, numbers: Expr, values: Expr, span: Span) -> Expr:
    leading = x.tensor.rank - (values.tensor.rank - numbers.tensor.rank)
    type_ = TensorType(x.tensor.dtype, x.tensor.axes)
    return apply(SCATTER, type_, span, x, numbers, values, leading=leading, function=function)
