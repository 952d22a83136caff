"""Works out the steps of a loop or a comprehension, which runs over a size or over a `range`.

The typed tree only has loops that count from 0. The variable of `range(a, b, step)` is `a + step * counter`. If the
bounds are sizes and the step's sign is known, that is a size too, so indices computed from it can be proved in range.
"""

from __future__ import annotations

from dataclasses import dataclass

from shapescript.dialect import sizes
from shapescript.dialect.sizes import ZERO, Size, Symbol
from shapescript.dialect.types import Axis, DType, Kind, ScalarType
from shapescript.frontend.diagnostics import error
from shapescript.frontend.rules import operations as ops
from shapescript.frontend.rules.scope import Scope
from shapescript.frontend.rules.size_expressions import check_axis
from shapescript.frontend.source import Span
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.tree import Expr, Operation
from shapescript.frontend.typed.types import show

_INT = ScalarType(Kind.INT)
_LENGTH = Operation(
    "",
    lambda g, start, stop, step: (-((start - stop) // step)).map("max", 0),
    "max(-(({0} - {1}) // {2}), 0)",
)
# The distance is measured in floating point, where it cannot wrap around.
_IS_SHORT = Operation(
    "",
    lambda g, start, stop: (stop.to(DType.F64) - start.to(DType.F64)).map("abs") < 2.0**62,
    "(-(2.0**62) < float({1}) - float({0}) < 2.0**62)",
)
_NTH = Operation("", lambda g, start, step, counter: start + step * counter, "({0} + {1} * {2})")


@dataclass(frozen=True)
class Iteration:
    """`axis` has the number of steps. `bound` equals it if there are any, and is often simpler to reason with."""

    axis: Axis
    bound: Size
    start: Expr
    step: Expr

    @staticmethod
    def counting(axis: Axis, span: Span) -> Iteration:
        return Iteration(axis, axis.size, ops.literal(0, span), ops.literal(1, span))

    def value(self, counter: Symbol, span: Span) -> Expr:
        """Returns the value of the loop's variable at the step that `counter` numbers."""
        start, step = ops.known_size(self.start), ops.known_size(self.step)
        if start is not None and step is not None:
            return ops.size_value(start + step * Size.of(counter), span)
        return ops.apply(_NTH, _INT, span, self.start, self.step, ops.size_value(Size.of(counter), span))


def _bound(scope: Scope, node: s.Node) -> Expr:
    value = scope.check(node)
    if not isinstance(value.type, ScalarType) or value.type.kind is not Kind.INT:
        raise error("E0302", f"`range` takes ints and sizes, not `{show(value.type)}`", node.span)
    # A variable is copied, as the loop may assign to it.
    if (size := ops.known_size(value)) is not None:
        return ops.size_value(size, node.span)
    scope.emit(tree.Assign(name := scope.temporary(), value))
    return tree.Local(value.type, node.span, name)


def check_steps(scope: Scope, node: s.Node) -> Iteration:
    if not (isinstance(node, s.Call) and node.callee.text == "range"):
        return Iteration.counting(check_axis(scope, node), node.span)
    if not 1 <= len(node.arguments) <= 3 or any(argument.keyword for argument in node.arguments):
        raise error("E0301", "`range` takes `(stop)`, `(start, stop)` or `(start, stop, step)`", node.span)
    written = [argument.value for argument in node.arguments]
    given = scope.each(lambda bound: _bound(scope, bound), written)
    zero, one = ops.literal(0, node.span), ops.literal(1, node.span)
    start, stop, step = [zero, *given, one] if len(given) == 1 else [*given, one][:3]
    first, last, stride = map(ops.known_size, (start, stop, step))
    message = "the step of a `range` cannot be 0"
    if stride is not None and stride.constant == 0:
        raise error("E0304", message, step.span)
    ops.require(scope, [(step, "!=", ZERO)], tree.Site("DomainError", step.span, message))
    sign = next((k for k in (1, -1) if stride is not None and sizes.at_least(stride * k, 0)), None)
    if first is None or last is None or stride is None or sign is None:
        too_long = tree.Site("ShapeError", node.span, "the `range` from {0} to {1} is too long")
        scope.emit(tree.Require(ops.apply(_IS_SHORT, ops.BOOL, node.span, start, stop), too_long, (start, stop)))
        symbol = scope.symbol("steps")
        scope.emit(tree.Define(symbol, ops.apply(_LENGTH, _INT, node.span, start, stop, step)))
        return Iteration(Axis(Size.of(symbol)), Size.of(symbol), start, step)
    bound = sizes.cdiv((last - first) * sign, stride * sign)
    count = sizes.maximum(bound, 0)
    # As in `for i in n`, the axis of a comprehension over `range(n)` is called `n`.
    is_named = len(written) == 1 and isinstance(written[0], s.Name) and written[0].text not in scope.locals
    axis = Axis(count, written[0].span.text if is_named else None)
    return Iteration(axis, bound if bound.symbols() else count, start, step)
