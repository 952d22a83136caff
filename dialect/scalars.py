"""The scalar functions of `ss.map` and `ss.reduce`, and their meaning in `arith` and `math` ops.

A function here never sees f16 or bf16: `apply` widens those to f32, and rounds the result back.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import arith

from shapescript.dialect.mlir import constant, constant_value, create, element_type, width
from shapescript.dialect.types import DType


def op(name: str, *operands: ir.Value, to: ir.Type | None = None) -> ir.Value:
    """One op with one result, which has the type of the last operand unless `to` is given."""
    return create(name, [operands[-1].type if to is None else to], operands).result


def compare(predicate: str, a: ir.Value, b: ir.Value | float) -> ir.Value:
    """`predicate` is one of `arith.cmpf`'s or `arith.cmpi`'s."""
    if isinstance(b, int | float):
        b = constant(b, a.type)
    if isinstance(getattr(a.type, "element_type", a.type), ir.FloatType):
        return arith.cmpf(arith.CmpFPredicate[predicate.upper()], a, b)
    return arith.cmpi(arith.CmpIPredicate[predicate], a, b)


def select(condition: ir.Value, a: ir.Value | float, b: ir.Value) -> ir.Value:
    return op("arith.select", condition, constant(a, b.type) if isinstance(a, int | float) else a, b)


def convert(value: ir.Value, source: DType, target: DType) -> ir.Value:
    if isinstance(value.type, ir.IndexType):
        value = op("arith.index_cast", value, to=element_type(DType.I64))
    if source is target:
        return value
    type_, known = element_type(target), constant_value(value)
    if known is not None and source.is_signed and target.is_float:
        return constant(target.round(float(known)), type_)
    if source.working is not source:
        return convert(op("arith.extf", value, to=ir.F32Type.get()), DType.F32, target)
    if target.working is not target:
        return op("arith.truncf", convert(value, source, DType.F32), to=type_)
    if target is DType.BOOL:
        return compare("une" if source.is_float else "ne", value, 0)
    if source.is_float and target.is_float:
        return op("arith.extf" if target.bytes > source.bytes else "arith.truncf", value, to=type_)
    if source.is_float:
        wide = DType.I64 if target is DType.I64 else DType.I32
        return convert(op("arith.fptosi", value, to=element_type(wide)), wide, target)
    if target.is_float:
        return op("arith.sitofp" if source.is_signed else "arith.uitofp", value, to=type_)
    if value.type == type_:
        return value
    if width(type_) < width(value.type):
        return op("arith.trunci", value, to=type_)
    return op("arith.extsi" if source.is_signed else "arith.extui", value, to=type_)


@dataclass(frozen=True)
class Function:
    arity: int
    emit: Callable[..., ir.Value]  # takes the operands' dtype, then the operands
    gives_bool: bool = False


def _by_kind(floats: str, signed: str = "", unsigned: str = "", arity: int = 2) -> Function:
    def emit(dtype: DType, *operands: ir.Value) -> ir.Value:
        name = floats if dtype.is_float else signed if dtype.is_signed else unsigned or signed
        return op(name, *operands) if name else operands[0]

    return Function(arity, emit)


def _comparison(floats: str, signed: str, unsigned: str) -> Function:
    def emit(dtype: DType, a: ir.Value, b: ir.Value) -> ir.Value:
        if dtype is DType.BOOL:
            a, b = (convert(v, dtype, DType.U8) for v in (a, b))
        return compare(floats if dtype.is_float else signed if dtype.is_signed else unsigned, a, b)

    return Function(2, emit, gives_bool=True)


def _negate(dtype: DType, x: ir.Value) -> ir.Value:
    return op("arith.negf", x) if dtype.is_float else op("arith.subi", constant(0, x.type), x)


def _absolute(dtype: DType, x: ir.Value) -> ir.Value:
    if dtype.is_float:
        return op("math.absf", x)
    return op("arith.maxsi", x, _negate(dtype, x)) if dtype.is_signed else x


def _divide_floats(a: ir.Value, b: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Python's `divmod`."""
    rest = op("arith.remf", a, b)
    whole = op("arith.divf", op("arith.subf", a, rest), b)
    opposite = op("arith.xori", compare("olt", rest, 0), compare("olt", b, 0))
    wraps = op("arith.andi", compare("one", rest, 0), opposite)
    whole = op("math.roundeven", select(wraps, op("arith.subf", whole, constant(1, a.type)), whole))
    return select(compare("oeq", b, 0), op("arith.divf", a, b), whole), select(wraps, op("arith.addf", rest, b), rest)


