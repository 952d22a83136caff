"""Checks statements. After an error, the names that the statement assigns are unusable, and checking goes on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from shapescript.dialect.sizes import ZERO, Origin, Size, Symbol
from shapescript.dialect.types import Axis, Kind, ScalarType, TensorType
from shapescript.frontend.check import assignments, debugging, expressions, higher_order
from shapescript.frontend.check.ranges import Iteration, check_steps
from shapescript.frontend.diagnostics import Failure, error, limits
from shapescript.frontend.items import functions
from shapescript.frontend.rules import operations as ops
from shapescript.frontend.rules.axes import describe
from shapescript.frontend.rules.matching import prove
from shapescript.frontend.rules.promotion import dtype_of
from shapescript.frontend.rules.scope import Scope, Unusable
from shapescript.frontend.source import Span
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.types import (
    NOTHING,
    ListType,
    Type,
    forget,
    holds_list,
    leaf_count,
    open_list,
    parts,
    show,
    symbols_in,
)


def _assigned(scope: Scope, statements: Sequence[s.Node]) -> list[str]:
    """Returns the names that the statements may assign to, directly or as `mut` arguments."""
    names: list[str] = []
    nodes = list(s.walk(statements))
    stages = {id(node.stage) for node in nodes if isinstance(node, s.Pipe)}
    for node in nodes:
        if isinstance(node, s.Assign):
            names += assignments.assigned_names(node.target)
        elif isinstance(node, s.Unparsed):
            names += node.names
        elif isinstance(node, s.Pipe) or (isinstance(node, s.Call) and id(node) not in stages):
            call = expressions.with_piped(node.stage, node.value) if isinstance(node, s.Pipe) else node
            callee = None
            with contextlib.suppress(Failure):  # It is reported where the call is checked.
                callee = scope.module.lookup(call.callee)
                if callee is None and call.callee.text == "each":
                    callee, call = higher_order.function_of(scope, call)
            if isinstance(callee, functions.Definition):
                for i, argument in enumerate(call.arguments):
                    for j, p in enumerate(callee.syntax.parameters):
                        if p.mutable and (argument.keyword.text == p.name.text if argument.keyword else i == j):
                            names += assignments.assigned_names(argument.value)
    return list(dict.fromkeys(names))


def _new_axes(scope: Scope, statement: s.Node) -> list[str]:
    """Returns the axis names that a statement's patterns and claims would have been the first to bind."""
    names: list[str] = []
    for node in s.walk(statement):
        match node:
            case s.PatternAxis(_, factors):
                names += [factor.text for factor in factors if isinstance(factor, s.Name)]
            case s.Fresh(_, name) | s.NamedAxis(_, s.Name(_, name)):
                names.append(name)
    return [
        name for name in names if not any(name in known for known in (scope.locals, scope.axes, scope.module.items))
    ]


