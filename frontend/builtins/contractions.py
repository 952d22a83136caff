"""Matrix products, and the contraction that they and `einsum` come down to."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import TYPE_CHECKING

from shapescript.dialect import sizes
from shapescript.dialect.types import Axis, Kind, TensorType
from shapescript.frontend.builtins.registry import Use, builtin
from shapescript.frontend.diagnostics import error
from shapescript.frontend.rules import operations as ops
from shapescript.frontend.rules.axes import describe, pair, with_value
from shapescript.frontend.rules.promotion import common_dtype, expect_kind
from shapescript.frontend.typed.tree import Expr

if TYPE_CHECKING:
    from shapescript.dialect.builder import Builder, Value

Labels = Sequence[int]


def promoted(use: Use, operands: Sequence[Expr]) -> list[Expr]:
    dtype = common_dtype(operands, use.user, use.span)
    if dtype.kind is Kind.BOOL:
        expect_kind(operands[0], use.user, Kind.INT, Kind.FLOAT)
    return [ops.convert(value, dtype) for value in operands]


def _pairing_order(inputs: Sequence[Labels], output: Labels, extents: dict[int, sizes.Size]) -> list[tuple[int, ...]]:
    if len(inputs) < 3:
        return [(0, 1)] * (len(inputs) - 1)
    import opt_einsum

    sets, estimates = (
        [set(labels) for labels in inputs],
        {k: max(sizes.estimate(size), 1) for k, size in extents.items()},
    )
    return list(opt_einsum.paths.auto(sets, set(output), estimates))


def _spell_einsum(*operands: str, inputs: Sequence[Labels], output: Labels) -> str:
    sides = ["".join(string.ascii_letters[label] for label in labels) for labels in (*inputs, output)]
    return f'_ss.einsum("{",".join(sides[:-1])}->{sides[-1]}", {", ".join(operands)})'


@ops.operation(_spell_einsum)
def EINSUM(g: Builder, *operands: Value, inputs: Sequence[Labels], output: Labels) -> Value:
    terms: list[tuple[Value, list[int]]] = []
    extents: dict[int, sizes.Size] = {}
    for i, (x, labels) in enumerate(zip(operands, inputs, strict=True)):
        x = x.cast([extents.setdefault(label, size) for label, size in zip(labels, x.shape, strict=True)])
        own = list(dict.fromkeys(labels))
        if len(own) < len(labels):
            x = x.gather([own.index(label) for label in labels], [extents[label] for label in own])
        elsewhere = {label for other in (*inputs[:i], *inputs[i + 1 :], output) for label in other}
        if alone := [j for j, label in enumerate(own) if label not in elsewhere]:
            x, own = x.reduce("add", alone).squeeze(alone), [label for label in own if label in elsewhere]
        terms.append((x, own))
    for chosen in _pairing_order([labels for _, labels in terms], output, extents):
        (a, left), *others = [terms.pop(i) for i in sorted(chosen, reverse=True)][::-1]
        while others:
            b, right = others.pop(0)
            needed = {*output, *(label for _, labels in (*terms, *others) for label in labels)}
            out = (
                [label for label in dict.fromkeys(left + right) if label in needed] if terms or others else list(output)
            )
            wider = max(a.dtype, b.dtype, key=lambda dtype: dtype.bytes)
            a, left = g.contract(a.to(wider), left, b.to(wider), right, out), out
        terms.append((a, left))
    ((result, labels),) = terms
    return result.regroup([[labels.index(label)] for label in output]).to(operands[0].dtype)


def _matmul_rule(use: Use) -> Expr:
    a, b = promoted(use, [use.tensor("a"), use.tensor("b")])
    labels = describe(use.values["a"]), describe(use.values["b"])
    left, right = a.tensor.axes, b.tensor.axes
    if not left or not right or any(axis.is_block for axis in (*left[-2 if len(right) > 2 else -1 :], *right[-2:])):
        raise error("E0409", f"{use.user} needs axes of its own to multiply", use.span, *labels)
    inner = left[-1], right[-min(len(right), 2)]
    if not use.scope.same_size(inner[0].size, inner[1].size, use.span):
        note = f"the last axis of the first, {with_value(inner[0].size)}, meets {with_value(inner[1].size)}"
        transposed = len(right) > 1 and sizes.equal(left[-1].size, right[-1].size)
        help = "to multiply by a transpose, use `einsum`" if transposed else None
        raise error("E0409", "the inner axes of this product differ", use.span, *labels, note=note, help=help)
    batch: Sequence[Axis] = left[:-2]
    if len(right) > 2:
        if len(left) >= len(right):
            batch, places = pair(use.scope, left[:-2], right[:-2], use.span, *labels)
            b = ops.align(b, [*places, len(batch), len(batch) + 1], len(batch) + 2)
        else:
            batch, places = pair(use.scope, right[:-2], left[:-2], use.span, *labels)
            a = ops.align(a, [*places, len(batch), len(batch) + 1], len(batch) + 2) if len(left) > 1 else a
    columns = right[-1:] if len(right) > 1 else ()
    return use.apply(TensorType(a.tensor.dtype, (*batch, *left[-2:-1], *columns)), a, b)


@builtin("@, matmul", "a b", _matmul_rule, "({0} @ {1})")
def matmul(g: Builder, a: Value, b: Value) -> Value:
    batch = list(range(max(a.rank, b.rank) - 2))
    rows, inner, columns = range(len(batch), len(batch) + 3)
    left = [*batch[: a.rank - 2], rows, inner] if a.rank > 1 else [inner]
    right = [*batch[: b.rank - 2], inner, columns] if b.rank > 1 else [inner]
    output = [*batch, *[rows] * (a.rank > 1), *[columns] * (b.rank > 1)]
    if a.rank > 2 and b.rank > 2:  # A leading axis of 1 broadcasts, so it is left out.
        units = [i for i in batch if a.shape[i] == 1], [i for i in batch if b.shape[i] == 1 and a.shape[i] != 1]
        a, b = a.squeeze(units[0]), b.squeeze(units[1])
        left, right = (
            [label for label in side if label not in gone] for side, gone in zip((left, right), units, strict=True)
        )
    return EINSUM.expand(g, a, b, inputs=[left, right], output=output)
