"""What a rule is, and how an operator's is found.

A rule takes a `Step` and then the operator's arguments, in the order of its schema and with the defaults filled in.
A tensor arrives as a `Term`, and a symbolic int as a `Size`. It gives a term for each result, or raises `Unsupported`.
The result is then converted to the dtype that PyTorch gives it, and gains or loses axes of 1 to match.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import fx

from shapescript.dialect.sizes import Size
from shapescript.dialect.types import Axis, DType, TensorType
from shapescript.importer import arithmetic, printing, spelling
from shapescript.importer.spelling import Unsupported
from shapescript.importer.terms import Body, Term

Rule = Callable[..., Term | Sequence[Term | None]]
R = TypeVar("R", bound=Rule)
_RULES: dict[str, Rule] = {}


@dataclass(frozen=True)
class Step:
    """The node that a rule is writing. `values` are the fake tensors of its results."""

    body: Body
    node: fx.Node
    values: Sequence[Any]
    size: Callable[[Any], Size]
    argument: Callable[[fx.Node], Any]

    @property
    def dtype(self) -> DType:
        return spelling.our_dtype(self.values[0].dtype)

    @property
    def shape(self) -> list[Size]:
        return self.shape_of(0)

    def shape_of(self, result: int) -> list[Size]:
        return [self.size(size) for size in self.values[result].shape]

    def zeros(self, result: int = 0) -> Term:
        return arithmetic.full(self.body, self.shape_of(result), spelling.our_dtype(self.values[result].dtype), 0)

    def needs(self, result: int) -> bool:
        return self.values[result] is not None and any(user.args[1] == result for user in self.node.users)

    def fake(self, position: int) -> Any:
        """An argument as tracing saw it."""
        found = self.node.args[position]
        return found.meta["val"] if isinstance(found, fx.Node) else found


def rule(names: str) -> Callable[[R], R]:
    """Declares the rule of some operators: `add` is every overload of `aten.add`, and `max.dim` is one."""

    def declare(function: R) -> R:
        for name in names.split():
            assert name not in _RULES, f"{name} has two rules"
            _RULES[name] = function
        return function

    return declare


def find_rule(target: object) -> Rule | None:
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return None
    name = str(target).removeprefix("aten.")
    return _RULES.get(name) or _RULES.get(name.rpartition(".")[0])


def positions(x: Term, dims: int | Sequence[int] | None) -> list[int]:
    """The axes that a `dim` argument means. None, or an empty list, means all of them."""
    if dims is None or not (isinstance(dims, int) or dims) or not x.rank:
        return list(range(x.rank))
    return [dim % x.rank for dim in ([dims] if isinstance(dims, int) else dims)]


def constant(value: object, what: str) -> Any:
    if isinstance(value, Term | Size):
        raise Unsupported(f"{what} is known only at run time")
    return value


def pullback(name: str, forward: Callable[..., Term], gradient: Term, x: Term, *others: Term) -> Term:
    """The gradient of `forward(x, *others)` with respect to `x`, by the language's own `grad`."""
    outer, body = x.body, Body(x.body.draft)
    for symbol in outer.symbols:
        body.generic(symbol)
    given = [x, *others, gradient]
    types = [TensorType(each.dtype, tuple(map(Axis, each.shape))) for each in given]
    *own, weights = (body.parameter("x", spelling.tensor_type(type_)) for type_ in types)
    total = arithmetic.apply("sum({} * {})", forward(*own), weights)
    written = printing.write_function(body, [arithmetic.cast(total, DType.F32)], kept=body.parameters)
    function = outer.draft.declare("fn", name, written.text)
    return outer.let(f"grad({function})({', '.join([*map(format, given), *written.sizes])})")
