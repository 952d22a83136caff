"""Hears from the core about the calls that are profiled, and passes that on to each open profile and to PyTorch.

The core times a CPU's kernels itself, and reports once a call has ended. Python hears of single launches only to put
events around those on a GPU, or to show them to `torch.profiler`.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shapescript.runtime import _core
from shapescript.runtime.errors import Json
from shapescript.runtime.profiling.records import (
    EntryName,
    EntryRecord,
    KernelName,
    KernelRecord,
    Place,
    Records,
    python_lines,
)

_OLD_FILE = "an earlier release built this file, and did not list its kernels, so these are all of them"


class _Span(NamedTuple):
    """Two events on a GPU. The time between them belongs to some records, once the GPU has come that far."""

    start: Any
    end: Any
    records: Sequence[KernelRecord | EntryRecord]


_lock = threading.RLock()
_open: list[Records] = []
_spans: deque[_Span] = deque()


def start(records: Records) -> None:
    with _lock:
        _open.append(records)
        _core.set_profiling(True)


def stop(records: Records) -> None:
    with _lock:
        _open.remove(records)
        _core.set_profiling(bool(_open))
        _collect(waits=True)


def _collect(waits: bool) -> None:
    while _spans and (waits or _spans[0].end.query()):
        span = _spans.popleft()
        span.end.synchronize()
        seconds = span.start.elapsed_time(span.end) / 1000
        for record in span.records:
            record.seconds += seconds


def record_event(device: str) -> Any:
    """Puts an event on PyTorch's current stream, which is the one that kernels run on. It does not wait."""
    import torch

    event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    event.record(torch.cuda.current_stream(device))
    return event


class EntryObserver:
    """Names the kernels of one entry. `where` is its function's position, and `is_on_gpu` asks for events."""

    def __init__(
        self, name: EntryName, where: str, workloads: Sequence[Json], sources: Mapping[str, str], is_on_gpu: bool
    ) -> None:
        self.name, self.sources, self.is_on_gpu = name, sources, is_on_gpu
        self._where, self._workloads = where, workloads

    @functools.cached_property
    def kernels(self) -> dict[int, KernelName]:
        """Number -1 stands for all the launches of code that announces no kernels."""
        lines = {path: text.split("\n") for path, text in self.sources.items()}
        path, line, _ = self._where.rsplit(":", 2)
        own = [[path, int(line), 1.0]]

        def named(number: int, described: Json) -> KernelName:
            places = tuple(Place(*place) for place in described["places"] or own)
            callers = tuple(Place(*place) for place in described.get("callers", ()))
            origins = python_lines((*places, *callers), lines)
            return KernelName(self.name, number, places, callers, origins, described["reason"])

        listed = [{"places": own, "reason": _OLD_FILE}, *self._workloads]
        return {number: named(number, described) for number, described in enumerate(listed, -1)}

    def __call__(self) -> CallObserver:
        return CallObserver(self)


class CallObserver:
    """The core asks for one of these for each call that is profiled. It is dropped if the call fails."""

    def __init__(self, entry: EntryObserver) -> None:
        torch = sys.modules.get("torch")
        self._entry, self._takes_events = entry, entry.is_on_gpu and bool(_open)
        self._new_range: Callable[[str], Any] | None = None
        if torch and torch.autograd.profiler._is_profiler_enabled:
            self._new_range = torch._C._profiler._RecordFunctionFast
        self._events: list[tuple[int, Any, Any]] = []  # each launch's kernel, and the events around it
        self.sees_launches = self._takes_events or self._new_range is not None

    def before_launch(self, kernel: int) -> None:
        if self._new_range:
            self._range = self._new_range(str(self._entry.kernels[kernel]))
            self._range.__enter__()
        if self._takes_events:
            self._launch = kernel, record_event(self._entry.name.device)

    def after_launch(self) -> None:
        if self._takes_events:
            self._events.append((*self._launch, record_event(self._entry.name.device)))
        if self._new_range:
            self._range.__exit__(None, None, None)

    def finish(
        self, seconds: float, rows: Sequence[tuple[int, int, float, float, float]], held: Mapping[int, int]
    ) -> None:
        """A row has a kernel's number, calls, seconds, flops and bytes. `held` has each one's memory at the peak."""
        entry, is_timed = self._entry, not self._entry.is_on_gpu  # On a GPU, the host's clock sees only the queueing.
        with _lock:
            for records in _open:
                records.sources.update(entry.sources)
                whole = records.entries.setdefault(entry.name, EntryRecord())
                whole.calls, whole.seconds = whole.calls + 1, whole.seconds + seconds * is_timed
                if sum(held.values()) > sum(whole.held.values()):
                    whole.held = {entry.kernels[number]: count for number, count in held.items()}
                for number, calls, own_seconds, flops, moved in rows:
                    record = records.kernels.setdefault(entry.kernels[number], KernelRecord())
                    record.calls, record.seconds = record.calls + calls, record.seconds + own_seconds * is_timed
                    record.flops, record.bytes = record.flops + flops, record.bytes + moved
            for number, began, ended in self._events:
                _spans.append(_Span(began, ended, [records.kernels[entry.kernels[number]] for records in _open]))
            if self._events:
                _spans.append(_Span(self._events[0][1], self._events[-1][2], [x.entries[entry.name] for x in _open]))
            _collect(waits=False)
