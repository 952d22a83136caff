"""The steps from the `ss` dialect to code. The IR is verified after each."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.gradients.passes import erase_marks
from shapescript.dialect.masking import mask_reductions
from shapescript.dialect.range_checks import form_range_checks
from shapescript.dialect.simplify import simplify
from shapescript.dialect.vectorise import vectorise_comprehensions
from shapescript.lowering import budget, intrinsics
from shapescript.lowering.buffers import plan_buffers
from shapescript.lowering.cpu.backend import CpuBackend
from shapescript.lowering.cpu.code import Unit
from shapescript.lowering.cpu.library import to_llvm
from shapescript.lowering.cpu.target import Cpu
from shapescript.lowering.cuda.backend import CudaBackend, Listed
from shapescript.lowering.fuse import fuse
from shapescript.lowering.grouping import source_lines
from shapescript.lowering.host import HostProgram
from shapescript.lowering.inline import inline_elementwise
from shapescript.lowering.split_reductions import split_reductions
from shapescript.lowering.sums import fuse_sums
from shapescript.lowering.to_linalg import lower_to_linalg
from shapescript.lowering.updates import expose_copies, fuse_updates

MLIR_STAGES = ("ss", "linalg", "fused", "buffers")
_BUDGETS = {"cpu": budget.CPU, "cuda": budget.CUDA}


def lower(module: ir.Module, device: str, until: str = "buffers", is_tunable: bool = False) -> ir.Module:
    limits = replace(_BUDGETS[device], is_tunable=is_tunable)
    # A GPU shares a long reduction out inside its kernel, and pays most for launches.
    on_gpu = device == "cuda"
    steps: dict[str, list[Any]] = {
        "ss": [erase_marks, vectorise_comprehensions, mlir.clean, mask_reductions, simplify, mlir.clean],
        "linalg": [*[form_range_checks] * on_gpu, lower_to_linalg],
        "fused": [
            *[expose_copies] * on_gpu,
            inline_elementwise,
            *[lambda m: fuse_sums(m, limits), split_reductions] * (not on_gpu),
            lambda m: fuse(m, limits),
            *[fuse_updates] * on_gpu,
        ],
        "buffers": [lambda m: plan_buffers(m, limits)],
    }
    for stage in MLIR_STAGES[: MLIR_STAGES.index(until) + 1]:
        for step in steps[stage]:
            module = step(module) or module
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
    host = HostProgram(function, unit, cpu, cuda or CpuBackend(unit, cpu), cuda)
    to_llvm(unit.module, cpu)
    return Code(unit.module, host.sites, host.externs, host.choices, list(cuda.kernels if cuda else ()))


@dataclass(frozen=True)
class KernelSummary:
    lines: list[str]
    steps: int
    reason: str
    instead: str | None  # when the host takes this kernel's plan in place of the usual one


def summarise_kernels(module: ir.Module) -> list[KernelSummary]:
    summaries = []
    for op in mlir.walk(module.operation):
        if op.operation.name == "scf.forall":
            parent = op.operation.parent
            is_other_plan = "ss.plans" in parent.attributes and op.operation.block == mlir.body(parent)
            steps = sum(inner.name == "linalg.generic" for inner in mlir.body(op).operations)
            instead = parent.attributes["ss.plans"].value if is_other_plan else None
            summaries.append(KernelSummary(source_lines(op.location), steps, op.attributes["ss.reason"].value, instead))
        elif (name := intrinsics.name_of(op)) in ("scan", "sort", "scatter", "count", "positions"):
            summaries.append(KernelSummary(source_lines(op.location), 1, f"`{name}` is a kernel of its own", None))
    return summaries
