"""Builtins that make a tensor from sizes, and that join tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from shapescript.dialect.sizes import ZERO, Size
from shapescript.dialect.types import Axis, DType, Index, TensorType
from shapescript.frontend.builtins.registry import Use, builtin, composite
from shapescript.frontend.diagnostics import Failure, error
from shapescript.frontend.rules import axes
from shapescript.frontend.rules import operations as ops
from shapescript.frontend.rules.promotion import common_dtype, expect_tensor, stored_as
from shapescript.frontend.rules.size_expressions import check_axis
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed.tree import Expr

if TYPE_CHECKING:
    from shapescript.dialect.builder import Builder, Value


def made_type(use: Use) -> TensorType:
    node = use.nodes["type"]
    written = use.scope.annotations().written(node)
    if written.axes is None or written.domain:
        raise error(
            "E0306",
            f"{use.user} takes a dtype and a shape, like `f16[b n]`",
            node.span,
            help="claim a domain afterwards, with `as`",
        )
    type_ = TensorType(written.dtype or DType.F32, written.axes)
    use.scope.axis_names |= {axis.name for axis in type_.axes if axis.name}
    ops.require_shape(use.scope, type_, use.span)
    return type_


@composite("zeros, ones", "type")
def constant(use: Use) -> Expr:
    return ops.fill(ops.literal(use.name == "ones", use.span), made_type(use), use.span)


@composite("full", "type v")
def full(use: Use) -> Expr:
    type_ = made_type(use)
    value = stored_as(use.scope, use.values["v"], type_.dtype, use.user)
    if not isinstance(value.type, TensorType):
        return ops.fill(value, type_, use.span)
    if value.type.rank:
        raise error(
            "E0302", "`full` repeats a number or a rank-0 tensor", value.span, axes.describe(value), help="use `repeat`"
        )
    return ops.retype(ops.expand(ops.align(value, [], type_.rank), type_.axes), type_)


def _counting_rule(use: Use) -> Expr:
    axis = check_axis(use.scope, use.nodes["n"])
    type_ = (
        TensorType(DType.F32, (axis, axis)) if use.name == "eye" else TensorType(DType.I64, (axis,), Index(axis.size))
    )
    ops.require_shape(use.scope, type_, use.span)
    return use.apply(type_, size=axis.size)


@builtin("arange", "n", _counting_rule, "torch.arange({size}, device=_ss.device())")
def arange(g: Builder, size: Size) -> Value:
    return g.iota(size)


@builtin("eye", "n", _counting_rule, "torch.eye({size}, dtype=torch.float32, device=_ss.device())")
def eye(g: Builder, size: Size) -> Value:
    return g.iota(size, 0, 2).equals(g.iota(size, 1, 2)).to(DType.F32)


def _causal_rule(use: Use) -> Expr:
    type_ = TensorType(DType.BOOL, made_type(use).axes)
    if type_.rank != 2 or any(axis.is_block for axis in type_.axes):
        raise error("E0306", "`causal` has two axes, like `causal[n m]`", use.span)
    return use.apply(type_, shape=type_.shape, shift=type_.shape[1] - type_.shape[0])


@builtin("causal", "type", _causal_rule, "_ss.full({shape}, True, torch.bool).tril({shift})")
def causal(g: Builder, shape: Sequence[Size], shift: Size) -> Value:
    return g.iota(shape[1], 1, 2) <= g.iota(shape[0], 0, 2) + shift


def _placed(g: Builder, x: Value, axis: int, start: Size, total: Size) -> tuple[Value, Value]:
    """Moves `x` to `start` along an axis of size `total`. It also returns the position in `x` of each element."""
    source = g.iota(total, axis, x.rank) - start
    return x.take(axis, source, padded=True), source


@ops.operation(lambda *operands, axis: f"torch.cat([{', '.join(operands)}], dim={axis})")
def CONCAT(g: Builder, *operands: Value, axis: int) -> Value:
    total = sum((x.shape[axis] for x in operands), ZERO)
    result, start = _placed(g, operands[0], axis, ZERO, total)[0], operands[0].shape[axis]
    for x in operands[1:]:
        part, source = _placed(g, x, axis, start, total)
        result, start = g.where(source < 0, result, part), start + x.shape[axis]
    return result


def _operands(use: Use, keywords: Sequence[str]) -> list[Expr]:
    for name in (a.keyword for a in use.call.arguments if a.keyword and a.keyword.text not in keywords):
        raise error("E0301", f"{use.user} has no parameter `{name.text}`", name.span)
    nodes = [argument.value for argument in use.call.arguments if not argument.keyword]
    if not nodes:
        raise error("E0301", f"{use.user} needs tensors to join", use.span)
    values = use.scope.each(lambda node: expect_tensor(use.scope.check(node), use.user), nodes)
    dtype = common_dtype(values, use.user, use.span)
    return [ops.convert(value, dtype) for value in values]


def _join(use: Use, values: Sequence[Expr], axis: int) -> Expr:
    first, result = values[0], list(values[0].tensor.axes)
    for value in values:
        own = value.tensor.axes
        others = ((a.size, b.size) for i, (a, b) in enumerate(zip(result, own, strict=False)) if i != axis)
        fits = len(own) == len(result) > axis and not own[axis].is_block
        if not fits or not all(use.scope.same_size(*pair, use.span) for pair in others):
            message = f"{use.user} needs operands that agree in every other axis"
            raise error("E0404", message, use.span, axes.describe(first), axes.describe(value))
        result = [a if a.name else b for a, b in zip(result, own, strict=True)]
    result[axis] = Axis(sum((value.tensor.shape[axis] for value in values), ZERO))
    return ops.apply(CONCAT, TensorType(first.tensor.dtype, tuple(result)), use.span, *values, axis=axis)


def _find_in_any(use: Use, values: Sequence[Expr], node: s.Node) -> int:
    """Finds an axis in any of the operands. One that has the axis's name is asked before one that only has its size."""
    name, failures = node.span.text, []
    for value in sorted(values, key=lambda v: all(axis.name != name for axis in v.tensor.axes)):
        try:
            return axes.find(use.scope, value, node)
        except Failure as failure:
            failures.append(failure)
    raise failures[0]


@composite("concat", None)
def concat(use: Use) -> Expr:
    values = _operands(use, ["over"])
    over = next((argument.value for argument in use.call.arguments if argument.keyword), None)
    return _join(use, values, _find_in_any(use, values, over) if over else use.along(values[0], single=True)[0])


@composite("stack", None)
def stack(use: Use) -> Expr:
    return _join(use, [ops.align(v, range(1, v.tensor.rank + 1), v.tensor.rank + 1) for v in _operands(use, [])], 0)


@ops.operation("_ss.pad({0}, {axis}, {before}, {after}, {1})")
def PAD(g: Builder, x: Value, value: Value, axis: int, before: Size, after: Size) -> Value:
    part, source = _placed(g, x, axis, before, before + x.shape[axis] + after)
    return part if value.constant == 0 else g.where((source >= 0) & (source < x.shape[axis]), part, value)


def padded(use: Use, x: Expr, axis: int, before: Size, after: Size, value: Expr) -> Expr:
    result = [Axis(before + a.size + after) if i == axis else a for i, a in enumerate(x.tensor.axes)]
    type_ = TensorType(x.tensor.dtype, tuple(result))
    ops.require_shape(use.scope, type_, use.span)
    return ops.apply(
        PAD,
        type_,
        use.span,
        x,
        stored_as(use.scope, value, type_.dtype, use.user),
        axis=axis,
        before=before,
        after=after,
    )
