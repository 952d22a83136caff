"""What an item needs of the file that it is written in. `program.Module` provides it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from shapescript.dialect.types import DType
from shapescript.frontend.diagnostics import Diagnostic
from shapescript.frontend.source import Span
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed.types import Type

# An observer is told the type of each expression and variable, once for each choice of its function's dtype variables.
Observer = Callable[[Span, Type, Mapping[str, DType]], None]


class Reporter(Protocol):
    """Receives what the checker finds out about a program."""

    diagnostics: list[Diagnostic]
    observe: Observer | None

    def report(self, diagnostic: Diagnostic | None) -> None: ...

    def recovering(self, span: Span) -> AbstractContextManager[None]:
        """Reports an error that the block raises, and goes on after the block."""


class Namespace(Protocol):
    @property
    def program(self) -> Reporter: ...

    @property
    def items(self) -> Mapping[str, object]:
        """The keys are the names that the file defines or imports."""

    def lookup(self, name: s.Name) -> object:
        """Returns the dim, constant, type or function of this name, or None if the file has none."""

    def lookup_size(self, name: s.Name) -> object:
        """Like `lookup`, but it does not find functions, because an axis may have the name of one."""
