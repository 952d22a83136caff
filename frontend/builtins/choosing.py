"""Builtins that choose elements by index, order or mask."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from shapescript.dialect.sizes import ZERO, Size
from shapescript.dialect.types import Axis, DType, Index, Kind, TensorType
from shapescript.frontend.builtins import making
from shapescript.frontend.builtins.registry import Use, builtin, composite
from shapescript.frontend.diagnostics import error
from shapescript.frontend.rules import indexing, scattering
from shapescript.frontend.rules import operations as ops
from shapescript.frontend.rules.axes import describe
from shapescript.frontend.rules.promotion import stored_as
from shapescript.frontend.rules.size_expressions import check_axis
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.tree import Expr, Operation
from shapescript.frontend.typed.types import TupleType, show_shape

if TYPE_CHECKING:
    from shapescript.dialect.builder import Builder, Value

TAKE = Operation("{0}.gather({axis}, {1})", lambda g, x, ids, axis: x.take(axis, ids))
_COORDINATE = Operation(
    "_ss.coordinate({0}, {shape}, {axis})",
    lambda g, at, shape, axis: g.emit("ss.coordinate", at.type, [at, *shape], axis=axis),
)
_IS = Operation("({0} == {1})", lambda g, labels, ignore: labels.equals(ignore))
_ZERO_WHERE = Operation("{1}.masked_fill({0}, 0)", lambda g, mask, x: g.where(mask, 0, x))
_LONGEST_ON_GPU = DType.I32.limits[1]  # It sorts positions in 32 bits.


def _tuple(use: Use, values: Sequence[Expr]) -> Expr:
    return tree.Aggregate(TupleType(tuple(value.type for value in values)), use.span, tuple(values))


def _expect_axes(use: Use, value: Expr, wanted: Sequence[Axis], other: Expr) -> None:
    own = value.tensor.axes
    if len(own) != len(wanted) or not all(
        use.scope.same_size(a.size, b.size, use.span) for a, b in zip(own, wanted, strict=True)
    ):
        raise error(
            "E0401", f"{use.user} needs `{show_shape(wanted)}` here", value.span, describe(value), describe(other)
        )


@composite("take_along", "x ids over?")
def take_along(use: Use) -> Expr:
    x, ids = use.tensor("x"), use.tensor("ids", Kind.INT)
    axis = use.along(x, single=True)[0]
    axes = [ids.tensor.axes[i] if i == axis < ids.tensor.rank else own for i, own in enumerate(x.tensor.axes)]
    _expect_axes(
        use,
        ids,
        [own if own.size == 1 else a for own, a in zip(ids.tensor.axes, axes, strict=False)] + axes[ids.tensor.rank :],
        x,
    )
    places = ops.expand(indexing.guarded(use.scope, ids, x.tensor.shape[axis]), axes)
    return ops.apply(TAKE, x.tensor.with_axes(axes), use.span, x, places, axis=axis)


def _one_hot_rule(use: Use) -> Expr:
    axis = check_axis(use.scope, use.nodes["n"])
    ids = indexing.guarded(use.scope, use.tensor("ids"), axis.size, wraps=False)
    type_ = TensorType(DType.I64, (*ids.tensor.axes, axis))
    ops.require_shape(use.scope, type_, use.span)
    return use.apply(type_, ids, size=axis.size)


@builtin("one_hot", "ids n", _one_hot_rule, "({0}[..., None] == torch.arange({size}, device=_ss.device())).long()")
def one_hot(g: Builder, ids: Value, size: Size) -> Value:
    return ids.align(range(ids.rank), ids.rank + 1).equals(g.iota(size, ids.rank, ids.rank + 1)).to(DType.I64)


@composite("scatter_add, scatter_max", "x ids rows over?")
def scatter(use: Use) -> Expr:
    x, ids, rows = use.tensor("x", Kind.INT, Kind.FLOAT), use.tensor("ids"), use.tensor("rows")
    axes, axis = x.tensor.axes, use.along(x, single=True)[0] if "over" in use.nodes else 0
    if not axes or axes[axis].is_block:
        raise error("E0401", f"{use.user} needs a first axis to work along", x.span, describe(x))
    places = indexing.guarded(use.scope, ids, axes[axis].size)
    if rows.tensor.rank == ids.tensor.rank == len(axes) > 1:  # Each element has an id of its own, as in `take_along`.
        read = [*axes[:axis], rows.tensor.axes[axis], *axes[axis + 1 :]]
        _expect_axes(use, ids, [own if own.size == 1 else a for own, a in zip(ids.tensor.axes, read, strict=True)], x)
        type_, places = TensorType(DType.I64, tuple(read)), ops.expand(places, read)
        numbers = ops.apply(scattering.ELEMENTS_ALONG, type_, use.span, places, extents=x.tensor.shape, axis=axis)
    else:
        read = [*axes[:axis], *ids.tensor.axes, *axes[axis + 1 :]]
        numbers = scattering.indexed_rows(x.tensor.shape, [places], [axis], axis, read, use.span)
    _expect_axes(use, rows, read, x)
    rows = stored_as(use.scope, rows, x.tensor.dtype, use.user)
    return scattering.scatter(use.name.removeprefix("scatter_"), x, numbers, rows, use.span)


@ops.operation("torch.argsort({0}, dim={axis}, descending={1}, stable=True).narrow({axis}, 0, {needed})")
def ARGSORT(g: Builder, x: Value, descending: Value, axis: int, needed: Size) -> Value:
    groups = [[i for i in range(x.rank) if i != axis], [axis]]
    keys = x.widened().map("ordered_bits") if x.dtype.is_float else x
    keys = keys.to(DType.I32 if g.is_for_gpu and x.dtype.bytes < 8 else DType.I64)
    if g.is_for_gpu:
        message = f"on a GPU, `sort` and `topk` take an axis of up to {_LONGEST_ON_GPU} elements, not {{0}}"
        site = {"error": "ShapeError", "where": g.position, "message": message}
        g.claim(g.value(x.shape[axis]) <= _LONGEST_ON_GPU, [x.shape[axis]], site)
    rows = g.where(descending, ~keys, keys).regroup(groups)
    order = g.emit("ss.sort", rows.type, [rows, needed]).ungroup(groups, x.shape)
    return order.narrow(axis, ZERO, needed).to(DType.I64)


def _sorted(use: Use, descending: Expr, count: Axis | None) -> Expr:
    x = use.scope.named(use.tensor("x"))
    axis = use.along(x, single=True)[0]
    size = x.tensor.shape[axis]
    if count:
        if count.size.constant is not None and size.constant is not None and count.size.constant > size.constant:
            raise error("E0411", f"there are not {count.size.constant} elements to choose", use.span, describe(x))
        site = tree.Site("ShapeError", use.span, "`topk` cannot choose {0} from an axis of size {1}")
        ops.require(use.scope, [(count.size, "<=", size)], site, count.size, size)
    axes = tuple(count if count and i == axis else own for i, own in enumerate(x.tensor.axes))
    type_ = TensorType(DType.I64, axes, Index(size))
    order = ops.apply(ARGSORT, type_, use.span, x, descending, axis=axis, needed=axes[axis].size)
    order = use.scope.named(order)
    return _tuple(use, [ops.apply(TAKE, x.tensor.with_axes(order.tensor.axes), use.span, x, order, axis=axis), order])


@composite("sort", "x over? descending?")
def sort(use: Use) -> Expr:
    return _sorted(use, use.scalar("descending", DType.BOOL, False), None)


@composite("topk", "x k over?")
def topk(use: Use) -> Expr:
    return _sorted(use, ops.literal(True, use.span), check_axis(use.scope, use.nodes["k"]))


@composite("nonzero", "mask size? fill?")
def nonzero(use: Use) -> Expr:
    mask = use.tensor("mask", Kind.BOOL)
    shape = mask.tensor.shape
    if not shape or any(axis.is_block for axis in mask.tensor.axes):
        raise error(
            "E0401", "`nonzero` needs a mask with a known number of axes, at least one", mask.span, describe(mask)
        )
    if "fill" in use.nodes and "size" not in use.nodes:
        raise error("E0301", "`fill=` goes with `size=`", use.nodes["fill"].span)
    found = indexing.positions(use.scope, mask, use.span)
    hits = found.tensor.shape[0]
    results = [found]
    if len(shape) > 1:
        results = [
            ops.apply(_COORDINATE, replace(found.tensor, domain=Index(size)), use.span, found, shape=shape, axis=i)
            for i, size in enumerate(shape)
        ]
    if "size" in use.nodes:
        room, fill = check_axis(use.scope, use.nodes["size"]), use.scalar("fill", DType.I64, -1)
        site = tree.Site("ShapeError", use.span, "`nonzero` found {0} elements, but has room for only {1}")
        ops.require(use.scope, [(hits, "<=", room.size)], site, hits, room.size)
        results = [
            ops.retype(making.padded(use, x, 0, ZERO, room.size - hits, fill), TensorType(DType.I64, (room,)))
            for x in results
        ]
    return results[0] if len(results) == 1 else _tuple(use, results)


@ops.operation("torch.log_softmax({0}, dim={axis}).gather({axis}, {1}.unsqueeze({axis})).squeeze({axis}).neg()")
def CROSS_ENTROPY(g: Builder, scores: Value, labels: Value, axis: int) -> Value:
    chosen = scores.take(axis, labels.align([i + (i >= axis) for i in range(labels.rank)], scores.rank))
    peak = scores.reduce("max", [axis]).with_derivatives()
    total = (scores.widened() - peak).map("exp").reduce("add", [axis])
    return (total.map("log") - (chosen.widened() - peak)).squeeze([axis]).to(scores.dtype)


@composite("cross_entropy", "scores labels over? ignore?")
def cross_entropy(use: Use) -> Expr:
    scores, labels = use.tensor("scores", Kind.FLOAT), use.tensor("labels", Kind.INT)
    axis = use.along(scores, single=True)[0]
    type_ = TensorType(scores.tensor.dtype, scores.tensor.axes[:axis] + scores.tensor.axes[axis + 1 :])
    _expect_axes(use, labels, type_.axes, scores)
    ignored = None
    if "ignore" in use.nodes:
        labels, flags = use.scope.named(ops.convert(labels, DType.I64)), TensorType(DType.BOOL, type_.axes)
        ignored = use.scope.named(ops.apply(_IS, flags, use.span, labels, use.scalar("ignore", DType.I64)))
        labels = ops.apply(_ZERO_WHERE, TensorType(DType.I64, type_.axes), labels.span, ignored, labels)
    labels = indexing.guarded(use.scope, labels, scores.tensor.shape[axis], wraps=False)
    loss = ops.apply(CROSS_ENTROPY, type_, use.span, scores, labels, axis=axis)
    return ops.apply(_ZERO_WHERE, type_, use.span, ignored, loss) if ignored else loss
