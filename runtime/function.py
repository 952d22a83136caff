"""A ShapeScript function as Python sees it: the part of a call that every backend shares."""

from __future__ import annotations

import inspect
import itertools
import keyword
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from shapescript.runtime.arguments import BLOCK, TORCH_DTYPES, Checker
from shapescript.runtime.errors import DTypeError, Json, ShapeError
from shapescript.runtime.values import Leaf, StructType, Subject, as_object, flatten, leaf_types, nest


def _python_signature(parameters: Sequence[Json]) -> inspect.Signature:
    """As near as Python allows: it has no parameter called `lambda`, and no required one after an optional one."""
    listed, names = list[inspect.Parameter](), [p["name"] for p in parameters]
    for i, p in enumerate(parameters):
        name = p["name"]
        while keyword.iskeyword(name) or (name != p["name"] and name in names):
            name += "_"
        default = p["default"] if all("default" in later for later in parameters[i:]) else inspect.Parameter.empty
        listed.append(
            inspect.Parameter(
                name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=p["type"]["text"]
            )
        )
    return inspect.Signature(listed)


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """The first byte that a tensor can touch, and the one after its last."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    return tensor.data_ptr(), tensor.data_ptr() + reach * tensor.element_size() * bool(tensor.numel())


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return tensor.numel() > 0
        reach += (size - 1) * stride
    return False


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    (a_start, a_end), (b_start, b_end) = _extent(a), _extent(b)
    if max(a_start, b_start) >= min(a_end, b_end):
        return False
    if a.device.type != "cpu" or a.element_size() != b.element_size():
        return True
    same_width = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    first, second = (x.detach().view(same_width).numpy() for x in (a, b))
    return bool(np.shares_memory(first, second))  # Two views may interleave.


class Function:
    """Subclasses give `_run`, which takes checked leaves."""

    def __init__(self, described: Json, devices: Sequence[str], strict: bool = True) -> None:
        self._described, self._devices, self._strict = described, devices, strict
        self._parameters: list[Json] = described["parameters"]
        self._name: str = described["name"]
        self._subjects = [Subject(p["where"], "argument ", f" of `{self._name}`") for p in self._parameters]
        self._types = [
            p["type"] | {"variable": p["variable"], "admits": described["variables"][p["variable"]]}
            if "variable" in p
            else p["type"]
            for p in self._parameters
        ]
        self.__name__ = self.__qualname__ = self._name
        self.__doc__ = described["doc"]
        self.__signature__ = _python_signature(self._parameters)

    def __repr__(self) -> str:
        return f"<shapescript function {self._name}{self.__signature__}>"

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._checked_call(self._flatten(arguments, keywords))

    def _bind(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
        if len(arguments) > len(self._parameters):
            raise TypeError(f"{self._name}() takes {len(self._parameters)} arguments but {len(arguments)} were given")
        values = list(arguments)
        for p, alias in list(zip(self._parameters, self.__signature__.parameters, strict=True))[len(arguments) :]:
            name = p["name"] if p["name"] in keywords else alias
            if name not in keywords and "default" not in p:
                raise TypeError(f"{self._name}() is missing the argument '{p['name']}'")
            values.append(keywords.pop(name, p.get("default")))
        for name in keywords:
            problem = "two values for" if name in self.__signature__.parameters else "an unexpected keyword"
            raise TypeError(f"{self._name}() got {problem} argument '{name}'")
        return values

    def _flatten(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[list[Leaf]]:
        """Each parameter's leaves."""
        groups: list[list[Leaf]] = []
        for p, type_, subject, value in zip(
            self._parameters, self._types, self._subjects, self._bind(arguments, keywords), strict=True
        ):
            groups.append([])
            flatten(Leaf(type_, value, subject, p["name"]), groups[-1])
        return groups

    def _checked_call(self, groups: list[list[Leaf]]) -> Any:
        leaves = list(itertools.chain(*groups))
        changed = [
            (leaf, leaf.value)
            for p, group in zip(self._parameters, groups, strict=True)
            if "mutable" in p
            for leaf in group
        ]
        originals = [leaf.value for leaf in leaves]
        checker = Checker(self._devices, self._strict)
        checker.check(leaves, self._described["generics"])
        targets = [self._writable(leaf, original, leaves, originals) for leaf, original in changed]
        results, updates = self._run(checker, leaves, [leaf for leaf, _ in changed])
        with torch.no_grad():
            for target, update in zip(targets, updates, strict=True):
                if update.data_ptr() != target.data_ptr() or update.stride() != target.stride():
                    target.copy_(update.reshape(target.shape))
                elif not target.is_inference():
                    torch.autograd.graph.increment_version(target)
        types = leaf_types(self._described["result"])
        return self._assemble(
            [self._returned(type_, value, checker) for type_, value in zip(types, results, strict=True)]
        )

    def _run(
        self, checker: Checker, leaves: list[Leaf], changed: list[Leaf]
    ) -> tuple[Sequence[Any], Sequence[torch.Tensor]]:
        """Gives the result's leaves, and the new value of each `mut` leaf."""
        raise NotImplementedError

    def _assemble(self, results: Sequence[Any]) -> Any:
        return nest(self._described["result"], iter(results), as_object) if results else None

    @staticmethod
    def _writable(leaf: Leaf, original: Any, leaves: list[Leaf], originals: list[Any]) -> torch.Tensor:
        if isinstance(original, np.ndarray | np.generic):
            if (
                not (original.flags.writeable and original.flags.aligned and original.dtype.isnative)
                or min(original.strides, default=0) < 0
            ):
                leaf.fail(DTypeError, "is `mut`, so it must be a writable array with no negative strides")
            target = torch.from_numpy(original)
        else:
            target = original
        if target.dtype != leaf.value.dtype:
            leaf.fail(DTypeError, f"is `mut`, so it must hold exactly {leaf.type['dtype']}")
        if target.requires_grad and torch.is_grad_enabled():
            leaf.fail(DTypeError, "is `mut`, so it cannot require a gradient")
        if _overlaps_itself(target):
            leaf.fail(ShapeError, "is `mut`, but some of its elements share memory")
        for other, value in zip(leaves, originals, strict=True):
            if (
                other is not leaf
                and other.type["kind"] == "tensor"
                and _overlap(target, value if isinstance(value, torch.Tensor) else other.value)
            ):
                leaf.fail(ShapeError, f"is `mut`, but shares memory with `{other.path}`")
        return target

    @staticmethod
    def _returned(type_: Json, value: Any, checker: Checker) -> Any:
        if type_["kind"] != "tensor":
            return value
        if BLOCK in type_["axes"] and checker.block is not None:
            at = type_["axes"].index(BLOCK)
            value = value.reshape((*value.shape[:at], *checker.block, *value.shape[at + 1 :]))
        if checker.saw_numpy and not checker.saw_torch:
            return (value.float() if value.dtype == torch.bfloat16 else value).numpy()  # NumPy has no bf16.
        return value


def attributes(interface: Json) -> dict[str, Any]:
    """A module's dims, constants, dtypes and structs, as Python values."""

    def convert(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return TORCH_DTYPES[value["dtype"]] if value["kind"] == "dtype" else StructType(value)

    return {name: convert(value) for name, value in interface["values"].items()}
