"""Which dtype a mixed operation has, and which kinds of value an operation accepts."""

from __future__ import annotations

from collections.abc import Sequence

from shapescript.dialect.sizes import Size
from shapescript.dialect.types import DType, Kind, ScalarType, TensorType
from shapescript.frontend.diagnostics import error
from shapescript.frontend.rules.axes import describe
from shapescript.frontend.rules.operations import convert, known_size, require
from shapescript.frontend.rules.scope import Scope
from shapescript.frontend.source import Span
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.tree import Expr
from shapescript.frontend.typed.types import show

TENSOR_DTYPES = {Kind.BOOL: DType.BOOL, Kind.INT: DType.I64, Kind.FLOAT: DType.F32}


def expect_tensor(value: Expr, user: str) -> Expr:
    if not isinstance(value.type, TensorType):
        help = "make a rank-0 tensor with `full([], x)`" if isinstance(value.type, ScalarType) else None
        raise error("E0302", f"{user} needs a tensor, not `{show(value.type)}`", value.span, help=help)
    return value


def dtype_of(value: Expr, user: str) -> DType:
    if not isinstance(value.type, TensorType | ScalarType):
        raise error("E0302", f"{user} needs a tensor or a number, not `{show(value.type)}`", value.span)
    return value.type.dtype


def expect_kind(value: Expr, user: str, *kinds: Kind) -> Expr:
    if dtype_of(value, user).kind not in kinds:
        wanted = " or ".join({Kind.BOOL: "bools", Kind.INT: "integers", Kind.FLOAT: "floats"}[kind] for kind in kinds)
        help = (
            "compare it, as in `x != 0`"
            if kinds == (Kind.BOOL,)
            else f"convert it with `to {TENSOR_DTYPES[max(kinds)]}`"
        )
        raise error("E0303", f"{user} needs {wanted}, not `{show(value.type)}`", value.span, help=help)
    return value


def common_dtype(operands: Sequence[Expr], user: str, span: Span, least: Kind = Kind.BOOL) -> DType:
    """Returns the dtype of the highest kind among the operands, at the width of the tensors of that kind."""
    kind = max(least, *(dtype_of(value, user).kind for value in operands))
    leading = [v for v in operands if isinstance(v.type, TensorType) and v.type.dtype.kind is kind]
    for other in leading[1:]:
        a, b = leading[0].tensor.dtype, other.tensor.dtype
        if a is not b:
            help = f"convert one, with `to {max(a, b, key=lambda dtype: dtype.bytes)}`"
            raise error(
                "E0303", f"{user} cannot mix `{a}` and `{b}`", span, describe(leading[0]), describe(other), help=help
            )
    return leading[0].tensor.dtype if leading else TENSOR_DTYPES[kind]


def as_dtype(scope: Scope, value: Expr, dtype: DType) -> Expr:
    """Converts a tensor to a dtype of its own kind or a higher one.

    A number stays a number, and must fit in the dtype.
    """
    if (
        isinstance(value.type, ScalarType)
        and value.type.kind is Kind.INT
        and dtype.kind is Kind.INT
        and dtype is not DType.I64
    ):
        (low, high), size = dtype.limits, known_size(value)
        if size is not None and size.constant is not None and not low <= size.constant <= high:
            note = f"`{dtype}` holds {low} to {high}"
            raise error(
                "E0304",
                f"{size.constant} does not fit in `{dtype}`",
                value.span,
                note=note,
                help="widen the tensor with `to`",
            )
        value = scope.named(value)
        site = tree.Site("DomainError", value.span, f"{{0}} does not fit in {dtype}")
        require(scope, [(Size.of(low), "<=", value), (value, "<=", Size.of(high))], site, value)
    return convert(value, dtype)


def stored_as(scope: Scope, value: Expr, dtype: DType, user: str) -> Expr:
    """Converts a value that is to be stored in a tensor of `dtype`. It refuses a higher kind, or another width."""
    own = dtype_of(value, user)
    if own.kind > dtype.kind or (isinstance(value.type, TensorType) and own.kind is dtype.kind and own is not dtype):
        raise error(
            "E0303",
            f"{user} needs `{dtype}`, not `{show(value.type)}`",
            value.span,
            help=f"convert it with `to {dtype}`",
        )
    return as_dtype(scope, value, dtype)
