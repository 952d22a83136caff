"""Arithmetic on floats, and conversions. An `.approx` function is computed as exactly as NumPy can."""

import numpy as np

from ptx.decoding import instruction
from ptx.formats import DTYPES, FLOAT, INTEGER, TF32_BITS

_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_SCALAR = f"{INTEGER}|f32|f64|b?f16"


def _fused(a, b, c):
    """`a * b + c`, in a wider dtype."""
    if a.dtype == np.float32:
        return a.astype("f8") * b + c
    # No dtype holds the product of two f64 values, but a long double holds those of their halves.
    a1, b1 = ((x.view("u8") >> 27 << 27).view("f8").astype("g") for x in (a, b))
    a2, b2 = a - a1, b - b1
    exact = (a1 * b1 + c) + (a1 * b2 + a2 * b1) + a2 * b2
    return np.where(np.isfinite(exact) & (exact != 0), exact, a.astype("g") * b + c)


_FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": _fused,
    "neg": np.negative,
    "abs": np.abs,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "min": np.fmin,
    "max": np.fmax,
    "min.NaN": np.minimum,
    "max.NaN": np.maximum,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


def flushed(x):
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x)


def _rounded(wide, dtype, mode):
    nearest = wide.astype(dtype)
    if mode not in ("rz", "rm", "rp"):
        return nearest
    towards = {"rz": 0, "rm": -np.inf, "rp": np.inf}[mode]
    overshoots = np.abs(nearest) > np.abs(wide) if mode == "rz" else nearest > wide if mode == "rm" else nearest < wide
    return np.where(overshoots, np.nextafter(nearest, dtype.type(towards)), nearest)


def _saturated(x):
    return np.fmin(np.fmax(x, 0), 1)


@instruction(f"(function={'|'.join(_FUNCTIONS)})(.(rn|approx|full))?(ftz=.ftz)?(sat=.sat)?.(type_={FLOAT})")
@instruction("(function=add|sub|mul|fma).(mode=rz|rm|rp)(ftz=.ftz)?.(type_=f32|f64)")
def compute(block, result, *operands, function, ftz, type_, mode=None, sat=None):
    values = [block.read(operand, type_) for operand in operands]
    values = list(map(flushed, values)) if ftz else values
    dtype = values[0].dtype
    if mode and function != "fma":
        values = [value.astype("g") for value in values]
    value = _rounded(_FUNCTIONS[function](*values), dtype, mode)
    value = flushed(value) if ftz else value
    block.write(result, _saturated(value) if sat else value, type_)


@instruction(f"cvt.(target={INTEGER}).(source={INTEGER})")
def resize(block, result, a, target, source):
    block.write(result, block.read(a, source), target)


@instruction(f"cvt.(mode=r[nzmp]i)(ftz=.ftz)?.(target={INTEGER}).(source=f32|f64|b?f16)")
def to_integer(block, result, a, mode, ftz, target, source):
    """It saturates. NaN gives 0, but only the sign bit if either type has 64 bits."""
    x, limits = block.read(a, source), np.iinfo(DTYPES[target])
    x = _TO_WHOLE[mode](flushed(x) if ftz else x).astype("g")
    not_a_number = (limits.min or limits.max // 2 + 1) if "64" in target + source else 0
    block.write(result, np.where(np.isnan(x), not_a_number, np.clip(x, limits.min, limits.max)), target)


@instruction(f"cvt(.(mode=rn|r[nzmp]i))?(ftz=.ftz)?(sat=.sat)?.(target=f32|f64|b?f16).(source={_SCALAR})")
@instruction(f"cvt.(mode=rz|rm|rp).(target=f32|f64|f16).(source={_SCALAR})")
def to_float(block, result, a, mode, target, source, ftz=None, sat=None):
    x = block.read(a, source)
    x = flushed(x) if ftz else x
    if mode in _TO_WHOLE:
        x = _TO_WHOLE[mode](x)
    elif mode not in (None, "rn"):
        x = _rounded(x.astype("g"), DTYPES[target], mode)
    block.write(result, _saturated(x) if sat else x, target)


@instruction("cvt.rn.(target=b?f16x2).f32")
def to_pair(block, result, high, low, target):
    block.write(result, np.stack([block.read(low, "f32"), block.read(high, "f32")], 1).ravel(), target)


@instruction("cvt.rna.tf32.f32")
def to_tf32(block, result, a):
    """Ties go away from zero."""
    bits = block.read(a, "b32")
    block.write(result, np.where(np.isnan(bits.view("f4")), 0x7FFFFFFF, bits + 0x1000) & TF32_BITS, "b32")
