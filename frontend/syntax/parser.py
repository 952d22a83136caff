"""Parses items and statements. An error spoils only its own line and the block under it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterator

from shapescript.frontend.diagnostics import Diagnostic, Failure, error, limits
from shapescript.frontend.source import Source, Span
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.syntax.lexer import AUGMENTED, KEYWORDS, LogicalLine, lex
from shapescript.frontend.syntax.parse_expressions import ExpressionParser


def parse(source: Source, report: Callable[[Diagnostic], None]) -> list[s.Node]:
    if len(source.text) > limits.CHARACTERS.most:
        raise limits.CHARACTERS.exceeded(Span(source, 0, 0))
    return list(_StatementParser(report).items(lex(source)))


def _bound_names(line: LogicalLine) -> Iterator[str]:
    """Yields the names that a statement with a syntax error may have meant to assign."""
    lines = [line]
    for each in lines:
        lines += each.block
        for token in each.tokens:
            if token.kind not in ("name", ","):
                break
            yield token.text


def _opens_while(p: ExpressionParser, line: LogicalLine) -> bool:
    """Tells a loop from a statement about a variable called `while`, whose only bare colon would follow the name."""
    if p.peek().text != "while" or p.peek(1).kind in (":", "="):
        return False
    return bool(line.block) or p.next_outside_brackets(":") == ":"


def _opens_assert(p: ExpressionParser, line: LogicalLine, items: Container[str]) -> bool:
    """Tells an assertion from a statement about a variable or a function called `assert`, which holds no string."""
    if p.peek().text != "assert":
        return False
    if line.tokens[-1].kind == "string" or p.peek(1).kind in ("name", "number", "true", "false", "!", "~"):
        return True
    return p.peek(1).kind == "(" and "assert" not in items


def _opens_print(p: ExpressionParser, items: Container[str]) -> bool:
    """The program's own function called `print` could take no string."""
    return p.peek().text == "print" and p.peek(1).kind == "(" and (p.peek(2).kind == "string" or "print" not in items)


def _assertion(p: ExpressionParser, span: Span) -> s.Assert:
    _, condition = p.take(), p.expression()
    if not p.accept(","):
        return s.Assert(span, condition, None)
    if not p.sees("string"):
        raise p.unexpected("a message in quotes")
    return s.Assert(span, condition, p.take().text[1:-1])


def _printing(p: ExpressionParser, span: Span) -> s.Print:
    p.take()
    label = p.peek(1) if p.peek(1).kind == "string" else None
    items = p.bracketed("(", lambda: p.take() if p.peek() is label else p.expression())
    return s.Print(span, label.text[1:-1] if label else None, tuple(x for x in items if isinstance(x, s.Node)))


