"""The CUDA kernels that linalg cannot express. `kernels.Primitive` lists their arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch_mlir import ir

from shapescript.dialect.sizes import Size
from shapescript.lowering.cuda.primitives import compaction, scan, scatter, sort
from shapescript.lowering.cuda.primitives.combiners import Combiner
from shapescript.lowering.cuda.primitives.launcher import Launcher
from shapescript.lowering.host.protocols import Host
from shapescript.lowering.kernel.primitives import Primitive
from shapescript.lowering.native.code import Int
from shapescript.runtime.abi import TritonKernel

_PRIMITIVES: dict[str, Callable[..., None]] = {
    "scan": scan.scan,
    "sort": sort.sort,
    "scatter": scatter.scatter,
    "count": compaction.count,
    "positions": compaction.positions,
}


def run_primitive(
    host: Host,
    number: Callable[[TritonKernel], ir.Value],
    primitive: Primitive,
    buffers: Sequence[ir.Value],
    extents: Sequence[Size],
) -> None:
    """`number` gives a kernel's handle."""
    # Equal sizes are one object, so that a primitive can tell.
    amounts = {size: Int(host.size(size) if size.literal is None else size.literal) for size in extents}
    kind = Combiner(primitive) if primitive.name in ("scan", "scatter") else primitive.element
    _PRIMITIVES[primitive.name](Launcher(host, number), kind, *buffers, *map(amounts.get, extents))
