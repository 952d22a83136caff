"""Turns tokens into words, which know their comments, their spacing, and whether a line may be cut before them."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.syntax.lexer import Token
from shapescript.frontend.syntax.parse_expressions import LEVELS, SIZE_CALLS

OPENERS, CLOSERS = ("(", "["), (")", "]")
# Where a line is cut, from the first choice to the last. The binary operators follow, the loosest first.
CLAUSE, COMMA, PIPE, OPERATOR = range(4)


@dataclass
class Word:
    kind: str
    text: str
    is_spaced: bool = True  # Whether a space separates it from the word before.
    cut: int | None = None
    starts_line: bool = False  # Whether it began a line as it was written.
    starts_block: bool = False  # Whether it begins a statement that was written after its block's colon.
    opens_shape: bool = False
    above: list[str] = field(default_factory=list)  # These are the comments on lines of their own above it.
    beside: str | None = None  # This is the comment that follows it on its line.


class Words:
    """The words of a file that has no syntax errors, one for each token."""

    def __init__(self, tokens: Sequence[Token], items: Sequence[s.Node]) -> None:
        self.starts = [token.span.start for token in tokens]
        self.all = [Word(token.kind, token.span.text) for token in tokens]
        self._attach_comments(tokens)
        self._space_by_kind()
        for node in s.walk(items):
            self._space_by_role(node)

    def _index(self, offset: int) -> int:
        return bisect.bisect_left(self.starts, offset)

    def _within(self, node: s.Node) -> range:
        return range(self._index(node.span.start), self._index(node.span.end))

    def _outermost(self, indices: range) -> Iterator[int]:
        """Yields the indices of the words that are outside any brackets. An opening bracket counts as outside."""
        depth = 0
        for i in indices:
            if not depth:
                yield i
            depth += (self.all[i].kind in OPENERS) - (self.all[i].kind in CLOSERS)

    def _join(self, *indices: int) -> None:
        for i in indices:
            self.all[i].is_spaced, self.all[i].cut = False, None

    def _attach_comments(self, tokens: Sequence[Token]) -> None:
        for i, (token, word) in enumerate(zip(tokens, self.all, strict=True)):
            text = token.span.source.text
            gap = text[token.span.end : self.starts[i + 1] if i + 1 < len(tokens) else len(text)]
            beside, *below = (line.strip() for line in gap.split("\n"))
            word.beside = beside or None
            if below and i + 1 < len(tokens):
                self.all[i + 1].starts_line, self.all[i + 1].above = True, [line for line in below if line]

    def _space_by_kind(self) -> None:
        for before, word in itertools.pairwise(self.all):
            if before.kind == ".":
                word.kind = "name"  # A field may be a number or a keyword.
            is_applied = word.kind in OPENERS and before.kind in ("name", *CLOSERS)
            is_close = before.kind in (*OPENERS, ".", "..", "?") or word.kind in (*CLOSERS, ",", ":", ".", "..")
            would_merge = word.text[0] == "." and (before.kind == ".." or (before.kind, word.kind) == ("number", "."))
            would_merge |= before.kind == "." and before.is_spaced and word.text[0].isdigit()  # ` .5` is a number.
            word.is_spaced = would_merge or not (is_applied or is_close)
            if word.kind == "|>":
                word.cut = PIPE
            elif word.kind == "for":
                word.cut = CLAUSE
            elif before.kind == ",":
                word.cut = COMMA

    def _space_by_role(self, node: s.Node) -> None:
        match node:
            case s.Unary():
                self._join(self._index(node.span.start) + 1)
            case s.Binary(_, operator, left):
                at = next(i for i in itertools.count(self._index(left.span.end)) if self.all[i].kind == operator)
                if self.all[at].is_spaced:
                    self.all[at].cut = OPERATOR + LEVELS.get(operator, len(LEVELS))
            case s.Call(_, _, arguments):
                for keyword in (argument.keyword for argument in arguments if argument.keyword):
                    self._join(self._index(keyword.span.end), self._index(keyword.span.end) + 1)
            case s.NamedAxis(_, name):
                self._join(self._index(name.span.end), self._index(name.span.end) + 1)
            case s.Slice():
                self._space_slice(node)
            case s.Type():
                self._space_type(node)
            case s.PatternAxis() | s.Pattern():
                at = self._index(node.span.start)
                self.all[at].is_spaced = self.all[at - 1].kind != "("
                if self.all[at - 1].kind == ":":
                    self.all[at].cut = CLAUSE
            case s.While(span) | s.Assert(span):
                self.all[self._index(span.start) + 1].is_spaced = True
            case s.Function(schedule=s.Call() as schedule):
                self._join(self._index(schedule.callee.span.start))
        if isinstance(node, s.Assign | s.Evaluate | s.Return | s.Break | s.Continue | s.Assert | s.Print):
            at = self._index(node.span.start)
            self.all[at].starts_block = self.all[at - 1].kind == ":"

    def _space_slice(self, node: s.Slice) -> None:
        """Spaces a slice tightly if its parts are simple, as in `a:b`, and widely otherwise, as in `i : i + 3`."""
        is_wide = any(isinstance(part, s.Binary | s.Pipe | s.Cast) for part in (node.start, node.stop, node.step))
        inside = self._within(node)
        for i in self._outermost(inside):
            if self.all[i].kind == ":":
                before, after = self.all[i - 1].kind, self.all[i + 1].kind
                self.all[i].is_spaced = before == "," or (is_wide and i > inside[0] and before != ":")
                self.all[i + 1].is_spaced = is_wide and i < inside[-1] and after != ":"

    def _space_type(self, node: s.Type) -> None:
        """A product is written `4*D`, and spaces alone separate the axes."""
        inside = self._within(node)
        for i in inside:
            if self.all[i].kind == "*":
                self._join(i, i + 1)
        if node.shape is None:
            return
        *_, opening = self._outermost(inside)
        self.all[opening].opens_shape = True
        for i in self._outermost(range(opening + 1, inside[-1])):
            before, word, after = self.all[i - 1 : i + 2]
            word.cut = None
            if word.kind == "(" and before.kind in ("name", ")") and before.text not in SIZE_CALLS:
                word.is_spaced = True
            if word.kind == "," and not (
                word.above or word.beside or (before.text in SIZE_CALLS and after.kind == "(")
            ):
                word.text = ""
