"""The errors of compiling that are not the program's fault. Importing this loads no MLIR."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator


class ToolError(RuntimeError):
    """The linker, LLVM or Triton is missing, or has failed."""


class InternalError(RuntimeError):
    """The compiler has a fault."""


class Inexpressible(Exception):
    """A correct program does what StableHLO cannot. `frontend/diagnostics/inexpressible.py` words each `cause`."""

    def __init__(self, cause: str, where: str, names: Collection[str] = ()) -> None:
        self.cause, self.where, self.names = cause, where, names


@contextlib.contextmanager
def blamed(function: str, step: str) -> Iterator[None]:
    try:
        yield
    except (ToolError, InternalError, Inexpressible, OSError, MemoryError, ImportError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip()[:500]}"
        raise InternalError(
            f"the compiler's pass `{step}` failed on `{function}`, with {cause}\n"
            "This is a fault of ShapeScript's. Please report it to the maintainers, with this message, the .ss file and "
            'what `shapescript doctor` prints. Until it is mended, load the file with backend="torch".'
        ) from error
