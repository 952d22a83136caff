"""Triton source that is written by hand: the functions that kernels call, and the module around a kernel."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence

from shapescript.lowering.cuda.alignment import VECTOR_BYTES
from shapescript.lowering.kernel import approximations
from shapescript.runtime.abi import LAUNCH_PARAMETERS, TritonKernel

_IMPORTS = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice"
# Triton's own maximum and minimum would drop NaN.
COMBINERS = {"mul": "_multiply", "max": "_greater", "min": "_lesser"}


def _instruction(ptx: str, result: str = "f") -> str:
    return f'return tl.inline_asm_elementwise("{ptx}", "={result},f", [x], tl.float32, True, 1)'


def _saturating(fit: approximations.Saturating, otherwise: str) -> str:
    """The body of a function that takes the fit for f32, and `otherwise` for f64."""

    def polynomial(coefficients: Sequence[float]) -> str:
        *rest, leading = (f"tl.full([], {c!r}, tl.float32)" for c in coefficients)
        return functools.reduce(lambda inner, c: f"tl.fma({inner}, s, {c})", reversed(rest), leading)

    return f"""
if x.dtype == tl.float32:
    s = tl.minimum(x * x, {fit.limit**2})
    above = {polynomial(fit.above)}
    below = {polynomial(fit.below)}
    return _greater(_lesser(x * above * _reciprocal(below), 1.0), -1.0)
else:
    return {otherwise}"""


_FUNCTIONS = {
    # The interpreter has neither libdevice nor PTX, so it has its own versions of the first five.
    "_exp(x)": "return libdevice.exp(x)",  # Triton's own loses a bit each time that x doubles.
    "_flushed_exp2(x)": _instruction("ex2.approx.ftz.f32 $0, $1;"),
    "_reciprocal(x)": _instruction("rcp.approx.ftz.f32 $0, $1;"),
    # The upper of two packed bf16 values, above a zero, is that value as an f32.
    "_as_bf16(x)": _instruction("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"),
    "_as_tf32(x)": _instruction("cvt.rna.tf32.f32 $0, $1;", "r"),
    # Three bf16 values that add up to an f32 exactly. The first is cut and not rounded, so that it cannot overflow.
    "_parts(x)": """
