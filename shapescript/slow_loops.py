"""Warns of each comprehension that compiled code would run one element at a time.

Only the pass that turns comprehensions into ops on whole tensors can tell. It needs MLIR, so it runs only for functions
that have a comprehension, and not as a part of checking.
"""

from __future__ import annotations

from collections.abc import Iterator

from shapescript.frontend.diagnostics import Diagnostic
from shapescript.frontend.items.functions import Definition
from shapescript.frontend.program import Program
from shapescript.frontend.source import Span
from shapescript.frontend.typed import tree

_NOTE = "each step launches kernels of its own, which can be thousands of times slower than one kernel for all"


def _comprehensions(node: object) -> Iterator[Span]:
    if isinstance(node, tree.For) and node.independent:
        yield node.span
    for child in tree.children(node):
        yield from _comprehensions(child)


def slow_loops(program: Program) -> list[Diagnostic]:
    """`program` has no errors."""
    modules = [module for module in program.modules.values() if not module.is_library]
    functions = dict.fromkeys(f for module in modules for f in module.functions.values() if f.module in modules)
    return [warning for function in functions if not function.extern for warning in _in_function(function)]


def _in_function(function: Definition) -> list[Diagnostic]:
    spans = {(x.source.path, *x.position): x for x in _comprehensions(function.instance(function.default_dtypes))}
    if not spans:
        return []
    from shapescript.compiler import unbatched_loops

    found = {place: problem for place, problem in unbatched_loops(function) if place in spans}
    return [
        Diagnostic("W0403", f"this comprehension runs one step at a time, as {problem}", spans[place], note=_NOTE)
        for place, problem in found.items()
    ]
