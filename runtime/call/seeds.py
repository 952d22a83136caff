"""Draws the seed that a function with random numbers takes as its hidden last argument.

The seed is a tensor on the call's device, and comes from PyTorch's generator for that device. So `torch.manual_seed`
decides it, checkpointing draws it again, and each replay of a CUDA graph gets a new one. A call on NumPy's arrays
draws from a generator of ours instead, as it may not import PyTorch.
"""

from __future__ import annotations

import itertools
import operator
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shapescript.runtime.call.libraries import is_tensor, wants_arrays

_GOLDEN_GAMMA, _ALL_BITS = 0x9E3779B97F4A7C15, 2**64 - 1
_LIMIT = 2**63 - 1  # `torch.randint` cannot span all 64 bits, so seeds have 63.


class _ArrayGenerator:
    """SplitMix64, which the C library uses too. Each step of `itertools.count` is atomic, so threads need no lock."""

    def __init__(self) -> None:
        self._states: Iterator[int] | None = None

    def seed(self, seed: int) -> None:
        self._states = itertools.count(seed + _GOLDEN_GAMMA, _GOLDEN_GAMMA)

    def draw(self) -> int:
        if self._states is None:  # Until it is seeded it has no state, which forked processes would share.
            return int.from_bytes(os.urandom(8)) >> 1
        bits = next(self._states) & _ALL_BITS
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _ALL_BITS
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _ALL_BITS
        return (bits ^ bits >> 31) >> 1


_for_arrays = _ArrayGenerator()


def manual_seed(seed: int) -> None:
    if isinstance(seed, bool) or not hasattr(seed, "__index__"):
        raise TypeError(f"`manual_seed` takes an int, not {type(seed).__name__}")
    _for_arrays.seed(operator.index(seed))


def draw(leaves: Sequence[Any], devices: Sequence[str]) -> Any:
    """`leaves` are the call's other arguments. If none is a tensor, it runs on the CPU if that is among `devices`."""
    for leaf in leaves:
        if is_tensor(leaf):
            return sys.modules["torch"].randint(_LIMIT, (), device=leaf.device)
    if "cpu" in devices and wants_arrays(leaves):
        return np.array(_for_arrays.draw(), np.int64)
    import torch

    return torch.randint(_LIMIT, (), device="cpu" if "cpu" in devices else "cuda")
