"""Functions that run compiled code. A call takes the cheapest of four ways that can serve it.

| Way | Serves |
|---|---|
| the C++ core alone | tensors and numbers that are exactly right |
| `shortcuts.py` | the same, in structs and lists, or with keywords, `...` or `mut` |
| `arguments.py`, and `autograd.py` around it | conversions, errors, gradients, and the first call |
| `operators.py` | calls that PyTorch is tracing |
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Sequence
from typing import Any

from shapescript.runtime import errors
from shapescript.runtime.call.checker import BLOCK, Checker, is_tensor
from shapescript.runtime.call.entries import Entries, Entry, Run, Variant, results_of
from shapescript.runtime.call.function import Call, Function
from shapescript.runtime.call.shortcuts import Shortcut
from shapescript.runtime.errors import Json
from shapescript.runtime.values import Leaf, gatherer, leaf_places

# Every living function, by its key and its `id`.
FUNCTIONS: weakref.WeakValueDictionary[tuple[str, int], NativeFunction] = weakref.WeakValueDictionary()


def _refuse(arguments: tuple[Any, ...]) -> Any:
    return NotImplemented


def _is_watched() -> object:
    """For a function that was loaded before PyTorch was imported."""
    if sys.modules.get("torch") is None:
        return False
    from shapescript.runtime.pytorch import tracing

    return tracing.is_watched()


class NativeFunction(Function):
    """`key` is the same for the same function in any process."""

    takes_arrays = True

    def __init__(self, described: Json, devices: Sequence[str], entries: Entries, key: str) -> None:
        super().__init__(described, ["cpu"] if entries.interpreted else devices)
        self._entries, self._key = entries, key
        self._gatherers = [gatherer(type_) for type_ in self._types]
        self._is_simple = not (
            any(self._gatherers)
            or gatherer(described["result"])
            or BLOCK in described["generics"]
            or any("mutable" in p for p in self._parameters)
        )
        self._direct: Run = _refuse
        self._shortcuts: dict[tuple[int, ...], dict[Variant, Shortcut]] = {}  # by the lists' lengths
        # By the lists' lengths and the leaves that need gradients: the forward entry that was last used for training.
        self._trained: dict[tuple[tuple[int, ...], tuple[int, ...]], tuple[Variant, Run]] = {}
        parameters = {"kind": "tuple", "members": self._types}
        self._places = functools.cache(lambda lengths: list(leaf_places(parameters, iter(lengths))))
        self._is_watched = _is_watched
        FUNCTIONS[key, id(self)] = self
        if sys.modules.get("torch") is not None:
            from shapescript.runtime.pytorch import operators, tracing

            self._is_watched = tracing.is_watched
            operators.define_for(self)  # An exported graph that is loaded next needs them.

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if self._is_watched():
            return self._assemble(self._watched_call(self._bind(arguments, keywords)))
        if not keywords and (result := self._direct(arguments)) is not NotImplemented:
            return result
        bound, lengths = self._bind(arguments, keywords), list[int]()
        try:
            values = self._gather(bound, lengths)
        except (LookupError, AttributeError, TypeError):
            pass
        else:
            for shortcut in self._shortcuts.get(tuple(lengths), {}).values():
                if (results := shortcut(values)) is not NotImplemented:
                    return self._assemble(results)
        return self._assemble(self._route(self._flatten(bound), is_watched=False))

    def _watched_call(self, bound: Sequence[Any]) -> Sequence[Any]:
        import torch

        if not torch.compiler.is_dynamo_compiling():
            return self._route(self._flatten(bound), is_watched=True)
        from shapescript.runtime.pytorch import dynamo

        return list(dynamo.call(self._key, *self._gather(bound, [])))

    def _gather(self, bound: Sequence[Any], lengths: list[int]) -> list[Any]:
        values: list[Any] = []
        for gather, value in zip(self._gatherers, bound, strict=True):
            if gather:
                gather(value, values, lengths)
            else:
                values.append(value)
        return values

    def _route(self, call: Call, is_watched: bool) -> list[Any]:
        if not any(is_tensor(leaf.value) for leaf in call.leaves) and (call.wants_arrays or not is_watched):
            return self._checked_call(call, self._run)
        from shapescript.runtime.pytorch import operators

        return operators.route(self, call, is_watched)

    def _variant(self, checker: Checker, call: Call) -> Variant:
        """A function that takes no tensor runs on the CPU if it may."""
        dtypes = tuple(checker.dtypes[name] for name in self._described["variables"])
        if not checker.device and "cpu" not in self._devices:
            import torch

            return Variant(f"cuda:{torch.cuda.current_device()}", dtypes, call.lengths)
        return Variant("numpy" if checker.keeps_arrays else checker.device or "cpu", dtypes, call.lengths)

    def _enter(self, entry: Entry, checker: Checker, leaves: Sequence[Leaf]) -> list[Any]:
        for leaf in leaves:
            leaf.value = checker.library.plain(leaf.value) if leaf.type["kind"] == "tensor" else leaf.value
        returned = entry.run(tuple([leaf.value for leaf in leaves]))
        if returned is NotImplemented:
            errors.raise_at(
                errors.ShapeError, self._described["where"], f"the sizes of this call of `{self._name}` overflow"
            )
        return results_of(returned)

    def _run(self, checker: Checker, call: Call) -> tuple[Sequence[Any], Sequence[Any]]:
        variant, types = self._variant(checker, call), [leaf.type for leaf in call.leaves]
        entry, known = self._entries.get(variant, types), self._shortcuts.get(variant.lengths, {})
        assert entry is not None
        # For arrays, Python must convert bf16, and a call without any must see whether PyTorch has been imported since.
        is_exact = not checker.keeps_arrays or (
            checker.device and all(checker.dtype(t) != "bf16" for t in (*types, *self._result_types) if "dtype" in t)
        )
        if is_exact and variant not in known:
            shortcut = Shortcut(entry.run, types, call.changed, self._result_types)
            self._shortcuts[variant.lengths] = {variant: shortcut} | known  # a new table, as other threads read it
            self._direct = entry.run if self._is_simple else _refuse
        return self._enter(entry, checker, call.leaves), [call.leaves[i].value for i in call.changed]
