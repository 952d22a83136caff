"""Finds a struct's keys among a checkpoint's, which may be renamed, and may all have one prefix."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from shapescript.runtime.ssx.specs import LeafSpec, ListSpec, Spec, StructSpec
from shapescript.runtime.weights.files import StoredTensor

Renaming = Callable[[str], str] | Mapping[str, str]
_WIDEST_GAP = 256  # A renaming can only be probed. Elements after a gap must be seen, for the gap to be reported.


def first_keys(spec: Spec, key: str = "") -> Iterator[str]:
    """The dotted keys of a value's leaves, with only the first element of each list."""
    if isinstance(spec, LeafSpec):
        yield key
        return
    parts = [spec.element] if isinstance(spec, ListSpec) else spec.members
    for step, part in zip(spec.fields if isinstance(spec, StructSpec) else range(len(parts)), parts, strict=True):
        yield from first_keys(part, f"{key}.{step}" if key else str(step))


@dataclass(frozen=True)
class Lookup:
    """Translates our keys into the checkpoint's: each is renamed, and then given the prefix."""

    entries: Mapping[str, StoredTensor]
    renaming: Renaming | None
    prefix: str = ""

    def theirs(self, key: str) -> str:
        renaming = {} if self.renaming is None else self.renaming
        name = renaming.get(key, key) if isinstance(renaming, Mapping) else renaming(key)
        if not isinstance(name, str):
            raise TypeError(f"`keys` should give the file's key for `{key}` as a str, got {type(name).__name__}")
        return self.prefix + name

    def find(self, key: str) -> StoredTensor | None:
        return self.entries.get(self.theirs(key))

    def label(self, key: str) -> str:
        """What a message calls a key."""
        return f"`{key}`" if self.theirs(key) == key else f"`{key}`, as `{self.theirs(key)}`,"

    def length(self, spec: ListSpec, key: str) -> int:
        """How many elements of a list have keys."""
        if self.renaming is None:
            start = f"{self.prefix}{key}."
            steps = {name[len(start) :].partition(".")[0] for name in self.entries if name.startswith(start)}
            return sum(step.isdecimal() for step in steps)
        return sum(self._has(spec.element, f"{key}.{i}") for i in range(len(self.entries) + _WIDEST_GAP))

    def _has(self, spec: Spec, key: str) -> bool:
        try:
            return any(map(self.find, first_keys(spec, key)))
        except LookupError:  # A function that reads a table need not know the elements past the end.
            return False

    def prefixes(self, spec: Spec) -> list[str]:
        """The prefixes under which the checkpoint has any of the struct's keys."""
        wanted = {self.theirs(key) for key in first_keys(spec)}
        cuts = ((name, i + 1) for name in self.entries for i, letter in enumerate(name) if letter == ".")
        return sorted({name[:cut] for name, cut in cuts if name[cut:] in wanted})
