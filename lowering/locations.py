"""Reads the source positions out of an op's location."""

from __future__ import annotations

import re

from torch_mlir import ir

from shapescript.dialect import mlir

_MOST_NAMED = 8  # lines in the name of one function


def _chains(location: object) -> list[list[tuple[str, int, int]]]:
    if isinstance(location, ir.FusedLoc):
        return [chain for inner in location.locations for chain in _chains(inner)]
    return [mlir.positions(location)] if isinstance(location, ir.Location) else []


def source_places(location: object) -> list[tuple[str, int]]:
    """Gives the file's path and the line's number once for each line that a location mentions, but for its callers."""
    return list(dict.fromkeys(place[:2] for chain in _chains(location) for place in chain[:1]))


def caller_places(location: object) -> list[tuple[str, int]]:
    """The same for the calls through which those lines were reached."""
    return list(dict.fromkeys(place[:2] for chain in _chains(location) for place in chain[1:]))


def source_lines(location: object) -> list[str]:
    """Gives `file:line` once for each line that a location mentions, with no folder."""
    return list(dict.fromkeys(f"{path.rpartition('/')[2]}:{line}" for path, line in source_places(location)))


def symbol_suffix(location: object) -> str:
    """Ends the name of a function in machine code, so that `perf` shows its lines, as in `.model.ss:3,4`."""
    files: dict[str, list[str]] = {}
    for file, _, line in (each.rpartition(":") for each in source_lines(location)[:_MOST_NAMED]):
        files.setdefault(re.sub(r"[^\w.]", "_", file, flags=re.ASCII), []).append(line)
    return "".join(f".{file}:{','.join(lines)}" for file, lines in files.items())
