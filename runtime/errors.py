"""The errors that a call can raise, and how they come to show a `.ss` line in their traceback."""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Mapping
from types import CodeType
from typing import Any, NoReturn

Json = dict[str, Any]


class ShapeError(ValueError):
    """A tensor has the wrong shape, or a size is impossible."""


class DTypeError(ValueError):
    """An argument holds the wrong kind of values."""


class DeviceError(ValueError):
    """A tensor is on a device that the function cannot use."""


class DomainError(ValueError):
    """A value is outside the range that it must be in."""


class ArtifactError(ValueError):
    """A `.ssx` file is damaged, newer than this release, or has no code for this use."""


CHECK_ERRORS = {error.__name__: error for error in (ShapeError, DTypeError, DeviceError, DomainError)}
for _error in (*CHECK_ERRORS.values(), ArtifactError):
    _error.__module__ = "shapescript"


def register_sources(sources: Mapping[str, str]) -> None:
    """Lets a traceback show the text that was compiled, even if there is no such file."""
    for path, text in sources.items():
        linecache.cache[path] = (len(text), None, [line + "\n" for line in text.split("\n")], path)


@functools.lru_cache(maxsize=1024)
def _raising_code(where: str) -> CodeType:
    """Compiles a `raise` statement that claims to stand at that line of that file."""
    path, line, _ = where.rsplit(":", 2)
    statement = ast.parse("raise errors.pop()")
    for node in ast.walk(statement):
        node.__dict__.update(lineno=int(line), end_lineno=int(line), col_offset=-1, end_col_offset=-1)
    return compile(statement, path, "exec").replace(co_name="<shapescript>")


def raise_at(kind: type[Exception], where: str, message: str) -> NoReturn:
    """Raises an error whose traceback ends at `where`, which is the `file:line:column` of a `.ss` file."""
    exec(_raising_code(where), {"errors": [kind(f"{where}: {message}")]})
    raise AssertionError
