"""Takes structs, lists and tuples apart into their leaves, and puts them together again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from shapescript.runtime.errors import DTypeError, Json, ShapeError
from shapescript.runtime.ssx.specs import ListSpec, NumberSpec, Spec, StructSpec, TensorSpec, TupleSpec, read_struct


class Misfit(Exception):
    """A value is not built as its type says. `path` leads from the whole value to the part that is wrong."""

    def __init__(self, kind: type[Exception], problem: str) -> None:
        self.kind, self.problem, self.path = kind, problem, ""


def _under(flat: Mapping[Any, Any], name: str) -> dict[str, Any]:
    start = f"{name}."
    return {key[len(start) :]: item for key, item in flat.items() if isinstance(key, str) and key.startswith(start)}


def _nested(flat: Mapping[str, Any]) -> Any:
    """Turns dotted keys, as in a `state_dict`, into dicts in dicts. One whose keys count from 0 becomes a list."""
    branches: dict[str, dict[str, Any]] = {}
    for key, item in flat.items():
        step, _, rest = key.partition(".")
        branches.setdefault(step, {})[rest] = item
    parts = {step: branch[""] if "" in branch else _nested(branch) for step, branch in branches.items()}
    steps = [str(i) for i in range(len(parts))]
    return [parts[step] for step in steps] if all(step in parts for step in steps) else parts


def _field(value: Any, name: str, text: str, optional: Sequence[str]) -> Any:
    try:
        if not isinstance(value, Mapping):
            return value[int(name)] if name.isdecimal() and isinstance(value, Sequence) else getattr(value, name)
        if name not in value and (flat := _under(value, name)):
            return _nested(flat)
        return value[int(name) if name.isdecimal() and name not in value else name]
    except (LookupError, AttributeError):
        if name in optional:
            return None
        raise Misfit(DTypeError, f"should be {text}, but this {type(value).__name__} has no `{name}`") from None


def fields(value: Any, names: Sequence[str], text: str, optional: Sequence[str] = ()) -> list[Any]:
    """The fields of a struct, which are the attributes or the keys of `value`. `text` is the struct's type.

    An optional field that is absent is None.
    """
    own = value if type(value) is dict else vars(value) if isinstance(value, StructValue) else {}
    if isinstance(children := getattr(value, "_modules", None), dict):
        # A `torch.nn.Module`'s tables are faster than its `__getattr__`, and no method hides a field called `float`.
        parameters, buffers = value._parameters, value._buffers
        own = {**parameters, **buffers, **children} if buffers or (parameters and children) else parameters or children
    return [own[name] if name in own else _field(value, name, text, optional) for name in names]


def _is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple) or (
        hasattr(value, "__len__")
        and hasattr(value, "__getitem__")
        and not (isinstance(value, str | Mapping) or hasattr(value, "shape"))
    )


def step_to(spec: StructSpec | TupleSpec | ListSpec, index: int) -> str:
    """How a message spells the way from a value to one of its parts."""
    return f".{spec.fields[index]}" if isinstance(spec, StructSpec) else f"[{index}]"


def flatten(spec: Spec, value: Any, leaves: list[Any]) -> None:
    """Appends a value's leaves, without looking at them. Raises `Misfit` if the value cannot be taken apart."""
    if isinstance(spec, StructSpec):
        parts = fields(value, spec.fields, spec.text, spec.optional)
    elif isinstance(spec, (TensorSpec, NumberSpec)):
        return leaves.append(value)
    elif not _is_sequence(parts := value):
        keys = f" with the keys {', '.join(map(str, value))}" if isinstance(value, Mapping) and value else ""
        raise Misfit(DTypeError, f"should be {spec.text}, got {type(value).__name__}{keys}")
    elif isinstance(spec, ListSpec):
        leaves.append(len(value))
    elif len(value) != len(spec.members):
        raise Misfit(ShapeError, f"should be {spec.text}, got {len(value)} values")
    if spec.is_flat:
        return leaves.extend(parts)
    for i, part in enumerate(parts):
        try:
            flatten(spec.element if isinstance(spec, ListSpec) else spec.members[i], part, leaves)
        except Misfit as misfit:
            misfit.path = step_to(spec, i) + misfit.path
            raise


def nest(spec: Spec, leaves: Iterator[Any], make_struct: Callable[[str, tuple[str, ...]], Callable[..., Any]]) -> Any:
    """Undoes `flatten`. `make_struct` takes a struct's name and fields, and gives what makes its values."""
    if isinstance(spec, (TensorSpec, NumberSpec)):
        return next(leaves)
    if isinstance(spec, ListSpec):
        return [nest(spec.element, leaves, make_struct) for _ in range(next(leaves))]
    parts = [nest(member, leaves, make_struct) for member in spec.members]
    if isinstance(spec, StructSpec):
        return make_struct(spec.name, spec.fields)(*parts)
    return parts if spec.is_list else tuple(parts)


class StructValue:
    """A struct's value in Python. It is not a `SimpleNamespace`, because `torch.compile` cannot make those."""

    def __init__(self, /, **named: Any) -> None:
        for name, value in named.items():
            setattr(self, name, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StructValue) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def __reduce__(self) -> tuple[Any, ...]:
        return as_object, ({"name": type(self).__name__, "fields": tuple(vars(self))}, list(vars(self).values()))


@functools.cache
def struct_class(name: str, fields: tuple[str, ...]) -> type[StructValue]:
    def initialise(self: StructValue, /, *values: Any, **named: Any) -> None:
        given = dict(zip(fields, values, strict=False)) | named
        if len(values) + len(named) != len(fields) or given.keys() != set(fields):
            raise TypeError(f"`{name}` takes exactly these fields: {', '.join(fields)}")
        StructValue.__init__(self, **{field: given[field] for field in fields})

    return type(name, (StructValue,), {"__init__": initialise})


def struct_classes(spec: Spec) -> dict[tuple[str, tuple[str, ...]], type[StructValue]]:
    """The class of each struct in a type, by its name and fields."""
    if isinstance(spec, (TensorSpec, NumberSpec)):
        return {}
    parts = [spec.element] if isinstance(spec, ListSpec) else spec.members
    own = {(spec.name, spec.fields): struct_class(spec.name, spec.fields)} if isinstance(spec, StructSpec) else {}
    return own | {key: found for part in parts for key, found in struct_classes(part).items()}


def as_object(described: Json, parts: list[Any]) -> StructValue:
    """A pickle of a struct's value names this function."""
    return struct_class(described["name"], tuple(described["fields"]))(*parts)


class StructFactory:
    """A struct as an attribute of its module. It makes values, and tells weights their keys and shapes."""

    def __init__(self, described: Json) -> None:
        # Pickles hold these attributes, so the type stays JSON here.
        self.described, self.__name__, self.__doc__ = described, described["name"], described["doc"]

    @property
    def spec(self) -> StructSpec:
        return read_struct(self.described)

    @property
    def where(self) -> str:
        return str(self.described["where"])

    def __repr__(self) -> str:
        return f"<shapescript struct {self.described['text']}>"

    def __call__(self, /, *values: Any, **named: Any) -> StructValue:
        names = tuple(self.described["fields"])
        absent = {name: None for name in names[len(values) :] if name in self.described.get("defaults", ())}
        return struct_class(self.__name__, names)(*values, **(absent | named))

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, struct_class(self.__name__, tuple(self.described["fields"])))


StructType = StructFactory  # Older pickles know it by this name.
