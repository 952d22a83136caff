"""Saves, loads and makes a struct's tensors, which a file holds under dotted keys."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import torch

from shapescript.runtime import errors
from shapescript.runtime.atomic import replacing
from shapescript.runtime.call.checker import Checker, evaluate
from shapescript.runtime.errors import CHECK_ERRORS, DTypeError, Json, ShapeError
from shapescript.runtime.values import Leaf, StructType, Subject, fields, flatten, members
from shapescript.runtime.weights.checkpoints import open_checkpoint
from shapescript.runtime.weights.files import NUMBER_DTYPES, Entry
from shapescript.runtime.weights.keys import Lookup, Renaming

_METADATA_KEY = "shapescript"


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
                self._parameters[name] = value if isinstance(value, torch.nn.Parameter) else torch.nn.Parameter(value)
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
        tensor = torch.as_tensor(leaf.value, dtype=NUMBER_DTYPES.get(leaf.type["kind"])).resolve_neg().contiguous()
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
    with open_checkpoint(path) as found:
        return json.loads(found.metadata[_METADATA_KEY]) if _METADATA_KEY in found.metadata else found.metadata


@dataclass(slots=True)
class _Key(Leaf):
    """A leaf whose problem is one line of a longer message."""

    def fail(self, kind: type[Exception], problem: str) -> NoReturn:
        raise kind(f"{self.path} {problem}")


class _Survey:
    """How a checkpoint's keys under one prefix fit a struct. Of the values, it reads only the numbers."""

    def __init__(self, described: Json, lookup: Lookup, subject: Subject) -> None:
        self.lookup, self.subject = lookup, subject
        self.found: list[tuple[Json, str, Entry]] = []
        self.problems: list[Exception] = []
        self.is_complete = True
        self._checker = Checker(["meta"], has_values=False)
        _built(described, "", self._leaf, self.length)

    def length(self, type_: Json, key: str) -> int:
        """Elements past a known length are extra keys, like any others."""
        if (count := evaluate(type_["length"], self._checker.sizes)) is None:
            count = self.lookup.length(type_, key)
            self._check({"kind": "size", "size": type_["length"], "list": type_["text"]}, f"`{key}`", count)
        return count

    def _leaf(self, type_: Json, key: str) -> None:
        label, entry = self.lookup.label(key), self.lookup.find(key)
        if entry is None:
            self.is_complete = False
            self.problems.append(ShapeError(f"{label} is missing"))
            return
        self.found.append((type_, key, entry))
        if isinstance(entry.dtype, str):
            self.problems.append(DTypeError(f"{label} is stored as {entry.dtype}, which cannot be read"))
        elif type_["kind"] == "tensor" or entry.shape:
            self._check(type_, label, torch.empty(entry.shape, dtype=entry.dtype, device="meta"))
        else:
            self._check(type_, label, entry.read().item())

    def _check(self, type_: Json, label: str, value: Any) -> None:
        try:
            self._checker.check([_Key(type_, value, self.subject, label)], ())
        except tuple(CHECK_ERRORS.values()) as problem:
            self.problems.append(problem)


def _fitting(described: Json, lookup: Lookup, path: Path) -> _Survey:
    """Keys alone choose the prefix, so that a wrong shape is reported and never passed over for another model's."""
    subject, wrong = Subject(described["where"], "", f" in {path}"), f"{path} does not hold a `{described['name']}`:"
    surveys = [_Survey(described, lookup, subject)]
    if not (surveys[0].is_complete and surveys[0].found):
        surveys += [_Survey(described, replace(lookup, prefix=p), subject) for p in lookup.prefixes(described)]
    complete = [survey for survey in surveys if survey.is_complete and survey.found]
    if len(complete) > 1:
        prefixes = [survey.lookup.prefix for survey in complete]
        problem = f"{path} holds a `{described['name']}` under each of {', '.join(f'`{p}`' for p in prefixes)}"
        errors.raise_at(
            ShapeError, subject.where, f'{problem}; choose one, as in keys=lambda key: "{prefixes[0]}" + key'
        )
    best = complete[0] if complete else max(surveys, key=lambda survey: len(survey.found))
    lines = [wrong, *map(str, best.problems)]
    if not best.found and lookup.entries and (best.problems or lookup.renaming is not None):
        shown = ", ".join(f"`{key}`" for key in sorted(lookup.entries)[:3])
        lines.append(f"none of its keys was found; the file has such keys as {shown}, and `keys=` can rename ours")
    if len(lines) > 1:
        is_dtypes = best.problems and all(isinstance(problem, DTypeError) for problem in best.problems)
        errors.raise_at(DTypeError if is_dtypes else ShapeError, subject.where, "\n  ".join(lines))
    return best


def _placed(tensor: torch.Tensor, entry: Entry, device: Any) -> torch.Tensor:
    """On the device, in memory of its own that is aligned as PyTorch aligns it, which kernels read fastest."""
    is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    # Memory that the safetensors library has allocated cannot be resized, and is not aligned.
    is_own = is_whole and (entry.is_held or tensor.untyped_storage().resizable()) and not tensor.is_neg()
    tensor = tensor.to(device, copy=not is_own, memory_format=torch.contiguous_format)
    return torch.nn.Parameter(tensor) if tensor.is_floating_point() else tensor


def load_weights(path: Path, struct: object, device: Any, keys: Renaming | None) -> Weights:
    described = _described(struct)
    if not (keys is None or callable(keys) or isinstance(keys, Mapping)):
        raise TypeError(f"`keys` should be a function or a dict, from our key to the file's, got {type(keys).__name__}")
    with open_checkpoint(path) as checkpoint:
        survey = _fitting(described, Lookup(checkpoint.entries, keys), path)
        values, tied = dict[str, Any](), dict[tuple[Entry, str], torch.Tensor]()
        # A tensor is in memory twice while it is copied, so the largest go first, while there is little else.
        for type_, key, entry in sorted(survey.found, key=lambda found: -math.prod(found[2].shape)):
            if type_["kind"] != "tensor":
                values[key] = entry.read().item()
                continue
            if (entry, type_["dtype"]) not in tied:
                tied[entry, type_["dtype"]] = _placed(_checked(type_, key, entry.read(), survey.subject), entry, device)
            values[key] = tied[entry, type_["dtype"]]
    weights: Weights = _built(described, "", lambda _, key: values[key], survey.length)
    return weights
