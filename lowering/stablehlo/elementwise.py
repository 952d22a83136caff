"""The scalar functions of `ss.map` in StableHLO ops. `dialect/scalars.py` gives their meaning."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import chebyshev

from shapescript.dialect import scalars
from shapescript.dialect.types import DType
from shapescript.lowering.stablehlo.builder import HloValue, floor_divide

# The functions that are one op, with that op's name.
_OPS = {
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "max": "maximum",
    "min": "minimum",
    "exp": "exponential",
    "expm1": "exponential_minus_one",
    "log1p": "log_plus_one",
    "sin": "sine",
    "cos": "cosine",
    "round": "round_nearest_even",
    "shift_left": "shift_left",
    **{name: name for name in ("add", "and", "or", "xor", "sqrt", "log", "tanh", "floor", "ceil")},
}
# For each dtype: the degrees of the two polynomials of `erf`, and where it reaches 1.
_ERF = {DType.F32: (6, 8, 4.0), DType.F64: (11, 22, 6.0)}


def _divide(a: HloValue, b: HloValue) -> tuple[HloValue, HloValue]:
    """Python's `divmod`."""
    if not a.dtype.is_float:
        return floor_divide(a, b)
    h, rest = a.h, a.map("remainder", b)
    whole = (a - rest) / b
    wraps = (rest.map("abs") > 0) & ((rest < 0) ^ (b < 0))
    whole = h.select(wraps, whole - 1, whole).map("round_nearest_even")
    return h.select(b.equals(0), a / b, whole), h.select(wraps, rest + b, rest)


def _power(base: HloValue, exponent: HloValue) -> HloValue:
    """XLA's power of integers reads only the low bits of the exponent, so those are raised by squaring here."""
    if base.dtype.is_float:
        return base.map("power", exponent)
    h, bits = base.h, 8 * base.dtype.bytes - base.dtype.is_signed

    def step(rest: HloValue, factor: HloValue, result: HloValue) -> list[HloValue]:
        result = h.select((rest & 1).differs(0), result * factor, result)
        return [rest.map("shift_right_logical", 1) if rest.known is None else rest / 2, factor * factor, result]

    state = [exponent, base, base * 0 + 1]
    if exponent.known is not None:
        for _ in range(min(bits, max(exponent.known, 0).bit_length())):
            state = step(*state)
        return state[2]
    # Unrolled, each step would read the one before twice, and XLA's fusion would take exponential time over that.
    shape = (base + exponent).shape
    state = [x.broadcast(shape) for x in (exponent.map("maximum", 0), *state[1:])]
    return h.loop(state, lambda rest, *_: rest.reduce("max", range(len(shape))) > 0, step)[2]


def _ordered_bits(x: HloValue) -> HloValue:
    """It looks only at the bits, as a target may flush the smallest floats to zero in a comparison."""
    alike = DType.I64 if x.dtype is DType.F64 else DType.I32
    bits = x.bitcast(alike)
    magnitude = bits & alike.limits[1]
    signed = x.h.select(bits < 0, magnitude.map("negate"), magnitude)
    return x.h.select(x.differs(x), alike.limits[1], signed).to(DType.I64)


def _power_of_two(exponent: HloValue) -> HloValue:
    alike, bias, fraction = (DType.I64, 1023, 52) if exponent.dtype is DType.F64 else (DType.I32, 127, 23)
    return (exponent.to(alike) + bias).map("shift_left", fraction).bitcast(exponent.dtype)


def _mix(z: HloValue) -> HloValue:
    z = z + 0x9E3779B97F4A7C15
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        z = z ^ z.map("shift_right_logical", shift)
        z = z * factor if factor > 1 else z
    return z


@functools.cache
def _erf_coefficients(dtype: DType) -> tuple[list[float], list[float]]:
    """Interpolates `erf(x) / x` in `x * x` up to 1, and `erfc(x) * exp(x * x)` in `1 / x` from there on.

    Each polynomial's variable is scaled to lie between -1 and 1.
    """
    near, far, end = _ERF[dtype]

    def fit(function: Callable[[float], float], degree: int, low: float) -> list[float]:
        points = chebyshev.chebpts1(degree + 1)
        values = [function(low + (point + 1) * (1 - low) / 2) for point in points]
        return [float(c) for c in np.linalg.solve(np.vander(points, increasing=True), values)]

    return (
        fit(lambda square: math.erf(square**0.5) / square**0.5, near, 0),
        fit(lambda inverse: math.erfc(1 / inverse) * math.exp(inverse**-2), far, 1 / end),
    )


def _polynomial(coefficients: Sequence[float], x: HloValue, low: float) -> HloValue:
    scaled = x * (2 / (1 - low)) - (1 + low) / (1 - low)
    first = scaled * coefficients[-1] + coefficients[-2]
    return functools.reduce(lambda total, c: total * scaled + c, coefficients[-3::-1], first)


def _erf(x: HloValue) -> HloValue:
    """StableHLO has no op for it."""
    h, (near, far), end = x.h, _erf_coefficients(x.dtype), _ERF[x.dtype][2]
    size, one = x.map("abs").map("minimum", end), x.h.constant(1, x.dtype)
    square = size * size
    tail = one - square.map("negate").map("exponential") * _polynomial(far, one / size, 1 / end)
    return h.select(size < 1, x * _polynomial(near, square, 0), tail * x.map("sign"))


_COMPOSED: dict[str, Callable[..., HloValue]] = {
    "floordiv": lambda a, b: _divide(a, b)[0],
    "mod": lambda a, b: _divide(a, b)[1],
    "pow": _power,
    "neg": lambda x: x.map("negate"),
    "abs": lambda x: x.map("abs") if x.dtype.is_signed else x,
    "shift_right": lambda x, n: x.map("shift_right_arithmetic" if x.dtype.is_signed else "shift_right_logical", n),
    "ordered_bits": _ordered_bits,
    "power_of_two": _power_of_two,
    "mix": _mix,
    "erf": _erf,
}


def apply(name: str, operands: Sequence[HloValue], dtype: DType, result: DType) -> HloValue:
    """Emits a function whose operands, a condition aside, are to be taken as `dtype`."""
    h = operands[0].h
    if name == "convert":
        return operands[0].to(result)
    if name == "where":
        return h.select(operands[0], operands[1].to(dtype), operands[2].to(dtype))
    if scalars.FUNCTIONS[name].gives_bool:
        # A scalar is rounded as the tensor was, so that `x == 0.1` finds what `0.1` was stored as.
        return h.compare(name, *(x.to(dtype).to(DType.U8 if dtype is DType.BOOL else dtype.working) for x in operands))
    values = [x.to(dtype.working) for x in operands]
    if name in ("floor", "ceil", "round") and not dtype.is_float:
        return values[0]
    return (h.elementwise(_OPS[name], *values) if name in _OPS else _COMPOSED[name](*values)).to(result)
