"""Checks an expression, and hands each form to the module that knows it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from shapescript.dialect.sizes import ONE, Size, Symbol
from shapescript.dialect.types import DTYPES, Index, ScalarType, TensorType
from shapescript.frontend import builtins
from shapescript.frontend.check import calls, claims, higher_order
from shapescript.frontend.check.ranges import check_steps
from shapescript.frontend.diagnostics import Failure, error, limits, unknown
from shapescript.frontend.items import functions
from shapescript.frontend.items.annotations import Struct, check_distinct
from shapescript.frontend.rules import indexing, lists
from shapescript.frontend.rules import operations as ops
from shapescript.frontend.rules.fields import no_shape, read_field
from shapescript.frontend.rules.promotion import TENSOR_DTYPES, dtype_of
from shapescript.frontend.rules.scope import Checked, Scope, unwrapped
from shapescript.frontend.rules.size_expressions import check_size, names_in
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.syntax.parse_expressions import DERIVATIVES
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.tree import Expr
from shapescript.frontend.typed.types import StructType, TupleType, forget, show, symbols_in


def check(scope: Scope, node: s.Node) -> Expr:
    value = _check(scope, node)
    if not isinstance(node, s.Name | s.Field | s.Pipe | Checked):  # Those have types that were checked before.
        limits.check_type(value.type, node.span)
    scope.observe(node.span, value.type)
    return value if isinstance(node, s.Pipe | Checked) else replace(value, span=node.span)


def _check(scope: Scope, node: s.Node) -> Expr:
    match node:
        case Checked(_, value):
            return value
        case s.Literal(span, number):
            return ops.literal(number, span)
        case s.Unary(span, "-", s.Literal(_, number)) if not isinstance(number, bool):
            return ops.literal(-number, span)
        case s.Name():
            return _name(scope, node)
        case s.Unary(span, operator, operand):
            return builtins.call_operator(scope, f"unary {operator}", span, [operand])
        case s.Binary(span, operator, left, right):
            return builtins.call_operator(scope, operator, span, [left, right])
        case s.Call():
            return _call(scope, node)
        case s.Pipe(_, source, stage):
            return check(scope, with_piped(stage, Checked(source.span, check(scope, source), source)))
        case s.Cast(_, operator, source):
            return (claims.check_claim if operator == "as" else claims.check_conversion)(
                scope, node, check(scope, source)
            )
        case s.Subscript(_, s.Field(_, source, s.Name(_, "shape")) as field, (index,)):
            whole = check(scope, source)
            if isinstance(whole.type, TensorType):
                raise no_shape(whole, node, ops.known_size(check(scope, index)))
            return indexing.check_subscript(scope, node, read_field(field, whole))
        case s.Subscript(_, source):
            return indexing.check_subscript(scope, node, check(scope, source))
        case s.Field(_, source):
            return read_field(node, check(scope, source))
        case s.Tuple(span, items):
            members = scope.each(lambda item: check(scope, item), items)
            return tree.Aggregate(
                TupleType(limits.members((member.type for member in members), span)), span, tuple(members)
            )
        case s.List():
            return lists.check_list(scope, node)
        case s.Comprehension():
            check_distinct((name for name, _ in node.ranges), "variable")
            return _comprehension(scope, node, node.ranges)
    raise error("E0302", f"expected a value, found `{node.span.text}`", node.span)


def with_piped(stage: s.Call, value: s.Node) -> s.Call:
    """Returns the call that a pipe stage stands for."""
    slot = next((a for a in stage.arguments if isinstance(a.value, s.Name) and a.value.text == "_"), None)
    arguments = [replace(a, value=value) if a is slot else a for a in stage.arguments]
    return replace(stage, arguments=tuple(arguments if slot else [s.Argument(None, value), *arguments]))


def _name(scope: Scope, name: s.Name) -> Expr:
    local, held_in = scope.local(name), scope.renamed.get(name.text, name.text)
    if local is not None and not isinstance(local, ScalarType):
        scope.pending_reads.append(name)
        return tree.Local(local, name.span, held_in)
    axis = scope.annotations().axis_named(name)
    if local and axis and local.size != axis.size:
        raise error("E0206", f"`{name.text}` is both a number and an axis here", name.span, help="rename the variable")
    if local:
        return tree.Local(local, name.span, held_in) if local.size is None else ops.size_value(local.size, name.span)
    if axis:
        return ops.size_value(axis.size, name.span)
    entity = scope.module.lookup(name)
    if isinstance(entity, int | float):
        return ops.literal(entity, name.span)
    if isinstance(entity, functions.Definition) or (entity is None and name.text in builtins.BUILTINS):
        raise error(
            "E0206", f"`{name.text}` is a function, not a value", name.span, help=f"call it: `{name.text}(...)`"
        )
    if entity is not None:
        raise error("E0206", f"`{name.text}` is a type, not a value", name.span)
    if name.text in DTYPES:
        raise error(
            "E0206", f"`{name.text}` is a type, not a value", name.span, help=f"convert with `x to {name.text}`"
        )
    help = "`_` can stand once in a pipe stage, as a whole argument" if name.text == "_" else None
    raise unknown(
        "E0201", f"there is no `{name.text}` here", name.span, [*scope.locals, *scope.axes, *scope.module.items], help
    )


def _call(scope: Scope, call: s.Call) -> Expr:
    name = call.callee
    check_distinct((a.keyword for a in call.arguments if a.keyword), "argument")
    entity = scope.module.lookup(name)
    if name.text in scope.locals or name.text in scope.function.size_parameters:
        scope.local(name)
        raise error(
            "E0206", f"`{name.text}` is a variable here, and cannot be called", name.span, help="rename the variable"
        )
    if isinstance(entity, functions.Definition):
        return calls.call_function(scope, call, entity)
    if call.derivatives and (entity is not None or name.text in builtins.BUILTINS):
        message, help = f"`{call.derivatives[-1]}` takes one of the program's own functions", "call it in a `fn`"
        raise error("E0416", message, name.span, help=help)
    if entity is None and name.text in DERIVATIVES:
        raise error("E0416", f"`{name.text}` gives a function", call.span, help=f"call it: `{name.text}(f)(x)`")
    if isinstance(entity, Struct):
        return calls.make_struct(scope, call, entity)
    if entity is not None:
        raise error("E0206", f"`{name.text}` is not a function", name.span)
    if name.text in higher_order.USAGES:
        return (higher_order.check_scan if name.text == "scan" else higher_order.check_each)(scope, call)
    if name.text == "cdiv":
        return _size_call(scope, call)
    if name.text in ("min", "max") and [a.keyword for a in call.arguments] == [None, None]:
        return _extreme(scope, call)
    return builtins.call_builtin(scope, call)


def _size_call(scope: Scope, call: s.Call) -> Expr:
    arguments = tuple(replace(a, value=unwrapped(a.value)) for a in call.arguments)
    size = check_size(scope, replace(call, arguments=arguments))
    ops.require_divisors(scope, size, call.span)
    return ops.size_value(size, call.span)


def _extreme(scope: Scope, call: s.Call) -> Expr:
    """Tells the size `max(n, 1)` from the reduction `max(x, n)`, and both from `max(x, 0)`, which is neither."""
    (first, second), name = call.arguments, call.callee.text
    value, help = check(scope, first.value), f"write `{name}imum` to compare values"
    if isinstance(value.type, ScalarType):
        try:
            return _size_call(scope, call)
        except Failure as failure:
            if not failure.diagnostic or failure.diagnostic.code != "E0402":
                raise
    else:
        own = [axis.name for axis in value.type.axes] if isinstance(value.type, TensorType) else []
        values = [x for x in names_in(second.value) if isinstance(scope.locals.get(x.text), TensorType)]
        if not isinstance(second.value, s.Literal | s.Unary) and all(x.text in own for x in values):
            checked = s.Argument(None, Checked(first.value.span, value, unwrapped(first.value)))
            return builtins.call_builtin(scope, replace(call, arguments=(checked, second)))
        help += f", or `{name}(x, over=n)` to reduce an axis"
    raise error("E0104", f"`{name}` reduces a tensor, or compares two sizes", call.callee.span, help=help)


def _comprehension(scope: Scope, node: s.Comprehension, ranges: Sequence[tuple[s.Name, s.Node]]) -> Expr:
    """Emits a loop that fills a new tensor or list. Each further range is a comprehension inside the first."""
    (variable, bound), span = ranges[0], node.span
    steps, name = check_steps(scope, bound), scope.temporary()
    axis, counter = steps.axis, scope.counter(variable, steps.bound)
    with scope.block("comprehension") as body:
        scope.bind_step(variable.text, steps.value(counter, variable.span))
        scope.axes.pop(variable.text, None)
        element = _comprehension(scope, node, ranges[1:]) if ranges[1:] else check(scope, node.element)
        if inner := [x for x in symbols_in(forget(element.type)) if x == counter or x in defined_symbols(body)]:
            message = f"every element must have one shape, but `{show(element.type)}` depends on `{Size.of(inner[0])}`"
            raise error("E0413", message, node.element.span)
    if isinstance(element.type, StructType):
        return lists.collect(scope, counter, axis.size, body, [element], span)[0]
    dtype = dtype_of(element, "a comprehension")
    if isinstance(element.type, ScalarType):
        counted = element.type.size.atom if element.type.size is not None else None
        counts = Index(counted.bound) if isinstance(counted, Symbol) and counted.bound is not None else None
        element = ops.fill(element, TensorType(TENSOR_DTYPES[dtype.kind], (), counts), span)
    type_ = TensorType(element.tensor.dtype, (axis, *element.tensor.axes))
    windows = [ops.AxisPart(Size.of(counter), ONE, point=True), *[None] * element.tensor.rank]
    body.append(tree.Assign(name, ops.update(tree.Local(type_, span, name), windows, element, span, copy=False)))
    # A check on outer sizes alone is made once, as it would be for whole tensors, even if there are no elements.
    own = {counter, *defined_symbols(body)}
    once = [x for x in body if isinstance(x, tree.Require) and not _depends_on((x.condition, *x.values), own)]
    scope.statements += once
    body[:] = [statement for statement in body if not any(statement is check for check in once)]
    ops.require_shape(scope, type_, span)
    scope.emit(tree.Assign(name, ops.fill(ops.literal(0, span), type_, span)))
    scope.emit(tree.For(span, counter, axis.size, {name: type_}, tuple(body), independent=True))
    domain = element.tensor.domain
    is_outer = not isinstance(domain, Index) or not _depends_on(domain.size, own)
    return tree.Local(replace(type_, domain=domain if is_outer else None), span, name)


def _depends_on(item: object, symbols: set[object]) -> bool:
    """Whether an expression reads a variable, or one of the symbols."""
    match item:
        case tuple():
            return any(_depends_on(part, symbols) for part in item)
        case tree.Apply():
            return _depends_on((*item.operands, *item.options.values()), symbols)
        case tree.SizeValue(size=size) | (Size() as size):
            return not symbols.isdisjoint(size.symbols())
    return isinstance(item, Expr) and not isinstance(item, tree.Literal)


def defined_symbols(statements: Sequence[tree.Statement]) -> set[object]:
    return {statement.symbol for statement in statements if isinstance(statement, tree.Define)}
