"""Branch-free f32 functions, and conversions of narrow floats, for scalars and vectors alike.

The coefficients are minimax fits. Each function is within a few units in the last place, and is
right at infinities and NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.mlir import constant
from shapescript.dialect.scalars import compare, op, select
from shapescript.lowering.kernel import approximations
from shapescript.lowering.native import code
from shapescript.lowering.native.code import integer, lanes_of, multiply_add, vector_of

_LN2_HIGH = 0.693359375  # so few bits that a multiple of it is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROOT_HALF = 0x3F3504F3  # the bits of sqrt(1/2)
_EXP = (0.5, 0.166665767, 0.0416664643, 0.00836322707, 0.00139337132)  # (exp(r) - 1 - r) / r^2


def with_number(name: str, x: ir.Value, number: float) -> ir.Value:
    return op(f"arith.{name}", x, constant(number, x.type))


def converted(name: str, x: ir.Value, element: ir.Type) -> ir.Value:
    return op(f"arith.{name}", x, to=vector_of(element, lanes_of(x)))


def _bits(x: ir.Value) -> ir.Value:
    return converted("bitcast", x, integer(32))


def _float(bits: ir.Value) -> ir.Value:
    return converted("bitcast", bits, ir.F32Type.get())


def at_most(x: ir.Value, bound: float) -> ir.Value:
    """One instruction, and it keeps NaN."""
    return select(compare("ogt", x, bound), bound, x)


def polynomial(coefficients: Sequence[float], x: ir.Value) -> ir.Value:
    result = constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, constant(coefficient, x.type))
    return result


def _saturating(x: ir.Value, limit: float, above: Sequence[float], below: Sequence[float]) -> ir.Value:
    square = at_most(op("arith.mulf", x, x), limit * limit)
    result = at_most(op("arith.divf", op("arith.mulf", x, polynomial(above, square)), polynomial(below, square)), 1)
    return select(compare("olt", result, -1), -1, result)


def _reduced_exp(x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """`(n, q)` such that `exp(x) = 2^n * (1 + q)`."""
    magic = 1.5 * 2**23  # Adding it rounds to a whole number, which is then in the low bits.
    shifted = multiply_add(x, constant(1 / math.log(2), x.type), constant(magic, x.type))
    whole = with_number("subf", shifted, magic)
    r = multiply_add(whole, constant(-_LN2_LOW, x.type), multiply_add(whole, constant(-_LN2_HIGH, x.type), x))
    return with_number("subi", _bits(shifted), 0x4B400000), multiply_add(op("arith.mulf", r, r), polynomial(_EXP, r), r)


def _scaled(q: ir.Value, exponent: ir.Value) -> ir.Value:
    """`(1 + q) * 2^exponent`, in two steps so that it can end as a subnormal or an infinity."""
    biased = with_number("addi", exponent, 2 * 127)
    half = with_number("shrui", biased, 1)
    first, second = (_float(with_number("shli", part, 23)) for part in (half, op("arith.subi", biased, half)))
    return op("arith.mulf", multiply_add(q, first, first), second)


def _ldexp(q: ir.Value, exponent: ir.Value) -> ir.Value:
    return code.intrinsic("llvm.ldexp", q.type, [with_number("addf", q, 1), exponent])


def exp(x: ir.Value, by_ldexp: bool = False) -> ir.Value:
    vanishes = compare("olt", x, -104)  # These lanes compute exp(0): an underflow is slow on some CPUs.
    exponent, q = _reduced_exp(select(vanishes, 0, at_most(x, 89)))
    return select(vanishes, 0, (_ldexp if by_ldexp else _scaled)(q, exponent))


def expm1(x: ir.Value) -> ir.Value:
    exponent, q = _reduced_exp(select(compare("olt", x, -20), -20, at_most(x, 89)))
    return select(compare("eq", exponent, 0), q, with_number("subf", _scaled(q, exponent), 1))


def _reduced_log(x: ir.Value, element: ir.Type, terms: int) -> tuple[ir.Value, ir.Value]:
    """`(n, log(m))` in the type `element`, such that a positive and finite `x` is `2^n * m`."""
    is_subnormal = compare("olt", x, 2.0**-126)
    bits = with_number("subi", _bits(select(is_subnormal, with_number("mulf", x, 2.0**23), x)), _ROOT_HALF)
    exponent = converted("sitofp", with_number("shrsi", bits, 23), element)
    m = _float(with_number("addi", with_number("andi", bits, 0x7FFFFF), _ROOT_HALF))
    m = m if mlir.width(element) == 32 else converted("extf", m, element)
    # log(m) = 2 atanh(s), and s is small, so that series converges quickly.
    s = op("arith.divf", with_number("subf", m, 1), with_number("addf", m, 1))
    series = op("arith.mulf", s, polynomial([2 / (2 * k + 1) for k in range(terms)], op("arith.mulf", s, s)))
    return select(is_subnormal, with_number("subf", exponent, 23), exponent), series


def log(x: ir.Value) -> ir.Value:
    exponent, series = _reduced_log(x, ir.F32Type.get(), terms=5)
    result = multiply_add(
        exponent, constant(_LN2_HIGH, x.type), multiply_add(exponent, constant(_LN2_LOW, x.type), series)
    )
    result = select(compare("oeq", x, math.inf), math.inf, select(compare("oeq", x, 0), -math.inf, result))
    return select(compare("ult", x, 0), math.nan, result)


def log1p(x: ir.Value) -> ir.Value:
    """The factor makes up for what rounding `1 + x` lost."""
    total = with_number("addf", x, 1)
    corrected = op("arith.mulf", log(total), op("arith.divf", x, with_number("subf", total, 1)))
    return select(op("arith.ori", compare("oeq", total, 1), compare("oeq", x, math.inf)), x, corrected)


def _power(x: ir.Value, y: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The logarithm is taken in f64, as the exponential magnifies its error."""
    exponent, series = _reduced_log(x, ir.F64Type.get(), terms=7)
    logarithm = multiply_add(exponent, constant(math.log(2), series.type), series)
    wide = op("arith.mulf", converted("extf", y, ir.F64Type.get()), logarithm)
    high = converted("truncf", wide, ir.F32Type.get())
    low = converted("truncf", op("arith.subf", wide, converted("extf", high, ir.F64Type.get())), ir.F32Type.get())
    is_odd = op("arith.ori", compare("ule", x, 0), compare("uge", op("math.absf", high), 87))
    result = exp(high)
    return multiply_add(result, low, result), op("arith.ori", is_odd, compare("oeq", x, math.inf))


