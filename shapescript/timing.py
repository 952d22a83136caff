"""Times calls and compares their results, for `shapescript bench`, `tune` and `doctor`."""

from __future__ import annotations

import contextlib
import ctypes
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shapescript.runtime.values import StructValue

_CYCLES_A_SECOND = 3e9  # more than any GPU has


def keep_freed_memory() -> None:
    """Has `malloc` keep what is freed. Page faults on its temporaries would make eager PyTorch look far slower."""
    trim_threshold, mmap_max = -1, -4
    with contextlib.suppress(AttributeError):  # Only glibc has `mallopt`.
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def compare_speed(calls: Sequence[Callable[[], object]], rounds: int = 7) -> list[float]:
    """Each call's median time in seconds. They take turns, so a busy moment slows all alike."""

    def burst(call: Callable[[], object]) -> float:
        time.sleep(0.05)  # The last call's threads stop spinning.
        return cpu_seconds(call)

    keep_freed_memory()
    return [
        statistics.median(column)
        for column in zip(*([burst(call) for call in calls] for _ in range(rounds)), strict=True)
    ]


def gpu_seconds(call: Callable[[], object]) -> float:
    """The time that a call keeps the current GPU busy. It is held up at first, so that it never waits for the host."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    call()
    torch.cuda.synchronize()
    began = time.perf_counter()
    call()
    queued = time.perf_counter() - began
    torch.cuda.synchronize()
    count = min(max(int(1e-3 / (time.perf_counter() - began)), 1), 20)
    torch.cuda._sleep(int(queued * count * _CYCLES_A_SECOND))  # type: ignore[no-untyped-call]
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000 / count


def cpu_seconds(call: Callable[[], object], patience: float = 0.1) -> float:
    """The median of as many calls as `patience` has time for, and of at least three."""
    times, end = list[float](), time.perf_counter() + patience
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def difference(got: Any, want: Any) -> float:
    """The largest relative error among the results, as a share of what their dtype allows."""
    if isinstance(want, tuple | StructValue):
        pairs = zip(*(vars(x).values() if isinstance(x, StructValue) else x for x in (got, want)), strict=True)
        return max((difference(a, b) for a, b in pairs), default=0.0)
    if want is None:
        return 0.0
    a, b = torch.as_tensor(got).detach(), torch.as_tensor(want).detach()
    if a.shape != b.shape or not torch.equal(a.isfinite(), b.isfinite()):
        return torch.inf
    if not b.is_floating_point():  # A near tie may fall either way.
        return float((a != b).sum()) / max(b.numel(), 1) / 1e-3
    allowed = max(1e-4, 4 * torch.finfo(b.dtype).eps)
    a, b = (x.double().nan_to_num(0, 0, 0) for x in (a, b))
    return float((a - b).norm() / b.norm().clamp(min=1e-30)) / allowed


def show_time(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
