"""Checks that a `mut` argument can be written to, and that doing so changes nothing else."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from shapescript.runtime.call import arrays
from shapescript.runtime.call.checker import is_tensor, library_of
from shapescript.runtime.errors import DTypeError, ShapeError
from shapescript.runtime.values import Leaf


def _footprint(x: Any) -> Any:
    """An array at the same addresses. It is never read, so they may be a device's."""
    address, strides = library_of(x).place(x)
    layout = {"data": (address or 1, True), "shape": tuple(x.shape), "strides": strides, "typestr": f"V{x.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def _overlaps_itself(x: Any) -> bool:
    reach = x.itemsize
    for stride, size in sorted(zip(map(abs, x.strides), x.shape, strict=True)):
        if size > 1 and stride < reach:
            return bool(x.size)
        reach += (size - 1) * stride
    return False


def check_untracked(leaf: Leaf, original: Any) -> None:
    if is_tensor(original) and original.requires_grad and sys.modules["torch"].is_grad_enabled():
        leaf.fail(
            DTypeError, "is `mut`, so it cannot require a gradient; to update it, make the call under `torch.no_grad()`"
        )


def check_type(leaf: Leaf, original: Any, dtype: str) -> None:
    """What can be checked without the argument's memory."""
    library = library_of(original)
    if library is arrays and not original.flags.writeable:
        leaf.fail(DTypeError, "is `mut`, so it must be a writable array")
    if library.dtype_name(original) != dtype:
        leaf.fail(DTypeError, f"is `mut`, so it must hold exactly {dtype}")
    check_untracked(leaf, original)


def check_memory(changed: Sequence[int], leaves: Sequence[Leaf], originals: Sequence[Any]) -> None:
    footprints = {i: _footprint(x) for i, x in enumerate(originals) if leaves[i].type["kind"] == "tensor"}
    for i in changed:
        if _overlaps_itself(footprints[i]):
            leaves[i].fail(ShapeError, "is `mut`, but some of its elements share memory")
        for j, other in footprints.items():
            if j != i and np.shares_memory(footprints[i], other):  # Two views may interleave.
                leaves[i].fail(ShapeError, f"is `mut`, but shares memory with `{leaves[j].path}`")