def _sine(quarter_turns: int, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """`sin(x + quarter_turns * pi / 2)`. It is reduced in f64."""
    wide, magic = converted("extf", x, ir.F64Type.get()), 1.5 * 2**52
    shifted = multiply_add(wide, constant(2 / math.pi, wide.type), constant(magic, wide.type))
    for part in (1.57079632673412561417, 6.07710050650619224932e-11):  # pi / 2, the first part in 33 bits
        wide = multiply_add(with_number("subf", shifted, magic), constant(-part, wide.type), wide)
    r = converted("truncf", wide, ir.F32Type.get())
    square = op("arith.mulf", r, r)
    even, odd = ([(-1) ** (k // 2) / math.factorial(k) for k in range(first, 11, 2)] for first in (0, 1))
    quadrant = with_number(
        "addi", converted("trunci", converted("bitcast", shifted, integer(64)), integer(32)), quarter_turns
    )
    size = select(
        compare("eq", with_number("andi", quadrant, 1), 0),
        op("arith.mulf", r, polynomial(odd, square)),
        polynomial(even, square),
    )
    result = _float(op("arith.xori", _bits(size), with_number("shli", with_number("andi", quadrant, 2), 30)))
    return result, compare("ogt", op("math.absf", x), 1e5)


# Each gives its result, and the lanes that are beyond it and must go to libm.
PARTIAL_F32_FUNCTIONS: dict[str, Callable[..., tuple[ir.Value, ir.Value]]] = {
    "math.sin": partial(_sine, 0),
    "math.cos": partial(_sine, 1),
    "math.powf": _power,
}
F32_FUNCTIONS: dict[str, Callable[[ir.Value], ir.Value]] = {
    "math.exp": exp,
    "math.expm1": expm1,
    "math.log": log,
    "math.log1p": log1p,
    "math.erf": lambda x: _saturating(x, *approximations.ERF),
    "math.tanh": lambda x: _saturating(x, *approximations.TANH),
}


def _clamped(x: ir.Value, low: float, high: float) -> ir.Value:
    """Two instructions on NEON, which keep NaN."""
    return with_number("minimumf", with_number("maximumf", x, low), high)


def _neon_exp(x: ir.Value) -> ir.Value:
    """Arm's cores underflow at full speed, so no lane need be kept from it. The exponential of -104 rounds to 0."""
    exponent, q = _reduced_exp(_clamped(x, -104, 89))
    return _scaled(q, exponent)


def _neon_saturating(x: ir.Value, limit: float, above: Sequence[float], below: Sequence[float]) -> ir.Value:
    square = with_number("minimumf", op("arith.mulf", x, x), limit * limit)
    ratio = op("arith.divf", op("arith.mulf", x, polynomial(above, square)), polynomial(below, square))
    return _clamped(ratio, -1, 1)


# These take the place of the others on a CPU that `has_nan_extremes`, where a bound needs no comparison and select.
NEON_F32_FUNCTIONS: dict[str, Callable[[ir.Value], ir.Value]] = {
    "math.exp": _neon_exp,
    "math.erf": lambda x: _neon_saturating(x, *approximations.ERF),
    "math.tanh": lambda x: _neon_saturating(x, *approximations.TANH),
}


def widen(bits: ir.Value, narrow: ir.Type, in_hardware: bool) -> ir.Value:
    """An f32 from the 16 bits of an f16 or a bf16."""
    wide = converted("extui", bits, integer(32))
    if isinstance(narrow, ir.BF16Type):
        return _float(with_number("shli", wide, 16))
    if in_hardware:
        return converted("extf", converted("bitcast", bits, narrow), ir.F32Type.get())
    magnitude = with_number("shli", with_number("andi", wide, 0x7FFF), 13)
    finite = _bits(with_number("mulf", _float(magnitude), 2.0**112))  # Scaling mends the bias, of subnormals too.
    result = select(compare("uge", magnitude, 0x7C00 << 13), with_number("ori", magnitude, 0x7F800000), finite)
    return _float(op("arith.ori", result, with_number("shli", with_number("andi", wide, 0x8000), 16)))


def narrow(x: ir.Value, target: ir.Type, in_hardware: bool) -> ir.Value:
    """The bits of the nearest f16 or bf16, with ties to even."""

    def rounded(bits: ir.Value, dropped: int) -> ir.Value:
        odd = with_number("andi", with_number("shrui", bits, dropped), 1)
        return with_number("shrui", op("arith.addi", with_number("addi", bits, (1 << dropped - 1) - 1), odd), dropped)

    is_nan = compare("uno", x, x)
    if isinstance(target, ir.BF16Type):
        return converted("trunci", select(is_nan, 0x7FC0, rounded(_bits(x), 16)), integer(16))
    if in_hardware:
        return converted("bitcast", converted("truncf", x, target), integer(16))
    size = op("math.absf", x)
    subnormal = with_number(
        "subi", _bits(with_number("addf", size, 0.5)), 0x3F000000
    )  # The addition does the rounding.
    result = select(compare("olt", size, 2.0**-14), subnormal, rounded(with_number("subi", _bits(size), 112 << 23), 13))
    result = select(is_nan, 0x7E00, select(compare("oge", size, 65520), 0x7C00, result))
    return converted(
        "trunci", op("arith.ori", result, with_number("andi", with_number("shrui", _bits(x), 16), 0x8000)), integer(16)
    )
