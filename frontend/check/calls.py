"""Calls of the program's own functions, and the making of structs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from shapescript.dialect.sizes import Origin, Size, Symbol
from shapescript.dialect.types import Axis, DType, ScalarType, TensorType
from shapescript.frontend.check import assignments, derivatives
from shapescript.frontend.diagnostics import error
from shapescript.frontend.items.annotations import Struct
from shapescript.frontend.items.functions import Definition
from shapescript.frontend.rules.arguments import bind_arguments
from shapescript.frontend.rules.axes import describe
from shapescript.frontend.rules.matching import Matcher, members
from shapescript.frontend.rules.operations import (
    SIZE_OF,
    apply,
    fill,
    known_size,
    literal,
    require_shape,
    require_size,
    size_value,
)
from shapescript.frontend.rules.promotion import expect_tensor
from shapescript.frontend.rules.scope import Scope
from shapescript.frontend.rules.size_expressions import check_size
from shapescript.frontend.source import Span
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.tree import Expr
from shapescript.frontend.typed.types import (
    StructType,
    TupleType,
    Type,
    forget,
    solvable,
    symbols_in,
    written_dtype,
)


def _choose_dtypes(callee: Definition, values: Mapping[str, Expr]) -> tuple[DType, ...]:
    chosen: dict[str, tuple[Expr, DType]] = {}
    for parameter in callee.signature().parameters:
        if variable := parameter.variable:
            value, subject = values[parameter.name], f"`{variable}` of `{callee.name}`"
            if isinstance(parameter.type, TensorType):
                expect_tensor(value, f"`{parameter.name}` of `{callee.name}`")
            dtype = written_dtype(value.type) or callee.variables[variable][0]
            first, wanted = chosen.setdefault(variable, (value, dtype))
            if dtype is not wanted:
                message = f"{subject} cannot be both `{wanted}` and `{dtype}`"
                help = f"convert it with `to {wanted}`" if isinstance(value.type, TensorType) else None
                raise error("E0303", message, value.span, describe(first), help=help)
            if dtype not in callee.variables[variable]:
                note = f"it may be {', '.join(map(str, callee.variables[variable]))}"
                raise error("E0303", f"{subject} cannot be `{dtype}`", value.span, note=note)
    return tuple(chosen[variable][1] for variable in callee.variables)


def _define_fresh(scope: Scope, value: Expr, pending: list[Symbol]) -> None:
    """Reads each of a result's `?` sizes from the first axis that has it."""
    if pending and isinstance(value.type, TupleType | StructType):
        for member in members(scope, value):
            _define_fresh(scope, member, pending)
    elif isinstance(value.type, TensorType):
        for position, size in enumerate(value.type.shape):
            if found := solvable(size, pending):
                symbol, factor, offset = found
                pending.remove(symbol)
                whole = symbol if size.atom else scope.symbol("n")
                scope.emit(
                    tree.Define(whole, apply(SIZE_OF, ScalarType(DType.I64.kind), value.span, value, axis=position))
                )
                if whole != symbol:
                    scope.emit(tree.Define(symbol, size_value((Size.of(whole) - offset) // factor, value.span)))


def bind_parameters(scope: Scope, call: s.Call, callee: Definition) -> dict[str, s.Node]:
    scope.function.callees.setdefault(callee, call.callee.span)
    parameters = callee.signature().parameters
    return bind_arguments(call, [p.name for p in parameters], [p.name for p in parameters if p.default is not None])


def check_arguments(scope: Scope, callee: Definition, nodes: Mapping[str, s.Node], span: Span) -> dict[str, Expr]:
    """Returns the value of every parameter, which is its default if the call leaves it out."""

    def argument(name: str) -> Expr:
        if name in callee.size_parameters:
            return size_value(check_size(scope, nodes[name]), nodes[name].span)
        return scope.check(nodes[name])

    defaults = {p.name: literal(p.default, span) for p in callee.signature().parameters if p.default is not None}
    return defaults | dict(zip(nodes, scope.each(argument, nodes), strict=True))


def match_call(scope: Scope, callee: Definition, values: Mapping[str, Expr], span: Span) -> tuple[tree.Call, Matcher]:
    """Proves that the values fit the parameters. The call that it returns has no targets yet."""
    dtypes = _choose_dtypes(callee, values)
    signature = callee.signature(dtypes)
    matcher = Matcher(scope, signature.generics)

    def match(p: tree.Parameter) -> Expr:
        return matcher.add(values[p.name], p.type, f"`{p.name}` of `{callee.name}`", (p.span, "declared here"))

    arguments = scope.each(match, signature.parameters)
    sizes = matcher.finish()
    for p, value in zip(signature.parameters, arguments, strict=True):
        if isinstance(p.type, ScalarType) and p.type.size is not None and (size := known_size(value)) is not None:
            require_size(scope, size, value.span)
    return tree.Call(span, (), callee, dtypes, tuple(arguments), sizes, scope.stream(span)), matcher


def emit_call(scope: Scope, call: tree.Call, matcher: Matcher, gives: Type) -> tuple[Expr, dict[str, Expr]]:
    """Returns the call's result, and the new value of each `mut` parameter. `gives` is the result's declared type."""
    signature = call.callee.signature(call.dtypes)
    fresh = {old: scope.symbol(old.name) for old in symbols_in(signature.result) if old.origin is Origin.FRESH}
    matcher.solved |= {old: Axis(Size.of(new), old.name) for old, new in fresh.items()}
    changed = {p.name: forget(p.type) for p in signature.parameters if p.mutable}
    declared = [gives, *changed.values()]
    targets = [
        tree.Local(matcher.result(type_, expand_block=False), call.span, scope.temporary()) for type_ in declared
    ]
    scope.emit(replace(call, targets=tuple(target.name for target in targets)))
    _define_fresh(scope, targets[0], list(fresh.values()))
    result, *updates = (matcher.restore_block(target, type_) for target, type_ in zip(targets, declared, strict=True))
    return result, dict(zip(changed, updates, strict=True))


@contextmanager
def changing_arguments(scope: Scope, callee: Definition, nodes: Mapping[str, s.Node], span: Span) -> Iterator[None]:
    """Checks that the `mut` arguments can be changed. The block makes the call, and writes them back."""
    # The arguments are evaluated now, with the call. A piped one starts before the call's name.
    start = min([span.start, *(node.span.start for node in nodes.values())])
    scope.pending_reads = [name for name in scope.pending_reads if name.span.start < start]
    changed = {p.name: nodes[p.name] for p in callee.signature().parameters if p.mutable}
    assignments.check_exclusive(scope, changed, nodes)
    reads = list(scope.pending_reads)
    yield
    scope.pending_reads = reads


def call_function(scope: Scope, call: s.Call, callee: Definition) -> Expr:
    nodes = bind_parameters(scope, call, callee)
    matched, matcher = match_call(scope, callee, check_arguments(scope, callee, nodes, call.span), call.span)
    with changing_arguments(scope, callee, nodes, call.span):
        gives = derivatives.result_type(scope, call, callee, callee.signature(matched.dtypes))
        result, updates = emit_call(scope, replace(matched, order=len(call.derivatives)), matcher, gives)
        for name, value in updates.items():
            assignments.write_back(scope, nodes[name], value)
    return members(scope, result)[1] if call.derivatives[:1] == ("grad",) else result


def make_struct(scope: Scope, call: s.Call, struct: Struct) -> Expr:
    symbols = [Symbol(p.text) for p in struct.syntax.parameters]
    generic, other = (struct.instantiate([Size.of(x) for x in symbols], dtype) for dtype in (DType.F32, DType.F64))
    defaults = {name: x for name, x in zip(generic.fields, generic.defaults, strict=True) if x is not None}
    nodes, matcher = bind_arguments(call, generic.fields, defaults), Matcher(scope, symbols)
    names = [name for name in generic.fields if name in nodes]
    given = dict(zip(names, scope.each(lambda name: scope.check(nodes[name]), names), strict=True))
    # The struct has the float dtype of the first field that names none.
    pairs = zip(generic.fields, generic.members, other.members, strict=True)
    found = (written_dtype(given[name].type) for name, a, b in pairs if name in given and a != b)
    dtype = next((dtype for dtype in found if dtype and dtype.is_float), DType.F32)
    declared = dict(zip(generic.fields, struct.instantiate(generic.arguments, dtype).members, strict=True))
    values = scope.each(lambda name: matcher.add(given[name], declared[name], f"`{name}` of `{generic.name}`"), names)
    solved, matched = matcher.finish(), dict(zip(names, values, strict=True))
    if missing := [symbol for symbol in symbols if symbol not in solved]:
        raise error("E0413", f"no field of `{generic.name}` gives its size `{missing[0].name}`", call.span)
    type_ = struct.instantiate([solved[symbol] for symbol in symbols], dtype)

    def field(name: str, member: Type) -> Expr:
        if name in matched:
            return matched[name]
        if not isinstance(member, TensorType):
            return literal(defaults[name], call.span)
        require_shape(scope, member, call.span)
        return fill(literal(defaults[name], call.span), member, call.span)

    return tree.Aggregate(type_, call.span, tuple(map(field, type_.fields, type_.members)))
