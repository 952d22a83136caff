"""Reads the source positions out of an op's location."""

from __future__ import annotations

import re

from torch_mlir import ir

_MOST_NAMED = 8  # lines in the name of one function


def source_places(location: object) -> list[tuple[str, int]]:
    """Gives the file's path and the line's number once for each line that a location mentions."""
    if isinstance(location, ir.FusedLoc):
        return list(dict.fromkeys(place for inner in location.locations for place in source_places(inner)))
    return [(location.filename, location.start_line)] if isinstance(location, ir.FileLineColLoc) else []


def source_lines(location: object) -> list[str]:
    """Gives `file:line` once for each line that a location mentions, with no folder."""
    return list(dict.fromkeys(f"{path.rpartition('/')[2]}:{line}" for path, line in source_places(location)))


def symbol_suffix(location: object) -> str:
    """Ends the name of a function in machine code, so that `perf` shows its lines, as in `.model.ss:3,4`."""
    files: dict[str, list[str]] = {}
    for file, _, line in (each.rpartition(":") for each in source_lines(location)[:_MOST_NAMED]):
        files.setdefault(re.sub(r"[^\w.]", "_", file, flags=re.ASCII), []).append(line)
    return "".join(f".{file}:{','.join(lines)}" for file, lines in files.items())
