"""The operations that the checker itself inserts: conversions, alignment, slices and checks on sizes."""

from __future__ import annotations

import functools
import keyword
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shapescript.dialect import sizes
from shapescript.dialect.sizes import ONE, ZERO, Size, Symbol
from shapescript.dialect.types import Axis, DType, Kind, ScalarType, TensorType
from shapescript.frontend.diagnostics import error
from shapescript.frontend.rules.scope import Scope
from shapescript.frontend.source import Span
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.tree import Expr, Operation
from shapescript.frontend.typed.types import Type, show_shape

if TYPE_CHECKING:
    from shapescript.dialect.builder import Builder, Value

BOOL = ScalarType(Kind.BOOL)


def operation(
    torch: str | Callable[..., str], on_numbers: str | None = None
) -> Callable[[Callable[..., Value]], Operation]:
    return lambda expand: Operation(torch, expand, on_numbers)


def apply(op: Operation, type_: Type, span: Span, /, *operands: Expr, **options: Any) -> Expr:
    return tree.Apply(type_, span, op, operands, options)


def literal(value: bool | int | float, span: Span) -> Expr:
    if isinstance(value, bool | float):
        return tree.Literal(ScalarType(Kind.BOOL if isinstance(value, bool) else Kind.FLOAT), span, value)
    if not -(2**63) <= value < 2**63:
        raise error("E0304", "this integer does not fit in 64 bits", span)
    return tree.Literal(ScalarType(Kind.INT, Size.of(value)), span, value)


def size_value(size: Size, span: Span) -> Expr:
    if size.literal is not None or abs(size.constant or 0) >= 2**63:
        return literal(size.constant or 0, span)
    return tree.SizeValue(ScalarType(Kind.INT, size), span, size)


def known_size(value: Expr) -> Size | None:
    return value.type.size if isinstance(value.type, ScalarType) else None


IDENTITY = Operation("{0}", lambda g, x: x, "{0}")
CONVERT = Operation("{0}.to({dtype})", lambda g, x, dtype: x.to(dtype))
FILL = Operation("_ss.full({shape}, {0}, {dtype})", lambda g, x, shape, dtype: g.broadcast(x, shape, dtype))
EXPAND = Operation("{0}.expand({shape})", lambda g, x, shape: g.broadcast(x, shape))
SIZE_OF = Operation("{0}.shape[{axis}]", lambda g, x, axis: g.value(x.shape[axis]))
_TO_NUMBER = {kind: Operation("", CONVERT.expand, f"{kind.name.lower()}({{0}})") for kind in Kind}


def retype(value: Expr, type_: Type) -> Expr:
    return value if value.type == type_ else apply(IDENTITY, type_, value.span, value)


def convert(value: Expr, dtype: DType) -> Expr:
    """Converts a tensor to `dtype`, or a number to the Python number of that kind."""
    if isinstance(value.type, ScalarType):
        type_ = ScalarType(dtype.kind)
        if value.type.kind is dtype.kind:
            return value
        if isinstance(value, tree.Literal) and dtype.is_float:
            return literal(float(value.value), value.span)
        return apply(_TO_NUMBER[dtype.kind], type_, value.span, value, dtype=type_.dtype)
    if value.tensor.dtype is dtype:
        return value
    return apply(CONVERT, TensorType(dtype, value.tensor.axes), value.span, value, dtype=dtype)


def fill(value: Expr, type_: TensorType, span: Span) -> Expr:
    return apply(FILL, type_, span, value, shape=type_.shape, dtype=type_.dtype)


def expand(value: Expr, axes: Sequence[Axis]) -> Expr:
    type_ = value.tensor.with_axes(axes)
    return (
        retype(value, type_)
        if type_.shape == value.tensor.shape
        else apply(EXPAND, type_, value.span, value, shape=type_.shape)
    )


def _spell_align(x: str, places: Sequence[int], rank: int) -> str:
    if -1 in places:
        x += f"[{', '.join('0' if place < 0 else ':' for place in places)}]"
    items = [":" if i in places else "None" for i in range(rank)]
    return f"{x}[{', '.join(items)}]" if "None" in items else x


ALIGN = Operation(_spell_align, lambda g, x, places, rank: x.align(places, rank))


def align(value: Expr, places: Sequence[int], rank: int) -> Expr:
    """Puts axis `i` at `places[i]`, in rising order, among axes of size 1. A place of -1 drops an axis of 1."""
    if list(places) == list(range(rank)):
        return value
    axes = [value.tensor.axes[places.index(i)] if i in places else Axis(ONE) for i in range(rank)]
    return apply(ALIGN, value.tensor.with_axes(axes), value.span, value, places=tuple(places), rank=rank)


