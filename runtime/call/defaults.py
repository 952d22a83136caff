"""Fills in the optional fields that a value lacks, so that compiled code always gets every leaf.

The shape of a missing tensor follows from the leaves that are there. They are read here without being checked, as the
call's own check follows.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from shapescript.runtime.call import arrays
from shapescript.runtime.call.frozen import unwrapped
from shapescript.runtime.call.libraries import is_tensor, wants_arrays
from shapescript.runtime.ssx.extents import OPERATORS
from shapescript.runtime.ssx.specs import LeafSpec, ListSpec, NumberSpec, Spec, TensorSpec, leaves_of


def has_defaults(specs: Sequence[Spec]) -> bool:
    return any(leaf.default is not None for spec in specs for leaf in leaves_of(spec))


def _add_specs(spec: Spec, leaves: Sequence[Any], found: list[LeafSpec]) -> None:
    if isinstance(spec, ListSpec):
        found.append(spec.length)
        for _ in range(leaves[len(found) - 1]):
            _add_specs(spec.element, leaves, found)
    elif isinstance(spec, (TensorSpec, NumberSpec)):
        found.append(spec)
    else:
        for member in spec.members:
            _add_specs(member, leaves, found)


def _library(leaf: object) -> ModuleType:
    """This is `library_of` without its cache, which `torch.compile` would warn of."""
    if arrays.is_array(leaf):
        return arrays
    from shapescript.runtime.call import tensors

    return tensors


def _learn(spec: LeafSpec, leaf: Any, sizes: dict[str, int], dtypes: dict[str, str]) -> None:
    if not isinstance(spec, TensorSpec):
        shape, block = (leaf,) if isinstance(leaf, (int, np.integer)) else (), len(spec.axes)
    elif leaf is not None and (is_tensor(leaf) or arrays.is_array(leaf)):
        shape, block = leaf.shape, len(spec.axes) if spec.block_axis is None else spec.block_axis
        if spec.variable and spec.variable not in dtypes and (name := _library(leaf).dtype_name(leaf)) in spec.admits:
            dtypes[spec.variable] = name
    else:
        return
    for i, axis in enumerate(spec.axes):
        at = i if i < block else i + len(shape) - len(spec.axes)
        if axis.solves and axis.solves[0] not in sizes and i != block and 0 <= at < len(shape):
            symbol, factor, offset = axis.solves
            sizes[symbol] = OPERATORS["max"](shape[at] - offset, 0) // factor


def _filled(spec: TensorSpec, sizes: dict[str, int], dtypes: dict[str, str], leaves: Sequence[Any], like: Any) -> Any:
    try:
        shape = [OPERATORS["max"](axis.evaluate(sizes) or 0, 0) for axis in spec.axes]
    except ZeroDivisionError:
        shape = []
    dtype = dtypes.get(spec.variable or "", spec.dtype)
    if like is None and wants_arrays(leaves):
        return arrays.converted(np.full(shape, spec.default), dtype)
    device = "cpu" if like is None else like.device
    return sys.modules["torch"].full(shape, spec.default, dtype=_library(None).TORCH_DTYPES[dtype], device=device)


def fill_defaults(specs: Sequence[Spec], leaves: list[Any]) -> None:
    """`leaves` are those of one value for each spec, and hold None for an optional field that is absent."""
    if not any(leaf is None for leaf in leaves):
        return
    own: list[LeafSpec] = []
    for spec in specs:
        _add_specs(spec, leaves, own)
    sizes: dict[str, int] = {}
    dtypes: dict[str, str] = {}
    like = None  # The first tensor gives the device.
    given = unwrapped(leaves)
    for spec, leaf in zip(own, given, strict=True):
        like = leaf if like is None and is_tensor(leaf) else like
        _learn(spec, leaf, sizes, dtypes)
    for i, spec in enumerate(own):
        if leaves[i] is None and spec.default is not None:
            leaves[i] = _filled(spec, sizes, dtypes, given, like) if isinstance(spec, TensorSpec) else spec.default
