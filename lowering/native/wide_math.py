"""Branch-free f64 functions that libmvec lacks before glibc 2.35. Each is within a few units in the last place."""

from __future__ import annotations

import math
from collections.abc import Callable

from torch_mlir import ir

from shapescript.dialect.mlir import constant
from shapescript.dialect.scalars import compare, op, select
from shapescript.lowering.native.code import integer, multiply_add
from shapescript.lowering.native.vector_math import at_most, converted, polynomial, with_number

_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # A multiple of the first is exact.
_FRACTION_BITS, _BIAS = 52, 1023
_MAGIC = 1.5 * 2**52  # Adding it rounds to a whole number, which is then in the low bits.
_ROOT_HALF = 0x3FE6A09E667F3BCD  # the bits of sqrt(1/2)
# Chebyshev fits of erf(x) / x in x², up to 1, and of erfc(x) exp(x²) in (x - 2) / (x + 2), from 1 to 6
_ERF = (
    *(1.1283791670955126, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777),
    *(0.0052239776071164225, -0.0008548325975389692, 0.00012055294904839707, -1.492473690741966e-05),
    *(1.6447424703317362e-06, -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10),
)
_SCALED_ERFC = (
    *(0.25539567631050575, -0.4271858474139579, 0.24165819424246987, -0.07897858101585253),
    *(0.00373289240349224, 0.006997461747753573, -0.0008471431980760424, -0.0009819773208131022),
    *(4.3554202452705896e-05, 0.00017436697232946864, 2.754312818566672e-05, -2.7647305443610053e-05),
    *(-1.4067532694582058e-05, 1.820143195975009e-06, 3.917059299925389e-06),
)


def _bits(x: ir.Value) -> ir.Value:
    return converted("bitcast", x, integer())


def _float(bits: ir.Value) -> ir.Value:
    return converted("bitcast", bits, ir.F64Type.get())


def _with_sign_of(x: ir.Value, size: ir.Value) -> ir.Value:
    return op("llvm.intr.copysign", size, x)


def _reduced_exp(x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """`(h, q)` such that `exp(x) = 2 * h * (1 + q)`, where `h` is a power of two. `x` is from -700 to 710."""
    shifted = multiply_add(x, constant(1 / math.log(2), x.type), constant(_MAGIC, x.type))
    whole = with_number("subf", shifted, _MAGIC)
    r = multiply_add(whole, constant(-_LN2_LOW, x.type), multiply_add(whole, constant(-_LN2_HIGH, x.type), x))
    half = _float(with_number("shli", with_number("addi", _bits(shifted), _BIAS - 1), _FRACTION_BITS))
    series = polynomial([1 / math.factorial(k) for k in range(2, 14)], r)
    return half, multiply_add(op("arith.mulf", r, r), series, r)


def expm1(x: ir.Value) -> ir.Value:
    half, q = _reduced_exp(select(compare("olt", x, -40), -40, at_most(x, 710)))
    result = with_number("mulf", multiply_add(half, q, with_number("subf", half, 0.5)), 2)
    return select(compare("olt", op("math.absf", x), 2.0**-54), x, result)


def tanh(x: ir.Value) -> ir.Value:
    grown = expm1(with_number("mulf", at_most(op("math.absf", x), 20), 2))
    return _with_sign_of(x, op("arith.divf", grown, with_number("addf", grown, 2)))


def erf(x: ir.Value) -> ir.Value:
    size = at_most(op("math.absf", x), 6)
    square = op("arith.mulf", size, size)
    half, q = _reduced_exp(op("arith.negf", square))
    mapped = op("arith.divf", with_number("subf", size, 2), with_number("addf", size, 2))
    rest = op("arith.mulf", multiply_add(half, q, half), polynomial(_SCALED_ERFC, mapped))
    far = multiply_add(rest, constant(-2, x.type), constant(1, x.type))
    return _with_sign_of(x, select(compare("olt", size, 1), op("arith.mulf", size, polynomial(_ERF, square)), far))


def log1p(x: ir.Value) -> ir.Value:
    """With `1 + x = 2^n * m`, log(m) is 2 atanh(s). One more term makes up for what rounding `1 + x` lost."""
    total = with_number("addf", x, 1)
    bits = with_number("subi", _bits(total), _ROOT_HALF)
    n = converted(
        "sitofp", converted("trunci", with_number("shrsi", bits, _FRACTION_BITS), integer(32)), ir.F64Type.get()
    )
    m = _float(with_number("addi", with_number("andi", bits, (1 << _FRACTION_BITS) - 1), _ROOT_HALF))
    s = op("arith.divf", with_number("subf", m, 1), with_number("addf", m, 1))
    lost = op("arith.divf", op("arith.subf", x, with_number("subf", total, 1)), total)
    series = multiply_add(s, polynomial([2 / (2 * k + 1) for k in range(11)], op("arith.mulf", s, s)), lost)
    result = multiply_add(n, constant(_LN2_HIGH, x.type), multiply_add(n, constant(_LN2_LOW, x.type), series))
    result = select(compare("oeq", total, 0), -math.inf, select(compare("ult", total, 0), math.nan, result))
    return select(op("arith.ori", compare("oeq", total, 1), compare("oeq", x, math.inf)), x, result)


F64_FUNCTIONS: dict[str, Callable[[ir.Value], ir.Value]] = {
    "math.expm1": expm1,
    "math.log1p": log1p,
    "math.erf": erf,
    "math.tanh": tanh,
}
