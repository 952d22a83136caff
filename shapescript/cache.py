"""Keeps compiled functions between runs, as `.ssx` files. A cache that cannot be used only costs time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import json
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

import platformdirs

from shapescript.runtime import abi
from shapescript.runtime.atomic import DRAFT
from shapescript.runtime.errors import ArtifactError
from shapescript.runtime.settings import Checks
from shapescript.runtime.ssx import artifact
from shapescript.runtime.ssx.compiled import Compiled

MOST_BYTES = 512 * 2**20
_ENTRY = re.compile(r"[0-9a-f]{64}\.ssx")
_ABANDONED_SECONDS = 3600


def folder() -> Path:
    return Path(os.environ.get("SHAPESCRIPT_CACHE") or platformdirs.user_cache_dir("shapescript"))


@functools.cache
def _compiler_digest() -> str:
    """A digest of the compiler's own code. Every entry depends on it, so a changed compiler meets no stale one."""
    digest = hashlib.sha256(Path(__file__).with_name("compiler.py").read_bytes())
    for package in ("frontend", "dialect", "lowering"):
        root = Path(str(importlib.import_module(f"shapescript.{package}").__file__)).parent
        for path in sorted(root.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _trim(root: Path) -> None:
    """Deletes the entries that were used longest ago, and what killed writers left. Other files are not ours."""
    entries = []
    for path in root.iterdir():
        with contextlib.suppress(OSError):  # Another process may be trimming too.
            if _ENTRY.fullmatch(path.name):
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
            elif DRAFT.fullmatch(path.name) and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()
    kept = 0
    for _, size, path in sorted(entries, reverse=True):
        kept += size
        if kept > MOST_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()


def _path(inputs: object) -> Path:
    identity = json.dumps([inputs, _compiler_digest(), artifact.FORMAT, abi.VERSION], sort_keys=True)
    return folder() / f"{hashlib.sha256(identity.encode()).hexdigest()}.ssx"


def find(inputs: object) -> artifact.Artifact | None:
    """Gives the entry if there is one. `inputs` is everything that it depends on, as JSON."""
    found = None
    with contextlib.suppress(OSError, ArtifactError):
        found = artifact.read(path := _path(inputs))
        os.utime(path)
    return found


def keep(inputs: object, entry: artifact.Artifact) -> None:
    """Stores an entry. It takes no lock: processes that miss together each compile, and an entry appears whole."""
    path = _path(inputs)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        artifact.write(entry, path)
    with contextlib.suppress(OSError):
        _trim(path.parent)


def remember(inputs: object, key: artifact.Key, build: Callable[[], Compiled]) -> Compiled:
    """Gives the cached code, or builds and stores it. `inputs` is everything that it depends on besides `key`."""
    found = find([inputs, key])
    if found is None or key not in found.code:
        keep([inputs, key], found := artifact.Artifact({}, Checks(), {key: build()}))
    return found.code[key]
