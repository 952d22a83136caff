"""Saves, loads and makes a struct's tensors, as safetensors files with dotted keys."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch

from shapescript.runtime import errors
from shapescript.runtime.arguments import Checker, evaluate
from shapescript.runtime.atomic import replacing
from shapescript.runtime.errors import CHECK_ERRORS, DTypeError, Json, ShapeError
from shapescript.runtime.values import Leaf, StructType, Subject, fields, flatten, members
from shapescript.runtime.weight_files import Entry, WeightFile

_METADATA_KEY = "shapescript"
_NUMBER_DTYPES = {"float": torch.float64, "bool": torch.bool, "int": torch.int64, "size": torch.int64}


class Weights(torch.nn.Module):
    """A struct's value. Float tensors are parameters and others are buffers, so `state_dict` has the file's keys."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__()
        for name, value in values.items():
            # Unlike `setattr`, this lets a field share its name with a method, such as `float`.
            if isinstance(value, torch.nn.Module):
                self._modules[name] = value
            elif not isinstance(value, torch.Tensor):
                setattr(self, name, value)
            elif value.is_floating_point():
                self._parameters[name] = torch.nn.Parameter(value)
            else:
                self._buffers[name] = value


class WeightList(Weights):
    """A list's or a tuple's value."""

    def __init__(self, items: Sequence[Any]) -> None:
        super().__init__({str(i): item for i, item in enumerate(items)})
        self._names = [str(i) for i in range(len(items))]

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Any]:
        return iter(fields(self, self._names))

    def __getitem__(self, index: int | slice) -> Any:
        return list(self)[index]


def _described(struct: object) -> Json:
    if not isinstance(struct, StructType):
        raise TypeError(f"expected one of a module's structs, such as `m.Model`, got {type(struct).__name__}")
    return struct.described


def _built(type_: Json, key: str, make: Callable[[Json, str], Any], length: Callable[[Json, str], int]) -> Any:
    """The value at a dotted key. `make` gives each leaf, and `length` the length of each list."""
    prefix = f"{key}." if key else ""
    if type_["kind"] == "struct":
        return Weights({name: _built(field, prefix + name, make, length) for name, field in type_["fields"].items()})
    if type_["kind"] in ("list", "tuple"):
        items = [type_["element"]] * length(type_, key) if type_["kind"] == "list" else members(type_)
        return WeightList([_built(item, f"{prefix}{i}", make, length) for i, item in enumerate(items)])
    return make(type_, key)


def _checked(type_: Json, key: str, value: Any, subject: Subject) -> Any:
    """The value with its declared dtype. Sizes that the struct leaves open may be anything."""
    leaf = Leaf(type_, value, subject, key)
    Checker([getattr(getattr(value, "device", None), "type", "cpu")]).check([leaf], ())
    return leaf.value


def init_weights(struct: object, make: Callable[[str, tuple[int, ...]], Any]) -> Weights:
    described = _described(struct)
    subject = Subject(described["where"], "the initial value of ", "")

    def known(size: Json, key: str) -> int:
        if (value := evaluate(size, {})) is None:
            problem = f"the size of `{key}` depends on a parameter of `{described['name']}`"
            errors.raise_at(ShapeError, subject.where, f"{problem}; use a struct that gives it a value")
        return value

    def leaf(type_: Json, key: str) -> Any:
        value = _checked(type_, key, make(key, tuple(known(axis, key) for axis in type_.get("axes", ()))), subject)
        # A copy, as `make` may give one tensor for several keys.
        return value.detach().clone(memory_format=torch.contiguous_format) if type_["kind"] == "tensor" else value

    weights: Weights = _built(described, "", leaf, lambda type_, key: known(type_["length"], key))
    return weights


def save_weights(path: Path, value: object, struct: object, metadata: object) -> None:
    import safetensors.torch

    described, leaves = _described(struct), list[Leaf]()
    flatten(Leaf(described, value, Subject(described["where"], "", ""), described["name"]), leaves)
    for leaf in leaves:
        leaf.value = leaf.value.detach().cpu() if isinstance(leaf.value, torch.Tensor) else leaf.value
    Checker(["cpu"]).check(leaves, ())
    tensors, storages = {}, set()
    for leaf in (leaf for leaf in leaves if "list" not in leaf.type):
        tensor = torch.as_tensor(leaf.value, dtype=_NUMBER_DTYPES.get(leaf.type["kind"])).resolve_neg().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        key = leaf.path.partition(".")[2].replace("[", ".").replace("]", "")
        tensors[key] = tensor.clone() if storage in storages else tensor  # The format has no tied weights.
        storages.add(storage)
    header = {"format": "pt", _METADATA_KEY: json.dumps({} if metadata is None else metadata)}
    with replacing(path) as draft:
        with draft.open("xb"):  # Its errors are the usual `OSError`s, and its permissions the usual ones.
            mode = draft.stat().st_mode
        try:
            safetensors.torch.save_file(tensors, draft, header)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        with draft.open("rb") as file:
            os.fchmod(file.fileno(), mode)
            os.fsync(file.fileno())


def load_metadata(path: Path) -> Any:
    with WeightFile(path) as file:
        return json.loads(file.metadata[_METADATA_KEY]) if _METADATA_KEY in file.metadata else file.metadata


@dataclass(slots=True)
class _Key(Leaf):
    """A leaf whose problem is one line of a longer message."""

    def fail(self, kind: type[Exception], problem: str) -> NoReturn:
        raise kind(f"`{self.path}` {problem}")


def _stand_in(type_: Json, entry: Entry, file: WeightFile) -> Any:
    """Enough of a stored value to check its shape and its kind."""
    if type_["kind"] != "tensor":
        return file.read(entry).item() if not entry.shape else file.read(entry)
    return torch.empty(entry.shape, dtype=entry.dtype, device="meta")


def load_weights(path: Path, struct: object, device: Any) -> Weights:
    described = _described(struct)
    subject, checker, problems = (
        Subject(described["where"], "", f" in {path}"),
        Checker(["meta"], has_values=False),
        list[Exception](),
    )

    def check(type_: Json, key: str, value: Any) -> None:
        try:
            checker.check([_Key(type_, value, subject, key)], ())
        except tuple(CHECK_ERRORS.values()) as problem:
            problems.append(problem)

    with WeightFile(path) as file:

        def length(type_: Json, key: str) -> int:
            """Elements past a known length are extra keys, like any others."""
            if (count := evaluate(type_["length"], checker.sizes)) is None:
                steps = {name[len(key) + 1 :].partition(".")[0] for name in file.entries if name.startswith(f"{key}.")}
                count = sum(step.isdecimal() for step in steps)
                check({"kind": "size", "size": type_["length"], "list": type_["text"]}, key, count)
            return count

        def survey(type_: Json, key: str) -> None:
            if key in file.entries:
                check(type_, key, _stand_in(type_, file.entries[key], file))
            else:
                problems.append(ShapeError(f"`{key}` is missing"))

        def read(type_: Json, key: str) -> Any:
            tensor = file.read(file.entries[key])
            return _checked(type_, key, tensor, subject).to(device) if type_["kind"] == "tensor" else tensor.item()

        _built(described, "", survey, length)
        if problems:
            lines = [f"{path} does not hold a `{described['name']}`:", *map(str, problems)]
            kind = DTypeError if all(isinstance(problem, DTypeError) for problem in problems) else ShapeError
            errors.raise_at(kind, subject.where, "\n  ".join(lines))
        weights: Weights = _built(described, "", read, length)
        return weights
