"""The one MLIR context of the process."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from torch_mlir import ir
from torch_mlir._mlir_libs import _mlir

from shapescript.dialect.ops import SS
from shapescript.dialect.recursion import deep_recursion

# The bindings keep one registry of Python-defined ops for the process, so there is one context.
_lock = threading.RLock()
_DIALECTS = ("arith", "cf", "func", "irdl", "linalg", "llvm", "math", "scf", "tensor", "ub", "vector")


def _count_as_imported(dialect: str) -> None:
    """The bindings import a dialect's module when they meet one of its ops, and try again each time that this fails."""
    if (name := f"torch_mlir.dialects.{dialect}") not in sys.modules:
        sys.modules[name] = ModuleType(name)
        _mlir.globals._check_dialect_module_loaded(dialect)
        del sys.modules[name]


@functools.cache
def _context() -> ir.Context:
    # Ours has no module, and the others' only build ops, which `create` does here.
    for dialect in ("ss", "kernel", "linalg", "math", "vector", "stablehlo", "vhlo"):
        _count_as_imported(dialect)
    context = ir.Context(load_on_create_dialects=_DIALECTS)
    context.enable_multithreading(False)  # Python verifiers would deadlock on MLIR's own threads.
    context.allow_unregistered_dialects = True  # `lowering/kernel/ops.py` says why its ops are not registered.
    with context, ir.Location.unknown():
        SS.load()
    return context


@contextmanager
def session() -> Iterator[None]:
    """Everything that touches IR runs inside one of these."""
    with _lock, deep_recursion(), _context(), ir.Location.unknown():
        yield
