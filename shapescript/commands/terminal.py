"""What the commands write to standard error: colour and progress are for a person at a terminal only."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence

from shapescript.frontend.diagnostics import Diagnostic, coloured, plain, render


def _is_terminal() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def _paint() -> Callable[[str, str], str]:
    return coloured if _is_terminal() and not os.environ.get("NO_COLOR") else plain


def report(diagnostics: Sequence[Diagnostic]) -> None:
    if diagnostics:
        print(render(diagnostics, _paint()), file=sys.stderr)


def say(kind: str, message: str, program: str = "") -> None:
    """`kind` is "error" or "note"."""
    print(f"{program and program + ': '}{_paint()(kind, kind)}: {message}", file=sys.stderr)


def bar(done: int, total: int) -> str:
    return f"[{'#' * (30 * done // total):30}] {done} of {total}"


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Gives a function that shows a step, on one line that is erased at the end."""

    def show(step: str) -> None:
        if _is_terminal():
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            print(f"\r\x1b[K{step[: width - 1]}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        show("")
