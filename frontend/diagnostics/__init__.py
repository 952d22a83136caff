"""Errors and warnings about a program, and how they are laid out."""

from __future__ import annotations

import difflib
import itertools
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from shapescript.frontend.source import Span

Label = tuple[Span, str]
_MOST_SPELLINGS = 1000  # A misspelt name is compared with at most this many others.
_LONGEST_EXCERPT = 400
_COLOURS = {"error": "1;31", "warning": "1;33", "margin": "1;34", "title": "1", "note": "1"}
# It takes the role of a part of a message and its text, and returns the text to print.
Paint = Callable[[str, str], str]


def plain(role: str, text: str) -> str:
    return text


def coloured(role: str, text: str) -> str:
    return f"\x1b[{_COLOURS[role]}m{text}\x1b[0m"


@dataclass(frozen=True)
class Diagnostic:
    code: str
    message: str
    span: Span
    labels: Sequence[Label] = ()
    note: str | None = None
    help: str | None = None
    replacement: str | None = None  # Putting this text in place of `span` mends the fault.

    @property
    def severity(self) -> str:
        return "warning" if self.code.startswith("W") else "error"

    def show(self, paint: Paint = plain) -> str:
        labels = [label for label in self.labels if label[0].source is self.span.source]
        numbers = sorted({span.position[0] for span in (self.span, *(span for span, _ in labels))})
        margin = " " * len(str(numbers[-1]))
        bar = paint("margin", f"{margin} |")
        title = paint(self.severity, f"{self.severity}[{self.code}]") + paint("title", f": {_visible(self.message)}")
        lines = [title, f"{margin}{paint('margin', '-->')} {self.span}", bar]
        for number in numbers:
            text, rows = _excerpt(number, self.span, labels)
            lines.append(f"{paint('margin', f'{number:>{len(margin)}} |')} {text}".rstrip())
            lines += [f"{bar} {paint('margin' if i else self.severity, row)}".rstrip() for i, row in enumerate(rows)]
        notes = [("note", f"{span}: {text}") for span, text in self.labels if (span, text) not in labels]
        notes += [(kind, text) for kind, text in (("note", self.note), ("help", self.help)) if text]
        if notes:
            lines += [bar, *(f"{margin} {paint('margin', '=')} {paint('note', kind)}: {text}" for kind, text in notes)]
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.show()

    def to_json(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "severity": self.severity,
            "message": self.message,
            **_place(self.span),
            "labels": [{"message": text, **_place(span)} for span, text in self.labels],
            "note": self.note,
            "help": self.help,
            "replacement": self.replacement,
        }


def _place(span: Span) -> dict[str, Any]:
    (line, column), (end_line, end_column) = span.position, span.source.position(span.end)
    return {"file": span.source.path, "line": line, "column": column, "end_line": end_line, "end_column": end_column}


def _visible(line: str) -> str:
    """Replaces the control characters, which a terminal would act on, and keeps every column where it was."""
    return "".join(" " if c.isspace() else "\ufffd" if unicodedata.category(c) == "Cc" else c for c in line)


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def _excerpt(number: int, primary: Span, labels: Sequence[Label]) -> tuple[str, list[str]]:
    """Returns one source line and the rows to print under it: `^` marks the fault, `-` a label, and the labels follow."""
    spans = [(span, label) for span, label in [(primary, ""), *labels] if span.position[0] == number]
    whole = primary.source.lines[number - 1]
    skipped = max(spans[0][0].position[1] - _LONGEST_EXCERPT // 2, 0) if len(whole) > _LONGEST_EXCERPT else 0
    text = _visible(whole[skipped : skipped + _LONGEST_EXCERPT])
    marks: dict[int, str] = {}
    hanging: list[tuple[int, str]] = []
    for span, label in spans:
        column = max(span.position[1] - 1 - skipped, 0)
        start, width = _width(text[:column]), max(_width(text[column : column + span.end - span.start]), 1)
        marks |= dict.fromkeys(range(start, start + width), "^" if span == primary else "-")
        hanging += [(start, label)] * bool(label)

    def row(cells: dict[int, str]) -> str:
        return "".join(cells.get(i, " ") for i in range(max(cells) + 1))

    hanging.sort()
    rows = [row(marks), row({start: "|" for start, _ in hanging})] if hanging else [row(marks)]
    while hanging:
        start, label = hanging.pop()
        rows.append(row({column: "|" for column, _ in hanging} | {start: label}))
    return text, rows


def render(diagnostics: Sequence[Diagnostic], paint: Paint = plain) -> str:
    codes = list(dict.fromkeys(d.code for d in diagnostics))
    pointers = [f"For more information about {code}, run `shapescript explain {code}`." for code in codes]
    return "\n\n".join([*(d.show(paint) for d in diagnostics), "\n".join(pointers)])


class CompileError(Exception):
    """A program is wrong. `diagnostics` holds every error and warning."""

    __module__ = "shapescript"

    def __init__(self, diagnostics: Sequence[Diagnostic]) -> None:
        super().__init__(diagnostics)
        self.diagnostics = list(diagnostics)

    def __str__(self) -> str:
        first = next(d for d in self.diagnostics if d.severity == "error")
        return f"{first.span}: {first.message}\n\n{render(self.diagnostics)}"


class Failure(Exception):
    """Abandons a statement or an item. It has no diagnostic when it only follows from an earlier one."""

    def __init__(self, diagnostic: Diagnostic | None = None) -> None:
        self.diagnostic = diagnostic

    def as_error(self) -> CompileError:
        assert self.diagnostic is not None
        return CompileError([self.diagnostic])


def error(
    code: str,
    message: str,
    span: Span,
    *labels: Label,
    note: str | None = None,
    help: str | None = None,
    replacement: str | None = None,
) -> Failure:
    return Failure(Diagnostic(code, message, span, labels, note, help, replacement))


def unknown(code: str, message: str, span: Span, known: Iterable[str], help: str | None = None) -> Failure:
    """Makes an error about the unknown name at `span`, which suggests the closest of the `known` names."""
    names = [
        name for name in itertools.islice(known, _MOST_SPELLINGS) if name != span.text and not name.startswith("%")
    ]
    close = [name for name in names if name.lower() == span.text.lower()]
    close += difflib.get_close_matches(span.text, names, n=1, cutoff=0.7)
    if close:
        return error(code, message, span, help=f"did you mean `{close[0]}`?", replacement=close[0])
    return error(code, message, span, help=help)


def count(number: int, noun: str) -> str:
    return f"{number} {noun if number == 1 else 'axes' if noun == 'axis' else noun + 's'}"
