"""Checks that every call can be inlined: that no function calls itself, and that none grows too large."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from shapescript.frontend.diagnostics import Diagnostic, error, limits
from shapescript.frontend.items.functions import Definition
from shapescript.frontend.items.namespace import Reporter
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.types import longest_list


class _Extent(NamedTuple):
    operations: int = 0
    nesting: int = 0


def _operations(*roots: tree.Expr) -> int:
    pending, found = list(roots), 0
    while pending:
        match pending.pop():
            case tree.Apply(operands=operands):
                found += 1
                pending += operands
            case tree.Aggregate(members=members):
                pending += members
            case tree.Member(value=value) | tree.Element(value=value):
                pending.append(value)
            case tree.WithElement(value=value, element=element):
                pending += value, element
    return found


class CallGraph:
    def __init__(self, program: Reporter) -> None:
        self.program = program
        self.extents: dict[tree.Callee, _Extent] = {}
        self.path: dict[Definition, None] = {}

    def visit(self, function: Definition) -> None:
        if function in self.extents:
            return
        self.extents[function] = _Extent()  # It stays so if the function is refused, which spares its callers.
        self.path[function], name = None, function.syntax.name
        with self.program.recovering(name.span):
            for callee, span in function.callees.items():
                if callee in self.path:
                    names = [f.name for f in self.path][list(self.path).index(callee) :]
                    message, chain = f"`{callee.name}` calls itself", " -> ".join([*names, callee.name])
                    self.program.report(Diagnostic("E0203", message, span, note=chain, help="use a `for` loop"))
                self.visit(callee)
            for callee, span in function.differentiated.items():
                if extern := next((each for each in callee.reached() if each.extern is not None), None):
                    message = f"`{callee.name}` has no derivative: it calls the `extern` `{extern.name}`"
                    self.program.report(Diagnostic("E0416", message, span, help="differentiate it from Python"))
            extent = self.extent(function.instance(function.default_dtypes).body, _Extent())
            limits.INLINED.check(extent.operations, name.span)
            limits.INLINED_NESTING.check(extent.nesting, name.span)
            self.extents[function] = extent
        del self.path[function]

    def extent(self, statements: Sequence[tree.Statement], rest: _Extent) -> _Extent:
        """Measures the statements, followed by `rest`, as `to_ss` emits them.

        What follows an early exit is in both branches.
        """
        for statement in reversed(statements):
            own = _Extent()
            match statement:
                case tree.Assign(value=value) | tree.Define(value=value):
                    own = _Extent(_operations(value))
                case tree.Require(condition=value) | tree.CheckValues(value=value) | tree.Assert(condition=value):
                    own = _Extent(1 + _operations(value))
                case tree.Print():
                    own = _Extent(1)
                case tree.Scan(span, callee=callee, arguments=arguments, count=count):
                    if callee.is_random:
                        raise error("E0308", f"`{callee.name}` draws random numbers, so it is not associative", span)
                    inner = self.extents.get(callee, _Extent())  # Three stages each inline it for each sequence.
                    own = _Extent(1 + _operations(*arguments) + 3 * count * inner.operations, 3 + inner.nesting)
                case tree.Call(callee=callee, arguments=arguments, order=order):
                    inner = self.extents.get(callee, _Extent())
                    own = _Extent(1 + _operations(*arguments) + inner.operations * 2**order, 1 + inner.nesting)
                case tree.For(count=steps, carried=carried, body=body):
                    inner = self.extent(body, _Extent())
                    copies = (steps.constant or 1) if (steps.constant or 0) <= longest_list(carried.values()) else 1
                    own = _Extent(1 + copies * inner.operations, 1 + inner.nesting)
                case tree.Collect(count=steps, body=body, elements=elements):
                    inner = self.extent(body, _Extent(_operations(*elements.values())))
                    own = _Extent((steps.constant or 0) * (1 + inner.operations), 1 + inner.nesting)
                case tree.If(condition, _, then, otherwise):
                    moved, rest = (rest, _Extent()) if tree.exits([statement]) else (_Extent(), rest)
                    a, b = self.extent(then, moved), self.extent(otherwise, moved)
                    own = _Extent(
                        1 + _operations(condition) + a.operations + b.operations, 1 + max(a.nesting, b.nesting)
                    )
                case tree.Return(value):
                    rest = _Extent(_operations(value))
                case tree.Break() | tree.Continue():
                    rest = _Extent()
            rest = _Extent(own.operations + rest.operations, max(own.nesting, rest.nesting))
        return rest
