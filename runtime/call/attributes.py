"""A module's dims, constants, dtypes and structs, as Python values."""

from __future__ import annotations

from typing import Any

from shapescript.runtime.call.libraries import torch_library
from shapescript.runtime.values import StructFactory


def attribute_kind(described: Any) -> str:
    """Gives "number", "struct" or "dtype" for one of the `values` of a manifest."""
    return str(described["kind"]) if isinstance(described, dict) else "number"


def attribute(described: Any) -> Any:
    """Only a dtype imports PyTorch."""
    match attribute_kind(described):
        case "struct":
            return StructFactory(described)
        case "dtype":
            return torch_library().TORCH_DTYPES[described["dtype"]]
    return described
