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
from shapescript.runtime.call.checker import Checker
from shapescript.runtime.call.slots import Slot, Subject, take_apart
from shapescript.runtime.call.tensors import TORCH_DTYPES
from shapescript.runtime.dtypes import NUMBER_DTYPES
from shapescript.runtime.errors import CHECK_ERRORS, DTypeError, ShapeError
from shapescript.runtime.ssx.extents import Extent
from shapescript.runtime.ssx.specs import LeafSpec, ListSpec, NumberSpec, Spec, StructSpec, TensorSpec
from shapescript.runtime.values import StructFactory, fields
from shapescript.runtime.weights.checkpoints import open_checkpoint
from shapescript.runtime.weights.files import StoredTensor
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
        return iter(fields(self, self._names, "a list"))

    def __getitem__(self, index: int | slice) -> Any:
        return list(self)[index]


def struct_of(struct: object) -> tuple[StructSpec, str]:
    """Gives its type, and where it is declared."""
    if not isinstance(struct, StructFactory):
        raise TypeError(f"expected one of a module's structs, such as `m.Model`, got {type(struct).__name__}")
    return struct.spec, struct.where


def key_of(slot: Slot) -> str:
    """The dotted key of a struct's leaf."""
    return slot.path.partition(".")[2].replace("[", ".").replace("]", "")


def built(spec: Spec, key: str, make: Callable[[LeafSpec, str], Any], length: Callable[[ListSpec, str], int]) -> Any:
    """Builds the value at a dotted key. `make` gives each leaf, and `length` the length of each list."""
    prefix = f"{key}." if key else ""
    if isinstance(spec, LeafSpec):
        return make(spec, key)
    if isinstance(spec, StructSpec):
        named = zip(spec.fields, spec.members, strict=True)
        return Weights({name: built(member, prefix + name, make, length) for name, member in named})
    items = [spec.element] * length(spec, key) if isinstance(spec, ListSpec) else spec.members
    return WeightList([built(item, f"{prefix}{i}", make, length) for i, item in enumerate(items)])


def checked(spec: LeafSpec, key: str, value: Any, subject: Subject) -> Any:
    """Gives the value with its declared dtype. Sizes that the struct leaves open may be anything."""
    checker = Checker([getattr(getattr(value, "device", None), "type", "cpu")])
    return checker.check([Slot(spec, subject, key)], [value])[0]


def init_weights(struct: object, make: Callable[[str, tuple[int, ...]], Any]) -> Weights:
    whole, where = struct_of(struct)
    subject = Subject(where, "the initial value of ")

    def known(size: Extent, key: str) -> int:
        if (value := size.evaluate({})) is None:
            problem = f"the size of `{key}` depends on a parameter of `{whole.name}`"
            errors.raise_at(ShapeError, where, f"{problem}; use a struct that gives it a value")
        return value

    def leaf(spec: LeafSpec, key: str) -> Any:
        value = make(key, tuple(known(axis, key) for axis in spec.axes))
        if value is None and spec.default is not None:
            return None
        if isinstance(spec, NumberSpec):
            return checked(spec, key, value, subject)
        tensor = checked(spec, key, value, subject)
        return tensor.detach().clone(memory_format=torch.contiguous_format)  # `make` may give one for several keys.

    weights: Weights = built(whole, "", leaf, lambda spec, key: known(spec.length.axes[0], key))
    return weights


def save_weights(path: Path, value: object, struct: object, metadata: object) -> None:
    import safetensors.torch

    whole, where = struct_of(struct)
    slots, leaves = take_apart(whole, value, Subject(where), whole.name)
    given = [i for i, slot in enumerate(slots) if leaves[i] is not None or slot.spec.default is None]
    slots, leaves = [slots[i] for i in given], [leaves[i] for i in given]
    leaves = Checker(["cpu"]).check(slots, [x.detach().cpu() if isinstance(x, torch.Tensor) else x for x in leaves])
    tensors, storages = {}, set()
    for slot, leaf in zip(slots, leaves, strict=True):
        if isinstance(slot.spec, NumberSpec):
            if slot.spec.is_length:
                continue
            leaf = torch.as_tensor(leaf, dtype=TORCH_DTYPES[NUMBER_DTYPES[slot.spec.kind]])
        tensor = leaf.resolve_neg().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        tensors[key_of(slot)] = tensor.clone() if storage in storages else tensor  # The format has no tied weights.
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
class _Key(Slot):
    """A slot whose problem is one line of a longer message."""

    def fail(self, kind: type[Exception], problem: str) -> NoReturn:
        raise kind(f"{self.path} {problem}")


