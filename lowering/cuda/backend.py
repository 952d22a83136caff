"""CUDA's side of the host program: kernels are Triton modules, launched by number."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch_mlir import ir

from shapescript.dialect import sizes
from shapescript.dialect.sizes import Size
from shapescript.lowering.cpu.code import Int
from shapescript.lowering.cuda.alignment import VECTOR_BYTES
from shapescript.lowering.cuda.library import print_report, triton_module
from shapescript.lowering.cuda.places import Places
from shapescript.lowering.cuda.plans import Plan, choose_plans
from shapescript.lowering.cuda.primitives import run_primitive
from shapescript.lowering.cuda.printer import Printer
from shapescript.lowering.cuda.spelling import pointer_type
from shapescript.lowering.kernels import Kernel, Primitive, Report
from shapescript.lowering.launches import Host, Launch
from shapescript.lowering.shapes import is_tensor
from shapescript.runtime.abi import TritonKernel

_NARROW = 10**9  # Two positions in blocks that start below this still add up within 32 bits.


def _spans(places: Places) -> list[sizes.Size]:
    """The sizes that bound every position and offset in a kernel."""
    steps, shapes = places.steps, places.steps.kernel.shapes
    return [
        *(sizes.product(shapes.of(x)) for x in places.arguments if is_tensor(x)),
        *(shapes.read(x) for x in places.arguments if isinstance(x.type, ir.IndexType)),
        *(dim.volume.substitute(steps.largest) for dim in places.blocks.dims.values()),
        sizes.product(places.counts),
        places.scratch_bytes,
    ]


class CudaBackend:
    checks_on_device = True

    def __init__(self) -> None:
        self.kernels: dict[TritonKernel, int] = {}

    def _number(self, kernel: TritonKernel) -> ir.Value:
        return Int(self.kernels.setdefault(kernel, len(self.kernels))).ir

    def handle(self, kernel: Report) -> ir.Value:
        return self._number(triton_module(*print_report(kernel)))

    def run_primitive(
        self, host: Host, primitive: Primitive, buffers: Sequence[ir.Value], extents: Sequence[Size]
    ) -> None:
        run_primitive(host, self._number, primitive, buffers, extents)

    def launches(self, kernel: Kernel) -> list[Launch]:
        return [self._launch(plan) for plan in choose_plans(kernel)]

    def _launch(self, plan: Plan) -> Launch:
        is_guarded = not plan.is_general
        places = Printer(plan.blocks, is_guarded, plan.is_tf32).places
        divisors = {places.steps.kernel.shapes.values[symbol]: n for symbol, n in plan.multiples.items()}
        multiples = [VECTOR_BYTES if is_tensor(x) and is_guarded else divisors.get(x, 1) for x in places.arguments]
        types = {
            name: pointer_type(x.type.element_type) if is_tensor(x) else "i64" for x, name in places.arguments.items()
        }
        module = triton_module(types, [f"    {line}" for line in places.function.lines], multiples)
        module = replace(module, warps=plan.warps, stages=plan.stages, is_tf32=plan.is_tf32, is_optional=is_guarded)
        at_most = dict.fromkeys(_spans(places), _NARROW) | dict(plan.blocks.room.bounds) if is_guarded else {}
        return Launch(
            self._number(module),
            list(places.arguments),
            sizes.product(places.counts),
            places.scratch_bytes,
            list(at_most.items()),
            multiples,
            plan.must_fill_device,
        )
