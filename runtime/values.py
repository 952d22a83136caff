"""Takes structs, lists and tuples apart into their leaves, and puts them together again."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NoReturn

from shapescript.runtime.errors import DTypeError, Json, ShapeError, raise_at


@dataclass(frozen=True)
class Subject:
    """What a value is, for messages: `before` and `after` go around its path."""

    where: str
    before: str
    after: str


@dataclass(slots=True)
class Leaf:
    type: Json
    value: Any
    subject: Subject
    path: str

    def fail(self, kind: builtins.type[Exception], problem: str) -> NoReturn:
        raise_at(kind, self.subject.where, f"{self.subject.before}`{self.path}`{self.subject.after} {problem}")


def members(type_: Json) -> list[Json]:
    return list(type_["fields"].values()) if type_["kind"] == "struct" else list(type_["members"])


def _field(whole: Leaf, name: str) -> Any:
    value = whole.value
    try:
        # A `torch.nn.Module`'s own tables come first, as a field may be called `float` or `type` like its methods.
        for table in ("_parameters", "_modules", "_buffers"):
            if name in getattr(value, "__dict__", {}).get(table, ()):
                return vars(value)[table][name]
        if isinstance(value, Mapping):
            return value[int(name) if name.isdecimal() and name not in value else name]
        return value[int(name)] if name.isdecimal() and isinstance(value, Sequence) else getattr(value, name)
    except (LookupError, AttributeError):
        pass
    whole.fail(DTypeError, f"should be {whole.type['text']}, but this {type(value).__name__} has no `{name}`")


def flatten(whole: Leaf, leaves: list[Leaf]) -> None:
    """Appends a value's leaves. A list gives its length, as a size, before its elements."""
    type_, value, kind = whole.type, whole.value, whole.type["kind"]
    if kind == "struct":
        for name, field in type_["fields"].items():
            flatten(Leaf(field, _field(whole, name), whole.subject, f"{whole.path}.{name}"), leaves)
    elif kind in ("list", "tuple"):
        if (
            isinstance(value, str | Mapping)
            or hasattr(value, "shape")
            or not (hasattr(value, "__len__") and hasattr(value, "__getitem__"))
        ):
            whole.fail(DTypeError, f"should be {type_['text']}, got {type(value).__name__}")
        if kind == "list":
            leaves.append(
                Leaf(
                    {"kind": "size", "size": type_["length"], "list": type_["text"]},
                    len(value),
                    whole.subject,
                    whole.path,
                )
            )
        elif len(value) != len(type_["members"]):
            whole.fail(ShapeError, f"should be {type_['text']}, got {len(value)} values")
        for i, item in enumerate(value):
            flatten(
                Leaf(
                    type_["element"] if kind == "list" else type_["members"][i],
                    item,
                    whole.subject,
                    f"{whole.path}[{i}]",
                ),
                leaves,
            )
    else:
        leaves.append(whole)


def leaf_types(type_: Json) -> list[Json]:
    """For a type that holds no list."""
    return (
        [leaf for member in members(type_) for leaf in leaf_types(member)]
        if type_["kind"] in ("struct", "tuple")
        else [type_]
    )


def nest(type_: Json, values: Iterator[Any], make_struct: Callable[[Json, list[Any]], Any]) -> Any:
    """Undoes `flatten`."""
    if type_["kind"] == "list":
        return [nest(type_["element"], values, make_struct) for _ in range(next(values))]
    if type_["kind"] not in ("struct", "tuple"):
        return next(values)
    parts = [nest(member, values, make_struct) for member in members(type_)]
    return make_struct(type_, parts) if type_["kind"] == "struct" else tuple(parts)


class Struct(SimpleNamespace):
    """A struct's value in Python."""

    def __reduce__(self) -> tuple[Any, ...]:
        return as_object, ({"name": type(self).__name__, "fields": tuple(vars(self))}, list(vars(self).values()))


class StructType:
    """A module's struct: it makes values, and tells weights their keys and shapes."""

    def __init__(self, described: Json) -> None:
        self.described, self.__name__, self.__doc__ = described, described["name"], described["doc"]

    def __repr__(self) -> str:
        return f"<shapescript struct {self.described['text']}>"

    def __call__(self, /, *values: Any, **named: Any) -> Struct:
        return struct_class(self.__name__, tuple(self.described["fields"]))(*values, **named)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, struct_class(self.__name__, tuple(self.described["fields"])))


@functools.cache
def struct_class(name: str, fields: tuple[str, ...]) -> type[Struct]:
    def initialise(self: Struct, /, *values: Any, **named: Any) -> None:
        given = dict(zip(fields, values, strict=False)) | named
        if len(values) + len(named) != len(fields) or given.keys() != set(fields):
            raise TypeError(f"`{name}` takes exactly these fields: {', '.join(fields)}")
        vars(self).update({field: given[field] for field in fields})

    return type(name, (Struct,), {"__init__": initialise})


def as_object(type_: Json, parts: list[Any]) -> Struct:
    return struct_class(type_["name"], tuple(type_["fields"]))(*parts)


def as_tuple(type_: Json, parts: list[Any]) -> tuple[Any, ...]:
    return tuple(parts)
