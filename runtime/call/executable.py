"""The one way into a function's compiled code, for inference and for the forward pass of training.

The leaves of a call are first offered to the entries that have served calls before. The C++ core runs one if they
are exactly what it takes. If every entry refuses, Python checks them, which raises an error or gives converted leaves,
and those go to the core in the same way.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from shapescript.runtime.call.checked import CheckedCall
from shapescript.runtime.call.checker import Checker
from shapescript.runtime.call.entries import Entries, Entry, Run, Variant, results_of
from shapescript.runtime.call.frozen import Frozen
from shapescript.runtime.call.slots import SlotTables
from shapescript.runtime.errors import ShapeError, raise_at
from shapescript.runtime.ssx.compiled import Training
from shapescript.runtime.ssx.specs import TensorSpec, leaves_of

# Every living one, by its key and its `id`. A graph that PyTorch has traced or loaded finds its functions here.
EXECUTABLES: weakref.WeakValueDictionary[tuple[str, int], Executable] = weakref.WeakValueDictionary()


class Executable:
    """A compiled function that takes and gives leaves. `key` is the same for the same function in any process."""

    def __init__(self, entries: Entries, devices: Sequence[str], key: str) -> None:
        self.entries, self.spec, self.key = entries, entries.spec, key
        self.devices = ["cpu"] if entries.interpreted else devices
        self.tables = SlotTables(self.spec)
        # The entries that a call is offered to, the newest first. Those under None are for inference.
        self._ready: dict[Training | None, list[Entry]] = {}
        self.inference_runs: list[Run] = []  # the `run` of each of those, for a caller that is in a hurry
        EXECUTABLES[key, id(self)] = self

    def check(self, leaves: Sequence[Any], has_values: bool = True) -> CheckedCall:
        checker = Checker(self.devices, has_values=has_values, keeps_arrays=has_values)
        return CheckedCall(self.spec, self.tables.of(leaves), leaves, checker)

    def device_of(self, call: CheckedCall) -> str:
        """A function that takes no tensor runs on the CPU if it may."""
        if not call.checker.device and "cpu" not in self.devices:
            import torch

            return f"cuda:{torch.cuda.current_device()}"
        return "numpy" if call.checker.keeps_arrays else call.checker.device or "cpu"

    def run(
        self, leaves: tuple[Any, ...], training: Training | None = None
    ) -> tuple[Sequence[Any], Entry, Sequence[Any]]:
        """Gives the leaves of the result, the entry that ran, and the leaves as that entry took them.

        `training` names a forward entry, whose residuals follow the results, or an entry for frozen leaves. A file that
        was built without it runs its entry for inference instead, so that only a backward pass complains.
        """
        return self.run_if_ready(leaves, training) or self._convert_and_run(leaves, training)

    def run_if_ready(
        self, leaves: tuple[Any, ...], training: Training | None
    ) -> tuple[Sequence[Any], Entry, Sequence[Any]] | None:
        """Does as `run` does, if an entry takes the leaves as they are."""
        for entry in () if self.entries.wants_nan_checks() else self._ready.get(training, ()):
            if (returned := entry.run(leaves)) is not NotImplemented:
                return results_of(returned), entry, leaves
        return None

    def frozen_variant(self, leaves: Sequence[Any]) -> Training | None:
        """Names the entry for a call's frozen leaves. A leaf in a list counts only if it is frozen in every element."""
        table = self.tables.of(leaves)
        others = tuple([i for i in table.tensors if type(leaves[i]) is not Frozen or not leaves[i]._is_kept])
        if others not in table.frozen_variants:
            numbers = {table.slots[i].number for i in table.tensors} - {table.slots[i].number for i in others}
            frozen = () if self.entries.interpreted else tuple(sorted(n for n in numbers if n is not None))
            table.frozen_variants[others] = Training((), frozen=frozen) if frozen else None
        return table.frozen_variants[others]

    def _convert_and_run(
        self, given: tuple[Any, ...], training: Training | None
    ) -> tuple[Sequence[Any], Entry, Sequence[Any]]:
        call, nan_checks = self.check(given), self.entries.wants_nan_checks()
        if training and training.frozen:  # What is kept is found by address, so a converted copy cannot count.
            numbers = (
                slot.number for slot, a, b in zip(call.table.slots, given, call.leaves, strict=True) if a is not b
            )
            training = training if set(training.frozen).isdisjoint(numbers) else None
        variant, leaves = Variant(self.device_of(call), call.dtypes, training, nan_checks), call.leaves
        entry = self.entries.get(variant) or self.entries.get(variant._replace(training=None))
        assert entry is not None
        ready = self._ready.setdefault(training, [])
        if not nan_checks and entry not in ready and self._can_skip_python(call):
            ready.insert(0, entry)
            if training is None:
                self.inference_runs.insert(0, entry.run)
        for i in call.table.tensors:
            leaves[i] = call.checker.library.plain(leaves[i])
        if (returned := entry.run(tuple(leaves))) is NotImplemented:
            raise_at(ShapeError, self.spec.where, f"the sizes of this call of `{self.spec.name}` overflow")
        return call.finish(results_of(returned), [leaves[i] for i in call.table.changed]), entry, leaves

    def _can_skip_python(self, call: CheckedCall) -> bool:
        """With arrays, Python must convert bf16. With none, it must see whether PyTorch has been imported since."""
        if not call.checker.keeps_arrays:
            return True
        specs = [*self.spec.results, *(leaf for p in self.spec.parameters for leaf in leaves_of(p.spec))]
        dtypes = [call.checker.dtype(spec) for spec in specs if isinstance(spec, TensorSpec)]
        return call.checker.device is not None and "bf16" not in dtypes
