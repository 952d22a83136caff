"""What a profile has measured so far, for each function and each of its kernels."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple

_PYTHON_LINE = re.compile(r"[\w.-]+\.py:\d+")


class Place(NamedTuple):
    """A line of a kernel, with its estimated share of that kernel's work."""

    path: str
    line: int
    share: float

    def __str__(self) -> str:
        return f"{PurePath(self.path).name}:{self.line}"


class EntryName(NamedTuple):
    function: str
    role: str  # "inference", "forward", "backward" or "transformed"
    device: str


class KernelName(NamedTuple):
    """What is known of a kernel before it runs."""

    entry: EntryName
    number: int
    places: tuple[Place, ...]
    callers: tuple[Place, ...]  # the calls through which its lines were reached
    python_lines: tuple[str, ...]
    reason: str

    @property
    def lines(self) -> list[str]:
        return list(dict.fromkeys(map(str, self.places)))

    def __str__(self) -> str:
        """The name of its events in `torch.profiler`."""
        role = "" if self.entry.role in ("inference", "forward") else f" {self.entry.role}"
        origin = f" (from {', '.join(self.python_lines)})" if self.python_lines else ""
        return f"shapescript::{self.entry.function}{role} {', '.join(self.lines)}{origin}"


def python_lines(places: tuple[Place, ...], lines: Mapping[str, list[str]]) -> tuple[str, ...]:
    """A model that came from PyTorch has a comment on each line, with the `file.py:line` that it was made from."""
    texts = (text for place in places for text in lines.get(place.path, [])[place.line - 1 : place.line])
    return tuple(dict.fromkeys(found for text in texts for found in _PYTHON_LINE.findall(text.partition("#")[2])))


@dataclass
class KernelRecord:
    calls: int = 0
    seconds: float = 0
    flops: float = 0
    bytes: float = 0


@dataclass
class EntryRecord:
    calls: int = 0
    seconds: float = 0
    # The bytes that each kernel's results and scratch memory took, at the highest peak of any call.
    held: dict[KernelName, int] = field(default_factory=dict)


@dataclass(eq=False)
class Records:
    entries: dict[EntryName, EntryRecord] = field(default_factory=dict)
    kernels: dict[KernelName, KernelRecord] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
