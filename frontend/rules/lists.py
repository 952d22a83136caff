"""Builds lists of structs, and replaces their elements."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from shapescript.dialect.sizes import Size, Symbol
from shapescript.frontend.diagnostics import error, limits
from shapescript.frontend.rules import indexing
from shapescript.frontend.rules.matching import prove
from shapescript.frontend.rules.scope import Scope
from shapescript.frontend.source import Span
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.tree import Expr
from shapescript.frontend.typed.types import ListType, StructType, Type


def list_type(element: Type, length: Size, span: Span) -> ListType:
    (element,) = limits.members([element], span)
    limits.check_lists(type_ := ListType(element, length), "built", span)
    return type_


def check_list(scope: Scope, node: s.List) -> Expr:
    first, *others = scope.each(scope.check, node.items)
    if not isinstance(first.type, StructType):
        help = "join tensors with `stack(a, b)` or `concat(a, b, over=n)`"
        raise error("E0104", "brackets around values make a list, which holds only structs", node.span, help=help)
    others = scope.each(lambda each: prove(scope, each, first.type, "each element of this list"), others)
    return tree.Aggregate(list_type(first.type, Size.of(len(node.items)), node.span), node.span, (first, *others))


def replace_element(scope: Scope, node: s.Subscript, whole: Expr, value: Expr) -> Expr:
    limits.check_lists(whole.type, "changed", node.span)
    old = indexing.check_subscript(scope, node, whole)
    assert isinstance(old, tree.Element)
    return tree.WithElement(whole.type, node.span, whole, old.position, prove(scope, value, old.type, "this element"))


def collect(
    scope: Scope, counter: Symbol, count: Size, body: Sequence[tree.Statement], elements: Sequence[Expr], span: Span
) -> list[Expr]:
    """Emits a loop, and returns one list for each of `elements`, which are evaluated after each step."""
    named: Mapping[str, Expr] = {scope.temporary(): element for element in elements}
    lists: list[Expr] = [tree.Local(list_type(x.type, count, span), span, name) for name, x in named.items()]
    scope.emit(tree.Collect(span, counter, count, tuple(body), named))
    return lists
