"""Random numbers. Each element is a hash of the call's seed, of its draw's stream, and of its own position.

There is no state to carry, so every backend and number of threads gives the same bits, a draw fuses like any
elementwise op, and a backward pass draws again what it needs. Successive positions follow the SplitMix64 sequence.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from shapescript.dialect.sizes import Size, product
from shapescript.dialect.types import UNIT, DType, Kind, TensorType
from shapescript.frontend.builtins.making import made_type
from shapescript.frontend.builtins.reductions import reduce
from shapescript.frontend.builtins.registry import Use, builtin, composite
from shapescript.frontend.diagnostics import error
from shapescript.frontend.rules import operations as ops
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.tree import Expr

if TYPE_CHECKING:
    from shapescript.dialect.builder import Builder, Value

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64  # the step of the sequence
_PRECISION = {DType.F64: 53, DType.F32: 24, DType.F16: 11, DType.BF16: 8}  # bits


def _source(use: Use) -> tuple[Expr, Expr]:
    use.scope.function.draws = True
    return tree.Seed(TensorType(DType.I64, ()), use.span), use.scope.stream(use.span)


def _bits(g: Builder, seed: Value, stream: Value, shape: Sequence[Size]) -> Value:
    """The seed is added last, so that no op is smaller than the result and would need a kernel of its own."""
    state = g.broadcast(stream, [Size.of(1)] * len(shape))
    for axis, size in enumerate(shape):
        state = state + g.iota(size, axis, len(shape)) * (g.value(product(shape[axis + 1 :])) * _GOLDEN)
    return (g.broadcast(state, shape) + seed.align([], len(shape))).map("mix")


def _fraction(bits: Value, dtype: DType) -> Value:
    """One of the evenly spaced values from 0 to below 1 that `dtype` holds exactly, in its working dtype."""
    count: int = 2 ** _PRECISION[dtype]
    return (bits & (count - 1)).to(DType.I64 if dtype is DType.F64 else DType.I32).to(dtype.working) * (1 / count)


def _draw_rule(use: Use) -> Expr:
    type_ = made_type(use)
    if not type_.dtype.is_float:
        raise error("E0303", f"{use.user} gives floats, and not `{type_.dtype}`", use.nodes["type"].span)
    type_ = TensorType(type_.dtype, type_.axes, UNIT if use.name == "uniform" else None)
    return use.apply(type_, *_source(use), shape=type_.shape, dtype=type_.dtype)


@builtin("uniform", "type", _draw_rule, "_ss.uniform({0}, {1}, {shape}, {dtype})")
def uniform(g: Builder, seed: Value, stream: Value, shape: Sequence[Size], dtype: DType) -> Value:
    return _fraction(_bits(g, seed, stream, shape), dtype).to(dtype)


@builtin("normal", "type", _draw_rule, "_ss.normal({0}, {1}, {shape}, {dtype})")
def normal(g: Builder, seed: Value, stream: Value, shape: Sequence[Size], dtype: DType) -> Value:
    """The Box-Muller transform."""
    bits = _bits(g, seed, stream, shape)
    radius = ((1.0 - _fraction(bits, dtype.working)).map("log") * -2.0).map("sqrt")
    return (radius * (_fraction(bits.map("mix"), dtype.working) * math.tau).map("cos")).to(dtype)


def _dropout_rule(use: Use) -> Expr:
    x, p = use.tensor("x", Kind.FLOAT), use.scope.named(use.scalar("p", DType.F64))
    message = "the probability of `dropout` must be from 0 to 1"
    if not isinstance(p, tree.Literal):
        bounds = [(ops.literal(0.0, p.span), "<=", p), (p, "<=", ops.literal(1.0, p.span))]
        ops.require(use.scope, bounds, tree.Site("DomainError", use.span, message))
    elif not 0 <= p.value <= 1:
        raise error("E0305", message, use.values["p"].span)
    elif p.value == 0:
        return ops.retype(x, TensorType(x.tensor.dtype, x.tensor.axes))
    return use.apply(TensorType(x.tensor.dtype, x.tensor.axes), x, p, *_source(use))


@builtin("dropout", "x p", _dropout_rule, "_ss.dropout({0}, {1}, {2}, {3})")
def dropout(g: Builder, x: Value, p: Value, seed: Value, stream: Value) -> Value:
    stays = _fraction(_bits(g, seed, stream, x.shape), DType.F32) >= p
    return (x.widened() * g.where(stays, g.broadcast(1.0 / (1.0 - p), [Size.of(1)] * x.rank, x.dtype.working), 0.0)).to(
        x.dtype
    )


@ops.operation("_ss.perturbed({0}, {1}, {2})")
def PERTURBED(g: Builder, logits: Value, seed: Value, stream: Value) -> Value:
    """Adds Gumbel noise. The fraction is never 0 or 1, so the noise is finite and a logit of `-inf` never wins."""
    dtype, fraction = logits.dtype.working, _fraction(_bits(g, seed, stream, logits.shape), logits.dtype.working)
    return logits.widened() - (-fraction.map("max", 2.0 ** -(_PRECISION[dtype] + 1)).map("log")).map("log")


@composite("categorical", "logits over?")
def categorical(use: Use) -> Expr:
    logits = use.tensor("logits", Kind.FLOAT)
    type_ = TensorType(logits.tensor.dtype.working, logits.tensor.axes)
    return reduce(use, "argmax", ops.apply(PERTURBED, type_, use.span, logits, *_source(use)), use.along(logits))
