"""Reads an expression where a size is needed, such as a slice's bound or a loop's count."""

from __future__ import annotations

from shapescript.dialect.sizes import Size
from shapescript.dialect.types import Axis, ScalarType
from shapescript.frontend.diagnostics import error
from shapescript.frontend.rules import operations as ops
from shapescript.frontend.rules.scope import Scope, unwrapped
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed.types import show


def names_in(node: s.Node) -> list[s.Name]:
    match node:
        case s.Name():
            return [node]
        case s.Unary(_, _, operand):
            return names_in(operand)
        case s.Binary(_, _, left, right):
            return names_in(left) + names_in(right)
        case s.Call(_, _, arguments):
            return [name for argument in arguments for name in names_in(argument.value)]
    return []


def check_size(scope: Scope, node: s.Node) -> Size:
    """Checks an expression that must be a size. `/` must divide exactly here, as it must in a type."""
    node = unwrapped(node)
    for name in names_in(node):
        if scope.local(name) is not None and ops.known_size(value := scope.check(name)) is None:
            help = (
                "a parameter that is used as a size is declared `n: size`"
                if isinstance(value.type, ScalarType)
                else None
            )
            raise error("E0402", f"`{name.text}` is `{show(value.type)}` here, not a size", name.span, help=help)
    return scope.annotations().size(node)


def check_axis(scope: Scope, node: s.Node) -> Axis:
    """Checks the size of a new axis. If it is written as an axis's name, the new axis has that name."""
    size = check_size(scope, node)
    ops.require_size(scope, size, node.span)
    return Axis(size, node.text if isinstance(node, s.Name) and node.text not in scope.locals else None)
