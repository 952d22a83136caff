"""Checks `assert` and `print`."""

from __future__ import annotations

from shapescript.dialect.types import Kind, TensorType
from shapescript.frontend.check import expressions
from shapescript.frontend.diagnostics import limits
from shapescript.frontend.rules.promotion import dtype_of, expect_kind
from shapescript.frontend.rules.scope import Scope
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed import tree


def _on_one_line(node: s.Node) -> str:
    return " ".join(node.span.text.split())


def check_assert(scope: Scope, node: s.Assert) -> None:
    condition = expect_kind(expressions.check(scope, node.condition), "`assert`", Kind.BOOL)
    message = tree.escaped(node.message or f"`{_on_one_line(node.condition)}` is false")
    if isinstance(condition.type, TensorType) and condition.type.rank:
        names = ("..." if axis.is_block else axis.name for axis in condition.type.axes)
        places = (f"{name}={{{i}}}" if name else f"{{{i}}}" for i, name in enumerate(names))
        message += f", at [{', '.join(places)}]"
    scope.emit(tree.Assert(condition, tree.Site("DomainError", node.span, message)))


def check_print(scope: Scope, node: s.Print) -> None:
    def checked(argument: s.Node) -> tree.Expr:
        dtype_of(value := expressions.check(scope, argument), "`print`")
        return scope.named(value)

    limits.PRINTED_VALUES.check(len(node.values), node.span)
    label = ", ".join(map(_on_one_line, node.values)) if node.label is None else node.label
    scope.emit(tree.Print(node.span, label, tuple(scope.each(checked, node.values))))
