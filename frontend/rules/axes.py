"""Finds axes, and broadcasts. Sizes decide what is legal, and names only serve to find axes."""

from __future__ import annotations

import re
from collections.abc import Sequence

from shapescript.dialect import sizes
from shapescript.dialect.sizes import ONE
from shapescript.dialect.types import Axis, TensorType
from shapescript.frontend.diagnostics import Diagnostic, Failure, Label, error, unknown
from shapescript.frontend.rules.operations import align
from shapescript.frontend.rules.scope import Scope
from shapescript.frontend.source import Span
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed.tree import Expr
from shapescript.frontend.typed.types import show, show_shape

# This matches a variable, a field or a part of one, which is short enough to repeat in a message.
_PLACE = r"[\w.]+(\[[^][\n]*\])*"


def describe(value: Expr) -> Label:
    return value.span, f"this is `{show(value.type)}`"


def with_value(size: sizes.Size) -> str:
    """Words a size for a note, with its value if it is made of dims, as in "`S` = 16"."""
    if size.literal is not None:
        return str(size)
    return f"`{size}`" + ("" if size.constant is None else f" = {size.constant}")


def matches(axes: Sequence[Axis], name: str | None, size: sizes.Size | None) -> list[int]:
    """Returns the positions of the axes with that name or, if there are none, of those that provably have that size."""
    named = [i for i, axis in enumerate(axes) if name and axis.name == name]
    return named or [i for i, axis in enumerate(axes) if size is not None and sizes.provably_equal(axis.size, size)]


def _ambiguous(wanted: str, axes: Sequence[Axis], found: Sequence[int], span: Span, *labels: Label) -> Failure:
    renamed = [Axis(axis.size, f"a{found.index(i) + 1}") if i in found else axis for i, axis in enumerate(axes)]
    message = f"`{wanted}` could be axis {' or '.join(str(i + 1) for i in found)} of `{show_shape(axes)}`"
    return error(
        "E0406", message, span, *labels, help=f"give the axes names of their own, with `as {show_shape(renamed)}`"
    )


def find(scope: Scope, value: Expr, node: s.Node) -> int:
    axes, annotations = value.tensor.axes, scope.annotations()
    names = [axis.name for axis in axes if axis.name]
    if isinstance(node, s.Name):
        known = annotations.axis_named(node)
        found = matches(axes, node.text, known.size if known else None)
    elif (size := annotations.size(node)).literal is not None:
        meant = axes[size.literal].name if -len(axes) <= size.literal < len(axes) else None
        fix = f"write `over={meant}`" if meant else "name the axis first, as in `x as [rows=3 columns=4]`"
        raise error("E0405", "`over=` takes an axis's name, not a number", node.span, describe(value), help=fix)
    else:
        found = matches(axes, None, size)
    if len(found) > 1:
        raise _ambiguous(node.span.text, axes, found, node.span, describe(value))
    if not found:
        help = f"its named axes are {', '.join(f'`{name}`' for name in names)}" if names else None
        raise unknown("E0405", f"`{show(value.type)}` has no axis `{node.span.text}`", node.span, names, help)
    return found[0]


def find_all(scope: Scope, value: Expr, node: s.Node | None) -> tuple[int, ...]:
    """Returns the positions of the axes that `over=` names, in rising order.

    With no `over=`, it returns all of them.
    """
    if node is None:
        return tuple(range(value.tensor.rank))
    found = [find(scope, value, item) for item in (node.items if isinstance(node, s.Tuple) else [node])]
    if len(set(found)) < len(found):
        raise error("E0406", "this names one axis twice", node.span, describe(value))
    return tuple(sorted(found))


def _names_elsewhere(name: str | None, axes: Sequence[Axis], position: int) -> bool:
    return any(axis.name == name for i, axis in enumerate(axes) if i != position)


def _claim(operand: Expr | None, axes: Sequence[Axis]) -> str:
    """Words a claim to suggest. `as` binds more loosely than any operator, so the parentheses are part of the fix."""
    if operand is None:
        return "as"
    text = operand.span.text
    return f"({text if re.fullmatch(_PLACE, text) else '...'} as {show_shape(axes)})"


def _meant(left: Sequence[Axis], right: Sequence[Axis]) -> list[Axis] | None:
    """Guesses the shape that was meant for `right`, so that an error can suggest a claim.

    Each axis that `left` lacks is replaced by the one that it may well equal, as `min(n, P)` may equal `n`.
    """
    found = [[] if axis.size == 1 else matches(left, axis.name, axis.size) for axis in right]
    meant, start = list(right), 0
    for i, axis in enumerate(right):
        if axis.size == 1:
            continue
        end = next((later[-1] for later in found[i + 1 :] if later), len(left))
        possible = found[i] or [
            j
            for j in range(start, end)
            if not (
                axis.is_block or left[j].is_block or left[j].size == 1 or sizes.never_equal(left[j].size, axis.size)
            )
        ]
        likely = [j for j in possible if {*left[j].size.symbols()} & {*axis.size.symbols()}] or possible
        if len(likely) != 1 or likely[0] < start:
            return None
        meant[i], start = axis if found[i] else left[likely[0]], likely[0] + 1
    return meant


