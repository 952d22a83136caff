"""Takes structs, lists and tuples apart into their leaves, and puts them together again."""

from __future__ import annotations

import builtins
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from shapescript.runtime.errors import DTypeError, Json, ShapeError, raise_at

Place = tuple[int, tuple[int, ...]]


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


def _under(flat: Mapping[Any, Any], name: str) -> dict[str, Any]:
    start = f"{name}."
    return {key[len(start) :]: item for key, item in flat.items() if isinstance(key, str) and key.startswith(start)}


def _nested(flat: Mapping[str, Any]) -> Any:
    """Dotted keys, as in a `state_dict`, become dicts in dicts. One whose keys count from 0 becomes a list."""
    branches: dict[str, dict[str, Any]] = {}
    for key, item in flat.items():
        step, _, rest = key.partition(".")
        branches.setdefault(step, {})[rest] = item
    parts = {step: branch[""] if "" in branch else _nested(branch) for step, branch in branches.items()}
    steps = [str(i) for i in range(len(parts))]
    return [parts[step] for step in steps] if all(step in parts for step in steps) else parts


def _field(value: Any, name: str) -> Any:
    if isinstance(value, Mapping):
        if name not in value and (flat := _under(value, name)):
            return _nested(flat)
        return value[int(name) if name.isdecimal() and name not in value else name]
    return value[int(name)] if name.isdecimal() and isinstance(value, Sequence) else getattr(value, name)


def fields(value: Any, names: Sequence[str]) -> list[Any]:
    """A struct's fields. Raises `LookupError` or `AttributeError` if one is missing."""
    own = value if type(value) is dict else {}
    if isinstance(children := getattr(value, "_modules", None), dict):
        # A `torch.nn.Module`'s tables are faster than its `__getattr__`, and no method hides a field called `float`.
        parameters, buffers = value._parameters, value._buffers
        own = {**parameters, **buffers, **children} if buffers or (parameters and children) else parameters or children
    return [own[name] if name in own else _field(value, name) for name in names]


def is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple) or (
        hasattr(value, "__len__")
        and hasattr(value, "__getitem__")
        and not (isinstance(value, str | Mapping) or hasattr(value, "shape"))
    )


def _checked_field(whole: Leaf, name: str) -> Any:
    with contextlib.suppress(LookupError, AttributeError):
        return fields(whole.value, [name])[0]
    whole.fail(DTypeError, f"should be {whole.type['text']}, but this {type(whole.value).__name__} has no `{name}`")


def flatten(whole: Leaf, leaves: list[Leaf]) -> None:
    """Appends a value's leaves. A list gives its length, as a size, before its elements."""
    type_, value, kind = whole.type, whole.value, whole.type["kind"]
    if kind == "struct":
        for name, field in type_["fields"].items():
            flatten(Leaf(field, _checked_field(whole, name), whole.subject, f"{whole.path}.{name}"), leaves)
    elif kind in ("list", "tuple"):
        if not is_sequence(value):
            keys = f" with the keys {', '.join(map(str, value))}" if isinstance(value, Mapping) and value else ""
            whole.fail(DTypeError, f"should be {type_['text']}, got {type(value).__name__}{keys}")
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


Gather = Callable[[Any, list[Any], list[int]], None]


def gatherer(type_: Json) -> Gather | None:
    """`flatten` without the paths and the messages, so much faster. None stands for appending the value itself.

    It appends the values to one list, and also the length of each list to another.
    """
    kind = type_["kind"]
    if kind not in ("struct", "tuple", "list"):
        return None
    names, parts = (
        tuple(type_.get("fields", ())),
        [gatherer(t) for t in ([type_["element"]] if kind == "list" else members(type_))],
    )
    is_flat = not any(parts)

    def gather(value: Any, values: list[Any], lengths: list[int]) -> None:
        if kind != "struct" and not (is_sequence(value) and (kind == "list" or len(value) == len(parts))):
            raise TypeError(f"expected {type_['text']}, got {type(value).__name__}")
        items = fields(value, names) if kind == "struct" else value
        if kind == "list":
            values.append(len(items))
            lengths.append(len(items))
        if is_flat:
            values.extend(items)
            return
        for i, item in enumerate(items):
            if part := parts[0 if kind == "list" else i]:
                part(item, values, lengths)
            else:
                values.append(item)

    return gather


def leaf_count(type_: Json) -> int:
    """A list counts as one element, and its length not at all. The compiler numbers leaves in the same way."""
    if type_["kind"] == "list":
        return leaf_count(type_["element"])
    return sum(map(leaf_count, members(type_))) if type_["kind"] in ("struct", "tuple") else 1


def leaf_places(
    type_: Json, lengths: Iterator[int], number: int = 0, at: tuple[int, ...] = ()
) -> Iterator[Place | None]:
    """For each leaf that `flatten` gives, its number and its position in each list around it. None for a length."""
    if type_["kind"] == "list":
        yield None
        for i in range(next(lengths)):
            yield from leaf_places(type_["element"], lengths, number, (*at, i))
    elif type_["kind"] in ("struct", "tuple"):
        for member in members(type_):
            yield from leaf_places(member, lengths, number, at)
            number += leaf_count(member)
    else:
        yield number, at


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


class Struct:
    """A struct's value in Python. It is no `SimpleNamespace`, as `torch.compile` cannot make those."""

    def __init__(self, /, **named: Any) -> None:
        for name, value in named.items():
            setattr(self, name, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Struct) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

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
        Struct.__init__(self, **{field: given[field] for field in fields})

    return type(name, (Struct,), {"__init__": initialise})


def as_object(type_: Json, parts: list[Any]) -> Struct:
    return struct_class(type_["name"], tuple(type_["fields"]))(*parts)


def assembler(type_: Json) -> Callable[[Iterator[Any]], Any]:
    """`nest` with `as_object`, prepared for a type that holds no list."""
    if type_["kind"] not in ("struct", "tuple"):
        return next
    parts = [assembler(member) for member in members(type_)]
    make = struct_class(type_["name"], tuple(type_["fields"])) if type_["kind"] == "struct" else lambda *items: items
    return lambda values: make(*[part(values) for part in parts])


def as_tuple(type_: Json, parts: list[Any]) -> tuple[Any, ...]:
    return tuple(parts)
