"""The checker's state inside one function: what is in scope, and the statements made so far."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import TypeVar

from shapescript.dialect import sizes
from shapescript.dialect.sizes import Dim, Origin, Size, Symbol
from shapescript.dialect.types import Axis, DType, ScalarType
from shapescript.frontend.diagnostics import Diagnostic, Failure, error, limits
from shapescript.frontend.items.annotations import Annotations, check_not_reserved
from shapescript.frontend.items.functions import Definition
from shapescript.frontend.source import Span
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.types import Type

A = TypeVar("A")
B = TypeVar("B")


@dataclass(frozen=True)
class Unusable:
    """Stands for a name that has no value here.

    Using it reports `reason`, or nothing if an earlier error explains it.
    """

    reason: str | None = None
    code: str = "E0501"


@dataclass(frozen=True)
class Checked(s.Node):
    """Syntax that has been checked already: the value that a pipe hands to its stage."""

    value: tree.Expr
    original: s.Node


def unwrapped(node: s.Node) -> s.Node:
    return node.original if isinstance(node, Checked) else node


class Scope:
    def __init__(
        self,
        function: Definition,
        dtypes: Mapping[str, DType],
        axes: dict[str, Axis],
        check: Callable[[Scope, s.Node], tree.Expr],
    ) -> None:
        self._check = check
        self.function, self.module, self.dtypes = function, function.module, dtypes
        self.axes = axes
        self.generics = {name for name, axis in axes.items() if axis.size.atom == Symbol(name)}
        self.locals: dict[str, Type | Unusable] = {}
        self.renamed: dict[str, str] = {}  # A loop's variable that hides another is held in a temporary.
        self.mutable: dict[str, Type] = {}
        self.statements: list[tree.Statement] = []
        # This statement reads these variables, in expressions that have not been emitted yet.
        self.pending_reads: list[s.Name] = []
        self.enclosing: list[str] = []  # Each is "for", "if" or "comprehension", and the outermost comes first.
        self.is_conditional = False  # Whether some steps of the enclosing loops may not get here.
        self.axis_names: set[str] = set(axes)
        self._symbol_names = set(axes)
        self._symbol_numbers: dict[str, Iterator[int]] = {}
        self._temporaries, self._streams = count(1), count(1)

    def check(self, node: s.Node) -> tree.Expr:
        """Checks an expression. The type rules reach their operands through this, so they need not import the checker."""
        return self._check(self, node)

    def report(self, diagnostic: Diagnostic | None) -> None:
        self.function.report(diagnostic, self.dtypes)

    def observe(self, span: Span, type_: Type) -> None:
        if observer := self.module.program.observe:
            observer(span, type_, self.dtypes)

    def each(self, check: Callable[[A], B], items: Iterable[A]) -> list[B]:
        """Checks every item, so that one's error does not hide another's."""
        results, failed = [], False
        for item in items:
            try:
                results.append(check(item))
            except Failure as failure:
                self.report(failure.diagnostic)
                failed = True
        if failed:
            raise Failure
        return results

    def emit(self, statement: tree.Statement) -> None:
        self.statements.append(statement)

    def temporary(self) -> str:
        return f"%{next(self._temporaries)}"

    def stream(self, span: Span) -> tree.Stream:
        return tree.Stream(ScalarType(DType.I64.kind), span, next(self._streams))

    def named(self, value: tree.Expr) -> tree.Expr:
        """Assigns a value to a temporary, unless it is trivial, so that it can be used twice and is computed once."""
        if isinstance(value, tree.Local | tree.Literal | tree.SizeValue):
            return value
        name = self.temporary()
        self.emit(tree.Assign(name, value))
        return tree.Local(value.type, value.span, name)

    def symbol(self, hint: str, origin: Origin = Origin.FRESH, bound: Size | None = None) -> Symbol:
        """Makes a new symbol, whose name no other in the function has."""
        names = (hint + (str(i) if i > 1 else "") for i in self._symbol_numbers.setdefault(hint, count(1)))
        name = next(name for name in names if name not in self._symbol_names)
        self._symbol_names.add(name)
        return Symbol(name, origin, bound)

    def fixed_axis(self, name: s.Name) -> Axis | None:
        """Returns the dim or the generic of this name. Those keep their sizes, whatever a pattern or a claim says."""
        if name.text in self.generics:
            return self.axes[name.text]
        entity = self.module.lookup_size(name)
        return Axis(entity, name.text) if isinstance(entity, Size) else None

    def check_loop_depth(self, span: Span) -> None:
        limits.LOOPS.check(1 + sum(kind != "if" for kind in self.enclosing), span)

    def counter(self, variable: s.Name, bound: Size, is_element: bool = False) -> Symbol:
        """Makes the counter of a loop or a comprehension.

        `variable` names it, unless that stands for a list's element.
        """
        check_not_reserved(variable)
        self.check_loop_depth(variable.span)
        if variable.text in (*self.mutable, *self.function.size_parameters):
            raise error("E0503", f"the parameter `{variable.text}` cannot be a loop's variable", variable.span)
        if is_element:
            return self.symbol("i", Origin.LOOP, bound)
        if self.fixed_axis(variable):
            message = f"`{variable.text}` is an axis, so it cannot be a loop's variable too"
            raise error("E0206", message, variable.span, help="rename the variable")
        return self.symbol(variable.text, Origin.LOOP, bound)

    def bind_step(self, name: str, value: tree.Expr, is_assigned: bool = False) -> None:
        """Gives the variable of a loop or a comprehension its value for this step."""
        self.renamed.pop(name, None)
        # A size needs no variable at run time, unless the body assigns to it.
        if is_assigned or not (isinstance(value.type, ScalarType) and value.type.size is not None):
            if name in self.locals and not is_assigned:
                self.renamed[name] = self.temporary()
            self.emit(tree.Assign(self.renamed.get(name, name), value))
        self.locals[name] = value.type

    def bind_axis(self, name: str, size: Size) -> None:
        self.axes[name] = Axis(size, name)
        self.axis_names.add(name)

    @contextmanager
    def block(self, kind: str) -> Iterator[list[tree.Statement]]:
        """Gathers the statements of an inner block. The names that the block binds end with it."""
        outer = self.statements, self.axes, self.locals, self.renamed, self.is_conditional
        self.statements, self.axes, self.locals, self.renamed = (
            [],
            dict(self.axes),
            dict(self.locals),
            dict(self.renamed),
        )
        self.enclosing.append(kind)
        try:
            yield self.statements
        finally:
            self.enclosing.pop()
            self.statements, self.axes, self.locals, self.renamed, self.is_conditional = outer

    def local(self, name: s.Name) -> Type | None:
        found = self.locals.get(name.text)
        if isinstance(found, Unusable):
            raise error(found.code, found.reason, name.span) if found.reason else Failure()
        return found

    def _local_size(self, name: s.Name) -> Size | None:
        found = self.local(name)
        if isinstance(found, ScalarType) and found.size is not None:
            return found.size
        if found is not None:
            help = "a parameter that is used as a size is declared `n: size`" if isinstance(found, ScalarType) else None
            raise error("E0402", f"`{name.text}` is a value, not a size", name.span, help=help)
        return None

    def annotations(self, may_bind: bool = False) -> Annotations:
        return Annotations(
            self.module, self.axes, self.dtypes, fresh=self.symbol if may_bind else None, local=self._local_size
        )

    def same_size(self, a: Size, b: Size, span: Span) -> bool:
        """Whether two sizes are equal. It warns if that rests on two dims that happen to have one value."""
        if sizes.provably_equal(a, b):
            return True
        if not sizes.equal(a, b):
            return False
        left, right = ({atom for atom in size.expanded().atoms() if isinstance(atom, Dim)} for size in (a, b))
        if (left - right and right - left) or (isinstance(a.atom, Dim) and isinstance(b.atom, Dim)):
            message = f"`{a}` and `{b}` are equal only because of the values that they have now"
            help = "if they are meant to be equal, define one by the other"
            self.report(Diagnostic("W0401", message, span, note=f"both are {a.concrete()}", help=help))
        return True
