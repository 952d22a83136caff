"""Lets Linux's `perf` name our kernels. It reads symbols from files, and code is otherwise loaded from memory."""

from __future__ import annotations

import functools
import hashlib
import os
import tempfile
from pathlib import Path

from shapescript.runtime.atomic import write_whole


@functools.cache
def _folder() -> Path:
    """It outlives the process, as `perf report` runs afterwards."""
    return Path(tempfile.mkdtemp(prefix="shapescript-perf-"))


def file_for(library: bytes) -> str:
    """Writes a library to a file and gives its path, if `perf` may be watching. Otherwise the path is empty."""
    # `perf` sets PERF_BUILDID_DIR for the command that it starts.
    if os.environ.get("SHAPESCRIPT_PERF", "1" if "PERF_BUILDID_DIR" in os.environ else "0") in ("", "0"):
        return ""
    if not (path := _folder() / f"shapescript-{hashlib.sha256(library).hexdigest()[:16]}.so").exists():
        write_whole(path, library)
    return str(path)
