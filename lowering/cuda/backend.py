"""CUDA's side of the host program: kernels are Triton modules, launched by number."""

from __future__ import annotations

from torch_mlir import ir

from shapescript.lowering.cpu.code import Int
from shapescript.lowering.cuda.library import functions_for, print_primitive, print_report
from shapescript.lowering.cuda.printer import print_kernel
from shapescript.lowering.kernels import Kernel, Primitive, Report
from shapescript.runtime.abi import LAUNCH_PARAMETERS, TritonKernel


class CudaBackend:
    checks_on_device = True

    def __init__(self) -> None:
        self.kernels: dict[TritonKernel, int] = {}

    def handle(self, kernel: Kernel | Primitive | Report) -> ir.Value:
        if isinstance(kernel, Kernel):
            parameters, lines = print_kernel(kernel)
        else:
            parameters, lines = print_primitive(kernel) if isinstance(kernel, Primitive) else print_report(kernel)
        parameters |= LAUNCH_PARAMETERS
        main = "\n".join(["@triton.jit", f"def kernel({', '.join(parameters)}):", *lines])
        source = "\n\n\n".join(["import triton\nimport triton.language as tl", *functions_for(main), main]) + "\n"
        return Int(
            self.kernels.setdefault(
                TritonKernel(source, tuple(parameters.values()), (1,) * len(parameters)), len(self.kernels)
            )
        ).ir
