"""Parses the expressions, types and patterns of one logical line."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import TypeVar

from shapescript.frontend.diagnostics import Failure, error, limits
from shapescript.frontend.source import Span
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.syntax.lexer import KEYWORDS, Token

T = TypeVar("T")
_LOOK_AHEAD = 4  # This many "end" tokens follow a line, so that peeking never runs out.
PATTERN_CALLS = ("rearrange", "reduce", "repeat", "einsum", "split")
TYPE_CALLS = ("zeros", "ones", "full")
DRAW_CALLS = ("uniform", "normal")  # These take a type too, unless the file has an item of that name.
DERIVATIVES = ("grad", "value_and_grad")
SIZE_CALLS = ("cdiv", "min", "max")
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_LOOSEST_FIRST = (("|",), ("^",), ("&",), COMPARISONS, ("<<", ">>"), ("+", "-"), ("*", "/", "//", "%", "@"))
LEVELS = {operator: level for level, operators in enumerate(_LOOSEST_FIRST) for operator in operators}
_LITERALS = {"true": True, "false": False, "inf": math.inf, "nan": math.nan, "pi": math.pi}
# What is written here for each of Python's spellings.
_HABITS = {
    "and": "&",
    "&&": "&",
    "or": "|",
    "||": "|",
    "not": "!",
    "True": "true",
    "False": "false",
    "def": "fn",
    "class": "struct",
}
# What to do instead, where one of these is unexpected.
_ADVICE = {
    "if": "choose between values with `where(c, a, b)`, or use an `if` statement",
    "string": "a comment starts with `#`, and documentation with `##` above the item",
    "None": "`None` stands only in an index, for a new axis; a function with no result has no `->`",
}
_NAMESPACES = ("torch", "F", "np", "jnp", "math", "einops")


def _as_call(owner: s.Node, method: s.Name) -> str:
    if owner.span.text.partition(".")[0] in _NAMESPACES:
        return f"write `{method.text}(...)`"
    if method.text in ("size", "numel"):
        return "an axis's name is its size"
    if dtype := {"to": "f16", "half": "f16", "float": "f32", "double": "f64", "long": "i64"}.get(method.text):
        return f"convert with `to`, as in `x to {dtype}`"
    receiver = owner.span.text if isinstance(owner, s.Name) else "x"
    return f"write `{method.text}({receiver}, ...)`, or `{receiver} |> {method.text}(...)`"


class ExpressionParser:
    def __init__(self, tokens: list[Token], items: Container[str] = ()) -> None:
        if len(tokens) > limits.TOKENS.most:
            raise limits.TOKENS.exceeded(tokens[0].span)
        last = tokens[-1].span
        self.tokens = [*tokens, *[Token("end", Span(last.source, last.end, last.end))] * _LOOK_AHEAD]
        self.type_calls = (*TYPE_CALLS, *(name for name in DRAW_CALLS if name not in items))
        self.at = 0
        self.depth = 0

    def peek(self, ahead: int = 0) -> Token:
        return self.tokens[self.at + ahead]

    def take(self) -> Token:
        self.at += 1
        return self.tokens[self.at - 1]

    def sees(self, *kinds: str) -> bool:
        return self.tokens[self.at].kind in kinds

    def accept(self, *kinds: str) -> Token | None:
        return self.take() if self.tokens[self.at].kind in kinds else None

    def since(self, first: Token) -> Span:
        return first.span.to(self.tokens[self.at - 1].span)

    def unexpected(self, wanted: str) -> Failure:
        token = self.peek()
        if token.kind == "bad":
            character = token.span.text
            shown = f"`{character}` " if character.isprintable() else ""
            name = unicodedata.name(character, "with no name").lower()
            return error(
                "E0101", f"the character {shown}(U+{ord(character):04X}, {name}) has no meaning here", token.span
            )
        if ours := _HABITS.get(token.text):
            message = f"`{token.text}` is written `{ours}` in ShapeScript"
            return error("E0104", message, token.span, help=f"write `{ours}`", replacement=ours)
        found = "the end of the line" if token.kind == "end" else f"`{token.text}`"
        return error("E0102", f"expected {wanted}, found {found}", token.span, help=_ADVICE.get(token.kind))

    def expect(self, kind: str) -> Token:
        if not self.sees(kind):
            raise self.unexpected("the end of the line" if kind == "end" else f"`{kind}`")
        return self.take()

    def close(self, opening: Token) -> None:
        if self.sees("end"):
            raise error("E0102", f"this `{opening.text}` is never closed", opening.span)
        self.expect(")" if opening.kind == "(" else "]")

    @contextmanager
    def nested(self) -> Iterator[None]:
        self.depth += 1
        limits.NESTING.check(self.depth, self.peek().span)
        yield
        self.depth -= 1

    def name(self, *also: str) -> s.Name:
        if self.peek().kind in KEYWORDS and not self.sees(*also):
            raise error("E0205", f"`{self.peek().text}` is a keyword, and cannot be a name", self.peek().span)
        if not self.sees("name", *also):
            raise self.unexpected("a name")
        token = self.take()
        return s.Name(token.span, token.text)

    def dotted_name(self) -> s.Name:
        """Parses a file's name such as `blocks.attention`, as one name that holds the dots."""
        first, steps = self.peek(), [self.name()]
        while self.accept("."):
            steps.append(self.name())
        return s.Name(self.since(first), ".".join(step.text for step in steps))

    def separated(self, item: Callable[[], T]) -> tuple[T, ...]:
        items = [item()]
        while self.accept(","):
            items.append(item())
        return tuple(items)

    def bracketed(self, bracket: str, item: Callable[[], T]) -> tuple[T, ...]:
        opening, items = self.expect(bracket), []
        with self.nested():
            while not self.sees(")", "]", "end"):
                items.append(item())
                if not self.accept(","):
                    break
        self.close(opening)
        return tuple(items)

    def expressions(self) -> s.Node:
        first, items = self.peek(), self.separated(self.expression)
        return items[0] if len(items) == 1 else s.Tuple(self.since(first), items)

    def expression(self) -> s.Node:
        first, value = self.peek(), self.binary()
        while operator := self.accept("|>", "as", "to"):
            if operator.kind == "|>":
                callee = self.name()
                stage = self.call(callee) if self.sees("(") else s.Call(callee.span, callee, ())
                value = s.Pipe(self.since(first), value, stage)
            else:
                type_ = self.type()
                value = s.Cast(self.since(first), operator.kind, value, type_)
            if self.sees("**", ".", "[", *LEVELS):
                after = "a pipe stage" if operator.kind == "|>" else "a type"
                message, span = f"`{self.peek().text}` cannot follow {after}", self.peek().span
                raise error("E0102", message, span, (value.span, "put this in parentheses"))
        return value

    def binary(self, loosest: int = 0) -> s.Node:
        first, value = self.peek(), self.unary()
        while (level := LEVELS.get(self.peek().kind, -1)) >= loosest:
            operator, right = self.take(), self.binary(level + 1)
            value = s.Binary(self.since(first), operator.kind, value, right)
            if operator.kind in COMPARISONS and self.sees(*COMPARISONS):
                raise error("E0102", "comparisons don't chain", self.peek().span, help="write `a < b & b < c`")
        return value

    def unary(self) -> s.Node:
        first = self.peek()
        if self.accept("-", "!", "~"):
            with self.nested():
                operand = self.unary()
            return s.Unary(self.since(first), first.kind, operand)
        value = self.postfix()
        if self.accept("**"):
            with self.nested():
                exponent = self.unary()
            return s.Binary(self.since(first), "**", value, exponent)
        return value

    def postfix(self) -> s.Node:
        first, value = self.peek(), self.atom()
        while True:
            if self.sees("["):
                items = self.bracketed("[", self.index)
                if not items:
                    raise error("E0102", "expected an index between these brackets", self.since(first))
                value = s.Subscript(self.since(first), value, items)
            elif self.accept("."):
                if self.sees("end", ")", ",") and isinstance(value, s.Literal):
                    message, text = "a float's dot needs a digit after it", self.since(first).text + "0"
                    raise error("E0102", message, self.since(first), help=f"write `{text}`", replacement=text)
                name = self.name("number", *KEYWORDS)
                if self.sees("("):
                    raise error(
                        "E0104", "there are no methods or namespaces", self.since(first), help=_as_call(value, name)
                    )
                value = s.Field(self.since(first), value, name)
            else:
                return value

    def number(self) -> s.Literal:
        token = self.take()
        digits = token.text.replace("_", "")
        if not digits.isdigit():
            return s.Literal(token.span, float(digits))
        if len(digits) > 19 or int(digits) > 2**63:
            raise error("E0304", "this integer does not fit in 64 bits", token.span)
        return s.Literal(token.span, int(digits))

    def atom(self) -> s.Node:
        first = self.peek()
        if first.kind == "number":
            return self.number()
        if self.accept(*_LITERALS):
            return s.Literal(first.span, _LITERALS[first.kind])
        if self.accept("?"):
            fresh = self.name()
            return s.Fresh(self.since(first), fresh.text)
        if first.kind == "(" and self.peek(1).kind != ")":
            items = self.bracketed("(", self.expression)
            return items[0] if len(items) == 1 else s.Tuple(self.since(first), items)
        if first.kind == "[":
            with self.nested():
                return self.comprehension()
        if first.kind != "name" or first.text in ("not", "True", "False"):
            raise self.unexpected("a value")
        name = self.name()
        if name.text == "causal" and self.sees("["):
            shape = self.type()
            return s.Call(self.since(first), name, (s.Argument(None, shape),))
        return self.call(name) if self.sees("(") else name

    def comprehension(self) -> s.Node:
        def range_() -> tuple[s.Name, s.Node]:
            variable = self.name()
            self.expect("in")
            return variable, self.binary()

        first, element = self.take(), self.expression()
        if self.sees(",", "]"):
            items = [element]
            while self.accept(",") and not self.sees("]"):
                items.append(self.expression())
            self.close(first)
            return s.List(self.since(first), tuple(items))
        self.expect("for")
        ranges = self.separated(range_)
        self.close(first)
        return s.Comprehension(self.since(first), element, ranges)

    def index(self) -> s.Node:
        first = self.peek()
        if self.accept("...", "None"):
            return s.AnyAxes(first.span) if first.kind == "..." else s.NewAxis(first.span)
        parts: list[s.Node | None] = [None if self.sees(":") else self.expression()]
        while len(parts) < 3 and self.accept(":"):
            parts.append(None if self.sees(":", ",", "]") else self.expression())
        start, stop, step = [*parts, None, None][:3]
        return start if start and len(parts) == 1 else s.Slice(self.since(first), start, stop, step)

    def next_outside_brackets(self, *kinds: str) -> str:
        """Returns the first of `kinds` in the rest of this line or argument list that is outside any further brackets."""
        depth = 0
        for token in self.tokens[self.at :]:
            depth += (token.kind in ("(", "[")) - (token.kind in (")", "]"))
            if depth < 0 or (depth == 0 and token.kind in kinds):
                return token.kind
        return "end"

    def call(self, callee: s.Name) -> s.Call:
        opening, arguments = self.take(), list[s.Argument]()
        with self.nested():
            while not self.sees(")", "]", "end"):
                arguments.append(self.argument(callee.text, first=not arguments))
                if not self.accept(",") and not (callee.text == "einsum" and self.accept(":")):
                    break
        self.close(opening)
        call = s.Call(callee.span.to(self.since(opening)), callee, tuple(arguments))
        return self.derivative(call) if callee.text in DERIVATIVES and self.sees("(") else call

    def derivative(self, outer: s.Call) -> s.Call:
        """Reads the arguments that follow `grad(f)`."""
        words, inner = list[str](), outer
        while inner.callee.text in DERIVATIVES and len(inner.arguments) == 1 and not inner.arguments[0].keyword:
            words.append(inner.callee.text)
            if isinstance(function := inner.arguments[0].value, s.Name):
                opening, call = self.peek(), self.call(function)
                return s.Call(outer.span.to(self.since(opening)), function, call.arguments, tuple(words))
            if not isinstance(function, s.Call) or function.derivatives:
                break
            inner = function
        message = f"`{outer.callee.text}` takes the name of one function"
        raise error("E0416", message, outer.span, help=f"write `{outer.callee.text}(f)(x)`")

    def argument(self, callee: str, first: bool) -> s.Argument:
        token = self.peek()
        if self.peek(1).kind == "=":
            if token.kind == "dim":
                message = "axes are chosen by name, not by `dim=`"
                raise error("E0104", message, token.span, help="write `over=` and the axis's name, such as `over=n`")
            keyword = self.name("dtype")
            self.take()
            return s.Argument(keyword, self.expression())
        if callee in PATTERN_CALLS:
            if token.kind == "string":
                if callee == "einsum":
                    help = "the tensors come first, and axes are separated by spaces: `einsum(x, y: i j, j k -> i k)`"
                    raise error("E0104", "a pattern has no quotes", token.span, help=help)
                bare = token.text[1:-1]
                raise error("E0104", "a pattern has no quotes", token.span, help=f"write `{bare}`", replacement=bare)
            if self.next_outside_brackets("->", ":" if callee == "einsum" else ",") == "->":
                return s.Argument(None, self.pattern())
        if callee in self.type_calls and first:
            if self.sees("number", "(") or (self.sees("name") and self.peek(1).kind == "," and callee != "full"):
                raise error(
                    "E0104",
                    f"`{callee}` takes a type",
                    token.span,
                    help=f"write the shape in brackets: `{callee}([b 4])`",
                )
            return s.Argument(None, self.type())
        return s.Argument(None, self.expression())

    def pattern(self) -> s.Pattern:
        def factor() -> s.Node:
            if self.sees("number"):
                return self.number()
            if not self.sees("name", "..."):
                raise self.unexpected("an axis name")
            return s.AnyAxes(self.take().span) if self.sees("...") else self.name()

        def group() -> s.PatternAxis:
            start, factors = self.peek(), []
            if not self.accept("("):
                single = factor()
                return s.PatternAxis(single.span, (single,), bracketed=False)
            while not self.sees(")", "end"):
                factors.append(factor())
            self.close(start)
            return s.PatternAxis(self.since(start), tuple(factors), bracketed=True)

        def side() -> tuple[s.PatternAxis, ...]:
            groups = []
            while not self.sees("->", ",", ")", "end"):
                groups.append(group())
            return tuple(groups)

        first, inputs = self.peek(), self.separated(side)
        self.expect("->")
        output = side()
        return s.Pattern(self.since(first), inputs, output)

    def type(self) -> s.Node:
        first, words = self.peek(), list[s.Name | s.Call]()
        if self.sees("("):
            items = self.bracketed("(", self.type)
            return items[0] if len(items) == 1 else s.Tuple(self.since(first), items)
        while self.sees("name"):
            word = self.name()
            words.append(self.call(word) if self.sees("(") else word)
        shape = self.shape() if self.sees("[") else None
        if not words and shape is None:
            raise self.unexpected("a type")
        return s.Type(self.since(first), tuple(words), shape)

    def shape(self) -> tuple[s.Node, ...]:
        opening, axes = self.take(), list[s.Node]()
        while not self.sees("]", "end"):
            first = self.peek()
            if self.accept("..."):
                axes.append(s.AnyAxes(first.span))
            elif self.peek(1).kind == "=":
                name, _, size = self.name(), self.take(), self.axis_size()
                axes.append(s.NamedAxis(self.since(first), name, size))
            else:
                axes.append(self.axis_size())
            if self.sees("+", "-", "/", "//", "%"):
                message = f"inside a shape, a size with `{self.peek().text}` needs parentheses"
                raise error("E0102", message, self.peek().span, help="write it like `[b (n + 1)]`")
            self.accept(",")
        self.close(opening)
        return tuple(axes)

    def axis_size(self) -> s.Node:
        def factor() -> s.Node:
            if not self.sees("name", "number", "?", "("):
                raise self.unexpected("a size")
            # `[b (n + 1)]` is two axes, not a call.
            return self.name() if self.sees("name") and self.peek().text not in SIZE_CALLS else self.atom()

        first, size = self.peek(), factor()
        while self.accept("*"):
            right = factor()
            size = s.Binary(self.since(first), "*", size, right)
        return size
