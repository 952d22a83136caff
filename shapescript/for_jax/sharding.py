"""Runs a program on arguments whose types say how they are sharded.

On a mesh whose axes are automatic, XLA's partitioner needs nothing from us. On one whose axes are explicit, JAX wants
a sharding for each result. So the partitioner is given the inside of the function, and an axis of a result is sharded
like an axis of an argument that has the same generic size.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from shapescript.for_jax import primitive
from shapescript.for_jax.programs import SizedProgram
from shapescript.runtime.ssx.extents import Extent
from shapescript.runtime.ssx.specs import LeafSpec, TensorSpec


def _axes(spec: LeafSpec) -> Sequence[Extent]:
    return spec.axes if isinstance(spec, TensorSpec) else ()


def _partition(spec: LeafSpec, found: dict[Extent, tuple[str, ...]]) -> PartitionSpec:
    """An axis of the mesh can cut only one axis of a tensor, so the first takes it."""
    parts: list[tuple[str, ...] | None] = []
    for axis in _axes(spec):
        names = found.get(axis)
        is_taken = any(name in (part or ()) for name in names or () for part in parts)
        parts.append(None if is_taken else names)
    return PartitionSpec(*parts)


def run(
    program: SizedProgram, specs: Sequence[LeafSpec], operands: Sequence[Any], results: Sequence[LeafSpec]
) -> list[Any]:
    """Like `primitive.run`. `specs` are the types of the operands."""
    shardings = [jax.typeof(x).sharding for x in operands]
    mesh = next((sharding.mesh for sharding in shardings if sharding.mesh.explicit_axes), None)
    if mesh is None:
        return primitive.run(program, operands)
    found: dict[Extent, tuple[str, ...]] = {}
    for spec, sharding in zip(specs, shardings, strict=True):
        for axis, names in zip(_axes(spec), sharding.spec, strict=False):
            if names and axis.symbols:
                found.setdefault(axis, names if isinstance(names, tuple) else (names,))
    partitions = [*(_partition(spec, found) for spec in results), PartitionSpec(), PartitionSpec()]
    wanted = [NamedSharding(mesh, partition) for partition in partitions]

    def inside(*values: Any) -> list[Any]:
        return primitive.run(program, values)

    return list(jax.sharding.auto_axes(inside, axes=mesh.explicit_axes, out_sharding=wanted)(*operands))
