"""ShapeScript: a tensor language with named, proved shapes, compiled to fused kernels for PyTorch."""

import importlib.util
import sys

# In a clone's root, Python finds this folder before the installed package, and this has no compiled core.
if importlib.util.find_spec("shapescript.runtime._core") is None:
    import pkgutil

    del sys.modules["shapescript.runtime"]
    __path__ = pkgutil.extend_path(__path__, __name__)[1:]
    if not __path__:
        raise ModuleNotFoundError("ShapeScript is not installed; run `pip install .` in its clone", name=__name__)

from shapescript.api import (
    compile,
    freeze,
    init_weights,
    install,
    load,
    load_metadata,
    load_weights,
    manual_seed,
    profile,
    quantize,
    save_weights,
    synchronize,
    to_jax,
)
from shapescript.frontend.diagnostics import CompileError
from shapescript.importer import from_torch
from shapescript.importer.errors import FallbackWarning, UnsupportedError
from shapescript.runtime.errors import ArtifactError, DeviceError, DomainError, DTypeError, ShapeError

__all__ = [
    "ArtifactError",
    "CompileError",
    "DTypeError",
    "DeviceError",
    "DomainError",
    "FallbackWarning",
    "ShapeError",
    "UnsupportedError",
    "compile",
    "freeze",
    "from_torch",
    "init_weights",
    "install",
    "load",
    "load_metadata",
    "load_weights",
    "manual_seed",
    "profile",
    "quantize",
    "save_weights",
    "synchronize",
    "to_jax",
]


def load_ipython_extension(shell: object) -> None:
    """`%load_ext shapescript`"""
    from shapescript.editor.notebook import register

    register(shell)