high = (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
middle = (x - high).to(tl.bfloat16)
return high.to(tl.bfloat16), middle, (x - high - middle.to(tl.float32)).to(tl.bfloat16)""",
    # The three products that are left out are below f32's own rounding. The small ones are NaN wherever an operand is
    # infinite, and the large one then has the answer. Tensor cores round towards zero, so the caller adds the steps.
    "_dot_in_parts(a, b)": """
a0, a1, a2 = _parts(a)
b0, b1, b2 = _parts(b)
small = tl.dot(a0, b1, tl.dot(a1, b0, tl.dot(a1, b1, tl.dot(a0, b2, tl.dot(a2, b0)))))
return tl.dot(a0, b0, tl.where(small == small, small, 0.0))""",
    # The least and the greatest of some elements, of which there is at least one.
    "_extremes(x, start, stop, WORKING: tl.constexpr)": """
lanes, rest = tl.arange(0, 1024), (stop - start).to(tl.int64)
least = tl.load(x + start + tl.minimum(lanes, tl.minimum(rest, 1024).to(tl.int32) - 1)).to(WORKING)
greatest = least
for first in range(1024, rest, 1024):
    value = tl.load(x + start + first + tl.minimum(lanes, tl.minimum(rest - first, 1024).to(tl.int32) - 1)).to(WORKING)
    least, greatest = _lesser(least, value), _greater(greatest, value)
return tl.reduce(least, 0, _lesser), tl.reduce(greatest, 0, _greater)""",
    "_multiply(a, b)": "return a * b",
    "_greater(a, b)": "return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "_lesser(a, b)": "return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "_add_exactly(total, lost, x)": """
term = x - lost
new = total + term
error = (new - total) - term
return new, tl.where(error - error == 0, error, 0.0)""",
    "_floor_divide(a, b)": """
a, b = tl.cast(a, tl.int64), tl.cast(b, tl.int64)
rest = a % b
return a // b - ((rest != 0) & ((rest < 0) != (b < 0))).to(tl.int64)""",
    "_divide(a, b)": """
if a.dtype == tl.float32:
    return tl.div_rn(a, b)
else:
    return a / b""",
    "_sqrt(x)": """
if x.dtype == tl.float32:
    return tl.sqrt_rn(x)
else:
    return tl.sqrt(x)""",
    "_remainder(a, b)": """
x, y = tl.abs(a).to(tl.float64), tl.abs(b).to(tl.float64)
rest = tl.fma(0.0 - tl.floor(x / y), y, x)
rest = tl.where(x < y, x, tl.where(rest < 0, rest + y, rest)).to(a.dtype)
return tl.where(a < 0, rest * -1.0, rest)""",
    "_roundeven(x)": """
low = tl.floor(x)
rest = x - low
is_odd = tl.floor(low * 0.5) * 2.0 != low
return tl.where((rest > 0.5) | ((rest == 0.5) & is_odd), low + 1.0, low)""",
    "_expm1(x)": """
series = x * 0.0 + 1.0
for k in tl.static_range(14 if x.dtype == tl.float64 else 8, 1, -1):
    series = 1.0 + series * x / k
return tl.where(tl.abs(x) < 0.35, x * series, _exp(x) - 1.0)""",
    "_log1p(x)": """
total = 1.0 + x
return tl.where((total == 1.0) | ((total == x) & (x * 0.5 == x) & (x > 0)), x, tl.log(total) * (x / (total - 1.0)))""",
    "_erf(x)": _saturating(approximations.ERF, "tl.erf(x)"),
    "_tanh(x)": _saturating(approximations.TANH, "_exact_tanh(x)"),
    "_exact_tanh(x)": """
e = _expm1(tl.abs(x) * -2.0)
size = (0.0 - e) / (e + 2.0)
return tl.where(x < 0, size * -1.0, size)""",
    # `exp` for the terms of a sum that has a term of 1, so that subnormal results may be flushed.
    "_weight(x)": """
if x.dtype == tl.float32:
    return _flushed_exp2(x * 1.4426950408889634)
else:
    return tl.exp(x)""",
    "_power(a, b)": """
x, y = a.to(tl.float64), b.to(tl.float64)
size = tl.where((y == 0) | (tl.abs(x) == 1.0) & (y == y) | (x == 1.0), 1.0, tl.exp(y * tl.log(tl.abs(x))))
is_whole = tl.floor(y) == y
is_odd = is_whole & (tl.floor(y * 0.5) * 2.0 != y)
is_negative = (x < 0) | (1.0 / x < 0)
signed = tl.where(is_negative & is_odd, size * -1.0, size)
return tl.where((x < 0) & (x * 0.5 != x) & ~is_whole, tl.log(x), signed).to(a.dtype)""",
}


def indented(body: str) -> list[str]:
    return [f"    {line}" for line in body.splitlines() if line]


def functions_for(text: str) -> list[str]:
    """The definitions of the functions that `text` calls, directly or not."""
    definitions = {
        head.partition("(")[0]: "\n".join(["@triton.jit", f"def {head}:", *indented(body)])
        for head, body in _FUNCTIONS.items()
    }
    found: dict[str, str] = {}
    while missing := [name for name in definitions if name not in found and re.search(rf"\b{name}\b", text)]:
        found |= {name: definitions[name] for name in missing}
        text = "\n".join(found.values())
    return list(found.values())


def triton_module(own: Mapping[str, str], lines: Sequence[str], multiples: Sequence[int] = ()) -> TritonKernel:
    parameters = {**own, **LAUNCH_PARAMETERS}
    main = "\n".join(["@triton.jit", f"def kernel({', '.join(parameters)}):", *lines])
    source = "\n\n\n".join([_IMPORTS, *functions_for(main), main]) + "\n"
    known = [*(multiples or [1] * len(own)), *(VECTOR_BYTES if "scratch" in name else 1 for name in LAUNCH_PARAMETERS)]
    return TritonKernel(source, tuple(parameters.values()), tuple(known))
