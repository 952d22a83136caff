"""A function's body sees the axes under `...` as one. The core does this for compiled code, and these for the rest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from shapescript.runtime.ssx.specs import LeafSpec, TensorSpec


def join_block(spec: LeafSpec, leaf: Any) -> Any:
    """Gives the leaf with one axis in the place of those under `...`."""
    if not isinstance(spec, TensorSpec) or (start := spec.block_axis) is None:
        return leaf
    shape, stop = leaf.shape, start + leaf.ndim - len(spec.axes) + 1
    if stop == start + 1 or stop < start:  # The rank can be too low only if the checks are off.
        return leaf
    return leaf.reshape((*shape[:start], math.prod(shape[start:stop]), *shape[stop:]))


def split_block(spec: LeafSpec, leaf: Any, block: Sequence[int] | None) -> Any:
    """Undoes `join_block`, given the axes that `...` stands for."""
    if not isinstance(spec, TensorSpec) or (at := spec.block_axis) is None or block is None or len(block) == 1:
        return leaf
    return leaf.reshape((*leaf.shape[:at], *block, *leaf.shape[at + 1 :]))
