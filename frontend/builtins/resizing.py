"""Builtins that give some axes a new length, by padding or by interpolation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from shapescript.dialect import sizes, sliding
from shapescript.dialect.sizes import ONE, Size
from shapescript.dialect.types import Axis, DType, Kind, TensorType
from shapescript.frontend.builtins.making import padded
from shapescript.frontend.builtins.registry import Use, builtin
from shapescript.frontend.diagnostics import error
from shapescript.frontend.rules import operations as ops
from shapescript.frontend.rules import slides
from shapescript.frontend.rules.promotion import stored_as
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed.tree import Expr

if TYPE_CHECKING:
    from shapescript.dialect.builder import Builder, Value

_MODES = ("constant", "reflect", "replicate", "circular")
Margin = tuple[int, Size, Size]  # an axis, and the elements to add before and after it


def _pad_rule(use: Use) -> Expr:
    x, scope, mode = use.tensor("x"), use.scope, slides.choice(use.nodes, "mode", _MODES)
    over, value = use.ordered(x), use.scalar("value", x.tensor.dtype, False)
    if mode != "constant" and "value" in use.nodes:
        raise error("E0301", f"the mode `{mode}` takes no `value`", use.nodes["value"].span)
    amounts = [slides.per_axis(scope, name, use.nodes[name], len(over)) for name in ("before", "after")]
    margins = tuple(zip(over, *amounts, strict=True))
    keeps_names = isinstance(use.nodes.get("over"), s.Tuple) or "mode" in use.nodes
    if not keeps_names and all(sizes.at_least(amount, 0) for (amount,) in amounts):
        return padded(use, x, over[0], amounts[0][0], amounts[1][0], value)
    for axis, *ends in margins if mode != "constant" else ():
        most = {"reflect": sizes.maximum(*ends) + 1, "replicate": ONE, "circular": sizes.maximum(*ends)}[mode]
        problem = f"an axis has {{0}} elements, but this padding in the mode `{mode}` needs {{1}}"
        slides.require_at_least(scope, x.tensor.shape[axis], sizes.maximum(most, 1), use.span, problem)
    type_ = slides.resized(x.tensor, {axis: before + x.tensor.shape[axis] + after for axis, before, after in margins})
    if not keeps_names:
        type_ = type_.with_axes(Axis(a.size) if i in over else a for i, a in enumerate(type_.axes))
    ops.require_shape(scope, type_, use.span)
    return use.apply(type_, x, stored_as(scope, value, type_.dtype, use.user), margins=margins, mode=_MODES.index(mode))


@builtin("pad", "x before after over? value? mode?", _pad_rule, "_ss.pad_axes({0}, {margins}, {mode}, {1})")
def pad(g: Builder, x: Value, value: Value, margins: Sequence[Margin], mode: int) -> Value:
    lengths = {axis: (before, before + x.shape[axis] + after) for axis, before, after in margins}
    if _MODES[mode] == "constant":
        return sliding.shifted(x, lengths, value)
    places: list[int | Value] = list(range(x.rank))
    for axis, (before, length) in lengths.items():
        at, size = g.iota(length, axis, x.rank) - before, x.shape[axis]
        if _MODES[mode] == "reflect":
            places[axis] = g.value(size - 1) - (at.map("abs") - (size - 1)).map("abs")
        elif _MODES[mode] == "replicate":
            places[axis] = at.map("max", 0).map("min", size - 1)
        else:
            places[axis] = g.where(at < 0, at + size, g.where(at >= size, at - size, at))
    return x.gather(places, [lengths[i][1] if i in lengths else size for i, size in enumerate(x.shape)])


def target_lengths(use: Use, x: Expr) -> tuple[TensorType, tuple[tuple[int, Size], ...]]:
    """Checks the `size` that each axis of `over=` is to get. Gives the result's type, and each axis with that size."""
    over = use.ordered(x)
    lengths = dict(zip(over, slides.Sliding(use.scope, use.nodes, use.span, over).option("size", 1), strict=True))
    for axis in over:
        slides.require_at_least(use.scope, x.tensor.shape[axis], ONE, use.span, f"{use.user} got an axis of {{0}}")
    ops.require_shape(use.scope, type_ := slides.resized(x.tensor, lengths), use.span)
    return type_, tuple(lengths.items())


def _resize_rule(use: Use) -> Expr:
    is_linear = slides.choice(use.nodes, "mode", ("nearest", "linear")) == "linear"
    if (aligns := slides.flag(use.nodes, "align_corners")) and not is_linear:
        raise error("E0301", "`align_corners` needs `mode=linear`", use.nodes["align_corners"].span)
    x = use.tensor("x", *[Kind.FLOAT] * is_linear)
    type_, lengths = target_lengths(use, x)
    return use.apply(type_, x, lengths=lengths, is_linear=is_linear, aligns=aligns)


def _ratio(g: Builder, above: Size, below: Size, dtype: DType, rank: int) -> Value:
    """PyTorch divides in the dtype of the places, and that rounding decides which element is the nearest."""
    return g.broadcast(above, [ONE] * rank, dtype) / below


@builtin(
    "resize", "x size over? mode? align_corners?", _resize_rule, "_ss.resize({0}, {lengths}, {is_linear}, {aligns})"
)
def resize(g: Builder, x: Value, lengths: Sequence[tuple[int, Size]], is_linear: bool, aligns: bool) -> Value:
    result = x.widened() if is_linear else x
    for axis, count in lengths:
        size, dtype = x.shape[axis], result.dtype if is_linear else DType.F32
        number, scale = g.iota(count, axis, x.rank).to(dtype), _ratio(g, size, count, dtype, x.rank)
        if not is_linear:
            result = result.take(axis, (number * scale).to(DType.I64).map("min", size - 1))
            continue
        if aligns:
            place = number * _ratio(g, size - 1, sizes.maximum(count - 1, 1), dtype, x.rank)
        else:
            place = ((number + 0.5) * scale - 0.5).map("max", 0.0)
        low = place.to(DType.I64).map("min", size - 1)
        share = (place - low.to(dtype)).map("min", 1.0)
        result = result.take(axis, low) * (1.0 - share) + result.take(axis, (low + 1).map("min", size - 1)) * share
    return result.to(x.dtype)
