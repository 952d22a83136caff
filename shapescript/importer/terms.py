"""Source that is being written, one expression at a time.

Each expression goes through the language's own checker as soon as it is written. So a rule sees the very axes and
names that the finished program will have, and an operator that cannot be expressed is found at its own node.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from shapescript.dialect import sizes
from shapescript.dialect.sizes import Dim, Origin, Size, Symbol
from shapescript.dialect.types import Axis, DType, ScalarType, TensorType
from shapescript.frontend import program
from shapescript.frontend.check import expressions
from shapescript.frontend.check.statements import StatementChecker
from shapescript.frontend.diagnostics import Failure
from shapescript.frontend.rules.scope import Scope
from shapescript.frontend.search import search_from
from shapescript.frontend.source import Source
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.syntax.lexer import lex
from shapescript.frontend.syntax.parse_expressions import ExpressionParser
from shapescript.frontend.syntax.parser import parse
from shapescript.frontend.syntax.reading import read_source
from shapescript.frontend.typed.types import TupleType, Type
from shapescript.importer import spelling
from shapescript.importer.spelling import Unsupported

T = TypeVar("T")
REFERENCE = re.compile(r"(?<![\w.])_\d+\b")  # how one term's text names another
_FILE = "imported.ss"


class Draft:
    """The file that is being written. `header` holds its imports and dims."""

    def __init__(self, header: str = "") -> None:
        self.program = program.Program({}, read_source, search_from(Path(_FILE).parent), None)
        self.module = program.Module(self.program, Source(_FILE, f"{header}\nfn _draft(): return\n"))
        self.items: dict[str, str] = {}
        self.symbols: set[str] = set()  # the names of sizes and loops' variables, which nothing else may take
        self.wanted: dict[str, str] = {}  # for each item, the name that was asked for
        self.comments: dict[str, list[str]] = {}  # for each function, one for each of its lines
        self._names: dict[tuple[str, str], str] = {}
        found = (self.module.lookup_size(node.name) for node in self.module.nodes if isinstance(node, s.Binding))
        self.dims = {dim.constant: dim for dim in found if isinstance(dim, Size)}

    def named(self, size: Size) -> Size:
        """A constant as the dim that has its value, if there is one."""
        value = size.constant
        return size if value is None else self.dims.get(value, Size.of(value))

    def declare(self, keyword: str, wanted: str, rest: str, is_main: bool = False) -> str:
        """Adds a `fn` or a `struct`, unless the file has the same one already. Gives its name.

        An item that `is_main` gets the very name that is `wanted`, which was reserved for it in `symbols`.
        """
        if is_main or (wanted, rest) not in self._names:
            name = wanted if is_main else spelling.unused(wanted, self.module.items, self.symbols)
            self._names[wanted, rest], self.wanted[name] = name, wanted
            self.items[name] = f"{keyword} {name}{rest}"
            (item,) = self.checked(lambda: parse(Source(_FILE, self.items[name]), self.program.report))
            assert isinstance(item, s.Item)
            self.module.items[name] = item
        return self._names[wanted, rest]

    def checked(self, check: Callable[[], T]) -> T:
        """Runs a part of the checker. A warning counts as an error, as the finished file must have none."""
        found = self.program.diagnostics
        found.clear()
        try:
            result = check()
        except Failure as failure:
            found += [failure.diagnostic] if failure.diagnostic else []
            raise Unsupported(found[0].message if found else "the checker refuses it") from None
        if found:
            raise Unsupported(found[0].message)
        return result


@dataclass(eq=False)
class Term:
    """One expression. In an f-string it gives the name by which other expressions refer to it."""

    body: Body
    name: str
    type: Type
    text: str = ""  # A parameter has none.
    syntax: s.Node | None = None
    statements: list[str] = field(default_factory=list)  # These follow it, and update it.
    members: list[Term] = field(default_factory=list)  # of a tuple
    owner: Term | None = None  # the tuple that it is a member of
    role: str | None = None  # what to call its variable, should it get one
    is_pinned: bool = False  # It gives a size its name, so it stays where it is even if nothing uses it.
    constant: float | None = None  # the value of all its elements
    layout: Any = None  # If it only rearranges another term, `layouts.py` notes how.
    origin: str | None = None  # the `file.py:line` that it was written for

    def __format__(self, spec: str) -> str:
        return self.name

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.type, TensorType)

    @property
    def dtype(self) -> DType:
        assert isinstance(self.type, TensorType | ScalarType)
        return self.type.dtype

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.type.axes if isinstance(self.type, TensorType) else ()

    @property
    def shape(self) -> list[Size]:
        return [axis.size for axis in self.axes]

    @property
    def rank(self) -> int:
        return len(self.axes)


class Body:
    """The function that is being written. It gains parameters and generics as they turn out to be needed."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.terms: dict[str, Term] = {}
        self.parameters: dict[Term, str] = {}  # each with its type as it is written
        self.symbols: dict[str, Symbol] = {}
        self.origin: str | None = None  # This is the Python line that new terms come from.
        self._scope = Scope(draft.checked(self._placeholder), {}, {}, expressions.check)

    def _placeholder(self) -> Any:
        return self.draft.module.lookup(s.Name(self.draft.module.nodes[-1].span, "_draft"))

    def _add(self, type_: Type, text: str = "", syntax: s.Node | None = None) -> Term:
        term = Term(self, f"_{len(self.terms)}", type_, text, syntax, origin=self.origin)
        self.terms[term.name], self._scope.locals[term.name] = term, type_
        return term

    def generic(self, name: str) -> Size:
        if name not in self.symbols:
            self.symbols[name] = Symbol(name)
            self._scope.generics.add(name)
            self._scope.axes[name] = Axis(Size.of(self.symbols[name]), name)
        return Size.of(self.symbols[name])

    def parameter(self, role: str, written: str) -> Term:
        syntax = self.draft.checked(lambda: ExpressionParser(lex(Source(_FILE, written))[0].tokens).type())
        term = self._add(self.draft.checked(lambda: self._scope.annotations().type(syntax)))
        term.role, self.parameters[term] = role, written
        return term

    def let(self, text: str) -> Term:
        """Checks an expression. One that is never used will not be written."""
        syntax = self.draft.checked(lambda: ExpressionParser(lex(Source(_FILE, text))[0].tokens).expression())
        term = self._add(self.draft.checked(lambda: self._scope.check(syntax)).type, text, syntax)
        self._scope.statements.clear()
        self._scope.pending_reads.clear()
        for member in term.type.members if isinstance(term.type, TupleType) else ():
            term.members.append(self._add(member))
            term.members[-1].owner = term
        return term

    def updated(self, start: Term, write: Callable[[Term], str]) -> Term:
        """A variable that starts as `start`, after the statement that `write` gives for it."""
        term = self.let(f"{start}")
        self.run(term, write(term))
        return term

    def run(self, term: Term, statement: str) -> None:
        """Checks a statement that changes `term`, and puts it after that."""
        lines = statement.splitlines()
        source = Source(_FILE, "fn _():\n" + "".join(f"    {line}\n" for line in lines))
        (function,) = self.draft.checked(lambda: parse(source, self.draft.program.report))
        assert isinstance(function, s.Function)
        self.draft.checked(lambda: StatementChecker(self._scope, None).block(function.body))
        found = self._scope.locals[term.name]
        assert isinstance(found, TensorType)
        term.type = found
        term.statements += lines

    def claim_fresh(self, x: Term, shape: Sequence[Size | str]) -> Term:
        """Each string in `shape` becomes the name of a size that the data has decided."""
        words = (f"?{size}" if isinstance(size, str) else spelling.factor(size) for size in shape)
        term = self.let(f"{x} as [{' '.join(words)}]")
        term.is_pinned = True
        for name, size in zip(shape, term.shape, strict=True):
            if isinstance(name, str):
                assert isinstance(size.atom, Symbol)
                self.symbols[name] = size.atom
        return term

    def is_fresh(self, name: str) -> bool:
        return self.symbols[name].origin is Origin.FRESH

    def can_name(self, name: str, size: Size) -> bool:
        """A dim or a generic keeps its size, so it can only label an axis that has it."""
        if name in self.draft.symbols or name in self.draft.module.items:
            return isinstance(size.atom, Symbol | Dim) and size.atom.name == name
        return True

    def new_label(self, taken: Iterable[str | None], wanted: str = "") -> str:
        used = {*taken, *self.draft.symbols, *self.draft.module.items, *spelling.TAKEN}
        names = itertools.chain(wanted, "dcejkgrstuvw", (f"a{i}" for i in itertools.count(1)))
        return next(name for name in names if name not in used)


def is_one(size: Size) -> bool:
    return size.constant == 1


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(sizes.equal, a, b))