class _Survey:
    """How a checkpoint's keys under one prefix fit a struct. Of the values, it reads only the numbers."""

    def __init__(self, whole: StructSpec, lookup: Lookup, subject: Subject) -> None:
        self.lookup, self.subject = lookup, subject
        self.found: list[tuple[LeafSpec, str, StoredTensor]] = []
        self.problems: list[Exception] = []
        self.is_complete = True
        self._checker = Checker(["meta"], has_values=False)
        built(whole, "", self._leaf, self.length)

    def length(self, spec: ListSpec, key: str) -> int:
        """Gives a list's length: the one that its type demands if that is known, and otherwise the file's."""
        if (count := spec.length.axes[0].evaluate(self._checker.sizes)) is None:
            count = self.lookup.length(spec, key)
            self._check(spec.length, f"`{key}`", count)
        return count

    def _leaf(self, spec: LeafSpec, key: str) -> None:
        label, entry = self.lookup.label(key), self.lookup.find(key)
        if entry is None and spec.default is not None:
            return
        if entry is None:
            self.is_complete = False
            self.problems.append(ShapeError(f"{label} is missing"))
            return
        self.found.append((spec, key, entry))
        if isinstance(entry.dtype, str):
            self.problems.append(DTypeError(f"{label} is stored as {entry.dtype}, which cannot be read"))
        elif isinstance(spec, TensorSpec) or entry.shape:
            self._check(spec, label, torch.empty(entry.shape, dtype=entry.dtype, device="meta"))
        else:
            self._check(spec, label, entry.read().item())

    def _check(self, spec: LeafSpec, label: str, value: Any) -> None:
        try:
            self._checker.check([_Key(spec, self.subject, label)], [value])
        except tuple(CHECK_ERRORS.values()) as problem:
            self.problems.append(problem)


def _fitting(whole: StructSpec, where: str, lookup: Lookup, path: Path) -> _Survey:
    """Finds the prefix under which the checkpoint holds the struct, or raises an error that lists all that is wrong.

    Keys alone choose the prefix, so that a wrong shape is reported and never passed over for another model's.
    """
    subject, wrong = Subject(where, "", f" in {path}"), f"{path} does not hold a `{whole.name}`:"
    surveys = [_Survey(whole, lookup, subject)]
    if not (surveys[0].is_complete and surveys[0].found):
        surveys += [_Survey(whole, replace(lookup, prefix=p), subject) for p in lookup.prefixes(whole)]
    complete = [survey for survey in surveys if survey.is_complete and survey.found]
    if len(complete) > 1:
        prefixes = [survey.lookup.prefix for survey in complete]
        problem = f"{path} holds a `{whole.name}` under each of {', '.join(f'`{p}`' for p in prefixes)}"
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


def _placed(tensor: torch.Tensor, entry: StoredTensor, device: Any) -> torch.Tensor:
    """Puts a tensor on the device, in memory of its own that is aligned as PyTorch's is, which kernels read fastest."""
    is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    # Memory that the safetensors library has allocated cannot be resized, and is not aligned.
    is_own = is_whole and (entry.is_held or tensor.untyped_storage().resizable()) and not tensor.is_neg()
    tensor = tensor.to(device, copy=not is_own, memory_format=torch.contiguous_format)
    return torch.nn.Parameter(tensor) if tensor.is_floating_point() else tensor


def load_weights(path: Path, struct: object, device: Any, keys: Renaming | None) -> Weights:
    whole, where = struct_of(struct)
    if not (keys is None or callable(keys) or isinstance(keys, Mapping)):
        raise TypeError(f"`keys` should be a function or a dict, from our key to the file's, got {type(keys).__name__}")
    with open_checkpoint(path) as checkpoint:
        survey = _fitting(whole, where, Lookup(checkpoint.entries, keys), path)
        values, tied = dict[str, Any](), dict[tuple[StoredTensor, str], torch.Tensor]()
        # A tensor is in memory twice while it is copied, so the largest go first, while there is little else.
        for spec, key, entry in sorted(survey.found, key=lambda found: -math.prod(found[2].shape)):
            if not isinstance(spec, TensorSpec):
                values[key] = entry.read().item()
                continue
            if (entry, spec.dtype) not in tied:
                tied[entry, spec.dtype] = _placed(checked(spec, key, entry.read(), survey.subject), entry, device)
            values[key] = tied[entry, spec.dtype]
    weights: Weights = built(whole, "", lambda _, key: values.get(key), survey.length)
    return weights
