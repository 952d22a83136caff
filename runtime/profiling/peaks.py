"""Measures the most that a device can do, for a kernel's rates to stand beside."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shapescript.runtime import _core

_ROUNDS = 5
_READ_BYTES = 512 << 20  # This is more than a cache holds.
_GPU_SIDE = 8192  # of the matrices whose product a GPU is timed on


class Peaks(NamedTuple):
    flops: float  # a second, in f32
    bytes: float  # a second, in reading a large tensor once


def _best_rate(work: Callable[[], float]) -> float:
    """`work` gives how much it has done."""

    def rate() -> float:
        start = time.perf_counter()
        return work() / (time.perf_counter() - start)

    return max(rate() for _ in range(_ROUNDS))


@functools.cache
def _cpu_peaks(threads: int) -> Peaks:
    memory = np.ones(_READ_BYTES // 4, np.float32)

    def read() -> float:
        _core.read_through(memory.ctypes.data, memory.nbytes, threads)
        return memory.nbytes

    return Peaks(_best_rate(lambda: _core.multiply_and_add(threads)), _best_rate(read))


@functools.cache
def _gpu_peaks(device: str) -> Peaks:
    """It times PyTorch's own matrix product and sum."""
    import torch

    def once_done(result: torch.Tensor, amount: float) -> float:
        result.item()  # This waits for the GPU.
        return amount

    square, long = (torch.ones(n, dtype=torch.float32, device=device) for n in ([_GPU_SIDE] * 2, [_READ_BYTES // 2]))
    with torch.autocast("cuda", enabled=False):
        flops = _best_rate(lambda: once_done((square @ square)[0, 0], 2 * _GPU_SIDE**3))
        return Peaks(flops, _best_rate(lambda: once_done(long.sum(), long.nbytes)))


def peaks_of(device: str) -> Peaks:
    torch = sys.modules.get("torch")
    return _cpu_peaks(torch.get_num_threads() if torch else 0) if device == "cpu" else _gpu_peaks(device)
