"""Lists a function's kernels for `--emit kernels`."""

from __future__ import annotations

from dataclasses import dataclass

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.lowering.kernel.ops import FUSED, PLANS, REASON, RECURRENCE
from shapescript.lowering.kernel.primitives import PRIMITIVES
from shapescript.lowering.kernel.recurrences import WHOLE_LOOP, location_of
from shapescript.lowering.linalg import intrinsics
from shapescript.lowering.locations import source_lines


@dataclass(frozen=True)
class KernelSummary:
    lines: list[str]
    steps: int
    reason: str
    instead: str | None  # when the host takes this kernel's plan in place of the usual one


def _conditions(op: ir.Operation) -> list[str]:
    """Describes when the host takes each of the plans around an op, leaving out the usual plans."""
    parent = op.parent
    if parent is None or PLANS not in parent.attributes:
        return []
    is_unusual = op.block == mlir.body(parent.opview)
    return _conditions(parent) + [ir.StringAttr(parent.attributes[PLANS]).value] * is_unusual


def summarise_kernels(module: ir.Module) -> list[KernelSummary]:
    summaries = []
    for op in (op for function in mlir.functions(module) for op in mlir.walk(function)):
        if RECURRENCE in op.attributes:
            steps = sum(inner.name == "linalg.generic" for inner in mlir.walk(op))
            summaries.append(KernelSummary(source_lines(location_of(op)), steps, WHOLE_LOOP, None))
        elif op.operation.name == FUSED and RECURRENCE not in mlir.parent(op).attributes:
            steps = sum(inner.name == "linalg.generic" for inner in mlir.body(op).operations)
            reason, instead = ir.StringAttr(op.attributes[REASON]).value, " and ".join(_conditions(op.operation))
            summaries.append(KernelSummary(source_lines(op.location), steps, reason, instead or None))
        elif (name := intrinsics.name_of(op)) in PRIMITIVES:
            summaries.append(KernelSummary(source_lines(op.location), 1, f"`{name}` is a kernel of its own", None))
    return summaries
