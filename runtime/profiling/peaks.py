"""Measures the most that a device can do, for a kernel's rates to stand beside."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_ROUNDS = 5
_READ_ELEMENTS = 1 << 26  # As f32 this is 256 MiB, which is more than a cache holds.


class Peaks(NamedTuple):
    flops: float  # a second, in a large f32 matrix product
    bytes: float  # a second, in reading a large tensor once


def _least_seconds(work: Callable[[], Any]) -> float:
    """`work` gives a number. Asking for its value waits for a GPU."""

    def seconds() -> float:
        start = time.perf_counter()
        float(work())
        return time.perf_counter() - start

    return min(seconds() for _ in range(_ROUNDS))


@functools.cache
def _measured(device: str, threads: int) -> Peaks:
    """It uses PyTorch if `threads`, which is PyTorch's setting, is above 0. Otherwise it uses NumPy."""
    ones: Callable[..., Any] = functools.partial(np.ones, dtype=np.float32)
    if threads:
        import torch

        ones = functools.partial(torch.ones, dtype=torch.float32, device=device)
    side = 1024 if device == "cpu" else 8192
    square, long = ones((side, side)), ones(_READ_ELEMENTS * (1 if device == "cpu" else 4))
    product, read = _least_seconds(lambda: (square @ square)[0, 0]), _least_seconds(lambda: long @ long)
    return Peaks(2 * side**3 / product, long.nbytes / read)


def peaks_of(device: str) -> Peaks:
    if (torch := sys.modules.get("torch")) is None:
        return _measured(device, 0)
    with torch.autocast(torch.device(device).type, enabled=False):
        return _measured(device, torch.get_num_threads())
