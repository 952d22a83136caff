"""Finds the tensors that depend on frozen arguments alone, and so are the same in every call that is given those.

A size counts only if it is made of the frozen arguments' own sizes, so a new batch or length makes no new constant. One
row of a constant is a constant whichever row it is, as in a loop over stacked layers.
"""

from __future__ import annotations

from collections.abc import Iterable

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.sizes import Size
from shapescript.lowering.linalg.generics import Generic
from shapescript.lowering.linalg.intrinsics import FROZEN
from shapescript.lowering.linalg.shapes import VIEWS, Shapes, is_tensor

_SMALL = 1 << 16  # bytes


class Constants:
    def __init__(self, function: ir.OpView, shapes: Shapes) -> None:
        self.shapes = shapes
        ops = list(mlir.walk(function))[1:]
        frozen = [op.result for op in ops if FROZEN in op.attributes]
        self._symbols = {symbol for value in frozen for size in shapes.of(value) for symbol in size.symbols()}
        # The arguments that each constant comes from.
        self.sources: dict[ir.Value, frozenset[ir.Value]] = {value: frozenset([value]) for value in frozen}
        for op in ops if frozen else ():
            if (inputs := self._inputs(op)) is not None and all(value in self.sources for value in inputs):
                self.sources[op.result] = frozenset().union(*(self.sources[value] for value in inputs))

    def are_fixed(self, given: Iterable[Size]) -> bool:
        return all(self._symbols.issuperset(size.symbols()) for size in given)

    def _is_fixed(self, scalar: ir.Value) -> bool:
        if isinstance(scalar.type, ir.IndexType):
            return self.are_fixed([self.shapes.read(scalar)])
        op = mlir.defining_op(scalar)
        return op is not None and op.name.startswith(("arith.", "math.")) and all(map(self._is_fixed, op.operands))

    def _inputs(self, op: ir.OpView) -> list[ir.Value] | None:
        """Gives the tensors that an op's result is made of, unless it also depends on a number that may change."""
        if op.name not in (*VIEWS, "linalg.generic") or not self.are_fixed(self.shapes.of(op.result)):
            return None
        if op.name == "tensor.extract_slice":
            window = self.shapes.window_of(op)
            if not self.are_fixed(start for start, n in zip(window.starts, window.lengths, strict=True) if n != 1):
                return None
        if op.name in VIEWS:
            return [op.operands[0]]
        generic = Generic(op, self.shapes)
        scalars = (value for value in generic.captured if not is_tensor(value))
        if not self.are_fixed(generic.extents) or not all(map(self._is_fixed, scalars)):
            return None
        return [*(value for value, _ in generic.inputs), *generic.gathered]

    def is_worth_keeping(self, tensor: ir.Value) -> bool:
        """A constant that is much larger than its sources, such as widened weights, is better made again."""
        sources, bytes_in = self.sources.get(tensor, ()), self.shapes.estimated_bytes
        return bool(sources) and bytes_in(tensor) < max(2 * sum(map(bytes_in, sources)), _SMALL)
