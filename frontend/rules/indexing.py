"""Subscripts: positions, slices, gathers and masks, for reading and for updating."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from shapescript.dialect import sizes
from shapescript.dialect.sizes import ONE, ZERO, Origin, Size, at_least
from shapescript.dialect.types import Axis, DType, Index, Kind, ScalarType, TensorType, implies
from shapescript.frontend.diagnostics import count, error
from shapescript.frontend.rules import operations as ops
from shapescript.frontend.rules.axes import broadcast, describe, pair, with_value
from shapescript.frontend.rules.operations import AxisPart, apply, operation
from shapescript.frontend.rules.promotion import expect_kind, expect_tensor, stored_as
from shapescript.frontend.rules.scattering import indexed_rows, scatter, spell_gather
from shapescript.frontend.rules.scope import Scope
from shapescript.frontend.rules.size_expressions import check_size
from shapescript.frontend.source import Span
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.tree import Expr, Operation
from shapescript.frontend.typed.types import ListType, TupleType, show, show_shape

if TYPE_CHECKING:
    from shapescript.dialect.builder import Builder, Value

WRAP = Operation("({0} % {size})", lambda g, i, size: i % size, "({0} % {size})")
WRAP_EACH = Operation("torch.where({0} < 0, {0} + {size}, {0})", lambda g, i, size: g.where(i < 0, i + size, i))
_WHERE = Operation("torch.where({0}, {1}, {2})", lambda g, mask, new, old: g.where(mask, new, old))
POSITIONS = Operation("{0}.flatten().nonzero()[:, 0]", lambda g, mask: g.compact(mask))


@operation(spell_gather)
def GATHER(g: Builder, x: Value, *indices: Value, axes: Sequence[int], at: int, shape: Sequence[Size]) -> Value:
    """Reads `axes` at the indices, whose common shape stands in the result from position `at`."""
    inner = range(at, at + indices[0].rank)
    kept = iter(i for i in range(len(shape)) if i not in inner)
    return x.gather(
        [indices[axes.index(i)].align(inner, len(shape)) if i in axes else next(kept) for i in range(x.rank)], shape
    )


def positions(scope: Scope, mask: Expr, span: Span) -> Expr:
    """Returns the row-major positions at which a mask is true, along an axis of a new size."""
    symbol = scope.symbol("k")
    type_ = TensorType(DType.I64, (Axis(Size.of(symbol), "k"),), Index(sizes.product(mask.tensor.shape)))
    found = scope.named(apply(POSITIONS, type_, span, mask))
    ops.define_size(scope, symbol, found, 0)
    return found


def guarded(scope: Scope, index: Expr, size: Size, wraps: bool = True) -> Expr:
    """Returns an index tensor as i64 in `[0, size)`. It emits a check, unless the tensor's domain proves the range."""
    domain = expect_kind(expect_tensor(index, "an index"), "an index", Kind.INT).tensor.domain
    if implies(domain, Index(size)):
        return ops.convert(index, DType.I64)
    index, low = scope.named(ops.convert(index, DType.I64)), -size if wraps else ZERO
    site = tree.Site("DomainError", index.span, "index out of range for an axis of size {0}: got {found}")
    scope.emit(tree.CheckValues(index, (low, size - 1), site, (size,)))
    return (
        apply(WRAP_EACH, index.type, index.span, index, size=size) if wraps and not isinstance(domain, Index) else index
    )


def _extreme(size: Size, greatest: bool) -> Size | None:
    """Returns the greatest or the least value of a size over the steps of the enclosing loops, if that is evident."""
    while counters := [symbol for symbol in size.symbols() if symbol.bound is not None]:
        counter = next(c for c in counters if not any(c in o.bound.symbols() for o in counters if o.bound is not None))
        found = size.linear(counter)
        if not found or not (at_least(found[0], 0) or at_least(-found[0], 0)) or counter.bound is None:
            return None
        size = size.substitute({counter: counter.bound - 1 if at_least(found[0], 0) == greatest else ZERO})
    return size


def _check_within(scope: Scope, low: Size, high: Size, limit: Size, span: Span, what: str, size: Size) -> None:
    """Raises a compile error if `low < 0` or `high > limit` is certain to happen."""
    counters = [symbol for bound in (low, high) for symbol in bound.symbols() if symbol.origin is Origin.LOOP]
    if scope.is_conditional or any(c.bound is not None and c.bound.constant == 0 for c in counters):
        return
    least, excess = _extreme(low, greatest=False), _extreme(high - limit, greatest=True)
    if (least is not None and at_least(-least, 1)) or (excess is not None and at_least(excess, 1)):
        note = "an index that is computed from a loop's variable never counts from the end" if counters else None
        raise error("E0411", f"this {what} is out of range for an axis of size {with_value(size)}", span, note=note)


