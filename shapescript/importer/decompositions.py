"""Chooses how PyTorch breaks down the operators that have no rule, while it traces."""

from __future__ import annotations

import functools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table

from shapescript.importer.rules import find_rule

Tensor = torch.Tensor
aten = torch.ops.aten
Table = dict[Any, Callable[..., Any]]
# By the time that a decomposition is applied, a graph may no longer write in place or hold a real tensor. These would.
_UNUSABLE = ("as_strided_scatter", "complex", "polar", "lift", "lift_fresh")


def _addbmm(x: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


def _distances(difference: Tensor, p: float) -> Tensor:
    """Points with no coordinates are at the distance 0 in every norm."""
    found: Tensor = torch.linalg.vector_norm(difference, p if difference.shape[-1] != 0 else 1, dim=-1)
    return found


def _cdist(a: Tensor, b: Tensor, p: float, mode: int | None = None) -> Tensor:
    return _distances(a.unsqueeze(-2) - b.unsqueeze(-3), p)


def _pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    return _distances(x[first] - x[second], p)


def _distance_gradients(gradient: Tensor, difference: Tensor, p: float, distance: Tensor) -> Tensor:
    """The gradient of each difference of two points, from that of its norm."""
    gradient, distance, size = gradient.unsqueeze(-1), distance.unsqueeze(-1), difference.abs()
    slope = size == distance if math.isinf(p) else torch.where(size == 0, 0, (size / distance) ** (p - 1))
    return gradient * difference.sign() * slope * (p != 0)


def _cdist_backward(gradient: Tensor, a: Tensor, b: Tensor, p: float, distance: Tensor) -> Tensor:
    return _distance_gradients(gradient, a.unsqueeze(-2) - b.unsqueeze(-3), p, distance).sum(-2)


def _pdist_backward(gradient: Tensor, x: Tensor, p: float, distance: Tensor) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    rows = _distance_gradients(gradient, x[first] - x[second], p, distance)
    return torch.zeros_like(x).index_put((first,), rows, True).index_put((second,), -rows, True)


def _embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scales: bool = False,
    mode: int = 0,
    is_sparse: bool = False,
    weights: Tensor | None = None,
    has_end: bool = False,
    padding: int = -1,
) -> Any:
    """Gives the bags, each id's bag, each bag's size, and the id of each maximum. The modes are sum, mean and maximum."""
    if scales or is_sparse:
        return NotImplemented
    count, wide = offsets.shape[0] - has_end, ids.long()
    places = torch.arange(ids.shape[0], device=ids.device)
    # One more bag takes the padding, and what follows the last offset.
    bags = torch.where(wide == padding, count, torch.searchsorted(offsets.long(), places, right=True) - 1)
    rows = table[wide] if weights is None else table[wide] * weights[:, None]
    spread, how = bags[:, None].expand_as(rows), ("sum", "mean", "amax")[mode]
    result = table.new_zeros(count + 1, table.shape[1]).scatter_reduce(0, spread, rows, how, include_self=False)
    sizes = bags.new_zeros(count + 1).scatter_add(0, bags, torch.ones_like(bags))
    hits = torch.where(rows == result[bags], places[:, None], ids.shape[0])
    firsts = torch.full_like(result, ids.shape[0], dtype=torch.long).scatter_reduce(0, spread, hits, "amin")
    chosen = torch.cat([wide, wide.new_zeros(1)])[firsts] if mode == 2 else sizes
    return result[:count].clone(), bags.to(ids.dtype), sizes[:count].to(ids.dtype), chosen[:count].to(ids.dtype)


