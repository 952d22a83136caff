"""Checks the options of a builtin that slides a window along some axes, and finds the shape of its result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from shapescript.dialect import sizes
from shapescript.dialect.sizes import ONE, Size
from shapescript.dialect.types import Axis, TensorType
from shapescript.frontend.diagnostics import count, error
from shapescript.frontend.rules import axes
from shapescript.frontend.rules import operations as ops
from shapescript.frontend.rules.scope import Scope, unwrapped
from shapescript.frontend.rules.size_expressions import check_size
from shapescript.frontend.source import Span
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.tree import Expr


def _items(node: s.Node) -> Sequence[s.Node]:
    node = unwrapped(node)
    return node.items if isinstance(node, s.Tuple) else [node]


def ordered_axes(scope: Scope, x: Expr, node: s.Node) -> list[int]:
    """The positions that an `over=` names, in the order in which it names them."""
    axes.find_all(scope, x, node)
    return [axes.find(scope, x, item) for item in _items(node)]


def per_axis(scope: Scope, name: str, node: s.Node, rank: int) -> list[Size]:
    """An option is one size for all axes, or a tuple with one for each."""
    if len(items := _items(node)) not in (1, rank):
        message = f"`{name}` has {count(len(items), 'size')}, but `over=` names {count(rank, 'axis')}"
        raise error("E0301", message, node.span)
    found = [check_size(scope, item) for item in items]
    for size, item in zip(found, items, strict=True):
        ops.require_divisors(scope, size, item.span)
    return found * (rank // len(found))


def require_at_least(scope: Scope, size: Size, least: Size, span: Span, problem: str) -> None:
    """`problem` has `{0}` for the size and `{1}` for its bound. It is a compile error if it is certain."""
    if sizes.at_least(least, size + 1):
        raise error("E0415", problem.format(size.concrete(), least.concrete()), span)
    ops.require(scope, [(least, "<=", size)], tree.Site("ShapeError", span, problem), size, least)


class Sliding:
    """The options of one call, each with a size for every axis of `over`."""

    def __init__(self, scope: Scope, nodes: Mapping[str, s.Node], span: Span, over: Sequence[int]) -> None:
        self.scope, self.nodes, self.span, self.over = scope, nodes, span, over

    def option(self, name: str, least: int, default: Sequence[Size] = ()) -> list[Size]:
        if name not in self.nodes:
            return list(default) or [Size.of(least)] * len(self.over)
        found, span = per_axis(self.scope, name, self.nodes[name], len(self.over)), self.nodes[name].span
        for size in dict.fromkeys(found):
            require_at_least(self.scope, size, Size.of(least), span, f"`{name}` is {{0}}, but must be at least {{1}}")
        return found

    def slides(
        self, x: Expr, window: Sequence[Size], strides: Sequence[Size] = (), rounds_up: bool = False
    ) -> tuple[tuple[int | Size, ...], ...]:
        """Gives the fields of each `sliding.Slide`. With `rounds_up`, a last window may overhang the padding."""
        options = self.option("stride", 1, strides), self.option("padding", 0), self.option("dilation", 1)
        found = []
        for axis, size, stride, padding, dilation in zip(self.over, window, *options, strict=True):
            length, extent = x.tensor.shape[axis] + 2 * padding, dilation * (size - 1) + 1
            require_at_least(self.scope, size, ONE, self.span, "a window has {0} elements, but needs at least {1}")
            problem = "an axis has {0} elements with its padding, but a window spans {1}"
            require_at_least(self.scope, length, extent - (stride - 1) * rounds_up, self.span, problem)
            number = (length - extent + (stride - 1) * rounds_up) // stride + 1
            if rounds_up:  # The last window must not start in the padding after the axis.
                number = sizes.minimum(number, sizes.cdiv(length - padding, stride))
            found.append((axis, size, stride, padding, dilation, number))
        return tuple(found)


def resized(type_: TensorType, lengths: Mapping[int, Size]) -> TensorType:
    """An axis keeps its name, so that the next layer can find it by that."""
    return TensorType(type_.dtype, tuple(Axis(lengths.get(i, x.size), x.name) for i, x in enumerate(type_.axes)))


def expect_no_block(x: Expr, positions: Sequence[int], user: str) -> None:
    if any(x.tensor.axes[i].is_block for i in positions):
        raise error("E0405", f"{user} cannot work along `...`", x.span, axes.describe(x))


def choice(nodes: Mapping[str, s.Node], name: str, words: Sequence[str]) -> str:
    """An option that is written as one of some words. The first is its default."""
    if name in nodes and (text := nodes[name].span.text) not in words:
        listed = ", ".join(f"`{word}`" for word in words)
        raise error("E0301", f"`{name}` cannot be `{text}`", nodes[name].span, note=f"it is one of {listed}")
    return nodes[name].span.text if name in nodes else words[0]


def flag(nodes: Mapping[str, s.Node], name: str, default: bool = False) -> bool:
    return choice(nodes, name, ("true", "false") if default else ("false", "true")) == "true"
