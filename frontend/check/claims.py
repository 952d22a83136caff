"""`as`, which claims a type and checks it at run time, and `to`, which converts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from shapescript.dialect import sizes
from shapescript.dialect.sizes import ZERO, Size, Symbol
from shapescript.dialect.types import (
    UNIT,
    Axis,
    Domain,
    DType,
    Index,
    Kind,
    Range,
    ScalarType,
    TensorType,
    as_range,
    implies,
)
from shapescript.frontend.diagnostics import Failure, count, error
from shapescript.frontend.rules.axes import describe, with_value
from shapescript.frontend.rules.operations import apply, convert, fill, require, require_divisors, retype, size_value
from shapescript.frontend.rules.promotion import TENSOR_DTYPES, dtype_of, expect_tensor
from shapescript.frontend.rules.scope import Scope
from shapescript.frontend.source import Span
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.tree import Expr, Operation
from shapescript.frontend.typed.types import forget, show, show_shape

BYTES_TO_UNIT = Operation("({0} / 255)", lambda g, x: x / 255.0)


def _tuple_template(axes: Sequence[Axis], first: int, unknown: Iterable[Symbol] = ()) -> str:
    """Returns a format string that prints a shape as Python does, with a numbered field for each size."""
    items = [
        "..." if axis.is_block else "?" if set(axis.size.symbols()) & set(unknown) else f"{{{first + i}}}"
        for i, axis in enumerate(axes)
    ]
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def require_axes(
    scope: Scope, found: Sequence[Axis], wanted: Sequence[Axis], fresh: Sequence[Symbol], span: Span
) -> None:
    """Checks at run time that two shapes agree, after solving for the `fresh` sizes in the wanted one."""
    conditions: list[tuple[Size, str, Size]] = []
    for symbol in fresh:
        for have, want in zip(found, wanted, strict=True):
            solution = want.size.linear(symbol)
            if solution and (solution[0].constant or 0) > 0 and not set(solution[1].symbols()) & set(fresh):
                scope.emit(tree.Define(symbol, size_value((have.size - solution[1]) // solution[0], span)))
                conditions.append((solution[1], "<=", have.size))
                break
        else:
            raise error(
                "E0413",
                f"`?{symbol.name}` cannot be read from this shape",
                span,
                note="an axis that binds it has the form `a*?k + c`",
            )
    for axis in wanted:
        require_divisors(scope, axis.size, span)
    conditions += [(have.size, "==", want.size) for have, want in zip(found, wanted, strict=True)]
    expected, got = _tuple_template(wanted, 0, fresh), _tuple_template(found, len(wanted))
    site = tree.Site("ShapeError", span, f"expected {show_shape(wanted)} = {expected}, got shape {got}")
    require(scope, conditions, site, *(axis.size for axis in (*wanted, *found)))


def _fitted(domain: Range, dtype: DType) -> Range:
    """Rounds a range's ends as values of `dtype` are rounded, so that `pi` in f32 is within `-pi..pi`."""
    if dtype.is_float:
        return replace(domain, low=dtype.round(domain.low), high=dtype.round(domain.high))
    least, greatest = DType.I64.limits
    low, high = (min(max(bound, least), greatest) for bound in (domain.low, domain.high))
    return Range(
        domain.name,
        math.floor(low) + 1 if domain.low_open and low == domain.low else math.ceil(low),
        math.ceil(high) - 1 if domain.high_open and high == domain.high else math.floor(high),
    )


def check_domain(
    scope: Scope, value: Expr, domain: Domain, span: Span, subject: str = "expected", *values: Size
) -> None:
    """Emits a check that a tensor is in a domain.

    `subject` opens the message, and `values` fill its numbered fields.
    """
    if isinstance(domain, Index):  # Memory safety rests on these, so they are never optional.
        message = f"{subject} {domain} (integers in [0, {{{len(values)}}})), got {{found}}"
        bounds = (ZERO, domain.size - 1)
        scope.emit(tree.CheckValues(value, bounds, tree.Site("DomainError", span, message), (*values, domain.size)))
    else:
        site = tree.Site("DomainError", span, f"{subject} {domain} (values in {domain.interval}), got {{found}}")
        scope.emit(tree.CheckValues(value, _fitted(domain, value.tensor.dtype), site, values, optional=True))


def _is_below(a: Range, b: Range) -> bool:
    return a.high < b.low or (a.high == b.low and (a.high_open or b.low_open))


