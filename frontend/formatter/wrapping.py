"""Cuts one logical line into lines that fit. A cut falls only where the language allows one: in brackets, or at `|>`."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shapescript.frontend.formatter.words import CLOSERS, COMMA, OPENERS, PIPE, Word

WIDTH, INDENT = 120, 4


def _flat(words: Sequence[Word]) -> str:
    return words[0].text + "".join(" " * word.is_spaced + word.text for word in words[1:])


def _must_cut(before: Word, word: Word) -> bool:
    is_stage = word.kind == "|>" and word.starts_line
    return bool(before.beside or word.above) or is_stage or (before.kind == "," and word.kind in CLOSERS)


def _is_broken(words: Sequence[Word]) -> bool:
    return any(itertools.starmap(_must_cut, itertools.pairwise(words)))


def _outermost(words: Sequence[Word]) -> tuple[list[int], list[tuple[int, int]]]:
    """Returns the positions outside all brackets, and the outermost pairs of brackets.

    One at either end may be unpaired.
    """
    places, pairs, opened = list[int](), list[tuple[int, int]](), list[int]()
    for i, word in enumerate(words):
        if i and not opened:
            places.append(i)
        if word.kind in OPENERS:
            opened.append(i)
        elif word.kind in CLOSERS and opened:
            opening = opened.pop()
            pairs += [(opening, i)] * (not opened)
    return places, pairs


def _best_cuts(words: Sequence[Word], places: Sequence[int], allowed: range) -> list[int]:
    best = min((cut for i in places if (cut := words[i].cut) is not None and cut in allowed), default=None)
    return [i for i in places if words[i].cut == best] if best is not None else []


def _pieces(words: Sequence[Word], cuts: Sequence[int], indent: int, is_enclosed: bool) -> Iterator[str]:
    for start, end in itertools.pairwise([0, *cuts, len(words)]):
        is_stage = start > 0 and words[start].kind == "|>"
        yield from wrap(words[start:end], indent + INDENT * is_stage, is_enclosed)


def _opened(words: Sequence[Word], opening: int, closing: int, indent: int, is_enclosed: bool) -> Iterator[str]:
    yield from wrap(words[: opening + 1], indent, is_enclosed)
    if body := list(words[opening + 1 : closing]):
        has_last_comma = body[-1].kind == ","
        is_whole = not (has_last_comma or _is_broken(body)) and indent + INDENT + len(_flat(body)) <= WIDTH
        cuts = [] if is_whole else _best_cuts(body, _outermost(body)[0], range(COMMA + 1))
        if cuts and body[cuts[0]].cut == COMMA and not has_last_comma:
            body[-1:] = [replace(body[-1], beside=None), Word(",", ",", is_spaced=False, beside=body[-1].beside)]
        yield from _pieces(body, cuts, indent + INDENT, is_enclosed=True)
    yield from wrap(words[closing:], indent, is_enclosed)


def wrap(words: Sequence[Word], indent: int, is_enclosed: bool = False) -> Iterator[str]:
    is_long = indent + len(_flat(words)) > WIDTH
    if is_long or _is_broken(words):
        places, pairs = _outermost(words)
        needed = [i for i in places if _must_cut(words[i - 1], words[i])]
        allowed = range(0 if is_enclosed else PIPE, sys.maxsize if is_enclosed and is_long else PIPE + 1)
        if cuts := (_best_cuts(words, places, allowed) if is_long or needed else []) or needed:
            return (yield from _pieces(words, cuts, indent, is_enclosed))
        broken = [(i, j) for i, j in pairs if _is_broken(words[i : j + 1])]
        if choices := broken[:1] or [(i, j) for i, j in pairs if j > i + 1 and not words[i].opens_shape]:
            opening, closing = max(choices, key=lambda pair: len(_flat(words[pair[0] : pair[1]])))
            return (yield from _opened(words, opening, closing, indent, is_enclosed))
    yield from (" " * (indent + INDENT * (words[0].kind in CLOSERS)) + comment for comment in words[0].above)
    yield " " * indent + _flat(words) + (f"  {words[-1].beside}" if words[-1].beside else "")
