"""Writes an exported graph as a function for each call of a module, and a loop for each run of equal layers.

Every node records the modules that were running when it was traced. Each call is written alone, and calls that come
out as the same text share one function.
"""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from shapescript.importer import printing, spelling, standard
from shapescript.importer.spelling import Unsupported
from shapescript.importer.structs import Part, Path, snake_case
from shapescript.importer.symbols import Symbols
from shapescript.importer.terms import Body, Term
from shapescript.importer.translation import (
    conform,
    describe,
    origin_of,
    translate,
    translate_number,
    value_of,
    written_type,
)

Source = fx.Node | Path  # a value that the graph computes, or a part of the weights
_FEWEST_NODES = 4  # A module with no weights and fewer nodes, such as an activation, gets no function.
_WITH_FUNCTIONS = ("torch.nn.modules.container.", "torch.nn.modules.transformer.", "torch.nn.modules.activation.Multi")


@dataclass(eq=False)
class ModuleCall:
    path: Path
    kind: str  # the qualified name of the module's class
    steps: list[fx.Node | ModuleCall] = field(default_factory=list)

    def nodes(self) -> Iterator[fx.Node]:
        for step in self.steps:
            yield from [step] if isinstance(step, fx.Node) else step.nodes()


@dataclass(frozen=True)
class _Callee:
    """A call whose function has been written."""

    call: ModuleCall
    name: str
    arguments: list[Source]
    sizes: list[str]
    results: list[fx.Node]


def module_stack(node: fx.Node) -> list[tuple[str, Path, str]]:
    """A key for each running call below the model's own, with its module's path and class."""
    node = node.all_input_nodes[0] if node.target is operator.getitem else node
    found = [(key, path, str(kind)) for key, (path, kind) in (node.meta.get("nn_module_stack") or {}).items() if path]
    return [(key, tuple(re.sub(r"\.slice\(.*?\)", "", path).split(".")), kind) for key, path, kind in found]


def group_calls(nodes: Sequence[fx.Node], call: ModuleCall, depth: int = 0) -> ModuleCall:
    for found, run in itertools.groupby(nodes, lambda node: module_stack(node)[depth : depth + 1]):
        if not found:
            call.steps += run
            continue
        inner = group_calls(list(run), ModuleCall(*found[0][1:]), depth + 1)
        own = list(inner.nodes())
        has_weights = any(source.meta.get("is_weight") for node in own for source in node.all_input_nodes)
        is_layer = inner.kind.startswith("torch.nn.") and not inner.kind.startswith(_WITH_FUNCTIONS)
        is_only_a_list = len(inner.steps) == 1 and inner.kind.startswith("torch.nn.")
        is_inlined = is_layer or is_only_a_list or (len(own) < _FEWEST_NODES and not has_weights)
        call.steps += inner.steps if is_inlined else [inner]
    return call


class Hierarchy:
    """What the functions of one model share. `paths` has the place in `root` of each node that is a weight."""

    def __init__(self, symbols: Symbols, root: Part, paths: Mapping[fx.Node, Path]) -> None:
        self.symbols, self.root, self.paths = symbols, root, paths
        self.problems: list[str] = []

    def write_main(self, call: ModuleCall, inputs: Sequence[fx.Node], results: Sequence[fx.Node]) -> None:
        function = _Function(self, call, "model")
        try:
            for node in inputs:
                function.term(node).role = spelling.identifier(node.name)
        except Unsupported as problem:
            self.problems.append(f"the input `{node.name}`: {problem}")
        if self.root.members:
            function.term(())
        function.write_steps()
        if not self.problems:
            kept = list(function.body.parameters)
            written = printing.write_function(function.body, [function.term(node) for node in results], kept)
            if written.sizes:
                self.problems.append(f"the size `{written.sizes[0]}` cannot be read from the shape of an input")
            self.symbols.draft.declare("fn", "forward", written.text, is_main=True)
            self.symbols.draft.comments["forward"] = written.comments

    def write_callee(self, call: ModuleCall) -> _Callee | None:
        known, own = set(self.symbols.known), dict.fromkeys(call.nodes())
        function = _Function(self, call, "p")
        function.write_steps()
        if self.problems:
            return None
        results = [x for x in own if isinstance(value_of(x), torch.Tensor) and not x.users.keys() <= own.keys()]
        if not results:
            return None
        written = printing.write_function(function.body, [function.term(node) for node in results])
        self.symbols.forget(self.symbols.known - known)  # The caller names the sizes that the data has decided, anew.
        is_container = call.kind.startswith("torch.nn.modules.container.")
        name = (
            next((x for x in reversed(call.path) if not x.isdigit()), "layers")
            if is_container
            else call.kind.rpartition(".")[2]
        )
        name = self.symbols.draft.declare("fn", snake_case(name), written.text)
        self.symbols.draft.comments.setdefault(name, written.comments)
        return _Callee(call, name, [function.sources[term] for term in written.parameters], written.sizes, results)


