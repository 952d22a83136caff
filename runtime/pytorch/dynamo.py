"""Where `torch.compile` stops reading our Python. Importing this is slow, so only a call that is being traced does."""

from __future__ import annotations

from typing import Any

import torch

from shapescript.runtime.pytorch import operators, routing


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call(key: str, *leaves: Any) -> tuple[Any, ...]:
    return tuple(routing.route(operators.find(key), leaves, is_watched=True))
