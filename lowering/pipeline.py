"""Lists the passes from the `ss` dialect to code. The IR is verified after each of them.

| Stage | What the IR holds after it |
|---|---|
| `ss` | The `ss` dialect, simplified |
| `linalg` | Generics on tensors, and calls for what linalg cannot express |
| `fused` | Untiled `kernel.fused` ops |
| `buffers` | Also the copies and the releases that updating in place needs, and a mark on each loop that is one kernel |
| `scheduled` | The target's schedule on each kernel |
| `tiled` | On a CPU, also the host's arithmetic for the tile sizes |
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.autodiff.marks import erase_marks
from shapescript.dialect.transforms.comprehensions import batch_comprehensions
from shapescript.dialect.transforms.loop_checks import skip_passing_checks
from shapescript.dialect.transforms.loop_layouts import transpose_around_loops
from shapescript.dialect.transforms.masking import mask_reductions
from shapescript.dialect.transforms.range_checks import form_range_checks
from shapescript.dialect.transforms.reversed_scans import reverse_scans
from shapescript.dialect.transforms.scan_conversions import convert_in_scans
from shapescript.dialect.transforms.simplify import simplify
from shapescript.lowering.buffers.ownership import verify_buffers
from shapescript.lowering.buffers.planning import plan_buffers
from shapescript.lowering.cpu.backend import CpuBackend
from shapescript.lowering.cpu.channels_last import put_channels_last
from shapescript.lowering.cpu.integer_products import narrow_integer_products
from shapescript.lowering.cpu.keeping import keep_constants
from shapescript.lowering.cpu.partial_sums import fuse_sums
from shapescript.lowering.cpu.schedule import schedule_for_cpu
from shapescript.lowering.cpu.split_reductions import split_reductions
from shapescript.lowering.cpu.strips import pack_in_strips
from shapescript.lowering.cpu.symmetric import halve_symmetric_products
from shapescript.lowering.cpu.tile_sizes import size_tiles
from shapescript.lowering.cuda.backend import CudaBackend, Listed
from shapescript.lowering.cuda.schedule import schedule_for_cuda
from shapescript.lowering.errors import blamed
from shapescript.lowering.fusion import budget
from shapescript.lowering.fusion.elementwise import fuse_elementwise
from shapescript.lowering.fusion.fuse import fuse
from shapescript.lowering.fusion.inserted_zeros import skip_inserted_zeros
from shapescript.lowering.fusion.prologues import fuse_prologues
from shapescript.lowering.fusion.updates import expose_copies, fuse_updates
from shapescript.lowering.host.program import HostProgram
from shapescript.lowering.kernel.ops import verify_kernels
from shapescript.lowering.kernel.recurrences import mark_recurrences
from shapescript.lowering.linalg.from_ss import lower_to_linalg
from shapescript.lowering.native.code import Unit
from shapescript.lowering.native.library import to_llvm
from shapescript.lowering.native.target import X86_64, Cpu

MLIR_STAGES = ("ss", "linalg", "fused", "buffers", "scheduled", "tiled")
_BUDGETS = {"cpu": budget.CPU, "cuda": budget.CUDA}


Pass = Callable[[ir.Module], ir.Module | None]  # It changes the module, or gives a new one.


def passes(device: str, is_tunable: bool = False, cpu: Cpu = X86_64[-1]) -> dict[str, list[Pass]]:
    """Lists the passes of each stage. With `is_tunable`, kernels also hold the candidates that the tuner may pick.

    Frozen weights are packed to suit `cpu`, though any variant can run the result.
    """
    limits, on_gpu = replace(_BUDGETS[device], is_tunable=is_tunable), device == "cuda"
    return {
        "ss": [
            erase_marks,
            batch_comprehensions,
            mlir.clean,
            mask_reductions,
            simplify,
            skip_passing_checks,
            transpose_around_loops,
            mlir.clean,
        ],
        "linalg": [*([form_range_checks, convert_in_scans] if on_gpu else [reverse_scans]), lower_to_linalg],
        # A GPU shares a long reduction out inside its kernel, and pays most for launches.
        "fused": (
            [
                expose_copies,
                fuse_elementwise,
                skip_inserted_zeros,
                fuse_prologues,
                partial(fuse, budget=limits),
                fuse_updates,
            ]
            if on_gpu
            else [
                fuse_elementwise,
                skip_inserted_zeros,
                narrow_integer_products,
                fuse_prologues,
                put_channels_last,
                partial(pack_in_strips, panel_bytes=cpu.panel_bytes),
                keep_constants,
                partial(fuse_sums, budget=limits),
                split_reductions,
                partial(fuse, budget=limits),
                halve_symmetric_products,
            ]
        ),
        "buffers": [plan_buffers, verify_buffers, verify_kernels, mark_recurrences],
        "scheduled": [partial(schedule_for_cuda if on_gpu else schedule_for_cpu, is_tunable=is_tunable)],
        "tiled": [] if on_gpu else [size_tiles],
    }


def pass_name(step: Pass) -> str:
    return getattr(step, "func", step).__name__


def lower(
    module: ir.Module, device: str, until: str = MLIR_STAGES[-1], is_tunable: bool = False, cpu: Cpu = X86_64[-1]
) -> ir.Module:
    name, stages = mlir.function_name(mlir.functions(module)[0]), passes(device, is_tunable, cpu)
    for stage in MLIR_STAGES[: MLIR_STAGES.index(until) + 1]:
        for step in stages[stage]:
            with blamed(name, pass_name(step)):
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
    workloads: list[Any]


def generate(module: ir.Module, device: str, cpu: Cpu) -> Code:
    """`module` has been through `lower`, and is left as it is. For CUDA, `cpu` runs only the host program."""
    unit, cuda = Unit(), CudaBackend() if device == "cuda" else None
    (function,) = mlir.functions(module)
    with blamed(mlir.function_name(function), f"generate_{device}"):
        host = HostProgram(function, unit, cpu, cuda or CpuBackend(unit, cpu), cuda)
        to_llvm(unit.module, cpu)
    return Code(unit.module, host.sites, host.externs, host.choices, list(cuda.kernels if cuda else ()), host.workloads)