def position(scope: Scope, index: Expr, size: Size) -> Size:
    """Returns an int index as a size in `[0, size)`, after any check that it needs."""
    site = tree.Site("DomainError", index.span, "index {0} is out of range for an axis of size {1}")
    known = ops.known_size(expect_kind(index, "an index", Kind.INT))
    if known is not None:
        never_wraps = at_least(known, 0) or any(symbol.origin is Origin.LOOP for symbol in known.symbols())
        if never_wraps or at_least(-known, 1):
            start = known if never_wraps else known + size
            _check_within(scope, start, start + 1, size, index.span, "index", size)
            ops.require(scope, [(ZERO, "<=", start), (start, "<", size)], site, known, size)
            return start
    index, symbol = scope.named(index), scope.symbol("i")
    ops.require(scope, [(-size, "<=", index), (index, "<", size)], site, index, size)
    scope.emit(tree.Define(symbol, apply(WRAP, ScalarType(Kind.INT), index.span, index, size=size)))
    return Size.of(symbol)


def _bound(scope: Scope, node: s.Node | None) -> tuple[Size, bool] | None:
    """Returns a slice's bound, and whether that counts from the end."""
    if node is None:
        return None
    size = check_size(scope, node)
    if at_least(-size, 1) and not size.symbols():
        return -size, True
    if isinstance(node, s.Unary) and size.symbols():
        raise error(
            "E0412",
            "only a constant can count from the end",
            node.span,
            help="subtract it from the axis's size, as in `x[n - k:]`",
        )
    ops.require_size(scope, size, node.span)
    return size, False


def _slice(scope: Scope, node: s.Slice, size: Size, clamps: bool) -> AxisPart | None:
    if not (node.start or node.stop or node.step):
        return None
    step = check_size(scope, node.step).constant if node.step else 1
    if step is None or step < 1:
        raise error("E0412", "a step is a positive constant", node.span, help="to reverse an axis, use `flip`")
    (start, start_back), (stop, stop_back) = (
        _bound(scope, node.start) or (ZERO, False),
        _bound(scope, node.stop) or (ZERO, True),
    )
    first, last = size - start if start_back else start, size - stop if stop_back else stop
    if not clamps:
        _check_within(scope, first, last, size, node.span, "slice", size)
        _check_within(scope, last - first, first, size, node.span, "slice", size)
        site = tree.Site("DomainError", node.span, "the slice {0}:{1} does not fit an axis of size {2}")
        ops.require(scope, [(ZERO, "<=", first), (first, "<=", last), (last, "<=", size)], site, first, last, size)
        return AxisPart(first, sizes.cdiv(last - first, step), step)
    first = sizes.maximum(first, 0)
    length = sizes.minimum(start, size) - stop if start_back and stop_back else sizes.minimum(last, size) - first
    return AxisPart(first, sizes.cdiv(sizes.maximum(length, 0), step), step)


Item = s.Slice | s.NewAxis | Expr


def _items(scope: Scope, node: s.Subscript, value: Expr) -> list[tuple[Item, int]]:
    """Checks a subscript's items, and pairs each with the first axis that it applies to. `...` is left out."""

    def checked(item: s.Node) -> Item | s.AnyAxes:
        return item if isinstance(item, s.Slice | s.NewAxis | s.AnyAxes) else scope.check(item)

    def width(item: Item | s.AnyAxes) -> int:
        if isinstance(item, Expr) and isinstance(item.type, TensorType) and item.type.dtype is DType.BOOL:
            return item.type.rank
        return int(not isinstance(item, s.NewAxis | s.AnyAxes))

    items, axes = scope.each(checked, node.items), value.tensor.axes
    spare = len(axes) - sum(map(width, items))
    if spare < 0:
        message = f"this indexes {count(len(axes) - spare, 'axis')}, but there {'is' if len(axes) == 1 else 'are'} only {len(axes)}"
        raise error("E0412", message, node.span, describe(value))
    if len(dots := [item for item in items if isinstance(item, s.AnyAxes)]) > 1:
        raise error("E0412", "an index can have only one `...`", dots[1].span)
    result, at = list[tuple[Item, int]](), 0
    for item in items:
        if not isinstance(item, s.AnyAxes):
            if any(axis.is_block for axis in axes[at : at + width(item)]):
                raise error(
                    "E0412",
                    "the axes under `...` cannot be indexed",
                    item.span,
                    describe(value),
                    help="skip them, as in `x[..., 0]`",
                )
            result.append((item, at))
        at += spare if isinstance(item, s.AnyAxes) else width(item)
    return result


