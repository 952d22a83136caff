"""How a builtin is declared, and how a call finds its arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shapescript.dialect.types import DType, Kind, ScalarType
from shapescript.frontend.diagnostics import error, unknown
from shapescript.frontend.rules import axes, slides
from shapescript.frontend.rules import operations as ops
from shapescript.frontend.rules.arguments import bind_arguments
from shapescript.frontend.rules.promotion import expect_kind, expect_tensor
from shapescript.frontend.rules.scope import Scope
from shapescript.frontend.source import Span
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.typed.tree import Expr, Operation
from shapescript.frontend.typed.types import Type, show

if TYPE_CHECKING:
    from shapescript.dialect.builder import Value

Rule = Callable[["Use"], Expr]
# Parameters of these names are sizes, axes, types or fixed words, which the rule reads from the syntax.
_NOT_VALUES = (
    *("over", "channels", "type", "n", "k", "size", "before", "after"),
    *("stride", "padding", "output_padding", "dilation", "groups"),
    *("mode", "ceil_mode", "count_include_pad", "align_corners"),
)


@dataclass(frozen=True)
class Builtin:
    parameters: str | None  # This is like "x over? eps?", or None if the rule reads the call's arguments itself.
    rule: Rule
    operation: Operation | None


BUILTINS: dict[str, Builtin] = {}


@dataclass(frozen=True)
class Use:
    """One call of a builtin."""

    scope: Scope
    name: str
    call: s.Call
    operation: Operation | None
    nodes: dict[str, s.Node]
    values: dict[str, Expr]

    @property
    def span(self) -> Span:
        return self.call.span

    @property
    def user(self) -> str:
        return f"`{self.name.removeprefix('unary ')}`"

    def tensor(self, name: str, *kinds: Kind) -> Expr:
        value = expect_tensor(self.values[name], self.user)
        return expect_kind(value, self.user, *kinds) if kinds else value

    def scalar(self, name: str, dtype: DType, default: float = 0) -> Expr:
        value = self.values.get(name) or ops.literal(default, self.span)
        if not isinstance(value.type, ScalarType) or value.type.kind > dtype.kind:
            message = f"`{name}` of {self.user} should be `{ScalarType(dtype.kind)}`, but is `{show(value.type)}`"
            raise error("E0302", message, value.span)
        return ops.convert(value, dtype)

    def over(self, value: Expr) -> tuple[int, ...]:
        return axes.find_all(self.scope, value, self.nodes.get("over"))

    def along(self, value: Expr, single: bool = False) -> tuple[int, ...]:
        """Returns the axes to work along. `over=` can be left out only if the tensor has one axis."""
        found = self.over(value)
        if "over" not in self.nodes and (len(found) != 1 or value.tensor.axes[0].is_block):
            last = next((axis.name for axis in value.tensor.axes[::-1] if axis.name), "n")
            raise error(
                "E0301", f"{self.user} needs `over=`", self.span, axes.describe(value), help=f"add `over={last}`"
            )
        if single and (len(found) > 1 or value.tensor.axes[found[0]].is_block):
            raise error("E0301", f"{self.user} works along one axis", self.span)
        return found

    def ordered(self, value: Expr) -> list[int]:
        """Returns the axes to work along in the order of `over=`, for a builtin that has options for each of them."""
        found = self.along(value)
        slides.expect_no_block(value, found, self.user)
        return slides.ordered_axes(self.scope, value, self.nodes["over"]) if "over" in self.nodes else list(found)

    def apply(self, type_: Type, /, *operands: Expr, **options: Any) -> Expr:
        assert self.operation is not None
        return ops.apply(self.operation, type_, self.span, *operands, **options)


def builtin(
    names: str, parameters: str | None, rule: Rule, torch: str | Callable[..., str], on_numbers: str | None = None
) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Declares a builtin by its expansion. `names` are separated by commas."""

    def declare(expand: Callable[..., Value]) -> Callable[..., Value]:
        for name in names.split(", "):
            BUILTINS[name] = Builtin(parameters, rule, Operation(torch, expand, on_numbers))
        return expand

    return declare


def composite(names: str, parameters: str | None) -> Callable[[Rule], Rule]:
    """Declares a builtin whose rule builds it from other operations."""

    def declare(rule: Rule) -> Rule:
        for name in names.split(", "):
            BUILTINS[name] = Builtin(parameters, rule, None)
        return rule

    return declare


_ELSEWHERE = {
    "transpose": "rearrange(x, i j -> j i)",
    "permute": "rearrange(x, i j k -> k i j)",
    "reshape": "rearrange(x, (i j) -> i j, j=4)",
    "flatten": "rearrange(x, i j -> (i j))",
    "cat": "concat(a, b, over=n)",
    "unsqueeze": "x[:, None]",
    "view": "rearrange(x, (i j) -> i j, j=4)",
    "squeeze": "x[:, 0]",
    "chunk": "split(x, i (2 j) -> i j)",
    "gather": "take_along(x, ids, over=n)",
    "zeros_like": "zeros([b n])",
    "ones_like": "ones([b n])",
    "range": "arange(n)",
}


def call_builtin(scope: Scope, call: s.Call) -> Expr:
    name = call.callee.text
    if name in _ELSEWHERE:
        raise error("E0104", f"there is no `{name}`", call.callee.span, help=f"use `{_ELSEWHERE[name]}`")
    if name == "len":
        raise error("E0104", "there is no `len`", call.callee.span, help="an axis's name, such as `n`, is its size")
    if name not in BUILTINS:
        raise unknown("E0201", f"there is no function `{name}`", call.callee.span, [*scope.module.items, *BUILTINS])
    found = BUILTINS[name]
    words = (found.parameters or "").split()
    order, optional = [word.rstrip("?") for word in words], [word[:-1] for word in words if word.endswith("?")]
    nodes = {} if found.parameters is None else bind_arguments(call, order, optional)
    names = [parameter for parameter in nodes if parameter not in _NOT_VALUES]
    values = scope.each(lambda parameter: scope.check(nodes[parameter]), names)
    checked = dict(zip(names, values, strict=True))
    return found.rule(Use(scope, name, call, found.operation, nodes, {p: checked[p] for p in order if p in checked}))


def call_operator(scope: Scope, operator: str, span: Span, operands: Sequence[s.Node]) -> Expr:
    return call_builtin(scope, s.Call(span, s.Name(span, operator), tuple(s.Argument(None, node) for node in operands)))
