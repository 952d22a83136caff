"""Reductions, and the functions that work along an axis and keep the shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from shapescript.dialect.sizes import ZERO, product
from shapescript.dialect.types import DType, Index, Kind, TensorType
from shapescript.frontend.builtins.registry import BUILTINS, Use, builtin
from shapescript.frontend.diagnostics import error
from shapescript.frontend.rules import operations as ops
from shapescript.frontend.rules.axes import describe
from shapescript.frontend.rules.promotion import expect_kind
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.tree import Expr

if TYPE_CHECKING:
    from shapescript.dialect.builder import Builder, Value

Over = Sequence[int]
_ONLY = dict.fromkeys(("mean", "var", "logsumexp"), Kind.FLOAT) | dict.fromkeys(("any", "all"), Kind.BOOL)


def reduce(use: Use, name: str, x: Expr, over: Over) -> Expr:
    """This is the type rule of every reduction."""
    if name in _ONLY:
        expect_kind(x, f"`{name}`", _ONLY[name])
    if not over:
        x, over = ops.align(x, range(x.tensor.rank), x.tensor.rank + 1), [x.tensor.rank]
    count = product(x.tensor.shape[i] for i in over)
    if name in ("max", "min", "argmax", "argmin"):
        message = f"`{name}` over an empty axis has no value"
        if count.constant == 0:
            raise error("E0414", message, use.span, describe(x))
        ops.require(
            use.scope, [(ZERO, "<", x.tensor.shape[i]) for i in over], tree.Site("ShapeError", use.span, message)
        )
    if name in ("sum", "prod") and not x.tensor.dtype.is_float:
        x = ops.convert(x, DType.I64)
    if name in ("argmax", "argmin") and x.tensor.dtype is DType.BOOL:
        x = ops.convert(x, DType.I32)
    axes = tuple(axis for i, axis in enumerate(x.tensor.axes) if i not in over)
    type_ = TensorType(DType.I64, axes, Index(count)) if name.startswith("arg") else TensorType(x.tensor.dtype, axes)
    operation = BUILTINS[name].operation
    assert operation is not None
    return ops.apply(operation, type_, use.span, x, over=tuple(over))


def reduction(name: str, torch: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Declares a reduction by an expansion that keeps the reduced axes and may give a wider dtype."""

    def declare(expand: Callable[..., Value]) -> Callable[..., Value]:
        def finished(g: Builder, x: Value, over: Over) -> Value:
            return expand(g, x.widened(), over).squeeze(over).to(DType.I64 if name.startswith("arg") else x.dtype)

        builtin(name, "x over?", lambda use: reduce(use, name, use.tensor("x"), use.over(use.tensor("x"))), torch)(
            finished
        )
        return expand

    return declare


for _name, _torch, _function in (
    ("sum", "{0}.sum(dim={over})", "add"),
    ("prod", "_ss.joined({0}, {over}).prod(dim=-1)", "mul"),
    ("max", "{0}.amax(dim={over})", "max"),
    ("min", "{0}.amin(dim={over})", "min"),
    ("any", "{0}.any(dim={over})", "max"),
    ("all", "{0}.all(dim={over})", "min"),
):
    reduction(_name, _torch)(lambda g, x, over, function=_function: _combine(x, function, over))


def _combine(x: Value, function: str, over: Over) -> Value:
    result = x.reduce(function, over)
    return result > 0 if x.dtype is DType.BOOL else result


@reduction("mean", "{0}.mean(dim={over})")
def mean(g: Builder, x: Value, over: Over) -> Value:
    return x.reduce("add", over) / product(x.shape[i] for i in over)


@reduction("var", "_ss.variance({0}, {over})")
def variance(g: Builder, x: Value, over: Over) -> Value:
    centred = x - mean(g, x, over)
    return mean(g, centred * centred, over)


