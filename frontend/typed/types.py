"""The types of the language beyond tensors and scalars, and how every type is shown."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from shapescript.dialect.sizes import Size, Symbol
from shapescript.dialect.types import Axis, DType, Index, Kind, ScalarType, TensorType


@dataclass(frozen=True)
class TupleType:
    members: tuple[Type, ...]


@dataclass(frozen=True)
class StructType:
    name: str
    origin: str  # where it is defined, which tells apart two files' structs of one name
    arguments: tuple[Size, ...]
    fields: tuple[str, ...]
    members: tuple[Type, ...]


@dataclass(frozen=True)
class ListType:
    element: Type
    length: Size


Leaf = TensorType | ScalarType
Type = Leaf | TupleType | StructType | ListType
NOTHING = TupleType(())


def show_shape(axes: Iterable[Axis]) -> str:
    return f"[{' '.join(map(str, axes))}]"


def show(type_: Type) -> str:
    match type_:
        case TensorType(dtype, axes, domain):
            default = DType.I64 if isinstance(domain, Index) else DType.F32
            return " ".join(
                str(word) for word in (dtype if dtype is not default else None, domain) if word
            ) + show_shape(axes)
        case TupleType(members):
            return f"({', '.join(map(show, members))})"
        case StructType(name, _, arguments):
            return name + (f"({', '.join(map(str, arguments))})" if arguments else "")
        case ListType(element, length):
            return f"{show(element)}[{length}]"
    return str(type_)


def parts(type_: Type) -> Iterator[Type]:
    """The type and all that it holds, in order."""
    pending = [type_]
    while pending:
        yield (part := pending.pop())
        if isinstance(part, ListType):
            pending.append(part.element)
        elif isinstance(part, (TupleType, StructType)):
            pending += part.members[::-1]


def holds_list(type_: Type) -> bool:
    return any(isinstance(part, ListType) for part in parts(type_))


def sizes_in(type_: Type) -> Iterator[Size]:
    """The sizes that a value of this type shows at run time."""
    for part in parts(type_):
        match part:
            case TensorType():
                yield from part.shape
            case ListType(_, size) | ScalarType(_, Size() as size):
                yield size


def symbols_in(type_: Type) -> list[Symbol]:
    return list(dict.fromkeys(symbol for size in sizes_in(type_) for symbol in size.symbols()))


def map_type(type_: Type, leaf: Callable[[Leaf], Leaf], size: Callable[[Size], Size] = Size.of) -> Type:
    match type_:
        case TupleType(members):
            return TupleType(tuple(map_type(member, leaf, size) for member in members))
        case StructType():
            members = tuple(map_type(member, leaf, size) for member in type_.members)
            return replace(type_, arguments=tuple(map(size, type_.arguments)), members=members)
        case ListType(element, length):
            return ListType(map_type(element, leaf, size), size(length))
    return leaf(type_)


def map_sizes(type_: Type, size: Callable[[Size], Size], axis: Callable[[Axis], Iterable[Axis]] | None = None) -> Type:
    def leaf(part: Leaf) -> Leaf:
        if isinstance(part, ScalarType):
            return part if part.size is None else replace(part, size=size(part.size))
        axes = [new for old in part.axes for new in (axis(old) if axis else [Axis(size(old.size), old.name)])]
        return TensorType(
            part.dtype, tuple(axes), Index(size(part.domain.size)) if isinstance(part.domain, Index) else part.domain
        )

    return map_type(type_, leaf, size)


def forget(type_: Type) -> Type:
    """The type without what is known of its values: domains, and which size an int is."""
    return map_type(type_, lambda t: TensorType(t.dtype, t.axes) if isinstance(t, TensorType) else ScalarType(t.kind))


def solvable(size: Size, unknown: Iterable[Symbol]) -> tuple[Symbol, Size, Size] | None:
    """Returns `(g, a, c)` if the size is `a*g + c`, where `g` is unknown and `a` and `c` are constant."""
    symbols = size.symbols()
    if (
        len(symbols) == 1
        and symbols[0] in unknown
        and (found := size.linear(symbols[0]))
        and (found[0].constant or 0) > 0
    ):
        return symbols[0], *found
    return None


def kind_of(number: bool | int | float) -> Kind:
    return Kind.BOOL if isinstance(number, bool) else Kind.INT if isinstance(number, int) else Kind.FLOAT
