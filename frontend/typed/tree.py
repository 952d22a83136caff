"""The typed tree: what the checker proves, and what `to_ss` and `to_torch` both read.

Expressions are pure and cannot fail. Every check, call and new size is a statement, so both back
ends make the same checks in the same order. Axes are positions, and every conversion and
broadcast is explicit.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import UnionType
from typing import TYPE_CHECKING, Any, Protocol

from shapescript.dialect.sizes import Size, Symbol
from shapescript.dialect.types import DType, Range, TensorType
from shapescript.frontend.source import Span
from shapescript.frontend.typed.types import Type

if TYPE_CHECKING:
    from shapescript.dialect.builder import Value


@dataclass(frozen=True)
class Operation:
    """What an `Apply` does, on each back end.

    `torch` is a format string or a function, over the operands' and the options' Python text.
    `expand` takes the builder, the operands, and the options by keyword.
    """

    torch: str | Callable[..., str]
    expand: Callable[..., Value]
    on_numbers: str | None = None  # This is Python's own spelling, which is used if every operand is a number.


@dataclass(frozen=True)
class Expr:
    type: Type
    span: Span

    @property
    def tensor(self) -> TensorType:
        assert isinstance(self.type, TensorType)
        return self.type


@dataclass(frozen=True)
class Literal(Expr):
    value: bool | int | float


@dataclass(frozen=True)
class SizeValue(Expr):
    size: Size


@dataclass(frozen=True)
class Local(Expr):
    name: str  # A temporary's starts with `%`.


@dataclass(frozen=True)
class Apply(Expr):
    operation: Operation
    operands: tuple[Expr, ...]
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Aggregate(Expr):
    """Makes a tuple, a struct or a list."""

    members: tuple[Expr, ...]


@dataclass(frozen=True)
class Member(Expr):
    value: Expr
    position: int


@dataclass(frozen=True)
class Element(Expr):
    value: Expr
    position: Size


@dataclass(frozen=True)
class WithElement(Expr):
    """A list, with one element replaced."""

    value: Expr
    position: Size
    element: Expr


@dataclass(frozen=True)
class Seed(Expr):
    """The `i64[]` from which all random numbers of one call from Python are computed."""


@dataclass(frozen=True)
class Stream(Expr):
    """An int that sets one draw apart from all others in that call.

    It is a hash of `number`, of the counters of the loops around it, and of the stream of the call that it is in.
    """

    number: int


@dataclass(frozen=True)
class Site:
    """A run-time check's error. `message` is a format string over the values that come with it."""

    error: str
    span: Span
    message: str

    def to_json(self) -> dict[str, Any]:
        return {"error": self.error, "where": str(self.span), "message": self.message}


def escaped(text: str) -> str:
    """Makes text safe to stand in a site's message, which is a format string."""
    return text.replace("{", "{{").replace("}", "}}")


@dataclass(frozen=True)
class Assign:
    name: str
    value: Expr


@dataclass(frozen=True)
class Define:
    """Gives a symbol its value, which is known only from here on."""

    symbol: Symbol
    value: Expr


@dataclass(frozen=True)
class Require:
    condition: Expr
    site: Site
    values: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class CheckValues:
    """Requires a tensor's values to be in a range. The message's `{found}` is the range that they have."""

    value: Expr
    bounds: Range | tuple[Size, Size]
    site: Site
    values: tuple[Size, ...] = ()
    optional: bool = False  # Whether `value_checks` can turn it off.


@dataclass(frozen=True)
class Assert:
    """Requires a bool, or every element of a tensor of them, to be true, unless `value_checks` turns it off.

    The message's values are the place of the first element that is false, with one for each axis.
    """

    condition: Expr
    site: Site


@dataclass(frozen=True)
class Print:
    span: Span
    label: str
    values: tuple[Expr, ...]  # Each is a tensor or a number.


