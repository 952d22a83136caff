"""Rewrites the early exits that `to_ss` cannot emit well, or at all.

A `return` inside a loop becomes a `break`. The loop carries the result and a flag, and an `if` after it returns the
result if the flag is set.

A block with many early exits is rewritten so that it has one, at its end. `to_ss` moves what follows an early exit
into the branches, which makes the best code for a few exits. But each one nests the rest a level deeper, and may
repeat it. Here an exit only sets a flag, and each stretch of statements up to the next exit runs if the flag is clear.
So the stretches stand side by side, and each is emitted once.

Both sides of an `if` must give the same variables. The side that has left gives zeros for those that it lacks.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from shapescript.dialect.sizes import Size, Symbol
from shapescript.dialect.types import Kind, ScalarType, TensorType
from shapescript.frontend.rules.operations import fill, literal
from shapescript.frontend.source import Span
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.types import Leaf, ListType, Type, forget, holds_list, map_type, parts

MOST_PATHS = 8  # A block with no more paths than this is left as it is.
_LEFT, _BROKE, _RESULT, _FLAG = "%left", "%broke", "%returned", ScalarType(Kind.BOOL)
_FOUND, _HAS_FOUND = "%found", "%has_found"  # A loop with a `return` carries these.

Block = tuple[tree.Statement, ...]
Types = dict[str, Type]
Known = dict[str, Type | None]


class _Unfit(Exception):
    """The block cannot be flattened, and must keep its exits."""


def flatten_exits(function: tree.Function, span: Span) -> Block:
    signature = function.signature
    known = {p.name: p.type for p in signature.parameters}
    body = _in_loops(_without_returns_in_loops(function.body, signature, None), known, span)
    if _paths(body, 1) <= MOST_PATHS:
        return body
    kept = {p.name: p.type for p in signature.parameters if p.mutable} | {_RESULT: signature.result}
    flattener = _Flattener(kept, known, span)
    try:
        start = tree.Assign(_RESULT, flattener.zeros(signature.result, is_result=True))
        return (start, *flattener.run(body, known), tree.Return(tree.Local(signature.result, span, _RESULT)))
    except _Unfit:
        return body


def zeros(type_: Type, span: Span) -> tree.Expr:
    """Makes a value that stands in for one that is never read."""
    if isinstance(type_, ScalarType):
        return tree.Literal(forget(type_), span, {Kind.BOOL: False, Kind.INT: 0, Kind.FLOAT: 0.0}[type_.kind])
    if isinstance(type_, TensorType):
        return fill(literal(False, span), TensorType(type_.dtype, type_.axes), span)
    return tree.Aggregate(type_, span, tuple(zeros(member, span) for member in type_.members))


def _flag(name: str, value: bool, span: Span) -> tree.Assign:
    return tree.Assign(name, tree.Literal(_FLAG, span, value))


def _without_returns_in_loops(statements: Block, signature: tree.Signature, loop: tree.For | None) -> Block:
    """Turns each `return` inside a loop into a `break`. `loop` is the innermost loop around the statements."""
    rewritten: list[tree.Statement] = []
    for each in statements:
        if isinstance(each, tree.If):
            then, otherwise = (_without_returns_in_loops(side, signature, loop) for side in (each.then, each.otherwise))
            rewritten.append(replace(each, then=then, otherwise=otherwise))
        elif isinstance(each, tree.Return) and loop:
            # The loop's variables may have other types by now. Only a `mut` parameter is read after the `return`.
            changed = {p.name for p in signature.parameters if p.mutable}
            unread = [tree.Assign(name, zeros(t, loop.span)) for name, t in loop.carried.items() if name not in changed]
            rewritten += [tree.Assign(_FOUND, each.value), *unread, _flag(_HAS_FOUND, True, loop.span), tree.Break()]
        elif isinstance(each, tree.For) and tree.returns(each.body):
            result, span = forget(signature.result), each.span
            if loop is None:  # An inner loop starts with what the outer one carries.
                rewritten += [tree.Assign(_FOUND, zeros(result, span)), _flag(_HAS_FOUND, False, span)]
            body = _without_returns_in_loops(each.body, signature, each)
            rewritten.append(replace(each, carried={**each.carried, _FOUND: result, _HAS_FOUND: _FLAG}, body=body))
            leave = _without_returns_in_loops((tree.Return(tree.Local(result, span, _FOUND)),), signature, loop)
            if each.count == tree.ENDLESS and not tree.exits(each.body, tree.Break):
                return (*rewritten, *leave)
            rewritten.append(tree.If(tree.Local(_FLAG, span, _HAS_FOUND), {}, leave, ()))
        else:
            rewritten.append(each)
    return tuple(rewritten)


def _in_loops(statements: Block, known: Types, span: Span) -> Block:
    """Flattens the bodies of the loops among the statements."""

    def rewritten(statement: tree.Statement) -> tree.Statement:
        if isinstance(statement, tree.If):
            then, otherwise = (_in_loops(side, known, span) for side in (statement.then, statement.otherwise))
            return replace(statement, then=then, otherwise=otherwise)
        if not isinstance(statement, tree.For):
            return statement
        body = _in_loops(statement.body, known, span)
        if _paths(body, 1) > MOST_PATHS:
            with contextlib.suppress(_Unfit):
                # Where every exit is a `break`, one flag tells both that the step has ended and that the loop has.
                ends = _BROKE if tree.exits(body, tree.Continue) else _LEFT
                flat = _Flattener({**statement.carried, ends: _FLAG}, known, span).run(body, {})
                leave = tree.If(tree.Local(_FLAG, span, ends), {}, (tree.Break(),), ())
                body = (*flat, leave) if tree.exits(body, tree.Break) else flat
        return replace(statement, body=body)

    return tuple(map(rewritten, statements))


def _paths(statements: Block, rest: int) -> int:
    for statement in reversed(statements):
        if isinstance(statement, tree.Exit):
            rest = 1
        elif isinstance(statement, tree.If) and tree.exits([statement]):
            rest = _paths(statement.then, rest) + _paths(statement.otherwise, rest)
    return rest


def _reaches_end(statements: Block) -> bool:
    last = statements[-1] if statements else None
    if isinstance(last, tree.If):
        return _reaches_end(last.then) or _reaches_end(last.otherwise)
    return not isinstance(last, tree.Exit)


def mentions(node: object) -> Iterator[str | Symbol]:
    """Yields the names of the variables that a part of the tree may read, and the symbols in its sizes."""
    match node:
        case Size():
            yield from node.symbols()
        case Symbol():
            yield node
        case tuple():
            yield from (found for item in node for found in mentions(item))
        case Mapping():
            yield from (key for key in node if isinstance(key, str))
            yield from mentions(tuple(node.values()))
        case tree.Call():
            yield from mentions((node.arguments, node.sizes))
        case _ if dataclasses.is_dataclass(node) and not isinstance(node, Span):
            yield from [node.name] if isinstance(node, tree.Local) else ()
            yield from mentions(tuple(getattr(node, field.name) for field in dataclasses.fields(node)))


def _assigned(statement: tree.Statement) -> Mapping[str, Type | None]:
    """Returns the variables that a statement assigns, with their types. The type of a call's target is not known."""
    match statement:
        case tree.Assign(name, value):
            return {name: value.type}
        case tree.Call(targets=targets):
            return dict.fromkeys(targets)
        case tree.If(merged=types) | tree.For(carried=types):
            return types
        case tree.Collect(count=count, body=body, elements=elements):
            inside = {name: type_ for each in body for name, type_ in _assigned(each).items()}
            return inside | {name: ListType(element.type, count) for name, element in elements.items()}
    return {}