def _windows(scope: Scope, items: Sequence[tuple[Item, int]], type_: TensorType, clamps: bool) -> list[AxisPart | None]:
    windows: list[AxisPart | None] = [None] * type_.rank
    for item, at in items:
        if isinstance(item, s.Slice):
            windows[at] = _slice(scope, item, type_.shape[at], clamps)
        elif isinstance(item, Expr) and not isinstance(item.type, TensorType):
            windows[at] = AxisPart(position(scope, item, type_.shape[at]), ONE, point=True)
    return windows


def _check_mask(scope: Scope, mask: Expr, axes: Sequence[Axis], value: Expr) -> None:
    if not axes or not all(scope.same_size(a.size, b, mask.span) for a, b in zip(axes, mask.tensor.shape, strict=True)):
        wanted = f"`{show_shape(axes)}`" if axes else "at least one axis"
        raise error("E0412", f"this mask should cover {wanted}, but is `{show(mask.type)}`", mask.span, describe(value))


@dataclass(frozen=True)
class _Selection:
    """What the tensors in a subscript select."""

    source: Expr  # This is the indexed tensor, with the axes under each mask joined into one.
    indices: list[Expr]  # These are in range, and have one rank.
    axes: tuple[int, ...]  # Each index applies to one of these axes of the source.
    at: int  # The axes of the indices stand in the result from this position on.
    type: TensorType

    def gathered(self, span: Span) -> Expr:
        options = {"axes": self.axes, "at": self.at, "shape": self.type.shape}
        return apply(GATHER, self.type, span, self.source, *self.indices, **options)


def _select(scope: Scope, value: Expr, tensors: Sequence[tuple[Expr, int]], span: Span) -> _Selection:
    indices, axes, removed = list[Expr](), list[int](), 0
    for index, at in tensors:
        at -= removed
        if index.tensor.dtype is DType.BOOL:
            rank = index.tensor.rank
            _check_mask(scope, index, value.tensor.axes[at : at + rank], value)
            value, removed = ops.merge(value, at, at + rank), removed + rank - 1
            indices.append(replace(positions(scope, index, span), span=index.span))
        else:
            indices.append(guarded(scope, index, value.tensor.shape[at]))
        axes.append(at)
    indices, common = broadcast(scope, indices, span)
    # As in NumPy, the indices' axes come first unless the indexed axes are next to each other.
    at = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    kept = [axis for i, axis in enumerate(value.tensor.axes) if i not in axes]
    type_ = value.tensor.with_axes([*kept[:at], *(common or ()), *kept[at:]])
    return _Selection(value, indices, tuple(axes), at, type_)


def check_subscript(scope: Scope, node: s.Subscript, value: Expr) -> Expr:
    if isinstance(value.type, ListType | TupleType):
        if len(node.items) != 1 or isinstance(node.items[0], s.Slice | s.AnyAxes | s.NewAxis):
            raise error("E0412", f"`{show(value.type)}` takes one int as its index", node.span)
        index = scope.check(node.items[0])
        if isinstance(value.type, ListType) and isinstance(index.type, ScalarType):
            return tree.Element(value.type.element, node.span, value, position(scope, index, value.type.length))
        known = ops.known_size(index)
        if isinstance(value.type, ListType) or known is None or known.constant is None:
            wanted = "an int" if isinstance(value.type, ListType) else "a constant"
            raise error("E0412", f"`{show(value.type)}` takes {wanted} as its index", index.span)
        if not -len(value.type.members) <= known.constant < len(value.type.members):
            raise error("E0411", f"`{show(value.type)}` has no member {known.constant}", index.span)
        return tree.Member(
            value.type.members[known.constant], node.span, value, known.constant % len(value.type.members)
        )
    items = _items(scope, node, expect_tensor(value, "indexing"))
    windows = _windows(scope, items, value.tensor, clamps=True)
    new_axes = [at for item, at in items if isinstance(item, s.NewAxis)]

    def moved(at: int) -> int:
        return at - sum(bool(w and w.point) for w in windows[:at]) + sum(new <= at for new in new_axes)

    places = [moved(at) for at, w in enumerate(windows) if not (w and w.point)]
    value = ops.align(ops.window(value, windows, node.span), places, len(places) + len(new_axes))
    tensors = [(item, moved(at)) for item, at in items if isinstance(item, Expr) and isinstance(item.type, TensorType)]
    return replace(_select(scope, value, tensors, node.span).gathered(node.span) if tensors else value, span=node.span)


