"""Turns PyTorch's graphs into ShapeScript source, which is then compiled like any other.

`rules/` says how each ATen operator is written, and `decompositions.py` has PyTorch break the others down.
`backend.py` is the way in from `torch.compile`, and `exported.py` the way in from `torch.export`.
Importing this file loads neither PyTorch nor the compiler.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shapescript.importer.exported import ImportedModel


def from_torch(
    model: Any, args: Sequence[Any] = (), dynamic_shapes: Any = None, *, kwargs: Mapping[str, Any] | None = None
) -> ImportedModel:
    """Writes a `torch.nn.Module` as ShapeScript. The result is called as the model is, and has `source` and `save`.

    `args`, `kwargs` and `dynamic_shapes` are an example call and its sizes that vary, as `torch.export` takes them.
    """
    from shapescript.importer.exported import import_module

    return import_module(model, args, dynamic_shapes, kwargs)