def _embedding_bag_backward(
    gradient: Tensor,
    ids: Tensor,
    offsets: Tensor,
    bags: Tensor,
    sizes: Tensor,
    chosen: Tensor,
    count: int,
    scales: bool,
    mode: int,
    is_sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Any:
    if scales or is_sparse:
        return NotImplemented
    result = gradient.new_zeros(count, gradient.shape[1])
    if mode == 2:
        return result.scatter_add(0, chosen.long(), torch.where(sizes[:, None] > 0, gradient, 0))
    gradient = gradient / sizes[:, None].clamp(min=1) if mode == 1 else gradient
    rows = torch.nn.functional.pad(gradient, (0, 0, 0, 1))[bags]
    return result.index_put((ids,), rows if weights is None else rows * weights[:, None], True)


def _embedding_bag_weights_backward(
    gradient: Tensor, table: Tensor, ids: Tensor, offsets: Tensor, bags: Tensor, mode: int, padding: int = -1
) -> Any:
    if bags.shape != ids.shape:  # PyTorch's own forward kernel has run, and has left the bags out.
        return NotImplemented
    rows = torch.nn.functional.pad(gradient, (0, 0, 0, 1))[bags]
    return torch.where(ids == padding, 0, (rows * table[ids]).sum(1))


def _index_reduce(x: Tensor, dim: int, ids: Tensor, source: Tensor, how: str, *, include_self: bool = True) -> Tensor:
    spread = ids.long().view([-1 if i == dim % source.dim() else 1 for i in range(source.dim())]).expand_as(source)
    return x.scatter_reduce(dim, spread, source, how, include_self=include_self)


def _multinomial(weights: Tensor, count: int, replaces: bool = False, *, generator: Any = None) -> Any:
    """Each category waits an exponential time at the rate of its weight, and the first to come is drawn."""
    if generator is not None:
        return NotImplemented
    weights = weights.unsqueeze(-2).expand(*weights.shape[:-1], count, -1) if replaces else weights
    speeds = weights / -torch.log1p(-torch.rand_like(weights, dtype=torch.float64))
    return speeds.argmax(-1) if replaces else speeds.topk(count).indices


def _masked_scatter_backward(gradient: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    count, mask = math.prod(shape), mask.expand(gradient.shape).flatten()
    places = torch.where(mask, mask.cumsum(0) - 1, count)
    return gradient.new_zeros(count + 1).scatter(0, places, gradient.flatten())[:count].view(shape)


def _trilinear(a: Tensor, b: Tensor, c: Tensor, *dims: Any) -> Tensor:
    """Each of the first three `dims` lists the axes that an operand lacks, and the fourth those that are summed."""
    every = range(a.dim() + len(dims[0]))
    sides = ["".join(string.ascii_letters[i] for i in every if i not in missing) for missing in dims[:4]]
    return torch.einsum(f"{','.join(sides[:3])}->{sides[3]}", a, b, c)


# PyTorch has no decompositions for these.
_OWN: Table = {
    aten.addbmm.default: _addbmm,
    aten.masked_scatter_backward.default: _masked_scatter_backward,
    aten._trilinear.default: _trilinear,
    aten._cdist_forward.default: _cdist,
    aten._pdist_forward.default: _pdist,
    aten._cdist_backward.default: _cdist_backward,
    aten._pdist_backward.default: _pdist_backward,
    aten._embedding_bag.default: _embedding_bag,
    aten._embedding_bag_forward_only.default: _embedding_bag,
    aten._embedding_bag_backward.default: _embedding_bag_backward,
    aten._embedding_bag_per_sample_weights_backward.default: _embedding_bag_weights_backward,
    aten.index_reduce.default: _index_reduce,
    aten.multinomial.default: _multinomial,
}


def _is_worth_decomposing(operator: Any) -> bool:
    """PyTorch writes many special functions as a primitive of the same name, which is no nearer to a rule."""
    return (
        isinstance(operator, torch._ops.OpOverload)
        and operator.namespace == "aten"
        and not operator._schema.is_mutable
        and operator._opname not in _UNUSABLE
        and not hasattr(torch.ops.prims, operator._opname.removeprefix("special_"))
    )


def _unless_complex(decompose: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch will run an operator on complex numbers anyway, and is faster with it whole."""

    def decomposed(*arguments: Any, **keywords: Any) -> Any:
        is_complex = any(isinstance(x, Tensor) and x.is_complex() for x in arguments)
        return NotImplemented if is_complex else decompose(*arguments, **keywords)

    return decomposed


@functools.cache
def table() -> Table:
    """PyTorch's decompositions to Core ATen, and its others for the long tail."""
    found = {op: _unless_complex(f) for op, f in decomposition_table.items() if _is_worth_decomposing(op)}
    found |= dict(core_aten_decompositions()) | _OWN
    return {op: function for op, function in found.items() if not find_rule(op)}
