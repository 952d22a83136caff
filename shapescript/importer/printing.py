"""Lays a function's terms out as statements: drops what is unused, nests what is short, and names the rest."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from shapescript.dialect.types import Axis, TensorType
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.syntax.parse_expressions import COMPARISONS, LEVELS
from shapescript.frontend.typed.types import solvable
from shapescript.importer import spelling
from shapescript.importer.terms import REFERENCE, Body, Term

_CAST, _UNARY, _POWER, _ATOM = -1, 100, 101, 102  # how tightly an expression binds, beside the parser's `LEVELS`
_LONGEST_LINE = 80  # before the variables have their names


@dataclass(frozen=True)
class Written:
    """A function's text after its name. A call gives the `parameters` first, and then the `sizes`."""

    text: str
    sizes: list[str]
    parameters: list[Term]
    # For each line of the text, a comment that names its Python lines for a profiler, or nothing. These stay apart
    # until the file is complete, so that they do not make equal functions differ.
    comments: list[str]


def commented(text: str, comments: Sequence[str]) -> str:
    return "\n".join(map("".join, itertools.zip_longest(text.split("\n"), comments, fillvalue="")))


def _comment(body: Body, terms: Iterable[Term], own_lines: Container[str]) -> str:
    """Names the origins of some terms, and of those that are nested in them because they have no line of their own."""
    pending = list(terms)
    for term in pending:
        pending += (x for name in _references(term) if name not in own_lines and (x := body.terms[name]) not in pending)
    origins = dict.fromkeys(
        x.origin for x in reversed(pending) if x.origin and x.text and not isinstance(x.syntax, s.Field)
    )
    return f"  # {', '.join(origins)}" if origins else ""


def _level(node: s.Node | None) -> int:
    match node:
        case s.Binary(operator=operator):
            return LEVELS.get(operator, _POWER)
        case s.Unary():
            return _UNARY
        case s.Cast() | s.Pipe():
            return _CAST
    return _ATOM


def _needed_levels(syntax: s.Node | None) -> dict[str, int]:
    """How tightly what takes each name's place must bind, to need no parentheses."""
    found: dict[str, int] = {}
    for node in s.walk(syntax):
        match node:
            case s.Binary(_, "&" | "|" | "^" | "<<" | ">>", left, right):  # Few readers know how tightly these bind.
                needs = [(left, _UNARY), (right, _UNARY)]
            case s.Binary(_, operator, left, right) if operator in LEVELS:
                needs = [(left, LEVELS[operator] + (operator in COMPARISONS)), (right, LEVELS[operator] + 1)]
            case s.Binary(_, _, left, right):
                needs = [(left, _ATOM), (right, _ATOM)]
            case s.Unary(_, _, value) | s.Subscript(_, value) | s.Field(_, value) | s.Cast(_, _, value):
                needs = [(value, _ATOM)]
            case _:
                continue
        found |= {x.text: max(level, found.get(x.text, _CAST)) for x, level in needs if isinstance(x, s.Name)}
    return found


def _references(term: Term) -> list[str]:
    own = REFERENCE.findall("\n".join([term.text, *term.statements]))
    return [name for name in own if name != term.name] + ([term.owner.name] if term.owner else [])


def _count_uses(body: Body, results: Sequence[Term]) -> Counter[str]:
    uses = Counter(term.name for term in results)
    for term in reversed(body.terms.values()):
        if term.is_pinned or uses[term.name]:
            uses.update(_references(term))
    return uses


def _nest(body: Body, uses: Counter[str], results: Sequence[Term]) -> tuple[dict[str, str], str]:
    """Gives the text of each term that has a statement of its own, and the text that is returned."""
    texts: dict[str, str] = {}
    in_statements = {name for term in body.terms.values() for name in REFERENCE.findall("\n".join(term.statements))}

    def nested(text: str, syntax: s.Node | None) -> str:
        levels = _needed_levels(syntax)
        for name in dict.fromkeys(REFERENCE.findall(text)):
            inner = body.terms[name]
            if name not in texts or name in in_statements or inner.is_pinned or inner.members:
                continue
            is_field = isinstance(inner.syntax, s.Field)
            is_alone = text == name and uses[name] == 1
            if is_field or is_alone or (uses[name] == 1 and len(text + texts[name]) < _LONGEST_LINE):
                part = texts[name] if _level(inner.syntax) >= levels.get(name, _CAST) else f"({texts[name]})"
                uses[name] -= REFERENCE.findall(text).count(name)
                text = re.sub(rf"(?<![\w.]){name}\b", part, text)
                if not uses[name]:
                    del texts[name]
        return text

    for term in body.terms.values():
        if term.text and (term.is_pinned or uses[term.name]):
            texts[term.name] = nested(term.text, term.syntax)
    return texts, nested(", ".join(term.name for term in results), None)


