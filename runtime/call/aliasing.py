"""Checks that a `mut` argument can be written to, and that doing so changes nothing else."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from shapescript.runtime import _core
from shapescript.runtime.call import arrays
from shapescript.runtime.call.libraries import is_tensor, library_of
from shapescript.runtime.call.slots import Slot, SlotTable
from shapescript.runtime.errors import DTypeError, ShapeError


def _span(x: Any) -> tuple[int, int]:
    """The lowest address of a tensor, and the one after its highest."""
    address, strides = library_of(x).place(x)
    if 0 in x.shape:
        return address, address
    reaches = [(size - 1) * stride for size, stride in zip(x.shape, strides, strict=True)]
    return address + sum(r for r in reaches if r < 0), address + sum(r for r in reaches if r > 0) + x.itemsize


def _footprint(x: Any) -> Any:
    """An array at the same addresses. It is never read, so they may be a device's."""
    address, strides = library_of(x).place(x)
    layout = {"data": (address or 1, True), "shape": tuple(x.shape), "strides": strides, "typestr": f"V{x.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def _overlaps_itself(x: Any) -> bool:
    reach = x.itemsize
    for stride, size in sorted(zip(map(abs, library_of(x).place(x)[1]), x.shape, strict=True)):
        if size > 1 and stride < reach:
            return 0 not in x.shape
        reach += (size - 1) * stride
    return False


def check_untracked(slot: Slot, leaf: Any) -> None:
    if is_tensor(leaf) and leaf.requires_grad and sys.modules["torch"].is_grad_enabled():
        slot.fail(
            DTypeError, "is `mut`, so it cannot require a gradient; to update it, make the call under `torch.no_grad()`"
        )


def check_type(slot: Slot, leaf: Any, dtype: str) -> None:
    """Checks all that can be checked without the argument's memory."""
    library = library_of(leaf)
    if library is arrays and not leaf.flags.writeable:
        slot.fail(DTypeError, "is `mut`, so it must be a writable array")
    if library.dtype_name(leaf) != dtype:
        slot.fail(DTypeError, f"is `mut`, so it must hold exactly {dtype}")
    check_untracked(slot, leaf)


def check_memory(table: SlotTable, leaves: Sequence[Any]) -> None:
    for i in table.changed:
        if _overlaps_itself(leaves[i]):
            table.slots[i].fail(ShapeError, "is `mut`, but some of its elements share memory")
    changed = set(table.changed)
    # This is the check that the core makes of every call. Views with gaps can fail it and still share no element.
    for i, j in _core.overlaps([(*_span(leaves[i]), i, i in changed) for i in table.tensors]):
        if np.shares_memory(_footprint(leaves[i]), _footprint(leaves[j])):
            table.slots[i].fail(ShapeError, f"is `mut`, but shares memory with `{table.slots[j].path}`")
