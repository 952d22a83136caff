"""ShapeScript: a tensor language with named, proved shapes, compiled to fused kernels for PyTorch."""

from shapescript.api import compile, init_weights, install, load, load_metadata, load_weights, save_weights, synchronize
from shapescript.frontend.diagnostics import CompileError
from shapescript.runtime.errors import ArtifactError, DeviceError, DomainError, DTypeError, ShapeError

__all__ = [
    "ArtifactError",
    "CompileError",
    "DTypeError",
    "DeviceError",
    "DomainError",
    "ShapeError",
    "compile",
    "init_weights",
    "install",
    "load",
    "load_metadata",
    "load_weights",
    "save_weights",
    "synchronize",
]


def load_ipython_extension(shell: object) -> None:
    """`%load_ext shapescript`"""
    from shapescript.editor.notebook import register

    register(shell)
