"""Writes PyTorch's positional axes with names: patterns for reshapes and products, and `over=` for the rest.

A chain of views and permutations becomes one `rearrange`. Each step extends the pattern of the step before it, whose
own term is then left unused.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from shapescript.dialect import sizes
from shapescript.dialect.sizes import ONE, Dim, Size, Symbol
from shapescript.dialect.types import Axis
from shapescript.frontend.rules.axes import matches
from shapescript.importer import spelling
from shapescript.importer.terms import Term, is_one, same_shape

Side = Sequence[Sequence[Hashable]]  # each axis as its factors, of which an axis of 1 has none


@dataclass(frozen=True)
class Layout:
    """A term as a rearrangement of `source`, whose axes are `left`."""

    source: Term
    factors: Mapping[Hashable, Size]
    left: Side
    right: Side


def claim(x: Term, axes: Sequence[Axis]) -> Term:
    """`x` with these axes. The program checks at run time what the checker cannot prove of them."""
    usable = [axis if axis.name and x.body.can_name(axis.name, axis.size) else Axis(axis.size) for axis in axes]
    return x.body.let(f"{x} as {spelling.shape(usable)}")


def with_shape(x: Term, shape: Sequence[Size]) -> Term:
    """`x`, with sizes that PyTorch knows to equal its own."""
    if all(map(sizes.provably_equal, x.shape, shape)):
        return x
    return claim(x, [Axis(size, axis.name) for axis, size in zip(x.axes, shape, strict=True)])


def with_common_axes(tensors: Sequence[Term]) -> list[Term]:
    """Gives tensors of one rank the same name and size wherever their axes meet."""
    common: list[Axis] = []
    for axes in zip(*(x.axes for x in tensors), strict=True):
        long, taken = (
            [axis for axis in axes if not is_one(axis.size)] or [Axis(ONE)],
            {a.name for a in common if a.name},
        )
        free = (axis for axis in long if axis.name not in taken)
        common.append(next(free, None) or Axis(long[0].size, tensors[0].body.new_label(taken)))
    wanted = [[Axis(ONE) if is_one(a.size) else b for a, b in zip(x.axes, common, strict=True)] for x in tensors]
    return [x if list(x.axes) == axes else claim(x, axes) for x, axes in zip(tensors, wanted, strict=True)]


def over(x: Term, positions: Sequence[int]) -> tuple[Term, str]:
    """Gives `x`, with names for those axes if it needs them, and what to write after `over=`."""
    words: dict[int, str] = {}
    for i in positions:
        axis = x.axes[i]
        name = axis.name or (axis.size.atom.name if isinstance(axis.size.atom, Symbol | Dim) else None)
        if name and matches(x.axes, name, axis.size) == [i]:
            words[i] = name
    if missing := [i for i in positions if i not in words]:
        for i in missing:
            words[i] = x.body.new_label([*words.values(), *(axis.name for axis in x.axes)])
        x = claim(x, [Axis(axis.size, words.get(i, axis.name)) for i, axis in enumerate(x.axes)])
        return over(x, positions)
    listed = ", ".join(words[i] for i in positions)
    return x, listed if len(positions) == 1 else f"({listed})"


def _labels(operands: Sequence[tuple[Term, Side]], factors: Mapping[Hashable, Size]) -> dict[Hashable, str]:
    """A name for each factor. A pattern may not give one axis the name that its operand has for another."""
    body, labels = operands[0][0].body, dict[Hashable, str]()
    holders = [(axis.name, list(group)) for x, side in operands for axis, group in zip(x.axes, side, strict=True)]

    def fits(name: str, key: Hashable) -> bool:
        for x, side in operands:
            own = [axis.name for axis, group in zip(x.axes, side, strict=True) if list(group) == [key]]
            if own and name not in own and any(axis.name == name for axis in x.axes):
                return False
        return name not in labels.values() and body.can_name(name, factors[key])

    for key, size in factors.items():
        wanted = [name for name, group in holders if name and group == [key]]
        wanted += [size.atom.name] if isinstance(size.atom, Symbol | Dim) else []
        if name := next((name for name in wanted if fits(name, key)), None):
            labels[key] = name
    outer = {key for _, group in holders for key in group[:-1]}  # These are often the heads of attention.
    for key in factors:
        if key not in labels:
            labels[key] = body.new_label([*labels.values(), *(name for name, _ in holders)], "h" * (key in outer))
    return labels


def _spell_side(side: Side, labels: Mapping[Hashable, str]) -> str:
    groups = (" ".join(labels[key] for key in group) or "1" for group in side)
    return " ".join(f"({text})" if " " in text else text for text in groups)


def _pattern(function: str, layout: Layout) -> Term:
    """A call of `rearrange` or `repeat`, with the sizes that the pattern cannot infer."""
    x, factors = layout.source, layout.factors
    labels = _labels([(x, layout.left)], factors)
    unknown = [key for key in factors if labels[key] != spelling.size(factors[key])]
    inferred = {found[-1] for group in layout.left if (found := [key for key in group if key in unknown])}
    given = "".join(f", {labels[key]}={spelling.size(factors[key])}" for key in unknown if key not in inferred)
    left, right = _spell_side(layout.left, labels), _spell_side(layout.right, labels)
    return x.body.let(f"{function}({x}, {left} -> {right}{given})")


def _own_layout(x: Term) -> Layout:
    side = [[] if is_one(size) else [i] for i, size in enumerate(x.shape)]
    return Layout(x, {i: size for i, size in enumerate(x.shape) if side[i]}, side, side)


def _rearranged(layout: Layout) -> Term:
    x = layout.source
    if layout.left == layout.right:
        return x
    term = _pattern("rearrange", layout) if x.rank else x.body.let(f"{x}[{', '.join(['None'] * len(layout.right))}]")
    term.layout, term.constant, term.role = layout, x.constant, x.role
    return term


def permute(x: Term, order: Sequence[int]) -> Term:
    if list(order) == list(range(x.rank)):
        return x
    layout = x.layout or _own_layout(x)
    return _rearranged(replace(layout, right=[layout.right[i] for i in order]))


def move(x: Term, source: int, destination: int) -> Term:
    order = [i for i in range(x.rank) if i != source]
    return permute(x, [*order[:destination], source, *order[destination:]])


def _regrouped(layout: Layout, shape: Sequence[Size]) -> Layout | None:
    """Deals the factors out to the axes of `shape`, and splits one where an axis ends inside it."""
    named, factors, left = layout.source.body.draft.named, dict(layout.factors), layout.left
    pending, right = [key for group in layout.right for key in group], list[list[Hashable]]()
    for size in shape:
        right.append([])
        while not is_one(size):
            if not pending:
                return None
            key = pending.pop(0)
            if (rest := sizes.divide_exactly(size, factors[key])) is None:
                if (inner := sizes.divide_exactly(factors[key], size)) is None:
                    return None
                new, rest = (key, len(factors)), ONE
                factors[key], factors[new] = named(size), named(inner)
                left = [[k for old in group for k in ([old, new] if old == key else [old])] for group in left]
                pending.insert(0, new)
            right[-1].append(key)
            size = rest
    return None if pending else Layout(layout.source, factors, left, right)


def reshape(x: Term, shape: Sequence[Size]) -> Term:
    if same_shape(x.shape, shape):
        return x
    for layout in (x.layout, _own_layout(x)):
        if layout and (found := _regrouped(layout, shape)):
            return _rearranged(found)
    # The axes do not nest, or the sizes are equal only by what PyTorch has assumed about them.
    own = _own_layout(x)
    flat = with_shape(_rearranged(replace(own, right=[list(own.factors)])), [sizes.product(shape)])
    side = [[] if is_one(size) else [i] for i, size in enumerate(shape)]
    factors: dict[Hashable, Size] = {i: size for i, size in enumerate(shape) if side[i]}
    return _rearranged(Layout(flat, factors, [list(factors)], side))


def unsqueeze(x: Term, *positions: int) -> Term:
    """`positions` are those of the new axes in the result."""
    rest = iter(x.shape)
    return reshape(x, [ONE if i in positions else next(rest) for i in range(x.rank + len(positions))])


def flatten(x: Term) -> Term:
    return reshape(x, [sizes.product(x.shape)])


def expand(x: Term, shape: Sequence[Size]) -> Term:
    """Broadcasts as PyTorch does, from the last axis."""
    own, extra = _own_layout(x), len(shape) - x.rank
    right, factors = [*([] for _ in range(extra)), *own.right], dict(own.factors)
    for i, size in enumerate(shape):
        if not right[i] and not is_one(size):
            right[i], factors["new", i] = [("new", i)], size
    if len(factors) == len(own.factors):
        return with_shape(unsqueeze(x, *range(extra)), shape)
    if not x.rank:
        term = x.body.let(f"full({x.dtype}{spelling.shape(map(Axis, shape))}, {x})")
    else:
        term = with_shape(_pattern("repeat", Layout(x, factors, own.left, right)), shape)
    term.constant = x.constant
    return term


def einsum(a: Term, left: Sequence[Hashable], b: Term, right: Sequence[Hashable], result: Sequence[Hashable]) -> Term:
    """An axis of 1 broadcasts, and an operand's own permutation moves into the pattern."""
    factors: dict[Hashable, Size] = {}
    operands: list[tuple[Term, Side]] = []
    for x, keys in ((a, left), (b, right)):
        side = [[] if is_one(size) else [key] for key, size in zip(keys, x.shape, strict=True)]
        shape = [factors.setdefault(g[0], size) if g else size for g, size in zip(side, x.shape, strict=True)]
        x = x if same_shape(x.shape, shape) else with_shape(x, shape)
        if (layout := x.layout) and all(len(group) <= 1 for group in (*layout.left, *layout.right)):
            found = {tuple(group): own for group, own in zip(layout.right, side, strict=True)}
            x, side = layout.source, [found[tuple(group)] if group else [] for group in layout.left]
        operands.append((x, side))
    labels = _labels(operands, factors)
    inputs = ", ".join(_spell_side(side, labels) for _, side in operands)
    output = _spell_side([[key] if key in factors else [] for key in result], labels)
    return a.body.let(f"einsum({operands[0][0]}, {operands[1][0]}: {inputs} -> {output})")
