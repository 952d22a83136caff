"""Rewrites an ATen graph as calls of ShapeScript functions, around the nodes that must stay in PyTorch.

The nodes are written in order into one function, a segment. That ends only when PyTorch needs one of its values, or
when it grows too long. PyTorch keeps three kinds of node:

- Those that have no rule, which are reported.
- Arithmetic on Python numbers, assertions, and copies between devices, none of which is a kernel.
- Views that leave the graph. They cost nothing, and the caller may rely on the memory that they share.
"""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import fx

from shapescript import api
from shapescript.dialect.recursion import deep_recursion
from shapescript.importer import layouts, printing
from shapescript.importer.freezing import as_frozen
from shapescript.importer.spelling import Unsupported
from shapescript.importer.symbols import Symbols, expression, memory_order
from shapescript.importer.terms import Body, Draft, Term
from shapescript.importer.translation import describe, origin_of, translate, value_of, written_type

_log = logging.getLogger("shapescript.importer")
_MOST_TERMS = 4000  # This keeps a function well within the language's limit on its operations.
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
_BOOKKEEPING = (
    "aten._assert",
    "aten.sym_",
    "aten._local_scalar_dense",
    "aten._functional_",
    "_c10d_functional.",
    "shapescript.",
)


def _devices(values: Sequence[Any]) -> list[torch.device]:
    return [value.device for value in torch.utils._pytree.tree_leaves(values) if isinstance(value, torch.Tensor)]


def _is_view(node: fx.Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else node
    return isinstance(source, fx.Node) and bool(getattr(source.target, "is_view", False))


def _is_no_kernel(node: fx.Node) -> bool:
    """Whether a node only handles numbers, moves a tensor to another device or process, or is ShapeScript's already."""
    if node.target is torch.ops.aten._to_copy.default:
        return len(set(_devices([value_of(node), *map(value_of, node.all_input_nodes)]))) > 1
    return isinstance(value_of(node), _NUMBERS) or str(node.target).startswith(_BOOKKEEPING)


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(i) for i in range(len(order))]


class _Segment:
    def __init__(self, draft: Draft, device: torch.device) -> None:
        self.body, self.device = Body(draft), device
        self.terms: dict[fx.Node, Any] = {}
        self.arguments: dict[Term, Callable[[], fx.Node]] = {}
        self.results: list[Term] = []
        self.call: fx.Node | None = None  # It has one once it has ended.


