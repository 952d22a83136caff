"""The gradients that leave a chain, summed so that none of its large values reaches memory.

Those that sum along one long axis share a copy of the chain, and those that sum along the other share a transposed
one. They wait until the sweep has left the chain's span, so that each copy's ops stand together and make one kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch_mlir import ir

from shapescript.dialect import mlir, ops
from shapescript.dialect.autodiff.adjoints import Adjoints
from shapescript.dialect.autodiff.chains import ends_chain, is_transient, span_of
from shapescript.dialect.autodiff.copies import Copies, Pair, Rest
from shapescript.dialect.builder import Builder, Value


@dataclass(frozen=True)
class _Waiting:
    node: ir.Value
    is_transposed: bool
    emit: Callable[[Copies], Rest]
    location: ir.Location


def _pair(rank: int, is_transposed: bool) -> Pair:
    return (rank - 1, rank - 2) if is_transposed else (rank - 2, rank - 1)


def _is_map(op: ir.OpView | None, *functions: str) -> bool:
    return op is not None and op.name == "ss.map" and mlir.text(op, "function") in functions


@dataclass
class ChainRules:
    g: Builder
    adjoints: Adjoints
    span: int | None = None
    gradients: dict[ir.Value, Value] = field(default_factory=dict)  # of the values that the sweep has passed
    waiting: list[_Waiting] = field(default_factory=list)

    def enter(self, span: int | None) -> None:
        if span != self.span:
            self._emit_waiting()
            self.span, self.waiting = span, []

    def _emit_waiting(self) -> None:
        for is_transposed in (False, True):
            copies, started = Copies(self.g, swaps=not is_transposed), []
            for each in (each for each in self.waiting if each.is_transposed == is_transposed):
                with each.location:
                    started.append((each, each.emit(copies)))
            for each, rest in started:
                with each.location:
                    self.adjoints.add(each.node, rest())

    def _add(self, node: ir.Value, is_transposed: bool, emit: Callable[[Copies], Rest]) -> None:
        """The gradient of a statistic cannot wait, so it takes a pass of its own."""
        if span_of(mlir.defining_op(node)) == self.span:
            self.adjoints.add(node, emit(Copies(self.g))())
        else:
            self.waiting.append(_Waiting(node, is_transposed, emit, mlir.current_location()))

    def add(self, node: ir.Value, part: Value) -> None:
        """As `Adjoints.add`, for a part that has the chain's shape."""
        spread = [i for i, size in enumerate(self.adjoints.type(node).shape) if size == 1 and part.shape[i] != 1]
        if not spread or spread[-1] < part.rank - 2:
            return self.adjoints.add(node, part)
        is_transposed = spread[-1] == part.rank - 2
        pair = _pair(part.rank, is_transposed)
        return self._add(node, is_transposed, lambda copies: copies.reduce(part, pair, "add", spread))

    def add_contraction(
        self, node: ir.Value, x: Value, left: Sequence[int], y: Value, right: Sequence[int], out: Sequence[int]
    ) -> None:
        """Adds a contraction of `x`, which has the chain's shape."""
        is_transposed, shared = left[-1] in out, [label for label in out if label in left or label in right]
        if is_transposed and left[-2] in out:
            product = self.g.contract(x, left, y, right, shared)
            return self.adjoints.add(node, product.align([out.index(label) for label in shared], len(out)))

        def emit(copies: Copies) -> Rest:
            rest = copies.contract(x, _pair(x.rank, is_transposed), left, y, right, shared)
            return lambda: rest().align([out.index(label) for label in shared], len(out))

        return self._add(node, is_transposed, emit)

    def of_statistic(self, op: ir.OpView, i: int) -> Value | None:
        """The gradient of a map's operand that normalises each row, if it can be had without a pass along the rows."""
        operand, function = op.operands[i], mlir.text(op, "function")
        if ops.tensor_type(operand).shape[-1] != 1 or span_of(mlir.defining_op(operand)) != self.span:
            return None
        statistic = self.adjoints.replay[operand].widened()
        if function == "sub" and i == 1:
            total = self._row_sums(op.result, is_weighted=False)
            return total and -total
        if (function == "div" and i == 1) or (function == "mul" and self._is_reciprocal(operand)):
            total = self._row_sums(op.result, is_weighted=True)
            return total and (total if function == "mul" else -total) / statistic
        return None

    def _is_reciprocal(self, value: ir.Value) -> bool:
        """Any other factor may well be 0, and could not be divided by."""
        while (view := mlir.defined_by(value, "ss.rearrange", "ss.cast")) is not None:
            value = view.operands[0]
        op = mlir.defining_op(value)
        return op is not None and _is_map(op, "div") and self.g.wrap(op.operands[0]).constant == 1

    def _row_sums(self, value: ir.Value, is_weighted: bool) -> Value | None:
        """The sum along each row of a value's gradient, or of that times the value, from the chain's ends alone.

        A linear op leaves the sum of value times gradient as it is. So for attention's weights, it is that of the output.
        """
        total = None
        for reader, i in [(use.owner, use.operand_number) for use in value.uses]:
            if reader.result in self.gradients and not _is_map(reader, "detach"):
                if (part := self._through(reader, i, is_weighted)) is None:
                    return None
                total = part if total is None else total + part
        return total

    def _through(self, op: ir.OpView, i: int, is_weighted: bool) -> Value | None:
        if ends_chain(op):
            return self._at_end(op) if is_weighted and i == 0 else None
        if not is_transient(op.result) or op.name != "ss.map":
            return None
        if _is_map(op, "convert") or (_is_map(op, "exp") and not is_weighted):
            return self._row_sums(op.result, is_weighted or _is_map(op, "exp"))
        is_masked = _is_map(op, "where") and self.g.wrap(op.operands[3 - i]).constant == 0
        is_linear = is_masked or _is_map(op, "mul") or (_is_map(op, "div") and i == 0)
        return self._row_sums(op.result, True) if is_weighted and is_linear else None

    def _at_end(self, op: ir.OpView) -> Value:
        d, result = self.gradients[op.result], self.adjoints.replay[op.result]
        if op.name == "ss.reduce":
            return d * result
        # The gradient is rounded as it is for the product that gives the chain's, so that the two cancel.
        terms, labels = d.to(ops.tensor_type(op.operands[0]).dtype).widened() * result, mlir.numbers(op, "left_labels")
        own = [label for label in range(terms.rank) if label not in labels]
        total = terms.reduce("add", own) if own else terms
        return total.align([labels.index(k) if k in labels else -1 for k in range(terms.rank)], len(labels))
