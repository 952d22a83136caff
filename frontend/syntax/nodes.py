"""The syntax tree: what was written, before any name is resolved."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from shapescript.frontend.source import Span


@dataclass(frozen=True)
class Node:
    span: Span


@dataclass(frozen=True)
class Literal(Node):
    value: bool | int | float


@dataclass(frozen=True)
class Name(Node):
    text: str


@dataclass(frozen=True)
class Fresh(Node):
    """A size that is made while the program runs, written `?k`."""

    name: str


@dataclass(frozen=True)
class AnyAxes(Node):
    """The `...` that stands for any number of axes."""


@dataclass(frozen=True)
class NewAxis(Node):
    """`None`, in an index."""


@dataclass(frozen=True)
class Unary(Node):
    operator: str
    operand: Node


@dataclass(frozen=True)
class Binary(Node):
    operator: str
    left: Node
    right: Node


@dataclass(frozen=True)
class Argument:
    keyword: Name | None
    value: Node


@dataclass(frozen=True)
class Call(Node):
    callee: Name
    arguments: tuple[Argument, ...]
    derivatives: tuple[str, ...] = ()  # `value_and_grad(grad(f))(x)` has these two words, and calls `f`.


@dataclass(frozen=True)
class Pipe(Node):
    value: Node
    stage: Call


@dataclass(frozen=True)
class Slice(Node):
    start: Node | None
    stop: Node | None
    step: Node | None


@dataclass(frozen=True)
class Subscript(Node):
    value: Node
    items: tuple[Node, ...]


@dataclass(frozen=True)
class Field(Node):
    value: Node
    name: Name


@dataclass(frozen=True)
class Tuple(Node):
    """A tuple of values or of types."""

    items: tuple[Node, ...]


@dataclass(frozen=True)
class List(Node):
    """A list of structs, written `[a, b]`."""

    items: tuple[Node, ...]


@dataclass(frozen=True)
class Comprehension(Node):
    element: Node
    ranges: tuple[tuple[Name, Node], ...]


@dataclass(frozen=True)
class NamedAxis(Node):
    """An axis that is given a name, as in `row=n`."""

    name: Name
    size: Node


@dataclass(frozen=True)
class Type(Node):
    """A written type: words such as `u8`, `Images` or `Index(n)`, and then perhaps a shape."""

    words: tuple[Name | Call, ...]
    shape: tuple[Node, ...] | None


@dataclass(frozen=True)
class Cast(Node):
    """`value as type`, or `value to type`."""

    operator: str
    value: Node
    type: Node


@dataclass(frozen=True)
class PatternAxis(Node):
    """One axis of a pattern, as its factors: names, numbers and `...`."""

    factors: tuple[Node, ...]
    bracketed: bool


@dataclass(frozen=True)
class Pattern(Node):
    inputs: tuple[tuple[PatternAxis, ...], ...]
    output: tuple[PatternAxis, ...]


@dataclass(frozen=True)
class Assign(Node):
    target: Node
    annotation: Node | None
    value: Node
    operator: str | None = None  # This is "+" for `+=`, and so on.


@dataclass(frozen=True)
class Evaluate(Node):
    value: Node


@dataclass(frozen=True)
class Assert(Node):
    condition: Node
    message: str | None


@dataclass(frozen=True)
class Print(Node):
    label: str | None
    values: tuple[Node, ...]


@dataclass(frozen=True)
class Return(Node):
    value: Node | None


@dataclass(frozen=True)
class Break(Node):
    pass


@dataclass(frozen=True)
class Continue(Node):
    pass


@dataclass(frozen=True)
class While(Node):
    condition: Node
    body: tuple[Node, ...]


@dataclass(frozen=True)
class For(Node):
    variable: Name
    over: Node
    body: tuple[Node, ...]


@dataclass(frozen=True)
class If(Node):
    condition: Node
    then: tuple[Node, ...]
    otherwise: tuple[Node, ...]


@dataclass(frozen=True)
class Unparsed(Node):
    """A statement or an item that had a syntax error, with the names that it may have bound."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class Devices(Node):
    names: tuple[Name, ...]


@dataclass(frozen=True)
class Import(Node):
    module: Name
    names: tuple[Name, ...]


@dataclass(frozen=True)
class Item(Node):
    name: Name
    doc: str | None


@dataclass(frozen=True)
class Binding(Item):
    """A `dim`, a `dtype` or a `const`."""

    keyword: str
    value: Node


@dataclass(frozen=True)
class Domain(Item):
    low: Node
    high: Node


@dataclass(frozen=True)
class Struct(Item):
    parameters: tuple[Name, ...]
    fields: tuple[tuple[Name, Node], ...]
    defaults: tuple[Node | None, ...]  # There is one for each field.


@dataclass(frozen=True)
class Parameter:
    name: Name
    type: Node | None
    default: Node | None
    mutable: bool


@dataclass(frozen=True)
class Function(Item):
    # Each dtype variable comes with the kind that it is narrowed to, if any.
    variables: tuple[tuple[Name, Name | None], ...]
    parameters: tuple[Parameter, ...]
    result: Node | None
    body: tuple[Node, ...]
    extern: str | None
    schedule: Call | None


def walk(value: object) -> Iterator[Node]:
    """Yields every node in `value`, the outermost first."""
    pending = [value]
    for item in pending:
        if isinstance(item, tuple | list):
            pending += item
        elif isinstance(item, Node | Argument | Parameter):
            pending += vars(item).values()
            if isinstance(item, Node):
                yield item
