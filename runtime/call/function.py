"""A ShapeScript function as Python sees it: the part of a call that every backend shares."""

from __future__ import annotations

import inspect
import keyword
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shapescript.runtime.call import aliasing, arrays
from shapescript.runtime.call.checker import BLOCK, Checker, is_tensor, library_of
from shapescript.runtime.errors import Json
from shapescript.runtime.values import Leaf, StructType, Subject, assembler, flatten, leaf_types, nest


@dataclass
class Call:
    """A call's arguments, taken apart."""

    leaves: list[Leaf]
    changed: list[int]  # the positions of the `mut` ones

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(leaf.value for leaf in self.leaves if "list" in leaf.type)

    @property
    def wants_arrays(self) -> bool:
        """Results are arrays if the arguments are. If there are none, they are tensors for a program that uses PyTorch."""
        values = [leaf.value for leaf in self.leaves if leaf.type["kind"] == "tensor"]
        return not any(map(is_tensor, values)) and (any(map(arrays.is_array, values)) or not sys.modules.get("torch"))


# Takes a call that has been checked. Gives the result's leaves, and each `mut` leaf's new value.
Runner = Callable[[Checker, Call], tuple[Sequence[Any], Sequence[Any]]]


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


class Function:
    """Subclasses give `_run`, which is a `Runner`. With `takes_arrays`, it needs no conversion of NumPy's to tensors."""

    takes_arrays = False
    # What `pickle` stores. Without it, the function is found by its name in its module.
    _reduced: tuple[Any, ...] | None = None
    _digest: str | None = None  # of its module's text and options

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
        variables = described["result_variables"]
        self._result_types = [
            type_ | {"variable": variables[str(i)]} if str(i) in variables else type_
            for i, type_ in enumerate(leaf_types(described["result"]))
        ]
        self._assembler = assembler(described["result"])
        self.__name__ = self.__qualname__ = self._name
        self.__doc__ = described["doc"]
        self.__signature__ = _python_signature(self._parameters)
        self._aliases = list(self.__signature__.parameters)

    def __repr__(self) -> str:
        return f"<shapescript function {self._name}{self.__signature__}>"

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._assemble(self._checked_call(self._flatten(self._bind(arguments, keywords)), self._run))

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._reduced or self._name

    def __deepcopy__(self, memo: object) -> Function:
        return self

    def _bind(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
        if len(arguments) > len(self._parameters):
            raise TypeError(f"{self._name}() takes {len(self._parameters)} arguments but {len(arguments)} were given")
        values = list(arguments)
        for p, alias in zip(self._parameters[len(values) :], self._aliases[len(values) :], strict=True):
            name = p["name"] if p["name"] in keywords else alias
            if name not in keywords and "default" not in p:
                raise TypeError(f"{self._name}() is missing the argument '{p['name']}'")
            values.append(keywords.pop(name, p.get("default")))
        for name in keywords:
            problem = "two values for" if name in self._aliases else "an unexpected keyword"
            raise TypeError(f"{self._name}() got {problem} argument '{name}'")
        return values

    def _flatten(self, values: Sequence[Any]) -> Call:
        call = Call([], [])
        for p, type_, subject, value in zip(self._parameters, self._types, self._subjects, values, strict=True):
            start = len(call.leaves)
            flatten(Leaf(type_, value, subject, p["name"]), call.leaves)
            call.changed += range(start, len(call.leaves)) if "mutable" in p else ()
        return call

    def _from_leaves(self, values: Sequence[Any]) -> Call:
        """For arguments that have been taken apart already."""
        rest = iter(values)
        return self._flatten(
            [nest(type_, rest, lambda t, parts: dict(zip(t["fields"], parts, strict=True))) for type_ in self._types]
        )

    def _check(self, call: Call, has_values: bool = True, keeps_arrays: bool = False) -> Checker:
        originals = [leaf.value for leaf in call.leaves]
        checker = Checker(self._devices, self._strict, has_values, keeps_arrays)
        checker.check(call.leaves, self._described["generics"])
        for i in call.changed:
            aliasing.check_type(call.leaves[i], originals[i], checker.dtype(call.leaves[i].type))
        if call.changed and has_values:
            aliasing.check_memory(call.changed, call.leaves, originals)
        return checker

    def _checked_call(self, call: Call, run: Runner) -> list[Any]:
        """Gives the result's leaves."""
        targets, wants_arrays = [call.leaves[i].value for i in call.changed], call.wants_arrays
        checker = self._check(call, keeps_arrays=wants_arrays and self.takes_arrays)
        results, updates = run(checker, call)
        for target, update in zip(targets, updates, strict=True):
            library_of(target).write_back(
                target, update.numpy() if arrays.is_array(target) and is_tensor(update) else update
            )

        def returned(type_: Json, value: Any) -> Any:
            if type_["kind"] != "tensor":
                return value
            value = checker.library.returned(with_block(type_, value, checker.block))
            return checker.library.to_array(value) if wants_arrays and is_tensor(value) else value

        return [returned(type_, value) for type_, value in zip(self._result_types, results, strict=True)]

    def _run(self, checker: Checker, call: Call) -> tuple[Sequence[Any], Sequence[Any]]:
        raise NotImplementedError

    def _assemble(self, results: Sequence[Any]) -> Any:
        return self._assembler(iter(results)) if len(results) else None


def with_block(type_: Json, value: Any, block: Sequence[int] | None) -> Any:
    """A result, with its one axis for `...` split into those of the arguments."""
    if block is None or len(block) == 1 or BLOCK not in type_.get("axes", ()):
        return value
    at = type_["axes"].index(BLOCK)
    return value.reshape((*value.shape[:at], *block, *value.shape[at + 1 :]))


def attribute(described: Any) -> Any:
    """One of a module's dims, constants, dtypes and structs, as a Python value. Only a dtype imports PyTorch."""
    if not isinstance(described, dict):
        return described
    if described["kind"] == "struct":
        return StructType(described)
    from shapescript.runtime.call.tensors import TORCH_DTYPES

    return TORCH_DTYPES[described["dtype"]]