def _spread(scope: Scope, part: Expr, target: TensorType, place: Span) -> Expr:
    """Broadcasts the right side of an update to the type of the place that it goes to."""
    if isinstance(part.type, ScalarType):
        return ops.fill(part, target, part.span)
    labels = (place, f"this is `{show(target)}`"), describe(part)
    if part.tensor.rank <= target.rank:
        axes, places = pair(scope, target.axes, part.tensor.axes, part.span, *labels, operand=part)
        if all(sizes.equal(a.size, b) for a, b in zip(axes, target.shape, strict=True)):
            return ops.expand(ops.align(part, places, target.rank), target.axes)
    raise error("E0404", f"`{show(part.type)}` does not fit in `{show(target)}`", part.span, *labels)


def _update_masked(scope: Scope, value: Expr, mask: Expr, at: int, part: Expr, span: Span) -> Expr:
    """Checks `value[mask] = part`. Only a part with a row for each true element needs to know where those are."""
    axes, covered = value.tensor.axes, range(at, at + mask.tensor.rank)
    _check_mask(scope, mask, axes[at : covered.stop], value)
    target = TensorType(value.tensor.dtype, (*axes[:at], Axis(ONE), *axes[covered.stop :]))
    if not (isinstance(part.type, TensorType) and part.type.rank == target.rank and part.type.shape[at] != 1):
        places = [*range(at), -1, *range(covered.stop, len(axes))]
        new = ops.align(_spread(scope, part, target, span), places, len(axes))
        return apply(_WHERE, TensorType(target.dtype, axes), span, ops.align(mask, covered, len(axes)), new, value)
    rows, found = part.type.axes[at], positions(scope, mask, span)
    site = tree.Site("ShapeError", span, "the mask selects {0} elements, but {1} are given")
    ops.require(scope, [(found.tensor.shape[0], "==", rows.size)], site, found.tensor.shape[0], rows.size)
    target = target.with_axes([*axes[:at], rows, *axes[covered.stop :]])
    extents = ops.merge(value, at, covered.stop).tensor.shape
    numbers = indexed_rows(extents, [ops.retype(found, TensorType(DType.I64, (rows,)))], [at], at, target.axes, span)
    return scatter("replace", value, numbers, _spread(scope, part, target, span), span)


def _update_selected(scope: Scope, value: Expr, tensors: Sequence[tuple[Expr, int]], part: Expr, span: Span) -> Expr:
    (first, at), *others = tensors
    if first.tensor.dtype is DType.BOOL and not others:
        return _update_masked(scope, value, first, at, part, span)
    chosen = _select(scope, value, tensors, span)
    numbers = indexed_rows(chosen.source.tensor.shape, chosen.indices, chosen.axes, chosen.at, chosen.type.axes, span)
    return scatter("replace", value, numbers, _spread(scope, part, replace(chosen.type, domain=None), span), span)


def check_update(scope: Scope, node: s.Subscript, value: Expr, part: Expr) -> Expr:
    """Returns `value`, with the elements that `node` selects replaced by `part`."""
    items = _items(scope, node, expect_tensor(value, "an update"))
    for item in (item for item, _ in items if isinstance(item, s.NewAxis)):
        raise error("E0412", "an update's target cannot add an axis", item.span, help="leave the `None` out")
    windows = _windows(scope, items, value.tensor, clamps=False)
    with scope.block("trial"):
        as_read = _windows(scope, items, value.tensor, clamps=True)
    # Once a slice is known to fit, it is as long as it would be if it were read: `u[1:] = u[:-1]`.
    shape = part.type.shape if isinstance(part.type, TensorType) else ()
    for i, (window, read) in enumerate(zip(windows, as_read, strict=True)):
        if window and read and any(sizes.equal(read.length, size) for size in shape):
            windows[i] = replace(window, length=read.length)
    part = stored_as(scope, part, value.tensor.dtype, "this update")
    tensors = [
        (item, at - sum(bool(w and w.point) for w in windows[:at]))
        for item, at in items
        if isinstance(item, Expr) and isinstance(item.type, TensorType)
    ]
    if not tensors:
        target = TensorType(value.tensor.dtype, tuple(ops.window_axes(value.tensor, windows)))
        return ops.update(value, windows, _spread(scope, part, target, node.span), node.span)
    # The ints and the slices are applied first, as they are when reading.
    changed = _update_selected(scope, ops.window(value, windows, node.span), tensors, part, node.span)
    return ops.update(value, windows, changed, node.span) if any(windows) else changed
