"""Chooses how PyTorch breaks down the operators that have no rule, while it traces."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table

from shapescript.importer.rules import find_rule

Tensor = torch.Tensor
aten = torch.ops.aten
Table = dict[Any, Callable[..., Any]]


def _addbmm(x: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


def _cdist(a: Tensor, b: Tensor, p: float, mode: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, dim=-1)  # type: ignore[no-any-return]


def _pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    return torch.linalg.vector_norm(x[first] - x[second], p, dim=-1)  # type: ignore[no-any-return]


def _embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scales: bool = False,
    mode: int = 0,
    is_sparse: bool = False,
    weights: Tensor | None = None,
    has_end: bool = False,
    padding: int | None = -1,
) -> Tensor:
    """Gives the bags alone. The modes are the sum, the mean and the maximum."""
    count, ids = offsets.shape[0] - has_end, ids.long()
    bags = torch.searchsorted(offsets.long(), torch.arange(ids.shape[0], device=ids.device), right=True) - 1
    rows = table[ids] if weights is None else table[ids] * weights[:, None]
    # One more bag takes the padding, and what follows the last offset.
    bags = bags if padding is None else torch.where(ids == padding, count, bags)
    result = table.new_zeros(count + 1, table.shape[1])
    how = ("sum", "mean", "amax")[mode]
    return result.scatter_reduce(0, bags[:, None].expand_as(rows), rows, how, include_self=False)[:count]


def _embedding_bag_forward(table: Tensor, ids: Tensor, offsets: Tensor, *options: Any) -> Any:
    """The other three results serve only PyTorch's own backward kernel, so this is for graphs that have none."""
    return _embedding_bag(table, ids, offsets, *options), *(offsets.new_zeros(0) for _ in range(3))


# PyTorch has no decompositions for these.
_OWN: Table = {
    aten.addbmm.default: _addbmm,
    aten._cdist_forward.default: _cdist,
    aten._pdist_forward.default: _pdist,
    aten._embedding_bag_forward_only.default: _embedding_bag_forward,
}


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
    found |= dict(core_aten_decompositions().items()) | _OWN
    return {op: function for op, function in found.items() if not find_rule(op)}
