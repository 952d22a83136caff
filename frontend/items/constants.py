"""Evaluates what must be a number before the program runs: constants, defaults and domain bounds."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from shapescript.dialect.sizes import Size
from shapescript.frontend.diagnostics import error, unknown
from shapescript.frontend.items.namespace import Namespace
from shapescript.frontend.syntax import nodes as s


def _power(base: float, exponent: float) -> float:
    approximate = math.pow(base, exponent)  # This raises before an enormous integer is built.
    return base**exponent if isinstance(base + exponent, int) and exponent >= 0 else approximate


_FUNCTIONS: dict[str, Callable[..., int | float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": _power,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": lambda a, b: a << min(b, 64),  # That is already too large, unless `a` is 0.
    ">>": operator.rshift,
    "abs": abs,
    "cdiv": lambda a, b: -(-a // b),
    "min": min,
    "max": max,
    "minimum": min,
    "maximum": max,
    **{name: getattr(math, name) for name in ("sqrt", "exp", "exp2", "log", "log2", "sinh", "cosh", "tanh")},
    **{name: getattr(math, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")},
}


def evaluate_constant(node: s.Node, module: Namespace) -> bool | int | float:
    value: bool | int | float
    match node:
        case s.Literal(_, value):
            return value
        case s.Name(span, text):
            entity = module.lookup(node)
            if entity is None:
                raise unknown("E0201", f"there is no constant `{text}`", span, module.items)
            if isinstance(entity, Size):
                return entity.constant or 0
            if isinstance(entity, int | float):
                return entity
            raise error("E0206", f"`{text}` is not a number", span)
        case s.Unary(_, "-", operand):
            return -evaluate_constant(operand, module)
        case s.Unary(span, "~", operand):
            return evaluate_constant(s.Binary(span, "^", operand, s.Literal(span, -1)), module)
        case s.Binary(_, name, left, right) if name in _FUNCTIONS:
            operands = [left, right]
        case s.Call(_, s.Name(_, name), arguments) if name in _FUNCTIONS:
            operands = [argument.value for argument in arguments]
        case _:
            raise error("E0302", "expected a constant number", node.span)
    numbers = [evaluate_constant(operand, module) for operand in operands]
    try:
        value = _FUNCTIONS[name](*numbers)
    except (ArithmeticError, ValueError, TypeError) as problem:
        raise error("E0302", f"this has no value: {problem}", node.span) from None
    if isinstance(value, int) and abs(value) >= 2**63:
        raise error("E0304", "this integer does not fit in 64 bits", node.span)
    return value
