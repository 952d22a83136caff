"""Copies the tensors of a value to where nothing else can reach them.

Compiled code keeps a packed copy of each large weight. The copy that is made here lies in a temporary file, which is
mapped into memory. It leaves memory as it is packed, and comes back only if some other code reads it.
"""

from __future__ import annotations

import dataclasses
import mmap
import numbers
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shapescript.runtime.call import arrays
from shapescript.runtime.call.frozen import Frozen
from shapescript.runtime.call.libraries import is_tensor, library_of
from shapescript.runtime.errors import DTypeError
from shapescript.runtime.values import StructValue

_LEAST_MAPPED = 1 << 16  # bytes


def freeze(value: Any) -> Any:
    found: dict[object, Any] = {}
    _rebuilt(value, lambda x: found.setdefault(_identity(x), x), "value", ())
    large = {key: x for key, x in found.items() if x.nbytes >= _LEAST_MAPPED and library_of(x).device(x) == "cpu"}
    frozen = dict(zip(large, _in_a_file(list(large.values())), strict=True))
    frozen |= {key: Frozen(_copied(x)) for key, x in found.items() if key not in large}
    return _rebuilt(value, lambda x: frozen[_identity(x)], "value", ())


def _identity(x: Any) -> object:
    """Tied weights stay one tensor, even if a `state_dict` has made two objects of them."""
    library = library_of(x)
    return library.place(x), x.shape, x.dtype, library.device(x), is_tensor(x) and x.is_neg()


def _copied(x: Any) -> Any:
    plain = library_of(x).plain(x)
    return plain.clone() if is_tensor(x) else plain.copy()


def _in_a_file(tensors: Sequence[Any]) -> list[Frozen]:
    if not tensors:
        return []
    places = []
    with tempfile.TemporaryFile(prefix="shapescript-") as file:
        for x in tensors:
            places.append(file.seek(-file.tell() % mmap.PAGESIZE, 1))
            plain = library_of(x).plain(x).reshape(-1)
            file.write(plain.view(sys.modules["torch"].uint8).numpy() if is_tensor(x) else plain.view(np.uint8))
        file.flush()
        memory = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)

    def mapped(x: Any, start: int) -> Any:
        own = memory[start : start + x.nbytes]
        flat = (
            sys.modules["torch"].from_numpy(own).view(x.dtype) if is_tensor(x) else own.view(x.dtype.newbyteorder("="))
        )
        return flat.reshape(x.shape)

    return [Frozen(mapped(x, start), is_mapped=True) for x, start in zip(tensors, places, strict=True)]


def _is_part(value: Any) -> bool:
    """Whether an attribute could be a struct's field. A module also has hooks, a configuration and the like."""
    if isinstance(value, Mapping | list | tuple):
        return all(map(_is_part, value.values() if isinstance(value, Mapping) else value))
    is_struct = hasattr(value, "_modules") or isinstance(value, StructValue) or dataclasses.is_dataclass(value)
    return is_struct or is_tensor(value) or isinstance(value, np.ndarray | np.generic | numbers.Real | Frozen)


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(children := getattr(value, "_modules", None), dict):
        own = {name: x for name, x in vars(value).items() if not name.startswith("_") and _is_part(x)}
        return {**own, **value._parameters, **value._buffers, **children}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(vars(value))


def _rebuilt(value: Any, replace: Callable[[Any], Any], path: str, outer: tuple[int, ...]) -> Any:
    """Gives the value in plain containers, with each tensor replaced. `outer` has the `id` of each container around it."""
    if is_tensor(value) or isinstance(value, np.ndarray):
        if problem := _obstacle(value):
            raise DTypeError(f"`{path}` cannot be frozen, as it {problem}")
        return replace(value)
    if value is None or isinstance(value, numbers.Number | np.generic | str | Frozen):
        return value
    if id(value) in outer:
        raise ValueError(f"`{path}` cannot be frozen, as it holds itself")

    def part(step: str, item: Any) -> Any:
        return _rebuilt(item, replace, path + step, (*outer, id(value)))

    if isinstance(value, Mapping):
        return {key: part(f"[{key!r}]", item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        parts = [part(f"[{i}]", item) for i, item in enumerate(value)]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    if not hasattr(value, "__dict__") and not dataclasses.is_dataclass(value):
        if outer:
            return value
        raise DTypeError(f"`freeze` takes a tensor, an array or a struct, not {type(value).__name__}")
    fields = {name: part(f".{name}", item) for name, item in _fields(value).items()}
    if hasattr(value, "__len__") and all(str(i) in fields for i in range(len(value))):  # such as a `ModuleList`
        return tuple(fields[str(i)] for i in range(len(value)))
    return (type(value) if isinstance(value, StructValue) else StructValue)(**fields)


def _obstacle(x: Any) -> str | None:
    if arrays.is_array(x):
        return (
            "is masked" if isinstance(x, np.ma.MaskedArray) else None if x.dtype.kind in "biuf" else f"holds {x.dtype}"
        )
    if x.is_meta:
        return "has no values"
    return (
        None if x.layout == sys.modules["torch"].strided and not x.is_nested and not x.is_quantized else "is not dense"
    )