class _Function:
    def __init__(self, shared: Hierarchy, call: ModuleCall, own_name: str) -> None:
        self.shared, self.call, self.own_name = shared, call, own_name
        self.symbols, self.body = shared.symbols, Body(shared.symbols.draft)
        self.terms: dict[Source, Any] = {}
        self.sources: dict[Term, Source] = {}  # of the parameters

    def term(self, source: Source) -> Any:
        """A value from outside the call becomes a parameter, and so does a weight from outside its module."""
        source = self.shared.paths.get(source, source) if isinstance(source, fx.Node) else source
        if source in self.terms:
            return self.terms[source]
        own = self.call.path
        if isinstance(source, fx.Node) and isinstance(value_of(source), torch.SymInt | torch.SymFloat | torch.SymBool):
            term = translate_number(self.symbols, self.body, source, self.term)
        elif isinstance(source, fx.Node):
            written = written_type(self.symbols, self.body, value_of(source))
            term = self.body.parameter({"bool": "mask", "i64[": "ids"}.get(written[:4], "x"), written)
        elif source != own and source[: len(own)] == own:
            term = self.body.let(self.place(source))
        else:
            name = self.own_name if source == own else spelling.identifier(source[-1])
            term = self.body.parameter(name, self.part(source).type)
        self.terms[source], self.sources[term] = term, source
        return term

    def part(self, path: Path) -> Part:
        found = self.shared.root.at(path)
        assert found is not None
        return found

    def place(self, path: Path) -> str:
        own = self.call.path
        if path[: len(own)] != own:
            return f"{self.term(path)}"
        return f"{self.term(own)}{self.part(own).access(path[len(own) :])}"

    def write_steps(self) -> None:
        steps = list(self.call.steps)
        ahead: dict[ModuleCall, _Callee | None] = {}

        def callee(call: ModuleCall) -> _Callee | None:
            if call not in ahead:
                ahead[call] = self.shared.write_callee(call)
            return ahead[call]

        while steps:
            step = steps.pop(0)
            if isinstance(step, fx.Node):
                self.write_node(step)
            elif first := callee(step):
                run = [first]
                while steps and isinstance(steps[0], ModuleCall) and self.may_follow(run[-1], steps[0]):
                    if not (following := callee(steps[0])) or not self.repeats(run, following):
                        break
                    run.append(following)
                    steps.pop(0)
                try:
                    self.write_loop(run) if run[1:] else self.write_call(first)
                except Unsupported as problem:
                    self.shared.problems.append(f"the module `{'.'.join(step.path)}`: {problem}")

    def write_node(self, node: fx.Node) -> None:
        if node.target is operator.getitem and node.args[0] not in self.terms:
            return  # Its operator has been reported.
        self.body.origin = origin_of(node)
        try:
            made = self.call_layer(node) or translate(self.symbols, self.body, node, self.term)
        except Unsupported as problem:
            self.shared.problems.append(describe(node, problem))
            return
        finally:
            self.body.origin = None
        self.terms[node] = made

    def call_layer(self, node: fx.Node) -> Any:
        try:
            made = standard.call_layer(node, self.shared.paths, self.shared.root, self.term)
        except Unsupported:  # The library's signature is narrower than the operator, which has a rule too.
            return None
        value = value_of(node)
        if made and isinstance(value, tuple | list):
            return [conform(self.symbols, made, value[0])]
        return made and conform(self.symbols, made, value)

    def spell_call(self, callee: _Callee, replaced: Mapping[Source, str]) -> str:
        arguments = [replaced.get(source) or f"{self.term(source)}" for source in callee.arguments]
        return f"{callee.name}({', '.join([*arguments, *(spelling.size(self.body.generic(x)) for x in callee.sizes)])})"

    def write_call(self, callee: _Callee) -> None:
        made = self.body.let(self.spell_call(callee, {}))
        for node, term in zip(callee.results, made.members or [made], strict=True):
            self.terms[node] = conform(self.symbols, term, value_of(node))

    def may_follow(self, last: _Callee, call: ModuleCall) -> bool:
        """Whether `call` is of the next element of a list of this module's."""
        owner, path = self.shared.root.at(call.path[:-1]), last.call.path
        is_own = call.path[: len(self.call.path)] == self.call.path
        return bool(
            is_own
            and owner
            and owner.is_list
            and path[-1].isdigit()
            and call.path == (*path[:-1], str(int(path[-1]) + 1))
        )

    def repeats(self, run: Sequence[_Callee], following: _Callee) -> bool:
        """Whether a call differs from those before it only in its weights, and in taking the last one's result."""
        first, last = run[0], run[-1]
        if following.name != last.name or len(last.results) != 1 or last.results[0] not in following.arguments:
            return False
        carried = following.arguments.index(last.results[0])
        wanted = [
            last.results[0] if i == carried else following.call.path if source == first.call.path else source
            for i, source in enumerate(first.arguments)
        ]
        is_same_place = len(run) == 1 or last.arguments[carried] is run[-2].results[0]
        is_private = last.results[0].users.keys() <= set(following.call.nodes())
        return following.arguments == wanted and is_same_place and is_private

    def write_loop(self, run: Sequence[_Callee]) -> None:
        first, layers = run[0], run[0].call.path[:-1]
        start = first.arguments[run[1].arguments.index(first.results[0])]
        begin, place = int(first.call.path[-1]), self.place(layers)
        if len(run) == len(self.part(layers).members):
            head, element = f"for layer in {place}:", "layer"
        else:
            head, element = f"for i in range({begin}, {begin + len(run)}):", f"{place}[i]"

        def loop(own: Term) -> str:
            return f"{head}\n    {own} = {self.spell_call(first, {start: f'{own}', first.call.path: element})}"

        for source in first.arguments:  # A term must be made before the one whose statement reads it.
            if source != first.call.path:
                self.term(source)
        self.terms[run[-1].results[0]] = self.body.updated(self.term(start), loop)
