"""Makes the arguments for `bench` and `profile`: those that a file holds, and random ones for the rest.

A key is a parameter's name, followed by the dotted path into a struct, a list or a tuple. A struct's keys may also
stand without the parameter's name, as they do in a checkpoint.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from shapescript.commands import terminal
from shapescript.commands.options import UsageError
from shapescript.runtime.call.tensors import TORCH_DTYPES
from shapescript.runtime.errors import ArtifactError
from shapescript.runtime.ssx.extents import Extent
from shapescript.runtime.ssx.specs import (
    FunctionSpec,
    LeafSpec,
    ListSpec,
    NumberSpec,
    ParameterSpec,
    Spec,
    StructSpec,
    TensorSpec,
)
from shapescript.runtime.weights.checkpoints import open_checkpoint
from shapescript.runtime.weights.files import StoredTensor

Sampler = Callable[[Mapping[str, str]], list[Any]]  # makes up all the arguments, from the sizes and the scalars


def _joined(key: str, step: object) -> str:
    return f"{key}.{step}" if key else str(step)


class _Reader:
    """Reads values from a file, and gathers the generic sizes that their shapes show."""

    def __init__(self, path: Path, entries: Mapping[str, StoredTensor]) -> None:
        self._path, self._entries, self.sizes = path, entries, dict[str, str]()

    def has(self, key: str) -> bool:
        return key in self._entries or any(own.startswith(f"{key}.") for own in self._entries)

    def _solve(self, extent: Extent, size: int) -> None:
        if extent.solves:
            name, factor, offset = extent.solves
            self.sizes.setdefault(name, str(max((size - offset) // factor, 0)))

    def _leaf(self, spec: LeafSpec, key: str) -> Any:
        if (entry := self._entries.get(key)) is None:
            if spec.default is None:
                raise UsageError(f"{self._path} has no `{key}`")
            return None
        if isinstance(entry.dtype, str):
            raise UsageError(f"`{key}` in {self._path} is stored as {entry.dtype}, which cannot be read")
        if not isinstance(spec, TensorSpec):
            if entry.shape:
                raise UsageError(f"`{key}` in {self._path} should be one number, and has the shape {entry.shape}")
            number = entry.read().item()
            for extent in spec.axes:
                self._solve(extent, int(number))
            return number
        shape = list(entry.shape)
        if spec.block_axis is not None:
            block = slice(spec.block_axis, spec.block_axis + len(shape) - len(spec.axes) + 1)
            shape[block] = [math.prod(shape[block])]
        for extent, size in zip(spec.axes, shape, strict=False):  # The call reports a wrong rank.
            self._solve(extent, size)
        # A copy is aligned as PyTorch's memory is, and a conversion now is none in each call.
        tensor = entry.read().clone()
        is_other_float = tensor.is_floating_point() and TORCH_DTYPES[spec.dtype].is_floating_point and not spec.variable
        return tensor.to(TORCH_DTYPES[spec.dtype]) if is_other_float else tensor

    def value(self, spec: Spec, key: str) -> Any:
        if isinstance(spec, LeafSpec):
            return self._leaf(spec, key)
        if isinstance(spec, StructSpec):
            return {name: self.value(x, _joined(key, name)) for name, x in zip(spec.fields, spec.members, strict=True)}
        if not isinstance(spec, ListSpec):
            return tuple(self.value(x, _joined(key, i)) for i, x in enumerate(spec.members))
        count = next(i for i in itertools.count() if not self.has(_joined(key, i)))
        self._solve(spec.length.axes[0], count)
        return [self.value(spec.element, _joined(key, i)) for i in range(count)]


def _read(path: Path, function: FunctionSpec) -> tuple[dict[str, Any], dict[str, str]]:
    """Gives the arguments that a file holds, by name, and the sizes that they show."""
    found = {}
    with open_checkpoint(path) as contents:
        reader = _Reader(path, contents.entries)
        for p in function.parameters:
            if reader.has(p.name):
                found[p.name] = reader.value(p.spec, p.name)
            elif isinstance(p.spec, StructSpec) and all(map(reader.has, set(p.spec.fields) - set(p.spec.optional))):
                found[p.name] = reader.value(p.spec, "")
        if not found:
            keys = ", ".join(f"`{key}`" for key in sorted(contents.entries)[:3]) or "none"
            names = ", ".join(f"`{p.name}`" for p in function.parameters) or "none"
            raise UsageError(f"{path} holds no argument of `{function.name}`, which takes {names}; its keys are {keys}")
    return found, reader.sizes


def arguments_for(function: FunctionSpec, settings: Mapping[str, str], path: Path | None, sample: Sampler) -> list[Any]:
    """A scalar in `settings` wins over the file's."""
    if path is None:
        return sample(settings)
    try:
        found, sizes = _read(path, function)
    except ArtifactError as error:
        raise UsageError(str(error)) from None
    for name in sizes.keys() & settings.keys():
        if sizes[name] != settings[name]:
            raise UsageError(f"`{name}` is {sizes[name]} in {path}, so it cannot be {settings[name]}")
    names = [p.name for p in function.parameters]
    made_up = dict(zip(names, sample({**sizes, **settings}), strict=True))
    if others := [name for name in names if name not in found and not isinstance(made_up[name], int | float)]:
        terminal.say("note", f"{path} has no {' and no '.join(f'`{name}`' for name in others)}, so that is random")
    given = {name: x for name, x in found.items() if name not in settings or not isinstance(x, int | float)}
    return list((made_up | given).values())


def sample_from_spec(function: FunctionSpec, dtypes: Mapping[str, str], settings: Mapping[str, str]) -> list[Any]:
    """For a `.ssx` file, which does not keep its domains. So floats lie between 0 and 1, and integers are 0."""
    from shapescript import samples

    scalars = {p.name: p.spec.kind for p in function.parameters if isinstance(p.spec, NumberSpec) and not p.spec.axes}
    sizes = samples.read_sizes(function.name, function.generics, scalars, settings)

    def length(extent: Extent) -> int:
        if not 0 <= (size := extent.evaluate(sizes) or 0) < 1 << 63:
            raise UsageError(f"these sizes give an argument an axis of {size}")
        return size

    def value(spec: Spec) -> Any:
        if isinstance(spec, TensorSpec):
            dtype = TORCH_DTYPES[dtypes.get(spec.variable or "", spec.dtype)]
            return (0.01 + 0.98 * torch.rand(list(map(length, spec.axes)))).to(dtype)
        if isinstance(spec, NumberSpec):
            return length(spec.axes[0]) if spec.axes else {"bool": True, "int": 1, "float": 0.5}[spec.kind]
        if isinstance(spec, ListSpec):
            return [value(spec.element) for _ in range(value(spec.length))]
        members = list(map(value, spec.members))
        return dict(zip(spec.fields, members, strict=True)) if isinstance(spec, StructSpec) else tuple(members)

    def argument(p: ParameterSpec) -> Any:
        if p.name in scalars and p.name in settings:
            return samples.read_scalar(p.name, scalars[p.name], settings[p.name])
        return value(p.spec) if p.default is None else p.default

    return list(map(argument, function.parameters))
