"""Hands the core a call that has structs, lists, `...` or `mut`, with as little Python as that can take.

Like the core, a shortcut only says yes or no. Whatever it refuses takes the checked way, which words the error.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from shapescript.runtime.call.checker import BLOCK, is_tensor
from shapescript.runtime.call.entries import Run, results_of
from shapescript.runtime.call.function import with_block
from shapescript.runtime.errors import Json


class Shortcut:
    """Takes the leaves of a call like the one that `types` and `changed` come from."""

    def __init__(self, run: Run, types: Sequence[Json], changed: Sequence[int], results: Sequence[Json]) -> None:
        self._run, self._changed, self._results = run, changed, results
        self._tensors = [i for i, type_ in enumerate(types) if type_["kind"] == "tensor"]
        self._blocks = [(i, types[i]["axes"]) for i in self._tensors if BLOCK in types[i]["axes"]]

    def __call__(self, values: list[Any]) -> Any:
        try:
            if self._changed and not self._may_write(values):
                return NotImplemented
            joined, block = self._joined(values) if self._blocks else (values, None)
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            return NotImplemented
        returned = None
        try:
            returned = self._run(tuple(joined))
        finally:  # A call that fails may have written a part.
            if self._changed and returned is not NotImplemented and is_tensor(values[self._changed[0]]):
                sys.modules["torch"].autograd.graph.increment_version([values[i] for i in self._changed])
        if returned is NotImplemented:
            return NotImplemented
        results = results_of(returned)
        return (
            [with_block(*pair, block) for pair in zip(self._results, results, strict=True)]
            if block is not None
            else results
        )

    def _may_write(self, values: list[Any]) -> bool:
        """The core refuses what is not contiguous, so a tensor is the bytes that follow its first."""
        if isinstance(values[self._changed[0]], np.ndarray):
            return all(
                values[i].flags.writeable
                and not any(np.may_share_memory(values[i], values[j]) for j in self._tensors if j != i)
                for i in self._changed
            )
        starts = [values[j].data_ptr() for j in self._tensors]
        ends = [start + values[j].nbytes for start, j in zip(starts, self._tensors, strict=True)]
        for i in self._changed:
            first = values[i].data_ptr()
            last = first + values[i].nbytes
            if (
                first < last
                and len([0 for start, end in zip(starts, ends, strict=True) if start < last and first < end]) > 1
            ):
                return False
        return True

    def _joined(self, values: list[Any]) -> tuple[list[Any], tuple[int, ...] | None]:
        """With one axis for those under `...`, which it also gives."""
        joined, block = list(values), None
        for i, axes in self._blocks:
            x, start = values[i], axes.index(BLOCK)
            shape = tuple(x.shape)
            stop = len(shape) - (len(axes) - start - 1)
            if stop < start or block not in (None, shape[start:stop]):
                raise ValueError
            block = shape[start:stop]
            if len(block) != 1:
                if not (x.flags.c_contiguous if isinstance(x, np.ndarray) else x.is_contiguous()):
                    raise ValueError
                joined[i] = x.reshape((*shape[:start], math.prod(block), *shape[stop:]))
        return joined, block