class StatementChecker:
    def __init__(self, scope: Scope, result: Type | None) -> None:
        """`result` is the declared result type, or None if that has an error."""
        self.scope, self.result = scope, result
        # This is set once a statement has failed, as that may be why a `return` seems to be missing.
        self.is_spoilt = False
        self.loops: list[tuple[Span, dict[str, Type]]] = []

    def block(self, statements: Sequence[s.Node]) -> bool:
        """Returns whether the end of the block can be reached."""
        for i, statement in enumerate(statements):
            try:
                goes_on = self.statement(statement)
            except Failure as failure:
                self.scope.report(failure.diagnostic)
                spoilt = [*_assigned(self.scope, [statement]), *_new_axes(self.scope, statement)]
                self.scope.locals |= dict.fromkeys(spoilt, Unusable())
                goes_on, self.is_spoilt = not isinstance(statement, s.Return), True
            if not goes_on:
                if statements[i + 1 :]:
                    self.scope.report(error("E0502", "this is never reached", statements[i + 1].span).diagnostic)
                return False
        return True

    def statement(self, node: s.Node) -> bool:
        scope = self.scope
        scope.pending_reads = []
        match node:
            case s.Assign(span, target, _, source, str(operator)):
                assignments.augment(scope, target, operator, source, span)
            case s.Assign(_, target, annotation, source):
                value = expressions.check(scope, source)
                assignments.assign(scope, target, self.annotated(value, annotation, target) if annotation else value)
            case s.Evaluate(span, source):
                before = len(scope.statements)
                expressions.check(scope, source)
                calls = any(isinstance(statement, tree.Call | tree.Collect) for statement in scope.statements[before:])
                if not (isinstance(source, s.Call | s.Pipe) and calls) and not (
                    isinstance(source, s.Cast) and source.operator == "as"
                ):
                    raise error("E0502", "this value is not used", span, help="assign it to a name, or `return` it")
            case s.Assert():
                debugging.check_assert(scope, node)
            case s.Print():
                debugging.check_print(scope, node)
            case s.Return():
                self.return_(node)
                return False
            case s.Break(span) | s.Continue(span):
                if not self.loops:
                    raise error("E0502", f"`{span.text}` is outside any loop", span)
                self.go_round()
                scope.emit(tree.Break() if isinstance(node, s.Break) else tree.Continue())
                return False
            case s.For():
                self.for_loop(node)
            case s.While():
                return self.while_loop(node)
            case s.If():
                return self.branch(node)
            case _:
                raise Failure
        return True

    def annotated(self, value: tree.Expr, annotation: s.Node, target: s.Node) -> tree.Expr:
        annotations = self.scope.annotations()
        if annotations.is_tensor(annotation) and isinstance(have := value.type, TensorType):
            written = annotations.written(annotation)
            axes = have.axes if written.axes is None else written.axes
            wanted: Type = TensorType(written.dtype or have.dtype, axes, written.domain)
            kept: Type = TensorType(have.dtype, axes, written.domain or have.domain)
        else:
            wanted = kept = annotations.type(annotation)
        return ops.retype(
            prove(self.scope, value, wanted, f"`{target.span.text}`", (annotation.span, "declared here")), kept
        )

    def return_(self, node: s.Return) -> None:
        scope, declared = self.scope, self.scope.function.syntax.result
        value = expressions.check(scope, node.value) if node.value else tree.Aggregate(NOTHING, node.span, ())
        if self.result is None:
            return
        if declared is None and value.type != NOTHING:
            name = scope.function.syntax.name
            raise error(
                "E0401",
                f"`{name.text}` declares no result",
                value.span,
                help=f"write `-> {show(forget(value.type))}` after its parameters",
            )
        fresh = [symbol for symbol in symbols_in(self.result) if symbol.origin is Origin.FRESH]
        if fresh and scope.enclosing:
            raise error(
                "E0413",
                f"`?{fresh[0].name}` cannot come out of a {'loop' if self.loops else 'branch'}",
                node.span,
                help=f"return once, after the {'loop' if self.loops else '`if`'}",
            )
        labels = [(declared.span, "declared here")] if declared else []
        scope.emit(tree.Return(prove(scope, value, self.result, "the result", *labels, unknown=fresh)))

    def go_round(self) -> None:
        """Checks that the innermost loop's variables have the types that they came in with."""
        span, carried = self.loops[-1]
        for name, type_ in carried.items():
            now = self.scope.locals[name]
            if isinstance(now, Unusable):
                self.scope.report(error(now.code, now.reason, span).diagnostic if now.reason else None)
            elif not self.agree(now, type_, span):
                help = None
                if isinstance(type_, ScalarType) and isinstance(now, TensorType):
                    help = f"start it as a tensor, like `{name} = zeros({show(forget(now))})`"
                elif type_ == ScalarType(Kind.INT) and now == ScalarType(Kind.FLOAT):
                    help = f"start it as a float, like `{name} = 0.0`"
                message = f"`{name}` enters this loop as `{show(type_)}`, but goes round as `{show(forget(now))}`"
                self.scope.report(error("E0501", message, span, help=help).diagnostic)

    def agree(self, a: Type, b: Type, span: Span) -> bool:
        try:
            with self.scope.block("trial"):
                return forget(prove(self.scope, tree.Local(a, span, "%"), b, "").type) == forget(a)
        except Failure:
            return False

    def steps(self, node: s.Node) -> tuple[Iteration, tree.Expr | None]:
        """Returns the steps of a `for` loop, and its list if it runs over one."""
        scope = self.scope
        is_value = (
            node.text in scope.locals
            if isinstance(node, s.Name)
            else isinstance(node, s.Field | s.Subscript | s.List | s.Comprehension)
        )
        over = expressions.check(scope, node) if is_value else None
        if over and isinstance(over.type, TensorType):
            help = "loop over its axis, and index it"
            raise error("E0302", "a loop runs over a size or a list", over.span, describe(over), help=help)
        if over and isinstance(over.type, ListType):
            return Iteration.counting(Axis(over.type.length), node.span), scope.named(over)
        return check_steps(scope, node), None

    def for_loop(self, node: s.For) -> None:
        scope, variable, is_spoilt = self.scope, node.variable, False
        try:
            steps, items = self.steps(node.over)
        except Failure as failure:  # The body may have errors of its own.
            scope.report(failure.diagnostic)
            steps, items, is_spoilt = Iteration.counting(Axis(ZERO), node.span), None, True
        counter = scope.counter(variable, steps.bound, is_element=items is not None)

        def bind() -> None:
            value = steps.value(counter, variable.span)
            if items and isinstance(items.type, ListType):
                value = tree.Element(items.type.element, variable.span, items, Size.of(counter))
            else:
                scope.axes.pop(variable.text, None)
            scope.bind_step(variable.text, value, variable.text in _assigned(scope, node.body))
            if is_spoilt:
                scope.locals[variable.text] = Unusable()
            else:
                scope.observe(variable.span, value.type)

        self.loop(node, counter, steps.axis.size, bind, variable.text)
        scope.locals[variable.text] = Unusable(
            f"`{variable.text}` was a loop's variable, and has no value after the loop", "E0201"
        )

    def while_loop(self, node: s.While) -> bool:
        """Emits an endless loop whose steps begin by testing the condition. It returns whether the loop can end."""
        scope = self.scope

        def test() -> None:
            condition = self.condition(node.condition, "`while`")
            if not (isinstance(condition, tree.Literal) and condition.value):
                self.go_round()
                scope.emit(tree.If(condition, {}, (), (tree.Break(),)))
            scope.is_conditional = True

        scope.check_loop_depth(node.span)
        body = self.loop(node, scope.symbol("step", Origin.LOOP), tree.ENDLESS, test)
        return self.is_spoilt or tree.exits(body, tree.Break) or not tree.returns(body)

    def loop(
        self, node: s.For | s.While, counter: Symbol, count: Size, begin: Callable[[], None], variable: str = ""
    ) -> Sequence[tree.Statement]:
        """Emits a loop, and returns its body. `begin` emits what each step starts with."""
        scope = self.scope
        repeated = [node.condition, *node.body] if isinstance(node, s.While) else node.body
        assigned = [name for name in _assigned(scope, repeated) if name != variable]
        known = {name: scope.locals.get(name) for name in assigned}
        carried = {name: forget(t) for name, t in known.items() if t is not None and not isinstance(t, Unusable)}
        for type_ in carried.values():
            limits.check_lists(type_, "changed in a loop", node.span)
        with scope.block("for") as body:
            scope.locals |= carried
            self.loops.append((node.span, carried))
            begin()
            scope.is_conditional |= any(isinstance(inner, s.Break | s.Return) for inner in s.walk(node.body))
            if self.block(node.body):
                self.go_round()
            self.loops.pop()
        for name, before in known.items():
            gone = Unusable(f"`{name}` is set only inside a loop; give it a value before the loop", "E0201")
            scope.locals[name] = carried.get(name) or (before if isinstance(before, Unusable) else gone)
        if tree.returns(body):
            scope.is_conditional = True
            # Compiled code makes room for the result before the loop. A call that fails this check has no result.
            for part in parts(self.result) if self.result and not self.loops else ():
                if isinstance(part, TensorType):
                    ops.require_shape(scope, part, node.span)
        scope.emit(tree.For(node.span, counter, count, carried, tuple(body)))
        return body

    def branch(self, node: s.If) -> bool:
        scope = self.scope
        condition = self.condition(node.condition, "`if`")
        bodies, ends = [], []
        for statements in (node.then, node.otherwise):
            with scope.block("if") as body:
                scope.is_conditional = True
                if self.block(statements):
                    ends.append((scope.locals, expressions.defined_symbols(body)))
            bodies.append(tuple(body))
        scope.is_conditional |= len(ends) < 2
        merged: dict[str, Type] = {}
        for name in _assigned(scope, [node]) if ends else ():
            scope.locals[name] = outcome = self.merge(name, ends, node.span)
            if not isinstance(outcome, Unusable):
                merged[name] = outcome
        scope.emit(tree.If(condition, merged, bodies[0], bodies[1]))
        return bool(ends)

    def condition(self, node: s.Node, user: str) -> tree.Expr:
        """Checks a condition. An error is reported and not raised, as the block under it may have errors of its own."""
        try:
            value = expressions.check(self.scope, node)
            dtype = dtype_of(value, user)
            if isinstance(value.type, TensorType) and (value.type.rank or dtype.kind is not Kind.BOOL):
                help = (
                    "choose element by element with `where`, or reduce with `any` or `all`"
                    if value.type.rank
                    else "compare it, as in `x != 0`"
                )
                message = f"{user} needs a scalar or a rank-0 `bool`, not `{show(value.type)}`"
                raise error("E0302", message, value.span, help=help)
        except Failure as failure:
            self.scope.report(failure.diagnostic)
            return ops.literal(False, node.span)
        return ops.convert(value, ops.BOOL.dtype)

    def merge(
        self, name: str, ends: Sequence[tuple[dict[str, Type | Unusable], set[object]]], span: Span
    ) -> Type | Unusable:
        types = []
        for variables, made in ends:
            found = variables.get(name, Unusable(f"`{name}` is set in only one branch of an `if`", "E0201"))
            if isinstance(found, Unusable):
                return found
            if inner := [symbol for symbol in symbols_in(forget(found)) if symbol in made]:
                return Unusable(
                    f"`{name}` has the size `{Size.of(inner[0])}`, which cannot leave the branch that made it", "E0413"
                )
            types.append(found)
        first = forget(types[0])
        if open_list(first) or (holds_list(first) and leaf_count(first) > limits.LIST_LEAVES.most):
            return Unusable(
                f"`{name}` holds a list of unknown or great length, and cannot be chosen by an `if`", "E0417"
            )
        if not self.agree(types[-1], first, span):
            return Unusable(
                f"`{name}` is `{show(first)}` after one branch of an `if`, and `{show(forget(types[-1]))}` after the other"
            )
        # Two branches that each make a size give it different names, so a shared domain is an outer one.
        return types[0] if isinstance(first, TensorType) and types[1:] == types[:1] else first
