"""Words the end of a failed check's message, which names the step of each loop around the check."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, TypeVar

from shapescript.frontend.source import Span
from shapescript.frontend.typed import tree

Counter = TypeVar("Counter")
_MOST_VALUES = 28  # A GPU reports no more for one message, so the outer loops of a very deep nest go unnamed.


def steps_text(loops: Sequence[tuple[Counter, Span]], first: int = 0) -> tuple[str, list[Counter]]:
    """`loops` has the outermost first. Gives a format string whose fields count from `first`, and their values."""
    named = list(reversed(loops))[: max(_MOST_VALUES - first, 0)]
    lines = (tree.escaped(f"{PurePath(span.source.path).name}:{span.position[0]}") for _, span in named)
    text = "".join(f", in step {{{i}}} of the loop at {line}" for i, line in enumerate(lines, first))
    return text, [counter for counter, _ in named]


def with_steps(
    site: dict[str, Any], count: int, loops: Sequence[tuple[Counter, Span]]
) -> tuple[dict[str, Any], list[Counter]]:
    """Takes a site whose message has `count` values. Gives it with the steps named, and the values to add."""
    text, counters = steps_text(loops, count)
    return site | {"message": site["message"] + text}, counters
