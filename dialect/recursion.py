"""Lends the compiler a deeper stack than Python's default, as a long pipeline is a deep tree."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_FRAMES = 20_000  # enough for any program within the language's limits
_lock = threading.Lock()
_users = _before = 0


@contextmanager
def deep_recursion() -> Iterator[None]:
    """The limit belongs to the whole process, so the last thread to leave puts it back."""
    global _users, _before
    with _lock:
        if not _users:
            _before = sys.getrecursionlimit()
            sys.setrecursionlimit(max(_before, _FRAMES))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                sys.setrecursionlimit(_before)
