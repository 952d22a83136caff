"""The ops of the `kernel` dialect, how they are made, and their verifier.

One `kernel.fused` is one launch. It holds linalg ops on whole tensors, and says nothing about tiles:

    %y = "kernel.fused"(%empty) ({
    ^bb0(%destination: tensor<?x?xf32>):
      %peak = linalg.generic ins(%x) attrs = {kernel.loops = array<i64: 0>} { arith.maximumf }
      %rest = linalg.generic ins(%x, %peak) attrs = {kernel.loops = array<i64: 0>} { arith.subf }
      "kernel.yield"(%rest)
    }) {reason = "its result is returned"}

| Part | Meaning |
|---|---|
| The operands | First come the run-time sizes that the schedule refers to. Then each result has a destination, whose buffer it takes over. A `tensor.empty` asks for a new buffer. |
| The region | It reads tensors and scalars from outside directly. Its arguments stand for the destinations. |
| `kernel.loops` | For each of the kernel's shared axes, this gives the loop of a generic that runs along it. |
| `kernel.masked_loop`, `masked` | A mask hides the "start" or the "end" of this loop, so a tile need not compute that part. |
| `kernel.yield` | It takes a generic's result, a `tensor.insert_slice` of one into a destination, or `kernel.partials`. |
| `kernel.partials` | It stacks the results that the tiles give for a generic that reduces over a shared axis. |
| `reason` | It tells the user why the kernel holds no more ops. |
| `few_rows` | The host launches this kernel only when it has few rows. |
| `triangle` | It names two shared axes. Only the results whose place along the first is at most that along the second are needed. |
| `schedule` | The target adds this, to say how it will tile the kernel. |

These ops are not registered with MLIR, because IRDL cannot declare any number of results of differing types.
MLIR therefore never merges or moves a kernel, and `verify_kernels` checks their form.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.sizes import Size
from shapescript.lowering.kernel.axes import FusedOps
from shapescript.lowering.kernel.masked_loops import find_masked_loop
from shapescript.lowering.linalg.generics import Generic
from shapescript.lowering.linalg.shapes import VIEWS, Window, is_tensor, root_of

FUSED, YIELD, PARTIALS = "kernel.fused", "kernel.yield", "kernel.partials"
LOOPS, MASKED_LOOP = "kernel.loops", "kernel.masked_loop"  # attributes of a generic
REASON, MASKED, FEW_ROWS, SCHEDULE = "reason", "masked", "few_rows", "schedule"  # attributes of a kernel
TRIANGLE = "triangle"
PLANS = "ss.plans"  # marks an `scf.if` whose branches give the same values with different kernels
RECURRENCE = "ss.recurrence"  # marks an `scf.for` that runs as one kernel, with all the kernels in it
Replacements = Mapping[ir.Value, ir.Value]  # the values that now stand for the results of some ops
_ALLOWED_INSIDE = ("linalg.generic", "linalg.fill", "tensor.empty", "tensor.insert_slice", PARTIALS, YIELD, *VIEWS)


def kernels_in(module: ir.Module) -> list[ir.OpView]:
    """Lists the kernels in program order, including those in loops and branches, but not those of a recurrence."""

    def in_op(op: ir.OpView) -> list[ir.OpView]:
        if op.operation.name == FUSED:
            return [op]
        blocks = [] if RECURRENCE in op.attributes else mlir.blocks(op)
        return [kernel for block in blocks for inner in block.operations for kernel in in_op(inner)]

    return [kernel for function in mlir.functions(module) for kernel in in_op(function)]


def size_operands(kernel: ir.OpView) -> list[ir.Value]:
    return list(kernel.operands)[: len(kernel.operands) - len(kernel.results)]


def destinations(kernel: ir.OpView) -> list[ir.Value]:
    return list(kernel.operands)[len(kernel.operands) - len(kernel.results) :]


def replaced(value: ir.Value, replacements: Replacements) -> ir.Value:
    """Gives what now stands for `value`. If it is a view of a tensor that was replaced, the view is made again."""
    if value in replacements or root_of(value) not in replacements:
        return replacements.get(value, value)
    view = mlir.defined_by(value, *VIEWS)
    assert view is not None
    source = replaced(view.operands[0], replacements)
    copy = view.operation.clone()
    copy.operands[0] = source
    return copy.result


def _copy_into_kernel(op: Generic, replacements: Replacements) -> ir.OpView:
    *inputs, start = op.op.operands
    # Fusion has not ordered this op after an input that only gives its loops their sizes, so that input is dropped.
    operands = [
        replaced(value, replacements) if mlir.is_used(element) else op.shapes.empty(op.shapes.of(value), element.type)
        for value, element in zip(inputs, op.block.arguments, strict=False)
    ]
    fill = mlir.defined_by(start, "linalg.fill")
    operands.append(start if fill is None else fill.operation.clone().result)
    copy = op.op.operation.clone()
    for i, value in enumerate(operands):
        copy.operands[i] = value
    return copy.opview


def make_kernel(
    fused: FusedOps,
    outputs: Sequence[Generic],
    reason: str,
    replacements: Replacements | None = None,
    into: tuple[ir.Value, Window] | None = None,
    counts: Sequence[Size] = (),
) -> ir.OpView:
    """Makes a kernel from copies of some ops. It gives the results of `outputs`.

    Those go to new tensors, unless the only one is to go `into` a window of an old tensor. If an op reduces over a
    shared axis, `counts` must give the number of tiles along each axis.
    """
    shapes, masked, made = fused.ops[0].shapes, find_masked_loop(fused, outputs), dict(replacements or {})
    stacked = [[*(counts[k] for k in fused.reduced_axes(op)), *op.shape] for op in outputs]
    targets = [into[0]] if into else [shapes.empty(x, op.element) for x, op in zip(stacked, outputs, strict=True)]
    types = [target.type for target in targets]
    kernel = mlir.create(FUSED, types, targets, regions=1)
    kernel.attributes[REASON] = ir.StringAttr.get(reason)
    if masked:
        kernel.attributes[MASKED] = ir.StringAttr.get("start" if masked.hides_start else "end")
    with ir.InsertionPoint(block := kernel.regions[0].blocks.append(*types)):
        for op in fused.ops:
            copy = _copy_into_kernel(op, made)
            copy.attributes[LOOPS] = mlir.integers(fused.shared_loops(op))
            if masked and op in masked.loops:
                copy.attributes[MASKED_LOOP] = mlir.integers([masked.loops[op]])
            made[op.result] = copy.result
        results = []
        for op, destination in zip(outputs, block.arguments, strict=True):
            result, pair = made[op.result], [made[op.result], destination]
            if into:
                result = shapes.windowed("tensor.insert_slice", [destination.type], pair, into[1]).result
            elif fused.reduced_axes(op):
                result = mlir.create(PARTIALS, [destination.type], pair).result
            results.append(result)
        mlir.create(YIELD, [], results)
    return kernel


def kernel_of(op: Generic, reason: str, into: tuple[ir.Value, Window] | None = None) -> ir.Value:
    """Makes a kernel in the place of one elementwise op, which nothing reads yet."""
    result = make_kernel(FusedOps([op], [{op: loop} for loop in range(op.rank)]), [op], reason, into=into).result
    op.op.erase()
    return result


def with_sizes(kernel: ir.OpView, values: Sequence[ir.Value]) -> ir.OpView:
    """Replaces a kernel by the same one with other size operands."""
    attributes = {name: kernel.attributes[name] for name in kernel.attributes}
    with ir.InsertionPoint(kernel), kernel.location:
        new = mlir.create(FUSED, [x.type for x in kernel.results], [*values, *destinations(kernel)], 1, **attributes)
    mlir.body(kernel).append_to(new.regions[0])
    for old_result, new_result in zip(kernel.results, new.results, strict=True):
        old_result.replace_all_uses_with(new_result)
    kernel.erase()
    return new


def verify_kernels(module: ir.Module) -> None:
    """Raises a `ValueError` for the first kernel that does not have the form that this module describes."""
    for kernel in kernels_in(module):
        if problem := _problem_with(kernel):
            raise ValueError(f"the kernel at {kernel.location} {problem}")


def _problem_with(kernel: ir.OpView) -> str | None:
    body, types = mlir.body(kernel), [result.type for result in kernel.results]
    last, generics = mlir.terminator(body), [op for op in body.operations if op.name == "linalg.generic"]
    for op in body.operations:
        is_size = op.name.startswith("arith.") and isinstance(op.result.type, ir.IndexType)
        if op.name not in _ALLOWED_INSIDE and not is_size:
            return f"holds a `{op.name}`"
    if any([x.type for x in values] != types for values in (destinations(kernel), body.arguments, last.operands)):
        return "must have a destination, an argument and a yielded value of the type of each result"
    if last.name != YIELD or len(set(last.operands)) < len(types):
        return f"must end in a `{YIELD}` of distinct values"
    if any(map(is_tensor, size_operands(kernel))):
        return "has more destinations than results"
    if any(LOOPS not in op.attributes for op in generics) or len({len(loops_of(op)) for op in generics}) != 1:
        return f"must hold generics whose `{LOOPS}` each name one loop for every shared axis"
    return None


def loops_of(generic: ir.OpView, name: str = LOOPS) -> list[int]:
    return list(ir.DenseI64ArrayAttr(generic.attributes[name]))