def pair(
    scope: Scope, left: Sequence[Axis], right: Sequence[Axis], span: Span, *labels: Label, operand: Expr | None = None
) -> tuple[list[Axis], list[int]]:
    """Broadcasts `right` against `left`, which has at least its rank.

    It returns the result's axes, and the position among them of each axis of `right`. `operand` is the value that has
    the shape `right`, on which an error can suggest a claim.
    """

    def mismatch(note: str, help: str | None = None) -> Failure:
        message = f"cannot broadcast `{show_shape(left)}` with `{show_shape(right)}`"
        return error("E0404", message, span, *labels, note=note, help=help)

    places = list(range(len(right)))
    if len(right) < len(left):
        for i, axis in enumerate(right):
            found = [-1] if axis.size == 1 else matches(left, axis.name, axis.size)
            if len(found) > 1:
                raise _ambiguous(str(axis), left, found, span, *labels)
            if not found:
                help = "pair the axes by position with `x[:, None]`, or give this one another's name with `as`"
                if meant := _meant(left, right):
                    help = f"if {with_value(axis.size)} equals {with_value(meant[i].size)}, say so with `{_claim(operand, meant)}`"
                raise mismatch(f"`{show_shape(left)}` has no axis `{axis}`", help)
            if 0 <= found[0] <= max(places[:i], default=-1):
                raise mismatch(f"`{axis}` comes in another order there", "put the axes in one order with `rearrange`")
            places[i] = found[0]
    result = list(left)
    for i, (place, axis) in enumerate(zip(places, right, strict=True)):
        if place < 0:
            continue
        other = left[place]
        if axis.is_block != other.is_block:
            raise mismatch(f"axis {place + 1}: `...` pairs only with itself")
        if other.size == 1 or axis.size == 1:
            result[place] = axis if axis.size != 1 or (other.size == 1 and not other.name) else other
            continue
        if not scope.same_size(other.size, axis.size, span):
            possible = not sizes.never_equal(other.size, axis.size)
            relation = "is not known to equal" if possible else "is not"
            note = f"axis {place + 1}: {with_value(other.size)} {relation} {with_value(axis.size)}"
            claimed = [
                left[p] if p >= 0 and 1 not in (a.size, left[p].size) else a for p, a in zip(places, right, strict=True)
            ]
            raise mismatch(note, f"if they are equal, say so with `{_claim(operand, claimed)}`" if possible else None)
        differ = axis.name and other.name and axis.name != other.name
        if differ and (_names_elsewhere(axis.name, left, place) or _names_elsewhere(other.name, right, i)):
            note = f"axis {place + 1} is `{other.name}` in one and `{axis.name}` in the other, so the names are crossed"
            raise mismatch(note, "transpose one with `rearrange`, or rename its axes with `as`")
        result[place] = other if other.name else axis
    return result, places


def broadcast(scope: Scope, operands: Sequence[Expr], span: Span) -> tuple[list[Expr], tuple[Axis, ...] | None]:
    """Gives every tensor the result's rank, and also returns the result's axes, or None if all operands are numbers."""
    tensors = [i for i, value in enumerate(operands) if isinstance(value.type, TensorType)]
    if not tensors:
        return list(operands), None
    first, *others = sorted(tensors, key=lambda i: -operands[i].tensor.rank)
    result, axes = list(operands), list(operands[first].tensor.axes)
    for i in others:
        own = operands[i].tensor.axes
        axes, places = pair(
            scope, axes, own, span, describe(operands[first]), describe(operands[i]), operand=operands[i]
        )
        result[i] = align(operands[i], places, len(axes))
        if i < first:  # The name on the left wins.
            for place, axis in zip(places, own, strict=True):
                if place >= 0 and axis.name and axis.size != 1:
                    axes[place] = Axis(axes[place].size, axis.name)
    return result, tuple(axes)


def warn_of_half_mask(scope: Scope, mask: Expr, aligned: Expr, axes: Sequence[Axis]) -> None:
    """Warns of a mask that hides queries where keys may have been meant, which no shape would reveal."""
    if not isinstance(mask.type, TensorType) or mask.type.rank == len(axes):
        return
    covered = [size != ONE for size in aligned.tensor.shape]
    for i, axis in enumerate(axes):
        for j in range(i + 1, len(axes)):
            if covered[i] and not covered[j] and sizes.provably_equal(axis.size, axes[j].size):
                words = [a.name if a.name and scope.axes.get(a.name) == a else str(a) for a in axes]
                renamed = " ".join(words[k] for k in range(len(axes)) if k == j or (covered[k] and k != i))
                message = f"this mask covers `{words[i]}` but not `{words[j]}`, which has the same size"
                help = f"to mask `{words[j]}`, claim the mask `as [{renamed}]`"
                scope.report(Diagnostic("W0402", message, mask.span, help=help))
