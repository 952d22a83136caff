"""The builtins whose first argument is one of the program's own functions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from shapescript.dialect.sizes import Origin, Size, Symbol
from shapescript.dialect.types import BLOCK, TensorType
from shapescript.frontend.builtins.registry import Use
from shapescript.frontend.check import assignments, calls
from shapescript.frontend.diagnostics import Failure, count, error, limits
from shapescript.frontend.items.functions import Definition
from shapescript.frontend.rules import lists
from shapescript.frontend.rules import operations as ops
from shapescript.frontend.rules.axes import describe
from shapescript.frontend.rules.matching import members, prove
from shapescript.frontend.rules.promotion import expect_tensor
from shapescript.frontend.rules.scope import Checked, Scope, unwrapped
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed import tree
from shapescript.frontend.typed.tree import Expr
from shapescript.frontend.typed.types import Leaf, ListType, StructType, TupleType, Type, forget, show, symbols_in

USAGES = {"scan": "scan(f, x, ..., over=)", "each": "each(f, p, ...)"}


def function_of(scope: Scope, call: s.Call) -> tuple[Definition, s.Call]:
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
    function, inner = function_of(scope, call)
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
        outputs[0]
        if number == 1
        else tree.Aggregate(TupleType(tuple(x.type for x in outputs)), call.span, tuple(outputs))
    )


class _Each:
    """One call of `each`, which walks through matching structs and calls its function on their tensors.

    Every step of the walk gives the same outputs: the function's results, then the new value of each `mut` struct.
    """

    def __init__(self, scope: Scope, call: s.Call, function: Definition, values: dict[str, Expr]) -> None:
        self.scope, self.span, self.function = scope, call.span, function
        signature = function.signature()
        walked = [
            p
            for p in signature.parameters
            if isinstance(p.type, TensorType) and isinstance(values[p.name].type, StructType | ListType)
        ]
        self.result = signature.result
        results = self.result.members if isinstance(self.result, TupleType) else (self.result,)
        if not walked or not all(isinstance(type_, TensorType) for type_ in results):
            message = (
                f"`each` needs a struct or a list for a tensor of `{function.name}`, which must return only tensors"
            )
            raise error("E0308", message, call.span, (function.span, "declared here"))
        self.result_count, self.changed = len(results), [p.name for p in walked if p.mutable]
        self.walked = {p.name: values[p.name] for p in walked}
        first, whole = walked[0], values[walked[0].name]
        for value in self.walked.values():
            limits.check_lists(value.type, "walked by `each`", value.span)
            if not _matches(value.type, whole.type):
                message = f"`each` needs values of one struct, not `{show(whole.type)}` and `{show(value.type)}`"
                raise error("E0302", message, value.span, describe(whole))
        assert isinstance(first.type, TensorType)
        self.kinds = {dtype.kind for dtype in function.variables.get(first.variable or "", [first.type.dtype])}
        # The other arguments are evaluated once. One that is `mut` goes from each call into the next.
        self.shared = {name: scope.named(value) for name, value in values.items() if name not in self.walked}
        self.threaded = {}
        for name in (p.name for p in signature.parameters if p.mutable and p.name in self.shared):
            self.threaded[name] = tree.Local(forget(values[name].type), values[name].span, scope.temporary())
            scope.emit(tree.Assign(self.threaded[name].name, self.shared[name]))

    def walk(self, parts: Mapping[str, Expr], path: str) -> list[Expr]:
        scope, first = self.scope, next(iter(parts.values()))
        kept = [*[first] * self.result_count, *(parts[name] for name in self.changed)]
        if isinstance(first.type, ListType):
            counter = scope.symbol("i", Origin.LOOP, first.type.length)
            wholes = {name: scope.named(value) for name, value in parts.items()}
            with scope.block("for") as body:
                elements = self.walk({name: _element(value, counter) for name, value in wholes.items()}, f"{path}[i]")
            return lists.collect(scope, counter, first.type.length, body, elements, self.span)
        if isinstance(first.type, StructType | TupleType):
            steps = (
                first.type.fields if isinstance(first.type, StructType) else map(str, range(len(first.type.members)))
            )
            columns = zip(steps, *(members(scope, value) for value in parts.values()), strict=True)
            rows = [self.walk(dict(zip(parts, own, strict=True)), f"{path}.{step}") for step, *own in columns]
            return [
                tree.Aggregate(forget(old.type), self.span, tuple(row[i] for row in rows)) for i, old in enumerate(kept)
            ]
        if not isinstance(first.type, TensorType) or first.type.dtype.kind not in self.kinds:
            return kept
        try:
            return self.call(parts, first.type)
        except Failure as failure:
            if found := failure.diagnostic:
                where = f"this is for `{path}`"
                failure.diagnostic = replace(found, note=f"{found.note}; {where}" if found.note else where)
            raise

    def call(self, tensors: Mapping[str, Expr], like: TensorType) -> list[Expr]:
        scope, function = self.scope, self.function
        matched, matcher = calls.match_call(scope, function, {**self.shared, **self.threaded, **tensors}, self.span)
        result, updates = calls.emit_call(scope, matched, matcher, function.signature(matched.dtypes).result)
        for name, variable in self.threaded.items():
            scope.emit(tree.Assign(variable.name, ops.retype(updates[name], variable.type)))
        results = members(scope, result) if isinstance(self.result, TupleType) else [result]
        proved = [prove(scope, x, forget(like), f"the result of `{function.name}`") for x in results]
        return [*proved, *(updates[name] for name in self.changed)]


def _matches(a: Type, b: Type) -> bool:
    """Whether two values have the same structs and lists. Their tensors are compared when the function is called."""
    if isinstance(a, ListType) and isinstance(b, ListType):
        return a.length.constant == b.length.constant and _matches(a.element, b.element)
    if isinstance(a, StructType) and isinstance(b, StructType):
        return a.origin == b.origin and all(map(_matches, a.members, b.members))
    if isinstance(a, TupleType) and isinstance(b, TupleType):
        return all(map(_matches, a.members, b.members))
    return isinstance(a, Leaf) and isinstance(b, Leaf)


def _element(whole: Expr, counter: Symbol) -> Expr:
    assert isinstance(whole.type, ListType)
    return tree.Element(whole.type.element, whole.span, whole, Size.of(counter))


def check_each(scope: Scope, call: s.Call) -> Expr:
    function, inner = function_of(scope, call)
    nodes = calls.bind_parameters(scope, inner, function)
    values = calls.check_arguments(scope, function, nodes, call.span)
    with calls.changing_arguments(scope, function, nodes, call.span):
        each = _Each(scope, call, function, values)
        outputs = list(map(scope.named, each.walk(each.walked, next(iter(each.walked.values())).span.text)))
        results, updates = outputs[: each.result_count], outputs[each.result_count :]
        for name, value in (*zip(each.changed, updates, strict=True), *each.threaded.items()):
            assignments.write_back(scope, nodes[name], value)
    if isinstance(each.result, TupleType):
        return tree.Aggregate(TupleType(tuple(x.type for x in results)), call.span, tuple(results))
    return results[0]