def _result_type(body: Body, term: Term) -> str:
    assert isinstance(term.type, TensorType)
    text = spelling.tensor_type(term.type.with_axes([Axis(body.draft.named(size)) for size in term.shape]))
    return re.sub(r"\w+", lambda word: "?" * (word[0] in body.symbols and body.is_fresh(word[0])) + word[0], text)


def write_function(body: Body, results: Sequence[Term], kept: Iterable[Term] = ()) -> Written:
    """A parameter that the results do not need is left out, unless it is among `kept`."""
    uses, kept = _count_uses(body, results), list(kept)
    parameters = [term for term in body.parameters if uses[term.name] or term in kept]
    parameters.sort(key=lambda term: not term.is_tensor)
    texts, returned = _nest(body, uses, results)
    reads = {name: REFERENCE.findall("\n".join([text, *body.terms[name].statements])) for name, text in texts.items()}
    last = {read: name for name, names in reads.items() for read in names} | dict.fromkeys(REFERENCE.findall(returned))
    names: dict[str, str] = {}
    alive: dict[str, str] = {}  # the terms that still need their variables
    reserved = (*body.draft.module.items, *body.draft.symbols)

    def name(term: Term, wanted: str) -> str:
        if wanted == "x":
            wanted = next((x for x in "xyz" if x not in alive.values() and x not in reserved), wanted)
        names[term.name] = alive[term.name] = spelling.unused(spelling.identifier(wanted), alive.values(), reserved)
        return names[term.name]

    def spelt(text: str) -> str:
        return REFERENCE.sub(lambda found: names[found[0]], text)

    signature = [f"{name(term, term.role or 'x')}: {body.parameters[term]}" for term in parameters]
    lines, comments = list[str](), list[str]()
    for own, text in texts.items():
        term, value = body.terms[own], spelt(text)
        updates_read = REFERENCE.findall("\n".join(term.statements))
        ended = [body.terms[read] for read in dict.fromkeys(reads[own]) if last[read] == own and read != own]
        for each in ended:
            if each.name not in updates_read:
                del alive[each.name]
        # A value takes over the variable of an operand like it that is not needed again.
        heirs = (names[x.name] for x in ended if x.is_tensor and x.name not in alive and x.dtype is term.dtype)
        if term.members:
            targets = [name(x, x.role or "x") if uses[x.name] else "_" for x in term.members]
        else:
            targets = [name(term, term.role or next(heirs if term.is_tensor else iter(()), "x"))]
        written = [f"{', '.join(targets)} = {value}"] * (targets != [value]) + list(map(spelt, term.statements))
        lines += written
        comments += [_comment(body, [term], texts)] * sum(line.count("\n") + 1 for line in written)
        for each in ended:
            alive.pop(each.name, None)

    types = [_result_type(body, term) for term in results]
    result = types[0] if len(types) == 1 else f"({', '.join(types)})"
    generics = list(body.symbols.values())
    read = {found[0].name for term in parameters for size in term.shape if (found := solvable(size, generics))}
    words = set(re.findall(r"\w+", "\n".join([*signature, result, *lines, spelt(returned)])))
    sizes = [symbol for symbol in body.symbols if symbol in words - read and not body.is_fresh(symbol)]
    head = f"({', '.join([*signature, *(f'{size}: size' for size in sizes)])}) -> {result}"
    comments.append(_comment(body, (term for term in results if term.name not in texts), texts))
    if not lines and len(head + returned) < _LONGEST_LINE:
        return Written(f"{head} = {spelt(returned)}\n", sizes, parameters, comments)
    block = "".join(f"    {line}\n" for line in [*lines, f"return {spelt(returned)}"])
    return Written(f"{head}:\n{block}", sizes, parameters, ["", *comments])
