"""Writes what a program's `print` shows. Every backend comes here, so they all print alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from shapescript.runtime.errors import Json


def _shown(described: Json, value: Any) -> str:
    if described["kind"] != "tensor":
        return str(value).lower() if isinstance(value, bool) else str(value)
    axes = (f"{name}={size}" if name else str(size) for name, size in zip(described["axes"], value.shape, strict=True))
    numbers = np.array2string(value, formatter={"bool": lambda x: str(x).lower()})
    return f"{described['dtype']}[{' '.join(axes)}]" + ("\n" if "\n" in numbers else " ") + numbers


def show(described: Json, values: Sequence[Any]) -> None:
    """`values` are numbers and NumPy arrays. NumPy's print options apply, so a large tensor is shown in part."""
    parts = list(map(_shown, described["values"], values))
    shown = ("\n" if any("\n" in part for part in parts) else ", ").join(parts)
    print(": ".join(filter(None, [described["label"], shown])), flush=True)
