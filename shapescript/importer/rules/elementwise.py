"""Operators that work on each element alone."""

from __future__ import annotations

import math
from typing import Any

import torch

from shapescript.dialect.types import DType, Kind
from shapescript.importer import layouts, spelling
from shapescript.importer.arithmetic import Operand, apply, apply_in, cast, full, is_tensor, where
from shapescript.importer.rules.registry import Step, constant, rule
from shapescript.importer.terms import Term

# These take one operand, in the dtype of the result.
_FUNCTIONS = "abs neg sign floor ceil sqrt rsqrt exp exp2 expm1 log log2 log1p erf relu sigmoid silu"
_TRIGONOMETRY = "sin cos tan asin acos atan sinh cosh tanh"
# These take several steps, so narrow floats are widened first.
_FORMULAS = {
    "reciprocal": "1 / {0}",
    "log10": f"log({{0}}) * {1 / math.log(10)}",
    "atanh": "(log1p({0}) - log1p(-{0})) / 2",
    "acosh": "log({0}) + log1p(sqrt(({0} - 1) / {0} * (1 + 1 / {0})))",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def _binary(step: Step, template: str, *operands: Operand) -> Term:
    """PyTorch does not round a number, or a tensor with no axes, to the narrow dtype of the other operand."""
    is_exact = all(isinstance(x, Term) and x.is_tensor and (x.rank or x.dtype is step.dtype) for x in operands)
    return apply_in(step.body, step.dtype if is_exact else step.dtype.working, template, *operands)


def _declare(name: str, template: str, is_widened: bool = False) -> None:
    @rule(name)
    def write(step: Step, *operands: Operand) -> Term:
        return apply_in(step.body, step.dtype.working if is_widened else step.dtype, template, *operands)


for _name in f"{_FUNCTIONS} {_TRIGONOMETRY}".split():
    _declare(_name, f"{_name}({{}})" if _name != "neg" else "-{}")
for _name, _template in _FORMULAS.items():
    _declare(_name, _template, is_widened=True)
_declare("maximum max.other", "maximum({}, {})")
_declare("minimum min.other", "minimum({}, {})")
_declare("atan2", "atan2({}, {})")
_declare("fmax", "where(isnan({0}) | ({0} < {1}), {1}, {0})")
_declare("fmin", "where(isnan({0}) | ({0} > {1}), {1}, {0})")
_declare("bitwise_or", "{} | {}")
_declare("bitwise_xor", "{} ^ {}")
_declare("bitwise_left_shift __lshift__", "{} << {}")
_declare("bitwise_right_shift __rshift__", "{} >> {}")
_declare("remainder", "{} % {}")
_declare("floor_divide", "{} // {}")


def _declare_comparison(name: str, sign: str) -> None:
    @rule(f"{name}.Tensor {name}.Scalar")
    def compare(step: Step, a: Operand, b: Operand) -> Term:
        kinds = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
        dtype = spelling.our_dtype(torch.result_type(*(kinds.get(type(x), x) for x in map(step.fake, (0, 1)))))
        return apply_in(step.body, dtype, f"{{}} {sign} {{}}", a, b)


def _declare_logical(name: str, template: str) -> None:
    rule(name)(lambda step, *operands: apply_in(step.body, DType.BOOL, template, *operands))


for _name, _sign in _COMPARISONS.items():
    _declare_comparison(_name, _sign)
for _name, _template in {"and": "{} & {}", "or": "{} | {}", "xor": "{} != {}", "not": "!{}"}.items():
    _declare_logical(f"logical_{_name}", _template)


@rule("add.Tensor add.Scalar")
def add(step: Step, a: Operand, b: Operand, alpha: Operand) -> Term:
    if isinstance(a, Term) and b == 0 and not step.dtype.is_float:
        return a
    return _binary(step, "{} + {}", a, b) if alpha == 1 else _scaled(step, "{} + {} * {}", a, b, alpha)


@rule("sub.Tensor sub.Scalar")
def sub(step: Step, a: Operand, b: Operand, alpha: Operand) -> Term:
    return _binary(step, "{} - {}", a, b) if alpha == 1 else _scaled(step, "{} - {} * {}", a, b, alpha)


def _scaled(step: Step, template: str, a: Operand, b: Operand, alpha: Operand) -> Term:
    dtype = step.dtype.working
    return apply_in(step.body, dtype, template, a, b if is_tensor(b) else full(step.body, [], dtype, b), alpha)


@rule("mul.Tensor mul.Scalar")
def mul(step: Step, a: Operand, b: Operand) -> Term:
    return a if isinstance(a, Term) and b == 1 else _binary(step, "{} * {}", a, b)


def _truncated(x: Term) -> Term:
    return apply("where({0} < 0, ceil({0}), floor({0}))", x) if x.dtype.is_float else x


@rule("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide")
def div(step: Step, a: Operand, b: Operand, mode: str | None = None) -> Term:
    if mode == "trunc" and step.dtype.kind is Kind.INT:
        exact = apply_in(step.body, step.dtype, "{} - {}", a, fmod(step, a, b))
        return apply_in(step.body, step.dtype, "{} // {}", exact, b)
    quotient = _binary(step, "{} // {}" if mode == "floor" else "{} / {}", a, b)
    return _truncated(cast(quotient, step.dtype)) if mode == "trunc" else quotient


@rule("fmod")
def fmod(step: Step, a: Operand, b: Operand) -> Term:
    """The remainder that has the sign of `a`."""
    if step.dtype.is_float:
        return apply_in(step.body, step.dtype, "sign({0}) * (abs({0}) % abs({1}))", a, b)
    rest = apply_in(step.body, step.dtype, "{} % {}", a, b)
    return apply_in(step.body, step.dtype, "where(({0} != 0) & (({1} < 0) != ({0} < 0)), {0} - {2}, {0})", rest, a, b)


@rule("trunc")
def trunc(step: Step, x: Term) -> Term:
    return _truncated(x)


@rule("round.default round.decimals")
def round_(step: Step, x: Term, decimals: int = 0) -> Term:
    if not decimals:
        return apply("round({})", x)
    template = "round({0} * {1}) / {1}" if decimals > 0 else "round({0} / {1}) * {1}"
    return apply_in(step.body, step.dtype.working, template, x, 10 ** abs(decimals))


@rule("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar")
def power(step: Step, a: Operand, b: Operand) -> Term:
    a = a if is_tensor(a) else full(step.body, [], step.dtype, a)
    if step.dtype.is_float or not is_tensor(b):
        return apply_in(step.body, step.dtype, "{} ** {}", a, b)
    # An integer to a negative power is 0, unless it is 1 or -1.
    return apply_in(step.body, step.dtype, "where(({1} < 0) & (abs({0}) != 1), 0, {0} ** abs({1}))", a, b)


@rule("asinh")
def asinh(step: Step, x: Term) -> Term:
    size = apply("abs({})", cast(x, step.dtype.working))
    near = apply("log1p({0} + {0} * {0} / (1 + sqrt(1 + {0} * {0})))", size)
    size = apply(f"where({{0}} < 1e8, {{1}}, log({{0}}) + {math.log(2)})", size, near)
    return apply("where({0} < 0, -{1}, {1})", x, size)


@rule("hypot")
def hypot(step: Step, a: Term, b: Term) -> Term:
    """Dividing by the larger side first keeps the squares from overflowing."""
    a, b = (apply("abs({})", cast(x, step.dtype.working)) for x in (a, b))
    long, short = apply("maximum({}, {})", a, b), apply("minimum({}, {})", a, b)
    length = apply("where({0} == 0, 0, {0} * sqrt(1 + square({1} / {0})))", long, short)
    return apply("where(isinf({}) | isinf({}), inf, {})", a, b, length)


@rule("isnan")
def isnan(step: Step, x: Term) -> Term:
    return apply("isnan({})", x)


@rule("isinf")
def isinf(step: Step, x: Term) -> Term:
    return apply("isinf({})", x)


@rule("bitwise_not")
def bitwise_not(step: Step, x: Term) -> Term:
    return apply("!{}" if x.dtype is DType.BOOL else "~{}", x)


@rule("bitwise_and")
def bitwise_and(step: Step, a: Operand, b: Operand) -> Term:
    if isinstance(a, Term) and isinstance(b, Term) and step.dtype is DType.BOOL and not a.rank and a.constant:
        return b
    return apply_in(step.body, step.dtype, "{} & {}", a, b)


@rule("signbit")
def signbit(step: Step, x: Term) -> Term:
    """The reciprocal shows the sign of a zero. That of a NaN is taken to be positive."""
    return apply("({0} < 0) | (1 / {0} < 0)", x)


@rule("copysign.Tensor copysign.Scalar")
def copysign(step: Step, x: Term, sign: Operand) -> Term:
    sign = sign if isinstance(sign, Term) and sign.is_tensor else full(step.body, [], DType.F64, sign)
    return apply("where({0}, -abs({1}), abs({1}))", signbit(step, sign), cast(x, step.dtype))


@rule("clamp")
def clamp(step: Step, x: Term, low: Operand | None, high: Operand | None) -> Term:
    if step.dtype.kind is Kind.INT:  # A bound beyond the dtype's range must not wrap around.
        least, greatest = step.dtype.limits
        low, high = (min(max(b, least), greatest) if isinstance(b, int) else b for b in (low, high))
    template = "minimum({}, {})" if low is None else "maximum({}, {})" if high is None else "clamp({}, {}, {})"
    return apply_in(step.body, step.dtype, template, x, *(bound for bound in (low, high) if bound is not None))


rule("hardtanh")(clamp)


@rule("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def where_(step: Step, condition: Term, a: Operand, b: Operand) -> Term:
    return where(condition, a, b, step.dtype)


@rule("masked_fill")
def masked_fill(step: Step, x: Term, mask: Term, value: Operand) -> Term:
    return where(mask, value, x, step.dtype)


@rule("gelu")
def gelu(step: Step, x: Term, approximate: str) -> Term:
    return apply("gelu_tanh({})" if approximate == "tanh" else "gelu({})", x)


@rule("leaky_relu")
def leaky_relu(step: Step, x: Term, slope: Operand) -> Term:
    return _binary(step, "where({0} > 0, {0}, {0} * {1})", x, slope)


@rule("softplus")
def softplus(step: Step, x: Term, beta: Operand, threshold: Operand) -> Term:
    if (beta, threshold) == (1, 20):
        return apply("softplus({})", x)
    return _binary(step, "where({0} * {1} > {2}, {0}, log1p(exp({0} * {1})) / {1})", x, beta, threshold)


@rule("clone alias lift_fresh_copy contiguous _to_copy prims.convert_element_type")
def same_values(step: Step, x: Term, *_: Any) -> Term:
    return x


@rule("detach")
def detach(step: Step, x: Term) -> Term:
    return apply("stop_gradient({})", x) if x.dtype.is_float else x


@rule("copy")
def copy(step: Step, _: Term, source: Operand, *__: Any) -> Term:
    if isinstance(source, Term) and source.is_tensor:
        return layouts.expand(
            layouts.reshape(source, source.shape[max(source.rank - len(step.shape), 0) :]), step.shape
        )
    return full(step.body, step.shape, step.dtype, source)


@rule("dropout")
def dropout(step: Step, x: Term, p: float, is_training: bool) -> Term:
    return apply("dropout({}, {})", x, p) if is_training and constant(p, "the probability") else x
