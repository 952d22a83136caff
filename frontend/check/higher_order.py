"""The builtins whose first argument is one of the program's own functions."""

from __future__ import annotations

from dataclasses import replace

from shapescript.dialect.sizes import Origin, Size
from shapescript.dialect.types import BLOCK, TensorType
from shapescript.frontend.builtins.registry import Use
from shapescript.frontend.check import calls
from shapescript.frontend.diagnostics import count, error
from shapescript.frontend.items.functions import Definition
from shapescript.frontend.rules import operations as ops
from shapescript.frontend.rules.axes import describe
from shapescript.frontend.rules.matching import prove
from shapescript.frontend.rules.promotion import expect_tensor
from shapescript.frontend.rules.scope import Checked, Scope, unwrapped
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.tree import Expr
from shapescript.frontend.typed.types import TupleType, show, symbols_in

USAGES = {"scan": "scan(f, x, ..., over=)"}


def _function_of(scope: Scope, call: s.Call) -> tuple[Definition, s.Call]:
    """Returns the function that is the first argument, and a call of it with the other arguments."""
    first = call.arguments[0] if call.arguments else None
    name = unwrapped(first.value) if first and not first.keyword else None
    function = scope.module.lookup(name) if isinstance(name, s.Name) and name.text not in scope.locals else None
    if not isinstance(name, s.Name) or not isinstance(function, Definition):
        message = f"the first argument of `{call.callee.text}` is the name of a function that is declared with `fn`"
        raise error("E0308", message, (name or call).span, help=f"write it like `{USAGES[call.callee.text]}`")
    return function, s.Call(call.span, name, call.arguments[1:])


def _moved(value: Expr, order: list[int]) -> Expr:
    """Returns the tensor with its axes in this order."""
    axes = value.tensor.axes
    return ops.rearrange(
        value, [[i] for i in range(len(axes))], [[i] for i in order], dict(enumerate(axes)), value.span
    )


def check_scan(scope: Scope, call: s.Call) -> Expr:
    function, inner = _function_of(scope, call)
    options = {a.keyword.text: a for a in inner.arguments if a.keyword}
    over, written = options.pop("over", None), [a.value for a in inner.arguments if not a.keyword]
    declared, number = function.signature(), len(written)
    is_fresh = any(symbol.origin is Origin.FRESH for symbol in symbols_in(declared.result))
    if not 0 < 2 * number <= len(declared.parameters) or is_fresh or any(p.mutable for p in declared.parameters):
        message = f"`{function.name}` cannot combine {count(number, 'sequence')}"
        note = "it takes an earlier element of each sequence, then a later one of each, and has no `mut` and no `?`"
        raise error("E0308", message, inner.callee.span, (function.span, "declared here"), note=note)

    use = Use(scope, "scan", call, None, {"over": over.value} if over else {}, {})
    given = scope.each(lambda node: expect_tensor(scope.check(node), "`scan`"), written)
    axes = [use.along(x, single=True)[0] for x in given]
    sequences = [
        _moved(x, [axis, *(i for i in range(x.tensor.rank) if i != axis)]) for x, axis in zip(given, axes, strict=True)
    ]
    for x, axis in zip(given, axes, strict=True):
        if not scope.same_size(x.tensor.shape[axis], sequences[0].tensor.shape[0], x.span):
            raise error("E0404", "`scan` needs sequences of one length", call.span, describe(given[0]), describe(x))

    # These stand for one element of each sequence, to match with the parameters. They are never evaluated.
    elements = [tree.Local(TensorType(x.tensor.dtype, x.tensor.axes[1:]), x.span, "%") for x in sequences]
    pairs = [s.Argument(None, Checked(x.span, x, node)) for x, node in zip(elements, written, strict=True)] * 2
    nodes = calls.bind_parameters(scope, replace(inner, arguments=(*pairs, *options.values())), function)
    matched, matcher = calls.match_call(
        scope, function, calls.check_arguments(scope, function, nodes, call.span), call.span
    )
    signature = function.signature(matched.dtypes)
    wanted = TupleType(tuple(x.type for x in elements)) if number > 1 else elements[0].type
    with scope.block("trial"):
        result = tree.Local(matcher.result(signature.result), inner.callee.span, "%")
        prove(scope, result, wanted, f"the result of `{function.name}`", (function.span, "declared here"))
    blocks = [
        next((i for i, size in enumerate(p.type.shape, 1) if size == Size.of(BLOCK)), None)
        for p in signature.parameters
        if isinstance(p.type, TensorType)
    ]
    results = signature.result.members if isinstance(signature.result, TupleType) else (signature.result,)
    returned = [matcher.result(type_, expand_block=False) for type_ in results]
    if blocks[:number] != blocks[number : 2 * number] or any(
        isinstance(type_, TensorType) and type_.rank != x.tensor.rank
        for type_, x in zip(returned, matched.arguments, strict=False)
    ):
        message = (
            f"`{function.name}` must have `...` in the same place in both elements and in `{show(signature.result)}`"
        )
        raise error("E0308", message, inner.callee.span, (function.span, "declared here"))

    # Inside the function the axes under `...` are one.
    block = matcher.block or ()
    joined = [ops.merge(x, at, at + len(block)) if at else x for x, at in zip(sequences, blocks, strict=False)]
    type_ = TupleType(tuple(TensorType(x.tensor.dtype, x.tensor.axes) for x in joined))
    totals, arguments = tree.Local(type_, call.span, scope.temporary()), (*joined, *matched.arguments[2 * number :])
    scope.emit(
        tree.Scan(
            call.span, (totals.name,), function, matched.dtypes, arguments, matched.sizes, matched.stream, count=number
        )
    )
    outputs = []
    for i, (x, axis, at) in enumerate(zip(given, axes, blocks, strict=False)):
        total: Expr = tree.Member(type_.members[i], call.span, totals, i)
        total = ops.unmerge(total, at, block) if at else total
        total = _moved(total, [*range(1, axis + 1), 0, *range(axis + 1, x.tensor.rank)])
        outputs.append(ops.retype(total, TensorType(x.tensor.dtype, x.tensor.axes)))
    return (
        outputs[0] if number == 1 else tree.Group(TupleType(tuple(x.type for x in outputs)), call.span, tuple(outputs))
    )
