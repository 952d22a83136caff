"""Calls of the program's own functions, and the making of structs."""

from __future__ import annotations

from shapescript.dialect.sizes import Origin, Size, Symbol
from shapescript.dialect.types import Axis, DType, ScalarType, TensorType
from shapescript.frontend.check import assignments, derivatives
from shapescript.frontend.diagnostics import error
from shapescript.frontend.items.annotations import Struct
from shapescript.frontend.items.functions import Definition
from shapescript.frontend.rules.arguments import bind_arguments
from shapescript.frontend.rules.axes import describe
from shapescript.frontend.rules.matching import Matcher, members
from shapescript.frontend.rules.operations import SIZE_OF, apply, known_size, literal, require_size, size_value
from shapescript.frontend.rules.promotion import expect_tensor
from shapescript.frontend.rules.scope import Scope
from shapescript.frontend.rules.size_expressions import check_size
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.tree import Expr
from shapescript.frontend.typed.types import StructType, TupleType, Type, forget, solvable, symbols_in


def _choose_dtypes(callee: Definition, values: dict[str, Expr]) -> tuple[DType, ...]:
    chosen: dict[str, Expr] = {}
    for parameter in callee.signature().parameters:
        if variable := parameter.variable:
            value = expect_tensor(values[parameter.name], f"`{parameter.name}` of `{callee.name}`")
            first = chosen.setdefault(variable, value)
            if first.tensor.dtype is not value.tensor.dtype:
                message = (
                    f"`{variable}` of `{callee.name}` cannot be both `{first.tensor.dtype}` and `{value.tensor.dtype}`"
                )
                raise error(
                    "E0303", message, value.span, describe(first), help=f"convert it with `to {first.tensor.dtype}`"
                )
            if value.tensor.dtype not in callee.variables[variable]:
                note = f"it may be {', '.join(map(str, callee.variables[variable]))}"
                raise error(
                    "E0303", f"`{variable}` of `{callee.name}` cannot be `{value.tensor.dtype}`", value.span, note=note
                )
    return tuple(chosen[variable].tensor.dtype for variable in callee.variables)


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


def call_function(scope: Scope, call: s.Call, callee: Definition) -> Expr:
    scope.function.callees.setdefault(callee, call.callee.span)
    by_name = {p.name: p for p in callee.signature().parameters}
    nodes = bind_arguments(call, list(by_name), [p.name for p in by_name.values() if p.default is not None])

    def argument(name: str) -> Expr:
        type_ = by_name[name].type
        if isinstance(type_, ScalarType) and type_.size is not None:
            return size_value(check_size(scope, nodes[name]), nodes[name].span)
        return scope.check(nodes[name])

    values = dict(zip(nodes, scope.each(argument, nodes), strict=True))
    values |= {
        p.name: literal(p.default, call.span)
        for p in by_name.values()
        if p.name not in values and p.default is not None
    }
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
    fresh = {old: scope.symbol(old.name) for old in symbols_in(signature.result) if old.origin is Origin.FRESH}
    matcher.solved |= {old: Axis(Size.of(new), old.name) for old, new in fresh.items()}
    changed = [p for p in signature.parameters if p.mutable]
    # The arguments are evaluated now, with the call. A piped one starts before the call's name.
    start = min([call.span.start, *(node.span.start for node in nodes.values())])
    scope.pending_reads = [name for name in scope.pending_reads if name.span.start < start]
    assignments.check_exclusive(scope, {p.name: nodes[p.name] for p in changed}, nodes)
    reads = list(scope.pending_reads)
    declared = [derivatives.result_type(scope, call, callee, signature), *(forget(p.type) for p in changed)]
    targets = [
        tree.Local(matcher.result(type_, expand_block=False), call.span, scope.temporary()) for type_ in declared
    ]
    names, stream = tuple(target.name for target in targets), scope.stream(call.span)
    scope.emit(tree.Call(call.span, names, callee, dtypes, tuple(arguments), sizes, stream, len(call.derivatives)))
    _define_fresh(scope, targets[0], list(fresh.values()))
    result, *updates = (matcher.restore_block(target, type_) for target, type_ in zip(targets, declared, strict=True))
    for p, value in zip(changed, updates, strict=True):
        assignments.write_back(scope, nodes[p.name], value)
    scope.pending_reads = reads
    return members(scope, result)[1] if call.derivatives[:1] == ("grad",) else result


def make_struct(scope: Scope, call: s.Call, struct: Struct) -> Expr:
    symbols = [Symbol(p.text) for p in struct.syntax.parameters]
    generic = struct.instantiate([Size.of(symbol) for symbol in symbols])
    nodes, matcher = bind_arguments(call, generic.fields), Matcher(scope, symbols)

    def field(item: tuple[str, Type]) -> Expr:
        return matcher.add(scope.check(nodes[item[0]]), item[1], f"`{item[0]}` of `{generic.name}`")

    values = scope.each(field, zip(generic.fields, generic.members, strict=True))
    solved = matcher.finish()
    if missing := [symbol for symbol in symbols if symbol not in solved]:
        raise error("E0413", f"no field of `{generic.name}` gives its size `{missing[0].name}`", call.span)
    return tree.Group(struct.instantiate([solved[symbol] for symbol in symbols]), call.span, tuple(values))
