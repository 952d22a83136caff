"""One version of an open file, checked, with the type of everything in it that has one."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from shapescript.dialect.types import DType, TensorType
from shapescript.frontend import program
from shapescript.frontend.search import search_from
from shapescript.frontend.source import Source, Span
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed.types import Type, show


class Analysis:
    def __init__(self, source: Source, read: Callable[[str | Path], Source], roots: Sequence[Path] = ()) -> None:
        """`roots` are the folders that may hold the main file of the program that this file belongs to."""
        self.source, self.roots = source, roots
        self.types: dict[Span, list[tuple[Type, Mapping[str, DType]]]] = {}
        self.program = program.analyse(source, read=read, observe=self._observe, search=search_from(*roots))
        self.module = self.program.main if self.program.modules else None  # A file can be too large to parse.
        self.items = self.module.nodes if self.module else []

    def _observe(self, span: Span, type_: Type, dtypes: Mapping[str, DType]) -> None:
        if span.source is self.source:
            self.types.setdefault(span, []).append((type_, dtypes))

    def type_of(self, span: Span) -> Type | None:
        return self.types[span][0][0] if span in self.types else None

    def show_type(self, span: Span) -> str | None:
        """Words the type at a span.

        A dtype that equals a dtype variable in every instance is shown as that variable.
        """
        if (type_ := self.type_of(span)) is None:
            return None
        seen = self.types[span]
        for name in seen[0][1]:
            if isinstance(type_, TensorType) and all(isinstance(t, TensorType) and t.dtype is d[name] for t, d in seen):
                return name + show(replace(type_, dtype=DType.BOOL)).removeprefix("bool")
        return show(type_)

    def item_at(self, offset: int) -> s.Node | None:
        """Returns the item at an offset.

        An item reaches to the start of the next, so it includes a line that is still empty.
        """
        following = bisect.bisect_right(self.items, offset, key=lambda item: item.span.start)
        return self.items[following - 1] if following else None

    def hints(self) -> Iterator[tuple[int, str]]:
        """Yields the offset and the text of each inlay hint, which follows an assigned name or a stage of a pipeline."""
        spans: list[Span] = []
        for node in s.walk(self.items):
            match node:
                case s.Assign(_, target, None, _, None):
                    names = target.items if isinstance(target, s.Tuple) else (target,)
                    spans += [name.span for name in names if isinstance(name, s.Name)]
                case s.Pipe(span):
                    spans.append(span)
        for span in sorted(spans, key=lambda span: span.end):
            if shown := self.show_type(span):
                yield span.end, shown
