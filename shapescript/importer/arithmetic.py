"""Writes elementwise expressions with PyTorch's broadcasting and conversions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from shapescript.dialect.sizes import ONE, Size
from shapescript.dialect.types import Axis, DType, Kind
from shapescript.frontend.rules.axes import matches
from shapescript.importer import layouts, spelling
from shapescript.importer.spelling import Unsupported
from shapescript.importer.terms import Body, Term, same_shape

Operand = Term | Size | float


def spell(x: Operand) -> str:
    return f"{x}" if isinstance(x, Term) else spelling.factor(x) if isinstance(x, Size) else spelling.number(x)


def is_tensor(x: object) -> bool:
    return isinstance(x, Term) and x.is_tensor


def _number_as(value: float, dtype: DType) -> float:
    spelling.number(value)
    if dtype.kind is not Kind.INT:
        return float(value) if dtype.is_float else bool(value)
    if not math.isfinite(value):
        raise Unsupported(f"{value} is no integer")
    low, high = dtype.limits
    return (int(value) - low) % (high - low + 1) + low


def cast(x: Term, dtype: DType) -> Term:
    if x.is_tensor and x.dtype is dtype:
        return x
    if x.constant is not None and (dtype.kind is not Kind.INT or math.isfinite(x.constant)):
        return full(x.body, x.shape, dtype, x.dtype.round(x.constant) if x.dtype.is_float else x.constant)
    if x.dtype.is_float and dtype.kind is Kind.INT:
        # Where `to` would raise, PyTorch gives some integer, which models compute and then discard.
        x = cast(x, x.dtype.working) if x.is_tensor else x.body.let(f"{x} to f64")
        return cast(apply(f"where(abs({{0}}) < {spelling.number(2.0**63)}, {{0}}, 0) to i64", x), dtype)
    return x.body.let(f"{x} to {dtype}")


def operand_as(x: Operand, dtype: DType) -> Operand:
    """A tensor in that dtype, or a number that combines with one."""
    if isinstance(x, Term):
        return cast(x, dtype) if x.is_tensor or x.dtype.kind > dtype.kind else x
    return x if isinstance(x, Size) else _number_as(x, dtype)


def full(body: Body, shape: Sequence[Size], dtype: DType, value: Operand) -> Term:
    value, written = operand_as(value, dtype), ("" if dtype is DType.F32 else str(dtype))
    written += spelling.shape(map(Axis, shape))
    if isinstance(value, Term | Size):
        return body.let(f"full({written}, {spell(value)})")
    is_plain = value in (0, 1) and math.copysign(1, value) > 0
    term = body.let(f"{'ones' if value else 'zeros'}({written})" if is_plain else f"full({written}, {spell(value)})")
    term.constant = value
    return term


def arange(body: Body, size: Size, position: int = 0, rank: int = 1) -> Term:
    """The positions along one axis of a tensor with `rank` axes."""
    return layouts.reshape(
        body.let(f"arange({spelling.size(size)})"), [size if i == position else ONE for i in range(rank)]
    )


def _finds_its_place(x: Term, lead: Term) -> bool:
    """Whether the language, which pairs axes by name or size, pairs them as PyTorch would."""
    first = lead.rank - x.rank
    return all(a.size == 1 or matches(lead.axes, a.name, a.size) == [first + i] for i, a in enumerate(x.axes))


def apply(template: str, *operands: Operand) -> Term:
    """Writes `template` with the operands in its `{}`. They broadcast as PyTorch's do, and one at least is a term."""
    body = next(x.body for x in operands if isinstance(x, Term))
    tensors = {i: x for i, x in enumerate(operands) if isinstance(x, Term) and x.rank}

    def written(found: dict[int, Term]) -> Term:
        return body.let(template.format(*(spell(found.get(i, x)) for i, x in enumerate(operands))))

    if len(tensors) < 2:
        return written(tensors)
    lead = max(tensors.values(), key=lambda x: x.rank)
    is_pair = len(tensors) == 2 and all(x.dtype is not DType.BOOL for x in tensors.values())
    aligned = {i: layouts.unsqueeze(x, *range(lead.rank - x.rank)) for i, x in tensors.items()}
    try:
        return written({i: x if is_pair and _finds_its_place(x, lead) else aligned[i] for i, x in tensors.items()})
    except Unsupported:
        return written(dict(zip(aligned, layouts.with_common_axes(list(aligned.values())), strict=True)))


def apply_in(body: Body, dtype: DType, template: str, *operands: Operand) -> Term:
    """Like `apply`, once the operands have been converted to `dtype`."""
    found = [operand_as(x, dtype) for x in operands]
    if not any(map(is_tensor, found)):
        found[0] = full(body, [], dtype, found[0])
    return apply(template, *found)


def where(condition: Term, a: Operand, b: Operand, dtype: DType) -> Term:
    a, b = (operand_as(x, dtype) for x in (a, b))
    a, b = (x.constant if isinstance(x, Term) and x.constant is not None and not x.rank else x for x in (a, b))
    if not is_tensor(a) and not is_tensor(b) and dtype not in (DType.F32, DType.I64):
        a = full(condition.body, [], dtype, a)
    return apply("where({}, {}, {})", cast(condition, DType.BOOL), a, b)


def reduce(name: str, x: Term, positions: Sequence[int], keeps: bool = False) -> Term:
    """With `keeps`, each axis that is reduced stays as an axis of 1."""
    if len(positions) == x.rank:
        result = x.body.let(f"{name}({x})")
    elif not positions:
        return reduce(name, layouts.unsqueeze(x, x.rank), [x.rank])
    else:
        x, names = layouts.over(x, sorted(positions))
        result = x.body.let(f"{name}({x}, over={names})")
    return layouts.unsqueeze(result, *positions) if keeps else result


def along(name: str, x: Term, positions: Sequence[int], arguments: str = "", options: str = "") -> Term:
    """Calls a builtin that takes `over=`. `arguments` and `options` stand before and after that, each with its comma."""
    x, names = layouts.over(x, positions)
    return x.body.let(f"{name}({x}{arguments}, over={names}{options})")


def narrow(x: Term, axis: int, start: Size | int, length: Size | int, step: int = 1) -> Term:
    """A slice that is known to fit."""
    start, length = Size.of(start), Size.of(length)
    start, stop = map(x.body.draft.named, (start, start + (length - 1) * step + 1))
    if start == 0 and step == 1 and same_shape([length], [x.shape[axis]]):
        return x
    is_to_end = same_shape([stop], [x.shape[axis]])
    cut = f"{spelling.size(start) * (start != 0)}:{spelling.size(stop) * (not is_to_end)}{f':{step}' * (step != 1)}"
    part = x.body.let(f"{x}[{':, ' * axis}{cut}]")
    shape = [*x.shape[:axis], length, *x.shape[axis + 1 :]]
    return part if same_shape(part.shape, shape) else layouts.with_shape(part, shape)
