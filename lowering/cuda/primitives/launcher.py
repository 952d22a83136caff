"""What the primitives share: making a kernel from its source, and choosing and launching it in the host program."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from torch_mlir import ir
from torch_mlir.dialects import llvm

from shapescript.dialect import scalars
from shapescript.dialect.types import DType
from shapescript.lowering.cuda.library import functions_for, indented, triton_module
from shapescript.lowering.cuda.spelling import pointer_type
from shapescript.lowering.host.protocols import Host
from shapescript.lowering.native import code
from shapescript.lowering.native.code import Int
from shapescript.runtime.abi import TritonKernel


def kernel(
    buffers: Mapping[str, ir.Type | DType], integers: str, body: str, *functions: str, warps: int = 4
) -> TritonKernel:
    """A kernel with one block for each `tile`. `functions` define what its body calls."""
    parameters = {name: pointer_type(element) for name, element in buffers.items()}
    lines = indented(f"tile = tl.program_id(0).to(tl.int64)\n{body}")
    module = triton_module(parameters | dict.fromkeys(integers.split(), "i64"), lines)
    shared = [text for text in functions_for("\n".join(functions)) if text not in module.source]
    return replace(module, source="\n".join([module.source, *shared, *functions]), warps=warps, stages=1)


@dataclass(frozen=True)
class Launcher:
    host: Host
    number: Callable[[TritonKernel], ir.Value]  # gives a kernel's handle

    def launch(self, module: TritonKernel, tiles: Int, *arguments: ir.Value | Int | int) -> None:
        self.host.launch(self.number(module), [Int(argument).ir for argument in arguments], tiles)


def up_to(amount: Int, most: Int | int, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
    """Where both numbers are known, the other branch is not emitted, and so its kernels are never compiled."""
    most = Int(most)
    if amount.known is None or most.known is None:
        code.either(amount > most, otherwise, then)
    else:
        (then if amount.known <= most.known else otherwise)()


def cdiv(amount: Int, divisor: Int | int) -> Int:
    return (amount + divisor - 1) // divisor


def ceil_log2(amount: Int) -> Int:
    below = (amount - 1).max(0)
    if below.known is not None:
        return Int(below.known.bit_length())
    return Int(64) - Int(scalars.op("math.ctlz", below.ir))


def two_to(power: Int) -> Int:
    return Int(scalars.op("arith.shli", Int(1).ir, power.ir) if power.known is None else 1 << power.known)


def null() -> ir.Value:
    return llvm.mlir_zero(code.pointer())
