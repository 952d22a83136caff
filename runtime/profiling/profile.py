"""What `shapescript.profile` gives."""

from __future__ import annotations

import os
from collections import defaultdict
from pathlib import Path

from shapescript.runtime.atomic import write_whole
from shapescript.runtime.errors import Json
from shapescript.runtime.profiling import observer
from shapescript.runtime.profiling.page import page_of
from shapescript.runtime.profiling.peaks import peaks_of
from shapescript.runtime.profiling.records import EntryName, KernelName, KernelRecord, Records
from shapescript.runtime.profiling.table import table_of


def _entry_to_json(name: EntryName) -> Json:
    return {"function": name.function, "pass": name.role, "device": name.device}


class Profile:
    """Records every call of compiled code, on any thread, while its `with` block is open.

    If the block makes the same calls several times, `repeats` says how often, and the figures are for one time.
    """

    def __init__(self, repeats: int = 1) -> None:
        if not isinstance(repeats, int) or repeats < 1:
            raise ValueError(f"`repeats` must be a whole number from 1 up, not {repeats!r}")
        self._records, self._repeats, self._is_open = Records(), repeats, False

    def __enter__(self) -> Profile:
        if self._is_open:
            raise RuntimeError("this profile is open already")
        observer.start(self._records)
        self._is_open = True
        return self

    def __exit__(self, *_: object) -> None:
        self._is_open = False
        observer.stop(self._records)

    def _count(self, total: int) -> float:
        return total / self._repeats if total % self._repeats else total // self._repeats

    @property
    def seconds(self) -> float:
        """The time inside compiled code: the kernels, and the host program and the externs between them."""
        return sum(record.seconds for record in self._records.entries.values()) / self._repeats

    def _kernel_to_json(self, name: KernelName, record: KernelRecord, total: float) -> Json:
        return _entry_to_json(name.entry) | {
            "lines": name.lines,
            "callers": list(dict.fromkeys(map(str, name.callers))),
            "python_lines": list(name.python_lines),
            "calls": self._count(record.calls),
            "seconds": record.seconds / self._repeats,
            "share": record.seconds / total if total else 0.0,
            "flops": record.flops / self._repeats,
            "bytes": record.bytes / self._repeats,
            "gflops": record.flops / record.seconds / 1e9 if record.seconds else 0.0,
            "gbps": record.bytes / record.seconds / 1e9 if record.seconds else 0.0,
            "reason": name.reason,
        }

    @property
    def kernels(self) -> list[Json]:
        """The kernels that have run, with the slowest first."""
        records = sorted(self._records.kernels.items(), key=lambda pair: -pair[1].seconds)
        total = sum(record.seconds for _, record in records)
        return [self._kernel_to_json(name, record, total) for name, record in records]

    def _lines(self) -> list[Json]:
        """A kernel's time is shared among its lines by the compiler's estimate of their work."""
        lines = defaultdict[tuple[str, int], dict[str, float]](lambda: {"seconds": 0.0, "seconds_in_calls": 0.0})
        for name, record in self._records.kernels.items():
            for key, places in (("seconds", name.places), ("seconds_in_calls", name.callers)):
                for place in places:
                    lines[place.path, place.line][key] += record.seconds * place.share / self._repeats
        return [{"file": path, "line": line, **times} for (path, line), times in sorted(lines.items())]

    def to_json(self) -> Json:
        """The first use measures each device's peaks, which takes a moment."""
        entries = self._records.entries
        held = max((record.held for record in entries.values()), key=lambda x: sum(x.values()), default={})
        peaks = {device: peaks_of(device) for device in dict.fromkeys(name.device for name in entries)}
        return {
            "seconds": self.seconds,
            "functions": [
                _entry_to_json(name)
                | {"calls": self._count(x.calls), "seconds": x.seconds / self._repeats}
                | {"peak_bytes": sum(x.held.values())}
                for name, x in entries.items()
            ],
            "kernels": self.kernels,
            "lines": self._lines(),
            "peak_bytes": sum(held.values()),
            "memory": [{"lines": x.lines, "bytes": n} for x, n in sorted(held.items(), key=lambda pair: -pair[1])],
            "peaks": {device: {"gflops": x.flops / 1e9, "gbps": x.bytes / 1e9} for device, x in peaks.items()},
        }

    def __str__(self) -> str:
        return table_of(self.to_json())

    def to_html(self) -> str:
        return page_of(self.to_json(), self._records.sources)

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Writes a page that is one file, and needs no network."""
        write_whole(Path(path), self.to_html().encode(errors="backslashreplace"))
