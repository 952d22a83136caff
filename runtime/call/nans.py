"""Keeps the NaNs that one call's ops have made, and words the error for the first that matters.

`dialect/autodiff/nan_tracing.py` makes the code that reports them.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from shapescript.runtime.errors import Json, raise_at


def detects_anomalies() -> bool:
    """Whether the call is under `torch.autograd.detect_anomaly`."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled())


class _Event(NamedTuple):
    """The NaNs that one op made at one time."""

    described: Json
    shape: tuple[int, ...]
    positions: Any  # in row-major order
    ranges: list[tuple[Any, Any]]  # For each operand, the least and the greatest value that each position read.
    steps: list[int]


def _ranges(operand: Any, follows: Sequence[int], is_new: Any) -> tuple[Any, Any]:
    summed, kept = tuple(i for i, axis in enumerate(follows) if axis < 0), [axis for axis in follows if axis >= 0]

    def at_new(extreme: Any) -> Any:
        others = [axis for axis in range(is_new.ndim) if axis not in kept]
        return np.broadcast_to(np.expand_dims(extreme.transpose(np.argsort(kept)), others), is_new.shape)[is_new]

    if not np.size(operand):  # A scatter of no rows makes no NaN of its own, but its other operand is listed too.
        return (np.zeros(int(is_new.sum())),) * 2
    return at_new(np.fmin.reduce(np.asarray(operand), summed)), at_new(np.fmax.reduce(np.asarray(operand), summed))


def _line(where: str) -> str:
    return PurePath(where.rpartition(":")[0]).name


def _message(event: _Event, position: int) -> str:
    described, at = event.described, int(np.searchsorted(event.positions, position))
    ranges = ((low[at], high[at]) for low, high in event.ranges)
    operands = (str(low) if low == high else f"values in [{low!s}, {high!s}]" for low, high in ranges)
    index = zip(described["axes"], np.unravel_index(position, event.shape), strict=True)
    places = [f"{name}={i}" if name else str(i) for name, i in index if name is not None]
    lines = map(_line, described["loops"])
    parts = [f"the first NaN is made by {described['words']} of {' and '.join(operands)}"]
    parts += [f"at [{', '.join(places)}]"] * bool(places)
    parts += [f"called at {_line(where)}" for where in described["callers"]]
    parts += reversed([f"in step {step} of the loop at {line}" for step, line in zip(event.steps, lines, strict=True)])
    return ", ".join(parts + ["in the backward pass"] * described["is_backward"])


class NanLog(threading.local):
    """Each thread has its own events, as each may be in a call."""

    def __init__(self) -> None:
        self._events: list[_Event] = []

    def note(self, described: Json, values: Iterator[Any]) -> int:
        """Takes where an op has made a NaN, its operands and the steps of its loops. Gives the event's number."""
        is_new = np.asarray(next(values))
        if not is_new.any():
            return 0  # Nothing will carry this number.
        ranges = [_ranges(next(values), follows, is_new) for follows in described["follows"]]
        self._events.append(_Event(described, is_new.shape, np.flatnonzero(is_new), ranges, list(values)))
        return len(self._events) - 1

    def judge(self, described: Json, key: int) -> None:
        """Raises the error if `key` is that of a NaN which an op has made."""
        events = self._events
        if key > 1 or described["is_last"]:
            self._events = []
        if key > 1:
            number, position = divmod(described["first_key"] - key, 1 << described["position_bits"])
            raise_at(FloatingPointError, events[number].described["where"], _message(events[number], position))
