"""Chooses how PyTorch breaks down the operators that have no rule, while it traces."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table

from shapescript.importer.rules import find_rule

aten = torch.ops.aten
Table = dict[Any, Callable[..., Any]]


def _is_worth_decomposing(operator: Any) -> bool:
    """PyTorch writes many special functions as a primitive of the same name, which is no nearer to a rule."""
    return (
        isinstance(operator, torch._ops.OpOverload)
        and operator.namespace == "aten"
        and not operator._schema.is_mutable
        and not hasattr(torch.ops.prims, operator._opname.removeprefix("special_"))
    )


@functools.cache
def table() -> Table:
    """PyTorch's decompositions to Core ATen, and its others for the long tail."""
    found = {op: function for op, function in decomposition_table.items() if _is_worth_decomposing(op)}
    found |= dict(core_aten_decompositions().items())
    return {op: function for op, function in found.items() if not find_rule(op)}
