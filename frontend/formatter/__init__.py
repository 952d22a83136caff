"""The formatter. This file lays out whole lines: their indents, and the comments and blank lines between them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shapescript.dialect.recursion import deep_recursion
from shapescript.frontend.diagnostics import CompileError, Diagnostic, Failure
from shapescript.frontend.formatter.words import Word, Words
from shapescript.frontend.formatter.wrapping import INDENT, wrap
from shapescript.frontend.source import Source, Span
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.syntax.lexer import LogicalLine, indent_of, lex
from shapescript.frontend.syntax.parser import parse


def _parsed(source: Source) -> list[s.Node]:
    errors: list[Diagnostic] = []
    try:
        items = parse(source, errors.append)
    except Failure as failure:
        raise failure.as_error() from None
    if errors:
        raise CompileError(errors)
    return items


def _meaning(items: Sequence[s.Node]) -> list[str]:
    """Lists a syntax tree without its positions, so that two trees can be compared."""
    pending, found = list[object]([items]), []
    for item in pending:
        if isinstance(item, tuple | list):
            found.append(f"{len(item)} items")
            pending += item
        elif isinstance(item, s.Node | s.Argument | s.Parameter):
            found.append(type(item).__name__)
            pending += (value for value in vars(item).values() if not isinstance(value, Span))
        else:
            found.append(repr(item))
    return found


def _flattened(
    lines: Sequence[LogicalLine], outer: tuple[int, ...] = ()
) -> Iterator[tuple[LogicalLine, tuple[int, ...]]]:
    """Yields each line, with the written indents of the blocks that it is in."""
    for line in lines:
        yield line, (*outer, line.indent)
        yield from _flattened(line.block, (*outer, line.indent))


def _between(gap: Sequence[str], before: Sequence[int], after: Sequence[int]) -> list[str]:
    """Lays out the comments and blank lines between two lines. A comment stays in the block that it was written in."""
    level, result = len(after) - 1, list[str]()
    for text in gap:
        if comment := text.strip():
            indent = indent_of(text)
            own = max(level, sum(block <= indent for block in before) - 1) if indent > after[-1] else level
            # Only a `##` that is indented no further than an item documents it.
            own += comment.startswith("##") and own == level == 0 and indent > after[-1]
            result.append(" " * INDENT * own + comment)
        elif result[-1:] != [""]:
            result.append("")
    return result


def _statement(words: Sequence[Word], level: int) -> Iterator[str]:
    words = [replace(words[0], above=[], starts_block=False), *(word for word in words[1:] if word.text)]
    block = next((i for i, word in enumerate(words) if word.starts_block), len(words))
    yield from wrap(words[:block], INDENT * level)
    if words[block:]:
        yield from wrap(words[block:], INDENT * (level + 1))


def _laid_out(source: Source, items: Sequence[s.Node]) -> str:
    lines = list(_flattened(lex(source)))
    words = iter(Words([token for line, _ in lines for token in line.tokens], items).all)
    output, done, before, was_decorator = list[str](), 0, tuple[int, ...](), False
    for line, indents in lines:
        gap = _between(source.lines[done : line.span.position[0] - 1], before, indents)
        is_decorator = line.tokens[0].kind == "@"
        touches_block = len(before) > 1 or line.block or is_decorator
        if len(indents) > len(before) and gap[:1] == [""]:
            del gap[0]
        if was_decorator:
            gap = [text for text in gap if text]
        elif output and len(indents) == 1 and touches_block and "" not in gap:
            gap.insert(next((i for i, text in enumerate(gap) if text[0] == "#"), len(gap)), "")
        output += [*gap, *_statement(list(itertools.islice(words, len(line.tokens))), len(indents) - 1)]
        done, before, was_decorator = line.tokens[-1].span.position[0], indents, is_decorator
    text = "\n".join([*output, *_between(source.lines[done:], before, before[:1] or (0,))]).strip("\n")
    return text and text + "\n"


@deep_recursion()
def format_source(source: Source) -> str:
    """Returns the formatted text.

    A syntax error raises `CompileError`, and other errors do not matter to the layout.
    """
    items = _parsed(source)
    meaning = _meaning(items)
    # A cut can bring a comma or a block with it, which bears on the layout in turn. They only ever grow, so this ends.
    while (text := _laid_out(source, items)) != source.text:
        source = Source(source.path, text)
        items = _parsed(source)
        assert _meaning(items) == meaning, f"formatting would change the meaning of {source.path}"
    return text
