"""Operators, elementwise functions and activations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from shapescript.dialect import sizes
from shapescript.dialect.sizes import ONE, ZERO
from shapescript.dialect.types import DType, Kind, Range, ScalarType, TensorType
from shapescript.frontend.builtins.registry import BUILTINS, Rule, Use, builtin, composite
from shapescript.frontend.diagnostics import error
from shapescript.frontend.rules import operations as ops
from shapescript.frontend.rules.axes import broadcast, warn_of_half_mask
from shapescript.frontend.rules.promotion import as_dtype, common_dtype, dtype_of, expect_kind, stored_as
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.tree import Expr, Operation

if TYPE_CHECKING:
    from shapescript.dialect.builder import Builder, Operand, Value

_SIZE_FUNCTIONS = {"add": "+", "sub": "-", "mul": "*", "scale": "*", "maximum": "max", "minimum": "min"}


def _finish(use: Use, op: Operation | None, operands: Sequence[Expr], dtype: DType, result: DType) -> Expr:
    """Broadcasts operands that already have their dtypes, and applies the operation."""
    assert op is not None
    aligned, axes = broadcast(use.scope, operands, use.span)
    if axes is None:
        return ops.apply(op, ScalarType(result.kind), use.span, *aligned)
    if use.name in ("where", "masked_fill"):
        warn_of_half_mask(use.scope, operands[0], aligned[0], axes)
    if op.on_numbers is None:  # Only Python's operators take a number on either side.
        for i, value in enumerate(aligned):
            if isinstance(value.type, ScalarType):
                own = DType.BOOL if value.type.kind is Kind.BOOL else dtype
                aligned[i] = ops.fill(value, TensorType.of(own, [ONE] * len(axes)), value.span)
    return ops.apply(op, TensorType(result, axes), use.span, *aligned)


def _promoted(use: Use, operands: Sequence[Expr], least: Kind) -> tuple[list[Expr], DType]:
    dtype = common_dtype(operands, use.user, use.span, least)
    return [as_dtype(use.scope, value, dtype) for value in operands], dtype


def _as_size(use: Use) -> Expr | None:
    """Returns the result as a size if every operand is one, so that indices computed with it can be proved in range."""
    known = [size for value in use.values.values() if (size := ops.known_size(value)) is not None]
    name = _SIZE_FUNCTIONS.get(use.name, use.name)
    if len(known) != len(use.values):
        return None
    if name in ("neg", "unary -"):
        return ops.size_value(-known[0], use.span)
    return ops.size_value(sizes.CALLS[name](*known), use.span) if name in sizes.CALLS else None


def rule(
    least: Kind = Kind.BOOL, bools: bool = False, gives: DType | None = None, guard: Callable[[Use], None] | None = None
) -> Rule:
    """Makes the type rule of an elementwise function.

    Operands are promoted to at least the kind `least`. With `bools` they may all be bool, and the result is then bool
    too. `gives` fixes the result's dtype, and `guard` adds a run-time check for integer operands.
    """

    def check(use: Use) -> Expr:
        dtype = common_dtype(list(use.values.values()), use.user, use.span, least)
        if guard and dtype.kind is Kind.INT:
            guard(use)
        if size := _as_size(use):
            return size
        on_bools = dtype is DType.BOOL and not gives
        if on_bools and any(isinstance(value.type, TensorType) for value in use.values.values()) and not bools:
            expect_kind(next(iter(use.values.values())), use.user, Kind.INT, Kind.FLOAT)
        operands, dtype = _promoted(use, list(use.values.values()), Kind.INT if on_bools else least)
        result = _finish(use, use.operation, operands, dtype, gives or dtype)
        return ops.convert(result, DType.BOOL) if on_bools and isinstance(result.type, TensorType) else result

    return check


floats, numbers, anything = rule(Kind.FLOAT), rule(), rule(bools=True)


def _logic(use: Use) -> Expr:
    kinds = {"unary !": [Kind.BOOL], "<<": [Kind.INT], ">>": [Kind.INT]}.get(use.name, [Kind.BOOL, Kind.INT])
    if use.name == "^" and any(dtype_of(value, use.user).is_float for value in use.values.values()):
        raise error("E0104", "`^` is exclusive or, which takes no floats", use.span, help="a power is written `**`")
    operands, dtype = _promoted(use, [expect_kind(v, use.user, *kinds) for v in use.values.values()], Kind.BOOL)
    return _finish(use, use.operation, operands, dtype, dtype)


def _guard_operand(use: Use, message: str, relation: str, flag: Operation) -> None:
    """Checks at run time that `0 <relation> b` holds. If `b` is a tensor, `flag` marks the elements that fail."""
    use.values["b"] = b = use.scope.named(use.values["b"])
    site = tree.Site("DomainError", use.span, message)
    if isinstance(b.type, ScalarType):
        known = ops.known_size(b)
        if (
            known is not None
            and known.constant is not None
            and not (known.constant != 0 if relation == "!=" else known.constant >= 0)
        ):
            raise error("E0304", message, use.span)
        ops.require(use.scope, [(ZERO, relation, ops.convert(b, DType.I64))], site)
    else:
        wide = ops.convert(b, DType.I64)
        use.scope.emit(
            tree.CheckValues(
                ops.apply(flag, TensorType(DType.BOOL, b.tensor.axes), b.span, wide), Range("", 0, 0), site
            )
        )


def _nonzero_divisor(use: Use) -> None:
    _guard_operand(use, "integer division by zero", "!=", Operation("({0} == 0)", lambda g, x: x.equals(0)))


def _natural_exponent(use: Use) -> None:
    _guard_operand(
        use, "an integer cannot be raised to a negative power", "<=", Operation("({0} < 0)", lambda g, x: x < 0)
    )


def _primitive(
    names: str, parameters: str, check: Rule, torch: str, function: str, on_numbers: str | None = None
) -> None:
    builtin(names, parameters, check, torch, on_numbers)(lambda g, *operands: g.map(function, *operands))


for _names, _check, _function in (
    ("+, add", anything, "add"),
    ("-, sub", numbers, "sub"),
    ("*, mul, scale", anything, "mul"),
    ("&", _logic, "and"),
    ("|", _logic, "or"),
    ("^", _logic, "xor"),
    *(
        (sign, rule(gives=DType.BOOL), name)
        for sign, name in zip(("==", "!=", "<", "<=", ">", ">="), ("eq", "ne", "lt", "le", "gt", "ge"), strict=True)
    ),
):
    _spelling = f"({{0}} {_names.split(',')[0]} {{1}})"
    _primitive(_names, "a b", _check, _spelling, _function, on_numbers=_spelling)

_primitive("/, div", "a b", floats, "torch.div({0}, {1})", "div", on_numbers="_ss.divide({0}, {1})")
_primitive("//", "a b", rule(guard=_nonzero_divisor), "_ss.floor_divide({0}, {1})", "floordiv")
_primitive("%", "a b", rule(guard=_nonzero_divisor), "_ss.remainder({0}, {1})", "mod")
_primitive("<<", "a b", _logic, "torch.bitwise_left_shift({0}, {1})", "shift_left")
_primitive(">>", "a b", _logic, "torch.bitwise_right_shift({0}, {1})", "shift_right")
_primitive("unary -, neg", "x", numbers, "(-{0})", "neg", on_numbers="(-{0})")
_primitive("maximum", "a b", anything, "torch.maximum({0}, {1})", "max")
_primitive("minimum", "a b", anything, "torch.minimum({0}, {1})", "min")
for _name in ("abs", "floor", "ceil", "round"):
    _primitive(_name, "x", numbers, f"torch.{_name}({{0}})", _name)
for _name in ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf"):
    _primitive(_name, "x", floats, f"torch.{_name}({{0}})", _name)


@builtin("unary ~", "x", _logic, "(~{0})")
@builtin("unary !", "x", _logic, "(~{0})", on_numbers="(not {0})")
def invert(g: Builder, x: Value) -> Value:
    return ~x


@builtin("**, pow", "a b", rule(guard=_natural_exponent), "torch.pow({0}, {1})")
def power(g: Builder, a: Value, b: Value) -> Value:
    exponent = b.constant
    if exponent in (0.5, -0.5):  # PyTorch takes a root here too.
        return a.map("sqrt") if exponent > 0 else rsqrt(g, a)
    if exponent in (1.5, -1.5) and isinstance(a.type, TensorType):  # Inverse-square laws have these.
        size = g.where(a.equals(-math.inf), math.inf, a.widened() + 0.0)  # C's `pow` drops the sign of -inf and of -0.
        root = size.map("sqrt")
        value = size * root if exponent > 0 else 1.0 / root / size
        return value.to(a.dtype).with_derivatives((a, exponent * (root if exponent > 0 else value / size)))
    if exponent is None or exponent % 1 or not (1 <= abs(exponent) <= 4 or (exponent > 0 and not a.dtype.is_float)):
        return a.map("pow", b)
    base = result = a.widened()
    for bit in f"{abs(int(exponent)):b}"[1:]:
        result = result * result * base if bit == "1" else result * result
    return (result if exponent > 0 else 1.0 / result).to(a.dtype)


def widened(expand: Callable[..., Value]) -> Callable[..., Value]:
    """Makes an expansion compute f16 and bf16 in f32, and round only its result."""
    return lambda g, *operands: expand(g, *(x.widened() for x in operands)).to(operands[0].dtype)


@builtin("square", "x", numbers, "torch.square({0})")
def square(g: Builder, x: Value) -> Value:
    return x * x


@builtin("sign", "x", numbers, "torch.sign({0})")
def sign(g: Builder, x: Value) -> Value:
    return ((x > 0).to(x.dtype) - (x < 0).to(x.dtype)).with_derivatives((x, False))


@builtin("rsqrt", "x", floats, "torch.rsqrt({0})")
@widened
def rsqrt(g: Builder, x: Value) -> Value:
    y = 1.0 / x.map("sqrt")
    return y.with_derivatives((x, y * y * y * -0.5))


@builtin("isnan", "x", rule(Kind.FLOAT, gives=DType.BOOL), "torch.isnan({0})")
def isnan(g: Builder, x: Value) -> Value:
    return x.differs(x)


@builtin("isinf", "x", rule(Kind.FLOAT, gives=DType.BOOL), "torch.isinf({0})")
def isinf(g: Builder, x: Value) -> Value:
    return x.map("abs").equals(math.inf)


@builtin("clamp", "x lo hi", numbers, "torch.clamp({0}, {1}, {2})")
def clamp(g: Builder, x: Value, low: Value, high: Value) -> Value:
    derivatives = (x, (x >= low) & (x <= high)), (low, (x < low) & (low < high)), (high, (x > high) | (high < low))
    return x.map("max", low).map("min", high).with_derivatives(*derivatives)


@builtin("relu", "x", numbers, "torch.relu({0})")
def relu(g: Builder, x: Value) -> Value:
    return x.map("max", 0).with_derivatives((x, ~(x <= 0)))


@builtin("sigmoid", "x", floats, "torch.sigmoid({0})")
@widened
def sigmoid(g: Builder, x: Value) -> Value:
    # The chain rule would multiply 0 by infinity in the tail, here and in the functions below.
    y = 1.0 / (1.0 + (-x).map("exp"))
    return y.with_derivatives((x, y * (1.0 - y)))


def _gated(x: Value, exponent: Value, rate: Operand) -> Value:
    """Returns `x * sigmoid(-exponent)`. `rate` is the derivative of `-exponent` with respect to `x`."""
    below = 1.0 + exponent.map("exp")
    gate = 1.0 / below
    return (x / below).with_derivatives((x, gate + gate * (1.0 - gate) * x * rate))


@builtin("silu", "x", floats, "F.silu({0})")
@widened
def silu(g: Builder, x: Value) -> Value:
    return _gated(x, -x, 1.0)


@builtin("softplus", "x", floats, "F.softplus({0})")
@widened
def softplus(g: Builder, x: Value) -> Value:
    return g.where(x > 20.0, x, x.map("exp").map("log1p")).with_derivatives((x, g.where(x > 20.0, 1.0, sigmoid(g, x))))


@builtin("gelu", "x", floats, "F.gelu({0})")
@widened
def gelu(g: Builder, x: Value) -> Value:
    below = (x * math.sqrt(0.5)).map("erf") * 0.5 + 0.5
    return (x * below).with_derivatives((x, below + x * (x * x * -0.5).map("exp") * (1 / math.sqrt(2 * math.pi))))


@builtin("gelu_tanh", "x", floats, 'F.gelu({0}, approximate="tanh")')
@widened
def gelu_tanh(g: Builder, x: Value) -> Value:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which needs one exponential and loses nothing in the tail.
    scale = -2 * math.sqrt(2 / math.pi)
    return _gated(x, x * (x * x * (0.044715 * scale) + scale), x * x * (-3 * 0.044715 * scale) - scale)


def _choose(use: Use, condition: Expr, choices: Sequence[Expr], dtype: DType) -> Expr:
    return _finish(
        use, BUILTINS["where"].operation, [expect_kind(condition, use.user, Kind.BOOL), *choices], dtype, dtype
    )


def _where_rule(use: Use) -> Expr:
    return _choose(use, use.values["c"], *_promoted(use, [use.values["a"], use.values["b"]], Kind.BOOL))


_primitive("where", "c a b", _where_rule, "torch.where({0}, {1}, {2})", "where")


@composite("masked_fill", "x mask v")
def masked_fill(use: Use) -> Expr:
    x = use.tensor("x")
    result = _choose(
        use, use.values["mask"], [stored_as(use.scope, use.values["v"], x.tensor.dtype, use.user), x], x.tensor.dtype
    )
    if result.tensor.rank != x.tensor.rank:
        return result
    # The names on the left win, and here the left is `x`.
    axes = [
        own if own.name and own.size != 1 else axis for own, axis in zip(x.tensor.axes, result.tensor.axes, strict=True)
    ]
    return ops.retype(result, result.tensor.with_axes(axes))


@builtin("stop_gradient", "x", lambda use: use.apply(use.tensor("x").type, use.tensor("x")), "{0}.detach()")
def stop_gradient(g: Builder, x: Value) -> Value:
    return x.with_derivatives()