class _Rewriter:
    def __init__(self, source: fx.GraphModule, frozen: Container[fx.Node]) -> None:
        self.frozen = frozen
        self.source, self.graph, self.draft = source, fx.Graph(), Draft()
        self.symbols = Symbols(self.draft)
        self.segments: list[_Segment] = []
        self.homes: dict[fx.Node, _Segment] = {}  # where each node that has been written is
        self.outer: dict[fx.Node, fx.Node] = {}  # each value that the new graph has
        self.holders: dict[Any, tuple[fx.Node, int | None]] = {}  # for each size, a node and the axis that has it
        self.problems: list[str] = []

    def add(self, node: fx.Node) -> None:
        is_on_numbers = (
            isinstance(value_of(node), _NUMBERS) and node.target is not torch.ops.aten._local_scalar_dense.default
        )
        if node.op == "call_function" and is_on_numbers and str(node.target).startswith(("aten.sym_", "<")):
            pass  # It is copied if PyTorch turns out to need it.
        elif node.target is torch.ops.aten._assert_tensor_metadata.default:
            return
        elif (
            node.op != "call_function"
            or _is_no_kernel(node)
            or (node.target is operator.getitem and node.args[0] not in self.homes)
        ):
            self.keep(node)
        else:
            try:
                self.write(node)
            except Unsupported as problem:
                self.problems.append(describe(node, problem))
                self.keep(node)
        self.note_sizes(node)

    def note_sizes(self, node: fx.Node) -> None:
        value = value_of(node)
        found: list[tuple[Any, int | None]] = []
        if isinstance(value, torch.Tensor) and not value.is_nested:
            found = [(size, axis) for axis, size in enumerate(value.shape)]
        elif isinstance(value, torch.SymInt) and (
            expression(value).is_nonnegative or value.node.shape_env.bound_sympy(expression(value)).lower >= 0
        ):
            found = [(value, None)]
        for size, axis in found:
            self.holders.setdefault(expression(size), (node, axis))
            self.symbols.learn([size])

    def keep(self, node: fx.Node) -> None:
        arguments = {source: self.in_pytorch(source) for source in node.all_input_nodes}
        self.outer[node] = self.graph.node_copy(node, arguments.__getitem__)

    def write(self, node: fx.Node) -> None:
        if node.target is operator.getitem:
            segment = self.homes[node.all_input_nodes[0]]
        else:
            device = next(iter(_devices([value_of(node)])), None)
            if device is None or device.type not in ("cpu", "cuda"):
                raise Unsupported("it gives no tensor on a CPU or a CUDA device")
            segment = self.open_segment(device)
        segment.body.origin = origin_of(node)
        segment.terms[node] = translate(self.symbols, segment.body, node, lambda source: self.term(segment, source))
        self.homes[node] = segment

    def open_segment(self, device: torch.device) -> _Segment:
        """Each device has its own, so that a few numbers made on the CPU do not cut the work of a GPU in two."""
        segment = next((each for each in self.segments if each.device == device and each.call is None), None)
        if segment and len(segment.body.terms) > _MOST_TERMS:
            self.end(segment)
        if segment is None or segment.call:
            self.segments.append(segment := _Segment(self.draft, device))
        return segment

    def term(self, segment: _Segment, node: fx.Node) -> Any:
        """A value inside a segment. One from outside becomes a parameter, in the order in which its memory lies."""
        if node not in segment.terms:
            value = value_of(node)
            is_tensor = isinstance(value, torch.Tensor)
            written_type(self.symbols, segment.body, value)
            order = (memory_order(value) or list(range(value.dim()))) if is_tensor else []
            is_permuted = order != sorted(order)
            outer = self.in_pytorch(node)
            if segment.call:
                raise Unsupported("it needs a Python number that its own graph computes")

            def argument() -> fx.Node:
                if is_tensor and node in self.frozen and value.device.type == segment.device.type == "cpu":
                    return self.graph.call_function(as_frozen, (outer, order))
                found = self.graph.call_method("permute", (outer, order)) if is_permuted else outer
                is_elsewhere = is_tensor and value.device != segment.device
                return self.graph.call_method("to", (found, segment.device)) if is_elsewhere else found

            written = written_type(self.symbols, segment.body, value, order)
            parameter = segment.body.parameter(f"input{len(segment.arguments)}", written)
            segment.arguments[parameter] = argument
            segment.terms[node] = layouts.permute(parameter, _inverse(order))
        return segment.terms[node]

    def end(self, segment: _Segment) -> None:
        if segment.call is None:
            segment.call = self.graph.call_function(tuple)  # `finish` gives it its function and arguments.

    def in_pytorch(self, node: fx.Node) -> fx.Node:
        """A value in the new graph. A segment's result gets the strides that PyTorch would have given it."""
        if node in self.outer:
            return self.outer[node]
        if node not in self.homes or _is_view(node):
            self.keep(node)
            return self.outer[node]
        segment, value = self.homes[node], value_of(node)
        self.end(segment)
        order = memory_order(value) or list(range(value.dim()))
        segment.results.append(layouts.permute(segment.terms[node], order))
        found = self.graph.call_function(operator.getitem, (segment.call, len(segment.results) - 1))
        self.outer[node] = (
            found if order == sorted(order) else self.graph.call_function(_restrided, (found, _inverse(order)))
        )
        return self.outer[node]

    def size(self, name: str) -> fx.Node:
        node, axis = self.holders[next(expr for expr, own in self.symbols.names.items() if own == name)]
        found = self.in_pytorch(node)
        return found if axis is None else self.graph.call_method("size", (found, axis))

    def finish(self, backend: str) -> fx.GraphModule:
        calls = {}
        for segment in reversed(self.segments):  # A later one may still ask an earlier one for a size.
            if segment.call is None:
                continue
            with self.graph.inserting_before(segment.call):
                kept = []
                if segment.device.type != "cpu":  # A function runs where its arguments are, and it may have no other.
                    kept.append(segment.body.parameter("device", "[0]"))
                    options = {"device": segment.device}
                    segment.arguments[kept[0]] = lambda options=options: self.graph.call_function(
                        torch.empty, (0,), options
                    )  # type: ignore[misc]
                written = printing.write_function(segment.body, segment.results, kept)
                arguments = [segment.arguments[parameter]() for parameter in written.parameters]
                segment.call.args = (*arguments, *map(self.size, written.sizes))
            calls[segment.call] = self.draft.declare("fn", "graph", written.text), len(segment.results)
            self.draft.comments.setdefault(calls[segment.call][0], written.comments)
        source = "\n".join(
            printing.commented(x, self.draft.comments.get(name, ())) for name, x in self.draft.items.items()
        )
        _log.debug("%s", source)
        module = api.compile(source, "graph", backend=backend)
        for call, (name, count) in calls.items():
            call.target = _caller(getattr(module, name), count)
        return fx.GraphModule(self.source, self.graph)


def _restrided(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    """Autograd must not take the result for a view, which could not be changed in place."""
    return x.permute(order).detach()


def _caller(function: Callable[..., Any], results: int) -> Callable[..., Sequence[torch.Tensor]]:
    def shapescript(*arguments: Any) -> Any:
        return (function(*arguments),) if results == 1 else function(*arguments)

    return shapescript


@deep_recursion()
def rewrite(
    source: fx.GraphModule, backend: str, report: Callable[[list[str]], None], frozen: Container[fx.Node] = ()
) -> fx.GraphModule:
    """`report` is given a line for each node that has no rule, before anything is compiled. The `frozen` inputs cannot change."""
    rewriter = _Rewriter(source, frozen)
    for node in source.graph.nodes:
        rewriter.add(node)
    report(rewriter.problems)
    return rewriter.finish(backend)
