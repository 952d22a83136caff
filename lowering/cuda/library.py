"""Triton source that is written by hand: the functions that printed kernels call, and the primitives' bodies."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from shapescript.lowering import fits
from shapescript.lowering.cuda.spelling import pointer_type, type_name
from shapescript.lowering.intrinsics import COMPACTION_BLOCK
from shapescript.lowering.kernels import STRIP, Primitive, Report


def _instruction(ptx: str) -> str:
    return f'return tl.inline_asm_elementwise("{ptx}", "=f,f", [x], tl.float32, True, 1)'


def _saturating(fit: fits.Saturating, otherwise: str) -> str:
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
    # The interpreter has neither libdevice nor PTX, so it has its own versions of the first four.
    "_exp(x)": "return libdevice.exp(x)",  # Triton's own loses a bit each time that x doubles.
    "_flushed_exp2(x)": _instruction("ex2.approx.ftz.f32 $0, $1;"),
    "_reciprocal(x)": _instruction("rcp.approx.ftz.f32 $0, $1;"),
    # The upper of two packed bf16 values, above a zero, is that value as an f32.
    "_as_bf16(x)": _instruction("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"),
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
    "_erf(x)": _saturating(fits.ERF, "tl.erf(x)"),
    "_tanh(x)": _saturating(fits.TANH, "_exact_tanh(x)"),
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

_EACH_TILE = "for each in range(tl.program_id(0), tiles, tl.num_programs(0)):\n    tile = tl.cast(each, tl.int64)\n"
_PRIMITIVES = {
    "scan": (
        "source:T result:T outer length inner",
        f"""
    if inner == 1:
        total = tl.zeros([], WIDE)
        for first in range(0, length, 1024):
            at = first + tl.arange(0, 1024)
            run = tl.load(source + tile * length + at, mask=at < length, other=0).to(WIDE)
            tl.store(result + tile * length + at, (total + tl.cumsum(run, 0)).to(ELEMENT), mask=at < length)
            total += tl.sum(run, 0)
    else:
        strips = (inner + {STRIP - 1}) // {STRIP}
        column = (tile % strips * {STRIP} + tl.arange(0, {STRIP}))[None, :]
        carried = tl.zeros([1, {STRIP}], WIDE)
        for first in range(0, length, 32):
            row = (first + tl.arange(0, 32))[:, None]
            place, live = (tile // strips * length + row) * inner + column, (row < length) & (column < inner)
            x = tl.load(source + place, mask=live, other=0).to(WIDE)
            tl.store(result + place, (carried + tl.cumsum(x, 0)).to(ELEMENT), mask=live)
            carried += tl.sum(x, 0)[None, :]""",
    ),
    # Sixteen rows at a time. Those with one id are added up first, and written by the first of them.
    "scatter": (
        "target:T ids:i64 rows:T height count width",
        f"""
    column, lane = (tile * {STRIP} + tl.arange(0, {STRIP}))[None, :], tl.arange(0, 16)
    for first in range(0, count, 16):
        k = first + lane
        row = tl.load(ids + k, mask=k < count, other=-1)
        x = tl.load(rows + k[:, None] * width + column, mask=(k < count)[:, None] & (column < width), other=0)
        is_alike = row[:, None] == row[None, :]
        is_first = tl.min(tl.where(is_alike, lane[None, :], 16), 1) == lane
        added = tl.sum(tl.where(is_alike[:, :, None], x[None, :, :], 0), 1)
        place = target + row[:, None] * width + column
        live = (is_first & (row >= 0) & (row < height))[:, None] & (column < width)
        tl.store(place, (tl.load(place, mask=live, other=0) + added).to(ELEMENT), mask=live)
        tl.debug_barrier()""",
    ),
    # A merge sort. Each round, an element finds its place by a binary search in the neighbouring run.
    "sort": (
        "keys:i64 result:i64 rows length needed",
        """
    row, out = keys + tile * length, result + tile * length
    spare = (scratch + tl.program_id(0).to(tl.int64) * scratch_bytes).to(tl.pointer_type(tl.int64))
    for first in range(0, length, 256):
        at = first + tl.arange(0, 256).to(tl.int64)
        tl.store(out + at, at, mask=at < length)
    run = tl.full([], 1, tl.int64)
    while run < length:
        tl.debug_barrier()
        for first in range(0, length, 256):
            at = first + tl.arange(0, 256).to(tl.int64)
            own = tl.load(out + at, mask=at < length, other=0)
            key, is_right = tl.load(row + own), at // run % 2 == 1
            other = tl.minimum((at // run ^ 1) * run, length)
            size = tl.minimum(other + run, length) - other
            before, step = tl.zeros([256], tl.int64), run
            while step > 0:
                exists = (before + step <= size) & (at < length)
                theirs = tl.load(row + tl.load(out + other + before + step - 1, mask=exists, other=0))
                before += tl.where(exists & ((theirs < key) | (is_right & (theirs == key))), step, 0)
                step = step // 2
            tl.store(spare + at // (2 * run) * 2 * run + at % run + before, own, mask=at < length)
        tl.debug_barrier()
        for first in range(0, length, 256):
            at = first + tl.arange(0, 256).to(tl.int64)
            tl.store(out + at, tl.load(spare + at, mask=at < length, other=0), mask=at < length)
        run = run * 2""",
    ),
    "count": (
        "mask:i8 counts:i64 length",
        f"""
    at = (tile - 1) * {COMPACTION_BLOCK} + tl.arange(0, {COMPACTION_BLOCK})
    hit = tl.load(mask + at, mask=(at >= 0) & (at < length), other=0) != 0
    tl.store(counts + tile, tl.sum(hit.to(tl.int32), 0).to(tl.int64))""",
    ),
    "positions": (
        "mask:i8 starts:i64 result:i64 length",
        f"""
    at = tile * {COMPACTION_BLOCK} + tl.arange(0, {COMPACTION_BLOCK})
    hit = tl.load(mask + at, mask=at < length, other=0) != 0
    tl.store(result + tl.load(starts + tile) + tl.cumsum(hit.to(tl.int32), 0) - 1, at, mask=hit)""",
    ),
}


def _indented(body: str) -> list[str]:
    return [f"    {line}" for line in body.splitlines() if line]


def print_primitive(primitive: Primitive) -> tuple[dict[str, str], list[str]]:
    words, body = _PRIMITIVES[primitive.name]
    element = type_name(primitive.element)
    parameters = {}
    for name, _, kind in (word.partition(":") for word in words.split()):
        parameters[name] = pointer_type(primitive.element) if kind == "T" else f"*{kind}" if kind else "i64"
    body = body.replace("ELEMENT", element).replace("WIDE", "tl.float64" if "float" in element else element)
    return parameters, _indented(_EACH_TILE + body)


def print_report(report: Report) -> tuple[dict[str, str], list[str]]:
    values = {f"value{i}": "*i64" if in_memory else "i64" for i, in_memory in enumerate(report.in_memory)}
    # The host reads the record at any time, so its first slot is -1 until the rest is written.
    stored = ["owner", *(f"tl.load({name})" if kind == "*i64" else name for name, kind in values.items())]
    lines = [
        "if tl.load(holds) == 0:",
        '    if tl.atomic_cas(status, site * 0, site * 0 - 1, scope="sys") == 0:',
        *(f"        tl.store(status + {slot}, {value})" for slot, value in enumerate(stored, 1)),
        "        tl.debug_barrier()",
        '        tl.atomic_xchg(status, site + 1, sem="release", scope="sys")',
    ]
    return {"site": "i64", "holds": "*i8", **values}, _indented("\n".join(lines))


def functions_for(text: str) -> list[str]:
    """The definitions of the functions that `text` calls, directly or not."""
    definitions = {
        head.partition("(")[0]: "\n".join(["@triton.jit", f"def {head}:", *_indented(body)])
        for head, body in _FUNCTIONS.items()
    }
    found: dict[str, str] = {}
    while missing := [name for name in definitions if name not in found and re.search(rf"\b{name}\b", text)]:
        found |= {name: definitions[name] for name in missing}
        text = "\n".join(found.values())
    return list(found.values())
