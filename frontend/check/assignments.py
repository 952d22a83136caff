"""Assignment to a name, to a part of a tensor or a field, and through a `mut` argument."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from shapescript.dialect.types import TensorType
from shapescript.frontend.diagnostics import error
from shapescript.frontend.items.annotations import check_not_reserved
from shapescript.frontend.rules import indexing, lists
from shapescript.frontend.rules.fields import field_position
from shapescript.frontend.rules.matching import members, prove
from shapescript.frontend.rules.operations import retype
from shapescript.frontend.rules.scope import Checked, Scope, unwrapped
from shapescript.frontend.source import Span
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.tree import Expr
from shapescript.frontend.typed.types import ListType, StructType, TupleType, forget, show


def _path(node: s.Node) -> list[str]:
    """Returns the variable and the fields that lead to an assignable place, or nothing if the node is not one."""
    match unwrapped(node):
        case s.Name(_, text):
            return [text]
        case s.Field(_, value, name) if outer := _path(value):
            return [*outer, name.text]
        case s.Subscript(_, value):
            return _path(value)
    return []


def assigned_names(target: s.Node) -> list[str]:
    return (
        [name for item in target.items for name in assigned_names(item)]
        if isinstance(target, s.Tuple)
        else _path(target)[:1]
    )


def _bind(scope: Scope, name: s.Name, value: Expr) -> None:
    check_not_reserved(name)
    if name.text in scope.function.size_parameters:
        raise error("E0503", f"`{name.text}` is a size, and cannot be assigned to", name.span)
    if declared := scope.mutable.get(name.text):
        value = prove(scope, value, forget(declared), f"the `mut` parameter `{name.text}`")
    last = scope.statements[-1] if scope.statements else None
    if (
        isinstance(last, tree.Call)
        and isinstance(value, tree.Local)
        and last.targets == (value.name,)
        and value.name[0] == "%"
    ):
        scope.statements[-1] = replace(last, targets=(name.text,))
    else:
        scope.emit(tree.Assign(name.text, value))
    scope.locals[name.text] = value.type
    scope.observe(name.span, value.type)


def _with_indices_checked(scope: Scope, target: s.Node) -> s.Node:
    """Evaluates the indices in an assignment's target, so that reading and then writing it evaluates them only once."""

    def checked(item: s.Node) -> s.Node:
        if isinstance(item, s.Slice | s.AnyAxes | s.NewAxis | Checked):
            return item
        return Checked(item.span, scope.named(scope.check(item)), item)

    match target:
        case s.Subscript(_, inner, items):
            return replace(target, value=_with_indices_checked(scope, inner), items=tuple(scope.each(checked, items)))
        case s.Field(_, inner):
            return replace(target, value=_with_indices_checked(scope, inner))
    return target


def augment(scope: Scope, target: s.Node, operator: str, source: s.Node, span: Span) -> None:
    """Checks `target += source` and the like."""
    if not _path(target):
        raise error("E0503", "this cannot be assigned to", target.span)
    target = _with_indices_checked(scope, target)
    assign(scope, target, scope.check(s.Binary(span, operator, target, source)))


def assign(scope: Scope, target: s.Node, value: Expr) -> None:
    match _with_indices_checked(scope, target) if _path(target) else target:
        case s.Name(_, "_"):
            pass
        case s.Name() as name:
            _bind(scope, name, value)
        case s.Tuple(span, items):
            if not isinstance(value.type, TupleType) or len(value.type.members) != len(items):
                raise error("E0302", f"cannot take `{show(value.type)}` apart into {len(items)} values", span)
            # All are read before any is assigned, so `a, b = b, a` swaps.
            parts = []
            for member in members(scope, value):
                parts.append(tree.Local(member.type, member.span, scope.temporary()))
                scope.emit(tree.Assign(parts[-1].name, member))
            for item, part in zip(items, parts, strict=True):
                assign(scope, item, part)
        case s.Subscript(_, inner) as place if _path(inner):
            whole = scope.check(inner)
            update = lists.replace_element if isinstance(whole.type, ListType) else indexing.check_update
            assign(scope, inner, update(scope, place, whole, value))
        case s.Field(span, inner, name) if _path(inner):
            whole = scope.check(inner)
            position = field_position(whole, name)
            assert isinstance(whole.type, StructType)
            fields = members(scope, whole)
            fields[position] = prove(scope, value, whole.type.members[position], f"the field `{name.text}`")
            assign(scope, inner, tree.Aggregate(whole.type, span, tuple(fields)))
        case _:
            raise error("E0503", "this cannot be assigned to", target.span)


def check_exclusive(scope: Scope, changed: Mapping[str, s.Node], arguments: Mapping[str, s.Node]) -> None:
    """Checks that each `mut` argument can be assigned to, and that no other argument overlaps it."""
    for name, node in changed.items():
        if not (path := _path(node)):
            raise error("E0503", f"`{name}` is `mut`, so it needs a variable, or a part of one", node.span)
        if "comprehension" in scope.enclosing:
            raise error(
                "E0503", "nothing can be changed from inside a comprehension", node.span, help="use a `for` loop"
            )
        if read := next((read for read in scope.pending_reads if read.text == path[0]), None):
            message = f"`{path[0]}` changes here, in the middle of an expression that reads it"
            raise error(
                "E0503", message, node.span, (read.span, "read here"), help="make the call a statement of its own"
            )
        for other_name, other in arguments.items():
            theirs = _path(other)
            if other_name != name and theirs and path[: len(theirs)] == theirs[: len(path)]:
                raise error(
                    "E0503",
                    f"`{name}` is `mut`, and may overlap `{other_name}`",
                    node.span,
                    (other.span, "also passed here"),
                )


def write_back(scope: Scope, node: s.Node, value: Expr) -> None:
    """Gives a `mut` argument its new value, under the axis names that it had."""
    node = unwrapped(node)
    if isinstance(node, s.Name) and isinstance(before := scope.local(node), TensorType):
        value = retype(value, forget(before))
    assign(scope, node, value)
