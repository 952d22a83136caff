"""Checks a program's source, unless the cache knows its interface. Importing the checker is most of a warm start."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from shapescript import cache
from shapescript.frontend.search import search_from
from shapescript.frontend.source import Source
from shapescript.runtime.errors import Json
from shapescript.runtime.settings import Checks
from shapescript.runtime.ssx.artifact import Artifact

if TYPE_CHECKING:
    from shapescript.frontend.program import Module


class _HashedFile(io.BufferedReader):
    """Hashes the very bytes that were checked, as the file may change at any time."""

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self.digest = hashlib.sha256(data).hexdigest()
        return data


def _is_unchanged(path: str, digest: str) -> bool:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):  # Reading a pipe would use it up.
            with open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest() == digest
    return False


def _finds_the_same(source: Path, imports: Json) -> bool:
    """A new file, or another search path, can change what an import means."""
    search = search_from(source.parent)
    return all(
        str(next(filter(os.path.exists, search(importer, name)), None)) == path
        for importer, found in imports.items()
        for name, path in found.items()
    )


def _check_again(source: Path, define: Mapping[str, object], files: Json, imports: Json) -> Module:
    """Checks the text that was loaded, whatever the files hold by now."""
    from shapescript.frontend import program

    def read(path: str | Path) -> Source:
        return Source(str(path), files[str(path)]["text"])

    return program.check(source, define, read, lambda importer, name: iter([Path(imports[importer][name])])).main


def open_program(source: Source | Path, define: Mapping[str, object]) -> tuple[Json, Callable[[], Module]]:
    """Gives the interface, and a way to get the checked program. Raises if that has errors."""
    inputs = ["interface", str(source), {name: str(value) for name, value in define.items()}]
    if isinstance(source, Path) and (found := cache.find(inputs)):
        files, imports = found.interface["files"], found.interface["imports"]
        if all(_is_unchanged(path, file["digest"]) for path, file in files.items()) and _finds_the_same(
            source, imports
        ):
            return found.interface["module"], functools.cache(lambda: _check_again(source, define, files, imports))

    from shapescript.frontend import program
    from shapescript.frontend.emit.interface import describe_module
    from shapescript.frontend.syntax import reading

    def read(path: str | Path) -> Source:
        with _HashedFile(io.FileIO(path)) as file:
            text = reading.read_stream(str(path), file)
        files[str(path)] = {"text": text.text, "digest": file.digest}
        return text

    files = {}
    checked = program.check(source, define, read)
    interface = describe_module(checked.main)
    for warning in checked.diagnostics:
        warnings.warn(f"\n{warning}", stacklevel=5)
    if isinstance(source, Path) and not checked.diagnostics:  # A warning is to be given every time.
        imports = {
            module.source.file: {name: other.source.file for name, other in module.imports.items()}
            for module in checked.modules.values()
        }
        cache.keep(inputs, Artifact({"module": interface, "files": files, "imports": imports}, Checks(), {}))
    return interface, lambda: checked.main