@dataclass(frozen=True)
class Call:
    """Assigns the result to the first target, and each `mut` argument's new value to a further one."""

    span: Span
    targets: tuple[str, ...]
    callee: Callee
    dtypes: tuple[DType, ...]
    arguments: tuple[Expr, ...]
    sizes: Mapping[Symbol, Size]
    stream: Stream  # It matters only if the callee draws random numbers.
    order: int = 0  # Above 0, the result is the pair of the callee's derivatives of one order less, and of this order.


@dataclass(frozen=True, kw_only=True)
class Scan(Call):
    """Combines sequences along their first axis. The one target gets a tuple of the running totals.

    The first `count` arguments are the sequences, and stand for twice as many parameters: the earlier elements, and then
    the later ones.
    """

    count: int


# This is the count of a `while` loop, which no call lives to reach.
ENDLESS = Size.of(2**62 - 1)


@dataclass(frozen=True)
class For:
    """A loop. `carried` has the variables that it changes, each with the type that it keeps from step to step."""

    span: Span
    counter: Symbol
    count: Size
    carried: Mapping[str, Type]
    body: tuple[Statement, ...]
    independent: bool = False  # Each step fills its own part of the one carried tensor.


@dataclass(frozen=True)
class Collect:
    """A loop that builds lists. After each step, each of `elements` is appended to the list of its name."""

    span: Span
    counter: Symbol
    count: Size
    body: tuple[Statement, ...]
    elements: Mapping[str, Expr]


@dataclass(frozen=True)
class If:
    condition: Expr
    merged: Mapping[str, Type]
    then: tuple[Statement, ...]
    otherwise: tuple[Statement, ...]


@dataclass(frozen=True)
class Break:
    pass


@dataclass(frozen=True)
class Continue:
    pass


@dataclass(frozen=True)
class Return:
    value: Expr


Exit = Break | Continue | Return
Statement = Assign | Define | Require | CheckValues | Assert | Print | Call | For | Collect | If | Exit


def children(node: object) -> Iterator[Expr | Statement]:
    """Yields the expressions and statements directly inside an expression or a statement."""
    for value in vars(node).values():
        items = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple) else [value]
        yield from (item for item in items if isinstance(item, Expr | Statement))


def exits(statements: Sequence[Statement], kind: type | UnionType = Exit) -> bool:
    """Whether a block has an exit of this kind. The bodies of its loops are not searched."""
    return any(isinstance(s, kind) or (isinstance(s, If) and exits(s.then + s.otherwise, kind)) for s in statements)


def returns(statements: Sequence[Statement]) -> bool:
    """Whether a block has a `return`, however deep inside its loops and branches."""
    return any(
        isinstance(s, Return)
        or (isinstance(s, If) and returns(s.then + s.otherwise))
        or (isinstance(s, For) and returns(s.body))
        for s in statements
    )


@dataclass(frozen=True)
class Parameter:
    name: str
    span: Span
    type: Type
    default: bool | int | float | None
    mutable: bool
    variable: str | None  # This is the dtype variable that stands for its dtype, if one does.


@dataclass(frozen=True)
class Signature:
    parameters: tuple[Parameter, ...]
    generics: tuple[Symbol, ...]
    result: Type


@dataclass(frozen=True)
class Function:
    """A function at one choice of its dtype variables. `entry` checks the domains of a call from Python."""

    signature: Signature
    entry: tuple[Statement, ...]
    body: tuple[Statement, ...]


class Callee(Hashable, Protocol):
    """What the back ends need to know of a function that is called."""

    name: str
    span: Span  # This is where its name is written.
    doc: str | None
    extern: str | None  # For an `extern`, this is the dotted name of the Python callable.
    size_parameters: list[str]
    variables: dict[str, tuple[DType, ...]]  # Each dtype variable has the dtypes that it admits.

    @property
    def is_random(self) -> bool: ...

    def signature(self, dtypes: tuple[DType, ...] | None = None) -> Signature: ...

    def with_other_dtype(self, variable: str) -> Signature: ...

    def instance(self, dtypes: tuple[DType, ...]) -> Function: ...