def _layout(type_: Type | None) -> Type | None:
    def plain(leaf: Leaf) -> Leaf:
        return TensorType.of(leaf.dtype, [x.concrete() for x in leaf.shape]) if isinstance(leaf, TensorType) else leaf

    return type_ and map_type(forget(type_), plain, Size.concrete)


def _unknown_axes(type_: TensorType) -> Counter[Size]:
    return Counter(size.concrete() for size in type_.shape if size.symbols())


class _Flattener:
    """Flattens one block. `kept` has the variables that are read after an exit, and `parameters` has the function's."""

    def __init__(self, kept: Mapping[str, Type], parameters: Types, span: Span) -> None:
        self.kept, self.span = {**kept, _LEFT: _FLAG}, span
        existing = [*parameters.values(), *(type_ for name, type_ in kept.items() if name != _RESULT)]
        tensors = [part for type_ in existing for part in parts(type_) if isinstance(part, TensorType)]
        self.shapes = [Counter[Size](), *map(_unknown_axes, tensors)]

    def run(self, body: Block, known: Types) -> Block:
        """Returns the flattened body.

        `known` has the variables that exist at its start, other than those that are kept.
        """
        return (*self.flags(False, _LEFT, _BROKE), *self.block(body, {**known, **self.kept}, {}))

    def flags(self, value: bool, *names: str) -> Block:
        return tuple(_flag(name, value, self.span) for name in names if name in self.kept)

    def zeros(self, type_: Type, is_result: bool = False) -> tree.Expr:
        """Makes zeros, unless their shape may not exist.

        An exit may be what keeps a size from being negative or huge.
        """
        for part in parts(type_):
            if isinstance(part, ListType):
                raise _Unfit
            if isinstance(part, TensorType):
                axes = _unknown_axes(part)
                is_plain = is_result and all(isinstance(size.atom, Symbol) for size in axes)  # Every path makes it.
                if not is_plain and not any(axes <= shape for shape in self.shapes):
                    raise _Unfit
        return zeros(type_, self.span)

    def filled(self, wanted: Types, known: Known) -> Block:
        lacking = (name for name in wanted if _layout(known.get(name)) != _layout(wanted[name]))
        return tuple(tree.Assign(name, self.zeros(wanted[name])) for name in lacking)

    def block(self, statements: Block, known: Known, after: Types) -> Block:
        """Flattens statements.

        `known` tracks the variables' types, and `after` has those that are read if no exit is taken.
        """
        # What is read from each statement on.
        live = [set[str | Symbol](after)]
        for each in reversed(statements):
            live.append((live[-1] - {each.name} if isinstance(each, tree.Assign) else live[-1]) | set(mentions(each)))
        live.reverse()
        ends = [i + 1 for i, each in enumerate(statements[:-1]) if tree.exits([each])]
        bounds = list(itertools.pairwise([0, *ends, len(statements)]))
        flat = self.stretch(statements[: bounds[0][1]], known)
        for start, stop in bounds[1:]:
            stretch, inner = statements[start:stop], dict(known)
            changed = {name: type_ for each in stretch for name, type_ in _assigned(each).items()}
            passed = {name: type_ for name, type_ in changed.items() if name in live[stop] and name not in self.kept}
            made = {each.symbol for each in stretch if isinstance(each, tree.Define)}
            # A size or a list cannot come out of an `if`, so all that follows goes inside this one.
            takes_rest = stop < len(statements) and (
                not made.isdisjoint(live[stop]) or any(t is None or holds_list(t) for t in passed.values())
            )
            emitted = self.block(statements[start:], inner, after) if takes_rest else self.stretch(stretch, inner)
            if takes_rest or stop == len(statements):
                passed = dict(after) if _reaches_end(statements) else {}
            given = {name: forget(type_) for name, type_ in passed.items() if type_} | self.kept
            flat += (tree.If(tree.Local(_FLAG, self.span, _LEFT), given, self.filled(given, known), emitted),)
            known |= given
            if takes_rest:
                break
        return flat

    def stretch(self, statements: Block, known: Known) -> Block:
        """Flattens a run of statements of which only the last may have an exit."""
        flat: Block = ()
        for each in statements:
            if any(
                _layout(type_) != _layout(self.kept[name])
                for name, type_ in _assigned(each).items()
                if name in self.kept
            ):
                raise _Unfit
            if isinstance(each, tree.Return):
                flat += (tree.Assign(_RESULT, each.value), *self.flags(True, _LEFT))
            elif isinstance(each, tree.Break):
                flat += self.flags(True, _LEFT, _BROKE)
            elif isinstance(each, tree.Continue):
                flat += self.flags(True, _LEFT)
            elif isinstance(each, tree.If) and tree.exits([each]):
                given = {name: forget(type_) for name, type_ in each.merged.items()} | self.kept
                then, otherwise = (self.side(side, dict(known), given) for side in (each.then, each.otherwise))
                flat += (tree.If(each.condition, given, then, otherwise),)
            else:
                flat += (each,)
            known |= _assigned(each)
        return flat

    def side(self, statements: Block, known: Known, given: Types) -> Block:
        flat = self.block(statements, known, given)
        return flat if _reaches_end(statements) else flat + self.filled(given, known)
