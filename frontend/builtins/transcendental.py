"""The trigonometric, hyperbolic and base-2 functions that no target has an instruction for.

Each is expanded into `exp`, `log`, `sin`, `cos` and arithmetic, so it fuses like any of those and is accurate to a
few units in the last place. Where the expansion has branches, the derivative is given in closed form.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from shapescript.dialect.types import DType
from shapescript.frontend.builtins.elementwise import floats, widened
from shapescript.frontend.builtins.registry import builtin

if TYPE_CHECKING:
    from shapescript.dialect.builder import Builder, Value

_LN2 = math.log(2)
_TAN_OF_PI_BY_8 = math.sqrt(2) - 1


@builtin("tan", "x", floats, "torch.tan({0})")
@widened
def tan(g: Builder, x: Value) -> Value:
    y = x.map("sin") / x.map("cos")
    return y.with_derivatives((x, y * y + 1.0))


def _has_sign_bit(x: Value) -> Value:
    return (x < 0) | (1.0 / x < 0)


def _small_arctangent(t: Value) -> Value:
    """Sums the Taylor series, which for `|t| <= tan(pi / 8)` gains 2.5 bits with each term."""
    terms, square = 20 if t.dtype is DType.F64 else 9, t * t
    *rest, last = [(-1 if k % 2 else 1) / (2 * k + 1) for k in range(1, terms)]
    total = square * last
    for coefficient in reversed(rest):
        total = (total + coefficient) * square
    return t + t * total


def _angle(g: Builder, y: Value, x: Value) -> Value:
    """Returns `atan2(y, x)`, by finding the angle in the first octant and then reflecting it."""
    up, across = y.map("abs"), x.map("abs")
    low, high = up.map("min", across), up.map("max", across)
    ratio = g.where(low.equals(high), (high > 0).to(y.dtype), low / high)  # Both may be 0, or infinite.
    is_far = ratio > _TAN_OF_PI_BY_8
    angle = _small_arctangent(g.where(is_far, (ratio - 1.0) / (ratio + 1.0), ratio))
    angle = g.where(is_far, angle + math.pi / 4, angle)
    angle = g.where(up > across, math.pi / 2 - angle, angle)
    angle = g.where(_has_sign_bit(x), math.pi - angle, angle)
    return g.where(_has_sign_bit(y), -angle, angle)


@builtin("atan2", "y x", floats, "torch.atan2({0}, {1})")
@widened
def atan2(g: Builder, y: Value, x: Value) -> Value:
    square = x * x + y * y
    safe = g.where(square.equals(0), 1.0, square)  # As in PyTorch, the derivatives at the origin are 0.
    return _angle(g, y, x).with_derivatives((y, x / safe), (x, -y / safe))


@builtin("atan", "x", floats, "torch.atan({0})")
@widened
def atan(g: Builder, x: Value) -> Value:
    return _angle(g, x, g.value(1.0)).with_derivatives((x, 1.0 / (x * x + 1.0)))


def _other_side(x: Value) -> Value:
    """Returns `sqrt(1 - x * x)`, in a form that loses nothing near 1."""
    return ((1.0 - x) * (1.0 + x)).map("sqrt")


@builtin("asin", "x", floats, "torch.asin({0})")
@widened
def asin(g: Builder, x: Value) -> Value:
    return _angle(g, x, _other_side(x)).with_derivatives((x, 1.0 / _other_side(x)))


@builtin("acos", "x", floats, "torch.acos({0})")
@widened
def acos(g: Builder, x: Value) -> Value:
    return _angle(g, _other_side(x), x).with_derivatives((x, -1.0 / _other_side(x)))


def _half_exp(x: Value) -> Value:
    """Returns `exp(x) / 2`, also where `exp(x)` alone would overflow."""
    root = (x * 0.5).map("exp")
    return root * 0.5 * root


@builtin("sinh", "x", floats, "torch.sinh({0})")
@widened
def sinh(g: Builder, x: Value) -> Value:
    # Near 0 the difference of two exponentials would cancel.
    grown, above, below = x.map("expm1"), _half_exp(x), _half_exp(-x)
    y = g.where(x.map("abs") < 1.0, (grown + grown / (grown + 1.0)) * 0.5, above - below)
    return y.with_derivatives((x, above + below))


@builtin("cosh", "x", floats, "torch.cosh({0})")
@widened
def cosh(g: Builder, x: Value) -> Value:
    return (_half_exp(x) + _half_exp(-x)).with_derivatives((x, sinh(g, x)))


def _nearest_exponent(x: Value) -> Value:
    """Rounds to a whole number, half of which is the exponent of a normal float."""
    most = 2040.0 if x.dtype is DType.F64 else 250.0
    return x.map("round").map("max", -most).map("min", most).with_derivatives()


def _scaled(x: Value, exponent: Value) -> Value:
    """Returns `x * 2 ** exponent`. Two steps reach the subnormal numbers and the infinities."""
    half = (exponent * 0.5).map("floor")
    return x * half.map("power_of_two") * (exponent - half).map("power_of_two")


@builtin("exp2", "x", floats, "torch.exp2({0})")
@widened
def exp2(g: Builder, x: Value) -> Value:
    whole = _nearest_exponent(x)  # With it taken out, the power of a whole number is exact.
    return _scaled(((x - whole) * _LN2).map("exp"), whole)


@builtin("log2", "x", floats, "torch.log2({0})")
@widened
def log2(g: Builder, x: Value) -> Value:
    whole = _nearest_exponent(x.map("log") * (1 / _LN2))  # With it taken out, the logarithm of a power of two is exact.
    return (whole + _scaled(x, -whole).map("log") * (1 / _LN2)).with_derivatives((x, 1.0 / (x * _LN2)))