def check_claim(scope: Scope, node: s.Cast, value: Expr) -> Expr:
    annotations = scope.annotations(may_bind=True)
    written, have = annotations.written(node.type), expect_tensor(value, "`as`").tensor
    fresh = list(annotations.made.values())
    axes = have.axes if written.axes is None else written.axes
    claimed = TensorType(written.dtype or have.dtype, axes, written.domain or have.domain)

    def impossible(note: str, help: str | None = None) -> Failure:
        message = (
            f"`{show(have)}` can never be `{node.type.span.text if show(claimed) == show(have) else show(claimed)}`"
        )
        return error("E0410", message, node.span, describe(value), note=note, help=help)

    if claimed.dtype is not have.dtype:
        raise impossible(
            f"it holds `{have.dtype}`, and `as` never changes a value", f"convert it with `to {claimed.dtype}`"
        )
    if claimed.rank != have.rank:
        raise impossible(f"it has {count(have.rank, 'axis')}, not {claimed.rank}")
    for i, (a, b) in enumerate(zip(have.axes, axes, strict=True), 1):
        if a.is_block != b.is_block:
            raise impossible(f"axis {i}: `...` pairs only with itself")
        if sizes.never_equal(a.size, b.size):
            raise impossible(f"axis {i}: {with_value(a.size)}, not {with_value(b.size)}")
    for (i, x), (j, y) in itertools.combinations(enumerate(zip(have.shape, claimed.shape, strict=True), 1), 2):
        for same, other in ((0, 1), (1, 0)):
            if sizes.equal(x[same], y[same]) and sizes.never_equal(x[other], y[other]):
                both = f"both {with_value(x[other])} and {with_value(y[other])}"
                raise impossible(f"axes {i} and {j}: {with_value(x[same])} cannot be {both}")
    value = scope.named(value)
    require_axes(scope, have.axes, axes, fresh, node.span)
    for axis in axes:
        if axis.name and not scope.fixed_axis(s.Name(node.span, axis.name)):
            scope.bind_axis(axis.name, axis.size)
    if written.domain and not implies(have.domain, written.domain):
        if isinstance(written.domain, Index):
            if have.dtype.kind is not Kind.INT:
                raise impossible("`Index` holds integers", "convert it with `to i64`")
            require_divisors(scope, written.domain.size, node.span)
        wanted = as_range(written.domain)
        if have.domain and (_is_below(known := as_range(have.domain), wanted) or _is_below(wanted, known)):
            raise impossible(f"no value is in both {known.interval} and {wanted.interval}")
        check_domain(scope, value, written.domain, node.span)
    return replace(retype(value, claimed), span=node.span)


def _check_fits(scope: Scope, value: Expr, dtype: DType, span: Span) -> None:
    low, high = dtype.limits
    # In f64, one below the least i64 is the least i64 again.
    bounds = Range(str(dtype), float(low - 1), float(high + 1), low_open=dtype is not DType.I64, high_open=True)
    scope.emit(
        tree.CheckValues(
            value, bounds, tree.Site("DomainError", span, f"expected values that fit in {dtype}, got {{found}}")
        )
    )


def check_conversion(scope: Scope, node: s.Cast, value: Expr) -> Expr:
    source, annotations = dtype_of(value, "`to`"), scope.annotations()
    if isinstance(value.type, ScalarType):
        if node.type.span.text == "float":
            return convert(value, DType.F64)
        value = fill(value, TensorType(source, ()), value.span)
    written = annotations.written(node.type)
    if written.axes is not None:
        wanted = value.tensor.with_axes(written.axes)
        pairs = zip(wanted.shape, value.tensor.shape, strict=False)
        if wanted.rank != value.tensor.rank or not all(scope.same_size(a, b, node.span) for a, b in pairs):
            help = "reshape with `rearrange`, or claim a shape with `as`"
            raise error("E0307", "`to` does not change a shape", node.span, describe(value), help=help)
        value = retype(value, wanted)
    if written.domain:
        dtype = written.dtype or TENSOR_DTYPES[Kind.FLOAT]
        if written.domain != UNIT or source not in (DType.U8, DType.BOOL) or not dtype.is_float:
            help = f"claim the range with `as {written.domain}`, after `clamp` if values may be outside it"
            note = "the only conversion to a domain is `to Unit`, from `u8` or `bool` to floats"
            raise error(
                "E0307",
                f"cannot convert `{show(value.type)}` to `{node.type.span.text}`",
                node.span,
                note=note,
                help=help,
            )
        value = convert(value, dtype)
        if source is DType.U8:
            value = apply(BYTES_TO_UNIT, value.type, node.span, value)
        value = retype(value, replace(value.tensor, domain=UNIT))
    elif written.dtype:
        if source.is_float and written.dtype.kind is Kind.INT:
            value = scope.named(value)
            _check_fits(scope, value, written.dtype, node.span)
        value = convert(value, written.dtype)
        value = retype(value, forget(value.type))
    return replace(value, span=node.span)
