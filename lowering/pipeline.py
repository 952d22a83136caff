"""The steps from the `ss` dialect to code. The IR is verified after each."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.autodiff.passes import erase_marks
from shapescript.dialect.transforms.comprehensions import vectorise_comprehensions
from shapescript.dialect.transforms.masking import mask_reductions
from shapescript.dialect.transforms.range_checks import form_range_checks
from shapescript.dialect.transforms.simplify import simplify
from shapescript.lowering.buffers.ownership import verify_buffers
from shapescript.lowering.buffers.planning import plan_buffers
from shapescript.lowering.cpu.backend import CpuBackend
from shapescript.lowering.cuda.backend import CudaBackend, Listed
from shapescript.lowering.errors import blamed
from shapescript.lowering.fusion import budget
from shapescript.lowering.fusion.elementwise import inline_elementwise
from shapescript.lowering.fusion.fuse import fuse
from shapescript.lowering.fusion.grouping import source_lines
from shapescript.lowering.fusion.partial_sums import fuse_sums
from shapescript.lowering.fusion.split_reductions import split_reductions
from shapescript.lowering.fusion.updates import expose_copies, fuse_updates
from shapescript.lowering.host.program import HostProgram
from shapescript.lowering.linalg import intrinsics
from shapescript.lowering.linalg.from_ss import lower_to_linalg
from shapescript.lowering.native.code import Unit
from shapescript.lowering.native.library import to_llvm
from shapescript.lowering.native.target import Cpu

MLIR_STAGES = ("ss", "linalg", "fused", "buffers")
_BUDGETS = {"cpu": budget.CPU, "cuda": budget.CUDA}


def lower(module: ir.Module, device: str, until: str = "buffers", is_tunable: bool = False) -> ir.Module:
    limits = replace(_BUDGETS[device], is_tunable=is_tunable)
    # A GPU shares a long reduction out inside its kernel, and pays most for launches.
    on_gpu, name = device == "cuda", mlir.functions(module)[0].name.value
    steps: dict[str, list[Any]] = {
        "ss": [erase_marks, vectorise_comprehensions, mlir.clean, mask_reductions, simplify, mlir.clean],
        "linalg": [*[form_range_checks] * on_gpu, lower_to_linalg],
        "fused": (
            [expose_copies, inline_elementwise, fuse, fuse_updates]
            if on_gpu
            else [inline_elementwise, fuse_sums, split_reductions, fuse]
        ),
        "buffers": [plan_buffers, verify_buffers],
    }
    for stage in MLIR_STAGES[: MLIR_STAGES.index(until) + 1]:
        for step in steps[stage]:
            with blamed(name, step.__name__):
                module = (step(module, limits) if step in (fuse_sums, fuse, plan_buffers) else step(module)) or module
                module.operation.verify()
    return module


@dataclass(frozen=True)
class Code:
    """A function in the LLVM dialect, with what the runtime must know about it."""

    module: ir.Module
    sites: list[Any]
    externs: list[Any]
    choices: list[Any]
    kernels: list[Listed]


def generate(module: ir.Module, device: str, cpu: Cpu, is_tunable: bool = False) -> Code:
    """`module` has been through `lower`, and is left as it is. For CUDA, `cpu` runs only the host program."""
    unit, cuda = Unit(), CudaBackend(is_tunable) if device == "cuda" else None
    (function,) = mlir.functions(module)
    with blamed(function.name.value, f"generate_{device}"):
        host = HostProgram(function, unit, cpu, cuda or CpuBackend(unit, cpu), cuda)
        to_llvm(unit.module, cpu)
    return Code(unit.module, host.sites, host.externs, host.choices, list(cuda.kernels if cuda else ()))


@dataclass(frozen=True)
class KernelSummary:
    lines: list[str]
    steps: int
    reason: str
    instead: str | None  # when the host takes this kernel's plan in place of the usual one


def _conditions(op: ir.Operation) -> list[str]:
    """Those of each plan around an op that is not the usual one."""
    parent = op.parent
    if "ss.plans" not in parent.attributes:
        return []
    return _conditions(parent) + [parent.attributes["ss.plans"].value] * (op.block == mlir.body(parent))


def summarise_kernels(module: ir.Module) -> list[KernelSummary]:
    summaries = []
    for op in mlir.walk(module.operation):
        if op.operation.name == "scf.forall":
            steps = sum(inner.name == "linalg.generic" for inner in mlir.body(op).operations)
            instead = " and ".join(_conditions(op.operation)) or None
            summaries.append(KernelSummary(source_lines(op.location), steps, op.attributes["ss.reason"].value, instead))
        elif (name := intrinsics.name_of(op)) in ("scan", "sort", "scatter", "count", "positions"):
            summaries.append(KernelSummary(source_lines(op.location), 1, f"`{name}` is a kernel of its own", None))
    return summaries
