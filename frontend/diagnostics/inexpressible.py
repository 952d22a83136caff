"""Words the errors for a correct program that StableHLO cannot express. They arise only when it is lowered to that."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from shapescript.frontend.diagnostics import CompileError, Diagnostic
from shapescript.frontend.source import Source, Span

_FIXED_SHAPES = "StableHLO needs each shape to follow from the shapes of the arguments"
# For each cause: the code, the message, the note and the help.
_WORDING = {
    "hits": (
        "E0601",
        "the shape of the result of `{function}` depends on how many elements this selects",
        _FIXED_SHAPES,
        "select with `nonzero(mask, size=K)`, which pads the positions to `K`, or keep every element with `where`",
    ),
    "result": (
        "E0601",
        "the shape of the result of `{function}` depends on values",
        _FIXED_SHAPES,
        "give the result a size that is made of dims and generics",
    ),
    "unbounded": (
        "E0601",
        "in `{function}`, this makes a tensor whose size depends on values, and has no upper bound",
        f"{_FIXED_SHAPES}, or to be at most such a shape; a gradient keeps a tensor for each step of a loop",
        "bound it with `min`, or write the loop as a `for` loop over a size, with a `break`",
    ),
    "traced": (
        "E0601",
        "this shape in `{function}` needs the value of {names}, which JAX is tracing",
        _FIXED_SHAPES,
        "pass a Python int, and under `jax.jit` list it in `static_argnums`",
    ),
    "extern": (
        "E0602",
        "`{function}` calls the `extern` {names}, which StableHLO cannot do",
        "an `extern` is Python code",
        "write it in ShapeScript, or compute its result outside and pass that in",
    ),
    "print": (
        "E0602",
        "`{function}` prints, which StableHLO cannot do",
        "`print` needs Python",
        "remove it, or return the value and print that outside",
    ),
    "list": (
        "E0603",
        "the length of the list in {names} is not a constant",
        "a StableHLO function has a fixed number of arguments, and each element of a list has its own",
        "make the length a `dim`, or give it with `--size NAME=N`",
    ),
}


def _span_at(sources: Iterable[Source], where: str) -> Span:
    """The word or the character at `file:line:column`."""
    path, line, column = where.rsplit(":", 2)
    source = next(source for source in sources if source.path == path)
    start = sum(len(text) + 1 for text in source.lines[: int(line) - 1]) + int(column) - 1
    word = re.compile(r"\w+").match(source.text, start)
    return Span(source, start, word.end() if word else start + 1)


def inexpressible(
    cause: str, where: str, function: str, names: Collection[str], sources: Iterable[Source]
) -> CompileError:
    code, message, note, help = _WORDING[cause]
    message = message.format(function=function, names=" and ".join(f"`{name}`" for name in names))
    return CompileError([Diagnostic(code, message, _span_at(sources, where), note=note, help=help)])
