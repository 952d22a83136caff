"""Checks a function as a whole: the domains of its arguments, its body, and its schedule."""

from __future__ import annotations

import contextlib

from shapescript.dialect.sizes import Origin, Size
from shapescript.dialect.types import BLOCK, Axis, DType, TensorType
from shapescript.frontend.check import expressions, statements
from shapescript.frontend.check.claims import check_domain
from shapescript.frontend.diagnostics import Diagnostic, Failure, unknown
from shapescript.frontend.items.annotations import Annotations
from shapescript.frontend.items.functions import Definition, read_schedule
from shapescript.frontend.rules.matching import members
from shapescript.frontend.rules.scope import Scope, Unusable
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.types import NOTHING, ListType, StructType, Type, parts, show


def check_body(function: Definition, dtypes: tuple[DType, ...]) -> tree.Function:
    signature, syntax = function.signature(dtypes), function.syntax
    scope = Scope(
        function, dict(zip(function.variables, dtypes, strict=True)), function.axes(dtypes), expressions.check
    )
    scope.locals = {p.name: p.type for p in signature.parameters if p.name not in function.size_parameters}
    scope.mutable = {p.name: p.type for p in signature.parameters if p.mutable}
    with scope.block("entry") as entry:
        for p in signature.parameters:
            scope.observe(p.span, p.type)
            check_domains(
                scope, tree.Local(p.type, p.span, p.name), f"argument `{p.name}", f"` of `{function.name}` should be"
            )
    if syntax.extern is None:
        checker = statements.StatementChecker(scope, signature.result)
        if checker.block(syntax.body) and not checker.is_spoilt:
            if syntax.result:
                message = f"`{function.name}` can end without returning `{show(signature.result)}`"
                scope.report(Diagnostic("E0502", message, syntax.name.span, help="end it with `return`"))
            scope.emit(tree.Return(tree.Aggregate(NOTHING, syntax.span, ())))
    else:
        # An extern's body is what follows the Python call: the checks on what it returned, `%result`.
        result = tree.Local(signature.result, syntax.name.span, "%result")
        check_domains(scope, result, f"the result of `{function.name}", "` should be")
        scope.emit(tree.Return(result))
    if syntax.schedule:
        _check_schedule(scope, syntax.schedule)
    return tree.Function(signature, tuple(entry), tuple(scope.statements))


def check_despite_signature(function: Definition) -> None:
    """Reports the body's own errors. Nothing is said of a name that the signature's errors leave in doubt."""
    dtypes = dict(zip(function.variables, function.default_dtypes, strict=True))
    annotations, known = Annotations(function.module, dtypes=dtypes, invents=True), dict[str, Type]()
    for node in function.syntax.parameters:
        with contextlib.suppress(Failure):  # It has been reported.
            known[node.name.text] = function.resolve_parameter(annotations, node).type
    wrong = [p for p in function.syntax.parameters if p.name.text not in known]
    axes = annotations.axes
    if wrong or isinstance(function.syntax.result, s.Unparsed):
        axes["..."] = Axis(Size.of(BLOCK))
    scope, result = Scope(function, dtypes, axes, expressions.check), None

    def doubt(*nodes: object) -> None:
        names = {node.text for node in s.walk(nodes) if isinstance(node, s.Name)}
        names.update(*(node.names for node in nodes if isinstance(node, s.Unparsed)))
        function.doubtful |= names - {*axes, *known, *dtypes, *function.module.items}

    doubt(wrong, function.syntax.variables)
    try:
        result = None if isinstance(function.syntax.result, s.Unparsed) else function.resolve_result(axes, dtypes)
    except Failure as failure:
        function.report(failure.diagnostic, dtypes)
    doubt(function.syntax.result if result is None else ())
    scope.locals = {name: type_ for name, type_ in known.items() if name not in function.size_parameters}
    scope.locals |= dict.fromkeys([*function.doubtful, *(p.name.text for p in wrong)], Unusable())
    for p in function.syntax.parameters:
        if p.name.text in known:
            scope.observe(p.name.span, known[p.name.text])
    statements.StatementChecker(scope, result).block(function.syntax.body)


def check_domains(scope: Scope, value: tree.Expr, path: str, suffix: str, *counters: Size) -> None:
    """Checks every domain in a value that comes from Python."""
    type_ = value.type
    if not any(isinstance(part, TensorType) and part.domain for part in parts(type_)):
        return
    if isinstance(type_, TensorType) and type_.domain:
        check_domain(scope, value, type_.domain, value.span, path + suffix, *counters)
    elif isinstance(type_, ListType):
        counter = scope.symbol("i", Origin.LOOP, type_.length)
        with scope.block("for") as body:
            element = tree.Element(type_.element, value.span, value, Size.of(counter))
            check_domains(scope, element, f"{path}[{{{len(counters)}}}]", suffix, *counters, Size.of(counter))
        scope.emit(tree.For(value.span, counter, type_.length, {}, tuple(body)))
    else:
        for i, member in enumerate(members(scope, value)):
            step = f".{type_.fields[i]}" if isinstance(type_, StructType) else f"[{i}]"
            check_domains(scope, member, path + step, suffix, *counters)


def _check_schedule(scope: Scope, schedule: s.Call) -> None:
    parallel, tiles = read_schedule(schedule)
    for name in (*parallel, *(name for name, _ in tiles)):
        if name.text not in scope.axis_names and not isinstance(scope.module.lookup(name), Size):
            raise unknown("E0504", f"`{scope.function.name}` has no axis `{name.text}`", name.span, scope.axis_names)
    for _, node in tiles:
        scope.function.tile_size(node)
