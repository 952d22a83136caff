"""Computes only one triangle of the product of a matrix with its own transpose, and mirrors it.

It applies to a kernel that writes all of such a product, perhaps after an elementwise function of it, and only if the
sum is long enough to pay for the mirror. Both triangles would have had the same bits.

    %y = "kernel.fused" { %x[i, k] * %x[j, k] }    =>    %upper = "kernel.fused" { %x[i, k] * %x[j, k] } {triangle = [0, 1]}
                                                         %y = "kernel.fused" { %upper[min(i, j), max(i, j)] }
"""

from __future__ import annotations

from torch_mlir import ir

from shapescript.dialect import mlir, scalars, sizes
from shapescript.lowering.fusion.choices import either
from shapescript.lowering.kernel import ops
from shapescript.lowering.kernel.reading import Kernel, read_kernel
from shapescript.lowering.linalg.generics import Generic, loop_index, make_generic

_LEAST = 256  # rows, and terms


def halve_symmetric_products(module: ir.Module) -> None:
    for op in ops.kernels_in(module):
        first = next((inner for inner in mlir.body(op).operations if inner.name == "linalg.generic"), None)
        reads_twice = first is not None and len(first.operands) == 3 and first.operands[0] == first.operands[1]
        if reads_twice and ops.SCHEDULE not in op.attributes and _is_symmetric(kernel := read_kernel(op)):
            with ir.InsertionPoint(op), op.location:
                _halve(kernel)


def _is_symmetric(kernel: Kernel) -> bool:
    product, *rest = kernel.ops
    if not product.contraction or len(product.inputs) != 2 or len(kernel.outputs) != 1 or kernel.masked:
        return False
    i, j, in_order = product.rank - 2, product.rank - 1, tuple(range(product.rank))
    (_, left), (_, right) = product.inputs
    own = {op.result for op in kernel.ops}
    return (
        tuple({i: j, j: i}.get(loop, loop) for loop in left) == right
        and all(sorted(kernel.shared_loops(op)) == list(in_order) for op in kernel.ops)
        and not any(op.combiner or op.gathered or op.indexed_loops for op in rest)
        and all(loops == in_order if x in own else {i, j}.isdisjoint(loops) for op in rest for x, loops in op.inputs)
    )


def _halve(kernel: Kernel) -> None:
    product, shapes, old = kernel.ops[0], kernel.shapes, kernel.op
    i, j, loops = product.rank - 2, product.rank - 1, tuple(range(product.rank))
    least = sizes.minimum(product.shape[-1], sizes.product(product.extents[product.rank :]))
    if any(size.literal is not None and size.literal < _LEAST for size in (product.shape[-1], product.extents[-1])):
        return

    def choose(upper: ir.Value, lower: ir.Value) -> ir.Value:
        return scalars.select(scalars.compare("sle", loop_index(i), loop_index(j)), upper, lower)

    def halved() -> list[ir.Value]:
        half = old.operation.clone()
        half.attributes[ops.TRIANGLE] = mlir.integers([kernel.shared_loops(product).index(loop) for loop in (i, j)])
        half.attributes[ops.REASON] = ir.StringAttr.get("it computes one triangle of a symmetric result")
        inputs = [(half.result, loops), (half.result, (*loops[:-2], j, i))]
        mirror = make_generic(shapes, product.shape, inputs, half.result.type.element_type, choose)
        return [ops.kernel_of(Generic(mlir.owner(mirror), shapes), mlir.text(old, ops.REASON))]

    if least.literal is None:
        pays, when = scalars.compare("sge", shapes.emit(least), _LEAST), "a symmetric product is large"
        result: ir.Value = either(pays, [old.result.type], when, halved, lambda: [old.operation.clone().result]).result
    else:
        (result,) = halved()
    old.result.replace_all_uses_with(result)
    old.erase()
