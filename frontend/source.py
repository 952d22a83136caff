"""Source text, and positions in it."""

from __future__ import annotations

import bisect
import itertools
from dataclasses import dataclass
from functools import cached_property


class Source:
    def __init__(self, path: str, text: str) -> None:
        self.file = path
        # For messages and generated code, which are text even where a file's name is in no known encoding.
        self.path = path.encode(errors="backslashreplace").decode()
        self.text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(len(line) + 1 for line in self.lines[:-1])]

    def position(self, offset: int) -> tuple[int, int]:
        """Returns the line and the column, both counted from 1."""
        line = bisect.bisect_right(self._starts, offset)
        return line, offset - self._starts[line - 1] + 1


@dataclass(frozen=True)
class Span:
    source: Source
    start: int
    end: int

    def to(self, last: Span) -> Span:
        return Span(self.source, self.start, last.end)

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def position(self) -> tuple[int, int]:
        return self.source.position(self.start)

    def __str__(self) -> str:
        return "{}:{}:{}".format(self.source.path, *self.position)