def _spell_rearrange(x: str, source: Any, result: Any, factors: Sequence[str], names: Sequence[str]) -> str:
    def side(groups: Sequence[Sequence[int]]) -> str:
        return " ".join(names[g[0]] if len(g) == 1 else f"({' '.join(names[i] for i in g)})" for g in groups)

    if not factors:
        return f"{x}.reshape({(1,) * len(result)})"
    given = "".join(f", {names[i]}={factors[i]}" for group in source if len(group) > 1 for i in group)
    return f'einops.rearrange({x}, "{side(source)} -> {side(result)}"{given})'


@operation(_spell_rearrange)
def REARRANGE(g: Builder, x: Value, source: Any, result: Any, factors: Sequence[Size], names: object) -> Value:
    return x.rearrange(source, result, dict(enumerate(factors)))


def rearrange(
    value: Expr,
    source: Sequence[Sequence[Hashable]],
    result: Sequence[Sequence[Hashable]],
    factors: Mapping[Any, Axis],
    span: Span,
) -> Expr:
    """Splits, reorders and joins axes. Each axis is a list of labels, and `factors` has each label's name and size."""
    labels = [label for group in source for label in group]
    axes = [factors[g[0]] if len(g) == 1 else Axis(sizes.product(factors[label].size for label in g)) for g in result]
    type_ = value.tensor.with_axes(axes)
    before, after = (
        tuple(tuple(labels.index(label) for label in group) for group in side) for side in (source, result)
    )
    if before == after:
        return retype(value, type_)
    names: list[str] = []
    for i, label in enumerate(labels):
        name = factors[label].name or ""
        suits_einops = (
            name.isascii()
            and name.isalnum()
            and not keyword.iskeyword(name)
            and name not in ("tensor", "pattern", "axis")
        )
        names.append(name if suits_einops and name not in names else f"axis_{i}")
    shape = tuple(factors[label].size for label in labels)
    return apply(REARRANGE, type_, span, value, source=before, result=after, factors=shape, names=tuple(names))


def merge(value: Expr, start: int, stop: int) -> Expr:
    """Joins the axes from `start` to `stop` into one."""
    rank = value.tensor.rank
    result = [*([i] for i in range(start)), range(start, stop), *([i] for i in range(stop, rank))]
    return rearrange(value, [[i] for i in range(rank)], result, dict(enumerate(value.tensor.axes)), value.span)


def unmerge(value: Expr, at: int, inner: Sequence[Axis]) -> Expr:
    """Cuts the axis `at` into the axes `inner`."""
    axes = [*value.tensor.axes[:at], *inner, *value.tensor.axes[at + 1 :]]
    source = [*([i] for i in range(at)), range(at, at + len(inner)), *([i] for i in range(at + len(inner), len(axes)))]
    return rearrange(value, source, [[i] for i in range(len(axes))], dict(enumerate(axes)), value.span)


@dataclass(frozen=True)
class AxisPart:
    """A part of one axis. A `point` drops the axis."""

    start: Size
    length: Size
    step: int = 1
    point: bool = False


def _key(key: Sequence[tuple[str, ...] | None]) -> str:
    def item(parts: tuple[str, ...] | None) -> str:
        if parts is None or len(parts) == 1:
            return parts[0] if parts else ":"
        return f"{parts[0] * (parts[0] != '0')}:{parts[1]}" + f":{parts[2]}" * (parts[2] != "1")

    return ", ".join(map(item, key)) or "..."


def _window_options(type_: TensorType, windows: Sequence[AxisPart | None]) -> dict[str, Any]:
    whole = [w or AxisPart(ZERO, axis.size) for w, axis in zip(windows, type_.axes, strict=True)]
    return {
        "starts": tuple(w.start for w in whole),
        "lengths": tuple(w.length for w in whole),
        "steps": tuple(w.step for w in whole),
        "points": tuple(i for i, w in enumerate(whole) if w.point),
        "key": tuple(
            w and ((w.start,) if w.point else (w.start, w.start + w.length * w.step, Size.of(w.step))) for w in windows
        ),
    }


@operation(lambda x, key, **_: f"{x}[{_key(key)}]")
def SLICE(g: Builder, x: Value, starts: Any, lengths: Any, steps: Any, points: Any, key: object) -> Value:
    return x.slice(starts, lengths, steps).squeeze(points)


@operation(
    lambda x, part, key, copy, **_: f"_ss.updated({x}, _ss.at[{_key(key)}], {part}{'' if copy else ', copy=False'})"
)
def UPDATE(g: Builder, x: Value, part: Value, starts: Any, lengths: Any, steps: Any, points: Any, **_: object) -> Value:
    kept = [i for i in range(x.rank) if i not in points]
    return x.update(part.align(kept, x.rank).cast(lengths), starts, steps)


def window_axes(type_: TensorType, windows: Sequence[AxisPart | None]) -> list[Axis]:
    return [Axis(w.length) if w else axis for w, axis in zip(windows, type_.axes, strict=True) if not (w and w.point)]