def divide(dtype: DType, a: ir.Value, b: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The floored quotient and its remainder. No divisor traps: zero is caught by a claim."""
    if dtype.is_float:
        return _divide_floats(a, b)
    if not dtype.is_signed:
        b = select(compare("eq", b, 0), 1, b)
        return op("arith.divui", a, b), op("arith.remui", a, b)
    negates = compare("eq", b, -1)
    safe = select(op("arith.ori", negates, compare("eq", b, 0)), 1, b)
    whole = op("arith.divsi", a, safe)
    rest = op("arith.subi", a, op("arith.muli", whole, safe))
    wraps = op("arith.andi", compare("ne", rest, 0), compare("slt", op("arith.xori", rest, b), 0))
    whole = select(wraps, op("arith.subi", whole, constant(1, a.type)), whole)
    return select(negates, _negate(dtype, a), whole), select(wraps, op("arith.addi", rest, b), rest)


def _power(dtype: DType, base: ir.Value, exponent: ir.Value) -> ir.Value:
    if dtype.is_float:
        return op("math.powf", base, exponent)
    result = constant(1, base.type)
    for bit in range(8 * dtype.bytes - dtype.is_signed):
        is_set = compare("ne", op("arith.andi", exponent, constant(1 << bit, base.type)), 0)
        result, base = select(is_set, op("arith.muli", result, base), result), op("arith.muli", base, base)
    return result


def _ordered_bits(dtype: DType, x: ir.Value) -> ir.Value:
    """An i64 that orders as the float does, with both zeros alike and NaN above everything. An f32's fits an i32."""
    alike = DType.I64 if dtype is DType.F64 else DType.I32
    bits = op("arith.bitcast", op("math.absf", x), to=element_type(alike))
    signed = select(compare("olt", x, 0), _negate(alike, bits), bits)
    return convert(select(compare("uno", x, x), alike.limits[1], signed), alike, DType.I64)


def _shift(is_left: bool, dtype: DType, x: ir.Value, count: ir.Value) -> ir.Value:
    """As in PyTorch, a count that is negative or too large shifts every bit out."""
    bits = 8 * dtype.bytes
    fits = compare("ult", count, bits)
    safe = op("arith.select", fits, count, constant(bits - 1, count.type))
    if dtype.is_signed and not is_left:
        return op("arith.shrsi", x, safe)
    return op("arith.select", fits, op("arith.shli" if is_left else "arith.shrui", x, safe), constant(0, x.type))


def _power_of_two(dtype: DType, exponent: ir.Value) -> ir.Value:
    """The result is exact. The exponent must be a whole number, and the power a normal float."""
    alike, bias, fraction = (DType.I64, 1023, 52) if dtype is DType.F64 else (DType.I32, 127, 23)
    biased = op("arith.addi", convert(exponent, dtype, alike), constant(bias, element_type(alike)))
    return op("arith.bitcast", op("arith.shli", biased, constant(fraction, biased.type)), to=exponent.type)


def _mix(dtype: DType, z: ir.Value) -> ir.Value:
    """Hashes an i64, as the SplitMix64 generator of Steele, Lea and Flood does its state."""
    z = op("arith.addi", z, constant(0x9E3779B97F4A7C15, z.type))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        z = op("arith.xori", z, op("arith.shrui", z, constant(shift, z.type)))
        z = op("arith.muli", z, constant(factor, z.type)) if factor > 1 else z
    return z


_MATH = ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "floor", "ceil")
FUNCTIONS = {
    "convert": Function(1, lambda dtype, x: x),
    "ordered_bits": Function(1, _ordered_bits),
    "mix": Function(1, _mix),
    # These give their first operand. `Value.with_derivatives` says what they do to its gradient.
    "detach": Function(1, lambda dtype, x: x),
    "derivative": Function(3, lambda dtype, value, x, derivative: value),
    "add": _by_kind("arith.addf", "arith.addi"),
    "sub": _by_kind("arith.subf", "arith.subi"),
    "mul": _by_kind("arith.mulf", "arith.muli"),
    "div": _by_kind("arith.divf"),
    "floordiv": Function(2, lambda *args: divide(*args)[0]),
    "mod": Function(2, lambda *args: divide(*args)[1]),
    "pow": Function(2, _power),
    "max": _by_kind("arith.maximumf", "arith.maxsi", "arith.maxui"),
    "min": _by_kind("arith.minimumf", "arith.minsi", "arith.minui"),
    "and": _by_kind("", "arith.andi"),
    "or": _by_kind("", "arith.ori"),
    "xor": _by_kind("", "arith.xori"),
    "shift_left": Function(2, lambda *args: _shift(True, *args)),
    "shift_right": Function(2, lambda *args: _shift(False, *args)),
    "power_of_two": Function(1, _power_of_two),  # It has no derivative, so its operand must be detached.
    "neg": Function(1, _negate),
    "abs": Function(1, _absolute),
    "round": _by_kind("math.roundeven", arity=1),
    **{name: _by_kind(f"math.{name}", arity=1) for name in _MATH},
    "eq": _comparison("oeq", "eq", "eq"),
    "ne": _comparison("une", "ne", "ne"),
    "lt": _comparison("olt", "slt", "ult"),
    "le": _comparison("ole", "sle", "ule"),
    "gt": _comparison("ogt", "sgt", "ugt"),
    "ge": _comparison("oge", "sge", "uge"),
    "where": Function(3, lambda dtype, *operands: select(*operands)),
}
REDUCTIONS = ("add", "mul", "max", "min")


def identity(function: str, dtype: DType) -> float:
    """What a reduction gives for no elements."""
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return {"add": 0, "mul": 1, "max": low, "min": high}[function]


def apply(name: str, operands: Sequence[tuple[ir.Value, DType]], dtype: DType, result: DType) -> ir.Value:
    """Emits a function whose operands, a condition aside, are to be taken as `dtype`."""
    if name == "convert":
        return convert(*operands[0], result)
    function, working = FUNCTIONS[name], dtype.working
    conditions = [value for value, _ in operands[: name == "where"]]
    if function.gives_bool:
        # A scalar is rounded as the tensor was, so that `x == 0.1` finds what `0.1` was stored as.
        operands = [(convert(value, source, dtype), dtype) for value, source in operands]
    values = [convert(value, source, working) for value, source in operands[len(conditions) :]]
    value = function.emit(working, *conditions, *values)
    return convert(value, working, result) if result is dtype and not function.gives_bool else value
