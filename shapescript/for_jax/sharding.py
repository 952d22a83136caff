"""Runs a program on arguments whose types say how they are sharded.

On a mesh whose axes are automatic, XLA's partitioner needs nothing from us. On one whose axes are explicit, JAX wants
a sharding for each result. So the partitioner is given the inside of the function, and an axis of a result is sharded
like an axis of an argument that has the same generic size.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from shapescript.for_jax import primitive
from shapescript.for_jax.programs import SizedProgram
from shapescript.runtime.call.blocks import join_block, split_block
from shapescript.runtime.ssx.specs import LeafSpec, TensorSpec


def _axes(spec: LeafSpec, block: Sequence[int]) -> list[Hashable | None]:
    """Names each axis of an array by its size, if that is generic, or by its place under `...`."""
    if not isinstance(spec, TensorSpec):
        return []
    axes: list[Hashable | None] = [axis.postfix if axis.symbols else None for axis in spec.axes]
    if spec.block_axis is not None:
        axes[spec.block_axis : spec.block_axis + 1] = range(len(block))
    return axes


def _partition(axes: Sequence[Hashable], found: dict[Hashable, tuple[str, ...]]) -> PartitionSpec:
    """An axis of the mesh can cut only one axis of a tensor, so the first takes it."""
    parts: list[tuple[str, ...] | None] = []
    for axis in axes:
        names = found.get(axis)
        is_taken = any(name in (part or ()) for name in names or () for part in parts)
        parts.append(None if is_taken else names)
    return PartitionSpec(*parts)


def run(
    program: SizedProgram,
    specs: Sequence[LeafSpec],
    operands: Sequence[Any],
    results: Sequence[LeafSpec],
    block: Sequence[int],
) -> list[Any]:
    """Like `primitive.run`, for arrays that have the axes `block` in the place of `...`. `specs` are the operands'."""

    def inside(*values: Any) -> list[Any]:
        *made, number, words = primitive.run(program, list(map(join_block, specs, values)))
        return [*(split_block(spec, x, block) for spec, x in zip(results, made, strict=True)), number, words]

    shardings = [jax.typeof(x).sharding for x in operands]
    mesh = next((sharding.mesh for sharding in shardings if sharding.mesh.explicit_axes), None)
    if mesh is None:
        return inside(*operands)
    found: dict[Hashable, tuple[str, ...]] = {}
    for spec, sharding in zip(specs, shardings, strict=True):
        for axis, names in zip(_axes(spec, block), sharding.spec, strict=False):
            if names and axis is not None:
                found.setdefault(axis, names if isinstance(names, tuple) else (names,))
    partitions = [*(_partition(_axes(spec, block), found) for spec in results), PartitionSpec(), PartitionSpec()]
    wanted = [NamedSharding(mesh, partition) for partition in partitions]
    return list(jax.sharding.auto_axes(inside, axes=mesh.explicit_axes, out_sharding=wanted)(*operands))
