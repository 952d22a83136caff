"""Finds a struct's keys among a checkpoint's, which may be renamed, and may all have one prefix."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from shapescript.runtime.errors import Json
from shapescript.runtime.values import members
from shapescript.runtime.weights.files import Entry

Renaming = Callable[[str], str] | Mapping[str, str]
_WIDEST_GAP = 256  # A renaming can only be probed. Elements after a gap must be seen, for the gap to be reported.


def first_keys(type_: Json, key: str = "") -> Iterator[str]:
    """The dotted keys of a value's leaves, with only the first element of each list."""
    if type_["kind"] not in ("struct", "list", "tuple"):
        yield key
        return
    parts = [type_["element"]] if type_["kind"] == "list" else members(type_)
    for step, part in zip(type_.get("fields", range(len(parts))), parts, strict=True):
        yield from first_keys(part, f"{key}.{step}" if key else str(step))


@dataclass(frozen=True)
class Lookup:
    entries: Mapping[str, Entry]
    renaming: Renaming | None
    prefix: str = ""

    def theirs(self, key: str) -> str:
        renaming = {} if self.renaming is None else self.renaming
        name = renaming.get(key, key) if isinstance(renaming, Mapping) else renaming(key)
        if not isinstance(name, str):
            raise TypeError(f"`keys` should give the file's key for `{key}` as a str, got {type(name).__name__}")
        return self.prefix + name

    def find(self, key: str) -> Entry | None:
        return self.entries.get(self.theirs(key))

    def label(self, key: str) -> str:
        """For messages."""
        return f"`{key}`" if self.theirs(key) == key else f"`{key}`, as `{self.theirs(key)}`,"

    def length(self, type_: Json, key: str) -> int:
        """How many elements of a list have keys."""
        if self.renaming is None:
            start = f"{self.prefix}{key}."
            steps = {name[len(start) :].partition(".")[0] for name in self.entries if name.startswith(start)}
            return sum(step.isdecimal() for step in steps)
        return sum(self._has(type_["element"], f"{key}.{i}") for i in range(len(self.entries) + _WIDEST_GAP))

    def _has(self, type_: Json, key: str) -> bool:
        try:
            return any(map(self.find, first_keys(type_, key)))
        except LookupError:  # A function that reads a table need not know the elements past the end.
            return False

    def prefixes(self, type_: Json) -> list[str]:
        """Those under which the checkpoint has any of the struct's keys."""
        wanted = {self.theirs(key) for key in first_keys(type_)}
        cuts = ((name, i + 1) for name in self.entries for i, letter in enumerate(name) if letter == ".")
        return sorted({name[:cut] for name, cut in cuts if name[cut:] in wanted})
