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
    origin: str  # This is where it is defined, which tells apart two files' structs of one name.
    arguments: tuple[Size, ...]
    fields: tuple[str, ...]
    members: tuple[Type, ...]
    defaults: tuple[bool | int | float | None, ...]  # A field that is not optional has None.
    dtype: DType  # The fields that name no dtype have this one.


@dataclass(frozen=True)
class ListType:
    element: Type
    length: Size

    @property
    def members(self) -> tuple[Type, ...]:
        """A list of constant length can be taken apart like a tuple. No other is built, changed or returned."""
        assert self.length.constant is not None
        return (self.element,) * self.length.constant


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
        case StructType(name, _, arguments, dtype=dtype):
            return (
                f"{dtype} " * (dtype is not DType.F32)
                + name
                + (f"({', '.join(map(str, arguments))})" if arguments else "")
            )
        case ListType(element, length):
            return f"{show(element)}[{length}]"
    return str(type_)


def parts(type_: Type) -> Iterator[Type]:
    """Yields the type and every type inside it, in order."""
    pending = [type_]
    while pending:
        yield (part := pending.pop())
        if isinstance(part, ListType):
            pending.append(part.element)
        elif isinstance(part, (TupleType, StructType)):
            pending += part.members[::-1]


def holds_list(type_: Type) -> bool:
    return any(isinstance(part, ListType) for part in parts(type_))


def open_list(type_: Type) -> ListType | None:
    """Returns the first list in the type whose length is known only at run time."""
    return next((part for part in parts(type_) if isinstance(part, ListType) and part.length.constant is None), None)


def longest_list(types: Iterable[Type]) -> int:
    """Returns the greatest constant length of a list in these types, or 0 if there is none."""
    lists = (part for type_ in types for part in parts(type_) if isinstance(part, ListType))
    return max((each.length.constant or 0 for each in lists), default=0)


def leaf_count(type_: Type) -> int:
    """Counts the tensors and numbers in a type that has no open list."""
    if isinstance(type_, ListType):
        return (type_.length.constant or 0) * leaf_count(type_.element)
    return 1 if isinstance(type_, Leaf) else sum(map(leaf_count, type_.members))


def required(type_: Type) -> Type:
    """Returns the type without its optional fields, from which no size or dtype can be read."""
    match type_:
        case StructType(members=members, defaults=defaults):
            return TupleType(
                tuple(required(m) for m, default in zip(members, defaults, strict=True) if default is None)
            )
        case TupleType(members):
            return TupleType(tuple(map(required, members)))
        case ListType(element, length):
            return ListType(required(element), length)
    return type_


def written_dtype(type_: Type) -> DType | None:
    """Returns the dtype that stands first when the type is written, if it can have one."""
    if isinstance(type_, ListType):
        return written_dtype(type_.element)
    return type_.dtype if isinstance(type_, TensorType | StructType) else None


def sizes_in(type_: Type) -> Iterator[Size]:
    """Yields the sizes that can be read from a value of this type at run time."""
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
    """Returns the type without what is known of its values, which is a tensor's domain and the size that an int equals."""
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