class _StatementParser:
    def __init__(self, on_error: Callable[[Diagnostic], None]) -> None:
        self.on_error = on_error
        self.item_names: set[str] = set()
        self.depth = 0

    def report(self, failure: Failure) -> None:
        if failure.diagnostic:
            self.on_error(failure.diagnostic)

    def items(self, lines: list[LogicalLine]) -> Iterator[s.Node]:
        schedule, doc = None, None
        for line in lines:
            names = [token.text for token in line.tokens if token.kind in ("name", "import")]
            self.item_names.update(names[names.index("import") + 1 :] if "import" in names else names[:1])
        for line in lines:
            doc = line.doc or doc
            try:
                p = ExpressionParser(line.tokens, self.item_names)
                if p.accept("@"):
                    schedule = self.decorator(p, line, is_last=line is lines[-1])
                    continue
                if schedule and not p.sees("fn"):
                    self.report(error("E0504", "`@schedule` must stand above a function", schedule.span))
                yield self.item(p, line, doc, schedule)
            except Failure as failure:
                self.report(failure)
                yield self.salvaged(line, doc)
            schedule, doc = None, None

    def salvaged(self, line: LogicalLine, doc: str | None) -> s.Node:
        """Returns what can still be used of an item with a syntax error, which is its names and a function's body."""
        kinds, names = [token.kind for token in line.tokens], [t.text for t in line.tokens if t.kind == "name"]
        if kinds[:2] == ["fn", "name"] and kinds[-1] == ":" and line.block:
            with contextlib.suppress(Failure):
                name, body = (
                    s.Name(line.tokens[1].span, names[0]),
                    self.block(ExpressionParser(line.tokens[-1:], self.item_names), line),
                )
                return s.Function(
                    line.span, name, doc, (), (), s.Unparsed(line.span, tuple(names[1:])), body, None, None
                )
        return s.Unparsed(line.span, tuple(names if kinds[0] == "from" else names[: 1 + (kinds[0] == "name")]))

    def decorator(self, p: ExpressionParser, line: LogicalLine, is_last: bool) -> s.Call:
        def setting() -> s.Argument:
            keyword = p.name()
            p.expect("=")
            first = p.peek()
            if p.sees("(") and p.peek(2).kind == "=":
                with p.nested():
                    inner = p.bracketed("(", setting)
                return s.Argument(keyword, s.Call(p.since(first), keyword, inner))
            return s.Argument(keyword, p.expression())

        name = p.name()
        if name.text != "schedule" or is_last:
            raise error("E0504", "the only decorator is `@schedule(...)`, above a function", name.span)
        settings = p.bracketed("(", setting)
        self.finish(p, line)
        return s.Call(line.span, name, settings)

    def finish(self, p: ExpressionParser, line: LogicalLine) -> None:
        p.expect("end")
        if line.block:
            help = "only a line that ends in `:` opens a block; to go on with an expression, use brackets or `|>`"
            raise error("E0103", "this line is indented, but no block is open", line.block[0].span, help=help)

    def opened(self, p: ExpressionParser, line: LogicalLine) -> list[LogicalLine]:
        """Expects the line to end here in a colon, and returns the block under it."""
        colon = p.expect(":")
        p.expect("end")
        if not line.block:
            raise error("E0103", "expected an indented block after this", colon.span)
        for inner in line.block:
            if inner.indent != line.block[0].indent:
                raise error("E0103", "this line is indented like no block above it", inner.span)
        return line.block

    def item(self, p: ExpressionParser, line: LogicalLine, doc: str | None, schedule: s.Call | None) -> s.Node:
        item: s.Node
        if p.sees("fn", "extern"):
            return self.function(p, line, doc, schedule)
        if p.accept("struct"):
            name, parameters = p.name(), p.bracketed("(", p.name) if p.sees("(") else ()
            fields, defaults = zip(*map(self.field, self.opened(p, line)), strict=True)
            return s.Struct(line.span, name, doc, parameters, fields, defaults)
        if p.accept("devices"):
            item = s.Devices(line.span, p.separated(p.name))
        elif p.accept("from"):
            module, _ = p.dotted_name(), p.expect("import")
            item = s.Import(line.span, module, p.bracketed("(", p.name) if p.sees("(") else p.separated(p.name))
        elif p.accept("domain"):
            name, _, low, _ = p.name(), p.expect("="), p.binary(), p.expect("..")
            item = s.Domain(line.span, name, doc, low, p.binary())
        elif keyword := p.accept("dim", "dtype", "const"):
            name, _ = p.name(), p.expect("=")
            is_type = keyword.kind == "dtype" or (keyword.kind == "dim" and p.sees("["))
            item = s.Binding(line.span, name, doc, keyword.kind, p.type() if is_type else p.expression())
        elif p.sees("import"):
            raise error("E0104", "an import names what it takes", line.span, help="write `from layers import norm`")
        else:
            raise p.unexpected("an item, such as `fn`, `dim` or `struct`")
        self.finish(p, line)
        return item

    def field(self, line: LogicalLine) -> tuple[tuple[s.Name, s.Node], s.Node | None]:
        p = ExpressionParser(line.tokens, self.item_names)
        name, _, type_ = p.name("number", *KEYWORDS), p.expect(":"), p.type()
        default = p.expression() if p.accept("=") else None
        self.finish(p, line)
        return (name, type_), default

    def function(self, p: ExpressionParser, line: LogicalLine, doc: str | None, schedule: s.Call | None) -> s.Function:
        def variable() -> tuple[s.Name, s.Name | None]:
            return p.name(), p.name() if p.accept(":") else None

        def parameter() -> s.Parameter:
            mutable, name = bool(p.accept("mut")), p.name()
            type_ = p.type() if p.accept(":") else None
            return s.Parameter(name, type_, p.expression() if p.accept("=") else None, mutable)

        is_extern, _, name = p.accept("extern"), p.expect("fn"), p.name()
        variables = p.bracketed("[", variable) if p.sees("[") else ()
        parameters = p.bracketed("(", parameter)
        result = p.type() if p.accept("->") else None
        extern, body = None, tuple[s.Node, ...]()
        if is_extern:
            p.expect("=")
            if not p.sees("string"):
                raise p.unexpected('the Python function\'s name in quotes, such as "package.module.function"')
            extern = p.take().text[1:-1]
            self.finish(p, line)
        else:
            try:
                if p.accept("="):
                    value = p.expressions()
                    self.finish(p, line)
                    body = (s.Return(value.span, value),)
                elif p.sees(":"):
                    body = self.block(p, line)
                else:
                    raise p.unexpected("`:` or `=`" if result else "`->` and the result's type")
            except Failure as failure:  # The signature stands, so callers can still be checked.
                self.report(failure)
                body = (s.Unparsed(line.span, ()),)
        return s.Function(line.span, name, doc, variables, parameters, result, body, extern, schedule)

    def block(self, p: ExpressionParser, line: LogicalLine) -> tuple[s.Node, ...]:
        if p.sees(":") and p.peek(1).kind != "end":
            p.take()
            return (self.simple_statement(p, line),)
        lines, statements, depth = self.opened(p, line)[::-1], list[s.Node](), self.depth
        while lines:
            first, self.depth = lines[-1], depth + 1
            try:
                statements.append(self.statement(lines))
            except Failure as failure:
                self.report(failure)
                names = list(_bound_names(first))
                while lines and lines[-1].tokens[0].kind in ("else", "elif"):
                    names += _bound_names(lines.pop())
                statements.append(s.Unparsed(first.span, tuple(names)))
        self.depth = depth
        return tuple(statements)

    def statement(self, lines: list[LogicalLine], opener: str = "if") -> s.Node:
        """Takes one statement from the end of `lines`, which are in reverse order."""
        line = lines.pop()
        p = ExpressionParser(line.tokens, self.item_names)
        limits.NESTING.check(self.depth, line.span)
        if p.accept("for"):
            variable, _, over = p.name(), p.expect("in"), p.expression()
            return s.For(line.span, variable, over, self.block(p, line))
        if _opens_while(p, line):
            _, condition = p.take(), p.expression()
            return s.While(line.span, condition, self.block(p, line))
        if not p.accept(opener):
            return self.simple_statement(p, line)
        condition, otherwise = p.expression(), tuple[s.Node, ...]()
        then = self.block(p, line)
        if lines and lines[-1].tokens[0].kind == "elif":
            self.depth += 1  # It is an `if` inside an `else`.
            otherwise = (self.statement(lines, "elif"),)
        elif lines and lines[-1].tokens[0].kind == "else":
            other = lines.pop()
            p = ExpressionParser(other.tokens, self.item_names)
            p.take()
            otherwise = self.block(p, other)
        return s.If(line.span, condition, then, otherwise)

    def simple_statement(self, p: ExpressionParser, line: LogicalLine) -> s.Node:
        statement: s.Node
        span = p.peek().span.to(line.span)
        if p.accept("return"):
            statement = s.Return(span, None if p.sees("end") else p.expressions())
        elif p.accept("break"):
            statement = s.Break(span)
        elif p.peek().text == "continue" and p.peek(1).kind == "end":
            statement = s.Continue(p.take().span)
        elif _opens_assert(p, line, self.item_names):
            statement = _assertion(p, span)
        elif _opens_print(p, self.item_names):
            statement = _printing(p, span)
        else:
            target = p.name() if p.peek(1).kind == "=" else p.expressions()
            annotation = p.type() if isinstance(target, s.Name) and p.accept(":") else None
            if annotation or p.sees("="):
                p.expect("=")
                statement = s.Assign(span, target, annotation, p.expressions())
            elif operator := p.accept(*AUGMENTED):
                statement = s.Assign(span, target, None, p.expression(), operator.kind.removesuffix("="))
            else:
                statement = s.Evaluate(span, target)
        self.finish(p, line)
        return statement
