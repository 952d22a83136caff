"""The spelling of scalar ops and sizes in Triton.

Every name in the source is made here: nothing from the user's program becomes an identifier.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence

from torch_mlir import ir
from torch_mlir.dialects import arith

from shapescript.dialect import mlir, sizes
from shapescript.dialect.sizes import Size, Symbol
from shapescript.dialect.types import DType

_TYPES = {"f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16", "index": "int64"}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_OPS = {
    **{f"arith.{name}{suffix}": f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items() for suffix in "if"},
    **{f"math.{name}": f"tl.{name}({{0}})" for name in ("log", "sin", "cos", "floor", "ceil")},
    **{f"math.{name}": f"_{name}({{0}})" for name in ("exp", "sqrt", "erf", "tanh", "expm1", "log1p", "roundeven")},
    "math.absf": "tl.abs({0})",
    "math.powf": "_power({0}, {1})",
    "arith.negf": "{0} * -1.0",
    "arith.divf": "_divide({0}, {1})",
    "arith.remf": "_remainder({0}, {1})",
    "arith.divsi": "{0} // {1}",
    "arith.shli": "{0} << {1}",
    "arith.shrsi": "{0} >> {1}",
    "arith.shrui": "({0}.to({unsigned}) >> {1}.to({unsigned})).to({type})",
    "arith.divui": "({0}.to(tl.uint8) // {1}.to(tl.uint8)).to(tl.int8)",
    "arith.remui": "({0}.to(tl.uint8) % {1}.to(tl.uint8)).to(tl.int8)",
    "arith.maximumf": "tl.where(({1} > {0}) | ({1} != {1}), {1}, {0})",
    "arith.minimumf": "tl.where(({1} < {0}) | ({1} != {1}), {1}, {0})",
    "arith.maxsi": "tl.maximum({0}, {1})",
    "arith.minsi": "tl.minimum({0}, {1})",
    "arith.maxui": "tl.where({0}.to(tl.uint8) > {1}.to(tl.uint8), {0}, {1})",
    "arith.minui": "tl.where({0}.to(tl.uint8) < {1}.to(tl.uint8), {0}, {1})",
    "arith.select": "tl.where({0}, {1}, {2})",
    "arith.index_cast": "{0}",
    "arith.bitcast": "{0}.to({type}, bitcast=True)",
    **{f"arith.{name}": "{0}.to({type})" for name in ("extf", "truncf", "extsi", "trunci", "sitofp", "fptosi")},
    **{f"arith.{name}": "{0}.to(tl.uint8).to({type})" for name in ("extui", "uitofp")},
}
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def type_name(type_: ir.Type) -> str:
    return "tl." + (_TYPES.get(str(type_)) or f"int{mlir.width(type_)}")


def pointer_type(element: ir.Type | DType) -> str:
    """As a kernel's signature writes it. A bool is a byte in memory."""
    name = str(element)
    return "*" + ("i8" if name in ("i1", "bool") else f"fp{name[1:]}" if name.startswith("f") else name)


def constant(value: float, type_: ir.Type, shape: Sequence[int] = ()) -> str:
    if not isinstance(type_, ir.FloatType):
        return f"tl.full({list(shape)}, {int(value) & 1 if str(type_) == 'i1' else int(value)}, {type_name(type_)})"
    if type_.width <= 32 and math.isfinite(value) and value:
        return f"tl.full({list(shape)}, {value!r}, tl.float32)" + f".to({type_name(type_)})" * bool(type_.width < 32)
    # Triton reads a literal as f32, and has no spelling for infinities, NaN or a negative zero.
    bits, (code, width) = (
        (struct.pack("<d", value), ("q", 64)) if type_.width == 64 else (struct.pack("<f", value), ("i", 32))
    )
    text = (
        f"tl.full({list(shape)}, {struct.unpack('<' + code, bits)[0]}, tl.int{width}).to(tl.float{width}, bitcast=True)"
    )
    return text + f".to({type_name(type_)})" * bool(type_.width < 32)


def scalar_from_slot(name: str, type_: ir.Type) -> str:
    """The host passes every scalar as an i64."""
    return {"f64": "{}.to(tl.float64, bitcast=True)", "i1": "{} != 0"}.get(str(type_), "{}").format(name)


def slots(count: int) -> list[str]:
    """Operands for `spell` that leave a template."""
    return [f"{{{i}}}" for i in range(count)]


def spell(op: ir.OpView, operands: Sequence[str]) -> str:
    if op.name not in ("arith.cmpf", "arith.cmpi"):
        type_ = type_name(op.result.type)
        return _OPS[op.name].format(*operands, type=type_, unsigned=type_.replace("int", "uint"))
    a, b = operands
    if op.name == "arith.cmpi":
        predicate = arith.CmpIPredicate(mlir.number(op, "predicate")).name
        if predicate.startswith("u"):
            a, b = (f"{x}.to({type_name(op.operands[0].type).replace('int', 'uint')})" for x in operands)
        return f"{a} {_RELATIONS[predicate[-2:]]} {b}"
    predicate = arith.CmpFPredicate(mlir.number(op, "predicate")).name.lower()
    special = {"uno": f"({a} != {a}) | ({b} != {b})", "one": f"({a} < {b}) | ({a} > {b})"}
    return special.get(predicate) or f"{a} {_RELATIONS[predicate[-2:]]} {b}"


def size_text(size: Size, symbols: Mapping[Symbol, str]) -> str:
    def atom(item: sizes.Atom) -> str:
        if not isinstance(item, sizes.Call):
            assert isinstance(item, Symbol)
            return symbols[item]
        a, b = size_text(item.left, symbols), size_text(item.right, symbols)
        if item.function != "//":
            return f"tl.{item.function}imum({a}, {b})"
        # Triton's own division rounds towards zero.
        return (
            f"({a} // {b})"
            if sizes.at_least(item.left, 0) and sizes.at_least(item.right, 0)
            else f"_floor_divide({a}, {b})"
        )

    terms = [
        "*".join([str(f)] * (f != 1 or not m) + [atom(a) for a, power in m for _ in range(power)])
        for m, f in size.terms
    ]
    text = " + ".join(terms) or "0"
    return text if text.isalnum() else f"({text})"
