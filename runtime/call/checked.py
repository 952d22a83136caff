"""A call whose arguments have been checked and converted in Python, and the way back for its results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shapescript.runtime.call import aliasing, arrays
from shapescript.runtime.call.checker import Checker
from shapescript.runtime.call.libraries import is_tensor, library_of, wants_arrays
from shapescript.runtime.call.slots import SlotTable
from shapescript.runtime.ssx.specs import FunctionSpec, TensorSpec, leaves_of


class CheckedCall:
    """Making one raises the error of the first argument that is wrong.

    If the checker `keeps_arrays`, it does so only for a call that has no tensor among its arguments.
    """

    def __init__(self, function: FunctionSpec, table: SlotTable, given: Sequence[Any], checker: Checker) -> None:
        self.function, self.table, self.checker, self._given = function, table, checker, given
        self.wants_arrays = wants_arrays(given[i] for i in table.tensors)
        checker.keeps_arrays &= self.wants_arrays
        self.leaves = checker.check(table.slots, given, function.generics)
        for i in table.changed:
            slot = table.slots[i]
            assert isinstance(slot.spec, TensorSpec)
            aliasing.check_type(slot, given[i], checker.dtype(slot.spec))
        if table.changed and checker.has_values:
            aliasing.check_memory(table, given)

    @property
    def dtypes(self) -> tuple[str, ...]:
        """That of each of the function's dtype variables."""
        known = self.checker.dtypes
        if len(known) < len(self.function.variables):
            # One that only the elements of an empty list could have revealed takes the first dtype that it admits.
            for leaf in (leaf for p in self.function.parameters for leaf in leaves_of(p.spec)):
                if isinstance(leaf, TensorSpec) and leaf.variable:
                    known.setdefault(leaf.variable, leaf.admits[0])
        return tuple(known[name] for name in self.function.variables)

    def finish(self, results: Sequence[Any], updates: Sequence[Any]) -> list[Any]:
        """Stores the new value of each `mut` argument, and gives the results as tensors or as arrays."""
        library = self.checker.library
        for i, update in zip(self.table.changed, updates, strict=True):
            target = self._given[i]
            is_foreign = arrays.is_array(target) and is_tensor(update)
            library_of(target).write_back(target, update.numpy() if is_foreign else update)
        if not self.wants_arrays:
            return list(results)
        return [library.to_array(x) if is_tensor(x) or arrays.is_array(x) else x for x in results]
