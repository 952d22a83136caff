"""The type rule of `grad(f)(x)` and `value_and_grad(f)(x)`."""

from __future__ import annotations

from shapescript.dialect.types import TensorType
from shapescript.frontend.diagnostics import Failure, error, limits
from shapescript.frontend.items.functions import Definition
from shapescript.frontend.rules.scope import Scope
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.types import TupleType, Type, forget, parts, show


def _is_one_float(type_: Type) -> bool:
    return isinstance(type_, TensorType) and type_.dtype.is_float and not type_.rank


def result_type(scope: Scope, call: s.Call, callee: Definition, signature: tree.Signature) -> Type:
    """What a call gives. With derivatives, it is the pair of the last two, of which `grad` then takes the second."""
    if not call.derivatives:
        return signature.result

    def refusal(problem: str, help: str | None = None) -> Failure:
        return error("E0416", f"`{callee.name}` has no derivative: {problem}", call.span, help=help)

    if not _is_one_float(signature.result):
        raise refusal(f"it returns `{show(signature.result)}`, and not one float", "sum its result, to the shape `[]`")
    if not signature.parameters:
        raise refusal("it has no parameter")
    first, wanted = signature.parameters[0], forget(signature.parameters[0].type)
    if not any(isinstance(part, TensorType) and part.dtype.is_float for part in parts(wanted)):
        raise refusal(f"its first parameter, `{first.name}`, is `{show(first.type)}` and holds no float tensor")
    limits.check_lists(wanted, "differentiated", call.span)
    if changed := next((p for p in signature.parameters if p.mutable), None):
        raise refusal(f"`{changed.name}` is `mut`")
    if "value_and_grad" in call.derivatives[1:]:
        raise refusal("`value_and_grad` gives a pair, and not one float", "use `grad` inside")
    if call.derivatives[1:] and not _is_one_float(wanted):
        help = "write a function that reduces the gradient to one float, and differentiate that"
        raise refusal(f"its gradient is `{show(wanted)}`, and not one float", help)
    scope.function.differentiated.setdefault(callee, call.span)
    return TupleType((wanted if call.derivatives[1:] else forget(signature.result), wanted))
