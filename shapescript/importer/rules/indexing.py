"""Operators that read or write at positions which a tensor gives.

Every write becomes one on rows: the indexed axes move to the front and are joined, and so are the indices.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from shapescript.dialect import sizes
from shapescript.dialect.sizes import ONE, ZERO, Size
from shapescript.dialect.types import Axis, DType, Kind
from shapescript.importer import layouts, spelling
from shapescript.importer.arithmetic import Operand, along, apply, arange, cast, full, narrow, where
from shapescript.importer.rules.reductions import with_axis
from shapescript.importer.rules.registry import Step, rule
from shapescript.importer.spelling import Unsupported
from shapescript.importer.terms import Term, is_one

Indices = Sequence[Term | None]


def _checked(ids: Term, size: Size) -> Term:
    """Indices that may not count from the end."""
    return ids.body.let(f"{cast(ids, DType.I64)} as Index({spelling.size(size)})")


def _is_mask(index: Term | None) -> bool:
    return index is not None and index.dtype in (DType.BOOL, DType.U8)


def _common_shape(tensors: Sequence[Term]) -> list[Size]:
    rank = max(x.rank for x in tensors)
    shapes = [[ONE] * (rank - x.rank) + x.shape for x in tensors]
    return [next((size for size in column if not is_one(size)), ONE) for column in zip(*shapes, strict=True)]


@rule("embedding")
def embedding(step: Step, table: Term, ids: Term, *_: Any) -> Term:
    return step.body.let(f"{table}[{_checked(ids, table.shape[0])}]")


@rule("index_select")
def index_select(step: Step, x: Term, dim: int, ids: Term) -> Term:
    x, axis = with_axis(x, dim)
    return step.body.let(f"{x}[{':, ' * axis}{_checked(ids, x.shape[axis])}]")


@rule("index.Tensor _unsafe_index.Tensor")
def index(step: Step, x: Term, indices: Indices) -> Term:
    given = [i for i in indices if i is not None]
    if any(map(_is_mask, given)):
        if len(given) > 1:
            raise Unsupported("it has a mask beside other indices")
        found = [cast(given[0], DType.BOOL)]
    else:
        rank = max(i.rank for i in given)
        found = [layouts.unsqueeze(i, *range(rank - i.rank)) for i in given]
        found = layouts.with_common_axes(found) if len(found) > 1 else found
    rest = iter(found)
    return step.body.let(f"{x}[{', '.join(':' if i is None else format(next(rest)) for i in indices)}]")


@rule("gather")
def gather(step: Step, x: Term, dim: int, ids: Term, *_: Any) -> Term:
    (x, axis), ids = with_axis(x, dim), with_axis(ids, dim)[0]
    for i, size in enumerate(ids.shape):
        x = x if i == axis else narrow(x, i, 0, size)
    return along("take_along", x, [axis], f", {_checked(ids, x.shape[axis])}")


@rule("take")
def take(step: Step, x: Term, ids: Term) -> Term:
    return step.body.let(f"{layouts.flatten(x)}[{ids}]")


@rule("repeat_interleave.Tensor")
def repeat_interleave(step: Step, counts: Term, total: Size | int | None) -> Term:
    if total is None:
        raise Unsupported("the size of its result depends on the data; give it `output_size=`")
    return step.body.let(f"searchsorted(cumsum({counts}), {arange(step.body, Size.of(total))}, right=true)")


@rule("nonzero")
def nonzero(step: Step, x: Term) -> Term:
    found = step.body.let(f"nonzero({cast(x, DType.BOOL)})")
    return layouts.permute(step.body.let(f"stack({', '.join(map(format, found.members or [found]))})"), [1, 0])


@rule("masked_select")
def masked_select(step: Step, x: Term, mask: Term) -> Term:
    x, mask = (layouts.flatten(layouts.expand(each, _common_shape([x, mask]))) for each in (x, mask))
    return step.body.let(f"{x}[{mask}]")


@rule("masked_scatter")
def masked_scatter(step: Step, x: Term, mask: Term, source: Term) -> Term:
    if ZERO in source.shape:
        return layouts.expand(x, step.shape)
    mask = layouts.flatten(layouts.expand(mask, step.shape))
    taken = step.body.let(f"{layouts.flatten(source)}[maximum(cumsum({mask}) - 1, 0)]")
    return layouts.reshape(where(mask, taken, layouts.flatten(layouts.expand(x, step.shape)), x.dtype), step.shape)


def _write_rows(x: Term, ids: Term, rows: Term, how: str) -> Term:
    """Combines each of `rows` with the row of `x` at its id. `how` is "set", "sum", "prod", "amax" or "amin"."""
    rows = layouts.claim(cast(rows, x.dtype), [*map(Axis, ids.shape), *x.axes[1:]])
    if how == "set":
        return x.body.updated(x, lambda own: f"{own}[{ids}] = {rows}")
    if x.dtype.kind is Kind.BOOL:
        return _write_rows(cast(x, DType.I64), ids, rows, how)
    if how == "sum":
        return x.body.let(f"scatter_add({x}, {ids}, {rows})")
    if how == "amax":
        return x.body.let(f"scatter_max({x}, {ids}, {rows})")
    if how == "amin":
        sign = "-" if x.dtype.is_float else "~"  # Either reverses the order, and neither overflows.
        return x.body.let(f"{sign}scatter_max({sign}{x}, {ids}, {sign}{rows})")
    count = spelling.size(ids.shape[0])
    return x.body.updated(x, lambda own: f"for i in {count}:\n    {own}[{ids}[i]] *= {rows}[i]")


def _linear(indices: Sequence[Term], shape: Sequence[Size]) -> Term:
    """The row-major positions, along one axis, of indices that are in range."""
    result = indices[0]
    for index, size in zip(indices[1:], shape[1:], strict=True):
        result = apply("{} * {} + {}", result, size, index)
    return layouts.flatten(result)


@rule("index_put _unsafe_index_put")
def index_put(step: Step, x: Term, indices: Indices, values: Term, accumulates: bool) -> Term:
    given = {i: index for i, index in enumerate(indices) if index is not None}
    if any(map(_is_mask, given.values())):
        (first, mask), *others = given.items()
        after = x.rank - first - mask.rank
        if others:
            raise Unsupported("it has a mask beside other indices")
        if not all(map(is_one, values.shape[: max(values.rank - after, 0)])):
            if first or accumulates:
                raise Unsupported("it adds rows at a mask, or writes them along a later axis")
            rows = layouts.expand(cast(values, x.dtype), [values.shape[-after - 1], *x.shape[mask.rank :]])
            mask = cast(mask, DType.BOOL)
            return step.body.updated(x, lambda own: f"{own}[{mask}] = {rows}")
        values = cast(layouts.reshape(values, values.shape[max(values.rank - after, 0) :]), x.dtype)
        mask = layouts.unsqueeze(mask, *range(mask.rank, mask.rank + after))
        return where(mask, apply("{} + {}", x, values) if accumulates else values, x, x.dtype)
    axes, common = list(given), _common_shape(list(given.values()))
    if ZERO in common:
        return x
    kept = [i for i in range(x.rank) if i not in given]
    rest, at = [x.shape[i] for i in kept], axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    shape = [*rest[:at], *common, *rest[at:]]
    values = layouts.expand(layouts.reshape(values, values.shape[max(values.rank - len(shape), 0) :]), shape)
    inner = range(at, at + len(common))
    values = layouts.permute(values, [*inner, *(i for i in range(len(shape)) if i not in inner)])
    wrapped = [
        _checked(apply("where({0} < 0, {0} + {1}, {0})", cast(index, DType.I64), x.shape[i]), x.shape[i])
        for i, index in given.items()
    ]
    indexed = [x.shape[i] for i in axes]
    target = layouts.reshape(layouts.permute(x, [*axes, *kept]), [sizes.product(indexed), *rest])
    rows = layouts.reshape(values, [sizes.product(common), *rest])
    result = _write_rows(target, _linear(wrapped, indexed), rows, "sum" if accumulates else "set")
    return layouts.permute(layouts.reshape(result, [*indexed, *rest]), [[*axes, *kept].index(i) for i in range(x.rank)])


@rule("put")
def put(step: Step, x: Term, ids: Term, values: Term, accumulates: bool) -> Term:
    flat = index_put(step, layouts.flatten(x), [layouts.flatten(ids)], layouts.flatten(values), accumulates)
    return layouts.reshape(flat, x.shape)


def _scatter(x: Term, dim: int, ids: Term, source: Operand, how: str) -> Term:
    if ZERO in ids.shape:
        return x
    (x, axis), (ids, _) = with_axis(x, dim), with_axis(ids, dim)
    if isinstance(source, Term) and source.is_tensor:
        rows = with_axis(source, dim)[0]
        for i, size in enumerate(ids.shape):
            rows = narrow(rows, i, 0, size)
    else:
        rows = full(x.body, ids.shape, x.dtype, source)
    places = [_checked(ids, x.shape[i]) if i == axis else arange(x.body, n, i, x.rank) for i, n in enumerate(ids.shape)]
    return layouts.reshape(
        _write_rows(layouts.flatten(x), _linear(places, x.shape), layouts.flatten(rows), how), x.shape
    )


@rule("scatter")
def scatter(step: Step, x: Term, dim: int, ids: Term, source: Operand, how: str | None = None) -> Term:
    return _scatter(x, dim, ids, source, {None: "set", "add": "sum", "multiply": "prod"}[how])


@rule("scatter_add")
def scatter_add(step: Step, x: Term, dim: int, ids: Term, source: Term) -> Term:
    return _scatter(x, dim, ids, source, "sum")


@rule("scatter_reduce")
def scatter_reduce(step: Step, x: Term, dim: int, ids: Term, source: Term, how: str, includes_self: bool) -> Term:
    if not includes_self:  # A place that is written starts from a value that changes nothing.
        x = _scatter(x, dim, ids, {"sum": 0, "mean": 0, "prod": 1}.get(how, source), "set")
    if how != "mean":
        return _scatter(x, dim, ids, source, how)
    counts = _scatter(full(step.body, x.shape, x.dtype, int(includes_self)), dim, ids, 1, "sum")
    sign = "/" if x.dtype.is_float else "//"
    return apply(f"{{}} {sign} maximum({{}}, 1)", _scatter(x, dim, ids, source, "sum"), counts)


@rule("searchsorted.Tensor")
def searchsorted(
    step: Step, ordered: Term, x: Term, _: bool, is_right: bool, side: str | None, order: Term | None
) -> Term:
    ordered = ordered if order is None else gather(step, ordered, -1, order)
    dtype = spelling.our_dtype(torch.promote_types(step.fake(0).dtype, step.fake(1).dtype))
    option = ", right=true" * (is_right or side == "right")
    return step.body.let(f"searchsorted({cast(ordered, dtype)}, {cast(x, dtype)}{option})")


@rule("bucketize.Tensor")
def bucketize(step: Step, x: Term, bounds: Term, _: bool, is_right: bool) -> Term:
    return searchsorted(step, bounds, x, False, is_right, None, None)
