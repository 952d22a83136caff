"""Where `torch.compile` stops reading our Python. Only a call that it is tracing imports this, which is slow to do."""

from __future__ import annotations

from typing import Any

import torch

from shapescript.runtime.pytorch import operators


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call(key: str, *leaves: Any) -> tuple[Any, ...]:
    function = operators.find(key)
    return tuple(operators.route(function, function._from_leaves(leaves), is_watched=True))
