"""Cuts source text into logical lines of tokens."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass, field

from shapescript.frontend.diagnostics import limits
from shapescript.frontend.source import Source, Span

ITEM_KEYWORDS = ("devices", "dim", "dtype", "const", "domain", "struct", "fn", "from", "extern")
_WORDS = "import return for in if elif else break as to mut true false None inf nan pi"
KEYWORDS = frozenset((*ITEM_KEYWORDS, *_WORDS.split()))
# These are keywords only where they begin their statements. Anywhere else they are ordinary names.
SOFT_KEYWORDS = ("assert", "continue", "print", "while")
# Each of these assigns the result of its operator to the operator's left operand.
AUGMENTED = tuple(f"{operator}=" for operator in ("+", "-", "*", "/", "//", "%", "**", "@", "&", "|", "^", "<<", ">>"))

_NUMBER = re.compile(r"(?:[0-9]+(?:_[0-9]+)*(?:\.[0-9]+)?|(?<![\w)\].])\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_DIGITS = re.compile(r"[0-9]+")
_STRING = re.compile(r"\"[^\"]*\"|'[^']*'")
_OPERATOR = re.compile(r"\.\.\.|\.\.|\|>|->|&&|\|\||(?:\*\*|//|<<|>>|[-+*/%@<>=!&|^])=?|[()\[\],:.?~]")
_ITEM_START = re.compile(rf"(?:{'|'.join(ITEM_KEYWORDS)})\s+\w|@schedule")


@dataclass(frozen=True)
class Token:
    kind: str  # This is "name", "number", "string", "bad" or "end". For a keyword or an operator, it is its text.
    span: Span

    @property
    def text(self) -> str:
        return unicodedata.normalize("NFC", self.span.text)


@dataclass
class LogicalLine:
    """A logical line, with the lines that are indented under it."""

    indent: int
    doc: str | None
    tokens: list[Token] = field(default_factory=list)
    block: list[LogicalLine] = field(default_factory=list)

    @property
    def span(self) -> Span:
        return self.tokens[0].span.to(self.tokens[-1].span)


def _token_end(text: str, start: int, after_dot: bool) -> tuple[str, int]:
    if text[start].isidentifier():
        end = start + 1
        while end < len(text) and ("_" + text[end]).isidentifier():
            end += 1
        return (text[start:end] if text[start:end] in KEYWORDS else "name"), end
    # After a dot, `0.1` is two fields.
    for kind, pattern in (("number", _DIGITS if after_dot else _NUMBER), ("string", _STRING), ("", _OPERATOR)):
        if match := pattern.match(text, start):
            return kind or match.group(), match.end()
    return "bad", start + 1


def indent_of(line: str) -> int:
    return len(line[: len(line) - len(line.lstrip())].expandtabs(4))


def _flat_lines(source: Source) -> list[LogicalLine]:
    lines: list[LogicalLine] = []
    doc: list[tuple[int, str]] = []
    depth = offset = 0
    for text in source.lines:
        content = text.strip()
        at = len(text) - len(text.lstrip())
        indent = indent_of(text)
        if content.startswith("##"):
            doc.append((indent, content[2:].removeprefix(" ")))
        elif content and not content.startswith("#"):
            if _ITEM_START.match(text):
                depth = 0  # An unclosed bracket spoils one item, not the rest of the file.
            if not lines or not (depth or content.startswith("|>")):
                lines.append(LogicalLine(indent, "\n".join(part for own, part in doc if own <= indent) or None))
            doc, tokens = [], lines[-1].tokens
            # One token past the limit is enough for the parser to refuse the line.
            while at < len(text) and text[at] != "#" and len(tokens) <= limits.TOKENS.most:
                if text[at].isspace():
                    at += 1
                    continue
                kind, end = _token_end(text, at, bool(tokens) and tokens[-1].kind == ".")
                tokens.append(Token(kind, Span(source, offset + at, offset + end)))
                depth = max(depth + (kind in ("(", "[")) - (kind in (")", "]")), 0)
                at = end
        offset += len(text) + 1
    return lines


def lex(source: Source) -> list[LogicalLine]:
    """Returns the outermost lines. Every other line is under the nearest earlier one that is indented less."""
    stack = [LogicalLine(-1, None)]
    for line in _flat_lines(source):
        while stack[-1].indent >= line.indent:
            stack.pop()
        stack[-1].block.append(line)
        stack.append(line)
    return stack[0].block