@reduction("logsumexp", "{0}.logsumexp(dim={over})")
def logsumexp(g: Builder, x: Value, over: Over) -> Value:
    peak = x.reduce("max", over).with_derivatives()
    shift = g.where(peak.map("abs").equals(math.inf), 0.0, peak)
    return (x - shift).map("exp").reduce("add", over).map("log") + shift


def _first_position_of(extreme: str, g: Builder, x: Value, over: Over) -> Value:
    position = g.iota(x.shape[over[0]], over[0], x.rank)
    for axis in over[1:]:
        position = position * x.shape[axis] + g.iota(x.shape[axis], axis, x.rank)
    hit = x.equals(x.reduce(extreme, over).to(x.dtype))
    if x.dtype.is_float:  # If there is a NaN, it is the extreme, and nothing else equals that.
        hit |= x.differs(x)
    return g.where(hit, position, product(x.shape[i] for i in over) - 1).reduce("min", over)


@reduction("argmax", "_ss.joined({0}, {over}).argmax(dim=-1)")
def argmax(g: Builder, x: Value, over: Over) -> Value:
    return _first_position_of("max", g, x, over)


@reduction("argmin", "_ss.joined({0}, {over}).argmin(dim=-1)")
def argmin(g: Builder, x: Value, over: Over) -> Value:
    return _first_position_of("min", g, x, over)


def _normalising(use: Use) -> Expr:
    x = use.tensor("x", Kind.FLOAT)
    eps = [use.scalar("eps", DType.F64, 1e-5)] if use.name.endswith("norm") else []
    return use.apply(TensorType(x.tensor.dtype, x.tensor.axes), x, *eps, over=use.along(x))


@builtin("softmax", "x over?", _normalising, "_ss.along({0}, {over}, torch.softmax, -1)")
def softmax(g: Builder, x: Value, over: Over) -> Value:
    # Shifting by the maximum keeps exp finite.
    e = (x.widened() - x.reduce("max", over).with_derivatives()).map("exp")
    return (e * (1.0 / e.reduce("add", over))).to(x.dtype)


@builtin("log_softmax", "x over?", _normalising, "_ss.along({0}, {over}, torch.log_softmax, -1)")
def log_softmax(g: Builder, x: Value, over: Over) -> Value:
    shifted = x.widened() - x.reduce("max", over).with_derivatives()
    return (shifted - shifted.map("exp").reduce("add", over).map("log")).to(x.dtype)


@builtin("rms_norm", "x over? eps?", _normalising, "_ss.normalise({0}, {over}, F.rms_norm, {1})")
def rms_norm(g: Builder, x: Value, eps: Value, over: Over) -> Value:
    wide = x.widened()
    return (wide * (1.0 / (mean(g, wide * wide, over) + eps).map("sqrt"))).to(x.dtype)


@builtin("layer_norm", "x over? eps?", _normalising, "_ss.normalise({0}, {over}, F.layer_norm, {1})")
def layer_norm(g: Builder, x: Value, eps: Value, over: Over) -> Value:
    return rms_norm(g, x.widened() - mean(g, x, over), eps, over).to(x.dtype)


def _flip_rule(use: Use) -> Expr:
    return use.apply(use.tensor("x").type, use.tensor("x"), over=use.along(use.tensor("x")))


@builtin("flip", "x over?", _flip_rule, "{0}.flip({over})")
def flip(g: Builder, x: Value, over: Over) -> Value:
    return x.gather([g.value(n - 1) - g.iota(n, i, x.rank) if i in over else i for i, n in enumerate(x.shape)], x.shape)


def _roll_rule(use: Use) -> Expr:
    x = use.tensor("x")
    return use.apply(x.type, x, use.scalar("shift", DType.I64), axis=use.along(x, single=True)[0])


@builtin("roll", "x shift over?", _roll_rule, "{0}.roll({1}, {axis})")
def roll(g: Builder, x: Value, shift: Value, axis: int) -> Value:
    size = x.shape[axis]
    source = g.iota(size, axis, x.rank) - shift % size
    return x.take(axis, g.where(source < 0, source + size, source))