def window(value: Expr, windows: Sequence[AxisPart | None], span: Span) -> Expr:
    if not any(windows):
        return value
    type_ = value.tensor.with_axes(window_axes(value.tensor, windows))
    return apply(SLICE, type_, span, value, **_window_options(value.tensor, windows))


def update(value: Expr, windows: Sequence[AxisPart | None], part: Expr, span: Span, copy: bool = True) -> Expr:
    type_ = TensorType(value.tensor.dtype, value.tensor.axes)
    return apply(UPDATE, type_, span, value, part, copy=copy, **_window_options(type_, windows))


_COMPARISONS = {"==": "eq", "!=": "ne", "<=": "le", "<": "lt"}
Condition = tuple[Expr | Size, str, Expr | Size]


def _spell_conditions(*operands: str, relations: Sequence[str]) -> str:
    return (
        "("
        + " and ".join(f"{operands[2 * i]} {relation} {operands[2 * i + 1]}" for i, relation in enumerate(relations))
        + ")"
    )


@operation(_spell_conditions)
def HOLD(g: Builder, *operands: Value, relations: Sequence[str]) -> Value:
    tests = [g.map(_COMPARISONS[relation], *operands[2 * i : 2 * i + 2]) for i, relation in enumerate(relations)]
    return functools.reduce(operator.and_, tests)


def _is_proved(left: Expr | Size, relation: str, right: Expr | Size) -> bool:
    a, b = (side if isinstance(side, Size) else known_size(side) for side in (left, right))
    if a is None or b is None:
        return False
    if relation in ("==", "!="):
        return sizes.equal(a, b) if relation == "==" else sizes.never_equal(a, b)
    return sizes.at_least(b, a + (relation == "<"))


def require(scope: Scope, conditions: Iterable[Condition], site: tree.Site, *values: Expr | Size) -> None:
    """Checks at run time those conditions on scalars that cannot be proved."""

    def expr(value: Expr | Size) -> Expr:
        return size_value(value, site.span) if isinstance(value, Size) else value

    if open_ := [condition for condition in conditions if not _is_proved(*condition)]:
        operands = [expr(side) for left, _, right in open_ for side in (left, right)]
        condition = apply(HOLD, BOOL, site.span, *operands, relations=tuple(relation for _, relation, _ in open_))
        scope.emit(tree.Require(condition, site, tuple(map(expr, values))))


def require_divisors(scope: Scope, size: Size, span: Span) -> None:
    for divisor in size.divisors():
        require(scope, [(divisor, "!=", ZERO)], tree.Site("ShapeError", span, f"the size `{size}` divides by zero"))


def require_size(scope: Scope, size: Size, span: Span) -> None:
    """Checks a size that is computed, rather than read from a tensor."""
    if sizes.at_least(-size, 1):
        raise error("E0402", f"a size cannot be {size.concrete()}", span)
    require_divisors(scope, size, span)
    require(scope, [(ZERO, "<=", size)], tree.Site("ShapeError", span, f"the size `{size}` came out as {{0}}"), size)


_MAX_BYTES = 2.0**62


def _magnitude(g: Builder, size: Size) -> Value:
    """Returns a bound on a size's absolute value, computed in floating point so that it cannot wrap around."""
    total = g.value(0.0)
    for monomial, factor in size.terms:
        term = g.value(abs(float(factor)))
        for atom, power in monomial:
            if isinstance(atom, sizes.Call):
                base = _magnitude(g, atom.left).map("max", _magnitude(g, atom.right))
            else:
                base = g.value(Size.of(atom)).to(DType.F64)
            term = functools.reduce(operator.mul, [base] * power, term)
        total += term
    return total


@operation("_ss.fits({shape}, {width})")
def FITS(g: Builder, shape: Sequence[Size], width: int) -> Value:
    extents = (_magnitude(g, size).map("max", 1.0) for size in shape)
    return functools.reduce(operator.mul, extents, g.value(float(width))) < _MAX_BYTES


def require_shape(scope: Scope, type_: TensorType, span: Span) -> None:
    """Checks the shape of a tensor that is made from sizes."""
    message = f"{show_shape(type_.axes)} is too large for any memory"
    for size in type_.shape:
        require_divisors(scope, size, span)
    if any(size.symbols() for size in type_.shape):
        fits = apply(FITS, BOOL, span, shape=type_.shape, width=type_.dtype.bytes)
        scope.emit(tree.Require(fits, tree.Site("ShapeError", span, message)))
    elif sizes.estimate(sizes.product(type_.shape)) * type_.dtype.bytes >= _MAX_BYTES:
        raise error("E0402", message, span)
    for size in type_.shape:
        require_size(scope, size, span)


def define_size(scope: Scope, symbol: Symbol, value: Expr, axis: int) -> None:
    scope.emit(tree.Define(symbol, apply(SIZE_OF, ScalarType(Kind.INT), value.span, value, axis=axis)))
