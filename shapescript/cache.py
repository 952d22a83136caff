"""Keeps compiled functions between runs, as `.ssx` files. A cache that cannot be used only costs time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import json
import os
from collections.abc import Callable
from pathlib import Path

import platformdirs

from shapescript.runtime import abi, artifact
from shapescript.runtime.compiled import Compiled
from shapescript.runtime.errors import ArtifactError
from shapescript.runtime.settings import Checks


def folder() -> Path:
    return Path(os.environ.get("SHAPESCRIPT_CACHE") or platformdirs.user_cache_dir("shapescript"))


@functools.cache
def _compiler_digest() -> str:
    """Of the compiler's own code, so that no change to it can meet a stale entry."""
    digest = hashlib.sha256()
    for package in ("frontend", "dialect", "lowering"):
        root = Path(str(importlib.import_module(f"shapescript.{package}").__file__)).parent
        for path in sorted(root.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def remember(inputs: object, key: artifact.Key, build: Callable[[], Compiled]) -> Compiled:
    """`inputs` is everything that the code depends on besides `key`, as JSON."""
    identity = json.dumps([inputs, key, _compiler_digest(), artifact.FORMAT, abi.VERSION], sort_keys=True)
    path = folder() / f"{hashlib.sha256(identity.encode()).hexdigest()}.ssx"
    with contextlib.suppress(OSError, ArtifactError, KeyError):
        return artifact.read(path).code[key]
    code = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        artifact.write(artifact.Artifact({}, Checks(), {key: code}), path)
    return code
