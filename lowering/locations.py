"""Reads the source positions out of an op's location."""

from __future__ import annotations

from torch_mlir import ir


def source_lines(location: object) -> list[str]:
    """Gives `file:line` once for each line that a location mentions."""
    if isinstance(location, ir.FusedLoc):
        return list(dict.fromkeys(line for inner in location.locations for line in source_lines(inner)))
    if isinstance(location, ir.FileLineColLoc):
        return [f"{location.filename.rpartition('/')[2]}:{location.start_line}"]
    return []
